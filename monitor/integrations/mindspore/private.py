"""Every private name of MindSpore in use."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import import_module
from typing import Any

from mindspore import _c_expression, amp, nn
from mindspore.graph import api

_composite = import_module("mindspore.ops.composite.base")
_clipping = import_module("mindspore.ops.function.clip_func")
_bytecode = import_module("mindspore.graph._utils.pijit_context")
_tracing = import_module("mindspore.graph.jit_trace")
_casting = import_module("mindspore.train.amp")

#: The base of `Tensor` and of `Parameter`.
AnyTensor: Any = _c_expression.TensorPy
#: What an operator returns. The script gets another object, whose `wait` calls this one's.
InnerHandle: Any = _c_expression.CommHandle
GlobalNormClipper: Any = _clipping._ClipByGlobalNorm

address_of = AnyTensor._data_ptr
builds_graph = api._pynative_executor.requires_grad
no_grad = api._no_grad
drop_graph = api._pynative_executor.clear_res

# Functions that MindSpore looks up at each call, so that replacing them reaches names that a script has imported.
FORWARD_PASS = _composite, "_pynative_forward_run"
BACKWARD_PASS = _composite, "_pynative_func_grad_backward"
SCALE, UNSCALE, ALL_FINITE = ((amp, name) for name in ("_grad_scale_map", "_grad_unscale_map", "_all_finite"))
NORM_TO_CLIP_BY = _clipping, "_cal_total_norm"
MAP_TO_CLIP_BY = _clipping, "hyper_map"
COMPILED_FUNCTION = api._JitExecutor, "__call__"
START_OF_BYTECODE, END_OF_BYTECODE = (_bytecode, "jit_mode_pi_enable"), (_bytecode, "jit_mode_pi_disable")
START_OF_TRACE, END_OF_TRACE = (_tracing, "_jit_trace_begin"), (_tracing, "_jit_trace_end")

#: Each holds the model under this name, and adds nothing to its names.
WRAPPED_CHILDREN: dict[type, str] = {
    nn.TrainOneStepCell: "network",
    nn.WithLossCell: "_backbone",
    _casting._OutputTo16: "_backbone",
    _casting._OutputTo32: "_backbone",
}


def has_gradient(tensor: Any) -> bool:
    """Whether it is part of the graph that is being built."""
    return bool(builds_graph() and tensor._requires_grad)


def was_in_graph(value: Any) -> bool:
    """False for a metric that has gone through `stop_gradient`."""
    return bool(getattr(value, "_requires_grad", False))


def maker_of(tensor: Any) -> tuple[Any, int] | None:
    """The autograd node, and which of its outputs the tensor is. None for a leaf, whose node runs no hook."""
    return None if tensor._is_leaf else (tensor._grad_node, tensor._output_index)


def is_constructed(cell: Any) -> bool:
    return "_cells" in vars(cell) and "_params" in vars(cell)


def own_children(cell: Any) -> Mapping[str, Any]:
    """The live mapping, with the duplicates that `name_cells` drops."""
    children: Mapping[str, Any] = cell._cells
    return children


def own_parameters(cell: Any) -> Mapping[str, Any]:
    parameters: Mapping[str, Any] = cell._params
    return parameters


def parameter_tuples(cell: Any) -> dict[str, Any]:
    return {**cell._params_list, **vars(cell)}


def primitive_class(name: str) -> Any:
    """None if this MindSpore lacks it."""
    return getattr(import_module("mindspore.ops.auto_generate.gen_ops_prim"), name, None)


def ranks_of(group: str) -> list[int]:
    return list(_c_expression.CollectiveManager.get_instance().get_group_ranks(group))


def compiled_by(executor: Any) -> tuple[Any, Any]:
    """The function, and the object whose method it is."""
    return executor.fn, executor.obj
