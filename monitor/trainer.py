"""`TrainerMon`, the one object that a training script sees."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn
from torch.optim import Optimizer

from monitor import torch_private
from monitor.alerts import Alert
from monitor.attachment import Attachment, Owner
from monitor.config import Config, ConfigSource, load_config
from monitor.config.loading import file_of
from monitor.config.msprobe import settled
from monitor.kernels import Kernels, native
from monitor.launch import RunFolder, is_recorded
from monitor.loop.managed import ManagedOptimizer, adapter_of, lineage
from monitor.loop.ranks import find_rank
from monitor.loop.target import Models, Optimizers, by_label
from monitor.msprobe.calls import MsprobeCalls
from monitor.notes import Notes
from monitor.reloading import ConfigFile, stamp_of
from monitor.torch_private import compiler, needs

if TYPE_CHECKING:
    from torch.utils.tensorboard.writer import SummaryWriter

Callback = TypeVar("Callback", bound=Callable[[Alert], object])
#: Each hears of every monitor that is about to be attached, also on a rank that records nothing.
BEFORE_MONITORING: list[Callable[[TrainerMon], None]] = []


class TrainerMon(MsprobeCalls):
    """Records a training run, without changing it.

    >>> mon = TrainerMon({"output_dir": "runs/exp1"}).monitor(model, optimizer)

    Args:
        config: Nothing, a dict, a `Config`, a preset's name, or the path of a YAML or JSON file.
        others: What msprobe's constructor takes after its config.
        overrides: Config keys that replace those in `config`.

    Raises:
        ConfigError: With every mistake in the config.
    """

    def __init__(self, config: ConfigSource = None, *others: Any, **overrides: Any) -> None:
        config = self._take_arguments(config, others, overrides)
        path = file_of(config)
        self._file = None if path is None else ConfigFile(path.absolute(), overrides, stamp_of(path))
        self.config = load_config(config, **overrides)
        self._notes = Notes(self.config.strict)
        for warning in self.config.warnings():
            self._notes.say(warning)
        self._folder = RunFolder(self.config, self._notes)
        self._attachment: Attachment | None = None
        self._was_attached = self._has_made_way = False
        self._callbacks: list[Callable[[Alert], object]] = []
        self._trainer_settings: dict[str, Any] = {}

    def monitor(
        self, model: Models, optimizer: Optimizers, *, step: int = 0, writer: SummaryWriter | None = None
    ) -> TrainerMon:
        """Starts recording, and returns this monitor. It stays alive if the caller drops it.

        Args:
            model: A torch module or a MindSpore cell, or a list or dict of them.
            optimizer: An optimizer, or a list or dict of them.
            step: The number of the next step, when resuming.
            writer: The user's own SummaryWriter, to write TensorBoard events through.
        """
        adapter = import_module("monitor.integrations.mindspore") if _has_cells(model) else None
        models, optimizers = (adapter.by_labels if adapter else _by_labels)(model, optimizer)
        if (step := operator.index(step)) < 0:
            raise ValueError(f"step is the number of the next step, from 0 up, not {step}.")
        if writer is not None and not hasattr(writer, "add_custom_scalars"):
            raise TypeError(f"writer should be a SummaryWriter, not {type(writer).__name__}.")
        if self._attachment is not None and self._attachment.is_open:
            raise RuntimeError("This monitor is already attached. Pass all models to one call, or close() it first.")
        for listener in BEFORE_MONITORING:
            listener(self)
        self._was_attached = True
        config, place = settled(self.config, step, step, len(models)), find_rank()
        file = self._file if config.reload else None
        if file is None and place is not None and not is_recorded(config, *place, self._notes):
            return self
        self._say_what_is_missing(config, step)
        on_change = partial(setattr, self, "config")
        probes, settings = [self._table_probe], self._trainer_settings
        owner = Owner(self._notes, self._folder, writer, self._callbacks, probes, file, on_change, settings)
        self._attachment = (adapter.attach if adapter else Attachment)(config, owner, step, models, optimizers)
        self._attachment.is_one_of_several = self._has_made_way and step > 0
        return self

    @property
    def output_dir(self) -> Path:
        """The run's folder, for `open_run` and TensorBoard."""
        return self._folder.settle()

    @property
    def step(self) -> int:
        """The number of the step that is open or about to begin."""
        return 0 if self._attachment is None else self._attachment.recorder.step

    @property
    def next_step(self) -> int:
        """What to pass as `step`, to resume from a checkpoint that is saved now.

        It is one more than `step` while only some of several optimizers have stepped.
        """
        if self._attachment is None and self._was_attached:
            self._notes.say(
                "next_step is always 0 on a rank that records nothing. Save that of a rank in `ranks`, or count steps "
                "in the script."
            )
        return 0 if self._attachment is None else self._attachment.next_step

    @property
    def kernel(self) -> str:
        """What measures CPU tensors: `c-avx512`, `c-avx2`, `c-portable` or `torch`."""
        return Kernels(self.config.eps, use_native=self.config.kernel == "auto").name

    @compiler.only_inlined
    def log(self, /, **values: Any) -> None:
        """Records numbers or one-element tensors as `overview/<name>`, without waiting for the device.

        After `optimizer.step()` and before the next forward pass, they belong to the step that has just ended.
        """
        if torch.compiler.is_compiling():
            _say_compiled()
        else:
            self._call_probe("log", values)

    @compiler.only_inlined
    def watch(self, name: str, tensor: Any) -> None:
        """Records a tensor's statistics as `watched`, and its gradient's as `watched_grad`.

        After `optimizer.step()`, they belong to the next step.
        """
        if torch.compiler.is_compiling():
            _say_compiled()
        else:
            self._call_probe("watch", str(name), tensor)

    def trace_next(self, steps: int = 1) -> None:
        """Traces the next steps to begin, as the config's `trace` describes."""
        if (steps := operator.index(steps)) < 1:
            raise ValueError(f"trace_next takes a number of steps from 1 up, not {steps}.")
        if self._attachment is not None and self._attachment.is_open:
            self._attachment.tracing.trace_next(steps)
        elif not self._was_attached:
            self._notes.say("trace_next() does nothing before monitor(model, optimizer) is called.")

    def on_alert(self, callback: Callback) -> Callback:
        """Calls back with each new `Alert` of this rank, from a thread of the monitor's. Also works as a decorator."""
        if not callable(callback):
            raise TypeError(f"on_alert takes a function of one Alert, not {type(callback).__name__}.")
        self._callbacks.append(callback)
        return callback

    def flush(self) -> None:
        """Returns once every ended step is on disk."""
        if self._attachment is not None and self._attachment.is_open:
            self._attachment.flush()

    def close(self) -> None:
        """Writes what is left and removes every hook. Also happens on leaving `with`, and at exit."""
        if self._attachment is not None:
            self._attachment.close()

    def __enter__(self) -> TrainerMon:
        return self

    def __exit__(self, *exception: object) -> None:
        if any(exception[:1]) and self._attachment is not None:
            self._attachment.recorder.errors.note_escape()
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        """A model that holds its monitor can still be copied and saved. The copy records nothing."""
        given = self.config.given() | {"alerts": self.config.alerts.without_secrets()}
        return _detached, (given, self.output_dir)

    @torch.compiler.disable
    def _call_probe(self, method: str, *args: Any) -> None:
        # MindSpore's jit compiles this where a script logs inside it, so it must stay this plain.
        if self._attachment is not None and self._attachment.is_open:
            self._attachment.call_manual(method, *args)
        elif not self._was_attached:
            self._notes.say("log() and watch() record nothing before monitor(model, optimizer) is called.")

    def _go_on_with(self, model: Models, optimizer: Optimizers, least_step: int = 0) -> None:
        """Closes, and attaches again in the same run. The optimizer is meant to be new, and so may its model be."""
        if step := max(self._make_way(), least_step):
            muted = {name: {"enabled": False} for name in ("optimizer_reset", "weights_reset", "schedule_reset")}
            alerts = self.config.alerts.model_copy(update={"rules": self.config.alerts.rules | muted})
            self.config = load_config(self.config, alerts=alerts)
        self.monitor(model, optimizer, step=step)
        if self._attachment is not None:
            self._attachment.is_resume = False

    def _is_about_to_step(self, optimizer: Optimizers, step: int) -> bool:
        """Whether this very optimizer is being recorded, and has yet to make that step."""
        attachment, given = self._attachment, by_label(optimizer, Optimizer, "optimizer")
        return attachment is not None and attachment.is_open and self.step == step and attachment.optimizers == given

    def _excuse_lack_of_memory(self) -> None:
        """Training is to start over, though the step in which memory ran out will never end."""
        if self._attachment is not None and self._attachment.is_open:
            self._attachment.recorder.rows.signal("went_on")

    def _make_way(self) -> int:
        """Closes, and returns the step at which to go on. If no optimizer has stepped, that is the same again."""
        if (attachment := self._attachment) is None:
            return 0
        attachment.is_one_of_several = self._has_made_way = True
        self.close()
        return self.step if attachment.has_stepped else attachment.recorder.first_step

    def _change_config(self, config: Config) -> None:
        self.config = config
        if self._attachment is not None and self._attachment.is_open:
            self._attachment.change_config(config)

    def _say_what_is_missing(self, config: Config, step: int) -> None:
        if config.kernel == "auto" and not native.IS_BUILT:
            self._notes.say(
                "the C kernel is not built, so CPU tensors are measured with torch operations, which is much "
                "slower. Install a C compiler (gcc or clang) and reinstall trainermon."
            )
        for need in (needs.PASSES, needs.CLIPPING):
            if need.lack:
                self._notes.say(need.lack)
        if config.reload and self._file is None:
            self._notes.say("reload has no effect, as the config was not given as a file. Pass the file's path.")
        if config.stop_step is not None and step >= config.stop_step:
            self._notes.say(f"nothing is recorded, as step {step} is not before stop_step ({config.stop_step}).")


def _has_cells(model: Any) -> bool:
    """Told by the names of classes, so that a PyTorch script never imports MindSpore."""
    several = model.values() if isinstance(model, Mapping) else model if isinstance(model, list | tuple) else [model]
    return any(("mindspore", "Cell") in lineage(type(each)) for each in several)


def _by_labels(model: Models, optimizer: Optimizers) -> tuple[dict[str, nn.Module], dict[str, Optimizer]]:
    models = by_label(model, nn.Module, "model")
    # The optimizer that was given to DeepSpeed holds only flat pieces by now.
    engines = (vars(each).get("optimizer") for each in models.values())
    optimizer = next(
        (each for each in engines if adapter_of(type(each)) and getattr(each, "optimizer", None) is optimizer),
        optimizer,
    )
    optimizers = by_label(optimizer, Optimizer, "optimizer")
    for each in optimizers.values():
        if not (isinstance(each, ManagedOptimizer) or torch_private.takes_step_hooks(each)):
            raise TypeError(
                f"monitor(model, optimizer): {type(each).__name__} takes no hooks, as it never calls "
                "Optimizer.__init__. Pass the optimizer that it steps, or add that call."
            )
    return models, optimizers


def _detached(config: ConfigSource, output_dir: Path) -> TrainerMon:
    monitor = TrainerMon(config, output_dir=output_dir)
    monitor._was_attached = True
    return monitor


_compiled_notes = Notes()


@torch.compiler.assume_constant_result
def _say_compiled() -> None:
    """Runs while torch.compile traces, and leaves nothing in the graph."""
    _compiled_notes.say("log() and watch() record nothing inside torch.compile. Call them outside it.")
