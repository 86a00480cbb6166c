"""msprobe's `PrecisionDebugger`, on top of a trace."""

from __future__ import annotations

import atexit
import os
import random
import sys
import time
from contextlib import ExitStack
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from monitor.config import Config, TargetedOptions
from monitor.config.debugger import DebuggerOptions, load_debugger_options
from monitor.kernels import Kernels
from monitor.loop.names import Census
from monitor.loop.ranks import find_rank
from monitor.loop.selection import Selection
from monitor.loop.target import by_label, by_prefix
from monitor.loop.tensors import tensors_by_path
from monitor.msprobe.dumps import Dump
from monitor.notes import Notes
from monitor.paths import expanded
from monitor.records import ROOT, Attempt, Frame, KeyTable
from monitor.stats import Moments
from monitor.store.writer import StoreWriter
from monitor.tracing import Budget, Catalogue, TraceBuffer, Tracer
from monitor.tracing.functions import rebound, traced
from monitor.tracing.visits import TracedModules
from monitor.wording import some_of


class PrecisionDebugger:
    """As in msprobe there is one in a process, and its methods also work on the class.

    >>> debugger = PrecisionDebugger("config.json")
    >>> debugger.start(model); train_step(); debugger.stop(); debugger.step()
    """

    _session: ClassVar[_Session | None] = None
    _custom_apis: ClassVar[dict[tuple[int, str], ExitStack]] = {}

    def __init__(
        self,
        config_path: str | os.PathLike[str] | None = None,
        task: str | None = None,
        dump_path: str | os.PathLike[str] | None = None,
        level: str | None = None,
        step: list[int | str] | None = None,
    ) -> None:
        options = load_debugger_options(config_path, task=task, dump_path=dump_path, level=level, step=step)
        # Scripts that make one in each step go on counting.
        if (session := PrecisionDebugger._session) is None or session.options != options:
            if session is not None:
                session.close()
            PrecisionDebugger._session = _Session(options)

    @classmethod
    def start(cls, model: Any = None, token_range: Any = None, rank_id: int | None = None, **others: Any) -> None:
        session = cls._current()
        if token_range is not None or others:
            session.notes.say("PrecisionDebugger.start: the options for inference have no effect here.")
        session.start(model, rank_id)

    @classmethod
    def stop(cls) -> None:
        cls._current().stop()

    @classmethod
    def step(cls) -> None:
        session = cls._current()
        session.move_to(session.step + 1)

    @classmethod
    def set_init_step(cls, step: int) -> None:
        cls._current().move_to(step)

    @classmethod
    def save(cls, variable: Any, name: str, save_backward: bool = True) -> None:
        """Only at `level: debug`."""
        cls._current().save(variable, str(name), save_backward)

    @classmethod
    def register_custom_api(cls, module: Any, api: str, api_prefix: str | None = None) -> None:
        cls.restore_custom_api(module, api)
        name, stack = f"{api_prefix or getattr(module, '__name__', 'Custom')}.{api}", ExitStack()
        if isinstance(module, type):  # it may be a static method
            stack.enter_context(rebound(module, api, name))
        else:
            stack.callback(setattr, module, api, function := getattr(module, api))
            setattr(module, api, traced(function, name))
        cls._custom_apis[id(module), api] = stack

    @classmethod
    def restore_custom_api(cls, module: Any, api: str) -> None:
        if (stack := cls._custom_apis.pop((id(module), api), None)) is not None:
            stack.close()

    @classmethod
    def _current(cls) -> _Session:
        if PrecisionDebugger._session is None:
            raise RuntimeError("Make a PrecisionDebugger before calling its methods.")
        return PrecisionDebugger._session


def seed_all(seed: int = 1234, mode: bool = False, rm_dropout: bool = False, is_enhanced: bool = False) -> None:
    """Seeds Python, NumPy, torch and, if it is in use, MindSpore. `mode` asks torch for deterministic algorithms."""
    random.seed(seed)
    np.random.seed(seed)
    torch.manual_seed(seed)
    if (mindspore := sys.modules.get("mindspore")) is not None:
        mindspore.set_seed(seed)
        mindspore.manual_seed(seed)
    torch.use_deterministic_algorithms(mode)
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    if mode:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    if rm_dropout or is_enhanced:
        Notes().say("seed_all: rm_dropout and is_enhanced have no effect here. Set the model's dropout to 0.")


class _Session:
    def __init__(self, options: DebuggerOptions) -> None:
        self.options, self.notes, self.step = options, Notes(), 0
        self._config = Config(trace=options.as_trace())
        self._folder = expanded(options.dump_path).absolute()
        self._catalogue, self._budget = Catalogue(self._config.trace, self.notes), Budget()
        self._kernels = Kernels(self._config.eps, say=self.notes.say)
        self._modules = TracedModules(Selection(self._config, TargetedOptions(targets=options.trace.targets)).includes)
        self._tracer: Tracer | None = None
        self._store: StoreWriter | None = None
        self._rank_id: int | None = None
        self._tensors_written = 0
        self._was_started = self._has_reached_a_step = False
        self._hooks, self._dump = ExitStack(), Dump(options)
        for warning in options.warnings():
            self.notes.say(warning)
        atexit.register(self.close)

    def start(self, model: Any, rank_id: int | None) -> None:
        self._rank_id = rank_id
        self._check_choices()
        if model is not None:
            census = Census(by_prefix(by_label(model, nn.Module, "model", "PrecisionDebugger.start(model)")))
            self._modules.watch(census.modules.values())
            self._dump.parameters = {name for each in census.parameters.values() for name in each.names}
        elif self.options.level in ("l0", "mix") and not self._modules.known:
            raise TypeError(f"PrecisionDebugger.start needs the model at level {self.options.level.upper()}.")
        if self._is_wanted() and self.options.level != "debug" and not (self._tracer and self._tracer.is_listening):
            self._tracer = self._new_tracer()
            self._hooks.callback(self._tracer.close)
            self._tracer.install()
            self._tracer.begin()

    def stop(self) -> None:
        if self._tracer is not None and self._tracer.is_listening:
            self._tracer.stop()
            self._write(self._tracer.buffer)

    def save(self, variable: Any, name: str, save_backward: bool) -> None:
        if self.options.level != "debug":
            self.notes.say("PrecisionDebugger.save records only at level debug, as in msprobe.")
        elif self._is_wanted():
            tracer = self._tracer = self._tracer or self._new_tracer()
            tensors, label = tensors_by_path(name, variable, self.notes), self._dump.saved(name, variable)
            tracer.note("saved", label, ROOT, tensors)
            for path, tensor in tensors if save_backward else ():
                if tensor.requires_grad:
                    hook = partial(_note_gradient, tracer, "_grad.".join(label.rsplit(".", 1)), path)
                    self._hooks.enter_context(tensor.register_hook(hook))

    def move_to(self, step: int) -> None:
        self.stop()
        self._hooks.close()
        if self._tracer is not None:
            # Backward may have run since `stop`.
            if self.options.level == "debug" or self._tracer.buffer.tensors_seen > self._tensors_written:
                self._write(self._tracer.buffer)
            if not self._tracer.buffer.records:
                chosen = "in trace.targets" if self.options.trace.targets else "of PyTorch"
                self.notes.say(f"PrecisionDebugger: a dump is empty, as no call {chosen} ran between start and stop.")
            elif unmatched := self._dump.unmatched:
                self.notes.say(f"PrecisionDebugger: in scope or list, {some_of(unmatched)} matched no entry of a dump.")
            elif self._dump.is_filtered_out:
                self.notes.say("PrecisionDebugger: a dump is empty, as scope, list and data_mode leave no entry.")
            self._tracer.say_unmatched()
        self._dump.forget_saved()
        self._tracer, self.step = None, step

    def close(self) -> None:
        atexit.unregister(self.close)
        self.move_to(self.step)
        if self._store is not None and self._folder.exists():
            self._store.close()
        if self._was_started and not self._has_reached_a_step and self._store is None:
            self.notes.say(
                "PrecisionDebugger: nothing was dumped, as start() was called in no step that `step` lists. Each call "
                f"of step() counts one, up to {self.step} here."
            )

    def _check_choices(self) -> None:
        """A rank that is left out says nothing, unless all are."""
        options, place = self.options, find_rank()
        if options.dump_enable and options.rank and place and min(options.rank) >= place[1]:
            self.notes.say(f"PrecisionDebugger: nothing is dumped, as the job has no rank {min(options.rank)}.")
        self._was_started = self._is_rank_wanted()
        self._has_reached_a_step |= not options.step or self.step in options.step

    def _place(self) -> tuple[int, int] | None:
        return find_rank() or (None if self._rank_id is None else (self._rank_id, self._rank_id + 1))

    def _is_rank_wanted(self) -> bool:
        options, place = self.options, self._place()
        return options.dump_enable and (options.rank is None or place is None or place[0] in options.rank)

    def _is_wanted(self) -> bool:
        return self._is_rank_wanted() and (not self.options.step or self.step in self.options.step)

    def _new_tracer(self) -> Tracer:
        """A step's several starts and stops add to one buffer."""
        trace = self._config.trace
        buffer = self._tracer.buffer if self._tracer else TraceBuffer(trace, self._kernels, self._budget, self.notes)
        return Tracer(trace.level, self._catalogue, buffer, self._modules, self.notes)

    def _write(self, buffer: TraceBuffer) -> None:
        rank, world_size = (place := self._place()) or (0, 1)
        folder = self._folder / f"step{self.step}" / (f"proc{os.getpid()}" if place is None else f"rank{rank}")
        self._tensors_written = buffer.tensors_seen
        try:
            if self._store is None:
                self._store = StoreWriter(Attempt(self._config, self._folder, rank, world_size, self.step, self.notes))
            files = buffer.send(self.step), partial(self._dump.write, folder, self.step, rank)
            no_rows = KeyTable(), np.empty(0, np.int32), Moments.from_bytes(b"")
            self._store.write(Frame(self.step, time.time(), *no_rows, {}, files=files))
            self._store.flush()
        except Exception as error:
            self.notes.failure("writing the dump", error)


def _note_gradient(tracer: Tracer, label: str, path: str, gradient: Tensor) -> None:
    tracer.note("saved", label, ROOT, [(path, gradient)])
