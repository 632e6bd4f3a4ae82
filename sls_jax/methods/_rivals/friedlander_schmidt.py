"""L-BFGS on batches that grow by a fixed schedule."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sls_jax._core import trees
from sls_jax._core.checks import require_between, require_count
from sls_jax._core.transition import Rule
from sls_jax._fit.lbfgs import Pairs
from sls_jax._fit.moves import Iterate, Move
from sls_jax._objective.chunks import MAX_SAMPLE
from sls_jax._objective.flatten import Layout
from sls_jax._objective.mean_loss import Objective
from sls_jax.methods._rivals import shared
from sls_jax.methods._rivals.shared import Rival
from sls_jax.methods._staged import Memory


class Line(NamedTuple):
    searching: jax.Array  # False if x has yet to be evaluated on this batch
    batch_size: jax.Array  # as scheduled, before rounding up to chunks
    start: jax.Array  # of the batch, in the shuffled order
    gradient: jax.Array
    gradient_error: jax.Array
    direction: jax.Array
    step: jax.Array  # the last accepted one, until it is paired with a change of gradient
    pairs: Pairs


@dataclasses.dataclass(frozen=True)
class FriedlanderSchmidt(Rival):
    """The hybrid method of Friedlander and Schmidt (2012).

    Each iteration backtracks along the L-BFGS direction on one batch. Then the batch size b
    becomes ⌈min(growth·b + 1, N)⌉, and the next search starts from α = old size / new size.

    Attributes:
        growth: The factor by which the batch grows.
        memory: The number of L-BFGS pairs.
        theta: The fraction of the predicted decrease that a trial must achieve.
        whiten: Run in the whitened coordinates of `PaquetteScheinberg`.
    """

    growth: float = 1.1
    memory: int = 10
    theta: float = 1e-4
    whiten: bool = False

    def __post_init__(self) -> None:
        require_between("growth", self.growth, 1)
        require_count("memory", self.memory)
        require_between("theta", self.theta, 0, 1)

    def _batch_shape(self, size: int, layout: Layout) -> tuple[int, int]:
        rows, groups = super()._batch_shape(size, layout)
        return rows, min(groups, 4)  # only the stopping test reads a variance

    def _rule(self, curvature: jax.Array) -> Rule:
        return Rule(theta=self.theta, gamma=1.0)

    def _first_memory(self, objective: Objective, x: jax.Array) -> Line:
        gradient, direction, step = (jnp.zeros_like(x) for _ in range(3))
        error, pairs = jnp.zeros((), x.dtype), Pairs.empty(self.memory, x)
        size, start = jnp.int32(1), jnp.int32(0)
        return Line(jnp.bool_(False), size, start, gradient, error, direction, step, pairs)

    def _with_sample(self, own: Line, examples: jax.Array, chunks: jax.Array) -> Line:
        return own._replace(batch_size=jnp.maximum(examples, 1))

    def _attempt(
        self, objective: Objective, now: Iterate, key: jax.Array, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        x, value, search, memory = now
        curvature, frame, line = memory.curvature, memory.frame, memory.own
        tried, against = line.searching, (line.gradient, line.gradient_error)
        chunks = shared.affordable(objective, objective.chunks_for(line.batch_size), room)
        start = jnp.where(tried, line.start, shared.window_start(objective, chunks, key))
        point = jnp.where(tried, x + search.alpha * line.direction, x)
        found = frame.estimate(objective, point, shared.window(start, chunks))

        slope, change = line.direction @ line.gradient, found.mean[0] - value
        # A rejection moves α to the minimum of the interpolating parabola, within limits.
        shrink = jnp.clip(jnp.fmin(2 - 2 * change / (search.alpha * slope), 10), 2, 10)
        rule = self._rule(curvature)._replace(shrink=shrink)
        advanced = shared.judged(rule, search, value, slope, change)
        accepted, ended = tried & advanced.accepted, tried & (advanced.accepted | advanced.skipped)

        batch_size = jnp.where(ended, self._grown(objective, line.batch_size), line.batch_size)
        size = objective.examples(chunks).astype(x.dtype)
        first_alpha = size / objective.examples(objective.chunks_for(batch_size))
        advanced = advanced._replace(alpha=jnp.where(ended, first_alpha, advanced.alpha))
        step = jnp.where(accepted, point - x, line.step)
        line = line._replace(searching=~ended, batch_size=batch_size, start=start, step=step)
        # On the whole data set, an accepted trial has already evaluated the next point.
        opens = ~tried | (accepted & objective.is_exact(chunks))
        error = shared.gradient_error(objective, found.mean[1:], frame.variance(found), chunks)
        line = trees.select(opens, _opened(line, found.mean[1:], error, memory), line)
        search = trees.select(tried, advanced, search)
        seen = Iterate(point, found.mean[0], search, memory._replace(own=line))
        return shared.concluded(objective, now, seen, tol, tried, *against, chunks)

    def _grown(self, objective: Objective, size: jax.Array) -> jax.Array:
        # Just under the product, so that round-off does not take 1.1 × 10 up to 12.
        more = jnp.ceil((self.growth - 1) * (1 - 1e-6) * size.astype(float)) + 1
        return jnp.minimum(size + more, min(objective.size, MAX_SAMPLE)).astype(jnp.int32)


def _opened(line: Line, gradient: jax.Array, error: jax.Array, memory: Memory) -> Line:
    """The line from a point with this gradient."""
    solve, curvature = memory.frame.solve, memory.curvature
    pairs = line.pairs.with_pair(line.step, gradient - line.gradient)
    _, change = pairs.latest()
    scale = jnp.where(pairs.added > 0, change @ solve(change), curvature)
    direction = pairs.direction(gradient, lambda vector: solve(vector) / scale)
    descends = shared.is_usable(scale, direction @ gradient)
    return line._replace(
        searching=jnp.bool_(True),
        gradient=gradient,
        gradient_error=error,
        direction=jnp.where(descends, direction, -solve(gradient) / curvature),
        step=jnp.zeros_like(gradient),
        pairs=pairs,
    )
