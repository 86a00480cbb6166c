"""Every collective, and the statistics of its tensors."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from time import perf_counter
from types import FrameType

import torch
import torch.distributed as dist
from torch import Tensor

from monitor import torch_private
from monitor.collectives import Flight, Ledger
from monitor.collectives.in_flight import IN_FLIGHT
from monitor.collectives.sites import label_of
from monitor.config import Config
from monitor.loop import Target
from monitor.loop.interception import guarded
from monitor.loop.ranks import has_process_group
from monitor.probes.reductions import ReductionsByHand, ReductionsInStep
from monitor.recording import Recorder
from monitor.records import Collective
from monitor.shares import OWN, Share
from monitor.torch_private import needs

#: An all_gather has an output for each rank. Beyond this many they share a row, or a run would grow as ranks squared.
MAX_ROWS_OF_A_CALL = 64
#: A script may communicate for hours without a step, as in a long evaluation.
MAX_CALLS_IN_A_STEP = 200_000
#: Filters that have let no call through are reported after so many steps, or at the end.
PATIENCE_STEPS = 100


class CollectiveProbe:
    def __init__(self, config: Config) -> None:
        self._options = config.collectives

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        if not (self._options.enabled and dist.is_available()):
            target.events.step_ending.subscribe(lambda _: recorder.state("unseen_waits", "", target.has_other_ranks()))
            return
        if lack := needs.COLLECTIVES.lack:
            target.events.step_ending.subscribe(lambda _: recorder.notes.say(lack) if has_process_group() else None)
        else:
            StepLedger(target, recorder).attach(stack)


class StepLedger(Ledger):
    def __init__(self, target: Target, recorder: Recorder) -> None:
        self._options = recorder.config.collectives
        super().__init__(self._options, recorder.notes, recorder.traffic.order)
        self._recorder = recorder
        self._is_open = True
        #: The places that `log_only` has listed.
        self._listed: set[int] = set()
        self._target = target
        self._schedule = recorder.schedule(self._options)
        self._key_ids: dict[tuple[str, str, str], list[int]] = defaultdict(list)
        self._reductions = ReductionsByHand(target)
        self._in_step = ReductionsInStep(target, recorder)
        #: The calls that the filters have left out, until they let one through.
        self._filtered_calls: float = 0
        self._first_step = recorder.step

    def attach(self, stack: ExitStack) -> None:
        stack.callback(setattr, self, "_is_open", False)
        stack.callback(self._say_if_all_were_filtered)
        self.install(stack)
        events = self._target.events
        events.model_changed.subscribe(self._after_model_changed)
        events.step_started.subscribe(self._switch_locator)
        # The process group may be made after the monitor.
        events.forward_started.subscribe(self._switch_locator)
        events.step_ending.subscribe(self._before_step_ends)

    def follow(self, flight: Flight, caller: FrameType | None) -> None:
        if self._reductions.is_alert:
            self._reductions.notice(flight)
        if self._in_step.optimizer is not None:
            self._in_step.notice(flight)
        elif self._target.is_unwrapped and IN_FLIGHT.backward_thread is not None:
            self._in_step.notice_in_backward(flight)
        recorder = self._recorder
        if flight.is_blocking and (after_wait := self._target.before_blocking_call()):
            flight.after_wait = partial(guarded, self, after_wait)
        self._count(flight)
        record = self.record_of(flight, caller) if self._schedule.due else None
        recorder.traffic.recent[flight.group.label].append(recent := record or self.stand_in_for(flight))
        recent.is_in_background = self._target.is_on_another_thread and torch_private.graph_task_id() < 0
        if record:
            self._filtered_calls = -math.inf
            if len(calls := self._recorder.rows.collectives) < MAX_CALLS_IN_A_STEP:
                calls.append(record)
                key_ids = () if id(record.place) in self._listed else self._before_call(flight, record)
                flight.followers += ((self, record, key_ids),)
            else:
                self.notes.say(
                    f"a step has more than {MAX_CALLS_IN_A_STEP:,} collectives, and the rest of them are not "
                    "recorded. Leave some out with collectives.skip."
                )
        else:
            self._filtered_calls += self._schedule.due

    def land(self, record: Collective, key_ids: Sequence[int], outputs: Sequence[Tensor | None]) -> None:
        if record.step is not None and self._is_open:
            self._recorder.rows.collectives.append(record)  # its step has been written, with the call unobserved
        if key_ids and self._is_open:
            self._measure(key_ids, outputs)

    def abandon(self, record: Collective) -> None:
        self.notes.say(
            f"the output of {record.place.op} at {record.place.site} was not observed, as wait() was never called on "
            "its handle from Python. If your own code holds that handle, call wait() before using the tensor."
        )

    def _count(self, flight: Flight) -> None:
        traffic = self._recorder.traffic
        traffic.calls += 1
        traffic.partial_calls += flight.operation.is_p2p or not flight.group.is_whole_job
        traffic.backward_calls += IN_FLIGHT.backward_thread is not None
        if flight.operation.is_p2p:
            traffic.messages[f"{flight.operation.name} {flight.peer}"] += 1

    def _before_call(self, flight: Flight, record: Collective) -> Sequence[int]:
        """Returns the keys to measure the outputs under."""
        if self._options.log_only:
            self._listed.add(id(record.place))
            self.notes.say(f"collectives: {record.place.op} is called at {record.place.site}")
            return ()
        if flight.is_reducer and flight.inputs[0].dtype == torch.int32:
            return ()  # DDP's map of used parameters would merge into its gradients' row
        if self._options.pre:
            self._measure(self._keys(flight, record.place.site, "pre", len(flight.inputs)), flight.inputs)
        return self._keys(flight, record.place.site, "post", len(flight.outputs))

    def _measure(self, key_ids: Sequence[int], tensors: Sequence[Tensor | None]) -> None:
        started = perf_counter()
        try:
            for position, tensor in enumerate(tensors):
                if tensor is not None:
                    self._recorder.rows.measure(key_ids[min(position, MAX_ROWS_OF_A_CALL)], tensor)
        except Exception as error:
            self.notes.failure("measuring a collective", error)
        self._schedule.account.seconds += perf_counter() - started

    def _keys(self, flight: Flight, site: str, side: str, tensors: int) -> list[int]:
        key_ids = self._key_ids[flight.operation.name, site, side]
        while len(key_ids) < tensors and len(key_ids) <= MAX_ROWS_OF_A_CALL:
            index = len(key_ids) if len(key_ids) < MAX_ROWS_OF_A_CALL else "rest"
            key_ids.append(self._recorder.key("comm", f"{flight.operation.name}/{label_of(site)}/{side}_{index}"))
            is_replica = side == "post" and flight.operation.same_output
            self._recorder.key_table.shares[key_ids[-1]] = Share(min(flight.group.ranks), 0) if is_replica else OWN
        return key_ids

    def _after_model_changed(self) -> None:
        self.locator.watch(self._target.named_modules())

    def _switch_locator(self) -> None:
        self.locator.listen(self._schedule.due and has_process_group())

    def _before_step_ends(self, is_finished: bool) -> None:
        IN_FLIGHT.loosen()
        if self._recorder.step == self._first_step + PATIENCE_STEPS:
            self._say_if_all_were_filtered()

    def _say_if_all_were_filtered(self) -> None:
        if self._filtered_calls > 0:
            self.notes.say(
                f"collectives: `include`, `skip` and `blacklist` have left out all {self._filtered_calls:,} calls so "
                "far. `log_only: true`, without them, lists the calls and their sites.",
                topic="all filtered",
            )
