"""What users' globs match. Use each pattern's `match`."""

from __future__ import annotations

import fnmatch
import functools
import re
from collections.abc import Iterable

from monitor.records import ROOT

Words = str | Iterable[str] | None


def word_pattern(wanted: Words) -> re.Pattern[str]:
    """Each word itself, and what it matches as a glob."""
    words = ["*"] if wanted is None else [wanted] if isinstance(wanted, str) else list(wanted)
    return re.compile("|".join(f"{re.escape(word)}\\Z|{fnmatch.translate(word)}" for word in words) or "(?!)")


def module_pattern(globs: Iterable[str], root_brings_all: bool) -> re.Pattern[str]:
    """A glob's names, and all below them."""
    expanded = []
    for glob in globs:
        is_root = root_brings_all and glob.endswith(ROOT)
        expanded += [glob.removesuffix(ROOT) + "*"] if is_root else [glob, f"{glob}.*"]
    return re.compile("|".join(map(fnmatch.translate, expanded)) or "(?!)")


@functools.cache
def row_pattern(globs: tuple[str, ...]) -> re.Pattern[str]:
    """A module brings its children, parameters and outputs."""
    return re.compile("|".join(fnmatch.translate(glob + end) for glob in globs for end in ("", "[.:]*")))
