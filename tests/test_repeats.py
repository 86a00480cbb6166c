"""The list of repeated batches makes a name quick to read, and never changes an answer."""

import os
from pathlib import Path

import pyarrow as pa
import pytest

from monitor import open_run
from monitor.shares import Share
from monitor.store import batches, index, joining
from tests.generated import Rank

NAMES, ASKED = 150, ["3", "149", "new"]
#: Some come late, as those around an alert do.
STEPS = [*range(20), 30, *range(21, 30), *range(31, 40)]
FOLDER = Path("run/rank0/attempt0")


def write(rank, steps, names=NAMES):
    """Two kinds of step take turns, and a name joins at step 25."""
    for step in steps:
        listed = [*map(str, range(step % 2, names)), *["new"] * (step >= 25)]
        share = Share(rank.number, 2)
        rank.write(step, [("grad", name, share, [step + at / 1000 + rank.number]) for at, name in enumerate(listed)])


def by_pyarrow():
    """The rows of rank 0 that are asked for, as any Arrow library reads them."""
    rows = []
    try:
        for batch in pa.ipc.open_stream(next(FOLDER.glob("stats.*")).read_bytes()):
            rows += zip(*(batch[name].to_pylist() for name in ("step", "key", "moments")), strict=True)
    except (OSError, pa.ArrowInvalid):
        pass  # it is cut short
    return sorted((step, key[5:], moments[5]) for step, key, moments in rows if key[5:] in ASKED)


def by_name(run=None):
    tables = [(run or open_run("run")).stats("grad", name, ranks=0) for name in ASKED]
    return sorted((row["step"], row["name"], row["max"]) for table in tables for row in table.to_pylist())


@pytest.fixture
def repeats(monkeypatch):
    monkeypatch.setattr(index, "MAX_COPIED_BYTES", 1 << 15)
    write(rank := Rank(0, 2), STEPS)
    rank.end()
    return next(FOLDER.glob("repeats.*"))


def test_a_list_that_is_missing_cut_or_damaged_changes_no_answer(repeats):
    content, expected = repeats.read_bytes(), by_pyarrow()
    assert len(content) > 30 * 32 and by_name() == expected
    for at in range(0, len(content), 29):
        for damaged in (content[:at], content[:at] + bytes([content[at] ^ 1]) + content[at + 1 :], content[at:]):
            repeats.write_bytes(damaged)
            assert by_name() == expected
    repeats.unlink()
    assert by_name() == expected


@pytest.mark.parametrize("kept", [0.3, 0.6, 0.99])
def test_a_list_that_is_ahead_of_its_stream_adds_no_step(repeats, kept):
    path = next(FOLDER.glob("stats.*"))
    os.truncate(path, int(path.stat().st_size * kept))
    assert by_name() == by_pyarrow() != []


def test_a_reader_that_follows_a_job_agrees_with_a_new_one(monkeypatch):
    monkeypatch.setattr(index, "MAX_COPIED_BYTES", 1 << 15)
    write(rank := Rank(0, 2), STEPS[:1])
    run = open_run("run")
    for start, stop in [(1, 2), (2, 13), (13, 24), (24, None)]:
        write(rank, STEPS[start:stop])
        assert by_name(run) == by_pyarrow()
    assert run.stats(name="3", steps=range(22, 32))["step"].to_pylist() == list(range(22, 32))


def test_a_names_history_reads_little_more_than_its_rows(monkeypatch):
    write(rank := Rank(0, 2), range(26, 90), names=1000)
    rank.end()
    lengths, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda file, length, start: lengths.append(length) or pread(file, length, start))
    monkeypatch.setattr(batches, "_Mapped", None)  # whose reads would not be counted
    assert len(open_run("run").stats("grad", "500")) == 64
    assert len(lengths) < 64 + 16 and sum(lengths) < next(FOLDER.glob("stats.*")).stat().st_size / 50


@pytest.mark.parametrize("rows", [1, 7, 100])
def test_a_join_in_pieces_gives_the_same_rows(monkeypatch, rows):
    for rank in range(2):
        write(Rank(rank, 2), range(3), names=20)
    whole = open_run("run").stats(merged=True)
    monkeypatch.setattr(joining, "CACHED_ROWS", rows)
    assert open_run("run").stats(merged=True) == whole
    assert whole["mean"].to_pylist()[:20] == pytest.approx([0.5 + at / 1000 for at in range(20)])
