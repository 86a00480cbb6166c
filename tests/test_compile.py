"""torch.compile makes the same graphs with the monitor as without."""

import warnings

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils import clip_grad_norm_

from monitor import TrainerMon
from monitor.demo import gpt
from tests.harness import TINY, Function, Recording, assert_same_weights, data, gpt_loss, mlp, sgd, train
from tests.oracle import Oracle, assert_row
from tests.ranks import on_ranks

pytestmark = pytest.mark.slow


def wrap(model, **options):
    return torch.compile(model, fullgraph=True, **options)


def in_place(model, **options):
    model.compile(fullgraph=True, **options)
    return model


def as_function(model, **options):
    return torch.compile(lambda ids: model(ids), fullgraph=True, **options)


def block_by_block(model, **options):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = torch.compile(block, fullgraph=True, **options)
    return model


def with_a_graph_break(model, **options):
    act = model.blocks[1].act
    act.forward = lambda x: (torch._dynamo.graph_break(), torch.nn.functional.gelu(x))[1]
    return torch.compile(model, **options)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    yield
    torch.compiler.reset()


@pytest.mark.parametrize("style", [wrap, in_place, as_function, block_by_block, with_a_graph_break])
def test_as_many_graphs_as_without_the_monitor_and_one_note(record, said, caplog, style):
    def run(attach):
        torch.compiler.reset()
        caplog.clear()
        counter = CompileCounterWithBackend("eager")
        model, optimizer = gpt.build(TINY)
        recording = record(model, optimizer, every=2) if attach == "first" else None
        compiled = style(model, backend=counter)
        if attach == "after_a_call":
            gpt_loss(compiled, 0)
        if attach in ("after_compile", "after_a_call"):
            recording = record(compiled if isinstance(compiled, torch.nn.Module) else model, optimizer, every=2)
        with warnings.catch_warnings():
            warnings.simplefilter("error", UserWarning)
            warnings.filterwarnings("ignore", "The .grad attribute")  # from inside torch.compile
            train(compiled, optimizer, 5, gpt_loss)
        return model, (counter.frame_count, counter.op_count), recording

    twin, optimizer = gpt.build(TINY)
    oracle = Oracle(twin, optimizer).train(5, gpt_loss)
    oracle.values = {key: parts for key, parts in oracle.values.items() if key[0] % 2 == 0}
    plain, graphs, _ = run(None)
    for attach in ("first", "after_compile", "after_a_call"):
        model, monitored_graphs, recording = run(attach)
        assert monitored_graphs == graphs, attach
        assert_same_weights(model, plain)
        rows = recording.rows()
        oracle.assert_matches(rows, kinds=["grad", "weight", "state"])
        seen = {key: row for key, row in rows.items() if key[1].startswith("activation")}
        for key, row in seen.items():
            assert row["count"] == sum(part.size for part in oracle.values[key]), (attach, key)
        assert "activations: {compiled: true}" in said()[0]
        if style in (wrap, in_place):
            assert (4, "activation_grad", "(root)") in seen, attach
        if style is block_by_block:
            assert (4, "activation_grad", "blocks.2") in seen, attach
        assert len(said()) == 1, (attach, said())
        assert "torch.compile" in said()[0]


def test_inductor_under_bf16_autocast_is_bit_identical(record):
    def run(is_monitored):
        torch.compiler.reset()
        optimizer = sgd(model := mlp())
        recording = record(model, optimizer) if is_monitored else None
        loss_of = torch.autocast("cpu", torch.bfloat16)(lambda model, step: model(data(step)).float().square().mean())
        train(torch.compile(model, fullgraph=True), optimizer, 3, loss_of)
        return model, recording

    (plain, _), (monitored, recording) = run(False), run(True)
    assert_same_weights(plain, monitored)
    assert recording.steps("grad") == [0, 1, 2]


def test_a_whole_compiled_training_step(record):
    def run(is_monitored):
        torch.compiler.reset()
        model, counter = mlp(), CompileCounterWithBackend("aot_eager")
        optimizer = torch.optim.AdamW(model.parameters())
        recording = record(model, optimizer) if is_monitored else None

        @torch.compile(backend=counter)
        def step(x):
            optimizer.zero_grad()
            loss = model(x).square().mean()
            loss.backward()
            norm = clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            return loss, norm

        results = [[value.item() for value in step(data(index))] for index in range(4)]
        return model, (counter.frame_count, counter.op_count), results, recording

    (plain, graphs, results, _), (model, monitored_graphs, _, recording) = run(False), run(True)
    assert monitored_graphs == graphs
    assert_same_weights(model, plain)
    assert list(recording.scalar("overview/loss").values()) == [loss for loss, _ in results]
    assert list(recording.scalar("overview/grad_norm").values()) == pytest.approx([norm for _, norm in results])


@pytest.mark.parametrize("is_scaled", [False, True])
def test_a_step_that_the_compiler_gives_up_on_gets_no_graph_at_the_monitors_code(record, is_scaled):
    """A graph break in a loop makes it skip the frame, and then try each function that the frame calls."""

    def run(is_monitored):
        torch.compiler.reset()
        model, counter = mlp(), CompileCounterWithBackend("eager")
        optimizer, scaler = sgd(model), torch.amp.GradScaler("cpu", enabled=is_scaled)
        recording = record(model, optimizer) if is_monitored else None

        @torch.compile(backend=counter)
        def step(batches):
            for batch in batches:
                scaler.scale(model(batch).square().mean()).backward()
            scaler.unscale_(optimizer)
            norm = clip_grad_norm_(model.parameters(), 0.01)
            torch.nn.utils.clip_grad_value_(model.parameters(), 0.001)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if recording:
                recording.mon.log(own_norm=norm)
            return norm

        norms = [step([data(index), data(index + 9)]).item() for index in range(3)]
        return (counter.frame_count, counter.op_count), norms, recording

    (graphs, norms, _), (monitored_graphs, monitored_norms, recording) = run(False), run(True)
    assert (monitored_graphs, monitored_norms) == (graphs, norms)
    assert list(recording.scalar("overview/own_norm").values()) == norms
    assert list(recording.scalar("overview/grad_norm").values()) == pytest.approx(norms)


def test_log_and_watch_inside_a_full_graph_break_nothing(record, said):
    def forward(self, x):
        y = self.fc(x)
        mon.watch("y", y)
        mon.log(mean=y.mean())
        return y

    model = Function(forward, fc=mlp())
    recording = record(model, optimizer := sgd(model), preset="light")
    mon = recording.mon
    train(torch.compile(model, fullgraph=True, backend="eager"), optimizer)
    assert recording.steps("grad") == [0, 1]
    assert said() == ["trainermon: log() and watch() record nothing inside torch.compile. Call them outside it."]


def test_closing_and_attaching_again_compile_nothing_also_with_dynamic_shapes(record):
    optimizer, counter = sgd(model := mlp()), CompileCounterWithBackend("eager")
    compiled = wrap(model, backend=counter, dynamic=True)
    for is_monitored in (True, True, False, True):
        recording = record(model, optimizer) if is_monitored else None
        train(compiled, optimizer, 2, lambda model, step: model(data(step, 4 + step, 6)).sum())
        assert recording is None or recording.steps("grad") == [0, 1]
    assert counter.frame_count == 1


def test_a_compiled_optimizer_step_is_one_graph_and_is_recorded(record):
    def loss_of(model, step):
        return model(data(step)).square().mean()

    oracle = Oracle(twin := mlp(), sgd(twin, momentum=0.9))
    optimizer, counter = sgd(model := mlp(), momentum=0.9), CompileCounterWithBackend("eager")
    twins_counter = CompileCounterWithBackend("eager")
    for step in range(3):
        oracle.optimizer.zero_grad()
        loss_of(twin, step).backward()
        oracle.keep_gradients()
        oracle.take_step(torch.compile(oracle.optimizer.step, backend=twins_counter))
    torch.compiler.reset()
    recording = record(model, optimizer)
    optimizer.step = torch.compile(optimizer.step, backend=counter)
    train(model, optimizer, 3, loss_of)
    assert (counter.frame_count, counter.op_count) == (twins_counter.frame_count, twins_counter.op_count)
    oracle.assert_matches(recording.rows())


def test_a_monitored_model_can_be_exported(record):
    record(model := mlp(), optimizer := sgd(model))
    train(model, optimizer, 1)
    assert torch.equal(torch.export.export(model, (data(0),), strict=True).module()(data(0)), model(data(0)))


def _compiled_ddp(rank):
    def build():
        """Each of the wide layers fills a bucket, so the compiler cuts the graph there."""
        torch.manual_seed(0)
        layers = nn.Sequential(nn.Linear(6, 600), nn.Tanh(), nn.Linear(600, 600), nn.Tanh(), nn.Linear(600, 600))
        # Under DDP, the compiler starts no graph in torch's own modules.
        return Function(lambda self, x: self.layers(x), layers=layers)

    def run(activations):
        torch.compiler.reset()
        optimizer, counter = sgd(model := build()), CompileCounterWithBackend("aot_eager")
        compiled = torch.compile(torch.nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), backend=counter)
        mon = activations and TrainerMon(strict=True, output_dir=f"run{len(activations)}", activations=activations)
        recording = mon and Recording(mon.monitor(compiled, optimizer))
        train(compiled, optimizer, 3)
        return model, (counter.frame_count, counter.op_count), recording and recording.rows(ranks=[rank])

    # Both ranks have the same batches, so their mean gradient is that of one process.
    oracle = Oracle(twin := build(), sgd(twin)).train(3, lambda model, step: model(data(step)).square().mean())
    (plain, graphs, _), (model, monitored_graphs, rows) = run(None), run({"enabled": True})
    assert monitored_graphs == graphs
    assert_same_weights(model, plain)
    oracle.assert_matches(rows, ["grad", "weight"])
    model, tapped_graphs, rows = run({"enabled": True, "compiled": True})
    assert tapped_graphs[0] == 1 < graphs[0]
    assert torch._dynamo.config.optimize_ddp is True
    assert_same_weights(model, plain)
    oracle.assert_matches(rows, ["input", "activation", "activation_grad", "grad", "weight"])


def test_compiled_ddp_keeps_its_graphs_and_has_a_whole_one_under_the_tap():
    on_ranks(2, _compiled_ddp)


def test_a_model_that_was_compiled_and_warmed_up_before_the_monitor_came_gets_the_note(record, said):
    compiled = torch.compile(model := mlp(), backend="eager")
    train(compiled, optimizer := sgd(model), 1)
    record(model, optimizer)
    train(compiled, optimizer)
    assert ["ran only inside torch.compile" in each for each in said()] == [True]


@pytest.mark.skipif(not hasattr(torch._dynamo.config, "trace_autograd_ops"), reason="this torch traces no backward")
@pytest.mark.parametrize("is_backward_inside", [False, True])
def test_clipping_that_hides_the_gradient_is_said(record, said, is_backward_inside):
    recording = record(model := mlp(), optimizer := sgd(model), preset="light")
    parameters = list(model.parameters())

    def backward(x):
        model(x).sum().backward()

    @torch.compile(backend="aot_eager", fullgraph=True)
    def clip(x):
        if is_backward_inside:
            backward(x)
        return clip_grad_norm_(parameters, 0.01)

    with torch._dynamo.config.patch(trace_autograd_ops=True):
        if not is_backward_inside:
            backward(data(0))
        norm = clip(data(0)).item()
    optimizer.step()
    assert recording.scalar("overview/grad_norm")[0] == pytest.approx(0.01 if is_backward_inside else norm, rel=1e-4)
    assert any("after clipping" in each for each in said()) == is_backward_inside


@pytest.mark.parametrize("mode", ["real", "fake", "symbolic"])
def test_tracing_with_make_fx_is_no_training(record, said, mode):
    recording = record(model := mlp(), optimizer := sgd(model))

    def gradients_of(parameters, x):
        return torch.autograd.grad(torch.func.functional_call(model, parameters, x).sum(), [*parameters.values()])

    graph = make_fx(gradients_of, tracing_mode=mode)(parameters := dict(model.named_parameters()), data(0))
    with torch.no_grad():
        for parameter, gradient in zip(parameters.values(), graph(parameters, data(1)), strict=True):
            parameter.grad = gradient
    optimizer.step()
    optimizer.step()
    rows = recording.rows()
    assert_row(rows[0, "grad", "0.weight"], model[0].weight.grad)
    assert_row(rows[1, "weight", "0.weight"], model[0].weight)
    assert not recording.names("activation") and ["no activations were" in each for each in said()] == [True]
