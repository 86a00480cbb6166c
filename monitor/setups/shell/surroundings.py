"""The software and the folder that a script chooses for its programs."""

from __future__ import annotations

import posixpath

from monitor.setups.shell.launchers import known_commands
from monitor.setups.shell.state import DIRECTORY, SOFTWARE, State
from monitor.setups.shell.unknowns import is_known
from monitor.setups.values import Setup

#: The folder before the last change, and those that `pushd` has kept, one to a line.
_PREVIOUS, _PUSHED = "(previous directory)", "(pushed directories)"


def follow(fields: list[str], state: State) -> None:
    name, *words = fields[0].rpartition("/")[2], *(each for each in fields[1:] if not each.startswith("--"))
    if name in ("cd", "pushd", "popd"):
        _change_directory(name, words[-1] if words else "~", state)
    elif any(f"{name} {' '.join(words)} ".startswith(f"{each} ") for each in known_commands().choosing_software):
        command = " ".join([name, *words])
        earlier = [each for each in _text(SOFTWARE, state).split("; ") if each not in ("", command)]
        state.set_text(SOFTWARE, "; ".join([*earlier, command]))


def located(path: str, state: State) -> str:
    """From the folder in which the script began. What begins with an unknown value is taken to be absolute."""
    is_absolute = path.startswith("~") or not is_known(path[:1])
    path = posixpath.join("" if is_absolute else _text(DIRECTORY, state), path)
    first, _, rest = path.partition("/")
    if is_known(first):
        return posixpath.normpath(path)
    # It may stand for several folders, so `..` cannot take it away.
    return f"{first}/{posixpath.normpath(rest.lstrip('/'))}".removesuffix("/.")


def _change_directory(command: str, path: str, state: State) -> None:
    now, pushed = _text(DIRECTORY, state), _text(_PUSHED, state)
    if command == "popd":
        then, _, pushed = pushed.partition("\n")
    else:
        then = _text(_PREVIOUS, state) if path == "-" else located(path, state)
        pushed = f"{now}\n{pushed}" if command == "pushd" else pushed
    for name, text in ((_PREVIOUS, now), (_PUSHED, pushed), (DIRECTORY, "" if then == "." else then)):
        state.set_text(name, text)


def setup_in(state: State, binaries: str) -> Setup:
    """`binaries` is the folder of the Python or launcher, if the script spells one out."""
    found = {"software": _text(SOFTWARE, state), "directory": _text(DIRECTORY, state), "binaries": binaries}
    return {f"launcher.{key}": text for key, text in found.items() if text}


def _text(name: str, state: State) -> str:
    return variable.elements.get(0, "") if (variable := state.get(name)) else ""
