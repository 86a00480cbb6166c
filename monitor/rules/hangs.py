"""A job that has stopped: who waits for whom, and why."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from monitor.alerts import Severity, ranks_in_words
from monitor.heartbeat import Call, Heartbeat
from monitor.ranges import parse_ranges
from monitor.rules import base
from monitor.rules.base import Finding, Positive, Rule, rule
from monitor.rules.resources import duration

#: Every member of the group gives these the same number of bytes.
_SAME_SIZE = ("all_reduce", "broadcast", "reduce", "all_gather_into_tensor", "reduce_scatter_tensor")
#: Heartbeats of ranks that were stopped together are at most this far apart.
TOGETHER_SECONDS = 3.0


class _Patience(base.Options):
    seconds: Positive = 8
    """How long ranks have to be stuck, or silent."""


def _in_words(call: Call) -> str:
    return f"{call.op} at {call.site}"


def _stack_of(beat: Heartbeat) -> list[str]:
    return [f"the stack of rank {beat.rank}:", *(f"  {frame}" for frame in beat.stack[-8:])] if beat.stack else []


@dataclass
class _Standstill:
    """The job as of its newest heartbeat, so that a hang can still be read after the job has been killed."""

    beats: Sequence[Heartbeat]
    seconds: float

    @cached_property
    def by_rank(self) -> dict[int, Heartbeat]:
        return {beat.rank: beat for beat in self.beats}

    def has_given_up(self, beat: Heartbeat) -> bool:
        """It has closed because a collective failed. A script that caught the error leaves that call unfinished."""
        if beat.error or not beat.has_closed:
            return bool(beat.error) and beat.is_communicating
        return self._has_dead_ranks and bool(beat.calls) and not beat.calls[-1].observed

    @cached_property
    def _has_dead_ranks(self) -> bool:
        return any(not beat.has_closed and beat.is_process_alive is False for beat in self.beats)

    @cached_property
    def stuck(self) -> list[Heartbeat]:
        """Those that have got nowhere for a while, or whose collective gave up."""
        return [
            beat
            for beat in self.beats
            if beat.rank not in self.lost
            and (self.has_given_up(beat) if beat.has_closed else beat.idle_seconds >= self.seconds)
        ]

    @cached_property
    def lost(self) -> dict[int, Heartbeat]:
        """Those that have gone while another rank was still there."""
        newest = min(beat.age_seconds for beat in self.beats)
        has_failed = any(map(self.has_given_up, self.beats))

        def is_gone(beat: Heartbeat) -> bool:
            if beat.has_closed:
                has_left = beat.is_exiting or beat.is_process_alive is False
                return has_left and not self.has_given_up(beat)
            is_dead = beat.is_process_alive is False
            if has_failed and (is_dead or beat.age_seconds >= self.seconds):
                return beat.idle_seconds < self.seconds or beat.age_seconds - newest > TOGETHER_SECONDS
            # A process that is there but silent may be in a long call that holds the GIL.
            patience = TOGETHER_SECONDS if is_dead else self.seconds * (15 if beat.is_process_alive else 1.5)
            return beat.age_seconds - newest >= patience

        return {beat.rank: beat for beat in self.beats if is_gone(beat)}

    @cached_property
    def sequences(self) -> dict[str, dict[int, dict[int, Call]]]:
        """The calls that are known, by group, rank and sequence number."""
        found: dict[str, dict[int, dict[int, Call]]] = defaultdict(lambda: defaultdict(dict))
        for beat in self.beats:
            for call in beat.calls:
                if not call.is_p2p:
                    found[f"{call.group} {call.members}"][beat.rank][call.seq] = call
        return found

    @cached_property
    def awaited(self) -> dict[int, tuple[Call, list[int]]]:
        """For each stuck rank that waits: its call, and the ranks that have not made theirs."""
        found: dict[int, tuple[Call, list[int]]] = {}
        behind: dict[tuple[str, int], list[int]] = {}
        for beat in self.stuck:
            for call in beat.calls:
                if call.is_p2p:
                    if not call.observed and call.peer in self.by_rank and call == beat.calls[-1]:
                        found.setdefault(beat.rank, (call, [call.peer]))
                    continue
                key = f"{call.group} {call.members}", call.seq
                if key not in behind:
                    known = self.sequences[key[0]]
                    members = [rank for span in parse_ranges(call.members) for rank in span if rank in self.by_rank]
                    behind[key] = [rank for rank in members if max(known.get(rank, ()), default=-1) < call.seq]
                if behind[key]:
                    found.setdefault(beat.rank, (call, behind[key]))
        return found

    def waiting_in_words(self, ranks: Sequence[int]) -> str:
        """Of these stuck ranks, those that are in the same place as the first."""
        places = {rank: self._place_of(self.by_rank[rank]) for rank in ranks}
        same = [rank for rank in ranks if places[rank] == places[ranks[0]]]
        verb = "failed" if self.by_rank[same[0]].has_closed else "waits" if len(same) == 1 else "wait"
        return f"{ranks_in_words(same)} {verb} {places[same[0]]}"

    def _place_of(self, beat: Heartbeat) -> str:
        last = beat.calls[-1] if beat.calls and not beat.calls[-1].observed else None
        call = last or self.awaited.get(beat.rank, (None,))[0]
        return f"in {_in_words(call)}" if call else f"at {beat.site or 'an unknown place'}"


@rule
class RankLost(Rule):
    Options = _Patience
    severity = "error"
    advice = (
        "Read that rank's log, and its host's: dmesg shows the out-of-memory killer and device faults, and the "
        "scheduler shows preemption. Then resume from the last checkpoint."
    )
    urgency = 0

    def check_heartbeats(self, beats: Sequence[Heartbeat]) -> Iterator[Finding]:
        job = _Standstill(beats, self.options.seconds)
        waiting = [
            each.rank for each in job.stuck if each.is_communicating or each.has_closed or each.rank in job.awaited
        ]
        needed = {rank for _, ranks in job.awaited.values() for rank in ranks}
        # A rank may leave in good order while another still saves or evaluates.
        lost = [
            beat
            for beat in job.lost.values()
            if not beat.has_closed or beat.error or (beat.rank in needed and beat.step < job.by_rank[waiting[0]].step)
        ] if waiting else []  # fmt: skip
        if not lost:
            return
        first = max(lost, key=lambda beat: (not beat.has_closed, beat.age_seconds))
        # Its last heartbeat may be a second old. The others cannot have got more than a step beyond it.
        step = first.step if first.has_closed else max(first.step, min(job.by_rank[rank].step for rank in waiting))
        how = "was killed" if first.is_process_alive is False else "has gone silent"
        if first.has_closed:
            how = f"raised {first.error} at {first.site}" if first.error else "has exited"
        last = f"its last step was {step - 1}" if step else "it finished no step"
        message = f"rank {first.rank} (pid {first.pid} on {first.host}) {how}; {last}."
        message += f" Meanwhile {job.waiting_in_words(waiting)}."
        ranks = [beat.rank for beat in lost]
        evidence = [f"lost: {ranks_in_words(ranks)}"] * (len(ranks) > 1) + _stack_of(first)
        evidence += [f"its last known collective was {_in_words(call)}" for call in first.calls[-1:]]
        yield Finding(message, evidence=evidence, step=step, ranks=ranks)


@rule
class CollectiveMismatch(Rule):
    Options = _Patience
    severity = "error"
    advice = (
        "Every rank of a group has to make the same collectives in the same order. Look for a branch, a continue or "
        "an exception handler around that call that depends on the rank or its data, and for loaders of unequal "
        "length."
    )
    urgency = 0

    def check_heartbeats(self, beats: Sequence[Heartbeat]) -> Iterator[Finding]:
        job = _Standstill(beats, self.options.seconds)
        if job.stuck and (finding := _mismatch(job)):
            yield finding


def _mismatch(job: _Standstill) -> Finding | None:
    stuck = [beat.rank for beat in job.stuck]
    needed = {rank for _, ranks in job.awaited.values() for rank in ranks}
    step = min(job.by_rank[rank].step for rank in stuck)
    if any(
        not beat.has_closed or beat.error or (beat.rank in needed and beat.step < step) for beat in job.lost.values()
    ):
        return None
    for known in job.sequences.values():
        if not known.keys().isdisjoint(stuck) and (finding := _different_calls(job, known, bool(needed))):
            return finding
    for rank, (call, behind) in job.awaited.items():
        step = job.by_rank[rank].step
        # One that is still at work in the same step may yet arrive.
        absent = [
            other
            for other in behind
            if other in job.lost
            or job.by_rank[other].step > step
            or (other in job.awaited and _waits_for(job, other, rank))
        ]
        if absent:
            first = job.by_rank[absent[0]]
            instead = "has exited" if first.rank in job.lost else f"has gone on to step {first.step}"
            if first.rank in job.awaited:
                instead = job.waiting_in_words([first.rank]).partition(f"{first.rank} ")[2]
            waiting = [
                other for other, (its, _) in job.awaited.items() if its.site == call.site and other not in absent
            ]
            message = (
                f"{ranks_in_words(absent)} never called {_in_words(call)}, and {instead}. The job hangs: "
                f"{job.waiting_in_words(waiting or [rank])}."
            )
            return Finding(message, "collective", _in_words(call), evidence=_stack_of(first), step=step, ranks=absent)
    return None


def _waits_for(job: _Standstill, start: int, goal: int) -> bool:
    reached = [start]
    for rank in reached:
        reached += [other for other in job.awaited.get(rank, (None, ()))[1] if other not in reached]
        if goal in reached:
            return True
    return False


def _different_calls(job: _Standstill, known: dict[int, dict[int, Call]], is_anyone_awaited: bool) -> Finding | None:
    """A skipped call can pair up with a later one of the same size, so ranks may part well before they hang."""
    common = sorted(set.intersection(*map(set, known.values())))

    def shape(call: Call) -> tuple[object, ...]:
        return call.op, call.peer, call.bytes * (call.op in _SAME_SIZE)

    clash = next((seq for seq in common if len({shape(calls[seq]) for calls in known.values()}) > 1), None)
    if clash is None and not (
        is_anyone_awaited and all(rank in job.lost or job.by_rank[rank].is_communicating for rank in known)
    ):
        return None
    for seq in common:
        calls = {rank: each[seq] for rank, each in known.items()}
        variants = Counter((shape(call), call.site) for call in calls.values())
        if len(variants) == 1:
            continue
        odd = _out_of_habit(known, seq)
        if seq != clash and not odd:
            continue  # ranks may make one collective from different lines
        (usual, count), *_ = variants.most_common(1)
        if 2 * count > len(calls):
            odd = [rank for rank, call in calls.items() if (shape(call), call.site) != usual]
        others = [rank for rank in calls if rank not in odd]
        is_unclear, odd = not (odd and others), odd if odd and others else list(calls)
        theirs = calls[odd[0]]
        other = next(rank for rank, call in calls.items() if (shape(call), call.site) != (shape(theirs), theirs.site))
        ours = calls[other if is_unclear else others[0]]
        sized = [
            f"{_in_words(call)}{f' with {call.bytes:,} bytes' * (theirs.op == ours.op)}" for call in (theirs, ours)
        ]
        stuck = [beat.rank for beat in job.stuck]
        message = (
            f"{ranks_in_words(odd[:1] if is_unclear else odd)} called {sized[0]}, where "
            f"{ranks_in_words([other] if is_unclear else others)} called {sized[1]}. The job hangs: "
            f"{job.waiting_in_words([rank for rank in stuck if rank not in odd] or stuck)}."
        )
        evidence = [f"this was call {seq} of the group {ours.group}", *_stack_of(job.by_rank[odd[0]])]
        step = min(job.by_rank[rank].step for rank in stuck)
        return Finding(message, "collective", _in_words(ours), evidence=evidence, step=step, ranks=odd)
    return None


def _out_of_habit(known: dict[int, dict[int, Call]], seq: int) -> list[int]:
    """The ranks that have made their previous call before, and never followed it with this one."""
    odd = []
    for rank, calls in known.items():
        places = {at: (call.op, call.site, call.bytes * (call.op in _SAME_SIZE)) for at, call in calls.items()}
        before = places.get(seq - 1)
        followers = {places.get(at + 1) for at in range(min(places), seq - 1) if places.get(at) == before}
        if before and followers and places[seq] not in followers:
            odd.append(rank)
    return odd if len(odd) < len(known) else []


@rule
class LongPause(Rule):
    class Options(_Patience):
        warn_seconds: Positive = 1800
        """From here on it is a warning."""

    severity = "note"
    advice = "Nothing, if that is a checkpoint or an evaluation. If it should have ended by now, read the stack."
    urgency = 0

    def check_heartbeats(self, beats: Sequence[Heartbeat]) -> Iterator[Finding]:
        job = _Standstill(beats, self.options.seconds)
        stuck = [beat for beat in job.stuck if not beat.has_closed and beat.age_seconds < self.options.seconds]
        if not stuck or any(not beat.has_closed or beat.error for beat in job.lost.values()) or _mismatch(job):
            return
        needed = {rank for _, ranks in job.awaited.values() for rank in ranks}
        if not needed.isdisjoint(job.lost):
            return
        seconds = max(beat.idle_seconds for beat in stuck)
        # Ranks that stopped together reach the limit a heartbeat or two apart, and the note is to name them all.
        short = [self.options.seconds - beat.idle_seconds for beat in beats if not beat.has_closed]
        if seconds < self.options.seconds + TOGETHER_SECONDS and any(0 < each <= TOGETHER_SECONDS for each in short):
            return
        busy = [job.by_rank[rank] for rank in sorted(needed - job.awaited.keys())]
        busy = busy or [beat for beat in stuck if not beat.is_communicating] or stuck
        waiting = [beat.rank for beat in stuck if beat not in busy]
        ranks = [beat.rank for beat in busy]
        where = f" at {busy[0].site}" if busy[0].site else ""
        message = (
            f"no step has ended for {duration(seconds)}: {ranks_in_words(ranks)} {'is' if len(ranks) == 1 else 'are'} "
            f"alive and busy{where}{f', and {job.waiting_in_words(waiting)}' if waiting else ''}."
        )
        severity: Severity = "warning" if seconds >= self.options.warn_seconds else "note"
        yield Finding(message, evidence=_stack_of(busy[0]), severity=severity, step=busy[0].step, ranks=ranks)
