"""The Triton kernel. Importing this imports Triton, so only a CUDA tensor brings it in."""

from monitor.kernels.cuda.launcher import DeviceSample, Launcher
from monitor.kernels.cuda.self_check import checked_launcher

__all__ = ["DeviceSample", "Launcher", "checked_launcher"]
