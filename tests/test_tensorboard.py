"""What TensorBoard gets: read back with its own loader, and from a real server over HTTP."""

import json
import re
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from tensorboard.plugins.custom_scalar import layout_pb2
from torch.utils.tensorboard import SummaryWriter

from monitor import open_run
from tests.harness import background, events_in, get_json, mlp, script, sgd, train, wait_for


def values_by_step(folder):
    events = [event for event in events_in(folder) if any(v.HasField("simple_value") for v in event.summary.value)]
    assert len(events) == len({event.step for event in events}), "a step has two events"
    return {event.step: {value.tag: value for value in event.summary.value} for event in events}


def charts_in(folder):
    values = [value for event in events_in(folder) for value in event.summary.value]
    (layout,) = [value.tensor.string_val[0] for value in values if value.tag == "custom_scalars__config__"]
    categories = layout_pb2.Layout.FromString(layout).category
    return {chart.title: list(chart.multiline.tag) for category in categories for chart in category.chart}


@pytest.mark.parametrize("stats", [["norm", "max"], ["zeros", "count", "mean"], []])
def test_each_step_is_one_event_with_the_chosen_statistics_and_every_scalar(record, stats):
    recording = record(model := mlp(), optimizer := torch.optim.Adam(model.parameters()), stats=stats)
    recording.mon.watch("naïve \n<b>" + "x" * 200, torch.ones(2))
    train(model, optimizer, 3)
    expected = {step: {} for step in range(3)}
    for (step, kind, name), row in recording.rows().items():
        expected[step] |= {f"{kind}.{stat}/{name}": np.float32(row[stat]) for stat in stats}
    for row in recording.run.scalars().to_pylist():
        expected[row["step"]][row["name"]] = np.float32(row["value"])
    written = values_by_step(recording.mon.output_dir / "rank0")
    assert {step: {tag: v.simple_value for tag, v in values.items()} for step, values in written.items()} == expected


@pytest.mark.parametrize("stats", [["norm", "max"], ["mean"]])
def test_every_chart_of_the_layout_has_curves(record, stats):
    recording = record(model := mlp(), optimizer := sgd(model), stats=stats)
    train(model, optimizer, 1)
    folder = recording.run.path / "rank0"
    tags, charts = values_by_step(folder)[0], charts_in(folder)
    assert ("Gradient norms" in charts) == ("norm" in stats)
    assert "Loss" in charts
    for title, regexes in charts.items():
        assert all(any(re.match(regex, tag) for tag in tags) for regex in regexes), title


def test_a_deleted_folder_gets_the_layout_and_the_texts_again(record):
    recording = record(model := mlp(), optimizer := sgd(model), alerts={"thresholds": {"overview/loss": {"above": 0}}})
    train(model, optimizer, 2)
    recording.mon.flush()
    (folder := recording.mon.output_dir).rename("deleted")
    train(model, optimizer, 2)
    recording.mon.close()
    assert charts_in(folder / "rank0") == charts_in(Path("deleted/rank0"))
    assert list(values_by_step(folder / "rank0")) == [2, 3]
    texts = [each.tensor.string_val for event in events_in(folder / "rank0") for each in event.summary.value]
    assert sum(b"threshold" in text for each in texts for text in each) == 1


def test_histograms_and_ranges_come_in_the_next_steps_that_measure_their_tensors(record):
    config = {"activations": {"every": 3}, "histograms": {"every": 4}, "features": {"slow_every": 4}}
    recording = record(model := mlp(), optimizer := sgd(model), **config)
    train(model, optimizer, 9)
    written = values_by_step(recording.run.path / "rank0")
    for kind, name, steps in (("activation", "0", [0, 6]), ("grad", "0.bias", [0, 4, 8])):
        assert [step for step in range(9) if f"{kind}.histogram/{name}" in written[step]] == steps
        assert recording.steps("fp16_underflow", name=f"{kind}/{name}") == steps


def test_histograms_come_at_their_own_interval_for_their_own_targets(record):
    options = {"every": 2, "kinds": ["weight"], "targets": ["0"]}
    recording = record(model := mlp(), optimizer := sgd(model), histograms=options)
    train(model, optimizer, 3)
    written = values_by_step(recording.run.path / "rank0")
    tags = ["weight.histogram/0.weight", "weight.histogram/0.bias"]
    assert [[tag for tag in written[step] if "histogram" in tag] for step in range(3)] == [tags, [], tags]
    histogram, weights = written[2][tags[0]].histo, model[0].weight.detach().double().numpy()
    assert (histogram.min, histogram.max, histogram.num) == (weights.min(), weights.max(), weights.size)
    assert histogram.sum_squares == pytest.approx(np.square(weights).sum())
    assert list(histogram.bucket) == np.histogram(weights, [histogram.min, *histogram.bucket_limit])[0].tolist()


def test_the_users_own_writer_gets_the_events_and_stays_open(record, tmp_path):
    with SummaryWriter(tmp_path / "mine") as writer:
        recording = record(model := mlp(), optimizer := sgd(model), writer=writer)
        losses = train(model, optimizer)
        recording.mon.flush()
        assert values_by_step(tmp_path / "mine")[1]["overview/loss"].simple_value == losses[1]
        recording.mon.close()
        writer.add_scalar("mine", 1, 7)
    assert list(values_by_step(tmp_path / "mine")) == [0, 1, 7]
    assert len(list((tmp_path / "mine").iterdir())) == 1
    assert not events_in(recording.mon.output_dir / "rank0")
    assert recording.steps() == [0, 1]


def curve(url, tag):
    return {step: value for _, step, value in get_json(url, "data/plugin/scalars/scalars", run="rank0", tag=tag)}


@pytest.mark.slow
@pytest.mark.parametrize("server", ["trainermon serve", "stock tensorboard"])
def test_a_step_is_readable_over_http_within_ten_seconds_while_training_runs(tmp_path, free_port, server):
    body = """
        TrainerMon(output_dir="run").monitor(model, optimizer)
        while sys.stdin.readline():
            print(step().item(), model.head.weight.grad.norm().item(), flush=True)
    """
    (tmp_path / "run").mkdir()
    command = {
        "trainermon serve": ["monitor", "serve", "run", "--json"],
        "stock tensorboard": ["tensorboard.main", "--logdir=run", "--host=127.0.0.1"],
    }[server]
    url = f"http://127.0.0.1:{free_port}/"
    with background([sys.executable, "-m", *command, f"--port={free_port}"]) as board, background(script(body)) as job:
        if server == "trainermon serve":
            assert json.loads(board.stdout.readline()) == {"url": url}
        wait_for(lambda: get_json(url, "data/environment"))
        for step in range(2):
            job.stdin.write("\n")
            job.stdin.flush()
            loss, norm = map(float, job.stdout.readline().split())
            ended = time.monotonic()
            assert wait_for(lambda step=step: curve(url, "overview/loss").get(step), seconds=10) == loss
            assert time.monotonic() - ended < 10
            assert curve(url, "grad.norm/head.weight")[step] == pytest.approx(norm)
        assert job.poll() is None
        assert get_json(url, "data/plugin/custom_scalars/layout")["category"][0]["title"] == "Training"
        assert len(open_run("run").scalars("overview/loss")) == 2


@pytest.mark.slow
@pytest.mark.parametrize("load_fast", ["true", "false"])
def test_no_curve_of_a_resumed_run_doubles_back(record, free_port, load_fast):
    expected = {}
    for seed, (first, count) in enumerate([(0, 8), (4, 2)]):
        recording = record(model := mlp(seed), optimizer := sgd(model), step=first, output_dir="run")
        expected = {step: loss for step, loss in expected.items() if step < first}
        expected |= dict(enumerate(train(model, optimizer, count), first))
        recording.mon.close()
    flags = ["--logdir=run", "--host=127.0.0.1", f"--port={free_port}", f"--load_fast={load_fast}"]
    url = f"http://127.0.0.1:{free_port}"
    with background([sys.executable, "-m", "tensorboard.main", *flags]):
        wait_for(lambda: curve(url, "overview/loss").get(5) == expected[5])
        points = get_json(url, "data/plugin/scalars/scalars", run="rank0", tag="overview/loss")
    assert [(step, value) for _, step, value in points] == list(expected.items())
