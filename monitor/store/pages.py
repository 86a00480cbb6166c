"""Reads the wanted bytes of a file and few others.

A map would not do for scattered bytes: each fault reads the pages around it too, which soon is the whole file.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Sequence

from monitor.store.layout import RunError, Vanished
from monitor.wording import quoted

#: Up to this size, reading costs less than mapping.
MAX_COPIED_BYTES = 1 << 18

Data = bytes | mmap.mmap


class OpenFile:
    """For a `with` block, which turns the system's errors into `RunError`."""

    def __init__(self, path: str) -> None:
        self._path = path

    def __enter__(self) -> OpenFile:
        try:
            self._descriptor = os.open(self._path, os.O_RDONLY)
        except FileNotFoundError:
            raise Vanished(self._path) from None
        except OSError as error:
            raise self._unreadable(error) from None
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        os.close(self._descriptor)
        if isinstance(error, OSError):
            raise self._unreadable(error) from None

    def read(self, start: int, length: int) -> bytes:
        data = os.pread(self._descriptor, length, start)
        if len(data) < length:
            raise self._cut_short()
        return data

    def span(self, start: int, stop: int) -> tuple[Data, int]:
        """A part of the file that has these bytes, and where it starts. A map closes with its last view."""
        if stop - start <= MAX_COPIED_BYTES:
            return self.read(start, stop - start), start
        try:
            return mmap.mmap(self._descriptor, stop, access=mmap.ACCESS_READ), 0
        except ValueError:
            raise self._cut_short() from None

    def pieces(self, starts: Sequence[int], lengths: Sequence[int]) -> bytes:
        """The bytes of these ranges of the file, end to end."""
        descriptor, places = self._descriptor, list(zip(starts, lengths, strict=True))
        if len(places) > 1 and hasattr(os, "posix_fadvise"):
            # So that the disk fetches them side by side. Each read would wait for it in turn.
            for start, length in places:
                os.posix_fadvise(descriptor, start, length, os.POSIX_FADV_WILLNEED)
        data = b"".join([os.pread(descriptor, length, start) for start, length in places])
        if len(data) < sum(lengths):
            raise self._cut_short()
        return data

    def _unreadable(self, error: OSError) -> RunError:
        return RunError(f"{quoted(self._path)} cannot be read: {error.strerror}.")

    def _cut_short(self) -> RunError:
        return RunError(f"{quoted(self._path)} was cut short while it was being read. Try again.")
