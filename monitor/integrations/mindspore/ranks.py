"""Which rank this process is in a MindSpore job, and when `msrun` started that job."""

from __future__ import annotations

import os
from contextlib import suppress

import psutil
from mindspore.communication import GlobalComm, get_group_size, get_rank

from monitor.loop.ranks import CLUSTERS


class MindSporeCluster:
    def __init__(self) -> None:
        self._started_at: float | None = None

    def find_rank(self) -> tuple[int, int] | None:
        if GlobalComm.INITED:
            return get_rank(), get_group_size()
        rank, world_size = os.environ.get("RANK_ID", ""), os.environ.get("MS_WORKER_NUM", "")
        return (int(rank), int(world_size)) if rank.isdecimal() and world_size.isdecimal() else None

    def started_at(self) -> float | None:
        """When the scheduler's process began. Only in a job on one machine can every worker see that."""
        host, port = os.environ.get("MS_SCHED_HOST", ""), os.environ.get("MS_SCHED_PORT", "")
        if self._started_at is None and GlobalComm.INITED and (host == "localhost" or host.startswith("127.")):
            with suppress(psutil.Error):
                for each in psutil.net_connections("tcp"):
                    if each.status == psutil.CONN_LISTEN and each.pid and each.laddr and str(each.laddr.port) == port:
                        self._started_at = psutil.Process(each.pid).create_time()
        return self._started_at


def has_other_ranks() -> bool:
    return bool(GlobalComm.INITED and get_group_size() > 1)


def is_scheduler() -> bool:
    """`msrun` runs the script once more than it has workers."""
    return os.environ.get("MS_ROLE") == "MS_SCHED"


CLUSTERS.append(MindSporeCluster())
