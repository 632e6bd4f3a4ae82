"""The test of a trial: on the sample in hand and then, unless that is exact, on other examples."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sls_jax._core import transition
from sls_jax._core.backend import cond, namespace
from sls_jax._core.transition import LinesearchState
from sls_jax._fit.moves import Iterate
from sls_jax._fit.sketch import Sketch
from sls_jax._objective.chunks import scramble
from sls_jax._objective.mean_loss import Objective
from sls_jax._objective.sources import Chunk
from sls_jax.methods import _newton
from sls_jax.methods._auto.sampling import LEAST_EXAMPLES, Estimate
from sls_jax.methods._auto.setting import Setting, slack

RULE = _newton.RULE._replace(max_alpha=1.0)
KEPT = 0.25  # the share of a decrease that fresh examples must confirm, or the sample grows


class Trial(NamedTuple):
    """A step from x to `point`, as the sample in hand saw it."""

    x: jax.Array
    point: jax.Array
    slope: jax.Array  # along the step divided by α, at x
    end_slope: jax.Array  # and at `point`
    change: jax.Array  # of the loss
    slack: jax.Array  # its round-off
    headroom: jax.Array  # the change that would undo the whole run


class Outcome(NamedTuple):
    success: jax.Array
    change: jax.Array  # of the loss, on the examples that decided
    outgrown: jax.Array  # the sample in hand no longer speaks for the rest
    informative: jax.Array  # the trial's pair describes the curvature near x
    chunks: jax.Array  # of fresh examples, each of which was evaluated twice

    @classmethod
    def none(cls, x: jax.Array) -> "Outcome":
        xp = namespace(x)
        return cls(
            xp.bool_(False), xp.zeros((), x.dtype), xp.bool_(False), xp.bool_(False), xp.int32(0)
        )


def tried(
    setting: Setting,
    now: Iterate,
    direction: jax.Array,
    point: jax.Array,
    found: Sketch,
    room: jax.Array | None,
) -> tuple[Iterate, Outcome]:
    """Let the α/δ rule decide a trial, and learn from it. With no `room`, `found` decides."""
    objective, xp, (x, value, search, memory) = setting.objective, namespace(now.x), now
    sampling, course, face = memory.sampling, memory.course, setting.face(now)
    exact, change = objective.is_exact(sampling.wanted), found.gradient - sampling.estimate.gradient
    gradient, free = (sampling.estimate.gradient, True) if face is None else face[2:]
    # At a saddle there is no slope, so the gain that the certificate saw stands in for one.
    promised = xp.where(course.following, -course.verdict.gain, 0)
    usable = (direction @ gradient < 0) | (promised < 0)
    usable &= ~course.following | (point != x).any()
    direction = direction if face is None else (point - x) / search.alpha
    slope, end_slope = xp.minimum(direction @ gradient, promised), direction @ (gradient + change)

    round_off = xp.where(
        course.following, course.verdict.slack, slack(now, course.trials.idle >= 2)
    )
    highest = xp.where(exact, sampling.origin.value + transition.round_off(value), np.inf)
    made = Trial(x, point, slope, end_slope, found.value - value, round_off, highest - value)
    outcome = _judged(objective, search, made, sampling.wanted, room, setting.accuracy)
    longest = xp.where(course.following, np.inf, RULE.max_alpha).astype(x.dtype)
    rule = RULE._replace(accelerate=~outcome.success, max_alpha=longest)
    search = transition.advance(rule, search, slope, outcome.success, usable)

    decrease = xp.where(search.accepted, -outcome.change, 0)
    step = xp.where(outcome.informative, point - x, 0)
    curvature = course.curvature.with_pair(setting.shape, step, change, search.accepted, free)
    after = course.tried(search, decrease, end_slope / slope, exact)._replace(curvature=curvature)
    search = search._replace(alpha=xp.where(course.following & ~after.following, 1, search.alpha))
    x, value, estimate = cond(
        search.accepted,
        lambda: (point, found.value, Estimate.of(found)),
        lambda: (x, value, sampling.estimate),
    )
    sampling, decrease = sampling._replace(estimate=estimate), memory.decrease + decrease
    memory = memory._replace(sampling=sampling, course=after, decrease=decrease)
    return Iterate(x, value, search, memory), outcome


def _judged(
    objective: Objective,
    search: LinesearchState,
    trial: Trial,
    chunks: jax.Array,
    room: jax.Array | None,
    accuracy: float,
) -> Outcome:
    """`chunks` are in hand. The test's standard error is at most `accuracy` times δ²."""
    xp, (x, point, slope, end_slope, change, slack, headroom) = namespace(trial.x), trial
    passed = (slope < 0) & ~(change > headroom)
    change = _newton.measured_change(change, search.alpha * (slope + end_slope) / 2, slack)
    passed &= transition.sufficient_decrease(RULE, search, change, slope)
    # On a parabola the factor is 2. Far above it, the trial has hit a wall such as exp's.
    gentle = search.alpha * (end_slope - slope) <= 3 * (change - search.alpha * slope)
    in_hand = Outcome(passed, change, xp.bool_(False), passed | gentle, xp.int32(0))
    if room is None:
        return in_hand
    rest = objective.max_chunks - chunks

    def on_fresh_examples() -> Outcome:
        most = xp.minimum(-(-chunks // 2), rest)  # so the test costs no more than the trial
        shuffle = scramble(search.num_trials.astype(np.uint32), objective.source.seed) >> 1
        first = chunks + shuffle.astype(np.int32) % (rest - most + 1)
        most = xp.minimum(most, room // (2 * objective.examples(1)))
        least = xp.minimum(most, -(-LEAST_EXAMPLES // objective.examples(1)))
        # δ² can lag far above the decrease, and noise alone must not make the sample grow.
        by_delta = accuracy * transition.delta_squared_for(RULE, search, slope)
        errors = xp.array([by_delta, xp.minimum(by_delta, -change / 2)]) + slack
        penalty = 0 * change
        if objective.constraints is not None:
            penalty = objective.constraints.penalty(point) - objective.constraints.penalty(x)
        agreed = KEPT * change + slack
        limits = xp.array([first, first + least, first + most], np.int32)
        numbers = xp.array([-change, agreed - penalty, *errors], x.dtype)
        fresh, precise, stop = objective.call(paired_change, xp.stack([x, point]), limits, numbers)
        fresh = fresh + penalty
        confirmed = transition.sufficient_decrease(RULE, search, fresh, slope, slack)
        return Outcome(confirmed, fresh, ~((fresh <= agreed) & precise), passed, stop - first)

    return cond(passed & (rest > 0), on_fresh_examples, lambda: in_hand)


def paired_change(
    objective: Objective, points: jax.Array, limits: jax.Array, numbers: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Estimate f(points[1]) − f(points[0]) chunk by chunk, until the standard error is small.

    `limits` are the first chunk, and the earliest and latest end. `numbers` are a unit near the
    change, which keeps squares in range, a threshold, and the errors allowed below and above it.
    Returns the estimate, whether it became that accurate, and where it stopped.
    """
    unit, threshold, below, above = numbers
    penalty = jnp.diff(jax.vmap(objective.penalty)(points))[0]

    def measure(chunk: Chunk) -> jax.Array:
        batch, present = chunk
        before, after = jax.vmap(objective.unpenalised.losses, (0, None))(points, batch)
        change = jnp.where(present, (after - before) / unit, 0)
        return jnp.stack([present.astype(unit.dtype), change, change**2]) @ jnp.ones_like(change)

    def rough(sums: jax.Array) -> jax.Array:
        count, mean = sums[0], sums[1] / sums[0]
        error = jnp.where(unit * mean + penalty <= threshold, below, above)
        return sums[2] / count - mean**2 > (count - 1) * (error / unit) ** 2

    def unfinished(carry: tuple[jax.Array, jax.Array]) -> jax.Array:
        index, sums = carry
        return (index < limits[2]) & ((index < limits[1]) | rough(sums))

    def extend(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        index, sums = carry
        return index + 1, sums + objective.total(objective.on_chunk(measure, index))

    stop, sums = lax.while_loop(unfinished, extend, (limits[0], jnp.zeros(3, unit.dtype)))
    return unit * sums[1] / sums[0] + penalty, ~rough(sums), stop
