"""`trainermon compare`, on runs with one planted difference."""

import itertools
import json
import shutil
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from monitor import TrainerMon
from monitor.cli.main import main
from monitor.comparing import tolerance
from monitor.demo import gpt
from monitor.kernels import native
from monitor.setups.runs import of_run
from tests.harness import TINY, Function, data, mlp, sgd, train
from tests.ranks import on_ranks

NUMBERS = itertools.count()
SHAPE = replace(TINY, layers=2)


def run_gpt(
    change=None, level=None, seed=0, at_step=0, dtype=None, batch_of=None, wrap=None, folder=None, ranks=None, **trace
):
    model, _ = gpt.build(SHAPE, seed)
    if change and not at_step:
        change(model)
    model = wrap(model) if wrap else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    folder, trace = folder or f"run{next(NUMBERS)}", {"steps": "0-2", "level": level} | trace if level else {}
    with TrainerMon(output_dir=folder, trace=trace, ranks=ranks, strict=True).monitor(model, optimizer):
        for step, batch in enumerate(itertools.islice(gpt.batches(SHAPE), 3)):
            if step == at_step != 0:
                change(model)
            optimizer.zero_grad()
            with torch.autocast("cpu", dtype, enabled=dtype is not None):
                loss = gpt.loss_of(model, batch_of(batch, step) if batch_of else batch)
            loss.backward()
            optimizer.step()
    return folder


@pytest.fixture
def compare(capsys):
    def run(a, b, *options):
        status = main(["compare", a, b, "--json", *options])
        result = json.loads(capsys.readouterr().out)
        assert status == (result["first_difference"] is not None) == main(["compare", a, b, *options])
        return result | {"text": capsys.readouterr().out}

    return run


def place(result, *more):
    return tuple(result["first_difference"][key] for key in ("step", "phase", "module", *more))


def other_epsilon(model, eps=1e-6):
    model.blocks[1].mlp_norm.eps = eps


def other_gelu(model):
    model.blocks[1].act.approximate = "tanh"


def after_up(function):
    def change(model):
        up = model.blocks[1].up
        up.forward = lambda x: function(nn.Linear.forward(up, x))

    return change


@pytest.mark.parametrize("level", [None, "modules", "ops", "aten"])
def test_identical_runs_have_no_difference(compare, level):
    result = compare(run_gpt(level=level), run_gpt(level=level))
    assert result["first_difference"] is None and result["tolerance"] == 0 and result["compared"] > 300
    assert result["traced_steps"] == [0, 1, 2] * bool(level) and "No difference in steps 0-2" in result["text"]
    assert not any(result["setup"].values()) and not result["only_in_a"]["calls"] and not result["only_in_b"]["calls"]


@pytest.mark.parametrize("level", [None, "modules", "ops", "aten"])
@pytest.mark.parametrize(
    ("change", "module", "op"), [(other_epsilon, "mlp_norm", "layer_norm"), (other_gelu, "act", "gelu")]
)
def test_another_setting_of_one_module(compare, change, module, op, level):
    result = compare(run_gpt(level=level), run_gpt(change, level))
    first = result["first_difference"]
    assert place(result, "rank") == (0, "forward", f"blocks.1.{module}", 0)
    assert any(f"blocks.1.{module}" in key for key in result["setup"]["changed"])
    assert first["inputs_differ"] is (False if level else None)
    if level in ("ops", "aten"):
        assert (
            op in first["op"] and "gpt.py[" in first["site"] and "self.act(self.up(self.mlp_norm(x)))" in result["text"]
        )
        assert ("1e-06" if change is other_epsilon else "tanh") in first["evidence"][2]
    else:
        assert first["op"] is None and ("trace: {steps: [0]}" in result["text"]) == (level is None)


def test_a_difference_that_begins_later_or_before_the_traced_step(compare):
    assert place(compare(run_gpt(), run_gpt(other_gelu, at_step=2))) == (2, "forward", "blocks.1.act")
    result = compare(run_gpt(level="ops", steps=2), run_gpt(other_gelu, "ops", at_step=1, steps=2))
    assert place(result, "op") == (1, "forward", "blocks.1.act", None)


def test_two_swapped_rows_have_equal_statistics_and_are_found(compare):
    def swapping(order):
        return after_up(lambda h: h.index_select(0, torch.tensor(order)))

    a, b = (run_gpt(swapping(order), "ops") for order in ([0, 1, *range(2, 8)], [1, 0, *range(2, 8)]))
    assert place(compare(a, b), "op", "inputs_differ") == (0, "forward", "blocks.1.up", "Tensor.index_select", True)

    def swap_batch(batch, step):
        return batch[[1, 0, *range(2, 8)]] if step == 1 else batch

    for level in (None, "ops"):
        result = compare(run_gpt(level=level), run_gpt(level=level, batch_of=swap_batch))
        assert place(result) == (1, "forward", "(root)") and "order" in result["first_difference"]["message"]


def test_another_seed_differs_in_the_first_weights(compare):
    result = compare(run_gpt(level="ops"), run_gpt(level="ops", seed=1))
    assert place(result, "op", "inputs_differ") == (0, "forward", "tokens", "functional.embedding", True)
    assert result["setup"]["changed"]["seed"] == [0, 1] and "seed" in result["text"]
    assert place(compare(run_gpt(), run_gpt(seed=1))) == (0, "forward", "tokens")


@pytest.mark.parametrize("level", ["ops", "aten"])
def test_an_extra_operation_is_blamed_if_it_changes_something_and_passed_over_if_not(compare, level):
    plain, scaled = run_gpt(level=level), run_gpt(after_up(lambda h: (h.clone() * 1.001).clone()), level)
    for a, b, side in ((plain, scaled, "B"), (scaled, plain, "A")):
        first = compare(a, b)["first_difference"]
        assert (first["module"], first["op"][-4:], first["site"].partition("[")[0]) == ("blocks.1.up", ".mul", __file__)
        assert first["message"].startswith(f"only {side} calls")
    harmless = after_up(lambda h: h * 1.0)
    result = compare(plain, run_gpt(harmless, level))
    assert result["first_difference"] is None and {each["op"][-4:] for each in result["only_in_b"]["calls"]} == {".mul"}
    both = run_gpt(lambda model: (harmless(model), other_gelu(model)), level)
    assert place(compare(plain, both)) == (0, "forward", "blocks.1.act")


@settings(max_examples=12)
@given(st.lists(st.booleans(), min_size=6, max_size=6), st.integers(0, 5))
def test_the_changed_one_of_like_operations_is_found_among_inserted_ones(compare, inserted, changed):
    def run(is_b):
        def forward(self, x):
            y = self.fc(x)
            for position in range(6):
                y = y * 1.0 if is_b and inserted[position] else y
                y = y * (position + 2.0 + 0.5 * (is_b and position == changed))
            return y

        model, folder = Function(forward, fc=mlp()), f"run{next(NUMBERS)}"
        with TrainerMon(output_dir=folder, trace={"steps": 0}, strict=True).monitor(model, optimizer := sgd(model)):
            train(model, optimizer, 1)
        return folder

    first = compare(run(False), run(True))["first_difference"]
    assert f"B: Tensor.mul(_, {changed + 2.5})" in first["evidence"]


def test_two_ways_to_compute_attention_are_aligned_around_and_agree_within_a_tolerance(compare):
    from transformers import LlamaConfig, LlamaForCausalLM

    def run(attention, level="ops", is_checkpointed=False):
        torch.manual_seed(0)
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
        config = LlamaConfig(
            vocab_size=256, num_hidden_layers=1, attn_implementation=attention, use_cache=False, **sizes
        )
        model, folder = LlamaForCausalLM(config), f"run{next(NUMBERS)}"
        if is_checkpointed:
            model.model.layers[0] = checkpoint_wrapper(model.model.layers[0])
        ids = next(gpt.batches(TINY))
        with TrainerMon(output_dir=folder, trace={"steps": 0, "level": level}).monitor(model, optimizer := sgd(model)):
            train(model, optimizer, 1, lambda model, step: model(input_ids=ids, labels=ids).loss)
        return folder

    fused, eager = run("sdpa"), run("eager")
    assert place(compare(eager, fused), "op")[2:] == (
        "model.layers.0.self_attn",
        "functional.scaled_dot_product_attention",
    )
    for pair in ((fused, eager, "--tolerance"), (run("sdpa", "aten"), run("sdpa", "aten", True))):
        assert (result := compare(*pair))["first_difference"] is None, result["text"]


def test_a_view_with_other_arguments(compare):
    a, b = (
        run_gpt(after_up(lambda h, d=d: h.unflatten(-1, (4, 32)).transpose(1, d).flatten(2) * 1), "ops") for d in (1, 3)
    )
    assert place(compare(a, b), "op") == (0, "forward", "blocks.1.up", "Tensor.transpose")


def test_a_difference_in_backward_and_one_in_the_optimizer(compare):
    def run(leak=1.0, decay=0.0, **trace):
        class Leak(torch.autograd.Function):
            forward = staticmethod(lambda context, x: x.clone())
            backward = staticmethod(lambda context, gradient: gradient * leak)

        model, folder = nn.Sequential(mlp(), Function(lambda self, x: Leak.apply(x))), f"run{next(NUMBERS)}"
        optimizer = sgd(model, weight_decay=decay)
        with TrainerMon(output_dir=folder, trace=trace, strict=True).monitor(model, optimizer):
            train(model, optimizer)
        return folder

    assert place(compare(run(), run(leak=0.5)))[:2] == (0, "backward")
    assert place(compare(run(steps=0), run(leak=0.5, steps=0)), "op") == (0, "backward", "1", "Tensor.mul")
    assert place(compare(run(), run(decay=0.2))) == (0, "optimizer", "0.0")
    result = compare(run(steps=0), run(decay=0.2, steps=0))
    assert place(result, "op", "inputs_differ") == (0, "optimizer", "0.0", "SGD.step", False)


@pytest.mark.parametrize("level", [None, "ops"])
def test_other_wrappers_are_seen_through(compare, level):
    def checkpointed(model):
        model.blocks = nn.ModuleList(map(checkpoint_wrapper, model.blocks))
        return model

    plain = run_gpt(level=level)
    result = compare(plain, run_gpt(level=level, wrap=checkpointed))
    assert result["first_difference"] is None and result["tolerance"] == 0
    assert place(compare(plain, run_gpt(other_gelu, level, wrap=checkpointed))) == (0, "forward", "blocks.1.act")


@pytest.mark.parametrize("level", [None, "ops"])
def test_across_precisions_the_tolerance_is_that_of_the_coarser_dtype(compare, level):
    full, half = run_gpt(level=level), run_gpt(level=level, dtype=torch.bfloat16)
    result = compare(full, half)
    assert result["first_difference"] is None and "bfloat16" in result["tolerance_reason"], result["text"]
    assert place(compare(full, half, "--exact")) == (0, "forward", "blocks.0.attn.qkv")
    wrong = run_gpt(lambda model: other_epsilon(model, 2.0), level, dtype=torch.bfloat16)
    assert place(compare(full, wrong)) == (0, "forward", "blocks.1.mlp_norm")


def test_a_tolerance_on_request_and_kept_tensors_show_order_within_it(compare):
    a, b = run_gpt(level="ops"), run_gpt(other_epsilon, "ops")
    assert compare(a, b, "--tolerance", "0.01")["first_difference"] is None
    assert compare(a, b, "--tolerance")["tolerance"] == 1e-4
    a, b = (run_gpt(after_up(lambda h, d=d: h.roll(d, 0)), "ops", mode="tensors") for d in (0, 1))
    assert place(compare(a, b, "--tolerance", "0.01"), "op") == (0, "forward", "blocks.1.up", "Tensor.roll")


def test_traces_of_structure_or_of_two_levels(compare):
    def bare(change=None):
        return run_gpt(change, "ops", mode="structure")

    assert place(compare(bare(), bare(after_up(lambda h: h * 1.0))), "op") == (
        0,
        "forward",
        "blocks.1.up",
        "Tensor.mul",
    )
    assert place(compare(bare(), bare(other_gelu))) == (0, "forward", "blocks.1.act")
    result = compare(run_gpt(level="modules"), run_gpt(level="aten"))
    assert result["first_difference"] is None and not result["only_in_b"]["calls"]


def _sharded_runs(rank):
    from torch.distributed.fsdp import fully_shard

    def shard(model):
        mesh = torch.distributed.device_mesh.init_device_mesh("cpu", (2,))
        for module in [*model.blocks, model]:
            fully_shard(module, mesh=mesh)
        return model

    def on_rank_one(model):
        return rank and other_gelu(model)

    def wide_epsilon(model):
        other_epsilon(model, 1e-2)

    for strategy, wrap in (("fsdp", shard), ("ddp", nn.parallel.DistributedDataParallel)):
        for name, change, level in [
            *(("", None, level) for level in (None, "ops", "aten")),
            *(("_eps", wide_epsilon, level) for level in (None, "ops")),
            ("_again", None, "aten"),
            ("_one", on_rank_one, "ops"),
        ]:
            run_gpt(
                change,
                level,
                wrap=wrap,
                batch_of=lambda batch, step: batch.chunk(2)[rank],
                folder=f"{strategy}{name}_{level}",
            )
    half = {"wrap": nn.parallel.DistributedDataParallel, "batch_of": lambda batch, step: batch.chunk(2)[rank]}
    run_gpt(folder="ddp_lowest", ranks=[0], **half)


def test_one_process_against_two_ranks_and_two_ranks_against_two(compare):
    on_ranks(2, _sharded_runs)
    result = compare(run_gpt(), "ddp_lowest")
    assert result["first_difference"] is None and "B: some ranks have no record" in result["text"]
    shutil.copytree("fsdp_None", "shard", ignore=shutil.ignore_patterns("rank1"))
    assert main(["compare", run_gpt(), "shard"]) == 2
    assert "Only A has recorded rank 1" in compare("ddp_None", "ddp_lowest")["text"]
    assert compare("ddp_None/rank1/attempt0", "ddp_None")["setup"]["changed"] == {}
    for level in (None, "ops"):
        single = run_gpt(level=level)
        for strategy in ("fsdp", "ddp"):
            for pair in itertools.permutations([single, f"{strategy}_{level}"]):
                result = compare(*pair)
                assert result["first_difference"] is None, result["text"]
                assert result["tolerance"] == 1e-4 and result["compared"] > (1000 if level else 300)
            result = compare(single, f"{strategy}_eps_{level}")
            assert place(result, "op") == (0, "forward", "blocks.1.mlp_norm", level and "functional.layer_norm")
        assert compare(f"fsdp_{level}", f"ddp_{level}")["first_difference"] is None
    for strategy in ("fsdp", "ddp"):
        result = compare(f"{strategy}_aten", f"{strategy}_again_aten")
        assert result["first_difference"] is None and result["tolerance"] == 0, result["text"]
        assert place(compare(f"{strategy}_ops", f"{strategy}_one_ops"), "rank") == (0, "forward", "blocks.1.act", 1)


def test_steps_without_rows_are_compared_by_their_scalars(compare):
    def run(bad_step):
        model, folder = mlp(), f"run{next(NUMBERS)}"
        with TrainerMon(output_dir=folder, every=5, alerts=False).monitor(model, optimizer := sgd(model)):
            train(model, optimizer, 8, lambda model, step: model(data(step)).square().mean() + (step == bad_step))
        return folder

    result = compare(run(None), run(7))
    assert place(result) == (7, "forward", None) and "the loss is" in result["text"]


def test_more_cores_keep_it_exact_and_a_missing_setup_is_not_called_the_same(compare):
    a, b = run_gpt(), run_gpt()
    setup = json.loads((path := Path(b, "rank0/attempt0/setup.json")).read_text())
    path.write_text(json.dumps(setup | {"hardware.cpus": setup["hardware.cpus"] + 1}))
    assert compare(a, b)["tolerance"] == 0
    path.write_text(json.dumps(setup | {"hardware.cpu": "another"}))
    assert compare(a, b)["tolerance"] == 1e-4
    path.unlink()
    text = compare(a, b)["text"]
    assert "The second run has no stored setup" in text and "same" not in text


def test_bad_input(record, capsys):
    model = mlp()
    late = record(model, optimizer := sgd(model), step=50, output_dir="late")
    train(model, optimizer)
    assert (
        main(["compare", run_gpt(), str(late.run.path)]) == 2
        and "no recorded step in common" in capsys.readouterr().err
    )
    assert main(["compare", "nowhere", "nowhere"]) == 2
    with pytest.raises(SystemExit, match="2"):
        main(["compare", "a", "b", "--tolerance", "nan"])


@pytest.mark.parametrize("config", [{"kernel": "torch"}, {"weights": {"sample": 1000}}, "no compiler"], ids=str)
def test_another_way_of_measuring_is_no_difference_and_hides_none(compare, monkeypatch, config):
    for folder, rate, options in (("a", 0.1, {}), ("b", 0.1, config), ("c", 0.11, config)):
        if options == "no compiler":
            options = {}
            monkeypatch.setattr(native, "IS_BUILT", False)
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(6, 80), nn.Linear(80, 80))
        with TrainerMon(output_dir=folder, strict=True, **options).monitor(model, optimizer := sgd(model, rate)):
            train(model, optimizer, 3)
    assert compare("a", "b")["first_difference"] is None
    assert compare("a", "c")["first_difference"]["step"] == 0
    monkeypatch.setattr(native, "IS_BUILT", True)
    with TrainerMon(output_dir="b").monitor(model, optimizer):
        train(model, optimizer)
    assert compare("a", "b")["tolerance"] == 0, "a hidden attempt's config does not count"


def run_function(forward, micro_batches=1, trace=None):
    torch.manual_seed(0)
    masked = Function(lambda _, x, mask: x * (mask if mask.dtype == torch.bool else mask == 0))
    model = Function(forward, a=nn.Linear(6, 6), b=nn.Linear(6, 6), masked=masked, fixed=nn.Identity())
    with TrainerMon(
        output_dir=(folder := f"run{next(NUMBERS)}"), trace={"steps": 0} | (trace or {}), strict=True
    ).monitor(model, optimizer := sgd(model)):
        for step in range(2):
            optimizer.zero_grad()
            for part in data(step, 4, 6).chunk(micro_batches):
                (model(part).square().mean() / micro_batches).backward()
            optimizer.step()
    return folder


def a_then_b(self, x):
    first = self.a(x).tanh()
    second = self.b(x).tanh()
    return first * second + x


def b_then_a(self, x):
    second = self.b(x).tanh()
    first = self.a(x).tanh()
    return x + second * first


@pytest.mark.parametrize("options", [(), ("--tolerance",)])
def test_swapped_lines_and_operands_and_another_form_of_mask_are_no_difference(compare, options):
    assert compare(run_function(a_then_b), run_function(b_then_a), *options)["first_difference"] is None
    kept = torch.arange(6) > 1
    masks = [
        run_function(lambda self, x, mask=mask: self.masked(self.a(x), mask), trace={"level": "modules"})
        for mask in (kept, kept.log())
    ]
    assert compare(*masks, *options)["first_difference"] is None


def test_swapped_operands_that_do_not_commute_are_a_difference(compare):
    runs = run_function(lambda self, x: self.a(x) - x), run_function(lambda self, x: x - self.a(x))
    assert place(compare(*runs), "op") == (0, "forward", "(root)", "Tensor.sub")


def test_a_mask_of_another_form_that_changes_the_output_is_named(compare):
    kept = torch.arange(6) > 1
    runs = [
        run_function(lambda self, x, mask=mask: self.masked(self.a(x), mask), trace={"level": "modules"})
        for mask in (kept, kept.float())
    ]
    assert "input 1 is bool in A and float32 in B" in compare(*runs)["first_difference"]["message"]


def test_micro_batches_are_counted_where_both_runs_have_a_step(compare):
    for folder, first in (("a", 0), ("b", 1)):
        with TrainerMon(output_dir=folder).monitor(model := mlp(), optimizer := sgd(model, 0), step=first):
            for step in range(first, 3):
                optimizer.zero_grad()
                for _ in range(1 + step):
                    model(data(step, 4 + step, 6)).sum().backward()
                optimizer.step()
    assert compare("a", "b")["tolerance"] == 0


def test_other_micro_batches_are_no_difference_and_hide_none(compare):
    def forward(self, x, gain=1):
        return gain * self.a(x) + self.fixed(torch.ones(6))

    whole, halves = run_function(forward), run_function(forward, 2)
    result = compare(whole, halves)
    assert result["first_difference"] is None and "1 and 2 micro-batches" in result["tolerance_reason"]
    assert place(compare(whole, run_function(lambda self, x: forward(self, x, 1.01), 2))) == (0, "forward", "(root)")


def test_a_trace_of_later_modules_does_not_hide_where_the_rows_differ(compare):
    runs = [run_gpt(change, "ops", targets=["head"]) for change in (None, other_gelu)]
    assert place(compare(*runs)) == (0, "forward", "blocks.1.act")


@pytest.mark.parametrize("narrower", [{"targets": ["head"]}, {"exclude": ["*gelu*"]}])
def test_a_call_that_only_one_run_traces_is_not_blamed_for_a_difference(compare, narrower):
    result = compare(run_gpt(level="ops"), run_gpt(other_gelu, "ops", **narrower))
    assert (
        place(result) == (0, "forward", "blocks.1.act") and "only A calls" not in result["first_difference"]["message"]
    )


def test_calls_that_only_one_config_traces_are_no_difference(compare):
    whole = run_gpt(level="ops", mode="structure")
    for narrower in ({"targets": ["blocks.0"]}, {"exclude": ["*gelu*"]}):
        assert compare(whole, run_gpt(level="ops", mode="structure", **narrower))["first_difference"] is None


def test_the_rate_of_a_later_group_is_compared(compare):
    for folder, rate in (("a", 0.1), ("b", 0.2)):
        model = mlp()
        optimizer = torch.optim.SGD([{"params": model[0].parameters()}, {"params": model[2].parameters(), "lr": rate}])
        with TrainerMon(output_dir=folder, preset="light").monitor(model, optimizer):
            train(model, optimizer, 2)
    assert place(result := compare("a", "b")) == (0, "optimizer", None)
    assert "overview/lr/1" in result["text"]


def test_groups_in_another_order_are_no_difference(compare):
    for folder, order in (("a", 1), ("b", -1)):
        model = mlp()
        groups = [{"params": model[0].parameters(), "lr": 0.1}, {"params": model[2].parameters(), "lr": 0.2}]
        with TrainerMon(output_dir=folder, preset="light").monitor(
            model, optimizer := torch.optim.SGD(groups[::order])
        ):
            train(model, optimizer, 2)
    assert compare("a", "b", "--tolerance", "1e-9")["first_difference"] is None


@pytest.mark.parametrize(("at", "factor"), [(3, 0), (3, 1e-9), (0, 0)])
def test_a_gradient_that_is_zero_or_later_all_rounding_hides_no_difference_in_its_weight(compare, at, factor):
    def run(decay):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(8, 16), nn.Linear(16, 16, bias=False), nn.Linear(16, 4))
        groups = [{"params": model[::2].parameters()}, {"params": model[1].parameters(), "weight_decay": decay}]
        optimizer = torch.optim.AdamW(groups, lr=0.01)
        with TrainerMon(output_dir=f"decay{decay}").monitor(model, optimizer):
            for step in range(4):
                with model[1].weight.register_hook(partial(torch.mul, other=factor if step == at else 1)):
                    model(torch.randn(4, 8)).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
        return f"decay{decay}"

    assert place(compare(run(0), run(0.5), "--tolerance", "1e-3")) == (0, "optimizer", "1")


@pytest.mark.parametrize(
    ("capability", "is_allowed", "layer", "relative"),
    [("8.0", True, "Conv2d", 2e-2), ("10.0", True, "ConvTranspose1d", 2e-2), ("7.5", True, "Conv2d", 1e-4),
     ("8.0", False, "Conv2d", 1e-4), ("8.0", True, "Conv1D", 1e-4)],
)  # fmt: skip
def test_convolutions_on_a_gpu_with_tf32_get_its_tolerance(capability, is_allowed, layer, relative):
    model = nn.Sequential(type(layer, (nn.Linear,), {})(2, 2))
    with TrainerMon(output_dir="run").monitor(model, optimizer := sgd(model)):
        model(torch.ones(2)).sum().backward()
        optimizer.step()
    volta = of_run("run") | {"hardware.gpu_capability": "7.0"}
    assert volta["numerics.cudnn_tf32"]
    other = volta | {"hardware.gpu_capability": capability, "numerics.cudnn_tf32": is_allowed}
    assert tolerance.choose(volta, other, True, None).relative == relative
