"""Statistics, probes and sinks from outside the package."""

import errno
import re
from functools import partial

import pytest
from pydantic import create_model, model_validator
from torch import nn

from monitor import ConfigError, Finding, Rule, TrainerMon, probe, rule, sink, statistic
from monitor.probes import PROBES
from monitor.rules import RULES
from monitor.sinks import SINKS
from monitor.stats import STATISTICS
from tests.harness import REPOSITORY, events_in, mlp, sgd, train
from tests.oracle import assert_row


@pytest.fixture
def manual_example():
    exec(re.search(r"```python\n(.*?)```", (REPOSITORY / "docs/architecture.md").read_text(), re.S)[1], {})
    yield
    STATISTICS.remove("spread")
    PROBES.remove("BufferProbe")
    SINKS.remove("LossPrinter")


def test_the_example_in_the_manual_works(manual_example, record, capsys):
    model = nn.Sequential(nn.Linear(6, 4), nn.BatchNorm1d(4))
    recording = record(model, optimizer := sgd(model), stats=["spread"])
    losses = train(model, optimizer)
    row, variance = recording.rows("buffer")[1, "buffer", "1.running_var"], model[1].running_var
    assert_row(row, variance)
    assert row["spread"] == pytest.approx((variance.max() - variance.min()).item(), rel=1e-5)
    tags = {value.tag for event in events_in(recording.mon.output_dir / "rank0") for value in event.summary.value}
    assert "buffer.spread/1.running_var" in tags
    assert capsys.readouterr().out == "".join(f"rank 0, step {i}: {loss:.3f}\n" for i, loss in enumerate(losses))


def test_a_sampler_can_be_any_callable(record):
    @probe
    class Sampling:
        def __init__(self, config): ...

        def attach(self, target, recorder, stack):
            recorder.sample_on_writer(recorder.schedule(), partial(dict, {"system/answer": 42.0}))

    try:
        recording = record(model := mlp(), optimizer := sgd(model))
    finally:
        PROBES.remove("Sampling")
    train(model, optimizer)
    assert recording.scalar("system/answer") == {0: 42, 1: 42}


def test_a_duplicate_name_or_a_wrong_signature_is_refused():
    def norm(moments): ...

    def skew(moments, other): ...

    class Lazy:
        def __init__(self, argument): ...

        def write(self, frame): ...

    class Deaf(Rule):
        def check_heartbeats(self): ...

    with pytest.raises(TypeError, match=re.escape("deaf.check_heartbeats(self, beats)")):
        rule(Deaf)
    with pytest.raises(ValueError, match='already a statistic named "norm"'):
        statistic(norm)
    with pytest.raises(TypeError, match=re.escape("skew(moments)")):
        statistic(skew)
    with pytest.raises(TypeError, match=re.escape("Lazy.attach(self, target, recorder, stack)")):
        probe(Lazy)
    with pytest.raises(TypeError, match=re.escape("Lazy.flush(self)")):
        sink(Lazy)
    with pytest.raises(ConfigError, match='"skew" is not a statistic'):
        TrainerMon(stats="skew")


@pytest.fixture
def registered():
    before = {registry: set(registry) for registry in (STATISTICS, PROBES, SINKS, RULES)}
    yield
    for registry, names in before.items():
        for name in set(registry) - names:
            registry.remove(name)


@pytest.mark.parametrize(
    "body", [lambda m: m.rms, lambda m: None, lambda m: 1.0, lambda m: float(m.max), lambda m: "ab"]
)
def test_a_statistic_that_gives_no_column_is_refused_and_not_kept(body):
    def mine(moments):
        return body(moments)

    with pytest.raises(TypeError, match="statistic mine should give a number for each row"):
        statistic(mine)
    assert "mine" not in STATISTICS


def test_what_would_lose_the_run_is_refused_beforehand(registered):
    def step(moments):
        return moments.max

    class Mine(Rule):
        class Options(Rule.Options):
            limit: float

        def check(self, step): ...

    with pytest.raises(ValueError, match="already a column"):
        statistic(step)
    with pytest.raises(ValueError, match='not "warn"'):
        rule(type("Mine", (Mine,), {"severity": "warn"}))
    with pytest.raises(TypeError, match=re.escape("subclass of Rule.Options")):
        rule(type("Mine", (Mine,), {"Options": type("Options", (), {})}))
    rule(Mine)
    with pytest.raises(ConfigError, match=re.escape("alerts.mine.limit: has no default")):
        TrainerMon()
    assert TrainerMon(alerts={"mine": {"limit": 3}}).config.alerts.rule_options()["mine"].limit == 3


@pytest.mark.parametrize("off", [False, "off", {"enabled": "no"}])
def test_a_rule_that_is_off_needs_no_options(registered, record, said, off):
    @rule
    class Mine(Rule):
        class Options(Rule.Options):
            limit: float

            @model_validator(mode="after")
            def is_positive(self):
                assert self.limit > 0
                return self

        def check(self, step):
            yield Finding("found.")

    assert TrainerMon(TrainerMon(alerts={"mine": off}).config, every=2).config.every == 2
    recording = record(model := mlp(), optimizer := sgd(model), alerts={"mine": off})
    train(model, optimizer)
    assert list(recording.scalar("overview/loss")) == [0, 1]
    assert not recording.run.alerts() and not said()
    with pytest.raises(ConfigError, match="limt"):
        TrainerMon(alerts={"mine": {"enabled": False, "limt": 3}})


def test_names_with_capitals_can_be_given_in_the_config(registered):
    statistic(type("Named", (), {"__name__": "peakToPeak", "__call__": lambda _, moments: moments.max - moments.min})())
    options = create_model("Options", __base__=Rule.Options, maxLR=(float, 1))
    rule(type("Mine", (Rule,), {"Options": options, "check": lambda self, step: ()}))
    config = TrainerMon(stats="peakToPeak", alerts={"mine": {"maxLR": 2}}).config
    assert (config.stats, config.alerts.rule_options()["mine"].maxLR) == (("peakToPeak",), 2)


def test_each_part_that_fails_is_named_and_takes_no_other_with_it(registered, record, said):
    @rule
    class Misspelt(Rule):
        def check(self, step):
            yield Finding("found.", severity="warn")

    @sink
    class Remote:
        def __init__(self, attempt): ...

        def write(self, frame):
            raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")

        def flush(self): ...

    @probe
    class Keyless:
        def __init__(self, config): ...

        def attach(self, target, recorder, stack):
            target.events.step_ending.subscribe(lambda _: recorder.rows.measure("mine", model[0].weight))

    recording = record(model := mlp(), optimizer := sgd(model), strict=False, alerts={"stop_on": "error"})
    train(model, optimizer)
    assert list(recording.scalar("overview/loss")) == [0, 1]
    words = ["the rule misspelt failed", "Remote failed", "recorder.key("]
    assert [sum(each in line for line in said()) for each in words] == [1, 1, 1] and len(said()) == 3


def test_a_process_without_the_rule_knows_what_it_explains(registered, record):
    @rule
    class Cause(Rule):
        explains = frozenset({"threshold"})

        def check(self, step):
            yield Finding("found.", phase=0)

    limit = {"above": 0, "steps": 2, "severity": "error"}
    recording = record(model := mlp(), optimizer := sgd(model), alerts={"thresholds": {"overview/loss": limit}})
    train(model, optimizer, 3)
    recording.mon.close()
    RULES.remove("cause")
    assert [each.rule for each in recording.run.alerts()] == ["cause", "threshold"]
    assert recording.run.diagnose().rule == "cause"


def test_a_statistic_may_use_what_its_file_defines_further_down(registered):
    @statistic
    def scaled(moments):
        return factor * moments.max

    factor = 2
    assert TrainerMon(stats="scaled").config.stats == ("scaled",)
