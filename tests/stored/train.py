"""Made `format1` and `format1.json`. Run it again only for a new format version, under a new name.

Two ranks train steps 0 to 2, and are resumed at step 4. Step 1 is traced, and rank 1's batch in step 5 has a NaN.
The expected values are torch's own, in float64. `format1_long` has what takes a longer run: blocks of extremes,
a thinned file and a gap. In its step N, every weight is N.

    torchrun --nproc-per-node 2 train.py NAME
"""

import json
import os
import shutil
import socket
import sys
from pathlib import Path

import torch
import torch.distributed as dist

from monitor import TrainerMon
from monitor.store.rewriting import thin_stream

dist.init_process_group("gloo")
socket.gethostname = lambda: "node"
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.Tanh())
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
rank, expected = dist.get_rank(), []
torch.manual_seed(1 + rank)

for steps in (range(3), range(4, 6)):
    config = {"output_dir": sys.argv[1], "trace": {"steps": [1], "mode": "tensors"} if 1 in steps else {}}
    with TrainerMon(config, strict=True).monitor(model, optimizer, step=steps[0]):
        for step in steps:
            optimizer.zero_grad()
            output = model(torch.randn(4, 3) * (torch.nan if (step, rank) == (5, 1) else 1))
            (loss := output.square().mean()).backward()
            for parameter in model.parameters():
                dist.all_reduce(parameter.grad)
            optimizer.step()
            tensors = {"activation/1": output, "grad/0.weight": model[0].weight.grad, "weight/0.bias": model[0].bias}
            norms = {name: each.double().norm().item() for name, each in tensors.items()}
            expected += [{"step": step, "rank": rank, "loss": loss.item(), "norms": norms}] * (step < 5)

dist.all_gather_object(of_ranks := [None, None], expected)
if rank == 0:
    Path(f"{sys.argv[1]}.json").write_text(json.dumps(of_ranks[0] + of_ranks[1], indent=1) + "\n")
dist.destroy_process_group()

if rank == 0:
    os.environ["WORLD_SIZE"] = "1"
    model = torch.nn.Linear(2, 1, bias=False)
    optimizer, folder = torch.optim.SGD(model.parameters(), 0), Path(f"{sys.argv[1]}_long")
    config = {"gradients": False, "activations": False, "system": False, "alerts": False, "write_every": 1}
    with TrainerMon(config, output_dir=folder, stats=[]).monitor(model, optimizer) as mon:
        for step in range(52):
            torch.nn.init.constant_(model.weight, step)
            model(torch.ones(2)).backward()
            optimizer.step()
            if step == 1:
                mon.flush()
                shutil.rmtree(folder)
    thin_stream(next(folder.rglob("stats.*")), range(0, 52, 10))
