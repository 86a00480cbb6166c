"""`ModuleTracker`: which module is running, for tools of your own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import unserializable_hook

from monitor import torch_private
from monitor.loop.locator import Locator, Path, Phase, Visit
from monitor.loop.names import Census
from monitor.loop.target import Models, by_label, by_prefix
from monitor.loop.tensors import tensors_by_path
from monitor.notes import Notes
from monitor.records import ROOT
from monitor.torch_private import stacks

Callback = Callable[[str, Phase], object]


class ModuleTracker:
    """Follows a model's modules through forward, backward and recomputation. It changes no result.

    >>> with ModuleTracker(model, on_enter=lambda name, phase: print(phase, name)) as tracker:
    ...     model(batch).sum().backward()

    Every enter gets its exit, in the reverse order, also after an exception. Modules inside `torch.compile` and
    TorchScript count as the module around them.

    Args:
        model: A module, or a list or dict of them. Names are the monitor's, and the top is `(root)`.
        on_enter: Called with the module's name and `forward`, `backward` or `recompute`.
        on_exit: Likewise.
    """

    def __init__(self, model: Models, on_enter: Callback | None = None, on_exit: Callback | None = None) -> None:
        self._models = by_prefix(by_label(model, nn.Module, "model", "ModuleTracker(model)"))
        self._callbacks = on_enter, on_exit
        self._locator: Locator | None = None
        self._installed = ExitStack()

    def install(self) -> ModuleTracker:
        """Does nothing if it is installed already."""
        if self._locator is None:
            self._locator = _Announcer(self._models, *self._callbacks)
            self._locator.attach(self._installed)
            self._locator.listen(True)
        return self

    def uninstall(self) -> None:
        self._locator = None
        self._installed.close()

    @property
    def path(self) -> Path:
        """The names of the modules that this thread is in, outermost first. Empty outside the model."""
        return () if self._locator is None else self._locator.locate()[0]

    @property
    def current(self) -> str:
        """The innermost of `path`, or `(root)`."""
        return path[-1] if (path := self.path) else ROOT

    @property
    def phase(self) -> Phase:
        """`forward`, `backward`, `recompute`, or empty outside the model's passes."""
        return "" if self._locator is None else self._locator.locate()[1]

    def __enter__(self) -> ModuleTracker:
        return self.install()

    def __exit__(self, *exception: object) -> None:
        self.uninstall()


class _Announcer(Locator):
    """Backward has no calls to hook, so at the edges of each module it catches up with where autograd is."""

    def __init__(self, models: dict[str, nn.Module], on_enter: Callback | None, on_exit: Callback | None) -> None:
        # The callbacks are the user's own code, so their exceptions pass through.
        super().__init__(Notes(strict=True))
        self._models = models
        self._has_callbacks = bool(on_enter or on_exit)
        self._on_enter: Callback = on_enter or (lambda name, phase: None)
        self._on_exit: Callback = on_exit or (lambda name, phase: None)
        self._backward_path: Path = ()
        self._count_modules()

    def enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if id(module) not in self._watched:
            return
        calls = self._running.calls
        if not calls and self._watched[id(module)].name.endswith(ROOT) and not self._census.is_current():
            self._count_modules()
        super().enter(module, args)
        if self._has_callbacks and calls[-1].path is not calls[-1].above:
            self._hook_edges([args, stacks.keywords_of_current_call()])
            self._on_enter(calls[-1].known.name, _phase_of_calls())

    def after_backward(self, started: Any, roots: Sequence[Any], has_failed: bool) -> None:
        super().after_backward(started, roots, has_failed)
        self._move_to(())

    def _end_call(self, calls: list[Visit], output: Any) -> None:
        visit = calls[-1]
        super()._end_call(calls, output)
        if self._has_callbacks and visit.path is not visit.above:
            self._hook_edges(output)
            self._on_exit(visit.known.name, _phase_of_calls())

    def _count_modules(self) -> None:
        self._census = Census(self._models)
        self.watch(self._census.modules.values())

    def _hook_edges(self, value: Any) -> None:
        if torch_private.is_in_function_transform():
            return
        for _, tensor in tensors_by_path("", value, self.notes):
            if tensor.grad_fn is not None:
                tensor.register_hook(unserializable_hook(lambda _: self._catch_up()))
                # Writing to a view cuts the view's own node out of the graph.
                if (base := torch_private.view_base(tensor)) is not None and base.grad_fn is not None:
                    base.grad_fn.register_prehook(lambda _: self._catch_up())

    @torch.compiler.disable
    def _catch_up(self) -> None:
        if self.is_listening:
            self._move_to(self._path_of_current_node())

    def _move_to(self, path: Path) -> None:
        while self._backward_path != path[: len(self._backward_path)]:
            name, self._backward_path = self._backward_path[-1], self._backward_path[:-1]
            self._on_exit(name, "backward")
        for name in path[len(self._backward_path) :]:
            self._backward_path += (name,)
            self._on_enter(name, "backward")


def _phase_of_calls() -> Phase:
    return "recompute" if torch_private.graph_task_id() >= 0 else "forward"
