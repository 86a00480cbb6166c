"""Makes a `Collective` record of each call that the config wants, with its site and module."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import count
from threading import get_ident
from types import FrameType
from typing import Any

from torch import Tensor

from monitor import torch_private
from monitor.collectives.flight import Flight
from monitor.collectives.in_flight import IN_FLIGHT
from monitor.collectives.interception import COLLECTIVES
from monitor.collectives.sites import SiteFinder
from monitor.config.schema import CollectiveOptions
from monitor.loop.locator import Locator
from monitor.notes import Notes
from monitor.records import ROOT, Collective, Place
from monitor.torch_private import distributed

UNRECORDED = "(a site that is not recorded)"


class Ledger(ABC):
    """A subclass says, in `follow`, where each record goes."""

    def __init__(self, options: CollectiveOptions, notes: Notes, order: Iterator[int] | None = None) -> None:
        self.notes = notes
        self.locator = Locator(notes)
        self.sites = SiteFinder(options)
        self._order = order or count()
        self._places = _Places()

    def install(self, stack: ExitStack) -> None:
        self.locator.attach(stack)
        stack.enter_context(COLLECTIVES.joined(self))

    @abstractmethod
    def follow(self, flight: Flight, caller: FrameType | None) -> None: ...

    @abstractmethod
    def land(self, record: Collective, key_ids: Sequence[int], outputs: Sequence[Tensor | None]) -> None: ...

    @abstractmethod
    def abandon(self, record: Collective) -> None: ...

    def record_of(self, flight: Flight, caller: FrameType | None) -> Collective | None:
        """None for a call that the filters leave out."""
        thread, outer_frame = IN_FLIGHT.backward_thread, None
        if thread is not None and thread != get_ident() and torch_private.graph_task_id() >= 0:
            # A device's backward runs on a thread of its own, while the user's stack waits on another.
            outer_frame = IN_FLIGHT.backward_frame
        if (site := self.sites.find(caller, outer_frame)) is None:
            return None
        path, phase = self.locator.locate()
        if phase == "backward" and _is_fsdps(caller):
            path = self.locator.up_to_fsdp_unit(path)
        # A bucket holds many modules' gradients, and starts at whichever was ready last.
        is_bucket = flight.is_reducer or (phase == "backward" and distributed.is_in_comm_hook())
        module = path[-1] if path and not is_bucket else ROOT
        group = flight.group
        place = self._places[flight.operation.name, group.label, site, module, phase, group.members, flight.peer]
        return Collective(place, flight.seq, flight.bytes, next(self._order))

    def stand_in_for(self, flight: Flight) -> Collective:
        """For a call that is not recorded. A hang is told from the sequence of all calls."""
        group = flight.group
        place = self._places[flight.operation.name, group.label, UNRECORDED, ROOT, "", group.members, flight.peer]
        return Collective(place, flight.seq, flight.bytes, next(self._order), observed=True)


def _is_fsdps(frame: FrameType | None) -> bool:
    while frame is not None and (module := frame.f_globals.get("__name__", "")).startswith("torch.distributed."):
        if module.startswith("torch.distributed.fsdp."):
            return True
        frame = frame.f_back
    return False


class _Places(dict[tuple[Any, ...], Place]):
    def __missing__(self, fields: tuple[Any, ...]) -> Place:
        return self.setdefault(fields, Place(*fields))
