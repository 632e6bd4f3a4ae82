"""Exact sums of derivatives over a whole data set, read in order and added up in float64."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sls_jax._core import trees
from sls_jax._core.types import PyTree
from sls_jax._objective import loss_checks, placement, precision, programs, user_data
from sls_jax._objective.flatten import Layout
from sls_jax._objective.loss_checks import Loss

DIRECTIONS = 32  # Hessian-vector products at a time
_MAX_ROWS = 4096
_MAX_ENTRIES = 2**22  # of a chunk's gradients


def on_host(leaf: Any) -> Any:
    """A JAX array of numbers as a NumPy array. Anything else stays."""
    numbers = isinstance(leaf, jax.Array) and not jnp.issubdtype(leaf.dtype, jax.dtypes.extended)
    return placement.to_host(leaf) if numbers else leaf


def traces_in_float64(loss: Loss, params: PyTree, data: PyTree, args: tuple[Any, ...]) -> bool:
    """A loss may insist on float32, as when a scan starts from a float32 constant."""
    if not precision.has_float64():
        return False
    try:
        jax.make_jaxpr(lambda *x: loss(*x))(
            _widened(params), _widened(user_data.example_of(data)), *args
        )
    except TypeError:
        return False
    return True


@dataclasses.dataclass(frozen=True)
class Sweeps:
    loss: Loss
    layout: Layout
    data: PyTree
    example: PyTree
    args: tuple[Any, ...]
    rows: int  # in a chunk

    @classmethod
    def of(
        cls, loss: Loss, params: PyTree, data: PyTree, args: tuple[Any, ...], wide: bool
    ) -> "Sweeps":
        user_data.check_on_host(data)
        example, layout = user_data.example_of(data), Layout.of(params)
        if wide:
            example, layout = _widened(example), Layout(layout.structure, _widened(layout.leaves))
        loss, values, jaxpr = loss_checks.traced(loss, layout.like, example, args)
        affordable = loss_checks.cost(jaxpr, layout.like, example).rows
        affordable //= min(DIRECTIONS, layout.size)
        whole = 2 ** (user_data.length(data) - 1).bit_length()
        rows = max(1, min(affordable, _MAX_ENTRIES // layout.size, _MAX_ROWS, whole))
        return cls(loss, layout, data, example, jax.device_put((*args, values)), rows)

    @property
    def eps(self) -> float:
        return float(jnp.finfo(self.layout.dtype).eps)

    def gradients(self, x: np.ndarray, basis: np.ndarray, outer: bool) -> tuple[Any, np.ndarray]:
        """In `basis`: the mean gradient, and the mean outer product, or else the identity."""
        total, products = np.zeros(len(x)), np.zeros((len(x), len(x)))
        for batch, count in self._chunks():
            rows = np.asarray(self._run(_gradients, x, batch), float)[:count]
            total += rows.sum(0)
            if outer:
                rows = rows @ basis
                products += rows.T @ rows
        size = user_data.length(self.data)
        return total @ basis / size, products / size if outer else np.eye(len(x))

    def hessian(self, x: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """BᵀHB for the Hessian H of the mean loss."""
        width, block = basis.shape[1], min(DIRECTIONS, len(x))
        directions = np.pad(basis.T, ((0, -width % block), (0, 0))).reshape(-1, block, len(x))
        total = np.zeros(directions.shape)
        for batch, count in self._chunks():
            for part, some in zip(total, directions, strict=True):
                part += np.asarray(self._run(_hessian_times, x, batch, count, some))
        found = total.reshape(-1, len(x))[:width] @ basis / user_data.length(self.data)
        return (found + found.T) / 2

    def _chunks(self) -> Iterator[tuple[PyTree, int]]:
        """Chunks of one shape, and how many of their rows count. The rest repeat the last row."""
        size = user_data.length(self.data)
        for start in range(0, size, self.rows):
            rows = np.minimum(np.arange(start, start + self.rows), size - 1)
            batch = jax.tree.map(functools.partial(_take, rows), self.data, self.example)
            yield jax.device_put(batch), min(self.rows, size - start)

    def _run(self, function: Any, *arrays: Any) -> jax.Array:
        return programs.compiled(function, (self.loss, self.layout))(self.args, *arrays)


def _take(rows: np.ndarray, leaf: Any, like: jax.ShapeDtypeStruct) -> Any:
    return np.asarray(leaf[rows], like.dtype) if isinstance(leaf, np.ndarray) else leaf[rows]


def _widened(tree: PyTree) -> PyTree:
    def widen(leaf: Any) -> jax.ShapeDtypeStruct:
        dtype = jnp.promote_types(leaf.dtype, float) if trees.is_inexact(leaf) else leaf.dtype
        return jax.ShapeDtypeStruct(leaf.shape, dtype)

    return jax.tree.map(widen, tree)


def _gradients(static: Any, args: tuple[Any, ...], x: jax.Array, batch: PyTree) -> jax.Array:
    loss, layout = static
    gradient = jax.grad(lambda x, example: loss(layout.unflatten(x), example, *args))
    return jax.vmap(gradient, (None, 0))(x, batch)


def _hessian_times(
    static: Any, args: tuple[Any, ...], x: jax.Array, batch: PyTree, count: Any, directions: Any
) -> jax.Array:
    loss, layout = static

    def total(x: jax.Array) -> jax.Array:
        params = layout.unflatten(x)
        values = jax.vmap(lambda example: loss(params, example, *args))(batch)
        return jnp.sum(jnp.where(jnp.arange(len(values)) < count, values, 0))

    # Reverse mode twice, because forward mode fails on a custom_vjp.
    return jax.vmap(jax.vjp(jax.grad(total), x)[1])(directions)[0]
