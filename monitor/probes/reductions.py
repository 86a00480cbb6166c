"""Notices gradients that are reduced by the script itself, or by its optimizer."""

from __future__ import annotations

from weakref import WeakSet

from torch import Tensor, UntypedStorage
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from monitor.collectives import Flight
from monitor.collectives.in_flight import IN_FLIGHT, storage_address
from monitor.loop import Backward, Target
from monitor.loop.holdings import Holding
from monitor.loop.ranks import has_process_group
from monitor.recording import Recorder
from monitor.shares import OUTSIDE_DDP


class ReductionsByHand:
    """Has `grad` read again afterwards.

    There are two ways: on the gradients themselves from hooks in backward, or on as many values after backward.
    """

    def __init__(self, target: Target) -> None:
        #: From the start of backward until the step ends, or the gradients are found reduced.
        self.is_alert = False
        self._target = target
        #: Not their addresses, as a gradient may be given the memory of a temporary, such as SyncBatchNorm's sums.
        self._reduced_in_backward: WeakSet[UntypedStorage] = WeakSet()
        self._reduced_values = 0
        #: The values in all gradients, and then in each part that may be reduced by itself.
        self._sizes: list[int] = []
        self._telling_addresses: set[int] | None = None
        target.events.backward_started.subscribe(self._before_backward)
        target.events.backward_ended.subscribe(self._after_backward)
        target.events.step_ending.subscribe(self._before_step_ends)

    def notice(self, flight: Flight) -> None:
        if flight.is_reducer or not flight.operation.name.startswith("all_reduce"):
            return
        if IN_FLIGHT.backward_thread is not None:
            self._reduced_in_backward.update(each.untyped_storage() for each in flight.inputs if not each.is_sparse)
            return
        self._sizes = self._sizes or self._count_values()
        values = sum(tensor.numel() for tensor in flight.inputs)
        self._reduced_values += values
        # A GAN may reduce copies of one optimizer's gradients, in one buffer or several.
        is_of_one = values in self._sizes or self._reduced_values in self._sizes
        # A lone value is a loss.
        if self._reduced_values >= self._sizes[0] or (values > 1 and (is_of_one or self._is_telling(flight))):
            self._announce()

    def _count_values(self) -> list[int]:
        target = self._target
        sizes = [0 if (gradient := each.gradient()) is None else gradient.numel() for each in target.holdings]
        parts = [target.positions_of(each) for each in target.optimizers.values()]
        if not target.is_unwrapped:
            parts = [[at for at, each in enumerate(target.holdings) if each.share == OUTSIDE_DDP]]
        return [sum(sizes), *(sum(map(sizes.__getitem__, positions)) for positions in parts)]

    def _is_telling(self, flight: Flight) -> bool:
        """The count is never reached where a GAN reduces one optimizer's gradients, or each rank has its own experts.

        Sequence parallelism reduces only the norms' vectors. Reading all again for that could be after clipping.
        """
        if self._telling_addresses is None:
            is_any = len(self._target.optimizers) > 1
            gradients = self._gradients() if is_any or self._target.is_unwrapped else []
            plain = (each for each in gradients if type(each) is Tensor)
            self._telling_addresses = {storage_address(each) for each in plain if is_any or each.dim() > 1}
            own = (each.gradient() for each in self._target.holdings if each.share == OUTSIDE_DDP)
            self._telling_addresses |= {storage_address(each) for each in own if type(each) is Tensor}
        return not self._telling_addresses.isdisjoint(map(storage_address, flight.inputs))

    def _before_backward(self) -> None:
        self.is_alert, self._telling_addresses = has_process_group(), None
        self._reduced_values, self._sizes = 0, []
        self._reduced_in_backward.clear()

    def _after_backward(self, backward: Backward) -> None:
        # The call may still be writing to the gradient, and the script has yet to divide it.
        if self._reduced_in_backward and any(
            type(each) is Tensor and not each.is_sparse and each.untyped_storage() in self._reduced_in_backward
            for each in self._gradients()
        ):
            self._announce()

    def _before_step_ends(self, is_finished: bool) -> None:
        self.is_alert = False

    def _announce(self) -> None:
        self.is_alert = False
        self._target.events.gradients_reduced.emit(False)

    def _gradients(self) -> list[Tensor]:
        return [gradient for holding in self._target.holdings if (gradient := holding.gradient()) is not None]


class ReductionsInStep:
    """Sharded Muon and Adam reduce inside `step()`, where no whole reduced gradient need ever exist.

    Some start to scatter the gradients from hooks in backward, and only wait there.
    """

    def __init__(self, target: Target, recorder: Recorder) -> None:
        #: The one that is stepping, until it is found to reduce.
        self.optimizer: Optimizer | None = None
        self._target, self._recorder = target, recorder
        #: Until half as many values as it trains have been reduced. Norms are reduced there too, and are few.
        self._lacking: float | None = None
        self._calls_in_backward = recorder.traffic.backward_calls
        #: In this step's backward passes: the values that were all-reduced, and the tensors that were scattered.
        self._all_reduced = 0
        self._scattered: WeakSet[UntypedStorage] = WeakSet()
        self._were_reduced = False
        target.events.gradients_reduced.subscribe(self._after_reduction)
        target.events.gradients_final.subscribe(self._before_update)
        target.events.optimizer_ended.subscribe(self._after_update)
        target.events.step_ending.subscribe(self._before_step_ends)

    def notice_in_backward(self, flight: Flight) -> None:
        if flight.operation.name.startswith("all_reduce"):
            self._all_reduced += sum(tensor.numel() for tensor in flight.inputs)
        elif "reduce" in flight.operation.name:
            self._scattered.update(each.untyped_storage() for each in flight.inputs if not each.is_sparse)

    def notice(self, flight: Flight) -> None:
        name = flight.operation.name
        is_exchange = "all_to_all" in name and self._target.is_unwrapped and self._is_on_gradients(flight)
        if not ("reduce" in name or is_exchange):
            return
        if self._lacking is None:
            self._lacking = self._half_of_trained()
        self._lacking -= sum(tensor.numel() for tensor in flight.inputs)
        if self._lacking <= 0:
            self._announce(self._is_of_gradients(flight))

    def _announce(self, is_of_gradients: bool) -> None:
        self._recorder.rows.signal("reduced_in_step", float(is_of_gradients))
        self.optimizer = None
        self._recorder.notes.say(
            "the optimizer reduces over the ranks inside step(), so grad and overview/grad_norm are each rank's "
            "own, and are not compared between ranks or judged by stale_moment. replica_drift still compares the "
            "weights."
        )

    def _is_of_gradients(self, flight: Flight) -> bool:
        """A buffer that is all-reduced may hold copies of them, or the updates that each rank has worked out."""
        if "reduce_scatter" in flight.operation.name or self._is_on_gradients(flight):
            return True
        # A forward pass under no_sync() leaves the reduction to the optimizer.
        return any(not each.require_forward_param_sync for each in self._target.ddp_wrappers())

    def _is_on_gradients(self, flight: Flight) -> bool:
        return not set(map(storage_address, self._gradients())).isdisjoint(map(storage_address, flight.inputs))

    def _holdings(self) -> list[Holding]:
        return [self._target.holdings[at] for at in self._target.positions_of(self.optimizer)]

    def _gradients(self) -> list[Tensor]:
        gradients = (each.gradient() for each in self._holdings())
        return [each for each in gradients if type(each) is Tensor and not each.is_sparse]

    def _half_of_trained(self) -> float:
        parameters = (each.parameter for each in self._holdings())
        return sum(each.numel() for each in parameters if each.requires_grad and not is_lazy(each)) / 2

    def _after_reduction(self, is_ready: bool) -> None:
        self._were_reduced = True

    def _before_update(self, optimizer: Optimizer) -> None:
        self.optimizer, self._lacking = optimizer, None
        if self._recorder.traffic.backward_calls == self._calls_in_backward:
            return
        if not self._target.is_unwrapped or self._all_reduced >= (half := self._half_of_trained()):
            self.optimizer = None
        elif sum(each.numel() for each in self._gradients() if each.untyped_storage() in self._scattered) >= half:
            self._announce(True)
        elif self._were_reduced:
            self.optimizer = None

    def _after_update(self, *_: object) -> None:
        self.optimizer = None

    def _before_step_ends(self, is_finished: bool) -> None:
        self._calls_in_backward, self._all_reduced = self._recorder.traffic.backward_calls, 0
        self._scattered.clear()
        self._were_reduced = False
