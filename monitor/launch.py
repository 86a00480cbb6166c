"""Which ranks record, and how they agree on a folder and on a name for the job without a collective."""

from __future__ import annotations

import os
import time
from collections import Counter
from contextlib import suppress
from datetime import timedelta
from itertools import count
from pathlib import Path

import torch.distributed as dist

from monitor.config import Config
from monitor.loop.ranks import CLUSTERS, has_process_group, rank_and_size
from monitor.notes import Notes
from monitor.paths import expanded
from monitor.torch_private import distributed
from monitor.wording import quoted

DEFAULT_PARENT, DEFAULT_NAME = "monitor_output", "%Y-%m-%d_%H-%M-%S"
STORE_TIMEOUT = timedelta(seconds=10)
#: There is none, or its host has gone.
_NO_STORE = AttributeError, KeyError, RuntimeError, ValueError

_folders_in_use: set[Path] = set()
_times_agreed: Counter[str] = Counter()


def is_recorded(config: Config, rank: int, world_size: int, notes: Notes) -> bool:
    if config.ranks is None:
        return True
    if rank == 0 and max(config.ranks, default=0) >= world_size:
        missing = next(each for each in config.ranks if each >= world_size)
        existing = "only rank 0" if world_size == 1 else f"ranks 0 to {world_size - 1}"
        outcome = "Nothing is recorded" if missing == config.ranks[0] else "The others are recorded"
        notes.say(f"ranks: there is no rank {missing}; this job has {existing}. {outcome}. Change or remove ranks.")
    return rank in config.ranks


class RunFolder:
    """Absolute, so that the script may change its directory. A default folder is never one in use."""

    def __init__(self, config: Config, notes: Notes) -> None:
        self._notes = notes
        self._is_settled = config.output_dir is not None
        self._path = _unused_folder() if config.output_dir is None else expanded(config.output_dir).absolute()
        if can_agree():
            self.settle()

    def settle(self, is_for_writing: bool = False) -> Path:
        """Late where need be, as the process group may be made after the monitor."""
        if not self._is_settled and _world_size() > 1:
            if (name := _agree_on_folder(self._path.name)) is not None:
                self._path = self._path.with_name(name)
                _folders_in_use.add(self._path)
            else:
                self._notes.say(
                    f"the ranks have no store through which to agree on a folder, so this one writes to "
                    f"{quoted(self._path)} and others may not. Set output_dir."
                )
        elif is_for_writing and not self._is_settled:
            self._reserve()
        self._is_settled = True
        return self._path

    def _reserve(self) -> None:
        """The scripts of a sweep may all start in one second."""
        name = self._path.name
        with suppress(OSError):  # the writer tells of a folder that cannot be made
            self._path.parent.mkdir(exist_ok=True)
            for number in count(2):
                with suppress(FileExistsError):
                    self._path.mkdir()
                    return
                self._path = self._path.with_name(f"{name}_{number}")


def job_number(folder: Path, first_step: int) -> int:
    """When the job's first rank got here, in microseconds. 0 if the ranks have no way to agree."""
    now = time.time_ns() // 1000
    if _world_size() == 1:
        return now
    if (started_at := _cluster_start()) is not None:
        _times_agreed[topic := f"job/{folder}"] += 1
        return int(started_at * 1e6) + _times_agreed[topic]
    # torchrun keeps its store when it restarts the workers. Each node counts only the restarts that it has caused.
    restarts = os.environ.get("TORCHELASTIC_RESTART_COUNT") if os.environ.get("GROUP_WORLD_SIZE") == "1" else None
    key = _next_key(ascii(f"job/{restarts}/{_world_size()}/{first_step}/{folder.name}"))
    try:
        return _number_in(_store(), key, ascii(f"trainermon/latest/{folder.name}"), now)
    except _NO_STORE:
        return 0


def _number_in(store: dist.Store, key: str, latest_key: str, now: int) -> int:
    """A rollback starts as an earlier job did. If another job has come between the two, it needs a larger number."""

    def join(number: int) -> bool:
        """False if this rank has been in that job before."""
        return store.add(f"{key}/{number}/{rank_and_size()[0]}", 1) == 1

    latest = int(store.compare_set(latest_key, "", "0"))
    proposal = str(max(now, latest + 1))
    number = int(store.compare_set(key, "", proposal))
    if not join(number) and number < latest:
        number = int(store.compare_set(key, str(number), proposal))
        join(number)
    if number > latest:
        store.compare_set(latest_key, str(latest), str(number))
    return number


def can_agree() -> bool:
    return has_process_group() or _has_agent_store() or _cluster_start() is not None


def _cluster_start() -> float | None:
    return next(filter(None, (each.started_at() for each in CLUSTERS)), None)


def _agree_on_folder(proposal: str) -> str | None:
    if (started_at := _cluster_start()) is None:
        return _agree("folder", proposal)
    _times_agreed["folder"] += 1
    name, number = time.strftime(DEFAULT_NAME, time.localtime(started_at)), _times_agreed["folder"]
    return f"{name}_{number}" if number > 1 else name


def _agree(topic: str, proposal: str) -> str | None:
    """The first rank's proposal stands. No rank waits for another, so it is safe with a monitor on only some."""
    key = _next_key(topic)
    try:
        return str(_store().compare_set(key, "", proposal).decode())
    except _NO_STORE:
        return None


def _next_key(topic: str) -> str:
    _times_agreed[topic] += 1
    return f"trainermon/{topic}/{_times_agreed[topic]}"


def _store() -> dist.Store:
    if not _has_agent_store():
        return distributed.default_store()
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), timeout=STORE_TIMEOUT)


def _has_agent_store() -> bool:
    """torchrun's own, which is there before the process group is."""
    return dist.is_available() and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _world_size() -> int:
    return rank_and_size()[1]


def _unused_folder() -> Path:
    first = Path(DEFAULT_PARENT, time.strftime(DEFAULT_NAME)).absolute()
    candidates = (first.with_name(f"{first.name}_{number}") if number > 1 else first for number in count(1))
    folder = next(each for each in candidates if each not in _folders_in_use and not os.path.exists(each))  # noqa: PTH110
    _folders_in_use.add(folder)
    return folder
