"""What readers take from an attempt's `attempt.json`. It has more, which is for people."""

from __future__ import annotations

from typing import Annotated, Any

from pydantic import BaseModel, Field

#: A double, as in a page, counts exactly up to here.
MAX_STEP = 2**53
MAX_WORLD_SIZE = 2**24

Step = Annotated[int, Field(ge=0, le=MAX_STEP)]
Interval = Annotated[int, Field(ge=1)]
WorldSize = Annotated[int, Field(ge=1, le=MAX_WORLD_SIZE)]


class StoredConfig(BaseModel):
    """Not `Config`, which would refuse the statistics and rules that only the training script defines."""

    ranks: list[int] | None = None
    every: Interval = 1
    write_every: Interval = 1
    start_step: int = 0
    stop_step: int | None = None
    retention: Interval | None = None
    max_overhead: Any = None
    stats: list[str] = []
    alerts: Any = None
    kernel: str = "auto"
    weights: Any = None
    trace: Any = None
    targets: Any = None
    exclude: Any = None
    gradients: Any = None
    activations: Any = None
    inputs: Any = None
    optimizer: Any = None
    system: Any = None
    collectives: Any = None
    features: Any = None

    @property
    def lists_all_gradients(self) -> bool:
        own = self.gradients if isinstance(self.gradients, dict) else {}
        return not (self.targets or self.exclude or own.get("targets") or own.get("exclude"))

    @property
    def trace_filters(self) -> list[object]:
        keys = "level", "targets", "exclude", "add"
        return [self.trace.get(key) for key in keys] if isinstance(self.trace, dict) else []

    @property
    def update_sample(self) -> object:
        return self.weights.get("sample") if isinstance(self.weights, dict) else None

    @property
    def has_rules(self) -> bool:
        return not isinstance(self.alerts, dict) or self.alerts.get("enabled") is not False


class Description(BaseModel):
    first_step: Step
    world_size: WorldSize
    job: Annotated[int, Field(ge=0, lt=2**63)]
    config: StoredConfig
    #: The enabled rules that compare ranks, which the reading process may lack.
    job_rules: list[str] = []
    #: The one that measured. `config.kernel` only asks for it.
    kernel: str = ""
