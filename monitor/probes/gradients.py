"""Parameter gradients, before and after clipping."""

from __future__ import annotations

import math
from collections.abc import Hashable
from contextlib import ExitStack
from dataclasses import dataclass, field

from torch.optim import Optimizer

from monitor.config import Config
from monitor.kernels import Value
from monitor.loop import Backward, Clipping, Target
from monitor.loop.holdings import STEADY_HOLDINGS, Holding
from monitor.loop.ownership import Holders
from monitor.recording import Recorder, Rows

#: A limit from this size on is taken to have been multiplied by the loss scale, as the gradients then still are.
SCALED_LIMIT = 1000


@dataclass
class _Unclipped:
    """One optimizer's gradients as last measured, waiting for it to step."""

    #: In the parts that another optimizer can take over.
    parts: dict[Holders, Rows] = field(default_factory=dict)
    #: The same with no loss scale taken out, if the script has changed them. It may have taken that out itself.
    parts_as_found: dict[Holders, Rows] = field(default_factory=dict)
    #: The parameters that a backward pass has reached. Another's gradient is a leftover.
    reached: dict[int, Holding] = field(default_factory=dict)
    #: None once clipping has begun.
    marks: list[Hashable] | None = None
    #: The script has since reduced them by hand.
    is_outdated: bool = False
    #: If no backward pass was seen: the id of the first parameter of the clipping that they were measured for.
    clipped_from: int | None = None
    #: The script has taken an earlier pass's gradients away, and may yet combine them with these, as PCGrad does.
    follows_cleared: bool = False

    def are_combined(self) -> bool:
        """Only into new tensors. A change in place may be clipping, and a GAN clears passes too."""
        if not (self.follows_cleared and self.marks):
            return False
        pairs = zip(self.reached.values(), self.marks, strict=False)
        return any(holding.has_replaced(then) for holding, then in pairs)

    def widen_to(self, owned: dict[int, Holding]) -> None:
        marks = dict(zip(self.reached, self.marks or (), strict=False))
        self.reached, self.marks = dict(owned), [marks.get(at) or holding.mark() for at, holding in owned.items()]

    def add_to(self, rows: Rows) -> None:
        for part in self.parts.values():
            rows.extend(part)


class GradientProbe:
    """Nothing says which backward pass is a step's last, so each is measured and the last one kept. Waiting for
    the clipping or the update would lose the NaN that a script finds and clears before either.

    Parameters outside the targets get no row, but count towards `overview/grad_norm`.
    """

    def __init__(self, config: Config) -> None:
        self._options = config.gradients
        self._unclipped: dict[int, _Unclipped] = {}
        #: Since the last update. Without any, what waits is left over, as a generator's pass leaves a critic's.
        self._has_news = False
        #: The optimizers that have applied a pass which another had applied first. What waits for them is no leftover.
        self._followers: set[int] = set()

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        if not self._options.enabled:
            return
        self._target, self._recorder = target, recorder
        self._schedule = recorder.schedule(self._options, "grad", "grad_applied")
        target.events.model_changed.subscribe(self._name_parameters)
        target.events.took_over.subscribe(self._take_over)
        target.events.backward_started.subscribe(self._before_backward)
        target.events.backward_ended.subscribe(self._after_backward)
        target.events.gradients_reduced.subscribe(self._after_reduction)
        target.events.clipping.subscribe(self._before_clipping)
        target.events.left_to_script.subscribe(self._take_as_found)
        target.events.gradients_final.subscribe(self._before_update)
        target.events.step_ending.subscribe(self._before_step_ends)

    def _name_parameters(self) -> None:
        self._grad_ids = self._target.parameter_keys("grad", self._options)
        self._applied_ids = self._target.parameter_keys("grad_applied", self._options, self._options.applied)
        self._find_owned()
        # Positions may have moved. What was measured stays, for a step that never finishes.
        now = {holding.identity: (position, holding) for position, holding in enumerate(self._target.holdings)}
        for pending in self._unclipped.values():
            pending.reached = dict(now[each.identity] for each in pending.reached.values() if each.identity in now)

    def _find_owned(self) -> None:
        holdings, positions_of = self._target.holdings, self._target.positions_of
        self._owned = {id(owner): {i: holdings[i] for i in positions_of(owner)} for owner in self._owners()}

    def _take_over(self, optimizer: Optimizer, positions: list[int]) -> None:
        """This step's gradients have been measured for their former owners."""
        self._find_owned()
        by_holders = self._target.ownership.by_holders
        for rival in self._target.rivals_of(optimizer) & self._unclipped.keys():
            theirs = self._unclipped[rival]
            if reached := {at: theirs.reached.pop(at) for at in positions if at in theirs.reached}:
                own = self._unclipped.setdefault(id(optimizer), _Unclipped())
                own.reached = dict(sorted((own.reached | reached).items()))
                moved, left = (by_holders(list(each)).keys() for each in (reached, theirs.reached))
                for holders in (moved - left) & theirs.parts.keys():
                    own.parts.setdefault(holders, Rows(self._recorder)).extend(theirs.parts.pop(holders))
                # A part that has been split has to be measured again.
                theirs.is_outdated |= bool(moved & left)
                own.is_outdated |= theirs.is_outdated
                own.marks = theirs.marks = None

    def _owners(self) -> list[Optimizer | None]:
        return [*self._target.optimizers.values(), None]

    def _before_backward(self) -> None:
        for pending in self._unclipped.values():
            first = next(iter(pending.reached.values()), None)
            if pending.marks and first and type(first) in STEADY_HOLDINGS:
                pending.follows_cleared |= first.mark() != pending.marks[0]

    def _after_backward(self, backward: Backward) -> None:
        if not self._schedule.due:
            return
        has_reached_all = all(backward.reached)
        for owner in self._owners():
            owned = self._owned[id(owner)]
            if reached := owned if has_reached_all else {i: owned[i] for i in owned if backward.reached[i]}:
                if earlier := self._unclipped.get(id(owner)):
                    reached = dict(sorted((earlier.reached | reached).items()))
                self._measure_unclipped(owner, reached, backward.scale, [backward.marks[i] for i in reached])

    def _after_reduction(self, is_ready: bool) -> None:
        """A script that reduces by hand may go on to divide, so its gradients are read when they are next used."""
        if not self._schedule.due:
            return
        for owner in self._owners():
            pending = self._unclipped.get(id(owner))
            if pending and (pending.marks is None or not is_ready):
                pending.is_outdated = pending.marks is not None
                if pending.is_outdated and pending.reached.keys() != self._owned[id(owner)].keys():
                    # What only other ranks' passes have reached comes with the reduction.
                    pending.widen_to(self._owned[id(owner)])
            elif is_ready:
                # A zero-bubble schedule assigns gradients, in some stages or all, with no backward pass.
                self._measure_unclipped(owner, self._owned[id(owner)], self._target.scaling.on_gradients_of(owner))

    def _before_clipping(self, clipping: Clipping) -> None:
        """Some loops divide or reduce gradients by hand between backward and clipping."""
        for owner in self._owners():
            if (pending := self._unclipped.get(id(owner))) and pending.marks is not None:
                marks = list(map(self._target.gradient_marks().__getitem__, pending.reached))
                if pending.is_outdated or (marks != pending.marks and None not in marks):
                    self._measure_changed(owner, pending.reached, clipping)
                self._unclipped[id(owner)].marks = None
                self._measure_derived(owner, self._unclipped[id(owner)])
            elif owner is not None and (pending is None or pending.clipped_from is not None):
                self._measure_assigned(owner, clipping)

    def _measure_changed(self, owner: Optimizer | None, reached: dict[int, Holding], clipping: Clipping) -> None:
        scaling = self._target.scaling
        self._measure_unclipped(owner, reached, scaling.on_gradients_of(owner))
        if (
            owner is not None
            and scaling.is_scaled(owner)
            and (clipping.limit < SCALED_LIMIT or clipping.limit == math.inf)
        ):
            self._measure_parts(as_found := _Unclipped(), list(reached), 1.0)
            self._unclipped[id(owner)].parts_as_found = as_found.parts

    def _take_as_found(self, optimizer: Optimizer) -> None:
        if pending := self._unclipped.get(id(optimizer)):
            pending.parts = {
                holders: pending.parts_as_found.get(holders, own) for holders, own in pending.parts.items()
            }

    def _measure_assigned(self, owner: Optimizer, clipping: Clipping) -> None:
        """For gradients that a CUDA graph has made, or that were assigned, as after torch.autograd.grad."""
        if not self._schedule.due:
            return
        owned, clipped = self._owned[id(owner)], set(map(id, clipping.parameters))
        if not (positions := [at for at, holding in owned.items() if id(holding.parameter) in clipped]):
            return
        pending = self._unclipped.get(id(owner))
        if pending is None or pending.clipped_from == id(clipping.parameter):
            pending = self._unclipped[id(owner)] = _Unclipped(clipped_from=id(clipping.parameter))
        self._measure_more(owner, pending, positions)

    def _measure_derived(self, owner: Optimizer | None, pending: _Unclipped) -> None:
        """After torch.autograd.grad, a gradient that no pass has reached was assigned, and is no leftover."""
        if owner is not None and self._target.step_of_unmeasured_pass == self._recorder.step:
            self._measure_more(owner, pending, self._target.positions_of(owner))

    def _measure_more(self, owner: Optimizer, pending: _Unclipped, positions: list[int]) -> None:
        """Groups may be assigned and clipped one after another."""
        new = [at for at in positions if at not in pending.reached]
        self._measure_parts(pending, new, self._target.scaling.on_gradients_of(owner))
        pending.reached |= {at: self._target.holdings[at] for at in new}

    def _measure_unclipped(
        self, owner: Optimizer | None, reached: dict[int, Holding], scale: Value, marks: list[Hashable] | None = None
    ) -> None:
        pending = _Unclipped(reached=reached, marks=marks or [holding.mark() for holding in reached.values()])
        self._measure_parts(pending, list(reached), scale)
        if earlier := self._unclipped.get(id(owner)):
            pending.follows_cleared = earlier.follows_cleared
            for part in earlier.parts.values():
                self._recorder.rows.supersede(part)
        self._unclipped[id(owner)] = pending

    def _measure_parts(self, pending: _Unclipped, positions: list[int], scale: Value) -> None:
        self._has_news = True
        for holders, part in self._target.ownership.by_holders(positions).items():
            self._measure(pending.parts.setdefault(holders, Rows(self._recorder)), self._grad_ids, part, scale)

    def _before_update(self, optimizer: Optimizer) -> None:
        pending = self._unclipped.pop(id(optimizer), None)
        if not self._schedule.due:
            return
        rows, positions = self._recorder.rows, self._target.positions_of(optimizer)
        scale = self._target.scaling.on_gradients_of(optimizer)
        rows.signal("gradients_measured")
        if not self._has_news:
            self._followers.add(id(optimizer))
        if pending is None:
            # Neither a backward pass nor clipping was seen.
            self._measure(rows, self._grad_ids, positions, scale)
            if self._target.has_compiled_clipping:
                self._recorder.notes.say(
                    "backward and the clipping both run inside torch.compile, so grad and overview/grad_norm are those "
                    "after clipping, and hide spikes. Clip outside the compiled function."
                )
        elif pending.is_outdated or pending.are_combined():
            self._measure(rows, self._grad_ids, list(pending.reached), scale)
        else:
            if pending.clipped_from is not None:
                self._measure_more(optimizer, pending, positions)
            self._measure_derived(optimizer, pending)
            pending.add_to(rows)
        # Always read again: clipping through `.data` leaves no trace in a tensor's version.
        self._measure(rows, self._applied_ids, positions, scale)
        self._has_news = False

    def _before_step_ends(self, is_finished: bool) -> None:
        owners = list(self._unclipped) if self._has_news and not is_finished else [id(None)]
        # The script may have given up over one optimizer's gradients after another had stepped.
        if not self._has_news and self._unclipped and self._recorder.errors.ending_error() is not None:
            owners += self._followers
        for owner in owners:
            if pending := self._unclipped.pop(owner, None):
                pending.add_to(self._recorder.rows)

    def _measure(self, rows: Rows, key_ids: list[int], positions: list[int], scale: Value) -> None:
        rows.measure_many(*self._target.gradients_at(positions, key_ids), scale)
