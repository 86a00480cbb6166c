"""One way of training one workload, in a process of its own, that takes turns with the others."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any

PEER_CONFIG = {
    "xy_distribution": True,
    "wg_distribution": True,
    "param_distribution": True,
    "mv_distribution": True,
    "ops": ["min", "max", "mean", "norm", "zeros", "nans"],
}
#: The benchmarked configs, by the label that they have in tables.
CONFIGS: dict[str, dict[str, Any]] = {"default": {}, "`light`": {"preset": "light"}, "`every: 10`": {"every": 10}}
TRACES = {f"`{level}`": {"trace": {"steps": "0-999", "level": level}} for level in ("modules", "ops", "aten")}
PEER_DUMP, PEER_IMPORTED = "msprobe's L1 dump", "msprobe imported"
#: Not with `-m`: msprobe inspects the stack in each hook, and runpy's frames would more than double its time.
PROGRAM = sys.executable, __file__


def import_peer() -> Any:
    # The tests install these. msprobe would load them, and take the training for theirs.
    sys.modules.update(dict.fromkeys(["megatron", "deepspeed"]))
    return import_module("msprobe.pytorch")


def attach_peer(model: Any, optimizer: Any, config: Path) -> None:
    """Writes that config, and has msprobe record beside it."""
    os.environ["MONITOR_OUTPUT_DIR"] = str(config.parent)
    config.write_text(json.dumps(PEER_CONFIG))
    import_peer().TrainerMon(str(config), params_have_main_grad=False).set_monitor(model, optimizer)


class Trainer:
    """The child's side. Its methods are what the parent can ask for.

    Args:
        kind: `plain`; `imported`, which is plain with the monitor's libraries loaded; `msprobe`; `PEER_DUMP`;
            `PEER_IMPORTED`; or one of `CONFIGS` or `TRACES`.
        models: The module that builds and trains the workloads.
    """

    def __init__(self, workload: str, kind: str, folder: Path, models: str) -> None:
        gpt = import_module(models)
        self._gpt, self._kind, self._folder = gpt, kind, folder
        self._model, self._optimizer = gpt.build(gpt.SHAPES[workload])
        self._batches = gpt.batches(gpt.SHAPES[workload])
        self._mon: Any = None
        self._debugger: Any = None
        self._attempts = self._rank = 0
        self._is_distributed = False

    def distribute(self, strategy: str, rank: int) -> None:
        import torch
        import torch.distributed as dist
        from torch.distributed.fsdp import fully_shard

        torch.set_num_threads(max(1, torch.get_num_threads() // 2))
        dist.init_process_group("gloo", init_method=(self._folder / "store").as_uri(), rank=rank, world_size=2)
        if strategy == "DDP":
            self._model = torch.nn.parallel.DistributedDataParallel(self._model)
        else:
            mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
            for module in [*self._model.blocks, self._model]:
                fully_shard(module, mesh=mesh)
        self._optimizer = torch.optim.AdamW(self._model.parameters(), lr=1e-3, betas=(0.9, 0.95))
        self._rank, self._is_distributed = rank, True

    def attach(self) -> None:
        if self._kind == "msprobe":
            attach_peer(self._model, self._optimizer, self._folder / f"config{self._rank}.json")
        elif self._kind == PEER_DUMP:
            self._debugger = import_peer().PrecisionDebugger(task="statistics", dump_path=str(self._folder), level="L1")
        elif self._kind == PEER_IMPORTED:
            import_peer()
        elif self._kind != "plain":
            from monitor import TrainerMon

            if self._mon is not None:
                self._mon.close()
            if self._kind != "imported":
                self._attempts += 1
                config = (CONFIGS | TRACES)[self._kind]
                self._mon = TrainerMon(config, output_dir=self._folder / str(self._attempts), strict=True)
                self._mon.monitor(self._model, self._optimizer)

    def detach(self) -> None:
        self._mon.close()
        self._mon = None

    def train(self, steps: int) -> float:
        """Seconds until the steps are on disk, so that the writer thread cannot hide in another arm's turn."""
        started = time.perf_counter()
        for _ in range(steps):
            if self._debugger is not None:
                self._debugger.start(self._model)
            self._gpt.train_step(self._model, self._optimizer, next(self._batches))
            if self._debugger is not None:
                self._debugger.stop()
                self._debugger.step()
        if self._mon is not None:
            self._mon.flush()
        return time.perf_counter() - started

    def check(self) -> None:
        """A monitor that records nothing is fast too."""
        if self._kind == "msprobe":
            kinds = {path.name.rpartition("_")[0] for path in self._folder.rglob("*.csv")}
            assert {"actv", "actv_grad", "grad_reduced", "param_updated", "exp_avg"} <= kinds, kinds
        elif self._kind == PEER_DUMP:
            assert "Functional.gelu.0.backward" in json.loads(next(self._folder.rglob("dump.json")).read_text())["data"]
        elif self._mon is not None:
            from monitor import open_run

            run = open_run(self._mon.output_dir)
            measured = range(0, self._mon.step, self._mon.config.every)
            assert run.scalars("overview/grad_norm", self._rank)["step"].to_pylist() == list(measured)
            assert bool(run.collectives()) == bool(run.stats("comm")) == self._is_distributed
            assert run.traced_steps() == list(measured) * (self._kind in TRACES)
            assert len(run.stats(steps=0)) > 0 == len(run.notes())

    def own_figure(self, steps: int) -> float:
        """The mean of `overview/monitor_overhead` over further steps in a row.

        A turn's first step lasts through the turns of the other arms, which makes its figure too low.
        """
        from monitor import open_run

        self.train(1 + steps)
        values = open_run(self._mon.output_dir).scalars("overview/monitor_overhead", self._rank)["value"]
        return float(values.to_numpy()[-steps:].mean())

    def peak_bytes(self) -> int:
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


class Arm:
    """The parent's side, with a process for each rank."""

    def __init__(self, processes: list[subprocess.Popen[str]], log: Path) -> None:
        self._processes, self._log = processes, log

    def ask(self, method: str, *args: object) -> Any:
        """The largest of the ranks' answers."""
        for process in self._processes:
            print(json.dumps([method, *args]), file=process.stdin, flush=True)
        answers = [process.stdout.readline() if process.stdout else "" for process in self._processes]
        if not all(answers):
            raise RuntimeError(f"an arm of the benchmark failed:\n{self._log.read_text()[-3000:]}")
        return max(json.loads(answer) or 0 for answer in answers)


@contextmanager
def start(
    workload: str, kind: str, environment: Mapping[str, str], strategy: str = "", program: Sequence[str] = PROGRAM
) -> Iterator[Arm]:
    """With a strategy, `DDP` or `FSDP2`, there are two ranks."""
    with (
        tempfile.TemporaryDirectory() as folder,
        (log := Path(folder, "log")).open("w") as errors,
        ExitStack() as stack,
    ):
        command = [*program, workload, kind, folder, strategy]
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": errors}
        processes = [
            stack.enter_context(
                subprocess.Popen([*command, rank], env={**os.environ, **environment}, text=True, **pipes)
            )
            for rank in ("01" if strategy else "0")
        ]
        yield Arm(processes, log)


def serve(workload: str, kind: str, folder: str, strategy: str, rank: str, models: str = "monitor.demo.gpt") -> None:
    # msprobe and gloo print.
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "w")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    trainer = Trainer(workload, kind, Path(folder), models)
    if strategy:
        trainer.distribute(strategy, int(rank))
    for line in sys.stdin:
        method, *args = json.loads(line)
        print(json.dumps(getattr(trainer, method)(*args)), file=answers, flush=True)


if __name__ == "__main__":
    sys.path[0] = str(Path(__file__).parents[1])  # this folder's names would hide `trace` and `mindspore`
    serve(*sys.argv[1:])
