"""Which optimizer each parameter is recorded with. Of several that have it, that is the first to step it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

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
        self._claimed: set[int] = set()

    def start_step(self) -> None:
        self._claimed = set()

    def hand_over(self, optimizer: int, gradients: Sequence[object], takes_all: bool) -> list[int]:
        """Gives it the shared parameters that it is the first to step. Returns those that were another's.

        Args:
            gradients: For each parameter, None if it has no gradient, and so is passed over by the optimizer.
            takes_all: Gives it those too, so that they are not left with one that has stopped.
        """
        free = {at for at, holders in self.shared.items() if optimizer in holders} - self._claimed
        stepped = {at for at in free if gradients[at] is not None}
        self._claimed |= stepped
        if taken := (free if takes_all else stepped).difference(self.owned[optimizer]):
            rivals = self.rivals[optimizer]
            self.owned |= {each: [at for at in self.owned[each] if at not in taken] for each in rivals}
            self.owned[optimizer] = sorted(taken.union(self.owned[optimizer]))
        return sorted(taken)

    def sharers_of(self, optimizer: int, is_reached: Sequence[bool]) -> Holders:
        """All who have one of its own shared parameters that a backward pass has reached."""
        owned = self.owned[optimizer] if optimizer in self.rivals else ()
        return NOBODY.union(*{self.shared.get(at, NOBODY) for at in owned if is_reached[at]})

    def owners_of_its_gradients(self, optimizer: int, gradients: Sequence[object]) -> list[int]:
        """The ids of its rivals that own a gradient which it holds too."""
        return [
            rival
            for rival in self.rivals.get(optimizer, NOBODY)
            if any(gradients[at] is not None and optimizer in self.shared.get(at, NOBODY) for at in self.owned[rival])
        ]

    def by_holders(self, positions: list[int]) -> dict[Holders, list[int]]:
        """Splits them into the parts that can change hands. Those that one optimizer has alone are under `NOBODY`."""
        if not self.shared:
            return {NOBODY: positions}
        parts: dict[Holders, list[int]] = defaultdict(list)
        for position in positions:
            parts[self.shared.get(position, NOBODY)].append(position)
        return parts
