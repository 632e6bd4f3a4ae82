"""What the six methods that ours is set against have in common."""

from typing import ClassVar

import jax
import jax.numpy as jnp

from sls_jax._core import transition, trees
from sls_jax._core.result import Status
from sls_jax._core.transition import LinesearchState, Rule
from sls_jax._fit.moves import Iterate, Move
from sls_jax._fit.tolerance import Tolerance
from sls_jax._objective import estimates
from sls_jax._objective.estimates import Moments
from sls_jax._objective.mean_loss import Objective, Sample
from sls_jax._objective.sources import Chunk
from sls_jax.methods import _staged

_STREAM_CHUNKS = 2**30  # windows of a stream start anywhere in so many, and still end within int32


class Rival(_staged.Staged):
    _needs_exact_values: ClassVar[bool] = False

    def _rule(self, curvature: jax.Array) -> Rule:
        return Rule(init_alpha=1 / curvature)

    def _in_new_stage(self, search: LinesearchState) -> LinesearchState:
        """Some cannot raise α again, so a step that shrank in other coordinates is forgiven."""
        least = jnp.minimum(1, self._rule(jnp.ones_like(search.alpha)).max_alpha)
        return search._replace(alpha=jnp.maximum(search.alpha, least))

    def _require_suitable(self, finite: bool) -> None:
        if self._needs_exact_values and not finite:
            raise ValueError(
                f"{type(self).__name__} needs exact values of the loss, which a stream cannot "
                "give. Draw a data set from the stream and pass that, or choose another method."
            )

    def _start(self, objective: Objective, x: jax.Array) -> Iterate:
        self._require_suitable(objective.finite)
        return super()._start(objective, x)


def affordable(
    objective: Objective, chunks: jax.Array | int, room: jax.Array, evaluations: int = 1
) -> jax.Array:
    """`chunks`, or none if there is no room to evaluate their examples so many times."""
    return jnp.where(evaluations * objective.examples(chunks) <= room, jnp.int32(chunks), 0)


def nearest_chunks(objective: Objective, examples: int) -> jax.Array:
    if examples >= objective.size:
        return jnp.int32(objective.max_chunks)
    return objective.chunks_for(examples - objective.examples(1) / 2)


def window_start(objective: Objective, chunks: jax.Array, key: jax.Array) -> jax.Array:
    """Where a random stretch of the shuffled order begins: a sample without replacement."""
    last = objective.max_chunks - chunks if objective.finite else _STREAM_CHUNKS
    return jax.random.randint(key, (), 0, last + 1, jnp.int32)


def window(start: jax.Array, chunks: jax.Array) -> Sample:
    return Sample(start, start + chunks)


def mean_loss(objective: Objective, x: jax.Array, sample: Sample) -> jax.Array:
    def measure(chunk: Chunk) -> Moments:
        batch, present = chunk
        total = jnp.sum(jnp.where(present, objective.unpenalised.losses(x, batch), 0))
        return Moments.of_groups(present.sum(dtype=x.dtype)[None], total[None, None])

    return estimates.moments(objective, measure, 1, sample).mean[0] + objective.penalty(x)


def gradient_error(
    objective: Objective, gradient: jax.Array, variance: jax.Array | float, chunks: jax.Array
) -> jax.Array:
    """The mean squared error of a sampled gradient."""
    error = jnp.asarray(variance, gradient.dtype) / objective.examples(chunks)
    # A sample whose gradients all vanish may have missed the examples that matter.
    error = jnp.where(objective.finite & jnp.all(gradient == 0), jnp.inf, error)
    return jnp.where(objective.is_exact(chunks), 0, error)


def concluded(
    objective: Objective,
    now: Iterate,
    seen: Iterate,
    tol: jax.Array,
    tried: jax.Array,
    gradient: jax.Array,
    error: jax.Array,
    chunks: jax.Array,
) -> tuple[Iterate, Move]:
    """The end of a move that has `seen` a point on so many chunks, or on none for want of room.

    If it `tried` a step against `gradient`, `seen.search` holds the verdict. Otherwise it has only
    prepared a trial, by evaluating the point that the run is at.
    """
    decrease = jnp.where(seen.search.accepted, jnp.maximum(now.value - seen.value, 0), 0)
    monitor, status = _staged.observe(now, tol, now.value, gradient, error, decrease)
    # Between points that nearly coincide, the monitor would take noise for a huge curvature.
    least = (gradient @ now.memory.frame.solve(gradient) + error) / now.memory.curvature / 2
    doubtful = (error > 0) & (least > Tolerance.at(tol, now.value, monitor.decrease).gap)
    running = ~tried | (doubtful & (status == Status.CONVERGED.code))
    status = jnp.where(running, Status.RUNNING.code, status)

    size, norm = objective.examples(chunks), jnp.linalg.norm(gradient)
    status = jnp.where(size > 0, status, Status.BUDGET.code)
    x, value = trees.select(seen.search.accepted | ~tried, seen[:2], now[:2])
    memory = seen.memory._replace(monitor=trees.select(tried, monitor, now.memory.monitor))
    move = Move(tried & (size > 0), size, status, norm, size, size)
    return Iterate(x, value, seen.search, memory), move


def is_usable(value: jax.Array, slope: jax.Array) -> jax.Array:
    return jnp.isfinite(value) & jnp.isfinite(slope) & (slope < 0)


def judged(
    rule: Rule, search: LinesearchState, value: jax.Array, slope: jax.Array, change: jax.Array
) -> LinesearchState:
    """The state after Armijo's test of a step from a point with this value."""
    slack = transition.round_off(value)
    success = transition.sufficient_decrease(rule, search, change, slope, slack)
    return transition.advance(rule, search, slope, success, is_usable(value, slope))
