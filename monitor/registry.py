"""One checked registry, for statistics, probes, rules and sinks."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Generic, TypeVar

from monitor.wording import did_you_mean, quoted

Entry = TypeVar("Entry", bound=Callable[..., Any])


def is_built_in(entry: Callable[..., Any]) -> bool:
    return str(entry.__module__).startswith(f"{__package__}.")


class Registry(Generic[Entry]):
    """Functions or classes by their own names, in the order they were added.

    Args:
        what: The word for an entry, in messages.
        arguments: What an entry is called with.
        methods: The methods that an entry must have, and what each is called with.
    """

    def __init__(self, what: str, arguments: Sequence[str], methods: Mapping[str, Sequence[str]] | None = None) -> None:
        self._what = what
        self._arguments = arguments
        self._methods = methods or {}
        self._entries: dict[str, Entry] = {}

    def add(self, entry: Entry, name: str | None = None) -> None:
        name = name or entry.__name__
        if name in self._entries:
            raise ValueError(f"There is already a {self._what} named {quoted(name)}. Rename yours.")
        self._check_signature(name, entry, self._arguments)
        for method, arguments in self._methods.items():
            self._check_signature(f"{name}.{method}", getattr(entry, method, None), ["self", *arguments])
        self._entries[name] = entry

    def remove(self, name: str) -> None:
        self[name]
        del self._entries[name]

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __getitem__(self, name: str) -> Entry:
        if name not in self._entries:
            raise LookupError(
                f"{quoted(name)} is not a {self._what}.{did_you_mean(name, self._entries)} "
                f"Choose from {', '.join(self._entries)}."
            )
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._entries))

    def _check_signature(self, name: str, function: Any, arguments: Sequence[str]) -> None:
        try:
            inspect.signature(function).bind(*arguments)
        except TypeError:
            raise TypeError(f"A {self._what} needs the signature {name}({', '.join(arguments)}).") from None
