"""bash's arithmetic: C's operators on 64-bit integers."""

from __future__ import annotations

import operator
import re
import string
from collections.abc import Callable

from monitor.setups.shell.limits import MAX_DEPTH, TOO_DEEP, Refused
from monitor.setups.shell.state import NAME, State

_TOKEN = re.compile(r"[0-9][\w#@]*|[A-Za-z_]\w*|\*\*|\+\+|--|&&|\|\||<<=?|>>=?|[-+*/%&|^<>=!]=|\S", re.ASCII)
_ASSIGNED = re.compile(r"\b([A-Za-z_]\w*)\s*(?:\+\+|--|(?:[-+*/%&|^]|<<|>>)?=(?!=))|(?:\+\+|--)\s*([A-Za-z_]\w*)")
_BARE_NAME = re.compile(r"(?<![\w#])[A-Za-z_]\w*", re.ASCII)
_ASSIGNMENTS = {"=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>="}
_DIGITS = f"{string.digits}{string.ascii_lowercase}{string.ascii_uppercase}@_"
_RANGE = 1 << 64


class _Unknown(Exception):
    """Only running could tell, or bash would complain."""


def _quotient(a: int, b: int) -> int:
    if not b:
        raise _Unknown
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _power(a: int, b: int) -> int:
    if b < 0:
        raise _Unknown
    return pow(a, b, _RANGE)


#: From the loosest to the tightest.
_LEVELS: list[dict[str, Callable[[int, int], int]]] = [
    {"||": lambda a, b: bool(a or b)},
    {"&&": lambda a, b: bool(a and b)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda a, b: a << b % 64, ">>": lambda a, b: a >> b % 64},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _quotient, "%": lambda a, b: a - b * _quotient(a, b)},
    {"**": _power},
]
_BINARY = {symbol: (level, function) for level, each in enumerate(_LEVELS) for symbol, function in each.items()}
_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": int, "!": operator.not_, "~": operator.invert}


def calculate(state: State, expression: str) -> int | str:
    """The number, or the mark that stands for it. `expression` has been expanded."""
    try:
        return _Calculation(state, expression, 0).result()
    except _Unknown:
        description = state.described(_BARE_NAME.sub(r"${\g<0>}", expression))
    for names in _ASSIGNED.findall(expression):
        state.forget("".join(names), f"${''.join(names)} after (({description}))")
    return state.unknowns.value(f"$(({description}))")


def _wrapped(number: int) -> int:
    return (number + _RANGE // 2) % _RANGE - _RANGE // 2


def _literal(token: str) -> int:
    if "#" in token:
        given, _, digits = token.partition("#")
        base = int(given) if given.isdecimal() and len(given) < 3 else 0
    elif token[:2].lower() == "0x":
        base, digits = 16, token[2:]
    else:
        base, digits = 8 if token[0] == "0" else 10, token
    number = 0
    for digit in map(_DIGITS.find, digits.lower() if base <= 36 else digits):
        if not 0 <= digit < base:
            raise _Unknown
        number = _wrapped(number * base + digit)
    return number


class _Calculation:
    """Each method takes `is_live`, which is false on the side of `&&`, `||` or `?` that is not evaluated."""

    def __init__(self, state: State, expression: str, depth: int) -> None:
        self._state, self._depth = state, depth
        #: Backwards, above an empty one.
        self._tokens: list[str] = ["", *reversed(_TOKEN.findall(expression))]
        state.budget.spend(len(self._tokens) // 2)

    def result(self) -> int:
        number = self._sequence(True) if self._tokens[-1] else 0
        if self._tokens[-1]:
            raise _Unknown
        return number

    def _take(self, *symbols: str) -> str:
        return self._tokens.pop() if self._tokens[-1] in symbols else ""

    def _expect(self, symbol: str) -> None:
        if not self._take(symbol):
            raise _Unknown

    def _sequence(self, is_live: bool) -> int:
        number = self._choice(is_live)
        while self._take(","):
            number = self._choice(is_live)
        return number

    def _choice(self, is_live: bool) -> int:
        number = self._binary(0, is_live)
        if not self._take("?"):
            return number
        first = self._sequence(is_live and bool(number))
        self._expect(":")
        second = self._choice(is_live and not number)
        return first if number else second

    def _binary(self, loosest: int, is_live: bool) -> int:
        left = self._operand(is_live)
        while True:
            if self._tokens[-1] in ("++", "--"):
                self._tokens[-1:] = self._tokens[-1]
            if (symbol := self._tokens[-1]) not in _BINARY or _BINARY[symbol][0] < loosest:
                return left
            level, function = _BINARY[self._tokens.pop()]
            is_settled = (symbol == "&&" and not left) or (symbol == "||" and bool(left))
            right = self._binary(level + (symbol != "**"), is_live and not is_settled)
            left = _wrapped(function(left, right)) if is_live else 0

    def _operand(self, is_live: bool) -> int:
        self._depth += 1
        if self._depth > MAX_DEPTH:
            raise Refused(TOO_DEEP)
        if not (token := self._tokens[-1]):
            raise _Unknown
        self._tokens.pop()
        if token == "(":
            number = self._sequence(is_live)
            self._expect(")")
        elif token in ("++", "--") and NAME.fullmatch(self._tokens[-1]):
            number = self._variable(self._tokens.pop(), is_live, 1 if token == "++" else -1)
        elif token in _UNARY or token in ("++", "--"):
            number = _wrapped(_UNARY.get(token, int)(self._operand(is_live)))
        elif NAME.fullmatch(token):
            number = self._variable(token, is_live, 0)
        elif token[0] in string.digits:
            number = _literal(token)
        else:
            raise _Unknown
        self._depth -= 1
        return number

    def _variable(self, name: str, is_live: bool, increment: int) -> int:
        index = 0
        if self._take("["):
            index = self._sequence(is_live)
            self._expect("]")
        symbol = "" if increment else self._take("++", "--", *_ASSIGNMENTS)
        given = self._choice(is_live) if symbol in _ASSIGNMENTS else 0
        if not is_live:
            return 0
        old = 0 if symbol == "=" else self._value(name, index)
        if symbol in _ASSIGNMENTS:
            new = given if symbol == "=" else _BINARY[symbol[:-1]][1](old, given)
        else:
            new = old + increment + (symbol == "++") - (symbol == "--")
        if symbol or increment:
            self._state.set_text(name, str(_wrapped(new)), index)
        return old if symbol in ("++", "--") else _wrapped(new)

    def _value(self, name: str, index: int) -> int:
        variable = self._state.get(name)
        if variable is None or variable.is_associative or index < 0:
            raise _Unknown
        if index and not all(each.isascii() for each in variable.elements.values()):
            raise _Unknown
        if self._depth == MAX_DEPTH - 1:
            raise _Unknown  # as when a variable holds its own name
        return _Calculation(self._state, variable.elements.get(index, ""), self._depth).result()
