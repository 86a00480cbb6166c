"""What a hook is given: the model, and ways to replace its figures."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from numbers import Real
from typing import Any

import torch
from torch import Tensor, nn

from monitor.memory.errors import EstimateError
from monitor.memory.layers import Modules, modules_matching
from monitor.memory.plans import Plan
from monitor.memory.timeline import Block, Timeline
from monitor.memory.tracer import Router, Tracer
from monitor.records import ROOT, is_within
from monitor.sizes import CATEGORIES
from monitor.torch_private import fakes
from monitor.wording import quoted, some_of

#: Bytes, or a function that gives them.
Figure = float | Callable[..., float]


class Evaluator:
    """Modules are chosen by a glob such as `layers.*.mlp`, by a class, or by the module itself."""

    def __init__(self, model: Any, plan: Plan, modules: Mapping[str, nn.Module], tracer: Tracer) -> None:
        #: As `build` returned it, with fake weights.
        self.model = model
        self.plan = plan
        self.notes: list[str] = []
        self._modules, self._tracer = modules, tracer
        self._categories: list[tuple[str, Figure, list[str] | None]] = []

    def modules(self, wanted: Modules | None = None) -> dict[str, nn.Module]:
        """By name. Default: all."""
        return modules_matching(self._modules, nn.Module if wanted is None else wanted)

    def set_module(
        self,
        modules: Modules,
        activations: Figure,
        temporaries: Figure = 0,
        output: Callable[..., Any] | None = None,
    ) -> None:
        """Replaces each one's forward and backward pass. Its weights, their gradients and their state still count.

        A function is called as `function(module, *args, **kwargs)`, with each call's fake arguments.

        Args:
            activations: What a call keeps for backward, besides its arguments and output.
            temporaries: What either pass holds only while it runs.
            output: Returns empty tensors like the real output. Default: the real output, or, if the module cannot be
                traced, a tensor like its first argument.
        """
        chosen = self.modules(modules)
        guess = f"The output of {some_of(chosen)} could not be traced, and is taken to be like its first argument."
        for module in chosen.values():
            note_guess = partial(self._note_once, guess)
            stand_in = _StandIn(self._tracer, module, module.forward, activations, temporaries, output, note_guess)
            module.forward = stand_in
        self.notes.append(f"A hook gave the figures of {some_of(chosen)}.")

    def set_category(self, category: str, size: Figure, within: Modules | None = None) -> None:
        """Scales a category, so that the most it holds at once is `size`. A function is given the traced figure.

        Args:
            within: Only these modules' part of it, with their children.
        """
        if category not in CATEGORIES:
            raise EstimateError(f"{quoted(category)} is not a category. Choose from {', '.join(CATEGORIES)}.")
        names = None if within is None else list(self.modules(within))
        others = [each for each in self._categories if (each[0], each[2]) != (category, names)]
        self._categories = [*others, (category, size, names)]
        self.notes.append(f"A hook gave the figure for {category}{f' in {some_of(names)}' if names else ''}.")

    def set_routing(self, modules: Modules, choose: Router) -> None:
        """Decides what `topk`, `argmax`, `max` and `sort` pick from scores in these modules, so they can be traced.

        `choose(shape, choices)` returns real indices of that shape, each less than `choices`.
        """
        self._tracer.routers.update(dict.fromkeys(self.modules(modules), choose))

    def _note_once(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def corrected(self, timeline: Timeline) -> Timeline:
        for category, figure, names in self._categories:
            owners = {each.module for each in timeline.blocks}
            owners = {owner for owner in owners if names is None or any(is_within(owner, each) for each in names)}
            chosen = {each for each in timeline.blocks if each.category == category and each.module in owners}
            traced = int(timeline.totals(chosen).max())
            size = _bytes(figure, traced)
            blocks = [
                replace(each, size=round(each.size * size / traced)) if traced and each in chosen else each
                for each in timeline.blocks
            ]
            if not traced and (owners or names is None):
                blocks.append(Block(size, -1, names[0] if names else ROOT, category))
            timeline = Timeline(blocks, timeline.moments)
        return timeline


def _bytes(figure: Figure, *args: Any, **kwargs: Any) -> int:
    size = figure(*args, **kwargs) if callable(figure) else figure
    if not isinstance(size, Real) or not 0 <= float(size) < 2**62:
        raise EstimateError(f"A hook's figure should be a number of bytes, not {size!r}.")
    return round(size)


@dataclass
class _StandIn:
    tracer: Tracer
    module: nn.Module
    forward: Callable[..., Any]
    activations: Figure
    temporaries: Figure
    output: Callable[..., Any] | None
    note_guess: Callable[[], None]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inputs = [each for each in fakes.tree_leaves((args, kwargs)) if isinstance(each, Tensor)]
        kept, borrowed = (_bytes(each, self.module, *args, **kwargs) for each in (self.activations, self.temporaries))
        with self.tracer.paused(), torch.no_grad():
            output = self._output(args, kwargs, inputs)
        shapes = [each for each in fakes.tree_leaves(output) if isinstance(each, Tensor)]
        tensors = iter(_Pass.apply((kept, borrowed, shapes), *inputs, *self.module.parameters()))
        return fakes.tree_map_only(Tensor, lambda _: next(tensors), output)

    def _output(self, args: Any, kwargs: Any, inputs: list[Tensor]) -> Any:
        if self.output is not None:
            return self.output(self.module, *args, **kwargs)
        try:
            return self.forward(*args, **kwargs)
        except Exception:
            if not inputs:
                raise
            self.note_guess()
            return inputs[0]


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, figures: tuple[int, int, list[Tensor]], *sources: Tensor) -> tuple[Tensor, ...]:
        kept, context.borrowed, shapes = figures
        context.save_for_backward(_memory(kept), *sources)
        outputs = tuple(map(torch.empty_like, shapes))
        _memory(context.borrowed)
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(context.saved_tensors[1:], context.needs_input_grad[1:], strict=True)
        results = [torch.empty_like(source) if is_needed else None for source, is_needed in pairs]
        _memory(context.borrowed)
        return None, *results


_memory = partial(torch.empty, dtype=torch.uint8)
