"""The settings of torch, the models and the optimizers, as a setup's keys. Reads no value from a device."""

from __future__ import annotations

import enum
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from operator import attrgetter
from types import BuiltinFunctionType, FunctionType
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer

from monitor import torch_private
from monitor.kernels import Kernels
from monitor.loop import Target
from monitor.loop.global_hooks import GLOBAL_HOOKS
from monitor.loop.holdings import FlatHolding, FullyShardedHolding
from monitor.loop.ranks import has_process_group, rank_and_size
from monitor.setups.values import Setup, under

MAX_ITEMS, MAX_TEXT = 16, 200
#: What the script or a library notes on a module about this one start, and not about the model.
_OF_THIS_START = frozenset(
    {"device", "hf_device_map", "name_or_path", "output_dir", "param_names", "params", "save_dir"}
)
#: A dict of such a name may hold secrets under harmless keys.
_OF_SECRETS = re.compile(r"auth|cred|header|keys?$|passw|secret|tokens?$", re.IGNORECASE)
_CHECKPOINTING, _COMPILING = "CheckpointWrapper", "OptimizedModule"
#: Attributes of `torch.backends`. A function is called.
_FLAGS = {
    "cudnn.enabled": "cudnn",
    "cudnn.benchmark": "cudnn_benchmark",
    "cudnn.deterministic": "cudnn_deterministic",
    "cudnn.allow_tf32": "cudnn_tf32",
    "cudnn.conv.fp32_precision": "conv_fp32_precision",
    "cuda.matmul.fp32_precision": "matmul_fp32_precision",
    "cuda.matmul.allow_fp16_reduced_precision_reduction": "fp16_reduction",
    "cuda.matmul.allow_bf16_reduced_precision_reduction": "bf16_reduction",
    "cuda.matmul.allow_fp16_accumulation": "fp16_accumulation",
    "cuda.flash_sdp_enabled": "flash_attention",
    "cuda.mem_efficient_sdp_enabled": "efficient_attention",
    "cuda.cudnn_sdp_enabled": "cudnn_attention",
    "cuda.math_sdp_enabled": "math_attention",
    "mkldnn.enabled": "mkldnn",
}


def of_training(target: Target, kernels: Kernels) -> Setup:
    setup = {**_of_installation(target), **under("numerics", _numerics(target)), **under("parallel", _parallel(target))}
    setup |= {"seed": torch.initial_seed(), **under("trainer", target.trainer_settings)}
    return setup | of_models_and_optimizers(target, kernels)


def of_models_and_optimizers(target: Target, kernels: Kernels) -> Setup:
    setup: Setup = {}
    for label, optimizer in target.optimizers.items():
        setup |= under(f"optimizer.{label}".rstrip("."), _of_optimizer(optimizer, kernels))
    return setup | under("model", _of_models(target))


def autocast_dtype(target: Target) -> torch.dtype | None:
    """For the kind of device that the first parameter is on."""
    kind = target.holdings[0].parameter.device.type if target.holdings else "cpu"
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if is_on else None


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def shape_and_dtype(tensor: Tensor) -> str:
    return f"{'nested' if tensor.is_nested else list(tensor.shape)} {dtype_name(tensor.dtype)}"


def _of_installation(target: Target) -> Setup:
    setup: Setup = {
        "versions.torch": str(torch.__version__),
        "versions.cuda": torch.version.cuda or torch.version.hip,
        "hardware.cpu_capability": torch.backends.cpu.get_cpu_capability(),
        "hardware.devices": sorted({each.parameter.device.type for each in target.holdings}),
    }
    # Only with a parameter there is CUDA sure to have been started.
    if (index := target.cuda_device) is not None:
        gpu = torch.cuda.get_device_properties(index)
        setup |= {
            "hardware.gpu": gpu.name,
            "hardware.gpu_capability": f"{gpu.major}.{gpu.minor}",
            "hardware.gpu_multiprocessors": gpu.multi_processor_count,
            "hardware.gpu_gib": round(gpu.total_memory / 2**30),
            "versions.cudnn": _backend_flag("cudnn.version"),
        }
        if dist.is_available() and dist.is_nccl_available():
            setup["versions.nccl"] = ".".join(map(str, torch.cuda.nccl.version()))
    return setup


def _backend_flag(path: str) -> Any:
    """None where this torch lacks it, or refuses to tell as its old and its new way to set TF32 were mixed."""
    try:
        value = attrgetter(path)(torch.backends)
        return value() if callable(value) else value
    except (AttributeError, AssertionError, RuntimeError):
        return None


def _numerics(target: Target) -> Setup:
    modules = target.named_modules()
    try:
        precision = torch.get_float32_matmul_precision()
    except RuntimeError:
        precision = _backend_flag("cuda.matmul.fp32_precision")
    return {
        "parameter_dtypes": sorted({dtype_name(each.parameter.dtype) for each in target.holdings}),
        "default_dtype": dtype_name(torch.get_default_dtype()),
        "threads": torch.get_num_threads(),
        "matmul_precision": precision,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "compiled": GLOBAL_HOOKS.were_traced or any(each.is_compiled for each in modules),
        **{name: _backend_flag(path) for path, name in _FLAGS.items()},
    }


def _parallel(target: Target) -> Setup:
    wrappers = {type(wrapper).__name__ for each in target.named_modules() for wrapper in each.wrappers}
    wrappers |= {type(each.original).__name__ for each in target.managed}
    layouts = set()
    for holding in target.holdings:
        if distributed := torch_private.as_distributed(holding.parameter):
            wrappers.add("fully_shard" if isinstance(holding, FullyShardedHolding) else "DTensor")
            layouts.add(f"{' '.join(map(repr, distributed[2]))} on {list(distributed[1].shape)}")
    return {
        "world_size": rank_and_size()[1],
        "wrappers": sorted(wrappers - {_CHECKPOINTING, _COMPILING}),
        "backend": str(dist.get_backend()) if has_process_group() else None,
        "layouts": sorted(layouts),
    }


def _of_optimizer(optimizer: Optimizer, kernels: Kernels) -> Setup:
    """The first group's settings are the optimizer's own. Those of the others are under `groups.N`."""
    setup: Setup = {"class": type(getattr(optimizer, "original", optimizer)).__name__}
    for number, group in enumerate(optimizer.param_groups):
        on_host = {
            key: kernels.value(value)
            for key, value in group.items()
            if type(value) is Tensor and value.is_cpu and value.numel() == 1
        }
        own = {"parameters": len(group["params"]), **settings_among({**group, **on_host})}
        setup |= under(f"groups.{number}", own) if number else own
    return setup


def _of_models(target: Target) -> Setup:
    setup: Setup = {}
    configs: set[int] = set()
    for each in target.named_modules():
        own = {"class": _class_name(each.item), **settings_among(vars(each.item))}
        if any(type(wrapper).__name__ == _CHECKPOINTING for wrapper in each.wrappers):
            own["checkpointed"] = True
        # Hugging Face and Megatron keep most settings in one object, which every layer shares.
        config = vars(each.item).get("config")
        is_new_model = hasattr(config, "model_type") and id(config) not in configs
        if hasattr(config, "__dict__") and (each.item is each.root or is_new_model):
            configs.add(id(config))
            attention = {"attention": getattr(config, "_attn_implementation", None)}
            own |= under("config", settings_among({**vars(config), **attention}))
        setup |= under(each.name, own)
    for named in target.named_parameters():
        parameter = named.item.parameter
        own = {"dtype": dtype_name(parameter.dtype), "trained": parameter.requires_grad}
        # FSDP1 and ZeRO-3 leave a parameter flat or empty between its uses.
        if not (isinstance(named.item, FlatHolding) or nn.parameter.is_lazy(parameter)):
            own["shape"] = list(getattr(parameter, "ds_shape", parameter.shape))
        if named.names[1:]:
            own["tied_to"] = named.names[1 : 1 + MAX_ITEMS]
        setup |= under(named.name, own)
    return setup


def _class_name(module: nn.Module) -> str:
    """FSDP2 makes a subclass of each module that it shards."""
    kinds = (kind for kind in type(module).__mro__ if not kind.__module__.startswith("torch.distributed.fsdp"))
    return next(kinds).__name__


def settings_among(attributes: Mapping[Any, Any], depth: int = 0) -> Setup:
    """Small dicts are opened, as rotary embeddings and adapters keep their settings in them."""
    settings: Setup = {}
    for name, value in attributes.items():
        if isinstance(name, str) and not name.startswith("_") and name not in _OF_THIS_START:
            # A library's own container may raise anything, as e3nn's tuples do when asked for their length.
            with suppress(Exception):
                if isinstance(value, dict) and len(value) <= MAX_ITEMS and depth < 2 and not _OF_SECRETS.search(name):
                    settings |= under(name, settings_among(value, depth + 1))
                settings[name] = _plain(value, 0)
    return settings


def _plain(value: Any, depth: int) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if isinstance(value, np.bool_ | np.integer | np.floating):
        value = value.item()
    if isinstance(value, float):
        return value if math.isfinite(value) else str(value)
    if value is None or isinstance(value, int) or (isinstance(value, str) and len(value) <= MAX_TEXT):
        return value
    if isinstance(value, torch.dtype):
        return dtype_name(value)
    if isinstance(value, FunctionType | BuiltinFunctionType):
        return value.__name__
    if isinstance(value, tuple | list) and len(value) <= MAX_ITEMS and depth < 2:
        return [_plain(each, depth + 1) for each in value]
    raise TypeError("not a setting")
