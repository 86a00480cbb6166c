"""Megatron-Core on two CPU ranks. Expected values are its own norm, and the whole tensors that it holds."""

import gc
import math
import os
import runpy
from collections import defaultdict
from contextlib import nullcontext

import pytest
import torch
import torch.distributed as dist

from monitor import TrainerMon, open_run
from monitor.demo import gpt
from monitor.heap_search import find_training
from tests import cuda_on_cpu
from tests.harness import REPOSITORY, overview
from tests.ranks import SAID, on_ranks

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::monitor.IncompleteWarning")]

SHAPE = gpt.Shape(layers=4, width=16, heads=2, context=8, batch=2)
STEPS, MAX_NORM = 3, 0.3
CASES = {
    "data": {},
    "data_bf16": {"dtype": torch.bfloat16},
    "distributed": {"is_distributed": True},
    "distributed_fp16": {"is_distributed": True, "dtype": torch.float16},
    "overlapped": {"is_distributed": True, "overlaps": True},
    "tensor": {"tensor": 2},
    "tensor_distributed_bf16": {"tensor": 2, "is_distributed": True, "dtype": torch.bfloat16},
    "pipeline": {"pipeline": 2},
    "per_token": {"pipeline": 2, "is_per_token": True},
    "chunks": {"pipeline": 2, "chunks": 2},
    "experts": {"experts": 2, "is_distributed": True},
    "fsdp": {"is_distributed": True, "is_sharded": True, "dtype": torch.bfloat16},
}
MISTAKES = {
    ("distributed", "uncleared"): ("stale_gradient", 1),
    ("distributed", "unfinalized"): ("unsynced_gradients", 0),
    ("pipeline", "unfinalized"): ("unsynced_gradients", 0),
    ("tensor", "unfinalized"): None,
    ("distributed", "reduced by hand"): None,
    ("distributed", "cleared late"): None,
    ("data_bf16", "loaded"): ("weights_reset", 0),
    ("distributed_fp16", "loaded"): ("weights_reset", 0),
    ("distributed_fp16", "reloaded"): None,
}


def forget_groups(parallel_state):
    """Megatron leaves its 16 groups alive, and each gloo group has a thread that polls."""
    parallel_state.destroy_model_parallel()
    for group in list(dist.distributed_c10d._world.pg_map):
        if group is not dist.group.WORLD:
            dist.destroy_process_group(group)
    gc.collect()


def build(
    tensor=1,
    pipeline=1,
    chunks=None,
    experts=1,
    is_distributed=False,
    is_sharded=False,
    dtype=torch.float32,
    is_per_token=False,
    overlaps=False,
):
    from megatron.core import distributed, parallel_state
    from megatron.core.models.gpt import GPTModel, gpt_layer_specs
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig, module

    forget_groups(parallel_state)
    parallel_state.initialize_model_parallel(tensor, pipeline, chunks, expert_model_parallel_size=experts)
    torch.manual_seed(0)
    precision = {"bf16": dtype == torch.bfloat16, "fp16": dtype == torch.float16, "params_dtype": dtype}
    config = TransformerConfig(
        num_layers=SHAPE.layers, hidden_size=SHAPE.width, num_attention_heads=SHAPE.heads, use_cpu_initialization=True,
        tensor_model_parallel_size=tensor, pipeline_model_parallel_size=pipeline, pipeline_dtype=dtype,
        virtual_pipeline_model_parallel_size=chunks, deallocate_pipeline_outputs=True, hidden_dropout=0,
        expert_model_parallel_size=experts, num_moe_experts=4 if experts > 1 else None, add_bias_linear=experts == 1,
        attention_dropout=0, finalize_model_grads_func=distributed.finalize_model_grads,
        calculate_per_token_loss=is_per_token, **precision,
    )  # fmt: skip
    models, spec = [], gpt_layer_specs.get_gpt_layer_local_spec(config.num_moe_experts)
    for stage in range(chunks) if chunks else [None]:
        place = {"ignore_virtual": False, "vp_stage": stage}
        ends = parallel_state.is_pipeline_first_stage(**place), parallel_state.is_pipeline_last_stage(**place)
        model = GPTModel(
            config, spec, 256, SHAPE.context, *ends, share_embeddings_and_output_weights=True, vp_stage=stage
        )
        model = model if dtype == torch.float32 else module.Float16Module(config, model)
        reduction = distributed.DistributedDataParallelConfig(
            True, use_distributed_optimizer=is_distributed, overlap_grad_reduce=overlaps, overlap_param_gather=overlaps
        )
        models.append(
            sharded(config, model) if is_sharded else distributed.DistributedDataParallel(config, reduction, model)
        )
    options = {"lr": 1e-3, "clip_grad": MAX_NORM, "use_distributed_optimizer": is_distributed}
    optimizer = get_megatron_optimizer(OptimizerConfig(initial_loss_scale=1024, **options, **precision), models)
    config.grad_scale_func = optimizer.scale_loss
    return models, optimizer


def sharded(config, model):
    from megatron.core.distributed import DistributedDataParallelConfig
    from megatron.core.distributed.fsdp.mcore_fsdp_adapter import FullyShardedDataParallel

    reduction = DistributedDataParallelConfig(
        use_distributed_optimizer=True, use_megatron_fsdp=True, overlap_grad_reduce=True,
        overlap_param_gather=True, gradient_reduce_div_fusion=False,
        data_parallel_sharding_strategy="optim_grads_params",
    )  # fmt: skip
    return FullyShardedDataParallel(config, reduction, model, device=torch.device("cpu"))


def train(name, folder=None, poisoned_step=None, poisoned_rank=1, mistake=None, **config):
    from megatron.core import parallel_state, pipeline_parallel

    models, optimizer = build(**CASES[name])
    batches, losses, norms = gpt.batches(SHAPE, seed=parallel_state.get_data_parallel_rank()), {}, {}

    if mistake == "unfinalized":
        models[0].config.finalize_model_grads_func = None
    if mistake == "reduced by hand":
        models[0].config.finalize_model_grads_func = lambda *_, **__: models[0].start_grad_sync()
    if mistake in ("loaded", "reloaded"):
        models[0].module.module.decoder.layers[1].mlp.linear_fc1.weight.data.add_(0.1)
    if mistake == "reloaded":
        optimizer.reload_model_params()

    def forward(_, model):
        batch, positions = next(batches), torch.arange(SHAPE.context).expand(SHAPE.batch, -1)
        mask = torch.ones(1, 1, SHAPE.context, SHAPE.context, dtype=torch.bool).triu(1)
        return model(batch[:, :-1], positions, mask, labels=batch[:, 1:]), reduced

    def reduced(each):
        terms = (each.sum(), torch.tensor(each.numel(), dtype=torch.int)) if name == "per_token" else (each.mean(),)
        return *terms, {"loss": each.mean().item()}

    with TrainerMon(output_dir=folder, strict=True, **config).monitor(models, optimizer) if folder else nullcontext():
        for step in range(STEPS):
            if step == poisoned_step and dist.get_rank() == poisoned_rank:
                layer = next(
                    each for path, each in models[0].named_modules() if path.endswith("layers.1.mlp.linear_fc1")
                )
                layer.register_forward_hook(lambda module, args, output: (output[0] * math.nan, output[1]))
            if mistake == "cleared late":  # as a generator's pass reaches a discriminator
                sum(each.sum() for each in models[0].parameters()).backward()
            optimizer.zero_grad()
            for model in models if mistake != "uncleared" else ():
                model.zero_grad_buffer()
            results = pipeline_parallel.get_forward_backward_func()(
                forward_step_func=forward, data_iterator=[None] * len(models), model=models, num_microbatches=2,
                seq_length=SHAPE.context, micro_batch_size=SHAPE.batch,
            )  # fmt: skip
            losses |= {step: sum(each["loss"] for each in results) / 2} if results else {}
            norms[step] = float(optimizer.step()[1])
    parameters = [pair for model in models for pair in model.named_parameters()]
    if name == "fsdp":  # the modules' own are still being gathered
        parameters = [
            (path, each.to_local()) for path, each in models[0].param_and_grad_buffer.optimizer_named_parameters
        ]
    bits = [each.detach().float().tolist() for _, each in parameters]
    # As lists, since some versions of Megatron keep a pickled tensor from being loaded.
    pieces = [
        (path, getattr(each, "tensor_model_parallel", False) and name.startswith("tensor"), piece)
        for (path, each), piece in zip(parameters, bits, strict=True)
    ]
    return (bits, losses, norms), pieces


def rank_main(rank, folder):
    os.chdir(folder)
    cuda_on_cpu.pretend()
    runpy.run_path(str(REPOSITORY / "examples/megatron_core.py"))
    results = {name: (train(name)[0], *train(name, name)) for name in CASES}
    # Its FSDP ends each step by starting a gather, and nothing waits for the last.
    said = [each for each in SAID if "megatron_fsdp/param_and_grad_buffer.py" not in each]
    train("pipeline", "nan", poisoned_step=1)
    train("pipeline", "passed_on", poisoned_step=1, poisoned_rank=0)
    for name, mistake in MISTAKES:
        results[name, mistake] = train(name, f"{name}_{mistake}", mistake=mistake)[0]
    train("tensor", "features", features=True)
    for name in ("distributed", "overlapped"):
        train(name, f"{name}_features", features={"slow_every": 1})
    train("fsdp", "fsdp_features", features=True)
    models, _optimizer = build(**CASES["chunks"])
    found = [each.module.vp_stage for each in find_training(None)[0].values() if each in models]
    return results | {"found": found}, said


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("megatron")
    return folder, on_ranks(2, rank_main, folder, seconds=500)


@pytest.mark.parametrize("name", CASES)
def test_training_is_bit_identical_and_matches_megatrons_own_figures(job, name):
    run = open_run(job[0] / name)
    for rank, (results, _) in enumerate(job[1]):
        plain, monitored, _ = results[name]
        assert plain == monitored
        assert overview(run, "loss", ranks=rank) == pytest.approx(plain[1], rel=1e-5)
    assert overview(run, "grad_norm", merged=True) == pytest.approx(plain[2], rel=1e-5)
    assert list(overview(run, "grad_norm_applied", merged=True).values()) == pytest.approx([MAX_NORM] * STEPS, rel=1e-4)
    assert not run.alerts()


@pytest.mark.parametrize("name", ["data", "distributed", "distributed_fp16", "tensor", "tensor_distributed_bf16"])
def test_pieces_join_and_duplicates_count_once(job, name):
    whole = defaultdict(list)
    for rank, (results, _) in enumerate(job[1]):
        for path, is_split, piece in results[name][2]:
            whole[path.replace("module.", "")] += [torch.tensor(piece).double().flatten()] * (is_split or rank == 0)
    table = open_run(job[0] / name).stats(["weight", "grad", "state"], steps=STEPS - 1, merged=True)
    rows = {(row["kind"], row["name"]): row for row in table.to_pylist()}
    assert len(rows) == 4 * len(whole)
    for path, pieces in whole.items():
        tensor = torch.cat(pieces)
        assert rows["weight", path]["norm"] == pytest.approx(tensor.norm().item(), rel=1e-2 if "16" in name else 1e-5)
        for key in (("weight", path), ("grad", path), ("state", f"{path}:exp_avg_sq")):
            assert rows[key]["count"] == len(tensor), key


def test_the_uneven_pieces_of_its_fsdp_join(job):
    def counts(run):
        table = open_run(job[0] / run).stats(["weight", "grad", "update"], steps=STEPS - 1, merged=True)
        return {(row["kind"], row["name"]): row["count"] for row in table.to_pylist()}

    assert counts("fsdp") == counts("data")


def test_a_matrix_that_is_split_has_no_spectrum(job):
    names = set(open_run(job[0] / "features").stats("spectral_norm")["name"].to_pylist())
    assert names == {"embedding.position_embeddings.weight"}


def test_a_matrix_of_its_fsdp_has_a_spectrum_once_it_is_gathered(job):
    names = set(open_run(job[0] / "fsdp_features").stats("spectral_norm")["name"].to_pylist())
    assert "decoder.layers.1.mlp.linear_fc1.weight" in names


def test_layers_have_their_numbers_in_the_whole_model(job):
    def names(run):
        return set(open_run(job[0] / run).stats("grad", merged=True)["name"].to_pylist())

    assert names("pipeline") == names("data") == names("fsdp") == {name.partition(".")[2] for name in names("chunks")}


def test_run_finds_the_chunks_in_their_order_on_every_rank(job):
    assert [results["found"] for results, _ in job[1]] == [[0, 1], [0, 1]]


def test_healthy_runs_are_silent_and_the_example_runs(job):
    assert [said for _, said in job[1]] == [[], []]
    assert len(overview(open_run(job[0] / "runs/megatron"), "grad_norm", merged=True)) == 10


def test_a_stage_is_not_blamed_for_a_nan_that_it_was_sent(job):
    told = {each.ranks: each.message for each in open_run(job[0] / "passed_on").alerts() if each.rule == "nonfinite"}
    assert "produced the first NaN" in told[0,] and "when another rank sent it" in told[1,]


def test_a_nan_is_placed(job):
    verdict = open_run(job[0] / "nan").diagnose()
    assert (verdict.rule, verdict.step, verdict.ranks) == ("nonfinite", 1, (1,))
    assert verdict.name.partition(":")[0] == "decoder.layers.3.mlp.linear_fc1"


@pytest.mark.parametrize(("name", "mistake"), MISTAKES)
def test_a_forgotten_call_is_named_where_it_changes_training(job, name, mistake):
    verdict = open_run(job[0] / f"{name}_{mistake}").diagnose()
    assert (verdict and (verdict.rule, verdict.step)) == MISTAKES[name, mistake]
    results = job[1][0][0]
    if "loaded" in mistake:
        assert not verdict or verdict.name == "decoder.layers.1.mlp.linear_fc1.weight"
        highest_mean = max(
            torch.tensor(each).mean() for each in results[name, mistake][0] if torch.tensor(each).dim() == 2
        )
        assert (highest_mean > 0.05) == (verdict is None)
    else:
        assert (results[name, mistake][0] == results[name][0][0]) == (verdict is None)


def test_a_spectrum_is_read_after_a_gather_that_overlaps(job):
    plain, overlapped = (
        open_run(job[0] / f"{name}_features").stats("spectral_norm")["mean"].to_pylist()
        for name in ("distributed", "overlapped")
    )
    assert overlapped == pytest.approx(plain, rel=1e-5) != []
