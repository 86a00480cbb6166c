"""`max_overhead`, and the figure that it rests on."""

import sys
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st

import monitor.probes  # noqa: F401  (so that `slow_loss` finds every clock)
from monitor.loop import shortcuts
from monitor.recording.budget import SPACINGS, Budget, Plan, StepCost
from monitor.recording.rows import Rows
from tests.harness import assert_same_weights, data, mlp, sgd, train

STEP_SECONDS = 100


def simulate(limit, fixed, costs, steps=300, budget=None):
    """A plain step takes one second. Returns the budget, and every plan that it made."""
    budget, spacings, plans = budget or Budget(limit, dict.fromkeys(costs, 1)), {}, []
    for step in range(steps):
        due = {name: seconds for name, seconds in costs.items() if step % spacings.get(name, 1) == 0}
        if plan := budget.observe(StepCost(1.0, fixed, due)):
            spacings = plan.spacings
            plans.append(plan)
    return budget, plans


shares = st.floats(1e-4, 0.5)


@given(limit=st.floats(0.005, 0.2), costs=st.dictionaries(st.sampled_from("abcde"), shares, min_size=1))
def test_steady_costs_get_one_plan_that_fits_and_spaces_dearer_sections_further(limit, costs):
    _, plans = simulate(limit, limit / 2, costs)
    if limit / 2 + sum(costs.values()) <= limit:
        assert not plans
        return
    (plan,) = plans
    spacings = {name: plan.spacings.get(name, 1) for name in costs}
    assert limit / 2 + sum(costs[name] / spacings[name] for name in costs) == pytest.approx(plan.overhead)
    assert plan.overhead <= limit
    assert set(spacings.values()) <= set(SPACINGS)
    assert all(spacings[a] >= spacings[b] for a in costs for b in costs if costs[a] > 1.001 * costs[b])


def test_spacing_is_taken_back_when_probes_get_cheaper():
    budget, plans = simulate(0.02, 0.001, {"activations": 0.1})
    assert plans[-1].spacings == {"activations": 10}
    assert simulate(0.02, 0.001, {"activations": 0.001}, budget=budget)[1][-1].spacings == {}


@pytest.mark.parametrize("paused", [StepCost(1.0, 0.001, {"activations": 4.0}), StepCost(1.0, 4.0, {"activations": 0})])
def test_one_pause_spaces_nothing_out(paused):
    budget, usual = Budget(0.02, {"activations": 1}), StepCost(1.0, 0.001, {"activations": 0.015})
    assert not any(budget.observe(paused if step == 8 else usual) for step in range(100))


def test_the_slow_features_count_though_they_are_rare():
    budget = Budget(0.02, {"features": 1})
    costs = (StepCost(1.0, 0.001, {"features": 0.001 if step % 50 else 4.0}) for step in range(60))
    assert [plan.spacings for plan in map(budget.observe, costs) if plan] == [{"features": 5}]


def test_a_limit_below_the_fixed_cost_does_not_turn_the_probes_off():
    (plan,) = simulate(0.01, 0.03, {"activations": 0.02})[1]
    assert plan.spacings == {"activations": 10}
    assert plan.overhead == pytest.approx(0.032)


@pytest.fixture
def slow_loss(monkeypatch):
    """On a clock that the test moves on, a step takes `STEP_SECONDS`, and each single tensor a quarter of that."""
    skipped, measure = [0.0], Rows.measure

    def measure_slowly(*args):
        skipped[0] += STEP_SECONDS / 4
        return measure(*args)

    def loss_of(model, step):
        skipped[0] += STEP_SECONDS
        return model(data(step)).square().mean()

    for name, module in list(sys.modules.items()):
        if name.startswith("monitor.") and hasattr(module, "perf_counter"):
            monkeypatch.setattr(module, "perf_counter", lambda: time.perf_counter() + skipped[0])
    monkeypatch.setattr(Rows, "measure", measure_slowly)
    monkeypatch.setattr(shortcuts, "IS_BUILT", False)  # they read the real clock
    return loss_of


def test_the_dearest_probe_is_spaced_out_the_others_are_not_and_the_user_is_told(record, said, slow_loss):
    twin, model = mlp(), mlp()
    train(twin, sgd(twin), 60)
    recording = record(model, optimizer := sgd(model), max_overhead=0.9, write_every=1, alerts=False)

    def loss_of(model, step):
        recording.mon.flush()  # the writer makes the plan, and these steps take no real time
        return slow_loss(model, step)

    train(model, optimizer, 60, loss_of)
    spacing = recording.scalar("system/every/activations")[max(recording.steps("activation"))]
    assert spacing > 1
    assert [step for step in recording.steps("activation") if step >= 40] == list(range(40, 60, int(spacing)))
    assert recording.steps("grad") == list(range(60))
    assert f"activations every {spacing:.0f} steps" in said()[-1]
    assert_same_weights(model, twin)


def test_the_figure_is_the_monitors_time_as_a_share_of_the_rest(record, slow_loss):
    recording = record(model := mlp(), optimizer := sgd(model), write_every=1)
    train(model, optimizer, 12, slow_loss)
    tensors = sum(len(recording.rows(kind, steps=5)) for kind in ("input", "activation", "activation_grad"))
    assert recording.scalar("overview/monitor_overhead")[5] == pytest.approx(tensors / 4, rel=0.1)


def test_a_plan_shows_in_the_tag_before_the_probe_measures_again(record, monkeypatch):
    plans = iter([Plan({"activations": spacing}, 0.01, 0.5, 0.0) for spacing in (200, 500)])
    monkeypatch.setattr(Budget, "observe", lambda self, cost: next(plans, None))
    recording = record(model := mlp(), optimizer := sgd(model, 1e-3), max_overhead=0.02)
    train(model, optimizer, 8, lambda model, step: time.sleep(0.01) or recording.mon.flush() or model(data(step)).sum())
    assert list(recording.scalar("system/every/activations").values())[-1] == 500


def test_only_the_first_plans_are_told_and_the_last_is_followed(record, said, monkeypatch):
    plans = (Plan({"activations": spacing}, 0.01, 0.5, 0.0) for spacing in range(2, 100))
    monkeypatch.setattr(Budget, "observe", lambda self, cost: next(plans))
    recording = record(model := mlp(), optimizer := sgd(model, 1e-3), max_overhead=0.02)
    train(model, optimizer, 30, lambda model, step: time.sleep(0.002) or model(data(step)).square().mean())
    recording.mon.flush()
    assert len(said()) == 10 and said()[-1].endswith("only in system/every.")
    assert recording.mon._attachment.recorder.planned_spacings["activations"] > 11
