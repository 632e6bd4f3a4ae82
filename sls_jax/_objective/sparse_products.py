"""X·W and Xᵀ·U for some rows of a sparse matrix, at a cost that follows those rows' entries.

A loss is written for one row and mapped over many. Built from array operations, it would pad every
row to the longest, and make a dense gradient for each. So the two products are primitives, each the
transpose of the other, that take all of the mapped rows in one loop over their pieces.

`spans` has shape (groups, rows, 2), and gives each row's first piece and its number of pieces.
`values` and `columns` have shape (pieces, size). W has shape (groups, width, k), and U has shape
(groups, rows, k).
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_LEAST_PIECES = 64  # in a round of the loop, so that a long row in a small chunk takes few

_times_p, _transposed_p = Primitive("sparse_times"), Primitive("sparse_transposed")
PRIMITIVES = _times_p, _transposed_p


def times(w: jax.Array, spans: jax.Array, values: jax.Array, columns: jax.Array) -> jax.Array:
    """X·W for each group."""
    return _times_p.bind(w, spans, values, columns, length=spans.shape[1])


def transposed(
    u: jax.Array, spans: jax.Array, values: jax.Array, columns: jax.Array, width: int
) -> jax.Array:
    """Xᵀ·U for each group."""
    return _transposed_p.bind(u, spans, values, columns, length=width)


def _over_pieces(add: Callable[..., jax.Array], total: jax.Array, spans: jax.Array) -> jax.Array:
    """Fold `add(total, owners, pieces)`. Spare places in the last round have no real owner."""
    firsts, counts = spans.reshape(-1, 2).T
    ends, size = jnp.cumsum(counts, dtype=jnp.int32), max(len(counts), _LEAST_PIECES)
    offsets = firsts + counts - ends

    def add_round(index: jax.Array, total: jax.Array) -> jax.Array:
        places = index * size + jnp.arange(size, dtype=jnp.int32)
        owners = jnp.searchsorted(ends, places, "right").astype(jnp.int32)
        return add(total, owners, places + _rows(offsets, owners))

    return lax.fori_loop(jnp.int32(0), -(-ends[-1] // size), add_round, total)


def _rows(array: jax.Array, index: jax.Array) -> jax.Array:
    return array.at[index].get(mode="clip", wrap_negative_indices=False)


def _times(w: Any, spans: Any, values: Any, columns: Any, length: int) -> jax.Array:
    def add(total: jax.Array, owners: jax.Array, pieces: jax.Array) -> jax.Array:
        found = _rows(columns, pieces)
        places = (owners // length * w.shape[1])[:, None] + found
        terms = _rows(w.reshape(-1, w.shape[2]), places) * _rows(values, pieces)[..., None]
        sums = jnp.where((found < w.shape[1])[..., None], terms, 0).sum(1)
        return total.at[owners].add(sums.astype(w.dtype), mode="drop", wrap_negative_indices=False)

    total = _over_pieces(add, jnp.zeros((len(w) * length, w.shape[2]), w.dtype), spans)
    return total.reshape(len(w), length, w.shape[2])


def _transposed(u: Any, spans: Any, values: Any, columns: Any, length: int) -> jax.Array:
    def add(total: jax.Array, owners: jax.Array, pieces: jax.Array) -> jax.Array:
        found = _rows(columns, pieces)
        places = (owners // u.shape[1] * length)[:, None] + found
        places = jnp.where(found < length, places, len(total))
        terms = _rows(u.reshape(-1, u.shape[2]), owners)[:, None] * _rows(values, pieces)[..., None]
        return total.at[places].add(terms.astype(u.dtype), mode="drop", wrap_negative_indices=False)

    total = _over_pieces(add, jnp.zeros((len(u) * length, u.shape[2]), u.dtype), spans)
    return total.reshape(len(u), length, u.shape[2])


def _batched(primitive: Primitive, arguments: Any, axes: Any, length: int) -> tuple[Any, Any]:
    """A mapped axis joins k, the rows or the groups, whichever repeats the least work."""
    (dense, spans, *entries), (dense_axis, spans_axis, *entries_axes) = arguments, axes
    # The matrix is never traced data. Only a mapped `cond` gives it an axis, of equal copies.
    entries = [
        array if axis is None else lax.index_in_dim(array, 0, axis, keepdims=False)
        for array, axis in zip(entries, entries_axes, strict=True)
    ]
    if dense_axis is None and spans_axis is None:
        return primitive.bind(dense, spans, *entries, length=length), None
    if spans_axis is None:
        dense = jnp.moveaxis(dense, dense_axis, 2)
        out = primitive.bind(dense.reshape(*dense.shape[:2], -1), spans, *entries, length=length)
        return out.reshape(*out.shape[:2], *dense.shape[2:]), 2
    if dense_axis is None and primitive is _times_p:
        spans = jnp.moveaxis(spans, spans_axis, 1)
        out = times(dense, spans.reshape(len(spans), -1, 2), *entries)
        return out.reshape(*spans.shape[:3], -1), 1
    spans = jnp.moveaxis(spans, spans_axis, 0)
    dense = batching.bdim_at_front(dense, dense_axis, len(spans))
    merged = (array.reshape(-1, *array.shape[2:]) for array in (dense, spans))
    out = primitive.bind(*merged, *entries, length=length)
    return out.reshape(len(spans), -1, *out.shape[1:]), 0


def _register(primitive: Primitive, compute: Callable[..., Any], other: Primitive) -> None:
    def shape(dense: Any, *_: Any, length: int) -> Any:
        return dense.update(shape=(dense.shape[0], length, dense.shape[2]), weak_type=False)

    def derivative(tangent: Any, _: Any, *rows: Any, length: int) -> Any:
        return primitive.bind(tangent, *rows, length=length)

    def transpose(cotangent: Any, dense: Any, *rows: Any, length: int) -> list[Any]:
        cotangent = ad.instantiate_zeros(cotangent)
        return [other.bind(cotangent, *rows, length=dense.aval.shape[1]), None, None, None]

    primitive.def_impl(jax.jit(compute, static_argnames="length"))
    primitive.def_abstract_eval(shape)
    mlir.register_lowering(primitive, mlir.lower_fun(compute, multiple_results=False))
    ad.defjvp(primitive, derivative, None, None, None)
    ad.primitive_transposes[primitive] = transpose
    batching.primitive_batchers[primitive] = functools.partial(_batched, primitive)


_register(_times_p, _times, _transposed_p)
_register(_transposed_p, _transposed, _times_p)
