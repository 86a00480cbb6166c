"""`test`, `[` and `[[`. What asks about files, or about something unknown, is unknown."""

from __future__ import annotations

import operator
import re
import warnings
from collections.abc import Callable
from typing import Any

from monitor.setups.shell.arithmetic import calculate
from monitor.setups.shell.limits import MAX_DEPTH, TOO_DEEP, Refused
from monitor.setups.shell.patterns import with_plain_classes
from monitor.setups.shell.state import Status
from monitor.setups.shell.tokens import condition_words
from monitor.setups.shell.unknowns import is_known, is_loose
from monitor.setups.shell.words import Expander

_OF_NUMBERS: dict[str, Callable[[Any, Any], bool]] = {
    f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")
}
_BINARY = {*_OF_NUMBERS, "=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef"}
_UNARY = re.compile(r"-[a-hknoprstuvwxzGLNORS]")
_INTEGER = re.compile(r"\s*[-+]?[0-9]{1,18}\s*")
#: Python's regexes can take very long. These bounds, and no repeated group, keep one to milliseconds.
MAX_REGEX_REPEATS, MAX_REGEX_TEXT = 3, 64
_REPEAT = re.compile(r"[*+{]")


class _Malformed(Exception):
    """bash would complain, and the test would fail."""


def evaluate_test(expander: Expander, arguments: list[str]) -> Status:
    """`arguments` have been expanded."""
    result = _Test(expander, arguments, is_double=False).result()
    return expander.state.unknowns.description(f"[ {' '.join(arguments)} ]") if result is None else result


def evaluate_double_brackets(expander: Expander, source: str) -> Status:
    result = _Test(expander, [word for word, _ in condition_words(source)][:-1], is_double=True).result()
    return expander.state.described(source) if result is None else result


class _Test:
    """None stands for unknown."""

    def __init__(self, expander: Expander, words: list[str], is_double: bool) -> None:
        self._expander, self._words, self._is_double = expander, words[::-1], is_double
        self._and, self._or = ("&&", "||") if is_double else ("-a", "-o")
        expander.state.budget.spend(len(words))

    def result(self) -> bool | None:
        is_all_known = self._is_double or all(map(is_known, self._words))
        try:
            result = self._any(0) if self._words else False
            if self._words:
                raise _Malformed
        except _Malformed:
            return False if is_all_known else None
        return result

    def _take(self, word: str) -> bool:
        return self._words[-1:] == [word] and bool(self._words.pop())

    def _any(self, depth: int) -> bool | None:
        results = [self._all(depth)]
        while self._take(self._or):
            results.append(self._all(depth))
        return True if True in results else None if None in results else False

    def _all(self, depth: int) -> bool | None:
        results = [self._one(depth)]
        while self._take(self._and):
            results.append(self._one(depth))
        return False if False in results else None if None in results else True

    def _one(self, depth: int) -> bool | None:
        words = self._words
        if depth > MAX_DEPTH:
            raise Refused(TOO_DEEP)
        if not words:
            raise _Malformed
        if len(words) > 2 and words[-2] in _BINARY:
            return self._binary(words.pop(), words.pop(), words.pop())
        if len(words) > 1 and self._take("!"):
            return None if (result := self._one(depth + 1)) is None else not result
        if len(words) > 1 and self._take("("):
            result = self._any(depth + 1)
            if not self._take(")"):
                raise _Malformed
            return result
        symbol = words.pop() if len(words) > 1 and _UNARY.fullmatch(words[-1]) else "-n"
        text = self._text(words.pop())
        if symbol == "-v" and (variable := self._expander.state.get(text)):
            return bool(variable.elements) if all(map(is_known, variable.elements.values())) else None
        return None if symbol not in ("-n", "-z") or is_loose(text) else bool(text) == (symbol == "-n")

    def _text(self, word: str) -> str:
        return self._expander.text(word) if self._is_double else word

    def _binary(self, left: str, symbol: str, right: str) -> bool | None:
        if not is_known(text := self._text(left)):
            return None
        if symbol == "=~":
            return self._matches_regex(text, right)
        if self._is_double and symbol in ("=", "==", "!="):
            pattern = self._expander.pattern(right)
            return None if pattern is None else pattern.matches(text) != (symbol == "!=")
        if not is_known(other := self._text(right)):
            return None
        if symbol in ("=", "==", "!="):
            return (text == other) != (symbol == "!=")
        if symbol not in _OF_NUMBERS:
            return None  # the order of texts depends on the locale
        if self._is_double:
            numbers = [calculate(self._expander.state, each) for each in (text, other)]
            return None if str in map(type, numbers) else _OF_NUMBERS[symbol](*numbers)
        if not (_INTEGER.fullmatch(text) and _INTEGER.fullmatch(other)):
            raise _Malformed
        return _OF_NUMBERS[symbol](int(text), int(other))

    def _matches_regex(self, text: str, word: str) -> bool | None:
        pieces = self._expander.pieces(word, "bare")
        regex = with_plain_classes("".join(re.escape(part) if kind == "quoted" else part for part, kind in pieces))
        repeats = len(_REPEAT.findall(regex))
        is_risky = (
            repeats > MAX_REGEX_REPEATS or re.search(r"\)[*+{]", regex) or regex.count("?") + regex.count("(") > 8
        )
        if is_risky or not is_known(regex) or (repeats > 1 and len(text) > MAX_REGEX_TEXT):
            return None
        self._expander.state.budget.spend(len(regex) + len(text) ** (repeats + 1) // 20_000)
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error")
                return re.search(regex, text) is not None
        except (re.error, FutureWarning, OverflowError):
            return None
