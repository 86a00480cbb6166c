"""msprobe's two rules, over the lines of its tables. The rule `anomaly` makes alerts of what they find."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from monitor.config import msprobe

if TYPE_CHECKING:
    from monitor.msprobe.files import Line

DECAY = 0.99
#: The dump is written whole each time, and a run that has gone NaN would add every tensor at every step.
MAX_DUMPED = 10_000
_TAGS = {"grad_unreduced": "acc_grad", "grad_reduced": "post_grad"}


class Anomalies:
    def __init__(self) -> None:
        self._averages: dict[tuple[str, str], float] = {}
        self._found: dict[str, dict[str, Any]] = {}
        self._has_changed = True

    def check(
        self,
        options: msprobe.Anomalies,
        step: int,
        lines: Sequence[Line],
        ops: Sequence[str],
        place: tuple[int, int, list[int]],
    ) -> dict[str, float]:
        """Returns a signal for each rule's first hit."""
        rank, stage, mates = place
        first_hits: dict[str, tuple[str, float]] = {}
        for position, (entry, values) in enumerate(lines):
            if 0 in (entry.shape or ()):
                continue  # as for an expert without tokens. It has no mean or extremes, and that is no fault.
            micro_step = "" if entry.micro_step is None else f":{entry.micro_step}"
            tag = f"{entry.chunk}:{entry.name}{micro_step}/rank{rank}/{_TAGS.get(entry.table, entry.table)}"
            for op in values if entry.column else ops:
                value = values[op]
                average = self._averages.get((tag, op), abs(value))
                if math.isfinite(value):  # else it would never fire again
                    self._averages[tag, op] = DECAY * average + (1 - DECAY) * abs(value)
                if (rule := next((each for each in options.rules if _fires(each, op, value, average)), None)) is None:
                    continue
                first_hits.setdefault(
                    rule.rule_name, (f"anomaly/{rule.rule_name}/{op}/{entry.table}/{entry.name}", value)
                )
                call = position if entry.table.startswith("actv") else -1
                if options.dump and len(self._found) < MAX_DUMPED:
                    self._has_changed = True
                    self._found[f"{tag}_step_{step}_call_{call}"] = {
                        "rank": rank,
                        "step": step,
                        "micro_step": entry.micro_step or 0,
                        "pp_stage": stage,
                        "vpp_stage": entry.chunk,
                        "call_id": call,
                        "tag_name": tag,
                        "message": f"{rule.rule_name}: the {op} of {tag} is {value}, and has been about {average}.",
                        "group_mates": mates,
                    }
        return dict(first_hits.values())

    def take_if_changed(self) -> dict[str, dict[str, Any]] | None:
        has_changed, self._has_changed = self._has_changed, False
        return self._found if has_changed else None


def _fires(rule: msprobe.AnomalyRule, op: str, value: float, average: float) -> bool:
    threshold = rule.args.get("threshold")
    if rule.rule_name == "AnomalyNan":
        return (op != "id" and not math.isfinite(value)) or (threshold is not None and abs(value) > threshold)
    return op in ("norm", "mean") and abs(value) > average * (1 + (threshold or 0))
