"""Arithmetic on parameter trees that may hold half-precision, complex and integer leaves."""

import functools
from collections.abc import Callable
from numbers import Number
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from sls_jax._core.types import PyTree

Node = TypeVar("Node")


def is_array(leaf: Any) -> bool:
    """True for arrays, tracers and numbers. `jax.typing.ArrayLike` misses tracers in 0.10."""
    return isinstance(leaf, jax.Array | np.ndarray | np.generic | Number)


def is_inexact(leaf: Any) -> bool:
    """False for integers, their `float0` gradients, random keys, and whatever is no number."""
    if hasattr(leaf, "dtype"):
        return jnp.issubdtype(leaf.dtype, jnp.inexact)
    return isinstance(leaf, float | complex)


def is_traced(tree: PyTree) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree))


def inexact_leaves(tree: PyTree) -> list[jax.Array]:
    return [leaf for leaf in jax.tree.leaves(tree) if is_inexact(leaf)]


def scalar_dtype(tree: PyTree) -> jnp.dtype:
    """The real dtype of α, δ and slopes: that of the widest leaf, and at least float32."""
    return jnp.finfo(jnp.result_type(jnp.float32, *inexact_leaves(tree))).dtype


def widen(leaf: jax.Array) -> jax.Array:
    return jnp.asarray(leaf, jnp.result_type(jnp.float32, leaf))


def inner(left: PyTree, right: PyTree) -> jax.Array:
    """The real inner product, in at least float32."""

    def product(a: jax.Array, b: jax.Array) -> jax.Array | None:
        if not (is_inexact(a) and is_inexact(b)):
            return None
        return jnp.sum(jnp.real(jnp.conj(widen(a)) * widen(b)))

    return sum(jax.tree.leaves(jax.tree.map(product, left, right)), jnp.float32(0))


def all_finite(tree: PyTree) -> jax.Array:
    flags = (jnp.all(jnp.isfinite(leaf)) for leaf in inexact_leaves(tree))
    return functools.reduce(jnp.logical_and, flags, jnp.bool_(True))


def select(condition: jax.Array, chosen: PyTree, otherwise: PyTree) -> PyTree:
    """`where` on every leaf. Unlike a product with zero, it lets no NaN through."""
    return jax.tree.map(lambda a, b: jnp.where(condition, a, b), chosen, otherwise)


def is_none(node: Any) -> bool:
    return node is None


def same_structure(left: PyTree, right: PyTree) -> bool:
    structure: Any = jax.tree.structure(left)
    return structure == jax.tree.structure(right)


def moved(params: PyTree, step: PyTree) -> PyTree:
    """The point that `optax.apply_updates` gives. A parameter whose step is None stays."""

    def move(change: jax.Array | None, param: jax.Array) -> jax.Array:
        if change is None or not is_inexact(param):
            return param
        return jnp.asarray(param + change).astype(jnp.result_type(param))

    return jax.tree.map(move, step, params, is_leaf=is_none)


def without_float0(grad: PyTree) -> PyTree:
    """Integer zeros for the gradients of integers, since `float0` supports no arithmetic."""

    def replace(leaf: jax.Array) -> jax.Array:
        is_float0 = getattr(leaf, "dtype", None) == jax.dtypes.float0
        return jnp.zeros(leaf.shape, jnp.int32) if is_float0 else leaf

    return jax.tree.map(replace, grad)


def find(tree: PyTree, kind: type[Node]) -> list[Node]:
    """The outermost nodes of the given type."""
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, kind))
    return [node for node in nodes if isinstance(node, kind)]


def when(needed: jax.Array, compute: Callable[[], PyTree], default: PyTree) -> PyTree:
    # Outside jit, a cond over a fresh closure would compile again at every step.
    if isinstance(needed, jax.core.Tracer):
        return jax.lax.cond(needed, compute, lambda: default)
    return compute() if needed else default


def each(function: Callable[[jax.Array], PyTree], rows: jax.Array) -> PyTree:
    """`lax.map`, which compiles `function` once. Outside jit it would do so at every step."""
    if isinstance(rows, jax.core.Tracer):
        return jax.lax.map(function, rows)
    return jax.tree.map(lambda *results: jnp.stack(results), *map(function, rows))


def per_leaf(function: Callable[..., Any], tree: PyTree, dtype: Any = None) -> jax.Array:
    """A vector, which is never empty because orbax cannot save an empty array."""
    return jnp.array([function(leaf) for leaf in jax.tree.leaves(tree)] or [0], dtype)


def counts(tree: PyTree, dtype: Any) -> jax.Array:
    """How many entries each leaf has, as floats, since there may be more than int32 holds."""
    return per_leaf(lambda leaf: float(leaf.size), tree, dtype)
