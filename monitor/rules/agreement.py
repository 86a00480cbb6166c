"""Which ranks are replicas, where their gradients differ, and which of them has left the others."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from monitor import checksums
from monitor.rules.history import Mask
from monitor.rules.job import JobSteps
from monitor.stats import Column
from monitor.stats.moments import Indices

#: The norms of one gradient, summed in another order, differ by less.
ROUNDING = 1e-5


def differ(matrix: Column, tolerance: float = 0) -> Mask:
    high = np.fmax.reduce(matrix, axis=1)
    differs: Mask = high - np.fmin.reduce(matrix, axis=1) > tolerance * abs(high)
    return differs


def _further_passes(steps: JobSteps, columns: Indices) -> Column:
    return np.nan_to_num(steps.signal("further_passes")[:, columns])


def with_own_gradient(steps: JobSteps, columns: Indices, row: int) -> Indices:
    """The columns that have kept theirs, if the others have a reduced one."""
    local, reduced = (steps.signal(name)[row, columns] for name in ("local_norm", "reduced_norm"))
    is_own = abs(local - reduced) <= ROUNDING * local
    is_telling = differ(local[None], ROUNDING)[0] and not steps.facts.of("follows_data", int(steps.ranks[columns[-1]]))
    kept: Indices = columns[is_own & (is_telling and (abs(local - reduced) > ROUNDING * local).any())]
    return kept


class Replicas:
    """Ranks with the same names are replicas if torch says so, or once their weights have been equal to the bit.

    Otherwise they may be shards that the script has cut itself.
    """

    def __init__(self) -> None:
        self._agreed_at: dict[str, int] = {}
        self._gradients_agreed_at: dict[str, int] = {}
        #: The groups whose ranks have agreed on a gradient after different numbers of passes.
        self._uneven: set[str] = set()

    def checksums(self, steps: JobSteps) -> Iterator[tuple[str, Indices, Column, Mask]]:
        """Each group's name, columns and checksums, and the steps from which it is known to hold replicas."""
        for group, columns, sums in steps.groups(checksums.SIGNALS[0]):
            is_stated = steps.facts.values[f"replicated/{group}"].get(int(steps.ranks[columns[0]]))
            agreeing = np.flatnonzero(~differ(sums) & ~np.isnan(sums).any(axis=1))
            if is_stated or len(agreeing):
                self._agreed_at.setdefault(group, 0 if is_stated else int(steps.steps[agreeing[0]]))
            if group in self._agreed_at:
                yield group, columns, sums, steps.steps >= self._agreed_at[group]

    def gradient_norms(self, steps: JobSteps, signal: str) -> Iterator[tuple[str, Indices, Column, Indices]]:
        """Each group's name, columns and norms, and the rows in which those differ while the weights agree."""
        norms = {group: (columns, matrix) for group, columns, matrix in steps.groups(signal)}
        for group, columns, sums, is_known in self.checksums(steps):
            if group in norms and np.array_equal(columns, norms[group][0]):
                matrix = norms[group][1]
                if len(agreeing := np.flatnonzero(~differ(matrix, ROUNDING) & ~np.isnan(matrix + sums).any(axis=1))):
                    self._gradients_agreed_at.setdefault(group, int(steps.steps[agreeing[0]]))
                    if differ(_further_passes(steps, columns)[agreeing]).any():
                        self._uneven.add(group)
                is_final = np.isnan(steps.signal("reduced_in_step")[:, columns]).all(axis=1)
                differs = differ(matrix, ROUNDING) & is_final
                yield group, columns, matrix, np.flatnonzero(differs & is_known & ~differ(sums))

    def skippers(self, steps: JobSteps, group: str, columns: Indices, norms: Column, row: int) -> Indices:
        """The columns whose step has run on into the others' next, which is why its gradient is not theirs."""
        if group in self._uneven or not self._gradients_agreed_at.get(group, np.inf) < steps.steps[row]:
            return columns[:0]
        if np.nansum(steps.signal("unreduced")[row]):
            return columns[:0]
        passes = np.where(np.isnan(norms[row]), np.nan, _further_passes(steps, columns)[row])
        skippers: Indices = columns[passes > np.nanmin(passes)]
        return skippers

    def one_stands_out(self, steps: JobSteps, group: str, columns: Indices, norms: Column, row: int) -> bool:
        """The others agree on the gradient or, where there is only one other, all did before something changed it."""
        given = np.sort(norms[row][~np.isnan(norms[row])])
        if len(given) > 2:
            return bool(min(given[-2] - given[0], given[-1] - given[1]) <= ROUNDING * given[1])
        reduced = steps.signal("reduced_norm")[row, columns]
        if not self._gradients_agreed_at.get(group, np.inf) < steps.steps[row] and differ(reduced[None])[0]:
            return False  # whatever was reduced, some of these never were
        if steps.facts.of("follows_data", int(steps.ranks[columns[-1]])):
            return True  # tensor-parallel ranks agree without a reduction
        local = steps.signal("local_norm")[row, columns]
        is_reduced = not (abs(local - reduced) <= ROUNDING * local).all()
        return bool(is_reduced and (~np.isnan(local).any() or not differ(reduced[None], ROUNDING)[0]))
