"""What ranks are compared by: checksums of their weights, learning rates, and whether DDP reduced their gradients."""

from __future__ import annotations

import hashlib
import zlib
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.optim import Optimizer

from monitor import checksums, torch_private
from monitor.config import Config
from monitor.kernels import Unmeasurable
from monitor.loop import Backward, Target
from monitor.loop.holdings import Holding
from monitor.loop.optimizers import steps_a_share
from monitor.loop.ranks import rank_and_size
from monitor.recording import Recorder
from monitor.shares import WHOLE
from monitor.torch_private import distributed, fsdp


@dataclass
class _Group:
    """The pieces that were cut in one way. Its name is the same on just those ranks that hold the same pieces."""

    name: str
    holdings: list[Holding]
    weights: Tensor | None = None


class ReplicaProbe:
    """Weights are read as they go into the update, so that a change from outside shows before rounding can hide it."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self._groups: list[_Group] | None = None
        #: Those that have been frozen ever since the model was counted.
        self._frozen: dict[int, Holding] = {}
        self._checked_step = -1
        self._collectives_before: int | None = None
        self._has_backward = self._is_reduced = False

    def attach(self, target: Target, recorder: Recorder, stack: ExitStack) -> None:
        if not self._config.alerts.enabled:
            return
        self._target, self._recorder = target, recorder
        self._schedule = recorder.schedule(self._config.gradients)
        target.events.model_changed.subscribe(self._after_model_changed)
        target.events.backward_started.subscribe(self._before_backward)
        target.events.backward_ended.subscribe(self._after_backward)
        target.events.gradients_reduced.subscribe(self._after_reduction)
        target.events.optimizer_started.subscribe(self._add_checksums)
        target.events.gradients_final.subscribe(self._before_update)

    def _after_model_changed(self) -> None:
        self._groups, self._frozen = None, {id(each): each for each in self._target.holdings}
        self._wrappers = self._target.ddp_wrappers()
        self._ddp_sizes = [wrapper.process_group.size() for wrapper in self._wrappers]

    def _why_ranks_may_differ(self) -> str:
        if reason := next(filter(None, map(distributed.lets_ranks_differ, self._wrappers)), ""):
            self._recorder.notes.say(
                f"under DDP's {reason}, ranks need not have the same weights in the same step, so the rules "
                "replica_drift and unsynced_gradients do not compare them."
            )
        return reason

    def _before_backward(self) -> None:
        self._collectives_before = self._recorder.traffic.backward_calls

    def _after_backward(self, backward: Backward) -> None:
        # Only the last pass has to reduce, and it reduces what the earlier ones have added up.
        self._has_backward, self._is_reduced = True, self._recorder.traffic.backward_calls != self._collectives_before

    def _after_reduction(self, is_ready: bool) -> None:
        self._is_reduced = True

    def _before_update(self, optimizer: Optimizer) -> None:
        has_backward, self._has_backward = self._has_backward, False
        is_expected = self._config.collectives.enabled and max(self._ddp_sizes, default=1) > 1
        is_missing = has_backward and is_expected and not self._is_reduced
        if is_missing and self._is_under_ddp(optimizer) and self._why_ranks_may_differ() != distributed.LOCAL_SGD:
            self._recorder.rows.signal("unreduced")

    def _is_under_ddp(self, optimizer: Optimizer) -> bool:
        named, positions = self._target.named_parameters(), self._target.positions_of(optimizer)
        roots = {id(module.item) for module in self._target.named_modules() if module.ddp_wrappers}
        return any(id(named[position].root) in roots for position in positions)

    def _add_checksums(self, optimizer: Optimizer) -> None:
        recorder = self._recorder
        if not (self._schedule.due and self._target.has_other_ranks()) or recorder.step == self._checked_step:
            return
        self._checked_step = recorder.step
        # A script may log another `lr`, on some ranks only.
        if (rate := next(iter(optimizer.param_groups), {}).get("lr")) is not None:
            recorder.rows.signal("rate", rate)
        if self._groups is None or any(each.parameter.requires_grad for each in self._frozen.values()):
            self._frozen = {key: each for key, each in self._frozen.items() if not each.parameter.requires_grad}
            self._rank, self._world_size = rank_and_size()
            self._groups = self._find_groups()
            self._state_facts()
        for group in () if self._why_ranks_may_differ() else self._groups:
            pieces = [torch_private.local_values(each) for one in group.holdings if (each := one.weight()) is not None]
            try:
                sums = recorder.kernels.checksums(pieces)
            except Unmeasurable:
                continue
            with torch_private.unobserved():
                if group.weights is None:
                    group.weights = torch.tensor(checksums.weights_of(len(sums))).to(sums.device, non_blocking=True)
                totals = (group.weights * (sums % checksums.PRIME) % checksums.PRIME).sum(1) % checksums.PRIME
                for signal, total in zip(checksums.SIGNALS, totals, strict=True):
                    recorder.rows.signal(f"{signal}/{group.name}", total)

    def _find_groups(self) -> list[_Group]:
        by_cut: dict[str, list[tuple[str, int, Holding]]] = defaultdict(list)
        world_size, state, groups = self._world_size, self._recorder.state, {}
        for named in self._target.named_parameters():
            holding = named.item
            if id(holding) not in self._frozen and (weight := holding.weight()) is not None:
                share = holding.share or self._recorder.pieces.share_of_parameter(weight)
                if share is not None and 0 < share.shards < world_size:
                    by_cut[share.cut].append((named.name, share.shard, holding))
        for cut, members in by_cut.items():
            name = hashlib.blake2b(ascii([each[:2] for each in members]).encode(), digest_size=8).hexdigest()
            groups[cut] = _Group(name, [each[2] for each in members])
            is_under_ddp = cut == WHOLE.cut and self._ddp_sizes == [world_size] and self._is_all_under_ddp()
            state("replicated", name, is_under_ddp or all(map(self._spans_the_job, groups[cut].holdings)))
            for position, member in enumerate(members, 1):
                state(f"position/{name}", member[0], position)
        self._recorder.key_table.shares.replica_groups = {cut: group.name for cut, group in groups.items()}
        return list(groups.values())

    def _is_all_under_ddp(self) -> bool:
        """DDP has then broadcast the weights that it does not ignore, so they are replicas from the first step on."""
        roots = [each for each in self._target.named_modules() if each.item is each.root]
        return len(roots) == 1 == len(roots[0].ddp_wrappers)

    def _spans_the_job(self, holding: Holding) -> bool:
        """Such a DTensor says itself that the ranks with one piece hold replicas. Nothing has made them equal."""
        return _mesh_size(holding) == self._world_size

    def _sizes_of_groups(self) -> set[int]:
        """The numbers of ranks that are known to have the same modules as this one."""
        units = (each for named in self._target.named_modules() for each in named.wrappers if fsdp.is_flat_unit(each))
        sizes = filter(None, map(_mesh_size, self._target.holdings))
        return {*self._ddp_sizes, *sizes, *map(fsdp.ranks_of_unit, units)}

    def _state_facts(self) -> None:
        state, named = self._recorder.state, self._target.named_parameters()
        state("stage", "", 1 + zlib.crc32(ascii([each.name for each in named]).encode()))
        state("may_be_stage", "", self._world_size not in self._sizes_of_groups())
        state("follows_data", "", self._recorder.key_table.shares.of_own_data.shard not in (-1, self._rank))
        state("data_parallel", "", any(type(each.item) is not Holding for each in named))
        state("steps_a_share", "", any(map(steps_a_share, self._target.optimizers.values())))


def _mesh_size(holding: Holding) -> int:
    """0 for a plain parameter."""
    mesh = getattr(holding.parameter, "device_mesh", None)
    return 0 if mesh is None else int(mesh.size())
