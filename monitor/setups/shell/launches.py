"""The settings of one command that starts a program."""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from monitor.config import ConfigError
from monitor.config.files import parse_config
from monitor.setups import foreign_yaml
from monitor.setups.arguments import is_override, read_arguments, split_option
from monitor.setups.configs import flattened
from monitor.setups.redaction import HIDDEN, names_a_secret
from monitor.setups.shell import surroundings
from monitor.setups.shell.files import EDITS, TEXT, note_passed, written_file
from monitor.setups.shell.launchers import CONFIG_SUFFIXES, STRAY, Start, in_short
from monitor.setups.shell.state import State
from monitor.setups.shell.unknowns import GUARD, is_loose
from monitor.setups.values import Setup, typed, under

_IS_WRITTEN_TO = re.compile(r"(?:(?:\b|_)log|\b(?:output|error))(?:_?(?:file|path|dir))?$")
#: One word, or any number with no `=` or `:` before a value.
_BARE = re.compile(r"[^\s{]*\s*|(?s:(?!.*[:=]\s*[^\s=]).*)")
_LIST_OF_NUMBERS = re.compile(r"\[[][\d\s.,eE+-]*")
_COMMENT_LINE = re.compile(r"^[ \t]*#.*", re.MULTILINE)
#: A word that labels what follows without `=` or `:`, as in `[credentials]` and a netrc's `password x`.
_LOOSE_WORD = re.compile(r"(?<![\w-])[\w-]{1,100}(?![\w-]|\W{0,3}[=:])(?=[^\r\n]{0,200}?[^\s])")
#: These label what follows also from a comment or the end of a line, where `token` and `pass` mean other things.
_PLAIN_LABEL = re.compile(r"(?:password|secret|credential)s?\b(?!\W{0,3}[=:])", re.IGNORECASE)


def setup_of(start: Start, state: State) -> Setup:
    """Its texts still hold marks."""
    # `python -u -m torch.distributed.run` is torchrun.
    names = " ".join(launcher.name for launcher in start.launchers).replace("python torchrun", "torchrun")
    setup: Setup = {"launcher.command": names or None, "launcher.script": start.words[0]}
    for launcher in reversed(start.launchers):
        for key, value in _settled(launcher.options, state).items():
            setup[f"launcher.{launcher.name}.{key}" if f"launcher.{key}" in setup else f"launcher.{key}"] = value
    arguments, stray = _without_stray(start.words[1:], state)
    setup |= _settled(read_arguments(arguments), state) | ({STRAY: stray} if stray else {})
    environment = of_environment(start.environment_from(state.exported()))
    setup |= (inside := _of_files_in(setup, state) | _of_configs_in(environment, state))
    # A launcher's config may name another, as Accelerate's names DeepSpeed's.
    setup |= _of_configs_in(inside, state)
    return setup | surroundings.setup_in(state, start.binaries) | environment


def _of_configs_in(setup: Setup, state: State) -> Setup:
    """Without the files that hold no settings, as one with a bare credential does."""
    paths = {key: each for key, each in setup.items() if str(each).endswith(CONFIG_SUFFIXES)}
    return _of_files_in({key: each for key, each in paths.items() if not _is_bare(str(each), state)}, state)


def _is_bare(path: str, state: State) -> bool:
    file = written_file(path, state)
    text = None if file is None else file.elements.get(TEXT)
    return text is not None and bool(_BARE.fullmatch(text)) and not _LIST_OF_NUMBERS.fullmatch(text)


def _of_files_in(setup: Setup, state: State) -> Setup:
    """What the script has written to the files that these settings name."""
    found: Setup = {}
    for key, value in setup.items():
        words = [] if _IS_WRITTEN_TO.search(key) else value if isinstance(value, list) else [value]
        files = [(each, file) for each in words if isinstance(each, str) and (file := written_file(each, state))]
        for number, (path, file) in enumerate(files, 1):
            note_passed(path, state)
            prefix = key if number == 1 else f"{key}.file{number}"
            if TEXT in file.elements:
                found |= _of_file(prefix, file.elements[TEXT], state)
            if edits := file.elements.get(EDITS):
                found[f"{prefix}.edited_by"] = edits
    return found


def of_environment(variables: dict[str, str]) -> Setup:
    """How an exported string of options is indented makes no difference."""
    return {
        f"env.{name}": typed(" ".join(text.split()) if " --" in text else text, name)
        for name, text in variables.items()
    }


def _without_stray(words: list[str], state: State) -> tuple[list[str], list[str]]:
    """An unknown word may hold any options, unless it stands where an option's value is due."""
    lists = state.unknowns.value("$@"), state.unknowns.value("$*")
    kept: list[str] = []
    stray = []
    for word in words:
        option = split_option(kept[-1]) if kept else None
        is_value = option is not None and option[1] is None and word not in lists
        if is_loose(word) and not is_value and not (word.startswith("-") or is_override(word)):
            stray.append(word)
        else:
            kept.append(word)
    return kept, stray


def _settled(options: Iterable[tuple[str, Any]], state: State) -> Setup:
    """The last of a repeated option stands. One with a guard may or may not be given."""
    setup: Setup = {}
    for guarded, value in options:
        key = GUARD.sub("", guarded)
        state.redactor.learn(key, value)
        if key != guarded and setup.get(key) != value:
            otherwise = f", else {in_short(setup[key])}" if key in setup else ""
            value = state.unknowns.value(f"{in_short(value)} if {state.unknowns.conditions_in(guarded)}{otherwise}")
        setup[key] = value
    return setup


def _of_file(key: str, text: str, state: State) -> Setup:
    state.budget.spend(len(text) // 4)
    try:
        # As YAML, which also takes JSON that has a mark where a value should be.
        return under(key, flattened(parse_config(text.expandtabs().encode(), key, False, foreign_yaml.load), key))
    except ConfigError:
        code = _COMMENT_LINE.sub("", text)
        may_hold_a_secret = _PLAIN_LABEL.search(text) or any(map(names_a_secret, _LOOSE_WORD.findall(code)))
        return {f"{key}.text": HIDDEN if may_hold_a_secret else " ".join(code.split())}
