"""Mergeable moments, and the statistics derived from them. NumPy only."""

from monitor.stats.moments import COLUMNS, Column, Moments
from monitor.stats.statistics import STATISTICS, compute, statistic

__all__ = ["COLUMNS", "STATISTICS", "Column", "Moments", "compute", "statistic"]
