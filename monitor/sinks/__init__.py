"""Sinks take frames out of the process. Each is built from an `Attempt`, on the writer thread."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from monitor.records import Attempt, Sink
from monitor.registry import Registry
from monitor.sinks.alerts import AlertSink
from monitor.sinks.relay import AlertRelay
from monitor.sinks.retention import RetentionSink
from monitor.sinks.tensorboard import TensorBoardSink
from monitor.store.writer import StoreWriter

SinkClass = TypeVar("SinkClass", bound=Callable[[Attempt], Sink])

SINKS: Registry[Callable[[Attempt], Sink]] = Registry("sink", ["attempt"], methods={"write": ["frame"], "flush": []})


def sink(cls: SinkClass) -> SinkClass:
    """Adds a sink to every monitor that is attached from now on. Its `close`, if any, is called last."""
    SINKS.add(cls)
    return cls


SINKS.add(AlertRelay)
SINKS.add(StoreWriter)
SINKS.add(TensorBoardSink)
SINKS.add(RetentionSink)
SINKS.add(AlertSink)
