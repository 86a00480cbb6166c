"""One script for msprobe and for us, which differ only in the import: `python msprobe_training.py msprobe|monitor`"""

import json
import os
import sys
from pathlib import Path

import torch
from torch import nn

OPS = ["min", "max", "mean", "norm", "zeros", "nans"]
SWITCHES = dict.fromkeys(["xy_distribution", "wg_distribution", "param_distribution", "mv_distribution"], True)
V1 = {
    "all": {**SWITCHES, "targets": {}, "ops": OPS, "ndigits": 9, "mg_direction": True},
    "chosen": {
        **SWITCHES,
        "targets": {"body.layers.0": {}, "0:head": {"output": "tensor"}},
        "ops": ["norm", "max"],
        "forward_only": True,
        "monitor_mbs_grad": True,
        "squash_name": True,
        "start_step": 1,
        "step_interval": 2,
        "collect_times": 2,
        "step_count_per_record": 4,
    },
    "features": {
        "targets": {},
        "ndigits": 9,
        "recording_l2_features": True,
        "sa_order": "b,s,h,d",
        "l2_targets": {
            "attention_hook": ["0:body.layers.1.core"],
            "moe_router_weight_hook": ["0:head"],
            "moe_router_logit_hook": ["0:head"],
        },
    },
}
V2 = {
    "start_step": 1,
    "step_count_per_record": 2,
    "monitors": {
        "module": {"targets": ["layers.1", "head"]},
        **{name: {"enabled": True} for name in ("weight_grad", "optimizer", "param")},
    },
}


class Core(nn.Module):
    def forward(self, query, key):
        scores = torch.einsum("bshd,bthd->bhst", query, key).softmax(-1)
        return torch.einsum("bhst,bthd->bshd", scores, key), scores.amax(-1)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.core, self.skip = nn.LayerNorm(8), nn.Linear(8, 16), Core(), nn.Identity()

    def forward(self, x):
        mixed, _ = self.core(*self.up(self.norm(x)).unflatten(-1, (2, 2, 4)).unbind(2))
        return x + self.skip(mixed.flatten(2).tanh())


def build():
    torch.manual_seed(0)
    body = nn.Sequential()
    body.layers = nn.Sequential(Layer(), Layer())
    model = nn.Sequential()
    model.tokens, model.body, model.head = nn.Embedding(20, 8), body, nn.Linear(8, 4)
    return model, torch.optim.Adam(model.parameters(), lr=1e-2, eps=1e-4)


def train(model, optimizer, steps=6):
    generator = torch.Generator().manual_seed(0)
    for _ in range(steps):
        optimizer.zero_grad()
        for _ in range(2):
            model(torch.randint(20, (3, 5), generator=generator)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()


def main(package):
    if package == "msprobe":
        # Where it can import these, it takes any training for theirs, and leaves out the unreduced gradients.
        sys.modules["megatron"] = sys.modules["deepspeed"] = None
        from msprobe.core.monitor_v2 import TrainerMonitorV2
        from msprobe.pytorch import TrainerMon
    else:
        from monitor import TrainerMon, TrainerMonitorV2

    (folder := Path(package + "_v2")).mkdir()
    Path("v2.json").write_text(json.dumps(V2 | {"output_dir": str(folder)}))
    (monitor := TrainerMonitorV2("v2.json", fr="pytorch")).start(*(parts := build()), grad_acc_steps=2)
    train(*parts)
    monitor.stop()
    for name, config in V1.items():
        os.environ["MONITOR_OUTPUT_DIR"] = f"{package}_{name}"
        Path(f"{name}.json").write_text(json.dumps(config))
        monitor = TrainerMon(config_file_path=f"{name}.json", process_group=None, params_have_main_grad=False)
        monitor.set_monitor(*(parts := build()), grad_acc_steps=2)
        train(*parts)
        getattr(monitor, "close", int)()


if __name__ == "__main__":
    main(sys.argv[1])
