"""Statistics, probes and sinks from outside the package."""

import re
from functools import partial

import pytest
from torch import nn

from monitor import ConfigError, Rule, TrainerMon, probe, rule, sink, statistic
from monitor.probes import PROBES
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
