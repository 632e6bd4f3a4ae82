"""What the six methods that ours is set against have in common."""

import abc
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sls_jax._core import transition, trees
from sls_jax._core.checks import require_between
from sls_jax._core.result import Status
from sls_jax._core.transition import Rule
from sls_jax._objective import estimates
from sls_jax._objective.estimates import Moments
from sls_jax._objective.mean_loss import Objective, Sample
from sls_jax._objective.sources import Chunk
from sls_jax.methods._base import Iterate, Method, Move
from sls_jax.methods._published import measure_curvature
from sls_jax.methods._stopping import Monitor, tolerated_gap

_STREAM_CHUNKS = 2**30  # windows of a stream start anywhere in so many


class Memory(NamedTuple):
    curvature: jax.Array  # zero until it is measured
    monitor: Monitor
    own: Any


class Rival(Method):
    """Measures the curvature L first, so that no method is handed a worse scale than another."""

    _needs_exact_values: ClassVar[bool] = False

    def _rule(self, curvature: jax.Array) -> Rule:
        return Rule(init_alpha=1 / curvature)

    def _first_memory(self, objective: Objective, x: jax.Array) -> Any:
        return ()

    @abc.abstractmethod
    def _attempt(
        self, objective: Objective, now: Iterate, key: jax.Array, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        """As `_move`, but the iterate is discarded if the status is `Status.BUDGET`."""

    def _require_suitable(self, finite: bool) -> None:
        if self._needs_exact_values and not finite:
            raise ValueError(
                f"{type(self).__name__} needs exact values of the loss, which a stream cannot "
                "give. Draw a data set from the stream and pass that, or choose another method."
            )

    def _start(self, objective: Objective, x: jax.Array) -> Iterate:
        self._require_suitable(objective.finite)
        memory = Memory(jnp.zeros((), x.dtype), Monitor.start(x), self._first_memory(objective, x))
        return Iterate.start(x, transition.initial_state(Rule(), x.dtype), memory)

    def _move(
        self, objective: Objective, now: Iterate, key: jax.Array, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        def calibrate() -> tuple[Iterate, Move]:
            value, curvature, cost = measure_curvature(objective, now.x, key, room)
            search = transition.initial_state(self._rule(curvature), now.x.dtype)
            calibrated = Iterate(now.x, value, search, now.memory._replace(curvature=curvature))
            return calibrated, account(False, cost, Status.RUNNING.code, jnp.zeros_like(now.x), 0)

        after, move = lax.cond(
            now.memory.curvature == 0,
            calibrate,
            lambda: self._attempt(objective, now, key, room, tol),
        )
        return trees.select(move.status == Status.BUDGET.code, now, after), move


def account(tried: Any, cost: Any, status: Any, gradient: jax.Array, size: Any) -> Move:
    """The account of a move on samples of one size. If it cost nothing, it did not fit."""
    status = jnp.where(cost > 0, jnp.int32(status), Status.BUDGET.code)
    norm, size = jnp.linalg.norm(gradient), jnp.int32(size)
    return Move(tried & (cost > 0), jnp.int32(cost), status, norm, size, size)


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
        total = jnp.sum(jnp.where(present, objective.losses(x, batch), 0))
        return Moments.of_groups(present.sum(dtype=x.dtype)[None], total[None, None])

    return estimates.moments(objective, measure, 1, sample).mean[0]


def gradient_error(
    objective: Objective, gradient: jax.Array, variance: jax.Array | float, chunks: jax.Array
) -> jax.Array:
    """The mean squared error of a sampled gradient."""
    error = jnp.asarray(variance, gradient.dtype) / objective.examples(chunks)
    # A sample whose gradients all vanish may have missed the examples that matter.
    error = jnp.where(objective.finite & jnp.all(gradient == 0), jnp.inf, error)
    return jnp.where(objective.is_exact(chunks), 0, error)


def observe_if(
    tried: jax.Array,
    now: Iterate,
    tol: jax.Array,
    gradient: jax.Array,
    error: jax.Array,
    decrease: jax.Array,
) -> tuple[Monitor, jax.Array]:
    """`Monitor.observe`, for a move that may only have prepared a trial."""
    before = now.memory.monitor
    after, status = before.observe(tol, now.x, now.value, gradient, error, decrease)
    # Between points that nearly coincide, the monitor would take noise for a huge curvature.
    least = (gradient @ gradient + error) / now.memory.curvature / 2
    doubtful = (error > 0) & (least > tolerated_gap(tol, now.value, after.decrease))
    running = ~tried | (doubtful & (status == Status.CONVERGED.code))
    return trees.select(tried, after, before), jnp.where(running, Status.RUNNING.code, status)


def is_usable(value: jax.Array, slope: jax.Array) -> jax.Array:
    return jnp.isfinite(value) & jnp.isfinite(slope) & (slope < 0)


def require_positive(method: Method, *names: str) -> None:
    for name in names:
        if getattr(method, name) is not None:
            require_between(name, getattr(method, name), 0)


def capped_rule(method: Any, curvature: jax.Array) -> Rule:
    """The steps of `PaquetteScheinberg`, for the methods that differ from it only in sampling."""
    first = 1 / curvature if method.init_alpha is None else method.init_alpha
    largest = 16 / curvature if method.max_alpha is None else method.max_alpha
    return Rule(first, largest, None, method.theta, method.gamma)
