"""`trainermon serve RUN`"""

from __future__ import annotations

import argparse
import json
import logging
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
from monitor.wording import quoted

#: After TensorBoard's address, it opens the TrainerMon tab.
TAB = "#trainermon"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's folder, or a folder of runs")
    add_address(parser)
    add_json(parser)


def execute(arguments: argparse.Namespace) -> int:
    if not arguments.run.is_dir():
        raise BadInput(f"{quoted(arguments.run)} is not a folder.")
    if (arguments.run / layout.MANIFEST).exists():
        open_run(arguments.run)  # which refuses a damaged manifest and a newer format
    url = start_tensorboard(arguments.run, arguments.host, arguments.port)
    print(json.dumps({"url": url}) if arguments.json else f"TensorBoard: {url}{TAB}  (Ctrl-C stops it)", flush=True)
    with joining_ranks(arguments.run):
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
