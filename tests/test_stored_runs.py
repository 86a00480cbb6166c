"""Runs of every released format keep opening, and no damage to a run gives any command a traceback."""

import json
import random
import shutil
from pathlib import Path

import pytest

from monitor import open_run
from monitor.board.layers import layers
from monitor.board.query import Query
from monitor.board.runs import FollowedRun
from monitor.cli import serve
from monitor.cli.main import COMMANDS, main
from tests.harness import REPOSITORY

STORED = REPOSITORY / "tests/stored"
SEEDS = 8
READERS = {
    "serve": ["serve", "run"],
    "watch": ["watch", "run", "--once"],
    "diagnose": ["diagnose", "run"],
    "replay": ["diagnose", "run", "--replay", "--json"],
    "trace": ["trace", "run"],
    "compare": ["compare", "run", str(STORED / "format1")],
    "diff": ["diff", "run", str(STORED / "format1")],
    "report": ["report", "run", "-o", "report.html"],
    "comm": ["comm", "run"],
    "export": ["export", "run", "-o", "rows.csv"],
    "merged": ["export", "run", "-o", "rows.parquet", "--table=scalars", "--merged"],
}


@pytest.fixture(autouse=True)
def without_a_server(monkeypatch):
    monkeypatch.setattr(serve, "start_tensorboard", lambda *_: "")
    monkeypatch.setattr(serve, "serve_until_stopped", lambda: None)


def copy_of(name="format1"):
    shutil.rmtree("run", ignore_errors=True)
    return Path(shutil.copytree(STORED / name, "run"))


def test_format_1_has_the_values_that_torch_computed():
    run, expected = open_run(STORED / "format1"), json.loads((STORED / "format1.json").read_text())
    assert len(expected) == 8
    for each in expected:
        place = {"steps": each["step"], "ranks": each["rank"]}
        assert run.scalars("overview/loss", **place)["value"].to_pylist() == [each["loss"]]
        for key, norm in each["norms"].items():
            assert run.stats(*key.split("/"), **place)["norm"].to_pylist() == [pytest.approx(norm)]
    norms = [each["norms"]["activation/1"] ** 2 for each in expected if each["step"] == 4]
    assert run.stats("activation", "1", steps=4, merged=True)["norm"][0].as_py() == pytest.approx(sum(norms) ** 0.5)
    assert run.collectives(steps=4)["bytes"].to_pylist() == [24, 8] * 2
    assert (run.diagnose().rule, run.diagnose().step, run.diagnose().ranks) == ("nonfinite", 5, (1,))
    assert [(gap["first_step"], gap["last_step"]) for gap in run.gaps().to_pylist()] == [(3, 3)] * 2
    assert "functional.linear" in run.trace(1, rank=1)["op"].to_pylist()


def test_format_1_with_extremes_a_thinned_file_and_a_gap(monkeypatch):
    run = open_run(STORED / "format1_long")
    assert [(row["step"], row["max"]) for row in run.stats("weight").to_pylist()] == [(n, n) for n in range(10, 52, 10)]
    assert run.gaps().to_pylist() == [{"first_step": 0, "last_step": 1, "cause": "the folder was deleted", "rank": 0}]
    monkeypatch.setattr("monitor.board.layers.MAX_READ_ROWS", 0)
    grid = layers(FollowedRun(run.path), Query(run="", kind="weight", stat="max"))
    assert (25, 49) in zip(grid["first"], grid["last"], strict=True)


def test_every_command_reads_format_1():
    assert set(COMMANDS) - {words[0] for words in READERS.values()} == {"demo", "run", "config", "memory"}
    copy_of()
    found = {name for name, words in READERS.items() if main(words)}
    assert found == {"watch", "diagnose", "replay"}


def foreign(run):
    shutil.rmtree(run)
    shutil.copytree(STORED / "format1/rank0", run, ignore=shutil.ignore_patterns("attempt*"))


REFUSED = {
    "missing": (shutil.rmtree, ("does not exist", "cannot be read", "is not a folder")),
    "empty": (lambda run: [shutil.rmtree(run), run.mkdir()], ("is not a TrainerMon run",)),
    "a file": (lambda run: [shutil.rmtree(run), run.write_bytes(b"\x80\x04")], ("is not a", "not UTF-8")),
    "foreign": (foreign, ("is not a TrainerMon run",)),
    "another program's manifest": (lambda run: (run / "trainermon.json").write_text("[1]"), ("is damaged",)),
    "a deep manifest": (lambda run: (run / "trainermon.json").write_text("[" * 10**6), ("is damaged",)),
    "newer": (lambda run: (run / "trainermon.json").write_text('{"format_version": 2}'), ("Upgrade trainermon",)),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_no_readable_run_exits_2_with_the_cause_and_is_left_as_it_was(name, capsys):
    spoil, causes = REFUSED[name]
    spoil(copy_of())
    before = sorted(Path().rglob("*"))
    for command, words in READERS.items():
        # A folder may be served before any run has begun in it.
        if not (command == "serve" and name in ("empty", "foreign")):
            assert main(words) == 2, command
            assert any(cause in error for error in [capsys.readouterr().err] for cause in causes), command
    assert sorted(Path().rglob("*")) == before


def flipped(data, chance):
    data = bytearray(data)
    for _ in range(3 if data else 0):
        data[chance.randrange(len(data))] = chance.randrange(256)
    return data


def with_other_types(data, chance):
    """Still JSON, as another program or a later version might write it."""

    def spoilt(value):
        if isinstance(value, dict) and chance.random() < 0.95:
            return {key: spoilt(each) if chance.random() < 0.3 else each for key, each in value.items()}
        return chance.choice([None, "text", -1, 0, 1e400, 10**30, [], [None], {"a": 1}])

    try:
        return json.dumps(spoilt(json.loads(data))).encode()
    except ValueError:
        return data


DAMAGE = {
    "emptied": lambda data, chance: b"",
    "truncated": lambda data, chance: data[: chance.randrange(len(data) + 1)],
    "zeroed": lambda data, chance: data[: chance.randrange(len(data) + 1)].ljust(len(data), b"\0"),
    "flipped": flipped,
    "other types": with_other_types,
    "deleted": None,
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::monitor.IncompleteWarning")
@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_run_is_read_as_far_as_it_is_whole_or_refused_with_the_cause(damage, capsys):
    whole = {json.dumps(row) for row in open_run(STORED / "format1").stats().to_pylist()}
    for seed in range(SEEDS):
        chance = random.Random(seed)
        paths = [path for path in sorted(copy_of().rglob("*.*")) if path.name != "trainermon.json"]
        for path in chance.sample(paths, chance.choice([2, 8, 20])):
            path.unlink() if damage == "deleted" else path.write_bytes(DAMAGE[damage](path.read_bytes(), chance))
        for command, words in READERS.items():
            status, error = main(words), capsys.readouterr().err
            assert status in (0, 1) or error.startswith(f"trainermon {words[0]}: "), (seed, command)
            if command == "export" and status == 0 and damage in ("emptied", "truncated", "deleted"):
                assert {json.dumps(row) for row in open_run("run").stats().to_pylist()} <= whole
