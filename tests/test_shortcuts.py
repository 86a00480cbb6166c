"""The hooks' shortcuts in C give what their Python methods give."""

import gc
import sys
import time
from collections import Counter
from contextlib import suppress

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from monitor.demo import gpt
from monitor.loop import shortcuts
from monitor.probes.activations import Tap
from tests.harness import MODELS, SLOWDOWN, TINY, Function, assert_same_weights, build, data, gpt_loss, mlp, sgd, train

WIDTH = 6


def linear():
    return nn.Linear(WIDTH, WIDTH)


def with_a_hook(register, hook):
    getattr(module := linear(), register)(hook)
    return module


def from_the_third_call(change):
    """A shortcut only takes over once the Python method has seen the usual case."""
    calls = []
    return Function(lambda _, x: calls.append(0) or (change(x) if len(calls) > 2 else x * 2))


def second_output(x):
    return torch.std_mean(torch.stack([x, 2 * x + 1]), 0)[1]


class SecondProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 3, x * 2

    @staticmethod
    def backward(ctx, first, second):
        return first * 3 + second * 2


def linear_with_a_second_output():
    """Linear vouches for the base of its view, which a tensor subclass can make any output of any node."""
    calls = []

    class Weight(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is not nn.functional.linear:
                return super().__torch_function__(function, types, args, kwargs)
            calls.append(0)
            return (SecondProduct.apply(args[0])[1] if len(calls) > 2 else args[0] * 2)[:]

    module = linear()
    del module.weight
    module.weight = torch.zeros(1).as_subclass(Weight)
    return module


def without_gradients_later(self, x):
    self.calls = getattr(self, "calls", 0) + 1
    with torch.set_grad_enabled(self.calls < 3):
        return self.same(x)


def after_an_exception(self, x):
    with suppress(ZeroDivisionError):
        self.inner(x)
    return x + 1


def frozen(self, x):
    with torch.no_grad():
        constant = self.inner(x) + self.same(x)
    return x + constant


PLAIN_LAYERS = [
    linear,
    nn.Tanh,
    nn.Identity,
    lambda: nn.Sequential(linear(), nn.ReLU(inplace=True)),
    lambda: nn.Sequential(shared := linear(), nn.Tanh(), shared),
    lambda: Function(lambda _, x: x.transpose(0, 1)),
    lambda: Function(lambda _, x: torch.stack([x, 2 * x]).unbind()[1]),
    lambda: Function(lambda _, x: second_output(x)),
    lambda: from_the_third_call(second_output),
    lambda: from_the_third_call(lambda x: torch.stack([x, 2 * x])[1]),
    lambda: nn.Sequential(linear(), Function(lambda _, x: x[:]), nn.ReLU(inplace=True)),
    lambda: nn.Sequential(linear(), Function(lambda self, x: (self.other(x), x)[1], other=linear()), nn.ReLU(True)),
    linear_with_a_second_output,
    lambda: nn.Sequential(nn.Tanh(), Function(without_gradients_later, same=nn.Identity())),
    lambda: Function(lambda self, x: self.pair(x)[1], pair=Function(lambda _, x: (x.sin(), x.cos()))),
    lambda: Function(lambda self, x: x + self.order(x), order=Function(lambda _, x: x.argsort())),
    lambda: Function(lambda self, x: x + self.leaf(), leaf=Function(lambda own: own.held.bias, held=linear())),
    lambda: Function(lambda self, x: torch.vmap(self.inner)(x), inner=linear()),
    lambda: Function(after_an_exception, inner=nn.Sequential(linear(), Function(lambda _, x: 1 / 0))),
    lambda: Function(frozen, inner=linear(), same=nn.Identity()),
    lambda: with_a_hook("register_forward_hook", lambda _, args, output: output.flip(0)[:]),
    lambda: with_a_hook("register_forward_pre_hook", lambda _, args: args[0] * 2),
    lambda: from_the_third_call(lambda x: x / 0),
    lambda: from_the_third_call(lambda x: (x - x.detach()).sqrt()),
    lambda: nn.Sequential(from_the_third_call(torch.Tensor.half), Function(lambda _, x: x.float())),
]
AROUND = [
    lambda inner: inner,
    lambda inner: Function(lambda self, x: self.inner(x * 1) + x.sum(), inner=inner),
    lambda inner: Function(lambda self, x: checkpoint(self.inner, x, use_reentrant=True) * 1, inner=inner),
]
layers = st.recursive(
    st.integers(0, len(PLAIN_LAYERS) - 1),
    lambda inner: st.tuples(st.integers(0, len(AROUND) - 1), st.lists(inner, min_size=1, max_size=3)),
    max_leaves=6,
)


def built(plan):
    if isinstance(plan, int):
        return PLAIN_LAYERS[plan]()
    return AROUND[plan[0]](nn.Sequential(Function(lambda _, x: x * 1), *map(built, plan[1])))


def outcome(recording):
    """Rows are in order of execution. As text, NaN equals NaN."""
    run = recording.run
    signals = [each for each in run.signals().to_pylist() if "memory" not in each["name"] and each["value"] < 1e9]
    alerts = [(each.rule, each.step, each.name, each.message) for each in run.alerts()]
    return [repr(each) for each in (*run.stats().to_pylist(), *signals, *alerts, *run.notes().to_pylist())]


def assert_same_outcome(record, make, **config):
    outcomes, models = [], []
    for is_built in (True, False):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(shortcuts, "IS_BUILT", is_built)
            torch.manual_seed(0)
            model, optimizer, loss_of = make()
            recording = record(model, optimizer, system=False, **config)
            train(model, optimizer, 4, loss_of)
            outcomes.append(outcome(recording))
            models.append(model)
    assert outcomes[0] == outcomes[1]
    assert any("activation_grad" in line for line in outcomes[0])
    return models


@pytest.mark.parametrize("config", [{}, {"preset": "full"}, {"every": 2}, {"kernel": "torch"}], ids=str)
@pytest.mark.parametrize("name", MODELS)
def test_real_models_give_the_same_run_either_way(record, name, config):
    assert_same_weights(*assert_same_outcome(record, lambda: build(name), **config))


def job_of(plans):
    model = nn.Sequential(linear(), nn.Tanh(), linear(), *map(built, plans))
    return model, sgd(model, 0.01), lambda model, step: model(data(step, 3, 3, WIDTH)).square().mean()


@pytest.mark.parametrize("plan", range(len(PLAIN_LAYERS)))
def test_each_awkward_module_gives_the_same_run_either_way(record, plan):
    assert_same_outcome(record, lambda: job_of([plan]))


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@settings(max_examples=60 // SLOWDOWN)
@given(st.lists(layers, min_size=1, max_size=4))
def test_any_mix_of_awkward_modules_gives_the_same_run_either_way(record, plans):
    assert_same_outcome(record, lambda: job_of(plans))


def test_only_the_outermost_call_of_a_usual_model_runs_the_python_methods(record):
    model, optimizer = gpt.build(TINY)
    record(model, optimizer)
    train(model, optimizer, 2, gpt_loss)
    called = Counter()
    sys.setprofile(lambda frame, event, _: called.update([frame.f_code.co_name] * (event == "call")))
    try:
        train(model, optimizer, 1, gpt_loss)
    finally:
        sys.setprofile(None)
    assert called["_after_forward"] == 32
    # The one value and the one gradient to follow are the root's input.
    methods = "enter", "exit", "_measure_value", "_follow_gradient", "receive"
    assert [called[name] for name in methods] == [1, 1, 1, 1, 0]


def test_shortcuts_keep_no_object_alive(record):
    model, optimizer = gpt.build(TINY)
    # No step ends, so no row reaches the writer thread, whose objects come and go.
    recording = record(model, optimizer)
    train(model, optimizer, 2, gpt_loss)
    recording.mon.flush()
    recorder, batch = recording.mon._attachment.recorder, next(gpt.batches(TINY))

    def alive_after(passes):
        for _ in range(passes):
            gpt.loss_of(model, batch).backward()
        recorder.rows.send()
        gc.collect()
        return sys.getallocatedblocks(), sys.getrefcount(recorder.rows), sys.getrefcount(model.head)

    before, between, after = alive_after(20), alive_after(50), alive_after(50)
    assert after[1:] == before[1:]
    # Of 1,600 calls each. A leak shows in both, and another thread's work seldom does.
    assert min(between[0] - before[0], after[0] - between[0]) < 500


def test_a_failure_below_a_shortcut_is_said_once_and_training_goes_on(record, said, monkeypatch):
    twin, model = mlp(), mlp()
    train(twin, sgd(twin), 4)
    recording = record(model, optimizer := sgd(model), strict=False, kernel="torch", inputs=False)
    monkeypatch.setattr(Tap, "_measure_value", lambda self, *_: self._kind == "activation" and 1 / 0)
    train(model, optimizer, 4)
    assert_same_weights(model, twin)
    assert len(failures := [each for each in said() if "ZeroDivisionError" in each]) == 1
    assert "Tap" in failures[0]
    assert recording.steps("grad") == [0, 1, 2, 3]


@pytest.mark.parametrize(("error", "strict"), [(KeyboardInterrupt, False), (ZeroDivisionError, True)])
def test_an_interrupt_passes_through_a_shortcut_as_does_an_error_when_strict(record, monkeypatch, error, strict):
    def fail(tap, *_):
        if tap._name == "1":
            raise error

    recording = record(model := mlp(), optimizer := sgd(model), strict=strict, kernel="torch")
    train(model, optimizer, 2)
    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(Tap, "_measure_value", fail)
        train(model, optimizer, 1)
    train(model, optimizer, 1)
    assert recording.names("activation", steps=2) == ["0", "1", "2", "(root)"]


def test_time_below_a_shortcut_is_charged_to_activations(record, monkeypatch):
    recording = record(model := mlp(), optimizer := sgd(model), kernel="torch")
    train(model, optimizer, 2)
    monkeypatch.setattr(Tap, "_measure_value", lambda tap, *_: time.sleep(0.05 * (tap._name == "1")))
    model(data(0))
    assert recording.mon._attachment.recorder.accounts["activations"].seconds >= 0.05
