"""Gives a call a second record when backward reaches the autograd nodes that it has made."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from itertools import count
from typing import Any

from monitor import torch_private
from monitor.kernels import Value
from monitor.notes import Notes
from monitor.torch_private import modes, node_number
from monitor.tracing.arguments import Named
from monitor.tracing.buffer import Record, TraceBuffer

#: The name of each input, by the edge of the graph along which its gradient leaves.
Edges = dict[Hashable, str]


def edges_of(inputs: Named) -> Edges:
    """Call before the operation, as one that works in place gives its input a new node."""
    return {
        id(tensor) if (node := tensor.grad_fn) is None else (node, tensor.output_nr): name
        for name, tensor in reversed(inputs)
        if tensor.requires_grad
    }


class BackwardRecords:
    """A backward record's inputs are the gradients of the call's outputs, and its outputs those of its inputs."""

    def __init__(self, buffer: TraceBuffer, notes: Notes, loss_scale: Callable[[], Value]) -> None:
        self.is_open = True
        #: Counts outermost backward passes.
        self.passes = 0
        self._buffer, self._notes, self._loss_scale = buffer, notes, loss_scale
        #: Its number. The node itself would keep a graph alive that the script has dropped.
        self._last_node: int | None = None
        self._last_slots: list[tuple[str, int]] = []
        self._last_calls: list[Record] = []

    def start_pass(self) -> None:
        self.passes, self._last_node = self.passes + 1, None

    def close(self) -> None:
        self.is_open, self._last_node = False, None

    def of(self, call: Record | None) -> Record | None:
        if call is None or call.phase == "backward":
            return call
        if call.backward is None or call.backward[0] != self.passes:
            record = Record(call.kind, call.op, call.module, self.of(call.parent), call.site, "backward")
            record.arguments, record.forward = call.arguments, call
            if self._buffer.add(record) is None:
                return None
            call.backward = self.passes, record
        return call.backward[1]

    def follow(self, call: Record, outputs: Named, first_node: int, edges: Edges | None) -> None:
        """Without `edges`, only the gradients that arrive are recorded. Hooks on nodes add none to the graph."""
        made = range(first_node, torch_private.next_node_number())
        heads: dict[Any, list[tuple[str, int]]] = defaultdict(list)
        for name, tensor in outputs:
            if (node := tensor.grad_fn) is not None and node_number(node) in made:
                heads[node].append((name, tensor.output_nr))
        for node, slots in heads.items():
            # A module ends right after its last operation, and shares that one's hook and its reading.
            if node_number(node) != self._last_node or slots != self._last_slots:
                self._last_node, self._last_slots, self._last_calls = node_number(node), slots, []
                node.register_prehook(partial(self._see, self._last_calls, False, slots))
            self._last_calls.append(call)
        if edges is not None:
            self._follow_leaving(call, list(heads), made, edges)

    def _follow_leaving(self, call: Record, nodes: list[Any], made: range, edges: Edges) -> None:
        known, others = set(nodes), count()
        for node in nodes:
            slots = []
            for slot, (earlier, number) in enumerate(node.next_functions):
                if earlier is None or earlier in known:
                    continue
                if node_number(earlier) in made:
                    nodes.append(earlier)
                    known.add(earlier)
                    continue
                name = edges.get((earlier, number)) or edges.get(id(getattr(earlier, "variable", None)))
                slots.append((name or f"other.{next(others)}", slot))
            if slots:
                node.register_hook(partial(self._see, [call], True, slots))

    @torch_private.never_compiled
    def _see(
        self, calls: list[Record], is_output: bool, slots: list[tuple[str, int]], gradients: Sequence[Any], *_: Any
    ) -> None:
        try:
            if self.is_open and not torch_private.is_in_function_transform() and (record := self.of(calls[0])):
                found = [(name, gradient) for name, slot in slots if (gradient := gradients[slot]) is not None]
                with modes.without_function_modes():
                    seen = self._buffer.see(record, is_output, found, scale=self._loss_scale())
                for other in filter(None, map(self.of, calls[1:])):
                    self._buffer.see_again(other, seen)
        except Exception as error:
            self._notes.failure("the trace", error)
