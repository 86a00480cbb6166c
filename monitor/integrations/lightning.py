"""Lightning's `Trainer`: `Trainer(..., callbacks=[TrainerMonCallback(config)])`."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from lightning.pytorch import Callback

from monitor.integrations.callbacks import MonitorOwner


class TrainerMonCallback(MonitorOwner, Callback):  # type: ignore[misc]
    """Takes what `TrainerMon` takes. A step's number is the Trainer's `global_step` when that step begins."""

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if optimizers := trainer.optimizers:
            # Lightning counts each optimizer's step.
            step = trainer.global_step // len(optimizers)
            self._start(trainer.strategy.model, optimizers, step, lambda: Path(trainer.log_dir or ""))

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        """So that a run which resumes from this checkpoint has no gap before it."""
        if self.mon is not None:
            self.mon.flush()

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._stop()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stop()
