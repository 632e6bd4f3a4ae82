"""One text for two machines: the same code runs traced by JAX, or at once on NumPy arrays.

`minimize` runs its controller on NumPy, which has nothing to compile. `solver` traces it.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.scipy.linalg import solve_triangular
from scipy.linalg import blas

Output = TypeVar("Output")

_HOST_TYPES = (np.ndarray, np.generic, bool, int, float)


def namespace(*arrays: Any) -> Any:
    """NumPy if no argument is JAX's, else `jax.numpy`."""
    for array in arrays:
        if not isinstance(array, _HOST_TYPES):
            return jnp
    return np


def cond(condition: Any, yes: Callable[[], Output], no: Callable[[], Output]) -> Output:
    if isinstance(condition, _HOST_TYPES):
        return yes() if condition else no()
    return lax.cond(
        condition, lambda: varying_as(condition, yes()), lambda: varying_as(condition, no())
    )


def select(condition: Any, chosen: Output, otherwise: Output) -> Output:
    """`where` on every leaf of a tree."""
    if isinstance(condition, _HOST_TYPES):
        return chosen if condition else otherwise
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def while_loop(
    going: Callable[[Output], Any], body: Callable[[Output], Output], carry: Output
) -> Output:
    if namespace(*jax.tree.leaves(carry)) is jnp:
        first = going(carry) if jax.sharding.get_abstract_mesh().manual_axes else True
        return lax.while_loop(going, lambda c: varying_as(first, body(c)), varying_as(first, carry))
    while going(carry):
        carry = body(carry)
    return carry


def once(needed: Any, compute: Callable[[], Output], otherwise: Output) -> Output:
    """As `cond`, which under `vmap` would always compute. This does so only if some fit must."""
    if isinstance(needed, _HOST_TYPES):
        return compute() if needed else otherwise
    return while_loop(lambda c: c[0], lambda c: (c[0] & False, compute()), (needed, otherwise))[1]


def varying_as(flag: Any, tree: Output) -> Output:
    """The same values, which `shard_map` takes to differ between devices wherever `flag` does."""
    return select(flag, tree, tree) if jax.sharding.get_abstract_mesh().manual_axes else tree


def with_row(array: Any, index: Any, row: Any) -> Any:
    if namespace(array, index, row) is jnp:
        return jnp.asarray(array).at[index].set(row)
    array = array.copy()
    array[index] = row
    return array


def head(array: Any, count: Any) -> Any:
    """The first rows, if the rest are zero. A trace has static shapes, so it keeps them all."""
    return array[: int(count)] if namespace(array, count) is np else array


def indices(mask: Any) -> Any:
    """Of the true entries. A trace has static shapes, so it takes them all."""
    return np.flatnonzero(mask) if namespace(mask) is np else slice(None)


def padded(array: Any, shape: tuple[int, ...]) -> Any:
    """Undo `head`."""
    if array.shape == shape:
        return array
    widths = [(0, whole - part) for whole, part in zip(shape, array.shape, strict=True)]
    return namespace(array).pad(array, widths)


def _factorised(lapack: Callable[..., Output], *arrays: jax.Array) -> Output:
    """On a CPU, `vmap` takes the matrices one at a time.

    There a batch waits for threads of XLA's own pool, so two batches at once can hang for good.
    """
    # Through a lambda, or the defaults of `lapack` would be traced too.
    one_at_a_time = jax.custom_batching.sequential_vmap(lambda *arrays: lapack(*arrays))
    return lax.platform_dependent(*arrays, cpu=one_at_a_time, default=lapack)


def eigh(matrix: Any) -> Any:
    if namespace(matrix) is jnp:
        return _factorised(jnp.linalg.eigh, matrix)
    return np.linalg.eigh(matrix)


def cholesky(matrix: Any) -> Any:
    """The lower factor, or NaN if there is none."""
    if namespace(matrix) is jnp:
        return _factorised(functools.partial(lax.linalg.cholesky, symmetrize_input=False), matrix)
    try:
        return np.linalg.cholesky(matrix)
    except np.linalg.LinAlgError:
        return np.full_like(matrix, np.nan)


def solve_lower(factor: Any, vector: Any, transposed: bool = False) -> Any:
    """L⁻¹v or L⁻ᵀv. On the host, only as much of L is used as `vector` is long."""
    if namespace(factor, vector) is jnp:
        lapack = functools.partial(solve_triangular, trans=int(transposed), lower=True)
        return _factorised(lapack, factor, vector)
    if vector.ndim == 2:
        return blas.get_blas_funcs("trsm", [factor])(1, factor, vector, lower=1, trans_a=transposed)
    solve = blas.get_blas_funcs("trsv", [factor])
    used = factor[: len(vector), : len(vector)].T
    return solve(used, vector, trans=int(not transposed)) if len(vector) else vector


def norm(vectors: Any) -> Any:
    """The Euclidean norm along the last axis, even if squares would overflow or underflow."""
    if (xp := namespace(vectors)) is np:
        plain = np.sqrt(np.einsum("...i,...i->...", vectors, vectors))
        in_range = (np.finfo(plain.dtype).tiny ** 0.25 < plain) & (plain < np.inf)
        if not vectors[~in_range].any():
            return plain
    largest = abs(vectors).max(-1, initial=0)
    scaled = vectors / xp.where(largest > 0, largest, 1)[..., None]
    return largest * xp.sqrt(xp.einsum("...i,...i->...", scaled, scaled))
