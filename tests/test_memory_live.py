"""Memory by category in a live run, and the alert when an allocation really fails."""

from collections import OrderedDict

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils.checkpoint import checkpoint

from monitor import TrainerMon, open_run
from monitor.cli.main import main
from tests.harness import Function, run_python, script, train
from tests.ranks import on_ranks
from tests.test_memory import MATRIX, OUTPUT, ROWS, WIDTH, layers

#: More than a 64-bit process can address.
IMPOSSIBLE = 2**52


def loss_of(model, step):
    return model(torch.randn(ROWS, WIDTH)).sum()


def sizes(run, step=0, **filters):
    rows = run.scalars("system/*_bytes", **filters).to_pylist()
    return {row["name"][len("system/") : -len("_bytes")]: row["value"] for row in rows if row["step"] == step}


def test_categories_equal_a_count_by_hand_and_recur(record):
    model = layers()
    recording = record(model, optimizer := torch.optim.AdamW(model.parameters()))
    train(model, optimizer, 102, lambda model, step: model(torch.randn(ROWS if step else 2 * ROWS, WIDTH)).sum())
    for step, inputs in ((0, 2), (100, 1)):
        found = sizes(recording.run, step)
        assert found["weights"] == found["gradients"] == 4 * MATRIX
        assert (found["optimizer_state"], found["activations"]) == (4 * (2 * MATRIX + 4), inputs * 5 * OUTPUT)
    assert list(recording.scalar("system/weights_bytes")) == [0, 100]


def test_optimizer_state_that_the_graph_saves_is_no_activation(record):
    """As in a penalty that Adam's second moment weighs."""

    def penalised(model, step):
        return loss_of(model, step) + sum((each * optimizer.state[each]["exp_avg_sq"]).sum() for each in weights)

    optimizer = torch.optim.AdamW(weights := list((model := layers()).parameters()))
    train(model, optimizer, 1, loss_of)
    recording = record(model, optimizer)
    train(model, optimizer, 1, penalised)
    assert sizes(recording.run)["activations"] == 5 * OUTPUT


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_checkpoint_keeps_its_input_and_is_not_run_again_to_be_counted(record, is_reentrant):
    calls = []
    inner = Function(lambda self, x: calls.append(1) or self.rest(x), rest=layers())
    model = Function(
        lambda self, x: checkpoint(self.inner, x.requires_grad_(), use_reentrant=is_reentrant), inner=inner
    )
    recording = record(model, optimizer := torch.optim.SGD(model.parameters()))
    train(model, optimizer, 1, loss_of)
    assert (sizes(recording.run)["activations"], len(calls)) == (OUTPUT, 2)


def train_on_two(rank):
    for name, wrap in (("ddp", nn.parallel.DistributedDataParallel), ("fsdp", fully_shard)):
        model = wrap(layers())
        with TrainerMon({"output_dir": name, "strict": True}).monitor(
            model, sgd := torch.optim.SGD(model.parameters())
        ):
            train(model, sgd, 1, loss_of)


def test_each_rank_counts_its_own_shards_and_buckets():
    on_ranks(2, train_on_two)
    ddp, fsdp = sizes(open_run("ddp"), ranks=[1]), sizes(open_run("fsdp"), ranks=[1])
    assert ddp["weights"] == ddp["communication_buffers"] == 4 * MATRIX
    assert fsdp["weights"] == fsdp["gradients"] == 2 * MATRIX


class Greedy(nn.Module):
    phase = None

    def forward(self, x):
        self.take("forward")
        if (output := x.sin()).requires_grad:
            output.register_hook(lambda _: self.take("backward"))
        return output

    def take(self, phase):
        if phase == self.phase:
            torch.empty(IMPOSSIBLE, dtype=torch.uint8)


@pytest.mark.parametrize("phase", ["forward", "backward"])
def test_a_failed_allocation_names_the_module_and_the_largest_holders(record, phase):
    model = nn.Sequential(OrderedDict(blocks=layers(), greedy=Greedy(), head=layers(1)))
    recording = record(model, optimizer := torch.optim.SGD(model.parameters(), 1e-6))
    train(model, optimizer, 2, loss_of)
    model.greedy.phase = phase
    with pytest.raises(RuntimeError, match="can't allocate memory"):
        train(model, optimizer, 1, loss_of)
    [alert] = recording.run.alerts()
    assert (alert.rule, alert.severity, alert.step, alert.name) == ("out_of_memory", "error", 2, "greedy")
    assert alert.message == (
        f"memory ran out in the {phase} pass of greedy, at a request for 4,096 TiB. "
        "The largest holder: activations of blocks.*.* (5): 2.5 MiB."
    )
    assert "weights of blocks.*.* (4): 1 MiB" in alert.evidence
    assert sizes(recording.run, 2)["activations"] == 5 * OUTPUT


def test_a_script_that_goes_on_gets_a_warning_and_other_errors_get_nothing(record):
    model = nn.Sequential(layers(), greedy := Greedy())
    recording = record(model, optimizer := torch.optim.SGD(model.parameters(), 1e-6), alerts={"stop_on": "error"})
    with pytest.raises(RuntimeError, match="shapes"):
        model(torch.ones(3))
    train(model, optimizer, 1, loss_of)
    greedy.phase = "forward"
    with pytest.raises(RuntimeError):
        loss_of(model, 0)
    greedy.phase = None
    train(model, optimizer, 3, loss_of)
    [alert] = recording.run.alerts()
    assert (alert.severity, alert.step) == ("warning", 1) and alert.message.endswith("Training went on.")


@pytest.mark.parametrize(
    ("fault", "place"),
    [
        ("optimizer.register_step_pre_hook(fail)", "in the optimizer"),
        ("model.blocks[1].register_forward_pre_hook(fail)", "in the forward pass of blocks.1"),
    ],
)
def test_diagnose_explains_a_script_that_died_of_it_on_a_step_without_hooks(fault, place, capsys):
    body = f"""
    def fail(*args):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 20.00 MiB. GPU 0 has a total capacity")
    TrainerMon({{"output_dir": "run", "every": 10}}).monitor(model, optimizer)
    step(), step()
    {fault}
    step()
    """
    assert "OutOfMemoryError" in run_python(script(body), check=False).stderr
    assert main(["diagnose", "run"]) == 1
    assert f"ran out {place}, at a request for 20 MiB." in " ".join(capsys.readouterr().out.split())


def test_gradients_count_though_each_optimizer_frees_its_own_at_once(record):
    model = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, 1))
    recording = record(model, optimizers := [torch.optim.SGD(each.parameters(), 0.1) for each in model])
    loss_of(model, 0).backward()
    for optimizer in optimizers:
        optimizer.step()
        optimizer.zero_grad()
    assert recording.scalar("system/gradients_bytes") == {0: sum(each.nbytes for each in model.parameters())}
