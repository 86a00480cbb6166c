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


def differ(matrix: Column, tolerance: float | Column = 0) -> Mask:
    high = np.fmax.reduce(matrix, axis=1)
    differs: Mask = high - np.fmin.reduce(matrix, axis=1) > tolerance * abs(high)
    return differs


def passes_of(steps: JobSteps) -> Column:
    """Each rank's backward passes in each step. NaN where it has no record."""
    return np.where(np.isnan(steps.signal("wall_time")), np.nan, 1 + np.nan_to_num(steps.signal("further_passes")))


class Replicas:
    """Ranks with the same names are replicas if torch says so, or once their weights have been equal to the bit.

    Otherwise they may be shards that the script has cut itself.
    """

    def __init__(self) -> None:
        self._agreed_at: dict[str, int] = {}
        self._gradients_agreed_at: dict[str, int] = {}
        #: After how many passes each group last agreed on a gradient. NaN once it has after different numbers.
        self.usual_passes: dict[str, float] = {}

    def checksums(self, steps: JobSteps) -> Iterator[tuple[str, Indices, Column, Mask]]:
        """Each group's name, columns and checksums, and the steps from which it is known to hold replicas."""
        for group, columns, sums in steps.groups(checksums.SIGNALS[0]):
            is_stated = steps.facts.values[f"replicated/{group}"].get(int(steps.ranks[columns[0]]))
            agreeing = np.flatnonzero(~differ(sums) & ~np.isnan(sums).any(axis=1))
            if is_stated or len(agreeing):
                self._agreed_at.setdefault(group, 0 if is_stated else int(steps.steps[agreeing[0]]))
            if group in self._agreed_at:
                yield group, columns, sums, steps.steps >= self._agreed_at[group]

    def gradient_norms(self, steps: JobSteps) -> Iterator[tuple[str, Indices, Column, Indices]]:
        """Each group's name, columns and norms, and the rows in which those differ while the weights agree."""
        norms = {group: (columns, matrix) for group, columns, matrix in steps.groups("applied_norms")}
        all_passes = passes_of(steps)
        for group, columns, sums, is_known in self.checksums(steps):
            if group in norms and np.array_equal(columns, norms[group][0]):
                matrix = norms[group][1]
                if len(agreeing := np.flatnonzero(~differ(matrix, ROUNDING) & ~np.isnan(matrix + sums).any(axis=1))):
                    self._gradients_agreed_at.setdefault(group, int(steps.steps[agreeing[0]]))
                if len(passes := all_passes[agreeing[~differ(sums)[agreeing]]][:, columns]):
                    is_uneven = differ(passes).any() or np.isnan(self.usual_passes.get(group, 0))
                    self.usual_passes[group] = np.nan if is_uneven else float(passes[-1, 0])
                is_final = np.isnan(steps.signal("reduced_in_step")[:, columns]).all(axis=1)
                differs = differ(matrix, ROUNDING) & is_final
                yield group, columns, matrix, np.flatnonzero(differs & is_known & ~differ(sums))

    def have_agreed_before(self, group: str, step: int) -> bool:
        return self._gradients_agreed_at.get(group, np.inf) < step

    def one_stands_out(self, steps: JobSteps, group: str, columns: Indices, norms: Column, row: int) -> bool:
        """The others agree on the gradient or, where there is only one other, all did before something changed it."""
        given = np.sort(norms[row][~np.isnan(norms[row])])
        if len(given) > 2:
            return bool(min(given[-2] - given[0], given[-1] - given[1]) <= ROUNDING * given[1])
        reduced = steps.signal("reduced_norm")[row, columns]
        if not self.have_agreed_before(group, steps.steps[row]) and differ(reduced[None])[0]:
            return False  # whatever was reduced, some of these never were
        if steps.facts.of("follows_data", int(steps.ranks[columns[-1]])):
            return True  # tensor-parallel ranks agree without a reduction
        local = steps.signal("local_norm")[row, columns]
        is_reduced = not (abs(local - reduced) <= ROUNDING * local).all()
        return bool(is_reduced and (~np.isnan(local).any() or not differ(reduced[None], ROUNDING)[0]))
