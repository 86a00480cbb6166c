"""Decides which steps keep their per-layer rows. Scalars are always kept."""

from __future__ import annotations

from collections import deque

import numpy as np

from monitor.records import Frame

FIRST_STEPS = 100
LAST_STEPS = 10
STEPS_AFTER_AN_ALERT = 10


class Thinning:
    def __init__(self, write_every: int, first_step: int) -> None:
        self._write_every = write_every
        self._dense_until = first_step + FIRST_STEPS
        self._window = -1
        self._written_in_window: set[int] = set()
        self._recent: deque[Frame | None] = deque(maxlen=LAST_STEPS)

    def thin(self, frame: Frame) -> Frame:
        """Each kind is written when it is first measured in a window of `write_every` steps.

        That is every Nth step when all are measured, and starves no probe whose `every` differs.
        """
        if not len(frame.key_ids):
            return frame
        window = frame.step // self._write_every
        if window != self._window:
            self._window, self._written_in_window = window, set()
        kinds = set(np.flatnonzero(np.bincount(frame.key_table.kind_codes(frame.key_ids))).tolist())
        if kinds - self._written_in_window or frame.step < self._dense_until or frame.histograms:
            self._written_in_window |= kinds
            self._recent.append(None)
            return frame
        self._recent.append(frame.only_rows())
        return frame.without_rows()

    def keep_around(self, step: int) -> list[Frame]:
        """Returns the rows held back from before the step. Those of the next steps will not be."""
        self._dense_until = max(self._dense_until, step + STEPS_AFTER_AN_ALERT + 1)
        return self.release()

    def release(self) -> list[Frame]:
        """The rows held back from the last steps, for when these turn out to matter."""
        held = [frame for frame in self._recent if frame is not None]
        self._recent.clear()
        return held
