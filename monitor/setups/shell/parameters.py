"""`$name`, and `${name...}` with its operators."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from monitor.setups.shell.state import ARGUMENTS, NAME, Variable
from monitor.setups.shell.tokens import end_of_brackets, end_of_part
from monitor.setups.shell.unknowns import GUARD, is_known, is_loose

if TYPE_CHECKING:
    from monitor.setups.shell.words import Expander

_HEAD = re.compile(rf"([#!]?)({NAME.pattern}|[0-9]{{1,9}}|[@*#?$!-])")
_OPERATOR = re.compile(r":?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|:|")
_RECASINGS: dict[str, Callable[[str], str]] = {
    "^^": str.upper,
    "@U": str.upper,
    ",,": str.lower,
    "@L": str.lower,
    "^": lambda text: text[:1].upper() + text[1:],
    ",": lambda text: text[:1].lower() + text[1:],
}


@dataclass(frozen=True)
class Operand:
    """The result is this word, which is still to be expanded."""

    word: str


class _Unknown(Exception):
    pass


def expand(expander: Expander, body: str, is_quoted: bool) -> list[str] | Operand:
    """`body` is what stands between the braces. The result has one text, except for `@`."""
    try:
        return _Expansion(expander, body).result(is_quoted)
    except _Unknown:
        return [expander.unknown(f"${{{body}}}")]


def key_in(expander: Expander, variable: Variable, subscript: str) -> int | str | None:
    """None if only running could tell."""
    if variable.is_associative:
        return key if is_known(key := expander.text(subscript)) else None
    if isinstance(index := expander.number(subscript), str):
        return None
    if index < 0:
        if any(map(is_loose, variable.elements.values())):
            return None
        index += variable.last_index + 1
    return index if index >= 0 else None


class _Expansion:
    def __init__(self, expander: Expander, body: str) -> None:
        if not (head := _HEAD.match(body)):
            raise _Unknown
        self._expander, self._state = expander, expander.state
        self._prefix, self._name = head.groups()
        end = end_of_brackets(body, head.end()) if body.startswith("[", head.end()) else head.end()
        self._subscript, self._rest = body[head.end() + 1 : end - 1] if end > head.end() else "", body[end:]
        self._reference = f"${{{body[:end]}}}" if self._subscript else f"${self._name}"

    @property
    def _spread(self) -> str:
        """`@` or `*` if all elements are meant."""
        return next((each for each in (self._name, self._subscript) if each in ("@", "*")), "")

    def result(self, is_quoted: bool) -> list[str] | Operand:
        if self._prefix == "!" and not self._subscript:
            self._follow_reference()
        values = self._values()
        symbol = found[0] if (found := _OPERATOR.match(self._rest)) else ""
        operand = self._rest[len(symbol) :]
        if symbol[-1:] in ("-", "=", "+"):
            chosen = self._conditional(values, symbol, operand, is_quoted)
            if isinstance(chosen, Operand):
                return chosen
            values = chosen
        elif values is None:
            if self._prefix or (self._rest and not symbol.endswith("?")):
                raise _Unknown
            values = [self._expander.unknown(self._reference)]
        elif self._prefix == "#":
            if any(map(is_loose, values)) if self._spread else not is_known("".join(values)):
                raise _Unknown
            return [str(len(values) if self._spread else len("".join(values)))]
        elif symbol == ":":
            values = self._slice(values, operand)
        elif self._rest and not symbol.endswith("?"):
            values = [self._edited(text, symbol, operand) for text in values]
        if self._spread == "@" or (self._spread and not is_quoted):
            return values
        self._state.budget.check(sum(map(len, values)))
        return [self._expander.separators()[:1].join(values)]

    def _follow_reference(self) -> None:
        target = "".join(self._values() or ())
        if not (NAME.fullmatch(target) or target.isdecimal()) or self._rest in ("@", "*"):
            raise _Unknown
        self._prefix, self._name, self._reference = "", target, f"${target}"

    def _values(self) -> list[str] | None:
        """None if it is the caller's, and empty if it is unset."""
        state, name = self._state, self._name
        if name == "?" and state.status is True:
            return ["0"]
        if name in ("?", "$", "!", "-", "0"):
            return [state.unknowns.value(f"${name}")]
        if (variable := state.get(name if NAME.fullmatch(name) else ARGUMENTS)) is None:
            return [state.unknowns.value("$#")] if name == "#" else None
        elements = variable.elements
        if name == "#" or (self._prefix == "!" and self._spread):
            if any(map(is_loose, elements.values())) or (variable.is_associative and len(elements) > 1):
                raise _Unknown
            return [str(len(elements))] if name == "#" else list(map(str, elements))
        if self._spread:
            return list(elements.values())
        key = int(name[:9]) - 1 if name.isdecimal() else 0
        if self._subscript:
            if self._prefix == "!" or (found := key_in(self._expander, variable, self._subscript)) is None:
                raise _Unknown
            if isinstance(found, str):
                return [elements[found]] if found in elements else []
            key = found
        if key:
            state.budget.spend(len(elements) // 64)
            # What may be no word, or several, moves those after it. A function's argument is taken for one.
            earlier = [text for at, text in elements.items() if int(at) < key]
            is_argument = name.isdecimal() and key in elements
            if any(map(GUARD.search if is_argument else is_loose, earlier)):
                raise _Unknown
        return [elements[key]] if key in elements else []

    def _conditional(self, values: list[str] | None, symbol: str, operand: str, is_quoted: bool) -> list[str] | Operand:
        state, expander, is_alternative = self._state, self._expander, symbol.endswith("+")
        state.redactor.learn(self._name, "" if is_alternative or "$" in operand else operand.strip("'\""))
        if values is None and not is_alternative and state.may_take_default(self._name):
            state.defaulted[self._name] = operand
            values = []
        given = [expander.unknown(self._reference)] if values is None else values
        is_open = values is None or (symbol[0] == ":" and bool(given) and all(map(is_loose, given)))
        if is_open:
            other, text = expander.text(operand, "quoted" if is_quoted else "bare"), " ".join(given)
            if not (is_alternative or other):
                return given
            sides = (other, "") if is_alternative else (text, other)
            result = state.unknowns.either(state.unknowns.description(f"{self._reference} is set"), *sides)
        elif any(given) or len(given) > (symbol[0] == ":"):
            return Operand(operand) if is_alternative else given
        elif is_alternative:
            return []
        elif symbol.endswith("-"):
            return Operand(operand)
        else:
            result = expander.text(operand, "quoted" if is_quoted else "bare")
        if symbol.endswith("=") and NAME.fullmatch(self._name):
            state.set_text(self._name, result)
        return [result]

    def _slice(self, values: list[str], operand: str) -> list[str]:
        first, colon, second = _partition(operand, ":")
        offset, length = self._expander.number(first), self._expander.number(second) if colon else None
        is_open = any(map(is_loose, values)) if self._spread else not is_known("".join(values))
        if is_open or isinstance(offset, str) or isinstance(length, str):
            raise _Unknown
        whole: list[str] | str = values if self._spread else "".join(values)
        if self._name in ("@", "*"):
            whole = [self._state.unknowns.value("$0"), *values]
        start = offset if offset >= 0 else len(whole) + offset
        part = whole[start : None if length is None else length if length < 0 else start + length]
        return [] if start < 0 else [part] if isinstance(part, str) else part

    def _edited(self, text: str, symbol: str, operand: str) -> str:
        word, _, replacement = _partition(operand, "/") if symbol.startswith("/") else (operand, "", "")
        if is_known(text) and self._rest in _RECASINGS:
            return _RECASINGS[self._rest](text)
        pattern = self._expander.pattern(word) if symbol[:1] in ("#", "%", "/") else None
        if pattern is None or not is_known(text):
            return self._state.unknowns.value(f"${{{text}{self._state.described(self._rest)}}}")
        # In bash 5.2, an & stands for the match. Before, it stood for itself.
        if "&" in replacement:
            raise _Unknown
        new = self._expander.text(replacement)
        if symbol in ("#", "##", "/#"):
            end = pattern.end_from(text, 0, is_longest=symbol != "#")
            return text if end is None else new + text[end:]
        if symbol in ("%", "%%", "/%"):
            start = pattern.start_of_suffix(text, is_longest=symbol != "%")
            return text if start is None else text[:start] + new
        return pattern.replaced(text, new, is_repeated=symbol == "//")


def _partition(text: str, separator: str) -> tuple[str, str, str]:
    """At the first one that is outside quotes and expansions."""
    at = 0
    while at < len(text) and text[at] != separator:
        at = end_of_part(text, at) if text[at] in "\\'\"`$" else at + 1
    return text[:at], text[at : at + 1], text[at + 1 :]
