"""Every collective, and the statistics of its tensors."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from time import perf_counter

import torch
import torch.distributed as dist
from torch import Tensor

from monitor.collectives import Entry, Issue, Ledger
from monitor.collectives.flights import Follower
from monitor.collectives.interception import FLIGHTS
from monitor.collectives.sites import Site
from monitor.config import Config
from monitor.loop import Backward, Target
from monitor.loop.ranks import has_process_group
from monitor.recording import Recorder
from monitor.records import Collective
from monitor.shares import OWN, Share

#: An all_gather has an output for each rank. Beyond this many they share a row, or a run would grow as ranks squared.
MAX_ROWS_OF_A_CALL = 64
#: A script may communicate for hours without a step, as in a long evaluation.
MAX_CALLS_IN_A_STEP = 200_000


class CollectiveProbe:
    def __init__(self, config: Config) -> None:
        self._options = config.collectives

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        if self._options.enabled and dist.is_available():
            StepLedger(target, recorder).attach(stack)


class StepLedger(Ledger):
    def __init__(self, target: Target, recorder: Recorder) -> None:
        self._options = recorder.config.collectives
        super().__init__(self._options, recorder.notes)
        self.recorder = recorder
        self.is_open = True
        self._target = target
        self._schedule = recorder.schedule(self._options)
        self._key_ids: dict[tuple[str, str, str], list[int]] = {}
        self._unreduced_elements: int | None = None

    def attach(self, stack: ExitStack) -> None:
        stack.callback(setattr, self, "is_open", False)
        self.install(stack)
        events = self._target.events
        events.model_changed.subscribe(self._after_model_changed)
        events.step_started.subscribe(self._switch_locator)
        # The process group may be made after the monitor.
        events.forward_started.subscribe(self._switch_locator)
        events.backward_ended.subscribe(self._after_backward)
        events.step_ending.subscribe(self._before_step_ends)

    def follow(self, issue: Issue) -> Follower | None:
        started = perf_counter()
        if self._unreduced_elements is not None and issue.operation.name.startswith("all_reduce"):
            self._notice_reduction_by_hand(issue)
        follower = super().follow(issue) if self._schedule.due else None
        self.recorder.hook_seconds += perf_counter() - started
        return follower

    def enter(self, record: Collective, issue: Issue, site: Site) -> Follower | None:
        rows = self.recorder.rows
        if len(rows.collectives) >= MAX_CALLS_IN_A_STEP:
            self.notes.say(
                f"a step has more than {MAX_CALLS_IN_A_STEP:,} collectives, and the rest of them are not recorded. "
                "Leave some out with collectives.skip."
            )
            return None
        rows.collectives.append(record)
        if self._options.log_only:
            self.notes.say(f"collectives: {record.op} is called at {site.text}")
            return _StepEntry(record, self, ())
        if issue.is_reducer and issue.inputs[0].dtype == torch.int32:
            return _StepEntry(record, self, ())  # DDP's map of used parameters would merge into its gradients' row
        if self._options.pre:
            self.measure(self._keys(issue, site, "pre", len(issue.inputs)), issue.inputs)
        return _StepEntry(record, self, self._keys(issue, site, "post", len(issue.outputs)))

    def measure(self, key_ids: Sequence[int], tensors: Sequence[Tensor | None]) -> None:
        try:
            for position, tensor in enumerate(tensors):
                if tensor is not None:
                    self.recorder.rows.measure(key_ids[min(position, MAX_ROWS_OF_A_CALL)], tensor)
        except Exception as error:
            self.notes.failure("measuring a collective", error)

    def _keys(self, issue: Issue, site: Site, side: str, tensors: int) -> list[int]:
        key_ids = self._key_ids.setdefault((issue.operation.name, site.label, side), [])
        while len(key_ids) < min(tensors, MAX_ROWS_OF_A_CALL + 1):
            index = len(key_ids) if len(key_ids) < MAX_ROWS_OF_A_CALL else "rest"
            key_ids.append(self.recorder.key("comm", f"{issue.operation.name}/{site.label}/{side}_{index}"))
            is_replica = side == "post" and issue.operation.same_output
            self.recorder.key_table.shares[key_ids[-1]] = Share(min(issue.group.ranks), 0) if is_replica else OWN
        return key_ids

    def _after_model_changed(self) -> None:
        self.locator.watch(self._target.named_modules())

    def _switch_locator(self) -> None:
        self.locator.listen(self._schedule.due and has_process_group())

    def _after_backward(self, backward: Backward) -> None:
        self._unreduced_elements = -1 if has_process_group() else None

    def _notice_reduction_by_hand(self, issue: Issue) -> None:
        """All-reducing as much as there is gradient, after backward, is data parallelism without a wrapper."""
        if FLIGHTS.backward_thread is not None or self._unreduced_elements is None:
            return
        if self._unreduced_elements < 0:
            gradients = (holding.gradient() for holding in self._target.holdings)
            self._unreduced_elements = sum(each.numel() for each in gradients if each is not None)
        self._unreduced_elements -= sum(tensor.numel() for tensor in issue.inputs)
        if self._unreduced_elements <= 0:
            self._unreduced_elements = None
            self._target.events.gradients_reduced.emit(False)

    def _before_step_ends(self, is_finished: bool) -> None:
        self._unreduced_elements = None
        FLIGHTS.loosen()


class _StepEntry(Entry):
    __slots__ = ("_key_ids", "_ledger")

    def __init__(self, record: Collective, ledger: StepLedger, key_ids: Sequence[int]) -> None:
        self.record = record
        self._ledger = ledger
        self._key_ids = key_ids

    def land(self, outputs: Sequence[Tensor | None]) -> None:
        record, ledger = self.record, self._ledger
        record.observed = True
        if not ledger.is_open:
            return
        started = perf_counter()
        if record.step is not None:
            ledger.recorder.rows.collectives.append(record)  # its step has been written, with the call unobserved
        if self._key_ids:
            ledger.measure(self._key_ids, outputs)
        ledger.recorder.hook_seconds += perf_counter() - started

    def abandon(self) -> None:
        self._ledger.notes.say(
            f"the output of {self.record.op} at {self.record.site} was not observed, as wait() was never called on "
            "its handle. Until then the tensor may be unfinished. Call wait() before using it."
        )
