"""Importing this hides all that is alive from the garbage collector, whose passes over torch take half a second."""

import atexit
import gc

gc.collect()
gc.freeze()
# The frameworks that tests import later would otherwise set off one full pass after another.
gc.set_threshold(20_000)
# Triton lists at exit whatever of its own was never freed.
atexit.register(gc.unfreeze)
