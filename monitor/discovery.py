"""Finds the models and optimizers of a script that knows nothing of the monitor, and attaches to them."""

from __future__ import annotations

import atexit
import gc
import os
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Set
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from monitor import torch_private
from monitor.attachment import open_count
from monitor.config import load_config
from monitor.loop.global_hooks import GLOBAL_HOOKS
from monitor.loop.managed import adapter_of
from monitor.loop.names import unwrap
from monitor.loop.optimizers import members, steppables
from monitor.notes import Notes, logger, printable
from monitor.patching import wrapped
from monitor.trainer import TrainerMon

_ById = weakref.WeakValueDictionary[int, Any]


class Discovery:
    """Looks at the first training pass after an optimizer is made. By then the script has wrapped its model."""

    def __init__(self, make_monitor: Callable[[], TrainerMon]) -> None:
        self.is_listening = False
        self._make_monitor = make_monitor
        self._mon: TrainerMon | None = None
        #: By id: every optimizer that has been monitored, and those that are now. A new one may get a freed one's id.
        self._known = _ById()
        self._monitored: set[int] = set()
        #: A later trial may succeed one that has stepped, unless it has once come back after being let go.
        self._stepped = _ById()
        self._returned = _ById()
        self._has_new_optimizer = False
        #: Models of one kind that are trained side by side, as a server's and a client's, are no sweep.
        self._has_twins = False
        #: By id: the models that are monitored, and those that were, and whose optimizers may yet go on.
        self._models = _ById()
        self._let_go = _ById()
        self._notes, self._pid = Notes(), os.getpid()
        self._has_own_monitor = False

    def install(self, stack: ExitStack) -> None:
        stack.enter_context(GLOBAL_HOOKS.joined(self))
        stack.enter_context(wrapped(Optimizer, "__init__", self._wrap_construction))
        stack.enter_context(register_optimizer_step_pre_hook(self._before_any_step))
        atexit.register(self._say_if_nothing_was_found)

    def enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        is_back = id(module) in self._let_go and module.training
        if not (is_back or self._has_new_optimizer) or not torch.is_grad_enabled():
            return
        if not any(each.requires_grad for each in module.parameters()):
            return
        if is_back:
            del self._let_go[id(module)]
            for optimizer in list(self._known.values()):
                if id(optimizer) not in self._monitored and _models_of([optimizer], [module], module):
                    self._take_back(optimizer)
        others = GLOBAL_HOOKS.listeners
        self._attach(module)
        # This call's hooks are already running.
        for listener in GLOBAL_HOOKS.listeners:
            if listener not in others:
                listener.enter(module, args)

    def exit(self, module: nn.Module, output: Any) -> None:
        pass

    def _wrap_construction(self, construct: Callable[..., None]) -> Callable[..., None]:
        def construct_and_listen(*args: Any, **kwargs: Any) -> None:
            construct(*args, **kwargs)
            self._listen(True)

        return construct_and_listen

    def _before_any_step(self, optimizer: Optimizer, *_: Any) -> None:
        """For a model whose calls no hook sees, as in a compiled function, and for one that was let go too soon."""
        if not torch.compiler.is_compiling():
            self._note_step(optimizer)

    @torch_private.never_compiled
    def _note_step(self, optimizer: Optimizer) -> None:
        if id(optimizer) in self._known and id(optimizer) not in self._monitored:
            self._take_back(optimizer)
        if self._has_new_optimizer:
            self._attach(None)
        self._stepped[id(optimizer)] = optimizer

    def _take_back(self, optimizer: Optimizer) -> None:
        del self._known[id(optimizer)]
        self._has_new_optimizer = True
        self._returned[id(optimizer)] = optimizer

    def _listen(self, has_new_optimizer: bool) -> None:
        self._has_new_optimizer = has_new_optimizer
        self.is_listening = has_new_optimizer or bool(self._let_go)
        GLOBAL_HOOKS.update()

    @torch_private.never_compiled
    def _attach(self, called: nn.Module | None) -> None:
        self._listen(False)
        known = set(self._known)
        spent = set() if self._has_twins else known.intersection(self._stepped).difference(self._returned)
        self.attach_to(partial(find_training, called, known, known - self._monitored, spent))
        self._listen(False)

    def attach_to(self, find: Callable[[], tuple[dict[str, Any], list[Any]]]) -> None:
        """`find` gives the models and optimizers, of any framework."""
        if os.getpid() != self._pid:
            return
        try:
            if self._mon is None and open_count():
                self._has_own_monitor = True
                self._notes.say("the script attaches a monitor of its own, so `run` adds none.")
                return
            models, optimizers = find()
            if not models or all(id(each) in self._known for each in optimizers):
                return
            self._known.update({id(each): each for each in optimizers})
            self._monitored = set(map(id, optimizers))
            self._note_models(models.values())
            self._mon = mon = self._mon or self._make_monitor()
            if step := mon._make_way():  # this optimizer is meant to be new, and so may its model be
                muted = {name: {"enabled": False} for name in ("optimizer_reset", "weights_reset")}
                rules = mon.config.alerts.rules | muted
                mon.config = load_config(mon.config, alerts=mon.config.alerts.model_copy(update={"rules": rules}))
            mon.monitor(models if len(models) > 1 else [*models.values()], optimizers, step=step)
            logger.warning("trainermon: %s", printable(f"recording {', '.join(models)} to {mon.output_dir}"))
        except Exception as error:
            self._notes.failure("finding the model and optimizer", error)

    def _note_models(self, models: Iterable[Any]) -> None:
        earlier = self._let_go | self._models if len(self._known) > len(self._monitored) else {}
        self._models = _ById({id(each): each for each in models})
        self._let_go = _ById({at: each for at, each in earlier.items() if at not in self._models})
        kinds = [_kind_of(each) for each in self._models.values() if isinstance(each, nn.Module)]
        self._has_twins = len(set(kinds)) < len(kinds)

    def _say_if_nothing_was_found(self) -> None:
        if self._mon is None and not self._has_own_monitor and not open_count() and os.getpid() == self._pid:
            self._notes.say(
                "nothing was recorded, as no torch optimizer trained a module in this process. If the script starts "
                "processes to train in, start them with `torchrun -m monitor run`, or call TrainerMon in them."
            )


def find_training(
    called: nn.Module | None, known: Set[int], retired: Set[int], spent: Set[int]
) -> tuple[dict[str, nn.Module], list[Any]]:
    """The outermost optimizers, newest first, and the fewest outermost modules that hold their parameters.

    The `retired` optimizers are left out, and so is a `spent` one whose model that of an unknown one succeeds.
    """
    gc.collect()
    alive = gc.get_objects()
    kinds = set(map(type, alive))
    stepping = {kind for kind in kinds if issubclass(kind, Optimizer) or adapter_of(kind)}
    # Accelerate's and Lightning's wrappers, and the monitor's own stand-ins, have no groups of their own.
    optimizers = [each for each in alive if type(each) in stepping and _is_real(each)]
    inner = {id(part) for each in optimizers for part in _inner_optimizers(each)}
    optimizers = [each for each in reversed(optimizers) if id(each) not in inner | retired]

    modules = [each for each in alive if issubclass(type(each), nn.Module) and torch_private.is_constructed(each)]
    children = {id(child) for each in modules for child in each.children()}
    roots = [each for each in modules if id(each) not in children]
    if spent:
        new = _models_of([each for each in optimizers if id(each) not in known], roots, called)
        optimizers = [
            each
            for each in optimizers
            if id(each) not in spent or not _succeed(new, _models_of([each], roots, called), called)
        ]
    models, names = {}, Counter[str]()
    for root in _models_of(optimizers, roots, called):
        names[name := type(unwrap(root)[0]).__name__.lower()] += 1
        models[name + (str(names[name]) if names[name] > 1 else "")] = root
    return models, optimizers


def _models_of(optimizers: list[Any], roots: list[nn.Module], called: nn.Module | None) -> list[nn.Module]:
    groups = [group for each in optimizers for group in steppables(each)[0].param_groups]
    wanted = {id(parameter) for group in groups for parameter in group["params"]}
    held, models = [(each, wanted & set(map(id, each.parameters()))) for each in roots], []
    for root, parameters in sorted(held, key=lambda pair: (-len(pair[1]), pair[0] is not called)):
        if parameters & wanted:
            wanted -= parameters
            models.append(root)
    return models


def _succeed(new: list[nn.Module], old: list[nn.Module], called: nn.Module | None) -> bool:
    """Whether each old model has a new one of its kind, as in a sweep or with another fold."""
    if any(each is called and each.training for each in old):
        return False
    return bool(old) and set(old).isdisjoint(new) and set(map(_kind_of, old)) <= set(map(_kind_of, new))


def _kind_of(model: nn.Module) -> tuple[type, ...]:
    """The class says too little of torch's own containers, which may be a generator and its critic."""
    model = unwrap(model)[0]
    is_container = isinstance(model, nn.Sequential | nn.ModuleDict | nn.ModuleList)
    return tuple(map(type, model.modules() if is_container else [model]))


def _is_real(optimizer: Any) -> bool:
    return bool(adapter_of(type(optimizer))) or (
        "param_groups" in vars(optimizer) and members(optimizer)[0] is optimizer
    )


def _inner_optimizers(optimizer: Any) -> list[Any]:
    names = "optimizer", "optim", "backup_optimizer", "base_optimizer"
    return [*(vars(optimizer).get(name) for name in names), *vars(optimizer).get("chained_optimizers", ())]
