"""Hugging Face's `Trainer`: `Trainer(..., callbacks=[TrainerMonCallback(config)])`."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from monitor.integrations.callbacks import MonitorOwner

_DEFAULT_NAME = re.compile(r".+\d\d_\d\d-\d\d-\d\d_")
#: These arguments differ between two starts of the same training.
_OF_THIS_START = "local_rank", "logging_dir", "resume_from_checkpoint", "run_name"


class TrainerMonCallback(MonitorOwner, TrainerCallback):  # type: ignore[misc]
    """Takes what `TrainerMon` takes. A step's number is the Trainer's `global_step` when that step begins."""

    _trials = 0

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        # Its search begins anew each time that memory runs out, which is then no error.
        if args.auto_find_batch_size and self.mon:
            if self.mon._is_about_to_step(parts["optimizer"], state.global_step):
                return
            self.mon._excuse_lack_of_memory()
        trial = state.trial_name or (f"trial{self._trials}" if state.is_hyper_param_search else "")
        self._trials += state.is_hyper_param_search
        settings = {name: value for name, value in vars(args).items() if name not in _OF_THIS_START}
        self._start(parts["model"], parts["optimizer"], state.global_step, lambda: _log_folder(args, trial), settings)

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any = None, **parts: Any) -> None:
        if self.mon is not None:
            self.mon.log(**{name: value for name, value in (metrics or {}).items() if isinstance(value, int | float)})

    def on_save(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        """So that a run which resumes from this checkpoint has no gap before it."""
        if self.mon is not None:
            self.mon.flush()

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        self._stop()


def _log_folder(args: Any, trial: str) -> Path | str:
    """The Trainer's default is `runs/<time>_<host>`, which differs between ranks and after a resume."""
    runs = Path(args.output_dir, "runs")
    text = str(os.environ.get("TENSORBOARD_LOGGING_DIR") or getattr(args, "logging_dir", None) or runs)
    if "://" in text:
        return text  # a Path would make a local folder of it
    given = Path(text)
    return (runs if given.parent == runs and _DEFAULT_NAME.match(given.name) else given) / trial
