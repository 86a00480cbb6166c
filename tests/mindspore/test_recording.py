"""What is recorded of MindSpore's training equals float64 NumPy."""

import mindspore as ms
import numpy as np
import pytest
from mindspore import Tensor, amp, mint, nn, ops
from mindspore.experimental import optim

from monitor import open_run, seed_all
from monitor.integrations.mindspore import tensors
from tests.mindspore.harness import CellOracle, Function, bits, data, gradients, loss_of, net, seeded, to_numpy, train
from tests.oracle import assert_row

FORWARD_AND_BACKWARD = "input", "activation", "activation_grad", "grad"
OPTIMIZERS = {
    "nn.Adam": (lambda each: nn.Adam(each, 0.01), ["moment1", "moment2"]),
    "nn.AdamWeightDecay": (lambda each: nn.AdamWeightDecay(each, 0.01, weight_decay=0.1), ["moments1", "moments2"]),
    "nn.Momentum": (lambda each: nn.Momentum(each, 0.01, 0.9), ["moments"]),
    "mint.Adam": (lambda each: mint.optim.Adam(each, 0.01), ["exp_avg", "exp_avg_sq"]),
    "mint.SGD": (lambda each: mint.optim.SGD(each, 0.01, momentum=0.9), ["momentum_buf"]),
    "experimental.Adagrad": (lambda each: optim.Adagrad(each, 0.01), ["accum"]),
}


def sgd(model, **options):
    """It runs eagerly, where an `nn` optimizer would first be compiled."""
    return mint.optim.SGD(model.trainable_params(), 0.05, **options)


def oracle_of(model):
    return CellOracle(model, sgd(model), ["momentum_buf"])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_row_equals_float64_and_training_keeps_its_bits(record, said, name):
    build, state = OPTIMIZERS[name]
    model, twin = net(), net()
    oracle = CellOracle(twin, build(twin.trainable_params()), state).train(3)
    recording = record(model, optimizer := build(model.trainable_params()))
    losses = train(model, optimizer, 3)
    oracle.assert_matches(recording.rows())
    assert oracle.norm(2, "update") > 0
    assert bits(model, optimizer) == bits(twin, oracle.optimizer)
    assert recording.scalar("overview/loss") == pytest.approx(dict(enumerate(losses)))
    assert recording.scalar("overview/lr") == dict.fromkeys(range(3), 0.01)
    assert recording.scalar("overview/grad_norm")[2] == pytest.approx(oracle.norm(2, "grad"))
    assert list(recording.scalar("overview/backward_seconds")) == [0, 1, 2]
    assert (said(), recording.run.alerts()) == ([], [])


@pytest.mark.parametrize("dtype", [ms.float16, ms.bfloat16, ms.float64, ms.int32, ms.bool_])
@pytest.mark.parametrize("kernel", ["auto", "torch"])
def test_any_dtype_and_layout_is_read_in_place(record, dtype, kernel):
    values = data(0, 4, 6, 5) * 3
    if dtype in (ms.float16, ms.bfloat16, ms.float64):
        values[0, 1, 1], values[1, 2, 2] = np.nan, np.inf
    whole = Tensor(values).astype(dtype)
    expected = to_numpy(whole).reshape(values.shape)
    layouts = {
        "whole": (whole, expected),
        "gaps": (whole[1:, ::2, 2], expected[1:, ::2, 2]),
        "turned": (mint.permute(whole, (2, 0, 1)), expected),
        "spread": (mint.broadcast_to(whole[1, :1], (7, 5)), np.tile(expected[1, :1], 7)),
        "scalar": (whole[3, 4, 4], expected[3, 4, 4:]),
        "empty": (whole[:0], expected[:0]),
    }
    recording = record(model := net(), optimizer := sgd(model), kernel=kernel)
    recording.mon.watch("x", {name: tensor for name, (tensor, _) in layouts.items()})
    train(model, optimizer, 1)
    rows = recording.rows("watched")
    for name, (_, numbers) in layouts.items():
        assert_row(rows[0, "watched", f"x:{name}"], numbers.flatten(), name)


def test_a_float16_model(record):
    model, twin = (net().to_float(ms.float16) for _ in range(2))
    oracle = oracle_of(twin).train()
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer)
    oracle.assert_matches(recording.rows())
    assert bits(model) == bits(twin)


def test_tensors_on_a_device_are_copied_to_the_host_with_a_note(record, said, monkeypatch):
    monkeypatch.setattr(tensors, "is_on_host", lambda tensor: False)
    recording = record(model := net(), optimizer := sgd(model))
    train(model, optimizer)
    oracle_of(net()).train().assert_matches(recording.rows())
    assert ["copied to the host" in each for each in said()] == [True]


def test_several_outputs_shared_cells_views_and_a_returned_parameter(record):
    def construct(self, x):
        left, right = self.split(self.shared(self.shared(x.reshape(5, 1, 6))))
        return {"sum": left + right * self.table(), "unused": self.split(self.shared(x))[1]}

    def build():
        table = Function(lambda self: self.values, values=ms.Parameter(Tensor(data(1, 3))))
        split = Function(lambda self, x: ops.split(x, 3, -1))
        return seeded(Function(construct, shared=nn.Dense(6, 6), split=split, table=table))

    def loss_of(model, step):
        return model(Tensor(data(step)))["sum"].square().mean()

    oracle = oracle_of(build()).train(1, loss_of)
    recording = record(model := build(), optimizer := sgd(model))
    train(model, optimizer, 3, loss_of)
    oracle.assert_matches(recording.rows(steps=0))
    assert recording.rows()[2, "activation_grad", "table"]["count"] == 3
    assert not model.table.values.hooks()


def test_targets_every_inputs_histograms_and_evaluation(record):
    options = {"targets": ["body"], "exclude": ["body.2"], "every": 2, "inputs": True, "histograms": {"every": 1}}
    recording = record(model := net(), optimizer := sgd(model), **options)
    for step in range(3):
        model(Tensor(data(9, 50, 6)))
        optimizer(gradients(model, optimizer, step, lambda model, step: model(x=Tensor(data(step))).mean())[1])
    assert recording.names("activation") == ["body.0", "body.1", "body"]
    assert recording.names("input_grad") == ["body.1", "body", "body.0"]
    assert recording.names("weight") == ["body.0.gamma", "body.0.beta"]
    assert recording.steps() == [0, 2]
    assert recording.rows()[2, "activation", "body"]["count"] == 5 * 16
    assert_row(recording.rows()[2, "input", "(root)"], data(2).astype(float).flatten())


def clip_by_value(grads, limit):
    return ops.clip_by_value(grads, -limit, limit)


@pytest.mark.parametrize("clip", [ops.clip_by_global_norm, ops.clip_by_norm, clip_by_value])
def test_accumulated_gradients_are_recorded_before_and_after_clipping(record, clip):
    def accumulate(model, optimizer):
        (first, a), (second, b) = (gradients(model, optimizer, step) for step in range(2))
        return float(first + second), tuple(x + y for x, y in zip(a, b, strict=True))

    oracle = oracle_of(net())
    oracle.keep_gradients(grads := accumulate(oracle.model, oracle.optimizer)[1])
    oracle.keep_gradients(grads := clip(grads, 0.1), "grad_applied")
    oracle.take_step(grads)
    recording = record(model := net(), optimizer := sgd(model), gradients={"applied": True})
    loss, grads = accumulate(model, optimizer)
    optimizer(clip(grads, 0.1))
    oracle.assert_matches(recording.rows())
    assert recording.scalar("overview/loss") == {0: pytest.approx(loss)}
    assert recording.scalar("overview/grad_norm_applied")[0] == pytest.approx(oracle.norm(0, "grad_applied"), rel=1e-4)
    assert oracle.norm(0, "grad") > 1.5 * oracle.norm(0, "grad_applied")


def test_a_loss_scaler_is_undone_and_its_skipped_step_is_counted(record):
    recording = record(model := net(), optimizer := sgd(model))
    scaler = amp.DynamicLossScaler(1024, 2, 1000)
    for step, factor in ((0, 1.0), (0, 1e36), (1, 1.0)):
        grads = gradients(model, optimizer, step, lambda *args, by=factor: scaler.scale(loss_of(*args) * by))[1]
        grads = scaler.unscale(grads)
        if is_finite := amp.all_finite(grads):
            optimizer(grads)
        scaler.adjust(is_finite)
    rows = {(min(step, 1), *key): row for (step, *key), row in recording.rows().items() if step != 1}
    oracle_of(net()).train().assert_matches(rows)
    assert recording.scalar("overview/skipped") == {0: 0, 1: 1, 2: 0}
    assert recording.scalar("overview/loss_scale") == {0: 1024, 1: 1024, 2: 512}
    assert recording.scalar("overview/loss")[0] == pytest.approx(float(loss_of(net(), 0)))
    assert recording.scalar("overview/update_ratio")[1] == 0


def test_model_train_with_a_fixed_loss_scale_and_a_schedule(record, said):
    def squares(output, label):
        return output.square().mean()

    twin = net()
    oracle = CellOracle(twin, nn.Momentum(twin.trainable_params(), [0.05, 0.02], 0.9), ["moments"]).train()
    model = net()
    optimizer = nn.Momentum(model.trainable_params(), [0.05, 0.02], 0.9, loss_scale=128.0)
    recording = record(model, optimizer)
    manager = ms.FixedLossScaleManager(128, drop_overflow_update=False)
    batches = ms.dataset.NumpySlicesDataset((np.stack([data(0), data(1)]), np.zeros((2, 1))), shuffle=False)
    loss = Function(lambda self, *args: squares(*args))
    ms.Model(model, loss, optimizer, loss_scale_manager=manager).train(1, batches)
    oracle.assert_matches(recording.rows())
    assert recording.scalar("overview/loss")[0] == pytest.approx(float(loss_of(net(), 0)))
    assert recording.scalar("overview/lr") == {0: 0.05, 1: 0.02}
    assert recording.scalar("overview/loss_scale") == {0: 128, 1: 128}
    assert said() == []


def test_a_train_step_cell_with_a_dynamic_loss_scale(record):
    class OnCpu(nn.TrainOneStepWithLossScaleCell):
        def get_overflow_status(self, status, grads):
            """MindSpore's own runs only on Ascend."""
            return Tensor(not all(np.isfinite(each.asnumpy()).all() for each in grads))

    model = net()
    loss = Function(lambda self, output, factor: output.square().mean() * factor)
    optimizer = nn.Momentum(model.trainable_params(), 0.05, 0.0)
    step = OnCpu(nn.WithLossCell(model, loss), optimizer, nn.DynamicLossScaleUpdateCell(256, 2, 1000))
    recording = record(step, optimizer)
    for factor in (1.0, 1e37):
        step(Tensor(data(0)), Tensor(factor, ms.float32))
    oracle_of(net()).train(1).assert_matches(recording.rows(steps=0), FORWARD_AND_BACKWARD)
    assert recording.scalar("overview/skipped") == {0: 0, 1: 1}
    assert recording.scalar("overview/grad_norm_applied")[0] == pytest.approx(recording.scalar("overview/grad_norm")[0])


@pytest.mark.parametrize("is_reentrant", [True, False])
def test_a_recomputed_cell_counts_once(record, is_reentrant):
    model = net()
    model.body.recompute(use_reentrant=is_reentrant)
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer)
    oracle_of(net()).train().assert_matches(recording.rows())


def test_log_watch_aux_outputs_and_gradients_of_inputs(record):
    recording = record(model := net(), optimizer := sgd(model))

    def forward(x):
        recording.mon.watch("doubled", doubled := 2 * model(x))
        return doubled.square().sum(), doubled.mean(), doubled

    (loss, mean, doubled), (_, grads) = ms.value_and_grad(forward, 0, optimizer.parameters, True)(Tensor(data(0)))
    optimizer(grads)
    recording.mon.log(mean=mean, epoch=3)
    assert_row(recording.rows()[0, "watched", "doubled"], to_numpy(doubled))
    assert_row(recording.rows()[0, "watched_grad", "doubled"], 2 * to_numpy(doubled))
    assert_row(recording.rows()[0, "grad", "down.bias"], to_numpy(grads[-1]))
    for tag, value in (("loss", loss), ("mean", mean), ("epoch", 3)):
        assert recording.scalar(f"overview/{tag}") == {0: pytest.approx(float(value))}


def test_two_models_with_their_own_optimizers_and_groups(record, said):
    first, second = net(), seeded(nn.Dense(3, 1))
    groups = [{"params": [second.weight], "lr": 0.5}, {"params": [second.bias]}]
    optimizers = {"a": sgd(first), "b": nn.Momentum(groups, 0.25, 0.9)}
    recording = record({"a": first, "b": second}, optimizers)
    weights = [each for optimizer in optimizers.values() for each in optimizer.parameters]
    grads = ms.grad(lambda: second(first(Tensor(data(0)))).mean(), None, weights)()
    optimizers["a"](ops.clip_by_global_norm(grads[:-2], 0.01))
    optimizers["b"](grads[-2:])
    assert_row(recording.rows()[0, "grad", "a.up.weight"], to_numpy(grads[0]))
    assert_row(recording.rows()[0, "grad", "b.weight"], to_numpy(grads[-2]))
    assert_row(recording.rows()[0, "state", "b.bias:moments"], to_numpy(grads[-1]))
    assert [recording.scalar(f"overview/lr/{tag}") for tag in ("a", "b/0", "b/1")] == [{0: 0.05}, {0: 0.5}, {0: 0.25}]
    assert said() == []


def test_an_optimizer_of_the_scripts_own(record):
    class Signs(nn.Optimizer):
        def __init__(self, parameters):
            super().__init__(0.01, parameters)
            self.signs = self.parameters.clone("signs", "zeros")

        def construct(self, gradients):
            for parameter, sign, gradient in zip(self.parameters, self.signs, gradients, strict=True):
                sign.set_data(gradient.sign())
                parameter.set_data(parameter - self.get_lr() * sign)

    model, twin = net(), net()
    oracle = CellOracle(twin, Signs(twin.trainable_params()), ["signs"]).train()
    recording = record(model, optimizer := Signs(model.trainable_params()))
    train(model, optimizer)
    oracle.assert_matches(recording.rows())
    assert recording.scalar("overview/skipped") == {0: 0, 1: 0}


def test_the_config_can_change_while_training(record):
    recording = record(model := net(), optimizer := sgd(model))
    for is_on in (False, True, False):
        recording.mon.reload_xy(is_on)
        train(model, optimizer, 1)
    assert (recording.steps("activation_grad"), recording.steps("grad")) == ([1], [0, 1, 2])


def test_a_replaced_cell_and_a_loaded_checkpoint_are_followed(record):
    recording = record(model := net(), optimizer := sgd(model))
    train(model, optimizer, 1)
    model.body[1] = nn.SequentialCell(nn.ReLU())
    ms.load_param_into_net(model, {"up.bias": ms.Parameter(Tensor(data(7, 16)), "up.bias")}, strict_load=True)
    train(model, optimizer, 1)
    assert recording.steps("activation", name="body.1.0") == [1]
    assert_row(recording.rows()[1, "update", "up.bias"], to_numpy(model.up.bias) - data(7, 16))


@pytest.mark.parametrize(
    ("function", "kind", "words"),
    [
        (lambda x: ops.log(-x.abs()), "activation", "produced"),
        (lambda x: ops.sqrt(x * 0), "activation_grad", "backward"),
    ],
)
def test_a_nan_is_placed(record, function, kind, words):
    model = net()
    model.body[1] = Function(lambda self, x: function(x) if recording.mon.step == 2 else x * 1)
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer, 4)
    verdict = recording.run.diagnose()
    assert (verdict.rule, verdict.step, verdict.kind, verdict.name) == ("nonfinite", 2, kind, "body.1")
    assert words in verdict.message


def test_without_set_train_a_detached_branch_and_a_batch_norm_are_told(record):
    cut = Function(lambda self, x: ops.stop_gradient(x))
    model = nn.SequentialCell(nn.Dense(6, 8), cut, nn.BatchNorm1d(8), nn.Dense(8, 3))
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer, 16)
    found = {(each.rule, each.name) for each in recording.run.alerts()}
    assert found == {("no_gradient", "0.weight"), ("eval_mode", "(root)")}


def test_a_root_that_runs_copies_of_its_cells_gets_a_note(record, said):
    model = amp.auto_mixed_precision(nn.SequentialCell(nn.Dense(6, 8), nn.Dense(8, 3)), "O1")
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer, 1)
    assert recording.names("activation") == ["(root)"] and ["O1" in each for each in said()] == [True]


def test_a_nan_that_keeps_the_script_from_updating_is_told_while_it_runs(record):
    model = net()
    model.body[1] = Function(lambda self, x: ops.sqrt(x * 0) if recording.mon.step == 2 else x * 1)
    recording = record(model, optimizer := sgd(model))
    for turn in range(55):
        _, found = gradients(model, optimizer, turn)
        if all(np.isfinite(to_numpy(each)).all() for each in found):
            optimizer(found)
    recording.mon.flush()
    verdict = open_run(recording.mon.output_dir).diagnose()
    assert (verdict.rule, verdict.step, verdict.name) == ("nonfinite", 2, "body.1")


@pytest.mark.parametrize(("limit", "rules"), [(1024.0, []), (1.0, ["clip_before_unscale"])])
def test_unscaling_the_loss_leaves_the_gradients_scaled(record, limit, rules):
    recording, scaler = record(model := net(), optimizer := sgd(model)), amp.StaticLossScaler(1024)
    scaled = ms.value_and_grad(lambda step: scaler.scale(loss_of(model, step)), None, optimizer.parameters)
    (_, first), (loss, second) = scaled(0), scaled(1)
    scaler.unscale(loss)
    summed = tuple(a + b for a, b in zip(first, second, strict=True))
    norm = np.sqrt(sum((to_numpy(each) ** 2).sum() for each in summed)) / 1024
    optimizer(scaler.unscale(ops.clip_by_global_norm(summed, limit)))
    assert recording.scalar("overview/grad_norm") == {0: pytest.approx(norm, rel=1e-5)}
    assert [each.rule for each in recording.run.alerts()] == rules


def test_gradients_that_are_unscaled_by_hand_before_clipping(record):
    recording, scaler = record(model := net(), optimizer := sgd(model)), amp.StaticLossScaler(1024)
    loss, scaled = ms.value_and_grad(lambda: scaler.scale(loss_of(model, 0)), None, optimizer.parameters)()
    norm = np.sqrt(sum((to_numpy(each) ** 2).sum() for each in scaled)) / 1024
    clipped = ops.clip_by_global_norm(tuple(each / 1024 for each in scaled), 1.0)
    scaler.unscale((loss, loss))
    optimizer(clipped)
    assert (recording.scalar("overview/grad_norm"), recording.run.alerts()) == ({0: pytest.approx(norm, rel=1e-5)}, [])


def test_a_cell_that_is_differentiated_itself_has_its_inputs_and_no_metric_in_its_loss(record):
    class WithLoss(nn.Cell):
        def __init__(self):
            super().__init__()
            self.layer = nn.Dense(6, 3)

        def construct(self, batch):
            output = self.layer(batch)
            return output.square().mean(), ops.stop_gradient(output.max())

    recording, batch = record(model := WithLoss(), optimizer := sgd(model)), data(0, 4, 6)
    differentiated = ms.value_and_grad(model, None, optimizer.parameters)
    (loss, _), found = differentiated(Tensor(batch))
    optimizer(found)
    batch[0, 0] = np.nan
    optimizer(differentiated(Tensor(batch))[1])
    assert recording.scalar("overview/loss")[0] == pytest.approx(float(loss))
    assert "the batch holds NaN" in recording.run.diagnose().message


def test_seed_all_seeds_dropout():
    masks = [seed_all(seed) or to_numpy(ops.dropout(ops.ones(64), 0.5)).tolist() for seed in (1, 1, 2)]
    assert masks[0] == masks[1] != masks[2]


@pytest.mark.parametrize("clip", [ops.clip_by_norm, clip_by_value])
def test_gradients_that_are_clipped_before_they_are_added_up_count_as_their_sum(record, clip):
    recording = record(model := net(), optimizer := sgd(model))
    a, b = (clip(gradients(model, optimizer, step)[1], 0.01) for step in range(2))
    optimizer(total := tuple(x + y for x, y in zip(a, b, strict=True)))
    norm = sum((each.asnumpy().astype(float) ** 2).sum() for each in total) ** 0.5
    assert recording.scalar("overview/grad_norm") == {0: pytest.approx(norm)}


def test_a_second_pass_that_alone_is_clipped_and_applied_is_recorded_before_clipping(record):
    recording = record(model := net(), optimizer := sgd(model))
    _, last = (gradients(model, optimizer, step)[1] for step in range(2))
    optimizer(ops.clip_by_global_norm(last, 0.01))
    norm = sum((each.asnumpy().astype(float) ** 2).sum() for each in last) ** 0.5
    assert recording.scalar("overview/grad_norm") == {0: pytest.approx(norm)}


@pytest.mark.parametrize("scale", [1.0, 128.0])
def test_a_loss_for_each_example_is_recorded_as_their_mean(record, scale):
    losses = Function(lambda self, x: self.model(x).square().mean(1, keep_dims=scale > 1), model=net())
    step = nn.TrainOneStepCell(losses, nn.Momentum(losses.trainable_params(), 0.05, 0.0, loss_scale=scale), sens=scale)
    recording = record(losses, step.optimizer)
    given = step(Tensor(data(0)))
    assert recording.scalar("overview/loss") == {0: pytest.approx(to_numpy(given).mean())}
    of_mean = np.concatenate(list(map(to_numpy, gradients(model := net(), sgd(model), 0)[1])))
    assert recording.scalar("overview/grad_norm")[0] == pytest.approx(len(given) * np.linalg.norm(of_mean), rel=1e-5)


def test_validation_through_the_gradient_function_is_no_part_of_the_next_loss(record):
    recording = record(model := net(), optimizer := sgd(model))
    losses = train(model, optimizer, 1)
    for step in range(3):
        gradients(model.set_train(False), optimizer, step)
    losses += train(model.set_train(), optimizer, 1)
    assert list(recording.scalar("overview/loss").values()) == pytest.approx(losses)


def test_predictions_that_get_their_own_gradient_are_no_loss(record):
    recording = record(model := net(), optimizer := sgd(model))
    backward = ops.GradOperation(get_by_list=True, sens_param=True)
    with_loss = backward(lambda x: (loss_of(model, 0), model(x)[:, 0]), optimizer.parameters)
    optimizer(with_loss(Tensor(data(0)), (Tensor(1.0), ops.zeros(5))))
    optimizer(backward(lambda x: model(x)[:, 0], optimizer.parameters)(Tensor(data(0)), ops.ones(5) / -5))
    assert recording.scalar("overview/loss") == {0: pytest.approx(float(loss_of(net(), 0)))}
