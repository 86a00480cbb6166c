"""The torch-ops kernel, and NCCL, on a CUDA device."""

import pytest
import torch

from tests.harness import assert_same_weights, data, mlp, sgd, train
from tests.oracle import Oracle, assert_row

pytestmark = pytest.mark.gpu


def test_on_cuda_statistics_are_true_and_training_is_bit_identical(record):
    def loss_of(model, step):
        return model(data(step).cuda()).square().mean()

    twin, model = mlp().cuda(), mlp().cuda()
    oracle = Oracle(twin, sgd(twin, momentum=0.9), inputs=True).train(3, loss_of)
    recording = record(model, optimizer := sgd(model, momentum=0.9), preset="full")
    train(model, optimizer, 3, loss_of)
    oracle.assert_matches(recording.rows())
    assert_same_weights(model, twin)


def test_on_cuda_a_step_never_waits_for_the_device(record):
    model, batch, scaler = mlp().cuda(), data(0).cuda(), torch.amp.GradScaler("cuda")
    recording = record(model, optimizer := torch.optim.AdamW(model.parameters(), fused=True), preset="full")
    try:
        for _ in range(3):
            scaler.scale(loss := model(batch).square().mean()).backward()
            recording.mon.log(x=loss)
            scaler.step(optimizer)
            scaler.update()
            torch.cuda.set_sync_debug_mode("error")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert recording.steps("grad") == [0, 1, 2]


def test_on_nccl_collectives_are_measured_and_placed_also_from_the_devices_backward_thread(record, tmp_path):
    torch.distributed.init_process_group("nccl", init_method=(tmp_path / "store").as_uri(), rank=0, world_size=1)
    try:
        model = torch.nn.parallel.DistributedDataParallel(mlp().cuda())
        recording = record(model, optimizer := sgd(model))
        torch.distributed.all_reduce(tensor := data(0).cuda())
        train(model, optimizer, 1, lambda model, step: model(tensor).square().mean())
        calls = recording.run.collectives("all_reduce").to_pylist()
    finally:
        torch.distributed.destroy_process_group()
    assert [(call["phase"], call["observed"]) for call in calls] == [("", True), ("backward", True)]
    assert "harness.py[" in calls[1]["site"]
    by_hand, bucket = recording.rows("comm", name="all_reduce/*").values()
    assert_row(by_hand, tensor)
    assert_row(bucket, torch.cat([each.grad.flatten() for each in model.parameters()]))
