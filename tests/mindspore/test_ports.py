"""`compare` and `diff` between a PyTorch run and its MindSpore port."""

import json

import mindspore as ms
import numpy as np
import pytest
import torch
from mindspore import nn
from mindspore.experimental import optim

from monitor import TrainerMon
from monitor.cli.main import main
from tests.mindspore.harness import data, train

STEPS = 3
#: `nn.Adam` adds it before the bias correction, and torch after. One this small makes no difference.
EPS = 1e-20


def ids(step):
    return np.random.default_rng(step).integers(0, 11, (4, 5))


class Original(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = torch.nn.Embedding(11, 8)
        self.block = torch.nn.Sequential(torch.nn.LayerNorm(8), torch.nn.Linear(8, 8), torch.nn.GELU())
        self.norm = torch.nn.BatchNorm1d(8)
        self.gamma = torch.nn.Parameter(torch.ones(8))

    def forward(self, ids):
        x = self.embed(ids)
        return self.norm((x + self.gamma * self.block(x)).reshape(20, 8))


class Port(nn.Cell):
    def __init__(self, epsilon=1e-5, approximate=False):
        super().__init__()
        self.embed = nn.Embedding(11, 8)
        self.block = nn.SequentialCell(nn.LayerNorm((8,), epsilon=epsilon), nn.Dense(8, 8), nn.GELU(approximate))
        self.norm = nn.BatchNorm1d(8)
        self.gamma = ms.Parameter(ms.ops.ones(8))

    def construct(self, ids):
        x = self.embed(ids)
        return self.norm((x + self.gamma * self.block(x)).reshape(20, 8))


Port.__name__ = "Original"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    model = Original()
    for seed, parameter in enumerate(model.parameters()):
        parameter.data = torch.from_numpy(0.6 * data(seed, *parameter.shape))
    optimizer = torch.optim.Adam(model.parameters(), 0.01, eps=EPS)
    with TrainerMon(output_dir=tmp_path_factory.mktemp("original"), strict=True).monitor(model, optimizer) as mon:
        for step in range(STEPS):
            optimizer.zero_grad()
            (model(torch.from_numpy(ids(step))) - torch.from_numpy(data(step, 20, 8))).square().mean().backward()
            optimizer.step()
    return mon.output_dir


@pytest.fixture
def port(record):
    def run(optimizer=lambda each: nn.Adam(each, 0.01, eps=EPS), **options):
        model = Port(**options).set_train()
        for seed, parameter in enumerate(model.trainable_params()):
            parameter.set_data(ms.Tensor(0.6 * data(seed, *parameter.shape)))
        recording = record(model, optimizer := optimizer(model.trainable_params()))
        train(
            model,
            optimizer,
            STEPS,
            lambda model, step: (model(ms.Tensor(ids(step))) - ms.Tensor(data(step, 20, 8))).square().mean(),
        )
        return recording.run.path

    return run


@pytest.fixture
def command(capsys):
    def run(*words):
        capsys.readouterr()
        return main([*map(str, words), "--json"]), json.loads(capsys.readouterr().out)

    return run


def test_a_faithful_port_has_no_difference(original, port, command):
    faithful = port()
    for runs in ((original, faithful), (faithful, original)):
        status, found = command("compare", *runs)
        assert (status, found["first_difference"], found["steps"]) == (0, None, "0-2")
        assert found["only_in_a"] == found["only_in_b"] == {"calls": [], "names": []}
        # For each step: the input, 7 outputs and their gradients, 5 rows less the update for 8 parameters, 4 scalars.
        assert found["compared"] == STEPS * (1 + 2 * 7 + 4 * 8 + 4)
        assert command("diff", *runs) == (0, {"added": {}, "removed": {}, "changed": {}})


@pytest.mark.parametrize(
    ("mistake", "place", "changed"),
    [
        ({"approximate": True}, ("forward", "block.2"), {"model.block.2.approximate": ["none", "tanh"]}),
        ({"epsilon": 1e-2}, ("forward", "block.0"), {"model.block.0.eps": [1e-5, 1e-2]}),
        (
            {"optimizer": lambda each: optim.Adam(each, 0.01, betas=(0.9, 0.99), eps=EPS)},
            ("optimizer", "(root)"),
            {"optimizer.betas": [[0.9, 0.999], [0.9, 0.99]]},
        ),
    ],
)
def test_a_planted_difference_is_found(original, port, command, mistake, place, changed):
    faulty = port(**mistake)
    assert command("compare", original, faulty)[0] == 1
    # The two forms of GELU are so close that the default tolerance sees them only in backward.
    status, found = command("compare", original, faulty, "--tolerance=2e-5")
    first = found["first_difference"]
    assert (status, first["step"], first["phase"], first["module"]) == (1, 0, *place)
    assert found["setup"] == {"added": {}, "removed": {}, "changed": changed}
