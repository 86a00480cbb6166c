"""Parameters that each rank has for itself, or that the script reduces itself."""

import math
import warnings

import pytest
import torch.distributed as dist
from torch import nn
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec
from torch.nn.parallel import DistributedDataParallel

from monitor import TrainerMon, open_run
from tests.harness import Function, data, mlp, overview, sgd, train
from tests.ranks import SAID, on_ranks, reduce_flat
from tests.test_board_routes import Board, cells

pytestmark = pytest.mark.slow


def squares(tensors):
    return sum(each.detach().double().square().sum().item() for each in tensors)


def train_experts(rank):
    """Two experts, whose norms are next to each other. Ranks 2 and 3 have copies of them."""
    inner = mlp()
    inner[2].weight.data *= 1 + 1e-5 * (rank % 2)
    inner[2].bias.data *= 1 + 1e-5 * (rank % 2)
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(inner, ["2.weight", "2.bias"])
    with TrainerMon(output_dir="run", strict=True).monitor(
        model := DistributedDataParallel(inner), opt := sgd(model, 1e-5)
    ):
        train(model, opt, 1, lambda model, step: model(data(rank % 2)).square().mean())
    return [
        [squares(map(part, layer.parameters())) for layer in inner[::2]] for part in (lambda p: p, lambda p: p.grad)
    ]


@pytest.mark.parametrize("ranks", [2, 4])
def test_experts_that_ddp_ignores_count_once_each(ranks):
    first, second = on_ranks(ranks, train_experts)[:2]
    weights, gradients = (math.sqrt(sum(own) + other[1]) for own, other in zip(first, second, strict=True))
    run = open_run("run")
    assert overview(run, "weight_norm", merged=True) == {0: pytest.approx(weights)}
    assert overview(run, "grad_norm", merged=True) == {0: pytest.approx(gradients)}
    assert cells(Board().ask("scalars", run="run"))["overview/grad_norm", 0, 0][1] == pytest.approx(gradients)
    assert run.stats("weight", "*.weight", merged=True)["count"].to_pylist() == [6 * 16, 2 * 16 * 3]


def train_ignored_replicas(rank, is_flat):
    """DDP ignores an expert that is frozen, and a layer that the script averages itself."""
    inner = mlp().append(nn.Linear(3, 3)).append(nn.Linear(3, 3).requires_grad_(False))
    inner[4].weight.data += rank
    ignored = [name for name, _ in inner.named_parameters() if name[0] in "34"]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(inner, ignored)
    with TrainerMon(output_dir="run", strict=True).monitor(model := DistributedDataParallel(inner), opt := sgd(model)):
        model(data(rank)).square().mean().backward()
        for parameter in () if is_flat else inner[3].parameters():
            dist.all_reduce(parameter.grad)
        if is_flat:
            reduce_flat(inner[3].parameters())
        opt.step()
    gradients = squares(each.grad for each in inner[:4].parameters())
    return gradients, squares(inner.parameters()), squares([inner[4].weight])


@pytest.mark.parametrize("is_flat", [False, True])
def test_replicas_that_ddp_ignores_count_once_beside_experts(is_flat):
    (gradients, weights, _), (_, _, other_expert) = on_ranks(2, train_ignored_replicas, is_flat)
    assert overview(open_run("run"), "grad_norm", merged=True) == {0: pytest.approx(math.sqrt(gradients))}
    assert overview(open_run("run"), "weight_norm", merged=True) == {
        0: pytest.approx(math.sqrt(weights + other_expert))
    }


def reduce_metrics(rank):
    """As many as the second optimizer has values."""
    weights, model = nn.Linear(1, 2, bias=False), DistributedDataParallel(mlp())
    optimizers = [sgd(model), sgd(weights)]
    with TrainerMon(output_dir="run", strict=True).monitor([model, weights], optimizers):
        (losses := model(data(rank)).square().mean() * weights.weight[:, 0]).sum().backward()
        total = squares(each.grad for part in (model, weights) for each in part.parameters())
        dist.all_reduce(losses.detach())
        for parameter in model.parameters():
            parameter.grad.data.clamp_(-1e-3, 1e-3)
        for optimizer in optimizers:
            optimizer.step()
    return math.sqrt(total)


def test_metrics_that_are_reduced_under_ddp_are_not_taken_for_gradients():
    norm, _ = on_ranks(2, reduce_metrics)
    assert overview(open_run("run"), "grad_norm", ranks=0) == {0: pytest.approx(norm)}


def train_in_turns(rank):
    models, norms = {"maker": mlp(), "critic": nn.Linear(3, 1)}, {}
    optimizers = {name: sgd(each) for name, each in models.items()}
    with TrainerMon(output_dir="run", strict=True).monitor(models, optimizers):
        for step in range(3):
            total = 0
            for name, optimizer in optimizers.items():
                optimizer.zero_grad()
                models["critic"](models["maker"](data(step + 10 * rank))).square().mean().backward()
                reduce_flat(models[name].parameters())
                total += squares(each.grad for each in models[name].parameters())
                optimizer.step()
            norms[step] = math.sqrt(total)
    return norms


def test_each_optimizers_gradients_are_read_after_their_own_flat_reduction():
    norms, _ = on_ranks(2, train_in_turns)
    assert overview(open_run("run"), "grad_norm", merged=True) == pytest.approx(norms)


def train_beside_a_sharded_table(rank):
    """As under TorchRec's wrapper, whose optimizer has a ShardedTensor for each table that backward updates."""
    warnings.simplefilter("ignore")
    table = sharded_tensor.ones(ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"]), 4, 2)
    wrapped = DistributedDataParallel(mlp())
    model = Function(lambda self, x: self._dmp_wrapped_module(x), _dmp_wrapped_module=wrapped)
    (optimizer := sgd(model)).param_groups[0]["params"].insert(0, table)
    optimizer.state[table] = {"momentum": table}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with TrainerMon(output_dir="run", strict=True).monitor(model, optimizer):
            train(model, optimizer, 2, lambda model, step: model(data(step + 10 * rank)).square().mean())
    return SAID, [each.filename for each in caught if "monitor" in each.filename.split("/")[-3:]]


def test_sharded_tensors_get_one_note_and_torchrecs_wrapper_is_no_part_of_a_name():
    said, warned_in = on_ranks(2, train_beside_a_sharded_table)[0]
    assert ["ShardedTensors" in each for each in said] == [True] and not warned_in
    assert open_run("run").stats("weight", ranks=0, steps=0)["name"].to_pylist()[0] == "0.weight"
