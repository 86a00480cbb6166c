"""The private names of process groups, DDP and pipelines."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

from monitor.patching import wrapped
from monitor.torch_private import Wrap
from monitor.torch_private.dispatch import MakeKernel, intercepted
from monitor.torch_private.stacks import is_backward_engine

LOCAL_SGD = "post-local SGD"
_JOINING = "torch.distributed.algorithms.join", "torch.nn.parallel.distributed"


def intercept_wait_tensor(make_kernel: MakeKernel) -> AbstractContextManager[None]:
    """The operator through which functional collectives are waited for."""
    return intercepted("_c10d_functional::wait_tensor", make_kernel)


@contextmanager
def wrap_coalescing(wrap_start: Wrap, wrap_end: Wrap) -> Iterator[None]:
    """Between these two, NCCL only queues each call, and the second returns one handle for them all."""
    group = torch.distributed.ProcessGroup
    with wrapped(group, "_start_coalescing", wrap_start), wrapped(group, "_end_coalescing", wrap_end):
        yield


def wrap_buffer_broadcast(wrap: Wrap) -> AbstractContextManager[None]:
    """What DDP shares its buffers through. It starts broadcasts, and waits for them, in C++."""
    return wrapped(torch.distributed, "_broadcast_coalesced", wrap)


def join_hook_class() -> Any:
    """A rank that has run out of data calls its `main_hook` once for each forward pass of the others."""
    return getattr(torch.nn.parallel.distributed, "_DDPJoinHook", None)


def steps_while_joined(optimizer: Any) -> bool:
    """As a ZeroRedundancyOptimizer that `Join` was given does."""
    return bool(getattr(getattr(optimizer, "_join_config", None), "enable", False))


def lets_ranks_differ(wrapper: Any) -> str:
    """What a DDP wrapper runs under, if its ranks may then rightly have other weights in the step of one number."""
    if any(type(state).__name__ == "PostLocalSGDState" for _, state in getattr(wrapper, "_comm_hooks", ())):
        return LOCAL_SGD
    # It stays set after the block.
    config = getattr(wrapper, "_join_config", None)
    return "join()" if config is not None and config.enable and not config.throw_on_early_termination else ""


def is_in_comm_hook() -> bool:
    """Whether the Python function that backward has called is a hook of DDP's, which must have a `bucket` argument."""
    frame = sys._getframe()
    while frame.f_back is not None and not is_backward_engine(frame.f_back):
        frame = frame.f_back
    return "bucket" in frame.f_code.co_varnames[: frame.f_code.co_argcount]


def withholds_handle(caller: Any) -> bool:
    """Whether the script gets only the call's future, or DDP has made the call for itself, under `Join`."""
    holder = caller.f_back
    if holder is not None and holder.f_globals.get("__name__") == "torch.distributed.c10d_logger":
        holder = holder.f_back
    is_torchs = holder is not None and str(holder.f_globals.get("__name__")).startswith(_JOINING)
    return is_torchs or caller.f_code.co_name in ("all_reduce_coalesced", "all_gather_coalesced")


def default_store() -> torch.distributed.Store:
    return torch.distributed.distributed_c10d._get_default_store()


def pipeline_stage_class() -> Any:
    """None unless the script has imported it, which takes a while."""
    return getattr(sys.modules.get("torch.distributed.pipelining.stage"), "_PipelineStageBase", None)


def is_inferring_shapes() -> bool:
    """Before its first step, a pipeline's stage runs once on uninitialised memory."""
    return _is_in_pipeline_function("_forward_metadata_inference")


def is_in_weight_backward() -> bool:
    return _is_in_pipeline_function("stage_backward_weight")


def is_in_stage_forward() -> bool:
    return _is_in_pipeline_function("forward_one_chunk")


def is_in_split_backward() -> bool:
    """A zero-bubble schedule takes a stage's input gradients through torch.autograd.grad, and its weights' later."""
    return _is_in_pipeline_function("stage_backward_input")


def _is_in_pipeline_function(name: str) -> bool:
    frame = sys._getframe() if "torch.distributed.pipelining.stage" in sys.modules else None
    while frame is not None and frame.f_code.co_name != name:
        frame = frame.f_back
    return frame is not None
