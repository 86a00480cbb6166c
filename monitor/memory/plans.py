"""How a job is spread over devices, and what else is changed about its step."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from monitor.wording import quoted

SCHEDULES = {"1f1b": "1F1B", "gpipe": "GPipe"}
MAX_DEVICES, MAX_MICRO_BATCHES = 1 << 20, 4096


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What to do to the plain model that `build` returns. `train_step` is one device's, on one micro-batch.

    >>> Plan(data_parallel=64, zero=3, tensor_parallel=8, checkpointing=True, autocast=torch.bfloat16)
    """

    data_parallel: int = 1
    #: 0 is DDP. 1 adds ZeroRedundancyOptimizer. 3 is FSDP2, and 2 is FSDP2 without resharding after forward.
    zero: int = 0
    #: Shards over groups of this many, and replicates between them, as HSDP does. Default: `data_parallel`.
    shard_over: int | None = None
    tensor_parallel: int = 1
    #: Globs over module names, each with `colwise`, `rowwise` or a `ParallelStyle`. Default: a Hugging Face model's.
    tensor_plan: Mapping[str, Any] | None = field(default=None, hash=False)
    pipeline_parallel: int = 1
    schedule: str = "1f1b"
    #: In a step of the pipeline. Default: one for each stage.
    micro_batches: int | None = None
    #: The first module of each stage after the first. Default: equal numbers of layers.
    split_before: Sequence[str] | None = field(default=None, hash=False)
    #: A glob for the modules that are sharded, checkpointed and dealt out to stages. Default: the repeated blocks.
    layers: str | None = None
    #: Recomputes each layer in backward.
    checkpointing: bool = False
    #: Runs the forward pass in this type. Under FSDP2 it is the type that weights are gathered in.
    autocast: torch.dtype | None = None
    #: Turns on `fused` in an optimizer that has it.
    fused_optimizer: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "schedule", str(self.schedule).lower())
        if self.tensor_plan is not None:
            object.__setattr__(self, "tensor_plan", dict(self.tensor_plan))
        if problems := self._problems():
            raise ValueError(" ".join(problems))

    @property
    def devices(self) -> int:
        return self.data_parallel * self.tensor_parallel * self.pipeline_parallel

    @property
    def is_sharded(self) -> bool:
        return self.zero >= 2 and self.data_parallel > 1

    @property
    def splits_weights(self) -> bool:
        return self.is_sharded or self.tensor_parallel > 1

    @property
    def pipeline_batches(self) -> int:
        return self.micro_batches or self.pipeline_parallel

    def _problems(self) -> list[str]:
        names = "data_parallel", "tensor_parallel", "pipeline_parallel", "shard_over", "micro_batches"
        counts = {name: getattr(self, name) for name in names if getattr(self, name) is not None or "parallel" in name}
        if wrong := [name for name, count in counts.items() if type(count) is not int or count < 1]:
            return [f"{name} should be a whole number from 1 up, not {counts[name]!r}." for name in wrong]
        stages, cuts = self.pipeline_parallel, self.split_before
        checks = [
            (self.devices > MAX_DEVICES, f"A plan can have {MAX_DEVICES:,} devices at most."),
            (self.zero not in (0, 1, 2, 3), f"zero should be 0, 1, 2 or 3, not {self.zero!r}."),
            (self.shard_over and self.zero not in (2, 3), "shard_over needs zero 2 or 3."),
            (self.data_parallel % (self.shard_over or 1), "shard_over should divide data_parallel."),
            (self.schedule not in SCHEDULES, f"schedule should be 1f1b or gpipe, not {quoted(self.schedule)}."),
            (
                self.micro_batches and stages == 1,
                "micro_batches needs pipeline_parallel. For plain accumulation, loop in train_step.",
            ),
            ((self.micro_batches or 0) > MAX_MICRO_BATCHES, f"micro_batches can be {MAX_MICRO_BATCHES:,} at most."),
            (self.schedule == "1f1b" and self.pipeline_batches < stages, "1F1B needs a micro-batch for each stage."),
            (
                cuts is not None and (isinstance(cuts, str) or len(cuts) != stages - 1),
                f"split_before should list {stages - 1} modules: one for each stage after the first.",
            ),
            (
                self.autocast not in (None, torch.bfloat16, torch.float16),
                "autocast should be torch.bfloat16 or torch.float16.",
            ),
        ]
        return [problem for has_failed, problem in checks if has_failed]
