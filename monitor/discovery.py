"""Attaches to a script that knows nothing of the monitor, and again as its optimizers come and go."""

from __future__ import annotations

import atexit
import os
import traceback
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from monitor import torch_private
from monitor.heap_search import find_training, kind_of, models_of
from monitor.loop.global_hooks import GLOBAL_HOOKS
from monitor.loop.optimizers import parameters_of
from monitor.notes import Notes, to_console
from monitor.patching import wrapped
from monitor.rules.flow import IF_FROZEN
from monitor.torch_private import compiler, stacks
from monitor.trainer import BEFORE_MONITORING, TrainerMon

_ById = weakref.WeakValueDictionary[int, Any]
_TUNERS = "lightning.pytorch.tuner.", "pytorch_lightning.tuner."


class Discovery:
    """Looks at the first training pass after an optimizer is made. By then the script has wrapped its model."""

    def __init__(self, make_monitor: Callable[[], TrainerMon], first_step: int = 0) -> None:
        self.is_listening = False
        self._make_monitor, self._first_step = make_monitor, first_step
        self._mon: TrainerMon | None = None
        #: By id: every optimizer that has been monitored, and those that are now. A new one may get a freed one's id.
        self._known = _ById()
        self._monitored: set[int] = set()
        #: A later trial may succeed one that has stepped, unless it has once come back after being let go.
        self._stepped = _ById()
        self._returned = _ById()
        self._has_new_optimizer = False
        #: Whether the newest optimizer was made for one parameter, and when that or an earlier one had its gradient.
        self._is_made_late = False
        #: Models of one kind that are trained side by side, as a server's and a client's, are no sweep.
        self._has_twins = False
        #: By id: the models that are monitored, and those that were, and whose optimizers may yet go on.
        self._models = _ById()
        self._let_go = _ById()
        self._notes, self._pid, self._announced = Notes(), os.getpid(), ""
        self._has_own_monitor = self._has_said_why = False

    def install(self, stack: ExitStack) -> None:
        stack.enter_context(GLOBAL_HOOKS.joined(self))
        stack.enter_context(wrapped(Optimizer, "__init__", self._wrap_construction))
        stack.enter_context(register_optimizer_step_pre_hook(self._before_any_step))
        BEFORE_MONITORING.append(self._before_monitoring)
        stack.callback(BEFORE_MONITORING.remove, self._before_monitoring)
        atexit.register(self._say_if_nothing_was_found)

    def enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        is_back = id(module) in self._let_go and module.training
        if not (is_back or self._has_new_optimizer) or not torch.is_grad_enabled():
            return
        if not any(each.requires_grad for each in module.parameters()) or stacks.is_in_functional_call():
            return
        if is_back:
            del self._let_go[id(module)]
            for optimizer in list(self._known.values()):
                if id(optimizer) not in self._monitored and models_of([optimizer], [module], module):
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
            held = parameters_of(args[0])
            self._is_made_late = len(held) == 1 and (held[0].grad is not None or self._is_made_late)
            self._listen(True)

        return construct_and_listen

    @compiler.only_inlined
    def _before_any_step(self, optimizer: Optimizer, *_: Any) -> None:
        """For a model whose calls no hook sees, as in a compiled function, and for one that was let go too soon."""
        if not torch.compiler.is_compiling():
            self._note_step(optimizer)

    @torch_private.never_compiled
    def _note_step(self, optimizer: Optimizer) -> None:
        if id(optimizer) in self._known and id(optimizer) not in self._monitored:
            self._take_back(optimizer)
        if self._has_new_optimizer and not self._is_amid_a_series(optimizer):
            self._attach(None)
        if self._mon is None and not (self._has_own_monitor or parameters_of(optimizer)):
            self._has_said_why = True
            self._notes.say(f"nothing is trained or recorded, as the optimizer holds no parameter. {IF_FROZEN}")
        self._stepped[id(optimizer)] = optimizer

    def _is_amid_a_series(self, optimizer: Optimizer) -> bool:
        """Pyro makes each parameter's optimizer just before its first step. To attach amid them shifts all steps."""
        if self._mon is None or not self._is_made_late:
            return False
        return id(optimizer) in self._monitored or id(optimizer) not in self._stepped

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
        if _is_tuning():
            return
        self._listen(False)
        self._is_made_late &= self._mon is None
        known = set(self._known)
        spent = set() if self._has_twins else known.intersection(self._stepped).difference(self._returned)
        self.attach_to(partial(find_training, called, known, known - self._monitored, spent))
        self._listen(False)

    def attach_to(self, find: Callable[[], tuple[dict[str, Any], list[Any]]]) -> None:
        """`find` gives the models and optimizers, of any framework."""
        if os.getpid() != self._pid:
            return
        try:
            if self._has_own_monitor:
                return
            models, optimizers = find()
            if not models or all(id(each) in self._known for each in optimizers):
                return
            self._known.update({id(each): each for each in optimizers})
            self._monitored = set(map(id, optimizers))
            self._note_models(models.values())
            given = models if len(models) > 1 else [*models.values()]
            self._mon = mon = self._mon or self._make_monitor()
            if mon._make_way() > self._first_step:
                mon._go_on_with(given, optimizers)
            else:
                mon.monitor(given, optimizers, step=self._first_step)
            if (message := f"recording {', '.join(models)} to {mon.output_dir}") != self._announced:
                self._announced = message
                to_console(message)
        except Exception as error:
            self._notes.failure("finding the model and optimizer", error)

    def _before_monitoring(self, mon: TrainerMon) -> None:
        """Ours goes on only if it has recorded steps, as the script's may be for a part of its work."""
        if mon is not self._mon and not (self._mon and self._mon.next_step > self._first_step):
            self._has_own_monitor = True
            self._notes.say("the script attaches a monitor of its own, so `run` adds none.")
            if self._mon is not None:
                self._mon._make_way()

    def _note_models(self, models: Iterable[Any]) -> None:
        earlier = self._let_go | self._models if len(self._known) > len(self._monitored) else {}
        self._models = _ById({id(each): each for each in models})
        self._let_go = _ById({at: each for at, each in earlier.items() if at not in self._models})
        kinds = [kind_of(each) for each in self._models.values() if isinstance(each, nn.Module)]
        self._has_twins = len(set(kinds)) < len(kinds)

    def _say_if_nothing_was_found(self) -> None:
        if self._mon is None and not (self._has_own_monitor or self._has_said_why) and os.getpid() == self._pid:
            self._notes.say(
                "nothing was recorded, as no torch optimizer trained a module in this process. If the script starts "
                "processes to train in, start them with `torchrun -m monitor run`, or call TrainerMon in them."
            )


def _is_tuning() -> bool:
    """A search for the learning rate or the batch size diverges, or runs out of memory, on purpose."""
    return any(str(frame.f_globals.get("__name__")).startswith(_TUNERS) for frame, _ in traceback.walk_stack(None))
