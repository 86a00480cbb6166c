"""The part of a run's setup that needs no torch: the machine, its packages, the command line and the environment."""

from __future__ import annotations

import fnmatch
import functools
import os
import platform
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from monitor import __version__
from monitor.resources import read_resource
from monitor.setups.arguments import read_arguments
from monitor.setups.redaction import Redactor
from monitor.setups.values import Setup, typed, under


def completed(of_training: Setup, argv: Sequence[str], environment: Mapping[str, str]) -> Setup:
    """The setup as it is stored, with no secret in it. Reads files, so it is not for the training thread."""
    arguments = list(read_arguments(argv[1:]))
    setup = {
        **_of_machine(),
        "script": Path(argv[0]).name if argv else None,
        **under("arguments", dict(arguments)),
        **under(
            "env", {name: typed(text, name) for name, text in sorted(environment.items()) if _is_stored(name, text)}
        ),
        **of_training,
    }
    return Redactor([*arguments, *environment.items()]).setup(setup)


def _is_stored(name: str, value: str) -> bool:
    allowed, left_out = _variable_patterns()
    return bool(allowed.match(name)) and not left_out.match(name) and not value.startswith("/")


@functools.cache
def _variable_patterns() -> list[re.Pattern[str]]:
    globs = read_resource("yaml", "stored_setup.yaml")["environment"]
    return [re.compile("|".join(map(fnmatch.translate, globs[which]))) for which in ("allowed", "left_out")]


@functools.cache
def _of_machine() -> Setup:
    setup: Setup = {"versions.python": platform.python_version(), "versions.trainermon": __version__}
    for package in read_resource("yaml", "stored_setup.yaml")["packages"]:
        with suppress(metadata.PackageNotFoundError):
            setup[f"versions.{package}"] = metadata.version(package)
    if driver := _found_in("/proc/driver/nvidia/version", r"\s(\d+\.[\d.]+)\s"):
        setup["versions.nvidia_driver"] = driver
    return setup | {
        "hardware.platform": f"{platform.system()} {platform.machine()}",
        "hardware.cpu": _found_in("/proc/cpuinfo", r"model name\s*: (.+)"),
        "hardware.cpus": os.cpu_count(),
    }


def _found_in(path: str, pattern: str) -> str | None:
    with suppress(OSError), Path(path).open(encoding="ascii", errors="replace") as file:
        return next((match[1] for line in file if (match := re.search(pattern, line))), None)
    return None
