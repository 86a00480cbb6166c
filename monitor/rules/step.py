"""One step of one rank, as a rule sees it: columns by kind, with what is known about the model."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Mapping
from copy import copy
from functools import cached_property

import numpy as np

from monitor.records import FACT, ROOT, Frame, KeyTable, owner_of, subject_of
from monitor.rules.history import Mask, Memory, lined_up
from monitor.rules.planned import PlannedChanges
from monitor.stats import Column, Moments
from monitor.stats.moments import Indices
from monitor.tags import LOSS, RATE, SKIPPED

HISTORY_STEPS = 31
#: A set of optimizers, or a head, that has not been trained for this long is no longer the usual one.
USUAL_STEPS = 100
#: Nor is one that came for a single step, once another has come for so many in a row.
STEADY_STEPS = 12


class Subjects:
    """Numbers the modules and parameters, so that rows of different kinds line up, and holds the facts about them."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self._ids: dict[str, int] = {}
        self._facts: dict[str, Memory] = defaultdict(Memory)
        self._stated: dict[tuple[str, str], float] = {}
        self._with_fact: dict[str, Indices] = {}

    def id_of(self, name: str) -> int:
        if name not in self._ids:
            self._ids[name] = len(self.names)
            self.names.append(name)
        return self._ids[name]

    def ids_of(self, names: list[str]) -> Indices:
        return np.fromiter(map(self.id_of, names), np.intp, len(names))

    def learn(self, signals: Mapping[str, float]) -> None:
        for signal, value in signals.items():
            if signal.startswith(FACT):
                fact, _, name = signal.removeprefix(FACT).partition("/")
                self._facts[fact][self.ids_of([name])] = self._stated[fact, name] = value
                self._with_fact.pop(fact, None)

    def fact(self, fact: str, ids: Indices) -> Column:
        """0 where it was never stated."""
        return self._facts[fact][ids]

    def fact_of(self, fact: str, name: str = "") -> float:
        return self._stated.get((fact, name), 0.0)

    def having(self, fact: str) -> Indices:
        if fact not in self._with_fact:
            self._with_fact[fact] = np.flatnonzero(self.fact(fact, np.arange(len(self.names))))
        return self._with_fact[fact]


class _Part:
    """Where the rows of some kinds are. It serves every step that has the same keys."""

    def __init__(self, layout: _Layout, kinds: tuple[str, ...], suffix: str) -> None:
        table, self._subjects = layout.key_table, layout.subjects
        positions = np.flatnonzero(np.isin(layout.codes, [table.code_of(kind) for kind in kinds]))
        if suffix:
            positions = positions[[table.keys[each].name.endswith(suffix) for each in layout.key_ids[positions]]]
        self.positions, self.ids = positions, layout.key_ids[positions].astype(np.intp)
        self._layout = layout

    @cached_property
    def subjects(self) -> Indices:
        return self._layout.subject_ids(self.ids)


class _Layout:
    def __init__(self, frame: Frame, subjects: Subjects, of_keys: Memory) -> None:
        self.key_table: KeyTable = frame.key_table
        self.key_ids, self.subjects, self._of_keys = frame.key_ids, subjects, of_keys
        self.codes = frame.key_table.kind_codes(frame.key_ids)
        self.parts: dict[tuple[tuple[str, ...], str], _Part] = {}

    @cached_property
    def head(self) -> str | None:
        """The module that the loss was computed from, as backward reaches it first."""
        flowing = self.key_ids[self.codes == self.key_table.code_of("activation_grad")]
        names = (subject_of(self.key_table.keys[each].name) for each in flowing)
        return next((name for name in names if not name.endswith(ROOT)), None)

    def subject_ids(self, key_ids: Indices) -> Indices:
        if len(new := key_ids[self._of_keys[key_ids] < 0]):
            names = [subject_of(self.key_table.keys[each].name) for each in new.tolist()]
            self._of_keys[new] = self.subjects.ids_of(names)
        return self._of_keys[key_ids].astype(np.intp)


class Rows:
    """Some of a step's rows, as columns, in order of execution."""

    def __init__(self, step: Step, part: _Part) -> None:
        self._step, self._part = step, part
        #: A number for each kind and name, which stays the same from step to step.
        self.ids = part.ids

    def __len__(self) -> int:
        return len(self.ids)

    @cached_property
    def moments(self) -> Moments:
        return self._step.frame.moments[self._part.positions]

    @cached_property
    def rms(self) -> Column:
        """Of the finite values, and 0 without any."""
        return self._step.rms.take(self._part.positions)

    @cached_property
    def peak(self) -> Column:
        """The largest absolute finite value, and 0 without any."""
        return self._step.peak.take(self._part.positions)

    @cached_property
    def norm(self) -> Column:
        norm: Column = self.rms * np.sqrt(self.moments.finite)
        return norm

    @cached_property
    def onsets(self) -> Indices:
        """Positions in the order of execution. Of a module's several calls, the one that stands out counts."""
        onsets = self._step.frame.onsets
        return self._part.positions if onsets is None else onsets.take(self._part.positions)

    @property
    def are_shards(self) -> Mask:
        """Whether each covers only this rank's piece of a parameter."""
        are_shards: Mask = self._step.frame.key_table.shares.columns(self.ids)[1] > 1
        return are_shards

    @property
    def subjects(self) -> Indices:
        """The ids of the rows' modules or parameters."""
        return self._part.subjects

    def kind(self, row: int) -> str:
        return self._step.frame.key_table.keys[int(self.ids[row])].kind

    def name(self, row: int) -> str:
        return self._step.frame.key_table.keys[int(self.ids[row])].name

    def subject(self, row: int) -> str:
        """The row's module or parameter: its name without `:index` or `:key`."""
        return subject_of(self.name(row))

    def names(self, rows: Indices) -> list[str]:
        return [self.name(row) for row in rows.tolist()]

    def first(self, mask: Mask) -> int | None:
        """The earliest row for which `mask` holds."""
        rows = np.flatnonzero(mask)
        return int(rows[self.onsets[rows].argmin()]) if len(rows) else None

    def by_subject(self, column: Column, subjects: Indices, absent: float = np.nan) -> Column:
        """One of this object's columns, lined up with other modules or parameters."""
        own = self.subjects
        values = np.full(len(self._step.subjects.names), absent)
        values[own] = column
        lined: Column = values.take(subjects)
        return lined


class Step:
    def __init__(self, frame: Frame, layout: _Layout, past: Past) -> None:
        self.number = frame.step
        self.frame = frame
        #: By tag, such as `overview/loss`.
        self.scalars = frame.scalars
        #: What the probes have noticed. docs/rules.md lists them.
        self.signals = frame.signals
        self.subjects = layout.subjects
        self.is_skipped = frame.is_skipped
        #: False if the script has ended before any optimizer stepped.
        self.is_finished = SKIPPED in frame.scalars
        self.past = past
        is_usual = past.has_usual_passes(frame) & past.has_usual_head(layout.head, frame.step)
        # Only an update tells how many of the passes the script has skipped.
        is_usual &= self.is_finished or "further_passes" not in frame.signals
        #: None if the loss has other terms than usual: as in a GAN's other turn, another task's, or after a skip.
        self.comparable_loss = frame.scalars.get(LOSS) if is_usual else None
        #: Whether another kind of loss has just become the usual one, so that earlier ones are no guide.
        self.has_new_loss = past.take_change() or "new_stage" in frame.signals
        #: Whether the script has just put the weights and the optimizer back to their start, early in the run.
        self.follows_undone_trial = False
        self._layout = layout
        #: Rules ask for a dozen signals that a healthy step lacks, and one search of this rules each out.
        self._all_signal_names = "".join(frame.signals)
        self._rows: dict[tuple[tuple[str, ...], str], Rows] = {}

    def rows(self, *kinds: str, suffix: str = "") -> Rows:
        """Those of the given kinds, and with `suffix` only those whose name ends in it."""
        key = kinds, suffix
        if key not in self._rows:
            parts = self._layout.parts
            self._rows[key] = Rows(self, parts.get(key) or parts.setdefault(key, _Part(self._layout, *key)))
        return self._rows[key]

    def enclosing(self, name: str) -> str:
        """The nearest module around this one that has run. A container, such as a ModuleList, never does."""
        outputs = self.rows("activation")
        ran = {self.subjects.names[each] for each in outputs.subjects.tolist()}
        while name != ROOT:
            name = owner_of(name)
            if found := next((each for each in (name, f"{name}.{ROOT}") if each in ran), None):
                return found
        return ROOT

    def named_signals(self, signal: str) -> dict[str, float]:
        """The values of the signals `<signal>/<name>`, by name."""
        prefix = f"{signal}/"
        if prefix not in self._all_signal_names:
            return {}
        return {name.removeprefix(prefix): value for name, value in self.signals.items() if name.startswith(prefix)}

    @property
    def passes(self) -> float:
        """The number of backward passes."""
        return 1 + self.signals.get("further_passes", 0)

    @property
    def reset_optimizers(self) -> list[str]:
        """Their classes. Where the count of steps is on a device, the signal comes after any load, and may be 0."""
        return [name for name, was_reset in self.named_signals("optimizer_reset").items() if was_reset]

    @cached_property
    def values_put_out(self) -> float:
        """By all measured modules, which stands for the batch's size."""
        return float(self.rows("activation").moments.count.sum())

    @cached_property
    def rates(self) -> dict[str, float]:
        """The learning rates of the groups that have stepped, by tag."""
        return {tag: value for tag, value in self.scalars.items() if tag == RATE or tag.startswith(f"{RATE}/")}

    @cached_property
    def rms(self) -> Column:
        mean, std = self.frame.moments.mean, self.frame.moments.std
        return np.sqrt(mean * mean + std * std)

    @cached_property
    def peak(self) -> Column:
        peak: Column = np.maximum(np.maximum(self.frame.moments.max, -self.frame.moments.min), 0)
        return peak

    def release(self) -> None:
        """Rows and their step refer to each other, and should not have to wait for the garbage collector."""
        self._rows.clear()


class _Usual:
    """The first of several things that take turns, for as long as it keeps coming."""

    def __init__(self) -> None:
        self._value: object = None
        self._seen_at = -USUAL_STEPS - 1
        self._latest: object = None
        self._in_a_row, self._came_alone = 0, False
        self.has_changed = False

    def has(self, value: object, step: int) -> bool:
        self._in_a_row = self._in_a_row + 1 if value == self._latest else 1
        self._latest = value
        is_outnumbered = self._came_alone and self._in_a_row >= STEADY_STEPS
        if value == self._value or is_outnumbered or step > self._seen_at + USUAL_STEPS:
            self.has_changed = self._value not in (None, value)
            self._value, self._seen_at, self._came_alone = value, step, self._in_a_row == 1
        return value == self._value


class Past:
    """Makes each `Step`, and remembers how large the last steps' activations were."""

    def __init__(self) -> None:
        self._subjects, self._of_keys = Subjects(), Memory(-1)
        self._forget_the_usual()
        self._layouts: dict[bool, _Layout] = {}
        self._activations: deque[tuple[int, Indices, Column]] = deque(maxlen=HISTORY_STEPS)

    def begin(self, frame: Frame) -> Step:
        self._subjects.learn(frame.signals)
        if "new_stage" in frame.signals:
            self._forget_the_usual()
        layout = self._layouts.get(has_rows := bool(len(frame.key_ids)))
        if layout is None or not np.array_equal(layout.key_ids, frame.key_ids):
            layout = self._layouts[has_rows] = _Layout(frame, self._subjects, self._of_keys)
        self._plan.mark(step := Step(frame, layout, self))
        return step

    def aside(self, frame: Frame) -> Step:
        """One that leaves no trace in what counts as usual."""
        other = copy(self)
        other._forget_the_usual()
        return other.begin(frame)

    def forget_a_lone_head(self, step: int) -> None:
        """Other `targets` give it another name. Where tasks take turns, the next head may be another task's."""
        if step > self._other_head_at + USUAL_STEPS:
            self._heads = _Usual()

    def _forget_the_usual(self) -> None:
        self._passes, self._heads, self._plan = _Usual(), _Usual(), PlannedChanges()
        self._other_head_at: int = -USUAL_STEPS - 1

    def take_change(self) -> bool:
        has_changed = self._passes.has_changed or self._heads.has_changed
        self._passes.has_changed = self._heads.has_changed = False
        return has_changed

    def has_usual_passes(self, frame: Frame) -> bool:
        """The loss of a batch that the script has skipped adds to the next one's."""
        idle, discarded = frame.signals.get("idle_optimizers", 0.0), frame.signals.get("discarded_passes", 0.0)
        return self._passes.has((idle, discarded), frame.step)

    def has_usual_head(self, head: str | None, step: int) -> bool:
        """Where tasks take turns, a step without rows may be any of them."""
        if head is None:
            return step > self._other_head_at + USUAL_STEPS
        if not (is_usual := self._heads.has(head, step)):
            self._other_head_at = step
        return is_usual

    def end(self, step: Step) -> None:
        if len(rows := step.rows("activation")):
            self._activations.append((step.number, rows.ids, rows.rms))
        step.release()

    def activations(self, ids: Indices) -> tuple[list[int], Column]:
        """The last measured steps before this one, and the rms of these rows in each. NaN where one had none."""
        sizes = lined_up([(known, rms) for _, known, rms in self._activations], ids)
        return [number for number, _, _ in self._activations], sizes

    def growth(self, key_id: int, now: float | None = None) -> str | None:
        """Such as `40-fold in 30 steps`, if the activation has at least tripled."""
        steps, sizes = self.activations(np.array([key_id]))
        seen = [(number, size) for number, size in zip(steps, sizes[:, 0].tolist(), strict=True) if size > 0]
        if len(seen) < 2 or (factor := (now or seen[-1][1]) / seen[0][1]) < 3:
            return None
        return f"{float(f'{factor:.2g}'):,g}-fold in {seen[-1][0] - seen[0][0] + bool(now)} steps"
