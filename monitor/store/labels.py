"""Turns the stored keys of many files into the `kind` and `name` columns of one query."""

from __future__ import annotations

import re

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray


class KeyLabels:
    """Numbers each wanted key. A text is matched once, however many files hold it."""

    def __init__(self, kind: re.Pattern[str], name: re.Pattern[str]) -> None:
        self._kind, self._name = kind, name
        self._ids: dict[str, int] = {}
        self._kinds: list[str] = []
        self._names: list[str] = []

    def ids_of(self, keys: pa.Array) -> NDArray[np.int64]:
        """-1 for a key that is not wanted."""
        texts = keys.to_pylist()
        for text in texts:
            if text not in self._ids:
                self._ids[text] = self._number(*text.partition("/")[::2])
        return np.fromiter(map(self._ids.__getitem__, texts), np.int64, len(texts))

    def columns(self, ids: NDArray[np.int64]) -> dict[str, pa.ChunkedArray]:
        # In chunks, because one string array holds at most 2 GiB.
        chunks = np.array_split(ids, len(ids) // 1_000_000 + 1)
        texts = {"kind": pa.array(self._kinds, pa.string()), "name": pa.array(self._names, pa.string())}
        return {column: pa.chunked_array([each.take(chunk) for chunk in chunks]) for column, each in texts.items()}

    def _number(self, kind: str, name: str) -> int:
        if not (self._kind.match(kind) and self._name.match(name)):
            return -1
        self._kinds.append(kind)
        self._names.append(name)
        return len(self._names) - 1
