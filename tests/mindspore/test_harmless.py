"""The monitor leaves MindSpore as it was, and says what it cannot see."""

import copy
import gc
import inspect
import runpy
import sys
import weakref

import mindspore as ms
import pytest
import torch
from mindspore import Tensor, nn, ops

from monitor import TrainerMon, TrainerMonitorV2, TrainingStopped, open_run
from monitor.integrations.mindspore import private, tensors
from monitor.resources import read_resource
from tests.harness import REPOSITORY, SCRIPT_START, run_python
from tests.mindspore.harness import Function, Net, bits, data, gradients, loss_of, net, to_numpy, train
from tests.mindspore.test_recording import sgd
from tests.oracle import assert_row


def functions_of_mindspore():
    modules = [module for name, module in list(sys.modules.items()) if name.partition(".")[0] == "mindspore"]
    classes = {
        each
        for module in modules
        for each in vars(module).values()
        if type(each) is not Tensor and inspect.isclass(each)
    }
    return {
        (owner, name): value
        for owner in [*modules, *classes]
        for name, value in vars(owner).items()
        if inspect.isroutine(value) or type(value).__name__ == "instancemethod"
    }


def test_close_restores_every_function_and_lets_the_model_go(record):
    train(model := net(), optimizer := nn.Momentum(model.trainable_params(), 0.1, 0.9), 1)
    before, attributes = functions_of_mindspore(), set(vars(model.up))
    first, second = record(model, optimizer), record(model, optimizer)
    replaced = [key for key, value in functions_of_mindspore().items() if before.get(key, value) is not value]
    assert {(nn.Cell, "__call__"), (private.InnerHandle, "wait")} < set(replaced)
    train(model, optimizer, 1)
    first.mon.close()
    train(model, optimizer, 1)
    assert (first.steps(), second.steps()) == ([0], [0, 1])
    after = functions_of_mindspore()
    assert [key for key, value in before.items() if after[key] is not value] == []
    assert set(vars(model.up)) == attributes

    recording = record(model := net(), optimizer := sgd(model))
    train(model, optimizer, 1)
    recording.mon.close()
    alive = [weakref.ref(each) for each in (model, optimizer, model.up.weight)]
    del model, optimizer
    for _ in range(2):  # MindSpore keeps each cell's arguments until the cell has gone
        gc.collect()
    assert [each() for each in alive] == [None] * 3


def test_dropout_batch_norm_and_random_state_keep_their_bits(record):
    def run(is_monitored):
        ms.set_seed(3)
        ms.manual_seed(3)
        layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Dropout(p=0.5), nn.Flatten(), nn.Dense(64, 2)
        optimizer = sgd(model := nn.SequentialCell(*layers).set_train(), momentum=0.9)
        recording = record(model, optimizer, preset="full") if is_monitored else None
        losses = train(model, optimizer, 3, lambda model, step: model(ops.randn(3, 2, 4, 4)).square().mean())
        return (losses, bits(model, optimizer), ms.get_rng_state().asnumpy().tobytes()), recording

    plain, (monitored, recording) = run(False)[0], run(True)
    assert plain == monitored
    assert recording.names("weight") == ["0.weight", "1.gamma", "1.beta", "5.weight", "5.bias"]


def test_a_batch_norms_moving_statistics_are_recorded_and_checked(record):
    optimizer = sgd(model := nn.SequentialCell(nn.Dense(4, 4), nn.BatchNorm1d(4)).set_train())
    recording = record(model, optimizer, weights={"running": True})
    train(model, optimizer, 2, loss_of := lambda model, step: model(ops.randn(3, 4)).abs().mean())
    expected = model[1].moving_mean.asnumpy().max()
    model[1].moving_variance.set_data(ops.full((4,), float("nan"), dtype=ms.float32))
    train(model, optimizer, 2, loss_of)
    assert recording.rows("running")[1, "running", "1.moving_mean"]["max"] == expected
    assert [(each.rule, each.name, each.step) for each in recording.run.alerts()] == [
        ("nonfinite", "1.moving_variance", 2)
    ]


def test_no_tensor_is_kept_alive_and_copies_are_not_recorded(record):
    outputs = []
    model = Function(lambda self, x: outputs.append(weakref.ref(y := self.net(x))) or y + 1, net=net())
    recording = record(model, optimizer := sgd(model))
    grads = gradients(model, optimizer, 0)[1]
    outputs += map(weakref.ref, grads)
    grads = ops.clip_by_global_norm(grads, 0.1)
    assert [each() for each in outputs] == [None] * 7
    gradients(twin := copy.deepcopy(model.net), sgd(twin), 0)
    optimizer(grads)
    assert recording.rows()[0, "activation", "net.down"]["count"] == 15


def test_a_failing_probe_is_said_once_and_training_goes_on(record, said, monkeypatch):
    train(twin := net(), sgd(twin))
    recording = record(model := net(), optimizer := sgd(model), strict=False)
    with monkeypatch.context() as patch:
        patch.setattr(tensors.Viewer, "view", lambda *args: 1 / 0)
        train(model, optimizer)
    assert bits(model) == bits(twin)
    assert said()
    assert len(set(said())) == len(said())
    assert all("ZeroDivisionError" in each for each in said())
    assert recording.mon.step == 2


def test_the_scripts_own_exceptions_pass_through(record):
    recording = record(model := net(), optimizer := sgd(model))
    with pytest.raises(ZeroDivisionError):
        Function(lambda self: 1 / 0)()
    with pytest.raises(TypeError):
        model()
    with pytest.raises(TypeError):
        optimizer(None)
    train(model, optimizer, 1)
    assert recording.scalar("overview/skipped") == {0: 1, 1: 0}
    assert recording.steps("activation_grad") == [1]


def test_a_queued_operators_error_reaches_the_script_though_the_monitor_waited_first(record, said):
    def out_of_range(x):
        return ops.gather(x, Tensor([99]), 0)

    model = Function(lambda self, x, function: function(self.net(x)), net=net())
    recording = record(model, optimizer := sgd(model), strict=False)
    with pytest.raises(RuntimeError, match="Gather"):
        recording.mon.watch("x", out_of_range(Tensor(data(0))))
    with pytest.raises(RuntimeError, match="Gather"):
        gradients(model, optimizer, 0, lambda model, step: model(Tensor(data(0)), out_of_range).sum())
    train(model, optimizer, 1, lambda model, step: model(Tensor(data(0)), ops.abs).sum())
    assert recording.steps("grad") == [0]
    assert said() == []


def test_stop_on_ends_training(record):
    recording = record(model := net(), optimizer := sgd(model), alerts={"stop_on": ["nonfinite"]})
    with pytest.raises(TrainingStopped):
        for _ in range(5):
            train(model, optimizer, 1, lambda *args: loss_of(*args) * float("nan"))
            recording.mon.flush()


def test_what_mindspore_lacks_is_said_once(record, said):
    recording = record(
        model := net(), optimizer := sgd(model), preset="full", trace={"steps": [0]}, targets=["dwn", "up"]
    )
    train(model, optimizer)
    assert recording.steps("input", name="up") == [0, 1]
    assert len(said()) == 2
    assert "no support for features, trace" in said()[0]
    assert 'Did you mean "down"' in said()[1]


def test_a_model_that_is_not_seen_to_run_is_said(record, said):
    record(model := Function(lambda self, x: x * self.w, w=ms.Parameter(Tensor(1.0))), optimizer := sgd(model))
    train(model, optimizer, 2, lambda model, step: model.construct(Tensor(data(step))).sum())
    assert ["none was seen to run" in each for each in said()] == [True]


def test_mixed_frameworks_are_refused():
    with pytest.raises(TypeError, match=r"optimizer should be a mindspore Optimizer.*not SGD"):
        TrainerMon().monitor(net(), torch.optim.SGD([torch.zeros(1)]))


class PartlyCompiled(Net):
    def __init__(self):
        super().__init__()
        self.body = Compiled()


class Compiled(nn.Cell):
    def __init__(self):
        super().__init__()
        self.inner = nn.Dense(16, 16)

    @ms.jit
    def construct(self, x):
        return self.inner(x)


def test_around_a_compiled_cell_all_is_recorded_with_one_note(record, said):
    model, twin = PartlyCompiled(), PartlyCompiled()
    ms.load_param_into_net(twin, model.parameters_dict())
    train(twin, sgd(twin))
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer)
    assert bits(model) == bits(twin)
    assert recording.names("activation") == ["up", "body", "down", "(root)"]
    assert set(recording.names("activation_grad")) == {"up", "body", "down", "(root)"}
    assert_row(recording.rows()[1, "weight", "body.inner.weight"], to_numpy(twin.body.inner.weight))
    assert ['"body" is compiled by jit' in each for each in said()] == [True]


def whole_step(model, optimizer):
    scaler = ms.amp.StaticLossScaler(8.0)

    def forward(x):
        return scaler.scale(model(x).square().mean())

    differentiate = ms.value_and_grad(forward, None, optimizer.parameters)

    def step(x):
        loss, grads = differentiate(x)
        optimizer(ops.clip_by_global_norm(scaler.unscale(grads), 0.5))
        return loss

    return step


@pytest.mark.parametrize("how", ["ast", "bytecode", "trace"])
def test_a_compiled_step_keeps_its_bits_and_gets_one_note(record, said, monkeypatch, how):
    # It fails on the frames of `python -m`, which have no source.
    monkeypatch.setattr(sys.modules["mindspore.graph.jit_trace"], "_get_caller_lines", lambda: ([__file__], [1]))
    if how == "bytecode" and sys.version_info >= (3, 12):
        pytest.skip("MindSpore does not capture this Python's bytecode")

    def run(is_monitored):
        model = net()
        optimizer = nn.Momentum(model.trainable_params(), 0.1, 0.9)
        recording = record(model, optimizer) if is_monitored else None
        if how == "trace":  # it cannot take a whole step
            forward = ms.jit(lambda x: model(x).square().mean(), capture_mode=how)
            train(model, optimizer, 2, lambda model, step: forward(Tensor(data(step))))
        else:
            step = ms.jit(whole_step(model, optimizer), capture_mode=how)
            assert float(step(Tensor(data(0)))) > float(step(Tensor(data(0))))
        return bits(model), recording

    plain = run(False)[0]
    monitored, recording = run(True)
    assert plain == monitored
    assert recording.steps("activation") == []
    assert recording.steps("grad") == ([0, 1] if how == "trace" else [])
    assert ["is compiled by jit" in each for each in said()] == [True]
    assert "is compiled by jit" in recording.run.notes()["message"][0].as_py()


@pytest.mark.parametrize("ranks", [[0], [1]], ids=["recorded", "another rank"])
def test_log_and_watch_compile_to_nothing(record, ranks, monkeypatch):
    monkeypatch.setenv("RANK_ID", "0")
    monkeypatch.setenv("MS_WORKER_NUM", "2")
    mon = (recording := record(model := net(), optimizer := sgd(model), ranks=ranks)).mon

    @ms.jit
    def forward(x):
        output = model(x)
        mon.watch("output", output)
        mon.log(inside=output.mean())
        return output.square().mean()

    losses = train(model, optimizer, 2, lambda model, step: forward(Tensor(data(step))))
    mon.log(outside=1)
    twin = net()
    assert losses == pytest.approx(train(twin, sgd(twin)))
    if ranks == [0]:
        assert recording.rows("watched") == recording.scalar("overview/inside") == {}
        assert recording.scalar("overview/outside") == {1: 1}
    else:
        assert not mon.output_dir.exists()


def test_graph_mode_gets_one_note_and_records_what_runs_outside(record, said):
    ms.set_context(mode=ms.GRAPH_MODE)
    try:
        model = net()
        recording = record(model, optimizer := nn.Momentum(model.trainable_params(), 0.1, 0.9))
        grads = ms.grad(model, None, optimizer.parameters)(Tensor(data(0)))
        optimizer(grads)
    finally:
        ms.set_context(mode=ms.PYNATIVE_MODE)
    assert_row(recording.rows()[0, "grad", "up.weight"], to_numpy(grads[0]))
    assert_row(recording.rows()[0, "weight", "up.weight"], to_numpy(model.up.weight))
    assert ["graph mode" in each for each in said()] == [True]


def test_the_list_of_collectives_fits_mindspores_primitives():
    listed = read_resource("yaml", "mindspore_ops.yaml")
    assert set(listed) == {
        name for name in vars(ops.auto_generate.gen_ops_prim) if name.startswith(("DistComm", "InnerComm"))
    }
    for name, described in listed.items():
        arguments = {*inspect.signature(private.primitive_class(name).__call__).parameters, "result"}
        assert {"group", *(described[key] for key in ("inputs", "outputs", "peer") if key in described)} <= arguments


def test_the_example(said):
    runpy.run_path(str(REPOSITORY / "examples/mindspore_training.py"))
    run = open_run("runs/mindspore")
    losses = run.scalars("overview/loss")["value"].to_pylist()
    assert losses[-1] < losses[0] / 2
    assert (len(run.stats("activation_grad")), run.alerts(), said()) == (5 * len(losses), [], [])


def test_a_pytorch_script_never_imports_mindspore():
    body = """
with TrainerMon(strict=True).monitor(model, optimizer):
    step()
print("mindspore" in sys.modules)
"""
    assert run_python([sys.executable, "-c", SCRIPT_START + body]).stdout == "False\n"


def test_msprobes_v2_records_a_cell_and_says_what_it_lacks(said):
    monitor = TrainerMonitorV2({"monitors": {"module": {}}, "output_dir": "out"}, fr="mindspore")
    monitor.start(model := net(), optimizer := sgd(model))
    train(model, optimizer)
    monitor.stop()
    assert open_run("out").stats("activation", "up")["step"].to_pylist() == [0, 1]
    (note,) = said()
    assert "alert.rules do not run" in note
