"""Training beside other threads, and across them."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.harness import data, mlp, sgd, train
from tests.oracle import Oracle


def in_thread(function, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function, *args).result()


def test_another_threads_model_is_left_alone_even_in_the_middle_of_our_backward(record, said):
    def train_another():
        other, scaler = mlp(1), torch.amp.GradScaler("cpu")
        torch.autograd.grad(other(batch := data(9).requires_grad_()).sum(), batch)
        scaler.scale(other(data(9)).sum()).backward()
        torch.nn.utils.clip_grad_norm_(other.parameters(), 0.1)
        scaler.scale(torch.ones(()))

    def interrupted_loss(model, step):
        in_thread(train_another)
        (hidden := model[1](model[0](data(step)))).register_hook(lambda _: in_thread(train_another))
        return model[2](hidden).square().mean()

    oracle = Oracle(twin := mlp(), sgd(twin)).train(3, interrupted_loss)
    recording = record(model := mlp(), optimizer := sgd(model))
    losses = train(model, optimizer, 3, interrupted_loss)
    oracle.assert_matches(recording.rows(), kinds={"activation_grad", "grad"})
    assert list(recording.scalar("overview/loss").values()) == pytest.approx(losses) and not said()


@pytest.mark.parametrize("moved", ["all", "backward"])
def test_training_may_run_on_other_threads_than_the_one_that_attached(record, moved):
    recording, losses = record(model := mlp(), optimizer := sgd(model)), []
    for step in range(2):
        if moved == "all":
            losses += in_thread(train, model, optimizer, 1)
        else:
            optimizer.zero_grad()
            in_thread((loss := model(data(step)).square().mean()).backward)
            optimizer.step()
            losses.append(loss.item())
    assert list(recording.scalar("overview/loss").values()) == pytest.approx(losses)
    assert recording.steps("activation_grad") == [0, 1]


@pytest.mark.parametrize("scales_there", [False, True])
def test_a_loss_may_be_scaled_on_either_side_of_the_move_to_another_thread(record, scales_there):
    recording, scaler, losses = record(model := mlp(), optimizer := sgd(model)), torch.amp.GradScaler("cpu"), []
    for step in range(3):
        optimizer.zero_grad()
        losses.append((loss := model(data(step)).square().mean()).item())
        if scales_there:
            in_thread(lambda loss: scaler.scale(loss).backward(), loss)
        else:
            in_thread(scaler.scale(loss).backward)
        scaler.step(optimizer)
        scaler.update()
    assert list(recording.scalar("overview/loss").values()) == pytest.approx(losses)
