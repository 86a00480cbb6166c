"""Tells the rules where the earlier attempt stood, so that they can check what a resume has restored."""

from __future__ import annotations

from contextlib import suppress
from itertools import pairwise

from monitor.recording.signals import SIGNAL
from monitor.records import Attempt
from monitor.store import RunError
from monitor.store.filters import NumberFilter
from monitor.store.labels import Labels
from monitor.store.survey import Surveyor
from monitor.store.windows import read_windows

#: Of the earlier attempt.
LAST_STEPS = 20
_LOSS, _NORM = "overview/loss", "overview/weight_norm"


def before_the_resume(attempt: Attempt) -> dict[str, float]:
    """Runs on the writer thread. A survey lists every rank's folder, so rank 0 alone makes one."""
    if attempt.rank or not attempt.first_step:
        return {}
    found: dict[str, dict[int, float]] = {_LOSS: {}, _NORM: {}}
    steps = NumberFilter(range(max(attempt.first_step - LAST_STEPS, 0), attempt.first_step), "steps")
    tags = Labels(found.__contains__)
    with suppress(RunError, OSError):  # the run may have begun in another folder, or be damaged
        # A rank's norm is that of its own shards.
        alike = [
            each
            for each in Surveyor(attempt.folder).survey()
            if (each.rank, each.world_size) == (0, attempt.world_size)
        ]
        for window in read_windows(alike, "scalars", steps, {"name": tags}):
            for step, tag, value in zip(
                *(window.columns[each].tolist() for each in ("step", "name", "value")), strict=True
            ):
                found[tags.texts[tag]][step] = value
    if not found[_LOSS] or len(norms := sorted(found[_NORM].items())) < 2:
        return {}
    pace = max(abs(now - then) / (step - before) for (before, then), (step, now) in pairwise(norms))
    earlier = {"loss": max(found[_LOSS].values()), "weight_norm": norms[-1][1], "step": norms[-1][0], "pace": pace}
    return {f"{SIGNAL}earlier/{name}": float(value) for name, value in earlier.items()}
