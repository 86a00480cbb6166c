"""How far apart two tensors may be, and how far apart their statistics are."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from monitor.setups.ports import side_of_port
from monitor.setups.runs import IS_PARTIAL
from monitor.stats import Column
from monitor.wording import some_of

#: Relative. Rounding adds up over a model's depth, so each is well above one rounding.
BY_DTYPE = {"float64": 1e-9, "float32": 1e-4, "float16": 2e-2, "bfloat16": 1e-1}
#: The columns of the matrices that `gaps` takes.
FIGURES = "count", "nans", "infs", "min", "max", "mean", "rms"
#: A tensor that is small beside its peers is mostly their rounding, so it is held to this share of their size.
FLOOR = 0.1
#: Keys of a setup under which the same computation may round differently.
_ROUNDING = "numerics.", "hardware.", "versions."
BATCH_SHAPES = "fingerprints.batch_shapes"
#: Stands in where a run has no stored setup.
TRACED_DTYPES = "numerics.traced_dtypes"
_HARMLESS = "versions.trainermon", "versions.python", "hardware.cpus", "hardware.gpu_gib"
_FROM_AMPERE_ON = re.compile(r"(?:[89]|\d\d)\.")
#: The biases of fused attention projections. A third of each is a key's, whose gradient is only rounding.
FUSED_BIAS = re.compile(r"(?i)(?:in_proj_|qkv\w*\.|c_attn\.|query_key_value\.)bias$")
_CONVOLUTION = re.compile(r"Conv(?:Transpose)?[123]d")


@dataclass(frozen=True)
class Tolerance:
    #: 0 is exact.
    relative: float
    reason: str

    def __str__(self) -> str:
        how = f"within a relative {self.relative:g}" if self.relative else "exactly"
        return f"Compared {how}, as {self.reason}."


#: Each kernel is within 1e-5 of the truth.
OF_TWO_KERNELS = Tolerance(2e-5, "the runs were measured by different kernels, and each rounds in its own way")


def choose(a: Mapping[str, Any], b: Mapping[str, Any], is_cut_alike: bool, asked: float | str | None) -> Tolerance:
    """`asked` is a number, `dtype`, or None to go by the two setups."""
    if isinstance(asked, float | int):
        return Tolerance(asked, "asked")
    dtype = max((*_dtypes(a), *_dtypes(b)), key=BY_DTYPE.__getitem__, default="float32")
    keys = [
        key for key in a if key.startswith(_ROUNDING) and not key.startswith(_HARMLESS) and b.get(key, a[key]) != a[key]
    ]
    if asked:
        return Tolerance(BY_DTYPE[dtype], f"asked, for {dtype}")
    if side_of_port(a, b) is not None:
        return Tolerance(
            BY_DTYPE[dtype], f"one run is MindSpore's and the other PyTorch's, and they compute in {dtype}"
        )
    if keys or not is_cut_alike:
        cause = f"the runs differ in {some_of(keys)}" if is_cut_alike else "the runs are spread over ranks differently"
        return Tolerance(BY_DTYPE[dtype], f"{cause}, and compute in {dtype}")
    if a.get(IS_PARTIAL) or b.get(IS_PARTIAL):
        return Tolerance(0, "no stored setups say that the runs round differently")
    return Tolerance(0, "the runs have the same precision, hardware, versions and ranks")


def _dtypes(setup: Mapping[str, Any]) -> list[str]:
    # TF32 has the digits of float16.
    has_tf32 = setup.get("numerics.matmul_precision", "highest") != "highest" or _convolves_in_tf32(setup)
    named = [
        setup.get("numerics.autocast"),
        *setup.get("numerics.parameter_dtypes", ()),
        "float16" if has_tf32 else "",
    ]
    named += setup.get(TRACED_DTYPES, ())
    return [
        "bfloat16" if each.startswith("float8") else each
        for each in named
        if each and (each in BY_DTYPE or "float8" in each)
    ]


def _convolves_in_tf32(setup: Mapping[str, Any]) -> bool:
    """As cuDNN does by default, from Ampere on, whatever is set for matmuls."""
    classes = (str(value) for key, value in setup.items() if key.startswith("model.") and key.endswith(".class"))
    is_allowed = setup.get("numerics.cudnn_tf32") and _FROM_AMPERE_ON.match(str(setup.get("hardware.gpu_capability")))
    return bool(is_allowed) and any(map(_CONVOLUTION.search, classes))


@np.errstate(all="ignore")
def gaps(a: Column, b: Column, floors: Column | float = 0.0, factor: float = 1.0) -> Column:
    """For each row: the largest relative difference of its statistics, with those of `b` times `factor`."""
    ours, theirs = np.nan_to_num(a[:, 3:]), np.nan_to_num(b[:, 3:]) * factor
    sizes = np.maximum(np.abs(ours), np.abs(theirs))
    peak, rms = np.maximum(sizes[:, :2].max(axis=1), floors), np.maximum(sizes[:, 3], floors)
    found = np.nan_to_num(np.abs(ours - theirs) / np.column_stack([peak, peak, rms, rms])).max(axis=1)
    result: Column = np.where(((a[:, 1:3] > 0) != (b[:, 1:3] > 0)).any(axis=1), np.inf, found)
    return result


@np.errstate(all="ignore")
def scalar_gaps(a: Column, b: Column) -> Column:
    sizes = np.nan_to_num(np.abs(a - b) / np.maximum(np.abs(a), np.abs(b)), nan=np.inf)
    result: Column = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0, sizes)
    return result


def differing_scalars(a: pa.Table, b: pa.Table, keys: list[str], limit: float) -> pa.Table:
    """Those that both have, in the order of `keys`. B's value is in `value_b`."""
    pairs = a.join(b, keys, join_type="inner", right_suffix="_b").sort_by([(key, "ascending") for key in keys])
    return pairs.filter(scalar_gaps(pairs["value"].to_numpy(), pairs["value_b"].to_numpy()) > limit)


def lenient_gaps(
    a: Column, b: Column, typical: Column, is_scaled: np.typing.NDArray[Any], factors: set[float]
) -> Column:
    """As `gaps`, with a floor from each row's peers. A row that `is_scaled` may be off by any of `factors`."""
    found = gaps(a, b, floors := FLOOR * typical)
    for factor in factors:
        found = np.where(is_scaled, np.minimum(found, gaps(a, b, floors, factor)), found)
    return found


def gradient_factors(a: Mapping[str, Any], b: Mapping[str, Any], ranks: tuple[int, int]) -> set[float]:
    """A rank takes the mean over its own share of the batch, so the smaller that is, the larger are its gradients."""
    rows = [int(found[1]) if (found := re.search(r"\[(\d+)", str(each.get(BATCH_SHAPES)))) else 0 for each in (a, b)]
    return {1.0, *(first / second for first, second in (ranks, rows[::-1]) if first and second)}


def typical_sizes(figures: Column, groups: np.typing.NDArray[Any]) -> Column:
    """For each row, the median rms in its group."""
    sizes, order = np.zeros(len(figures)), np.argsort(groups, kind="stable")
    for rows in np.split(order, np.flatnonzero(groups[order][1:] != groups[order][:-1]) + 1) if len(order) else ():
        sizes[rows] = np.median(np.nan_to_num(figures[rows, -1]))
    return sizes


def in_words(figures: Column) -> str:
    count, nans, infs, low, high, mean, rms = figures
    faults = (f", {nans:,.0f} NaN" if nans else "") + (f", {infs:,.0f} Inf" if infs else "")
    return f"{count:,.0f} values from {low:.9g} to {high:.9g}, mean {mean:.9g}, rms {rms:.9g}{faults}"


def both_in_words(a: float, b: float) -> str:
    """With all the digits that it takes to tell them apart."""
    digits = 9 if f"{a:.9g}" != f"{b:.9g}" else 17
    return f"{a:.{digits}g} in A and {b:.{digits}g} in B"


def by_how_much(size: float | None) -> str:
    if not (size and np.isfinite(size)):
        return ""
    # Relative to the larger of the two, any great difference is about 1.
    return f", by a relative {size:.2g}" if size < 0.5 else ", by half or more"
