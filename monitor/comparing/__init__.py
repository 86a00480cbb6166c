"""Where two runs first differ. Needs no torch."""

from monitor.comparing.findings import Comparison, FirstDifference
from monitor.comparing.runs import compare

__all__ = ["Comparison", "FirstDifference", "compare"]
