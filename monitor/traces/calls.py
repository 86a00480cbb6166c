"""A stored trace as objects."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from monitor.traces import files


@dataclass(eq=False, slots=True)
class Seen:
    """A tensor, at one moment. The checksum and statistics are None where it was not read."""

    call: Call
    is_output: bool
    name: str
    order: int
    shape: list[int]
    dtype: str
    requires_grad: bool
    checksum: int | None
    stored: str | None
    count: int | None
    nans: int
    infs: int
    zeros: float
    min: float
    max: float
    mean: float
    std: float
    norm: float
    rms: float

    @property
    def label(self) -> str:
        side = "output" if self.is_output else "input"
        if self.call.forward is not None:
            side = "the gradient of input" if self.is_output else "the gradient of output"
        return f"{side} {self.name}"

    @property
    def outline(self) -> str:
        """The figures that no order or shape changes. As text, in which NaN equals NaN."""
        return repr((self.count, self.nans, self.infs, self.zeros, self.min, self.max))

    def has_values_of(self, other: Seen) -> bool:
        """In any order and shape, as after a view."""
        if not self.count or self.count != other.count:
            return False
        return self.checksum == other.checksum or self.outline == other.outline


@dataclass(eq=False, slots=True)
class Call:
    index: int
    parent: Call | None
    #: In backward: the call whose gradients these are. None for an operator that backward itself runs.
    forward: Call | None
    kind: str
    op: str
    module: str
    phase: str
    recompute: bool
    site: str
    source: str
    arguments: str
    sensitivity: float | None
    error: float | None
    inputs: list[Seen] = field(default_factory=list)
    outputs: list[Seen] = field(default_factory=list)
    children: list[Call] = field(default_factory=list)

    @property
    def instability(self) -> float:
        return max(self.sensitivity or 0.0, self.error or 0.0)

    def __str__(self) -> str:
        """Such as `the backward of torch.sqrt`."""
        what = f"the {self.op} module" if self.kind == "module" else self.op
        if self.forward is None and self.parent is not None and self.parent.forward is not None:
            return f"{what} in {self.parent}"
        return what if self.forward is None else f"the backward of {what}"


class Trace:
    """One step of one rank."""

    def __init__(self, attempt: Path, step: int, rank: int) -> None:
        self.step, self.rank, self._attempt = step, rank, attempt
        table = files.read_table(attempt, step)
        self.level: str = table.schema.metadata[b"level"].decode()
        self.calls: list[Call] = []
        for index, row in enumerate(table.to_pylist()):
            inputs, outputs, *links = map(row.pop, ["inputs", "outputs", "parent", "forward"])
            parent, forward = (None if link is None else self.calls[link] for link in links)
            call = Call(index, parent, forward, **row)
            call.inputs, call.outputs = (
                [Seen(call, False, **each) for each in inputs],
                [Seen(call, True, **each) for each in outputs],
            )
            if call.parent is not None:
                call.parent.children.append(call)
            self.calls.append(call)

    def tensors(self) -> list[Seen]:
        """In the order in which they were seen."""
        return sorted((each for call in self.calls for each in call.inputs + call.outputs), key=lambda each: each.order)

    def values(self, seen: Seen) -> NDArray[Any] | None:
        return None if seen.stored is None else files.read_values(self._attempt, self.step, seen.stored)
