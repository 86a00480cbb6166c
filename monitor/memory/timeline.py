"""When each block of memory is held. Time is counted in ticks, one for each operation."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from monitor.records import ROOT

Phase = Literal["forward", "backward", "recompute", "optimizer", "outside"]
NEVER = sys.maxsize


class Moment(NamedTuple):
    """A point in a step."""

    #: `outside` is the script's own code, such as the loss or clipping.
    phase: Phase
    #: The running modules, outermost first.
    path: tuple[str, ...]
    op: str
    #: Only in a pipeline.
    micro_batch: int | None = None

    @property
    def module(self) -> str:
        return self.path[-1] if self.path else ROOT

    def __str__(self) -> str:
        where = {
            "forward": f"the forward pass of {self.module}",
            "backward": f"the backward pass of {self.module if self.path else 'the loss'}",
            "recompute": f"the recomputation of {self.module}",
            "optimizer": "the optimizer's step",
            "outside": "the step's own code, outside the model",
        }[self.phase]
        return f"{where}, at {self.op}" + ("" if self.micro_batch is None else f" of micro-batch {self.micro_batch}")


@dataclass(slots=True, eq=False)
class Block:
    """One tensor's memory, from the tick `born` up to but not at `died`."""

    size: int
    born: int
    module: str
    #: Empty until it is known.
    category: str = ""
    #: The parameter that it is, or is kept for.
    parameter: str = ""
    died: int = NEVER


@dataclass(frozen=True)
class Timeline:
    """One step. Blocks that it inherits are born before tick 0."""

    blocks: Sequence[Block]
    moments: Sequence[Moment]

    def totals(self, blocks: Iterable[Block] | None = None) -> NDArray[np.int64]:
        """The bytes held at each tick."""
        rows = [(each.born, each.died, each.size) for each in (self.blocks if blocks is None else blocks)]
        table, ticks = np.array(rows, np.int64).reshape(-1, 3), len(self.moments)
        changes = np.zeros(ticks + 1, np.int64)
        np.add.at(changes, table[:, 0].clip(0, ticks), table[:, 2])
        np.subtract.at(changes, table[:, 1].clip(0, ticks), table[:, 2])
        return changes.cumsum()[:-1]

    def held_at(self, tick: int) -> Counter[tuple[str, str]]:
        """By category and module."""
        held: Counter[tuple[str, str]] = Counter()
        for block in self.blocks:
            if block.born <= tick < block.died and block.size:
                held[block.category, block.module] += block.size
        return held
