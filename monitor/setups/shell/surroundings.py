"""The software and the folder that a script chooses for its programs."""

from __future__ import annotations

import posixpath

from monitor.setups.shell.launchers import known_commands
from monitor.setups.shell.state import DIRECTORY, SOFTWARE, State
from monitor.setups.shell.unknowns import is_known
from monitor.setups.values import Setup

_PREVIOUS = f"{DIRECTORY} before"


def follow(fields: list[str], state: State) -> None:
    name, *words = fields[0].rpartition("/")[2], *(each for each in fields[1:] if not each.startswith("--"))
    if name in ("cd", "pushd", "popd"):
        now, is_back = _text(DIRECTORY, state), name == "popd" or words == ["-"]
        path = words[-1] if words else "~"
        is_absolute = path.startswith("~") or not is_known(path[:1])
        then = _text(_PREVIOUS, state) if is_back else posixpath.normpath(posixpath.join(now * (not is_absolute), path))
        state.set_text(_PREVIOUS, now)
        state.set_text(DIRECTORY, "" if then == "." else then)
    elif any(f"{name} {' '.join(words)} ".startswith(f"{each} ") for each in known_commands().choosing_software):
        earlier, command = _text(SOFTWARE, state), " ".join([name, *words])
        if command not in earlier.split("; "):
            state.set_text(SOFTWARE, f"{earlier}; {command}".removeprefix("; "))


def setup_in(state: State, binaries: str) -> Setup:
    """`binaries` is the folder of the Python or launcher, if the script spells one out."""
    found = {"software": _text(SOFTWARE, state), "directory": _text(DIRECTORY, state), "binaries": binaries}
    return {f"launcher.{key}": text for key, text in found.items() if text}


def _text(name: str, state: State) -> str:
    return variable.elements.get(0, "") if (variable := state.get(name)) else ""
