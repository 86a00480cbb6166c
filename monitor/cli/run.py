"""`trainermon run [-c CONFIG] SCRIPT [ARGS]`"""

from __future__ import annotations

import argparse
import atexit
import builtins
import importlib.util
import os
import runpy
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType, TracebackType
from typing import TYPE_CHECKING, Any

from monitor.cli.arguments import BadInput, whole_number
from monitor.cli.relaunching import followed_relaunches
from monitor.config import load_config
from monitor.notes import Notes
from monitor.paths import expanded
from monitor.wording import quoted

if TYPE_CHECKING:
    from monitor.discovery import Discovery

_WITH_A_VALUE = "-c", "--config", "-o", "--output-dir", "--step"
#: Never closed: the script's own exit handlers may still train.
_INSTALLED = ExitStack()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.allow_abbrev = False
    parser.usage = "trainermon run [-c CONFIG] [-o DIR] [--step N] [-m] SCRIPT [ARGS ...]"
    parser.add_argument("-c", "--config", help="a YAML or JSON file, or a preset's name")
    parser.add_argument("-o", "--output-dir", metavar="DIR", help="in place of the config's output_dir")
    parser.add_argument(
        "--step", metavar="N", type=whole_number(0), default=0, help="the steps already made, if the script resumes"
    )
    parser.add_argument("-m", "--module", action="store_true", help="SCRIPT names a module, as for python -m")
    parser.add_argument("script", metavar="SCRIPT", help="all that follows it is its own")


def count_own(words: Sequence[str]) -> int:
    """How many words after `run` are ours. argparse would take the script's `--help`, and drop its `--`."""
    count = 0
    while count < len(words) and words[count].startswith("-"):
        count += 1 + (words[count] in _WITH_A_VALUE)
    return count + 1


def execute(arguments: argparse.Namespace) -> Callable[[], None]:
    overrides = {"output_dir": expanded(arguments.output_dir).absolute()} if arguments.output_dir else {}
    source = arguments.config
    load_config(source, **overrides)
    if source is not None and Path(source).is_file():
        source = Path(source).absolute()  # the script may change its directory
    if not (arguments.module or os.path.isfile(arguments.script)):  # noqa: PTH113 (pathlib raises on a name that is too long)
        raise BadInput(f"there is no file {quoted(arguments.script)}. For a module, use -m.")
    if arguments.module and not _has_package(arguments.script.partition(".")[0]):
        raise BadInput(f"there is no module {quoted(arguments.script)}.")

    discoveries: list[Discovery] = []

    def install() -> None:
        from monitor.discovery import Discovery
        from monitor.trainer import TrainerMon

        discoveries.append(Discovery(partial(TrainerMon, source, **overrides), arguments.step))
        discoveries[0].install(_INSTALLED)

    def install_for_mindspore() -> None:
        importlib.import_module("torch")  # which calls `install`
        try:
            from monitor.integrations.mindspore.discovery import CellDiscovery

            CellDiscovery(discoveries[0].attach_to).install(_INSTALLED)
        except Exception as error:
            Notes().failure("preparing for MindSpore", error)

    def say_if_torch_is_unused(pid: int) -> None:
        if not discoveries and os.getpid() == pid:
            Notes().say(
                "nothing was recorded, as this process never imported torch. If the script starts another to train "
                "in, start that one with `trainermon run`."
            )

    def run() -> None:
        atexit.register(say_if_torch_is_unused, os.getpid())
        sys.meta_path.insert(0, _AfterImport("torch", install))
        sys.meta_path.insert(0, _AfterImport("mindspore", install_for_mindspore))
        given = {"--config": source, "--output-dir": overrides.get("output_dir"), "--step": arguments.step}
        program = ["-m", arguments.script] if arguments.module else [str(Path(arguments.script).absolute())]
        options = [f"{flag}={value}" for flag, value in given.items() if value]
        _INSTALLED.enter_context(followed_relaunches(program, options))
        sys.argv = [arguments.script, *arguments.passed_on]
        try:
            if arguments.module:
                sys.path[0] = str(Path.cwd())
                runpy.run_module(arguments.script, run_name="__main__", alter_sys=True)
            else:
                _run_as_main(Path(arguments.script))
        except (Exception, KeyboardInterrupt):
            # Only now, as some libraries act otherwise if they find a hook that is not Python's own.
            sys.excepthook = partial(_without_our_frames, sys.excepthook, (run.__code__, _run_as_main.__code__))
            raise

    return run


def _without_our_frames(
    hook: Callable[..., Any],
    ours: Sequence[CodeType],
    kind: type[BaseException],
    error: BaseException,
    traceback: TracebackType | None,
) -> None:
    """Shows the error as Python would have, had it run the script."""
    entry = traceback
    while entry is not None:
        if entry.tb_frame.f_code in ours:
            traceback = entry.tb_next
        entry = entry.tb_next
    hook(kind, error.with_traceback(traceback), traceback)


def _has_package(name: str) -> bool:
    """Without importing it, which may import torch."""
    return bool(name and (PathFinder.find_spec(name, [str(Path.cwd())]) or importlib.util.find_spec(name)))


def _run_as_main(script: Path) -> None:
    """Unlike with `runpy`, the script is still `__main__` while its threads and exit handlers run."""
    sys.path[0] = str(script.resolve().parent)
    main = sys.modules["__main__"] = ModuleType("__main__")
    main.__file__ = str(script.absolute())
    vars(main)["__builtins__"] = builtins
    main.__loader__ = SourceFileLoader("__main__", main.__file__)
    exec(compile(script.read_bytes(), main.__file__, "exec", dont_inherit=True), vars(main))


class _AfterImport:
    """torch reads variables such as OMP_NUM_THREADS when it loads, so the script must be the one to load it."""

    def __init__(self, name: str, callback: Callable[[], None]) -> None:
        self._name, self._callback = name, callback
        self._is_searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self._name or self._is_searching:
            return None
        self._is_searching = True
        try:
            spec: Any = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None:
            spec.loader.exec_module = partial(self._load, spec.loader.exec_module)
        return spec  # type: ignore[no-any-return]

    def _load(self, load: Callable[[ModuleType], None], module: ModuleType) -> None:
        load(module)
        sys.meta_path.remove(self)
        self._callback()
