"""The setup in a launch script."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from monitor.config import ConfigError
from monitor.config.files import MAX_BYTES, NOT_TEXT, TOO_LARGE
from monitor.setups.shell.files import configs_never_passed
from monitor.setups.shell.flow import Shell
from monitor.setups.shell.launchers import CONFIG_SUFFIXES, directives_in
from monitor.setups.shell.launches import of_environment
from monitor.setups.shell.limits import TOO_DEEP, Refused, line_of
from monitor.setups.shell.state import State
from monitor.setups.shell.syntax import parse
from monitor.setups.shell.unknowns import MARK, Unknowns
from monitor.setups.values import Reading, Setup, are_same, under
from monitor.wording import some_of

_BROKEN_CONTINUATION = re.compile(r"^[^#\n]*[ \t]\\[ \t]+$", re.MULTILINE)
#: bash takes `lr=1` for a variable there, and says nothing.
_COMMENT_BEFORE_AN_OVERRIDE = re.compile(r"^[^#\n]*\\\n(?:[ \t]*#.*\\\n)+(?=[ \t]+\w+=)", re.MULTILINE)
#: Other options that end in `.json` name data or a vocabulary.
_NAMES_A_CONFIG = re.compile(
    r"(?!.*(?<![a-z])(?:save|out|output)(?![a-z])).*(?:conf|cfg|deepspeed|positional|\bc$)", re.IGNORECASE
)
_OTHER_SCHEDULER = re.compile(r"^#(?:PBS|BSUB|\$)(?= +-)", re.MULTILINE)


def read_script(path: Path) -> Reading:
    """Runs nothing, and opens no other file. Raises `ConfigError`."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            return _read(file.read(MAX_BYTES + 1))
    except OSError as error:
        problem = f"cannot be read: {error.strerror}."
    except UnicodeError:
        problem = NOT_TEXT
    except RecursionError:
        problem = TOO_DEEP
    except Refused as error:
        problem = str(error)
    raise ConfigError(str(path), [problem])


def _read(script: str) -> Reading:
    if len(script) > MAX_BYTES:
        raise Refused(TOO_LARGE)
    if "\0" in script or MARK.search(script):
        raise Refused(NOT_TEXT)
    directives = dict(directives_in(script))
    shell, has_ended = _followed(script, is_under_slurm=bool(directives))
    state, notes = shell.state, []
    if not has_ended:
        notes.append("The script is sure to exit with an error, and was read up to there.")
    if shell.paths.launches:
        setup = _of_launches(shell.paths.launches)
    else:
        setup = of_environment(state.exported())
        notes.append("No command that starts a program was reached, so only exported variables were read.")
    setup |= under("sbatch", directives)
    if not setup:
        raise Refused("starts no program and exports no variable. Is it a launch script?")
    if shell.commands.sourced:
        setup["launcher.sourced"] = list(shell.commands.sourced)
    if passed_over := [state.redactor.text(state.unknowns.shown(name)) for name in shell.commands.passed_over]:
        notes.append(f"Not taken for training, and so not compared: {some_of(passed_over, 8)}.")
    if unread := [state.redactor.text(state.unknowns.shown(path)) for path in configs_never_passed(state)]:
        notes.append(f"Written, but given to no program, and so not compared: {some_of(unread, 8)}.")
    if scheduler := _OTHER_SCHEDULER.search(script):
        notes.append(f"The {scheduler[0]} lines are not compared.")
    if state.defaulted:
        names = some_of((f"${name}" for name in state.defaulted), 8)
        notes.append(f"Read with the defaults of {names}, which a caller may override.")
    if broken := _BROKEN_CONTINUATION.search(script):
        notes.append(f"Line {line_of(script, broken.start())} has a space after its \\, so bash does not continue it.")
    elif cut_off := shell.commands.cut_off + [each.end() for each in _COMMENT_BEFORE_AN_OVERRIDE.finditer(script)]:
        line = line_of(script, min(cut_off))
        notes.append(f"The options from line {line} on reach no program. Is a \\ missing above, or a comment between?")
    shown = {state.unknowns.shown(key): _shown(value, state.unknowns) for key, value in setup.items()}
    setup = state.redactor.setup(shown)
    if named := _configs_not_read(setup):
        notes.append(f"Named, but not opened, so compare these too: {some_of(named, 8)}.")
    return Reading(setup, tuple(notes))


def _configs_not_read(setup: Setup) -> list[str]:
    """One that the script has written has keys of its own."""
    read = {key[: dot.start()] for key in setup for dot in re.finditer(r"\.", key)}
    read |= {key for key in setup if key.endswith(".edited_by")}
    values = (value for key, value in setup.items() if key not in read and _NAMES_A_CONFIG.match(key))
    words = (word for value in values for word in (value if isinstance(value, list) else [value]))
    return list(dict.fromkeys(word for word in words if isinstance(word, str) and word.endswith(CONFIG_SUFFIXES)))


def _followed(script: str, is_under_slurm: bool) -> tuple[Shell, bool]:
    """A script that gives up with its defaults, as after `X=${X:-}`, needs its caller to set some. Empty ones first."""
    statement, given = parse(script), set[str]()
    for is_last in (False, False, True):
        shell = Shell(State(script, given))
        shell.state.is_under_slurm = is_under_slurm
        has_ended, defaults = shell.run_script(statement), shell.state.defaulted
        if has_ended or is_last or not defaults:
            break
        given |= {name for name, default in defaults.items() if not default.strip("'\"")} or set(defaults)
    return shell, has_ended


def _of_launches(launches: list[Setup]) -> Setup:
    """The main one is the first that is not much smaller than the largest, which passes over preparation."""
    sizes = [sum(not key.startswith("env.") for key in launch) for launch in launches]
    largest = max(sizes)
    main = launches[next(position for position, size in enumerate(sizes) if 3 * size >= 2 * largest)]
    setup = dict(main)
    for number, other in enumerate((each for each in launches if each is not main), 2):
        own = {
            key: each for key, each in other.items() if not (key.startswith("env.") and are_same(each, main.get(key)))
        }
        setup |= under(f"command{number}", own)
    return setup


def _shown(value: Any, unknowns: Unknowns) -> Any:
    if isinstance(value, list):
        return [_shown(each, unknowns) for each in value]
    return unknowns.shown(value) if isinstance(value, str) else value
