"""Measures a tensor that a functional collective is still filling, once training itself has waited for it."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from time import perf_counter

from torch import Tensor

from monitor.collectives.in_flight import storage_address
from monitor.collectives.interception import TENSOR_WAITS
from monitor.config import Config
from monitor.loop import Target
from monitor.recording import Recorder


class AwaitedProbe:
    """A row-parallel layer returns such a tensor. Reading it at once would force the wait, and undo the overlap."""

    def __init__(self, config: Config) -> None:
        self._waiting: dict[int, list[Callable[[], None]]] = {}
        self._is_installed = False

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        self.notes, self._recorder = recorder.notes, recorder
        self._installed = stack.enter_context(ExitStack())
        stack.callback(self._waiting.clear)
        recorder.when_filled = self._when_filled
        target.events.step_ending.subscribe(self._before_step_ends)

    def after_wait(self, address: int, seconds: float) -> None:
        started = perf_counter()
        for callback in self._waiting.pop(address, ()):
            callback()
        self._recorder.hook_seconds += perf_counter() - started

    def _when_filled(self, tensor: Tensor, callback: Callable[[], None]) -> None:
        if not self._is_installed:
            self._is_installed = True
            self._installed.enter_context(TENSOR_WAITS.joined(self))
        self._waiting.setdefault(storage_address(tensor), []).append(callback)

    def _before_step_ends(self, is_finished: bool) -> None:
        """What nothing has used in the whole step gets no row."""
        self._waiting.clear()
