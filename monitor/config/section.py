"""What every part of the config has in common: keys as people write them, and `true` for a whole section."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, TypeAdapter, ValidationError, model_validator

from monitor.wording import quoted

_SWITCH = TypeAdapter(bool)


def tidy_keys(given: Mapping[Any, Any]) -> dict[str, Any]:
    """Keys in lower case with underscores. Two spellings of one key are an error."""
    tidy: dict[str, Any] = {}
    for key, value in given.items():
        name = str(key).strip().lower().replace("-", "_")
        if name in tidy:
            raise ValueError(f"{quoted(name)} is given twice. Keep one.")
        tidy[name] = value
    return tidy


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True)

    @classmethod
    def without_blanks(cls, given: Mapping[Any, Any]) -> dict[str, Any]:
        """A key with no value keeps its default. An unknown one stays, to be reported."""
        return {k: v for k, v in tidy_keys(given).items() if v is not None or k not in cls.model_fields}

    @model_validator(mode="before")
    @classmethod
    def _as_mapping(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            return cls.without_blanks(given)
        if isinstance(given, cls) or "enabled" not in cls.model_fields:
            return given
        try:
            return {"enabled": _SWITCH.validate_python(given)}
        except ValidationError:
            options = ", ".join(name for name in cls.model_fields if name != "enabled")
            raise ValueError(f"should be true, false, or a mapping of options ({options}).") from None
