"""Figures beyond a tensor's moments. Call under `working_on`. None waits for the device."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from monitor import torch_private
from monitor.kernels.reference import CHUNK, chunks, wide_dtype

#: For each format: at or below the first a value rounds to zero, and above the second to Inf, or to NaN in E4M3.
RANGES = {"fp16": (2.0**-25, 65519.996), "e4m3": (2.0**-10, 464.0), "e5m2": (2.0**-17, 61439.996)}
LANCZOS_STEPS = 64
SQUARINGS = 20
#: A logit below this is a mask's. Many are not -inf but the lowest number, and BERT's is -10,000.
MASKED = -9e3


@contextmanager
def working_on(tensor: Tensor) -> Iterator[None]:
    """Unseen by autograd and modes, and outside the script's autocast, under which products would lose their digits."""
    with torch_private.unobserved(), torch.autocast(tensor.device.type, enabled=False):
        yield


def _wide(tensor: Tensor) -> Tensor:
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def softmax_figures(logits: Tensor, maxima: Tensor | None = None) -> Iterator[tuple[Tensor, Tensor]]:
    """The largest logit and the entropy of each row, some rows at a time. `maxima` may have been subtracted."""
    rows = logits.reshape(-1, logits.shape[-1])
    for start in range(0, len(rows), length := max(1, CHUNK // rows.shape[-1])):
        part = slice(start, start + length)
        yield _softmax_figures(_wide(rows[part]), None if maxima is None else maxima.reshape(-1, 1)[part])


def attention_figures(
    query: Tensor, key: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """As `softmax_figures`, from the arguments of a fused attention. Only a block of the matrix exists at a time."""
    batch, heads, queries, width = query.shape
    keys, scale = key.shape[2], 1 / math.sqrt(width) if scale is None else scale
    mask = None if mask is None else mask.expand(batch, heads, queries, keys)
    samples = max(1, CHUNK // (heads * queries * keys))
    length = max(1, CHUNK // (samples * heads * keys))
    for first in range(0, batch, samples):
        chosen = slice(first, first + samples)
        # With grouped queries, each key head serves several heads in a row.
        transposed = _wide(key[chosen]).transpose(2, 3).unsqueeze(2)
        for start in range(0, queries, length):
            block = _wide(query[chosen, :, start : start + length]) * scale
            seen = min(keys, start + length) if is_causal else keys
            logits = (block.unflatten(1, (key.shape[1], -1)) @ transposed[..., :seen]).flatten(1, 2)
            if mask is not None:
                logits += mask[chosen, :, start : start + length, :seen]
            if is_causal:
                is_later = torch.ones(logits.shape[2:], dtype=torch.bool, device=logits.device).triu(start + 1)
                logits.masked_fill_(is_later, -math.inf)
            yield _softmax_figures(logits)


def _softmax_figures(logits: Tensor, maxima: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The entropy of a row that is all masked is NaN, and so takes no part in the mean."""
    largest = logits.amax(-1, keepdim=True)
    shifted = (logits - largest).clamp_(min=-1e4)
    weights = shifted.exp()
    total = weights.sum(-1)
    entropy = total.log() - weights.mul_(shifted).sum(-1) / total
    if maxima is not None:
        largest = torch.where(largest.any(), largest, maxima)
    return largest, entropy.masked_fill_(largest.squeeze(-1) < MASKED, math.nan)


def router_figures(scores: Tensor, chosen: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's entropy, and each expert's share of first choices and mean probability.

    `scores` are logits, or probabilities if they look it. `chosen` has the numbers of each token's experts.
    """
    scores = _wide(scores).reshape(-1, scores.shape[-1])
    totals = scores.sum(-1, keepdim=True)
    are_probabilities = (scores >= 0).all() & ((totals > 0) & (totals <= 1.01)).all()
    probabilities = torch.where(are_probabilities, scores / totals, scores.softmax(-1))
    entropy = torch.special.entr(probabilities).sum(-1)
    if chosen is not None:
        probabilities = _as_steered(probabilities, chosen.reshape(len(scores), -1))
    first = probabilities.argmax(-1, keepdim=True)
    load = torch.zeros_like(probabilities).scatter_(1, first, 1).mean(0)
    return entropy, load, probabilities.mean(0)


def _as_steered(probabilities: Tensor, chosen: Tensor) -> Tensor:
    """Where a balancing bias has overruled a token's highest score, only the experts that it did get count."""
    tokens, experts = probabilities.shape
    # A dropped token's number may be that of no expert. The last column takes those.
    is_valid = (chosen >= 0) & (chosen < experts)
    columns = torch.where(is_valid, chosen, experts).long()
    is_chosen = probabilities.new_zeros(tokens, experts + 1).scatter_(1, columns, 1)[:, :experts]
    # Numbers that repeat within a token are something else, such as a mask, or a filler for other ranks' experts.
    are_experts = (is_chosen.sum(-1) == is_valid.sum(-1)).all()
    kept = probabilities * is_chosen
    total = kept.sum(-1, keepdim=True)
    is_overruled = (kept.amax(-1, keepdim=True) < probabilities.amax(-1, keepdim=True)) & (total > 0)
    # A full expert turns away the very tokens that chose it, and that is no balance.
    is_whole = is_valid.all(-1, keepdim=True)
    return torch.where(is_overruled & is_whole & are_experts, kept / total, probabilities)


def mean_cosine(rows: Tensor) -> Tensor:
    """Over all pairs of different rows."""
    units = torch.nn.functional.normalize(_wide(rows), dim=1)
    return (units.sum(0).square().sum() - units.square().sum()) / (len(rows) * (len(rows) - 1))


def spectrum(weight: Tensor) -> tuple[Tensor, Tensor]:
    """The spectral norm and the stable rank. A convolution's weight is a matrix with a row for each output channel."""
    matrix = _wide(weight).flatten(1)
    matrix = matrix if matrix.shape[0] <= matrix.shape[1] else matrix.T
    # Row by row, as one long float32 sum is not exact enough.
    size = torch.linalg.vector_norm(torch.linalg.vector_norm(matrix, dim=1)).clamp(min=1e-30)
    if len(matrix) > 4 * LANCZOS_STEPS:
        matrix = _krylov_basis(matrix, size) @ matrix
    unit = matrix.to(wide_dtype(matrix.device)) / size
    share = _largest_eigenvalue(unit @ unit.T)
    return share.sqrt() * size, torch.where(share == 0, 0, 1 / share)


def spectra(stack: Tensor) -> tuple[Tensor, Tensor]:
    """As `spectrum`, of each matrix. One at a time, so that no wide copy of them all is made."""
    norms, ranks = zip(*map(spectrum, stack), strict=True)
    return torch.stack(norms), torch.stack(ranks)


def _krylov_basis(matrix: Tensor, size: Tensor) -> Tensor:
    """Orthonormal rows that span the leading singular direction. Power iteration would need thousands of steps."""
    basis = matrix.new_zeros(LANCZOS_STEPS, len(matrix))
    vector = torch.arange(len(matrix), dtype=matrix.dtype, device=matrix.device).square().mul(0.618).cos()
    for index in range(LANCZOS_STEPS):
        for _ in range(2):
            vector = torch.nn.functional.normalize(vector - basis @ vector @ basis, dim=0, eps=1e-30)
        # Once a matrix of low rank is exhausted, what is left is rounding, and may lie within the basis.
        basis[index] = vector * ((basis @ vector).abs().amax() < 1e-6)
        vector = matrix @ (vector @ matrix / size) / size
    return basis


def _largest_eigenvalue(gram: Tensor) -> Tensor:
    """By repeated squaring, since torch's eigensolvers wait for the device."""
    power = gram
    for _ in range(SQUARINGS):
        power = power / power.trace().clamp(min=1e-30)
        power = power @ power
    return (power * gram).sum() / power.trace().clamp(min=1e-30)


def out_of_range(tensor: Tensor, scale: float | Tensor, formats: tuple[str, ...]) -> Tensor:
    """For each format: how many finite values other than zero would underflow, and how many would overflow."""
    counts = []
    if isinstance(scale, Tensor):
        scale = scale.to(tensor.device)
    for chunk in chunks(tensor):
        sizes = _wide(chunk).abs() / scale
        zeros, infs = (sizes == 0).sum(), sizes.isinf().sum()
        pairs = [((sizes <= RANGES[each][0]).sum() - zeros, (sizes > RANGES[each][1]).sum() - infs) for each in formats]
        counts.append(torch.stack([count for pair in pairs for count in pair]))
    return torch.stack(counts).sum(0)


def same_signs(first: Tensor, second: Tensor) -> Tensor:
    pairs = zip(chunks(first), chunks(second), strict=True)
    return torch.stack([(ours.sign() == theirs.sign()).sum() for ours, theirs in pairs]).sum()
