"""A traced step on disk. docs/trace.md describes the columns."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import safetensors
from numpy.typing import NDArray

from monitor.stats import Moments, compute
from monitor.store.files import replacing
from monitor.store.layout import RunError
from monitor.store.survey import StoredAttempt
from monitor.wording import encodable, quoted

SCORES = "sensitivity", "error"
COUNTS, FIGURES = ("count", "nans", "infs"), ("zeros", "min", "max", "mean", "std", "norm", "rms")
TENSOR = pa.struct(
    {
        "name": pa.string(),
        "order": pa.int64(),
        "shape": pa.list_(pa.int64()),
        "dtype": pa.string(),
        "requires_grad": pa.bool_(),
        "checksum": pa.uint64(),
        "stored": pa.string(),
        **dict.fromkeys(COUNTS, pa.int64()),
        **dict.fromkeys(FIGURES, pa.float64()),
    }
)
SCHEMA = pa.schema(
    {
        **dict.fromkeys(["parent", "forward"], pa.int32()),
        **dict.fromkeys(["kind", "op", "module", "phase"], pa.string()),
        "recompute": pa.bool_(),
        **dict.fromkeys(["site", "source", "arguments"], pa.string()),
        **dict.fromkeys(["inputs", "outputs"], pa.list_(TENSOR)),
        **dict.fromkeys(SCORES, pa.float64()),
    }
)
_TRACE_FILE = re.compile(r"([0-9]{9,18})\.arrow")
_NUMPY_TYPES = {f"{kind}{bits}": f"<{kind.lower()}{bits // 8}" for kind in "FIU" for bits in (8, 16, 32, 64)}


def folder_of(attempt: Path) -> Path:
    return attempt / "trace"


def trace_path(attempt: Path, step: int) -> Path:
    return folder_of(attempt) / f"{step:09d}.arrow"


def values_path(attempt: Path, step: int, number: int) -> Path:
    return folder_of(attempt) / f"{step:09d}.{number}.safetensors"


def write_trace(
    attempt: Path,
    step: int,
    level: str,
    calls: Mapping[str, Sequence[Any]],
    tensors: Mapping[str, Sequence[Any]],
    owners: NDArray[np.int64],
    moments: Moments,
) -> None:
    """`tensors`, `owners` and `moments` are in order of time. Moments are NaN where none were taken."""
    calls, tensors = _storable(calls, SCHEMA), _storable(tensors, TENSOR)
    is_missing = np.isnan(moments.count)
    moments = Moments(np.where(is_missing[:, None], 0, moments.matrix))
    fields = {name: pa.array(compute(name, moments), mask=is_missing) for name in (*COUNTS, *FIGURES)}
    fields["order"] = pa.array(np.arange(len(owners)))
    fields |= {each.name: pa.array(tensors[each.name], each.type) for each in TENSOR if each.name not in fields}
    seen = pa.StructArray.from_arrays([fields[each.name] for each in TENSOR], fields=list(TENSOR))
    columns, is_output = dict(calls), np.array(tensors["is_output"], bool)
    for name, positions in (("inputs", np.flatnonzero(~is_output)), ("outputs", np.flatnonzero(is_output))):
        positions = positions[np.argsort(owners[positions], kind="stable")]
        offsets = np.searchsorted(owners[positions], np.arange(len(calls["op"]) + 1)).astype(np.int32)
        columns[name] = pa.ListArray.from_arrays(offsets, seen.take(positions))
    table = pa.table(columns, SCHEMA.with_metadata({"level": level}))
    with (
        replacing(trace_path(attempt, step)) as temporary,
        temporary.open("wb") as file,
        pa.ipc.new_file(file, table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer,
    ):
        writer.write_table(table)


def _storable(columns: Mapping[str, Sequence[Any]], fields: Iterable[pa.Field]) -> dict[str, Sequence[Any]]:
    texts = [each.name for each in fields if each.type == pa.string() and each.name in columns]
    return {**columns, **{name: [each and encodable(each) for each in columns[name]] for name in texts}}


def find_traces(attempts: Sequence[StoredAttempt]) -> dict[tuple[int, int], Path]:
    """The attempt's folder of each that still stands, by step and rank, in order."""
    found = {}
    for attempt in attempts:
        for path in folder_of(Path(attempt.folder)).glob("*.arrow"):
            if (match := _TRACE_FILE.fullmatch(path.name)) and int(match[1]) < attempt.superseded_from:
                found[int(match[1]), attempt.rank] = Path(attempt.folder)
    return dict(sorted(found.items()))


def read_table(attempt: Path, step: int) -> pa.Table:
    try:
        with trace_path(attempt, step).open("rb") as file:
            return pa.ipc.open_file(file).read_all().select(SCHEMA.names)
    except (OSError, KeyError, pa.ArrowException) as error:
        raise RunError(f"{quoted(trace_path(attempt, step))} cannot be read: {error}") from None


def read_values(attempt: Path, step: int, stored: str) -> NDArray[Any] | None:
    """bfloat16 comes as float32. None for a dtype that NumPy cannot hold."""
    number, _, key = stored.partition("/")
    path = values_path(attempt, step, int(number))
    try:
        entry = _entries(path, path.stat().st_mtime_ns)[key]
    except (OSError, KeyError, safetensors.SafetensorError) as error:
        raise RunError(f"{quoted(path)} cannot be read: {error}") from None
    if entry["dtype"] == "BF16":
        return (np.frombuffer(entry["data"], "<u2").astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])
    dtype = "?" if entry["dtype"] == "BOOL" else _NUMPY_TYPES.get(entry["dtype"])
    return None if dtype is None else np.frombuffer(entry["data"], dtype).reshape(entry["shape"])


@functools.lru_cache(maxsize=4)
def _entries(path: Path, modified: int) -> dict[str, Any]:
    """safetensors' NumPy reader refuses bfloat16."""
    return dict(safetensors.deserialize(path.read_bytes()))
