"""TensorBoard's events and files. Needs no torch."""

from monitor.summaries.encoding import SummaryEncoder, alert_text
from monitor.summaries.event_file import FAST_CHECKSUM, EventFile

__all__ = ["FAST_CHECKSUM", "EventFile", "SummaryEncoder", "alert_text"]
