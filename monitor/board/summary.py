"""What every view needs of a run: its extent, its verdict and what it has recorded."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator, Sequence
from itertools import islice
from typing import Any, get_args

import numpy as np

from monitor.alerts import Alert, ranks_in_words
from monitor.analysis.merged_run import PATIENCE_SECONDS
from monitor.analysis.verdicts import untold_error
from monitor.board.layers import KINDS_BY_PARAMETER
from monitor.board.query import Query
from monitor.board.runs import FollowedRun, as_filter, has_all_ranks
from monitor.board.scalars import BLOCKED
from monitor.heartbeat import State
from monitor.records import FEATURE_KINDS
from monitor.rules import diagnose
from monitor.rules.causes import most_pressing
from monitor.store.description import StoredConfig
from monitor.store.gaps import find_gaps, gaps_in_words
from monitor.store.heartbeats import read_heartbeats
from monitor.store.index import Stream
from monitor.store.labels import Labels
from monitor.store.layout import EXTREME_STATISTICS
from monitor.store.survey import StoredAttempt, newest_of
from monitor.store.windows import read_windows
from monitor.wording import first_few, plural

MAX_ALERTS, MAX_NOTES, MAX_RESUMES = 500, 50, 20
#: Kinds and tags are looked for on this many ranks, which are spread out since pipeline stages differ.
SAMPLED_RANKS, SAMPLED_BATCHES = 4, 16


def summary(run: FollowedRun, query: Query) -> dict[str, Any]:
    attempts, steps = run.survey(), run.steps()
    newest = newest_of(attempts)
    current = [each for each in attempts if newest and each.job in (newest.job, 0)]
    files = [stat for each in current for stat in each.newest_files("stats", "scalars")]
    written_at = max((stat.st_mtime for stat in files), default=0)
    is_writing = time.time() < written_at + PATIENCE_SECONDS
    running = [each.last_step() for each in current if each.ended_at is None and is_writing]
    # Ranks are compared only in steps that all of them have written.
    diagnosis = diagnose(run.with_origins(run.findings.alerts(attempts, min(running, default=None))))
    beats = [beat for beat in run.findings.beats if not beat.has_closed]
    is_live = any(beat.age_seconds < PATIENCE_SECONDS and beat.is_process_alive is not False for beat in beats)
    has_ended = bool(current) and all(each.ended_at is not None for each in current)
    state = "ended" if has_ended else "live" if is_live or (running and not beats) else "stopped"
    ranks = sorted({each.rank for each in attempts})
    chosen = {ranks[i] for i in np.linspace(0, len(ranks) - 1, min(len(ranks), SAMPLED_RANKS), dtype=int).tolist()}
    sampled = [each for each in attempts if each.rank in chosen]
    config = newest.config if newest else StoredConfig()
    pause = next((each for each in diagnosis.others if each.rule == "long_pause" and state == "live"), None)
    gaps = find_gaps(run.all_attempts, run.findings.beats)
    return {
        "state": state if attempts or beats else "empty",
        "pause": pause and _as_json(pause),
        "wasTerminated": any(beat.was_terminated for beat in run.findings.beats),
        "first": steps.start,
        "last": steps.stop - 1,
        "bytes": sum(stat.st_size for stat in files),
        "writtenAt": written_at,
        "spacing": max(config.write_every, config.every),
        "ranks": ranks,
        "missingRanks": sorted(newest.expected_ranks.difference(ranks)) if newest else [],
        "worldSize": newest.world_size if newest else 0,
        "hasAllRanks": has_all_ranks(attempts),
        "kinds": {kind: FEATURE_KINDS.get(kind, EXTREME_STATISTICS) for kind in _kinds(sampled)},
        "parameterKinds": KINDS_BY_PARAMETER,
        "tags": _tags(sampled),
        "verdict": diagnosis.verdict and _as_json(diagnosis.verdict),
        "lastError": untold_error(run.findings.beats, diagnosis.verdict),
        "hasRules": config.has_rules,
        "laterFindings": diagnosis.later_findings,
        "effects": list(map(_as_json, diagnosis.effects[:MAX_ALERTS])),
        "others": list(map(_as_json, most_pressing(diagnosis.others, MAX_ALERTS))),
        "unlisted": sum(max(0, len(each) - MAX_ALERTS) for each in (diagnosis.effects, diagnosis.others)),
        "remarks": _resumes(attempts) + ([] if state == "live" else _uneven_end(current)),
        "notes": run.earlier_stops() + gaps_in_words(gaps) + _notes(sampled),
    }


def heartbeats(run: FollowedRun, query: Query) -> list[dict[str, Any]]:
    """Each rank's last sign of life, the most worrying first."""
    rows = [
        {
            "rank": beat.rank,
            "host": beat.host,
            "step": beat.step,
            "state": beat.state,
            "age": beat.age_seconds,
            "idle": beat.idle_seconds,
            "call": f"{beat.calls[-1].op} #{beat.calls[-1].seq}" if beat.calls else "",
            "where": beat.error or beat.site or (beat.calls[-1].site if beat.calls else ""),
        }
        for beat in read_heartbeats(run.path, run.last_job)
    ]
    return sorted(rows, key=lambda row: (get_args(State).index(row["state"]), row["step"], row["rank"]))


def _resumes(attempts: Sequence[StoredAttempt]) -> list[str]:
    own = [each for each in attempts if each.stands and each.rank == attempts[0].rank]
    steps = [each.first_step for each in own[1:]]
    return (
        [f"A resume or new stage began at {plural('step', len(steps))} {first_few(steps, MAX_RESUMES)}."]
        if steps
        else []
    )


def _uneven_end(attempts: Sequence[StoredAttempt]) -> list[str]:
    """A kill leaves ranks with unequal numbers of steps, and the job's loss is then a mean over fewer."""
    ends = {each.rank: each.last_step() for each in attempts}
    first = min(ends.values(), default=0)
    # A rank that closes also stores a step that it has only begun, as with a last forward pass on rank 0.
    if max(ends.values(), default=0) <= first + all(each.ended_at is not None for each in attempts):
        return []
    ranks = ranks_in_words([rank for rank, end in ends.items() if end == first])
    return [f"From step {first + 1:,} on, the job's curves lack {ranks}."]


def _as_json(alert: Alert) -> dict[str, Any]:
    return alert.as_json() | {"ranksInWords": ranks_in_words(alert.ranks)}


def _kinds(attempts: Sequence[StoredAttempt]) -> list[str]:
    """In order of execution. A file's dictionary also has keys that never get a row, so batches are looked into."""
    kinds: dict[str, None] = {}
    for attempt in attempts:
        files = [entry for part, entry in attempt.files.get("stats", ()) if part.first_step < attempt.superseded_from]
        for stream in dict.fromkeys([*_first_with_rows(attempt, files), *_first_with_rows(attempt, files[::-1])]):
            keys = stream.texts["key"]
            batches = np.unique(np.linspace(0, len(stream.sizes) - 1, SAMPLED_BATCHES, dtype=int))
            ids, firsts = np.unique(stream.batches(batches.tolist()).column("key"), return_index=True)
            texts = keys.to_pylist()
            ids = ids[np.argsort(firsts)]
            kinds |= {texts[key].partition("/")[0]: None for key in ids[(ids >= 0) & (ids < len(texts))].tolist()}
    return list(kinds)


def _first_with_rows(attempt: StoredAttempt, files: Sequence[os.DirEntry[str]]) -> Iterator[Stream]:
    """Indexes no further file, as a view that is zoomed in lets those indexes go again."""
    streams = (attempt.stream("stats", entry) for entry in files)
    return islice((each for each in streams if each.texts and each.sizes), 1)


def _tags(attempts: Sequence[StoredAttempt]) -> list[str]:
    tags = Labels()
    for attempt in attempts:
        for _, entry in attempt.files.get("scalars", [])[-1:]:
            if texts := attempt.stream("scalars", entry).texts:
                tags.ids_of(texts["name"])
    return ([BLOCKED] if any(each.files.get("collectives") for each in attempts) else []) + sorted(tags.texts)


def _notes(attempts: Sequence[StoredAttempt]) -> list[str]:
    messages = Labels()
    for _ in read_windows(attempts, "notes", as_filter(range(2**62)), {"message": messages}):
        pass
    earlier = len(messages.texts) - MAX_NOTES
    left_out = [f"Earlier notes are not shown: run.notes() has {earlier:,} more."] if earlier > 0 else []
    return left_out + messages.texts[-MAX_NOTES:]
