"""Tensor in, rows of moments out: in C on the CPU, and in torch operations anywhere."""

from monitor.kernels.selection import Block, Kernels, Sample, Value
from monitor.kernels.transfer import Transfer
from monitor.kernels.unpacking import Unmeasurable

__all__ = ["Block", "Kernels", "Sample", "Transfer", "Unmeasurable", "Value"]
