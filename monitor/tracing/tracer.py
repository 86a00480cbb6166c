"""Follows module calls, operations and backward passes, and gives each a record."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from monitor import torch_private
from monitor.kernels import Value
from monitor.loop.global_hooks import GLOBAL_HOOKS
from monitor.loop.interception import BACKWARD_PASSES
from monitor.loop.tensors import tensors_by_path
from monitor.notes import Notes
from monitor.torch_private import distributed, frame_above, graph_task_id, modes, stacks
from monitor.tracing import functions
from monitor.tracing.arguments import Named
from monitor.tracing.backward import BackwardRecords, edges_of
from monitor.tracing.buffer import Record, TraceBuffer
from monitor.tracing.callers import Callers, Site
from monitor.tracing.catalogue import Catalogue
from monitor.tracing.operations import Operations
from monitor.tracing.switch import Switch
from monitor.tracing.visits import TracedModules, Visit, Visits


class Tracer:
    """Of one step. Once installed, it begins at the first training call of a module, or when it is told to.

    Args:
        is_wanted: Asked once, when it would begin.
    """

    def __init__(
        self,
        level: str,
        catalogue: Catalogue,
        buffer: TraceBuffer,
        modules: TracedModules,
        notes: Notes,
        loss_scale: Callable[[], Value] = lambda: 1.0,
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> None:
        self.notes, self.buffer, self.modules = notes, buffer, modules
        self.is_listening = self.has_begun = False
        self._level, self._catalogue, self._is_wanted = level, catalogue, is_wanted
        self._visits = Visits(modules, self._end_visit)
        self._backward, self._callers = BackwardRecords(buffer, notes, loss_scale), Callers()
        self._operations = Operations(level, catalogue, buffer, self._visits, self._backward, self._callers, notes)
        self._switch = Switch(level, catalogue, self._operations.run)
        self._site_of_update: Site | None = None
        self._installed = ExitStack()

    def install(self) -> None:
        self.is_listening, stack = True, self._installed
        stack.enter_context(GLOBAL_HOOKS.joined(self))
        GLOBAL_HOOKS.update()
        stack.enter_context(BACKWARD_PASSES.joined(self))
        stack.enter_context(self._switch.catching_up())
        stack.enter_context(modes.around_compiled_calls(self._before_compiled_call, self._switch.resume))

    def begin(self) -> None:
        self._operations.start_pass()
        if self._has_begun_now():
            self._switch.turn(True)

    def close(self) -> None:
        """Can be called again, for a mode that torch had taken off at the time and has put back."""
        self._backward.close()
        self.stop()

    def stop(self) -> None:
        """What has been recorded still gets its backward records, until `close`."""
        self.is_listening = self._operations.is_open = False
        self._switch.turn(False)
        self._visits.forget()
        self._installed.close()

    def say_unmatched(self) -> None:
        self._catalogue.say_unmatched(self._operations.own_names)

    def before_optimizer(self) -> None:
        """If it has a closure, the model's next call turns the mode on again."""
        self._switch.turn(False)

    def before_update(self) -> None:
        """Above `level: aten`, an optimizer's operations are left out: they differ with how it batches parameters."""
        self._operations.end_pass(is_final=True)
        self._site_of_update = self._callers.site(frame_above(1))
        self._switch.turn(self._has_begun_now() and self._level == "aten")

    def note(self, kind: str, op: str, module: str, inputs: Named) -> Record | None:
        """A record of something that is no call of a module or an operation."""
        site = self._site_of_update if kind == "update" else self._callers.site(frame_above(1))
        record = Record(kind, op, module, None, site, self._operations.phase)
        if self.buffer.add(record) is None:
            return None
        with modes.without_function_modes():
            self.buffer.see(record, False, inputs)
        return record

    def enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        try:
            with modes.without_function_modes():
                self._enter(module, args)
            self._switch.enter_module(module)
        except Exception as error:
            self.notes.failure("the trace", error)

    def exit(self, module: nn.Module, output: Any) -> None:
        try:
            self._switch.leave_module(module)
            with modes.without_function_modes():
                self._visits.exit(module, output)
        except Exception as error:
            self.notes.failure("the trace", error)

    def before_backward(self, accumulates: bool, roots: Sequence[Any]) -> list[modes.Mode]:
        self._backward.start_pass()
        self._operations.start_pass()
        # A forward pass that is compiled whole calls no hook.
        return self._switch.lend() if (self.has_begun or accumulates) and self._has_begun_now() else []

    def after_backward(self, started: list[modes.Mode] | None, roots: Sequence[Any], has_failed: bool) -> None:
        self._switch.take_back(started or [])
        if self._visits.innermost() is None:
            self._operations.end_pass(is_final=False)

    def _has_begun_now(self) -> bool:
        if self.is_listening and not self.has_begun:
            if not self._is_wanted():
                self.close()
                return False
            self.has_begun = True
            functions.LISTENERS.append(self._operations.run_function)
            self._installed.callback(functions.LISTENERS.remove, self._operations.run_function)
            for added in self._catalogue.own_functions:
                self._installed.enter_context(functions.rebound(*added))
        return self.is_listening

    def _before_compiled_call(self) -> bool:
        if self.has_begun and self._level != "modules":
            self.notes.say(
                "a trace does not look inside torch.compile, as that would change what is compiled. To trace those "
                'operations, run with torch.compiler.set_stance("force_eager").'
            )
        return self._switch.pause()

    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if (known := self.modules.known.get(id(module))) is None or self._operations.is_rerunning:
            return
        self._visits.enter(module, args)
        outer = self._visits.innermost()
        is_pass = outer is None and graph_task_id() < 0
        if is_pass and (self.has_begun or (torch.is_grad_enabled() and not distributed.is_inferring_shapes())):
            self.begin()
        is_wrapped = outer is not None and outer.known is known and outer.module is not module
        if not (self.has_begun and self.is_listening) or is_wrapped or torch_private.is_in_function_transform():
            return
        self._visits.start_module(visit := Visit(module, known))
        if known.is_chosen:
            parent = None if outer is None else outer.record
            site = self._callers.site(frame_above(1)) or (parent.site if parent else None)
            record = Record("module", known.kind, known.name, parent, site, "forward", graph_task_id() >= 0)
            visit.record = self.buffer.add(record)
        if visit.record is not None:
            keywords = stacks.keywords_of_current_call()
            if len(args) == 1 and not keywords and isinstance(args[0], Tensor):
                inputs = [("0", args[0])]
            else:
                inputs = tensors_by_path(known.name, dict(enumerate(args)) | keywords, self.notes)
            if self._level == "modules":
                inputs += module.named_parameters(recurse=False)
                visit.edges = edges_of(inputs)
            self.buffer.see(visit.record, False, inputs)

    def _end_visit(self, visit: Visit, output: Any) -> None:
        if (record := visit.record) is not None and self.is_listening:
            with modes.without_function_modes():
                is_one = isinstance(output, Tensor)
                outputs = [("0", output)] if is_one else tensors_by_path(record.module, output, self.notes)
                self.buffer.see(record, True, outputs)
                self._operations.claim_nodes(record, visit.first_node)
                self._backward.follow(record, outputs, visit.first_node, None if record.has_children else visit.edges)
