"""The rule `input_stall`, on the step times that loaders with several workers give."""

import numpy as np
import pytest

from monitor.config.alerts import AlertOptions
from monitor.records import Frame, KeyTable
from monitor.rules import Judge
from monitor.stats import Moments


def first_alarm(workers, period, wait):
    """Each step works for 10 ms, and one in each period waits."""

    def fail(part, error):
        raise error

    judge, table = Judge(AlertOptions().rule_options(), fail), KeyTable()
    for step in range(200):
        waited = wait * (step % period == 0)
        scalars = {"overview/data_wait_seconds": waited, "overview/step_seconds": waited + 0.01}
        scalars |= {"system/workers": workers} if step % 5 == 0 else {}
        if alerts := judge.check(Frame(step, 0.0, table, np.empty(0, np.int32), Moments.from_bytes(b""), scalars), 0):
            return alerts[0].rule, step
    return None


@pytest.mark.parametrize("workers", [0, 2, 4, 8])
def test_slow_workers_are_found_though_they_deliver_together(workers):
    rule, step = first_alarm(workers, max(workers, 1), 0.2)
    assert rule == "input_stall" and step <= 20


@pytest.mark.parametrize(("workers", "period", "wait"), [(0, 5, 9), (4, 10, 9), (40, 25, 9), (8, 8, 0.05)])
def test_checkpoints_and_short_waits_are_no_stall(workers, period, wait):
    assert first_alarm(workers, period, wait) is None
