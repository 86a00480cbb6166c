"""What a run's folder holds at one moment: its attempts, which of their steps still stand, and their files."""

from __future__ import annotations

import functools
import json
import os
import sys
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from monitor.alerts import Alert
from monitor.notes import quoted
from monitor.store import layout
from monitor.store.filters import NumberFilter
from monitor.store.index import Stream
from monitor.store.layout import RunError, Segment


@dataclass(eq=False)
class StoredAttempt:
    folder: str
    rank: int
    first_step: int
    world_size: int
    job: int
    config: dict[str, Any]
    #: When it closed. None if it is still running, or was killed.
    ended_at: float | None = None
    #: Its steps from here on were run again by a later attempt.
    superseded_from: int = sys.maxsize
    files: dict[str, list[tuple[Segment, os.DirEntry[str]]]] = field(default_factory=dict)
    streams: dict[str, Stream] = field(default_factory=dict)
    has_alerts: bool = False

    def alerts(self) -> list[Alert]:
        """Those that its rank raised while training, and that still stand."""
        found = {}
        try:
            lines = Path(self.folder, layout.ALERTS_FILE).read_bytes().splitlines() if self.has_alerts else []
        except OSError as error:
            raise RunError(f"{quoted(error.filename)} cannot be read: {error.strerror}.") from None
        for line in lines:
            with suppress(KeyError, TypeError, ValueError):  # a kill may have cut the last line short
                alert = Alert.from_json(json.loads(line))
                found[alert.identity] = replace(alert, last_step=min(alert.last_step, self.superseded_from - 1))
        return [alert for alert in found.values() if alert.step < self.superseded_from]

    def streams_of(self, table: str, steps: NumberFilter) -> list[tuple[Segment, Stream]]:
        """Those that may hold wanted steps, in the order they were written. The others' indexes are let go."""
        found = []
        for segment, entry in self.files.get(table, ()):
            if steps.overlaps(segment.first_step, min(segment.last_step, self.superseded_from - 1)):
                found.append((segment, self.stream(table, entry)))
            else:
                self.streams.pop(entry.name, None)
        return found

    def stream(self, table: str, entry: os.DirEntry[str]) -> Stream:
        stream = self.streams.get(entry.name) or self.streams.setdefault(entry.name, Stream(entry.path, table))
        # An entry asks for the size once, so one survey sees one state of the file.
        stream.refresh(entry.stat().st_size)
        return stream

    def newest_files(self, *tables: str) -> list[os.stat_result]:
        return [entry.stat() for table in tables for _, entry in self.files.get(table, [])[-1:]]

    def last_step(self) -> int:
        """The last that has scalars, which are written after a step's other tables. -1 if none has."""
        for _, entry in reversed(self.files.get("scalars", ())):
            if (stream := self.stream("scalars", entry)).last_steps:
                return min(stream.last_step, self.superseded_from - 1)
        return -1


class Surveyor:
    """Remembers what cannot change, so that following a live job costs only what is new."""

    def __init__(self, run: Path) -> None:
        self._run = str(run)
        self._known: dict[tuple[str, int, int], StoredAttempt] = {}

    def survey(self) -> list[StoredAttempt]:
        """By rank, and then in the order they began."""
        known, self._known = self._known, {}
        by_rank: dict[int, list[StoredAttempt]] = defaultdict(list)
        try:
            for rank, rank_folder in layout.numbered_folders(self._run, "rank").items():
                for folder in layout.numbered_folders(rank_folder, "attempt").values():
                    if attempt := self._look_into(folder, rank, known):
                        by_rank[rank].append(attempt)
        except OSError as error:
            raise RunError(f"{quoted(error.filename or self._run)} cannot be read: {error.strerror}.") from None
        jobs = {each.job: each.first_step for attempts in by_rank.values() for each in attempts}
        for attempts in by_rank.values():
            # A later job also supersedes ranks that it does not have, or that have yet to write.
            others = [(job, jobs[job]) for job in jobs.keys() - {each.job for each in attempts}]
            for index, attempt in enumerate(attempts):
                starts = [later.first_step for later in attempts[index + 1 :]]
                starts += [first_step for job, first_step in others if job > attempt.job > 0]
                attempt.superseded_from = min(starts, default=sys.maxsize)
        return [attempt for attempts in by_rank.values() for attempt in attempts]

    def _look_into(
        self, folder: str, rank: int, known: dict[tuple[str, int, int], StoredAttempt]
    ) -> StoredAttempt | None:
        entries = {entry.name: entry for entry in os.scandir(folder)}
        if (description := entries.get(layout.ATTEMPT_FILE)) is None:
            return None  # it is being made, or was killed just then, and holds no data
        identity = folder, description.inode(), description.stat().st_mtime_ns
        attempt = self._known[identity] = known.get(identity) or _described(folder, rank, description.path)
        attempt.ended_at = entries[layout.ENDED_FILE].stat().st_mtime if layout.ENDED_FILE in entries else None
        attempt.files, attempt.has_alerts = defaultdict(list), layout.ALERTS_FILE in entries
        for segment, name in _segments_among(frozenset(entries)):
            attempt.files[segment.table].append((segment, entries[name]))
        return attempt


@functools.lru_cache(maxsize=16)
def _segments_among(names: frozenset[str]) -> list[tuple[Segment, str]]:
    """In order. Most ranks have files of the same names."""
    return sorted((segment, name) for name in names if (segment := Segment.parse(name)))


def _described(folder: str, rank: int, path: str) -> StoredAttempt:
    try:
        described = json.loads(Path(path).read_bytes())
        numbers = [int(described[key]) for key in ("first_step", "world_size", "job")]
        return StoredAttempt(folder, rank, numbers[0], numbers[1], numbers[2], dict(described["config"]))
    except (ValueError, KeyError, TypeError):
        raise RunError(f"{quoted(path)} is damaged. Move its folder away to read the other attempts.") from None
