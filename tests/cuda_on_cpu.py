"""Lets Megatron-Core, which asks for CUDA by name, run on a CPU. It changes the process for good."""

from contextlib import nullcontext

import torch
from torch.overrides import TorchFunctionMode


class _OnCpu(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        args = ["cpu" if isinstance(each, str) and each.startswith("cuda") else each for each in args]
        result = function(*args, **kwargs)
        return result.replace(".", ".cuda.") if function.__name__ == "type" and isinstance(result, str) else result


class _Stream(torch.cpu.Stream):
    def record_event(self):
        return torch.cpu.Event()

    def synchronize(self):
        pass


def _to_host(value, as_numpy=False, record_stream=False):
    return value.numpy() if as_numpy and torch.is_tensor(value) else value


def pretend():
    from megatron.core import tensor_parallel
    from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel
    from megatron.core.transformer.moe import moe_utils, token_dispatcher

    _OnCpu().__enter__()
    moe_utils.te_general_gemm = None  # it is undefined without Transformer Engine
    token_dispatcher.maybe_move_tensor_to_cpu = _to_host
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *args, **kwargs: self
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.current_stream = lambda *_: _Stream()
    torch.cuda.Event, torch.Tensor.record_stream = torch.cpu.Event, lambda *_: None
    mesh_of, meshes = torch.distributed.DeviceMesh.from_group, torch.distributed.DeviceMesh
    meshes.from_group = staticmethod(lambda groups, device_type, **options: mesh_of(groups, "cpu", **options))
    FullyShardedDataParallel.sync_rng_states_across_tp_group = lambda _: None
    torch.cuda.Stream, torch.cuda.stream = _Stream, torch.cpu.stream
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.set_device = torch.cuda.synchronize = tensor_parallel.model_parallel_cuda_manual_seed = lambda *_: None
    tensor_parallel.random.CudaRNGStatesTracker.fork = lambda *_: nullcontext()
