"""Gradient descent on batches that grow when a test of their variance fails."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sls_jax._core import transition, trees
from sls_jax._core.checks import require_between
from sls_jax._core.transition import Rule
from sls_jax._objective.estimates import Moments
from sls_jax._objective.flatten import Layout
from sls_jax._objective.mean_loss import Objective, Sample
from sls_jax._objective.sources import Chunk
from sls_jax.methods._base import Iterate, Move
from sls_jax.methods._rivals import shared
from sls_jax.methods._rivals.shared import Memory, Rival

_GROUPS = 32
_AVERAGED = 10  # gradients at one batch size, before their mean is looked at
_NOISY = 0.38  # how much shorter than the latest gradient that mean must be to be tested too

Sums = tuple[jax.Array, jax.Array]  # each group's size, and its sum of values and gradients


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
    """

    test: str = "inner-product"
    tolerance: float = 0.9
    orthogonal_tolerance: float = 5.84
    gamma: float = 1.5

    def __post_init__(self) -> None:
        if self.test not in ("inner-product", "norm"):
            raise ValueError(f"test must be 'inner-product' or 'norm', but it is {self.test!r}.")
        shared.require_positive(self, "tolerance", "orthogonal_tolerance")
        require_between("gamma", self.gamma, 1)

    def _chunk_shape(self, size: int, layout: Layout) -> tuple[int, int]:
        rows, groups = super()._chunk_shape(size, layout)
        return min(rows, 2 * _GROUPS), min(groups, _GROUPS)

    def _rule(self, curvature: jax.Array) -> Rule:
        return Rule(1 / curvature, gamma=1.0, shrink=self.gamma)

    def _first_memory(self, objective: Objective, x: jax.Array) -> Batch:
        flags, place = (jnp.bool_(False), jnp.bool_(False)), (jnp.int32(1), jnp.int32(0))
        error = jnp.zeros((), x.dtype)
        return Batch(*flags, *place, jnp.zeros_like(x), error, jnp.zeros_like(x), jnp.int32(0))

    def _attempt(
        self, objective: Objective, now: Iterate, key: jax.Array, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        x, value, search, (curvature, _, batch) = now
        rule, tried, gradient = self._rule(curvature), batch.searching, batch.gradient
        chunks = shared.affordable(objective, batch.chunks, room)
        start = jnp.where(tried, batch.start, shared.window_start(objective, chunks, key))
        point = jnp.where(tried, x - search.alpha * gradient, x)
        sums = _group_sums(objective, point, shared.window(start, chunks))
        found = Moments.of_groups(*sums).mean[0]

        slope, change, slack = -gradient @ gradient, found - value, transition.round_off(value)
        success = transition.sufficient_decrease(rule, search, change, slope, slack)
        advanced = transition.advance(rule, search, slope, success, shared.is_usable(value, slope))
        search = trees.select(tried, advanced, search)
        accepted, ended = tried & search.accepted, tried & (search.accepted | search.skipped)
        decrease = jnp.where(accepted, -change, 0)
        monitor, status = shared.observe_if(
            tried, now, tol, gradient, batch.gradient_error, decrease
        )
        size = objective.examples(chunks)
        move = shared.account(tried, size, status, gradient, size)

        # On the whole data set, an accepted trial has already evaluated the next point.
        opens = ~tried | (accepted & objective.is_exact(chunks))
        batch = batch._replace(searching=~ended, start=start)
        batch = trees.select(opens, self._opened(objective, batch, sums), batch)
        noise = batch.gradient_error / (batch.gradient @ batch.gradient)
        longer = jnp.minimum(search.alpha * jnp.fmax(1, 2 / (1 + noise)), transition.CEILING)
        search = search._replace(alpha=jnp.where(opens & batch.searching, longer, search.alpha))
        x, value = trees.select(accepted | ~tried, (point, found), (x, value))
        return Iterate(x, value, search, Memory(curvature, monitor, batch)), move

    def _opened(self, objective: Objective, batch: Batch, sums: Sums) -> Batch:
        """The batch ready for a search, or else the size at which to draw it again."""
        sizes, gradient_sums = sums[0], sums[1][:, 1:]
        found = Moments.of_groups(sizes, gradient_sums)
        gradient, variance = found.mean, found.variance.sum()

        def needed(reference: jax.Array) -> jax.Array:
            squared = reference @ reference
            unit = reference / jnp.sqrt(squared)
            along = Moments.of_groups(sizes, (gradient_sums @ unit)[:, None]).variance[0]
            if self.test == "norm":
                return variance / self.tolerance**2 / squared
            across = (variance - along) / self.orthogonal_tolerance**2
            return jnp.maximum(along / self.tolerance**2, across) / squared

        # A small batch can pass on the length of its own noise. The mean of several cannot.
        recent_sum, recent_count = batch.recent_sum + gradient, batch.recent_count + 1
        average, due = recent_sum / _AVERAGED, recent_count >= _AVERAGED
        noisy = due & (jnp.linalg.norm(average) < _NOISY * jnp.linalg.norm(gradient))
        size = jnp.maximum(needed(gradient), jnp.where(noisy, needed(average), 0))
        # Where the tests say nothing, as for a gradient of zero, try a batch twice as large.
        chunks = objective.chunks_for(jnp.where(jnp.isfinite(size), size, 2 * found.examples))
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


def _group_sums(objective: Objective, x: jax.Array, sample: Sample) -> Sums:
    """Groups that span the chunks, so that the variance along any vector needs no second sweep."""

    def add(sums: Sums, _: jax.Array, chunk: Chunk) -> Sums:
        sizes, values, gradients = objective.group_sums(x, chunk)
        return sums[0] + sizes, sums[1] + jnp.column_stack([values, gradients])

    groups = objective.chunking.groups
    empty = jnp.zeros(groups, x.dtype), jnp.zeros((groups, 1 + len(x)), x.dtype)
    return objective.total(objective.sweep(add, empty, sample))
