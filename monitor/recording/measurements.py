"""Results on their way from the devices, and the same results on the host."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
from torch import Tensor

from monitor.kernels import Block, DeviceRows, Stretch, Transfer, Value
from monitor.kernels.device_rows import Windows
from monitor.stats import Column, Moments
from monitor.stats.moments import ROW_BYTES, Indices


@dataclass(frozen=True, eq=False)
class Measurements:
    """One row for each key."""

    key_ids: Indices
    moments: Moments
    #: Scalars that add up, such as the loss over micro-batches.
    sums: dict[str, float]
    #: Scalars whose last value stands, even over a sum of the same name.
    values: dict[str, float]
    histograms: dict[int, Column]
    #: As in `Frame`, and the number of measurements that they count among.
    onsets: Indices | None
    span: int
    #: The time that the Triton kernel took, under the first key of each launch.
    device_seconds: dict[int, float] = field(default_factory=dict)

    is_on_host = True

    def has_arrived(self) -> bool:
        return True

    def wait(self) -> Measurements:
        return self


def combine(parts: Sequence[Measurements | InTransit]) -> Measurements:
    arrived = [part.wait() for part in parts]
    if len(arrived) == 1:
        return arrived[0]
    rows = Moments(np.concatenate([part.moments.matrix for part in arrived]))
    all_ids, starts = np.concatenate([part.key_ids for part in arrived]), np.cumsum([0, *(p.span for p in arrived)])
    key_ids, moments = rows.merged_by(all_ids)
    onsets = np.concatenate(
        [
            start + (np.arange(p.span) if p.onsets is None else p.onsets)
            for start, p in zip(starts, arrived, strict=False)
        ]
    )
    onsets = onsets if moments is rows else onsets[rows.first_to_stand_out(all_ids)]
    combined = Measurements(key_ids, moments, {}, {}, {}, onsets, int(starts[-1]))
    for part in arrived:
        combined.values.update(part.values)
        for tag, value in part.sums.items():
            combined.sums[tag] = combined.sums.get(tag, 0.0) + value
        for key_id, seconds in part.device_seconds.items():
            combined.device_seconds[key_id] = combined.device_seconds.get(key_id, 0.0) + seconds
        for key_id, counts in part.histograms.items():
            combined.histograms[key_id] = combined.histograms.get(key_id, 0) + counts
    return combined


class InTransit:
    """Starts the one transfer of everything that is still on a device, and keeps none of it there."""

    def __init__(
        self,
        blocks: list[tuple[Sequence[int], Block]],
        scalars: list[tuple[str, Value | Stretch, bool]],
        histograms: list[tuple[int, Tensor]],
        superseded: Sequence[tuple[int, DeviceRows]] = (),
    ) -> None:
        self._key_ids = list(map(itemgetter(0), blocks))
        #: The type stands in for a block that is on its way.
        self._blocks: list[Any] = list(map(itemgetter(1), blocks))
        self._scalars = [(tag, None if isinstance(value, Tensor) else value, adds) for tag, value, adds in scalars]
        self._histogram_ids = [key_id for key_id, _ in histograms]
        on_devices = [value for _, value, _ in scalars if isinstance(value, Tensor)]
        on_devices += [counts for _, counts in histograms]
        self._windows = Windows()
        self._superseded_ids = [key_id for key_id, _ in superseded]
        if superseded or set(map(type, self._blocks)) - {bytes}:
            self._blocks = [block if type(block) is bytes else type(block) for block in self._blocks]
            on_devices += self._windows.cut([block for _, block in [*blocks, *superseded] if type(block) is DeviceRows])
            on_devices += [block for _, block in blocks if isinstance(block, Tensor)]
        self._transfer = Transfer(on_devices) if on_devices else None
        self.is_on_host = all(each.is_cpu for each in on_devices)

    @property
    def size(self) -> int:
        """About how many rows' worth of memory this holds."""
        return sum(map(len, self._key_ids)) + len(self._scalars) + 512 * len(self._histogram_ids)

    def has_arrived(self) -> bool:
        if self._transfer is not None and not self._transfer.has_arrived():
            return False
        return all(value.is_over() for _, value, _ in reversed(self._scalars) if isinstance(value, Stretch))

    def wait(self) -> Measurements:
        arrived = iter(self._transfer.wait() if self._transfer else ())
        sums: dict[str, float] = {}
        values: dict[str, float] = {}
        for tag, known, adds in self._scalars:
            value = float(next(arrived)[0]) if known is None else known
            if isinstance(value, Stretch):
                value = value.seconds()
            if adds:
                sums[tag] = sums.get(tag, 0.0) + value
            else:
                values[tag] = value
        histograms: dict[int, Column] = {}
        for key_id in self._histogram_ids:
            histograms[key_id] = histograms.get(key_id, 0) + next(arrived)
        launches, device_seconds = iter(self._windows.split(arrived)), defaultdict[int, float](float)
        blocks = self._blocks.copy()
        for position, block in enumerate(blocks if self._transfer else ()):
            if block is DeviceRows:
                blocks[position], seconds = next(launches)
                device_seconds[self._key_ids[position][0]] += seconds
            elif type(block) is not bytes:
                blocks[position] = next(arrived).tobytes()
        for key_id, (_, seconds) in zip(self._superseded_ids, launches, strict=True):
            device_seconds[key_id] += seconds
        rows = b"".join(blocks)
        key_ids = np.fromiter(chain.from_iterable(self._key_ids), np.int32, len(rows) // ROW_BYTES)
        parts = Moments.from_bytes(rows)
        merged_ids, merged = parts.merged_by(key_ids)
        onsets = None if merged is parts else parts.first_to_stand_out(key_ids)
        return Measurements(merged_ids, merged, sums, values, histograms, onsets, len(key_ids), device_seconds)
