"""What guards a CUDA job, as far as a CPU can show it. test_gpu.py has the real cases."""

import gc
import os
from types import SimpleNamespace

import pytest
import torch

from monitor.collectives.in_flight import _is_reduced
from monitor.kernels import clock, streams


@pytest.fixture
def with_cuda(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_an_event_is_freed_in_its_own_process_and_never_in_a_forked_child(monkeypatch):
    freed = []

    class Event:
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
    flight = SimpleNamespace(is_reducer=False, is_scripts=False)
    flight.strong_handle = SimpleNamespace(is_completed=lambda: asked.append(True))
    _is_reduced(flight)
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    _is_reduced(flight)
    assert asked == [True]
