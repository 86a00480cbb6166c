"""Tensor in, rows of moments out: in C on the CPU, in Triton on CUDA, and in torch operations anywhere."""

from monitor.kernels.clock import Stretch
from monitor.kernels.device_rows import DeviceRows
from monitor.kernels.selection import Block, Kernels, Sample, Value
from monitor.kernels.transfer import Transfer
from monitor.kernels.unpacking import Unmeasurable, is_plain

__all__ = ["Block", "DeviceRows", "Kernels", "Sample", "Stretch", "Transfer", "Unmeasurable", "Value", "is_plain"]
