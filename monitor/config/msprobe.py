"""msprobe's config keys, of its v1 and v2, and what each means here. No other part of the config knows them."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Annotated, Any, Literal, get_args

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from monitor.config.section import Section, tidy_keys
from monitor.fields import Count, Ranks, Regexes, Step, as_list, as_word, as_words
from monitor.records import ROOT
from monitor.wording import did_you_mean, quoted

if TYPE_CHECKING:
    from monitor.config.schema import Config

#: Those that have a column of numbers. `shape` and `dtype` are always added.
OPS = "norm", "min", "max", "mean", "zeros", "nans", "id"
FOREVER = 100_000_000
MonitorName = Literal["module", "weight_grad", "optimizer", "param", "cc"]
Words = Annotated[tuple[Annotated[str, BeforeValidator(as_word)], ...], BeforeValidator(as_words)]
Names = Annotated[
    tuple[str, ...], BeforeValidator(lambda given: list(given) if isinstance(given, Mapping) else as_list(given))
]

_V2_OPS = "min", "max", "mean", "norm", "nans"
_SWITCHES = (
    "xy_distribution", "wg_distribution", "param_distribution", "mv_distribution", "mg_direction", "cc_distribution",
    "recording_l2_features", "print_struct", "monitors",
)  # fmt: skip
#: Keys that have no effect here, with the reason.
_UNHONOURED = {
    "ur_distribution": "msprobe 26.2 ignores it too; weights.updates records the real updates",
    "mg_distribution": "msprobe ignores it too",
    "stack_info": "no call stacks of modules are kept",
    "append_output": "tables go to a new folder",
    "async_write": "writing is always on a thread of its own",
}
#: One of these could as well be a slip in a config of our own, so alone it marks nothing.
_AMBIGUOUS = {"targets", "eps", "start_step", "stop_step", "rank", "alert", "dynamic", "ignored"}


class Collectives(Section):
    enable: bool = False
    cc_codeline: Regexes = ()
    cc_pre_hook: bool = False
    cc_log_only: bool = False


class AnomalyRule(Section):
    rule_name: Literal["AnomalyTurbulence", "AnomalyNan"]
    args: dict[Literal["threshold"], Annotated[float, Field(ge=0)] | None] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _has_its_threshold(self) -> AnomalyRule:
        if self.rule_name == "AnomalyTurbulence" and self.args.get("threshold") is None:
            raise ValueError('AnomalyTurbulence needs a threshold, such as "args": {"threshold": 0.5}.')
        return self


class Anomalies(Section):
    rules: tuple[AnomalyRule, ...] = ()
    dump: bool = False


class Monitor(Collectives):
    """A section of a v2 config. Each takes some of these keys."""

    enabled: bool | None = None
    ops: Annotated[Words, AfterValidator(lambda ops: ops or _V2_OPS)] = _V2_OPS
    targets: Names = ()
    eps: float | None = None
    monitor_mbs_grad: bool = False
    micro_batch_number: Count | None = None
    grad_acc_steps: Count | None = None
    mv_distribution: bool = True
    param_distribution: bool = True
    module_ranks: Ranks = None

    @model_validator(mode="before")
    @classmethod
    def _unnest(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and isinstance(given.get("cc_distribution"), Mapping):
            return {key: value for key, value in given.items() if key != "cc_distribution"} | given["cc_distribution"]
        return given


class MsprobeOptions(Section):
    """What msprobe's own files are made from. docs/msprobe.md explains the keys."""

    targets: Names = ()
    xy_distribution: bool = False
    all_xy: bool = False
    forward_only: bool = False
    backward_only: bool = False
    wg_distribution: bool = False
    monitor_mbs_grad: bool = False
    param_distribution: bool = False
    mv_distribution: bool = False
    mg_direction: bool = False
    cc_distribution: Collectives = Collectives()
    recording_l2_features: bool = False
    l2_targets: dict[
        Literal["linear_hook", "attention_hook", "moe_router_weight_hook", "moe_router_logit_hook"], Names
    ] = Field(default_factory=dict)
    sa_order: Annotated[Literal["s,b,h,d", "b,s,h,d"], BeforeValidator(lambda text: str(text).replace(" ", ""))] = (
        "s,b,h,d"
    )
    ops: Words = ("norm",)
    module_ranks: Ranks = None
    step_interval: Count = 1
    collect_times: Step = FOREVER
    format: Annotated[Literal["csv", "tensorboard", "api"], BeforeValidator(as_word)] = "csv"
    ndigits: int = Field(default=6, ge=0, le=20)
    step_count_per_record: Count = 1
    squash_name: bool = False
    print_struct: bool = False
    dynamic_on: bool = False
    alert: Anomalies = Anomalies()

    framework: Annotated[Literal["pytorch", "pt", "torch", "mindspore", "ms"], BeforeValidator(as_word)] = "pytorch"
    rank: Ranks = None
    patch_optimizer_step: bool = True
    monitors: dict[MonitorName, Monitor] | None = None

    dynamic: bool = False
    """Whether DYNAMIC_MONITOR was set."""
    ignored: tuple[str, ...] = Field(default=(), exclude=True)

    def monitor(self, name: str) -> Monitor | None:
        """That section of a v2 config, if it is on."""
        section = (self.monitors or {}).get(name)  # type: ignore[call-overload]
        return section if section and (name == "module" if section.enabled is None else section.enabled) else None

    def all_ops(self) -> set[str]:
        return {op for each in self.monitors.values() for op in each.ops} if self.monitors else set(self.ops)

    def warnings(self) -> list[str]:
        unknown = self.all_ops() - {*OPS, "shape", "dtype"}
        parts = [*self.ignored, *(f"{quoted(op)} in ops (unknown)" for op in sorted(unknown))]
        if self.format == "api":
            parts.append('format "api" (TensorBoard and the store are written; "csv" adds the tables)')
        if not self.patch_optimizer_step:
            parts.append("patch_optimizer_step (each step of an optimizer that start() was given is a step here)")
        if self.recording_l2_features and not self.l2_targets:
            parts.append("recording_l2_features (without l2_targets)")
        if self.xy_distribution and self.forward_only and self.backward_only:
            parts.append("the tables of xy_distribution (with both forward_only and backward_only)")
        if not (self.collect_times or self.dynamic):
            parts.append("all of it (collect_times is 0)")
        unset = [name for name, each in (self.monitors or {}).items() if each.enabled is None and name != "module"]
        parts += [f"monitors.{name} (without `enabled: true`)" for name in unset]
        said = [f"these parts of msprobe's config have no effect: {', '.join(parts)}."] if parts else []
        waiting = "DYNAMIC_MONITOR is set, so nothing is recorded until the config is saved with `dynamic_on: true`."
        return said + ([waiting] if self.dynamic and not self.dynamic_on else [])


ALL_KEYS = [key for each in (MsprobeOptions, Monitor, Anomalies, AnomalyRule) for key in each.model_fields]
_NESTED_KEYS: dict[str, Collection[str]] = {
    "alert": Anomalies.model_fields,
    "monitors": get_args(MonitorName),
    "monitors.*": {*Monitor.model_fields, "cc_distribution"},
}


def split(given: dict[str, Any], own_keys: set[str]) -> tuple[dict[str, Any], dict[str, Any] | None]:
    """The keys that mean the same here, and those of msprobe's alone, if it is one of its configs."""
    ours = {"output_dir": folder} if (folder := os.environ.get("MONITOR_OUTPUT_DIR")) else {}
    has_rules = isinstance(given.get("alert"), Mapping) and "rules" in given["alert"]
    is_marked = not given.keys().isdisjoint({*MsprobeOptions.model_fields, *_UNHONOURED} - _AMBIGUOUS)
    if not (is_marked or has_rules or isinstance(given.get("targets"), Mapping)):
        return (given if given.get("output_dir") else given | ours), None
    theirs: dict[str, Any] = {"ignored": []}
    for key, value in given.items():
        if key in MsprobeOptions.model_fields and not (key == "targets" and isinstance(value, list | tuple | str)):
            theirs[key] = _known_part(key, value, theirs["ignored"])
        elif key in own_keys:
            ours[key] = value
        elif key not in _UNHONOURED:
            nearest = did_you_mean(key, [*MsprobeOptions.model_fields, *own_keys], cutoff=0.7)
            theirs["ignored"].append(f"{quoted(key)} (unknown.{nearest})" if nearest else f"{quoted(key)} (unknown)")
        elif value and as_word(value) != "false":
            theirs["ignored"].append(f"{key} ({_UNHONOURED[key]})")
    # msprobe's v2 knows neither the variable nor the key.
    can_be_dynamic = "monitors" not in given or "dynamic_on" in given
    if can_be_dynamic and os.environ.get("DYNAMIC_MONITOR", "").strip().lower() == "true":
        theirs["dynamic"] = True
    return ours, theirs


def _known_part(path: str, value: Any, ignored: list[str]) -> Any:
    """msprobe passes over unknown keys in these sections, as it does at the top."""
    known = _NESTED_KEYS.get("monitors.*" if re.fullmatch(r"monitors\.\w+", path) else path)
    if known is None or not isinstance(value, Mapping):
        return value
    given = {key: each for key, each in tidy_keys(value).items() if each is not None}
    ignored += [f"{quoted(f'{path}.{key}')} (unknown)" for key in given if key not in known]
    return {key: _known_part(f"{path}.{key}", each, ignored) for key, each in given.items() if key in known}


def translate(options: MsprobeOptions, ours: Mapping[str, Any]) -> dict[str, Any]:
    """The same wishes in our own keys. A config that turns nothing on, such as `format: csv` alone, gets everything."""
    keys: dict[str, Any] = {"write_every": 1, "every": options.step_interval}
    if options.model_fields_set.isdisjoint(_SWITCHES):
        options = options.model_copy(update=dict.fromkeys(_SWITCHES[:4], True))
        keys |= {"targets": _globs(options, "parameters", 1)} if options.targets else {}
    else:
        keys |= _probes_of_v1(options, 1) if options.monitors is None else _probes_of_v2(options)
    ops = options.all_ops()
    if (options.monitors or "ops" in options.model_fields_set) and (stats := [op for op in OPS[:-1] if op in ops]):
        keys["stats"] = stats
    if ranks := options.module_ranks or options.rank:
        keys["ranks"] = ranks
    start, every = str(ours.get("start_step") or 0), str(ours.get("every") or options.step_interval)
    if 0 < options.collect_times < FOREVER and start.isdecimal() and every.isdecimal():
        keys["stop_step"] = int(start) + options.collect_times * int(every)
        # v2 has that key too, and stops at the earlier of the two.
        if options.monitors is not None and (stop := str(ours.get("stop_step"))).isdecimal():
            ours = {**ours, "stop_step": min(int(stop), keys["stop_step"])}
    return keys | ({"reload": True} if options.dynamic else {}) | dict(ours) | {"msprobe": options}


def _probes_of_v1(options: MsprobeOptions, chunks: int) -> dict[str, Any]:
    modules: dict[str, Any] = {"gradients": not options.forward_only}
    if options.targets and not options.all_xy:
        # msprobe takes a module without its children.
        names = _globs(options, "modules", chunks)
        leaves = [name for name in names if not any(other.startswith(f"{name}.") for other in names)]
        modules |= {"targets": names, "exclude": [f"{name}.*" for name in leaves]}
    parameters = {"targets": _globs(options, "parameters", chunks)} if options.targets else {"enabled": True}
    hooks = set(options.l2_targets) if options.recording_l2_features else set()
    features = {
        "attention": "attention_hook" in hooks,
        "routers": any(hook.startswith("moe") for hook in hooks),
        "spectra": "linear_hook" in hooks,
        "signs": options.mg_direction,
    }
    return {
        "activations": options.xy_distribution and modules,
        "inputs": options.xy_distribution and modules,
        "gradients": options.wg_distribution and {**parameters, "applied": True},
        "weights": options.param_distribution and parameters,
        "optimizer": options.mv_distribution and parameters,
        "collectives": options.cc_distribution.enable and _collectives(options.cc_distribution),
        "features": any(features.values()) and {**features, "ranges": False, "slow_every": options.step_interval},
    }


def _probes_of_v2(options: MsprobeOptions) -> dict[str, Any]:
    module, optimizer, param, cc = map(options.monitor, ("module", "optimizer", "param", "cc"))
    globs = [f"*{glob.escape(_unwrapped(part))}*" for part in module.targets] if module else []
    modules = module is not None and ({"targets": globs} if globs else True)
    return {
        "activations": modules,
        "inputs": modules,
        "gradients": options.monitor("weight_grad") is not None and {"applied": True},
        "weights": param is not None and param.param_distribution,
        "optimizer": optimizer is not None and optimizer.mv_distribution,
        "collectives": cc is not None and _collectives(cc),
    }


def _collectives(options: Collectives) -> dict[str, Any]:
    return {"include": options.cc_codeline, "pre": options.cc_pre_hook, "log_only": options.cc_log_only}


def _globs(options: MsprobeOptions, what: str, chunks: int) -> list[str]:
    globs = []
    for target in options.targets:
        chunk, colon, name = target.partition(":") if re.match(r"\d+:", target) else ("", "", target)
        prefix = "" if chunks == 1 else f"{chunk}." if colon else "*."
        name = glob.escape(_unwrapped(name))
        if options.squash_name:
            prefix += "*"
        globs.append(prefix + (f"{name}*" if what == "parameters" else name or ROOT))
    return globs


def _unwrapped(name: str) -> str:
    """Without what `torch_private.WRAPPED_CHILDREN` lists, which a config is read without importing."""
    name = re.sub(r"(?<![^.])_(orig_mod|((fsdp|checkpoint|dmp)_wrapped|forward)_module)\.", "", name)
    return re.sub(r"^(module(\.|$))+", "", name)


def settled(config: Config, first_step: int, step: int, chunks: int) -> Config:
    """Fills in what depends on where training began and is now, and on how many model chunks there are."""
    if (options := config.msprobe) is None:
        return config
    keys: dict[str, Any] = {}
    if chunks > 1 and options.targets and options.monitors is None:
        for name, given in _probes_of_v1(options, chunks).items():
            globs = {key: tuple(given[key]) for key in ("targets", "exclude") if given and key in given}
            keys[name] = getattr(config, name).model_copy(update=globs)
    start = keys["start_step"] = step if options.dynamic else config.start_step
    length = options.collect_times * config.every
    # After a resume, v1 counts from there.
    if config.stop_step == config.start_step + length and (options.dynamic or options.monitors is None):
        keys["stop_step"] = max(start, first_step + (start - first_step) % config.every) + length
    if not options.collect_times or (options.dynamic and not options.dynamic_on):
        keys |= {"ranks": (), "stop_step": None}
    return config.model_copy(update=keys)
