"""Which rank this process is."""

from __future__ import annotations

import os

import torch.distributed as dist


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def has_other_ranks() -> bool:
    return has_process_group() and dist.get_world_size() > 1


def find_rank() -> tuple[int, int] | None:
    """The rank and the world size, from the process group or else from the launcher's variables."""
    if has_process_group():
        return dist.get_rank(), dist.get_world_size()
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal():
        return int(rank), int(world_size) if world_size.isdecimal() else int(rank) + 1
    return None
