"""The file that a command's `-o` names."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from monitor.cli.arguments import BadInput
from monitor.store.files import replacing
from monitor.wording import quoted


@contextmanager
def writing(output: Path) -> Iterator[Path]:
    """Gives a path to fill, which takes the place of `output` only once it is whole."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with replacing(output) as temporary:
            yield temporary
    except OSError as error:
        raise BadInput(f"cannot write {quoted(output)}: {error.strerror or error}.") from None
