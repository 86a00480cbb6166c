"""DeepSpeed on two CPU ranks, against one plain process on the same global batches and against its own norm."""

import itertools
import math
import os
import runpy
import sys
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from monitor import TrainerMon, open_run
from monitor.demo import gpt
from monitor.loop.managed import MasterHolding
from monitor.probes.managed import _is_stale
from monitor.shares import WHOLE
from tests.harness import REPOSITORY, overview
from tests.ranks import SAID, on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::monitor.IncompleteWarning")]

# Odd sizes, so that partitions are padded and cut through parameters.
SHAPE = gpt.Shape(layers=2, width=15, heads=3, context=9, batch=2)
STEPS, MAX_NORM = 4, 0.3
EXACT = {f"zero{stage}": {"zero_optimization": {"stage": stage}} for stage in (0, 1, 2, 3)}
EXACT["zero3"]["zero_optimization"] |= {"sub_group_size": 2000, "stage3_param_persistence_threshold": 20}
BF16 = {"bf16": {"enabled": True}}
CASES = EXACT | {
    "zero2_offload": {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}},
    "zero2_dealt": {"zero_optimization": {"stage": 2, "round_robin_gradients": True}},
    "zero0_bf16": EXACT["zero0"] | BF16,
    "zero0_bf16_flat": EXACT["zero0"] | BF16,
    "zero1_bf16": EXACT["zero1"] | BF16 | {"data_types": {"grad_accum_dtype": "fp32"}},
    "zero3_bf16": EXACT["zero3"] | BF16,
    "zero2_fp16": EXACT["zero2"] | {"fp16": {"enabled": True, "initial_scale_power": 20, "hysteresis": 1}},
}


def build():
    model = gpt.build(SHAPE)[0]
    model.positions.weight.requires_grad_(False)
    trained = [each for each in model.parameters() if each.requires_grad]
    groups = [{"params": [each for each in trained if each.dim() == dim], "weight_decay": dim / 10} for dim in (1, 2)]
    # A large eps, as Adam would otherwise blow up the rounding in gradients that are zero.
    return model, torch.optim.AdamW(groups, lr=1e-2, eps=1e-3)


def batch(step, micro_step, rank):
    return next(gpt.batches(SHAPE, seed=4 * step + 2 * micro_step + rank))


def nan_in_forward(module, args, output):
    return output * math.nan


def nan_in_backward(module, args, output):
    return output + (0 * output).sqrt()


def leave_gradients_on_their_way(zero):
    """As from a GPU, they are on the host only once DeepSpeed has waited for the copies."""
    copies = [(each.grad, each.grad.clone()) for each in zero.single_partition_of_fp32_groups]
    torch._foreach_zero_([gradient for gradient, _ in copies])
    zero._pending_offload_events[None] = SimpleNamespace(synchronize=lambda: [to.copy_(of) for to, of in copies])


def engine_of(name):
    import deepspeed

    config = {"train_micro_batch_size_per_gpu": 2, "gradient_accumulation_steps": 2, "gradient_clipping": MAX_NORM}
    config |= CASES[name] | {"zero_force_ds_cpu_optimizer": False}
    config["zero_optimization"] = config["zero_optimization"] | {"reduce_bucket_size": 5000}
    model, optimizer = build()
    # The flat master is for its own Adam, whose kernel needs a GPU.
    with patch("deepspeed.runtime.engine.FusedAdam", type(optimizer)) if "flat" in name else nullcontext():
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    assert (type(engine.optimizer).__name__ == "FP16_Optimizer") == ("flat" in name)
    return engine, model, optimizer


def train(name, rank, folder=None, poisoned_step=None, poison=nan_in_forward, **options):
    engine, model, optimizer = engine_of(name)
    losses, norms, options = {}, {}, {"output_dir": folder, "strict": True, "gradients": {"applied": True}, **options}
    with (
        TrainerMon(options).monitor(engine, optimizer if name == "zero1" else engine.optimizer)
        if folder
        else nullcontext()
    ):
        for step in range(STEPS * (2 if "fp16" in name else 1)):
            if step == poisoned_step and rank == 1:
                model.blocks[1].up.register_forward_hook(poison)
            for micro_step in range(2):
                losses[step] = (
                    losses.get(step, 0) + engine.backward(gpt.loss_of(engine, batch(step, micro_step, rank))).item()
                )
                if "offload" in name and micro_step:
                    leave_gradients_on_their_way(engine.optimizer)
                engine.step()
            if engine.was_step_applied() and engine.get_global_grad_norm() is not None:
                norms[step] = float(engine.get_global_grad_norm())
    assert "step" not in vars(engine.optimizer) or name == "zero0"
    return [getattr(each, "ds_tensor", each).detach().float().tolist() for each in model.parameters()], losses, norms


def train_under_autocast(rank):
    """The norms of what this rank's inner optimizer was given, in the steps that were not skipped."""
    import deepspeed

    config = {"train_micro_batch_size_per_gpu": 2, "torch_autocast": {"enabled": True, "dtype": "float16"}}
    config |= {"gradient_clipping": 0.0, "zero_optimization": {"stage": 2, "reduce_bucket_size": 5000}}
    (model, optimizer), norms = build(), {}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    engine.optimizer.torch_autocast_gradscaler._init_scale = 1024.0

    def note_norm(*_):
        gradients = [each.grad for group in optimizer.param_groups for each in group["params"]]
        norms[mon.step] = math.hypot(norms.get(mon.step, 0), torch.cat(gradients).norm())  # a group at a time

    optimizer.register_step_pre_hook(note_norm)
    with TrainerMon(output_dir="autocast", strict=True).monitor(engine, engine.optimizer) as mon:
        for step in range(3):
            engine.backward(gpt.loss_of(engine, batch(step, 0, rank)) * (1e6 if step == 2 else 1))
            engine.step()
    return norms


def train_by_mistake(rank, mistake, stage):
    """What the monitor has said."""
    import deepspeed

    model, earlier = gpt.build(SHAPE)[0], len(SAID)
    given = [each for name, each in model.named_parameters() if mistake != "left_out" or "blocks.1.up" not in name]
    optimizer = torch.optim.AdamW(given)
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": {"stage": stage, "reduce_bucket_size": 5000}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    monitored = (model, optimizer) if mistake == "own_objects" else (engine, engine.optimizer)
    with TrainerMon(output_dir=f"{mistake}{stage}", strict=True).monitor(*monitored):
        for step in range(2):
            engine.backward(gpt.loss_of(engine, batch(step, 0, rank)))
            if mistake == "clips":
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            engine.step()
    return SAID[earlier:]


LOADED_LATE = "zero1", "zero2_offload", "zero2_dealt", "zero0_bf16", "zero1_bf16", "zero3_bf16"


def change_a_weight(rank, name, is_refreshed):
    """Whether the change has outlived an update."""
    import deepspeed

    engine = engine_of(name)[0]
    weight = engine.module.blocks[1].up.weight
    with TrainerMon(output_dir=f"loaded_{name}_{is_refreshed}", strict=True).monitor(engine, engine.optimizer):
        with deepspeed.zero.GatheredParameters(weight, modifier_rank=0):
            weight.data.add_(0.1)
        if is_refreshed:
            engine.optimizer.refresh_fp32_params()
        for micro_step in range(2):
            engine.backward(gpt.loss_of(engine, batch(0, micro_step, rank)))
            engine.step()
    with deepspeed.zero.GatheredParameters(weight):
        return weight.mean().item() > 0.05


def roll_the_model_back(rank):
    """Whether the weights end nearer to where they would have than to where they were put."""
    ends = []
    for rolls_back in (False, True):
        engine, model, _ = engine_of("zero1_bf16")
        first = {name: each.clone() for name, each in model.state_dict().items()}
        with TrainerMon(output_dir=f"rolled_back_{rolls_back}", strict=True).monitor(engine, engine.optimizer):
            for step, micro_step in itertools.product(range(4), range(2)):
                if (step, micro_step) == (3, 1):
                    model.load_state_dict(first if rolls_back else model.state_dict())
                engine.backward(gpt.loss_of(engine, batch(step, micro_step, rank)))
                engine.step()
        ends.append(model.blocks[1].up.weight.detach().clone())
    return bool(ends[1].dist(ends[0]) < ends[1].dist(first["blocks.1.up.weight"]) / 2)


def clear_between_micro_batches(rank, name):
    """Whether that has changed the weights."""
    ends = []
    for clears in (False, True):
        engine = engine_of(name)[0]
        with TrainerMon(output_dir=f"clears_{name}_{clears}", strict=True).monitor(engine, engine.optimizer):
            for step, micro_step in itertools.product(range(3), range(2)):
                if clears:
                    engine.zero_grad()
                engine.backward(gpt.loss_of(engine, batch(step, micro_step, rank)))
                engine.step()
        ends.append(engine.module.blocks[1].up.weight.tolist())
    return ends[0] != ends[1]


@torch.no_grad()
def clamp(weight):
    weight.clamp_(-0.01, 0.01)


def train_with_what_looks_wrong(rank):
    """An attack's pass is dropped. Forward clamps one weight in every step, and renormalises another in the last."""
    engine, model, _ = engine_of("zero1")
    model.head.register_forward_pre_hook(lambda module, args: clamp(module.weight))
    with TrainerMon(output_dir="looks_wrong", strict=True).monitor(engine, engine.optimizer):
        for step, micro_step in itertools.product(range(3), range(2)):
            model.tokens.max_norm = 0.01 if step == 2 else None
            if not micro_step:
                engine.eval()
                with engine.no_sync():
                    engine.backward(gpt.loss_of(engine, batch(step, 1, rank)))
                engine.train()
                engine.zero_grad()
            engine.backward(gpt.loss_of(engine, batch(step, micro_step, rank)))
            engine.step()


def rank_main(rank, folder):
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(rank), RANK=str(rank), WORLD_SIZE="2")
    os.environ["PATH"] += os.pathsep + str(Path(sys.executable).parent)
    import deepspeed

    # Its shared-memory operator takes a minute to compile. Without it, collectives go through gloo.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    deepspeed.get_accelerator().is_fp16_supported = lambda: True  # it asks for hardware that torch does not need
    os.chdir(folder)
    results = {name: (train(name, rank), train(name, rank, name)) for name in CASES}
    runpy.run_path(str(REPOSITORY / "examples/deepspeed_zero.py"))
    said = list(SAID)
    for name in ("zero1", "zero2", "zero3"):
        train(name, rank, f"nan_{name}", poisoned_step=2)
    train("zero2", rank, "nan_backward", 2, nan_in_backward)
    for mistake in [*itertools.product(["left_out", "own_objects"], [2, 3]), ("clips", 0), ("clips", 2)]:
        results[mistake] = train_by_mistake(rank, *mistake)
    for case in [*itertools.product(LOADED_LATE, [False]), ("zero1", True), ("zero3_bf16", True)]:
        results[case] = change_a_weight(rank, *case)
    results["cleared"] = {name: clear_between_micro_batches(rank, name) for name in ("zero1", "zero2", "zero1_bf16")}
    results["rolled back"] = roll_the_model_back(rank)
    train_with_what_looks_wrong(rank)
    results["autocast"] = train_under_autocast(rank)
    # A rank that gathered a parameter for its features would break the other's collectives.
    assert train("zero3", rank, "features", features={"slow_every": 1}, ranks=[0]) == results["zero3"][0]
    return results, said


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("deepspeed")
    return folder, on_ranks(2, rank_main, folder, seconds=500)


@pytest.fixture(scope="module")
def one_process():
    (model, optimizer), values = build(), {}
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    for step in range(STEPS):
        optimizer.zero_grad()
        gpt.loss_of(model, torch.cat([batch(step, *place) for place in ((0, 0), (0, 1), (1, 0), (1, 1))])).backward()
        values |= {(step, "grad", name): each.grad.clone() for name, each in trained.items()}
        before = {name: each.detach().clone() for name, each in trained.items()}
        assert torch.nn.utils.clip_grad_norm_(trained.values(), MAX_NORM) > MAX_NORM
        optimizer.step()
        values |= {(step, "weight", name): each.detach().clone() for name, each in model.named_parameters()}
        for name, each in trained.items():
            values[step, "grad_applied", name] = each.grad.clone()
            values[step, "update", name] = each.detach() - before[name]
            for key in ("exp_avg", "exp_avg_sq"):
                values[step, "state", f"{name}:{key}"] = optimizer.state[each][key].clone()
    return values


@pytest.mark.parametrize("name", [*EXACT, "zero2_offload", "zero2_dealt"])
def test_partitions_merge_to_the_values_of_one_process(job, one_process, name):
    table = open_run(job[0] / name).stats(["grad", "grad_applied", "weight", "update", "state"], merged=True)
    rows = {(row["step"], row["kind"], row["name"]): row for row in table.to_pylist()}
    assert rows.keys() == one_process.keys()
    for key, tensor in one_process.items():
        assert rows[key]["count"] == tensor.numel(), key
        expected = [tensor.norm().item(), tensor.min().item(), tensor.max().item()]
        assert [rows[key][each] for each in ("norm", "min", "max")] == pytest.approx(
            expected, abs=1e-3 * expected[0]
        ), key


@pytest.mark.parametrize("name", CASES)
def test_training_is_bit_identical_and_matches_deepspeeds_own_figures(job, name):
    run = open_run(job[0] / name)
    for rank, (results, _) in enumerate(job[1]):
        plain, monitored = results[name]
        assert plain == monitored
        assert overview(run, "loss", ranks=rank) == pytest.approx(plain[1], rel=1e-5)
    norms, tolerance = plain[2], 1e-2 if "16" in name else 1e-5
    if name != "zero0":
        merged, applied = overview(run, "grad_norm", merged=True), overview(run, "grad_norm_applied", merged=True)
        assert {step: merged[step] for step in norms} == pytest.approx(norms, rel=tolerance) != {}
        assert [applied[step] for step in norms] == pytest.approx([MAX_NORM] * len(norms), rel=tolerance)
        skipped = overview(run, "skipped", ranks=0)
        assert skipped == {step: float(step not in norms) for step in plain[1]}
        assert any(skipped.values()) == ("fp16" in name)
    sizes = {name: each.numel() for name, each in build()[0].named_parameters()}
    rows = run.stats(["grad", "grad_applied", "weight", "update"], merged=True).to_pylist()
    assert all(row["count"] == sizes[row["name"]] for row in rows) and len({row["kind"] for row in rows}) == 4
    assert not [alert for alert in run.alerts() if alert.severity != "note"]


def test_healthy_runs_are_silent_and_the_example_runs(job):
    assert [said for _, said in job[1]] == [[], []]
    assert len(overview(open_run(job[0] / "runs/zero"), "grad_norm", merged=True)) == 10


@pytest.mark.parametrize("name", ["zero1", "zero2", "zero3", "backward"])
def test_a_nan_is_placed(job, name):
    verdict = (run := open_run(job[0] / f"nan_{name}")).diagnose()
    assert (verdict.rule, verdict.step, verdict.ranks, verdict.name) == ("nonfinite", 2, (1,), "blocks.1.up")
    (on_the_other,) = [each for each in run.alerts() if (each.rule, each.ranks) == ("nonfinite", (0,))]
    assert "on this rank or on another" in on_the_other.message


@pytest.mark.parametrize("stage", [2, 3])
def test_a_parameter_that_is_left_out_and_an_optimizer_that_is_taken_over_are_told(job, stage):
    verdict = open_run(job[0] / f"left_out{stage}").diagnose()
    assert (verdict.rule, verdict.name) == ("not_optimized", "blocks.1.up.weight")
    assert "monitor(engine, engine.optimizer)" in " ".join(job[1][0][0]["own_objects", stage])


def test_under_its_autocast_gradients_are_unscaled_and_an_overflow_is_no_nan(job):
    run = open_run(job[0] / "autocast")
    applied = overview(run, "grad_norm_applied", ranks=0)
    assert {step: applied[step] for step in (0, 1)} == pytest.approx(job[1][0][0]["autocast"], rel=1e-4)
    assert "nonfinite" not in [alert.rule for alert in run.alerts()]


def test_the_scripts_own_clipping_is_told_to_do_nothing_under_zero_and_costs_no_rows(job):
    folder, ((results, _), _) = job
    assert [["clipping does nothing" in each for each in results["clips", stage]] for stage in (0, 2)] == [[], [True]]
    plain, sharded = (overview(open_run(folder / f"clips{stage}"), "grad_norm", merged=True) for stage in (0, 2))
    assert len(sharded) == 2 and sharded[0] == pytest.approx(plain[0], rel=1e-4)


@pytest.mark.parametrize("name", LOADED_LATE)
def test_a_weight_that_its_master_overwrites_is_named(job, name):
    assert not job[1][0][0][name, False]
    verdict = open_run(job[0] / f"loaded_{name}_False").diagnose()
    assert (verdict.rule, verdict.step, verdict.name) == ("weights_reset", 0, "blocks.1.up.weight")
    assert "other" not in verdict.message


@pytest.mark.parametrize("name", ["zero1", "zero3_bf16"])
def test_the_advice_keeps_the_weight_and_ends_the_alert(job, name):
    assert job[1][0][0][name, True] and not open_run(job[0] / f"loaded_{name}_True").alerts()


def test_zero_grad_between_micro_batches_is_told_only_in_the_stage_where_it_loses_them(job):
    changed = job[1][0][0]["cleared"]
    assert changed == {"zero1": True, "zero2": False, "zero1_bf16": False}
    for name, clears in itertools.product(changed, [False, True]):
        rules = {each.rule for each in open_run(job[0] / f"clears_{name}_{clears}").alerts()}
        assert rules == ({"discarded_gradient"} if clears and changed[name] else set())


def test_a_rollback_of_the_model_alone_is_told_to_be_lost(job):
    assert job[1][0][0]["rolled back"] and not open_run(job[0] / "rolled_back_False").alerts()
    verdict = open_run(job[0] / "rolled_back_True").diagnose()
    assert (verdict.rule, verdict.step) == ("weights_reset", 3)


def test_an_attack_and_max_norm_are_no_mistakes(job):
    assert not open_run(job[0] / "looks_wrong").alerts()


@pytest.mark.parametrize(("weight", "is_stale"), [(torch.tensor(1.0), False), (torch.ones(4), True)])
def test_the_number_that_stands_in_for_a_weight_on_nvme_is_not_compared(weight, is_stale):
    holding = MasterHolding(torch.nn.Parameter(torch.empty(0)), WHOLE, torch.zeros(4), working_copy=weight)
    assert _is_stale(holding) == is_stale
