"""The parts of a data set that are independent of each other: its rows, or groups of them."""

from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._objective import placement
from sls_jax._objective.chunks import scramble
from sls_jax._objective.weights import checked, require_length


class Units(NamedTuple):
    rows: np.ndarray  # those that have weight, with each group's together
    weights: np.ndarray  # of those rows. Sampling weights have a mean of one
    groups: np.ndarray | None  # their groups, numbered from zero
    sampling: bool  # a row is then one unit. With counts, each of its copies is

    @classmethod
    def of(cls, length: int, weights: Any, weight_kind: str | None, groups: Any) -> "Units":
        is_weighted = weights is not None
        weights = checked(weights, length) if is_weighted else np.ones(length)
        if weight_kind is None:
            is_whole = np.allclose(weights, weights.round(), rtol=1e-12, atol=0)
            weight_kind = "counts" if is_whole else "sampling"
        sampling = is_weighted and weight_kind == "sampling"
        rows = np.flatnonzero(weights)
        if sampling:
            weights = weights / weights.max()  # or their sum might overflow
            weights /= weights[rows].mean()
        if groups is not None:
            groups = _numbered(groups, length, rows)
            order = np.argsort(groups, kind="stable")
            rows, groups = rows[order], groups[order]
        return cls(rows, weights[rows], groups, sampling)

    @property
    def size(self) -> float:
        """N: the sum of the counts, or the number of rows."""
        return len(self.rows) if self.sampling else float(self.weights.sum())

    @property
    def number(self) -> float:
        return self.size if self.groups is None else int(self.groups[-1]) + 1

    @property
    def name(self) -> str:
        return "rows" if self.groups is None else "groups"

    def factors(self, part: slice = slice(None)) -> np.ndarray:
        """What multiplies these rows before their units are squared and summed."""
        are_copies = self.groups is None and not self.sampling
        return np.sqrt(self.weights[part]) if are_copies else self.weights[part]

    def signed(self, part: slice, seeds: np.ndarray) -> np.ndarray:
        """For each seed, the `factors` with a random sign for every unit."""
        numbers = np.arange(part.start, part.stop) if self.groups is None else self.groups[part]
        keys = scramble(seeds.astype(np.uint32)[:, None], np.ones(2, np.uint32))
        words = scramble(numbers.astype(np.uint32), np.stack([keys, ~keys]))
        return np.where(words >> 31, 1, -1) * self.factors(part)

    def correction(self, parameters: int) -> float:
        """For few groups, as in statsmodels' `cov_cluster`."""
        if self.groups is None:
            return 1.0
        return self.number / (self.number - 1) * (self.size - 1) / max(self.size - parameters, 1)


def _numbered(groups: Any, length: int, rows: np.ndarray) -> np.ndarray:
    if isinstance(groups, jax.Array):
        groups = placement.to_host(groups)
    # Beside text in a list, NumPy would turn NaN into the text "nan".
    labels = np.asarray(groups, object if isinstance(groups, list | tuple) else None)
    require_length(labels.shape, length, "groups", "label")
    try:
        found, numbers = np.unique(labels[rows], return_inverse=True)
        if (found == found).all() and not np.ma.is_masked(groups):  # NaN is not equal to itself
            return numbers
    except TypeError:
        pass
    raise ValueError("groups has a missing label, or labels of several types. Give each row one.")
