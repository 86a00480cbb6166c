"""The columns of msprobe's `l2_targets`, by its definitions. Call under `torch_private.unobserved()`."""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from monitor import torch_private
from monitor.kernels import features
from monitor.kernels.unpacking import PLAIN_TYPES, computable


def matrix_of(module: nn.Module) -> Tensor | None:
    """Its whole weight, unless that is an embedding."""
    if hasattr(module, "num_embeddings") or hasattr(module, "vocab_start_index"):
        return None
    module = torch_private.own_children(module).get("base_layer") or module  # PEFT's
    weights = (torch_private.peek_at(module, name) for name in ("weight", "wg"))
    return next((each for each in weights if type(each) in PLAIN_TYPES and each.dim() == 2), None)


def of_weight(hook: str, weight: Tensor) -> dict[str, Tensor]:
    with features.working_on(weight):
        if hook == "linear_hook":
            norm, stable_rank = features.spectrum(weight)
            return {"sr": stable_rank.sqrt(), "kernel_norm": norm}
        # There are fewer experts than dimensions.
        return {"router_weight_similarity": features.mean_cosine(weight if len(weight) < weight.shape[1] else weight.T)}


def of_attention(inputs: Sequence[object], order: str) -> dict[str, Tensor]:
    """Of the first head of the first sample, under a causal mask."""
    own = (computable(each, -1) for each in inputs[:2] if isinstance(each, Tensor) and each.dim() == 4)
    if len(pair := [each for each in own if each is not None]) < 2:
        return {}
    query, key = ((each[:, 0, 0] if order.startswith("s") else each[0, :, 0]).float() for each in pair)
    with features.working_on(query):
        logits = query @ key.T / math.sqrt(query.shape[-1])
    weights = (logits + torch.full_like(logits, -math.inf).triu(1)).softmax(-1)
    return {"entropy": torch.special.entr(weights).sum(-1), "softmax_max": weights.amax(-1)}


def of_router(logits: Tensor) -> dict[str, Tensor]:
    own = computable(logits, -1) if logits.dim() else None
    return {} if own is None else {"per_token_expert_entropy": torch.special.entr(own.float().softmax(-1)).sum(-1)}


def sign_agreement(gradient: Tensor, moment: Tensor | None) -> Tensor | None:
    """A zero counts as half an agreement. None if this rank has other pieces of the two."""
    if moment is None:
        return torch.ones(())
    first, second = computable(gradient), computable(moment)
    if first is None or second is None or first.numel() != second.numel():
        return None
    return (first.sign().flatten() * second.sign().flatten()).mean(dtype=torch.float32) / 2 + 0.5
