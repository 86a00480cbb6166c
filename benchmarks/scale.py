"""Joining and reading a generated run of many ranks, written by the real store."""

import argparse
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.tables import heading, row
from monitor import Config, Frame, Moments, open_run
from monitor.analysis.findings import Findings
from monitor.analysis.merged_run import MergedRun
from monitor.notes import Notes
from monitor.records import Attempt, KeyTable
from monitor.shares import Share
from monitor.store.writer import StoreWriter

RANKS = (64, 256, 1024)
ROWS, STEPS, JOINED_STEPS = 1000, 100, 5
KINDS = ("activation", "activation_grad", "grad", "weight", "state")
NAME = "blocks.100.up.weight"


class Job:
    """Every parameter is sharded over all ranks, so every row counts in the join."""

    def __init__(self, folder: Path, ranks: int) -> None:
        self._ranks = []
        for rank in range(ranks):
            table = KeyTable()
            for index in range(ROWS):
                key_id = table.id_of(kind := KINDS[index % len(KINDS)], f"blocks.{index // len(KINDS)}.up.weight")
                if not kind.startswith("activation"):
                    table.shares[key_id] = Share(rank, ranks)
            self._ranks.append((table, StoreWriter(Attempt(Config(), folder, rank, ranks, 0, Notes(), job=1))))

    def write(self, step: int) -> None:
        moments = np.tile([4096.0, 0, 0, 0, -4, 4, 0, 1], (ROWS, 1))
        moments[:, -2:] += np.random.default_rng(step).random((ROWS, 2))
        scalars = {f"overview/{name}": 1.0 for name in ["grad_norm", "step_seconds", *range(18)]}
        for rank, (table, writer) in enumerate(self._ranks):
            portions = {f"{kind}/{rank:016x}": 1.0 for kind in ("grad", "grad_applied", "weight", "update")}
            writer.write(Frame(step, time.time(), table, np.arange(ROWS), Moments(moments), scalars, portions=portions))
            writer.flush()


_followed: list[tuple[MergedRun, Findings]] = []


def join(folder: Path) -> tuple[float, int, int]:
    """What `watch` does each second: the time, the last joined step, and the process's peak memory so far."""
    if not _followed:
        _followed.append((MergedRun(folder, Notes()), Findings(folder, Notes())))
    (merged, findings), started = _followed[0], time.perf_counter()
    step = merged.update().step
    findings.alerts(merged.attempts, merged.ready)
    findings.tell_ranks(merged.running)
    return time.perf_counter() - started, step, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def read_history(folder: Path, merged: bool) -> tuple[float, int]:
    started = time.perf_counter()
    rows = len(open_run(folder).stats("grad", NAME, steps=range(STEPS), merged=merged))
    return time.perf_counter() - started, rows


def drop_from_page_cache(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")) if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def report(arguments: argparse.Namespace) -> None:
    columns = (
        "ranks",
        "join a new step",
        "each of a backlog",
        "peak memory",
        "history, from disk",
        "from the page cache",
        "merged",
    )
    heading(f"A run with {ROWS:,} rows a step and {STEPS} written steps", *columns, "bytes a rank and step")
    # Children of a small server, so that their peak memory is their own.
    context = multiprocessing.get_context("forkserver")
    for ranks in RANKS:
        with tempfile.TemporaryDirectory() as name, ProcessPoolExecutor(1, context) as watcher:
            job = Job(folder := Path(name), ranks)
            for step in range(STEPS):
                job.write(step)
            size = sum(path.stat().st_size for path in folder.rglob("*")) / ranks / STEPS
            histories = []
            for merged, is_cold in [(False, True), (False, False), (True, False)]:
                if is_cold:
                    drop_from_page_cache(folder)
                with ProcessPoolExecutor(1, context) as reader:
                    seconds, rows = reader.submit(read_history, folder, merged).result()
                assert rows == STEPS * (1 if merged else ranks)
                histories.append(f"{seconds:.2f} s")
            backlog = watcher.submit(join, folder).result()[0] / STEPS
            times = []
            for step in range(STEPS, STEPS + JOINED_STEPS):
                job.write(step)
                seconds, joined, peak = watcher.submit(join, folder).result()
                assert joined == step
                times.append(seconds)
            row(
                f"{ranks:,}",
                f"{np.median(times):.2f} s",
                f"{backlog:.2f} s",
                f"{peak / 1e6:.0f} MB",
                *histories,
                f"{size:,.0f}",
            )
