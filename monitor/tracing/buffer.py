"""The records of one traced step, and the measurements of their tensors."""

from __future__ import annotations

import linecache
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from monitor import torch_private
from monitor.code_sites import site_text
from monitor.config.trace import TraceOptions
from monitor.kernels import Block, Kernels, Transfer, Unmeasurable, Value, checksum
from monitor.kernels.forks import kept_in_children
from monitor.kernels.unpacking import plain_pieces
from monitor.notes import Notes
from monitor.recording.measurements import InTransit
from monitor.stats import COLUMNS, Moments
from monitor.stats.moments import ROW_BYTES
from monitor.traces import files
from monitor.tracing.arguments import MAX_CHARACTERS, Named
from monitor.tracing.callers import Site
from monitor.tracing.values import Budget, Copies

#: Of one step. Each takes about 1 KB until it is written.
MAX_RECORDS = 500_000


@dataclass(eq=False, slots=True)
class Record:
    kind: str
    op: str
    module: str
    parent: Record | None
    site: Site | None
    phase: str
    recompute: bool = False
    arguments: str = ""
    has_children: bool = False
    #: In backward: the call whose gradients these are.
    forward: Record | None = None
    #: The backward pass that last reached this call, and its record there.
    backward: tuple[int, Record] | None = None


@dataclass(eq=False, slots=True)
class _Seen:
    record: Record
    is_output: bool
    name: str
    shape: Sequence[int]
    dtype: torch.dtype
    requires_grad: bool
    block: Block | None = None
    checksum: int | Tensor | None = None
    stored: str | None = None


class TraceBuffer:
    def __init__(self, options: TraceOptions, kernels: Kernels, budget: Budget, notes: Notes) -> None:
        self.records: list[Record] = []
        self._level, self._kernels, self._notes = options.level, kernels, notes
        self._has_values = options.mode != "structure"
        self._copies = Copies(budget, options.max_bytes, notes) if options.mode == "tensors" else None
        self._seen: list[_Seen] = []
        self._scores: list[tuple[Record, str, Tensor]] = []
        self._unwritten: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def add(self, record: Record) -> Record | None:
        if len(self.records) >= MAX_RECORDS:
            self._notes.say(
                f"a traced step has more than {MAX_RECORDS:,} calls, and the rest are left out. Narrow trace.targets, "
                "or choose a coarser trace.level."
            )
            return None
        if record.parent is not None:
            record.parent.has_children = True
        self.records.append(record)
        return record

    def see(
        self, record: Record, is_output: bool, tensors: Named, reads: bool = True, scale: Value = 1.0
    ) -> list[_Seen]:
        """Call with function modes off. Statistics are of the tensor over `scale`."""
        found = []
        for name, tensor in tensors:
            is_plain = type(tensor) is Tensor
            if not is_plain and torch.nn.parameter.is_lazy(tensor):
                continue
            local = tensor if is_plain else torch_private.local_values(tensor)
            shape = () if local.is_nested else local.shape
            seen = _Seen(record, is_output, name, shape, tensor.dtype, tensor.requires_grad)
            if reads and self._has_values:
                self._read(seen, local, scale)
            found.append(seen)
        self._seen += found
        return found

    def see_again(self, record: Record, seen: list[_Seen]) -> None:
        self._seen += [
            _Seen(record, s.is_output, s.name, s.shape, s.dtype, s.requires_grad, s.block, s.checksum, s.stored)
            for s in seen
        ]

    def score(self, record: Record, column: str, value: Tensor) -> None:
        self._scores.append((record, column, value))

    def mark_unwritten(self, tensors: Named) -> None:
        self._unwritten.update(each.untyped_storage() for _, each in tensors if each.layout is torch.strided)

    def mark_written(self, tensors: Named) -> None:
        for _, tensor in tensors if self._unwritten else ():
            if self.is_unwritten(tensor) and tensor.nbytes >= tensor.untyped_storage().nbytes():
                self._unwritten.discard(tensor.untyped_storage())

    @property
    def has_unwritten(self) -> bool:
        return bool(self._unwritten)

    def is_unwritten(self, tensor: Tensor) -> bool:
        """Whether some of it may hold leftovers, which differ between any two runs and can look like NaN."""
        return tensor.layout is torch.strided and tensor.untyped_storage() in self._unwritten

    @property
    def tensors_seen(self) -> int:
        return len(self._seen)

    def send(self, step: int) -> FinishedTrace:
        """Starts the copies from devices."""
        return FinishedTrace(step, self._level, self.records, self._seen, self._scores, self._copies)

    def clear(self) -> None:
        """Hooks keep the buffer alive for as long as the script keeps the step's graph."""
        self.records, self._seen, self._scores, self._copies = [], [], [], None

    def _read(self, seen: _Seen, tensor: Tensor, scale: Value) -> None:
        seen.block = self._kernels.measure_plain(tensor, scale)
        if seen.block is not None:
            seen.checksum = checksum.of_plain(tensor)
        else:
            with torch_private.unobserved():
                try:
                    pieces = plain_pieces(tensor)
                except Unmeasurable:
                    return
                seen.block = self._kernels.measure(tensor, scale) if pieces else None
                if len(pieces) != 1:
                    return
                tensor = pieces[0]
                in_c = checksum.in_c(tensor) if self._kernels.is_native else None
                seen.checksum = checksum.on_device(tensor) if in_c is None else in_c
        if self._copies is not None:
            seen.stored = self._copies.keep(tensor, seen.checksum if isinstance(seen.checksum, int) else None)


class FinishedTrace:
    """Called on the writer thread, with the attempt's folder."""

    def __init__(
        self,
        step: int,
        level: str,
        records: list[Record],
        seen: list[_Seen],
        scores: list[tuple[Record, str, Tensor]],
        copies: Copies | None,
    ) -> None:
        self.records = records
        kept_in_children(self)
        self._step, self._level, self._seen, self._copies = step, level, seen, copies
        # Those of one row from the C kernel go as one block, as a pair of lists for each would wake the collector.
        plain = {
            i: each.block for i, each in enumerate(seen) if type(each.block) is bytes and len(each.block) == ROW_BYTES
        }
        blocks: list[tuple[Sequence[int], Block]] = [(list(plain), b"".join(plain.values()))]
        for order, each in enumerate(seen):
            if order not in plain and (block := each.block) is not None:
                blocks.append(([order] * (len(block) // ROW_BYTES if type(block) is bytes else len(block)), block))
        self._scored = [(record, column) for record, column, _ in scores]
        self._rows = InTransit(blocks, [(str(i), score[2], False) for i, score in enumerate(scores)], [])
        self._summed_on_devices = [each for each in seen if isinstance(each.checksum, Tensor)]
        self._checksums = Transfer([each.checksum for each in seen if isinstance(each.checksum, Tensor)])

    def __call__(self, attempt: Path) -> None:
        measured = self._rows.wait()
        for each, (low, high) in zip(self._summed_on_devices, self._checksums.wait(), strict=True):
            each.checksum = int(high) << 32 | int(low)
        matrix = np.full((len(self._seen), len(COLUMNS)), np.nan)
        matrix[measured.key_ids] = measured.moments.matrix
        indices = {id(record): index for index, record in enumerate(self.records)}
        calls = _columns(self.records, "kind", "op", "module", "phase", "recompute", "arguments")
        for link in ("parent", "forward"):
            calls[link] = [indices.get(id(getattr(record, link))) for record in self.records]
        # Hashing a code object reads all of it, so it goes by its id.
        keys = [record.site and (id(record.site[0]), record.site[1]) for record in self.records]
        words = {key: _site_in_words(record.site) for key, record in dict(zip(keys, self.records, strict=True)).items()}
        sites = [words[key] for key in keys]
        calls["site"], calls["source"] = [each[0] for each in sites], [each[1] for each in sites]
        for column in files.SCORES:
            calls[column] = [None] * len(self.records)
        for position, (record, column) in enumerate(self._scored):
            calls[column][indices[id(record)]] = measured.values[str(position)]
        tensors = _columns(self._seen, "is_output", "name", "shape", "requires_grad", "checksum", "stored")
        tensors["dtype"] = [_DTYPE_NAMES[each.dtype] for each in self._seen]
        owners = np.array([indices[id(each.record)] for each in self._seen], np.int64)
        files.folder_of(attempt).mkdir(exist_ok=True)
        if self._copies is not None:
            self._copies.write(attempt, self._step)
        files.write_trace(attempt, self._step, self._level, calls, tensors, owners, Moments(matrix))


_DTYPE_NAMES = {each: str(each).removeprefix("torch.") for each in vars(torch).values() if type(each) is torch.dtype}


def _columns(items: Sequence[Any], *names: str) -> dict[str, list[Any]]:
    return {name: list(map(attrgetter(name), items)) for name in names}


def _site_in_words(site: Site | None) -> tuple[str, str]:
    """`path[line] function`, as a collective's site reads, and the line's text."""
    if site is None:
        return "", ""
    code, line = site
    return site_text(code, line), linecache.getline(code.co_filename, line or 0).strip()[:MAX_CHARACTERS]
