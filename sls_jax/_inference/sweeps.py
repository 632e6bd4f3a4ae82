"""Sums of derivatives over a whole data set, which is read in chunks and never copied."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sls_jax._core import trees
from sls_jax._core.types import PyTree
from sls_jax._fit import hessian
from sls_jax._inference.units import Units
from sls_jax._objective import jaxprs, loss_checks, overflow, precision, programs, user_data
from sls_jax._objective.chunks import rounded_up
from sls_jax._objective.flatten import Layout
from sls_jax._objective.loss_checks import Loss

DIRECTIONS = 32  # Hessian-vector products at a time
_MAX_ROWS = 4096
_MAX_NARROW_ROWS = 256  # a longer sum in float32 rounds away the curvature of a column of years
_MAX_ENTRIES = 2**22  # of a chunk's gradients


@dataclasses.dataclass(frozen=True)
class Sweeps:
    loss: Loss
    layout: Layout
    data: PyTree
    example: PyTree
    args: tuple[Any, ...]
    units: Units
    rows: int  # in a chunk
    eps: float  # of the coarsest type that the loss computes in

    @classmethod
    @contextlib.contextmanager
    def opened(
        cls, loss: Loss, params: PyTree, data: PyTree, args: tuple[Any, ...], units: Units
    ) -> Iterator["Sweeps"]:
        """In a float64 scope, if the platform has one and the loss stays the same in it."""
        wide = precision.has_float64() and _can_widen(loss, params, data, args)
        with precision.float64(True) if wide else contextlib.nullcontext():
            user_data.check_on_host(data)
            like, example = _shapes(params, data, wide)
            layout = Layout(jax.tree.structure(like), tuple(jax.tree.leaves(like)))
            loss, values, jaxpr = loss_checks.traced(loss, like, example, args)
            start = jax.tree.map(lambda p, kind: np.asarray(p, kind.dtype), params, like)
            overflow.checked_start(loss, start, data, (*args, values))
            affordable = loss_checks.cost(jaxpr, like, example).rows // min(DIRECTIONS, layout.size)
            most = min(_MAX_ROWS if wide else _MAX_NARROW_ROWS, rounded_up(len(units.rows)))
            rows = max(1, min(affordable, _MAX_ENTRIES // layout.size, most))
            dtypes = layout.dtype, *jaxprs.float_casts(jaxpr)
            eps = max(float(jnp.finfo(dtype).eps) for dtype in dtypes)
            yield cls(
                loss, layout, data, example, jax.device_put((*args, values)), units, rows, eps
            )

    def gradients(self, points: np.ndarray) -> np.ndarray:
        """Of the mean loss, at each of the points."""
        return self._mean(_gradient, points)

    def hessian_times(
        self, x: np.ndarray, directions: np.ndarray, signed: bool = False
    ) -> np.ndarray:
        """If `signed`, each independent part of the data gets a random sign in each product."""
        found = self._mean(_exact_product, directions, x, signed)
        if np.isfinite(found).all():
            return found
        return self._mean(_differenced_product, directions, x, signed)  # as `hessian.of_sample`

    def curvatures(self, x: np.ndarray, step: np.ndarray, lengths: list[float]) -> np.ndarray:
        """Each row's mean curvature along `step`, within each of the `lengths` from x."""

        def across(length: float, batch: PyTree) -> np.ndarray:
            ahead, behind = (self._row_gradients(x + by * step, batch) for by in (length, -length))
            return (ahead - behind) @ step / (2 * length)

        parts = [[across(length, batch) for length in lengths] for batch, _ in self._chunks()]
        return np.hstack(parts)[:, : len(self.units.rows)]

    def spread(self, x: np.ndarray, gradient: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """The covariance of the mean `gradient` in `basis`, judging by its independent parts."""
        weights, groups = self.units.weights, self.units.groups
        products, unfinished = np.zeros((basis.shape[1],) * 2), np.zeros(len(x))
        for batch, part in self._chunks():
            rows = self._row_gradients(x, batch)[: part.stop - part.start] - gradient
            if groups is None:
                rows *= np.sqrt(weights[part, None])
            else:
                firsts = np.flatnonzero(np.diff(groups[part], prepend=-1))
                rows = np.add.reduceat(rows * weights[part, None], firsts)
                rows[0] += unfinished
                goes_on = part.stop < len(groups) and groups[part.stop] == groups[part.stop - 1]
                rows, unfinished = rows[: len(rows) - goes_on], goes_on * rows[-1]
            rows = rows @ basis
            products += rows.T @ rows
        return products / self.units.size**2

    def _mean(
        self, function: Any, vectors: np.ndarray, x: np.ndarray | None = None, signed: bool = False
    ) -> np.ndarray:
        """Of `function(loss, vector, x)` over the rows. Vectors go in blocks of one shape."""
        size, block = self.layout.size, min(DIRECTIONS, self.layout.size)
        blocks = np.resize(vectors, (-(-len(vectors) // block), block, size))
        program = programs.compiled(_by_vector, (function, self.loss, self.layout))
        total = np.zeros(blocks.shape)
        for batch, part in self._chunks():
            weights = np.zeros((block, self.rows), self.layout.dtype)
            weights[:, : part.stop - part.start] = self.units.weights[part]
            for index, some in enumerate(blocks.astype(self.layout.dtype)):
                if signed:
                    seeds = index * block + np.arange(block)
                    weights[:, : part.stop - part.start] = self.units.signed(part, seeds)
                total[index] += np.asarray(program(self.args, batch, weights, some, x))
        return total.reshape(-1, size)[: len(vectors)] / self.units.size

    def _row_gradients(self, x: np.ndarray, batch: PyTree) -> np.ndarray:
        program = programs.compiled(_row_gradients, (self.loss, self.layout))
        return np.asarray(program(self.args, x.astype(self.layout.dtype), batch), float)

    def _chunks(self) -> Iterator[tuple[PyTree, slice]]:
        """Chunks of one shape, and their places in `units`. Spare slots repeat the last row."""
        size = len(self.units.rows)
        for start in range(0, size, self.rows):
            rows = self.units.rows[np.minimum(np.arange(start, start + self.rows), size - 1)]
            batch = jax.tree.map(functools.partial(_take, rows), self.data, self.example)
            yield jax.device_put(batch), slice(start, min(start + self.rows, size))


def _can_widen(loss: Loss, params: PyTree, data: PyTree, args: tuple[Any, ...]) -> bool:
    """A loss may insist on float32. And in float64, the same key gives unrelated numbers."""

    def draws(wide: bool) -> list[int]:
        jaxpr = jax.make_jaxpr(jax.grad(lambda *x: loss(*x)))(*_shapes(params, data, wide), *args)
        return jaxprs.random_widths(jaxpr)

    try:
        with precision.float64(True):
            found = draws(True)
    except Exception:  # if the loss is at fault, it fails again in the user's own precision
        return False
    return not found or found == draws(False)


def _shapes(params: PyTree, data: PyTree, wide: bool) -> tuple[PyTree, PyTree]:
    def widened(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        if not (wide and trees.is_inexact(leaf)):
            return leaf
        return jax.ShapeDtypeStruct(leaf.shape, jnp.promote_types(leaf.dtype, np.float64))

    return jax.tree.map(widened, (Layout.of(params).like, user_data.example_of(data)))


def _take(rows: np.ndarray, leaf: Any, like: jax.ShapeDtypeStruct) -> Any:
    return np.asarray(leaf[rows], like.dtype) if isinstance(leaf, np.ndarray) else leaf[rows]


def _row_gradients(static: Any, args: tuple[Any, ...], x: jax.Array, batch: PyTree) -> jax.Array:
    loss, layout = static
    gradient = jax.grad(lambda x, example: loss(layout.unflatten(x), example, *args))
    return jax.vmap(gradient, (None, 0))(x, batch)


def _by_vector(static: Any, args: Any, batch: PyTree, weights: Any, vectors: Any, x: Any) -> Any:
    function, loss, layout = static

    def total(weights: jax.Array, x: jax.Array) -> jax.Array:
        params = layout.unflatten(x)
        return jnp.sum(weights * jax.vmap(lambda example: loss(params, example, *args))(batch))

    return jax.vmap(lambda w, v: function(functools.partial(total, w), v, x))(weights, vectors)


def _gradient(total: Any, point: jax.Array, _: None) -> jax.Array:
    return jax.grad(total)(point)


def _product(by_differences: bool, total: Any, direction: jax.Array, x: jax.Array) -> jax.Array:
    return hessian.product(total, x.astype(direction.dtype), by_differences)(direction)


_exact_product, _differenced_product = (functools.partial(_product, by) for by in (False, True))
