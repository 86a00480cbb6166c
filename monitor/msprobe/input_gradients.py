"""The gradient that one module sends to its input, which is less than the input's total if others use it too.

msprobe gets this from a full backward hook, which changes the bits. Here it is read off the module's own nodes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from monitor import torch_private

Edge = tuple[Any, int]


def edge_of(tensor: Tensor) -> Edge:
    """Take it before the module runs, as that may overwrite the tensor."""
    if tensor.grad_fn is not None:
        return tensor.grad_fn, tensor.output_nr
    with torch_private.hidden_from_modes():
        return get_gradient_edge(tensor).node, 0


def follow(outputs: Sequence[Tensor], first_node: int, receivers: Mapping[Edge, Callable[[Tensor], None]]) -> None:
    """Each receiver gets the sum of what the nodes from `first_node` on send along its edge."""
    senders: dict[Edge, list[tuple[Any, int]]] = defaultdict(list)
    nodes = list({each.grad_fn: None for each in outputs if each.grad_fn is not None})
    known = set(nodes)
    for node in nodes:
        for position, edge in enumerate(node.next_functions if torch_private.node_number(node) >= first_node else ()):
            if edge in receivers:
                senders[edge].append((node, position))
            elif edge[0] is not None and edge[0] not in known:
                known.add(edge[0])
                nodes.append(edge[0])
    for edge, places in senders.items():
        total = _Sum(len(places), receivers[edge])
        for node, position in places:
            node.register_hook(partial(total.add, position))


class _Sum:
    def __init__(self, terms: int, receiver: Callable[[Tensor], None]) -> None:
        self._missing, self._receiver = terms, receiver
        self._total: Tensor | None = None

    @torch_private.never_compiled
    def add(self, position: int, sent: Sequence[Tensor | None], received: object) -> None:
        self._missing -= 1
        if self._missing < 0:  # a retained graph runs again
            return
        if (term := sent[position]) is not None:
            with torch_private.hidden_from_modes():
                term = term.detach()
                self._total = term + self._total if self._total is not None else term.clone() if self._missing else term
        if not self._missing and self._total is not None:
            total, self._total = self._total, None
            self._receiver(total)
