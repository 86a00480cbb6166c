"""What the monitor adds to one collective, and to a step under DDP and FSDP2."""

import argparse
import logging
import tempfile
import time
import timeit
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from benchmarks.arm import start
from benchmarks.overhead import COLUMNS, STEADY_MALLOC, summarise, swapping, take_turns
from benchmarks.tables import heading, row, spread, verdict
from monitor import TrainerMon, open_run
from monitor.torch_private.dispatch import intercepted

CALLS, STEPS, CALL_PAIRS, STACK_DEPTH = 1000, 5, 31, 40
#: Half of them, and the warm-up, are within a monitor's first 100 steps.
STEP_PAIRS = 190
#: The options, whether the call is asynchronous, and the target in microseconds.
CASES: dict[str, tuple[dict[str, Any], bool, float | None]] = {
    "synchronous": ({"log_only": True}, False, 30),
    "asynchronous, then `wait()`": ({"log_only": True}, True, 30),
    f"with a `skip` regex, {STACK_DEPTH} frames deep": ({"log_only": True, "skip": ["nothing"]}, False, None),
    "with the statistics of its 16 values": ({}, False, None),
}


def nested(depth: int, function: Callable[[], None]) -> None:
    return nested(depth - 1, function) if depth else function()


def microseconds_a_call(options: dict[str, Any] | bool, is_async: bool) -> np.ndarray:
    """In the call, and then until it is on disk. Without options, the monitor leaves collectives alone."""
    model, tensor = torch.nn.Linear(1, 1), torch.ones(16)
    optimizer = torch.optim.SGD(model.parameters())

    def communicate() -> None:
        for _ in range(CALLS):
            if handle := dist.all_reduce(tensor, async_op=is_async):
                handle.wait()

    with tempfile.TemporaryDirectory() as folder, TrainerMon(output_dir=folder, collectives=options) as mon:
        mon.monitor(model, optimizer)
        times = []
        for _ in range(STEPS):
            started = time.perf_counter()
            nested(STACK_DEPTH, communicate)
            called = time.perf_counter()
            optimizer.step()
            mon.flush()
            times.append((called - started, time.perf_counter() - called))
        assert sum(open_run(folder).collectives(steps=1)["observed"].to_pylist()) == (0 if options is False else CALLS)
    return 1e6 * np.median(times, axis=0) / CALLS


def bare_kernel() -> list[float]:
    """The share of torch's own conversions between C++ and Python."""

    def microseconds() -> float:
        return 1e6 * timeit.timeit(partial(dist.all_reduce, torch.ones(16)), number=CALLS) / CALLS

    added = []
    for _ in range(CALL_PAIRS):
        with intercepted("c10d::allreduce_", lambda _, run, below: lambda keys, *args: run(below(keys), *args)):
            with_kernel = microseconds()
        added.append(with_kernel - microseconds())
    return added


def report_calls(arguments: argparse.Namespace) -> None:
    """On a backend that does nothing, as the spread of a real one is larger than what is measured."""
    heading(
        "Microseconds added to an `all_reduce`",
        "call",
        "in the call: median (quartiles)",
        "later, to write it",
        "plain call",
        "target",
    )
    logging.getLogger("trainermon").setLevel(logging.ERROR)  # `log_only` lists the site for each new monitor
    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=1)
    for label, (options, is_async, target) in CASES.items():
        pairs = np.array(
            [[microseconds_a_call(each, is_async) for each in (options, False)] for _ in range(CALL_PAIRS)]
        )
        in_call, in_writer = (pairs[:, 0] - pairs[:, 1]).T
        cells = spread(in_call, ".1f"), f"{np.median(in_writer):.1f}", f"{np.median(pairs[:, 1, 0]):.1f}"
        row(label, *cells, verdict(np.median(in_call), target, ".0f"))
    row("for comparison: a Python kernel that only passes the call on", spread(bare_kernel(), ".1f"), "", "", "")
    dist.destroy_process_group()


def report_steps(arguments: argparse.Namespace) -> None:
    heading("Step time added on 2 ranks, within the first 100 steps", *COLUMNS)
    for strategy in ("DDP", "FSDP2"):
        with ExitStack() as stack:
            jobs = [stack.enter_context(start("compute", "default", STEADY_MALLOC, strategy)) for _ in range(2)]
            halves = []
            for arms in swapping(jobs):
                take_turns(arms, 1, 3)
                halves.append(take_turns(arms, 1, STEP_PAIRS // 2))
            summarise("compute", f"default, {strategy}", *np.concatenate(halves).T, 0.06)
            if arguments.peer:
                peer = stack.enter_context(start("compute", "msprobe", STEADY_MALLOC, strategy))
                peer.ask("attach")
                peer.ask("train", 2)
                summarise("compute", f"msprobe, {strategy}", *take_turns([peer, jobs[0]], 1, 4).T)
                peer.ask("check")
