"""Each rank's own gradient, before it is reduced: where a fault that starts on one rank still shows."""

from __future__ import annotations

from collections import defaultdict
from contextlib import ExitStack
from functools import partial
from time import perf_counter

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.hooks import RemovableHandle

from monitor import torch_private
from monitor.config import Config
from monitor.loop import Backward, Target
from monitor.loop.gradient_hooks import UNDER_COMPILED_AUTOGRAD
from monitor.loop.holdings import Holding
from monitor.loop.ranks import has_other_ranks
from monitor.recording import Recorder, Rows
from monitor.torch_private import compiler


class LocalGradientProbe:
    """Hooks run after backward adds to a gradient, and before DDP or FSDP takes it.

    A gradient is a running sum, so each reading replaces the last, unless FSDP has taken that sum and begun anew.
    """

    def __init__(self, config: Config) -> None:
        self._options = config.gradients
        self._names: list[str | None] = []
        self._handles: list[RemovableHandle] = []
        #: Positions in `target.holdings`. None while no hook is on.
        self._unhooked: list[int] | None = None
        #: The key and position of each hooked parameter that FSDP manages.
        self._sharded: dict[int, int] = {}

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        if not (self._options.enabled and self._options.local):
            return
        self._target, self._recorder = target, recorder
        self._schedule = recorder.schedule(self._options, "grad_local")
        self._rows, self._spent = Rows(recorder), Rows(recorder)
        stack.callback(self._unhook)
        target.events.model_changed.subscribe(self._name_parameters)
        target.events.backward_started.subscribe(self._hook)
        target.events.backward_ended.subscribe(self._after_backward)
        target.events.gradients_final.subscribe(self._hand_over)
        target.events.step_ending.subscribe(self._before_step_ends)

    def _name_parameters(self) -> None:
        self._unhook()
        self._names = self._target.parameter_names(self._options)

    def _unhook(self) -> None:
        self._unhooked = None
        self._sharded.clear()
        while self._handles:
            self._handles.pop().remove()

    def _hook(self) -> None:
        """Late, as FSDP2 makes its leaves in the first forward pass, and a parameter may be unfrozen at any time."""
        if not (self._schedule.due and has_other_ranks()):
            self._unhook()
            return
        if compiler.is_autograd_compiled():
            self._unhook()
            self._recorder.notes.say(UNDER_COMPILED_AUTOGRAD)
            return
        if self._unhooked is None:
            self._unhooked = [position for position, name in enumerate(self._names) if name is not None]
        waiting, self._unhooked = self._unhooked, []
        leaves: dict[Tensor, list[tuple[int, int]]] = defaultdict(list)
        for position in waiting:
            leaf = self._target.holdings[position].accumulator()
            if leaf is None or is_lazy(leaf) or not leaf.requires_grad:
                self._unhooked.append(position)
            else:
                leaves[leaf].append((position, self._recorder.key("grad_local", str(self._names[position]))))
        for leaf, parts in leaves.items():
            self._handles.append(leaf.register_post_accumulate_grad_hook(partial(self._measure, parts)))
            self._sharded |= {key: at for at, key in parts if type(self._target.holdings[at]) is not Holding}

    @torch_private.never_compiled
    def _measure(self, parts: list[tuple[int, int]], leaf: Tensor) -> None:
        started, target = perf_counter(), self._target
        try:
            for position, key_id in parts if target.gradients.is_listening else ():
                if (gradient := target.holdings[position].local_gradient()) is not None:
                    self._rows.measure(key_id, gradient, target.scaling.scale)
        except Exception as error:
            self._recorder.notes.failure(type(self).__name__, error)
        self._schedule.account.seconds += perf_counter() - started

    def _after_backward(self, backward: Backward) -> None:
        holdings = self._target.holdings
        spent = {key_id for key_id, position in self._sharded.items() if holdings[position].is_local_gradient_spent()}
        self._rows.keep_latest(spent, self._spent)

    def _hand_over(self, optimizer: Optimizer | None = None) -> None:
        if self._rows or self._spent:
            self._recorder.rows.extend(self._spent)
            self._recorder.rows.extend(self._rows)
            self._rows, self._spent = Rows(self._recorder), Rows(self._recorder)

    def _before_step_ends(self, is_finished: bool) -> None:
        if not is_finished:
            self._hand_over()
