"""The names and schemas of a run folder. docs/store.md describes the format."""

from __future__ import annotations

import json
import re
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from monitor.notes import quoted
from monitor.stats import COLUMNS

FORMAT_VERSION = 1
MANIFEST = "trainermon.json"
ATTEMPT_FILE = "attempt.json"
SEGMENT_STEPS = 5000

_TEXT = pa.dictionary(pa.int32(), pa.string())
SCHEMAS = {
    # A batch is one step. A key is "kind/name". Uncompressed, with a row's moments side by side, so that
    # a reader maps the file and touches one page for one name.
    "stats": pa.schema([("step", pa.int64()), ("key", _TEXT), ("moments", pa.list_(pa.float64(), len(COLUMNS)))]),
    "scalars": pa.schema([("step", pa.int64()), ("name", _TEXT), ("value", pa.float64())]),
    "notes": pa.schema([("step", pa.int64()), ("message", _TEXT)]),
}

_SEGMENT = re.compile(r"([a-z]+)\.(\d+)-(\d+)\.(\d+)\.arrows")


class RunError(ValueError):
    """A folder cannot be read or written as a run."""


@dataclass(frozen=True, order=True)
class Segment:
    """One Arrow stream. A step range has several parts if a write failed or steps came out of order."""

    table: str
    first_step: int
    last_step: int
    part: int

    @classmethod
    def around(cls, table: str, step: int, part: int) -> Segment:
        first = step - step % SEGMENT_STEPS
        return cls(table, first, first + SEGMENT_STEPS - 1, part)

    @classmethod
    def parse(cls, file_name: str) -> Segment | None:
        match = _SEGMENT.fullmatch(file_name)
        return cls(match[1], *map(int, match.groups()[1:])) if match else None

    @property
    def file_name(self) -> str:
        return f"{self.table}.{self.first_step:09d}-{self.last_step:09d}.{self.part}.arrows"


def rank_folder(run: Path, rank: int) -> Path:
    """Also the rank's TensorBoard run."""
    return run / f"rank{rank}"


def attempt_folder(run: Path, rank: int, number: int) -> Path:
    return rank_folder(run, rank) / f"attempt{number}"


def numbered_folders(parent: Path, prefix: str) -> dict[int, Path]:
    """`rank0`, `rank1` and so on, in order."""
    matches = [re.fullmatch(rf"{prefix}(0|[1-9][0-9]*)", path.name) for path in parent.glob(f"{prefix}*/")]
    return dict(sorted((int(match[1]), parent / match[0]) for match in matches if match))


def check_manifest(run: Path) -> None:
    try:
        version = json.loads((run / MANIFEST).read_bytes())["format_version"]
    except (ValueError, KeyError, TypeError):
        version = None
    if not isinstance(version, int):
        raise RunError(f'{quoted(run / MANIFEST)} is damaged. It should hold {{"format_version": {FORMAT_VERSION}}}.')
    if version > FORMAT_VERSION:
        raise RunError(
            f"{quoted(run)} has format version {version}, and this TrainerMon knows up to {FORMAT_VERSION}. "
            "Upgrade trainermon."
        )
