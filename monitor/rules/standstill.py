"""What a stopped job's heartbeats show: which ranks are gone, which are stuck, and who waits for whom."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from monitor.alerts import ranks_in_words
from monitor.heartbeat import Call, Heartbeat
from monitor.ranges import parse_ranges

#: Heartbeats of ranks that were stopped together are at most this far apart.
TOGETHER_SECONDS = 3.0
#: NCCL's watchdog aborts a waiting process after 600 seconds by default, and Python sees no error. The host may have
#: run ahead of that collective for a while.
WATCHDOG_SECONDS = 540.0
#: torchrun, Slurm and Kubernetes kill 30 seconds after SIGTERM by default.
GRACE_SECONDS = 120.0
_TIMEOUT = re.compile(r"timed? ?out", re.IGNORECASE)
#: Frames of a stack.
_IN_MESSAGE = re.compile(r"(interception|distributed_c10d)\.py\[\d+\] (wait|send|recv)$")
_IN_FUTURE = re.compile(r"futures._base\.py\[\d+\] result$")


@dataclass
class Standstill:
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

    def has_ended(self, beat: Heartbeat) -> bool:
        is_silent = beat.is_process_alive is None and beat.age_seconds >= 1.5 * self.seconds
        return beat.has_closed or beat.was_terminated or beat.is_process_alive is False or is_silent

    def has_timed_out(self, beat: Heartbeat) -> bool:
        """A collective of its has said so, or it ended without a word after as long a wait as a watchdog allows."""
        if beat.has_closed:
            return beat.is_communicating and bool(_TIMEOUT.search(beat.error))
        has_waited = beat.world_size > 1 and beat.idle_seconds >= WATCHDOG_SECONDS
        has_waited &= beat.rank not in self._late and not self._has_lingered(beat)
        return has_waited and self.has_ended(beat) and not beat.was_terminated

    def _has_lingered(self, beat: Heartbeat) -> bool:
        """It has outlived the others' SIGTERM for as long as a launcher waits before it kills."""
        return self._has_ended_in_grace(beat) and self.terminated[0].age_seconds - beat.age_seconds > TOGETHER_SECONDS

    def _has_ended_in_grace(self, beat: Heartbeat) -> bool:
        """With the first SIGTERM or soon after it, and not for want of the others."""
        longer = self.terminated[0].age_seconds - beat.age_seconds if self.terminated else math.inf
        return 0 <= longer < GRACE_SECONDS and self.has_ended(beat) and not self.has_given_up(beat)

    def went_before_sigterm(self, beat: Heartbeat) -> bool:
        """It ended in some other way, and then SIGTERM ended others."""
        first = self.terminated[0] if self.terminated and not beat.was_terminated else None
        return first is not None and self.has_ended(beat) and beat.age_seconds >= first.age_seconds

    @cached_property
    def terminated(self) -> list[Heartbeat]:
        """In the order of their ends."""
        return sorted((beat for beat in self.beats if beat.was_terminated), key=lambda beat: -beat.age_seconds)

    @cached_property
    def timed_out(self) -> list[Heartbeat]:
        """In the order of their ends."""
        return sorted(filter(self.has_timed_out, self.beats), key=lambda beat: -beat.age_seconds)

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
        is_stopped = all(map(self._has_ended_in_grace, self.beats))
        is_cut_off = any(beat.error and beat.is_communicating for beat in self.beats)

        def is_gone(beat: Heartbeat) -> bool:
            if beat.has_closed:
                has_left = beat.is_exiting or beat.is_process_alive is False
                return has_left and not self.has_given_up(beat)
            is_dead = beat.is_process_alive is False
            if is_stopped and beat.was_terminated and beat.idle_seconds >= self.seconds:
                return False  # the job stood still before that
            if self.timed_out:
                # After a timeout, a launcher kills the ranks that were still there.
                return beat.age_seconds - self.timed_out[0].age_seconds > TOGETHER_SECONDS
            # One that was waiting with the others may have been aborted by a watchdog with a short timeout.
            if self.went_before_sigterm(beat) and (beat.idle_seconds < self.seconds or beat.rank in self._late):
                return True
            if has_failed and (is_dead or beat.age_seconds >= self.seconds):
                # One that died in a long checkpoint has cut the others off.
                was_at_work = beat.idle_seconds < self.seconds or (is_cut_off and not beat.is_communicating)
                return was_at_work or beat.age_seconds - newest > TOGETHER_SECONDS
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
    def behind(self) -> set[int]:
        """The ranks that have made fewer calls than another member of some group."""
        behind: set[int] = set()
        for known in self.sequences.values():
            furthest = max(map(max, known.values()))
            behind.update(rank for rank, calls in known.items() if max(calls) < furthest)
        return behind

    @cached_property
    def held_by_device(self) -> set[int]:
        """One that reads a loss stops calling collectives sooner than the others, so being behind proves nothing."""
        return {beat.rank for beat in self.beats if beat.waits_for_device}

    @cached_property
    def _late(self) -> set[int]:
        return self.behind - self.held_by_device

    @cached_property
    def awaited(self) -> dict[int, tuple[Call, list[int]]]:
        """For each stuck rank that waits: its call, and the ranks that have not made theirs."""
        found: dict[int, tuple[Call, list[int]]] = {}
        behind: dict[tuple[str, int], list[int]] = {}
        for beat in self.stuck:
            for call in (own := _own_calls(beat)):
                if call.is_p2p:
                    # A call that is not recorded passes for observed.
                    is_open = not call.observed or _IN_MESSAGE.search("".join(beat.stack[-1:]))
                    if is_open and call == own[-1] and call.peer in self.by_rank:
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

    @cached_property
    def needed(self) -> set[int]:
        """The ranks that some stuck rank waits for."""
        return {rank for _, ranks in self.awaited.values() for rank in ranks}

    def lost_too_soon(self, step: int) -> list[Heartbeat]:
        """A rank may leave in good order while another, which is in `step`, still saves or evaluates."""
        return [
            beat
            for beat in self.lost.values()
            if not beat.has_closed or beat.error or (beat.rank in self.needed and beat.step < step)
        ]

    @cached_property
    def likely_awaited(self) -> dict[int, tuple[Call, list[int]]]:
        """With the receives for which nothing has been sent. NCCL's return at once, and hold up only the device.

        That is no proof of a hang, as ranks may have exchanged something before both had a monitor.
        """
        found = {}
        for beat in self.stuck:
            for call in (each for each in _own_calls(beat) if each.op == "recv" and each.peer in self.by_rank):
                sent = self.by_rank[call.peer].messages.get(f"send {beat.rank}", 0)
                if beat.messages.get(f"recv {call.peer}", 0) > sent:
                    found[beat.rank] = call, [call.peer]
        # Of two that seem to wait for each other, the one with a proof does.
        return {rank: wait for rank, wait in found.items() if wait[1][0] not in self.awaited} | self.awaited

    def waiting_in_words(self, ranks: Sequence[int]) -> str:
        """Of these stuck ranks, those that are in the same place as the first."""
        places = {rank: self._place_of(self.by_rank[rank]) for rank in ranks}
        same = [rank for rank in ranks if places[rank] == places[ranks[0]]]
        first, verb = self.by_rank[same[0]], "waits" if len(same) == 1 else "wait"
        verb = "failed" if first.has_closed else "ended" if self.has_ended(first) else verb
        return f"{ranks_in_words(same)} {verb} {places[same[0]]}"

    def _place_of(self, beat: Heartbeat) -> str:
        last = next((call for call in _own_calls(beat)[-1:] if not call.observed), None)
        call = last or self.likely_awaited.get(beat.rank, (None,))[0]
        return f"in {call.in_words}" if call else f"at {beat.site or 'an unknown place'}"


def _own_calls(beat: Heartbeat) -> list[Call]:
    """Another thread's calls count only while training waits for some thread's result."""
    is_waiting = any(map(_IN_FUTURE.search, beat.stack))
    return [call for call in beat.calls if is_waiting or not call.is_in_background]
