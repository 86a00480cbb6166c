"""The hook for a mixture of experts."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from monitor.memory.errors import EstimateError
from monitor.memory.evaluator import Evaluator
from monitor.memory.hooks import MemEvalHook, hook_runner
from monitor.wording import some_of


class MixtureOfExperts(MemEvalHook):
    """Deals the tokens out evenly among the experts, and lets the model's own code be traced on those routes.

    While every token is kept and every expert is on the device, other routes keep as much for backward.
    """

    @staticmethod
    @hook_runner("mixture-of-experts")
    def run_hooks(evaluator: Evaluator) -> None:
        if not (mixtures := mixtures_among(evaluator.modules())):
            raise EstimateError(
                'No module has a part with "expert" in its name. Name the mixtures in a hook of your own, with '
                "evaluator.set_routing(modules, MixtureOfExperts.evenly)."
            )
        for mixture in mixtures.values():
            evaluator.set_routing(mixture, MixtureOfExperts.evenly)
        evaluator.notes.append(f"Tokens are taken to be spread evenly over the experts of {some_of(mixtures)}.")

    @staticmethod
    def evenly(shape: torch.Size, choices: int) -> Tensor:
        indices = torch.arange(math.prod(shape)).view(shape)
        # A whole ranking must not begin with the same expert for every token.
        return (indices + indices // choices if shape[-1:] == (choices,) else indices) % choices


def mixtures_among(modules: dict[str, torch.nn.Module]) -> dict[str, torch.nn.Module]:
    def parts(module: torch.nn.Module) -> list[str]:
        children = [f"{name} {type(child).__name__}" for name, child in module.named_children()]
        return children + [name for name, _ in module.named_parameters(recurse=False)]

    return {name: each for name, each in modules.items() if any("expert" in part.lower() for part in parts(each))}


def declares_experts(model: Any) -> bool:
    """By its Hugging Face config."""
    names = "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"
    return any(getattr(getattr(model, "config", None), name, None) for name in names)
