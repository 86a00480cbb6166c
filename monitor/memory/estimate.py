"""`estimate_memory`: builds the job on fake tensors, and runs its step until the memory has settled."""

from __future__ import annotations

import gc
import re
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from monitor.memory import assumptions
from monitor.memory.cuda import CudaOnCpu
from monitor.memory.errors import EstimateError
from monitor.memory.evaluator import Evaluator
from monitor.memory.experts import MixtureOfExperts, declares_experts, mixtures_among
from monitor.memory.hooks import HOOK_CLASSES, MemEvalHook, Runner
from monitor.memory.job import Job
from monitor.memory.pipeline import stage_timelines
from monitor.memory.planner import Planner
from monitor.memory.plans import Plan
from monitor.memory.replicas import Buckets
from monitor.memory.results import MemoryEstimate, Peak
from monitor.memory.timeline import Timeline
from monitor.memory.tracer import NeedsData, Tracer, Untraceable
from monitor.patching import wrapped
from monitor.torch_private import fakes, needs, stacks
from monitor.wording import did_you_mean, quoted

Hook = type[MemEvalHook] | MemEvalHook | str

#: Calls of `train_step` without a step of the optimizer, and steps in which its state still grows.
MAX_ACCUMULATION, MAX_SETTLING_STEPS = 128, 128
#: Steps of the other optimizers, for which one is awaited. A GAN's generator may step once in five.
MAX_TURNS = 16
_ABOUT_FAKES = re.compile(r"fake ?tensor|meta tensor|data pointer|tensor subclass", re.IGNORECASE)


def estimate_memory(
    build: Callable[[], Any],
    train_step: Callable[[Any, Any], object],
    plan: Plan | None = None,
    *,
    hooks: Hook | Iterable[Hook] = (),
    device: str | None = None,
) -> MemoryEstimate:
    """The peak of tensor memory in a training step, from running it on tensors that have no memory.

    >>> print(estimate_memory(build, train_step, Plan(data_parallel=8, zero=3)))

    Args:
        build: Returns a model and an optimizer, or a list or dict of either.
        train_step: Takes those two, and runs one step.
        plan: How the job is spread over devices. Default: it has one.
        hooks: `MemEvalHook`s, or their names, besides those that are named for the model.
        device: `cuda` or `cpu`: whose kernels to assume. Default: `cuda` if the code asks for it. It needs no GPU.

    Raises:
        EstimateError: If the step cannot be traced, or the plan does not suit the model.
    """
    plan, runners = plan or Plan(), _runners(hooks)
    if device is not None and (device := str(device).partition(":")[0].lower()) not in ("cpu", "cuda"):
        raise ValueError(f"device should be cuda or cpu, not {quoted(device)}.")
    if lack := needs.ESTIMATES.lack or (plan.splits_weights and needs.TRACED_PLANS.lack):
        raise EstimateError(lack)
    tracer, buckets, job = Tracer(), Buckets(), None
    cuda = CudaOnCpu(device, lambda: setattr(tracer, "has_cpu_kernels", False))
    with ExitStack() as stack:
        _isolate(plan, stack)
        buckets.stand_in_for_ddp(stack)
        cuda.attach(stack)
        tracer.attach(stack)
        try:
            job = Job(build(), tracer, buckets)
            evaluator = Evaluator(job.model, plan, job.modules, tracer)
            for run in (_named_for(job) | runners).values():
                run(evaluator)
            (planner := Planner(job, plan, buckets)).apply(stack)
            timeline, has_settled = _settled_step(job, train_step, tracer, plan, stack)
        except Exception as error:
            if plan.splits_weights and tracer.optimizer_depth and not isinstance(error, EstimateError | Untraceable):
                raise EstimateError(
                    f"The optimizer cannot step on weights that are split over ranks: {_first_line(str(error))}. "
                    "Choose another optimizer, or zero=1."
                ) from error
            if (explained := _explained(error, job)) is None:
                raise
            raise explained from error
        timelines = stage_timelines(timeline, plan, planner.cuts()) if plan.pipeline_parallel > 1 else [timeline]
    stages = tuple(Peak.of(evaluator.corrected(each)) for each in timelines)
    facts = assumptions.Facts(cuda.is_cuda, bool(buckets), tracer.has_guessed, has_settled, job.is_compiled)
    notes = *evaluator.notes, *planner.notes, *job.notes, *assumptions.notes(plan, timeline, facts)
    highest = max(stages, key=lambda each: each.peak_bytes)
    return MemoryEstimate(**vars(highest), stages=stages, device=cuda.device or "cpu", notes=notes)


def _isolate(plan: Plan, stack: ExitStack) -> None:
    """Leaves the process as it was found, and gives the same estimate each time."""
    stack.enter_context(torch.random.fork_rng(devices=[]))
    torch.default_generator.manual_seed(0)
    stack.enter_context(warnings.catch_warnings())
    warnings.filterwarnings("ignore", module="torch")
    stack.enter_context(torch.compiler.set_stance("force_eager"))
    stack.enter_context(torch.enable_grad())
    stack.enter_context(_collecting_between_steps())
    if plan.data_parallel * plan.tensor_parallel > 1:
        if dist.is_initialized():
            raise EstimateError("A parallel plan needs a process group of its own. Estimate before init_process_group.")
        stack.enter_context(fakes.fake_process_group(plan.data_parallel * plan.tensor_parallel))


@contextmanager
def _collecting_between_steps() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _settled_step(
    job: Job, train_step: Callable[[Any, Any], object], tracer: Tracer, plan: Plan, stack: ExitStack
) -> tuple[Timeline, bool]:
    """The calls of `train_step` in which every optimizer steps, once their state has stopped growing."""
    state_bytes: dict[int, int] = {}
    #: By their list of groups, which a wrapper shares.
    stepped: set[int] = set()
    awaited = {id(each.param_groups) for each in job.optimizers} if len(job.optimizers) > 1 else set()
    steps = 0

    def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        tracer.optimizer_depth += 1
        job.label_gradients()

    def after_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        nonlocal steps
        tracer.optimizer_depth -= 1
        steps += 1
        stepped.add(id(optimizer.param_groups))
        state_bytes[id(optimizer)] = job.label_state(optimizer)

    def take_turn() -> None:
        before = steps
        for _ in range(MAX_ACCUMULATION):
            train_step(job.model, job.optimizer)
            if steps > before or not job.optimizers:
                return
        raise EstimateError(f"train_step ran {MAX_ACCUMULATION} times, and never called optimizer.step().")

    stack.enter_context(register_optimizer_step_pre_hook(before_step))
    stack.enter_context(register_optimizer_step_post_hook(after_step))
    transformers = sys.modules.get("transformers.utils.import_utils")
    if hasattr(transformers, "is_fake_tensor"):
        # It would build attention masks that it does without in training.
        stack.enter_context(wrapped(transformers, "is_fake_tensor", lambda _: lambda tensor: False))
    earlier = None
    for _ in range(MAX_SETTLING_STEPS):
        gc.collect(1)
        job.label_weights()
        start = len(tracer.ledger.moments)
        stepped.clear()
        for _ in range(MAX_TURNS):
            if plan.pipeline_parallel > 1:  # its formula repeats one micro-batch
                start = len(tracer.ledger.moments)
            take_turn()
            if awaited <= stepped:
                break
        else:
            job.notes.append(f"An optimizer sat out {MAX_TURNS} steps of the others, so its own step is left out.")
            awaited &= stepped
        if has_settled := earlier == (earlier := sum(state_bytes.values())):
            break
    job.count()
    job.label_weights()
    job.label_gradients()
    if start == len(tracer.ledger.moments):
        raise EstimateError("train_step did nothing with the model that it was given.")
    return tracer.ledger.timeline(start), has_settled


def _runners(hooks: Hook | Iterable[Hook]) -> dict[str, Runner]:
    runners: dict[str, Runner] = {}
    for hook in hooks if isinstance(hooks, Iterable) and not isinstance(hooks, str) else [hooks]:
        if isinstance(hook, str) and hook.lower() not in HOOK_CLASSES:
            raise EstimateError(f"There is no hook named {quoted(hook)}.{did_you_mean(hook, HOOK_CLASSES, 0.3)}")
        if not hasattr(owner := HOOK_CLASSES[hook.lower()] if isinstance(hook, str) else hook, "get_hooks"):
            raise TypeError(f"hooks should be subclasses of MemEvalHook, or their names, not {hook!r}.")
        runners |= owner.get_hooks()
    return runners


def _named_for(job: Job) -> dict[str, Runner]:
    models = list({each.root: None for each in job.census.modules.values()})
    names = [getattr(getattr(each, "config", None), "model_type", "") for each in models]
    names += [type(each).__name__ for each in models]
    named = [HOOK_CLASSES[name] for name in map(str.lower, map(str, names)) if name in HOOK_CLASSES]
    has_experts = any(map(declares_experts, models)) and bool(mixtures_among(job.modules))
    return _runners([MixtureOfExperts, *named] if has_experts else named)


def _explained(error: Exception, job: Job | None) -> EstimateError | None:
    """None for an error that a real run would have too, as far as can be told."""
    names = {} if job is None else {id(each): name for name, each in job.modules.items()}
    running = [names[id(each)] for each in stacks.modules_in(error.__traceback__) if id(each) in names]
    if isinstance(error, Untraceable):
        module, reason = error.moment.module if error.moment.path else None, str(error)
    elif not isinstance(error, EstimateError) and (running or _ABOUT_FAKES.search(str(error))):
        module, reason = running[-1] if running else None, f"it raised {type(error).__name__}: {error}"
    else:
        return None
    reason = _first_line(reason)
    if module is None:
        return EstimateError(
            f"{'build' if job is None else 'train_step'} cannot be traced outside the model: {reason}. Leave that "
            "part out, or move it into a module whose figures a hook gives (see MemEvalHook)."
        )
    is_for_want_of_data = isinstance(error.__cause__, NeedsData)
    give = "Give" if is_for_want_of_data else "A real step may fail there too. If it does not, give"
    return EstimateError(
        f"{quoted(module)} cannot be traced: {reason}. {give} its figures in a hook: subclass MemEvalHook, and call "
        f"evaluator.set_module({quoted(module)}, activations=...) in run_hooks. If it routes tokens to experts by topk "
        'or argmax, the hook "mixture-of-experts" may be enough.'
    )


def _first_line(text: str) -> str:
    return text.strip().partition("\n")[0].rstrip(".")[:400]
