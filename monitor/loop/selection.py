"""Which names the config's globs choose."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Iterable, Sequence

from monitor.config import Config, TargetedOptions
from monitor.records import ROOT


def pattern_of(globs: Iterable[str], root_brings_all: bool) -> re.Pattern[str]:
    """Matches a glob's names and all below them."""
    expanded = []
    for glob in globs:
        is_root = root_brings_all and glob.endswith(ROOT)
        expanded += [glob.removesuffix(ROOT) + "*"] if is_root else [glob, f"{glob}.*"]
    return re.compile("|".join(map(fnmatch.translate, expanded)) or "(?!)")


class Selection:
    def __init__(self, config: Config, options: TargetedOptions) -> None:
        targets = config.targets if options.targets is None else options.targets
        self._targets = pattern_of(targets or ["*"], root_brings_all=True)
        # Excluding the root means its own output: nobody excludes the whole model.
        self._exclude = pattern_of(config.exclude if options.exclude is None else options.exclude, False)

    def includes(self, names: Sequence[str]) -> bool:
        return any(self._targets.match(name) and not self._exclude.match(name) for name in names)


def narrowing(options: TargetedOptions) -> TargetedOptions:
    """With its own globs alone, for what the top-level ones have already chosen."""
    return TargetedOptions(targets=options.targets or (), exclude=options.exclude or ())
