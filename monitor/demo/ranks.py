"""The demo on several ranks: processes on this machine, under FSDP2 over gloo."""

from __future__ import annotations

import os
import queue
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

from monitor import Config, TrainerMon, TrainingStopped
from monitor.demo.training import train

PATIENCE_SECONDS = 30.0


def train_on_ranks(config: Config, output_dir: Path, steps: int, ranks: int) -> Iterator[float]:
    """Yields each step's loss on rank 0."""
    losses = torch.multiprocessing.get_context("spawn").Queue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = ranks, Path(folder, "store").as_uri(), config, output_dir, steps, losses
        job = torch.multiprocessing.spawn(_train_rank, arguments, ranks, join=False)
        try:
            while steps:
                try:
                    yield next_news(losses)
                    steps -= 1
                except queue.Empty:
                    job.join(timeout=0)  # raises if a rank has failed
            while not job.join():
                pass
        finally:
            for process in job.processes:
                process.terminate()
                process.join()


def next_news(news: Any) -> Any:
    """Raises `queue.Empty` after half a second, and `TrainingStopped` if `alerts.stop_on` has stopped a rank."""
    if isinstance(item := news.get(timeout=0.5), TrainingStopped):
        raise item
    return item


@contextmanager
def telling_of_a_stop(news: Any) -> Iterator[None]:
    """The rank then waits to be ended, as the others would fail in their next collective if it left."""
    try:
        yield
    except TrainingStopped as stop:
        news.put(stop)
        time.sleep(PATIENCE_SECONDS)


def _train_rank(rank: int, ranks: int, store: str, config: Config, output_dir: Path, steps: int, losses: Any) -> None:
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // ranks))
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks)
    with telling_of_a_stop(losses), TrainerMon(config, output_dir=output_dir) as mon:
        for loss in train(mon, steps):
            if rank == 0:
                losses.put(loss)
    dist.destroy_process_group()
