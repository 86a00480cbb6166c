"""Every statistic of every kind equals a float64 computation made on an unmonitored twin."""

import math

import pytest
import torch
from torch.nn.utils import clip_grad_norm_

from monitor.recording import rows as rows_module
from tests.harness import MODELS, build, data, gpt_loss, mlp, sgd, train
from tests.oracle import Oracle

WHOLE = {"sample": 10**9}
EVERYTHING = {"inputs": True, "gradients": {"applied": True}, "weights": WHOLE}


@pytest.mark.parametrize(
    ("name", "kernel", "autocast"),
    [*((name, "auto", autocast) for name in MODELS for autocast in (False, True)), ("conv_net", "torch", False)],
)
def test_every_statistic_of_every_kind_equals_float64(record, said, name, kernel, autocast):
    def run(model, optimizer, loss_of, oracle=None):
        torch.manual_seed(1)
        losses, norms = [], []
        for step in range(3):
            optimizer.zero_grad()
            with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
                loss = loss_of(model, step)
            loss.backward()
            if oracle:
                oracle.keep_gradients()
            norms.append(clip_grad_norm_(model.parameters(), 0.25).item())
            losses.append(loss.item())
            if oracle:
                oracle.keep_gradients("grad_applied")
            oracle.take_step() if oracle else optimizer.step()
        return losses, norms

    twin = build(name)
    oracle = Oracle(*twin[:2], inputs=True)
    losses, norms = run(*twin, oracle)
    model, optimizer, loss_of = build(name)
    recording = record(model, optimizer, kernel=kernel, **EVERYTHING)
    run(model, optimizer, loss_of)

    oracle.assert_matches(recording.rows())
    assert len({kind for _, kind, _ in oracle.values}) == 9
    assert min(norms) > 0.25
    expected = {
        "loss": losses,
        "grad_norm": norms,
        "grad_norm_applied": [oracle.norm(step, "grad_applied") for step in range(3)],
        "weight_norm": [oracle.norm(step, "weight") for step in range(3)],
        "update_ratio": [oracle.norm(step, "update") / oracle.norm(step, "weight") for step in range(3)],
        "lr": [1e-3] * 3,
        "skipped": [0] * 3,
        "loss_scale": [1] * 3,
    }
    for tag, values in expected.items():
        assert recording.scalar(f"overview/{tag}") == pytest.approx(dict(enumerate(values)), rel=1e-5), tag
    assert said() == []


@pytest.mark.parametrize("size", [0, 1e-300, 1e-160, 1e-126, 1, 1e153, 1e160, 1e300, math.inf, math.nan])
def test_the_whole_norm_holds_where_squares_leave_the_range_of_float64(record, size):
    model = mlp().double()
    recording = record(model, optimizer := sgd(model, lr=0), alerts=False)
    for seed, parameter in enumerate(model.parameters()):
        parameter.grad = data(seed, *parameter.shape).double() * size
    optimizer.step()

    values = torch.cat([parameter.grad.flatten() for parameter in model.parameters()]).tolist()
    assert recording.scalar("overview/grad_norm")[0] == pytest.approx(math.hypot(*values), 1e-9, 0, nan_ok=True)


def test_the_default_sample_gives_each_update_to_a_few_percent(record):
    oracle = Oracle(*build("gpt")[:2]).train(3, gpt_loss)
    model, optimizer, _ = build("gpt")
    recording = record(model, optimizer)
    train(model, optimizer, 3, gpt_loss)
    for key, row in recording.rows("update").items():
        (change,) = oracle.values[key]
        assert row["count"] == change.size
        assert row["norm"] == pytest.approx(torch.tensor(change).norm().item(), rel=0.05), key


def test_an_update_that_bfloat16_rounds_away_is_zero(record):
    model = mlp().bfloat16()
    for parameter in model.parameters():
        parameter.data.fill_(0.5)
    optimizer = sgd(model, lr=1e-7)
    recording = record(model, optimizer)
    train(model, optimizer, 1, lambda model, step: model(data(step).bfloat16()).sum())
    assert all(row["norm"] > 0 for row in recording.rows("grad").values())
    assert {(row["zeros"], row["norm"]) for row in recording.rows("update").values()} == {(1, 0)}


@pytest.mark.parametrize("kernel", ["auto", "torch"])
@pytest.mark.parametrize("compact_after", [10**6, 5])
def test_accumulation_with_a_short_last_window_gives_one_row_a_step(record, monkeypatch, kernel, compact_after):
    monkeypatch.setattr(rows_module, "COMPACT_AFTER", compact_after)

    def run(model, optimizer, oracle=None):
        losses = []
        for window in ([2, 7, 3, 5], [4, 1, 6, 9], [8]):
            losses.append(0)
            for size in window:
                loss = model(data(size, size, 6) + size).square().mean() / 4
                loss.backward()
                losses[-1] += loss.item()
            if oracle:
                oracle.keep_gradients()
            oracle.take_step() if oracle else optimizer.step()
            optimizer.zero_grad(set_to_none=False)
        return losses

    twin, model = mlp(), mlp()
    oracle = Oracle(twin, sgd(twin))
    losses = run(twin, oracle.optimizer, oracle)
    recording = record(model, optimizer := sgd(model), kernel=kernel)
    run(model, optimizer)
    oracle.assert_matches(recording.rows())
    assert list(recording.scalar("overview/loss").values()) == pytest.approx(losses)


def test_rows_are_in_order_of_execution(record):
    recording = record(model := mlp(), optimizer := sgd(model))
    train(model, optimizer, 1)
    order = [key[1:] for key in recording.rows()]
    assert order[:5] == [("input", "(root)"), *(("activation", name) for name in ("0", "1", "2", "(root)"))]
    assert [name for kind, name in order if kind == "activation_grad" and name != "(root)"] == ["2", "1", "0"]
    kinds = ["input", "activation", "activation_grad", "grad", "update", "weight"]
    assert list(dict.fromkeys(kind for kind, _ in order)) == kinds
