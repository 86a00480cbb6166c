"""`trainermon run`, and running a notebook's cell again."""

import signal
import subprocess
import sys
import textwrap
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import pytest
import torch

from monitor import TrainerMon, open_run
from monitor.cli.main import main
from monitor.cli.relaunching import COMMAND, followed_relaunches
from monitor.discovery import Discovery
from tests.harness import Function, data, mlp, run_python, sgd, train
from tests.oracle import Oracle

SCRIPT = """
import os, sys
os.environ["OMP_NUM_THREADS"] = "2"
import torch
from helper import Net
torch.manual_seed(0)
model = Net()
if "RANK" in os.environ:
    torch.distributed.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
for step in range(3):
    optimizer.zero_grad()
    model(torch.randn(4, 6)).square().mean().backward()
    optimizer.step()
print(__name__, __file__, sys.argv, sys.path[0], torch.get_num_threads(), torch.rand(1).item())
print([each.sum().item().hex() for each in model.parameters()], flush=True)
exec(os.environ.get("ENDING", ""))
"""


@pytest.fixture
def script():
    Path("project").mkdir()
    Path("project/helper.py").write_text("import torch\ndef Net(): return torch.nn.Sequential(torch.nn.Linear(6, 2))")
    Path("project/train.py").write_bytes(b"\xef\xbb\xbf" + SCRIPT.replace("\n", "\r\n").encode())
    return "project/train.py"


def finished(*words):
    return subprocess.run([sys.executable, *words], capture_output=True, text=True, timeout=200)


def steps_of(folder, **filters):
    return open_run(folder).stats("activation", "(root)", **filters)["step"].to_pylist()


@pytest.mark.slow
def test_the_script_sees_and_computes_what_it_does_alone(script, monkeypatch):
    monkeypatch.setenv("ENDING", "sys.exit(7)")
    Path("mon.yaml").write_text("output_dir: run\nstrict: true")
    arguments = [script, "--help", "-c", "x", "--", "--version", ""]
    plain, monitored = finished(*arguments), finished("-m", "monitor", "run", "-c", "mon.yaml", *arguments)
    assert (monitored.stdout, monitored.returncode) == (plain.stdout, 7)
    assert monitored.stderr == f"trainermon: recording sequential to {Path('run').absolute()}\n"
    assert steps_of("run") == [0, 1, 2]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status"),
    [
        ("raise KeyboardInterrupt", -signal.SIGINT),
        ("import signal; signal.raise_signal(signal.SIGTERM)", -signal.SIGTERM),
        ("import monitor; raise monitor.ConfigError('its', ['own'])", 1),
    ],
)
def test_signals_and_exceptions_end_it_as_they_would(script, monkeypatch, ending, status):
    monkeypatch.setenv("ENDING", ending)
    monkeypatch.chdir("project")
    assert finished("-m", "monitor", "run", "-o", "run", "-m", "train").returncode == status
    assert status == -signal.SIGTERM or steps_of("run") == [0, 1, 2]


@pytest.mark.parametrize("text", ["def fail():\n    raise ValueError from OSError()\nfail()", "if"])
def test_a_traceback_reads_as_it_does_without_the_command(text):
    Path("fails.py").write_text(text)
    plain, monitored = finished("fails.py"), finished("-m", "monitor", "run", "fails.py")
    assert monitored.stderr.partition("trainermon: ")[0] == plain.stderr != ""


@pytest.mark.slow
def test_a_resume_goes_on_at_its_step_and_is_checked(script):
    with TrainerMon(output_dir="run").monitor(model := mlp(), optimizer := sgd(model, 1e-3)):
        train(model, optimizer, 200)
    assert finished("-m", "monitor", "run", "--step", "150", "-o", "run", script).returncode == 0
    run = open_run("run")
    assert run.scalars("overview/loss")["step"].to_pylist() == list(range(153))
    assert [(each.rule, each.step) for each in run.alerts()] == [("optimizer_reset", 150)]


@pytest.mark.slow
def test_the_local_rank_that_deepspeeds_launcher_puts_first_goes_to_the_script():
    Path("train.py").write_text("import sys; print(sys.argv)")
    result = finished("-m", "monitor", "--local_rank=1", "run", "train.py", "--lr", "1")
    assert result.stdout == "['train.py', '--local_rank=1', '--lr', '1']\n"


@pytest.mark.slow
def test_under_torchrun_the_ranks_make_one_run(script):
    result = finished(
        "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "monitor", "run", script
    )
    assert result.returncode == 0, result.stderr
    (folder,) = Path("monitor_output").iterdir()
    assert steps_of(folder, ranks=0) == steps_of(folder, ranks=1) == [0, 1, 2]
    assert open_run(folder).stats("grad", steps=0, merged=True)["name"].to_pylist() == ["0.weight", "0.bias"]


LIGHTNING = """
import lightning, torch
fabric = lightning.Fabric(accelerator="cpu", strategy="ddp", devices=2)
fabric.launch()
model = torch.nn.Linear(6, 2)
model, optimizer = fabric.setup(model, torch.optim.SGD(model.parameters()))
for step in range(2):
    optimizer.zero_grad()
    fabric.backward(model(torch.randn(4, 6)).square().mean())
    optimizer.step()
"""


@pytest.mark.slow
def test_the_ranks_that_lightning_starts_are_monitored_too():
    Path("train.py").write_text(LIGHTNING)
    Path("monitor.py").write_text("raise SystemExit('this one watches something else')")
    result = finished(Path(sys.executable).with_name("trainermon"), "run", "-c", "light", "--step", "5", "train.py")
    assert result.returncode == 0, result.stderr
    (folder,) = Path("monitor_output").iterdir()
    rows = open_run(folder).stats(["grad", "weight"], "bias").select(["step", "rank", "kind"]).to_pylist()
    assert rows == [{"step": step, "rank": rank, "kind": "grad"} for step in (5, 6) for rank in (0, 1)]


@pytest.mark.parametrize(
    ("program", "command", "has_rank", "is_followed"),
    [
        (["-m", "train"], ["-m", "train.__main__", "--lr=1"], True, True),
        (["-m", "train"], ["-m", "evaluate"], True, False),
        (["/code/train.py"], ["/code/../code/train.py"], True, True),
        (["/code/train.py"], ["/code/train.py"], False, False),
        (["/code/train.py"], ["-c", "pass"], True, False),
    ],
)
def test_only_another_rank_of_the_same_script_is_followed(monkeypatch, program, command, has_rank, is_followed):
    monkeypatch.setattr(subprocess.Popen, "__init__", lambda process, args, env: setattr(process, "args", args))
    with followed_relaunches(program, ["--step=5"]):
        process = subprocess.Popen([sys.executable, *command], env={"LOCAL_RANK": "1"} if has_rank else {})
    assert process.args == [sys.executable, *["-c", COMMAND, "run", "--step=5"] * is_followed, *command]


def test_an_optimizer_without_parameters_is_told_so(discovery, said):
    model = mlp().requires_grad_(False)
    optimizer = torch.optim.AdamW([{"params": [each for each in model.parameters() if each.requires_grad]}])
    for step in range(2):
        model(data(step).requires_grad_()).sum().backward()
        optimizer.step()
    assert ["holds no parameter" in each for each in said()] == [True]


@pytest.mark.slow
def test_a_script_that_trains_nothing_is_told_so():
    Path("idle.py").write_text("import torch")
    result = finished("-m", "monitor", "run", "idle.py")
    assert result.returncode == 0 and "nothing was recorded" in result.stderr


def test_a_missing_script_or_a_bad_config_is_bad_input(script, capsys):
    Path("bad.yaml").write_text("evry: 2")
    assert main(["run", "trian.py"]) == main(["run", "--config", "bad.yaml", script]) == 2
    assert ["no file" in (errors := capsys.readouterr().err), '"every"' in errors] == [True, True]


@pytest.fixture
def discovery(monkeypatch):
    """Other tests' leftovers would be found too, so only what is made from here on is looked at."""
    import gc

    monkeypatch.setattr("atexit.register", lambda function: None)
    monitors = []
    gc.freeze()
    with ExitStack() as stack:
        Discovery(lambda: monitors.append(TrainerMon(output_dir="run", strict=True)) or monitors[-1]).install(stack)
        yield lambda: monitors[-1].close() or open_run("run")
    gc.unfreeze()
    for mon in monitors:
        mon.close()


def test_the_first_step_is_whole_and_bystanders_are_left_out(discovery):
    model, teacher = mlp(), mlp(1).requires_grad_(False)
    optimizer = sgd(model)
    teacher(data(0))
    train(model, optimizer, 2)
    rows = {(row["step"], row["kind"], row["name"]): row for row in discovery().stats().to_pylist()}
    Oracle(twin := mlp(), sgd(twin)).train(2, lambda model, step: model(data(step)).square().mean()).assert_matches(
        rows
    )


def test_the_owner_of_a_called_part_two_models_and_a_later_optimizer_are_found(discovery):
    owner, critic = Function(None, net=mlp()), torch.nn.Linear(3, 1)
    optimizers = [sgd(owner), sgd(critic)]
    for step in range(4):
        if step == 2:
            optimizers = [torch.optim.Adam(owner.parameters()), optimizers[1]]
        critic(owner.net(data(step))).sum().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    run = discovery()
    for name in ("function.net.0.weight", "linear.bias"):
        assert run.stats("update", name)["step"].to_pylist() == [0, 1, 2, 3]
    assert run.stats("state", "function.net.0.weight:exp_avg")["step"].to_pylist() == [2, 3]
    assert not run.alerts()


@pytest.mark.parametrize("is_kept", [True, False])
def test_each_trial_of_a_sweep_takes_the_last_ones_place(discovery, is_kept):
    kept, norms = [], []
    for seed in range(4):
        train(model := mlp(seed), optimizer := sgd(model), 1)
        norms.append(torch.nn.utils.parameters_to_vector(model.parameters()).norm().item())
        kept += [(model, optimizer)] * is_kept
        del model, optimizer
    run = discovery()
    assert run.scalars("overview/weight_norm")["value"].to_pylist() == pytest.approx(norms)
    assert run.stats("grad", "0.weight")["step"].to_pylist() == [0, 1, 2, 3]


def test_a_model_that_goes_on_after_a_copy_was_tuned_is_recorded_again(discovery):
    optimizer, losses = sgd(model := mlp()), []
    for seed in (1, 2):
        losses += train(model, optimizer, 3)
        losses += train(copy := mlp(seed), sgd(copy), 2)
    losses += train(model, optimizer, 3)
    run = discovery()
    assert run.scalars("overview/loss")["value"].to_pylist()[:8] == pytest.approx(losses[:8])
    last = run.stats("weight", steps=run.last_step())["mean"].to_pylist()
    assert pytest.approx(model[2].bias.mean().item()) in last


@pytest.mark.parametrize("order", [1, -1])
def test_a_model_that_goes_on_beside_a_new_one_of_its_class_keeps_its_steps(discovery, order):
    train(first := mlp(), optimizer := sgd(first), 2)
    optimizers = [optimizer, sgd(second := mlp(1))]
    for step in range(3):
        sum(model(data(step)).square().mean() for model in [first, second][::order]).backward()
        for each in optimizers:
            each.step()
            each.zero_grad()
    assert discovery().stats("grad", "*0.weight")["step"].to_pylist() == [0, 1, 2, 2, 3, 3, 4, 4]


def test_a_servers_model_stays_while_its_clients_come_and_go(discovery, said):
    optimizer = sgd(server := mlp())
    for seed in range(3):
        train(client := mlp(seed), sgd(client), 2)
        for own, theirs in zip(server.parameters(), client.parameters(), strict=True):
            own.grad = (own - theirs).detach()
        optimizer.step()
    assert discovery().last_step() == 5
    assert all("recording" in each for each in said())


@pytest.mark.parametrize("is_training", [True, False])
def test_a_sweeps_models_may_be_run_once_more_at_its_end(discovery, said, is_training):
    trials = []
    for seed in range(2):
        trials.append((model := mlp(seed), sgd(model)))
        train(*trials[-1], 2)
    for model, _ in trials:
        model.train(is_training)(data(0))
    assert discovery().scalars("overview/loss")["step"].to_pylist() == [0, 1, 2, 3]
    assert all("recording" in each for each in said())


def test_twins_that_are_built_one_after_the_other_are_both_recorded(discovery, said):
    twins = []
    for seed in (0, 1):
        twins.append((model := mlp(seed), sgd(model)))
        model(data(0))
    for model, optimizer in twins:
        train(model, optimizer, 1)
    assert len(discovery().stats("update")) == 8
    assert not any("never stepped" in each for each in said())


def test_a_critic_that_joins_later_does_not_take_its_generators_place(discovery):
    train(maker := mlp(), first := sgd(maker), 1)
    second = sgd(critic := torch.nn.Sequential(torch.nn.Linear(3, 1)))
    critic(maker(data(1))).sum().backward()
    first.step(), second.step()
    assert len(discovery().stats("update", steps=1)) == 6


def test_optimizers_that_are_made_one_by_one_after_a_pass_leave_each_step_whole(discovery, said):
    """As Pyro's are. The spare layer's come in step 3, amid the others."""
    model, optimizers, gradients = torch.nn.ModuleList([mlp(), torch.nn.Linear(3, 3), torch.nn.Linear(3, 1)]), {}, []
    for step in range(6):
        hidden = model[0](data(step))
        model[2](model[1](hidden) if step >= 3 else hidden).square().mean().backward()
        used = {name: each for name, each in model.named_parameters() if each.grad is not None}
        gradients.append({name: each.grad.norm().item() for name, each in used.items()})
        for each in used.values():
            if each not in optimizers:
                optimizers[each] = torch.optim.SGD([each], 0.01)
            optimizers[each].step()
        model.zero_grad()
    run = discovery()
    assert run.last_step() == 5 and not any("no activations" in each for each in said())
    for step in (1, 2, 4, 5):
        found = {row["name"]: row["norm"] for row in run.stats("grad", steps=step).to_pylist()}
        assert found == pytest.approx(gradients[step])


def test_such_an_optimizer_for_a_parameter_without_a_gradient_shifts_no_step(discovery):
    model, optimizers = torch.nn.ModuleList([mlp(), torch.nn.Linear(3, 3), torch.nn.Linear(3, 1)]), {}
    for step in range(4):
        model[2](model[0](data(step))).square().mean().backward()
        for each in model.parameters():
            if each not in optimizers:
                optimizers[each] = torch.optim.SGD([each], 0.01)
            optimizers[each].step()
        model.zero_grad()
    assert discovery().last_step() == 3


def test_a_later_model_of_one_parameter_that_is_never_called_loses_no_step(discovery):
    for _ in range(2):
        model = torch.nn.Linear(6, 1, bias=False)
        train(model, sgd(model), 3, lambda model, step: (data(step) @ model.weight.T).square().mean())
    assert discovery().stats("grad")["step"].to_pylist() == list(range(6))


def test_a_script_with_a_monitor_of_its_own_gets_no_second(discovery, record, said):
    recording = record(model := mlp(), optimizer := sgd(model))
    train(model, optimizer)
    assert recording.steps("grad") == [0, 1]
    assert ["monitor of its own" in each for each in said()] == [True]


def test_a_monitor_that_the_script_attaches_after_a_dry_pass_takes_over(discovery, record):
    optimizer = sgd(model := mlp())
    model(data(0))
    recording = record(model, optimizer)
    train(model, optimizer)
    assert recording.steps("grad") == [0, 1] and not len(discovery().stats("grad"))


def test_a_rank_that_the_scripts_monitor_leaves_out_gets_none_either(discovery, record, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    record(model := mlp(), optimizer := sgd(model), ranks=[0])
    train(model, optimizer)
    with pytest.raises(IndexError):  # it has made no monitor
        discovery()


@pytest.mark.parametrize("folder", [None, "run"])
def test_attaching_again_replaces_the_earlier_monitor(folder, said):
    optimizer, attach = sgd(model := mlp()), partial(TrainerMon, output_dir=folder, strict=True)
    first = attach().monitor(model, optimizer)
    train(model, optimizer, 1)
    with attach().monitor(model, optimizer, step=1) as second:
        train(model, optimizer, 2)
        assert len(optimizer._optimizer_step_post_hooks) == 1
    assert (first.step, second.step) == (1, 3)
    assert not torch.nn.modules.module._global_forward_hooks
    assert ["replaces an earlier one" in each for each in said()] == [True]


@pytest.mark.slow
def test_in_ipython_a_cell_that_is_run_again_leaves_one_monitor():
    cell = textwrap.dedent("""
        model = torch.nn.Linear(2, 2)
        kept.append(optimizer := torch.optim.SGD(model.parameters()))
        TrainerMon(output_dir=f"run{len(kept)}").monitor(model, optimizer)
    """)
    other = 'kept.append(TrainerMon(output_dir="other").monitor(torch.nn.Linear(2, 2), kept[0]))'
    code = f"""
        import os
        os.environ["IPYTHONDIR"] = os.getcwd()
        from IPython.core.interactiveshell import InteractiveShell
        from monitor.attachment import _OPEN
        shell, counts = InteractiveShell.instance(), []
        for cell in ["import torch; from monitor import TrainerMon; kept = []", *[{cell!r}] * 3, {other!r}]:
            shell.run_cell(cell, store_history=True).raise_error()
            counts.append(len(_OPEN))
        print(counts)
    """
    assert run_python(code).stdout.splitlines()[-1] == "[0, 1, 1, 1, 2]"


def test_a_module_that_is_not_there_and_a_script_without_torch_are_said(capsys):
    assert main(["run", "-m", "nothing.here"]) == 2 and "no module" in capsys.readouterr().err
    Path("plain.py").write_text("print(__builtins__.len('ab'))")
    done = subprocess.run([sys.executable, "-m", "monitor", "run", "plain.py"], capture_output=True, text=True)
    assert done.stdout == "2\n" and "never imported torch" in done.stderr
