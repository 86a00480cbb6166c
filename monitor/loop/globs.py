"""Says which of the config's globs match nothing, and which leave nothing together."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Sequence

from monitor.config import Config, TargetedOptions
from monitor.loop.selection import Selection, narrowing
from monitor.notes import Notes
from monitor.patterns import module_pattern, row_pattern
from monitor.records import subject_of
from monitor.wording import did_you_mean, quoted, some_of

#: A rule's `exclude` may name more than the model, such as a tag, so only a glob this near to a name is a slip.
SLIP_SIMILARITY = 0.75


class GlobCheck:
    def __init__(self, config: Config, modules: Collection[str], parameters: Collection[str], notes: Notes) -> None:
        self._config, self._modules, self._parameters, self._notes = config, modules, parameters, notes
        self.names = [*modules, *parameters]
        measured = dict.fromkeys(["gradients", "weights", "optimizer"], parameters) | {"features": self.names}
        self._probes = {
            key: (options, measured.get(key, modules))
            for key, options in config
            if isinstance(options, TargetedOptions) and options.enabled and key != "histograms"
        }

    def check(self) -> None:
        config = self._config
        top_level = TargetedOptions(targets=config.targets, exclude=config.exclude)
        self._check_section("", top_level, self.names, self._measured() if self._probes else self.names)
        for key, (options, names) in self._probes.items():
            self._check_section(f"{key}.", options, names, self._chosen(options, names))
        self._check_section("trace.", TargetedOptions(targets=config.trace.targets), self._modules, self._modules)
        for rule in config.alerts.named_rules():
            for glob in config.alerts.rules.get(rule, {}).get("exclude", ()):
                self._check_exclusion(rule, glob)

    def check_histograms(self, watched: Sequence[str]) -> None:
        """Their globs may also name tensors that were given to `watch`."""
        options = self._config.histograms
        usable = self._chosen(narrowing(options), [*watched, *self._measured()])
        self._check_section("histograms.", options, [*self.names, *watched], usable)

    def _check_section(
        self, prefix: str, section: TargetedOptions, names: Collection[str], usable: Iterable[str]
    ) -> None:
        what, has_matched = "parameter" if names is self._parameters else "module", True
        for key in ("targets", "exclude"):
            for glob in getattr(section, key) or ():
                # Excluding the children of a module that has none is no mistake.
                stem = glob.removesuffix(".*") if key == "exclude" else glob
                matches = module_pattern([stem], root_brings_all=key == "targets").match
                # One of msprobe's targets becomes a glob of every probe, and may be meant for only some.
                if not any(map(matches, self.names if self._is_translated(prefix) else names)):
                    self._say_unmatched(prefix, key, glob, what, names)
                    has_matched = False
        if has_matched and (section.targets or section.exclude) and not any(usable):
            cause = "with the top-level ones" if prefix else "for the probes that are on"
            self._notes.say(f"{prefix}targets and {prefix}exclude leave no {what} to record, {cause}. Choose more.")

    def _is_translated(self, prefix: str) -> bool:
        return bool(self._config.msprobe and self._config.msprobe.targets) and prefix[:-1] in self._probes

    def _say_unmatched(self, prefix: str, key: str, glob: str, what: str, names: Collection[str]) -> None:
        if self._is_translated(prefix):
            prefix, key, glob, what = "", "targets", glob.removesuffix("*").removesuffix("."), "module or parameter"
        advice = self._nearest(glob) or f" The model has {some_of(self.names[1:] or names)}."
        self._notes.say(f"{prefix}{key}: {quoted(glob)} matches no {what}.{advice}")

    def _check_exclusion(self, rule: str, glob: str) -> None:
        stem = subject_of(glob).removesuffix(".*")
        is_unmatched = "/" not in glob and not any(map(row_pattern((stem,)).match, self.names))
        if is_unmatched and (advice := self._nearest(glob, SLIP_SIMILARITY)):
            self._notes.say(f"alerts.{rule}.exclude: {quoted(glob)} matches no module.{advice}")

    def _chosen(self, options: TargetedOptions, names: Iterable[str]) -> Iterator[str]:
        selection = Selection(self._config, options)
        return (name for name in names if selection.includes([name]))

    def _measured(self) -> Iterator[str]:
        for options, names in self._probes.values():
            yield from self._chosen(options, names)

    def _nearest(self, glob: str, cutoff: float = 0.5) -> str:
        candidates = set(names := self.names)
        if "*" in glob:
            parts = [name.split(".") for name in names]
            candidates = {".".join(part[:end]) + ".*" for part in parts for end in range(1, len(part))}
            candidates |= {"*." + ".".join(part[start:]) for part in parts for start in range(1, len(part))}
            candidates |= {re.sub(r"(?<=\.)\d+(?=\.|$)", "*", name) for name in names}
        elif inner := [name for name in names if name.endswith(f".{glob}")]:
            return f" Did you mean {quoted('*.' + glob)}, which matches {some_of(inner, 1)}?"
        return did_you_mean(glob, sorted(candidates), cutoff)
