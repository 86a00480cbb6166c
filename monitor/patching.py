"""Process-wide changes that several monitors share, and that the last one to close undoes."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Generic, TypeVar

Member = TypeVar("Member")


@contextmanager
def wrapped(owner: Any, name: str, wrap: Callable[[Any], Any]) -> Iterator[None]:
    """Replaces a function of a module or class with `wrap(function)`."""
    # A plain getattr would unwrap a method of a C++ class, which would then be put back unbound.
    original = inspect.getattr_static(owner, name)
    replacement = functools.wraps(original)(wrap(original))
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        # If someone has wrapped ours since, theirs must stay. Ours then only passes calls on.
        if getattr(owner, name) is replacement:
            setattr(owner, name, original)


@contextmanager
def wrapped_method(owner: Any, name: str, around: Callable[..., Any]) -> Iterator[None]:
    """Makes one object's method call `around(method, *args)`."""
    method, is_own, is_open = getattr(owner, name), name in vars(owner), True

    @functools.wraps(method)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return around(method, *args, **kwargs) if is_open else method(*args, **kwargs)

    setattr(owner, name, replacement)
    try:
        yield
    finally:
        is_open = False
        if vars(owner).get(name) is replacement:
            setattr(owner, name, method) if is_own else delattr(owner, name)


class SharedPatch(Generic[Member]):
    """Runs `install` when the first member joins, and undoes it when the last one leaves."""

    def __init__(self, install: Callable[[ExitStack], None]) -> None:
        self.members: tuple[Member, ...] = ()
        self._install = install
        self._installed = ExitStack()
        self._changing = threading.RLock()

    @contextmanager
    def joined(self, member: Member) -> Iterator[None]:
        with self._changing:
            if not self.members:
                with ExitStack() as stack:
                    self._install(stack)
                    self._installed = stack.pop_all()
            self.members += (member,)
        try:
            yield
        finally:
            with self._changing:
                self.members = tuple(other for other in self.members if other is not member)
                if not self.members:
                    self._installed.close()
