"""`estimate_memory` against torch's profiler, and against sizes that are worked out by hand."""

import itertools
import random
import sys
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F

from benchmarks import planned
from benchmarks.footprints import Case, real_peak
from monitor import EstimateError, Plan, estimate_memory
from monitor.memory.layers import find_layers
from tests.harness import REPOSITORY, Function, run_python
from tests.ranks import on_ranks

WIDTH, ROWS = 256, 512
MATRIX, OUTPUT = 4 * WIDTH * WIDTH, 4 * ROWS * WIDTH


def layers(count=4, width=WIDTH):
    return nn.Sequential(*(nn.Sequential(nn.Linear(width, width, bias=False), nn.Tanh()) for _ in range(count)))


def builder(make=layers, optimizer=torch.optim.AdamW):
    return lambda: (model := make(), optimizer(model.parameters()))


def step(model, optimizer, rows=ROWS, width=WIDTH):
    model(torch.randn(rows, width)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


def assert_near_real(build, train_step, steps=2):
    estimate = estimate_memory(build, train_step)
    assert estimate.peak_bytes == pytest.approx(real_peak(build, train_step, steps), rel=0.03)
    return estimate


@pytest.mark.slow
def test_peaks_of_four_families_are_within_three_percent(monkeypatch):
    # Newer instruction sets have bfloat16 kernels with scratch memory of their own.
    monkeypatch.setenv("ONEDNN_MAX_CPU_ISA", "AVX2")
    code = """
    from benchmarks.footprints import MODELS, Case, real_peak
    from monitor import estimate_memory
    for index, model in enumerate(MODELS):
        for is_narrow in (False, True):
            case = Case(model, ["SGD", "AdamW"][index % 2 == is_narrow], is_narrow, (index < 2) == is_narrow, batch=1)
            print(estimate_memory(case.build, case.train_step).peak_bytes / real_peak(case.build, case.train_step))
    """
    ratios = list(map(float, run_python(code, cwd=REPOSITORY).stdout.split()))
    assert ratios == pytest.approx([1] * 8, rel=0.03)


def peaks_of_plans(rank, names):
    return [planned.peak_of_rank(rank, planned.PLANS[name]) for name in names]


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_plans_are_within_ten_percent_of_real_ranks(ranks):
    names = [name for name, plan in planned.PLANS.items() if plan.devices == ranks]
    for name, *peaks in zip(names, *on_ranks(ranks, peaks_of_plans, names), strict=True):
        estimate = estimate_memory(planned.CASE.build, planned.CASE.train_step, planned.PLANS[name])
        assert max(map(abs, planned.errors_by_stage(estimate, peaks))) <= 0.1, name


def test_categories_and_modules_equal_a_count_by_hand():
    estimate = estimate_memory(builder(), step)
    most = estimate.most_by_category
    assert most["weights"] == most["gradients"] == 4 * MATRIX
    assert most["optimizer_state"] == 4 * (2 * MATRIX + 4)
    # The input, and each Tanh's output.
    assert most["activations"] == pytest.approx(5 * OUTPUT, abs=16)
    assert most["communication_buffers"] == 0
    assert sum(estimate.by_category.values()) == sum(estimate.by_module.values()) == estimate.peak_bytes
    assert (estimate.moment.phase, estimate.moment.module) == ("backward", "3.0")
    assert estimate.within("0") == 3 * MATRIX + 4 + OUTPUT


@pytest.mark.parametrize("seed", range(4))
def test_random_models_are_near_their_real_peak(seed):
    def make():
        draw, widths = random.Random(seed), [WIDTH]
        kinds = [nn.GELU, partial(nn.ReLU, inplace=True), nn.Dropout, nn.Softplus, nn.Identity]
        parts = []
        for _ in range(draw.randint(2, 5)):
            widths.append(draw.choice([64, 200, 700]))
            norm = draw.choice([nn.LayerNorm, nn.BatchNorm1d, nn.RMSNorm])
            parts += [nn.Linear(*widths[-2:]), norm(widths[-1]), draw.choice(kinds)()]
        return nn.Sequential(*parts)

    assert_near_real(builder(make), partial(step, rows=[32, 1024][seed % 2]))


@pytest.mark.parametrize(
    "optimizer",
    [
        torch.optim.Adagrad,
        torch.optim.Adafactor,
        torch.optim.Muon,
        partial(torch.optim.RMSprop, centered=True, momentum=0.5),
        partial(torch.optim.Adam, amsgrad=True, foreach=True),
        partial(torch.optim.AdamW, fused=True),
    ],
)
def test_any_optimizer_is_followed_into_its_steady_state(optimizer, monkeypatch):
    # Muon multiplies in bfloat16, for which oneDNN takes scratch memory on some processors.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)
    assert_near_real(builder(optimizer=optimizer), partial(step, rows=8))


def test_accumulation_over_calls_counts_like_a_loop_in_one():
    def looped(model, optimizer):
        for _ in range(2):
            model(torch.randn(ROWS, WIDTH)).sum().backward()
        step(model, optimizer)

    calls = iter(range(1, 1000))

    def every_third(model, optimizer):
        step(model, optimizer) if next(calls) % 3 == 0 else model(torch.randn(ROWS, WIDTH)).sum().backward()

    peak = assert_near_real(builder(), looped).peak_bytes
    assert estimate_memory(builder(), every_third).peak_bytes == peak > estimate_memory(builder(), step).peak_bytes


def test_a_step_may_scale_clip_and_read_its_loss():
    def train_step(model, optimizer, scaler):
        loss = model(torch.randn(ROWS, WIDTH)).sum()
        assert torch.isfinite(loss)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        return f"{loss.item():.3f}"

    real = real_peak(builder(), partial(train_step, scaler=torch.GradScaler("cpu", 1)))
    estimate = estimate_memory(builder(), partial(train_step, scaler=torch.GradScaler("cpu", 1)))
    assert estimate.peak_bytes == pytest.approx(real, rel=0.03)
    assert any("taken to be finite" in note for note in estimate.notes)


def test_tied_and_frozen_weights_count_as_they_are_stored():
    def make():
        model = layers()
        model[1][0].weight = model[0][0].weight
        model[3].requires_grad_(False)
        return model

    most = assert_near_real(builder(make), step).most_by_category
    assert (most["weights"], most["gradients"]) == (3 * MATRIX, 2 * MATRIX)


def test_a_model_that_exists_already_is_left_untouched():
    built = model, optimizer = builder()()
    before = model[0][0].weight.clone()
    assert estimate_memory(lambda: built, step).peak_bytes == estimate_memory(builder(), step).peak_bytes
    assert torch.equal(model[0][0].weight, before) and model[0][0].weight.grad is None and not optimizer.state


def test_terabytes_are_estimated_without_allocating():
    width, before = 2**18, psutil.Process().memory_info().rss
    estimate = estimate_memory(builder(partial(layers, width=width)), partial(step, width=width))
    assert estimate.most_by_category["weights"] == 2**40
    assert psutil.Process().memory_info().rss - before < 2**28


def test_a_script_for_a_gpu_is_estimated_without_one():
    plain, narrow = (Case("GPT", autocast=is_on, device="cuda") for is_on in (False, True))
    estimates = [estimate_memory(case.build, case.train_step) for case in (plain, narrow)]
    assert {each.device for each in estimates} == {"cuda"}
    assert estimates[1].most_by_category["activations"] < 0.8 * estimates[0].most_by_category["activations"]
    assert "fused kernel" in estimates[0].notes[1] and "CUDA context" in estimates[0].notes[-1]


def test_a_step_that_is_meant_for_a_cuda_graph_is_estimated():
    def build(capturable):
        model = layers().to(torch.cuda.current_device())
        return model, torch.optim.AdamW(model.parameters(), capturable=capturable)

    usual, captured = (estimate_memory(partial(build, each), step) for each in (False, True))
    assert captured.device == "cuda"
    assert captured.peak_bytes == pytest.approx(usual.peak_bytes, rel=0.01)


def test_on_cuda_adam_works_on_all_parameters_at_once_and_dropout_keeps_a_mask_of_bytes():
    build = builder(lambda: nn.Sequential(*layers(), nn.Dropout()))
    cpu, cuda = (estimate_memory(build, partial(step, rows=8), device=each) for each in ("cpu", "cuda"))
    assert cuda.moment.phase == "optimizer" and cuda.by_category["temporaries"] == 4 * MATRIX
    assert cpu.most_by_category["activations"] - cuda.most_by_category["activations"] == 3 * 8 * WIDTH


def test_the_scripts_own_ddp_counts_like_the_plans():
    def build():
        model = nn.parallel.DistributedDataParallel(layers().cuda(), device_ids=[0])
        return model, torch.optim.AdamW(model.parameters())

    own, by_plan = estimate_memory(build, step), estimate_memory(builder(), step, Plan(data_parallel=2), device="cuda")
    assert own.by_category == by_plan.by_category and own.by_category["communication_buffers"] == 4 * MATRIX
    assert any("formula" in note for note in own.notes)


def test_under_1f1b_each_stage_keeps_one_micro_batch_fewer():
    def kept(schedule):
        plan = Plan(pipeline_parallel=4, schedule=schedule, micro_batches=8)
        stages = estimate_memory(builder(), step, plan).stages
        return [round(each.most_by_category["activations"] / OUTPUT) for each in stages[1:]]

    assert (kept("1f1b"), kept("gpipe")) == ([3, 2, 1], [8, 8, 8])


@pytest.mark.parametrize("fails", [False, True])
def test_the_process_is_left_as_it_was(fails):
    def state():
        owners = torch, torch.Tensor, torch.cuda, nn.Module, F, torch.autocast, torch.UntypedStorage, dist
        return [dict(vars(each)) for each in owners], torch.get_rng_state().tolist(), sys.excepthook

    def train_step(model, optimizer):
        step(model, optimizer)
        assert not fails

    plan = Plan(data_parallel=4, zero=3)
    estimate_memory(builder(), step, plan, device="cuda")
    before = state()
    with pytest.raises(AssertionError) if fails else torch.no_grad():
        estimate_memory(builder(), train_step, plan, device="cuda")
    assert state() == before and not dist.is_initialized()
    with torch.autocast("cpu", torch.bfloat16):
        assert torch.ones(2, dtype=torch.bfloat16).sum().dtype == torch.bfloat16


@pytest.mark.parametrize(
    "function",
    [
        lambda _, x: x[x.sum(1) > 0],
        lambda _, x: x if x.mean() > 0 else -x,
        lambda _, x: x + torch.from_numpy(x.detach().numpy()),
    ],
)
def test_what_cannot_be_traced_names_its_module_and_points_to_hooks(function):
    with pytest.raises(EstimateError, match=r'"1\.0" cannot be traced: .* subclass MemEvalHook'):
        estimate_memory(builder(lambda: nn.Sequential(layers(), nn.Sequential(Function(function)))), step)


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"data_parallel": 0}, "whole number from 1 up"),
        ({"zero": 4}, "0, 1, 2 or 3"),
        ({"data_parallel": 6, "zero": 3, "shard_over": 4}, "should divide"),
        ({"pipeline_parallel": 4, "micro_batches": 2}, "a micro-batch for each stage"),
        ({"data_parallel": 2**21}, "devices at most"),
        ({"pipeline_parallel": 8}, "4 layers"),
        ({"tensor_parallel": 2}, "Give a tensor_plan"),
        ({"checkpointing": True, "layers": "block.*"}, "matches no module"),
    ],
)
def test_a_plan_that_cannot_work_says_why(fields, problem):
    with pytest.raises((ValueError, EstimateError), match=problem):
        estimate_memory(builder(), step, Plan(**fields))


def test_each_model_is_built_in_the_default_dtype_of_its_moment():
    def build():
        torch.set_default_dtype(torch.bfloat16)
        try:
            reference = layers().requires_grad_(False)
        finally:
            torch.set_default_dtype(torch.float32)
        return {"policy": (policy := layers()), "reference": reference}, torch.optim.SGD(policy.parameters())

    alone = estimate_memory(builder(), step).most_by_category["weights"]
    both = estimate_memory(build, lambda models, optimizer: step(models["policy"], optimizer))
    assert both.most_by_category["weights"] == 1.5 * alone


def test_autocast_reaches_a_step_that_calls_the_parts_itself():
    def by_parts(model, optimizer):
        step(nn.Sequential(*model), optimizer)

    def checkpointed(model, optimizer):
        step(partial(torch.utils.checkpoint.checkpoint, model, use_reentrant=False), optimizer)

    plan = Plan(autocast=torch.bfloat16)
    assert len({estimate_memory(builder(), checkpointed, each).peak_bytes for each in (plan, None)}) == 2
    cases = (by_parts, plan), (step, plan), (step, None)
    parts, whole, wide = (estimate_memory(builder(), *case).most_by_category["activations"] for case in cases)
    assert parts == whole != wide


def test_zero_1_shards_state_that_an_optimizer_makes_when_it_is_built():
    def build():
        return (model := layers()), torch.optim.Adagrad(model.parameters())

    whole, cut = (estimate_memory(build, step, Plan(data_parallel=2, zero=zero)).most_by_category for zero in (0, 1))
    assert cut["optimizer_state"] == pytest.approx(whole["optimizer_state"] / 2, rel=0.01)


def test_a_sharded_plan_leaves_no_bucket_of_the_scripts_own_ddp():
    def build(wrap=nn.parallel.DistributedDataParallel):
        return (model := wrap(layers())), torch.optim.SGD(model.parameters())

    plan = Plan(data_parallel=2, zero=3)
    plain = estimate_memory(lambda: build(lambda model: model), step, plan)
    assert estimate_memory(build, step, plan).peak_bytes == plain.peak_bytes


def test_a_config_that_names_one_expert_and_no_type_is_no_obstacle():
    def build():
        (model := layers()).config = SimpleNamespace(model_type=None, num_experts=1)
        return model, torch.optim.SGD(model.parameters())

    assert "zero shards nothing, as data_parallel is 1." in estimate_memory(build, step, Plan(zero=3)).notes


def test_autocast_leaves_a_part_that_the_model_keeps_in_float32():
    def forward(self, x):
        with torch.autocast("cpu", enabled=False):
            return self.head(x)

    build = builder(lambda: Function(forward, head=layers()))
    plain, planned = (estimate_memory(build, step, plan) for plan in (None, Plan(autocast=torch.bfloat16)))
    assert planned.peak_bytes == plain.peak_bytes


class Named(nn.Module):
    def __init__(self, parts):
        super().__init__()
        for name, part in parts.items():
            self.add_module(name, part)


class TiedGpt(nn.Module):
    def __init__(self, container, stack):
        super().__init__()
        self.body = container({"wte": nn.Embedding(64, WIDTH), "h": stack(layers(8)), "norm": nn.LayerNorm(WIDTH)})
        self.head = nn.Linear(WIDTH, 64, bias=False)
        self.head.weight = self.body.wte.weight

    def forward(self, x):
        x = self.body.wte(torch.zeros(len(x), dtype=torch.long))
        for block in self.body.h:
            x = block(x)
        return self.head(self.body.norm(x))


@pytest.mark.parametrize("stack", [nn.ModuleList, lambda blocks: blocks])
@pytest.mark.parametrize("plan", [Plan(data_parallel=4, zero=3), Plan(pipeline_parallel=4)])
def test_a_dict_that_only_names_a_models_parts_is_no_stack_of_layers(plan, stack):
    in_dict, plain = (
        estimate_memory(builder(partial(TiedGpt, each, stack)), step, plan) for each in (nn.ModuleDict, Named)
    )
    assert [each.peak_bytes for each in in_dict.stages] == [each.peak_bytes for each in plain.stages]


@pytest.mark.parametrize(("period", "matrices"), [(1, 5), (5, 5), (100, 1)])
def test_an_optimizer_that_steps_now_and_then_is_awaited_or_named(period, matrices):
    calls = itertools.count(1)

    def build():
        models = {"generator": layers(4), "critic": layers(1)}
        return models, {name: torch.optim.Adam(each.parameters()) for name, each in models.items()}

    def train_step(models, optimizers):
        for name in ["critic", "generator"][: 1 + (next(calls) % period == 0)]:
            step(models[name], optimizers[name])

    estimate = estimate_memory(build, train_step)
    assert estimate.most_by_category["optimizer_state"] == pytest.approx(2 * matrices * MATRIX, rel=0.01)
    assert sum("sat out" in note for note in estimate.notes) == (period == 100)


def test_a_wrong_shape_is_not_put_down_to_tracing_alone():
    with pytest.raises(EstimateError, match="A real step may fail there too"):
        estimate_memory(builder(), partial(step, width=WIDTH + 1))


def test_a_dict_of_blocks_stays_a_stack_beside_a_head_of_several_layers():
    blocks = {f"block{index}": nn.Linear(WIDTH, WIDTH) for index in range(6)}
    model = nn.ModuleDict(blocks | {"head": layers(2)})
    assert list(find_layers(dict(model.named_modules(prefix="net")), None)) == [f"net.{each}" for each in model]


def test_a_pipeline_is_estimated_though_a_second_optimizer_steps_less_often():
    calls = itertools.count(1)

    def build():
        model = layers()
        return model, [torch.optim.Adam(part.parameters()) for part in (model[:2], model[2:])]

    def train_step(model, optimizers):
        step(model, optimizers[0])
        if next(calls) % 4 == 0:
            optimizers[1].step()

    stages = estimate_memory(build, train_step, Plan(pipeline_parallel=2)).stages
    assert [each.most_by_category["optimizer_state"] for each in stages] == pytest.approx([4 * MATRIX] * 2, rel=0.01)


@pytest.mark.parametrize(("features", "hidden", "is_two_way"), [(128, 256, False), (300, 100, True)])
def test_what_an_lstm_keeps_for_backward_is_counted(features, hidden, is_two_way):
    def train_step(model, optimizer, device="cpu"):
        model(torch.randn(50, 16, features, device=device))[0].square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    build = builder(partial(nn.LSTM, features, hidden, 2, bidirectional=is_two_way))
    assert_near_real(build, train_step)
    evaluate = torch.no_grad()(lambda model, optimizer: (model(torch.randn(50, 16, features)), optimizer.step()))
    evaluating = estimate_memory(build, evaluate)
    assert evaluating.peak_bytes < estimate_memory(build, train_step).peak_bytes / 3
    gates = 2 * (1 + is_two_way) * 50 * 16 * 4 * hidden * 4
    assert estimate_memory(build, partial(train_step, device="cuda")).most_by_category["activations"] > gates
