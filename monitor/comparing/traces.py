"""The first difference between two traces of one step, and the call that is to blame for it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from monitor.comparing import tolerance
from monitor.comparing.findings import Comparison, FirstDifference
from monitor.comparing.pairs import Alignment, Pair
from monitor.stats import Column
from monitor.traces.calls import Call, Seen, Trace
from monitor.traces.printing import layout_of
from monitor.wording import optional


class TraceComparison:
    """Of one rank of each run or, with no `rank`, of all together."""

    def __init__(
        self, a: Sequence[Trace], b: Sequence[Trace], rank: int | None, is_scaled_alike: bool, result: Comparison
    ) -> None:
        self._traces, self._rank, self._limit = (a[0], b[0]), rank, result.tolerance.relative
        self._factors, self._is_traced_alike = result.gradient_factors, result.is_traced_alike
        self._is_scaled_alike = is_scaled_alike
        self._alignment = Alignment(a, b, is_joined=rank is None)
        result.compared += len(self._alignment.pairs)
        for listed, calls in zip(result.unmatched_calls, self._alignment.unmatched, strict=True):
            listed += [each for each in calls if each.phase == "forward"]

    def first(self) -> FirstDifference | None:
        pairs = self._alignment.pairs
        has_values = any(pair.figures for pair in pairs)
        for pair, gap in zip(pairs, self._gaps(), strict=True):
            # Views of other shapes may lead to the same values. With no values, the structure is all that can differ.
            if (pair.figures or not has_values) and self._differs(pair, gap) and not self._is_harmless(pair):
                return self._blame(pair, gap)
        if not has_values and self._is_traced_alike:
            extra = [(calls[0], side) for side, calls in zip("AB", self._alignment.unmatched, strict=True) if calls]
            if extra:
                return self._of_extra_call(*min(extra, key=lambda each: each[0].index))
        return None

    def _gaps(self) -> Column:
        pairs, found = self._alignment.pairs, np.zeros(len(self._alignment.pairs))
        if not (read := [(i, pair.a, pair.figures) for i, pair in enumerate(pairs) if pair.figures]):
            return found
        positions, seen = [each[0] for each in read], [each[1] for each in read]
        a, b = (np.array([each[2][side] for each in read]) for side in (0, 1))
        groups = np.array([each.name if each.call.kind == "update" else each.call.phase for each in seen])
        typical = tolerance.typical_sizes(a, groups) if self._limit else np.zeros(len(a))
        gaps = tolerance.lenient_gaps(a, b, typical, groups == "backward", self._factors)
        is_noise = (groups == "grad") & (np.maximum(a[:, -1], b[:, -1]) < self._limit * typical)
        noisy = {each.call for each, is_so in zip(seen, is_noise, strict=True) if is_so}
        updates = (each.call for each in seen if self._limit and each.call.kind == "update")
        noisy.update(each for each in updates if tolerance.FUSED_BIAS.search(each.arguments))
        found[positions] = np.where([each.call in noisy for each in seen] & np.isfinite(gaps), 0, gaps)
        return found

    def _differs(self, pair: Pair, gap: float) -> bool:
        a, b = pair.a, pair.b
        if self._rank is None:
            return gap > self._limit
        if a.shape != b.shape:
            return True
        if self._limit:
            return gap > self._limit or (self._distance(pair) or 0) > self._limit
        # A checksum is of a gradient with its loss scale, and the statistics are without.
        has_checksums = None not in (a.checksum, b.checksum) and (self._is_scaled_alike or a.call.phase != "backward")
        return a.dtype != b.dtype or (a.checksum != b.checksum if has_checksums else gap > 0)

    def _is_harmless(self, pair: Pair) -> bool:
        """A mask may be of truths or of numbers, and casts change where autograd adds up its terms."""
        is_partial_sum = pair.a.call.phase == "backward" and pair.a.call.op in ("aten.add", "aten.add_")
        return _is_mask(pair) or (is_partial_sum and bool(self._limit))

    def _distance(self, pair: Pair) -> float | None:
        """Element by element, where both runs have kept the values."""
        if self._rank is not None and pair.a.shape == pair.b.shape and pair.a.checksum != pair.b.checksum:
            a, b = self._traces[0].values(pair.a), self._traces[1].values(pair.b)
            if a is not None and b is not None:
                # Kept gradients still carry the loss scale, and their norms do not.
                a, b = (np.nan_to_num(each.astype(np.float64), posinf=0, neginf=0) for each in (a, b))
                a, b = (each * seen.norm / (np.linalg.norm(each) or 1) for each, seen in ((a, pair.a), (b, pair.b)))
                return float(np.linalg.norm(a - b) / (max(pair.a.norm, pair.b.norm) or 1))
        return None

    def _blame(self, pair: Pair, gap: float) -> FirstDifference:
        a, b, size = pair.a, pair.b, self._distance(pair) or float(gap)
        evidence = [f"{side}: {layout_of(seen)}" for side, seen in zip("AB", (a, b), strict=True)]
        if pair.figures:
            evidence = [
                f"{line}, {tolerance.in_words(each)}" for line, each in zip(evidence, pair.figures, strict=True)
            ]
        # Sums in another order round differently, in float64.
        is_reordered = size < 1e-12 and a.has_values_of(b) and (a.shape, a.dtype) == (b.shape, b.dtype)
        is_reordered &= not size or a.dtype != "float64"
        is_update = a.call.kind == "update"
        how = ", in the order of its values" if is_reordered and not is_update else tolerance.by_how_much(size)
        if not a.is_output or a.call.children or b.call.children:
            for side, seen in (("B", b), ("A", a)):
                # Under other filters, the other run may make the call too, and not trace it.
                maker = self._is_traced_alike and _extra_maker(seen, self._alignment.unmatched[side == "B"])
                if maker and not _is_renamed(maker, self._alignment.unmatched[side == "A"]):
                    found = self._of_extra_call(maker, side, f", and {a.label} of {a.call} then differs{how}")
                    return replace(found, size=size, evidence=(*found.evidence, *evidence))
            if views := self._changed_view(pair):
                return self._found(
                    *views,
                    f"{views[0]} is given other arguments, and {a.label} of {a.call} then differs.",
                    False,
                    size,
                    evidence,
                )
        if not a.is_output:
            return self._found(a.call, b.call, f"{a.label} of {a.call} already differs{how}.", True, size, evidence)
        # An input that was not read may have differed.
        is_known = all(each.count is not None for each in a.call.inputs + b.call.inputs)
        alike = "agree" if self._limit else "are the same"
        caveat = ", but its state is not traced" if is_update else ""
        inputs = f" Its inputs {alike}{caveat}." if is_known else ""
        if mask := next((each for each in self._alignment.pairs if each.a.call is a.call and _is_mask(each)), None):
            inputs, is_known = f" Its {mask.a.label} is {mask.a.dtype} in A and {mask.b.dtype} in B.", False
        message = f"{a.label} of {a.call} differs{how}.{inputs}"
        return self._found(a.call, b.call, message, False if is_known else None, size, evidence)

    def _changed_view(self, pair: Pair) -> tuple[Call, Call] | None:
        """Views are not read, so the call after one is the first to see what it did."""
        read = (each.a.order for each in self._alignment.pairs if each.figures and each.a.is_output)
        since = max((order for order in read if order < pair.a.order), default=-1)
        views = [
            (a, b)
            for a, b in self._alignment.calls
            if a.arguments != b.arguments and a.outputs and since < a.outputs[0].order < pair.a.order
        ]
        return min(views, key=lambda each: each[0].index) if views and self._rank is not None else None

    def _of_extra_call(self, call: Call, side: str, consequence: str = "") -> FirstDifference:
        return self._found(call, call, f"only {side} calls {call}{consequence}.", False, None, [])

    def _found(
        self, a: Call, b: Call, message: str, inputs_differ: bool | None, size: float | None, evidence: list[str]
    ) -> FirstDifference:
        lines = [f"at {call.site}{optional(': ', call.source)}" for call in (a, b) if call.site]
        if len(set(lines)) > 1:
            lines = [f"A {lines[0]}", f"B {lines[1]}"]
        if a.arguments != b.arguments:
            lines += [f"A: {a.op}({a.arguments})", f"B: {b.op}({b.arguments})"]
        elif a.kind == "update":
            lines += [f"for the parameter {a.arguments}"]
        op, lines = None if a.kind == "module" else b.op, [*dict.fromkeys(lines), *evidence]
        step = self._traces[0].step
        return FirstDifference(
            step, self._rank, a.phase, a.module, message, op, b.site or None, inputs_differ, size, tuple(lines)
        )


def _is_mask(pair: Pair) -> bool:
    """A module's input that is boolean in only one run."""
    return (
        pair.a.call.kind == "module" and not pair.a.is_output and (pair.a.dtype == "bool") != (pair.b.dtype == "bool")
    )


def _is_renamed(call: Call, unmatched: Sequence[Call]) -> bool:
    """Whether the other run makes the call too, in a module that has no counterpart by name."""
    return any(
        (each.op, each.source, each.phase) == (call.op, call.source, call.phase) and each.module != call.module
        for each in unmatched
    )


def _extra_maker(seen: Seen, unmatched: Sequence[Call]) -> Call | None:
    """The first of a chain of calls that the other run lacks, that leads to this tensor and changes it."""
    maker, wanted = None, [seen]
    for call in reversed(unmatched):
        made = [out for out in call.outputs for each in wanted if out.order < each.order and out.has_values_of(each)]
        if made and not call.children:
            wanted = call.inputs
            if all(each.checksum != made[0].checksum for each in call.inputs):
                maker = call
    return maker
