"""Each run stores how it was set up, and no secret."""

import json
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn
from torch.profiler import profile

from monitor import TrainerMon, open_run
from monitor.cli.main import main
from monitor.probes.snapshot_fingerprints import as_text, fingerprint_parts
from monitor.records import Frame
from monitor.setups import diff, of_run
from monitor.stats import Moments
from monitor.store import writer as store_writer
from monitor.torch_private import stacks
from tests.generated import Rank
from tests.harness import Function, build, data, mlp, needs_torchscript, run_python, script, sgd, train
from tests.ranks import on_ranks
from tests.test_diff import SHAPED


def normed(eps=1e-5, approximate="none"):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.LayerNorm(8, eps), nn.GELU(approximate), nn.Linear(8, 3))


@pytest.fixture
def setup_of(record):
    def run(model, batch=None, lr=0.1, **config):
        recording = record(model, optimizer := sgd(model, lr), **config)
        train(model, optimizer, 3, lambda model, step: model(data(step) if batch is None else batch).float().sum())
        return of_run(recording.run.path)

    return run


def test_a_setup_holds_what_the_script_chose(setup_of, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["/some/where/train.py", "--num-layers", "24", "--bf16"])
    for name, value in {"NCCL_ALGO": "Ring", "EDITOR": "vi", "NCCL_COMM_ID": "host:1", "TORCH_LOG": "/tmp/1"}.items():
        monkeypatch.setenv(name, value)
    model = normed()
    torch.manual_seed(1234)
    setup = setup_of(model)
    expected = {
        "versions.torch": torch.__version__,
        "numerics.autocast": None,
        "numerics.parameter_dtypes": ["float32"],
        "numerics.threads": torch.get_num_threads(),
        "numerics.matmul_precision": "highest",
        "numerics.compiled": False,
        "parallel.world_size": 1,
        "parallel.wrappers": [],
        "seed": 1234,
        "script": "train.py",
        "arguments.num_layers": 24,
        "arguments.bf16": True,
        "model.1.class": "LayerNorm",
        "model.0.weight.shape": [8, 6],
        "optimizer.class": "SGD",
        "fingerprints.batch_shapes": ["[5, 6] float32"],
        "env.NCCL_ALGO": "Ring",
    }
    assert {key: setup[key] for key in expected} == expected
    assert not {"env.EDITOR", "env.NCCL_COMM_ID", "env.TORCH_LOG"} & set(setup)


@pytest.mark.parametrize("config", [{}, {"preset": "light"}, {"kernel": "torch", "every": 2}])
def test_each_planted_change_shows_as_just_itself(setup_of, config):
    base = setup_of(normed())

    def changed(model, **options):
        difference = diff(base, setup_of(model, **options, **config))
        assert not (difference.added or difference.removed)
        return difference.changed

    assert changed(normed()) == {}
    assert changed(normed(eps=1e-6)) == {"model.1.eps": [1e-5, 1e-6]}
    assert changed(normed(approximate="tanh")) == {"model.2.approximate": ["none", "tanh"]}
    assert changed(normed(), lr=0.2) == {"optimizer.lr": [0.1, 0.2]}
    assert list(changed(normed(), batch=data(0)[[1, 0, 2, 3, 4]])) == ["fingerprints.batch"]
    swapped = normed()
    swapped[0].weight.data = swapped[0].weight.data.flip(0)
    assert list(changed(swapped)) == ["fingerprints.weights"]
    with torch.autocast("cpu", torch.bfloat16):
        assert changed(normed()) == {"numerics.autocast": [None, "bfloat16"]}


def test_autocast_inside_the_model_and_training_in_eval_mode_are_seen(setup_of):
    inside = torch.autocast("cpu", torch.bfloat16)(lambda self, batch: self.inner(batch))
    assert setup_of(Function(inside, inner=mlp()))["numerics.autocast"] == "bfloat16"
    assert setup_of(mlp().eval())["fingerprints.batch"] == setup_of(mlp())["fingerprints.batch"] is not None


def test_a_compiled_model_keeps_its_names(setup_of):
    difference = diff(setup_of(mlp()), setup_of(torch.compile(mlp(), backend="eager")))
    assert difference.as_json() == {"added": {}, "removed": {}, "changed": {"numerics.compiled": [False, True]}}


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.bfloat16, torch.int64, torch.uint8])
def test_a_fingerprint_changes_with_any_bit_and_any_swap_but_not_with_the_layout(dtype):
    tensor = torch.arange(1, 11).to(dtype).view(2, 5)
    others = [tensor.flatten()[[*range(at), at + 1, at, *range(at + 2, 10)]] for at in range(9)]
    for bit in range(8 * tensor.nbytes):
        others.append(tensor.clone())
        others[-1].view(torch.uint8).view(-1)[bit // 8] ^= 1 << bit % 8
    prints = [as_text(sum(fingerprint_parts([each], True))) for each in [tensor, tensor.T.contiguous().T, *others]]
    assert prints[0] == prints[1]
    assert prints[0] not in prints[2:]


def test_it_is_written_once_off_the_training_thread_and_reads_nothing_on_the_host(record, monkeypatch):
    written, write_json = [], store_writer.write_json

    def spy(path, content):
        written.append((path.name, threading.current_thread().name))
        write_json(path, content)

    monkeypatch.setattr(store_writer, "write_json", spy)
    recording = record(model := mlp(), optimizer := sgd(model), kernel="torch")
    operations = []
    for _ in range(2):
        with profile() as profiler:
            model(data(0)).sum().backward()
            optimizer.step()
        operations.append({event.name for event in profiler.events()})
        recording.mon.flush()
    assert ["aten::bitwise_xor" in each for each in operations] == [True, False]
    assert "aten::_local_scalar_dense" not in operations[0]
    assert [thread for name, thread in written if name == "setup.json"] == ["trainermon-writer"]


def test_a_late_start_and_a_first_step_that_never_ends_are_stored_too(setup_of, record):
    assert setup_of(mlp(), start_step=2)["fingerprints.step"] == 2
    recording = record(model := mlp(), _optimizer := sgd(model))
    model(data(0)).sum().backward()
    assert not diff(of_run(recording.run.path), setup_of(mlp()))


def test_a_later_setup_of_one_attempt_does_not_replace_the_first():
    rank = Rank(0, 1)
    for step in (0, 50):
        no_rows = rank.table, np.empty(0, np.int32), Moments.from_bytes(b"")
        rank.writer.write(Frame(step, 0.0, *no_rows, {}, setup={"fingerprints.step": step}))
        rank.writer.flush()
    assert of_run("run") == {"fingerprints.step": 0}


def test_an_attempts_folder_gives_the_setup_of_its_own_rank():
    for rank in (Rank(0, 2), Rank(1, 2)):
        no_rows = rank.table, np.empty(0, np.int32), Moments.from_bytes(b"")
        rank.writer.write(Frame(0, 0.0, *no_rows, {}, setup={"seed": rank.number}))
        rank.writer.flush()
        rank.end()
    assert [of_run(each)["seed"] for each in ("run", "run/rank0/attempt0", "run/rank1/attempt0")] == [0, 0, 1]


def test_a_hugging_face_models_config_and_keyword_batch_are_stored(record):
    model, optimizer, loss_of = build("hugging_face")
    recording = record(model, optimizer)
    train(model, optimizer, 1, loss_of)
    setup = of_run(recording.run.path)
    assert (setup["model.(root).config.n_layer"], setup["optimizer.betas"]) == (2, [0.9, 0.999])
    assert setup["model.transformer.wte.weight.tied_to"] == ["lm_head.weight"]
    assert len(setup["fingerprints.batch_shapes"]) == 3


def test_settings_in_dicts_and_in_a_wrapped_models_config_are_stored(setup_of):
    def model(theta, alpha):
        inner = mlp()
        inner.config = inner[0].config = SimpleNamespace(model_type="toy", rope_parameters={"rope_theta": theta})
        inner[2].lora_alpha, inner[2].vocabulary = {"default": alpha}, {str(each): alpha for each in range(100)}
        inner[2].config, inner[2].tokens = SimpleNamespace(port=alpha), {"wandb": f"word{alpha}"}
        torch.manual_seed(0)
        return nn.Sequential(inner)

    changed = diff(setup_of(model(1e4, 8)), setup_of(model(5e5, 64))).changed
    assert {key: list(pair) for key, pair in changed.items() if key.startswith("model.")} == {
        "model.0.config.rope_parameters.rope_theta": [1e4, 5e5],
        "model.0.2.lora_alpha.default": [8, 64],
    }


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@needs_torchscript
def test_lazy_scripted_and_sparse_parts_and_several_optimizers_are_stored(record):
    parts = {"lazy": nn.LazyLinear(6), "unused": nn.LazyLinear(2), "scripted": torch.jit.script(mlp())}
    model = Function(lambda self, batch, mask: self.scripted(self.lazy(batch)), **parts)
    optimizers = {"a": sgd(model.lazy, torch.tensor(0.5)), "b": torch.optim.Adam(model.scripted.parameters())}
    recording = record(model, optimizers)
    model(data(0), mask=torch.eye(2).to_sparse()).sum().backward()
    for optimizer in optimizers.values():
        optimizer.step()
    setup = of_run(recording.run.path)
    assert (setup["optimizer.a.lr"], setup["optimizer.b.class"]) == (0.5, "Adam")
    assert (setup["model.lazy.weight.shape"], setup["model.scripted.0.weight.shape"]) == ([6, 6], [16, 6])


def test_no_secret_is_stored(record, monkeypatch):
    names = ["HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "NCCL_AUTH_TOKEN", "TORCH_API_KEY", "ACCELERATE_PASSWORD"]
    environment = {name: f"leak{number}x" for number, name in enumerate(names)}
    environment |= {"CUDA_MIRROR": "https://me:leak5x@host/", "NCCL_EXTRA": SHAPED[0], "DS_COPY": "leak0x"}
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    words = "--token leak6x --hf-token=leak7x key=leak8x --db postgres://me:leak9x@host/db --user leak1x --lr 0.5"
    monkeypatch.setattr(sys, "argv", ["train.py", *SHAPED, *words.split()])
    model = mlp()
    model.api_key = "leak10x"
    recording = record(model, optimizer := sgd(model))
    train(model, optimizer)
    stored = b"".join(path.read_bytes() for path in recording.run.path.rglob("*") if path.is_file())
    assert [each for each in ["leak", *SHAPED] if each.encode() in stored] == []
    setup = of_run(recording.run.path)
    assert (setup["arguments.lr"], setup["env.NCCL_AUTH_TOKEN"]) == (0.5, "<secret>")


def test_a_run_without_a_setup_opens_and_is_compared_by_what_it_has(setup_of, capsys):
    setup_of(mlp(), output_dir="old")
    setup_of(normed(), output_dir="new")
    Path("old/rank0/attempt0/setup.json").unlink()
    assert open_run("old").last_step() == 2
    assert main(["diff", "old", "new"]) == 0
    assert "The first run has no stored setup" in capsys.readouterr().out
    attempt = Path("old/rank0/attempt0/attempt.json")
    attempt.write_text(json.dumps(json.loads(attempt.read_text()) | {"world_size": 8}))
    assert diff(of_run("old"), of_run("new")).changed == {"parallel.world_size": [8, 1]}
    Path("new/rank0/attempt0/setup.json").write_text("{")
    assert main(["diff", "old", "new"]) == 2
    assert "is damaged" in capsys.readouterr().err


def test_the_arguments_of_a_call_are_found_from_within_a_global_pre_hook():
    seen = []
    with nn.modules.module.register_module_forward_pre_hook(lambda *_: seen.append(stacks.arguments_of_current_call())):
        Function(lambda self, a, b: a)(1, b=2)
    assert [*seen, stacks.arguments_of_current_call()] == [((1,), {"b": 2}), ((), {})]


def train_in_parallel(rank):
    from torch.distributed.fsdp import fully_shard

    for name, wrap in {"ddp": nn.parallel.DistributedDataParallel, "fsdp": fully_shard}.items():
        model = wrap(normed())
        with TrainerMon(output_dir=name, strict=True).monitor(model, optimizer := sgd(model)):
            train(model, optimizer)


@pytest.mark.slow
def test_wrappers_change_how_a_model_is_parallelised_and_not_its_structure(setup_of):
    alone = setup_of(normed())
    on_ranks(2, train_in_parallel)
    for name, wrapper in {"ddp": "DistributedDataParallel", "fsdp": "fully_shard"}.items():
        difference = diff(alone, of_run(name))
        assert difference.changed["parallel.wrappers"] == [[], [wrapper]]
        assert difference.changed["parallel.world_size"] == [1, 2]
        assert ("fingerprints.weights" in difference.changed) == (name == "fsdp")
        keys = [*difference.changed, *difference.added, *difference.removed]
        assert not [key for key in keys if key.startswith(("model", "optimizer"))]
        assert Path(name, "rank1/attempt0/setup.json").exists()


@pytest.mark.slow
def test_two_starts_of_one_script_differ_only_in_their_arguments(capsys):
    body = """
        with TrainerMon(output_dir=sys.argv[2], strict=True).monitor(model, optimizer):
            step()
        assert not torch.cuda.is_initialized()
    """
    for name in "ab":
        run_python([*script(body), "--out", name])
    assert main(["diff", "a", "b", "--json"]) == 1
    assert json.loads(capsys.readouterr().out) == {"added": {}, "removed": {}, "changed": {"arguments.out": ["a", "b"]}}


@pytest.mark.gpu
def test_on_cuda_the_fingerprints_are_the_cpus_and_the_gpu_is_named(setup_of):
    on_cpu, on_gpu = setup_of(mlp()), setup_of(mlp().cuda(), batch=data(0).cuda())
    assert not [key for key in diff(on_cpu, on_gpu).changed if key.startswith("fingerprints")]
    assert on_gpu["hardware.gpu"] == torch.cuda.get_device_name()


def test_an_attribute_that_raises_when_it_is_read_costs_no_other_setting(setup_of):
    class Irrep(tuple):
        def __len__(self):
            raise NotImplementedError

    (model := mlp()).irrep = Irrep((0, 1))
    assert setup_of(model, lr=0.25)["optimizer.lr"] == 0.25


def test_a_setup_that_could_not_be_taken_is_said_to_be_missing(setup_of, monkeypatch):
    monkeypatch.setattr("monitor.probes.snapshot.SnapshotProbe.settings_of", lambda *args: 1 / 0)
    first, second = (setup_of(mlp(), lr=lr, strict=False) for lr in (0.1, 0.2))
    assert "Neither run has a stored setup" in diff(first, second).notes[0]
