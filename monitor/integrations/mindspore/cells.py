"""A tree of torch modules that has the names of a tree of cells, and parameters that show its values."""

from __future__ import annotations

import functools
import gc
import operator
from collections.abc import Hashable
from typing import Any, cast

import mindspore as ms
import torch
from mindspore.experimental import optim
from torch import Tensor, nn

from monitor import torch_private
from monitor.integrations.mindspore import private
from monitor.integrations.mindspore.pipeline import await_address
from monitor.integrations.mindspore.tensors import DTYPES, Viewer
from monitor.loop.holdings import Holding

OPTIMIZERS = ms.nn.Optimizer, optim.Optimizer
#: Parameters in MindSpore, and buffers in torch. No optimizer changes them.
_RUNNING_STATISTICS = {"moving_mean", "moving_variance", "running_mean", "running_var", "num_batches_tracked"}
#: The rules treat these kinds of layer in their own way, and probes know them by torch's classes.
_KINDS: dict[str, type[nn.Module]] = {
    **{name: getattr(nn, name) for name in ("ReLU", "ReLU6", "GELU", "SiLU", "Mish", "Hardswish", "Threshold")},
    **dict.fromkeys(["BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm"], nn.BatchNorm2d),
    **dict.fromkeys(["Dropout", "DropoutExt", "Dropout1d", "Dropout2d", "Dropout3d"], nn.Dropout),
    "FastGelu": nn.GELU,
    "HSwish": nn.Hardswish,
}


class CellModule(nn.Module):
    """It is never called."""

    def __init__(self, cell: Any) -> None:
        nn.Module.__init__(self)
        self._cell = cell

    @property
    def cell(self) -> Any:
        return self._cell

    @property
    def training(self) -> bool:
        return bool(self._cell.training)

    @training.setter
    def training(self, is_training: bool) -> None:
        """Only the script sets a cell's mode."""

    @property
    def p(self) -> float:
        """Of a dropout."""
        p = getattr(self._cell, "p", None)
        return float(1 - getattr(self._cell, "keep_prob", 1) if p is None else p)

    def extra_repr(self) -> str:
        return ""


@functools.lru_cache(maxsize=1024)
def _module_class(kind: type) -> type[CellModule]:
    names = (each.__name__ for each in kind.__mro__ if each.__module__.startswith("mindspore."))
    return type(kind.__name__, (CellModule, next((_KINDS[name] for name in names if name in _KINDS), nn.Module)), {})


class CellHolding(Holding):
    """MindSpore keeps no gradient on a parameter. One is shown here only while an event about it is sent."""

    def __init__(self, original: Any, viewer: Viewer) -> None:
        super().__init__(nn.Parameter(torch.empty(0)))
        self.original, self._viewer = original, viewer
        self.shown: Any = None
        #: Counts the different gradients that were shown.
        self.version = 0
        self._layout: object = None
        self.weight()

    def weight(self) -> Tensor | None:
        """An operator may have given the parameter other memory since the last time."""
        original, parameter = self.original, self.parameter
        layout = await_address(original), original.shape, original.dtype, original.requires_grad
        if layout == self._layout:
            return parameter
        view, dtype = self._viewer.view(original), DTYPES.get(original.dtype, torch.float32)
        self._layout = layout if view is not None and view.data_ptr() == layout[0] else None
        parameter.requires_grad = False
        parameter.data = torch.zeros((), dtype=dtype).expand(original.shape) if view is None else view
        parameter.requires_grad = original.requires_grad and (dtype.is_floating_point or dtype.is_complex)
        return None if view is None else parameter

    def gradient(self) -> Tensor | None:
        return self._viewer.view(self.shown) if isinstance(self.shown, private.AnyTensor) else None

    def mark(self) -> Hashable:
        return self.version or None


class Mirror:
    """Follows the cells as they change. A stand-in lasts as long as its cell is in the model."""

    def __init__(self, cells: dict[str, Any], viewer: Viewer) -> None:
        #: By the id of the cell, and of MindSpore's parameter.
        self.modules: dict[int, CellModule] = {}
        self.holdings: dict[int, CellHolding] = {}
        self._cells, self._viewer = {label: unwrap(cell) for label, cell in cells.items()}, viewer
        self._copy()
        self.roots: dict[str, nn.Module] = {label: self.modules[id(cell)] for label, cell in self._cells.items()}

    def follow(self) -> bool:
        """Returns whether anything had changed."""
        contents = gc.get_referents(*self._slots)
        if len(contents) == len(self._contents) and all(map(operator.is_, contents, self._contents)):
            return False
        self._copy()
        return True

    def release(self) -> None:
        self._cells, self.roots = {}, {}
        self._copy()

    def _copy(self) -> None:
        self._earlier = self.modules, self.holdings
        self.modules, self.holdings = {}, {}
        self._slots: list[Any] = []
        for cell in self._cells.values():
            self._module_of(cell)
        self._earlier, self._contents = ({}, {}), gc.get_referents(*self._slots)

    def _module_of(self, cell: Any) -> CellModule:
        if (module := self.modules.get(id(cell))) is not None:
            return module
        module = self.modules[id(cell)] = self._earlier[0].get(id(cell)) or _module_class(cell.__class__)(cell)
        cells, parameters = private.own_children(cell), private.own_parameters(cell)
        self._slots += [cells, parameters]
        # Not through `add_module`, which refuses names that MindSpore allows.
        children = cast(dict[str, nn.Module], torch_private.own_children(module))
        own = cast(dict[str, nn.Parameter], torch_private.own_parameters(module))
        children.clear()
        own.clear()
        for name, child in cells.items():
            if child is not None and not isinstance(child, OPTIMIZERS):
                children[name] = self._module_of(unwrap(child))
        for name, parameter in parameters.items():
            if parameter is not None and (parameter.requires_grad or name not in _RUNNING_STATISTICS):
                own[name] = self._holding_of(parameter).parameter
        return module

    def _holding_of(self, parameter: Any) -> CellHolding:
        known = self.holdings.get(id(parameter)) or self._earlier[1].get(id(parameter))
        return self.holdings.setdefault(id(parameter), known or CellHolding(parameter, self._viewer))


def unwrap(cell: Any) -> Any:
    name = next((name for kind, name in private.WRAPPED_CHILDREN.items() if isinstance(cell, kind)), None)
    return cell if name is None else unwrap(private.own_children(cell)[name])
