"""Training on several ranks: processes on this machine, over gloo."""

from __future__ import annotations

import os
import queue
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

from monitor import Config, TrainerMon, TrainingStopped
from monitor.demo.training import train

PATIENCE_SECONDS = 30.0

#: Passes something from rank 0 to the process that started the job. On other ranks it does nothing.
Tell = Callable[[Any], object]


def train_on_ranks(config: Config, output_dir: Path, steps: int, ranks: int) -> Iterator[float]:
    """Yields each step's loss on rank 0."""
    news = run_job(partial(_train_demo, config, output_dir, steps), ranks)
    return (loss for loss in news if loss is not None)


def run_job(
    work: Callable[[Tell], object], ranks: int, start_method: str = "spawn", may_hang: bool = False
) -> Generator[Any]:
    """Yields what `work` tells, and None for each half second without news. Raises if a rank fails or is stopped.

    With `may_hang`, ranks are expected to fail, and those that are left at the end are killed.
    """
    news = torch.multiprocessing.get_context(start_method).Queue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = ranks, Path(folder, "store").as_uri(), work, news
        job = torch.multiprocessing.start_processes(_run_rank, arguments, ranks, False, start_method=start_method)
        try:
            while any(process.is_alive() for process in job.processes) or not news.empty():
                if (item := _next_news(news)) is None and not may_hang:
                    job.join(timeout=0)
                yield item
            while not (may_hang or job.join()):
                pass
        finally:
            for process in job.processes:
                (process.kill if may_hang else process.terminate)()
                process.join()


def _next_news(news: Any) -> Any:
    try:
        item = news.get(timeout=0.5)
    except queue.Empty:
        return None
    if isinstance(item, TrainingStopped):
        raise item
    return item


def _run_rank(rank: int, ranks: int, store: str, work: Callable[[Tell], object], news: Any) -> None:
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // ranks))
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks)
    try:
        work(news.put if rank == 0 else lambda _: None)
    except TrainingStopped as stop:
        # It waits to be ended, as the others would fail in their next collective if it left.
        news.put(stop)
        time.sleep(PATIENCE_SECONDS)
    dist.destroy_process_group()


def _train_demo(config: Config, output_dir: Path, steps: int, tell: Tell) -> None:
    with TrainerMon(config, output_dir=output_dir) as mon:
        for loss in train(mon, steps):
            tell(loss)
