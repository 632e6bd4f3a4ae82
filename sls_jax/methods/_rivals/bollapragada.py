"""Gradient descent on batches that grow when a test of their variance fails."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sls_jax._core import transition, trees
from sls_jax._core.checks import require_between, require_positive
from sls_jax._core.transition import Rule
from sls_jax._fit.moves import Iterate, Move
from sls_jax._objective.flatten import Layout
from sls_jax._objective.mean_loss import Objective
from sls_jax.methods._frames import Buckets, Frame
from sls_jax.methods._rivals import shared
from sls_jax.methods._rivals.shared import Rival

_GROUPS = 32  # a variance from so many is good to a quarter
_AVERAGED = 10  # gradients at one batch size, before their mean is looked at
_NOISY = 0.38  # how much shorter than the latest gradient that mean must be to be tested too


class Batch(NamedTuple):
    searching: jax.Array  # False if x has yet to be evaluated on this batch
    enlarged: jax.Array  # whether this batch replaces one that failed a test
    chunks: jax.Array
    start: jax.Array  # in the shuffled order
    gradient: jax.Array
    gradient_error: jax.Array
    recent_sum: jax.Array  # of the latest gradients at this size
    recent_count: jax.Array


@dataclasses.dataclass(frozen=True)
class Bollapragada(Rival):
    """The adaptive sampling of Bollapragada, Byrd and Nocedal (2017).

    Each iteration backtracks along −g on one batch. It starts from up to twice the last step,
    and from less the noisier g is.

    Attributes:
        test: "inner-product", for that test and the orthogonality test, or "norm".
        tolerance: The standard error allowed along g (for "norm", in all), relative to ‖g‖.
        orthogonal_tolerance: The standard error allowed across g, relative to ‖g‖.
        gamma: The factor by which α shrinks.
        whiten: Run in the whitened coordinates of `PaquetteScheinberg`.
    """

    test: str = "inner-product"
    tolerance: float = 0.9
    orthogonal_tolerance: float = 5.84
    gamma: float = 1.5
    whiten: bool = False

    def __post_init__(self) -> None:
        if self.test not in ("inner-product", "norm"):
            raise ValueError(f"test must be 'inner-product' or 'norm', but it is {self.test!r}.")
        require_positive(self, "tolerance", "orthogonal_tolerance")
        require_between("gamma", self.gamma, 1)

    def _batch_shape(self, size: int, layout: Layout) -> tuple[int, int]:
        rows, groups = super()._batch_shape(size, layout)
        return min(rows, 2 * _GROUPS), min(groups, _GROUPS)

    def _rule(self, curvature: jax.Array) -> Rule:
        return Rule(1 / curvature, gamma=1.0, shrink=self.gamma)

    def _first_memory(self, objective: Objective, x: jax.Array) -> Batch:
        flags, place = (jnp.bool_(False), jnp.bool_(False)), (jnp.int32(1), jnp.int32(0))
        error = jnp.zeros((), x.dtype)
        return Batch(*flags, *place, jnp.zeros_like(x), error, jnp.zeros_like(x), jnp.int32(0))

    def _with_sample(self, own: Batch, examples: jax.Array, chunks: jax.Array) -> Batch:
        return own._replace(chunks=chunks)

    def _attempt(
        self, objective: Objective, now: Iterate, key: jax.Array, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        x, value, search, memory = now
        rule, frame, batch = self._rule(memory.curvature), memory.frame, memory.own
        tried, gradient, direction = batch.searching, batch.gradient, -frame.solve(batch.gradient)
        chunks = shared.affordable(objective, batch.chunks, room)
        start = jnp.where(tried, batch.start, shared.window_start(objective, chunks, key))
        point = jnp.where(tried, x + search.alpha * direction, x)
        sums = Buckets.of(objective, point, shared.window(start, chunks))
        found = sums.mean[0]

        slope, change = direction @ gradient, found - value
        search = trees.select(tried, shared.judged(rule, search, value, slope, change), search)
        accepted, ended = tried & search.accepted, tried & (search.accepted | search.skipped)

        # On the whole data set, an accepted trial has already evaluated the next point.
        opens = ~tried | (accepted & objective.is_exact(chunks))
        error, batch = batch.gradient_error, batch._replace(searching=~ended, start=start)
        batch = trees.select(opens, self._opened(objective, frame, batch, sums), batch)
        noise = batch.gradient_error / (batch.gradient @ frame.solve(batch.gradient))
        longer = jnp.minimum(search.alpha * jnp.fmax(1, 2 / (1 + noise)), transition.CEILING)
        search = search._replace(alpha=jnp.where(opens & batch.searching, longer, search.alpha))
        seen = Iterate(point, found, search, memory._replace(own=batch))
        return shared.concluded(objective, now, seen, tol, tried, gradient, error, chunks)

    def _opened(self, objective: Objective, frame: Frame, batch: Batch, sums: Buckets) -> Batch:
        """The batch ready for a search, or else the size at which to draw it again."""
        gradient, variance = sums.mean[1:], frame.variance(sums)

        def needed(reference: jax.Array) -> jax.Array:
            solved = frame.solve(reference)
            squared = reference @ solved
            along = sums.variance_along(solved / jnp.sqrt(squared))
            if self.test == "norm":
                return variance / self.tolerance**2 / squared
            across = (variance - along) / self.orthogonal_tolerance**2
            return jnp.maximum(along / self.tolerance**2, across) / squared

        # A small batch can pass on the length of its own noise. The mean of several cannot.
        recent_sum, recent_count = batch.recent_sum + gradient, batch.recent_count + 1
        average, due = recent_sum / _AVERAGED, recent_count >= _AVERAGED
        shorter = average @ frame.solve(average) < _NOISY**2 * gradient @ frame.solve(gradient)
        noisy = due & shorter
        size = jnp.maximum(needed(gradient), jnp.where(noisy, needed(average), 0))
        # Where the tests say nothing, as for a gradient of zero, try a batch twice as large.
        chunks = objective.chunks_for(jnp.where(jnp.isfinite(size), size, 2 * sums.examples))
        grows = (chunks > batch.chunks) & ~batch.enlarged
        return Batch(
            searching=~grows,
            enlarged=grows,
            chunks=jnp.where(grows, chunks, batch.chunks),
            start=batch.start,
            gradient=gradient,
            gradient_error=shared.gradient_error(objective, gradient, variance, batch.chunks),
            recent_sum=jnp.where(grows | due, 0, recent_sum),
            recent_count=jnp.where(grows | due, 0, recent_count),
        )
