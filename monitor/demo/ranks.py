"""The demo on several ranks: processes on this machine, under FSDP2 over gloo."""

from __future__ import annotations

import os
import queue
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

from monitor import Config, TrainerMon
from monitor.demo.training import train


def train_on_ranks(config: Config, output_dir: Path, steps: int, ranks: int) -> Iterator[float]:
    """Yields each step's loss on rank 0."""
    losses = torch.multiprocessing.get_context("spawn").Queue()
    with tempfile.TemporaryDirectory() as folder:
        arguments = ranks, Path(folder, "store").as_uri(), config, output_dir, steps, losses
        job = torch.multiprocessing.spawn(_train_rank, arguments, ranks, join=False)
        try:
            while steps:
                try:
                    yield losses.get(timeout=0.5)
                    steps -= 1
                except queue.Empty:
                    job.join(timeout=0)  # raises if a rank has failed
            while not job.join():
                pass
        finally:
            for process in job.processes:
                process.terminate()


def _train_rank(rank: int, ranks: int, store: str, config: Config, output_dir: Path, steps: int, losses: Any) -> None:
    torch.set_num_threads(max(1, (os.cpu_count() or 1) // ranks))
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks)
    with TrainerMon(config, output_dir=output_dir) as mon:
        for loss in train(mon, steps):
            if rank == 0:
                losses.put(loss)
    dist.destroy_process_group()
