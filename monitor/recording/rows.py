"""The buffer that probes measure into."""

from __future__ import annotations

from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from monitor import torch_private
from monitor.kernels import Block, DeviceRows, Sample, Stretch, Unmeasurable, Value
from monitor.recording.measurements import InTransit, Measurements, combine
from monitor.recording.signals import SIGNAL
from monitor.records import Collective
from monitor.stats.moments import ROW_BYTES
from monitor.wording import quoted

if TYPE_CHECKING:
    from monitor.recording.recorder import Recorder

#: Entries after which a long step is merged, so that memory does not grow with its micro-batches.
COMPACT_AFTER = 50_000
#: On the writer thread, that mistake would take the whole step with it.
_NOT_A_KEY = "a row's key is a number, which recorder.key(kind, name) gives."


def _launches_in(blocks: list[tuple[Sequence[int], Block]]) -> list[tuple[int, DeviceRows]]:
    return [(key_ids[0], block) for key_ids, block in blocks if type(block) is DeviceRows]


class Rows:
    """Measurements in order of execution. It holds results only, never the measured tensors.

    Each change is one `append`, because backward calls in from one thread for each device.
    """

    def __init__(self, recorder: Recorder) -> None:
        self.collectives: list[Collective] = []
        self._recorder = recorder
        self._kernels = recorder.kernels
        self._earlier: list[Measurements | InTransit] = []
        self._blocks: list[tuple[Sequence[int], Block]] = []
        self._scalars: list[tuple[str, Value | Stretch, bool]] = []
        self._histograms: list[tuple[int, Tensor]] = []
        #: Launches whose rows later ones have replaced, each with its first key. The device's time still counts.
        self._superseded: list[tuple[int, DeviceRows]] = []
        self._moved_to: Rows | None = None

    def __bool__(self) -> bool:
        return bool(self._blocks or self._scalars or self._earlier or self.collectives)

    def measure(self, key_id: int, tensor: Tensor, scale: Value = 1.0) -> bytes | DeviceRows | None:
        """Measures `tensor / scale`. Rows of one key merge. Returns the row if it is on the host, or from Triton."""
        if isinstance(key_id, str):
            raise TypeError(_NOT_A_KEY)
        row: bytes | DeviceRows | None = self._kernels.measure_plain(tensor, scale)
        if row is None and self._kernels.gpu is not None:
            row = self._kernels.gpu.measure(tensor, scale)
        if row is not None:
            self._blocks.append(((key_id,), row))
        elif (measured := self._measure_any(key_id, tensor, scale)) is not None:
            tensor, row = measured
        else:
            return None
        for inspector in self._recorder.inspectors:
            inspector(self, key_id, tensor, scale)
        return row

    def measure_many(self, key_ids: Sequence[int], tensors: Sequence[Tensor], scale: Value = 1.0) -> None:
        if len(key_ids) and isinstance(key_ids[0], str):
            raise TypeError(_NOT_A_KEY)
        if tensors and torch_private.as_distributed(tensors[0]):
            key_ids, tensors = self.local_pieces(key_ids, tensors)
        block, others = self._kernels.measure_many(tensors, scale)
        if not others:
            self._add_many(key_ids, tensors, block, scale)
            return
        left = set(range(len(tensors)))
        for positions, rows in self._kernels.gpu.measure_many(tensors, scale) if self._kernels.gpu else ():
            self._add_many([key_ids[i] for i in positions], [tensors[i] for i in positions], rows, scale)
            left.difference_update(positions)
        for position in sorted(left):
            self.measure(key_ids[position], tensors[position], scale)

    def measure_if_faulty(self, key_id: int, tensor: Tensor, row: DeviceRows) -> None:
        """The device reads the tensor only if `row` has a NaN or Inf. Otherwise the new row is empty."""
        if self._kernels.gpu and (launched := self._kernels.gpu.measure(tensor, 1.0, only_if=row)):
            self._blocks.append(((key_id,), launched))

    def add_share(self, key_id: int, hits: Tensor, count: int) -> None:
        """The row of `count` values of which `hits` are 1 and the rest 0. Its mean is their share."""
        self._blocks.append(((key_id,), self._kernels.share(hits, count)))

    def add_histogram(self, key_id: int, tensor: Tensor, scale: Value) -> None:
        self._histograms += [(key_id, counts) for counts in self._kernels.histogram(tensor, scale)]

    def local_pieces(self, key_ids: Sequence[int], tensors: Sequence[Tensor]) -> tuple[list[int], list[Tensor]]:
        """The keys and tensors, with this rank's piece in place of each DTensor."""
        pieces = zip(key_ids, map(self._recorder.pieces.of, key_ids, tensors), strict=True)
        held = [(key_id, piece) for key_id, piece in pieces if piece is not None]
        return [key_id for key_id, _ in held], [piece for _, piece in held]

    def measure_changes(self, key_ids: Sequence[int], sample: Sample) -> None:
        for positions, block in self._kernels.changes(sample):
            self._blocks.append(([key_ids[position] for position in positions], block))

    def set(self, tag: str, value: Value) -> None:
        """Records a scalar. The last value stands."""
        self._add_scalar(tag, value, 1.0, adds=False)

    def add(self, tag: str, value: Value, scale: Value = 1.0) -> None:
        """Adds `value / scale` to a scalar. Only a tensor takes a scale."""
        self._add_scalar(tag, value, scale, adds=True)

    def add_seconds(self, tag: str, seconds: float | Stretch) -> None:
        self._scalars.append((tag, seconds, True))

    def signal(self, name: str, value: Value = 1.0) -> None:
        """Tells the rules something about this step. Values of one name add up."""
        self._add_scalar(SIGNAL + name, value, 1.0, adds=True)

    def extend(self, later: Rows) -> None:
        self._earlier += later._earlier
        self._blocks += later._blocks
        self._scalars += later._scalars
        self._histograms += later._histograms
        self._superseded += later._superseded
        self.collectives += later.collectives
        later._moved_to = self

    def supersede(self, earlier: Rows) -> None:
        """Takes over the cost of measurements that are no longer wanted."""
        self._superseded += earlier._superseded + _launches_in(earlier._blocks)

    def keep_latest(self, final: Container[int], finished: Rows) -> None:
        """Of the tensors that `measure` got under one key, drops all but the last. Those of `final` keys move on."""
        latest = {key_ids[0]: (key_ids, block) for key_ids, block in self._blocks if key_ids}
        kept = {id(block) for _, block in latest.values()}
        finished._superseded += [each for each in _launches_in(self._blocks) if id(each[1]) not in kept]
        finished._blocks += [entry for key_id, entry in latest.items() if key_id in final]
        finished.compact()
        self._blocks = [entry for key_id, entry in latest.items() if key_id not in final]

    def compact(self) -> None:
        if len(self._blocks) + len(self._superseded) + len(self._scalars) + 16 * len(self._histograms) > COMPACT_AFTER:
            # This waits only for the transfer before last, which ended long ago.
            self._earlier = [combine(self._earlier)] if self._earlier else []
            self._earlier = self.send()

    def send(self) -> list[Measurements | InTransit]:
        """Starts the transfer to the host, and empties the buffer."""
        contents, self._superseded = (self._blocks, self._scalars, self._histograms, self._superseded), []
        earlier, self._earlier, self._blocks, self._scalars, self._histograms = self._earlier, [], [], [], []
        return [*earlier, InTransit(*contents)]

    def send_so_far(self) -> list[Measurements | InTransit]:
        """Starts the transfer to the host, and keeps the results for a later `send`."""
        self._earlier = self.send()
        return list(self._earlier)

    def take_collectives(self, step: int) -> tuple[Collective, ...]:
        taken, self.collectives = self.collectives, []
        for position, call in enumerate(taken):
            if call.step is None:
                call.step = step
            if not call.observed:
                taken[position] = replace(call)  # it is still in flight, and may change yet
        return tuple(taken)

    def _add_many(self, key_ids: Sequence[int], tensors: Sequence[Tensor], block: Block, scale: Value) -> None:
        self._blocks.append((key_ids, block))
        for inspector in self._recorder.inspectors:
            for key_id, tensor in zip(key_ids, tensors, strict=True):
                inspector(self, key_id, tensor, scale)

    def _measure_any(
        self, key_id: int, tensor: Tensor, scale: Value
    ) -> tuple[Tensor, bytes | DeviceRows | None] | None:
        """Returns the part of the tensor that was measured, if any was, and what `measure` returns."""
        if (local := self._recorder.pieces.of(key_id, tensor)) is None:
            return None
        local, is_filled = torch_private.as_awaited(local) or (local, True)
        if not is_filled:
            self._recorder.when_filled(local, partial(self._measure_late, key_id, local, scale))
            return None
        try:
            block = self._kernels.measure(local, scale)
        except Unmeasurable as reason:
            self._leave_out(reason, self._recorder.key_table.keys[key_id].name)
            return None
        count = len(block) // ROW_BYTES if type(block) is bytes else len(block)
        self._blocks.append(((key_id,) * count, block))
        if count == 1 and isinstance(block, Tensor) and block.is_cpu and block.dtype == torch.float64:
            with torch_private.unobserved():
                return local, block.numpy().tobytes()
        return local, block if count == 1 and not isinstance(block, Tensor) else None

    def _measure_late(self, key_id: int, tensor: Tensor, scale: Value) -> None:
        rows = self
        while rows._moved_to is not None:
            rows = rows._moved_to
        rows.measure(key_id, tensor, scale)

    def _add_scalar(self, tag: str, value: Value, scale: Value, adds: bool) -> None:
        try:
            copy = self._kernels.value(value, scale) if isinstance(value, Tensor) else float(value)
        except Unmeasurable as reason:
            self._leave_out(reason, tag)
        else:
            self._scalars.append((tag, copy, adds))

    def _leave_out(self, reason: Unmeasurable, name: str) -> None:
        example = f", such as {quoted(name)}," if name else ""
        self._recorder.notes.say(
            f"{reason}{example} cannot be measured and are left out. To see one, pass a plain copy to watch().",
            topic=("unmeasurable", str(reason)),
        )
