"""Runs in which nothing is wrong, each with something that tempts a monitor to say otherwise."""

import itertools
import math
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pydoc_data.topics import topics
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from monitor import TrainerMon
from monitor.demo import gpt
from monitor.demo.ranks import run_job
from monitor.demo.recipe import Recipe
from monitor.demo.workloads import CLASSES, SHAPE, WORKLOADS, Batch, Workload, patterns, text


@dataclass(frozen=True)
class Healthy:
    label: str
    #: From a seed and the number of steps.
    build: Callable[[int, int], Recipe]
    ranks: int = 1
    preset: str = "default"
    is_pretrained: bool = False


RUNS: dict[str, Healthy] = {}


def healthy(**details: Any) -> Callable[[Callable[[int, int], Recipe]], object]:
    return lambda build: RUNS.setdefault(build.__name__, Healthy(build.__doc__ or "", build, **details))


def scheduled(recipe: Recipe, steps: int) -> Recipe:
    """Warms up from 0, and decays to 0."""
    scheduler = torch.optim.lr_scheduler.LambdaLR(
        recipe.optimizer, lambda step: min(1, 10 * step / steps) * (1 + math.cos(math.pi * step / steps)) / 2
    )
    recipe.after_update = scheduler.step
    return recipe


def llama() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 3, "num_attention_heads": 4}
    return LlamaForCausalLM(LlamaConfig(vocab_size=gpt.VOCAB, num_key_value_heads=2, use_cache=False, **sizes))


@healthy(preset="full")
def gpt_with_schedule(seed: int, steps: int) -> Recipe:
    """GPT with warm-up, decay and clipping"""
    return scheduled(Recipe(replace(WORKLOADS["gpt"], rate=6e-3), seed), steps)


@healthy(preset="full")
def llama_with_schedule(seed: int, steps: int) -> Recipe:
    """Llama with warm-up, decay and clipping"""
    return scheduled(Recipe(Workload(llama, text, 3e-3), seed), steps)


def _fine_tuning(
    name: str, kind: str, batch_of: Callable[[torch.Tensor, torch.Tensor], Batch], *shape: int
) -> Workload:
    """On windows of Python's reference manual. `batch_of` gets them, and whether each is reversed."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    ids = torch.tensor(
        transformers.AutoTokenizer.from_pretrained(name)(" ".join(" ".join(topics.values()).split()))["input_ids"]
    )

    def batches(seed: int) -> Iterator[Batch]:
        windows, generator = ids.unfold(0, shape[1], 1), torch.Generator().manual_seed(seed)
        while True:
            chosen = torch.randint(len(windows), shape[:1], generator=generator)
            yield batch_of(windows[chosen], torch.randint(2, shape[:1], generator=generator))

    return Workload(lambda: getattr(transformers, kind).from_pretrained(name).train(), batches)


def _fused(recipe: Recipe) -> Recipe:
    recipe.optimizer = torch.optim.AdamW(recipe.model.parameters(), lr=5e-5, fused=True)
    return recipe


@healthy(is_pretrained=True)
def distilgpt2(seed: int, steps: int) -> Recipe:
    """fine-tuning pretrained distilgpt2"""
    tuning = _fine_tuning(
        "distilbert/distilgpt2", "AutoModelForCausalLM", lambda ids, _: (ids[:, :-1], ids[:, 1:]), 1, 25
    )
    return scheduled(_fused(Recipe(tuning, seed)), steps)


@healthy(is_pretrained=True)
def distilbert(seed: int, steps: int) -> Recipe:
    """fine-tuning pretrained distilbert"""

    def some_reversed(ids: torch.Tensor, is_reversed: torch.Tensor) -> Batch:
        return torch.where(is_reversed[:, None] > 0, ids.flip(1), ids), is_reversed

    tuning = _fine_tuning(
        "distilbert/distilbert-base-uncased", "AutoModelForSequenceClassification", some_reversed, 4, 10
    )
    return scheduled(_fused(Recipe(tuning, seed)), steps)


@healthy()
def conv_net(seed: int, steps: int) -> Recipe:
    """residual conv net with BatchNorm and in-place ReLU, under SGD"""
    recipe = Recipe(WORKLOADS["conv_net"], seed)
    recipe.optimizer, recipe.clip_to = torch.optim.SGD(recipe.model.parameters(), lr=0.05, momentum=0.9), None
    return recipe


@healthy()
def lstm(seed: int, steps: int) -> Recipe:
    """LSTM"""
    return Recipe(WORKLOADS["lstm"], seed)


@healthy(preset="full")
def sparse_mixture(seed: int, steps: int) -> Recipe:
    """balanced MoE in which some experts get no token"""
    return Recipe(WORKLOADS["sparse_mixture"], seed)


class Adapted(nn.Module):
    def __init__(self, base: nn.Linear) -> None:
        super().__init__()
        self.base, self.narrow = base, nn.Linear(base.in_features, 4, bias=False)
        self.widen = nn.Linear(4, base.out_features, bias=False)
        nn.init.zeros_(self.widen.weight)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.base(x) + self.widen(self.narrow(x))


@healthy()
def lora(seed: int, steps: int) -> Recipe:
    """zero-initialised LoRA layers"""

    def build() -> nn.Module:
        model = gpt.GPT(SHAPE).requires_grad_(False)
        for block in model.blocks:
            block.attn.qkv, block.up, block.down = Adapted(block.attn.qkv), Adapted(block.up), Adapted(block.down)
        return model

    return scheduled(Recipe(Workload(build, text, 3e-3), seed), steps)


@healthy()
def frozen_backbone(seed: int, steps: int) -> Recipe:
    """frozen backbone kept in eval mode"""
    recipe = Recipe(WORKLOADS["conv_net"], seed)
    backbone = recipe.model[:3].requires_grad_(False)
    recipe.optimizer, recipe.before_forward = recipe.new_optimizer(), backbone.eval
    return recipe


@healthy()
def idle_biases(seed: int, steps: int) -> Recipe:
    """biases whose true gradient is zero: before a norm, and on attention's keys"""

    def build() -> nn.Module:
        from transformers import BertConfig, BertModel

        sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
        layers = BertModel(BertConfig(vocab_size=2, **sizes)).encoder.layer
        head = nn.Flatten(), nn.Linear(128, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, CLASSES)
        return nn.Sequential(*layers, *head)

    return Recipe(replace(WORKLOADS["encoder"], build=build), seed)


@healthy()
def float16(seed: int, steps: int) -> Recipe:
    """fp16 with GradScaler's early skips"""
    recipe = Recipe(WORKLOADS["gpt"], seed)
    recipe.precision, recipe.scaler = torch.float16, torch.amp.GradScaler("cpu", 2.0**32, growth_interval=40)
    return recipe


@healthy()
def accumulation(seed: int, steps: int) -> Recipe:
    """accumulation, with `zero_grad` before the step"""
    recipe = Recipe(WORKLOADS["gpt"], seed)
    recipe.micro_batches = 3
    return recipe


@healthy()
def accumulation_zeroed_after(seed: int, steps: int) -> Recipe:
    """accumulation, with `zero_grad` in place after the step"""
    recipe = Recipe(WORKLOADS["perceptron"], seed)
    recipe.micro_batches, recipe.before_step = 4, lambda: None
    recipe.after_update = lambda: recipe.optimizer.zero_grad(set_to_none=False)
    return recipe


@healthy()
def varying_lengths(seed: int, steps: int) -> Recipe:
    """varying sequence lengths"""
    recipe, generator = Recipe(WORKLOADS["gpt"], seed), torch.Generator().manual_seed(seed)
    lengths = (int(torch.randint(2, SHAPE.context + 1, (), generator=generator)) for _ in itertools.count())
    recipe.batches = (
        (ids[:, :n], next_ids[:, :n]) for (ids, next_ids), n in zip(recipe.batches, lengths, strict=False)
    )
    return recipe


@healthy()
def pauses(seed: int, steps: int) -> Recipe:
    """periodic evaluation and checkpoint pauses"""
    recipe = Recipe(WORKLOADS["conv_net"], seed)

    def pause() -> None:
        if recipe.step % 25 == 24:
            recipe.model.eval()
            with torch.no_grad(), tempfile.TemporaryFile() as file:
                for batch in itertools.islice(recipe.batches, 5):
                    recipe.loss_of(batch)
                torch.save([recipe.model.state_dict(), recipe.optimizer.state_dict()], file)
                time.sleep(0.2)
            recipe.model.train()

    recipe.after_update = pause
    return recipe


@healthy()
def converging(seed: int, steps: int) -> Recipe:
    """a loss that converges to nearly zero"""
    return Recipe(replace(WORKLOADS["perceptron"], batches=patterns(64, noise=1.2), rate=5e-3), seed)


@healthy(ranks=2)
def ddp(seed: int, steps: int) -> Recipe:
    """DDP with `no_sync`"""
    recipe = Recipe(WORKLOADS["conv_net"], seed)
    recipe.network, recipe.micro_batches = nn.parallel.DistributedDataParallel(recipe.model), 2
    return recipe


@healthy(ranks=2)
def fsdp2(seed: int, steps: int) -> Recipe:
    """FSDP2"""
    from torch.distributed.fsdp import fully_shard

    recipe, mesh = Recipe(WORKLOADS["gpt"], seed), dist.device_mesh.init_device_mesh("cpu", (2,))
    for module in [*recipe.model.blocks, recipe.model]:
        fully_shard(module, mesh=mesh)
    recipe.optimizer = recipe.new_optimizer()
    return recipe


@healthy(ranks=2)
def tensor_parallel(seed: int, steps: int) -> Recipe:
    """tensor parallelism, whose ranks share their data"""
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    recipe, mesh = Recipe(WORKLOADS["gpt"], seed), dist.device_mesh.init_device_mesh("cpu", (2,))
    for block in recipe.model.blocks:
        parallelize_module(block, mesh, {"up": ColwiseParallel(), "down": RowwiseParallel()})
    recipe.optimizer, recipe.batches, recipe.clip_to = recipe.new_optimizer(), text(seed), None
    return recipe


def train(
    name: str, seed: int, steps: int, config: dict[str, Any], start_method: str = "spawn", device: str = "cpu"
) -> None:
    work = partial(_train, name, seed, steps, config, device)
    if RUNS[name].ranks == 1:
        work()
    else:
        list(run_job(work, RUNS[name].ranks, start_method))


def _train(name: str, seed: int, steps: int, config: dict[str, Any], device: str, *_: object) -> None:
    recipe = RUNS[name].build(seed, steps)
    if device != recipe.device:
        recipe.move_to(device)
    with TrainerMon({"preset": RUNS[name].preset, **config}).monitor(recipe.network, recipe.optimizer):
        for _ in range(steps):
            recipe.train_step()
