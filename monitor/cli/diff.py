"""`trainermon diff A B`"""

from __future__ import annotations

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path

from monitor.analysis.run import open_run
from monitor.cli.arguments import BadInput, add_json
from monitor.comparing.schedules import parting_of_rates
from monitor.setups import diff, in_words, of_run
from monitor.setups.configs import read_config
from monitor.setups.resumes import changes_at_resumes
from monitor.setups.values import Reading
from monitor.store.survey import locate
from monitor.wording import printable, quoted

_CONFIG_SUFFIXES = ".yaml", ".yml", ".json", ".toml"
_OTHER_LANGUAGES = ".py", ".ipynb", ".ini", ".cfg", ".ps1", ".bat"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "a", metavar="A", type=Path, help="a run's folder, a launch script, or a YAML, JSON or TOML file"
    )
    parser.add_argument("b", metavar="B", type=Path, help="another")
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    paths: list[Path] = [arguments.a, arguments.b]
    a, b = map(_read, paths)
    if paths[0].is_dir() != paths[1].is_dir():
        raise BadInput("a run can only be compared with another run. Give two folders, or two files.")
    difference = diff(a.setup, b.setup)
    notes = [
        note if note in a.notes and note in b.notes else f"{path}: {note}"
        for path, reading in zip(paths, (a, b), strict=True)
        for note in reading.notes
    ]
    if paths[0].is_dir() and "optimizer.lr" not in difference.changed:
        notes += filter(None, [parting_of_rates(*map(open_run, paths))])
    difference = replace(difference, notes=(*dict.fromkeys(notes), *difference.notes))
    if arguments.json:
        print(json.dumps(difference.as_json()))
        sys.stderr.writelines(f"{printable(note)}\n" for note in difference.notes)
    else:
        print(in_words(difference))
    return int(bool(difference))


def _read(path: Path) -> Reading:
    try:
        is_run = path.is_dir()
    except OSError as error:
        raise BadInput(f"{quoted(path)} cannot be read: {error.strerror}.") from None
    if is_run:
        return Reading(of_run(path), notes=() if locate(path)[1] is not None else tuple(changes_at_resumes(path)))
    if path.suffix.lower() in _CONFIG_SUFFIXES:
        return read_config(path)
    if path.suffix.lower() in _OTHER_LANGUAGES:
        raise BadInput(f"{quoted(path)} is not a shell script, a YAML, JSON or TOML file, or a run's folder.")
    from monitor.setups.scripts import read_script  # it loads tree-sitter

    return read_script(path)
