"""What a `PrecisionDebugger` holds between its calls: the tracer, the step and the store."""

from __future__ import annotations

import atexit
import os
import time
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor, nn

from monitor.config import Config, TargetedOptions
from monitor.config.debugger import DebuggerOptions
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
from monitor.tracing.visits import TracedModules
from monitor.wording import some_of


class Session:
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
