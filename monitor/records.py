"""What flows from the training thread to the sinks."""

from __future__ import annotations

import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from monitor.alerts import Alert
from monitor.notes import Notes
from monitor.shares import ShareTable
from monitor.stats import Column, Moments
from monitor.stats.moments import Indices
from monitor.tags import SKIPPED

if TYPE_CHECKING:
    from contextlib import ExitStack

    from monitor.config import Config
    from monitor.loop import Target
    from monitor.recording import Recorder


#: The name of the top module.
ROOT = "(root)"
#: A signal named `fact/<fact>/<module or parameter>` holds until it is given again.
FACT = "fact/"
#: The kinds of the `features` probe, and the statistics of each that mean something.
FEATURE_KINDS = {
    "attention_logit": ("max",),
    "router_load": ("min", "max"),
    "router_probability": ("min", "max"),
    **dict.fromkeys(
        [
            "attention_entropy", "router_entropy", "router_similarity", "sign_agreement", "spectral_norm",
            "stable_rank", "fp16_underflow", "fp16_overflow", "fp8_underflow", "fp8_overflow",
        ],
        ("mean",),
    ),
}  # fmt: skip
#: The signal that says over how many values `overview/weight_norm` was taken.
WEIGHT_COUNT = "weight_count"
#: So many of a resume's first steps are held against the earlier attempt's.
CHECKED_STEPS = 3
#: Those of the package's own probes.
KINDS = (
    *("activation", "activation_grad", "input", "input_grad", "watched", "watched_grad", "comm"),
    *("grad", "grad_local", "grad_applied", "weight", "update", "state", "running", *FEATURE_KINDS),
)


def subject_of(name: str) -> str:
    """The module or parameter of a row, without the key of its output or state."""
    return name.partition(":")[0]


def owner_of(name: str) -> str:
    """The module that holds a parameter or a module."""
    return name.rpartition(".")[0] or ROOT


def is_within(name: str, module: str) -> bool:
    """Whether it is that module, or a part of it. Each of several models has a root, as in `student.(root)`."""
    return f"{name}.".startswith(f"{module}.".removesuffix(f"{ROOT}."))


class Key(NamedTuple):
    """What a row measures, such as `Key("grad", "blocks.0.up.weight")`."""

    kind: str
    name: str


class KeyTable:
    """Numbers each key once, so that a step's rows carry integers. It only grows."""

    def __init__(self) -> None:
        self.keys: list[Key] = []
        self.shares = ShareTable(self.keys)
        self._ids: dict[tuple[str, str, bool], int] = {}
        self._kind_codes: dict[str, int] = {}
        self._adding = threading.Lock()
        self._traits: list[tuple[int, bool]] = []
        self._columns: NDArray[np.int16] = np.empty((2, 0), np.int16)

    def id_of(self, kind: str, name: str, is_listed: bool = True) -> int:
        """A row that is not listed counts towards whole-model figures, and is not written itself."""
        try:
            return self._ids[kind, name, is_listed]
        except KeyError:
            # Backward runs one thread for each device.
            with self._adding:
                self._traits.append((self._kind_codes.setdefault(kind, len(self._kind_codes)), is_listed))
                self.keys.append(Key(kind, name))
                return self._ids.setdefault((kind, name, is_listed), len(self.keys) - 1)

    def code_of(self, kind: str) -> int:
        """What stands for the kind in `kind_codes`. -1 if no key has it."""
        return self._kind_codes.get(kind, -1)

    def kind_codes(self, ids: Indices) -> NDArray[np.int16]:
        return self._trait(0, ids)

    def kinds(self, ids: Indices) -> NDArray[np.str_]:
        kinds: NDArray[np.str_] = np.array(list(self._kind_codes), str)[self.kind_codes(ids)]
        return kinds

    def is_listed(self, ids: Indices) -> NDArray[np.bool_]:
        return self._trait(1, ids).astype(bool)

    def is_key_listed(self, key_id: int) -> bool:
        return self._traits[key_id][1]

    def _trait(self, index: int, ids: Indices) -> NDArray[np.int16]:
        if added := self._traits[self._columns.shape[1] :]:
            self._columns = np.hstack([self._columns, np.array(added, np.int16).T])
        values: NDArray[np.int16] = self._columns[index].take(ids)
        return values


class Place(NamedTuple):
    """What the calls from one place in a training loop have in common. docs/collectives.md explains each field."""

    op: str
    group: str
    site: str
    module: str
    phase: str
    members: str
    peer: int


@dataclass(slots=True)
class Collective:
    """One call of a collective on one rank."""

    place: Place
    seq: int
    bytes: int
    #: Counts all of the rank's calls. A call that is waited for after its step is sent again, with the same number.
    order: int
    seconds: float = 0.0
    observed: bool = False
    #: None until its step has ended.
    step: int | None = None
    #: Made by a thread beside training's, such as one that saves a checkpoint. It is not stored.
    is_in_background: bool = False


@dataclass(frozen=True, eq=False)
class Frame:
    """One step of one rank: a row for each key, in order of execution, and the step's scalars.

    A sink may get a step in several frames, such as when `log` is called long after the step.
    """

    step: int
    wall_time: float
    key_table: KeyTable
    key_ids: Indices
    moments: Moments
    scalars: Mapping[str, float]
    #: Counts in the bins of `monitor.stats.histograms`, by key id.
    histograms: Mapping[int, Column] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    collectives: tuple[Collective, ...] = ()
    #: In a job of several ranks, the norm of each of `ShareTable.portions`, by label.
    portions: Mapping[str, float] = field(default_factory=dict)
    #: What the probes have noticed for the rules. They are stored, and get no chart.
    signals: Mapping[str, float] = field(default_factory=dict)
    #: Each row's place among all of the step's measurements. Of a key's several, the first that stands out counts.
    #: None if no key had several.
    onsets: Indices | None = None
    #: Those that this step raised, and earlier ones into which repeats have been folded.
    alerts: tuple[Alert, ...] = ()
    updated_alerts: tuple[Alert, ...] = ()
    #: Each writes files of its own into the attempt's folder, such as the step's trace.
    files: tuple[Callable[[Path], None], ...] = ()
    #: How training was set up, in the first frame.
    setup: Mapping[str, object] | None = None

    @property
    def keys(self) -> list[Key]:
        return [self.key_table.keys[key_id] for key_id in self.key_ids.tolist()]

    @property
    def kinds(self) -> NDArray[np.str_]:
        return self.key_table.kinds(self.key_ids)

    @property
    def is_skipped(self) -> bool:
        return bool(self.signals.get("skipped", self.scalars.get(SKIPPED)))

    def with_rows(self, rows: NDArray[np.bool_]) -> Frame:
        frame = self
        if not rows.all():
            onsets = None if self.onsets is None else self.onsets[rows]
            frame = replace(self, key_ids=self.key_ids[rows], moments=self.moments[rows], onsets=onsets)
        frame.key_ids.flags.writeable = frame.moments.matrix.flags.writeable = False
        return frame

    def without_rows(self) -> Frame:
        return replace(self, key_ids=self.key_ids[:0], moments=self.moments[:0], histograms={}, onsets=None)

    def only_rows(self) -> Frame:
        rows = self.key_table, self.key_ids, self.moments
        return Frame(self.step, self.wall_time, *rows, {}, self.histograms, onsets=self.onsets)


class Gap(NamedTuple):
    """Steps that were lost, with both ends included."""

    first_step: int
    last_step: int
    cause: str


@dataclass(frozen=True)
class Attempt:
    """One process's part in a run, from `monitor()` to `close()`. Sinks are built from it."""

    config: Config
    folder: Path
    rank: int
    world_size: int
    first_step: int
    #: Where a sink can tell the user something.
    notes: Notes
    #: The user's own SummaryWriter, if they gave one.
    summary_writer: Any = None
    #: The same on all ranks that started together, and larger for a later start. 0 if the ranks could not agree.
    job: int = 0
    #: Those given to `on_alert`. The list may still grow.
    callbacks: Sequence[Callable[[Alert], object]] = ()
    #: The name of the one that measures.
    kernel: str = ""

    @property
    def recorded_ranks(self) -> list[int]:
        return [rank for rank in self.config.ranks or range(self.world_size) if rank < self.world_size]


class Probe(Protocol):
    """Chooses what to measure, on the training thread. Built from the `Config`."""

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        """Subscribes to `target.events`. Anything else that it installs goes on `stack`."""


class Sink(Protocol):
    """Takes frames somewhere, on the writer thread. Built from an `Attempt`."""

    def write(self, frame: Frame) -> None: ...

    def flush(self) -> None:
        """Called every second while frames arrive, and after the last one."""
