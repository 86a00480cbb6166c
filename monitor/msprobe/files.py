"""msprobe's files, written from a step's frame on the writer thread."""

from __future__ import annotations

import csv
import math
import re
import secrets
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np
import torch.distributed as dist

from monitor.config import Config
from monitor.config.msprobe import OPS, MsprobeOptions
from monitor.launch import DEFAULT_PARENT
from monitor.loop.ranks import has_process_group, rank_and_size
from monitor.msprobe.anomalies import Anomalies
from monitor.paths import expanded
from monitor.records import Frame
from monitor.stats import Moments, compute
from monitor.store.files import replacing, write_json
from monitor.tags import SKIPPED

#: The kind of the rows that only these files want.
KIND = "msprobe"
#: For each table of v1: its section and scope in v2.
IN_V2 = {
    "actv": ("module", "forward"),
    "actv_grad": ("module", "backward"),
    "grad_unreduced": ("weight_grad", "unreduced"),
    "grad_reduced": ("weight_grad", "reduced"),
    "exp_avg": ("optimizer", "exp_avg"),
    "exp_avg_sq": ("optimizer", "exp_avg_sq"),
    "param_origin": ("param", "param_origin"),
    "param_updated": ("param", "param_updated"),
    "other": ("cc", "comm"),
}


class Entry(NamedTuple):
    """A line of a table, without its numbers."""

    table: str
    chunk: int
    name: str
    micro_step: int | None = None
    shape: tuple[int, ...] | None = None
    dtype: str = ""
    #: For a feature, which is one number: its column.
    column: str = ""


Line = tuple[Entry, dict[str, float]]


@dataclass
class Job:
    """What outlasts a change of config."""

    pipeline_group: Any = None
    is_tensor_duplicate: bool = False
    is_data_duplicate: bool = False
    started: str = field(default_factory=lambda: time.strftime("%b%d_%H-%M-%S"))
    token: str = field(default_factory=lambda: secrets.token_hex(4))
    anomalies: Anomalies = field(default_factory=Anomalies)
    has_written_structure: bool = False

    def place(self) -> tuple[int, int, list[int]]:
        """The rank, its pipeline stage, and the ranks of its pipeline."""
        rank = rank_and_size()[0]
        mates = dist.get_process_group_ranks(self.pipeline_group or dist.group.WORLD) if has_process_group() else [rank]
        return rank, mates.index(rank), mates


class Files:
    def __init__(self, config: Config, options: MsprobeOptions, job: Job) -> None:
        self._options, self._job, self._start_step = options, job, config.start_step
        default = DEFAULT_PARENT if options.monitors is None else ""
        self.folder = expanded(config.output_dir or default).absolute()

    def write_structure(self, rank: int, structure: Mapping[str, Any]) -> Path:
        return _write_json(self.folder / "module_struct" / f"rank{rank}" / "module_struct.json", structure)

    def write(self, frame: Frame, entries: Mapping[int, Entry], place: tuple[int, int, list[int]]) -> Frame:
        """Returns the frame with the signals of any anomalies."""
        lines = [*_lines_of(frame, entries), *self._collectives_of(frame, place[0])]
        options, signals = self._options, {}
        if options.alert.rules:
            ops = [op for op in options.ops if op in OPS]
            # A loss scaler overflows by design, and msprobe never sees the gradients of a step that it skips.
            judged = [each for each in lines if each[0].table == "actv"] if frame.scalars.get(SKIPPED) else lines
            signals = self._job.anomalies.check(options.alert, frame.step, judged, ops, place)
            if options.alert.dump and (dump := self._job.anomalies.take_if_changed()) is not None:
                _write_json(self.folder / "anomaly_detected" / f"rank{place[0]}" / "anomaly.json", dump)
        tables: dict[Path, list[dict[str, object]]] = defaultdict(list)
        for line in lines if options.format == "csv" else ():
            path, cells = (self._in_v1 if options.monitors is None else self._in_v2)(frame.step, place[0], *line)
            tables[path].append(cells)
        for path, rows in tables.items():
            _append(path, rows)
        return replace(frame, signals={**frame.signals, **signals})

    def _in_v1(self, step: int, rank: int, entry: Entry, values: dict[str, float]) -> tuple[Path, dict[str, object]]:
        options, job = self._options, self._job
        cells: dict[str, object] = {"vpp_stage": entry.chunk, "name": _as_text(entry.name), "step": step}
        if entry.micro_step is not None:
            cells["micro_step"] = entry.micro_step
        columns = list(values) if entry.column else [op for op in options.ops if op in OPS] or ["norm"]
        cells |= {column: round(values[column], options.ndigits) for column in columns}
        if not entry.column:
            cells |= {"shape": math.nan if entry.shape is None else list(entry.shape), "dtype": entry.dtype or math.nan}
        folder = self.folder / f"{job.started}-rank{rank}-{job.token}"
        return folder / f"{entry.table}_{self._steps_of_file(step, 0)}.csv", cells

    def _in_v2(self, step: int, rank: int, entry: Entry, values: dict[str, float]) -> tuple[Path, dict[str, object]]:
        name, scope = IN_V2[entry.table]
        section = self._options.monitor(name)
        cells: dict[str, object] = {"vpp_stage": "" if name == "cc" else entry.chunk, "step": step}
        cells |= {"module_name": _as_text(entry.name), "scope": scope}
        if name == "weight_grad":
            cells["micro_step"] = entry.micro_step
        cells |= {op: values[op] for op in (section.ops if section else ()) if op in OPS}
        return self.folder / f"rank_{rank}" / f"{name}_step{self._steps_of_file(step, self._start_step)}.csv", cells

    def _steps_of_file(self, step: int, origin: int) -> str:
        first = step - (step - origin) % (count := self._options.step_count_per_record)
        return f"{first}-{first + count - 1}"

    def _collectives_of(self, frame: Frame, rank: int) -> list[Line]:
        """msprobe has one line for each op and tensor, whatever the call site."""
        options, section = self._options, self._options.monitor("cc")
        is_wanted = rank in (section.module_ranks or [rank]) if section else options.cc_distribution.enable
        frame = frame.with_rows(frame.kinds == "comm")
        if not (is_wanted and len(frame.key_ids)):
            return []
        middle = "/" if options.monitors is None else f"/rank{rank}/"
        names = [key.name.partition("/")[0] + middle + key.name.rpartition("/")[2] for key in frame.keys]
        distinct, numbers = np.unique(names, return_inverse=True)
        merged_numbers, moments = frame.moments.merged_by(numbers)
        entries = [Entry("other", 0, str(distinct[number])) for number in merged_numbers]
        return list(zip(entries, _values_of(moments), strict=True))


def _lines_of(frame: Frame, entries: Mapping[int, Entry]) -> Iterable[Line]:
    lines: dict[tuple[object, ...], Line] = {}
    for key_id, values in zip(frame.key_ids.tolist(), _values_of(frame.moments), strict=True):
        if (entry := entries.get(key_id)) is not None:
            cells = {entry.column: values["mean"]} if entry.column else values
            lines.setdefault(entry[:4], (entry, {}))[1].update(cells)
    return lines.values()


def _values_of(moments: Moments) -> list[dict[str, float]]:
    """As in msprobe, one NaN makes each statistic NaN, and one Inf makes the norm Inf."""
    columns = {op: compute(op, moments) for op in OPS[:-1]}
    columns["norm"] = np.where(moments.infs > 0, np.inf, columns["norm"])
    columns |= {op: np.where(moments.nans > 0, np.nan, columns[op]) for op in OPS[:4]}
    columns["id"] = np.where(moments.count == 1, columns["mean"], np.nan)
    return [
        dict(zip(columns, row, strict=True)) for row in zip(*(each.tolist() for each in columns.values()), strict=True)
    ]


def _as_text(name: str) -> str:
    """A spreadsheet runs a cell that starts with one of these."""
    return re.sub(r"^(?=[=+\-@\t\r])", "'", name)


def _append(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    path.parent.mkdir(mode=0o750, parents=True, exist_ok=True)
    with path.open("a+", encoding="utf-8", newline="") as file:
        file.seek(0)
        earlier = csv.DictReader(file)
        header = earlier.fieldnames or []
        columns = list(dict.fromkeys([*header, *(column for row in rows for column in row)]))
        if header and columns != header:
            # `ops` has been changed since the file was begun.
            with replacing(path) as temporary, temporary.open("w", encoding="utf-8", newline="") as wider:
                _write_rows(wider, columns, chain(earlier, rows), has_header=True)
        else:
            _write_rows(file, columns, rows, has_header=not header)


def _write_rows(file: TextIO, columns: list[str], rows: Iterable[Mapping[str, object]], has_header: bool) -> None:
    writer = csv.DictWriter(file, columns, extrasaction="ignore", lineterminator="\n")
    if has_header:
        writer.writeheader()
    writer.writerows(rows)


def _write_json(path: Path, content: Mapping[str, Any]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    write_json(path, content)
    return path
