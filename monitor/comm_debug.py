"""`CommDebugMode`: the table of `trainermon comm`, for one block of code."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from types import FrameType
from typing import Any

from torch import Tensor, nn

from monitor.analysis.comm import CommSummary, Totals
from monitor.collectives import Flight, Ledger
from monitor.config import load_config
from monitor.config.schema import CollectiveOptions
from monitor.loop.names import Census
from monitor.loop.target import Models, by_label, by_prefix
from monitor.notes import Notes
from monitor.records import Collective


class CommDebugMode:
    """Counts this rank's collectives by module and call site. It needs no monitor, and changes no result.

    >>> with CommDebugMode(model) as comm:
    ...     model(batch).sum().backward()
    >>> print(comm)

    Args:
        model: A module, or a list or dict of them. Without one, every call is the root's.
        filters: `include`, `blacklist` and `skip`, as under `collectives` in the config.
    """

    def __init__(self, model: Models | None = None, **filters: Any) -> None:
        #: Each call of the last block, in order.
        self.calls: list[Collective] = []
        self._models = {} if model is None else by_prefix(by_label(model, nn.Module, "model", "CommDebugMode(model)"))
        self._options = load_config(collectives=filters).collectives
        self._installed: ExitStack | None = None

    def __enter__(self) -> CommDebugMode:
        if self._installed is not None:
            raise RuntimeError("This CommDebugMode is in use. Make another one for the inner block.")
        self.calls = []
        ledger = _Listing(self._options, self.calls)
        ledger.locator.watch(Census(self._models).modules.values())
        with ExitStack() as stack:
            ledger.install(stack)
            ledger.locator.listen(True)
            self._installed = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        installed, self._installed = self._installed, None
        if installed is not None:
            installed.close()

    def rows(self) -> list[dict[str, Any]]:
        """The table as data, in the form of `trainermon comm --json`."""
        return self._summary().rows()

    def table(self) -> str:
        return self._summary().table()

    def __str__(self) -> str:
        return self.table()

    def _summary(self) -> CommSummary:
        summary = CommSummary()
        for call in self.calls:
            summary.add(call.place, Totals(1, call.bytes, call.seconds, not call.observed))
        return summary


class _Listing(Ledger):
    def __init__(self, options: CollectiveOptions, calls: list[Collective]) -> None:
        super().__init__(options, Notes())
        self._calls = calls

    def follow(self, flight: Flight, caller: FrameType | None) -> None:
        if record := self.record_of(flight, caller):
            self._calls.append(record)
            flight.followers += ((self, record, ()),)

    def land(self, record: Collective, key_ids: Sequence[int], outputs: Sequence[Tensor | None]) -> None:
        """The record says all that the table shows."""

    def abandon(self, record: Collective) -> None:
        """The table shows it as not observed."""
