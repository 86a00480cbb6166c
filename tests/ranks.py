"""Runs a function on several real processes that are joined by gloo, or by NCCL."""

import ctypes
import gc
import logging
import multiprocessing
import os
import pickle
import sys
import tempfile
import time
import traceback
from contextlib import contextmanager
from multiprocessing import forkserver
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

# Each rank is forked from a process that has imported these, which saves seconds for each.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "benchmarks.healthy",
        "monitor.demo.trial",
        "monitor.trainer",
        "tests.harness",
        "torch.distributed.fsdp",
        "torch.distributed.optim",
        "torch.distributed.pipelining",
        "torch.distributed.tensor.parallel",
        "tests.frozen_imports",
    ]
)


def start_fork_server():
    """It finds `tests` only in its working folder, and skips in silence what it cannot import."""
    # Otherwise an import that asks whether there is a GPU starts CUDA there, and no forked rank can use it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    before = Path.cwd()
    os.chdir(Path(__file__).parent.parent)
    forkserver.ensure_running()
    os.chdir(before)
    # While it imports, a monitor in this process would see a child that grows.
    (process := _CONTEXT.Process()).start()
    process.join()


#: On a rank: what the monitor has said there.
SAID = []


class _Keeper(logging.Handler):
    def emit(self, record):
        SAID.append(record.getMessage())


@contextmanager
def _running(target, arguments):
    processes = [_CONTEXT.Process(target=target, args=each) for each in arguments]
    for process in processes:
        process.start()
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.join()


def _take_a_gpu(rank, ranks):
    """NCCL refuses two ranks on one GPU of a host, so each is a host of its own, and they talk over loopback."""
    if ranks > torch.cuda.device_count():
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_IB_DISABLE="1")
    os.environ["NCCL_SOCKET_IFNAME"] = "lo"
    torch.cuda.set_device(rank % torch.cuda.device_count())


def _rank_main(rank, ranks, folder, cwd, joins, backend, function, args):
    os.chdir(cwd)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    torch.manual_seed(0)
    logging.getLogger("trainermon").addHandler(_Keeper())

    def join():
        if backend == "nccl":
            _take_a_gpu(rank, ranks)
        dist.init_process_group(backend, init_method=Path(folder, "store").as_uri(), rank=rank, world_size=ranks)

    try:
        assert gc.get_freeze_count(), "the fork server has not preloaded tests.frozen_imports"
        if joins:
            join()
        outcome = True, function(rank, *args) if joins else function(rank, join, *args)
    except BaseException:
        outcome = False, traceback.format_exc()
    Path(folder, str(rank)).write_bytes(pickle.dumps(outcome))
    if outcome[0]:
        # Not a barrier, which a monitor that is still attached would record.
        while not all(Path(folder, str(other)).exists() for other in range(ranks)):
            time.sleep(0.01)
    os._exit(0 if outcome[0] else 1)


def on_ranks(ranks, function, *args, joins=True, backend="gloo", seconds=240, cwd=None):
    """Returns what `function(rank, *args)` returns on each. Without `joins`, it also gets the function that does."""
    with tempfile.TemporaryDirectory() as folder:
        arguments = [(rank, ranks, folder, cwd or Path.cwd(), joins, backend, function, args) for rank in range(ranks)]
        with _running(_rank_main, arguments) as processes:
            deadline = time.monotonic() + seconds
            while (alive := [each for each in processes if each.is_alive()]) and not any(
                each.exitcode for each in processes
            ):
                assert wait([each.sentinel for each in alive], deadline - time.monotonic()), "the ranks hang"
        paths = [Path(folder, str(rank)) for rank in range(ranks)]
        outcomes = [pickle.loads(path.read_bytes()) if path.exists() else (False, "no result") for path in paths]
    failures = [f"rank {rank}: {result}" for rank, (is_fine, result) in enumerate(outcomes) if not is_fine]
    assert not failures, "\n".join(failures)
    return [result for _, result in outcomes]


def _script_main(path, cwd, environment):
    os.chdir(cwd)
    os.environ.update(environment)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    sys.argv = [path]
    # These are the interpreter's own, so a traceback, the exit handlers and the status are as for `python path`.
    has_raised = ctypes.pythonapi.PyRun_SimpleString(
        f"import runpy; runpy.run_path({path!r}, None, '__main__')".encode()
    )
    ctypes.pythonapi.Py_Exit(abs(has_raised))


def script_on_ranks(ranks, path, port):
    """A context with the processes that run a script, as a launcher that leaves them alone would start them."""
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "WORLD_SIZE": str(ranks),
        "GLOO_SOCKET_IFNAME": "lo",
    }
    return _running(_script_main, [(path, Path.cwd(), shared | {"RANK": str(rank)}) for rank in range(ranks)])


def statuses(processes):
    for process in processes:
        process.join(120)
        assert process.exitcode is not None, "the ranks hang"
    return [process.exitcode for process in processes]


def reduce_flat(parameters, copies_back=True):
    """Averages copies of the gradients in one buffer, as StyleGAN's and CleanRL's loops do."""
    gradients = [each.grad for each in parameters]
    dist.all_reduce(flat := torch.cat([each.flatten() for each in gradients]))
    for gradient, part in zip(gradients, flat.split([each.numel() for each in gradients]), strict=True):
        if copies_back:
            gradient.copy_(part.view_as(gradient) / dist.get_world_size())
