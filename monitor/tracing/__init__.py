"""Records one step call by call."""

from monitor.tracing.buffer import TraceBuffer
from monitor.tracing.catalogue import Catalogue
from monitor.tracing.functions import traced
from monitor.tracing.tracer import Tracer
from monitor.tracing.values import Budget

__all__ = ["Budget", "Catalogue", "TraceBuffer", "Tracer", "traced"]
