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
from sls_jax._curvature import hessian
from sls_jax._objective import integers, loss_checks, precision, programs, user_data
from sls_jax._objective.flatten import Layout
from sls_jax._objective.loss_checks import Loss
from sls_jax._solve.standard_errors.units import Units

DIRECTIONS = 32  # Hessian-vector products at a time
_MAX_ROWS = 4096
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
            integers.require_no_overflow(jaxpr, like, data, args)
            affordable = loss_checks.cost(jaxpr, like, example).rows // min(DIRECTIONS, layout.size)
            whole = 2 ** (len(units.rows) - 1).bit_length()
            rows = max(1, min(affordable, _MAX_ENTRIES // layout.size, _MAX_ROWS, whole))
            eps = max(float(jnp.finfo(dtype).eps) for dtype in [layout.dtype, *_narrowings(jaxpr)])
            yield cls(
                loss, layout, data, example, jax.device_put((*args, values)), units, rows, eps
            )

    def gradients(self, points: np.ndarray) -> np.ndarray:
        """Of the mean loss, at each of the points."""
        blocks = self._in_blocks(points)
        total = np.zeros(blocks.shape)
        for batch, part in self._chunks():
            weights = self._padded(self.units.weights[part])
            for index, some in enumerate(blocks):
                total[index] += self._run(_total_gradients, some, batch, weights)
        return total.reshape(-1, self.layout.size)[: len(points)] / self.units.size

    def slopes(self, x: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """Of each row's loss."""
        parts = [self._run(_gradients, x, batch) @ direction for batch, _ in self._chunks()]
        return np.concatenate(parts)[: len(self.units.rows)]

    def spread(self, x: np.ndarray, gradient: np.ndarray, basis: np.ndarray) -> np.ndarray:
        """The covariance of the mean `gradient` in `basis`, judging by its independent parts."""
        weights, groups = self.units.weights, self.units.groups
        products, unfinished = np.zeros((basis.shape[1],) * 2), np.zeros(len(x))
        for batch, part in self._chunks():
            rows = self._run(_gradients, x, batch)[: part.stop - part.start] - gradient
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

    def hessian_times(
        self, x: np.ndarray, directions: np.ndarray, seed: int | None = None
    ) -> np.ndarray:
        """With a `seed`, each independent part of the data gets a random sign in each product."""
        blocks = self._in_blocks(directions)
        block = blocks.shape[1]
        for function in _exact_products, _differenced_products:  # as in `hessian.of_sample`
            total = np.zeros(blocks.shape)
            for batch, part in self._chunks():
                for index, some in enumerate(blocks):
                    weights = np.tile(self.units.weights[part], (block, 1))
                    if seed is not None:
                        weights = self.units.signed(part, seed + index * block + np.arange(block))
                    total[index] += self._run(function, x, batch, self._padded(weights), some)
            if np.isfinite(total).all():
                break
        return total.reshape(-1, len(x))[: len(directions)] / self.units.size

    def _chunks(self) -> Iterator[tuple[PyTree, slice]]:
        """Chunks of one shape, and their places in `units`. Spare slots repeat the last row."""
        size = len(self.units.rows)
        for start in range(0, size, self.rows):
            rows = self.units.rows[np.minimum(np.arange(start, start + self.rows), size - 1)]
            batch = jax.tree.map(functools.partial(_take, rows), self.data, self.example)
            yield jax.device_put(batch), slice(start, min(start + self.rows, size))

    def _in_blocks(self, vectors: np.ndarray) -> np.ndarray:
        size, block = self.layout.size, min(DIRECTIONS, self.layout.size)
        return np.resize(vectors, (-(-len(vectors) // block), block, size))

    def _padded(self, weights: np.ndarray) -> np.ndarray:
        padded = np.zeros((*weights.shape[:-1], self.rows), self.layout.dtype)
        padded[..., : weights.shape[-1]] = weights
        return padded

    def _run(self, function: Any, x: np.ndarray, *arrays: Any) -> np.ndarray:
        program = programs.compiled(function, (self.loss, self.layout))
        return np.asarray(program(self.args, x.astype(self.layout.dtype), *arrays), float)


def _can_widen(loss: Loss, params: PyTree, data: PyTree, args: tuple[Any, ...]) -> bool:
    """A loss may insist on float32. And in float64, the same key gives unrelated numbers."""

    def draws(wide: bool) -> list[int]:
        jaxpr = jax.make_jaxpr(jax.grad(lambda *x: loss(*x)))(*_shapes(params, data, wide), *args)
        return [eqn.params["bit_width"] for eqn in _equations(jaxpr, "random_bits")]

    try:
        with precision.float64(True):
            found = draws(True)
    except Exception:  # if the loss is at fault, it fails again in the user's own precision
        return False
    return not found or found == draws(False)


def _narrowings(jaxpr: Any) -> Iterator[Any]:
    for eqn in _equations(jaxpr, "convert_element_type"):
        given, made = eqn.invars[0].aval, eqn.outvars[0].aval
        if trees.is_inexact(given) and trees.is_inexact(made) and not given.weak_type:
            yield made.dtype


def _equations(jaxpr: Any, name: str) -> Iterator[Any]:
    for eqn in getattr(jaxpr, "eqns", ()):
        if eqn.primitive.name == name:
            yield eqn
        for param in jax.tree.leaves(eqn.params):
            yield from _equations(param, name)


def _shapes(params: PyTree, data: PyTree, wide: bool) -> tuple[PyTree, PyTree]:
    def widened(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        if not (wide and trees.is_inexact(leaf)):
            return leaf
        return jax.ShapeDtypeStruct(leaf.shape, jnp.promote_types(leaf.dtype, np.float64))

    return jax.tree.map(widened, (Layout.of(params).like, user_data.example_of(data)))


def _take(rows: np.ndarray, leaf: Any, like: jax.ShapeDtypeStruct) -> Any:
    return np.asarray(leaf[rows], like.dtype) if isinstance(leaf, np.ndarray) else leaf[rows]


def _total(static: Any, args: tuple[Any, ...], batch: PyTree, weights: Any, x: Any) -> jax.Array:
    loss, layout = static
    params = layout.unflatten(x)
    return jnp.sum(weights * jax.vmap(lambda example: loss(params, example, *args))(batch))


def _total_gradients(static: Any, args: Any, points: Any, batch: PyTree, weights: Any) -> Any:
    return jax.vmap(jax.grad(functools.partial(_total, static, args, batch, weights)))(points)


def _gradients(static: Any, args: tuple[Any, ...], x: jax.Array, batch: PyTree) -> jax.Array:
    loss, layout = static
    gradient = jax.grad(lambda x, example: loss(layout.unflatten(x), example, *args))
    return jax.vmap(gradient, (None, 0))(x, batch)


def _products(
    by_differences: bool, static: Any, args: Any, x: Any, batch: PyTree, *by_direction: Any
) -> jax.Array:
    def times(weights: jax.Array, direction: jax.Array) -> jax.Array:
        total = functools.partial(_total, static, args, batch, weights)
        return hessian.product(total, x, by_differences)(direction.astype(x.dtype))

    return jax.vmap(times)(*by_direction)


_exact_products, _differenced_products = (functools.partial(_products, by) for by in (False, True))
