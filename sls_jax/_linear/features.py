"""The columns of a sparse matrix that a fit needs."""

from typing import Any

import numpy as np
from scipy import sparse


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
