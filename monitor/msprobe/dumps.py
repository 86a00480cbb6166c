"""A trace as msprobe's `dump.json`, `stack.json`, `construct.json` and `debug.json`."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from monitor.config.debugger import DebuggerOptions, in_our_words
from monitor.records import ROOT
from monitor.store.files import write_json
from monitor.traces import files
from monitor.traces.calls import Call, Seen, Trace

_PREFIXES = {"torch": "Torch", "functional": "Functional", "aten": "Aten", "c10d": "Distributed"}


class Dump:
    def __init__(self, options: DebuggerOptions) -> None:
        self.parameters: set[str] = set()
        #: What `scope` and `list` have named in vain, in the last dump.
        self.unmatched: list[str] = []
        self.is_filtered_out = False
        self._options = options
        #: What `save` was given in this step, by label. Tensors' places are filled in when it is written.
        self._saved: dict[str, Any] = {}
        self._counts: Counter[str] = Counter()

    def saved(self, name: str, variable: Any) -> str:
        label = f"{name}.{self._counts[name]}"
        self._counts[name] += 1
        self._saved[label] = _outline(variable)
        return label

    def forget_saved(self) -> None:
        self._saved, self._counts = {}, Counter()

    def write(self, folder: Path, step: int, rank: int, attempt: Path) -> None:
        trace, options = Trace(attempt, step, rank), self._options
        folder.mkdir(parents=True, exist_ok=True)
        level = options.level if options.level in ("mix", "debug") else options.level.upper()
        values = os.fspath(files.folder_of(attempt)) if options.task == "tensor" else None
        head = {"task": options.task, "level": level, "framework": "pytorch", "dump_data_dir": values}
        if options.level == "debug":
            write_json(folder / "debug.json", head | {"data": self._debug_entries(trace)})
            return
        names = self._chosen(named := dict(self._named(trace.calls)))
        self.is_filtered_out = bool(named) and not names
        data = {key: entry for call, name in names.items() for key, entry in self._entries(call, name, step)}
        write_json(folder / "dump.json", head | {"data": {} if options.task == "structure" else data})
        write_json(folder / "stack.json", _stacks(names))
        tree = {name: names.get(call.parent) if call.parent else None for call, name in names.items()}
        write_json(folder / "construct.json", {} if options.level == "l1" else tree)

    def _named(self, calls: list[Call]) -> Iterator[tuple[Call, str]]:
        counts: Counter[str] = Counter()
        numbers: dict[Call, int] = {}
        for call in calls:
            if call.kind == "module" and self._options.level == "l1":
                continue
            prefix, dot, rest = call.op.partition(".")
            stem = f"{_PREFIXES.get(prefix, prefix)}{dot}{rest}"
            if call.kind == "module":
                stem = f"Module.{'' if call.module == ROOT else call.module + '.'}{call.op}"
            if call.forward is None:
                numbers[call], counts[stem] = counts[stem], counts[stem] + 1
            number, way = numbers[call.forward or call], "forward" if call.forward is None else "backward"
            yield call, f"{stem}.{way}.{number}" if call.kind == "module" else f"{stem}.{number}.{way}"

    def _chosen(self, names: dict[Call, str]) -> dict[Call, str]:
        chosen, listed = self._options.chosen, list(names.values())
        scope, parts = ([in_our_words(each) for each in given] for given in (chosen.scope, chosen.list))
        self.unmatched = [each for each in scope if each not in listed]
        self.unmatched += [each for each in parts if not any(each in name for name in listed)]
        wanted: set[Call] = set()
        for call, name in names.items():
            is_inside = self._options.level == "mix" and call.parent in wanted
            if not parts or is_inside or any(each in name for each in parts):
                wanted.add(call)
        if scope:
            first, last = (listed.index(each) if each in listed else len(listed) for each in (scope[0], scope[-1]))
            calls = list(names)
            kept = set(calls[first : last + 1])
            kept.update(call for call in calls[last:] if call.parent in kept)
            names = {call: name for call, name in names.items() if call in kept}
        ways = {"forward", "backward"} & set(chosen.data_mode) or {"forward", "backward"}
        return {
            call: name
            for call, name in names.items()
            if call in wanted and ("forward" if call.forward is None else "backward") in ways
        }

    def _entries(self, call: Call, name: str, step: int) -> Iterator[tuple[str, Any]]:
        prefix = "" if call.module == ROOT else f"{call.module}."
        own = [
            each
            for each in call.inputs + call.outputs
            if call.kind == "module" and prefix + each.name in self.parameters
        ]
        sides = {"input", "output"} & set(self._options.chosen.data_mode) or {"input", "output"}
        inputs, outputs = (
            self._described([each for each in tensors if each not in own], step)
            for tensors in (call.inputs, call.outputs)
        )
        entry: dict[str, Any] = {}
        if "input" in sides and call.forward is None:
            entry["input_args"] = _positional(inputs)
            entry["input_kwargs"] = {key: each for key, each in inputs.items() if not key.isdecimal()}
        elif "input" in sides:
            entry["input"] = list(inputs.values())
        if "output" in sides:
            entry["output"] = _positional(outputs) + [each for key, each in outputs.items() if not key.isdecimal()]
        if own and call.forward is None:
            entry["parameters"] = self._described(own, step)
        yield name, entry
        if own and call.forward is not None:
            gradients = {key: [each] for key, each in self._described(own, step).items()}
            yield name.replace(".backward.", ".parameters_grad."), gradients

    def _described(self, tensors: Iterable[Seen], step: int) -> dict[str, Any]:
        """Those of one list come together."""
        found: dict[str, Any] = {}
        for seen in tensors:
            key, is_listed, _ = seen.name.partition(".")
            if is_listed:
                found.setdefault(key, []).append(self._tensor(seen, step))
            else:
                found[key] = self._tensor(seen, step)
        return found

    def _tensor(self, seen: Seen, step: int) -> dict[str, Any]:
        figures = {"Max": seen.max, "Min": seen.min, "Mean": seen.mean, "Norm": seen.norm}
        if seen.nans or seen.infs:
            figures = dict.fromkeys(figures, float("nan")) if seen.nans else figures | {"Norm": float("inf")}
        entry = {"type": "torch.Tensor", "dtype": f"torch.{seen.dtype}", "shape": seen.shape, **figures}
        if self._options.chosen.summary_mode != "statistics" and seen.checksum is not None:
            entry["md5"] = f"{seen.checksum:016x}"
        if seen.stored is not None:
            number, _, entry["data_key"] = seen.stored.partition("/")
            entry["data_name"] = files.values_path(Path(), step, int(number)).name
        return entry | {"requires_grad": seen.requires_grad}

    def _debug_entries(self, trace: Trace) -> dict[str, Any]:
        tensors: dict[str, dict[str, Any]] = defaultdict(dict)
        for call in trace.calls:
            tensors[call.op].update({seen.name: self._tensor(seen, trace.step) for seen in call.inputs})
        outlines = {
            label: self._saved.get(label, self._saved.get(re.sub(r"_grad(?=\.\d+$)", "", label))) for label in tensors
        }
        return {f"{label}.debug": _filled(outline, "", tensors[label]) for label, outline in outlines.items()}


def _positional(described: Mapping[str, Any]) -> list[Any]:
    """None stands for what is no tensor."""
    count = max((int(key) + 1 for key in described if key.isdecimal()), default=0)
    return [described.get(str(position)) for position in range(count)]


def _stacks(names: Mapping[Call, str]) -> dict[str, Any]:
    by_site: dict[tuple[str, str], list[str]] = defaultdict(list)
    for call, name in names.items():
        if call.forward is None:
            by_site[call.site, call.source].append(name)
    lines = {site: re.sub(r"(.*)\[(\w+)\] (.*)", r"File \1, line \2, in \3", site) for site, _ in by_site}
    return {
        str(i): [listed, [f"{lines[site]}, \n {source}"]] for i, ((site, source), listed) in enumerate(by_site.items())
    }


def _outline(variable: Any, depth: int = 0) -> Any:
    """Its lists, dicts and plain values. Anything else becomes None."""
    if isinstance(variable, bool | int | float | str):
        return type(variable).__name__, variable
    if isinstance(variable, Mapping) and depth < 8:
        return {str(key): _outline(each, depth + 1) for key, each in variable.items()}
    return (
        [_outline(each, depth + 1) for each in variable] if isinstance(variable, list | tuple) and depth < 8 else None
    )


def _filled(outline: Any, path: str, tensors: Mapping[str, Any]) -> Any:
    inner = f"{path}." if path else ""
    if isinstance(outline, dict):
        return {key: _filled(each, inner + key, tensors) for key, each in outline.items()}
    if isinstance(outline, list):
        return [_filled(each, f"{inner}{index}", tensors) for index, each in enumerate(outline)]
    return tensors.get(path) if outline is None else dict(zip(("type", "value"), outline, strict=True))
