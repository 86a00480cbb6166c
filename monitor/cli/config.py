"""`trainermon config check FILE`, `config convert FILE` and `config schema`"""

from __future__ import annotations

import argparse
import json
import sys
from pathlib import Path

import yaml

from monitor.cli.arguments import add_json
from monitor.config import ConfigError, load_config
from monitor.config.exporting import as_written, json_schema
from monitor.wording import printable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(dest="action", metavar="ACTION", required=True)
    check = actions.add_parser("check", help="list a file's mistakes")
    convert = actions.add_parser("convert", help="print a config, such as one of msprobe's, as the equivalent YAML")
    for action in (check, convert):
        action.add_argument("file", type=Path, metavar="FILE", help="a YAML or JSON file")
    for action in (check, convert, actions.add_parser("schema", help="print the config's JSON Schema, for editors")):
        add_json(action)


def execute(arguments: argparse.Namespace) -> int:
    if arguments.action == "schema":
        print(json.dumps(json_schema(), indent=2))
        return 0
    is_check = arguments.action == "check"
    try:
        config = load_config(arguments.file)
    except ConfigError as error:
        if is_check and arguments.json:
            print(json.dumps({"valid": False, "problems": error.problems, "warnings": []}))
        raise
    for warning in (warnings := config.warnings()):
        print(printable(f"trainermon config: {warning}"), file=sys.stderr)
    if not is_check and config.alerts.webhook is not None:
        print("trainermon config: alerts.webhook is a secret, and is left out. Add it by hand.", file=sys.stderr)
    if is_check:
        result = {"valid": True, "problems": [], "warnings": warnings}
        print(json.dumps(result) if arguments.json else printable(f"{arguments.file} is valid."))
    elif arguments.json:
        print(json.dumps(as_written(config)))
    else:
        print(yaml.safe_dump(as_written(config), sort_keys=False, default_flow_style=None), end="")
    return 0
