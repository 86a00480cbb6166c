"""With `activations.compiled`, a compiled model gives the rows that it gives in eager mode."""

import copy
import dataclasses
import gc
import io
import math
from collections import namedtuple

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

from tests.harness import Function, assert_same_weights, data, mlp, sgd, train
from tests.oracle import Oracle
from tests.test_compile import as_function, block_by_block, fresh_compiler, in_place, wrap  # noqa: F401

pytestmark = pytest.mark.slow

TAP = {"compiled": True}
KINDS = ["input", "activation", "activation_grad"]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.act = nn.Linear(6, 6), nn.Tanh()

    def forward(self, x):
        return x + self.act(self.up(x))


class Net(nn.Module):
    def __init__(self, blocks=2):
        torch.manual_seed(0)
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(blocks))
        self.head = nn.Linear(6, 3)

    def forward(self, x):
        for block in self.blocks:
            x = self.run(block, x)
        return self.head(x)

    def run(self, block, x):
        return block(x)


def blocks_in_place(model, **options):
    for block in model.blocks:
        block.compile(fullgraph=True, **options)
    return model


def loss_of(model, step):
    return model(data(step, 2, 5, 6)).square().mean()


def expected(twin, steps=2, loss_of=loss_of, keep=lambda step, kind, name: True, **options):
    oracle = Oracle(twin, sgd(twin), **options).train(steps, loss_of)
    oracle.values = {key: parts for key, parts in oracle.values.items() if keep(*key)}
    return oracle


@pytest.mark.parametrize(
    ("style", "backend", "is_late"),
    [
        (wrap, "eager", False),
        (wrap, "inductor", True),
        (in_place, "aot_eager", False),
        (in_place, "eager", True),
        (as_function, "aot_eager", True),
        (as_function, "eager", False),
        (block_by_block, "aot_eager", False),
        (blocks_in_place, "aot_eager", True),
    ],
)
def test_rows_are_those_of_eager_mode_from_one_graph(record, said, style, backend, is_late):
    blocks = 12 if style in (block_by_block, blocks_in_place) else 2
    oracle = expected(twin := Net(blocks), 5, keep=lambda step, kind, name: step % 2 == 0)
    optimizer, counter = sgd(model := Net(blocks)), CompileCounterWithBackend(backend)
    recording = None if is_late else record(model, optimizer, activations=TAP, every=2)
    compiled = style(model, backend=counter)
    if is_late:
        loss_of(compiled, 0)
        counter.frame_count = 0
        recording = record(compiled if style is wrap else model, optimizer, activations=TAP, every=2)
    train(compiled, optimizer, 5, loss_of)
    # The first block's input needs no gradient, which makes a second graph also without the monitor.
    assert counter.frame_count == (2 if blocks == 12 else 1)
    oracle.assert_matches(recording.rows(), KINDS)
    assert recording.names("activation") == [
        name for step, kind, name in oracle.values if (step, kind) == (0, KINDS[1])
    ]
    assert not said()
    if backend != "inductor":
        assert all(map(torch.equal, model.parameters(), twin.parameters()))


def test_a_module_of_torchs_own_is_counted_once_beside_its_wrapper(record):
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(6, 4), nn.ReLU(inplace=True), nn.Identity(), nn.Linear(4, 2))

    compiled = wrap(build(), backend="aot_eager", dynamic=True)
    recording = record(compiled, optimizer := sgd(compiled), activations=TAP)
    train(compiled, optimizer, 2, loss_of)
    expected(build()).assert_matches(recording.rows(), KINDS)


def test_targets_choose_rows_and_the_blocks_still_share_a_graph(record):
    def keep(step, kind, name):
        return kind == "input" or (kind == "activation" and name in ("blocks.1", "blocks.1.up", "blocks.3.up"))

    model, counter = Net(4), CompileCounterWithBackend("eager")
    choice = {"targets": ["blocks.1", "blocks.3.*"], "exclude": ["*.act"]}
    recording = record(model, optimizer := sgd(model), activations=TAP | {"gradients": False}, **choice)
    train(blocks_in_place(model, backend=counter), optimizer, 2, loss_of)
    expected(Net(4), keep=keep).assert_matches(recording.rows(), KINDS)
    assert counter.frame_count == 2


def test_inputs_are_recorded_on_request(record):
    recording = record(model := Net(), optimizer := sgd(model), activations=TAP, inputs=True)
    train(wrap(model, backend="aot_eager"), optimizer, 2, loss_of)
    expected(Net(), inputs=True).assert_matches(recording.rows(), [*KINDS, "input_grad"])


@pytest.mark.parametrize("style", [wrap, as_function])
def test_gradients_are_unscaled_evaluation_is_left_out_and_a_frozen_part_counts(record, style):
    def forward(self, x):
        with torch.no_grad():
            x = self.frozen(x)
        return self.net(x)

    def build():
        return Function(forward, net=Net(1), frozen=Block())

    model, scaler = build(), torch.amp.GradScaler("cpu", init_scale=1024)
    recording = record(model, optimizer := sgd(model), activations=TAP)
    compiled = style(model, backend="aot_eager")
    for step in range(2):
        optimizer.zero_grad()
        with torch.no_grad():
            loss_of(compiled, 7)
        loss_of(compiled.eval() if style is wrap else (model.eval(), compiled)[1], 8)
        # The second step trains in eval mode.
        model.train(step == 0)
        scaler.scale(loss_of(compiled, step)).backward()
        scaler.step(optimizer)
        scaler.update()
    expected(build()).assert_matches(recording.rows(), KINDS)


@pytest.mark.parametrize(
    ("style", "backend", "is_reentrant"),
    [
        (wrap, "eager", False),
        (wrap, "aot_eager", True),
        (wrap, "inductor", False),
        (blocks_in_place, "aot_eager", False),
        (blocks_in_place, "aot_eager", True),
    ],
)
def test_checkpointed_blocks_count_once(record, style, backend, is_reentrant):
    class Checkpointed(Net):
        def run(self, block, x):
            return checkpoint(block, x, use_reentrant=is_reentrant)

    def loss_of(model, step):
        return model(data(step).requires_grad_()).square().mean()

    recording = record(model := Checkpointed(), optimizer := sgd(model), activations=TAP)
    train(style(model, backend=backend), optimizer, 2, loss_of)
    expected(Net(), loss_of=loss_of).assert_matches(recording.rows(), KINDS)


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
def test_several_outputs_keywords_and_a_modules_own_hook(record, backend):
    def forward(self, x, *, extra, files):
        first, (second, _) = self.pair(x)
        return self.named(first * second + extra["shift"] + self.table())["sum"]

    def build():
        torch.manual_seed(0)
        pair = Function(lambda self, x: (self.fc(x), [x.cos(), None]), fc=nn.Linear(6, 6))
        pair.fc.register_forward_hook(lambda module, args, output: output * 2)
        table = Function(lambda self: self.weight, weight=nn.Parameter(data(9, 6)))
        return Function(forward, pair=pair, table=table, named=Function(lambda _, x: {"sum": x + 1, "no": x > 0}))

    def loss_of(model, step):
        return model(data(step), extra={"shift": data(5, 6), "step": step}, files=[f"{step}.png"] * step).sum()

    def count_graphs(model, optimizer):
        torch.compiler.reset()
        counter = CompileCounterWithBackend(backend)
        train(torch.compile(lambda *a, **k: model(*a, **k), backend=counter, fullgraph=True), optimizer, 3, loss_of)
        return counter.frame_count

    plain = count_graphs(model := build(), sgd(model))
    recording = record(model := build(), optimizer := sgd(model), activations=TAP)
    assert count_graphs(model, optimizer) == plain
    rows, oracle = recording.rows(), expected(build(), 3, loss_of)
    # The oracle's hooks pile up on a leaf.
    for step in range(3):
        oracle.values[step, "activation_grad", "table"] = oracle.values[step, "grad", "table.weight"]
    oracle.assert_matches(rows, KINDS)


def test_fields_name_the_outputs_and_a_module_may_register_buffers_as_it_runs(record):
    Pair = namedtuple("Pair", "low high")
    Result = dataclasses.make_dataclass("Result", ["pair", "total"])

    def forward(self, x):
        self.register_buffer("cache", x + 1, persistent=False)
        return Result(Pair(y := self.fc(x), y + 1), y.sum())

    model = Function(lambda self, x: self.inner(x).total, inner=Function(forward, fc=nn.Linear(6, 2)))
    recording = record(model, optimizer := sgd(model), activations=TAP)
    train(torch.compile(model, backend="eager"), optimizer, 1, loss_of)
    assert recording.names("activation") == ["inner.fc", "inner:pair.low", "inner:pair.high", "inner:total", "(root)"]
    assert "inner.cache" not in model.state_dict()


class BadForward(nn.Tanh):
    def forward(self, x):
        return (x - 100).log()


class BadBackward(nn.Tanh):
    def forward(self, x):
        return (x * 0).sqrt()


class BadBlock(Block):
    def forward(self, x):
        return super().forward((x - 100).log())


@pytest.mark.parametrize(
    ("style", "backend", "name", "fault", "kind"),
    [
        (wrap, "inductor", "blocks.1.act", BadForward, "activation"),
        (as_function, "aot_eager", "blocks.1", BadBlock, "activation"),
        (blocks_in_place, "aot_eager", "blocks.1.act", BadBackward, "activation_grad"),
    ],
)
def test_diagnose_places_a_nan_inside_a_graph(record, style, backend, name, fault, kind):
    (model := Net(3)).set_submodule(name, fault())
    recording = record(model, optimizer := sgd(model), activations=TAP)
    train(style(model, backend=backend), optimizer, 2, loss_of)
    verdict = recording.run.diagnose()
    assert (verdict.rule, verdict.step, verdict.kind, verdict.name) == ("nonfinite", 0, kind, name)


@pytest.mark.parametrize("style", [wrap, as_function])
@pytest.mark.parametrize("fault", [BadForward, BadBackward])
def test_without_the_tap_a_nan_is_said_to_need_it(record, style, fault):
    (model := Net(3)).set_submodule("blocks.1.act", fault())
    compiled = style(model, backend="aot_eager")
    recording = record(compiled if isinstance(compiled, nn.Module) else model, optimizer := sgd(model))
    train(compiled, optimizer, 2, loss_of)
    verdict = recording.run.diagnose()
    assert "any module inside torch.compile" in verdict.message and "compiled: true" in verdict.advice


def test_a_trace_that_sees_only_the_whole_model_does_not_contradict_the_tap(record):
    (model := Net(3)).set_submodule("blocks.1.act", BadForward())
    recording = record(model, optimizer := sgd(model), activations=TAP, trace={"steps": 0})
    train(wrap(model, backend="aot_eager"), optimizer, 1, loss_of)
    assert recording.run.diagnose().message.startswith("blocks.1.act produced")
    assert "made by" not in recording.run.diagnose().message


def test_nothing_is_copied_with_the_model_and_close_takes_the_operator_out(record):
    graphs = []

    def backend(graph, inputs):
        graphs.append("_tap" in graph.code)
        return graph

    def saved():
        torch.save(model, buffer := io.BytesIO())
        return buffer.getvalue()

    model, call = Net(), nn.Module._call_impl
    before = saved()
    recording = record(model, optimizer := sgd(model), activations=TAP)
    assert saved() == before
    twin = copy.deepcopy(model)
    compiled = wrap(model, backend=backend)
    train(compiled, optimizer, 1, lambda _, step: loss_of(wrap(twin, backend=backend), 5) + loss_of(compiled, step))
    if hasattr(torch.jit, "script"):
        torch.jit.script(model.blocks[0])
    assert "trainermon" not in torch.export.export(model, (data(0),), strict=True).graph_module.code
    expected(Net(), 1).assert_matches(recording.rows(), KINDS)
    assert nn.Module._call_impl is call
    assert vars(model.head).keys() == vars(twin.head).keys()
    graphs.clear()
    loss_of(compiled, 0).backward()
    assert not any(graphs)
    again = record(model, optimizer, activations=TAP)
    train(compiled, optimizer, 1, loss_of)
    assert "blocks.1.act" in again.names("activation_grad")


def test_a_failure_in_the_operator_reaches_training_only_if_strict(record, said, monkeypatch):
    recording = record(model := mlp(), optimizer := sgd(model), activations=TAP, strict=False)
    compiled, twin = as_function(model, backend="aot_eager"), mlp()
    monkeypatch.setattr("monitor.recording.Rows.measure", lambda *args: 1 / 0)
    assert train(compiled, optimizer) == train(twin, sgd(twin))
    assert_same_weights(model, twin)
    assert sum("measuring inside torch.compile failed" in each for each in said()) == 1
    recording.mon.close()
    record(model, optimizer, activations=TAP)
    with pytest.raises(ZeroDivisionError):
        train(compiled, optimizer)
    monkeypatch.undo()


def test_where_no_operator_can_go_a_note_says_so(record, said):
    def forward(self, x):
        x = torch.cond(x.sum() > -math.inf, lambda x: self.branch(x), lambda x: -self.branch(x), (self.first(x),))
        return torch.vmap(self.mapped)(x)

    model = Function(forward, first=nn.Linear(6, 6), branch=nn.Linear(6, 6), mapped=nn.Linear(6, 2))
    recording = record(model, optimizer := sgd(model), activations=TAP)
    train(wrap(model, backend="aot_eager"), optimizer)
    assert recording.names("activation") == ["first", "(root)"]
    assert len(said()) == 2
    assert "inside cond" in said()[0]
    assert '"mapped"' in said()[1]


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_on_cuda_every_step_is_true_and_none_waits_for_the_device(record, mode):
    batches = [data(step, 2, 5, 6).cuda() for step in range(6)]

    def loss_of(model, step):
        return model(batches[step]).square().mean()

    oracle = expected(Net().cuda(), 6, loss_of)
    recording = record(model := Net().cuda(), optimizer := sgd(model), activations=TAP)
    compiled = wrap(model, mode=mode)
    try:
        for step in range(6):
            # Compiling waits for the device, and so does recording a CUDA graph in the next steps.
            torch.cuda.set_sync_debug_mode("error" if step > 3 else "default")
            optimizer.zero_grad()
            loss_of(compiled, step).backward()
            optimizer.step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    rows = recording.rows()
    assert {key for key in rows if key[1] in KINDS} == {key for key in oracle.values if key[1] in KINDS}
    for key, (values, *_) in oracle.values.items():
        if key[1] in KINDS:
            # Inductor's kernels round in their own way, which the extremes of a gradient show first.
            assert rows[key]["count"] == values.size, key
            assert rows[key]["norm"] == pytest.approx(math.hypot(*values), rel=1e-4), key


def test_the_eager_backend_keeps_no_activation_alive(record):
    def alive():
        gc.collect()
        return sum(type(each) is torch.Tensor and each.shape == (3, 7, 61) for each in gc.get_objects())

    model = nn.Sequential(nn.Linear(6, 61), nn.ReLU(), nn.Linear(61, 1))
    record(model, optimizer := torch.optim.SGD(model.parameters(), 0.1), activations={"compiled": True})
    (loss := torch.compile(model, backend="eager")(torch.ones(3, 7, 6)).sum()).backward()
    optimizer.step()
    assert loss.grad_fn is not None and not alive()
