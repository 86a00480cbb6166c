"""How near `estimate_memory` comes to real peaks, and what it takes to estimate a 70B model."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from itertools import product
from pathlib import Path

from benchmarks.footprints import MODELS, OPTIMIZERS, Case, real_cuda_peak, real_peak
from benchmarks.tables import heading, row, verdict
from monitor import estimate_memory
from monitor.sizes import size_in_words

LLAMA_70B = {
    "model_type": "llama",
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
}
LARGE_PLANS = {
    "FSDP2 over 512": "--data-parallel 512 --zero 3",
    "FSDP2 over 64, tensor parallelism over 8": "--data-parallel 64 --zero 3 --tensor-parallel 8",
    "ZeRO 1 over 8, tensor parallelism over 8, 8 stages of 1F1B": (
        "--data-parallel 8 --zero 1 --tensor-parallel 8 --pipeline-parallel 8 --micro-batches 32"
    ),
}
SWITCHES = {"plain": (False, False), "autocast": (True, False), "checkpointing": (False, True), "both": (True, True)}


def report(arguments: argparse.Namespace) -> None:
    report_large()
    report_models(real_peak)
    report_plans()


def report_cuda(arguments: argparse.Namespace) -> None:
    report_models(real_cuda_peak, batch=64, device="cuda")


def report_models(measure: Callable[..., int], **options: object) -> None:
    heading("The real peak, and the estimate's error", "model", "optimizer", *SWITCHES)
    for model, optimizer in product(MODELS, OPTIMIZERS):
        cells = []
        for switches in SWITCHES.values():
            case = Case(model, optimizer, *switches, **options)
            real = measure(case.build, case.train_step)
            error = estimate_memory(case.build, case.train_step).peak_bytes / real - 1
            cells.append(f"{size_in_words(real)}, {error:+.2%}")
        row(model, optimizer, *cells)


def report_plans() -> None:
    from benchmarks.planned import CASE, PLANS, errors_by_stage, peak_of_rank
    from tests.ranks import on_ranks

    heading("Against real gloo ranks", "plan", "ranks", "real peak", "error of each stage")
    for name, plan in PLANS.items():
        peaks = on_ranks(plan.devices, peak_of_rank, plan)
        errors = errors_by_stage(estimate_memory(CASE.build, CASE.train_step, plan), peaks)
        row(name, plan.devices, size_in_words(max(peaks)), ", ".join(f"{each:+.1%}" for each in errors))


def report_large() -> None:
    heading("`trainermon memory` on a 70B Llama, from start to exit", "plan", "estimate", "seconds", "MB", "targets")
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_70B))
        command = [sys.executable, "-m", "monitor", "memory", folder, "--json", "--checkpointing"]
        for name, flags in LARGE_PLANS.items():
            started = time.perf_counter()
            process = subprocess.Popen([*command, "--sequence-length", "8192", *flags.split()], stdout=subprocess.PIPE)
            peak = json.load(process.stdout)["peak_bytes"]
            megabytes = os.wait4(process.pid, 0)[2].ru_maxrss * 1024 / 1e6
            seconds = time.perf_counter() - started
            targets = f"{verdict(seconds, 60, '')}; {verdict(megabytes, 2000, ',')}"
            row(name, size_in_words(peak), f"{seconds:.0f}", f"{megabytes:,.0f}", targets)
