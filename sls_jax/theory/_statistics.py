"""Means over runs, with confidence intervals."""

import statistics
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from sls_jax._core.checks import require_between


class Interval(NamedTuple):
    """An estimate, and the ends of its confidence interval."""

    mean: np.ndarray
    low: np.ndarray
    high: np.ndarray


def mean_interval(samples: ArrayLike, confidence: float = 0.95) -> Interval:
    """The mean over the first axis, with its interval by the central limit theorem.

    A run that never stopped has a time of infinity. The mean is then infinite, with no interval.

    Examples:
        >>> from sls_jax import theory
        >>> print("{:.1f} in [{:.2f}, {:.2f}]".format(*theory.mean_interval([1, 2, 3] * 100)))
        2.0 in [1.91, 2.09]
    """
    require_between("confidence", confidence, 0, 1)
    runs = np.asarray(samples, float)
    if runs.ndim == 0 or len(runs) < 2:
        raise ValueError("An interval needs at least two runs along the first axis of samples.")
    with np.errstate(invalid="ignore"):
        mean, error = runs.mean(0), runs.std(0, ddof=1) / len(runs) ** 0.5
    radius = statistics.NormalDist().inv_cdf((1 + confidence) / 2) * error
    return Interval(mean, mean - radius, mean + radius)
