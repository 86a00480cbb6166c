"""Stands in the way of one operator's calls, in the dispatcher."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

MakeKernel = Callable[[Any, Callable[..., Any], Callable[[Any], Any]], Callable[..., Any]]

_KEYS_BELOW: dict[int, Any] = {}


def _keys_below(keys: Any) -> Any:
    if (below := _KEYS_BELOW.get(raw := keys.raw_repr())) is None:
        below = _KEYS_BELOW[raw] = keys.remove(torch._C.DispatchKey.BackendSelect)
    return below


@contextmanager
def intercepted(qualified_name: str, make_kernel: MakeKernel) -> Iterator[None]:
    """Puts `make_kernel(schema, run, below)` in the way of each call, unless this torch lacks the operator.

    BackendSelect is the one dispatch key that every call passes, from C++ and in inference mode too. The kernel
    takes `keys, *args`, and passes the call on with `run(below(keys), *args)`.
    """
    namespace, name = qualified_name.split("::")
    base, _, overload = name.partition(".")
    packet = getattr(getattr(torch.ops, namespace), base, None)
    if (operator := getattr(packet, overload or "default", None)) is None:
        yield
        return
    # Unlike `get_kernel(...).call_boxed`, this lets go of the GIL while the operator blocks.
    redispatch = operator._handle.redispatch_boxed
    kernel = make_kernel(operator._schema, redispatch, _keys_below)
    library = torch.library.Library(namespace, "IMPL")
    try:
        library.impl(name, kernel, "BackendSelect", with_keyset=True)
        yield
    finally:
        library._destroy()
