"""Each fault, planted in real training, is the verdict. Healthy training has none. `make bench-faults` runs longer."""

import itertools

import pytest
import torch

import tests.ranks  # noqa: F401  It chooses what the fork server preloads.
from benchmarks import healthy
from benchmarks.faults import run_trial
from benchmarks.processes import in_own_process
from monitor import open_run
from monitor.demo.recipe import Recipe
from monitor.demo.trial import FAULTS, Trial
from monitor.demo.workloads import WORKLOADS
from monitor.rules import RULES
from tests import late_rows
from tests.harness import assert_same_weights

#: These depend on the clock or on the heap, so they get a process of their own.
RESOURCE_RULES = ("memory_leak", "input_stall")
#: Many processors have no float16 arithmetic, and take five times as long over a GPT.
FLOAT16_RULES = ("near_overflow", "skipped_steps", "clip_before_unscale")


def cases():
    for fault in FAULTS.values():
        is_slow = fault.ranks > 1 or fault.rule in RESOURCE_RULES
        for workload in fault.workloads[-1:] if is_slow else fault.workloads:
            name = f"{fault.name}-{workload}"
            if fault.rule not in FLOAT16_RULES or workload == fault.workloads[-1]:
                yield pytest.param(fault, workload, "cpu", id=name, marks=[pytest.mark.slow] * is_slow)
            if fault.rule == "nonfinite" and not is_slow and workload == fault.workloads[-1]:
                yield pytest.param(fault, workload, "late rows", id=f"{name}-late")
            yield pytest.param(fault, workload, "cuda", id=f"{name}-cuda", marks=pytest.mark.gpu)


@pytest.mark.parametrize(("fault", "workload", "device"), list(cases()))
def test_a_planted_fault_is_the_verdict(fault, workload, device, tmp_path, monkeypatch):
    # Where oneDNN takes float16 convolutions, they are five times slower than torch's own.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", workload != "conv_net")
    if device == "late rows":
        late_rows.pretend(monkeypatch)
        device = "cpu"
    trial = Trial(
        fault.name, workload, {"output_dir": tmp_path / "run", "strict": True}, 1, "forkserver", device=device
    )
    if fault.rule in RESOURCE_RULES:
        trial = in_own_process(run_trial, trial)
    else:
        list(trial.losses())

    run = open_run(tmp_path / "run")
    verdict = run.diagnose()
    assert (verdict.rule, verdict.name) == (fault.rule, trial.place)
    assert verdict.ranks == (fault.culprits or tuple(range(fault.ranks)))
    assert fault.at <= verdict.step <= fault.at + fault.within
    assert verdict.advice and verdict.message
    assert [alert for alert in run.alerts() if alert.step < fault.at] == []
    assert not fault.hangs or trial.hang_seconds < 30
    replayed = [alert for alert in run.replay() if alert.rule == verdict.rule]
    assert replayed[0].identity == verdict.identity


def test_every_rule_has_a_planted_fault():
    elsewhere = {"threshold", "anomaly", "long_pause", "out_of_memory"}
    assert set(RULES) - {fault.rule for fault in FAULTS.values()} == elsewhere


@pytest.mark.parametrize(
    ("name", "device"),
    [
        pytest.param(name, "cpu", marks=[pytest.mark.slow] * (run.ranks > 1 or run.is_pretrained))
        for name, run in healthy.RUNS.items()
    ]
    + [
        pytest.param(name, "cuda", marks=pytest.mark.gpu)
        for name, run in healthy.RUNS.items()
        if run.ranks == 1 and not run.is_pretrained
    ],
)
def test_a_healthy_run_raises_nothing(name, device, tmp_path):
    steps = 12 if healthy.RUNS[name].is_pretrained else 100
    config = {"output_dir": tmp_path / "run", "strict": True}
    healthy.train(name, 3, steps, config, "forkserver", device)

    run = open_run(tmp_path / "run")
    assert run.last_step() == steps - 1
    assert run.alerts() == []
    assert run.diagnose() is None


@pytest.mark.parametrize(
    ("workload", "precision"),
    # The mixture's index_add takes one dtype.
    [*itertools.product(["gpt", "encoder", "conv_net"], [None, torch.bfloat16]), ("mixture_gpt", None)],
)
def test_training_is_bit_identical_with_all_features_and_rules(workload, precision, record):
    def trained(is_monitored):
        recipe = Recipe(WORKLOADS[workload])
        recipe.precision, recipe.micro_batches = precision, 2
        recording = is_monitored and record(recipe.model, recipe.optimizer, preset="full", features={"slow_every": 2})
        losses = [recipe.train_step() for _ in range(4)]
        assert not recording or recording.names("stable_rank")
        return recipe.model, losses, torch.get_rng_state()

    (ours, our_losses, our_state), (theirs, their_losses, their_state) = trained(True), trained(False)
    assert_same_weights(ours, theirs)
    assert our_losses == their_losses
    assert torch.equal(our_state, their_state)
