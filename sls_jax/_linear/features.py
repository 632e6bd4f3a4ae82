"""A matrix of features, padded to one of a few shapes so that similar fits share compiled code."""

from typing import Any

import numpy as np
from scipy import sparse

from sls_jax._objective.sparse_rows import standard_size

_SMALL_ROWS, _SMALL_WIDTH = 64, 8  # up to here, padding costs far less than compiling


def padded(x: Any, centre: np.ndarray) -> Any:
    """A CSR matrix, or an array less its `centre`, with rows and columns of zeros added."""
    count, width = x.shape
    rows = max(count, _SMALL_ROWS)  # beyond that, `minimize` shares code by itself
    shape = rows, standard_size(width, _SMALL_WIDTH)
    if sparse.issparse(x):
        ends = np.pad(x.indptr, (0, rows - count), "edge")
        return sparse.csr_array((x.data.astype(float, copy=False), x.indices, ends), shape)
    values = np.zeros(shape)
    np.subtract(x, centre, out=values[:count, :width])
    return values


def without_empty_columns(x: Any) -> tuple[Any, np.ndarray]:
    """A sparse matrix as CSR, with only the columns that hold an entry, and their numbers."""
    x = sparse.csr_array(x)
    if x.shape[1] > x.nnz:  # sorting is slower, but needs no table as wide as the matrix
        used, indices = np.unique(x.indices, return_inverse=True)
    else:
        is_used = np.zeros(x.shape[1], bool)
        is_used[x.indices] = True
        used = np.flatnonzero(is_used)
        indices = (np.cumsum(is_used, dtype=x.indices.dtype) - 1)[x.indices]
    return sparse.csr_array((x.data, indices, x.indptr), (x.shape[0], len(used))), used
