"""Python runs this in each interpreter that a test starts. A third of a short script's time is garbage collection."""

import atexit
import gc
import sys

gc.set_threshold(20_000)
# The first to be registered runs last, so every other exit handler runs as ever.
atexit.register(gc.freeze)
# As in an install for the CPU. Triton would list at exit whatever of its own was never freed.
sys.modules["triton"] = None
