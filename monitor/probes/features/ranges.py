"""The shares of each tensor that fp16 and fp8 could not hold, without any scaling."""

from __future__ import annotations

from torch import Tensor

from monitor import torch_private
from monitor.config.schema import FeatureOptions
from monitor.kernels import Value, features
from monitor.kernels.unpacking import plain_pieces
from monitor.loop import Target
from monitor.recording import Recorder, Rows
from monitor.records import subject_of

KINDS = ("fp16_underflow", "fp16_overflow", "fp8_underflow", "fp8_overflow")
#: The usual recipe: E4M3 going forward, and E5M2 for gradients.
_FP8_FORMATS = {"activation": "e4m3", "weight": "e4m3", "activation_grad": "e5m2", "grad": "e5m2"}


class RangeShares:
    def __init__(self, options: FeatureOptions, target: Target, recorder: Recorder) -> None:
        self._recorder, self._selection = recorder, target.selection(options)
        self._schedules = recorder.schedules_along(options, _FP8_FORMATS, *KINDS)
        target.events.step_started.subscribe(self._switch)

    def _switch(self) -> None:
        self._recorder.inspect(self._count, any(each.due for each in self._schedules.values()))

    def _count(self, rows: Rows, key_id: int, tensor: Tensor, scale: Value) -> None:
        table = self._recorder.key_table
        kind, name = table.keys[key_id]
        if kind not in _FP8_FORMATS or not table.is_key_listed(key_id) or not tensor.is_floating_point():
            return
        if self._schedules[kind].due and self._selection.includes([subject_of(name)]):
            with torch_private.unobserved():
                for piece in filter(Tensor.numel, plain_pieces(tensor)):
                    counts = features.out_of_range(piece, scale, ("fp16", _FP8_FORMATS[kind]))
                    for share, hits in zip(KINDS, counts, strict=True):
                        rows.add_share(self._recorder.key(share, f"{kind}/{name}"), hits, piece.numel())
