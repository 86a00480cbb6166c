"""Hooks of the memory estimator: how they are declared, and what they replace."""

from functools import partial

import pytest
import torch
from torch import nn

from benchmarks.footprints import Case, hugging_face, real_peak
from monitor import EstimateError, MemEvalHook, estimate_memory, hook_runner
from monitor.memory.hooks import HOOK_CLASSES
from tests.harness import Function
from tests.test_memory import MATRIX, OUTPUT, WIDTH, builder, layers, step


@pytest.fixture(autouse=True)
def _forget_hooks():
    known = dict(HOOK_CLASSES)
    yield
    HOOK_CLASSES.clear()
    HOOK_CLASSES.update(known)


def hook(name, function, base=MemEvalHook):
    return type("Hook", (base,), {"run_hooks": staticmethod(hook_runner(name)(function))})


@pytest.mark.parametrize(
    ("define", "problem"),
    [
        (lambda: type("Hook", (MemEvalHook,), {}), "has no run_hooks"),
        (lambda: type("Hook", (MemEvalHook,), {"run_hooks": staticmethod(lambda evaluator: 0)}), "lacks @hook_runner"),
        (lambda: type("Hook", (MemEvalHook,), {"run_hooks": hook_runner("a")(lambda evaluator: 0)}), "static method"),
        (lambda: hook("a", lambda: 0), "take the evaluator"),
        (lambda: hook("a", lambda evaluator, more: 0), "take the evaluator"),
        (lambda: hook("a", lambda *evaluator: 0), "take the evaluator"),
        (lambda: hook(" ", lambda evaluator: 0), "not empty"),
        (lambda: hook_runner(lambda evaluator: 0), "not empty"),
        (lambda: hook("Mixture-of-Experts", lambda evaluator: 0), "already has a hook"),
    ],
)
def test_a_faulty_hook_is_refused_when_it_is_defined(define, problem):
    with pytest.raises(TypeError, match=problem):
        define()


def test_hooks_of_all_ancestors_are_gathered_and_run_oldest_first():
    ran = []
    child = hook("child", lambda _: ran.append("child"), hook("parent", lambda _: ran.append("parent")))

    class Both(child, hook("other", lambda _: ran.append("other"))):
        pass

    estimate_memory(builder(), step, hooks=Both)
    assert list(Both.get_hooks()) == ran == ["other", "parent", "child"]


def test_a_hook_replaces_a_category():
    offloaded = hook("offloaded", lambda evaluator: evaluator.set_category("optimizer_state", 0))
    halved = hook("halved", lambda evaluator: evaluator.set_category("weights", lambda size: size / 2, within="0"))
    plain, changed = (estimate_memory(builder(), step, hooks=each) for each in ([], [offloaded, halved]))
    assert changed.peak_bytes == plain.peak_bytes - 4 * (2 * MATRIX + 4) - MATRIX // 2
    assert changed.notes[0] == "A hook gave the figure for optimizer_state."


def test_a_hook_named_for_the_model_stands_in_for_a_module_that_cannot_be_traced():
    class Custom(nn.Sequential):
        def __init__(self):
            kernel = Function(lambda self, x: self.inner(x) if x.mean() > 0 else x, inner=layers(1))
            super().__init__(layers(1), kernel)

    hook("custom", lambda evaluator: evaluator.set_module("1", lambda _, x: 10 * x.nbytes, temporaries=7 * OUTPUT))
    estimate = estimate_memory(builder(Custom), step)
    assert sum('The output of "1" could not be traced' in note for note in estimate.notes) == 1
    most = estimate.most_by_category
    assert most["activations"] == pytest.approx(12 * OUTPUT, abs=16)
    assert 7 * OUTPUT <= most["temporaries"] <= 9 * OUTPUT
    assert most["gradients"] == 2 * MATRIX


@pytest.mark.parametrize(
    ("run", "problem"),
    [
        (lambda evaluator: evaluator.set_module("9.*", 0), "matches no module"),
        (lambda evaluator: evaluator.set_category("state", 0), "is not a category"),
        (lambda evaluator: evaluator.set_category("weights", -1), "a number of bytes"),
    ],
)
def test_a_hooks_mistake_is_named(run, problem):
    with pytest.raises(EstimateError, match=problem):
        estimate_memory(builder(), step, hooks=hook("wrong", run))


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(WIDTH, 4), nn.ModuleList(layers(2) for _ in range(4))

    def forward(self, x):
        weights, chosen = self.gate(x).softmax(-1).topk(2)
        output = torch.zeros_like(x)
        for index, expert in enumerate(self.experts):
            rows, slots = torch.where(chosen == index)
            output.index_add_(0, rows, expert(x[rows]) * weights[rows, slots, None])
        return output


def test_a_mixture_of_experts_is_near_its_real_peak_with_its_hook():
    build = builder(lambda: nn.Sequential(Mixture(), Mixture()))
    with pytest.raises(EstimateError, match=r'"0" cannot be traced.*mixture-of-experts'):
        estimate_memory(build, step)
    estimate = estimate_memory(build, step, hooks="mixture-of-experts")
    assert estimate.peak_bytes == pytest.approx(real_peak(build, step), rel=0.03)


@pytest.mark.slow
def test_mixtral_gets_that_hook_by_itself():
    build = builder(partial(hugging_face, "Mixtral", num_local_experts=4, num_hidden_layers=2))
    train_step = Case("Mixtral", batch=2).train_step
    assert estimate_memory(build, train_step).peak_bytes == pytest.approx(real_peak(build, train_step), rel=0.03)


def test_a_later_figure_stands_also_after_one_of_zero():
    parent = hook("offloaded", lambda evaluator: evaluator.set_category("optimizer_state", 0))
    child = hook("partly", lambda evaluator: evaluator.set_category("optimizer_state", 1000), parent)
    assert estimate_memory(builder(), step, hooks=child).most_by_category["optimizer_state"] == 1000


def test_a_later_function_is_given_the_traced_figure():
    parent = hook("offloaded", lambda evaluator: evaluator.set_category("optimizer_state", 0))
    child = hook("halved", lambda evaluator: evaluator.set_category("optimizer_state", lambda size: size / 2), parent)
    plain, halved = (estimate_memory(builder(), step, hooks=each).most_by_category for each in ([], child))
    assert halved["optimizer_state"] == pytest.approx(plain["optimizer_state"] / 2, rel=1e-3)
