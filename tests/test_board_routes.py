"""What the tab's routes answer, and what they refuse. test_board_pages.py drives them from a browser."""

import base64
import random
import re
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.distributed as dist
from hypothesis import given
from hypothesis import strategies as st
from werkzeug.test import Client

from monitor import TrainerMon, open_run
from monitor.board import layers, summary
from monitor.board.grids import Grid
from monitor.board.plugin import TrainerMonPlugin
from monitor.board.routes import QUESTIONS
from monitor.board.runs import FollowedRun
from monitor.shares import Share
from monitor.sinks.tensorboard import custom_scalars_layout
from tests.generated import Rank
from tests.harness import Function, data, mlp, run_python, sgd, train
from tests.ranks import on_ranks

WHOLE = Share(0, 1)


class Board:
    def __init__(self, logdir="."):
        self.plugin = TrainerMonPlugin(SimpleNamespace(logdir=str(logdir)))
        self.client = Client(self.plugin.get_plugin_apps()["/*"])

    def get(self, route, method="GET", **query):
        return self.client.open(f"/data/plugin/trainermon/{route}", method=method, query_string=query or None)

    def ask(self, route, **query):
        response = self.get(route, **({"run": "run"} | query))
        assert response.status_code == 200, response.text
        return response.json


def cells(grid):
    """{(name, first step, last step): (low, high, whether one was not finite)}"""
    shape = len(grid["names"]), len(grid["first"])
    low, high = (np.frombuffer(base64.b64decode(grid[key] or grid["high"]), "<f4") for key in ("low", "high"))
    bad = np.unpackbits(np.frombuffer(base64.b64decode(grid["bad"]), np.uint8), count=len(high), bitorder="little")
    return {
        (grid["names"][row], grid["first"][column], grid["last"][column]): (low[cell], high[cell], bool(bad[cell]))
        for cell, (row, column) in enumerate(np.ndindex(shape))
        if bad[cell] or not np.isnan(high[cell])
    }


def trained(folder="run", steps=5, **config):
    model = mlp()
    with TrainerMon(output_dir=folder, strict=True, **config).monitor(model, optimizer := sgd(model)):
        train(model, optimizer, steps)
    return open_run(folder)


def test_starting_tensorboard_imports_nothing_heavy():
    code = "import sys, monitor.board.plugin; print(*{'torch', 'pyarrow', 'pydantic'} & set(sys.modules))"
    assert run_python(code).stdout.strip() == ""


def test_a_run_that_was_closed_before_any_step_is_not_said_to_have_stopped():
    trained("none", 0), trained("one", 1)
    assert [Board().ask("summary", run=run)["state"] for run in ("none", "one")] == ["empty", "ended"]


def test_runs_are_found_at_any_depth_and_the_tab_hides_without_one():
    Path("logs/empty").mkdir(parents=True)
    assert not Board("logs").plugin.is_active()
    for name in ("logs/a", "logs/sweep/lr 0.1"):
        trained(name, 1)
    assert Board("logs").get("runs").json == ["sweep/lr 0.1", "a"]
    assert Board("logs/a").get("runs").json == ["a"]
    assert not Board("").plugin.is_active(), "--logdir_spec gives no folder, and the working directory is not it"


def test_layers_are_the_stored_rows_in_order_of_execution():
    run = trained()
    for kind, stat in [("activation", "rms"), ("activation_grad", "max"), ("grad", "norm"), ("weight", "mean")]:
        rows = run.stats(kind).to_pylist()
        grid = Board().ask("layers", kind=kind, stat=stat)
        assert grid["names"] == list(dict.fromkeys(f"{kind}/{row['name']}" for row in rows))
        assert cells(grid) == {
            (f"{kind}/{row['name']}", row["step"], row["step"]): (np.float32(row[stat]), np.float32(row[stat]), False)
            for row in rows
        }


def test_a_module_has_its_own_rows_and_those_of_its_parameters():
    trained()
    names = Board().ask("layers", module="0")["names"]
    assert {"activation/0", "activation_grad/0", "grad/0.weight", "weight/0.bias"} <= set(names)
    assert all(name.split("/")[1].startswith("0") for name in names)


def test_a_spike_and_a_drop_of_one_step_in_a_million_stay():
    values = np.ones(1_000_000)
    values[[123_457, 700_001, 900_003]] = 50, 1e-3, np.nan
    grid = Grid(range(len(values)), 400, 1)
    grid.add(np.zeros(len(values), int), np.arange(len(values)), values)
    found = cells(grid.as_json(["loss"]))
    assert len(found) == 400
    assert {first: cell for (_, first, _), cell in found.items() if cell != (1, 1, False)} == {
        122_500: (1, 50, False),
        700_000: (np.float32(1e-3), 1, False),
        900_000: (1, 1, True),
    }


@given(st.dictionaries(st.integers(0, 300), st.floats(width=32), min_size=1), st.integers(1, 50))
def test_each_column_has_the_extremes_of_its_steps(values, columns):
    grid = Grid(range(min(values), max(values) + 1), columns, 1)
    grid.add(np.zeros(len(values), int), np.array(list(values)), np.array(list(values.values())))
    found, counted = cells(grid.as_json(["x"])), 0
    assert len(found) <= columns + 1
    for (_, first, last), cell in found.items():
        inside = [value for step, value in values.items() if first <= step <= last]
        finite = [value for value in inside if np.isfinite(value)]
        expected = min(finite, default=np.nan), max(finite, default=np.nan), finite != inside
        assert np.array_equal(cell, expected, equal_nan=True)
        counted += len(inside)
    assert counted == len(values)


@pytest.mark.parametrize("span", [(0, 10**6), (37, 341), (160, 170)])
def test_blocks_of_extremes_give_what_the_rows_give(monkeypatch, span):
    """With a resume in the middle of a block, whose superseded steps had larger values, and a row that comes late."""
    generator, expected = np.random.default_rng(0), {}

    def write(rank, step, name, scale=1.0):
        expected[f"grad/{name}", step] = value = np.float32(scale * generator.normal())
        rank.write(step, [("grad", name, WHOLE, [value])], loss=1)

    for job, (first, stop, scale) in enumerate([(0, 160, 1), (160, 260, 1000), (160, 420, 1)], 1):
        rank = Rank(0, 1, first, job, write_every=1)
        for step in range(first, stop):
            write(rank, step, "a", scale)
        if scale == 1:
            write(rank, stop - 60, "late", 100)
        rank.end()
    monkeypatch.setattr(layers, "MAX_READ_ROWS", 0)

    grid = Board().ask("layers", kind="grad", stat="max", columns=5, first=span[0], last=span[1])
    assert grid["width"] % 25 == 0 or span == (160, 170)
    counted = 0
    for (name, first, last), cell in cells(grid).items():
        inside = [value for (key, step), value in expected.items() if key == name and first <= step <= last]
        assert cell == (min(inside), max(inside), False)
        counted += len(inside)
    assert counted == sum(span[0] <= step <= span[1] for _, step in expected)


def _sharded_with_a_slow_rank(rank):
    from torch.distributed.fsdp import fully_shard

    model = fully_shard(mlp(), mesh=dist.device_mesh.init_device_mesh("cpu", (3,)))
    with TrainerMon(output_dir="run", strict=True).monitor(model, optimizer := sgd(model)):
        for step in range(6):
            time.sleep(0.2 * (rank == 1))
            dist.all_reduce(torch.ones(100))
            model(data(10 * step + rank)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()


def test_a_rerun_of_the_same_size_has_another_summary():
    board, summaries = Board(), []
    for _ in range(2):
        shutil.rmtree("run", ignore_errors=True)
        trained()
        summaries.append(board.ask("summary"))
    assert summaries[0]["writtenAt"] < summaries[1]["writtenAt"]


@pytest.mark.slow
def test_a_sharded_job_reads_as_one_model_and_its_late_rank_is_named():
    on_ranks(3, _sharded_with_a_slow_rank)
    run, board = open_run("run"), Board()

    def values(grid):
        return {(name, step): high for (name, step, _), (_, high, _) in cells(grid).items()}

    curves = values(board.ask("scalars"))
    tags = [f"overview/{name}" for name in ("loss", "grad_norm", "lr", "step_seconds")]
    merged = run.scalars(tags, merged=True).to_pylist()
    assert ("overview/grad_norm", 5) in curves
    assert curves == pytest.approx({(row["name"], row["step"]): row["value"] for row in merged})

    for query, filters in [({}, {"merged": True}), ({"rank": 2}, {"ranks": 2})]:
        rows = run.stats("grad", **filters).to_pylist()
        expected = {(f"grad/{row['name']}", row["step"]): row["norm"] for row in rows}
        assert values(board.ask("layers", kind="grad", stat="norm", **query)) == pytest.approx(expected)

    losses = {(str(row["rank"]), row["step"]): row["value"] for row in run.scalars("overview/loss").to_pylist()}
    assert values(board.ask("ranks", tag="overview/loss")) == pytest.approx(losses)

    calls, stored = board.ask("communication", rank=2)["rows"], run.collectives(ranks=2)
    assert sum(row["calls"] for row in calls) == len(stored)
    assert [(row["calls"], row["bytes"]) for row in calls if row["op"] == "all_reduce"] == [(6, 6 * 400)]

    # Step by step, as one pause of another rank can outweigh all the sleeps.
    latest = [board.ask("waits", first=step, last=step)["rows"][0] for step in range(6)]
    named = [(late["rank"], late["op"], "test_board_routes.py" in late["site"]) for late in latest]
    assert named.count((1, "all_reduce", True)) >= 3
    assert [(beat["rank"], beat["state"]) for beat in board.ask("heartbeats")] == [(n, "ended") for n in range(3)]


@pytest.mark.parametrize(
    ("route", "query", "status", "reason"),
    [
        ("layers", {}, 400, "run: Field required"),
        ("layers", {"run": "run", "first": "x"}, 400, "first: "),
        ("layers", {"run": "run", "first": -1}, 400, "first: "),
        ("layers", {"run": "run", "last": 10**30}, 400, "last: "),
        ("layers", {"run": "run", "first": 5, "last": 2}, 400, "should not be after the last"),
        ("layers", {"run": "run", "columns": 10**9}, 400, "less than or equal to 2000"),
        ("layers", {"run": "run", "stat": "__class__"}, 400, "should be one of count"),
        ("layers", {"run": "run", "colour": "red"}, 400, "colour: "),
        ("layers", {"run": "run", "module": "x" * 20_000}, 414, "at most 16,384 bytes"),
        ("layers", {"run": "run", "rank": 7}, 422, "Rank 7 has recorded nothing"),
        ("summary", {"run": "nowhere"}, 404, "no run named"),
        ("delete", {"run": "run"}, 404, "no such route"),
        *(("summary", {"run": "run", "method": each}, 405, "only read") for each in ("POST", "PUT", "DELETE")),
    ],
)
def test_a_bad_request_gets_its_reason(route, query, status, reason):
    trained(steps=1)
    response = Board().get(route, **query)
    assert (response.status_code, response.mimetype) == (status, "application/json")
    assert reason in response.json["error"]


def test_nothing_outside_the_log_folder_is_served(tmp_path):
    trained("logs/run", 1)
    trained("outside", 1)
    Path("logs/link").symlink_to(tmp_path / "outside")
    board = Board("logs")
    assert board.get("runs").json == ["run"]
    for name in ("link", "../outside", "run/../../outside", str(tmp_path / "outside"), "run\0"):
        assert board.get("summary", run=name).status_code == 404
    assert board.get("page/main.js").status_code == 200
    for route in ("page/../../setup.py", "page/%2e%2e/custom_scalars.yaml", f"page/{tmp_path}/outside/trainermon.json"):
        assert board.get(route).status_code == 404


def test_no_route_writes():
    def files():
        return {path: path.stat().st_mtime_ns for path in Path("run").rglob("*")}

    trained()
    before = files()
    for route in QUESTIONS:
        Board().ask(route)
    assert files() == before


@pytest.mark.parametrize("span", [{"first": 2**53}, {"last": 0}, {"first": 3, "last": 3, "columns": 1}])
def test_any_span_of_steps_has_an_answer(span):
    trained()
    answers = {route: Board().ask(route, **span) for route in QUESTIONS}
    assert answers["layers"]["first"] == [step for step in (span.get("last"),) if step is not None]


@pytest.mark.parametrize("damage", ["cut", "empty", "noise", "delete"])
def test_a_damaged_run_is_read_or_refused_with_a_reason(damage):
    trained("whole", 60, write_every=1)
    generator = random.Random(0)
    names = [path.relative_to("whole") for path in Path("whole").rglob("*") if path.is_file()]
    for name in [each for each in names if "tfevents" not in each.name] * (8 if damage == "noise" else 1):
        shutil.rmtree("run", ignore_errors=True)
        path = shutil.copytree("whole", Path("run")) / name
        content = bytearray(path.read_bytes())
        for _ in range(20 if content and damage == "noise" else 0):
            content[generator.randrange(len(content))] = generator.randrange(256)
        path.write_bytes(content[: {"cut": len(content) // 2, "empty": 0}.get(damage)])
        if damage == "delete":
            path.unlink()
        board = Board()
        for route in QUESTIONS:
            response = board.get(route, run="run")
            assert response.status_code == 200 or (response.status_code in (404, 422) and response.json["error"])
        assert board.ask("summary", run="whole")["last"] == 59


def train_on_ranks(rank, config):
    model = torch.nn.parallel.DistributedDataParallel(mlp())
    with TrainerMon(config, output_dir="run", strict=True).monitor(model, optimizer := sgd(model)):
        train(model, optimizer, 8, lambda model, step: model(data(2 * step + rank)).square().mean())


@pytest.mark.slow
def test_of_some_ranks_the_first_is_shown_under_its_own_name():
    on_ranks(3, train_on_ranks, {"ranks": [1, 2]})
    grid = Board().ask("layers", kind="activation", stat="rms")
    assert grid["rank"] == 1 and len(cells(grid)) == 4 * 8
    shown = [high for (name, *_), (_, high, _) in cells(Board().ask("scalars")).items() if name.endswith("norm/rank1")]
    assert shown == pytest.approx(open_run("run").scalars("overview/grad_norm", 1)["value"].to_pylist())


def train_unreduced(rank):
    with TrainerMon(output_dir="run", strict=True).monitor(model := mlp(), optimizer := sgd(model)):
        train(model, optimizer, 3, lambda model, step: (1 + rank) * model(data(step)).square().mean())


@pytest.mark.slow
def test_without_a_norm_of_the_whole_model_that_of_the_first_rank_is_shown():
    on_ranks(2, train_unreduced)
    shown = [high for (name, *_), (_, high, _) in cells(Board().ask("scalars")).items() if name.endswith("norm/rank0")]
    assert shown == pytest.approx(open_run("run").scalars("overview/grad_norm", 0)["value"].to_pylist())


@pytest.mark.slow
def test_a_steps_wait_is_the_mean_over_the_measured_steps():
    on_ranks(2, train_on_ranks, {"every": 4})
    first, second = (open_run("run").collectives(ranks=rank)["seconds"].to_numpy() for rank in (0, 1))
    lost = abs(first - second).sum()
    assert sum(row["seconds"] for row in Board().ask("waits")["rows"]) == pytest.approx(lost / 2)
    assert Board().ask("communication")["steps"] == 2


def test_the_verdict_names_the_operation_of_a_traced_nan_as_diagnose_does():
    model = Function(lambda self, x: torch.sqrt(self.fc(x) - 100), fc=mlp())
    with TrainerMon(output_dir="run", trace={"steps": [0]}).monitor(model, optimizer := sgd(model)):
        train(model, optimizer, 2)
    board, told = Board(), open_run("run").diagnose().message
    assert [board.ask("summary")["verdict"]["message"] for _ in range(2)] == [told] * 2
    assert "torch.sqrt" in told


def test_an_earlier_attempt_has_its_own_heartbeats():
    trained(steps=3), trained(steps=7)
    assert [row["step"] for row in summary.heartbeats(FollowedRun(Path("run/rank0/attempt0")), None)] == [3]


def log_norms_and_losses(rank):
    for folder, config in [("unmeasured", {"gradients": False}), ("spaced", {"every": 2})]:
        model = torch.nn.parallel.DistributedDataParallel(mlp())
        with TrainerMon(config, output_dir=folder).monitor(model, optimizer := sgd(model)) as mon:
            for step in range(4):
                model(data(step + rank)).square().sum().backward()
                others = dict.fromkeys(
                    [
                        "val/loss",
                        "val_loss_epoch",
                        "val_loss/dataloader_idx_0",
                        "loss_scale",
                        "aux_loss_weight",
                        "loss_d",
                        "Loss/train",
                        "gloss",
                    ],
                    1,
                )
                mon.log(grad_norm=torch.nn.utils.clip_grad_norm_(model.parameters(), 1), **others)
                optimizer.step()
                optimizer.zero_grad()


def test_the_overview_has_a_norm_that_only_the_script_has_logged_and_any_of_its_losses():
    on_ranks(2, log_norms_and_losses)
    for folder in ("unmeasured", "spaced"):
        shown = cells(Board().ask("scalars", run=folder))
        norms = open_run(folder).scalars("overview/grad_norm", merged=True)["value"].to_pylist()
        assert [shown["overview/grad_norm", step, step][1] for step in range(4)] == pytest.approx(norms)
        assert {name.removeprefix("overview/") for name, _, _ in shown if "oss" in name} == {
            "loss", "loss_d", "Loss/train", "val/loss", "val_loss_epoch", "val_loss/dataloader_idx_0",
        }  # fmt: skip


def test_a_file_that_retention_has_just_replaced_is_found_under_its_new_name():
    trained()
    before = (board := Board()).ask("layers", kind="grad")
    (path,) = Path("run").rglob("stats.*")
    path.rename(path.with_name(path.name.replace(".arrows", "-1.arrows")))
    assert board.ask("layers", kind="grad") == before


def test_custom_scalars_leave_out_the_tags_that_break_their_tooltips():
    charts = custom_scalars_layout(["max", "norm"])["Layers"]
    for title, family in [
        ("Largest activations", "activation.max"),
        ("Activation gradient norms", "activation_grad.norm"),
    ]:
        _, [regex] = charts[title]
        assert [name for name in ("blocks.0", "(root)", "(root):1") if re.match(regex, f"{family}/{name}")] == [
            "blocks.0"
        ]
    assert "Largest activations" not in custom_scalars_layout(["norm"])["Layers"]
