"""Finds the cells and optimizers of a script that `trainermon run` has started."""

from __future__ import annotations

import gc
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import Any

from mindspore import nn

from monitor.integrations.mindspore import private
from monitor.integrations.mindspore.cells import OPTIMIZERS, unwrap
from monitor.integrations.mindspore.interception import INTERCEPTION, Ending, StepListener
from monitor.notes import Notes
from monitor.patching import wrapped

Training = tuple[dict[str, Any], list[Any]]


class CellDiscovery(StepListener):
    """Looks at the first training pass after an optimizer is made, and lets the new monitor see that pass too."""

    def __init__(self, attach: Callable[[Callable[[], Training]], None]) -> None:
        self._attach, self._notes, self._is_listening = attach, Notes(), False

    @property
    def notes(self) -> Notes:
        return self._notes

    def install(self, stack: ExitStack) -> None:
        stack.enter_context(INTERCEPTION.joined(self))
        for kind in OPTIMIZERS:
            stack.enter_context(wrapped(kind, "__init__", self._wrap_construction))

    def before_cell(self, cell: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Ending | None:
        if self._is_listening and (private.builds_graph() or isinstance(cell, OPTIMIZERS)):
            for listener in self._look(cell):
                return listener.before_cell(cell, args, kwargs)
        return None

    def before_compiled(self, function: Any, owner: Any) -> None:
        for listener in self._look(owner) if self._is_listening else ():
            listener.before_compiled(function, owner)

    def _wrap_construction(self, construct: Callable[..., None]) -> Callable[..., None]:
        def construct_and_listen(*args: Any, **kwargs: Any) -> None:
            construct(*args, **kwargs)
            self._is_listening = True

        return construct_and_listen

    def _look(self, called: Any) -> list[StepListener]:
        """Returns the listeners that have joined."""
        self._is_listening, others = False, INTERCEPTION.members
        self._attach(partial(find_training, called))
        return [each for each in INTERCEPTION.members if each not in others]


def find_training(called: Any) -> Training:
    """The outermost optimizers, and the fewest outermost cells that hold their parameters."""
    gc.collect()
    cells = [each for each in gc.get_objects() if issubclass(type(each), nn.Cell) and private.is_constructed(each)]
    optimizers = _outermost([each for each in cells if isinstance(each, OPTIMIZERS) and hasattr(each, "parameters")])
    wanted = {id(parameter) for each in optimizers for parameter in each.parameters}
    candidates = []
    for root in _outermost([each for each in cells if not isinstance(each, OPTIMIZERS)]):
        inner = list(_cells_within(root))
        held = wanted & {id(parameter) for each in inner for parameter in private.own_parameters(each).values()}
        # A cell for evaluation holds the same parameters as the one that trains.
        candidates.append(((len(held), any(each is called for each in inner)), root, held))
    models, names = {}, Counter[str]()
    for _, root, held in sorted(candidates, key=lambda each: each[0], reverse=True):
        if held & wanted:
            wanted -= held
            names[name := type(unwrap(root)).__name__.lower()] += 1
            models[name + (str(names[name]) if names[name] > 1 else "")] = root
    return models, optimizers


def _outermost(cells: list[Any]) -> list[Any]:
    children = {id(child) for each in cells for child in private.own_children(each).values()}
    return [each for each in cells if id(each) not in children]


def _cells_within(cell: Any) -> Iterator[Any]:
    yield cell
    for child in private.own_children(cell).values():
        if child is not None and not isinstance(child, OPTIMIZERS):
            yield from _cells_within(child)
