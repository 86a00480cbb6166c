"""Notices an optimizer whose state has been lost, rolled back or dropped in part."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.optim import Optimizer

from monitor import torch_private
from monitor.kernels import Kernels, Value, is_plain
from monitor.loop import Target
from monitor.loop.optimizers import state_of
from monitor.loop.turns import IDLE_STEPS
from monitor.recording import Recorder
from monitor.recording.signals import SIGNAL

#: An optimizer's own count of steps that says it has only just begun, and the steps after which that is a loss.
FRESH_STEPS, USED_STEPS = 1, 5
#: After a resume, each optimizer that was in use steps within so many steps.
RESUMING_STEPS = 100


class _Stepped(NamedTuple):
    """An optimizer, as its last update left it."""

    #: Its own count of steps. If that is on a device: the updates since anything else wrote to it.
    known_count: float
    #: A count on a device cannot be read, but this shows when anything else has written to it.
    count_mark: Hashable
    parameters_with_state: int


class StateResets:
    """`count_as_replaced` gets the names of the parameters whose state begins anew."""

    def __init__(self, target: Target, recorder: Recorder, count_as_replaced: Callable[[Iterable[str]], None]) -> None:
        self._target, self._recorder, self._count_as_replaced = target, recorder, count_as_replaced
        #: For each optimizer that has had state.
        self._stepped: dict[int, _Stepped] = {}
        self._was_fresh: bool | Tensor = False
        self._was_count_written = False

    def attach(self) -> None:
        self._target.events.optimizer_started.subscribe(self._before_update)
        self._target.events.optimizer_ended.subscribe(self._after_update)

    def _before_update(self, optimizer: Optimizer) -> None:
        last, count = self._stepped.get(id(optimizer)), _count_of(optimizer, self._recorder.kernels)
        if last is not None and 0 < _states_in(optimizer) < last.parameters_with_state:
            self._count_dropped_state(optimizer)
        self._was_count_written = last is None or _mark_of(optimizer) != last.count_mark
        # One that starts later is a later stage's, and rightly new.
        within = IDLE_STEPS if self._target.rivals_of(optimizer) else RESUMING_STEPS
        resumed_at = self._recorder.first_step if self._recorder.step < self._recorder.first_step + within else 0
        is_used = (resumed_at if last is None else last.known_count) >= USED_STEPS
        if not state_of(optimizer):
            self._was_fresh = resumed_at > 1 or last is not None  # some loops count from 1
        elif count is None:
            self._was_fresh = is_used and last is None and _has_no_momentum(optimizer)
        else:
            is_suspect = self._was_count_written if isinstance(count, Tensor) else count <= FRESH_STEPS
            self._was_fresh = is_used and is_suspect and _has_only_begun(optimizer, self._recorder.kernels)
        is_late = last is None and self._recorder.step >= resumed_at + IDLE_STEPS
        if self._was_fresh is not False and is_late and len(self._target.optimizers) > 1:
            self._recorder.rows.signal("late_first_turn")

    def _count_dropped_state(self, optimizer: Optimizer) -> None:
        """As after resizing an embedding, or merging an adapter. Those parameters count their steps anew."""
        states, named = state_of(optimizer), self._target.named_parameters()
        positions = self._target.positions_of(optimizer)
        self._count_as_replaced(
            named[at].name for at in positions if not states.get(self._target.holdings[at].parameter)
        )

    def _after_update(self, optimizer: Optimizer, skipped: Value) -> None:
        # Plain SGD never has any.
        if not any(state_of(optimizer).values()):
            return
        count, rows = _count_of(optimizer, self._recorder.kernels), self._recorder.rows
        if self._was_fresh is not False and count is None:
            # Behind a loss with a weight of 0 there has never been any momentum, and there is still none.
            with torch_private.unobserved():
                self._was_fresh = self._was_fresh > _has_no_momentum(optimizer)
        if self._was_fresh is not False:
            rows.signal(f"optimizer_reset/{type(getattr(optimizer, 'original', optimizer)).__name__}", self._was_fresh)
        last = self._stepped.get(id(optimizer))
        if count is not None:
            if last is None:
                rows.set(f"{SIGNAL}optimizer_steps", count)
            elif self._was_count_written if isinstance(count, Tensor) else count < last.known_count:
                rows.set(f"{SIGNAL}rolled_back_to", count)
                if not isinstance(count, Tensor) and FRESH_STEPS < count < last.known_count - USED_STEPS:
                    self._tell_of_rollback(last.known_count + 1 - count)
        if isinstance(count, Tensor):
            count = 1 if last is None or self._was_count_written else last.known_count + 1
        self._stepped[id(optimizer)] = _Stepped(count or 0, _mark_of(optimizer), _states_in(optimizer))

    def _tell_of_rollback(self, steps: float) -> None:
        self._recorder.notes.say(
            f"the optimizer has been rolled back by {steps:,.0f} steps, and the monitor counts on, from step "
            f"{self._recorder.step:,}. If the script's own count has gone back too, call close() and "
            "monitor(model, optimizer, step=N) after loading, so that the two agree.",
            topic="rollback",
        )


def _states_in(optimizer: Optimizer) -> int:
    states = list(state_of(optimizer).values())
    return len(states) - states.count({})


def _counter_of(optimizer: Optimizer) -> Any:
    state = next(iter(state_of(optimizer).values()), None)
    return state.get("step") if isinstance(state, dict) else None


def _mark_of(optimizer: Optimizer) -> Hashable:
    return torch_private.write_mark(count) if type(count := _counter_of(optimizer)) is Tensor else None


def _has_only_begun(optimizer: Optimizer, kernels: Kernels) -> bool | Tensor:
    """By every parameter's count. Making state to load into counts one step, and an unused one stays there."""
    counts = [_value_of(each, kernels) for each in _entries(optimizer, "step")]
    if any(each > FRESH_STEPS for each in counts if isinstance(each, float)):
        return False
    return _holds_for_all([each for each in counts if isinstance(each, Tensor)], lambda each: each <= FRESH_STEPS)


def _has_no_momentum(optimizer: Optimizer) -> bool | Tensor:
    """SGD and Muon count no steps. The state that is made to load a checkpoint into holds zeros."""
    found = (each for each in _entries(optimizer, "momentum_buffer") if isinstance(each, Tensor))
    buffers = [each for each in map(torch_private.local_values, found) if is_plain(each) and each.numel()]
    return bool(buffers) and _holds_for_all(buffers, lambda each: ~each.any())


def _holds_for_all(tensors: list[Tensor], test: Callable[[Tensor], Tensor]) -> bool | Tensor:
    """Of those on the first one's device, which is not waited for."""
    if not tensors:
        return True
    with torch_private.unobserved():
        holds = torch.stack([test(each).reshape(()) for each in tensors if each.device == tensors[0].device]).all()
        return bool(holds) if holds.is_cpu else holds


def _entries(optimizer: Optimizer, key: str) -> list[Any]:
    return [each.get(key) for each in state_of(optimizer).values() if isinstance(each, dict)]


def _count_of(optimizer: Optimizer, kernels: Kernels) -> Value | None:
    return _value_of(_counter_of(optimizer), kernels)


def _value_of(count: Any, kernels: Kernels) -> Value | None:
    if type(count) is Tensor and count.numel() == 1:
        return kernels.value(count) if count.is_cpu else count
    return float(count) if isinstance(count, int | float) else None
