"""The monitored cells and optimizers, as probes see them."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence
from typing import Any

from monitor.integrations.mindspore import private, ranks
from monitor.integrations.mindspore.calls import CellCalls, CellGradients
from monitor.integrations.mindspore.cells import CellHolding, Mirror
from monitor.integrations.mindspore.optimizers import CellOptimizer
from monitor.integrations.mindspore.tensors import Viewer
from monitor.loop import Target
from monitor.recording import Recorder


class CellTarget(Target):
    gradient_hooks_class, calls_class = CellGradients, CellCalls
    has_other_ranks = staticmethod(ranks.has_other_ranks)
    calls: CellCalls
    starts_in_eval_mode = True

    def __init__(self, models: Mapping[str, Any], optimizers: Mapping[str, Any], recorder: Recorder) -> None:
        self.viewer = Viewer(recorder.notes)
        self.mirror = Mirror(dict(models), self.viewer)
        stand_ins = {id(each): CellOptimizer(each, self.mirror, self.viewer) for each in optimizers.values()}
        #: By the id of MindSpore's optimizer.
        self.stand_ins = stand_ins
        self._shown: list[CellHolding] = []
        self._last_shown: dict[int, weakref.ref[Any]] = {}
        super().__init__(
            self.mirror.roots, {label: stand_ins[id(each)] for label, each in optimizers.items()}, recorder
        )

    def refresh(self, is_in_forward: bool = False) -> None:
        if self.mirror.follow():
            for optimizer in self.stand_ins.values():
                optimizer.read_groups(with_rates=False)
        super().refresh(is_in_forward)

    def release(self) -> None:
        self.hide_gradients()
        self.stand_ins = {}
        self.mirror.release()
        super().release()

    def show_gradients(self, parameters: Sequence[Any], gradients: Any, is_new: bool = False) -> bool:
        """Returns False, and shows none, unless there is one of the right shape for each parameter."""
        if not isinstance(gradients, list | tuple) or len(gradients) != len(parameters):
            return False
        pairs = [pair for pair in zip(parameters, gradients, strict=True) if isinstance(pair[1], private.AnyTensor)]
        if any(parameter.shape != gradient.shape for parameter, gradient in pairs):
            return False
        for parameter, gradient in pairs:
            if (holding := self.mirror.holdings.get(id(parameter))) is not None:
                last = self._last_shown.get(id(holding))
                holding.version += is_new or last is None or last() is not gradient
                holding.shown, self._last_shown[id(holding)] = gradient, weakref.ref(gradient)
                self._shown.append(holding)
        return bool(self._shown)

    def hide_gradients(self) -> None:
        while self._shown:
            self._shown.pop().shown = None
