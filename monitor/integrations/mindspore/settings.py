"""The settings of MindSpore, the cells and the optimizers, as a setup's keys."""

from __future__ import annotations

from typing import Any

import mindspore as ms
import torch
from mindspore.communication import GlobalComm

from monitor.integrations.mindspore.tensors import DTYPES
from monitor.kernels import Kernels
from monitor.loop import Target
from monitor.loop.ranks import rank_and_size
from monitor.probes import snapshot_settings
from monitor.setups.ports import MINDSPORE
from monitor.setups.values import Setup, under

#: What every cell has, and what calling it changes.
_BOOKKEEPING = {*vars(ms.nn.Cell()), "cls_name", "enable_tuple_broaden", "sequence_modified"} - {"training"}


def of_training(target: Target, kernels: Kernels) -> Setup:
    dtypes = {snapshot_settings.dtype_name(each.parameter.dtype) for each in target.holdings}
    setup: Setup = {
        MINDSPORE: ms.__version__,
        "hardware.devices": [ms.get_current_device().device_target.lower()],
        "numerics.parameter_dtypes": sorted(dtypes),
        "numerics.graph_mode": ms.get_context("mode") == ms.GRAPH_MODE,
        "numerics.deterministic": ms.get_context("deterministic") == "ON",
        "parallel.world_size": rank_and_size()[1],
        "parallel.mode": ms.get_auto_parallel_context("parallel_mode"),
        "parallel.backend": getattr(GlobalComm.BACKEND, "value", str(GlobalComm.BACKEND))
        if GlobalComm.INITED
        else None,
        "parallel.layouts": [],
        "seed": ms.get_seed(),
        **snapshot_settings.of_models_and_optimizers(target, kernels),
    }
    for name, cell in _cells(target):
        attributes = {key: value for key, value in vars(cell).items() if key not in _BOOKKEEPING}
        setup |= under(f"model.{name}", snapshot_settings.settings_among(attributes))
    return setup


def autocast_dtype(target: Target) -> torch.dtype | None:
    """What `to_float` or `auto_mixed_precision` has any cell compute in."""
    for _, cell in _cells(target):
        if (strategy := vars(cell).get("amp_strategy")) is not None:
            return DTYPES.get(strategy.get_amp_dtype())
        for flag, dtype in (("bf16", torch.bfloat16), ("fp16", torch.float16)):
            if vars(cell).get(flag):
                return dtype
    return None


def _cells(target: Any) -> list[tuple[str, Any]]:
    return [(each.name, each.item.cell) for each in target.named_modules()]
