"""Lightning's `Trainer`: `Trainer(..., callbacks=[TrainerMonCallback(config)])`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from monitor.integrations.callbacks import MonitorOwner
from monitor.patching import wrapped
from monitor.probes.snapshot_settings import settings_among
from monitor.setups.values import under

try:
    from lightning.pytorch import Callback
except ImportError:
    from pytorch_lightning import Callback  # the same library, under its older name

_KEY = "trainermon_step"
_SEARCHES = {"LearningRateFinder": "lr_find", "BatchSizeFinder": "scale_batch_size"}
_OF_VALIDATION = re.compile(r"val(?:id|idation)?(?![a-z])")
#: Such as `cosine` or `resnet50`. Other text may be a secret, or a path or name that differs with each start.
_PLAIN_WORD = re.compile(r"[A-Za-z][A-Za-z_-]{0,23}[0-9]{0,3}")
_SETTINGS = (
    "accumulate_grad_batches", "gradient_clip_algorithm", "gradient_clip_val", "limit_train_batches", "max_epochs",
    "max_steps", "num_nodes", "num_training_batches", "overfit_batches", "precision",
)  # fmt: skip


class TrainerMonCallback(MonitorOwner, Callback):  # type: ignore[misc]
    """Takes what `TrainerMon` takes. A step's number is the Trainer's `global_step` when that step begins."""

    #: A `global_step`, and the next step's number at that point.
    _resume_at = 0, 0
    _optimizers: Sequence[int] = ()

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if optimizers := trainer.optimizers:
            # Lightning counts each optimizer's step, and some may step more often than others.
            saved = self._resume_at[1] if self._resume_at[0] == trainer.global_step else 0
            step = max(saved, trainer.global_step // len(optimizers))
            model, settings = trainer.strategy.model, _settings_of(trainer, pl_module)
            self._start(model, optimizers, step, lambda: trainer.log_dir or trainer.default_root_dir, settings)
            self._optimizers = list(map(id, optimizers))
            for kind in {kind for each in trainer.callbacks for kind in type(each).__mro__}:
                # On the class, as a finder with a method of its own could not be pickled.
                if (name := _SEARCHES.get(kind.__name__, "")) in vars(kind):
                    self._patches.enter_context(wrapped(kind, name, partial(self._pausing, trainer)))

    def _pausing(self, trainer: Any, search: Callable[..., Any]) -> Callable[..., Any]:
        """Until the next batch. A search diverges on purpose, counts no steps, and tells no other callback."""

        def pause_and_search(finder: Any, *args: Any, **kwargs: Any) -> Any:
            if self.mon is not None and finder in trainer.callbacks:
                self.mon._make_way()
                self._optimizers = ()
            return search(finder, *args, **kwargs)

        return pause_and_search

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        """A callback or the module may have set up other optimizers."""
        if self.mon is not None and (now := list(map(id, trainer.optimizers))) not in ([], self._optimizers):
            self._optimizers = now
            # The new one has made a step by now if it was set up just after this hook.
            step = trainer.global_step if len(now) == 1 else 0
            self.mon._go_on_with(trainer.strategy.model, trainer.optimizers, step)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        """So that a run which resumes from this checkpoint has no gap before it."""
        if self.mon is not None:
            self.mon.flush()
            if len(trainer.optimizers) > 1:
                checkpoint[_KEY] = trainer.global_step, self.mon.next_step

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: Any) -> None:
        self._resume_at = checkpoint.get(_KEY, (0, 0))

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if self.mon is not None and not trainer.sanity_checking:
            metrics = trainer.callback_metrics
            self.mon.log(**{name: metrics[name] for name in filter(_OF_VALIDATION.match, metrics)})

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._stop()
        self._resume_at = trainer.global_step, 0 if self.mon is None else self.mon.next_step

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._stop()


def _settings_of(trainer: Any, pl_module: Any) -> dict[str, Any]:
    """Hyperparameters in an OmegaConf container are left out, as reading one runs its resolvers."""
    settings = {name: getattr(trainer, name, None) for name in _SETTINGS}
    for prefix, owner in (("hparams", pl_module), ("datamodule", trainer.datamodule)):
        if isinstance(hparams := getattr(owner, "hparams", None), dict):
            settings |= under(prefix, {key: each for key, each in settings_among(hparams).items() if _is_plain(each)})
    return settings


def _is_plain(value: Any) -> bool:
    if isinstance(value, list):
        return all(map(_is_plain, value))
    return not isinstance(value, str) or bool(_PLAIN_WORD.fullmatch(value))
