"""Has the monitor treat CPU tensors as a GPU's, whose rows no hook can read. The C kernel stands in for Triton's."""

import ctypes
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch

from monitor import torch_private
from monitor.kernels import DeviceRows, native, on_gpu, selection
from monitor.kernels.device_rows import ROW_WIDTH
from monitor.stats import COLUMNS, Moments


@dataclass
class _Sample:
    copy: bytes
    counts: np.ndarray
    limit: int


def _spans_in(table):
    return [(address, code, (count, total // max(count, 1)), (1, 0)) for address, code, count, total in table.tolist()]


def _on_device(block):
    moments = np.frombuffer(block).reshape(-1, len(COLUMNS))
    slab = np.zeros((len(moments), ROW_WIDTH))
    slab[:, : len(COLUMNS)] = moments
    with torch_private.unobserved():
        return DeviceRows(torch.from_numpy(slab), 0, len(slab), slab.ctypes.data)


def _is_finite(row):
    moments = Moments.from_bytes(ctypes.string_at(row.address, 8 * len(COLUMNS)))
    return moments.finite[0] == moments.count[0]


def _measured(spans, eps, scale):
    with torch_private.unobserved():
        return _on_device(native.kernel.measure(spans, eps, float(scale), 1)[0])


class _Launcher:
    direct = None

    def measure(self, span, eps, scale, only_if=None):
        address, code, count, total, size0, stride0, size1, stride1, stride2 = span
        sizes = (size0, size1, count // (size0 * size1), total // count) if count else (0, 0, 0, 0)
        if only_if is not None and _is_finite(only_if):
            sizes = 0, 0, 0, 0
        return _measured([(address or 1, code, sizes, (stride0, stride1, stride2, 0))], eps, scale)

    def measure_list(self, table, eps, scale):
        return _measured([(address or 1, *rest) for address, *rest in _spans_in(table)], eps, scale)

    def sample(self, table, limit):
        return _Sample(native.kernel.copy(_spans_in(table[table[:, 2] > 0]), limit, 1)[0], table[:, 2], limit)

    def measure_changes(self, table, sample, eps):
        rows = np.frombuffer(native.kernel.measure([(1, 0, (0,), (1,))] * len(table), eps, 1.0, 1)[0]).copy()
        changes = native.kernel.measure_change(_spans_in(table[table[:, 2] > 0]), sample.limit, sample.copy, eps, 1)[0]
        rows.reshape(len(table), -1)[table[:, 2] > 0] = np.frombuffer(changes).reshape(-1, len(COLUMNS))
        return _on_device(rows.tobytes())


def pretend(monkeypatch):
    """For the monitors that are made from now on."""
    monkeypatch.setattr(on_gpu, "DEVICE_TYPE", "cpu")
    monkeypatch.setattr(on_gpu, "_checked_launcher", lambda device: _Launcher())
    monkeypatch.setattr(selection, "native", SimpleNamespace(IS_BUILT=False, decline=native.decline))
