"""The kernel, the step time and the memory estimates: `make bench-gpu`. Run it on an otherwise idle GPU."""

import argparse
import gc
import math
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import estimates
from benchmarks.arm import CONFIGS, attach_peer
from benchmarks.kernel import peer_statistics
from benchmarks.processes import in_own_process
from benchmarks.tables import heading, row, spread, verdict
from monitor import TrainerMon, open_run
from monitor.demo import gpt
from monitor.kernels import Kernels
from monitor.recording.thinning import FIRST_STEPS

SHAPES = {"1B": gpt.Shape(layers=20, width=2048, heads=16, context=2048, batch=8), "launch": gpt.SHAPES["launch"]}
ARMS = CONFIGS | {"`max_overhead: 0.03`": {"max_overhead": 0.03}}
TARGETS = {("1B", "default"): 0.03}
#: Steps before a turn is timed, and in it. The writer's work matters only where the host is the bottleneck.
TURNS = {"1B": (2, 10), "launch": (FIRST_STEPS, 50)}
#: `max_overhead` has chosen its spacings by then.
SETTLING_STEPS = 20
LARGEST_MEBIBYTES = 2048


def device_seconds(function: Callable[[], object], calls: int) -> float:
    """Of one call. They are queued behind 5 ms of other work, so the host's time counts only beyond that."""
    function()
    timings = []
    for _ in range(5):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda._sleep(10_000_000)
        start.record()
        for _ in range(calls):
            function()
        end.record()
        end.synchronize()
        timings.append(start.elapsed_time(end) / 1000 / calls)
    return float(np.median(timings))


def on_each(function: Callable[[torch.Tensor], object], lists: Iterator[Sequence[torch.Tensor]]) -> None:
    for tensor in next(lists):
        function(tensor)


def rated_bandwidth() -> float:
    import pynvml as nvml

    nvml.nvmlInit()
    gpu = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{torch.cuda.get_device_properties(0).uuid}")
    transfers = 2e6 * nvml.nvmlDeviceGetMaxClockInfo(gpu, nvml.NVML_CLOCK_MEM)
    return transfers * nvml.nvmlDeviceGetMemoryBusWidth(gpu) / 8


def report_kernel(arguments: argparse.Namespace) -> None:
    rated, gpu = rated_bandwidth(), Kernels(1e-8, say=sys.exit).gpu
    columns = "tensors", "GB/s", "of the rated", "Triton kernel", "torch-ops kernel", "msprobe", "target"
    heading(f"All statistics, against a rated {rated / 1e9:,.0f} GB/s, and in times one `torch.sum`", *columns)
    cases = [(dtype, 1, LARGEST_MEBIBYTES, False) for dtype in (torch.float32, torch.bfloat16, torch.float16)]
    cases += [(torch.bfloat16, 1, 256, False), (torch.bfloat16, 1, 256, True), (torch.bfloat16, 1, 64, False)]
    for dtype, count, mebibytes, has_gaps in [*cases, (torch.float32, 128, 16, False)]:
        # Each call reads another part, so that none finds its tensor in the L2 cache.
        memory = torch.randn((LARGEST_MEBIBYTES << 20) // dtype.itemsize, dtype=dtype, device="cuda")
        if has_gaps:  # as the gradient of an input of `cat`
            wholes = memory.view(64, -1).split((mebibytes << 20) // dtype.itemsize // 64, dim=1)
        else:
            wholes = memory.split((count * mebibytes << 20) // dtype.itemsize)
        whole, lists = wholes[0], cycle([each.chunk(count) for each in wholes])
        ours = partial(on_each, partial(gpu.measure, scale=1.0), lists)
        seconds = device_seconds(ours if count == 1 else lambda lists=lists: gpu.measure_many(next(lists), 1.0), 5)
        base = device_seconds(partial(on_each, torch.sum, cycle([each] for each in wholes)), 5)
        others = [Kernels(1e-8, use_native=False).measure, *([peer_statistics] if arguments.peer else [])]
        cells = [f"{device_seconds(partial(on_each, other, lists), 1) / base:.0f}" for other in others] + ["not run"]
        share = whole.nbytes / seconds / rated
        label = f"{str(dtype).removeprefix('torch.')}, {f'{count} of ' * (count > 1)}{mebibytes:,} MiB"
        label += ", with gaps" * has_gaps
        target = f"at least 80%: {'met' if share >= 0.8 else 'MISSED'}" if whole.nbytes > 1 << 30 else ""
        row(label, f"{share * rated / 1e9:,.0f}", f"{share:.0%}", f"{seconds / base:.2f}", *cells[:2], target)


class Training:
    """bfloat16 autocast over float32 weights, with clipping and fused AdamW."""

    def __init__(self, shape: gpt.Shape) -> None:
        with torch.device("cuda"):
            self.model = gpt.GPT(shape)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-5, fused=True)
        self._batches = cycle([batch.cuda() for batch in islice(gpt.batches(shape), 256)])

    def step_seconds(self, steps: int, mon: TrainerMon | None = None) -> float:
        torch.cuda.synchronize()
        started = time.perf_counter()
        for batch in islice(self._batches, steps):
            self.optimizer.zero_grad()
            with torch.autocast("cuda", torch.bfloat16):
                loss = gpt.loss_of(self.model, batch)
            loss.backward()
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
            self.optimizer.step()
        torch.cuda.synchronize()
        # A GPU that has work queued hides the writer, except after a turn's last step.
        if mon is not None:
            mon.flush()
        return (time.perf_counter() - started) / steps

    def monitored(self, config: dict[str, Any], untimed: int, steps: int, is_host_bound: bool) -> tuple[float, float]:
        """The seconds of a step, and the overhead that the monitor reported."""
        untimed = max(untimed, SETTLING_STEPS * ("max_overhead" in config))
        with tempfile.TemporaryDirectory() as folder:
            with TrainerMon(config, output_dir=folder, strict=True).monitor(self.model, self.optimizer) as mon:
                self.step_seconds(untimed, mon)
                spacings = open_run(folder).scalars("system/every/*")["value"].to_pylist()
                # Whole rounds, or the dearest steps could be left out.
                longest = int(max(spacings, default=1))
                steps = math.ceil(steps / longest) * longest
                seconds = self.step_seconds(steps, mon if is_host_bound else None)
            run = open_run(folder)
            assert len(run.scalars("overview/step_seconds")) == mon.step and len(run.stats("grad")) > 0
            assert not any("Triton" in note for note in run.notes()["message"].to_pylist()), run.notes()
            return seconds, float(np.mean(run.scalars("overview/monitor_overhead")["value"].to_numpy()[-steps:]))

    def under_peer(self) -> float:
        with tempfile.TemporaryDirectory() as folder:
            attach_peer(self.model, self.optimizer, Path(folder, "config.json"))
            self.step_seconds(1)
            seconds = self.step_seconds(2)
            assert any(Path(folder).rglob("actv_grad*.csv"))
        return seconds


def report_steps(arguments: argparse.Namespace) -> None:
    columns = "workload", "arm", "median (quartiles)", "the monitor's own figure", "plain step", "target"
    heading("Step time added", *columns)
    for workload in arguments.workloads:
        training, (untimed, steps) = Training(SHAPES[workload]), TURNS[workload]
        training.step_seconds(5)
        plain = training.step_seconds(steps)
        for label, config in ARMS.items():
            added, reported = [], []
            for _ in range(arguments.rounds):
                seconds, own = training.monitored(config, untimed, steps, workload == "launch")
                before, plain = plain, training.step_seconds(steps)
                added.append(2 * seconds / (before + plain) - 1)
                reported.append(own)
            outcome = verdict(np.median(added), TARGETS.get((workload, label)), "+.0%")
            row(
                workload, label, spread(added, "+.1%"), f"{np.median(reported):+.1%}", f"{1000 * plain:.0f} ms", outcome
            )
        if arguments.peer:
            del training
            gc.collect()
            torch.cuda.empty_cache()
            # msprobe cannot be taken off again.
            in_own_process(report_peer, workload, start_method="spawn")


def report_peer(workload: str) -> None:
    training = Training(SHAPES[workload])
    training.step_seconds(5)
    plain = training.step_seconds(TURNS[workload][1])
    # msprobe inspects the stack in each hook, which the frames that have started this process would slow down.
    with ThreadPoolExecutor(1) as pool:
        seconds = pool.submit(training.under_peer).result()
    row(workload, "msprobe", f"{seconds / plain - 1:+.0%}", "", f"{1000 * plain:.0f} ms", "")


def main() -> None:
    parts = {"kernel": report_kernel, "steps": report_steps, "estimates": estimates.report_cuda}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=list(parts), default=list(parts))
    parser.add_argument("--peer", type=Path, help="the folder that msprobe is installed in (default: leave it out)")
    parser.add_argument("--workloads", nargs="+", choices=list(SHAPES), default=list(SHAPES), help="1B needs 60 GB")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no CUDA device")
    if arguments.peer:
        sys.path.append(str(arguments.peer.absolute()))
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for name in arguments.parts:
        parts[name](arguments)


if __name__ == "__main__":
    main()
