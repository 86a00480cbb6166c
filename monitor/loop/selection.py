"""Which names the config's globs choose."""

from __future__ import annotations

from collections.abc import Sequence

from monitor.config import Config, TargetedOptions
from monitor.patterns import module_pattern


class Selection:
    def __init__(self, config: Config, options: TargetedOptions) -> None:
        targets = config.targets if options.targets is None else options.targets
        self._targets = module_pattern(targets or ["*"], root_brings_all=True)
        # Excluding the root means its own output: nobody excludes the whole model.
        self._exclude = module_pattern(config.exclude if options.exclude is None else options.exclude, False)

    def includes(self, names: Sequence[str]) -> bool:
        return any(self._targets.match(name) and not self._exclude.match(name) for name in names)


def narrowing(options: TargetedOptions) -> TargetedOptions:
    """With its own globs alone, for what the top-level ones have already chosen."""
    return TargetedOptions(targets=options.targets or (), exclude=options.exclude or ())
