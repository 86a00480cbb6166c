"""Parses a script into statements, with tree-sitter-bash.

The grammar is given an outline of the script, and words are later expanded from their text, as bash does it. The
grammar's own view of words departs from bash's: it cuts one in two at a continuation, for one.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise, takewhile

import tree_sitter_bash
from tree_sitter import Language, Node, Parser

from monitor.setups.shell.limits import MAX_DEPTH, TOO_DEEP, NotShell, Refused
from monitor.setups.shell.tokens import CLOSING_WORDS, LEADING_WORDS, NAMING_WORDS, Token, tokens

_BASH = Language(tree_sitter_bash.language())
_KEYWORDS = LEADING_WORDS | NAMING_WORDS | {"in"}
_COMPOUND = "compound_statement", "subshell", "if_statement", "for_statement", "case_statement"


@dataclass(frozen=True)
class Command:
    words: list[str]
    redirections: list[Token]
    start: int


@dataclass(frozen=True)
class Block:
    statements: list[Statement]


@dataclass(frozen=True)
class Apart:
    """Each runs in a shell of its own: in parentheses, in a pipeline or in the background."""

    statements: list[Statement]


@dataclass(frozen=True)
class Chain:
    first: Statement
    #: Each with `&&` or `||`.
    rest: list[tuple[str, Statement]]


@dataclass(frozen=True)
class Not:
    statement: Statement


@dataclass(frozen=True)
class If:
    #: Conditions, each with what it leads to.
    branches: list[tuple[Statement, Statement]]
    otherwise: Statement


@dataclass(frozen=True)
class While:
    condition: Statement
    body: Statement


@dataclass(frozen=True)
class For:
    #: A variable's name, or `((...; ...; ...))`.
    head: str
    words: list[str]
    body: Statement


@dataclass(frozen=True)
class Case:
    word: str
    #: Patterns, what they lead to, and `;;`, `;&` or `;;&`.
    items: list[tuple[list[str], Statement, str]]


@dataclass(frozen=True)
class Function:
    name: str
    body: Statement


@dataclass(frozen=True)
class Redirected:
    """As in `{ echo a; echo b; } > file`."""

    statement: Statement
    redirections: list[Token]


Statement = Command | Block | Apart | Chain | Not | If | While | For | Case | Function | Redirected


def parse(text: str) -> Statement:
    found = list(tokens(text))
    parts = list(_outline(found))
    starts = list(accumulate(map(len, parts), initial=0))
    root = Parser(_BASH).parse(f"{''.join(parts)}\n".encode()).root_node
    if root.has_error:
        while inner := next((child for child in root.children if child.has_error), None):
            root = inner
        token = found[min(bisect_left(starts, root.start_byte + 1), len(found)) - 1]
        raise NotShell(text, token.start, "a keyword or bracket is missing, or is out of place")
    return _Builder(found, starts).block(root.children, 0)


def _outline(found: list[Token]) -> Iterator[str]:
    """A part for each token: keywords and operators as they are, and `x` for any other word.

    Each command gets its `;` and each case its `;;`, as the grammar misreads some that bash lets go without.
    """
    previous, has_closed, awaits_patterns, is_pattern = "", False, False, False
    for position, token in enumerate(found):
        is_keyword = _is_keyword(token) and (token.text == "esac" or not is_pattern)
        is_open = has_closed or previous == "x"
        shown = token.text if is_keyword or token.kind == "operator" else "x"
        if shown == "\n":
            shown = ";" if is_open and not _follows_a_name(found, position) else ""
        elif shown in ("time", "!") or (shown == "(" and is_pattern) or _begins_an_empty_list(found, position):
            shown = ""
        if not shown or (token.kind == "redirection" and has_closed):
            yield ""
            continue
        ends_a_subshell = shown == ")" and not is_pattern and previous != "("
        if shown == "esac" and not is_pattern:
            yield " ;; esac"
        elif (is_keyword and is_open and shown not in ("in", "{")) or (ends_a_subshell and has_closed):
            yield f" ; {shown}"
        else:
            yield f" {shown}"
        begins_patterns = shown in (";;", ";&", ";;&") or (shown == "in" and awaits_patterns)
        is_pattern = begins_patterns or (is_pattern and shown not in (")", "esac"))
        awaits_patterns = shown == "case" or (awaits_patterns and shown != "in")
        previous, has_closed = shown, shown in CLOSING_WORDS or ends_a_subshell


def _is_keyword(token: Token) -> bool:
    return token.kind == "word" and token.is_first and token.text in _KEYWORDS


def _follows_a_name(found: list[Token], position: int) -> bool:
    return position >= 2 and _is_keyword(found[position - 2]) and found[position - 2].text in NAMING_WORDS


def _begins_an_empty_list(found: list[Token], position: int) -> bool:
    if found[position].text != "in" or not _follows_a_name(found, position) or position + 1 == len(found):
        return False
    return found[position - 2].text == "for" and found[position + 1].kind == "operator"


class _Builder:
    def __init__(self, found: list[Token], starts: list[int]) -> None:
        """`starts` has the place of each token's part in the outline."""
        self._tokens, self._starts = found, starts
        self._negated = {after.start for token, after in pairwise(found) if _is_keyword(token) and token.text == "!"}

    def block(self, nodes: Iterable[Node], depth: int) -> Statement:
        statements: list[Statement] = []
        for node in nodes:
            if node.is_named:
                statements.append(self._statement(node, depth + 1))
            elif node.type == "&":
                statements[-1] = Apart(statements[-1:])
        return statements[0] if len(statements) == 1 else Block(statements)

    def _statement(self, node: Node, depth: int) -> Statement:
        if depth > MAX_DEPTH:
            raise Refused(TOO_DEEP)
        start = self._tokens[self._position(node)].start
        if node.type != "list" and start in self._negated:
            self._negated.remove(start)
            return Not(self._statement(node, depth))
        statement = self._bare(node, depth)
        if node.type in _COMPOUND and (redirections := self._redirections_after(node)):
            return Redirected(statement, redirections)
        return statement

    def _redirections_after(self, node: Node) -> list[Token]:
        following = (self._tokens[at] for at in range(bisect_left(self._starts, node.end_byte), len(self._tokens)))
        return list(takewhile(lambda token: token.kind == "redirection", following))

    def _bare(self, node: Node, depth: int) -> Statement:
        """Without a `!` before it, or the redirections after its closing word."""
        start, children = self._tokens[first_token := self._position(node)].start, node.children
        match node.type:
            case "command":
                found = self._within(node)
                words = [token.text for token in found if token.kind == "word"]
                if any(token.kind == "operator" for token in found):
                    raise Refused("has a bracket where a word should be.")
                return Command(words, [token for token in found if token.kind == "redirection"], start)
            case "compound_statement" | "do_group":
                return self.block(children, depth)
            case "subshell":
                return Apart([self.block(children, depth)])
            case "pipeline":
                return Apart([self._statement(each, depth + 1) for each in _unchained(node) if each.is_named])
            case "list":
                first, *rest = _unchained(node)
                links = zip(rest[::2], rest[1::2], strict=True)
                linked = [(operator.type, self._statement(each, depth + 1)) for operator, each in links]
                return Chain(self._statement(first, depth + 1), linked)
            case "if_statement":
                return self._if(node, depth)
            case "while_statement":
                condition = self.block(children[:-1], depth)
                body = self.block(children[-1:], depth)
                return While(Not(condition) if children[0].type == "until" else condition, body)
            case "for_statement":
                head, *words = self._words(each for each in children[:-1] if each.is_named)
                has_list = self._tokens[first_token + 2].text == "in"
                return For(head, words if has_list else ['"$@"'], self.block(children[-1:], depth))
            case "case_statement":
                items = [self._case_item(each, depth) for each in children if each.type == "case_item"]
                return Case(self._words(children[1:2])[0], items)
            case "function_definition":
                name, *definition = node.named_children
                return Function(self._words([name])[0], self.block(definition, depth))
        raise Refused(f"has a {node.type.replace('_', ' ')} where a command should be.")

    def _if(self, node: Node, depth: int) -> If:
        clauses = [each for each in node.children if each.type in ("elif_clause", "else_clause")]
        own = [each for each in node.children if each.type not in ("elif_clause", "else_clause")]
        branches, otherwise = [], self.block([], depth)
        for children in [own, *(clause.children for clause in clauses)]:
            if children[0].type == "else":
                otherwise = self.block(children, depth)
            else:
                then = [each.type for each in children].index("then")
                branches.append((self.block(children[:then], depth), self.block(children[then:], depth)))
        return If(branches, otherwise)

    def _case_item(self, node: Node, depth: int) -> tuple[list[str], Statement, str]:
        children = node.children
        close = [each.type for each in children].index(")")
        patterns = self._words(each for each in children[:close] if each.is_named)
        ending = children[-1].type if children[-1].type in (";&", ";;&") else ";;"
        return patterns, self.block(children[close:], depth), ending

    def _position(self, node: Node) -> int:
        """Of its first token, whose part begins with a space."""
        return bisect_left(self._starts, node.start_byte) - 1

    def _within(self, node: Node) -> list[Token]:
        return self._tokens[self._position(node) : bisect_left(self._starts, node.end_byte)]

    def _words(self, nodes: Iterable[Node]) -> list[str]:
        return [token.text for node in nodes for token in self._within(node) if token.kind == "word"]


def _unchained(node: Node) -> Iterator[Node]:
    """The grammar nests `a && b && c` to one side, however long it is."""
    waiting = [node]
    while waiting:
        if (each := waiting.pop()).type == node.type:
            waiting += reversed(each.children)
        else:
            yield each
