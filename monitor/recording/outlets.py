"""Takes frames to the sinks, so that one sink's failure stops neither the others nor training."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace

from monitor.notes import quoted
from monitor.recording.thinning import Thinning
from monitor.records import Attempt, Frame, Sink


class Outlets:
    """Lives on the writer thread."""

    def __init__(self, attempt: Attempt, builders: Mapping[str, Callable[[Attempt], Sink]]) -> None:
        self._attempt = attempt
        self._builders = builders
        self._notes = attempt.notes
        self._sinks: dict[str, Sink] = {}
        self._thinning = Thinning(attempt.config.write_every, max(attempt.first_step, attempt.config.start_step))
        self._last: Frame | None = None
        #: Under `strict`, the first failure, for the training thread to raise.
        self.error: Exception | None = None

    @contextmanager
    def guarded(self, part: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if self._notes.strict:
                self.error = self.error or error
            elif isinstance(error, OSError) and error.errno and part in self._builders:
                # A full disk stops every sink, and is one piece of news.
                self._notes.say(
                    f"cannot write to {quoted(self._attempt.folder)} ({error.strerror}). Training goes on, and "
                    "steps are lost until writing works again. Free some space, or choose another output_dir.",
                    topic="write",
                )
            else:
                self._notes.failure(part, error)

    def open(self) -> None:
        for name, build in self._builders.items():
            with self.guarded(name):
                self._sinks[name] = build(self._attempt)

    def write(self, frame: Frame) -> None:
        self._last = frame.without_rows().only_rows()
        self._pass_on(replace(self._thinning.thin(frame), notes=self._notes.take_unstored()))

    def write_held_rows(self) -> None:
        for frame in self._thinning.release():
            self._pass_on(frame)

    def flush(self) -> None:
        if self._last is not None and (notes := self._notes.take_unstored()):
            self._pass_on(replace(self._last, notes=notes))
        for name, sink in self._sinks.items():
            with self.guarded(name):
                sink.flush()

    def close(self) -> None:
        self.write_held_rows()
        self.flush()
        for name, sink in self._sinks.items():
            with self.guarded(name):
                getattr(sink, "close", lambda: None)()

    def _pass_on(self, frame: Frame) -> None:
        for name, sink in self._sinks.items():
            with self.guarded(name):
                sink.write(frame)
