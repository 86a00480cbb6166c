"""The tensors that two traces have in common, each with its pieces on all ranks, and how far apart they are."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from monitor.comparing import aligning, tolerance
from monitor.stats import Column
from monitor.traces.calls import Call, Seen, Trace

#: One call, or one tensor, on each rank that has it.
Calls = Sequence[Call]
Pieces = Sequence[Seen]
#: Of a tensor within its call: whether it is an output, its name, and which of that name.
Key = tuple[bool, str, int]


@dataclass
class Pair:
    a: Seen
    b: Seen
    #: In the order of `tolerance.FIGURES`, of all pieces together. None unless both sides were read.
    figures: tuple[Column, Column] | None


class Alignment:
    """Each side is one rank's trace, or those of all ranks, which are then joined."""

    def __init__(self, a: Sequence[Trace], b: Sequence[Trace], is_joined: bool) -> None:
        self.calls: list[tuple[Call, Call]] = []
        self.pairs: list[Pair] = []
        self.unmatched: tuple[list[Call], list[Call]] = [], []
        self._is_joined = is_joined
        ours, theirs = (_joined(side, a[0].level == b[0].level) for side in (a, b))
        for place in ours | theirs:
            sides = ours.get(place, []), theirs.get(place, [])
            positions = list(aligning.aligned([each[0] for each in sides[0]], [each[0] for each in sides[1]]))
            for i, j in positions:
                self.calls.append((sides[0][i][0], sides[1][j][0]))
                self.pairs += self._pairs_of(sides[0][i], sides[1][j])
            for index, side in enumerate(sides):
                matched = {each[index] for each in positions}
                self.unmatched[index].extend(each[0] for at, each in enumerate(side) if at not in matched)
        # The side with fewer ranks has more of the model in one order.
        self.pairs.sort(key=lambda pair: (pair.a if len(a) <= len(b) else pair.b).order)
        for calls in self.unmatched:
            calls.sort(key=lambda call: call.index)

    def _pairs_of(self, a: Calls, b: Calls) -> Iterator[Pair]:
        ours, theirs = ([_by_name(call) for call in side] for side in (a, b))
        if not self._is_joined and (keys := _swapped_operands(a[0], ours[0], theirs[0])):
            theirs[0].update(zip(keys, [theirs[0][key] for key in keys[::-1]], strict=True))
        for key in (key for key in ours[0] if key in theirs[0]):
            pieces = [[each[key] for each in side if key in each] for side in (ours, theirs)]
            is_read = all(each.count is not None for side in pieces for each in side)
            if not self._is_joined:
                yield Pair(pieces[0][0], pieces[1][0], (_figures(pieces[0]), _figures(pieces[1])) if is_read else None)
            elif is_read and (wholes := _of_equal_size(*pieces)):
                yield Pair(pieces[0][0], pieces[1][0], (_figures(wholes[0]), _figures(wholes[1])))


def _joined(traces: Sequence[Trace], has_operations: bool) -> dict[tuple[str, str], list[Calls]]:
    groups: dict[tuple[str, str], list[list[Call]]] = {}
    for trace in traces:
        for place, calls in aligning.by_place(trace, has_operations).items():
            if place not in groups:
                groups[place] = [[call] for call in calls]
                continue
            for i, j in list(aligning.aligned([each[0] for each in groups[place]], calls)):
                groups[place][i].append(calls[j])
    return {place: list(calls) for place, calls in groups.items()}


def _swapped_operands(call: Call, ours: dict[Key, Seen], theirs: dict[Key, Seen]) -> list[Key]:
    """Those of `x + y`, or their gradients, if the other run has `y + x`."""
    is_backward = call.forward is not None
    keys = [key for key in ours if key[0] == is_backward and key in theirs and ours[key].count and theirs[key].count]
    if len(keys) != 2 or not aligning.commutes(call):
        return []
    a, b = (np.array([_figures([side[key]]) for key in keys]) for side in (ours, theirs))
    return keys if tolerance.gaps(a, b[::-1]).max() < tolerance.gaps(a, b).max() / 10 else []


def _by_name(call: Call) -> dict[Key, Seen]:
    counts: Counter[tuple[bool, str]] = Counter()
    named = {}
    for each in call.inputs + call.outputs:
        counts[each.is_output, each.name] += 1
        named[each.is_output, each.name, counts[each.is_output, each.name]] = each
    return named


def _of_equal_size(a: Pieces, b: Pieces) -> tuple[Pieces, Pieces] | None:
    """The pieces are shards, or replicas of shards. Terms of a sum over ranks fit neither way, and give None."""
    readings = [[side, list({(each.checksum, each.count): each for each in side}.values())] for side in (a, b)]
    # Two replicas of a loss, or of a weight's gradient, are as many values as two ranks' own terms of it.
    # So are the norms that clipping stacks up.
    is_a_sum = a[0].count == 1 or (a[0].call.phase != "forward" and a[0].call.kind != "update")
    is_misleading = is_a_sum and len(a) == len(b) and len(readings[0][1]) != len(readings[1][1])
    for ours, theirs in [(readings[0][1], readings[1][1])] if is_misleading else product(*readings):
        if sum(each.count or 0 for each in ours) == sum(each.count or 0 for each in theirs):
            return ours, theirs
    return None


def _figures(pieces: Pieces) -> Column:
    matrix = np.array([[getattr(each, name) for name in tolerance.FIGURES] for each in pieces], float)
    finite = matrix[:, 0] - matrix[:, 1] - matrix[:, 2]
    if len(matrix) == 1 or not finite.any():
        return np.concatenate([matrix[:, :3].sum(axis=0), matrix[0, 3:]])
    (low, high, mean, rms), shares = matrix[finite > 0, 3:].T, finite[finite > 0] / finite.sum()
    return np.array(
        [*matrix[:, :3].sum(axis=0), low.min(), high.max(), shares @ mean, np.hypot.reduce(shares**0.5 * rms)]
    )
