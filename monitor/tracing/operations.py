"""Runs each operation that a trace hears of, and records it."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from monitor import torch_private
from monitor.notes import Notes
from monitor.records import ROOT
from monitor.torch_private import graph_task_id, modes, never_compiled
from monitor.tracing import arguments
from monitor.tracing.arguments import Named
from monitor.tracing.backward import BackwardRecords, edges_of
from monitor.tracing.buffer import Record, TraceBuffer
from monitor.tracing.callers import Callers, Site
from monitor.tracing.catalogue import Catalogue, Operation
from monitor.tracing.stability import StabilityCheck
from monitor.tracing.visits import Visit, Visits

_WITHOUT_VALUES = "views", "allocators", "communicates"


class Operations:
    def __init__(
        self,
        level: str,
        catalogue: Catalogue,
        buffer: TraceBuffer,
        visits: Visits,
        backward: BackwardRecords,
        callers: Callers,
        notes: Notes,
    ) -> None:
        self.is_open, self.is_rerunning = True, False
        #: Of what runs outside modules and backward passes.
        self.phase = "forward"
        self._after_backward: int | None = None
        self.own_names: set[str] = set()
        self._is_aten, self._catalogue, self._buffer, self._notes = level == "aten", catalogue, buffer, notes
        self._visits, self._backward, self._callers = visits, backward, callers
        self._stability = StabilityCheck()
        self._thread = threading.get_ident()
        #: By the number of each autograd node: the operator that made it at `level: aten`, and else the module.
        self._makers: dict[int, Record] = {}
        #: Likewise for those of a recomputation, with the pass that it ran in. A device's thread numbers its own.
        self._remakers: dict[int, tuple[Record, int]] = {}
        self._last_node = torch_private.next_node_number() - 1

    def start_pass(self) -> None:
        """What ran since the last backward pass has turned out to prepare another micro-batch."""
        for record in self._buffer.records[self._after_backward :] if self._after_backward is not None else ():
            record.phase = "forward"
        self._thread, self.phase, self._after_backward = threading.get_ident(), "forward", None

    def end_pass(self, is_final: bool) -> None:
        self.phase, self._after_backward = "optimizer", None if is_final else len(self._buffer.records)
        self._remakers.clear()

    def claim_nodes(self, module: Record, first_node: int) -> None:
        """Places what the backward of a custom function calls. Inner modules end, and claim, first."""
        task = graph_task_id()
        for node in range(first_node, torch_private.next_node_number()):
            if task < 0:
                self._makers.setdefault(node, module)
            else:
                self._remakers.setdefault(node, (module, task))

    @never_compiled
    def run_function(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """One of the user's own, which a loader's thread may call too."""
        self.own_names.add(name)
        is_ours = threading.get_ident() == self._thread or graph_task_id() >= 0
        if not is_ours or (operation := self._catalogue.named(name, "own")) is None:
            return function(*args, **kwargs)
        return self.run(operation, function, args, kwargs)

    @never_compiled
    def run(self, operation: Operation, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        visit = versions = None
        try:
            with modes.without_function_modes():
                inputs = arguments.tensors_among([*enumerate(args), *kwargs.items()])
                visit = self._before(operation, inputs, args, kwargs)
                versions = _versions(inputs) if operation.is_checked_for_stability else None
        except Exception as error:
            self._notes.failure("the trace", error)
        if visit is None or visit.record is None:
            return function(*args, **kwargs)
        result = self._visits.run(visit, function, args, kwargs)
        try:
            with modes.without_function_modes():
                written = args[0] if result is None and operation.is_in_place and args else result
                self._after(visit, visit.record, operation, arguments.results_of(written), "out" in kwargs)
                if versions is not None and versions == _versions(inputs) and "out" not in kwargs:
                    self._check_stability(visit.record, function, args, kwargs, result)
        except Exception as error:
            self._notes.failure("the trace", error)
        return result

    def _before(self, operation: Operation, inputs: Named, args: Any, kwargs: dict[str, Any]) -> Visit | None:
        if not self.is_open or self.is_rerunning or torch_private.is_in_function_transform():
            return None
        if self._callers.is_plumbing(frame := torch_private.frame_above(2)):
            return None
        outer, buffer = self._visits.innermost(), self._buffer
        if (record := self._placed(operation, outer, self._callers.site(frame))) is None or not buffer.add(record):
            return None
        record.arguments, visit = arguments.in_words(args, kwargs), Visit(None, None, record)
        unread = ("out", "0") if operation.group == "overwriters" else ("out",)
        if operation.group in _WITHOUT_VALUES:
            buffer.see(record, False, inputs, reads=False)
        elif operation.group == "overwriters" or "out" in kwargs or buffer.has_unwritten:
            for each in inputs:
                buffer.see(
                    record, False, [each], each[0].partition(".")[0] not in unread and not buffer.is_unwritten(each[1])
                )
        else:
            buffer.see(record, False, inputs)
        if self._is_aten and operation.group != "own":
            # Autograd has made the operator's node before a dispatch mode hears of it.
            if (node := visit.first_node - 1) != self._last_node:
                self._last_node = node
                if (task := graph_task_id()) < 0:
                    self._makers[node] = record
                elif record.recompute:
                    self._remakers[node] = record, task
                elif torch.is_grad_enabled():  # as for a gradient penalty
                    self._makers.setdefault(node, record)
        elif operation.group != "views" and record.phase == "forward" and torch.is_grad_enabled():
            visit.edges = edges_of(inputs)
        return visit

    def _placed(self, operation: Operation, outer: Visit | None, site: Site | None) -> Record | None:
        """None for a call in a module that is not chosen."""
        kind, modules = "function" if operation.group == "own" else "op", self._visits.modules
        is_in_backward = graph_task_id() >= 0
        if outer is not None:
            if (parent := outer.record) is None:
                return None
            return Record(
                kind, operation.name, parent.module, parent, site or parent.site, parent.phase, parent.recompute
            )
        # A checkpoint may also hold plain functions. Autograd's own formulas have no Python frame.
        if not is_in_backward or (torch.is_grad_enabled() and site is not None):
            phase = "forward" if is_in_backward else self.phase
            record = Record(kind, operation.name, ROOT, None, site, phase, is_in_backward)
            return record if modules.is_chosen(ROOT) else None
        node = torch_private.current_node()
        if maker := None if node is None else self._maker_of(torch_private.node_number(node)):
            return Record(kind, operation.name, maker.module, self._backward.of(maker), site or maker.site, "backward")
        module = modules.owners.get(id(getattr(node, "variable", None)), ROOT)
        return Record(kind, operation.name, module, None, site, "backward") if modules.is_chosen(module) else None

    def _maker_of(self, node: int) -> Record | None:
        """What a pass has made runs only in a pass that began later."""
        maker, task = self._remakers.get(node, (None, 0))
        return maker if maker is not None and task < graph_task_id() else self._makers.get(node)

    def _after(self, visit: Visit, record: Record, operation: Operation, outputs: Named, has_target: bool) -> None:
        buffer, has_values = self._buffer, operation.group not in _WITHOUT_VALUES
        if operation.group == "allocators":
            buffer.mark_unwritten(outputs)
        if is_filled := has_values and (operation.group == "overwriters" or has_target):
            buffer.mark_written(outputs)
        is_partial = not is_filled and buffer.has_unwritten and any(buffer.is_unwritten(each) for _, each in outputs)
        if operation.scratch:
            buffer.mark_unwritten([each for each in outputs if each[0] in operation.scratch])
            for each in outputs:
                buffer.see(record, True, [each], each[0] not in operation.scratch)
        else:
            buffer.see(record, True, outputs, has_values and not is_partial)
        if visit.edges is not None:
            self._backward.follow(record, outputs, visit.first_node, None if record.has_children else visit.edges)

    def _check_stability(self, record: Record, function: Callable[..., Any], *call: Any) -> None:
        if record.phase == "forward" and not record.recompute:
            self.is_rerunning = True
            try:
                for column, score in self._stability.scores(function, *call).items():
                    self._buffer.score(record, column, score)
            finally:
                self.is_rerunning = False


def _versions(inputs: Named) -> list[int | None]:
    return [None if each.is_inference() else torch_private.version(each) for _, each in inputs]
