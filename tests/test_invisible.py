"""Weights, losses and random state are bit-identical with and without the monitor."""

import copy
import io
import random
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from torch import nn

from tests.harness import MODELS, assert_same_weights, build, data, mlp, needs_torchscript, run_python, sgd, train

pytestmark = pytest.mark.usefixtures("two_threads")


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "bf16_autocast"])
def test_training_is_bit_identical(record, name, autocast):
    def run(**config):
        model, optimizer, loss_of = build(name)
        random.seed(0)
        np.random.seed(0)
        recording = record(model, optimizer, **config) if config else None
        losses = train(model, optimizer, 4, torch.autocast("cpu", torch.bfloat16, enabled=autocast)(loss_of))
        assert not config or len(recording.steps("activation")) > 1
        return model, (losses, torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist())

    plain, plain_state = run()
    for config in ({"preset": "default"}, {"preset": "full", "kernel": "torch", "every": 3}):
        monitored, state = run(**config)
        assert state == plain_state
        assert_same_weights(monitored, plain)


def encoder():
    torch.manual_seed(0)
    return nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)


PADDING = torch.arange(7) >= torch.tensor([[7], [4], [2]])


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_evaluation_keeps_the_transformer_fast_path_and_its_bits(record):
    def run(is_monitored):
        model = encoder()
        optimizer = sgd(model)
        recording = record(model, optimizer) if is_monitored else None
        train(model, optimizer, 1, lambda model, step: model(data(0, 3, 7, 16)).square().mean())
        with torch.no_grad():
            return model.eval()(data(1, 3, 7, 16), src_key_padding_mask=PADDING), recording

    (plain, _), (monitored, recording) = run(False), run(True)
    assert (plain[2, 2:] == 0).all(), "only the fast path zeroes the padding"
    assert torch.equal(plain, monitored)
    assert recording.steps() == [0]


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_frozen_encoder_on_the_fast_path_inside_training_is_measured_and_unchanged(record):
    def run(is_monitored):
        model = nn.ModuleDict({"backbone": encoder().requires_grad_(False).eval(), "head": nn.Linear(16, 1)})
        optimizer = sgd(model.head)
        recording = record(model, optimizer) if is_monitored else None
        features = model.backbone(data(1, 3, 7, 16), src_key_padding_mask=PADDING)
        model.head(features).square().mean().backward()
        optimizer.step()
        return model, features, recording

    (plain, features, _), (monitored, _, recording) = run(False), run(True)
    assert_same_weights(plain, monitored)
    nested = recording.rows("activation")[0, "activation", "backbone.layers.1"]
    assert nested["count"] == (7 + 4 + 2) * 16
    assert nested["norm"] == pytest.approx(features.norm().item())


def test_a_saved_model_is_the_same_file_and_loads_without_the_monitor(record, tmp_path):
    def saved(model, optimizer):
        train(model, optimizer)
        torch.save((model, optimizer), buffer := io.BytesIO())
        return buffer.getvalue()

    plain = saved(twin := mlp(), sgd(twin))
    record(model := mlp(), optimizer := sgd(model), preset="full")
    (tmp_path / "model.pt").write_bytes(saved(model, optimizer))
    assert (tmp_path / "model.pt").read_bytes() == plain


@pytest.mark.slow
def test_a_saved_model_loads_where_the_monitor_cannot_be_imported(record):
    record(model := mlp(), optimizer := sgd(model))
    train(model, optimizer)
    torch.save(model, "model.pt")
    run_python(
        "import sys, torch; sys.modules['monitor'] = None; torch.load('model.pt', weights_only=False)(torch.ones(6))"
    )


def test_a_deep_copy_for_an_ema_records_nothing(record):
    recording = record(model := mlp(), optimizer := sgd(model))
    model.mon = recording.mon
    ema = copy.deepcopy(model)
    ema.mon.log(x=1)
    ema(data(9, 100, 6)).sum().backward()
    losses = train(model, optimizer, 1)
    assert recording.rows()[0, "activation", "0"]["count"] == 5 * 16
    assert recording.scalar("overview/loss") == {0: losses[0]}
    assert recording.scalar("overview/x") == {}


def test_an_activation_can_be_saved_without_a_warning(record):
    record(model := mlp(), _optimizer := sgd(model))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        torch.save(model(data(0)), buffer := io.BytesIO())
    assert buffer.tell() > 0


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(
    "convert",
    [
        pytest.param(lambda model: torch.jit.script(model), marks=needs_torchscript),
        pytest.param(lambda model: torch.jit.trace(model, data(0), check_trace=False), marks=needs_torchscript),
        torch.fx.symbolic_trace,
        lambda model: torch.export.export(model, (data(0),)).module(),
    ],
    ids=["script", "trace", "fx", "export"],
)
def test_a_monitored_model_can_be_converted(record, convert):
    recording = record(model := mlp(), optimizer := sgd(model))
    converted = convert(model)
    with torch.no_grad():
        assert torch.equal(converted(data(1)), mlp()(data(1)))
    train(model, optimizer, 1)
    assert recording.rows()[0, "activation", "0"]["count"] == 5 * 16


@pytest.mark.parametrize("preset", ["default", "full"])
def test_parameters_can_be_swapped_while_monitored_and_afterwards(record, preset):
    """So torch converts and loads a DTensor. It refuses one that has a weak reference."""
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        recording = record(model := mlp(), optimizer := sgd(model), preset=preset)
        watch = partial(recording.mon.watch, "weight", model[0].weight)
        for prepare in [lambda: None, lambda: train(model, optimizer), watch, recording.mon.close]:
            prepare()
            model.to("cpu").load_state_dict(mlp(1).state_dict())
            assert_same_weights(model, mlp(1))
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
