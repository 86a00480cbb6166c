"""Three numbers that say whether two ranks hold the same parameters and, if only one differs, which.

They are the sums of the parameters' own checksums, weighted by 1, by the position and by its square, modulo a prime.
"""

from __future__ import annotations

from collections.abc import Sequence

PRIME = 2**31 - 1
SIGNALS = ("checksum", "checksum_by_position", "checksum_by_square")


def weights_of(count: int) -> list[list[int]]:
    return [[pow(position, power, PRIME) for position in range(1, count + 1)] for power in range(len(SIGNALS))]


def only_difference(ours: Sequence[float], theirs: Sequence[float]) -> int | None:
    """The position, from 1, of the one parameter that differs. None if several do."""
    plain, by_position, by_square = ((int(a) - int(b)) % PRIME for a, b in zip(ours, theirs, strict=True))
    if not plain:
        return None
    position = by_position * pow(plain, -1, PRIME) % PRIME
    return position if position * by_position % PRIME == by_square else None
