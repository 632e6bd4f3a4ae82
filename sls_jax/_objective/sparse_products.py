"""X·W and Xᵀ·U for some rows of a sparse matrix, at a cost that follows those rows' entries.

A loss is written for one row and mapped over many. Built from array operations, it would pad every
row to the longest, and make a dense gradient for each. So the two products are one primitive, which
takes all of the mapped rows in one loop over their pieces.

`spans` has shape (groups, rows, 2), and gives each row's first piece and its number of pieces.
`values` and `columns` have shape (pieces, size). W has shape (groups, width, k), and U has shape
(groups, rows, k).
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

_LEAST_PIECES = 64  # in a round of the loop, so that a long row in a small chunk takes few

# `bind(W, spans, values, columns, width=None)` is X·W. With U and the width of X, it is Xᵀ·U.
PRODUCT = Primitive("sparse_product")


def _computed(dense: Any, spans: Any, values: Any, columns: Any, width: int | None) -> jax.Array:
    groups, length, k = _type(jax.typeof(dense), spans, width=width).shape
    across, flat = dense.shape[1] if width is None else width, dense.reshape(-1, k)
    firsts, counts = spans.reshape(-1, 2).T
    ends, size = jnp.cumsum(counts, dtype=jnp.int32), max(len(counts), _LEAST_PIECES)
    offsets = firsts + counts - ends

    def add_round(index: jax.Array, total: jax.Array) -> jax.Array:
        """Spare places in the last round have no real owner, and fall outside the total."""
        places = index * size + jnp.arange(size, dtype=jnp.int32)
        owners = jnp.searchsorted(ends, places, "right").astype(jnp.int32)
        pieces = places + _rows(offsets, owners)
        found, entries = _rows(columns, pieces), _rows(values, pieces)[..., None]
        cells, is_real = (owners // spans.shape[1] * across)[:, None] + found, found < across
        if width is None:
            at, terms = owners, jnp.sum(_rows(flat, cells) * entries, 1, where=is_real[..., None])
        else:
            at = jnp.where(is_real, cells, len(total))
            terms = _rows(flat, owners)[:, None] * entries
        return total.at[at].add(terms.astype(flat.dtype), mode="drop", wrap_negative_indices=False)

    total = jnp.zeros((groups * length, k), dense.dtype)
    total = lax.fori_loop(jnp.int32(0), -(-ends[-1] // size), add_round, total)
    return total.reshape(groups, length, k)


def _rows(array: jax.Array, index: jax.Array) -> jax.Array:
    return array.at[index].get(mode="clip", wrap_negative_indices=False)


def _batched(arguments: Any, axes: Any, width: int | None) -> tuple[Any, Any]:
    """A mapped axis joins k, the rows or the groups, whichever repeats the least work."""
    (dense, spans, *entries), (dense_axis, spans_axis, *entries_axes) = arguments, axes
    # The matrix is never traced data. Only a mapped `cond` gives it an axis, of equal copies.
    entries = [
        array if axis is None else lax.index_in_dim(array, 0, axis, keepdims=False)
        for array, axis in zip(entries, entries_axes, strict=True)
    ]
    if dense_axis is None and spans_axis is None:
        return PRODUCT.bind(dense, spans, *entries, width=width), None
    if spans_axis is None:
        dense = jnp.moveaxis(dense, dense_axis, 2)
        out = PRODUCT.bind(dense.reshape(*dense.shape[:2], -1), spans, *entries, width=width)
        return out.reshape(*out.shape[:2], *dense.shape[2:]), 2
    if dense_axis is None and width is None:
        spans = jnp.moveaxis(spans, spans_axis, 1)
        out = PRODUCT.bind(dense, spans.reshape(len(spans), -1, 2), *entries, width=None)
        return out.reshape(*spans.shape[:3], -1), 1
    spans = jnp.moveaxis(spans, spans_axis, 0)
    dense = batching.bdim_at_front(dense, dense_axis, len(spans))
    merged = (array.reshape(-1, *array.shape[2:]) for array in (dense, spans))
    out = PRODUCT.bind(*merged, *entries, width=width)
    return out.reshape(len(spans), -1, *out.shape[1:]), 0


def _type(dense: Any, spans: Any, *_: Any, width: int | None) -> Any:
    length = spans.shape[1] if width is None else width
    return dense.update(shape=(dense.shape[0], length, dense.shape[2]), weak_type=False)


def _transpose(cotangent: Any, dense: Any, *rows: Any, width: int | None) -> list[Any]:
    width = dense.aval.shape[1] if width is None else None
    return [PRODUCT.bind(ad.instantiate_zeros(cotangent), *rows, width=width), None, None, None]


PRODUCT.def_impl(jax.jit(_computed, static_argnames="width"))
PRODUCT.def_abstract_eval(_type)
mlir.register_lowering(PRODUCT, mlir.lower_fun(_computed, multiple_results=False))
ad.defjvp(PRODUCT, lambda dot, _, *rows, **how: PRODUCT.bind(dot, *rows, **how), None, None, None)
ad.primitive_transposes[PRODUCT] = _transpose
batching.primitive_batchers[PRODUCT] = _batched
