"""The statistics that users see, each a pure function of columns of moments."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from monitor.registry import Registry
from monitor.stats.moments import COLUMNS, Column, Moments

Statistic = Callable[[Moments], NDArray[Any]]

STATISTICS: Registry[Statistic] = Registry("statistic", ["moments"])
#: The rows of [0, 2] and [-3, 1].
_EXAMPLE = Moments(np.array([[2, 0, 0, 1, 0, 2, 1, 1], [2, 0, 0, 0, -3, 1, -1, 2]], float))


def statistic(function: Statistic) -> Statistic:
    """Adds a statistic, under the function's name, to the config's `stats` and to `run.stats()`."""
    if (name := function.__name__) in ("step", "rank", "kind", "name"):
        raise ValueError(f'"{name}" is already a column of run.stats(). Rename the statistic.')
    STATISTICS.add(function)
    try:
        # One that fails would take every other statistic with it.
        if np.asarray(compute(name, _EXAMPLE), float).shape != (len(_EXAMPLE),):
            raise TypeError("it gave no column")
    except NameError:
        pass  # it uses something that its file has yet to define
    except Exception as error:
        STATISTICS.remove(name)
        raise TypeError(
            f"The statistic {name} should give a number for each row, from the NumPy columns of `moments`: "
            f"{', '.join(COLUMNS)}, finite and sum_of_squares. On {len(_EXAMPLE)} rows: {error}."
        ) from error
    return function


def compute(name: str, moments: Moments) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        return STATISTICS[name](moments)


def _if_any_finite(moments: Moments, column: Column) -> Column:
    return np.where(moments.finite > 0, column, np.nan)


@statistic
def count(moments: Moments) -> NDArray[np.int64]:
    """All elements."""
    return moments.count.astype(np.int64)


@statistic
def nans(moments: Moments) -> NDArray[np.int64]:
    return moments.nans.astype(np.int64)


@statistic
def infs(moments: Moments) -> NDArray[np.int64]:
    return moments.infs.astype(np.int64)


@statistic
def zeros(moments: Moments) -> Column:
    """The fraction of all elements with |x| < eps."""
    return moments.zeros / moments.count


@statistic
def min(moments: Moments) -> Column:
    return _if_any_finite(moments, moments.min)


@statistic
def max(moments: Moments) -> Column:
    return _if_any_finite(moments, moments.max)


@statistic
def mean(moments: Moments) -> Column:
    return _if_any_finite(moments, moments.mean)


@statistic
def std(moments: Moments) -> Column:
    """Population standard deviation of the finite values."""
    return _if_any_finite(moments, moments.std)


@statistic
def norm(moments: Moments) -> Column:
    """L2 norm of the finite values."""
    norms: Column = np.hypot(moments.mean, moments.std) * np.sqrt(moments.finite)
    return norms


@statistic
def rms(moments: Moments) -> Column:
    """Root mean square of the finite values."""
    return _if_any_finite(moments, np.hypot(moments.mean, moments.std))
