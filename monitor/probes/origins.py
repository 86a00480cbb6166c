"""What it takes to tell the module that made a NaN from the first one that passed it on."""

from __future__ import annotations

import inspect
import re
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from monitor import torch_private
from monitor.kernels import DeviceRows, is_plain
from monitor.loop import Call, Target
from monitor.probes.backward_origins import BackwardOrigins
from monitor.recording import Recorder, Rows
from monitor.recording.signals import SUSPECT_BUFFER, SUSPECT_INPUT, SUSPECT_WEIGHT
from monitor.stats import Moments

_PASSES_ON = re.compile("Identity|Sequential|Dropout|DropPath|StochasticDepth")


class NonfiniteOrigins:
    """The activation probe tells it of each module call, and of each output that may not be finite."""

    def __init__(self, target: Target, recorder: Recorder) -> None:
        self.spans = target.calls.spans
        self._target, self._recorder = target, recorder
        self._measured: set[str] = set()
        self._last_faulty: object = None
        self._had_nans = False
        #: With its version then.
        self._last_output: tuple[Callable[[], Tensor | None], int] = lambda: None, 0
        #: The calls that were running around the one that gave it.
        self._last_depth = 0
        self._weighed: set[str] = set()
        #: The modules that have been seen to take the last output, whose row then stands for their input's.
        self._chained: set[str] = set()
        self._first_step: int | None = None
        self._in_backward = BackwardOrigins(target, recorder)
        target.events.step_started.subscribe(self._measured.clear)
        target.events.step_started.subscribe(self._weighed.clear)

    def suspect(self, call: Call, output: Tensor, row: bytes | DeviceRows | None) -> None:
        self._first_step = self._recorder.step if self._first_step is None else self._first_step
        is_first_step = self._first_step == self._recorder.step
        if isinstance(row, bytes):
            # Only where a stretch of faulty outputs begins. The calls around it may have got the fault as input.
            has_nans = bool(Moments.from_bytes(row).nans[0])
            is_first = len(self.spans) < 2 or self.spans[-2] is not self._last_faulty or has_nans > self._had_nans
            self._last_faulty, self._had_nans = self.spans[-1], has_nans
            for each in [call, *self._target.calls.running] if is_first else ():
                if each.watched is not None and each.watched.name not in self._measured:
                    self._measured.add(each.watched.name)
                    self._measure_input(each, output)
            if is_first and (has_nans or is_first_step):
                self._measure_weights(call, self._used_by(call.module), output)
                for each in self._target.calls.running:
                    self._measure_weights(each, [("", each.module)], output)
        elif row is not None or not output.is_cpu:
            self._in_backward.is_blind = True
            # At every step these launches would cost too much. The first shows a bad checkpoint or initialisation.
            if is_first_step:
                self._measure_weights(call, self._used_by(call.module), output, row)
            # A device cannot be asked without a wait, so it gets every input that is not the last output.
            running = self._target.calls.running
            is_leaf = call.args and not torch_private.own_children(call.module)
            if is_leaf and self._is_last_output(call.args[0]):
                if call.watched is not None and call.watched.name not in self._chained:
                    self._chained.add(call.watched.name)
                    self._recorder.state("takes_last_output", call.watched.name, True)
            elif is_leaf:
                # The calls that have begun since then may have got the fault as input too.
                for each in [call, *running[self._last_depth :]]:
                    if each.watched is not None and not (each.args and self._is_last_output(each.args[0])):
                        self._measure_input(each, output, row)
            self._last_output, self._last_depth = (weakref.ref(output), _version_of(output)), len(running)

    def _is_last_output(self, value: Any) -> bool:
        last, version = self._last_output
        return isinstance(value, Tensor) and value is last() and _version_of(value) == version

    def _measure_input(self, call: Call, output: Tensor, only_if: DeviceRows | None = None) -> None:
        tensors = [each for each in call.args if isinstance(each, Tensor)]
        tensor = next((each for each in tensors if each.is_floating_point()), tensors[0] if tensors else None)
        if tensor is output and not _only_passes_on(call.module):
            return  # an input that was overwritten says nothing
        if tensor is not None and call.rows is not None and call.watched is not None:
            _measure(call.rows, self._recorder.key(SUSPECT_INPUT, call.watched.name, False), tensor, only_if)

    def _used_by(self, module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
        """With the children that it has not called, whose weights it may have read itself, as a fused loss does."""
        yield prefix, module
        calls, step = self._target.calls, self._recorder.step
        for name, child in torch_private.own_children(module).items():
            if child is not None and child in calls and calls[child].last_step < step:
                yield from self._used_by(child, f"{prefix}{name}.")

    def _measure_weights(
        self, call: Call, holders: Iterable[tuple[str, nn.Module]], output: Tensor, only_if: DeviceRows | None = None
    ) -> None:
        if call.rows is None or call.watched is None or call.watched.name in self._weighed:
            return
        self._weighed.add(call.watched.name)
        # Not a child's buffers: one that is never called, such as a metric, may hold NaN as a placeholder.
        owned = [(SUSPECT_WEIGHT, prefix, torch_private.own_parameters(each)) for prefix, each in holders]
        is_leaf = not torch_private.own_children(call.module)
        for kind, prefix, tensors in [*owned, (SUSPECT_BUFFER, "", torch_private.own_buffers(call.module))]:
            for attribute, tensor in tensors.items():
                if tensor is not None and _is_readable(local := torch_private.local_values(tensor), output.device):
                    # A block may keep its mask as a frozen parameter, whose Inf is no fault.
                    as_kind = kind if is_leaf or tensor.requires_grad else SUSPECT_BUFFER
                    key_id = self._recorder.key(as_kind, f"{call.watched.name}/{prefix}{attribute}", False)
                    _measure(call.rows, key_id, local, only_if)


def _measure(rows: Rows, key_id: int, tensor: Tensor, only_if: DeviceRows | None) -> None:
    if only_if is None:
        rows.measure(key_id, tensor)
    else:
        rows.measure_if_faulty(key_id, tensor, only_if)


def _only_passes_on(module: nn.Module) -> bool:
    """Any other module that returns its input may have written to it, and through `.data` that leaves no mark."""
    return all(
        _PASSES_ON.search(type(each).__name__) or (_is_torchs_own(each) and not getattr(each, "inplace", False))
        for each in module.modules()
    )


def _is_torchs_own(module: nn.Module) -> bool:
    """Also a subclass that keeps its `forward`. That of a scripted module's class cannot be looked up."""
    return str(getattr(inspect.getattr_static(type(module), "forward"), "__module__", "")).startswith("torch.nn.")


def _version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else torch_private.version(tensor)


def _is_readable(tensor: Tensor, device: torch.device) -> bool:
    """One that is quantized or offloaded cannot be read, and that is not worth a note."""
    return is_plain(tensor) and tensor.device == device and tensor.is_floating_point()
