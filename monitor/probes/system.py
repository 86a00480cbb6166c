"""Memory and CPU figures of this process, its loader workers and the host. Read on the writer thread."""

from __future__ import annotations

import sys
import time
from contextlib import ExitStack, suppress

import psutil

from monitor.config import Config
from monitor.loop import Target
from monitor.recording import Recorder

SURVEY_SECONDS = 1.0
#: Finding child processes reads all of /proc, so searches spread out to cost this share of the time.
SEARCH_SHARE = 0.0002


class SystemProbe:
    """A figure that was not read at a step is left out of it, never repeated."""

    def __init__(self, config: Config) -> None:
        self._options = config.system
        self._process = psutil.Process()
        self._cpu_mark = time.monotonic(), time.process_time()
        self._survey_at = self._search_at = 0.0
        self._workers: dict[psutil.Process, psutil.Process] = {}

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        recorder.sample_on_writer(recorder.schedule(self._options), self._sample)

    def _sample(self) -> dict[str, float]:
        (then, cpu_then), (now, cpu_now) = self._cpu_mark, (time.monotonic(), time.process_time())
        self._cpu_mark = now, cpu_now
        figures = {
            "rss_bytes": self._process.memory_info().rss,
            "cpu_percent": 100 * (cpu_now - cpu_then) / max(now - then, 1e-9),
        }
        if now >= self._survey_at:
            figures |= self._survey_workers(now) | self._survey_host()
            self._survey_at = now + SURVEY_SECONDS
        return {f"system/{name}": float(value) for name, value in figures.items()}

    def _survey_workers(self, now: float) -> dict[str, float]:
        # psutil measures CPU use between two calls on one object, so known workers keep theirs.
        known = self._workers
        # A loader that has ended its workers has usually begun new ones.
        if now >= self._search_at or not all(worker.is_running() for worker in known):
            started = time.thread_time()
            self._workers = {child: known.get(child, child) for child in self._process.children(recursive=True)}
            self._search_at = now + (time.thread_time() - started) / SEARCH_SHARE
        figures = {"workers": 0.0, "workers_rss_bytes": 0.0, "workers_cpu_percent": 0.0}
        for worker in self._workers.values():
            with suppress(psutil.Error), worker.oneshot():  # it may have ended since
                figures["workers_rss_bytes"] += worker.memory_info().rss
                figures["workers_cpu_percent"] += worker.cpu_percent()
                figures["workers"] += 1
        if self._workers and not self._workers.keys() & known.keys():
            del figures["workers_cpu_percent"]
        return figures

    def _survey_host(self) -> dict[str, float]:
        memory = psutil.virtual_memory()
        return {
            "threads": self._process.num_threads(),
            "open_files": _count_open_files(self._process),
            "host_memory_percent": memory.percent,
            "host_available_bytes": memory.available,
        }


def _count_open_files(process: psutil.Process) -> int:
    if sys.platform == "win32":
        return process.num_handles()
    return process.num_fds()
