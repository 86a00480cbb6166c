"""Each stage's timeline, by formula: its part of one traced micro-batch, repeated in the order of the schedule.

The buffers are those that torch.distributed.pipelining keeps.
"""

from __future__ import annotations

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from monitor.memory.errors import EstimateError
from monitor.memory.plans import Plan
from monitor.memory.timeline import NEVER, Block, Moment, Timeline
from monitor.records import ROOT
from monitor.sizes import COMMUNICATION, GRADIENTS, TEMPORARIES, WEIGHTS
from monitor.wording import quoted


@dataclass(frozen=True)
class Weight:
    """A parameter, as a stage holds it."""

    #: More than one if it is tied.
    modules: Sequence[str]
    #: Under FSDP2: of it gathered, of its whole gradient, and of this rank's part of that.
    sharded_sizes: tuple[int, int, int] | None = None


@dataclass(frozen=True)
class Cuts:
    """Where the stages meet."""

    #: The first module of each stage after the first.
    modules: Sequence[str]
    #: The bytes that each of them is sent.
    sizes: Mapping[str, int]
    weights: Mapping[str, Weight]


def even_cuts(layers: Sequence[str], stages: int) -> list[str]:
    if len(layers) < stages:
        raise EstimateError(f"{len(layers)} layers cannot fill {stages} stages.")
    return [layers[-(-stage * len(layers) // stages)] for stage in range(1, stages)]


def stage_timelines(timeline: Timeline, plan: Plan, cuts: Cuts) -> list[Timeline]:
    passes = _Passes(timeline.moments, cuts.modules)
    blocks: dict[int, list[Block]] = defaultdict(list)
    for block in timeline.blocks:
        for stage in passes.stages_of(block, cuts.weights):
            blocks[stage].append(block)
    return [_Stage(stage, passes, plan, cuts).replay(blocks[stage]) for stage in range(plan.pipeline_parallel)]


class _Passes:
    """The ticks of each stage's forward and backward pass in the trace, and those of the update after them."""

    def __init__(self, moments: Sequence[Moment], cuts: Sequence[str]) -> None:
        self.moments = moments
        backward = [tick for tick, each in enumerate(moments) if each.phase in ("backward", "recompute")]
        if not backward:
            raise EstimateError("A pipeline needs a train_step that calls backward.")
        first, last = backward[0], backward[-1] + 1
        if any(each.phase == "forward" for each in moments[first:]):
            raise EstimateError(
                "In a pipeline, train_step should run one micro-batch. micro_batches gives their number."
            )
        self._entered: dict[str, int] = {}
        for tick, moment in enumerate(moments[:first]):
            for name in moment.path:
                self._entered.setdefault(name, tick)
        if idle := [name for name in cuts if name not in self._entered]:
            raise EstimateError(f"No stage can begin at {quoted(idle[0])}, as it does not run.")
        self._starts = [0, *(self._entered[name] for name in cuts)]
        if any(earlier >= later for earlier, later in pairwise(self._starts)):
            raise EstimateError("split_before should list its modules in the order in which they run.")
        self.forward = [range(*pair) for pair in pairwise([*self._starts, first])]
        # A stage's backward pass ends when the module that it begins with has been left for good.
        ends = [last]
        for name in cuts:
            ticks = (tick for tick in reversed(backward) if name in moments[tick].path)
            ends.append(1 + next(ticks, ends[-1] - 1))
        self.backward = [range(start, end) for end, start in pairwise([*ends, first])]
        self.update = range(last, len(moments))

    def stage_of(self, module: str) -> int:
        while module not in self._entered and "." in module:
            module = module.rpartition(".")[0]
        return bisect_right(self._starts, self._entered.get(module, 0)) - 1

    def stages_of(self, block: Block, weights: Mapping[str, Weight]) -> set[int]:
        if block.parameter in weights:
            return set(map(self.stage_of, weights[block.parameter].modules))
        found = {
            stage for ticks in (self.forward, self.backward) for stage, each in enumerate(ticks) if block.born in each
        }
        return found or {self.stage_of(block.module)}


class _Stage:
    def __init__(self, stage: int, passes: _Passes, plan: Plan, cuts: Cuts) -> None:
        self._stage, self._passes, self._plan, self._cuts = stage, passes, plan, cuts
        self._forward, self._backward = passes.forward[stage], passes.backward[stage]
        self._moments: list[Moment] = []
        #: What to add to a tick of the trace, by the pass and the micro-batch.
        self._shifts: dict[tuple[bool, int], int] = {}
        for is_forward, batch in self._actions():
            ticks = self._forward if is_forward else self._backward
            self._shifts[is_forward, batch] = len(self._moments) - ticks.start
            self._moments += [passes.moments[tick]._replace(micro_batch=batch) for tick in ticks]
        self._update_start = len(self._moments)
        self._moments += passes.moments[passes.update.start :]

    def replay(self, blocks: Sequence[Block]) -> Timeline:
        copies = [copy for block in blocks for copy in self._copies(block)]
        if self._plan.is_sharded:
            copies += self._gathered(max((each.size for each in blocks if each.category == COMMUNICATION), default=0))
        return Timeline([*copies, *self._messages()], self._moments)

    def _actions(self) -> Iterator[tuple[bool, int]]:
        """Whether each is a forward pass, and its micro-batch. Those that repeat another's memory are left out."""
        batches = self._plan.pipeline_batches
        ahead = batches if self._plan.schedule == "gpipe" else self._plan.pipeline_parallel - self._stage
        batches = min(batches, ahead + 2)
        yield from ((True, batch) for batch in range(min(ahead, batches)))
        for batch in range(batches):
            yield False, batch
            if batch + ahead < batches:
                yield True, batch + ahead

    def _copies(self, block: Block) -> Iterator[Block]:
        update, batches = self._passes.update, [batch for is_forward, batch in self._shifts if is_forward]
        is_fsdps = self._plan.is_sharded and block.category in (WEIGHTS, GRADIENTS, COMMUNICATION)
        if is_fsdps and (block.category != WEIGHTS or block.died != NEVER):
            return
        if block.born >= update.start:
            yield replace(block, born=self._in_update(block.born), died=self._in_update(block.died))
        elif block.born < 0:
            # The last step's gradients, until they are cleared.
            if block.died >= update.start:
                yield replace(block, died=self._in_update(block.died))
        elif block.category == GRADIENTS:
            # A tied weight's is made where the other stage has it.
            born = block.born if block.born in self._backward else self._backward.start
            yield replace(block, born=born + self._shifts[False, 0], died=self._in_update(block.died))
            for batch in batches[1:]:
                tick = born + self._shifts[False, batch]
                yield replace(block, born=tick, died=tick + 1, category=TEMPORARIES)
        elif block.born in self._forward or block.born in self._backward:
            for batch in batches:
                yield replace(block, born=self._in_pass(block.born, batch), died=self._end_of(block, batch))

    def _in_pass(self, tick: int, batch: int) -> int:
        return tick + self._shifts[tick in self._forward, batch]

    def _in_update(self, tick: int) -> int:
        return tick if tick == NEVER else max(tick - self._passes.update.start, 0) + self._update_start

    def _end_of(self, block: Block, batch: int) -> int:
        if block.died <= self._forward.stop:
            return block.died + self._shifts[True, batch]
        if self._backward.start < block.died <= self._backward.stop:
            return block.died + self._shifts[False, batch]
        return self._backward.stop + self._shifts[False, batch]

    def _messages(self) -> Iterator[Block]:
        """A buffer for every micro-batch's input, and one for the gradient of every output."""
        for name in self._cuts.modules[max(self._stage - 1, 0) : self._stage + 1]:
            yield Block(self._cuts.sizes[name] * self._plan.pipeline_batches, -1, ROOT, COMMUNICATION)

    def _gathered(self, buffer: int) -> Iterator[Block]:
        """FSDP2 keeps a stage's weights gathered, and its gradients whole, until the last micro-batch."""
        yield Block(buffer, self._update_start - 1, ROOT, COMMUNICATION, died=self._update_start)
        for name, weight in self._cuts.weights.items():
            if weight.sharded_sizes and self._stage in map(self._passes.stage_of, weight.modules):
                gathered, whole, own = weight.sharded_sizes
                module, end = weight.modules[0], self._update_start
                yield Block(gathered, 0, module, WEIGHTS, name, end)
                yield Block(whole, self._backward.start + self._shifts[False, 0], module, GRADIENTS, name, end)
                yield Block(own, end, module, GRADIENTS, name)
