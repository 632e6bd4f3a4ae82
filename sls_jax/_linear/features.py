"""A matrix of features as the arrays that `minimize` reads, in one of a few shapes.

An example is a bundle of rows. Usually that is one row. But examples all have one shape, so where
a sparse matrix has rows far longer than the rest, many short rows share the room of a long one.
"""

from typing import Any, NamedTuple

import jax
import numpy as np
from scipy import sparse

_SMALL_ROWS, _SMALL_WIDTH = 512, 32  # up to here, padding costs far less than compiling
_SLACK = 4  # the longest row may be this many times the mean size of a bundle


class Dense(NamedTuple):
    values: Any

    def times(self, weights: jax.Array, rows: int) -> jax.Array:
        return (self.values @ weights)[None]


class Sparse(NamedTuple):
    values: Any
    columns: Any
    places: Any  # of each entry's row in its bundle

    def times(self, weights: jax.Array, rows: int) -> jax.Array:
        terms = (weights[self.columns].T * self.values).T
        return terms.sum(0)[None] if rows == 1 else jax.ops.segment_sum(terms, self.places, rows)


class Design(NamedTuple):
    features: Dense | Sparse
    rows: np.ndarray  # the row in each place of each bundle, or −1
    width: int  # columns, with padding


def design_of(x: Any) -> Design:
    """Pad an array, or bundle a CSR matrix, to the next of the standard sizes."""
    count, width = x.shape[0], _padded_width(x.shape[1], x.shape[0])
    if sparse.issparse(x):
        return Design(*_bundled(x), width)
    values = np.zeros((_rounded_up(count, _SMALL_ROWS), width))
    values[:count, : x.shape[1]] = x
    rows = np.arange(len(values))[:, None]
    return Design(Dense(values), np.where(rows < count, rows, -1), width)


def without_empty_columns(x: Any) -> tuple[Any, np.ndarray]:
    """A sparse matrix as CSR, with only the columns that hold an entry, and their numbers."""
    x = sparse.csr_array(x)
    used, indices = np.unique(x.indices, return_inverse=True)
    return sparse.csr_array((x.data, indices, x.indptr), (x.shape[0], len(used))), used


def _bundled(x: Any) -> tuple[Sparse, np.ndarray]:
    """Deal the rows out, longest first, so that no bundle exceeds the mean by more than one row."""
    lengths = np.diff(x.indptr)
    count, size = len(lengths), 1
    while _SLACK * size * (lengths.mean() + 1) < lengths.max():
        size *= 2
    bundles = _rounded_up(-(-count // size), _SMALL_ROWS if size == 1 else 2)
    order = np.full(size * bundles, -1)
    order[:count] = np.argsort(-lengths, kind="stable")
    rows = order.reshape(size, bundles).T

    dealt = x[rows[rows >= 0]]
    lengths = np.where(rows >= 0, lengths[rows], 0)
    totals = lengths.sum(1)
    filled = np.arange(_padded_width(int(totals.max()), count)) < totals[:, None]
    features = Sparse(np.zeros(filled.shape), *np.zeros((2, *filled.shape), np.int32))
    features.values[filled], features.columns[filled] = dealt.data, dealt.indices
    features.places[filled] = np.repeat(np.tile(np.arange(size), bundles), lengths.ravel())
    return features, rows


def _padded_width(width: int, count: int) -> int:
    return _rounded_up(width, _SMALL_WIDTH if count <= _SMALL_ROWS else 4)


def _rounded_up(size: int, least: int) -> int:
    """Sizes go in steps of at most a quarter, so that similar folds share their compiled code."""
    step = max(least, 2 ** (size.bit_length() - 3))
    return max(1, -(-size // step)) * step
