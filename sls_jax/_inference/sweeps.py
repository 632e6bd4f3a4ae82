"""Derivatives over a whole data set, which is read in chunks and never copied."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sls_jax._core import trees
from sls_jax._core.types import PyTree
from sls_jax._fit import hessian
from sls_jax._inference.table import flat
from sls_jax._inference.units import Units
from sls_jax._objective import loss_checks, overflow, precision, programs, user_data
from sls_jax._objective.chunks import rounded_up
from sls_jax._objective.flatten import Layout
from sls_jax._objective.loss_checks import Loss
from sls_jax._objective.tracing import Program

ROUND_OFF = 16  # of a sum over a chunk, in units of the dtype's epsilon
_DIRECTIONS = 32  # Hessian-vector products at a time
_MAX_ROWS = 4096
_MAX_NARROW_ROWS = 256  # a longer sum in float32 rounds away the curvature of a column of years
_MAX_ENTRIES = 2**22  # of a chunk's gradients


@dataclasses.dataclass(frozen=True)
class Sweeps:
    """Vectors, in and out, have only the `free` entries. A `move` is measured from the fit."""

    loss: Program
    layout: Layout
    data: PyTree
    example: PyTree
    args: tuple[Any, ...]
    units: Units
    rows: int  # in a chunk
    fit: np.ndarray
    free: np.ndarray

    @classmethod
    @contextlib.contextmanager
    def opened(
        cls, loss: Loss, params: PyTree, data: PyTree, args: tuple[Any, ...], units: Units
    ) -> Iterator["Sweeps"]:
        """In a float64 scope, if the platform has one and the loss stays the same in it."""
        traced = functools.partial(cls._traced, loss, params, data, args, units)
        wide = precision.has_float64() and _can_widen(traced)
        with precision.float64(True) if wide else contextlib.nullcontext():
            user_data.check_on_host(data)
            sweeps = traced(wide)
            start = sweeps.layout.unflatten(sweeps.fit)
            overflow.checked_start(sweeps.loss, start, data, sweeps.args)
            yield sweeps

    @classmethod
    def _traced(
        cls, loss: Loss, params: PyTree, data: PyTree, args: Any, units: Units, wide: bool
    ) -> "Sweeps":
        like, example = Layout.of(params).like, user_data.example_of(data)
        if wide:
            like, example = jax.tree.map(_widened, (like, example))
        layout = Layout(jax.tree.structure(like), tuple(jax.tree.leaves(like)))
        program, values, jaxpr = loss_checks.traced(loss, like, example, args)
        affordable = loss_checks.cost(jaxpr, like, example).rows // min(_DIRECTIONS, layout.size)
        most = min(_MAX_ROWS if wide else _MAX_NARROW_ROWS, rounded_up(len(units.rows)))
        rows = max(1, min(affordable, _MAX_ENTRIES // layout.size, most))
        args, free = jax.device_put((*args, values)), np.ones(layout.size, bool)
        return cls(program, layout, data, example, args, units, rows, flat(params), free)

    @property
    def x(self) -> np.ndarray:
        return self.fit[self.free]

    def gradient(self) -> np.ndarray:
        return self.gradients(0 * self.x[None])[0]

    def gradients(self, moves: np.ndarray) -> np.ndarray:
        """Of the mean loss, after each of the moves."""
        return self._mean(_gradient, self.fit + self.whole(moves), self.fit)

    def hessian_times(self, vectors: np.ndarray, move: Any = 0, signed: bool = False) -> np.ndarray:
        """If `signed`, each unit's Hessian gets a random sign in each product."""
        inputs = self.whole(vectors), self.fit + self.whole(move), signed
        found = self._mean(_exact_product, *inputs)
        # A term such as 0 ** 1.5 has a finite gradient, and a second derivative of 0 · ∞.
        return found if np.isfinite(found).all() else self._mean(_differenced_product, *inputs)

    def values(self, move: Any) -> np.ndarray:
        """Each row's loss."""
        return self.collected(functools.partial(self._by_row, _value, self.fit + self.whole(move)))

    def row_gradients(self, move: Any, batch: PyTree) -> np.ndarray:
        return self._by_row(_gradient, self.fit + self.whole(move), batch)[:, self.free]

    def row_products(self, vector: np.ndarray, batch: PyTree) -> np.ndarray:
        found = self._by_row(_exact_product, self.whole(vector), batch)[:, self.free]
        if np.isfinite(found).all():
            return found
        return self._by_row(_differenced_product, self.whole(vector), batch)[:, self.free]

    def collected(self, of_batch: Callable[[PyTree], np.ndarray]) -> np.ndarray:
        """A number for each row."""
        parts = [of_batch(batch) for batch, _ in self._chunks()]
        return np.concatenate(parts)[: len(self.units.rows)]

    def by_unit(self, of_batch: Callable[[PyTree], np.ndarray]) -> Iterator[np.ndarray]:
        """Blocks with a row for each unit: its part in the weighted mean of `of_batch`."""
        groups, size, unfinished = self.units.groups, self.units.size, 0
        for batch, part in self._chunks():
            factors = self.units.factors(part)[:, None] / size
            rows = factors * of_batch(batch)[: len(factors)]
            if groups is not None:
                rows = np.add.reduceat(rows, np.flatnonzero(np.diff(groups[part], prepend=-1)))
                rows[0] += unfinished
                goes_on = part.stop < len(groups) and groups[part.stop] == groups[part.stop - 1]
                rows, unfinished = rows[: len(rows) - goes_on], goes_on * rows[-1]
            yield rows

    def spread(self, basis: np.ndarray) -> np.ndarray:
        """The covariance of the mean gradient in `basis`, judging by its units."""
        mean = self.gradient()
        parts = self.by_unit(lambda batch: self.row_gradients(0, batch) - mean)
        return np.asarray(sum(rows.T @ rows for rows in (part @ basis for part in parts)))

    def ungrouped(self) -> "Sweeps":
        return dataclasses.replace(self, units=self.units._replace(groups=None))

    def whole(self, vectors: Any) -> np.ndarray:
        whole = np.zeros((*np.shape(vectors)[:-1], self.layout.size))
        whole[..., self.free] = vectors
        return whole

    def _mean(self, function: Any, vectors: np.ndarray, x: Any, signed: bool = False) -> np.ndarray:
        """Of `function(loss, vector, x)` over the rows. Vectors go in blocks of one shape."""
        size, dtype = self.layout.size, self.layout.dtype
        block = min(_DIRECTIONS, size)
        blocks = np.resize(vectors, (-(-len(vectors) // block), block, size)).astype(dtype)
        x = x.astype(dtype)
        program = programs.compiled(_by_vector, (function, self.loss, self.layout))
        total = np.zeros(blocks.shape)
        for batch, part in self._chunks():
            weights = np.zeros((block, self.rows), dtype)
            weights[:, : part.stop - part.start] = self.units.weights[part]
            for index, some in enumerate(blocks):
                if signed:
                    seeds = index * block + np.arange(block)
                    weights[:, : part.stop - part.start] = self.units.signed(part, seeds)
                total[index] += np.asarray(program(self.args, batch, weights, some, x))
        return total.reshape(-1, size)[: len(vectors), self.free] / self.units.size

    def _by_row(self, function: Any, vector: np.ndarray, batch: PyTree) -> np.ndarray:
        program = programs.compiled(_by_row, (function, self.loss, self.layout))
        vector, x = np.array([vector, self.fit], self.layout.dtype)
        return np.asarray(program(self.args, batch, vector, x), float)

    def _chunks(self) -> Iterator[tuple[PyTree, slice]]:
        """Chunks of one shape, and their places in `units`. Spare slots repeat the last row."""
        size = len(self.units.rows)
        for start in range(0, size, self.rows):
            rows = self.units.rows[np.minimum(np.arange(start, start + self.rows), size - 1)]
            batch = jax.tree.map(functools.partial(_take, rows), self.data, self.example)
            yield jax.device_put(batch), slice(start, min(start + self.rows, size))


def _can_widen(traced: Callable[[bool], Sweeps]) -> bool:
    """Whether float64 changes the rows' losses by no more than round-off does.

    A loss may insist on float32. And in float64, the same key gives unrelated random numbers.
    """
    try:
        with precision.float64(True):
            wide = traced(True)
            wide.gradient()
            exact = wide.values(0)
    except Exception:  # if the loss is at fault, it fails again in the user's own precision
        return False
    own = traced(False)
    eps = ROUND_OFF * float(jnp.finfo(own.layout.dtype).eps)
    nudge = eps * own.x * np.random.default_rng(0).normal(size=len(own.x))
    values = own.values(0)
    round_off = np.linalg.norm(own.values(nudge) - values) + eps * np.linalg.norm(values)
    return not np.linalg.norm(exact - values) > ROUND_OFF * round_off


def _widened(leaf: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    if not trees.is_inexact(leaf):
        return leaf
    return jax.ShapeDtypeStruct(leaf.shape, jnp.promote_types(leaf.dtype, np.float64))


def _take(rows: np.ndarray, leaf: Any, like: jax.ShapeDtypeStruct) -> Any:
    return np.asarray(leaf[rows], like.dtype) if isinstance(leaf, np.ndarray) else leaf[rows]


def _by_row(static: Any, args: Any, batch: PyTree, vector: jax.Array, x: jax.Array) -> jax.Array:
    function, loss, layout = static

    def of_row(example: PyTree) -> jax.Array:
        return function(lambda x: loss(layout.unflatten(x), example, *args), vector, x)

    return jax.vmap(of_row)(batch)


def _by_vector(static: Any, args: Any, batch: PyTree, weights: Any, vectors: Any, x: Any) -> Any:
    function, loss, layout = static

    def total(weights: jax.Array, x: jax.Array) -> jax.Array:
        params = layout.unflatten(x)
        return jnp.sum(weights * jax.vmap(lambda example: loss(params, example, *args))(batch))

    return jax.vmap(lambda w, v: function(functools.partial(total, w), v, x))(weights, vectors)


def _value(loss: Any, point: jax.Array, _: jax.Array) -> jax.Array:
    return loss(point)


def _gradient(loss: Any, point: jax.Array, _: jax.Array) -> jax.Array:
    return jax.grad(loss)(point)


def _product(by_differences: bool, loss: Any, vector: jax.Array, x: jax.Array) -> jax.Array:
    return hessian.product(loss, x, by_differences)(vector)


_exact_product, _differenced_product = (functools.partial(_product, by) for by in (False, True))
