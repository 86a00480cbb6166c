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
def rebound(owner: Any, attribute: str, name: str, follows_imports: bool = True) -> Iterator[None]:
    """Makes a function `traced` where it was defined, and in each module that has imported it, under any name."""
    original = inspect.getattr_static(owner, attribute)
    replacement: Any
    if isinstance(original, staticmethod | classmethod):
        replacement = type(original)(traced(original.__func__, name))
    else:
        replacement = traced(original if isinstance(owner, type) else getattr(owner, attribute), name)
    is_inherited, places = attribute not in vars(owner), [(owner, attribute)]
    if follows_imports and isinstance(owner, ModuleType):
        modules = (each for each in list(sys.modules.values()) if type(each) is ModuleType and each is not owner)
        places += [(each, key) for each in modules for key, value in list(vars(each).items()) if value is original]
    for each, key in places:
        setattr(each, key, replacement)
    try:
        yield
    finally:
        for each, key in places:
            if vars(each).get(key) is replacement:
                delattr(each, key) if is_inherited and each is owner else setattr(each, key, original)
