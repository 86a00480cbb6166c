"""A job to estimate: trainermon memory examples/memory_job.py:build --device-memory 24GiB"""

import torch

from monitor.demo import gpt

SHAPE = gpt.Shape(layers=24, width=2048, heads=16, context=2048, batch=8)


def build():
    model = gpt.GPT(SHAPE).cuda()
    return model, torch.optim.AdamW(model.parameters())


def train_step(model, optimizer, micro_batch=SHAPE.batch):
    ids = torch.randint(gpt.VOCAB, (micro_batch, SHAPE.context + 1), device="cuda")
    with torch.autocast("cuda", torch.bfloat16):
        loss = gpt.loss_of(model, ids)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
