"""Says which modules and updates the probes cannot see, so that a run is never silently empty."""

from __future__ import annotations

from contextlib import ExitStack
from types import FunctionType

import torch
from torch import nn

from monitor.config import Config
from monitor.loop import Backward, Target
from monitor.loop.global_hooks import GLOBAL_HOOKS
from monitor.loop.names import Named, unwrap
from monitor.patterns import module_pattern
from monitor.recording import Recorder
from monitor.torch_private import needs, zero
from monitor.wording import some_of

#: Measured steps after which a target that has never run is told of. An expert may sit a few out.
PATIENCE_STEPS = 20
_OTHERS_ARE = "Their weights, gradients and optimizer state are recorded."
_REMEDY = "Set `activations: {compiled: true}` to record inside torch.compile, which can change the bits."


class CoverageProbe:
    def __init__(self, config: Config) -> None:
        self._options = config.activations if config.activations.enabled else config.inputs
        self._globs = config.targets if self._options.targets is None else self._options.targets
        self._is_tapped = config.activations.enabled and config.activations.compiled
        self._checked_when_traced: bool | None = None
        self._measured_steps = 0
        self._has_had_backward = False

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        self._target, self._recorder = target, recorder
        self._schedule = recorder.schedule(self._options)
        target.events.backward_ended.subscribe(self._say_if_taken_over)
        if not needs.PASSES.lack:
            target.events.step_ending.subscribe(self._check)
            target.events.step_ending.subscribe(self._count_step)
            stack.callback(self._say_idle_targets)

    def _say_if_taken_over(self, backward: Backward) -> None:
        target, is_first, self._has_had_backward = self._target, not self._has_had_backward, True
        trained = (each.parameter for each in target.holdings if each.parameter.requires_grad)
        if is_first and not target.managed and any(map(zero.is_partitioned, trained)):
            self._recorder.notes.say(
                "DeepSpeed has taken over the optimizer, so its steps, gradients and updates are not recorded rightly. "
                "Call monitor(engine, engine.optimizer), after deepspeed.initialize."
            )

    def _check(self, is_finished: bool) -> None:
        """Once, and again if compiling begins later."""
        if not (is_finished and self._schedule.due) or self._checked_when_traced == GLOBAL_HOOKS.were_traced:
            return
        if not (self._has_had_backward or self._measured_steps):
            return  # the monitor may have attached after the step's passes
        self._checked_when_traced = GLOBAL_HOOKS.were_traced
        modules, chosen = self._target.named_modules(), self._chosen()
        unseen = [each for each in chosen if self._target.calls[each.item].last_step < self._recorder.step]
        scripted = [each.name for each in unseen if isinstance(each.item, torch.jit.ScriptModule)]
        eager = [each.name for each in unseen if not isinstance(each.item, torch.jit.ScriptModule)]
        say, is_hidden = self._recorder.notes.say, bool(eager) and not self._is_tapped and self._is_any_compiled()
        self._recorder.state("compiled_unmeasured", "", is_hidden)
        bypassing = [each for each in unseen if _calls_forward_itself(type(each.item))]
        is_bypassed = not is_hidden and any(each.item is unwrap(each.root)[0] for each in bypassing)
        self._recorder.state("hooks_bypassed", "", is_bypassed)

        if scripted:
            say(f"activations of {some_of(scripted)} are not recorded, as TorchScript runs them. {_OTHERS_ARE}")
        if any(isinstance(wrapper, nn.DataParallel) for each in modules for wrapper in each.wrappers):
            say(
                "activations inside nn.DataParallel are not recorded when it spreads over several GPUs, as it "
                f"runs copies of the modules. {_OTHERS_ARE} DistributedDataParallel hides nothing."
            )
        elif is_hidden:
            say(
                f"activations of {some_of(eager)} are not recorded, as they ran only inside torch.compile, if at "
                f"all. {_OTHERS_ARE} {_REMEDY}",
                topic="compiled",
            )
        elif is_bypassed:
            say(
                f"activations of {some_of([each.name for each in bypassing])} are not recorded, as their own "
                f"`__call__` passes over torch's hooks. {_OTHERS_ARE} Pass what they compute to watch().",
                topic="compiled",
            )
        elif eager and len(unseen) == len(chosen):
            compiled = "" if self._is_tapped else f" It also happens in a function compiled earlier. {_REMEDY}"
            copies = " Hugging Face's Trainer hides them in nn.DataParallel on several GPUs: start it with torchrun."
            if self._target.cuda_device is None or torch.cuda.device_count() < 2:
                copies = ""
            say(
                f"no activations were recorded in step {self._recorder.step}, as none of {some_of(eager)} was seen "
                f"to run. {_OTHERS_ARE} That happens under no_grad, and when only `forward` is called."
                f"{copies}{compiled}",
                topic="compiled",
            )

    def _is_any_compiled(self) -> bool:
        is_seen = GLOBAL_HOOKS.were_traced or self._target.calls.is_compiled_outside
        return is_seen or any(each.is_compiled for each in self._target.named_modules())

    def _count_step(self, is_finished: bool) -> None:
        if is_finished and self._schedule.due:
            self._measured_steps += 1
            if self._measured_steps == PATIENCE_STEPS:
                self._say_idle_targets()

    def _say_idle_targets(self) -> None:
        """The globs that choose only modules that have never run, unless a note has explained that."""
        chosen, idle = self._chosen() if self._globs and self._measured_steps else [], []
        for glob in self._globs:
            matches = module_pattern([glob], root_brings_all=True).match
            matched = [each.item for each in chosen if any(map(matches, each.names))]
            if matched and all(self._target.calls[each].last_step < 0 for each in matched):
                idle.append(glob)
        if idle and not any(isinstance(each.item, torch.jit.ScriptModule) for each in chosen):
            self._recorder.notes.say(
                f"no activations of {some_of(idle)} are recorded, as no measured training pass has called it. It may "
                "run only under no_grad or in other steps, or its parent may use its weights, as a fused loss does.",
                topic="compiled",
            )

    def _chosen(self) -> list[Named[nn.Module]]:
        modules, selection = self._target.named_modules(), self._target.selection(self._options)
        return [each for each in modules if selection.includes(each.names) and _is_callable(each.item)]


def _is_callable(module: nn.Module) -> bool:
    """A ModuleList, for one, only holds others."""
    return isinstance(module, torch.jit.ScriptModule) or type(module).forward is not nn.Module.forward


def _calls_forward_itself(kind: type) -> bool:
    """As GPyTorch's modules do. Those of torch.fx, Pyro and Hugging Face have a `__call__` that goes on to torch's."""
    calls = (vars(each).get("__call__") for each in kind.__mro__ if each is not nn.Module)
    return any("forward" in (each.__name__, *each.__code__.co_names) for each in calls if type(each) is FunctionType)
