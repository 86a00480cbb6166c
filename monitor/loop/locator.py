"""Knows which module is running, in forward and in backward, and puts no hook on the graph to know it.

Autograd numbers its nodes in the order they are made. Noting the next number whenever a module is entered or left
is enough to tell later which module made the node that backward is running.
"""

from __future__ import annotations

import threading
from array import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from typing import Any, Literal

from torch import nn

from monitor import torch_private
from monitor.loop.call_stack import CallStack, OpenCall
from monitor.loop.global_hooks import GLOBAL_HOOKS
from monitor.loop.holdings import managed_by
from monitor.loop.interception import BACKWARD_PASSES
from monitor.loop.names import Named
from monitor.notes import Notes
from monitor.torch_private import fsdp, stacks

#: The names of the running modules, outermost first.
Path = tuple[str, ...]
Phase = Literal["forward", "backward", "recompute", ""]

#: A timeline forgets its older half beyond this length, or beyond that of so many passes of a large model.
MIN_TIMELINE, PASSES_KEPT = 1 << 16, 128


class _Known:
    """A module, with the path of its last call."""

    __slots__ = ("above", "name", "path")

    def __init__(self, name: str) -> None:
        self.name = name
        self.above: Path = ()
        self.path: Path = (name,)


class Visit(OpenCall):
    __slots__ = ("above", "known", "path")

    def __init__(self, module: nn.Module, known: _Known, above: Path, path: Path) -> None:
        self.module = module
        self.late_hook = None
        self.known = known
        self.above = above
        #: The same object as `above` for a module inside its own wrapper.
        self.path = path


class _Timeline:
    """One thread's, as each thread numbers its nodes by itself."""

    def __init__(self) -> None:
        self.numbers = array("q", [-1])
        self.paths: list[Path] = [()]
        #: The backward pass, and the task within it, in which this thread last recomputed a module.
        self.recomputed_in = -1, -1

    def note(self, path: Path, limit: int) -> None:
        number, numbers = torch_private.next_node_number(), self.numbers
        if numbers[-1] == number:
            self.paths[-1] = path
            return
        numbers.append(number)
        self.paths.append(path)
        if len(numbers) > limit:
            del numbers[1 : limit // 2], self.paths[1 : limit // 2]


class _Timelines(threading.local):
    def __init__(self) -> None:
        self.own = _Timeline()


class Locator(CallStack[Visit]):
    def __init__(self, notes: Notes) -> None:
        super().__init__()
        self.notes = notes
        self._watched: dict[int, _Known] = {}
        self._owners: dict[int, _Known] = {}
        self._fsdp_units: set[str] = set()
        self._limit = MIN_TIMELINE
        self._timelines = _Timelines()
        self._timeline_of_backward = self._timelines.own
        self._passes = self._open_passes = 0

    def attach(self, stack: ExitStack) -> None:
        stack.enter_context(BACKWARD_PASSES.joined(self))
        stack.enter_context(GLOBAL_HOOKS.joined(self))
        stack.callback(self.listen, False)

    def watch(self, modules: Iterable[Named[nn.Module]]) -> None:
        self._watched, self._owners, self._fsdp_units = {}, {}, set()
        for each in modules:
            known = _Known(each.name)
            # A wrapper communicates for its module, before and after calling it.
            self._watched.update((id(layer), known) for layer in [*each.wrappers, each.item])
            owned = [
                *torch_private.own_parameters(each.item).values(),
                *map(fsdp.flat_parameter, each.wrappers),
            ]
            self._owners.update((id(parameter), known) for parameter in owned if parameter is not None)
            if any(any(managed_by(layer)) for layer in [*each.wrappers, each.item]):
                self._fsdp_units.add(each.name)
        self._limit = max(MIN_TIMELINE, 2 * PASSES_KEPT * len(self._watched))

    def listen(self, is_listening: bool) -> None:
        if is_listening != self.is_listening:
            self._unwind(self._running.calls, 0)
            self.is_listening = is_listening
            GLOBAL_HOOKS.update()

    def locate(self) -> tuple[Path, Phase]:
        """The phase is empty outside the model's passes."""
        if not ((calls := self._running.calls) or self._open_passes):
            return (), ""
        is_backward = torch_private.graph_task_id() >= 0
        if calls and not stacks.is_in_module_call():
            self._unwind(calls, 0)
        if calls:
            return calls[-1].path, "recompute" if is_backward else "forward"
        return (self._path_of_current_node(), "backward") if is_backward else ((), "")

    def up_to_fsdp_unit(self, path: Path) -> Path:
        """FSDP gathers for backward in a hook on a unit's output, whose node a child of the unit may have made."""
        while path and path[-1] not in self._fsdp_units:
            path = path[:-1]
        return path

    def enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if (known := self._watched.get(id(module))) is None:
            return
        calls, timeline = self._running.calls, self._timelines.own
        if calls and calls[0].module is module:
            self._unwind_if_interrupted(calls)
        if calls:
            above = calls[-1].path
        elif (task := torch_private.graph_task_id()) >= 0:
            above, timeline.recomputed_in = known.above, (self._passes, task)
        else:
            above = ()
        if calls and calls[-1].known is known and calls[-1].module is not module:
            visit = Visit(module, known, above, above)
        else:
            if above != known.above:
                known.above, known.path = above, (*above, known.name)
            visit = Visit(module, known, above, known.path)
            timeline.note(visit.path, self._limit)
        calls.append(visit)
        if torch_private.forward_hooks(module):
            self._end_after_own_hooks(visit)

    def before_backward(self, accumulates: bool, roots: Sequence[Any]) -> None:
        self._passes += 1
        self._open_passes += 1
        self._timeline_of_backward = self._timelines.own
        self.locate()  # forgets calls that were interrupted

    def after_backward(self, started: Any, roots: Sequence[Any], has_failed: bool) -> None:
        self._open_passes -= 1

    def _end_call(self, calls: list[Visit], output: Any) -> None:
        visit = calls.pop()
        if visit.late_hook is not None:
            visit.late_hook.remove()
        self._timelines.own.note(visit.above, self._limit)

    def _unwind(self, calls: list[Visit], depth: int) -> None:
        while len(calls) > depth:
            self._end_call(calls, None)

    def _path_of_current_node(self) -> Path:
        if (node := torch_private.current_node()) is None:
            return ()
        if node.name() == "torch::autograd::AccumulateGrad":
            return known.path if (known := self._owners.get(id(node.variable))) else ()
        # A reentrant checkpoint runs, in a later task, nodes that this thread has made. On a GPU it is another thread.
        timeline = self._timelines.own
        passes, task = timeline.recomputed_in
        if passes != self._passes or torch_private.graph_task_id() <= task:
            timeline = self._timeline_of_backward
        return timeline.paths[bisect_right(timeline.numbers, torch_private.node_number(node)) - 1]
