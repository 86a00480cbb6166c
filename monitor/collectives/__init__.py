"""Sees every collective, finds where it was called, and learns when its result is valid."""

from monitor.collectives.flight import Flight
from monitor.collectives.ledger import Ledger

__all__ = ["Flight", "Ledger"]
