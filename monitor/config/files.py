"""Reads a YAML or JSON config file into a mapping, within limits."""

from __future__ import annotations

import json
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any

import yaml

from monitor.config.errors import ConfigError
from monitor.wording import quoted

MAX_BYTES = 1 << 20
MAX_VALUES = 100_000
MAX_DEPTH = 20

TOO_DEEP = f"is nested more than {MAX_DEPTH} levels deep."
TOO_LARGE = f"is larger than {MAX_BYTES >> 20} MiB. Is it the right file?"
NOT_TEXT = "is not UTF-8 text. Save it as UTF-8."

#: Reads a file that is not JSON.
Load = Callable[[bytes], Any]


class TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to read. YAML would make 0.1 of a module named `0.10`."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first: [(tag, regex) for tag, regex in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self._depth = 0
        self._values = 0
        self._sizes: dict[int, int] = {}

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        """Counts an alias as all that it stands for, since a few lines can stand for billions."""
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise ValueError(TOO_DEEP)
        is_alias, before = self.check_event(yaml.AliasEvent), self._values
        node = super().compose_node(parent, index)
        self._depth -= 1
        self._values += self._sizes.get(id(node), MAX_VALUES) if is_alias else 1
        self._sizes[id(node)] = self._values - before
        if self._values > MAX_VALUES:
            raise ValueError(f"holds more than {MAX_VALUES} values.")
        if isinstance(node, yaml.MappingNode) and not is_alias:
            _unique([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        return node

    def scan_to_next_token(self) -> None:
        """YAML allows a tab wherever it does not indent, and PyYAML nowhere."""
        super().scan_to_next_token()
        while self.peek() == "\t":
            length = next(each for each in count() if self.peek(each) not in " \t")
            if self.allow_simple_key and not self.flow_level and self.peek(length) not in "#\r\n\0":
                return
            self.forward(length)
            super().scan_to_next_token()

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (AttributeError, LookupError):  # from the constructors of tags such as !!bool
            raise yaml.MarkedYAMLError(None, None, "this value does not fit its tag", node.start_mark) from None


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = {}
    for key, value in pairs:
        if key in mapping:
            raise ValueError(f"{quoted(key)} is given twice. Keep one.")
        mapping[key] = value
    return mapping


def _load(content: bytes) -> Any:
    return yaml.load(content, TextLoader)


def _parse(content: bytes, is_json: bool, load: Load) -> Any:
    if len(content) > MAX_BYTES:
        raise ValueError(TOO_LARGE)
    if not is_json:
        return load(content)
    try:
        return json.loads(content, object_pairs_hook=_unique)
    except json.JSONDecodeError as error:
        if not error.doc.strip():
            return None
        raise ValueError(f"line {error.lineno}, column {error.colno}: not valid JSON: {error.msg}.") from None


def _describe(error: yaml.YAMLError) -> str:
    if not isinstance(error, yaml.MarkedYAMLError) or error.problem_mark is None:
        return NOT_TEXT
    mark, problem = error.problem_mark, f"{error.context or ''} {error.problem}".strip()
    hint = ' Put quotes around a glob that starts with *, as in "*.act".' if "alias" in problem else ""
    hint += " Indent with spaces, not tabs." if "'\\t'" in problem else ""
    return f"line {mark.line + 1}, column {mark.column + 1}: not valid YAML: {problem}.{hint}"


def _place_of_odd_space(content: bytes) -> str:
    """A config that is copied from a page may have one, and YAML takes it for a letter."""
    before, space, _ = content.partition("\N{NO-BREAK SPACE}".encode())
    return f" Line {len((before + space).splitlines())} has a no-break space: type a plain one." if space else ""


def read_config_file(path: Path, load: Load = _load) -> dict[str, Any]:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(str(path), [f"cannot be read: {error.strerror}."]) from None
    return parse_config(text, str(path), path.suffix.lower() == ".json", load)


def parse_config(text: bytes, source: str, is_json: bool, load: Load = _load) -> dict[str, Any]:
    try:
        content = _parse(text, is_json, load)
        if not isinstance(content, dict | None):
            raise ValueError("should hold keys and values, such as `every: 10`.")
        return content or {}
    except yaml.YAMLError as error:
        problem = _describe(error) + _place_of_odd_space(text)
    except RecursionError:
        problem = TOO_DEEP
    except UnicodeError:
        problem = NOT_TEXT
    except ValueError as error:
        problem = str(error)
    raise ConfigError(source, [problem])
