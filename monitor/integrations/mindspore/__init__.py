"""Serves MindSpore with the code that serves PyTorch. `TrainerMon.monitor` imports it when it is given a cell.

Each cell and optimizer gets a torch stand-in, and each tensor a torch view of the same memory. What is new is only how
the events of a step are noticed.
"""

from monitor.integrations.mindspore.attachment import attach, by_labels

__all__ = ["attach", "by_labels"]
