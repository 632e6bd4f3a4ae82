"""The parts of a data set that are independent of each other: its rows, or groups of them."""

from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._objective import placement
from sls_jax._objective import weights as frequency_weights
from sls_jax._objective.chunks import scramble

_ROWS_PER_PARAMETER = 5  # with fewer, a sandwich is on average over a tenth too small
_LEAST_GROUPS = 5


class Units(NamedTuple):
    rows: np.ndarray  # those that have weight, with each group's together
    weights: np.ndarray  # of those rows
    groups: np.ndarray | None  # their groups, numbered from zero
    size: float  # N: the sum of the weights

    @classmethod
    def of(cls, length: int, weights: Any, groups: Any) -> "Units":
        weights = np.ones(length) if weights is None else frequency_weights.checked(weights, length)
        rows = np.flatnonzero(weights)
        if groups is not None:
            groups = _numbered(groups, length, rows)
            order = np.argsort(groups, kind="stable")
            rows, groups = rows[order], groups[order]
        return cls(rows, weights[rows], groups, float(weights.sum()))

    def require_enough(self, parameters: int) -> None:
        if self.size < _ROWS_PER_PARAMETER * parameters * (1 - 1e-9):
            counted = "rows" if (self.weights == 1).all() else "rows, counting each by its weight,"
            raise ValueError(
                f"A sandwich needs {_ROWS_PER_PARAMETER} rows for each parameter, or its errors "
                f"are too small. The data has {self.size:,.10g} {counted} for {parameters:,}. Make "
                "each observation a row, or, if the loss is a negative log-likelihood, use "
                'kind="hessian".'
            )
        least = max(_LEAST_GROUPS, parameters + 1)
        if self.groups is not None and self.groups[-1] + 1 < least:
            raise ValueError(
                f"There are too few groups: {self.groups[-1] + 1:,}, where the errors of "
                f"{parameters:,} parameters need at least {least:,}. Use smaller groups, or hold "
                "parameters that are not of interest fixed, in `args`."
            )

    def correction(self, parameters: int) -> float:
        """For few groups, as in statsmodels and Stata."""
        if self.groups is None:
            return 1.0
        count = self.groups[-1] + 1
        return float(count / (count - 1) * (self.size - 1) / (self.size - parameters))

    def largest_share(self, by_row: np.ndarray) -> float:
        """That of any one unit in the weighted sum, or NaN if the sum is zero."""
        parts = np.minimum(self.weights, 1) * by_row
        if self.groups is not None:
            parts = np.bincount(self.groups, self.weights * by_row)
        return float(parts.max() / (self.weights @ abs(by_row) or np.nan))

    def signed(self, part: slice, seeds: np.ndarray) -> np.ndarray:
        """For each seed, the weights if every unit has a random sign. A row's copies are units."""
        numbers, weights = np.arange(part.start, part.stop), np.sqrt(self.weights[part])
        if self.groups is not None:
            numbers, weights = self.groups[part], self.weights[part]
        keys = scramble(seeds.astype(np.uint32)[:, None], np.ones(2, np.uint32))
        words = scramble(numbers.astype(np.uint32), np.stack([keys, ~keys]))
        return np.where(words >> 31, weights, -weights)


def _numbered(groups: Any, length: int, rows: np.ndarray) -> np.ndarray:
    labels = placement.to_host(groups) if isinstance(groups, jax.Array) else np.asarray(groups)
    frequency_weights.require_length(labels.shape, length, "groups", "label")
    try:
        found, numbers = np.unique(labels[rows], return_inverse=True)
        if (found == found).all():  # NaN is not equal to itself
            return numbers
    except TypeError:
        pass
    raise ValueError("groups has a missing label, or labels of several types. Give each row one.")
