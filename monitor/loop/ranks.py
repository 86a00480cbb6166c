"""Which rank this process is."""

from __future__ import annotations

import os
from typing import Protocol

import torch.distributed as dist


class Cluster(Protocol):
    """Another framework's processes, which torch knows nothing of."""

    def find_rank(self) -> tuple[int, int] | None: ...

    def started_at(self) -> float | None:
        """A time that every rank finds the same by itself, if there is one."""


#: An adapter adds its framework's when it is imported.
CLUSTERS: list[Cluster] = []


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def has_other_ranks() -> bool:
    return has_process_group() and dist.get_world_size() > 1


def find_rank() -> tuple[int, int] | None:
    """The rank and the world size, from the process group or else from the launcher's variables."""
    if has_process_group():
        return dist.get_rank(), dist.get_world_size()
    if place := next(filter(None, (each.find_rank() for each in CLUSTERS)), None):
        return place
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal():
        return int(rank), int(world_size) if world_size.isdecimal() else int(rank) + 1
    return None


def rank_and_size() -> tuple[int, int]:
    """As `find_rank`. A process that is in no job counts as the only rank of one."""
    return find_rank() or (0, 1)
