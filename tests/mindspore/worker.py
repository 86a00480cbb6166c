"""What `msrun` runs for test_ranks.py. Each monitor has a folder of its own."""

import mindspore as ms
import numpy as np
from mindspore import Tensor, nn, ops
from mindspore.communication import get_rank, init
from mindspore.mint.distributed import all_reduce, broadcast

from monitor import TrainerMon
from tests.mindspore.harness import Function, data, gradients, net

NAN_STEP, NAN_RANK = 2, 1


def given(rank, size):
    return data(10 * size + rank, size)


def mint_sync():
    all_reduce(Tensor(given(get_rank(), 3)))
    broadcast(Tensor(given(get_rank(), 4)), 1)


def mint_async():
    handles = [all_reduce(Tensor(given(get_rank(), 5)), async_op=True)]
    handles.append(broadcast(Tensor(given(get_rank(), 6)), 0, async_op=True))
    for handle in reversed(handles):
        handle.wait()


def ops_sync():
    ops.communication.all_reduce(Tensor(given(get_rank(), 7)))
    ops.communication.broadcast(Tensor(given(get_rank(), 8)), 1)


def ops_async():
    ops.communication.all_reduce(Tensor(given(get_rank(), 9)), async_op=True).wait()
    ops.communication.broadcast(Tensor(given(get_rank(), 10)), 0, async_op=True).wait()


def never_waited():
    all_reduce(Tensor(given(get_rank(), 11)), async_op=True)


def in_forward(cell, x):
    all_reduce(Tensor(given(get_rank(), 12)))
    return x * 1


def reduce_by_hand(grads):
    for each in grads:
        all_reduce(each)
    return tuple(each / 2 for each in grads)


def loss_of(model, step):
    return model(Tensor(data(2 * step + get_rank()))).square().mean()


def build():
    model = net()
    return model, nn.Momentum(model.trainable_params(), 0.05, 0.9)


def communicate():
    model, optimizer = build()
    model.body[2] = Function(in_forward)
    configs = {
        "all": {"collectives": {"pre": True}},
        "filtered": {"collectives": {"include": [r"\] mint_"], "skip": ["mint_async"]}},
        "listed": {"collectives": {"log_only": True}},
        "second": {"ranks": [1]},
    }
    monitors = [
        TrainerMon(each, output_dir=name, strict=True).monitor(model, optimizer) for name, each in configs.items()
    ]
    for function in (mint_sync, mint_async, ops_sync, ops_async, never_waited):
        function()
    optimizer(reduce_by_hand(gradients(model, optimizer, 0, loss_of)[1]))
    for monitor in monitors:
        monitor.close()


def train(folder, steps, reduce=reduce_by_hand, has_nan=False):
    model, optimizer = build()
    monitor = TrainerMon(output_dir=folder, strict=True).monitor(model, optimizer)
    is_faulty = lambda: has_nan and (monitor.step, get_rank()) == (NAN_STEP, NAN_RANK)  # noqa: E731
    model.body[2] = Function(lambda cell, x: x * (np.nan if is_faulty() else 1.0))
    reduce = reduce or nn.DistributedGradReducer(optimizer.parameters, mean=True, degree=2)
    with monitor:
        for step in range(steps):
            optimizer(ops.clip_by_global_norm(reduce(gradients(model, optimizer, step, loss_of)[1]), 0.1))


if __name__ == "__main__":
    ms.set_device("CPU")
    init("mccl")
    communicate()
    train(None, 2)
    train("reducer", 1, None)
    train("nan", 3, has_nan=True)
    train("unreduced", 2, tuple)
