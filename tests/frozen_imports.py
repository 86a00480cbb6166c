"""Importing this hides all that is alive from the garbage collector, whose passes over torch take half a second."""

import atexit
import gc

gc.collect()
gc.freeze()
# Triton lists at exit whatever of its own was never freed.
atexit.register(gc.unfreeze)
