"""Writes runs of many ranks through the real store, with no training."""

from pathlib import Path

import numpy as np

from monitor import Config, Frame, Moments
from monitor.notes import Notes
from monitor.records import Attempt, KeyTable
from monitor.store.writer import StoreWriter


def moments_of(values):
    values = np.asarray(values, float)
    if not values.size:
        return [0, 0, 0, 0, np.inf, -np.inf, 0, 0]
    return [values.size, 0, 0, (values == 0).sum(), values.min(), values.max(), values.mean(), values.std()]


class Rank:
    def __init__(self, rank, ranks, first_step=0, job=1, folder="run", **config):
        self.number, self.table = rank, KeyTable()
        self.attempt = Attempt(Config(**config), Path(folder), rank, ranks, first_step, Notes(), job=job)
        self.writer = StoreWriter(self.attempt)

    def write(self, step, rows=(), **scalars):
        """Each row is a kind, a name, a share and the values."""
        key_ids = np.array([self.table.id_of(kind, name) for kind, name, _, _ in rows], np.int32)
        for key_id, row in zip(key_ids.tolist(), rows, strict=True):
            self.table.shares[key_id] = row[2]
        moments = Moments(np.array([moments_of(row[3]) for row in rows], float).reshape(-1, 8))
        tags = {f"overview/{name}": value for name, value in scalars.items()}
        self.writer.write(Frame(step, 1000.0 + step, self.table, key_ids, moments, tags))
        self.writer.flush()

    def tell(self, step, **parts):
        """A step with a loss, and with the frame's other parts, such as `alerts`. It waits for the next flush."""
        no_rows = np.empty(0, np.int32), Moments(np.empty((0, 8)))
        self.writer.write(Frame(step, 1000.0 + step, self.table, *no_rows, {"overview/loss": 1.0}, **parts))

    def end(self):
        self.writer.flush()
        self.writer.close()
