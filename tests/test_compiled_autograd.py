"""Compiled autograd traces every hook on the graph, so the monitor takes its own off first."""

import pytest
import torch
from torch import nn
from torch._dynamo import compiled_autograd
from torch._dynamo.testing import CompileCounterWithBackend

from monitor import TrainerMon, open_run
from tests.harness import Function, assert_same_weights, data, mlp, sgd, train
from tests.oracle import assert_row
from tests.ranks import SAID, on_ranks
from tests.test_compile import fresh_compiler  # noqa: F401

pytestmark = pytest.mark.slow


def with_every_kind_of_hook():
    """A plain output, a view, a node's second output and a leaf."""
    halves = Function(lambda _, x: torch.var_mean(x, 0))
    table = Function(lambda self: self.values, values=nn.Parameter(torch.ones(3)))

    def forward(self, x):
        return self.halves(self.row(self.mlp(x)))[1] * self.table()

    return Function(forward, mlp=mlp(), row=Function(lambda _, x: x[1:]), halves=halves, table=table)


def train_compiled(model, optimizer, steps=3, **options):
    torch.compiler.reset()
    counter = CompileCounterWithBackend("eager")
    for step in range(steps):
        optimizer.zero_grad()
        loss = model(data(step)).square().sum()
        with compiled_autograd._enable(torch.compile(backend=counter, **options)):
            loss.backward()
        optimizer.step()
    return counter.frame_count, counter.op_count


def test_backward_stays_one_graph_and_the_parameters_are_recorded(record, said):
    twin, model = with_every_kind_of_hook(), with_every_kind_of_hook()
    plain = train_compiled(twin, sgd(twin, 1e-3), fullgraph=True)
    recording = record(model, optimizer := sgd(model, 1e-3))
    assert train_compiled(model, optimizer, fullgraph=True) == plain
    assert_same_weights(model, twin)
    train(model, optimizer, 1)
    assert (recording.steps("activation"), recording.steps("activation_grad")) == ([0, 1, 2, 3], [3])
    assert_row(recording.rows()[2, "grad", "mlp.0.weight"], twin.mlp[0].weight.grad)
    assert ["under compiled autograd" in each for each in said()] == [True]


def test_a_config_that_hooks_no_gradient_gets_no_note(record, said):
    record(model := mlp(), optimizer := sgd(model, 1e-3), activations={"gradients": False})
    train_compiled(model, optimizer, fullgraph=True)
    assert said() == []


def test_the_tap_leaves_the_gradients_out(record, said):
    recording = record(model := mlp(), optimizer := sgd(model, 1e-3), activations={"compiled": True})
    with torch._dynamo.config.patch(compiled_autograd=True):
        forward_and_backward = torch.compile(lambda x: model(x).sum().backward())
        for step in range(2):
            forward_and_backward(data(step))
            optimizer.step()
            optimizer.zero_grad()
    assert (recording.steps("activation"), recording.steps("activation_grad")) == ([0, 1], [])
    assert ["under compiled autograd" in each for each in said()] == [True]


def train_on_a_rank(rank):
    twin, model = mlp(), mlp()
    plain = train_compiled(twin, sgd(twin, 1e-3), fullgraph=True)
    with TrainerMon(output_dir="run", preset="light", strict=True).monitor(model, optimizer := sgd(model, 1e-3)):
        assert train_compiled(model, optimizer, fullgraph=True) == plain
    return SAID


def test_a_rank_of_several_leaves_its_own_gradients_out():
    assert all("under compiled autograd" in said[0] for said in on_ranks(2, train_on_a_rank))
    assert open_run("run").stats("grad*")["kind"].unique().to_pylist() == ["grad"]
