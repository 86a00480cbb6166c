"""`trainermon report RUN -o report.html`"""

from __future__ import annotations

import argparse
import json
from pathlib import Path

from monitor.analysis.run import open_run
from monitor.board.report import report
from monitor.cli.arguments import BadInput, add_json, add_run
from monitor.cli.output import writing
from monitor.wording import printable, quoted


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_run(parser)
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="FILE", help="an .html file")
    parser.add_argument("--with", dest="other", metavar="RUN", help="another run, to lay over the curves")
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    output: Path = arguments.output
    if output.suffix.lower() not in (".html", ".htm"):
        raise BadInput(f"the name of {quoted(output)} should end in .html, or a browser will not open it.")
    page = report([open_run(path).address for path in (arguments.run, arguments.other) if path is not None]).encode()
    with writing(output) as temporary:
        temporary.write_bytes(page)
    result = {"output": str(output), "bytes": len(page)}
    print(json.dumps(result) if arguments.json else printable(f"Wrote {output} ({len(page) / 1e6:.1f} MB)"))
    return 0
