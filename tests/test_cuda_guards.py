"""What guards a CUDA job, as far as a CPU can show it. test_gpu.py has the real cases."""

import gc
import json
import os
import weakref
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard

from monitor import TrainerMon
from monitor.collectives.in_flight import _is_reduced
from monitor.config import Config
from monitor.kernels import clock, streams
from monitor.kernels.forks import kept_in_children
from monitor.loop import Target
from monitor.notes import Notes
from monitor.recording import Recorder, Rows
from monitor.recording.measurements import InTransit
from monitor.store import layout
from monitor.torch_private import distributed
from tests.harness import data, mlp, sgd, train
from tests.ranks import on_ranks


@pytest.fixture
def with_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_an_event_is_freed_in_its_own_process_and_never_in_a_forked_child(monkeypatch):
    freed = []

    class Event:
        __slots__ = ("cycle",)  # it takes no weak reference, which would crash torch 2.11

        def __init__(self, **_):
            self.cycle = self

        def record(self, stream):
            pass

        def __del__(self):
            freed.append(os.getpid())

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: None)
    event = clock.mark(0)
    child = os.fork()
    del event
    gc.collect()
    if not child:
        os._exit(len(freed))
    assert (os.waitpid(child, 0)[1], freed) == (0, [os.getpid()])


def test_inductors_warm_up_of_a_graph_counts_as_capturing(with_cuda):
    from torch._inductor.cudagraph_trees import CUDAWarmupNode

    def first_thing_that_it_does():
        raise InterruptedError(streams.is_capturing())

    with pytest.raises(InterruptedError, match="True"):
        CUDAWarmupNode.run(SimpleNamespace(has_run=False, path_live_weakrefs=first_thing_that_it_does), [])
    assert not streams.is_capturing()


def test_a_hooks_handle_is_not_asked_during_a_capture(with_cuda, monkeypatch):
    asked = []
    flight = SimpleNamespace(is_reducer=False, is_scripts=False, is_comm_hooks=False, outputs=[])
    flight.strong_handle = SimpleNamespace(is_completed=lambda: asked.append(True))
    _is_reduced(flight)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    _is_reduced(flight)
    assert asked == [True]


@pytest.mark.parametrize(("device", "is_comm_hooks"), [("cpu", False), ("meta", True), ("meta", False)])
def test_a_devices_future_is_trusted_only_if_ddp_has_waited_for_it(device, is_comm_hooks):
    (future := torch.futures.Future()).set_result(None)
    handle, outputs = SimpleNamespace(is_completed=bool, get_future=lambda: future), [torch.ones(1, device=device)]
    origin = {"is_reducer": False, "is_scripts": True, "is_comm_hooks": is_comm_hooks}
    flight = SimpleNamespace(strong_handle=handle, outputs=outputs, **origin)
    assert _is_reduced(flight) == (device == "cpu" or is_comm_hooks)


def ask_in_both_kinds_of_hook(rank):
    answers = {}

    def ask(kind, bucket=None):
        answers[kind] = distributed.is_in_comm_hook()

    def comm_hook(state, bucket):
        ask("DDP's")
        return allreduce_hook(state, bucket)

    model = torch.nn.parallel.DistributedDataParallel(mlp())
    model.register_comm_hook(None, comm_hook)
    model.module[0].weight.register_post_accumulate_grad_hook(lambda _: ask("the script's"))
    model(data(0)).sum().backward()
    return answers


def test_ddps_communication_hook_is_told_from_the_scripts_own():
    assert on_ranks(1, ask_in_both_kinds_of_hook) == [{"DDP's": True, "the script's": False}]


def find_device_under_offloading(rank):
    model = fully_shard(mlp(), offload_policy=CPUOffloadPolicy(pin_memory=False))
    for parameter in model._get_fsdp_state()._fsdp_param_group.fsdp_params:
        parameter.device = torch.device("cuda", 3)
    target = Target({"": model}, {}, Recorder(Config(), Notes(), 0, print))
    target.refresh()
    torch.cuda.is_initialized = lambda: True
    return target.cuda_device, {each.device.type for each in model.parameters()}


def test_an_offloaded_models_device_is_where_fsdp_gathers_it():
    assert on_ranks(1, find_device_under_offloading) == [(3, {"cpu"})]


def exchange(rank):
    def loss_of(model, step):
        (dist.recv if rank else dist.send)(batch := data(step), 1 - rank)
        return model(batch).sum()

    with TrainerMon(output_dir="run", strict=True).monitor(model := mlp(), optimizer := sgd(model, 1e-3)):
        train(model, optimizer, 4, loss_of)
    return json.loads((layout.rank_folder(Path("run"), rank) / layout.HEARTBEAT_FILE).read_text())["messages"]


def test_heartbeats_count_what_each_peer_was_sent():
    assert on_ranks(2, exchange) == [{"send 1": 4}, {"recv 0": 4}]


def test_a_fault_of_the_device_is_told_once_as_such_frees_nothing_and_leaves_a_gap(record, said, monkeypatch):
    def fail(*_):
        raise RuntimeError("CUDA error: device-side assert triggered\nCompile with `TORCH_USE_CUDA_DSA`")

    recording = record(model := mlp(), optimizer := sgd(model), strict=False)
    train(model, optimizer, 3)
    recording.mon.flush()
    on_device = weakref.ref(held := kept_in_children(torch.zeros(1)))
    monkeypatch.setattr(InTransit, "wait", fail)
    monkeypatch.setattr(Rows, "measure_many", fail)
    train(model, optimizer, 2)
    del held
    assert on_device() is not None
    assert [gap[0] for gap in recording.run.find_gaps()] == [(3, 4, "the GPU had failed")]
    assert [each.partition(",")[0] for each in said()] == [
        "trainermon: the GPU has failed (device-side assert triggered)"
    ]
