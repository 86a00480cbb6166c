"""Trains in a forked child for which some of torch's names are missing. It imports the monitor only there."""

import json
import multiprocessing
import pkgutil
import tempfile
from contextlib import ExitStack, suppress

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.fsdp
import torch.distributed.tensor
import torch.utils.tensorboard


def try_each(cases):
    torch.set_num_threads(1)
    for names in cases.values():
        (child := multiprocessing.get_context("fork").Process(target=train_without, args=[names])).start()
        child.join()
        assert child.exitcode == 0, names


def build():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1))
    return model, torch.optim.Adam(model.parameters())


def train_step(model, optimizer):
    optimizer.zero_grad()
    model(torch.randn(3, 4)).square().sum().backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()


def train_without(names):
    """torch needs them itself, so they are really gone only while the monitor is imported, and then just not found."""
    resolve = pkgutil.resolve_name
    with ExitStack() as stack:
        for name in names:
            module, _, path = name.partition(":")
            owner, _, attribute = path.rpartition(".")
            with suppress(AttributeError):
                original = vars(owner := resolve(f"{module}:{owner}")).get(attribute)
                delattr(owner, attribute)
                stack.callback(setattr, owner, attribute, original)
        import monitor.trainer
    pkgutil.resolve_name = lambda name: resolve("torch:no_such_name" if name in names else name)

    found = {}
    with suppress(monitor.EstimateError):
        found["estimate"] = monitor.estimate_memory(build, train_step).peak_bytes
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    model, optimizer = build()
    with tempfile.TemporaryDirectory() as folder:
        with monitor.TrainerMon(output_dir=folder, strict=True, trace={"steps": [1]}).monitor(model, optimizer):
            for _ in range(15):
                dist.all_reduce(torch.ones(1))
                train_step(model, optimizer)
            scaler = torch.amp.GradScaler("cpu", init_scale=1024)
            for _ in range(5):
                optimizer.zero_grad()
                scaler.scale(model(torch.randn(3, 4)).square().sum()).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
                scaler.step(optimizer)
                scaler.update()
        run = monitor.open_run(folder)
        found |= {kind: len(run.stats(kind)) for kind in ("activation", "grad", "weight", "state")}
        found |= {tag: len(run.scalars(f"*/{tag}")) for tag in ("loss", "weights_bytes", "activations_bytes")}
        found |= {"collectives": len(run.collectives()), "trace": run.traced_steps()}
        found["clipping"] = "clip_before_unscale" in [each.rule for each in run.alerts()]
        found["unclipped"] = run.scalars("overview/grad_norm")["value"][0].as_py() > 0.02
        outcome = {"recorded": [name for name in found if found[name]], "weights": model[0].weight.tolist()}
        outcome |= {"notes": run.notes()["message"].to_pylist(), "alerts": [each.rule for each in run.alerts()]}
    print(json.dumps(outcome), flush=True)
