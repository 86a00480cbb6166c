"""The modules that a trace knows, and the calls that are running."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from torch import nn

from monitor import torch_private
from monitor.loop.call_stack import CallStack, OpenCall
from monitor.loop.calls import hides_its_module
from monitor.loop.names import Named
from monitor.tracing.backward import Edges
from monitor.tracing.buffer import Record


class Known(NamedTuple):
    name: str
    #: The name of its class.
    kind: str
    is_chosen: bool


class TracedModules:
    def __init__(self, is_chosen: Callable[[Sequence[str]], bool]) -> None:
        #: By id: each module, and the name of the one that owns each parameter.
        self.known: dict[int, Known] = {}
        self.owners: dict[int, str] = {}
        self._is_chosen = is_chosen

    def watch(self, modules: Iterable[Named[nn.Module]]) -> None:
        for each in modules:
            # FSDP2 gives a module a class of its own making.
            known = Known(each.name, type(each.item).__name__.removeprefix("FSDP"), self._is_chosen(each.names))
            self.known.update((id(layer), known) for layer in [each.item, *filter(hides_its_module, each.wrappers)])
            self.owners.update(
                (id(own), each.name) for own in torch_private.own_parameters(each.item).values() if own is not None
            )

    def is_chosen(self, name: str) -> bool:
        return self._is_chosen([name])


class Visit(OpenCall):
    """One running call. That of an operation has no module."""

    __slots__ = ("edges", "first_node", "known", "record")

    def __init__(self, module: Any, known: Known | None, record: Record | None = None) -> None:
        self.module, self.known, self.record, self.late_hook = module, known, record, None
        self.first_node = torch_private.next_node_number()
        self.edges: Edges | None = None


class Visits(CallStack[Visit]):
    def __init__(self, modules: TracedModules, after_module: Callable[[Visit, Any], None]) -> None:
        super().__init__()
        self.modules, self._watched, self._after_module = modules, modules.known, after_module

    def enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """Forgets calls that were interrupted."""
        if (calls := self._running.calls) and calls[0].module is module:
            self._unwind_if_interrupted(calls)

    def innermost(self) -> Visit | None:
        return calls[-1] if (calls := self._running.calls) else None

    def start_module(self, visit: Visit) -> None:
        self._running.calls.append(visit)
        if torch_private.forward_hooks(visit.module):
            self._end_after_own_hooks(visit)

    def run(self, visit: Visit, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        calls = self._running.calls
        depth = len(calls)
        calls.append(visit)
        try:
            return function(*args, **kwargs)
        finally:
            self._unwind(calls, depth)

    def forget(self) -> None:
        self._unwind(self._running.calls, 0)

    def _end_call(self, calls: list[Visit], output: Any) -> None:
        visit = calls[-1]
        self._unwind(calls, len(calls) - 1)
        self._after_module(visit, output)
