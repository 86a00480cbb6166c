"""`trainermon compare`, on runs that differ in the loop around the model: rates, clipping, scaling and logging."""

import itertools
import json
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from torch.distributed.fsdp import fully_shard

from monitor import TrainerMon
from monitor.cli.main import main
from tests.harness import Function, data, mlp
from tests.ranks import on_ranks
from tests.test_compare import NUMBERS, compare, place

__all__ = ["compare"]
TRACED = {"steps": "0-3", "level": "ops"}


def run(
    build=mlp, trace=None, steps=4, later_rate=0.01, limit=1.0, scale=1.0, pieces=1, clears=True, log=None, folder=None
):
    model, folder = build(), folder or f"run{next(NUMBERS)}"
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    scaler = torch.amp.GradScaler("cpu", scale, enabled=scale != 1)
    with TrainerMon(output_dir=folder, trace=trace or {}, strict=True).monitor(model, optimizer) as mon:
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = later_rate if step >= 2 else 0.01
            for batch in data(step, 8, 5, 6).chunk(pieces):
                scaler.scale((model(batch)[..., :3] - batch[..., :3]).square().mean() / pieces).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), limit)
            scaler.step(optimizer)
            scaler.update()
            if clears:
                optimizer.zero_grad()
            mon.log(**log(step) if log else {})
    return folder


@pytest.mark.parametrize("trace", [None, TRACED])
def test_another_learning_rate_is_named_and_not_the_first_layer_that_it_moves(compare, trace):
    result = compare(run(trace=trace), run(trace=trace, later_rate=0.001))
    assert place(result, "tag") == (2, "optimizer", None, "overview/lr")
    assert "0.01 in A and 0.001 in B" in result["text"] and "run both again" not in result["text"]


def test_rates_that_differ_in_their_last_bit_are_shown_to_differ(compare):
    assert "0.010000000000000002 in B" in compare(run(), run(later_rate=0.010000000000000002))["text"]


def test_another_clipping_limit_is_named(compare):
    assert place(compare(run(), run(limit=0.1)), "tag") == (0, "optimizer", None, "overview/grad_norm_applied")


@pytest.mark.parametrize("trace", [None, TRACED])
def test_a_gradient_that_was_kept_differs_in_backward(compare, trace):
    result = compare(run(trace=trace), run(trace=trace, clears=False))
    assert place(result)[:2] == (1, "backward") and "the gradient of" in result["text"]


def test_a_loss_scale_that_changes_no_bit_is_no_difference_in_a_trace_and_hides_none(compare):
    def with_another_backward():
        return mlp().append(Function(lambda _, x: x.detach() + 2 * (x - x.detach())))

    assert compare(run(trace=TRACED), run(trace=TRACED, scale=1024))["first_difference"] is None
    assert place(compare(run(trace=TRACED), run(with_another_backward, TRACED, scale=1024)))[:2] == (0, "backward")


def test_logged_values_that_differ_are_told_and_decide_nothing(compare):
    a, b = (
        run(log=lambda step, by=by: {"accuracy": 0.5, "eval_runtime": by, "val_loss": 1 + by * (step > 1)})
        for by in (0, 9)
    )
    result = compare(a, b)
    assert result["first_difference"] is None
    assert result["notes"][1:] == ["  val_loss, from step 2: 1 in A and 10 in B"]
    assert compare(a, a)["notes"] == compare(a, run())["notes"] == []


def encoder():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 8), nn.TransformerEncoderLayer(8, 2, 16, 0.0, batch_first=True))


def test_a_bias_of_which_a_third_gets_only_rounding_parts_no_sound_runs(compare):
    assert compare(run(encoder, steps=15), run(encoder, steps=15, pieces=2))["first_difference"] is None


def test_a_fused_projections_output_is_still_compared(compare):
    def with_projection(factor):
        model, calls = mlp(), itertools.count()
        model.add_module("qkv", nn.Linear(3, 9))
        model.qkv.register_forward_hook(lambda _, args, output: output * (factor if next(calls) > 1 else 1))
        return model.append(nn.Tanh())

    result = compare(run(lambda: with_projection(1)), run(lambda: with_projection(2)), "--tolerance")
    assert place(result) == (2, "forward", "qkv")


def test_a_call_in_a_renamed_module_is_not_said_to_be_one_runs_alone(compare):
    def with_block(name, activation):
        model = mlp()
        model.add_module(name, nn.Sequential(nn.Softsign(), activation))
        return model.append(nn.Tanh())

    a, b = run(lambda: with_block("old", nn.GELU()), TRACED), run(lambda: with_block("new", nn.SiLU()), TRACED)
    text = compare(a, b)["text"]
    assert "calls functional.softsign" not in text and "Modules are paired by name" in text


def _clip_on_two_ranks(rank):
    mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
    run(lambda: fully_shard(mlp(), mesh=mesh), TRACED, folder="fsdp")
    run(lambda: nn.parallel.DistributedDataParallel(mlp()), TRACED, folder="ddp")


@pytest.mark.slow
def test_the_norms_of_shards_are_not_held_against_whole_ones(compare):
    on_ranks(2, _clip_on_two_ranks)
    assert compare("ddp", "fsdp")["first_difference"] is None


def test_diff_tells_of_clipping_micro_batches_and_schedules(capsys):
    plain = run()
    assert main(["diff", plain, run(limit=0.1, pieces=2), "--json"]) == 1
    changed = json.loads(capsys.readouterr().out)["changed"]
    assert (changed["loop.clipped_to"], changed["loop.backward_passes"]) == ([[1], [0.1]], [1, 2])
    assert main(["diff", plain, run(later_rate=0.001)]) == 0
    assert "part at step 2: overview/lr is 0.01 in the first and 0.001 in the second" in capsys.readouterr().out
    assert main(["diff", plain, run()]) == 0 and "part" not in capsys.readouterr().out


def test_a_stored_run_without_the_loops_keys_does_not_differ_by_them(capsys):
    file = Path(older := run(), "rank0/attempt0/setup.json")
    file.write_text(json.dumps({key: each for key, each in json.loads(file.read_text()).items() if key[:5] != "loop."}))
    assert main(["diff", older, run()]) == 0


def resumed(batch_at=data, eps=1e-8, arguments=("--resume_from_checkpoint", "last")):
    model, folder = mlp(), f"run{next(NUMBERS)}"
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, 10)
    for first in (0, 3):
        optimizer.param_groups[0]["eps"] = eps if first else 1e-8
        command = mock.patch("sys.argv", ["train.py", *arguments * bool(first)])
        with command, TrainerMon(output_dir=folder, strict=True).monitor(model, optimizer, step=first):
            for step in range(first, first + 3):
                model(batch_at(step)).square().mean().backward()
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
    return folder


def test_what_a_resume_has_changed_is_told_where_it_can_be_the_cause(compare, capsys):
    a, b = resumed(), resumed(eps=1e-3)
    told = 'A resume or new stage at step 3 changed "optimizer.eps". Give diff its folder, "'
    (note,) = compare(a, b)["notes"]
    assert note.startswith(f"B: {told}")
    assert compare(resumed(lambda step: data(step + 1)), b)["notes"] == []
    assert main(["diff", a, b]) == 0 and f"{b}: {told}" in capsys.readouterr().out
    assert main(["diff", a, note.split('"')[-2]]) == 1 and "A resume" not in capsys.readouterr().out


def test_only_the_arguments_that_say_where_to_resume_are_passed_over(capsys):
    places = [
        "--load",
        "a",
        "--auto-resume",
        "--init_from=b",
        "--checkpoint.load_step",
        "3",
        "ckpt_path=c",
        "--resume_wandb_id",
        "d",
    ]
    changes = ["--no-load-optim", "--checkpoint-activations", "--cpu-offload"]
    main(["diff", *[resumed(arguments=[*places, *changes])] * 2])
    assert 'changed "arguments.no_load_optim", "arguments.checkpoint_activations", "arguments.cpu_offload".' in (
        capsys.readouterr().out
    )


def test_a_batch_that_differs_comes_with_the_figures_of_its_input(compare):
    a = resumed()
    found = compare(a, resumed(lambda step: data(step) + (step == 2)))["first_difference"]
    assert found["step"] == 2 and [line.partition(": ")[0] for line in found["evidence"]] == [
        "(root) in A",
        "(root) in B",
    ]
