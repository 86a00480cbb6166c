"""Follows the user's training loop, and tells the probes where it is."""

from monitor.loop.calls import Call, WatchedModule
from monitor.loop.events import Backward, Clipping, Events
from monitor.loop.steps import StepTracker
from monitor.loop.target import Target

__all__ = ["Backward", "Call", "Clipping", "Events", "StepTracker", "Target", "WatchedModule"]
