"""All alerts of a run: those that its ranks raised, and those that show only when ranks are compared."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from functools import partial
from itertools import groupby, pairwise
from pathlib import Path

import numpy as np

from monitor.alerts import Alert
from monitor.config.alerts import AlertOptions
from monitor.config.switches import blind_rules
from monitor.heartbeat import BEAT_SECONDS, STUCK_SECONDS, Heartbeat
from monitor.notes import Notes
from monitor.records import FACT
from monitor.rules import RULES, Judge, diagnose, in_order
from monitor.rules.causes import PROMPT_STEPS, REACH_STEPS
from monitor.rules.job import JobFacts, JobSteps
from monitor.rules.judge import FOLD_STEPS, most_lag
from monitor.stats.moments import Moments
from monitor.store import RunError, layout, queries
from monitor.store.alerted import AlertedSteps
from monitor.store.filters import NumberFilter
from monitor.store.frames import stored_frames
from monitor.store.heartbeats import read_heartbeats
from monitor.store.labels import Labels
from monitor.store.survey import StoredAttempt, newest_of
from monitor.store.windows import Columns, read_windows
from monitor.wording import quoted

#: Each takes reading a file of every rank.
MAX_EARLIER_JOBS = 5
#: Facts about each parameter, which no rule over a job reads, and of which a large job has millions.
_OF_ONE_RANK = tuple(
    f"{FACT}{fact}/"
    for fact in (
        "trained", "narrow", "beta2", "eps", "optimizer", "replacements", "rectifier", "evaluating", "float16",
        "takes_last_output", "mastered",
    )
)  # fmt: skip


class Findings:
    """Follows a run. Each call of `alerts` reads only the steps that are new.

    Args:
        options: In place of those that the run was recorded with.
        last_job: The heartbeats of any later one are passed over.
    """

    def __init__(
        self, run: Path, notes: Notes, options: AlertOptions | None = None, last_job: int | None = None
    ) -> None:
        self.beats: list[Heartbeat] = []
        self._run, self._notes, self._options, self._last_job = run, notes, options, last_job
        self._jobs: dict[tuple[int, int, int], _Job] = {}
        self._alerted: dict[int, AlertedSteps] = {}
        self._hangs: list[Alert] = []

    def alerts(self, attempts: Sequence[StoredAttempt], ready: int | None = None) -> list[Alert]:
        """Ranks are compared up to the step `ready`, by default all the way."""
        found = [alert for attempt in attempts for alert in attempt.alerts()]
        return in_order([*found, *self.across_ranks(attempts, ready), *self._of_heartbeats(attempts)])

    @property
    def is_stalling(self) -> bool:
        """Whether some ranks of a live job were stuck or silent when `alerts` last looked."""
        running = [beat for beat in self.beats if not beat.has_closed]
        is_live = len(self.beats) > 1 and any(beat.age_seconds < STUCK_SECONDS for beat in running)
        return is_live and any(max(beat.idle_seconds, beat.age_seconds) >= 1.5 * BEAT_SECONDS for beat in running)

    def tell_ranks(self, running: Sequence[StoredAttempt]) -> None:
        """Has them store the steps around what `alerts` last found across ranks. They tell each other of their own."""
        folders = {attempt.folder for attempt in running}
        for key in [key for key, job in self._jobs.items() if job.folders & folders]:
            alerted = self._alerted.setdefault(key[0], AlertedSteps(self._run, key[0]))
            hangs = [each for each in self._hangs if each.severity != "note"]  # a note may come with every checkpoint
            try:
                alerted.post(alert.step for alert in [*self._jobs[key].judge.alerts, *hangs])
            except OSError as error:
                self._notes.say(
                    f"cannot write to {quoted(self._run / layout.ALERTED_FOLDER)} ({error.strerror}), so the ranks "
                    "do not store the steps around alerts across ranks in full. Let this user write there."
                )

    def replayed(self, attempts: Sequence[StoredAttempt]) -> list[Alert]:
        """As `alerts`, but with each rank's own rules run again on what was stored."""
        if self._options is not None:
            self._say_which_are_blind(self._options.named_rules(), attempts)
        found = []
        for attempt in attempts:
            judge, last_step = self._judge_for(attempt), attempt.last_step()
            for frame in stored_frames(attempt):
                judge.check(frame, attempt.rank)
            # A rule that only the training script defines cannot run here, nor any on a step that was never stored.
            found += judge.alerts + [
                alert
                for alert in attempt.alerts()
                if alert.rule not in RULES or (judge.has(alert.rule) and alert.step > last_step)
            ]
        return in_order([*found, *self.across_ranks(attempts, None), *self._of_heartbeats(attempts)])

    def _say_which_are_blind(self, rules: list[str], attempts: Sequence[StoredAttempt]) -> None:
        by_attempt = [blind_rules(rules, dict(each.config)) for each in attempts]
        for name, lacking in by_attempt[0].items() if attempts else ():
            if all(name in each for each in by_attempt):
                self._notes.say(f"{name} can find nothing in this run, which was recorded without {lacking}.")

    def _judge_for(self, attempt: StoredAttempt | None, beat: Heartbeat | None = None) -> Judge:
        """`beat` stands in for an attempt of its job."""
        stored = attempt and attempt.config.alerts
        if beat is not None and (attempt is None or attempt.job != beat.job):
            stored = beat.alerts
        try:
            options = self._options or AlertOptions.from_stored(stored)
        except (AttributeError, TypeError, ValueError):
            raise RunError(
                f"the options of the rules in {quoted(attempt.folder if attempt else self._run)} are damaged. Give "
                "others with --config."
            ) from None
        return Judge(options.rule_options(), self._notes.failure)

    def across_ranks(self, attempts: Sequence[StoredAttempt], ready: int | None) -> list[Alert]:
        """Only those that comparing the ranks' signals gives."""
        by_job = _by_job(attempts)
        if lacking := sorted({name for own in by_job.values() for name in own[0].job_rules if name not in RULES}):
            self._notes.say(
                f"the ranks are not compared by {', '.join(lacking)}, which this process has not defined. In Python, "
                "import the module that does, and call open_run(...).alerts()."
            )
        known = {key: job for key, job in self._jobs.items() if job.can_go_on_with(by_job.get(key, []))}
        self._jobs = {key: known.get(key) or _Job(self._judge_for(each[0])) for key, each in by_job.items()}
        for key, job in self._jobs.items():
            job.catch_up(by_job[key], ready)
        return [alert for job in self._jobs.values() for alert in job.judge.alerts]

    def earlier_stops(self, attempts: Sequence[StoredAttempt]) -> list[tuple[StoredAttempt, Alert]]:
        """Why each of the last few jobs before this one stopped, where it ended in a fault. Oldest first."""
        stops = []
        for first, beats in earlier_jobs(self._run, self._last_job, attempts):
            alerts = self._judge_for(first).check_heartbeats(beats) if beats else []
            alerts += [alert for each in attempts if each.job == first.job for alert in _errors_at_its_end(each)]
            if (verdict := diagnose(in_order(alerts)).verdict) is not None:
                stops.append((first, verdict))
        return stops

    def _of_heartbeats(self, attempts: Sequence[StoredAttempt]) -> list[Alert]:
        self.beats = read_heartbeats(self._run, self._last_job)
        newest = newest_of(attempts)
        self._hangs = self._judge_for(newest, self.beats[0]).check_heartbeats(self.beats) if self.beats else []
        return self._hangs


def earlier_jobs(
    run: Path, last_job: int | None, attempts: Sequence[StoredAttempt]
) -> Iterator[tuple[StoredAttempt, list[Heartbeat]]]:
    """The first attempt and the last heartbeats of each of the last few before this one. Oldest first."""
    firsts = {attempt.job: attempt for attempt in reversed(attempts) if attempt.job}
    latest = max([*firsts, *(beat.job for beat in read_heartbeats(run, last_job))], default=0)
    for job in sorted(firsts.keys() - {latest})[-MAX_EARLIER_JOBS:]:
        yield firsts[job], read_heartbeats(run, job)


def _errors_at_its_end(attempt: StoredAttempt) -> list[Alert]:
    """With those of steps that a later job has run again."""

    def reach_of(error: Alert) -> int:
        # A rank that is killed may not have written how long its alerts have lasted.
        return REACH_STEPS + most_lag(error) if attempt.ended_at is None else PROMPT_STEPS

    errors = [each for each in attempt.written_alerts() if each.severity == "error"]
    return [each for each in errors if each.last_step + reach_of(each) >= attempt.last_written_step()]


def _by_job(attempts: Sequence[StoredAttempt]) -> dict[tuple[int, int, int], list[StoredAttempt]]:
    """By the job's number, its first step and where it is superseded. A reload may add a rank at any step."""
    jobs: dict[object, list[StoredAttempt]] = defaultdict(list)
    for each in attempts:
        if each.world_size > 1 and each.stands:
            jobs[each.job or (each.first_step, each.superseded_from)].append(each)
    return {
        (own[0].job, min(each.first_step for each in own), max(each.superseded_from for each in own)): own
        for own in jobs.values()
    }


class _Job:
    def __init__(self, judge: Judge) -> None:
        self.judge = judge
        #: Of its attempts, when it last caught up.
        self.folders: set[str] = set()
        self._facts = JobFacts()
        self._next_step = 0

    def can_go_on_with(self, attempts: list[StoredAttempt]) -> bool:
        """A restart from the same checkpoint may get the same number, and a copied run's ranks arrive one by one."""
        is_any_late = any(each.first_step < self._next_step for each in attempts if each.folder not in self.folders)
        return self.folders <= {each.folder for each in attempts} and not is_any_late

    def catch_up(self, attempts: list[StoredAttempt], ready: int | None) -> None:
        self.folders = {attempt.folder for attempt in attempts}
        stop = min(max(attempt.last_step() for attempt in attempts), np.inf if ready is None else ready) + 1
        if stop <= self._next_step:
            return
        names = Labels(lambda name: not name.startswith(_OF_ONE_RANK))
        # The rules get the same ranks in all steps of a call, though a reload adds or removes some.
        edges = {each.first_step for each in attempts} | {each.last_step() + 1 for each in attempts if each.ended_at}
        edges = {self._next_step, int(stop)} | {edge for edge in edges if self._next_step < edge < stop}
        for first, end in pairwise(sorted(edges)):
            steps = NumberFilter(range(first, end), "steps")
            for window in filter(len, read_windows(attempts, "signals", steps, {"name": names})):
                readers = partial(_differing_weights, attempts), partial(_weight_norms, attempts)
                for columns in _in_spans(window.columns):
                    self.judge.check_job(JobSteps(columns, names.texts, self._facts, *readers))
        self._next_step = int(stop)


def _in_spans(columns: Columns) -> Iterator[Columns]:
    """A rule tells of a fault once in each call, so a call must be shorter than the pause between two alerts."""
    spans = columns["step"] // (FOLD_STEPS // 2)
    for span in np.unique(spans):
        is_inside = spans == span
        yield columns if is_inside.all() else {name: each[is_inside] for name, each in columns.items()}


def _differing_weights(
    attempts: list[StoredAttempt],
    step: int,
    ranks: Sequence[int],
    among: Container[str] | None = None,
    kind: str = "weight",
) -> list[str]:
    chosen = [attempt for attempt in attempts if attempt.rank in ranks]
    span, keys = 2 * chosen[0].config.write_every, queries.key_labels(kind, None)
    rows: dict[tuple[int, int], list[bytes]] = defaultdict(list)
    for window in queries.stat_windows(chosen, NumberFilter(range(step, step + span), "steps"), keys):
        columns = window.columns
        for at, key, moments in zip(columns["step"].tolist(), columns["key"].tolist(), columns["moments"], strict=True):
            rows[at, key].append(moments.tobytes())
    for _, of_step in groupby(sorted(rows), key=lambda pair: pair[0]):
        names = (keys.texts[pair[1]].partition("/")[2] for pair in of_step if len(set(rows[pair])) > 1)
        if differing := [name for name in names if among is None or name in among]:
            return differing
    return []


def _weight_norms(attempts: list[StoredAttempt], name: str, steps: range, rank: int) -> dict[int, float]:
    own, keys = [each for each in attempts if each.rank == rank], Labels(f"weight/{name}".__eq__)
    norms: dict[int, float] = {}
    for window in queries.stat_windows(own, NumberFilter(steps, "steps"), keys):
        values = np.sqrt(Moments(window.columns["moments"]).sum_of_squares)
        norms |= zip(window.columns["step"].tolist(), values.tolist(), strict=True)
    return norms
