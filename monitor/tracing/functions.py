"""Users' own functions in a trace. They are plain Python, so no mode hears of them."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any, TypeVar, cast

import torch

Function = TypeVar("Function", bound=Callable[..., Any])

#: One for each step that is being traced. It takes a function's name, the function, and its arguments.
LISTENERS: list[Callable[..., Any]] = []


def traced(function: Function, name: str | None = None) -> Function:
    """A decorator that gives each call of a function a record in traces. On other steps it only passes calls on."""
    label = name or getattr(function, "__qualname__", type(function).__name__).rpartition("<locals>.")[2]

    @functools.wraps(function)
    def call_traced(*args: Any, **kwargs: Any) -> Any:
        call: Callable[..., Any] = function
        for listener in () if torch.compiler.is_compiling() else LISTENERS:
            call = functools.partial(listener, label, call)
        return call(*args, **kwargs)

    return cast(Function, call_traced)


@contextmanager
def rebound(owner: Any, attribute: str, name: str) -> Iterator[None]:
    """Makes a function `traced` where it was defined, and in each module that has imported it by name."""
    original = inspect.getattr_static(owner, attribute)
    replacement: Any
    if isinstance(original, staticmethod | classmethod):
        replacement = type(original)(traced(original.__func__, name))
    else:
        replacement = traced(original if isinstance(owner, type) else getattr(owner, attribute), name)
    is_inherited, owners = attribute not in vars(owner), [owner]
    if isinstance(owner, ModuleType):
        modules = (each for each in list(sys.modules.values()) if type(each) is ModuleType and each is not owner)
        owners += [each for each in modules if vars(each).get(attribute) is original]
    for each in owners:
        setattr(each, attribute, replacement)
    try:
        yield
    finally:
        for each in owners:
            if vars(each).get(attribute) is replacement:
                delattr(each, attribute) if is_inherited else setattr(each, attribute, original)
