"""A stock TensorBoard and the system's Chromium, for the benchmark of the dashboards and for their tests."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from playwright.sync_api import Browser, sync_playwright

_NO_NETWORK = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--no-proxy-server"]


@contextmanager
def chromium() -> Iterator[Browser]:
    if (path := shutil.which(os.environ.get("CHROMIUM", "chromium"))) is None:
        raise RuntimeError("Install chromium, or set CHROMIUM to such a browser's path.")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=_NO_NETWORK)


@contextmanager
def tensorboard(logdir: Path, *flags: str) -> Iterator[str]:
    """Gives its address, with a slash at the end."""
    command = [sys.executable, "-m", "tensorboard.main", f"--logdir={logdir}", "--host=127.0.0.1", "--port=0", *flags]
    with tempfile.NamedTemporaryFile() as log, subprocess.Popen(command, stderr=log) as process:
        try:
            while not (found := re.search(r"at (http://\S+) ", said := Path(log.name).read_text())):
                if process.poll() is not None:
                    raise RuntimeError(said)
                time.sleep(0.1)
            yield found[1]
        finally:
            process.terminate()


def address_of(url: str, **selection: object) -> str:
    return f"{url}#trainermon" + "".join(f"&p.trainermon.{key}={quote(str(each))}" for key, each in selection.items())
