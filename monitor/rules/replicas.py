"""Ranks that should agree, and do not."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

import numpy as np

from monitor import checksums
from monitor.alerts import Phase, ranks_in_words
from monitor.fields import Factor
from monitor.rules import base
from monitor.rules.agreement import ROUNDING, Replicas, differ
from monitor.rules.base import NUMERICAL_FAULTS, Finding, Rule, and_others, figure, listed, rule
from monitor.rules.job import JobSteps, odd_ones
from monitor.rules.lockstep import mismatch_of_replicas
from monitor.rules.step import Step
from monitor.stats import Column
from monitor.stats.moments import Indices

#: Of two replicas, the odd one is known if its largest gradient, and that one's share of all, are larger by so much.
CLEARLY = 0.1
_IF_LEFT_OUT = (
    "Check that a wrapper holds every trained parameter, and that its reduction is on. FSDP needs fully_shard on the "
    "root too. DDP reduces only what was inside it, and trainable, when it was built: wrap again after unfreezing. "
    "Megatron needs finalize_model_grads."
)
_IF_TENSOR_PARALLEL = (
    "Give the ranks of a tensor-parallel group the same batch, and the same random state outside their shards. "
    "Nothing reduces the gradients of their replicas."
)


@rule
class ReplicaDrift(Rule):
    severity = "error"
    advice = (
        "Look for code that changes weights or gradients on some ranks only, such as clipping by a local norm, a "
        "scheduler or a checkpoint load that only rank 0 runs. If they differ from the start, seed all ranks alike "
        "before building the model. Otherwise suspect that rank's hardware."
    )
    explains = NUMERICAL_FAULTS
    precedence = 1

    def __init__(self, options: base.Options) -> None:
        super().__init__(options)
        self._replicas = Replicas()
        self._found: dict[str, Finding] = {}

    def check_job(self, steps: JobSteps) -> Iterator[Finding]:
        for group, columns, sums, is_known in self._replicas.checksums(steps):
            if len(rows := np.flatnonzero(differ(sums) & is_known)):
                found = self._found.get(group) or self._describe(steps, group, columns, sums, int(rows[0]))
                self._found[group] = found
                numbers = steps.steps[rows].tolist()
                yield replace(found, step=numbers[0], last_step=numbers[-1], findings=len(rows))

    def _describe(self, steps: JobSteps, group: str, columns: Indices, sums: Column, row: int) -> Finding:
        odd, ranks, step = odd_ones(sums[row]), steps.ranks[columns], int(steps.steps[row])
        other = int(np.flatnonzero((sums[row] != sums[row, odd[0]]) & ~np.isnan(sums[row]))[0])
        three = [next(m for name, _, m in steps.groups(signal) if name == group)[row] for signal in checksums.SIGNALS]
        position = checksums.only_difference([each[odd[0]] for each in three], [each[other] for each in three])
        positions = steps.facts.named(f"position/{group}", int(ranks[odd[0]]))
        names = [name for name, at in positions.items() if at == position]
        names = names or steps.differing_weights(step, ranks[[odd[0], other]].tolist(), positions)
        what = and_others(names) if names else "more than one parameter"
        where = f"between {ranks_in_words(ranks.tolist())}"
        if len(odd) < np.count_nonzero(~np.isnan(sums[row])):
            where = f"on {ranks_in_words(ranks[odd].tolist())} from the other replicas"
        message = f"replicas have drifted apart: {what} {'differ' if len(names) > 1 else 'differs'} {where}."
        evidence = ["the checksums of the weights differ going into this step's update", *listed("differing", names)]
        name = names[0] if names else ""
        evidence += self._parting(steps, name, step, ranks[[odd[0], other]].tolist()) if name else []
        return Finding(message, "weight", name, None, Phase.SETUP, evidence=evidence, ranks=ranks[odd].tolist())

    def _parting(self, steps: JobSteps, name: str, step: int, ranks: list[int]) -> list[str]:
        """Of two replicas none is in the minority, but it shows which has leapt."""
        a, b = (steps.weight_norms(name, range(max(step - 2, 0), step + 1), rank) for rank in ranks)
        for then, now in pairwise(sorted(a.keys() & b.keys())):
            if a[then] == b[then] and figure(a[now]) != figure(b[now]):
                return [
                    f"the norm of {name} went from {figure(a[then])} to {figure(a[now])} on rank {ranks[0]}, and to "
                    f"{figure(b[now])} on rank {ranks[1]}"
                ]
        return []


@rule
class UnsyncedGradients(Rule):
    severity = "error"
    advice = (
        "Call the DDP wrapper itself, not its .module, and run each step's last forward and backward pass outside "
        "no_sync(). Without DDP, all-reduce the gradients before optimizer.step(). Accelerate needs the model and the "
        "optimizer in prepare(), and Lightning's manual optimization needs manual_backward()."
    )
    explains = NUMERICAL_FAULTS
    precedence = 0

    def __init__(self, options: base.Options) -> None:
        super().__init__(options)
        self._replicas = Replicas()
        self._found: dict[str, Finding] = {}

    def check(self, step: Step) -> Iterator[Finding]:
        if step.signals.get("unfinalized"):
            message = "the gradients were not reduced over the ranks: Megatron's finalize_model_grads did not run."
            advice = "Set config.finalize_model_grads_func = finalize_model_grads, or call it before optimizer.step()."
            yield Finding(message, phase=Phase.SETUP, advice=advice)
        elif step.signals.get("unreduced") and not step.signals.get("reduced_in_step"):
            message = "the gradients were not averaged over the ranks: DDP reduced nothing in this step."
            yield Finding(message, phase=Phase.SETUP)

    def check_job(self, steps: JobSteps) -> Iterator[Finding]:
        is_said = np.nansum(steps.signal("unreduced"), axis=1) > 0
        for group, columns, norms, rows in self._replicas.gradient_norms(steps):
            for row in rows[~is_said[rows]].tolist():
                if mismatch_of_replicas(self._replicas, steps, group, columns, row):
                    continue
                if not self._replicas.one_stands_out(steps, group, columns, norms, row):
                    found = self._found.get(group) or self._describe(steps, group, columns, norms[row], row)
                    self._found[group] = found
                    yield replace(found, step=int(steps.steps[row]))

    def _describe(self, steps: JobSteps, group: str, columns: Indices, norms: Column, row: int) -> Finding:
        ranks, fact = steps.ranks[columns].tolist(), steps.facts.of
        low, high = np.nanmin(norms), np.nanmax(norms)
        evidence = [f"the sums of their parameters' norms are up to {figure(high)}, and {figure(high - low)} apart"]
        ending = "were not averaged over the ranks: replicas apply different ones."
        members = steps.facts.named(f"position/{group}", ranks[0])
        extremes = [ranks[np.nanargmin(norms)], ranks[np.nanargmax(norms)]]
        names = steps.differing_weights(step := int(steps.steps[row]), extremes, members)
        # Each rank clips by its own norm, which makes all weights differ. Gradients are measured before that.
        names = steps.differing_weights(step, extremes, set(names), kind="grad") or names
        is_tensor_parallel = fact("follows_data", ranks[-1])
        is_a_part = 0 < 2 * len(names) <= len(members) or is_tensor_parallel or fact("data_parallel", ranks[0])
        advice = _IF_TENSOR_PARALLEL if is_tensor_parallel else _IF_LEFT_OUT if is_a_part else None
        found = Finding(f"the gradients {ending}", phase=Phase.SETUP, evidence=evidence, ranks=ranks, advice=advice)
        if not (names and is_a_part):
            return found
        message, evidence = f"the gradients of {and_others(names)} {ending}", [*evidence, *listed("differing", names)]
        return replace(found, message=message, kind="grad", name=names[0], evidence=evidence)


@rule
class RankOutlier(Rule):
    class Options(base.Options):
        factor: Factor = 30
        """One parameter's gradient on one rank, over the whole gradient of a usual rank."""

    advice = (
        "Look at that rank's batch. If it is ordinary, suspect silent data corruption: rerun the step on another "
        "device, and take that one out of service if the result differs."
    )
    explains = NUMERICAL_FAULTS
    precedence = 4

    def __init__(self, options: Options) -> None:
        super().__init__(options)
        self._replicas = Replicas()

    def check_job(self, steps: JobSteps) -> Iterator[Finding]:
        all_norms, all_largest = steps.signal("local_norm"), steps.signal("largest_local")
        for columns in steps.peers():
            norms, largest = all_norms[:, columns], all_largest[:, columns]
            usual = np.sort(norms, axis=1)[:, [(len(columns) - 1) // 2]]
            # A hard batch raises all of a rank's gradients. Corruption raises one.
            is_outlier = (largest >= self.options.factor * usual) & (largest >= 0.999 * norms) & (usual > 0)
            for row, column in np.argwhere(is_outlier).tolist():
                detail = f"{figure(largest[row, column] / usual[row, 0])} times a usual rank's whole gradient"
                yield self._finding(steps, row, columns[column], "grad_local", "largest_local", detail)
        all_applied = steps.signal("largest_applied")
        for group, columns, norms, rows in self._replicas.gradient_norms(steps):
            for row in rows.tolist():
                if mismatch_of_replicas(self._replicas, steps, group, columns, row):
                    continue
                if self._replicas.one_stands_out(steps, group, columns, norms, row):
                    if np.count_nonzero(~np.isnan(norms[row])) > 2:
                        column = int(np.nanargmax(abs(norms[row] - np.nanmedian(norms[row]))))
                    else:
                        column = int(np.nanargmax(all_applied[row, columns] / norms[row]))
                    gap = abs(norms[row, column] - np.nanmedian(np.delete(norms[row], column)))
                    detail = (
                        "differs from the other replicas' after the reduction "
                        f"(its norms add up to {figure(norms[row, column])}, which is {figure(gap)} off)"
                    )
                    part = f"the largest part of a gradient that {detail}"
                    found = self._finding(steps, row, columns[column], "grad_applied", "largest_applied", part)
                    if not differ(all_applied[[row]][:, columns], ROUNDING)[0]:
                        # The largest part is sound, and no other is known. `replica_drift` will name the parameter.
                        found = replace(found, name="", message=f"rank {found.ranks[0]}'s gradient {detail}.")
                    both = ~np.isnan(norms[row])
                    if both.sum() == 2 and not _has_clearly_grown(steps, row, columns, column, norms[row]):
                        ranks = steps.ranks[columns[both]].tolist()
                        message = f"on one of {ranks_in_words(ranks)}, the gradient has changed after the reduction."
                        found = replace(found, name="", message=message, ranks=ranks)
                    yield found

    def _finding(self, steps: JobSteps, row: int, column: int, kind: str, signal: str, detail: str) -> Finding:
        name, rank = steps.name_of(signal, row, column), int(steps.ranks[column])
        phase = Phase.LOCAL_GRADIENT if kind == "grad_local" else Phase.GRADIENT
        message = f"rank {rank} is an outlier: its gradient of {name} is {detail}."
        return Finding(message, kind, name, phase=phase, step=int(steps.steps[row]), ranks=[rank])


def _has_clearly_grown(steps: JobSteps, row: int, columns: Indices, column: int, norms: Column) -> bool:
    """The largest gradient of one of two replicas. If one has shrunk, nothing tells which of the two is sound."""
    largest = steps.signal("largest_applied")[row, columns]
    sizes = np.fmax(largest, steps.signal("reduced_norm")[row, columns])
    # No average is larger than its largest term, but the script may add gradients up and never divide.
    largest_term = np.fmax.reduce(steps.signal("local_norm")[row, columns])
    if sizes[column] <= largest_term:
        return False
    if np.nanmin(sizes) <= largest_term < sizes[column] / len(columns):
        return True
    return all(np.nanmin(each) <= (1 - CLEARLY) * each[column] for each in (largest, largest / norms))
