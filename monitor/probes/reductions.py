"""Notices a script that all-reduces its gradients itself, so that `grad` can be read again afterwards."""

from __future__ import annotations

from torch import Tensor

from monitor.collectives import Flight
from monitor.collectives.in_flight import IN_FLIGHT, storage_address
from monitor.loop import Backward, Target
from monitor.loop.ranks import has_process_group


class ReductionsByHand:
    """There are two ways: on the gradients themselves from hooks in backward, or on as many values after backward."""

    def __init__(self, target: Target) -> None:
        #: From the start of backward until the step ends, or the gradients are found reduced.
        self.is_alert = False
        self._target = target
        self._reduced_in_backward: set[int] = set()
        self._unreduced_elements: int | None = None
        self._telling_addresses: set[int] = set()
        target.events.backward_started.subscribe(self._before_backward)
        target.events.backward_ended.subscribe(self._after_backward)
        target.events.step_ending.subscribe(self._before_step_ends)

    def notice(self, flight: Flight) -> None:
        if flight.is_reducer or not flight.operation.name.startswith("all_reduce"):
            return
        if IN_FLIGHT.backward_thread is not None:
            self._reduced_in_backward.update(map(storage_address, flight.inputs))
            return
        if self._unreduced_elements is None:
            self._unreduced_elements = sum(gradient.numel() for gradient in self._gradients())
            # A GAN reduces one optimizer's gradients at a time, so there the count may never be reached.
            self._telling_addresses = self._addresses() if len(self._target.optimizers) > 1 else set()
        self._unreduced_elements -= sum(tensor.numel() for tensor in flight.inputs)
        is_gradient = self._telling_addresses and self._telling_addresses.intersection(
            map(storage_address, flight.inputs)
        )
        if self._unreduced_elements <= 0 or is_gradient:
            self._announce()

    def _before_backward(self) -> None:
        self.is_alert, self._unreduced_elements = has_process_group(), None
        self._reduced_in_backward.clear()

    def _after_backward(self, backward: Backward) -> None:
        # The call may still be writing to the gradient, and the script has yet to divide it.
        if self._reduced_in_backward and not self._reduced_in_backward.isdisjoint(self._addresses()):
            self._announce()

    def _before_step_ends(self, is_finished: bool) -> None:
        self.is_alert = False

    def _announce(self) -> None:
        self.is_alert = False
        self._target.events.gradients_reduced.emit(False)

    def _gradients(self) -> list[Tensor]:
        return [gradient for holding in self._target.holdings if (gradient := holding.gradient()) is not None]

    def _addresses(self) -> set[int]:
        return {storage_address(gradient) for gradient in self._gradients() if type(gradient) is Tensor}
