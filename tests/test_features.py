"""The `full` preset's figures, against float64 computations that share no code with them."""

import base64
import math
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from monitor import checksums
from monitor.board.layers import layers
from monitor.board.query import Query
from monitor.board.runs import FollowedRun
from monitor.demo.recipe import Recipe
from monitor.demo.workloads import WORKLOADS
from monitor.kernels import Kernels, features
from tests.harness import Function, assert_same_weights, data, events_in, mlp, sgd, train
from tests.oracle import assert_row

EVERY_STEP = {"features": {"slow_every": 1}}


def entropy_of(logits):
    return torch.distributions.Categorical(logits=logits.double()).entropy()


@pytest.mark.parametrize("shape", [(16, 6), (300, 700), (900, 400), (8, 3, 3, 3)])
@pytest.mark.parametrize("form", ["random", "rank two", "orthogonal", "tiny"])
def test_the_spectrum_equals_that_of_an_svd(shape, form):
    weight = data(1, *shape)
    if form == "rank two":
        weight = (data(2, shape[0], 2) @ data(3, 2, weight[0].numel())).view(shape)
    weight = nn.init.orthogonal_(weight) if form == "orthogonal" else weight * (1e-12 if form == "tiny" else 1)
    values = np.linalg.svd(weight.flatten(1).double().numpy(), compute_uv=False)
    norm, rank = features.spectrum(weight)
    assert norm.item() == pytest.approx(values[0], rel=1e-5)
    assert rank.item() == pytest.approx((values**2).sum() / values[0] ** 2, rel=1e-5)


def test_spectra_and_signs_are_of_the_real_tensors(record):
    recording = record(model := mlp(), optimizer := torch.optim.Adam(model.parameters(), lr=0.05), **EVERY_STEP)
    train(model, optimizer, 2)
    momentum = optimizer.state[model[0].weight]["exp_avg"].clone()
    train(model, optimizer, 1, lambda model, step: model(data(9)).sin().mean())
    rows = recording.rows(steps=2)
    agreement = (model[0].weight.grad.sign() == momentum.sign()).double().mean().item()
    assert rows[2, "sign_agreement", "0.weight"]["mean"] == pytest.approx(agreement) and 0 < agreement < 1
    assert rows[2, "spectral_norm", "2.weight"]["mean"] == pytest.approx(
        np.linalg.norm(model[2].weight.detach(), 2), rel=1e-5
    )
    assert recording.names("stable_rank") == ["0.weight", "2.weight"]
    tags = {value.tag for event in events_in(recording.run.path / "rank0") for value in event.summary.value}
    assert {"stable_rank.mean/0.weight", "grad.norm/0.weight"} <= tags and "stable_rank.norm/0.weight" not in tags


@pytest.mark.parametrize("how", ["fused", "math", "by hand"])
@pytest.mark.parametrize("masking", ["none", "causal", "boolean", "additive"])
def test_attention_figures_equal_those_of_the_whole_matrix(record, monkeypatch, how, masking):
    monkeypatch.setattr(features, "CHUNK", 100)
    query, key = 3 * data(1, 2, 4, 9, 8), data(2, 2, 2, 9, 8)
    allowed = torch.ones(9, 9).tril().bool() if masking == "causal" else (data(3, 9, 9) > 0) | torch.eye(9).bool()
    bias = {"none": torch.zeros(9, 9), "additive": data(4, 9, 9)}.get(
        masking, torch.zeros(9, 9).masked_fill(~allowed, -math.inf)
    )
    logits = query.double() @ key.double().repeat_interleave(2, 1).mT * 0.2 + bias

    def attend(self, query):
        query = query * self.gain
        if how == "by hand":
            return (query @ key.repeat_interleave(2, 1).mT * 0.2 + bias).softmax(-1)
        mask = {"boolean": allowed, "additive": bias}.get(masking)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION if how == "fused" else SDPBackend.MATH):
            return F.scaled_dot_product_attention(
                query, key, key, mask, is_causal=masking == "causal", scale=0.2, enable_gqa=True
            )

    model = nn.Sequential(Function(attend, gain=nn.Parameter(torch.ones(1))))
    recording = record(model, optimizer := sgd(model), features=True)
    train(model, optimizer, 1, lambda model, step: model(query).square().mean())
    rows = recording.rows()
    assert rows[0, "attention_logit", "0"]["max"] == pytest.approx(logits.max().item(), rel=1e-5)
    assert rows[0, "attention_entropy", "0"]["mean"] == pytest.approx(entropy_of(logits).mean().item(), rel=1e-5)


@pytest.mark.parametrize("maxima", [lambda x: x.amax(-1, keepdim=True), lambda x: x.max(-1, keepdim=True).values])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_stable_softmax_keeps_its_logits_and_a_row_of_padding_has_no_entropy(record, maxima, dtype):
    logits = 5 * data(0, 2, 2, 4, 4)
    padded = logits.masked_fill(torch.arange(4)[:, None] == 0, torch.finfo(dtype).min)
    model = nn.Sequential(
        Function(lambda _, x: (x - maxima(x)).softmax(-1)),
        Function(lambda _, x: x + padded.softmax(-1)),
        nn.Linear(4, 1),
    )
    recording = record(model, optimizer := sgd(model), features=True)
    train(model, optimizer, 1, lambda model, step: model(logits).square().mean())
    rows, real = recording.rows(), entropy_of(logits[:, :, 1:]).mean().item()
    assert rows[0, "attention_logit", "0"]["max"] == logits.max().item()
    assert rows[0, "attention_entropy", "1"]["mean"] == pytest.approx(real, rel=1e-5)
    (followed := FollowedRun(recording.run.path)).survey()
    assert not any(base64.b64decode(layers(followed, Query(run="run", kind="attention_entropy", stat="mean"))["bad"]))


@pytest.mark.parametrize("is_shifted", [False, True])
@pytest.mark.parametrize("mask", [-1e4, -1e9])
def test_a_row_of_padding_has_no_entropy_under_any_mask(record, mask, is_shifted):
    logits = 5 * data(0, 2, 2, 4, 4)
    attention = Function(lambda _, x: (x - x.amax(-1, keepdim=True) if is_shifted else x).softmax(-1))
    recording = record(model := nn.Sequential(attention, nn.Linear(4, 1)), optimizer := sgd(model), features=True)
    train(model, optimizer, 1, lambda model, step: model(logits + mask * (torch.arange(4)[:, None] == 0)).mean())
    real = entropy_of(logits[:, :, 1:]).mean().item()
    assert recording.rows()[0, "attention_entropy", "0"]["mean"] == pytest.approx(real, rel=1e-5)


def test_an_experts_load_is_its_share_of_all_micro_batches(record):
    def forward(self, x):
        weights = self.gate(x).softmax(-1)
        return sum(weights[:, [at]] * expert(x) for at, expert in enumerate(self.experts))

    model = Function(forward, gate=nn.Linear(6, 8), experts=nn.ModuleList(nn.Linear(6, 3) for _ in range(8)))
    probabilities = model.gate(tokens := data(0, 64, 6)).detach().double().softmax(-1)
    recording = record(model, optimizer := sgd(model), features=True)
    for part in tokens.split([2, 5, 40, 17]):
        model(part).mean().backward()
    optimizer.step()
    assert_row(recording.rows()[0, "router_load", "gate"], probabilities.argmax(1).bincount(minlength=8) / 64)
    assert_row(recording.rows()[0, "router_probability", "gate"], probabilities.mean(0))


@pytest.mark.parametrize("inputs", [1, 3])
def test_a_transposed_convolution_has_the_spectral_norm_that_torch_gives_it(record, inputs):
    recording = record(model := nn.ConvTranspose2d(inputs, 5, 2), optimizer := sgd(model), **EVERY_STEP)
    train(model, optimizer, 1, lambda model, step: model(data(0, 2, inputs, 4, 4)).square().mean())
    measured, norm = recording.rows()[0, "spectral_norm", "weight"]["mean"], model.weight.norm().item()
    normalised = nn.utils.parametrizations.spectral_norm(model, n_power_iterations=500).weight
    assert measured == pytest.approx(norm / normalised.norm().item(), rel=1e-4)


def test_a_depthwise_transposed_convolution_has_a_row_for_each_channel(record):
    recording = record(model := nn.ConvTranspose2d(4, 4, 3, groups=4), optimizer := sgd(model), **EVERY_STEP)
    train(model, optimizer, 1, lambda model, step: model(data(0, 2, 4, 4, 4)).square().mean())
    expected = torch.linalg.svdvals(model.weight.detach().double().flatten(1))[0].item()
    assert recording.rows()[0, "spectral_norm", "weight"]["mean"] == pytest.approx(expected, rel=1e-4)


def test_a_routers_logits_are_preferred_to_its_chosen_experts_scores(record):
    class Router(nn.Linear):
        def forward(self, x):
            logits = super().forward(x)
            return logits.sigmoid() * (logits == logits.amax(-1, keepdim=True)), logits

    model = Function(lambda self, x: self.router(x)[0], router=Router(6, 4))
    expected = entropy_of(model.router(data(0))[1]).mean().item()
    recording = record(model, optimizer := sgd(model), features={"router_targets": "router"})
    train(model, optimizer, 1)
    assert recording.rows()[0, "router_entropy", "router"]["mean"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("bias", [0, 10])
def test_a_balancing_bias_that_overrules_the_scores_shows_in_the_load(record, bias):
    class Router(nn.Linear):
        def forward(self, x):
            logits = super().forward(x)
            return logits, (logits.sigmoid() + bias * (torch.arange(16) < 2)).topk(2, sorted=False).indices

    model = Function(lambda self, x: self.router(x)[0], router=Router(6, 16))
    logits, chosen = model.router(data(0, 256, 6))
    shares = chosen.gather(1, logits.gather(1, chosen).argmax(1, keepdim=True)).flatten().bincount(minlength=16) / 256
    recording = record(model, optimizer := sgd(model, 1e-3), features={"router_targets": "router"})
    train(model, optimizer, 12, lambda model, step: model(data(step, 256, 6)).square().mean())
    load = recording.rows()[0, "router_load", "router"]
    assert (load["max"], load["zeros"]) == pytest.approx((shares.max().item(), (shares == 0).float().mean().item()))
    assert [each.rule for each in recording.run.alerts()] == (["router_collapse"] if bias else [])


def test_whole_numbers_that_name_no_experts_do_not_steer_the_load():
    scores = data(0, 256, 16)
    for other in (torch.ones(256, 2, dtype=torch.long), scores.topk(2).indices.clamp(max=4)):
        assert torch.equal(features.router_figures(scores, other)[1], features.router_figures(scores)[1])


def test_a_dropped_token_hides_no_collapse():
    chosen = torch.arange(2).repeat(256, 1)
    chosen[0] = -1
    assert features.router_figures(data(0, 256, 16), chosen)[1][:2].sum() >= 255 / 256


def test_an_expert_that_is_full_hides_no_collapse():
    scores = data(0, 256, 16) + 20 * (torch.arange(16) == 0)
    chosen = scores.topk(2).indices
    chosen[32:, 0] = -1
    assert features.router_figures(scores, chosen)[1][0] == 1


def test_a_noisy_routers_choice_is_not_taken_from_its_noise(record):
    def route(self, x):
        logits = self.scores(x) + 1e-3 * self.noise(x)
        return logits.masked_fill(logits < logits.amax(-1, keepdim=True), -math.inf).softmax(-1)

    model = nn.Sequential(Function(route, scores=nn.Linear(6, 4), noise=nn.Linear(6, 4)))
    model[0].scores.bias.data[2] = 50
    recording = record(model, optimizer := sgd(model), features={"router_targets": "0"})
    train(model, optimizer, 1, lambda model, step: model(data(0, 64, 6)).sum())
    assert recording.rows()[0, "router_load", "0"]["max"] == 1


def test_a_long_attention_is_never_built_whole():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **(kwargs or {}))
            self.elements = max(self.elements, result.numel() if isinstance(result, torch.Tensor) else 0)
            return result

    with Largest() as seen:
        rows = sum(
            each.numel()
            for _, each in features.attention_figures(data(0, 1, 2, 4096, 4), data(1, 1, 2, 4096, 4), None, True, None)
        )
    assert rows == 2 * 4096
    assert seen.elements <= 2 * 4096**2 / 8


def test_router_figures_equal_those_of_its_scores(record):
    recipe, seen = Recipe(WORKLOADS["sparse_mixture"]), []
    router = recipe.module("2.switch")
    router.register_forward_hook(lambda module, args, output: seen.append(output.detach().double()))
    cosines = F.cosine_similarity(router.weight[:, None].double(), router.weight[None].double(), dim=-1)
    recording = record(recipe.model, recipe.optimizer, features=True)
    recipe.train_step()
    rows, shares = recording.rows(), seen[0].argmax(1).bincount(minlength=16) / 32
    assert rows[0, "router_entropy", "2.switch"]["mean"] == pytest.approx(entropy_of(seen[0]).mean().item(), rel=1e-5)
    load = rows[0, "router_load", "2.switch"]
    assert (load["max"], load["zeros"]) == pytest.approx((shares.max().item(), (shares == 0).double().mean().item()))
    similarity = cosines[~torch.eye(16).bool()].mean().item()
    assert rows[0, "router_similarity", "2.switch"]["mean"] == pytest.approx(similarity, abs=1e-6)
    assert recording.names("attention_logit") == []


def test_mixtrals_routers_and_attentions_are_found_and_a_collapse_is_placed(record):
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = MixtralForCausalLM(MixtralConfig(vocab_size=64, num_key_value_heads=1, num_local_experts=8, **sizes))
    routers = [name for name, _ in model.named_modules() if name.endswith(".gate")]
    model.model.embed_tokens.weight.data += 1
    model.get_submodule(routers[1]).weight.data[3] += 5
    recording = record(model, optimizer := sgd(model, 0.001), preset="full")
    ids = [torch.randint(64, (4, 16)) for _ in range(11)]
    train(model, optimizer, 11, lambda model, step: model(ids[step], labels=ids[step]).loss)
    assert recording.names("router_load") == routers
    assert recording.names("attention_entropy") == [f"model.layers.{index}.self_attn" for index in range(2)]
    assert (recording.run.diagnose().rule, recording.run.diagnose().name) == ("router_collapse", routers[1])


@pytest.mark.filterwarnings("ignore")
def test_routers_are_found_under_lora_and_each_stacked_expert_has_a_spectrum(record):
    from peft import LoraConfig, get_peft_model
    from transformers import MixtralConfig, MixtralForCausalLM

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = MixtralForCausalLM(MixtralConfig(vocab_size=64, num_key_value_heads=1, num_local_experts=4, **sizes))
    model = get_peft_model(model, LoraConfig(r=2, target_modules="all-linear"))
    recording, ids = record(model, optimizer := sgd(model), preset="full"), torch.randint(64, (4, 16))
    train(model, optimizer, 1, lambda model, step: model(ids, labels=ids).loss)
    assert recording.names("router_load") == ["base_model.model.model.layers.0.mlp.gate"]
    name, stack = next(each for each in model.named_parameters() if each[0].endswith("gate_up_proj"))
    squares = torch.linalg.svdvals(stack.double()).square()
    ranks, (row,) = squares.sum(1) / squares[:, 0], recording.run.stats("stable_rank", name).to_pylist()
    assert (row["count"], row["mean"], row["min"]) == pytest.approx((4, ranks.mean().item(), ranks.min().item()), 1e-4)


def test_an_experts_weight_is_a_stack_unless_its_module_is_a_convolution(record):
    stack = Function(lambda self, x: (x @ self.weight).sum(0))
    stack.weight = nn.Parameter(data(0, 4, 6, 6))
    model = Function(lambda self, x: self.expert(self.experts(x)), experts=stack, expert=nn.Conv1d(5, 4, 2))
    recording = record(model, optimizer := sgd(model), preset="full")
    train(model, optimizer, 1)
    counts = {name: row["count"] for (_, _, name), row in recording.rows("stable_rank").items()}
    assert counts == {"experts.weight": 4, "expert.weight": 1}


def test_a_head_with_as_many_classes_as_there_are_blocks_is_no_router(record):
    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return self.head(x)

    model = Function(forward, blocks=nn.ModuleList(nn.Linear(6, 6) for _ in range(3)), head=nn.Linear(6, 3))
    for features_, names in ((True, []), ({"router_targets": "head"}, ["head"])):
        recording = record(model, optimizer := sgd(model), features=features_)
        train(model, optimizer)
        assert recording.names("router_load") == names


def test_range_shares_equal_what_casting_gives(record):
    edges = torch.tensor([0, 2.0**-25, 2.0**-17, 2.0**-10, 464, 61440, 65520])
    spread = data(0, 500) * 10 ** (5 * data(1, 500))
    values = torch.cat(
        [spread, edges, edges.nextafter(torch.tensor(math.inf))[1:], -edges.nextafter(torch.tensor(0.0))]
    )
    model = Function(lambda self, x: x * self.gain, gain=nn.Parameter(torch.ones(1)))
    recording = record(model, optimizer := sgd(model, 0), alerts=False, **EVERY_STEP)
    model(values).backward(values)
    optimizer.step()
    rows = recording.rows()
    for kind, prefix, dtype, largest in [
        ("activation", "fp16", torch.float16, None),
        ("activation", "fp8", torch.float8_e4m3fn, 464),
        ("activation_grad", "fp8", torch.float8_e5m2, None),
    ]:
        cast = values.to(dtype).float()
        # torch saturates to E4M3's largest value, 448. The next one would be 480.
        overflows = ~cast.isfinite() if largest is None else values.abs() > largest
        for side, hits in (("underflow", (cast == 0) & (values != 0)), ("overflow", overflows)):
            assert rows[0, f"{prefix}_{side}", f"{kind}/(root)"]["mean"] == pytest.approx(hits.double().mean().item())


@settings(max_examples=100)
@given(
    st.sampled_from([torch.float32, torch.bfloat16, torch.float64]),
    st.lists(st.integers(1, 40), min_size=1, max_size=9),
    st.data(),
)
def test_any_one_flipped_bit_changes_the_checksums_and_is_located(dtype, sizes, draw):
    tensors = [data(index, size).to(dtype) for index, size in enumerate(sizes)]

    def signals():
        sums = Kernels(1e-8).checksums(tensors).tolist()
        return [
            sum(a * b for a, b in zip(row, sums, strict=True)) % checksums.PRIME
            for row in checksums.weights_of(len(sums))
        ]

    before, position = signals(), draw.draw(st.integers(0, len(sizes) - 1))
    raw = tensors[position].view(torch.uint8)
    raw[draw.draw(st.integers(0, len(raw) - 1))] ^= 1 << draw.draw(st.integers(0, 7))
    assert checksums.only_difference(signals(), before) == position + 1


@pytest.mark.parametrize(
    "config", [{"preset": "full"}, {"recording_l2_features": True, "l2_targets": {"linear_hook": []}}]
)
def test_no_parametrization_is_run_by_looking_at_a_weight(record, config):
    def trained(config):
        experts = nn.ModuleList(mlp(seed) for seed in range(3))
        gate = nn.utils.parametrizations.spectral_norm(nn.Linear(6, 3))
        model = Function(lambda self, x: self.gate(x) * self.experts[0](x), gate=gate, experts=experts)
        optimizer = sgd(model)
        with record(model, optimizer, **config).mon if config else nullcontext():
            train(model, optimizer, 3)
        return model

    assert_same_weights(trained(None), trained(config))


def test_cross_attention_is_measured(record):
    model = Function(lambda self, x: self.cross(x, *[data(1, 7, 2, 16)] * 2)[0], cross=nn.MultiheadAttention(16, 2))
    recording = record(model, optimizer := sgd(model), features=True)
    train(model, optimizer, 1, lambda model, _: model(data(0, 5, 2, 16)).sum())
    assert recording.names("attention_logit") == ["cross"]


def test_slow_features_fall_on_measured_steps(record):
    recording = record(model := mlp(), optimizer := sgd(model), every=3, features={"slow_every": 5})
    train(model, optimizer, 14)
    assert recording.steps("stable_rank") == recording.steps("fp16_underflow") == [0, 6, 12]
