"""Takes down, in the first recorded step, how training was set up. `trainermon diff` compares two such setups."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from monitor import torch_private
from monitor.config import Config
from monitor.kernels import Value
from monitor.loop import Backward, Call, Clipping, Target
from monitor.loop.tensors import tensors_by_path
from monitor.notes import Notes
from monitor.probes import snapshot_settings as settings
from monitor.probes.snapshot_fingerprints import as_text, fingerprint_parts
from monitor.recording import Recorder
from monitor.records import Frame
from monitor.setups.process import completed
from monitor.setups.values import Setup

_SIGNAL = "fingerprints."


class SnapshotProbe:
    """The fingerprints leave their devices as signals, within the step's one transfer."""

    #: Another framework's adapter has its own.
    settings_of, autocast_of = staticmethod(settings.of_training), staticmethod(settings.autocast_dtype)

    def __init__(self, config: Config) -> None:
        self._is_done = self._has_batch = self._has_backward = False
        self._autocast: torch.dtype | None = None
        self._batch_shapes: list[str] = []
        self._fingerprints: dict[str, list[Value]] = {}
        self._setup: Setup | None = None
        self._passes = 0
        self._limits: set[float] = set()

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        self._target, self._recorder = target, recorder
        target.events.model_changed.subscribe(self._tap_modules)
        target.events.forward_started.subscribe(self._before_forward)
        target.events.backward_started.subscribe(self._before_backward)
        target.events.backward_ended.subscribe(self._count_pass)
        target.events.clipping.subscribe(self._before_clipping)
        target.events.gradients_final.subscribe(self._before_update)
        target.events.step_ending.subscribe(self._send)

    def _tap_modules(self) -> None:
        for each in [] if self._is_done else self._target.named_modules():
            self._target.calls[each.item].on_enter.append(self._enter)

    def _before_forward(self) -> None:
        if not (self._has_batch or self._is_done):
            self._has_batch = True
            self._see_batch()

    def _enter(self, call: Call, args: tuple[Any, ...]) -> None:
        """Accelerate turns autocast on inside the root's `forward`, and a pass in eval mode is not announced."""
        if self._has_backward:
            return
        if not self._has_batch and len(self._target.calls.running) == 1:
            self._see_batch()
        self._autocast = self._autocast or self.autocast_of(self._target)

    def _see_batch(self) -> None:
        self._autocast = self.autocast_of(self._target)
        args, keywords = self._target.calls.current_arguments()
        unheard = Notes()
        unheard.is_muted = True
        tensors = [each for _, each in tensors_by_path("", dict(enumerate(args)) | keywords, unheard)]
        self._batch_shapes = [settings.shape_and_dtype(each) for each in tensors]
        self._fingerprint("batch", tensors)

    def _before_backward(self) -> None:
        self._has_backward = self._has_backward or "batch" in self._fingerprints

    def _count_pass(self, backward: Backward) -> None:
        self._passes += 1

    def _before_clipping(self, clipping: Clipping) -> None:
        if self._recorder.is_recording and not self._is_done and math.isfinite(clipping.limit):
            self._limits.add(clipping.limit)

    def _before_update(self, optimizer: Optimizer | None) -> None:
        if self._setup is None and self._recorder.is_recording:
            self._setup = {}  # so that a failure is not met again in every step
            self._setup = self.settings_of(self._target, self._recorder.kernels)
            self._fingerprint("weights", [each.weight() for each in self._target.holdings])

    def _fingerprint(self, name: str, tensors: Iterable[Tensor | None]) -> None:
        own = [torch_private.local_values(each) for each in tensors if each is not None]
        self._fingerprints[name] = fingerprint_parts(own, self._recorder.kernels.is_native) if own else []

    def _send(self, is_finished: bool) -> None:
        recorder = self._recorder
        if self._is_done or not recorder.is_recording:
            return
        self._is_done = True
        for each in self._target.named_modules():
            with suppress(ValueError):
                self._target.calls[each.item].on_enter.remove(self._enter)
        self._before_update(None)
        if not self._setup:
            return  # it has failed, and half a setup would pass for a whole one
        for name, parts in self._fingerprints.items():
            for part in parts:
                recorder.rows.signal(_SIGNAL + name, part)
        setup = self._setup | {
            "numerics.autocast": self._autocast and settings.dtype_name(self._autocast),
            "loop.backward_passes": self._passes,
            "loop.clipped_to": sorted(self._limits)[: settings.MAX_ITEMS],
            "fingerprints.step": recorder.step,
            "fingerprints.weights": None,
            "fingerprints.batch": None,
            "fingerprints.batch_shapes": self._batch_shapes,
        }
        self._setup, self._fingerprints = {}, {}
        recorder.read_on_writer(partial(_with_setup, setup, list(sys.argv), dict(os.environ)))


def _with_setup(setup: Setup, argv: list[str], environment: dict[str, str], frame: Frame) -> Frame:
    own = {name: as_text(value) for name, value in frame.signals.items() if name.startswith(_SIGNAL)}
    others = {name: value for name, value in frame.signals.items() if name not in own}
    return replace(frame, signals=others, setup=completed(setup | own, argv, environment))
