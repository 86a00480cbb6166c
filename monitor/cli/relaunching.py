"""Lets `run` follow a script that starts its other ranks by running itself again, as Lightning does."""

from __future__ import annotations

import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from monitor.patching import wrapped

#: With `-m`, a monitor.py in the working folder would run in our place. `run` fills the first entry of the path anew.
COMMAND = "import sys; sys.path[0] = sys.path[1]; from monitor.cli.main import main; sys.exit(main())"


def followed_relaunches(program: Sequence[str], options: Sequence[str]) -> AbstractContextManager[None]:
    """`program` is the script's absolute path, or `-m` and a module. `options` are those that `run` is to get."""

    def is_relaunch(command: Any, environment: Any) -> bool:
        if not (isinstance(command, list) and "LOCAL_RANK" in (environment or ()) and len(command) > len(program)):
            return False
        if program[0] == "-m":
            # A package runs as its `__main__`.
            is_same = command[1] == "-m" and str(command[2]).removesuffix(".__main__") == program[1]
        else:
            is_same = Path(str(command[1])).resolve() == Path(program[0]).resolve()
        return is_same and command[0] == sys.executable

    def wrap(start: Callable[..., None]) -> Callable[..., None]:
        def start_under_run(process: Any, args: Any, *others: Any, **keywords: Any) -> None:
            if is_relaunch(args, keywords.get("env")):
                args = [args[0], "-c", COMMAND, "run", *options, *args[1:]]
            start(process, args, *others, **keywords)

        return start_under_run

    return wrapped(subprocess.Popen, "__init__", wrap)
