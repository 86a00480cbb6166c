"""One model and one global batch, trained in every way that torch can spread them over ranks."""

import contextlib
from dataclasses import dataclass
from functools import partial

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel

from tests.harness import data

STEPS, BATCH, MICRO_BATCHES, WIDTH = 3, 24, 2, 6
MAX_NORM = 0.1
SGD = {"lr": 0.1, "momentum": 0.9}


def device():
    is_on_gpu = dist.is_initialized() and dist.get_backend() == "nccl"
    return torch.device("cuda", torch.cuda.current_device()) if is_on_gpu else torch.device("cpu")


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 12)
        self.down = nn.Linear(12, WIDTH)

    def forward(self, x):
        return x + self.down(self.up(self.norm(x)).tanh())


class Net(nn.Module):
    """The stem is cut unevenly over 4 ranks, and the head has one row, which leaves all shards but one empty."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem = nn.Linear(5, WIDTH)
        self.blocks = nn.ModuleDict({str(index): Block() for index in range(4)})
        self.head = nn.Linear(WIDTH, 1)
        # In float64, the order in which ranks add up makes no difference that a test could mistake for a fault.
        self.to(device(), torch.float64)

    def forward(self, x):
        x = x if self.stem is None else self.stem(x)
        for block in self.blocks.values():
            x = block(x)
        return x if self.head is None else self.head(x)


def global_batch(step):
    return data(step, BATCH, 5).to(device(), torch.float64)


def loss_of(output, target=None):
    return (output - 1).square().mean()


@dataclass
class Setup:
    model: nn.Module
    #: This rank's part of the batch, and how many parts there are.
    part: tuple[int, int] = (0, 1)
    optimizer: object = None
    no_sync: object = contextlib.nullcontext
    clip: object = None
    after_backward: object = lambda: None
    schedule: object = None

    def __post_init__(self):
        self.optimizer = self.optimizer or torch.optim.SGD(self.model.parameters(), **SGD)

    def backward(self, step):
        batch = global_batch(step).chunk(self.part[1])[self.part[0]]
        if self.schedule is not None:
            return self.schedule(batch)
        for index, micro_batch in enumerate(batch.chunk(MICRO_BATCHES)):
            with self.no_sync() if index < MICRO_BATCHES - 1 else contextlib.nullcontext():
                (loss_of(self.model(micro_batch)) / MICRO_BATCHES).backward()
        return self.after_backward()

    def train(self):
        for step in range(STEPS):
            self.optimizer.zero_grad()
            self.backward(step)
            if self.clip:
                self.clip()
            self.optimizer.step()

    def bits(self):
        tensors = [getattr(each, "_local_tensor", each).detach() for each in self.model.parameters()]
        return [each.cpu().numpy().tobytes() for each in tensors] + [torch.get_rng_state().numpy().tobytes()]


def _clipping(model):
    return lambda: nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)


def _data_parallel():
    return dist.get_rank(), dist.get_world_size()


def _mesh(**sizes):
    return init_device_mesh(device().type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def ddp(**options):
    model = DistributedDataParallel(Net(), **options)
    return Setup(model, _data_parallel(), no_sync=model.no_sync, clip=_clipping(model))


def zero():
    model = DistributedDataParallel(Net())
    return Setup(model, _data_parallel(), ZeroRedundancyOptimizer(model.parameters(), torch.optim.SGD, **SGD))


def by_hand():
    model = Net()

    def reduce():
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
            parameter.grad.data /= dist.get_world_size()

    return Setup(model, _data_parallel(), after_backward=reduce)


def by_hand_in_backward():
    model, handles = Net(), []

    def start(parameter):
        if is_last:
            handles.append(dist.all_reduce(parameter.grad, async_op=True))

    @contextlib.contextmanager
    def no_sync():
        is_last.clear()
        yield
        is_last.append(True)

    def finish():
        while handles:
            handles.pop().wait()
        for parameter in model.parameters():
            parameter.grad.data /= dist.get_world_size()

    is_last = []
    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(start)
    return Setup(model, _data_parallel(), no_sync=no_sync, after_backward=finish)


def fsdp1_with_replicas():
    """The head is a unit of its own, which is not sharded. Every micro-batch is reduced."""
    model, options = Net(), {"device_id": device(), "use_orig_params": True}
    model.head = FullyShardedDataParallel(model.head, sharding_strategy=ShardingStrategy.NO_SHARD, **options)
    return Setup(FullyShardedDataParallel(model, **options), _data_parallel())


def fsdp1(**options):
    model = FullyShardedDataParallel(Net(), auto_wrap_policy=ModuleWrapPolicy([Block]), device_id=device(), **options)

    def clip():
        """What FSDP's own method does, but that one refuses float64."""
        gradients = [each.grad for each in model.parameters() if each.grad is not None]
        dist.all_reduce(squares := sum(each.square().sum() for each in gradients))
        for gradient in gradients:
            gradient.mul_(MAX_NORM / (squares.sqrt() + 1e-6))

    return Setup(model, _data_parallel(), no_sync=model.no_sync, clip=None if "sharding_strategy" in options else clip)


def _fully_shard(model, mesh, **options):
    for module in [*model.blocks.values(), model]:
        fully_shard(module, mesh=mesh, **options)

    @contextlib.contextmanager
    def no_sync():
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)

    return no_sync


def fsdp2(**sizes):
    no_sync = _fully_shard(model := Net(), _mesh(**sizes))
    return Setup(model, _data_parallel(), no_sync=no_sync, clip=_clipping(model))


def fsdp2_with_replicas():
    """FSDP leaves the head alone, and the script reduces that by hand."""
    model = Net()
    _fully_shard(model, _mesh(dp=2), ignored_params=set(model.head.parameters()))

    def average(parameter):
        dist.all_reduce(parameter.grad)
        parameter.grad /= 2

    for parameter in model.head.parameters():
        parameter.register_post_accumulate_grad_hook(average)
    return Setup(model, _data_parallel())


def _tensor_parallel(mesh):
    model = Net()
    for block in model.blocks.values():
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    return model


def tensor_parallel():
    return Setup(_tensor_parallel(_mesh(tp=2)))


def fsdp2_and_tensor_parallel():
    mesh = _mesh(dp=2, tp=2)
    no_sync = _fully_shard(model := _tensor_parallel(mesh["tp"]), mesh["dp"])
    return Setup(model, (mesh["dp"].get_local_rank(), 2), no_sync=no_sync)


def _stage_module(index, stages):
    model = Net()
    for name in [name for name in model.blocks if int(name) * stages // 4 != index]:
        del model.blocks[name]
    model.stem, model.head = model.stem if index == 0 else None, model.head if index == stages - 1 else None
    return model


def pipeline(schedule_class, data_parallel=1):
    mesh = _mesh(pp=2, dp=data_parallel)
    index = mesh["pp"].get_local_rank()
    model = _stage_module(index, 2)
    if data_parallel > 1:
        _fully_shard(model, mesh["dp"])
    stage = pipelining.PipelineStage(model, index, 2, device(), group=mesh["pp"].get_group())
    schedule = schedule_class(stage, MICRO_BATCHES, loss_fn=loss_of)

    def step(batch):
        schedule.step(batch) if index == 0 else schedule.step(target=batch)

    return Setup(model, (mesh["dp"].get_local_rank(), data_parallel), schedule=step)


def zero_bubble():
    """Two stages on each rank. Only the very first runs `backward`; the others' gradients are assigned."""
    rank = dist.get_rank()
    modules = [_stage_module(index, 4) for index in (rank, rank + 2)]
    stages = [pipelining.PipelineStage(module, rank + 2 * i, 4, device()) for i, module in enumerate(modules)]
    schedule = pipelining.ScheduleInterleavedZeroBubble(stages, MICRO_BATCHES, loss_fn=loss_of)
    model = nn.Module()
    model.stem, model.head = modules[0].stem, modules[1].head
    model.blocks = nn.ModuleDict({**modules[0].blocks, **modules[1].blocks})
    return Setup(model, schedule=lambda batch: schedule.step(target=batch) if rank else schedule.step(batch))


#: The number of ranks, and the function that builds each one's part.
STRATEGIES = {
    "ddp": (2, ddp),
    "ddp_3_ranks": (3, partial(ddp, bucket_cap_mb=0.001, gradient_as_bucket_view=True)),
    "zero": (2, zero),
    "by_hand": (2, by_hand),
    "by_hand_in_backward": (2, by_hand_in_backward),
    "fsdp1_with_replicas": (2, fsdp1_with_replicas),
    "fsdp1": (2, fsdp1),
    "fsdp1_original_parameters": (3, partial(fsdp1, use_orig_params=True)),
    "fsdp1_no_shard": (2, partial(fsdp1, sharding_strategy=ShardingStrategy.NO_SHARD)),
    "fsdp2": (4, partial(fsdp2, dp=4)),
    "fsdp2_with_replicas": (2, fsdp2_with_replicas),
    "hsdp": (4, partial(fsdp2, replicate=2, shard=2)),
    "tensor_parallel": (2, tensor_parallel),
    "fsdp2_and_tensor_parallel": (4, fsdp2_and_tensor_parallel),
    "gpipe": (2, partial(pipeline, pipelining.ScheduleGPipe)),
    "1f1b_and_fsdp2": (4, partial(pipeline, pipelining.Schedule1F1B, 2)),
    "zero_bubble": (2, zero_bubble),
}
