"""`trainermon serve RUN`"""

from __future__ import annotations

import argparse
import json
import logging
import os
import signal
import sys
import time
from contextlib import redirect_stderr, suppress
from io import StringIO
from pathlib import Path

from monitor.analysis.following import joining_ranks
from monitor.analysis.run import open_run
from monitor.cli.arguments import BadInput, add_address, add_json
from monitor.store import layout
from monitor.store.survey import locate
from monitor.wording import quoted

#: After TensorBoard's address, it opens the TrainerMon tab.
TAB = "#trainermon"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder, or a folder of runs")
    add_address(parser)
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    if not os.path.isdir(arguments.run):  # noqa: PTH112 (pathlib raises on a name that is too long)
        raise BadInput(f"{quoted(arguments.run)} is not a folder.")
    folder, _ = locate(arguments.run)
    if (folder / layout.MANIFEST).exists():
        open_run(folder)  # which refuses a damaged manifest and a newer format
    elif not any(folder.iterdir()):
        print(f"{quoted(folder)} is empty. A run will show once it begins there.", file=sys.stderr)
    url = start_tensorboard(folder, arguments.host, arguments.port)
    print(json.dumps({"url": url}) if arguments.json else f"TensorBoard: {url}{TAB}  (Ctrl-C stops it)", flush=True)
    with joining_ranks(folder):
        serve_until_stopped()
    return 0


def start_tensorboard(folder: Path, host: str, port: int | None) -> str:
    """Serves from threads of this process, and returns the address."""
    from tensorboard import program

    flags = [f"--logdir={folder.absolute()}", f"--host={host}", "--reload_interval=2"]
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    # It announces that TensorFlow is missing and that its loader is new, and neither matters here.
    with redirect_stderr(StringIO()):
        board = program.TensorBoard()
        board.configure(["tensorboard", *flags, *([] if port is None else [f"--port={port}"])])
        try:
            url: str = board.launch()
        except program.TensorBoardServerException as error:
            raise BadInput(f"{error.msg}. Choose another with --port.") from None
        except OSError as error:
            raise BadInput(f"cannot listen on {quoted(host)}: {error.strerror}.") from None
    return url


def serve_until_stopped() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    with suppress(KeyboardInterrupt):
        while True:
            time.sleep(3600)
