"""Sparse matrices as data. An example is a row's place among entries that all rows share."""

import dataclasses
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from sls_jax._core.types import PyTree
from sls_jax._objective.data_checks import device_dtype
from sls_jax._objective.sources import static
from sls_jax._objective.sparse_products import PRODUCT

_PIECES_PER_ROW = 4  # on average. More would pad less, but need more bookkeeping
_WORK_PER_NONZERO = 8  # it is gathered and scattered, where a dense entry is only read


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SparseRow:
    """What a loss gets for a row of a sparse matrix. `row @ w` costs only its nonzeros."""

    span: jax.Array  # the first of its pieces, and how many it has
    values: jax.Array  # of the whole matrix, by piece
    columns: jax.Array
    width: int = static()

    __array_ufunc__ = None  # so that NumPy leaves `matrix @ row` to this class

    @property
    def shape(self) -> tuple[int]:
        return (self.width,)

    @property
    def dtype(self) -> jnp.dtype:
        return self.values.dtype

    def __matmul__(self, weights: Any) -> jax.Array:
        shape = jnp.shape(weights)
        if shape[:1] != self.shape or len(shape) > 2:
            raise TypeError(
                f"A sparse row has {self.width} columns, so `row @ w` needs w of shape "
                f"({self.width},) or ({self.width}, k), but it has {shape}."
            )
        weights = jnp.asarray(weights, jnp.result_type(self.values, weights))
        return self._product(weights.reshape(1, self.width, -1), None).reshape(shape[1:])

    def __rmatmul__(self, weights: Any) -> jax.Array:
        return self @ jnp.transpose(weights)

    def todense(self) -> jax.Array:
        """The row as an ordinary vector, zeros included."""
        return self._product(jnp.ones((1, 1, 1), self.dtype), self.width).ravel()

    def _product(self, dense: jax.Array, width: int | None) -> jax.Array:
        return PRODUCT.bind(dense, self.span[None, None], self.values, self.columns, width=width)

    def _refuse(self, *_: Any) -> NoReturn:
        raise TypeError("A sparse row supports `row @ w`. For anything else, use row.todense().")

    __getitem__ = __mul__ = __rmul__ = __add__ = __radd__ = __sub__ = __truediv__ = _refuse


def without_matrices(
    loss: Callable[..., Any], data: PyTree, args: tuple[Any, ...]
) -> tuple[Callable[..., Any], PyTree, tuple[Any, ...]]:
    """Replace each CSR matrix by the spans of its rows, and hand its entries over in `args`."""
    leaves, structure = jax.tree.flatten(data)
    widths = tuple(leaf.shape[1] if sparse.issparse(leaf) else None for leaf in leaves)
    if all(width is None for width in widths):
        return loss, data, args
    parts = [_in_pieces(leaf) if sparse.issparse(leaf) else (leaf, None) for leaf in leaves]
    dense, entries = zip(*parts, strict=True)
    per_row = sum(leaf.nnz / leaf.shape[0] for leaf in leaves if sparse.issparse(leaf))
    data = jax.tree.unflatten(structure, dense)
    return _OnSparseRows(loss, widths, per_row), data, (entries, *args)


def without_entries(loss: Callable[..., Any], penalty: Callable[..., Any]) -> Callable[..., Any]:
    """A penalty that takes the same `args` as the `loss` that `without_matrices` returned."""
    skipped = isinstance(loss, _OnSparseRows)
    return lambda params, *args: penalty(params, *args[skipped:])


def work_per_row(loss: Callable[..., Any]) -> float:
    return _WORK_PER_NONZERO * loss.entries_per_row if isinstance(loss, _OnSparseRows) else 0


def standard_size(size: int, least: int) -> int:
    """Sizes go in steps of at most a quarter, so that similar folds share their compiled code."""
    step = max(least, 2 ** (size.bit_length() - 3))
    return max(1, -(-size // step)) * step


@dataclasses.dataclass(frozen=True)
class _OnSparseRows:
    loss: Callable[..., Any]
    widths: tuple[int | None, ...]  # for each leaf of the data. None if it is dense
    entries_per_row: float

    def __call__(self, params: PyTree, example: PyTree, entries: Any, *args: Any) -> Any:
        leaves, structure = jax.tree.flatten(example)
        leaves = [
            leaf if width is None else SparseRow(leaf, shared[0], shared[1], width)
            for leaf, shared, width in zip(leaves, entries, self.widths, strict=True)
        ]
        return self.loss(params, jax.tree.unflatten(structure, leaves), *args)


def _in_pieces(matrix: Any) -> tuple[np.ndarray, tuple[jax.Array, jax.Array]]:
    """Cut every row into pieces of one size. The last piece of a row is filled up with zeros."""
    lengths = np.diff(matrix.indptr)
    size = max(4, 2 ** int(lengths.mean() / _PIECES_PER_ROW).bit_length() // 2)
    counts = -(-lengths // size)
    firsts = np.cumsum(counts) - counts
    shape = standard_size(int(counts.sum()), 512), size
    sizes = np.zeros(shape[0], np.int32)
    sizes[: counts.sum()] = size
    sizes[(firsts + counts - 1)[counts > 0]] = (lengths[counts > 0] - 1) % size + 1
    used = np.arange(size, dtype=np.int32) < sizes[:, None]
    values = np.zeros(shape, device_dtype(matrix))
    columns = np.full(shape, matrix.shape[1], np.int32)  # past the end, so that they touch nothing
    values[used], columns[used] = matrix.data[: matrix.nnz], matrix.indices[: matrix.nnz]
    return np.column_stack([firsts, counts]).astype(np.int32), jax.device_put((values, columns))
