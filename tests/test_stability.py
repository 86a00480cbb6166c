"""The check that reruns operations, and needs no reference."""

import json

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from monitor import TrainerMon, open_run, traced
from monitor.cli.main import main
from tests.harness import MODELS, Function, assert_same_weights, build, data, mlp, sgd, train
from tests.ranks import on_ranks
from tests.test_trace import rows_of, traced_run


def ranked(run, capsys):
    status = main(["trace", str(run.path), "--unstable", "--json"])
    found = json.loads(capsys.readouterr().out)["unstable"]
    assert status == bool(found)
    return found


def naive_variance(x):
    return (x * x).mean(-1, keepdim=True) - x.mean(-1, keepdim=True) ** 2


def sound_variance(x):
    return x.var(-1, keepdim=True, correction=0)


def with_variance(variance):
    return Function(lambda self, x: self.fc(x) * variance(x + 100), fc=mlp())


@pytest.mark.parametrize("level", ["ops", "aten"])
def test_a_naive_variance_is_ranked_first_and_a_sound_one_is_not(record, capsys, level):
    run = traced_run(record, with_variance(naive_variance), stability=True, level=level)
    worst = ranked(run, capsys)[0]
    assert worst["op"].endswith(".sub") and worst["site"].endswith("naive_variance")
    # Each side is near 1e4 and moves by 2**-10, on a difference near 1. One rounding is 2**-23.
    assert 2**13 / 4 < worst["sensitivity"] < 2**13 * 4
    sound = ranked(traced_run(record, with_variance(sound_variance), stability=True, level=level), capsys)
    assert all(each["sensitivity"] < worst["sensitivity"] / 50 for each in sound)
    main(["trace", str(run.path)])
    assert "on perturbed inputs: " in capsys.readouterr().out


def test_an_operation_is_found_in_whichever_traced_step_it_is_unstable(record, capsys):
    offsets = iter([0, 100, 0])
    model = Function(lambda self, x: self.fc(x) * naive_variance(x + next(offsets)), fc=mlp())
    recording = record(model, optimizer := sgd(model, 0.001), trace={"steps": "0-2", "stability": True})
    train(model, optimizer, 3)
    assert {each["step"] for each in ranked(recording.run, capsys)} == {1}
    assert main(["trace", str(recording.run.path), "--unstable", "--step", "0"]) == 0
    assert main(["trace", str(recording.run.path), "--unstable", "--phase", "backward"]) == 2


def test_a_function_that_is_named_is_rerun_whole_in_float64(record, capsys):
    run = traced_run(record, with_variance(traced(naive_variance)), stability="naive_variance")
    (found,) = ranked(run, capsys)
    x = data(1) + 100
    error = (naive_variance(x) - sound_variance(x.double())).norm() / sound_variance(x.double()).norm()
    assert found["op"] == "naive_variance" and found["error"] == pytest.approx(error.item() * 2**23, rel=0.01)


@pytest.mark.parametrize(("name", "dtype"), [*((name, None) for name in MODELS), ("gpt", torch.bfloat16)], ids=str)
def test_healthy_models_have_nothing_unstable(record, capsys, name, dtype):
    model, optimizer, loss_of = build(name)
    run = traced_run(
        record, model, 2, torch.autocast("cpu", dtype, enabled=bool(dtype))(loss_of), optimizer, stability=True
    )
    assert ranked(run, capsys) == []
    checked = {row["op"] for row in rows_of(run) if row["sensitivity"] is not None and row["error"] is not None}
    assert ("functional.batch_norm" if name == "conv_net" else "functional.layer_norm") in checked
    # That of the Hugging Face model has dropout.
    assert ("functional.scaled_dot_product_attention" in checked) == (name == "gpt")


def test_a_function_that_draws_or_writes_elsewhere_is_not_rerun_to_its_end(record):
    def build_model():
        @traced
        def count(x):
            model.calls.add_(1)
            return x * 2

        @traced
        def jitter(x):
            return x + torch.randn_like(x)

        @traced
        def normalise(x):
            return F.batch_norm(x, model.mean, model.variance, training=True)

        model = Function(lambda self, x: normalise(jitter(count(self.fc(x)))) * x[:, :3], fc=mlp())
        for name in ("calls", "mean", "variance"):
            model.register_buffer(name, torch.ones(3))
        return model

    train(twin := build_model(), sgd(twin))
    run = traced_run(record, model := build_model(), stability=["count", "jitter", "normalise"])
    assert_same_weights(model, twin)
    assert [row["sensitivity"] for row in rows_of(run, kind="function", phase="forward")] == [None] * 3


def _communicate(rank, level):
    @traced
    def summed(x):
        torch.distributed.all_reduce(total := x.detach().clone())
        return x + total

    model = nn.parallel.DistributedDataParallel(Function(lambda self, x: summed(self.fc(x)), fc=mlp()))
    trace = {"steps": "0-1", "level": level or "ops", "stability": ["*", "summed"]} if level and rank == 0 else {}
    with TrainerMon(output_dir=f"run_{level}", trace=trace, strict=True).monitor(model, optimizer := sgd(model)):
        return train(model, optimizer, 3, lambda model, step: model(data(step + rank)).square().mean())


def _at_each_level(rank):
    return [_communicate(rank, level) for level in (None, "ops", "aten")]


def test_one_rank_can_check_alone_and_its_collectives_are_recorded_as_ever():
    assert all(plain == ops == aten for plain, ops, aten in on_ranks(2, _at_each_level))
    columns = ["step", "op", "site", "module", "phase", "bytes", "observed"]
    plain, ops, aten = (open_run(f"run_{each}").collectives(ranks=0).select(columns) for each in (None, "ops", "aten"))
    assert plain.to_pylist() == ops.to_pylist() == aten.to_pylist() != []


@pytest.mark.parametrize("level", ["ops", "aten"])
@pytest.mark.parametrize("mask", [-1e9, torch.finfo().min])
def test_a_row_of_padding_and_a_norm_of_centred_values_are_not_unstable(record, capsys, mask, level):
    def forward(self, x):
        weights = (self.fc(x) + mask * (torch.arange(5)[:, None] < 4)).softmax(-1)
        return self.norm(torch.cat([weights, -weights], -1) + 1e-4)

    model = Function(forward, fc=mlp(), norm=torch.nn.LayerNorm(6))
    assert ranked(traced_run(record, model, stability=True, level=level), capsys) == []
