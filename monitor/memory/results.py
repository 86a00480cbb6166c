"""What `estimate_memory` returns."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from monitor.memory.timeline import Moment, Timeline
from monitor.records import is_within
from monitor.sizes import CATEGORIES, size_in_words


@dataclass(frozen=True)
class Peak:
    """One device's. Each split is of the moment of the peak, and adds up to it."""

    peak_bytes: int
    moment: Moment
    by_category: Mapping[str, int]
    #: Without each module's children, largest first.
    by_module: Mapping[str, int]
    #: The most that each category holds at any moment.
    most_by_category: Mapping[str, int]

    @staticmethod
    def of(timeline: Timeline) -> Peak:
        tick = int(timeline.totals().argmax())
        by_category, by_module = dict.fromkeys(CATEGORIES, 0), Counter[str]()
        for (category, module), size in timeline.held_at(tick).items():
            by_category[category] += size
            by_module[module] += size
        most = {
            category: int(timeline.totals(each for each in timeline.blocks if each.category == category).max())
            for category in CATEGORIES
        }
        return Peak(by_module.total(), timeline.moments[tick], by_category, dict(by_module.most_common()), most)

    def within(self, module: str) -> int:
        """The bytes of a module with its children."""
        return sum(size for name, size in self.by_module.items() if is_within(name, module))

    def as_json(self) -> dict[str, Any]:
        moment = {name: getattr(self.moment, name) for name in ("phase", "module", "op", "micro_batch")}
        splits = {name: dict(getattr(self, name)) for name in ("by_category", "most_by_category", "by_module")}
        return {"peak_bytes": self.peak_bytes, "moment": moment, **splits}


@dataclass(frozen=True)
class MemoryEstimate(Peak):
    """The peak of the device that needs most."""

    #: One for each stage of a pipeline, and otherwise just one.
    stages: tuple[Peak, ...]
    #: `cuda` or `cpu`: whose kernels were assumed.
    device: str
    #: What was assumed, what a formula gave in place of a trace, and what is left out.
    notes: tuple[str, ...]

    def as_json(self) -> dict[str, Any]:
        stages = [each.as_json() for each in self.stages]
        return super().as_json() | {"stages": stages, "device": self.device, "notes": list(self.notes)}

    def __repr__(self) -> str:
        return f"<MemoryEstimate: {size_in_words(self.peak_bytes)}, in {self.moment}>"

    def __str__(self) -> str:
        from monitor.memory.printing import in_words

        return in_words(self)
