"""Reading a run: filters, live reads, resuming, and damaged folders."""

import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from monitor import RunError, open_run
from monitor.store import index, layout, streams, windows
from monitor.store.filters import NumberFilter
from tests.harness import data, mlp, run_python, sgd, train

STATISTICS = ["count", "nans", "infs", "zeros", "min", "max", "mean", "std", "norm", "rms"]


@pytest.fixture
def short_segments(monkeypatch):
    monkeypatch.setattr(layout, "SEGMENT_STEPS", 4)
    monkeypatch.setattr(streams, "SEGMENT_STEPS", 4)


def attempt(record, first, end, seed=0, **config):
    recording = record(model := mlp(seed), optimizer := sgd(model), step=first, output_dir="run", **config)
    losses = train(model, optimizer, end - first)
    recording.mon.close()
    return dict(enumerate(losses, first))


def losses():
    return [(row["step"], row["value"]) for row in open_run("run").scalars("overview/loss").to_pylist()]


def test_the_tables_have_the_promised_columns_even_when_empty(record):
    attempt(record, 0, 2)
    run = open_run("run")
    for table in (
        run.stats(),
        run.stats(kind="nothing"),
        run.stats(ranks=5),
        run.stats(steps=[]),
        run.stats(merged=True),
    ):
        assert table.column_names == ["step", "rank", "kind", "name", *STATISTICS]
        assert table.schema == run.stats().schema
    assert run.stats(merged=True).drop_columns("rank") == run.stats().drop_columns("rank")
    assert run.scalars().column_names == run.scalars(steps=99).column_names == ["step", "rank", "name", "value"]
    assert run.stats().schema.field("name").type == pa.string()


@pytest.mark.parametrize(
    ("filters", "keeps"),
    [
        ({"kind": "grad"}, lambda row: row["kind"] == "grad"),
        (
            {"kind": ["weight", "update"], "name": "0.bias"},
            lambda r: r["kind"] in "weight update" and r["name"] == "0.bias",
        ),
        ({"name": "(root)"}, lambda row: row["name"] == "(root)"),
        ({"name": "*.weight", "ranks": [0, 1]}, lambda row: row["name"].endswith(".weight")),
        ({"steps": 5}, lambda row: row["step"] == 5),
        ({"steps": [9, 0]}, lambda row: row["step"] in (0, 9)),
        ({"steps": range(3, 10**15, 3)}, lambda row: row["step"] in (3, 6, 9)),
        ({"steps": slice(7, None)}, lambda row: row["step"] >= 7),
    ],
)
def test_filters(record, short_segments, filters, keeps):
    attempt(record, 0, 10)
    expected = [row for row in open_run("run").stats().to_pylist() if keeps(row)]
    assert expected
    assert open_run("run").stats(**filters).to_pylist() == expected


RANGES = st.builds(range, st.integers(0, 30), st.integers(0, 30), st.sampled_from([1, 2, 7, -1, -3]))


@given(st.lists(st.integers(0, 30) | RANGES, max_size=3), st.integers(0, 30), st.integers(0, 8))
def test_a_number_filter_agrees_with_a_set(wanted, first, length):
    numbers = {number for item in wanted for number in (item if isinstance(item, range) else [item])}
    chosen = NumberFilter(wanted, "steps")
    assert chosen.overlaps(first, first + length) == bool(numbers & set(range(first, first + length + 1)))
    assert chosen.mask_of_spans(np.array([first]), np.array([first + length]))[0] >= chosen.overlaps(
        first, first + length
    )
    assert set(chosen.mask(pa.array(range(31)).to_numpy()).nonzero()[0]) == numbers


def test_only_the_segments_asked_for_are_opened(record, short_segments, monkeypatch):
    attempt(record, 0, 12)
    opened = []
    monkeypatch.setattr(index.Stream, "refresh", lambda stream, size: opened.append(Path(stream.path).name))
    open_run("run").stats(steps=[5, 6])
    assert opened == ["stats.000000004-000000007.1.arrows"]


def test_a_run_can_be_read_while_it_trains_and_new_names_can_appear(record):
    mon = record(model := mlp(), optimizer := sgd(model)).mon
    mon.flush()
    run = open_run(mon.output_dir)
    assert len(run.stats()) == 0
    for step in range(3):
        mon.watch(f"new/{step}", data(step))
        mon.log(**{f"new{step}": step}) if step == 0 else None
        train(model, optimizer, 1)
        mon.flush()
        assert run.stats("watched")["name"].to_pylist() == [f"new/{each}" for each in range(step + 1)]
        assert len(run.scalars("overview/loss")) == step + 1


def test_a_resumed_run_supersedes_later_steps_and_deletes_nothing(record, short_segments, tmp_path):
    first = attempt(record, 0, 12)
    files = {
        path: path.read_bytes() for path in tmp_path.glob("run/**/*") if path.is_file() and path.stem != "heartbeat"
    }
    second = attempt(record, 7, 10, seed=1)
    third = attempt(record, 5, 6, seed=2, preset="light")
    attempt(record, 0, 0)  # fails before its first step
    assert losses() == [*list(first.items())[:5], (5, third[5])]
    assert open_run("run").stats("weight", "0.bias")["step"].to_pylist() == [0, 1, 2, 3, 4]
    assert all(path.read_bytes() == content for path, content in files.items())
    shutil.rmtree("run/rank0/attempt2")
    assert losses() == [*list(first.items())[:7], *second.items()]


def test_starting_again_in_a_used_folder_is_said(record, said):
    attempt(record, 0, 3)
    second = attempt(record, 0, 2, seed=1)
    assert losses() == list(second.items())
    assert len(said()) == 1
    assert "step=" in said()[0]


def test_a_stream_cut_anywhere_gives_its_whole_steps(record, tmp_path):
    attempt(record, 0, 3)
    whole = open_run("run").stats().to_pylist()
    (path,) = tmp_path.glob("run/rank0/attempt0/stats.*")
    content, counts = path.read_bytes(), set()
    for length in [*range(0, len(content), 53), len(content) - 1]:
        for filler in (b"", bytes(8) * (length % 8 == 0 and length < 300)):
            path.write_bytes(content[:length] + filler)
            rows = open_run("run").stats().to_pylist()
            assert rows == whole[: len(rows)]
            counts.add(len(rows))
    assert counts == {0, len(whole) // 3, 2 * len(whole) // 3}


@pytest.mark.parametrize("table", ["stats", "scalars"])
def test_a_stream_with_a_damaged_byte_never_crashes_the_reader(record, tmp_path, table):
    attempt(record, 0, 2, targets=["0.bias"])
    (path,) = tmp_path.glob(f"run/rank0/attempt0/{table}.*")
    content, lengths = path.read_bytes(), set()
    for position in range(0, len(content), 3):
        path.write_bytes(content[:position] + bytes([content[position] ^ 0x85]) + content[position + 1 :])
        lengths.add(len(getattr(open_run("run"), table)()))
    assert len(lengths) > 2


def test_windows_of_any_size_give_the_same_rows(record, monkeypatch):
    attempt(record, 0, 9)
    run = open_run("run")
    whole = run.stats(), run.scalars(), run.stats(name="0.bias")
    monkeypatch.setattr(windows, "WINDOW_ROWS", 50)
    assert len(list(run.stats_in_parts())) > 3
    assert (run.stats(), run.scalars(), run.stats(name="0.bias")) == whole


def test_what_is_not_a_run_is_refused_with_the_cause(record, tmp_path):
    attempt(record, 0, 1)
    for path, cause in [("missing", "does not exist"), (".", 'Did you mean ".*/run"'), ("run/rank0", 'mean ".*/run"')]:
        with pytest.raises(RunError, match=cause):
            open_run(path)
    with pytest.raises(TypeError, match="steps should be a whole number"):
        open_run("run").stats(steps="1-5")
    (tmp_path / "run/rank0/attempt0/attempt.json").write_text("{")
    with pytest.raises(RunError, match=r"attempt\.json.* is damaged"):
        open_run("run").stats()
    for content, cause in [(json.dumps({"format_version": 2}), "Upgrade trainermon"), ("[]", "damaged")]:
        (tmp_path / "run/trainermon.json").write_text(content)
        with pytest.raises(RunError, match=cause):
            open_run("run")


def test_a_run_of_a_newer_format_is_not_written_to(record, said, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/trainermon.json").write_text(json.dumps({"format_version": 2}))
    attempt(record, 0, 2, strict=False)
    assert not list(tmp_path.glob("run/rank0/attempt*"))
    assert "format version 2" in said()[0]


def test_the_files_are_plain_arrow_streams(record, tmp_path):
    attempt(record, 0, 2)
    (path,) = tmp_path.glob("run/rank0/attempt0/stats.*")
    first = pa.ipc.open_stream(path).read_all().to_pylist()[0]
    batch = data(0).double()
    moments = [30, 0, 0, 0, batch.min(), batch.max(), batch.mean(), batch.std(correction=0)]
    assert first == {
        "step": 0,
        "key": "input/(root)",
        "shard": -1,
        "shards": 0,
        "onset": 0,
        "moments": pytest.approx([float(each) for each in moments]),
    }


def test_reading_and_exporting_need_no_torch(record):
    attempt(record, 0, 2)
    code = """
        import sys
        sys.modules["torch"] = None
        from monitor import Config, open_run
        from monitor.cli.main import main
        print(len(open_run("run").stats("grad")), main(["export", "run", "-o", "out.csv"]))
    """
    assert run_python(code).stdout.endswith("8 0\n")
