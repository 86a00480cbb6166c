"""Shows MindSpore's tensors to the kernels, as torch tensors over the same memory."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from typing import Any

import mindspore as ms
import numpy as np
import torch
from torch import Tensor

from monitor.integrations.mindspore import private
from monitor.integrations.mindspore.pipeline import await_address
from monitor.loop.tensors import MAX_DEPTH, members
from monitor.notes import Notes

_NAMES = "float16 bfloat16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 complex64 complex128"
DTYPES = {getattr(ms, name): getattr(torch, name) for name in _NAMES.split()} | {ms.bool_: torch.bool}
#: ctypes makes a class for each length of array, so all tensors share one that no tensor outgrows.
_Memory = ctypes.c_char * (1 << 46)


class Viewer:
    def __init__(self, notes: Notes) -> None:
        self._notes = notes

    def view(self, tensor: Any) -> Tensor | None:
        """None if it has no values to read. The view keeps the tensor alive, as its `source`."""
        address, shape, on_host = await_address(tensor), tensor.shape, tensor
        if (dtype := DTYPES.get(tensor.dtype)) is None:
            self._notes.say(f"tensors of {tensor.dtype} cannot be measured and are left out. Pass a cast to watch().")
            return None
        if 0 in shape:
            return _with_source(torch.empty(shape, dtype=dtype, device="cpu"), tensor)
        # Initialising a parameter here would draw random numbers in another order than the script does.
        if not address:
            return None
        if not is_on_host(tensor) and not (address := await_address(on_host := self._copy_to_host(tensor))):
            return None
        strides = on_host.stride()
        extent = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        memory = _Memory.from_address(address)
        memory.owner = on_host  # type: ignore[attr-defined]
        return _with_source(torch.frombuffer(memory, dtype=dtype, count=extent).as_strided(shape, strides), tensor)

    def number(self, value: Any) -> float | None:
        """Of a number or a one-element tensor."""
        if not isinstance(value, private.AnyTensor):
            return float(value) if isinstance(value, int | float) else None
        view = self.view(value) if value.size == 1 else None
        return None if view is None else float(view.item())

    def mean(self, value: Any) -> float | None:
        if not isinstance(value, private.AnyTensor):
            return self.number(value)
        view = self.view(value)
        return None if view is None else float(view.double().mean())

    def setting(self, value: Any) -> float | None:
        """MindSpore keeps settings in float32. This is the shortest decimal that rounds to one, as it was given."""
        number = self.number(value)
        is_rounded = number is not None and getattr(value, "dtype", None) == ms.float32
        return float(str(np.float32(number))) if is_rounded else number

    def within(self, value: Any, above: tuple[int, ...] = ()) -> Any:
        """The value with a view in place of each tensor, under the same keys. Those that can have a gradient ask it."""
        if isinstance(value, private.AnyTensor):
            view = self.view(value)
            if view is not None and view.is_floating_point() and private.has_gradient(value):
                view.requires_grad_()
            return view
        inner = members(value) if len(above) < MAX_DEPTH and id(value) not in above else ()
        return {key: self.within(item, (*above, id(value))) for key, item in inner} or value

    def _copy_to_host(self, tensor: Any) -> Any:
        self._notes.say(
            f"MindSpore's tensors on {tensor.device} are copied to the host to be measured, which waits for the "
            "device. Set every: 10 or more, or max_overhead.",
            topic="copied to the host",
        )
        with private.no_grad():
            return tensor.contiguous().move_to("CPU", blocking=True)


def _with_source(view: Tensor, source: Any) -> Tensor:
    vars(view)["source"] = source
    return view


def is_on_host(tensor: Any) -> bool:
    return str(tensor.device).upper().startswith("CPU")


class LazyArguments(Sequence[Any]):
    """A cell's arguments, which most calls never look at."""

    def __init__(self, viewer: Viewer, args: tuple[Any, ...]) -> None:
        self._viewer, self._args = viewer, args

    def __len__(self) -> int:
        return len(self._args)

    def __getitem__(self, position: Any) -> Any:
        return self._viewer.within(self._args[position])

    def __iter__(self) -> Iterator[Any]:
        return map(self._viewer.within, self._args)
