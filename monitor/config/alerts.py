"""The config's `alerts`: each rule's options under its name, and where alerts go."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    Field,
    SecretStr,
    TypeAdapter,
    ValidationError,
    WrapValidator,
    create_model,
    model_validator,
)

from monitor.alerts import SEVERITIES, Alert
from monitor.config.section import Section, tidy_keys
from monitor.fields import as_word, as_words
from monitor.rules import RULES, Options
from monitor.rules.thresholds import REMINDER, Limit, check_tag, row_tag
from monitor.stats import STATISTICS
from monitor.wording import did_you_mean, quoted


def check_webhook(url: str) -> str:
    """The message never has the URL, which is a secret."""
    url = url.strip()
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not (is_valid and url.isascii() and url.isprintable() and " " not in url):
        raise ValueError("should be a whole http or https URL, such as https://hooks.slack.com/services/...")
    return url


def _stoppable(word: str) -> str:
    if word not in RULES and word not in SEVERITIES:
        raise ValueError(f"{quoted(word)} is neither a rule nor a severity.{did_you_mean(word, [*RULES, *SEVERITIES])}")
    if word in RULES and not RULES[word].has("check"):
        raise ValueError(f"{word} compares ranks, so no rank can stop on it. `trainermon watch` reports it.")
    return word


def _tidied(given: Any) -> Any:
    return (
        {key: value for key, value in tidy_keys(given).items() if value is not None}
        if isinstance(given, Mapping)
        else given
    )


def _checked_options(kind: type[Options], given: Any) -> Options:
    """A rule that is off can do without the options that have no default."""
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        is_only_missing = all(each["type"] == "missing" for each in error.errors())
        if is_only_missing and not TypeAdapter(bool).validate_python(given.get("enabled", True)):
            return kind.model_construct(enabled=False)
        raise


def _as_rule_options(kind: type[Options], given: Any, _handler: object) -> Options:
    """The handler would validate them again, and a plain validator would hide them from the JSON schema."""
    return given if isinstance(given, kind) else _checked_options(kind, _spelt_out(kind, given))


def _spelt_out(kind: type[Options], given: Any) -> Any:
    if isinstance(given, BaseModel):
        return given
    if isinstance(given, Mapping):
        spellings = {name.lower(): name for name in kind.model_fields}
        return {spellings.get(key, key): value for key, value in _tidied(given).items()}
    if as_word(given) in SEVERITIES:
        return {"severity": given}
    try:
        return {"enabled": TypeAdapter(bool).validate_python(given)}
    except ValidationError:
        raise ValueError("should be true, false, a severity, or a mapping of options.") from None


class _Delivery(Section):
    enabled: bool = True
    thresholds: dict[Annotated[str, AfterValidator(check_tag)], Annotated[Limit, BeforeValidator(_tidied)]] = Field(
        default_factory=dict
    )
    """Limits by tag. A tag may be a glob."""
    stop_on: Annotated[
        tuple[Annotated[str, BeforeValidator(as_word), AfterValidator(_stoppable)], ...], BeforeValidator(as_words)
    ] = ()
    """Rules, or severities, whose first alert raises `TrainingStopped`. A severity brings the graver ones."""
    webhook: (
        Annotated[SecretStr, AfterValidator(lambda url: SecretStr(check_webhook(url.get_secret_value())))] | None
    ) = Field(default=None, exclude=True)
    callback: Callable[[Alert], object] | None = Field(default=None, exclude=True, repr=False)


@functools.cache
def _schema_with_rules(rules: tuple[tuple[str, type[Options]], ...]) -> type[_Delivery]:
    """Users add rules after this module has loaded."""
    keys: dict[str, Any] = {
        name: (Annotated[kind, WrapValidator(functools.partial(_as_rule_options, kind))], None) for name, kind in rules
    }
    return create_model("alerts", __base__=_Delivery, **keys)


def current_schema() -> type[_Delivery]:
    return _schema_with_rules(tuple((name, RULES[name].Options) for name in RULES))


def keys_under(path: Sequence[str]) -> list[str]:
    if not path:
        return list(current_schema().model_fields)
    return list((RULES[path[0]].Options if path[0] in RULES else Limit).model_fields)


class AlertOptions(_Delivery):
    rules: dict[str, dict[str, Any]] = Field(default_factory=dict)
    """What was given under the rules' names."""

    @model_validator(mode="wrap")
    @classmethod
    def _gather_rules(cls, given: Any, validate: Any) -> Any:
        if isinstance(given, cls) or (isinstance(given, Mapping) and not given):
            return validate(given)
        checked = current_schema().model_validate(given)
        own = {name: getattr(checked, name) for name in _Delivery.model_fields}
        options = {name: getattr(checked, name) for name in sorted(checked.model_fields_set - own.keys())}
        return validate(own | {"rules": {name: each.model_dump(exclude_unset=True) for name, each in options.items()}})

    @classmethod
    def from_stored(cls, stored: Any) -> AlertOptions:
        """As a run's `attempt.json` has them. Rules and statistics that this process lacks are passed over."""
        given = stored if isinstance(stored, Mapping) else {}
        rules = {name: options for name, options in given.get("rules", {}).items() if name in RULES}
        limits = (given.get("thresholds") or {}).items()
        known = {tag: limit for tag, limit in limits if (parts := row_tag(tag)) is None or parts[1] in STATISTICS}
        return cls.model_validate({"enabled": given.get("enabled"), "thresholds": known, **rules})

    def rule_options(self) -> dict[str, Options]:
        given = {name: self.rules.get(name, {}) for name in RULES if self.enabled}
        if "threshold" in given:
            limits = given["threshold"].get("limits", {}) | self.thresholds
            given["threshold"] = {"enabled": bool(limits), **given["threshold"], "limits": limits}
        return {name: _checked_options(RULES[name].Options, options) for name, options in given.items()}

    def missing_options(self) -> list[str]:
        """Those of users' rules that have no default, and were not given."""
        fields = ((name, *each) for name in RULES for each in RULES[name].Options.model_fields.items())
        return [
            f"alerts.{name}.{key}: has no default, so it has to be given."
            for name, key, field in fields
            if field.is_required() and self._is_on(name) and key not in self.rules.get(name, {})
        ]

    def _is_on(self, name: str) -> bool:
        return self.enabled and self.rules.get(name, {}).get("enabled", True)

    def job_rules(self) -> list[str]:
        return [name for name, each in self.rule_options().items() if each.enabled and RULES[name].has("check_job")]

    def named_rules(self) -> list[str]:
        """Those that are on, and that the user counts on by name."""
        return [each for each in dict.fromkeys([*self.stop_on, *self.rules]) if each in RULES and self._is_on(each)]

    def stops_on(self, alert: Alert) -> bool:
        words = alert.rule, *SEVERITIES[SEVERITIES.index(alert.severity) :]
        return alert.kind != REMINDER and any(each in self.stop_on for each in words)

    def warnings(self) -> list[str]:
        off = [each for each in self.stop_on if not self._is_on(each)]
        said = [f"alerts.stop_on: {', '.join(off)} cannot stop training, as that is turned off."] if off else []
        is_unguarded = self.thresholds and not self._is_on("threshold")
        return said + (["alerts.thresholds guard nothing, as their rule is turned off."] if is_unguarded else [])

    def without_secrets(self) -> AlertOptions:
        return self.model_copy(update={"webhook": None, "callback": None})
