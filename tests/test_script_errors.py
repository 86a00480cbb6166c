"""An exception is the reason why a run ends only if training has not gone on after it."""

import sys

import psutil
import pytest
import torch

from monitor import TrainerMon, open_run
from monitor.cli.main import main
from monitor.store.heartbeats import read_heartbeats
from tests.harness import Function, background, data, mlp, script, sgd, train, wait_for


def run_out_of_memory():
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def outcome():
    run = open_run("run")
    return [(each.rule, each.severity) for each in run.alerts()], read_heartbeats(run.path)[0].error.partition(":")[0]


@pytest.mark.parametrize("attaches_first", [False, True])
def test_training_that_is_retried_in_an_except_block_is_not_blamed(attaches_first):
    model, mon = mlp(), TrainerMon(output_dir="run", strict=True)
    # One that returns nothing looks to a hook just like one that has raised.
    model[0].observer = Function(lambda _, x: None)
    model[0].register_forward_pre_hook(lambda module, args: module.observer(args[0]))
    optimizer = sgd(model)
    if attaches_first:
        mon.monitor(model, optimizer)
    try:
        run_out_of_memory()
    except torch.OutOfMemoryError:
        with mon if attaches_first else mon.monitor(model, optimizer):
            train(model, optimizer, 5)
    assert outcome() == ([("out_of_memory", "warning")] * attaches_first, "")


def test_a_second_failure_in_the_except_block_is_blamed_for_itself():
    model = mlp()
    optimizer = sgd(model)
    try:
        run_out_of_memory()
    except torch.OutOfMemoryError:
        with pytest.raises(ZeroDivisionError), TrainerMon(output_dir="run", strict=True).monitor(model, optimizer):
            train(model, optimizer, 2)
            print(1 / 0)
    assert outcome() == ([], "ZeroDivisionError")


def test_an_error_that_is_raised_again_after_a_last_step_is_blamed():
    model = mlp()
    optimizer = sgd(model)

    def save_what_can_be_saved():
        try:
            run_out_of_memory()
        finally:
            train(model, optimizer, 1)

    with pytest.raises(torch.OutOfMemoryError), TrainerMon(output_dir="run", strict=True).monitor(model, optimizer):
        save_what_can_be_saved()
    assert outcome() == ([("out_of_memory", "error")], "torch.OutOfMemoryError")


@pytest.mark.parametrize("last_steps", [1, 3])
def test_an_error_that_leaves_the_with_block_after_some_last_steps_is_blamed(last_steps):
    model = mlp()
    optimizer = sgd(model)
    with pytest.raises(torch.OutOfMemoryError), TrainerMon(output_dir="run", strict=True).monitor(model, optimizer):
        try:
            run_out_of_memory()
        finally:
            train(model, optimizer, last_steps)
    assert outcome() == ([("out_of_memory", "error")], "torch.OutOfMemoryError")


@pytest.mark.slow
@pytest.mark.parametrize("last_lines", ["step(); step(); step()", "step(); mon.close()"])
def test_an_error_that_ends_the_script_after_some_last_steps_is_blamed(last_lines):
    body = f"""
        mon = TrainerMon(output_dir="run").monitor(model, optimizer)
        try:
            raise torch.OutOfMemoryError("CUDA out of memory.")
        finally:
            {last_lines}
    """
    with background(script(body)) as process:
        assert process.wait() == 1
    assert outcome() == ([("out_of_memory", "error")], "torch.OutOfMemoryError")


def test_a_notebooks_old_error_hides_no_note(monkeypatch, said):
    monkeypatch.setattr(sys, "last_value", ValueError("of an earlier cell"), raising=False)
    model = mlp()
    with TrainerMon(output_dir="run").monitor(model, optimizer := sgd(model)):
        assert optimizer.param_groups
    assert any("never stepped" in each for each in said())


def test_an_error_with_a_note_is_told_by_its_own_words():
    error = KeyError("label")
    error.__notes__ = ["in batch 7"]
    optimizer = sgd(model := mlp())
    with pytest.raises(KeyError), TrainerMon(output_dir="run", strict=True).monitor(model, optimizer):
        train(model, optimizer)
        raise error
    assert read_heartbeats(open_run("run").path)[0].error == "KeyError: 'label'"


def test_a_live_rank_is_not_taken_for_dead_once_the_clock_has_been_set(record, monkeypatch):
    def is_alive():
        return [beat.is_process_alive for beat in read_heartbeats(folder)] == [True]

    folder, started = record(model := mlp(), optimizer := sgd(model)).mon.output_dir, psutil.Process().create_time()
    train(model, optimizer)
    wait_for(is_alive)
    monkeypatch.setattr(psutil.Process, "create_time", lambda _: started + 60)
    assert wait_for(is_alive, 10)


def test_diagnose_tells_of_the_exception_that_ended_an_earlier_job(capsys):
    optimizer = sgd(model := mlp())
    with pytest.raises(KeyError), TrainerMon(output_dir="run", strict=True).monitor(model, optimizer):
        train(model, optimizer, 3)
        raise KeyError("labels")
    for first in (3, 5):
        with TrainerMon(output_dir="run", strict=True, alerts=False).monitor(model, optimizer, step=first):
            train(model, optimizer, 2)
    assert main(["diagnose", "run"]) == 0
    (told,) = [line for line in capsys.readouterr().out.splitlines() if "earlier job" in line]
    assert 'attempt0" got to step 3. Then rank 0 raised KeyError' in told


def test_a_nan_that_stops_the_second_optimizer_is_placed():
    model = mlp()
    optimizers = [sgd(model[-1]), sgd(model[0])]
    with pytest.raises(RuntimeError, match="non-finite"), TrainerMon(output_dir="run").monitor(model, optimizers):
        for step in range(4):
            model.zero_grad()
            loss = model(data(step)).square().mean()
            (loss + (0 * model[0].weight).sum().sqrt() if step == 3 else loss).backward()
            for each in optimizers:
                torch.nn.utils.clip_grad_norm_(each.param_groups[0]["params"], 1, error_if_nonfinite=True)
                each.step()
    verdict = open_run("run").diagnose()
    assert (verdict.rule, verdict.step, verdict.name.partition(".")[0]) == ("nonfinite", 3, "0")
