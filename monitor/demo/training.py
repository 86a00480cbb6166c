"""The demo's training loop: an ordinary one, with the monitor's one line in it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from monitor.demo import gpt

if TYPE_CHECKING:
    from monitor import TrainerMon

SHAPE = gpt.Shape(layers=4, width=96, heads=4, context=64, batch=16)
VALIDATE_EVERY = 25


def train(mon: TrainerMon, steps: int) -> Iterator[float]:
    """Yields each step's loss."""
    model, optimizer = gpt.build(SHAPE)
    if dist.is_available() and dist.is_initialized():
        rank, optimizer = dist.get_rank(), _shard(model, optimizer)
    else:
        rank = 0
    warm_up = max(1, steps // 20)
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min(1, (step + 1) / warm_up) * (1.65 + 1.35 * math.cos(math.pi * step / steps)),
    )
    batches, validation_batch = gpt.batches(SHAPE, seed=2 * rank), next(gpt.batches(SHAPE, seed=2 * rank + 1))

    mon.monitor(model, optimizer)

    for step in range(steps):
        optimizer.zero_grad()
        loss = gpt.loss_of(model, next(batches))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        if step % VALIDATE_EVERY == 0:
            with torch.no_grad():
                mon.log(val_loss=gpt.loss_of(model, validation_batch))
        yield loss.item()


def _shard(model: gpt.GPT, optimizer: torch.optim.AdamW) -> torch.optim.AdamW:
    """FSDP2 replaces the parameters, so they need a new optimizer."""
    from torch.distributed.fsdp import fully_shard

    mesh = dist.device_mesh.init_device_mesh("cpu", (dist.get_world_size(),))
    for module in [*model.blocks, model]:
        fully_shard(module, mesh=mesh, reshard_after_forward=True)
    return torch.optim.AdamW(model.parameters(), lr=optimizer.defaults["lr"], betas=optimizer.defaults["betas"])
