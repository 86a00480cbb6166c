"""Which names the config's globs choose."""

from __future__ import annotations

import fnmatch
import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from monitor.config import Config, TargetedOptions
from monitor.notes import Notes
from monitor.records import ROOT
from monitor.wording import did_you_mean, quoted, some_of


def _pattern(globs: Iterable[str], root_brings_all: bool) -> re.Pattern[str]:
    """Matches a glob's names and all below them."""
    expanded = []
    for glob in globs:
        is_root = root_brings_all and glob.endswith(ROOT)
        expanded += [glob.removesuffix(ROOT) + "*"] if is_root else [glob, f"{glob}.*"]
    return re.compile("|".join(map(fnmatch.translate, expanded)) or "(?!)")


class Selection:
    def __init__(self, config: Config, options: TargetedOptions) -> None:
        targets = config.targets if options.targets is None else options.targets
        self._targets = _pattern(targets or ["*"], root_brings_all=True)
        # Excluding the root means its own output: nobody excludes the whole model.
        self._exclude = _pattern(config.exclude if options.exclude is None else options.exclude, False)

    def includes(self, names: Sequence[str]) -> bool:
        return any(self._targets.match(name) and not self._exclude.match(name) for name in names)


def check_globs(config: Config, modules: Collection[str], parameters: Collection[str], notes: Notes) -> None:
    """Says which globs match nothing, and which leave nothing together."""
    everything = [*modules, *parameters]
    probes = {
        key: (options, parameters if key in ("gradients", "weights", "optimizer") else modules)
        for key, options in config
        if isinstance(options, TargetedOptions) and options.enabled and key != "histograms"
    }

    def check(prefix: str, section: TargetedOptions, names: Collection[str], usable: Iterable[str]) -> None:
        what, has_matched = "parameter" if names is parameters else "module", True
        for key in ("targets", "exclude"):
            for glob in getattr(section, key) or ():
                # Excluding the children of a module that has none is no mistake.
                stem = glob.removesuffix(".*") if key == "exclude" else glob
                if not any(map(_pattern([stem], root_brings_all=key == "targets").match, names)):
                    notes.say(f"{prefix}{key}: {quoted(glob)} matches no {what}.{_advice(glob, everything)}")
                    has_matched = False
        if has_matched and (section.targets or section.exclude) and not any(usable):
            cause = "with the top-level ones" if prefix else "for the probes that are on"
            notes.say(f"{prefix}targets and {prefix}exclude leave no {what} to record, {cause}. Choose more.")

    def chosen(options: TargetedOptions, names: Iterable[str]) -> Iterator[str]:
        selection = Selection(config, options)
        return (name for name in names if selection.includes([name]))

    def measured() -> Iterator[str]:
        for key, (options, names) in probes.items():
            yield from chosen(options, everything if key == "features" else names)

    check(
        "",
        TargetedOptions(targets=config.targets, exclude=config.exclude),
        everything,
        measured() if probes else everything,
    )
    for key, (options, names) in probes.items():
        check(f"{key}.", options, names, chosen(options, names))
    if config.histograms.enabled:
        check("histograms.", config.histograms, everything, chosen(narrowing(config.histograms), measured()))
    check("trace.", TargetedOptions(targets=config.trace.targets), modules, modules)


def narrowing(options: TargetedOptions) -> TargetedOptions:
    """With its own globs alone, for what the top-level ones have already chosen."""
    return TargetedOptions(targets=options.targets or (), exclude=options.exclude or ())


def _advice(glob: str, names: Sequence[str]) -> str:
    candidates = set(names)
    if "*" in glob:
        parts = [name.split(".") for name in names]
        candidates = {".".join(part[:end]) + ".*" for part in parts for end in range(1, len(part))}
        candidates |= {"*." + ".".join(part[start:]) for part in parts for start in range(1, len(part))}
        candidates |= {re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name) for name in names}
    elif inner := [name for name in names if name.endswith(f".{glob}")]:
        return f" Did you mean {quoted('*.' + glob)}, which matches {some_of(inner, 1)}?"
    return did_you_mean(glob, sorted(candidates)) or f" The model has {some_of(names[1:] or names)}."
