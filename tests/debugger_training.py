"""One script for msprobe's `PrecisionDebugger` and ours: `python debugger_training.py msprobe|monitor`"""

import json
import multiprocessing
import sys
import types
from importlib import import_module
from pathlib import Path

import torch
from torch import nn

LEVELS = "L0", "L1", "mix", "debug"
own = types.ModuleType("own")
own.swish = lambda x: x * torch.sigmoid(x)


def main(package, level):
    theirs = import_module("msprobe.pytorch" if package == "msprobe" else "monitor")
    config = {"task": "statistics", "dump_path": f"{package}_{level}", "rank": [], "step": [1], "level": level}
    sections = {"statistics": {"scope": [], "list": [], "data_mode": ["all"], "summary_mode": "statistics"}}
    (path := Path(f"{package}_{level}.json")).write_text(json.dumps(config | sections))
    theirs.seed_all()
    debugger = theirs.PrecisionDebugger(str(path))
    debugger.register_custom_api(own, "swish", "Own")
    model = nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 3)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(3):
        batch = torch.randn(5, 6)
        optimizer.zero_grad()
        debugger.start(model)
        output = model(batch)
        if level == "debug":
            debugger.save(output, "output"), debugger.save({"n": 3, "x": [batch]}, "more", save_backward=False)
        torch.mean(own.swish(output)).backward()
        debugger.stop()
        optimizer.step()
        debugger.step()


if __name__ == "__main__":
    vars(torch.jit).setdefault("script", lambda function: function)  # msprobe wraps it, and torch 2.16 has none
    for level in LEVELS:
        # msprobe's cannot be set up twice in one process, and takes long to import.
        import_module("msprobe.pytorch" if sys.argv[1] == "msprobe" else "monitor.msprobe.debugger")
        (process := multiprocessing.get_context("fork").Process(target=main, args=(sys.argv[1], level))).start()
        process.join()
        assert process.exitcode == 0
