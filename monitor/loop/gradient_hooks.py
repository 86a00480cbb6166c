"""Measures the gradient that flows back into a tensor, without changing the graph.

Hooks go on autograd nodes. A module's full backward hook would add nodes, which changes the order of
sums and so the bits, and it raises on in-place operations. A hook on the tensor itself would make
`torch.save` warn. A node's hooks hold no tensor, and go when the graph goes.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from functools import partial
from time import perf_counter
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

from monitor import torch_private
from monitor.loop.scaling import LossScaling
from monitor.loop.shortcuts import shortcut
from monitor.recording import Recorder
from monitor.stats.moments import has_nonfinite
from monitor.wording import quoted

#: A key to measure the gradient under, or a function to call when it arrives.
Receiver = int | Callable[[], None]
UNDER_COMPILED_AUTOGRAD = (
    "under compiled autograd, the gradients of activations and grad_local are not recorded, as their hooks would "
    "change its graph. Those of parameters are. To see the others, turn compiled autograd off."
)


class GradientHooks:
    def __init__(self, recorder: Recorder, scaling: LossScaling) -> None:
        #: Off during `torch.autograd.grad`, whose results are not the step's gradients, and after closing.
        self.is_listening = True
        #: Counts outermost backward passes.
        self.passes = 0
        #: The node that the running pass's first NaN or Inf reached, where rows are known at once, as on a CPU.
        self.first_nonfinite: Any = None
        self.recorder = recorder
        self.scaling = scaling
        self._account = recorder.accounts["activations"]
        #: The nodes of views that their maker has vouched for, as other modules may pass them on.
        self._whole_views: set[int] = set()
        #: The latest view that alone can reach its base, by its id and its node's number.
        self._sole_view = 0, 0
        self._attachers: dict[int, Callable[[Any], None]] = {}
        self._detachers: list[Callable[[], None]] = []
        #: Those that are not reusable, for as long as their nodes live.
        self._on_nodes: weakref.WeakSet[_NodeHook] = weakref.WeakSet()
        self._receive = shortcut(self, "receive")
        self._on_leaves: dict[tuple[Receiver, int], RemovableHandle] = {}

    def follow(
        self,
        tensor: Tensor,
        receiver: Receiver,
        first_node: int | None,
        owns_base: bool = False,
        is_recomputed: bool = True,
    ) -> None:
        """Tells `receiver` of each gradient that reaches `tensor`.

        Args:
            first_node: The number of the first autograd node that the tensor's maker could have made.
            owns_base: The tensor is all of its base, and nothing else can use that base.
            is_recomputed: False if it is known that no backward pass is running.
        """
        node = tensor.grad_fn
        if node is None:
            self._follow_leaf(tensor, receiver)
            return
        base = torch_private.view_base(tensor)
        base_node = None if base is None else base.grad_fn
        if base is None or base_node is None:
            self._hook(node, tensor.output_nr, receiver, is_recomputed)
            return
        number = torch_private.node_number(node)
        # Most attention and MLP blocks return their last Linear's output as it is.
        if owns_base or self._sole_view == (id(tensor), number):
            self._sole_view = id(tensor), number
            self._whole_views.add(number)
            self._hook(base_node, base.output_nr, receiver, is_recomputed)
        else:
            # Writing to a view, as an in-place ReLU does, cuts the view's node out of the graph. Only the
            # base's node is then left, and it has the same gradient only if the two are the same values.
            is_same = tensor.numel() == base.numel() and 0 not in tensor.stride()
            is_new = first_node is None or torch_private.node_number(base_node) >= first_node
            if is_same and is_new and first_node is not None:
                self._whole_views.add(number)
            is_known = (is_same and is_new) or number in self._whole_views
            fallback = receiver if is_known or callable(receiver) else _Lost(self.recorder, receiver)
            is_overwritten = overwrite_detector(tensor)
            self._put(node, _NodeHook(self, receiver, tensor.output_nr, lambda: not is_overwritten()))
            self._put(base_node, _NodeHook(self, fallback, base.output_nr, is_overwritten))

    def start_pass(self) -> None:
        self.passes += 1
        self.first_nonfinite = None
        self._whole_views.clear()

    def release_leaves(self) -> None:
        """A leaf outlives the graph, and would collect one more hook at every step."""
        for handle in self._on_leaves.values():
            handle.remove()
        self._on_leaves.clear()

    def leave_compiled_pass(self) -> None:
        """Compiled autograd would break its graph at each hook, which changes the bits, or refuse them."""
        if not (self._attachers or self._on_nodes or self._on_leaves):
            return
        for remove in [*self._detachers, *(hook.handle.remove for hook in list(self._on_nodes))]:
            remove()
        self._attachers, self._detachers = {}, []
        self.release_leaves()
        self.recorder.notes.say(UNDER_COMPILED_AUTOGRAD)

    def _hook(self, node: Any, index: int, receiver: Receiver, is_recomputed: bool) -> None:
        """Nearly every hook is the same at each step, and is made only once."""
        if index or is_recomputed or not isinstance(receiver, int):
            self._put(node, _NodeHook(self, receiver, index))
            return
        if (attach := self._attachers.get(receiver)) is None:
            attach, detach = torch_private.reusable_hook(partial(self._receive, receiver))
            self._attachers[receiver] = attach
            self._detachers.append(detach)
        attach(node)

    def _put(self, node: Any, hook: _NodeHook) -> None:
        hook.handle = node.register_prehook(hook)
        self._on_nodes.add(hook)

    @torch_private.never_compiled
    def receive(self, receiver: Receiver, gradient: Tensor | None) -> None:
        if gradient is None or not self.is_listening:
            return
        started, recorder = perf_counter(), self.recorder
        try:
            if isinstance(receiver, int):
                row = recorder.rows.measure(receiver, gradient, self.scaling.scale)
                if has_nonfinite(row) and self.first_nonfinite is None:
                    self.first_nonfinite = torch_private.current_node()
            else:
                receiver()
        except Exception as error:
            recorder.notes.failure("measuring a gradient", error)
        self._account.seconds += perf_counter() - started

    def _follow_leaf(self, leaf: Tensor, receiver: Receiver) -> None:
        known = self._on_leaves.get((receiver, id(leaf)))
        # Another leaf may have got a freed one's id. A weak reference would tell, and make torch refuse to swap it.
        if known is None or not torch_private.is_hook_of(known, leaf):
            hook = _NodeHook(self, receiver, 0)
            handle = leaf.register_hook(unserializable_hook(lambda grad: hook((grad,))))
            self._on_leaves[receiver, id(leaf)] = handle


class _NodeHook:
    __slots__ = ("__weakref__", "_condition", "_hooks", "_index", "_made_in", "_receiver", "handle")

    handle: RemovableHandle

    def __init__(
        self,
        hooks: GradientHooks,
        receiver: Receiver,
        index: int,
        condition: Callable[[], bool] | None = None,
    ) -> None:
        self._hooks = hooks
        self._receiver = receiver
        self._index = index
        self._condition = condition
        task = torch_private.graph_task_id()
        self._made_in = None if task < 0 else (hooks.passes, task)

    @torch_private.never_compiled
    def __call__(self, gradients: Sequence[Any]) -> None:
        hooks = self._hooks
        if self._condition and not self._condition():
            return
        # Made while recomputing a checkpoint. Only the reentrant kind, which runs a backward pass of its
        # own, needs that; in the other kind the first forward pass has already hooked the same node.
        if self._made_in and (self._made_in[0] != hooks.passes or torch_private.graph_task_id() <= self._made_in[1]):
            return
        hooks.receive(self._receiver, gradients[self._index])


class _Lost:
    def __init__(self, recorder: Recorder, key_id: int) -> None:
        self._recorder = recorder
        self._key_id = key_id

    def __call__(self) -> None:
        name = self._recorder.key_table.keys[self._key_id].name
        self._recorder.notes.say(
            f"{quoted(name)} is a view of another tensor and is then changed in place, so autograd keeps no "
            "gradient for it. Views like it get no gradient row; an out-of-place operation would give them one.",
            topic="overwritten view",
        )


def overwrite_detector(tensor: Tensor) -> Callable[[], bool]:
    """Shares the tensor's version counter, but not its memory."""
    with torch_private.unobserved():
        if type(tensor) is not Tensor or tensor.is_nested or tensor.layout != torch.strided:
            return lambda: False
        witness = tensor.detach()
        witness.data = tensor.new_empty(0)
    version = torch_private.version(witness)
    return lambda: torch_private.version(witness) != version
