"""Which optimizer each parameter is recorded with. Of several that have it, that is the first to step."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

#: The ids of some optimizers.
Holders = frozenset[int]
NOBODY: Holders = frozenset()


class Ownership:
    """Parameters are known by their positions, and optimizers by their ids.

    Args:
        held: What each optimizer has. Until one takes a parameter over, it is the first's.
    """

    def __init__(self, held: Mapping[int, Iterable[int]], parameters: int) -> None:
        holders: dict[int, list[int]] = defaultdict(list)
        for optimizer, positions in held.items():
            for position in dict.fromkeys(positions):
                holders[position].append(optimizer)
        #: With `id(None)` for the parameters of no optimizer.
        self.owned: dict[int, list[int]] = {each: [] for each in (*held, id(None))}
        for position in range(parameters):
            self.owned[holders.get(position, [id(None)])[0]].append(position)
        self.shared = {position: frozenset(each) for position, each in holders.items() if len(each) > 1}
        #: For each optimizer that shares parameters: those that it shares them with.
        self.rivals: dict[int, Holders] = {}
        for group in set(self.shared.values()):
            self.rivals |= {each: self.rivals.get(each, NOBODY) | group - {each} for each in group}

    def hand_over(self, optimizer: int) -> list[int]:
        """Gives it what it shares. Returns what was another's."""
        rivals = self.rivals.get(optimizer, NOBODY)
        if taken := {at for each in rivals for at in self.owned[each] if optimizer in self.shared.get(at, NOBODY)}:
            self.owned |= {each: [at for at in self.owned[each] if at not in taken] for each in rivals}
            self.owned[optimizer] = sorted(taken.union(self.owned[optimizer]))
        return sorted(taken)

    def by_holders(self, positions: list[int]) -> dict[Holders, list[int]]:
        """Splits them into the parts that can change hands. Those that one optimizer has alone are under `NOBODY`."""
        if not self.shared:
            return {NOBODY: positions}
        parts: dict[Holders, list[int]] = defaultdict(list)
        for position in positions:
            parts[self.shared.get(position, NOBODY)].append(position)
        return parts
