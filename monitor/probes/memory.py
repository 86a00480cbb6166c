"""What tensor memory is spent on: now and then, and at the moment when it runs out."""

from __future__ import annotations

import re
import sys
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from monitor import torch_private
from monitor.config import Config
from monitor.loop import Target
from monitor.loop.holdings import Holding
from monitor.loop.optimizers import state_of
from monitor.recording import Recorder
from monitor.records import ROOT, owner_of
from monitor.sizes import (
    ACTIVATIONS,
    COMMUNICATION,
    GRADIENTS,
    OPTIMIZER_STATE,
    WEIGHTS,
    by_like_modules,
    parse_size,
)
from monitor.torch_private import graphs, needs, stacks, storages

#: A count walks the whole autograd graph, and its result seldom changes.
COUNT_STEPS = 100
LARGEST_HOLDERS = 8
_OUT_OF_MEMORY = re.compile(r"out of memory|can't allocate memory|not enough memory", re.IGNORECASE)
_REQUEST = re.compile(r"to allocate ([1-9]\d{0,19}(?:\.\d{1,15})? ?(?:[KMGT]iB|b))", re.IGNORECASE)

#: A category, a module and a tensor.
Held = tuple[str, str, Tensor]


class MemoryProbe:
    def __init__(self, config: Config) -> None:
        self._options = config.system
        self._next_count = 0
        self._activation_bytes: int | None = None
        self._gradient_bytes: int | None = None
        self._has_failed = False

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        if needs.MEMORY_COUNTS.lack:
            recorder.notes.say(needs.MEMORY_COUNTS.lack)
            return
        self._target, self._recorder = target, recorder
        self._schedule = recorder.schedule(self._options)
        if needs.SAVED_TENSORS.lack:
            recorder.notes.keep(needs.SAVED_TENSORS.lack)  # too slight a loss to print in every run
        else:
            target.events.graph_complete.subscribe(self._count_activations)
        if len(target.optimizers) > 1:
            target.events.gradients_final.subscribe(self._count_gradients)
        target.events.step_ending.subscribe(self._end_step)
        target.events.raised.subscribe(self._examine)

    @property
    def _is_due(self) -> bool:
        return self._schedule.due and self._recorder.step >= self._next_count

    def _count_activations(self, roots: Sequence[Any]) -> None:
        if self._is_due and not self._activation_bytes:
            held = [*self._lasting(), *self._activations(graphs.saved_tensors(roots))]
            self._activation_bytes = _by_category(_sizes(held))[ACTIVATIONS]

    def _count_gradients(self, optimizer: Optimizer) -> None:
        """The first optimizer's may be freed before the last ends the step."""
        if self._is_due and self._gradient_bytes is None:
            self._gradient_bytes = _by_category(_sizes(list(self._lasting())))[GRADIENTS]

    def _end_step(self, is_finished: bool) -> None:
        if is_finished and self._has_failed:
            self._recorder.rows.signal("went_on")
        elif is_finished and self._is_due:
            self._next_count = self._recorder.step + COUNT_STEPS
            sizes = _by_category(_sizes(list(self._lasting())) + self._buckets())
            if self._activation_bytes is not None:
                sizes[ACTIVATIONS] = self._activation_bytes
            if self._gradient_bytes:
                sizes[GRADIENTS] = max(sizes[GRADIENTS], self._gradient_bytes)
            self._set_tags(sizes)
        self._activation_bytes, self._gradient_bytes, self._has_failed = None, None, False

    def _set_tags(self, sizes: Mapping[str, int]) -> None:
        for category, size in sizes.items():
            self._recorder.rows.set(f"system/{category}_bytes", float(size))

    def _examine(self, raised: BaseException) -> None:
        """The first to hear of an error is nearest to it."""
        error = next(filter(_is_out_of_memory, filter(self._recorder.errors.is_new, _with_causes(raised))), None)
        if error is None or self._has_failed or not self._recorder.is_recording:
            return
        self._has_failed = True
        calls = self._target.calls
        is_on_devices_thread = self._target.is_on_another_thread and torch_private.graph_task_id() >= 0
        caller = stacks.top_frame_of(calls.thread) if is_on_devices_thread else None
        phase, modules, tensors = stacks.failure_of(error, caller)
        saved = graphs.saved_tensors(tensors)
        module = next((calls[each].name for each in reversed(modules) if each in calls), "")
        if phase == "backward" and saved:
            # Nodes run from the last to the first, and each lets go of its tensors once it has run.
            module = self._owners([max(saved)], "")[0]
        request = _REQUEST.search(str(error))
        rows, sizes = self._recorder.rows, _sizes([*self._lasting(), *self._activations(saved)]) + self._buckets()
        rows.signal(f"out_of_memory/{phase}/{module}", parse_size(request[1]) if request else 0)
        self._set_tags(categories := _by_category(sizes))
        holders: Counter[str] = Counter()
        for category in categories:
            own = {name: size for (kind, name), size in sizes.items() if kind == category}
            holders.update({f"{category}/{name}": size for name, size in by_like_modules(own).items()})
        for name, size in holders.most_common(LARGEST_HOLDERS):
            rows.signal(f"holder/{name}", size)

    def _lasting(self) -> Iterator[Held]:
        target = self._target
        modules = {id(each.item.parameter): owner_of(each.name) for each in target.named_parameters()}
        for each in target.named_parameters():
            holding, module = each.item, owner_of(each.name)
            for weight in _weights_of(holding):
                yield WEIGHTS, module, weight
                yield from _each(GRADIENTS, module, [weight.grad, getattr(weight, "main_grad", None)])
            yield from _each(OPTIMIZER_STATE, module, getattr(holding, "master", None))
        for named in target.named_modules():
            if buffers := torch_private.own_buffers(named.item):
                yield from _each(WEIGHTS, named.name, list(buffers.values()))
        for optimizer in target.optimizers.values():
            for parameter, state in state_of(optimizer).items():
                yield from _each(OPTIMIZER_STATE, modules.get(id(parameter), ROOT), state)

    def _activations(self, saved: Mapping[int, list[Tensor]]) -> Iterator[Held]:
        numbers = sorted(saved)
        for number, module in zip(numbers, self._owners(numbers, ROOT), strict=True):
            yield from ((ACTIVATIONS, module, tensor) for tensor in saved[number])

    def _owners(self, numbers: list[int], default: str) -> list[str]:
        """The innermost module that made each of these nodes, which are in order."""
        calls, owners = self._target.calls, [default] * len(numbers)
        running = [(each.watched.name, each.first_node, sys.maxsize) for each in calls.running if each.watched]
        for name, first, end in [*running, *reversed(calls.spans)]:
            start, stop = bisect_left(numbers, first), bisect_left(numbers, end)
            owners[start:stop] = [name] * (stop - start)
        return owners

    def _buckets(self) -> Counter[tuple[str, str]]:
        """DDP does not show them. They are as large as the gradients."""
        sizes: Counter[tuple[str, str]] = Counter()
        for named in self._target.named_modules():
            if any(not each.gradient_as_bucket_view for each in named.ddp_wrappers):
                trained = (each for each in named.item.parameters() if each.requires_grad)
                sizes[COMMUNICATION, named.name] = sum(torch_private.local_values(each).nbytes for each in trained)
        return sizes


def _weights_of(holding: Holding) -> list[Tensor]:
    gathered = holding.accumulator()
    return [holding.parameter] if gathered is None or gathered is holding.parameter else [holding.parameter, gathered]


def _each(category: str, module: str, value: Any) -> Iterator[Held]:
    """`tree_leaves` is slow, and few values are nested."""
    for part in value.values() if type(value) is dict else value if type(value) is list else [value]:
        if isinstance(part, Tensor):
            yield category, module, part
        elif part is not None:
            yield from ((category, module, each) for each in storages.tree_leaves(part) if isinstance(each, Tensor))


def _sizes(held: Sequence[Held]) -> Counter[tuple[str, str]]:
    """Memory counts once, for the first tensor that lies in it. Beside an accelerator's, the host's does not count."""
    sizes: Counter[tuple[str, str]] = Counter()
    unclaimed: dict[int, int] = {}
    with torch_private.unobserved():
        inner = [(category, module, each) for category, module, outer in held for each in storages.inner_tensors(outer)]
        has_device = any(not tensor.is_cpu for _, _, tensor in inner)
        for category, module, tensor in inner:
            if has_device and tensor.is_cpu:
                continue
            if tensor.is_sparse:
                sizes[category, module] += torch_private.sparse_bytes(tensor)
            elif storages.has_storage(tensor):
                rest = unclaimed.get(key := storages.storage_id(tensor), tensor.untyped_storage().nbytes())
                # Parameters may share one flat buffer, while a saved view keeps all of its base alive.
                size = rest if category == ACTIVATIONS else min(rest, tensor.numel() * tensor.itemsize)
                unclaimed[key] = rest - size
                sizes[category, module] += size
    return +sizes


def _by_category(sizes: Mapping[tuple[str, str], int]) -> Counter[str]:
    totals: Counter[str] = Counter()
    for (category, _), size in sizes.items():
        totals[category] += size
    return totals


def _is_out_of_memory(error: BaseException) -> bool:
    is_said = isinstance(error, RuntimeError) and _OUT_OF_MEMORY.search(str(error))
    return bool(is_said) or isinstance(error, torch.OutOfMemoryError | MemoryError)


def _with_causes(error: BaseException) -> list[BaseException]:
    """A launcher turns the error into SystemExit, and a framework into one of its own."""
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) is not None and cause not in chain:
        chain.append(cause)
    return chain
