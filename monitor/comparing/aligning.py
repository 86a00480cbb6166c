"""Pairs the calls of two traces of one step."""

from __future__ import annotations

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from difflib import SequenceMatcher

from monitor.traces.calls import Call, Trace

#: The most pairs that `SequenceMatcher` is given. Beyond that, calls are paired by their count.
MAX_PAIRS = 4_000_000
Token = Callable[[Call], Hashable]


def _operation(call: Call) -> str:
    """`torch.add`, `Tensor.add` and `Tensor.add_` are one."""
    return call.op.rpartition(".")[2].strip("_")


def _name(call: Call) -> Hashable:
    """A module is its name, whatever its class."""
    if call.kind in ("module", "update"):
        return call.kind, call.arguments
    return _operation(call), call.forward is None


#: From the surest sign that two calls are the same to the weakest. Each is tried on what the earlier ones have left.
#: A name alone is enough only where all of a stretch agrees: two ways to compute attention both have a `mul`.
_TOKENS: tuple[Token, ...] = (
    lambda call: (_name(call), call.source, call.arguments, *(each.checksum for each in call.outputs)),
    lambda call: (_name(call), call.arguments, *(each.checksum for each in call.outputs)),
    lambda call: (_name(call), call.source, call.arguments),
    lambda call: (_name(call), call.source),
)


def commutes(call: Call) -> bool:
    return _operation(call) in ("add", "mul", "maximum", "minimum") and "alpha" not in call.arguments


def by_place(trace: Trace, has_operations: bool) -> dict[tuple[str, str], list[Call]]:
    """By phase and module, so that one module's extra calls cannot shift another's. Recomputation is left out."""
    groups = defaultdict(list)
    for call in trace.calls:
        # Autograd detaches what it saves, so these come and go with checkpoints and hooks.
        if not call.recompute and call.op != "aten.detach" and (has_operations or call.kind in ("module", "update")):
            groups[call.phase, call.module].append(call)
    return groups


def aligned(a: Sequence[Call], b: Sequence[Call], tokens: Sequence[Token] = _TOKENS) -> Iterator[tuple[int, int]]:
    """The positions of each pair."""
    if list(map(_name, a)) == list(map(_name, b)):
        # Two lines that make the same operations may have changed places.
        line = _TOKENS[-1]
        ours, theirs = Counter(map(line, a)), Counter(map(line, b))
        yield from _by_count(a, b, lambda call: line(call) if ours[line(call)] == theirs[line(call)] else _name(call))
    elif len(a) * len(b) > MAX_PAIRS:
        yield from _by_count(a, b, _TOKENS[-1])
    elif a and b and tokens:
        matcher = SequenceMatcher(None, list(map(tokens[0], a)), list(map(tokens[0], b)), autojunk=False)
        for tag, start_a, end_a, start_b, end_b in matcher.get_opcodes():
            rest = aligned(a[start_a:end_a], b[start_b:end_b], () if tag == "equal" else tokens[1:])
            yield from ((start_a + i, start_b + j) for i, j in rest)


def _by_count(a: Sequence[Call], b: Sequence[Call], token: Token) -> Iterator[tuple[int, int]]:
    waiting: dict[Hashable, deque[int]] = defaultdict(deque)
    for position, call in enumerate(b):
        waiting[token(call)].append(position)
    return ((i, left.popleft()) for i, call in enumerate(a) if (left := waiting[token(call)]))
