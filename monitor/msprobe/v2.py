"""msprobe's `TrainerMonitorV2`."""

from __future__ import annotations

from typing import Any

import torch
from torch.optim import Optimizer

import monitor
from monitor.config import ConfigSource, load_config


class TrainerMonitorV2:
    def __init__(self, config_path: ConfigSource, fr: str | None = None) -> None:
        self._source, self._overrides = config_path, {"framework": fr} if fr else {}
        load_config(config_path, **self._overrides)
        self._counter: _Counter | None = None
        #: The monitor, once `start` has made it.
        self.mon: monitor.TrainerMon | None = None

    def start(self, model: Any = None, optimizer: Any = None, **context: Any) -> None:
        """`context` gives msprobe the number of micro-batches, which is inferred here. A second start counts on."""
        self.stop()
        overrides: dict[str, Any] = dict(self._overrides)
        chunks = model if isinstance(model, list | tuple) else [model]
        if optimizer is None and all(isinstance(each, torch.nn.Module) for each in chunks):
            optimizer = self._counter = _Counter(torch.nn.ModuleList(chunks).parameters(), {})
            overrides["alerts"] = False  # to the rules, nothing would seem to be learning
        step = 0
        if self.mon is not None:
            step, overrides["output_dir"] = self.mon.next_step, self.mon.output_dir
        self.mon = monitor.TrainerMon(self._source, **overrides)
        self.mon._go_on_with(model, optimizer, step)

    def step(self) -> None:
        """Ends a step, if `start` got no optimizer whose own steps do that."""
        if self._counter is not None:
            self._counter.step()

    def stop(self) -> None:
        self._counter = None
        if self.mon is not None:
            self.mon.close()


class _Counter(Optimizer):
    """An optimizer that changes nothing."""

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        pass
