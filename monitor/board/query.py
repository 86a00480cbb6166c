"""What a page can ask."""

from __future__ import annotations

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from monitor.store.description import MAX_STEP, Step
from monitor.store.layout import EXTREME_STATISTICS
from monitor.tags import STEP_SECONDS

MAX_COLUMNS = 2000


class Query(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True)

    run: str
    #: None is the whole job.
    rank: Annotated[int, Field(ge=0, lt=10**9)] | None = None
    first: Step = 0
    last: Step = MAX_STEP
    columns: Annotated[int, Field(ge=1, le=MAX_COLUMNS)] = 400
    kind: str | None = None
    #: Its own rows and those of its parameters, of every kind.
    module: str | None = None
    stat: str = "rms"
    tag: str = STEP_SECONDS

    @field_validator("stat")
    @classmethod
    def _is_stored(cls, stat: str) -> str:
        if stat not in EXTREME_STATISTICS:
            raise ValueError(f"should be one of {', '.join(EXTREME_STATISTICS)}")
        return stat

    @model_validator(mode="after")
    def _is_in_order(self) -> Query:
        if self.first > self.last:
            raise ValueError("the first step should not be after the last")
        return self
