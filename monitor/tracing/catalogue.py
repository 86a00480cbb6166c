"""Which functions and operators a trace records, and what it must know of each."""

from __future__ import annotations

import fnmatch
import pkgutil
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from monitor.config.trace import TraceOptions
from monitor.notes import Notes
from monitor.resources import read_resource
from monitor.torch_private import modes
from monitor.wording import did_you_mean, quoted

_GROUPS = "views", "allocators", "overwriters", "stepwise"


@dataclass(frozen=True)
class Operation:
    name: str
    #: One of the special groups of `yaml/ops.yaml`, `communicates`, `own` for a user's function, or empty.
    group: str = ""
    is_in_place: bool = False
    is_checked_for_stability: bool = False
    #: The names of its results that may hold leftovers.
    scratch: frozenset[str] = frozenset()


@cache
def listing() -> dict[str, Any]:
    return dict(read_resource("yaml", "ops.yaml"))


@cache
def _group_by_name() -> dict[str, str]:
    computations = {name: "" for names in listing()["computations"].values() for name in names}
    return computations | {name: group for group in _GROUPS for name in listing()[group]}


@cache
def _listed_functions() -> dict[Any, str]:
    return _functions_named(_group_by_name())


@cache
def opaque_functions() -> dict[Any, str]:
    return _functions_named(listing()["opaque"])


def _functions_named(names: Collection[str]) -> dict[Any, str]:
    found: dict[Any, str] = {}
    for label, path in listing()["namespaces"].items():
        namespace = pkgutil.resolve_name(path)
        for name in (form for each in names for form in (each, f"{each}_")):
            if callable(function := getattr(namespace, name, None)):
                found.setdefault(function, f"{label}.{name}")
    return found


def _spellings(name: str) -> tuple[str, str, str]:
    """`Tensor.add_`, `add_` and `add`."""
    bare = name.rpartition(".")[2]
    return name, bare, bare if bare.endswith("__") else bare.removesuffix("_")


def _matches(globs: Iterable[str], name: str) -> bool:
    return any(fnmatch.fnmatchcase(spelling, glob) for glob in globs for spelling in _spellings(name))


class Catalogue(dict[Any, Operation | None]):
    """By function or operator. None for one that is not recorded."""

    def __init__(self, options: TraceOptions, notes: Notes) -> None:
        self._options, self._notes = options, notes
        self._names = _listed_functions() | opaque_functions()
        #: The owner, attribute and name of each added function that no mode would hear of.
        self.own_functions = list(self._resolve_added())

    def __missing__(self, function: Any) -> Operation | None:
        name, group = self._names.get(function), None
        if isinstance(function, modes.OpOverload | modes.OpOverloadPacket):
            namespace, bare = modes.qualified_name(function)
            name = None if namespace in listing()["hidden_namespaces"] else f"{namespace}.{bare}"
            if namespace in listing()["communicating_namespaces"]:
                group = "overwriters" if bare == "wait_tensor" else "communicates"
            elif isinstance(function, modes.OpOverload) and (
                function.is_view or torch.Tag.inplace_view in function.tags
            ):
                group = "views"
        return self.setdefault(function, None if name is None else self.named(name, group))

    def named(self, name: str, group: str | None = None) -> Operation | None:
        if _matches(self._options.exclude, name):
            return None
        _, bare, stem = _spellings(name)
        if group is None:
            group = _group_by_name().get(bare) or _group_by_name().get(stem, "")
        is_in_place = group != "own" and (bare != stem or bare in ("__setitem__", "__ipow__", "__idiv__"))
        # A user's function may have effects that nothing here can see, so it is rerun only if it is asked for by name.
        globs = [glob for glob in self._options.stability if not group or (group == "own" and glob != "*")]
        scratch = frozenset(map(str, listing()["scratch_results"].get(bare, ())))
        return Operation(name, group, is_in_place, not is_in_place and _matches(globs, name), scratch)

    def say_unmatched(self, own_names: Iterable[str]) -> None:
        """After a step, when the operators that it calls are known."""
        called = (each for each in self if isinstance(each, modes.OpOverload | modes.OpOverloadPacket))
        names = {*self._names.values(), *own_names, *(".".join(modes.qualified_name(each)) for each in called)}
        for key in ("exclude", "stability"):
            for glob in getattr(self._options, key):
                if not any(_matches([glob], name) for name in names):
                    advice = did_you_mean(glob, {spelling for name in names for spelling in _spellings(name)})
                    self._notes.say(f"trace.{key}: {quoted(glob)} matches no operation.{advice}")

    def _resolve_added(self) -> Iterator[tuple[Any, str, str]]:
        for name in self._options.add:
            path, _, attribute = name.rpartition(".")
            try:
                owner = pkgutil.resolve_name(listing()["namespaces"].get(path) or path or "__main__")
                function: Callable[..., Any] = getattr(owner, attribute)
                if not callable(function) or isinstance(function, type):
                    raise ValueError("it is not a function")
            except (AttributeError, ImportError, ValueError) as error:
                self._notes.say(
                    f"trace.add: {quoted(name)} was not found ({error}). Give a function as it would be imported, "
                    "such as my_package.layers.rms_norm."
                )
                continue
            if isinstance(function, modes.OpOverload | modes.OpOverloadPacket) or function in self._names:
                continue
            if torch.overrides.resolve_name(function):
                self._names[function] = name
            else:
                yield owner, attribute, name
