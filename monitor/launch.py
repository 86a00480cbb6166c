"""Which rank this process is, and where its run goes."""

from __future__ import annotations

import os
import time
from itertools import count
from pathlib import Path

import torch.distributed as dist

from monitor.config import Config
from monitor.notes import Notes

DEFAULT_PARENT = "monitor_output"

_folders_in_use: set[Path] = set()


def find_rank() -> tuple[int, int] | None:
    """The rank and the world size, from the process group or else from the launcher's variables."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal():
        return int(rank), int(world_size) if world_size.isdecimal() else int(rank) + 1
    return None


def is_recorded(config: Config, rank: int, world_size: int, notes: Notes) -> bool:
    if config.ranks is None:
        return True
    if rank == 0 and config.ranks[-1] >= world_size:
        missing = next(each for each in config.ranks if each >= world_size)
        existing = "only rank 0" if world_size == 1 else f"ranks 0 to {world_size - 1}"
        outcome = "Nothing is recorded" if missing == config.ranks[0] else "The others are recorded"
        notes.say(f"ranks: there is no rank {missing}; this job has {existing}. {outcome}. Change or remove ranks.")
    return rank in config.ranks


def run_folder(config: Config) -> Path:
    """Absolute, so that the script may change its directory. A default folder is never one in use."""
    if config.output_dir is not None:
        return config.output_dir.expanduser().absolute()
    first = Path(DEFAULT_PARENT, time.strftime("%Y-%m-%d_%H-%M-%S")).absolute()
    candidates = (first.with_name(f"{first.name}_{number}") if number > 1 else first for number in count(1))
    folder = next(each for each in candidates if each not in _folders_in_use and not os.path.exists(each))  # noqa: PTH110
    _folders_in_use.add(folder)
    return folder
