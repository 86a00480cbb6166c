"""Some steps of all ranks, as a rule sees them: each signal is a matrix of steps by ranks."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from monitor.records import FACT
from monitor.rules.history import Mask
from monitor.stats import Column
from monitor.stats.moments import Indices


class DifferingWeights(Protocol):
    def __call__(
        self, step: int, ranks: Sequence[int], among: Container[str] | None = None, kind: str = "weight"
    ) -> list[str]:
        """The parameters whose stored rows of that kind differ between these ranks, at that step or soon after."""


class NormsOverSteps(Protocol):
    def __call__(self, name: str, steps: range, rank: int) -> dict[int, float]:
        """Those that are stored of a weight, by step."""


class JobFacts:
    """The last stated value of each fact, by rank."""

    def __init__(self) -> None:
        self.values: dict[str, dict[int, float]] = defaultdict(dict)

    def of(self, fact: str, rank: int) -> float | None:
        return self.values[f"{fact}/"].get(rank)

    def named(self, fact: str, rank: int) -> dict[str, float]:
        prefix = f"{fact}/"
        found = ((name, by_rank) for name, by_rank in self.values.items() if name.startswith(prefix))
        return {name.removeprefix(prefix): by_rank[rank] for name, by_rank in found if rank in by_rank}


class JobSteps:
    """Built from the stored columns `step`, `rank`, `name` and `value`, where `name` indexes `texts`."""

    def __init__(
        self,
        stored: Mapping[str, NDArray[Any]],
        texts: Sequence[str],
        facts: JobFacts,
        differing_weights: DifferingWeights,
        weight_norms: NormsOverSteps = lambda name, steps, rank: {},
    ) -> None:
        steps, ranks, names, values = (stored[column] for column in ("step", "rank", "name", "value"))
        self.steps, self._rows = np.unique(steps, return_inverse=True)
        self.ranks, self._columns = np.unique(ranks, return_inverse=True)
        self.facts, self.differing_weights, self.weight_norms = facts, differing_weights, weight_norms
        self._names, self._values, self._texts = names, values, texts
        self._signals: dict[str, Column] = {}
        is_fact = np.array([text.startswith(FACT) for text in texts], bool)[names]
        for name, rank, value in zip(*(each[is_fact].tolist() for each in (names, ranks, values)), strict=True):
            facts.values[texts[name].removeprefix(FACT)][rank] = value

    def signal(self, signal: str) -> Column:
        """NaN where a rank has none. Signals `<signal>/<name>` count too, and a rank has one of those in a step."""
        if signal not in self._signals:
            self._signals[signal] = self._matrix(signal, self._values, np.nan)
        return self._signals[signal].copy()

    def name_of(self, signal: str, row: int, column: int) -> str:
        """The name in the signal `<signal>/<name>` that a rank gave at a step."""
        return self._texts[int(self._matrix(signal, self._names, -1)[row, column])].partition("/")[2]

    def groups(self, signal: str) -> Iterator[tuple[str, Indices, Column]]:
        """For each name of the signals `<signal>/<name>` that several ranks give: those columns, and their matrix."""
        order, starts = self._by_name
        for index, text in enumerate(self._texts):
            entries = order[starts[index] : starts[index + 1]] if text.startswith(f"{signal}/") else order[:0]
            if len(entries) > 1 and len(columns := np.unique(self._columns[entries])) > 1:
                matrix = np.full((len(self.steps), len(columns)), np.nan)
                matrix[self._rows[entries], columns.searchsorted(self._columns[entries])] = self._values[entries]
                yield text.partition("/")[2], columns, matrix

    def peers(self) -> list[Indices]:
        """The columns of each set of several ranks that run the same part of the model."""
        by_stage = defaultdict(list)
        for column, rank in enumerate(self.ranks.tolist()):
            by_stage[self.facts.of("stage", rank)].append(column)
        return [np.array(columns) for columns in by_stage.values() if len(columns) > 1]

    @cached_property
    def _by_name(self) -> tuple[Indices, Indices]:
        order = np.argsort(self._names, kind="stable")
        return order, self._names[order].searchsorted(np.arange(len(self._texts) + 1))

    def _matrix(self, signal: str, values: Column | Indices, absent: float) -> Column:
        is_wanted = np.array([signal in (text, text.partition("/")[0]) for text in self._texts], bool)[self._names]
        matrix = np.full((len(self.steps), len(self.ranks)), absent, float)
        matrix[self._rows[is_wanted], self._columns[is_wanted]] = values[is_wanted]
        return matrix


class RecentHits:
    """Counts how often something held in each column's last steps, across calls."""

    def __init__(self, window: int) -> None:
        self._window = window
        self._tails: dict[Hashable, tuple[Indices, Mask]] = {}

    def first_with(self, key: Hashable, steps: Indices, hits: Mask, needed: int) -> dict[int, tuple[int, int, int]]:
        """For each column that reaches `needed` in a window: that row, the window's first hit, and the last step."""
        old_steps, old_hits = self._tails.get(key, (steps[:0], hits[:0]))
        steps, hits = np.concatenate([old_steps, steps]), np.concatenate([old_hits, hits])
        self._tails[key] = steps[-self._window :], hits[-self._window :]
        counts = hits.cumsum(axis=0)
        counts[self._window :] = counts[self._window :] - counts[: -self._window]
        is_reached = (counts >= needed) & hits
        is_reached[: len(old_steps)] = False
        found = {}
        for column in np.flatnonzero(is_reached.any(axis=0)).tolist():
            rows = np.flatnonzero(is_reached[:, column])
            start = max(0, int(rows[0]) - self._window + 1)
            since = steps[start + hits[start:, column].argmax()]
            found[column] = int(rows[0]) - len(old_steps), int(since), int(steps[rows[-1]])
        return found


def odd_ones(values: Column) -> Indices:
    """The positions that differ from the majority, or all if there is none. NaN takes no part."""
    given = np.flatnonzero(~np.isnan(values))
    distinct, counts = np.unique(values[given], return_counts=True)
    return given[values[given] != distinct[counts.argmax()]] if 2 * counts.max() > len(given) else given
