"""Finds the steps of a training loop in its optimizer calls."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from monitor import torch_private
from monitor.kernels import Value, streams
from monitor.loop.events import Clipping
from monitor.loop.interception import BACKWARD_PASSES, INTERCEPTION, guarded
from monitor.loop.managed import ManagedOptimizer
from monitor.loop.optimizers import members, state_of
from monitor.loop.passes import PassTracker
from monitor.loop.target import Target
from monitor.loop.turns import Turns
from monitor.recording import Recorder
from monitor.recording.signals import LOSS_TERMS
from monitor.tags import SKIPPED
from monitor.torch_private import compiler, distributed, stacks


@dataclass
class _OptimizerCall:
    #: Above 1 while a subclass is in `super().step()`, which runs the hooks again.
    depth: int = 1
    is_in_closure: bool = False
    #: Further calls of the closure, as in LBFGS, only try out other weights.
    has_gradients: bool = False
    is_by_scaler: bool = False


class StepTracker:
    """A step ends when every optimizer has stepped, or when one of them steps a second time."""

    def __init__(self, target: Target, recorder: Recorder) -> None:
        self.notes = recorder.notes
        self.has_stepped = False
        self._target = target
        self._events = target.events
        self._recorder = recorder
        self._turns = Turns()
        self._call: _OptimizerCall | None = None
        self._passes = PassTracker(target, recorder, self._is_paused, self._after_updates)
        #: The passes of the last step, and those of other ranks that this one has sat out since.
        self._usual_passes, self._shadowed_passes = 1, 0
        self._awaited_by_scaler: set[int] = set()

    @property
    def is_between_steps(self) -> bool:
        return not (self._passes.count or self._target.calls.has_forward or self._call)

    @property
    def is_at_edge(self) -> bool:
        """Whether every optimizer has finished the last step, and nothing of the next has run."""
        return self.is_between_steps and not self._turns.stepped

    @property
    def is_partly_stepped(self) -> bool:
        return bool(self._turns.stepped)

    @property
    def is_trying_weights(self) -> bool:
        return self._call is not None and self._call.has_gradients

    def attach(self, stack: ExitStack) -> None:
        stack.enter_context(BACKWARD_PASSES.joined(self._passes))
        stack.enter_context(INTERCEPTION.joined(self))
        for optimizer in {id(each): each for each in self._target.optimizers.values()}.values():
            if isinstance(optimizer, ManagedOptimizer):
                optimizer.follow(self, stack)
                continue
            self._passes.last_hooks.append(stack.enter_context(optimizer.register_step_pre_hook(self._pre_hook)))
            stack.enter_context(optimizer.register_step_post_hook(self._post_hook))
        self._follow_calls(stack)

    def _follow_calls(self, stack: ExitStack) -> None:
        self._target.calls.attach(stack)
        self._target.calls.before_forward = functools.partial(self._target.refresh, is_in_forward=True)
        self._target.calls.is_paused = self._is_paused
        stack.callback(self._target.gradients.release_leaves)
        stack.callback(setattr, self._target.gradients, "is_listening", False)
        self.restart()

    def restart(self) -> None:
        """Tells the probes of the model, and of the step that is about to begin."""
        self._target.recount()
        self._start_step()

    def finish(self) -> None:
        """Ends what is open: a step in which only some optimizers ran, and then an unfinished one."""
        self._events.tell_of(self._recorder.errors.ending_error())
        is_unfinished = not self.is_between_steps
        if self._turns.stepped:
            self._end_step()
        if is_unfinished or self._recorder.rows:
            self._recorder.end_step(functools.partial(self._events.step_ending.emit, False), is_unfinished)

    def say_why_none_ended(self) -> None:
        if self._events.has_raised and self._passes.count < 2:
            return  # the first pass has failed, and that is why
        self.notes.say(
            "the optimizer never stepped while it was monitored, so there is no finished step to record. Unless the "
            "script skipped every update, pass monitor() the optimizer whose step() runs: of a wrapper, that may be "
            "the one inside."
        )

    def before_clipping(self, clipping: Clipping) -> None:
        if self._target.clips_nothing(clipping):
            self.notes.say(
                "the script's clipping does nothing, as the framework keeps the gradients elsewhere. Use DeepSpeed's "
                "gradient_clipping, or Megatron's clip_grad."
            )
        elif self._target.claims_clipping(clipping) and not (self.is_trying_weights or self._is_capturing()):
            self._events.clipping.emit(clipping)

    def after_traced_clipping(self) -> None:
        self._target.has_compiled_clipping = True

    def after_reduction(self, is_ready: bool) -> None:
        self._events.gradients_reduced.emit(is_ready)

    def after_shadowed_pass(self, wrapper: Any) -> None:
        """Under DDP's join(), a rank without data counts the others' steps, so that a number means one update."""
        target = self._target
        is_stepping = any(map(distributed.steps_while_joined, target.optimizers.values()))
        if is_stepping or not (self.is_at_edge and wrapper in target.ddp_wrappers()[:1]):
            return
        self._shadowed_passes += 1
        if self._shadowed_passes >= self._usual_passes:
            self._shadowed_passes = 0
            self._recorder.rows.set("overview/out_of_data", 1.0)
            self._recorder.end_step(functools.partial(self._events.step_ending.emit, False), has_begun=False)
            self._start_step()

    def after_scale(self, scale: Tensor, losses: int) -> None:
        if not self._is_capturing():
            self._target.scaling.announce(scale, losses, self._target.is_on_another_thread)

    def after_unscale(self, optimizer: Any) -> None:
        for each in members(optimizer):
            ownership = self._target.ownership
            marks = self._target.gradient_marks() if id(each) in ownership.rivals else ()
            self._target.scaling.mark_unscaled(each, ownership.owners_of_its_gradients(id(each), marks))

    def before_scaler_step(self, optimizer: Any) -> None:
        ours = set(map(id, members(optimizer))).intersection(map(id, self._target.optimizers.values()))
        if ours and not self._is_capturing():
            self._awaited_by_scaler = ours

    def after_scaler_step(self, optimizer: Any) -> None:
        """A scaler that finds Inf does not call an unfused optimizer at all, so no hook has run."""
        for each in [each for each in members(optimizer) if id(each) in self._awaited_by_scaler]:
            self._start_call(each)
            self._finalise_gradients(each)
            self._end_call(each, skipped=1.0)

    def start_managed_step(self, optimizer: ManagedOptimizer) -> None:
        if self._call is not None:
            self._end_failed_call()
        self._start_call(optimizer)

    def finalise_managed_gradients(self, optimizer: ManagedOptimizer, divisor: Value) -> None:
        """The update will use its gradients, as they are now, over `divisor`."""
        if self._call is not None and not self._call.has_gradients:
            with self._target.scaling.replaced(divisor):
                self._finalise_gradients(optimizer)

    def end_managed_step(self, optimizer: ManagedOptimizer, skipped: float) -> None:
        if self._call is not None:
            self.finalise_managed_gradients(optimizer, 1.0)  # after an overflow, when there are none left
            self._end_call(optimizer, skipped)

    def count_loss_terms(self, terms: Value) -> None:
        """The loss is a sum of so many, such as tokens, and is to be recorded as their mean."""
        self._recorder.rows.add(LOSS_TERMS, terms)

    @torch.compiler.disable
    def _pre_hook(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return guarded(self, self._before_optimizer, optimizer, args, kwargs)

    @torch.compiler.disable
    def _post_hook(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        guarded(self, self._after_optimizer, optimizer)

    def _before_optimizer(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._call is not None and stacks.is_in_outermost_step():
            self._end_failed_call()
        if self._call is not None:
            self._call.depth += 1
            return None
        if self._is_capturing() or (not state_of(optimizer) and stacks.is_making_optimizer_state()):
            return None
        is_by_keyword = callable(kwargs.get("closure"))
        # args[0] is the optimizer itself.
        is_by_position = len(args) > 1 and callable(args[1]) and not isinstance(args[1], torch.nn.Module)
        self._start_call(optimizer)
        if is_by_keyword:
            return args, {**kwargs, "closure": self._followed(kwargs["closure"], optimizer)}
        if is_by_position:
            return (args[0], self._followed(args[1], optimizer), *args[2:]), kwargs
        self._finalise_gradients(optimizer)
        return None

    def _after_optimizer(self, optimizer: Optimizer) -> None:
        if self._call is not None:
            self._call.depth -= 1
            if not self._call.depth:
                # A fused optimizer is always called, and is told here whether to do nothing.
                found_inf = getattr(optimizer, "found_inf", None)
                self._end_call(optimizer, found_inf if isinstance(found_inf, Tensor) else 0.0)

    def _followed(self, closure: Callable[..., Any], optimizer: Optimizer) -> Callable[..., Any]:
        """With a closure, as in Lightning, the step's forward and backward come after the pre-hook."""
        call = self._call
        assert call is not None

        @torch.compiler.disable(recursive=False)
        def followed_closure(*args: Any, **kwargs: Any) -> Any:
            call.is_in_closure = True
            try:
                loss = closure(*args, **kwargs)
            finally:
                call.is_in_closure = False
            after_closure()
            return loss

        @torch.compiler.disable
        def after_closure() -> None:
            if self._call is call and not call.has_gradients:
                guarded(self, self._finalise_gradients, optimizer)

        return functools.update_wrapper(followed_closure, closure, updated=())

    def _start_call(self, optimizer: Optimizer) -> None:
        is_by_scaler, self._awaited_by_scaler = id(optimizer) in self._awaited_by_scaler, set()
        # A failure in following a pass may have hidden its end.
        self._target.is_in_backward &= torch_private.graph_task_id() >= 0
        if self._target.rivals_of(optimizer):
            self._take_turn_among_rivals(optimizer)
        elif self._turns.is_next_step(id(optimizer), self._passes.count > 0):
            self._end_step(has_next_begun=True)
        self._recorder.rejoin()
        self._call = _OptimizerCall(is_by_scaler=is_by_scaler)
        self._events.optimizer_started.emit(optimizer)

    def _take_turn_among_rivals(self, optimizer: Optimizer) -> None:
        target, recorder, turns, key = self._target, self._recorder, self._turns, id(optimizer)
        rivals = target.rivals_of(optimizer)
        is_joining = turns.is_joining(key, recorder.step)
        is_new_stage = is_joining and recorder.step > recorder.first_step
        if turns.newcomer in rivals and not is_joining:
            turns.undo_new_stage()
            target.ownership.start_step()
        elif turns.newcomer in rivals:
            is_new_stage = False  # the stage has several optimizers
        if key in turns.stepped or (is_new_stage and rivals & turns.stepped):
            self._end_step(has_next_begun=True)
        turns.take(key, rivals, recorder.step)
        turns.newcomer = key if is_new_stage else turns.newcomer
        recorder.rejoin()
        takes_all = is_joining and not rivals & turns.stepped
        if taken := target.ownership.hand_over(key, target.gradient_marks(), takes_all):
            self._events.took_over.emit(optimizer, taken)

    def _finalise_gradients(self, optimizer: Optimizer) -> None:
        assert self._call is not None
        self._call.has_gradients = True
        # A fused optimizer is told the scale, which no backward pass has shown if a CUDA graph made the gradients.
        scaling, scale = self._target.scaling, getattr(optimizer, "grad_scale", None)
        is_known = scaling.is_scaled(optimizer)
        if is_known and not (self._call.is_by_scaler or scale is not None or isinstance(optimizer, ManagedOptimizer)):
            scaling.mark_unscaled(optimizer)  # by hand or not at all: it will apply them as they are
            self._events.left_to_script.emit(optimizer)
        with scaling.replaced(scale) if isinstance(scale, Tensor) and not is_known else nullcontext():
            self._events.gradients_final.emit(optimizer)

    def _end_call(self, optimizer: Optimizer, skipped: Value) -> None:
        self._call, self.has_stepped = None, True
        # Only now is it known, as a closure may make the pass. Lightning's manual loop gives an empty one.
        if self.is_between_steps and not self._target.is_in_backward:
            self._turns.note_turn_without_pass(id(optimizer))
        self._turns.stepped.add(id(optimizer))
        self._target.scaling.has_stepped = True
        self._events.optimizer_ended.emit(optimizer, skipped)
        if self._target.is_in_backward:
            # From a parameter's hook. The pass has yet to give its loss, and the gradients of earlier layers.
            self._passes.stepped_within.append(optimizer)
        else:
            self._after_updates()

    def _after_updates(self) -> None:
        self._usual_passes, self._passes.count, self._shadowed_passes = self._passes.count or 1, 0, 0
        self._recorder.errors.note_step()
        if self._turns.stepped >= set(map(id, self._target.optimizers.values())):
            self._end_step()
        else:
            self._recorder.settle()
            self._start_step()
        self._recorder.between_steps()

    def _is_paused(self) -> bool:
        self._abandon_failed_call()
        return self.is_trying_weights or self._is_capturing() or distributed.is_inferring_shapes()

    def _is_capturing(self) -> bool:
        """Nothing runs during a capture or a trace, and a replay runs no Python, so there is nothing to follow."""
        if compiler.is_only_traced():
            return True
        if is_capturing := streams.is_capturing():
            self._target.has_cuda_graphs = True
            self.notes.say(
                "what runs inside a CUDA graph is not recorded, and a step that is replayed whole is not seen at all. "
                "Keep optimizer.step() outside the graph to record gradients, weights and optimizer state, and call "
                "log(loss=...) to record the loss."
            )
        return is_capturing

    def _abandon_failed_call(self) -> None:
        """An optimizer that raised ran no post-hook. The script has gone on, so that attempt is over."""
        call = self._call
        if call is not None and not call.is_in_closure and not stacks.is_in_optimizer_step():
            self._end_failed_call()

    def _end_failed_call(self) -> None:
        self._call, self._passes.count = None, 0
        self._recorder.rows.add(SKIPPED, 1.0)
        self._end_step(has_next_begun=True)

    def _end_step(self, has_next_begun: bool = False) -> None:
        is_new_stage = self._turns.newcomer is not None
        idle = self._turns.end_step(map(id, self._target.optimizers.values()))
        self._target.ownership.start_step()

        def finish() -> None:
            if idle:
                self._recorder.rows.signal("idle_optimizers", idle)
            if is_new_stage:
                self._recorder.rows.signal("new_stage")
            self._events.step_ending.emit(True)

        try:
            self._recorder.end_step(finish)
        finally:
            self._target.gradients.release_leaves()
            if not has_next_begun:
                self._target.scaling.end_step()
            self._start_step()

    def _start_step(self) -> None:
        self._events.step_started.emit()
        self._target.calls.listen(self._recorder.is_recording)
