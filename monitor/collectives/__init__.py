"""Sees every collective, finds where it was called, and learns when its result is valid."""

from monitor.collectives.flights import Issue
from monitor.collectives.ledger import Entry, Ledger

__all__ = ["Entry", "Issue", "Ledger"]
