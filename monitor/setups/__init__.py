"""How a run, a launch script or a config file was set up, as flat dotted keys, and how two setups differ."""

from monitor.setups.difference import Difference, diff
from monitor.setups.listing import in_words
from monitor.setups.runs import of_run

__all__ = ["Difference", "diff", "in_words", "of_run"]
