"""Preconditioned L-BFGS on a growing sample. It comes near a minimum, and never claims one.

L-BFGS is Nocedal and Wright, Numerical Optimization (2nd edition), Algorithm 7.5, with one trial
for each direction, which the α/δ rule decides. Each move is one sweep:

| Move       | Point     | Examples                                             |
| full pass  | the start | all, once                                            |
| growth     | x         | those by which the sample grows                      |
| trial      | x + αd    | the sample in hand, and then fresh ones for the test |
"""

from typing import Any, NamedTuple

import jax

from sls_jax._core import transition
from sls_jax._core.backend import cond, namespace, norm, select
from sls_jax._core.result import Status
from sls_jax._core.transition import Rule
from sls_jax._fit import fresh_test, newton, sketch
from sls_jax._fit.fresh_test import KEPT, Test
from sls_jax._fit.moves import Iterate, Move
from sls_jax._fit.preconditioner import Shape
from sls_jax._fit.quasi_newton import Curvature
from sls_jax._fit.sampling import Estimate, Origin, Sampling, next_size
from sls_jax._fit.sketch import Sketch
from sls_jax._fit.stall import StallCounter
from sls_jax._fit.tolerance import Tolerance
from sls_jax._objective.constraints import ActiveSet
from sls_jax._objective.mean_loss import Objective

RULE = Rule(max_alpha=1.0, theta=newton.RULE.theta)
PATIENCE = 12  # trials with no progress, after which a sample is given up
_CAUTION = 4  # a quasi-Newton model underestimates f − f*, for it has not seen every direction
_MAX_CANCELLATION = 1e3  # more slack than this would let the loss rise visibly


class Options(NamedTuple):
    shape: Shape
    pairs: int
    accuracy: float  # the test's standard error, in units of δ²


class Approach(NamedTuple):
    sampling: Sampling
    curvature: Curvature
    direction: jax.Array
    stall: StallCounter
    decrease: jax.Array  # of the loss, over the run
    near: jax.Array  # whether the model sees nothing left on all rows, or has stopped paying
    exact_trials: jax.Array  # on all rows, since Newton's method last had a turn


def start(x: jax.Array, chunks: jax.Array, options: Options) -> Iterate:
    """The first sample will have so many `chunks`."""
    xp = namespace(x)
    memory = Approach(
        sampling=Sampling.start(x, chunks),
        curvature=Curvature.empty(options.shape, options.pairs, x),
        direction=xp.zeros_like(x),
        stall=StallCounter.start(x),
        decrease=xp.zeros((), x.dtype),
        near=xp.bool_(False),
        exact_trials=xp.int32(0),
    )
    return Iterate.start(x, transition.initial_state(RULE, x.dtype, xp), memory)


def resumed(memory: Approach, decrease: jax.Array) -> Approach:
    """For another point, at which the next move reads the sample again."""
    none = 0 * memory.exact_trials
    sampling = memory.sampling._replace(chunks=none)
    return memory._replace(sampling=sampling, decrease=decrease, near=none > 0, exact_trials=none)


def move(
    objective: Objective, now: Iterate, budget: jax.Array, tol: jax.Array, options: Options
) -> tuple[Iterate, Move]:
    """All three kinds share one sweep, so that a trace compiles the loss once for them."""
    xp, sampling = namespace(now.x), now.memory.sampling.within_budget(objective, budget)
    now = now._replace(memory=now.memory._replace(sampling=sampling))
    full_pass = sampling.wants_full_pass(objective, budget)
    sample = sampling.next_sample(objective, full_pass)
    cost = objective.examples(sample.stop) - objective.examples(sample.start)
    trying = ~full_pass & (sampling.wanted == sampling.chunks)
    tested = trying & ~objective.is_exact(sample.stop)

    def swept() -> tuple[Iterate, Move]:
        active = _active_set(objective, now)
        point = now.x + now.search.alpha * now.memory.direction
        point = point if active is None else active.project(point)
        point = select(trying, point, select(full_pass, sampling.origin.x, now.x))
        found = sketch.penalised(objective, point, sample, options.shape.rows)
        untested = Test(xp.zeros_like(now.value), xp.bool_(False), xp.int32(0))
        after, test = cond(
            trying,
            lambda: _tried(objective, now, point, found, budget - cost, options),
            lambda: (_sampled(objective, now, point, found, full_pass), untested),
        )
        there, finite = (after.x == point).all(), xp.isfinite(after.value)
        after = _planned(
            objective, after, found, there & finite, trying, test.outgrown, tol, options
        )

        size, fresh = objective.examples(sampling.wanted), objective.examples(test.chunks)
        status = Status.first((Status.NOT_FINITE, there & ~finite))
        slope = norm(sampling.estimate.gradient if active is None else active.gradient)
        test_size = select(objective.is_exact(sampling.wanted), size, fresh)
        return after, Move(trying, cost + 2 * fresh, status, slope, size, test_size)

    least = cost + tested * 2 * objective.examples(1)
    return cond(least <= budget, swept, lambda: (now, Move.over_budget(now)))


def _active_set(objective: Objective, now: Iterate) -> ActiveSet | None:
    constraints, gradient = objective.constraints, now.memory.sampling.estimate.gradient
    return None if constraints is None else constraints.active_set(now.x, gradient)


def _slack(now: Iterate, halted: Any = False) -> jax.Array:
    """The round-off of the loss, from the size of the terms that it may be the difference of."""
    xp, (x, value, _, memory) = namespace(now.x), now
    spread = memory.curvature.preconditioner.spread
    by_parameters = norm(x * spread) / xp.sqrt(memory.sampling.estimate.examples)
    # They may also be as large as the first loss. Suspect that only once progress halts, for it
    # lets the slopes decide more of the trials.
    cancelled = xp.where(halted, xp.minimum(memory.decrease, _MAX_CANCELLATION * abs(value)), 0)
    return transition.round_off(abs(value) + by_parameters + cancelled)


def _tried(
    objective: Objective,
    now: Iterate,
    point: jax.Array,
    found: Sketch,
    budget: jax.Array,
    options: Options,
) -> tuple[Iterate, Test]:
    """Let the α/δ rule decide a trial, and learn from it."""
    xp, (x, value, search, memory) = namespace(now.x), now
    sampling, active, d = memory.sampling, _active_set(objective, now), memory.direction
    exact, g = objective.is_exact(sampling.wanted), sampling.estimate.gradient
    y = found.gradient - g
    g, free = (g, True) if active is None else (active.gradient, active.free)
    usable = d @ g < 0
    d = d if active is None else (point - x) / search.alpha
    slope, bend = d @ g, d @ y

    slack = _slack(now, memory.stall.idle >= 2)
    above_start = exact & (found.value > sampling.origin.value + transition.round_off(value))
    change = newton.measured_change(found.value - value, search.alpha * (slope + bend / 2), slack)
    passed = (
        (slope < 0) & ~above_start & transition.sufficient_decrease(RULE, search, change, slope)
    )

    def on_fresh_examples() -> tuple[Test, jax.Array]:
        error = options.accuracy * transition.delta_squared_for(RULE, search, slope)
        ends, trials = xp.stack([x, point]), search.num_trials
        test = fresh_test.on_fresh_examples(
            objective, ends, change, slack, error, sampling.wanted, trials, budget
        )
        return test, transition.sufficient_decrease(RULE, search, test.change, slope, slack)

    in_hand = Test(change, xp.bool_(False), xp.int32(0)), passed
    test, success = cond(passed & ~exact, on_fresh_examples, lambda: in_hand)
    # On a parabola the factor is 2. Far above it, the trial has hit a wall such as exp's.
    gentle = search.alpha * bend <= 3 * (change - search.alpha * slope)
    s = xp.where(passed | gentle, point - x, 0)

    search = transition.advance(RULE._replace(accelerate=~success), search, slope, success, usable)
    there = point, found.value, Estimate.of(found)
    x, value, estimate = cond(search.accepted, lambda: there, lambda: (x, value, sampling.estimate))
    memory = memory._replace(
        sampling=sampling._replace(estimate=estimate),
        curvature=memory.curvature.with_pair(options.shape, s, y, search.accepted, free),
        decrease=memory.decrease - xp.where(search.accepted, test.change, 0),
        exact_trials=memory.exact_trials + exact,
    )
    return Iterate(x, value, search, memory), test


def _sampled(
    objective: Objective, now: Iterate, point: jax.Array, found: Sketch, full_pass: jax.Array
) -> Iterate:
    """Take in the full pass, or the examples by which the sample grows."""
    xp, (x, value, search, memory), sampling = namespace(now.x), now, now.memory.sampling
    origin, whole = sampling.origin, full_pass | objective.is_exact(sampling.wanted)
    grown = sampling.grown(value, found)
    seen, at_origin = select(full_pass, found.value, grown[0]), (point == origin.x).all()
    origin = select(at_origin & (whole | ~origin.exact), Origin(origin.x, seen, whole), origin)
    # A run that began with too small a budget makes its full pass once it is given more.
    belated = full_pass & (sampling.chunks > 0)
    x, value, estimate = select(belated, (x, value, sampling.estimate), (point, grown[0], grown[1]))
    # Rejections before say nothing about the length of a direction from other examples.
    search = search._replace(alpha=xp.ones_like(search.alpha))
    chunks = select(full_pass, sampling.chunks, sampling.wanted)
    memory = memory._replace(sampling=Sampling(chunks, sampling.wanted, origin, estimate))

    def back_at_origin() -> Iterate:
        """What was learned on the way would mislead."""
        forgetful = memory._replace(curvature=memory.curvature.forgetting())
        return Iterate(origin.x, origin.value, search, resumed(forgetful, 0 * memory.decrease))

    worse = origin.exact & (value > origin.value + transition.round_off(value))
    lost = ~at_origin & (~xp.isfinite(value) | worse)
    return cond(lost, back_at_origin, lambda: Iterate(x, value, search, memory))


def _planned(
    objective: Objective,
    now: Iterate,
    found: Sketch,
    current: jax.Array,
    trying: jax.Array,
    outgrown: jax.Array,
    tol: jax.Array,
    options: Options,
) -> Iterate:
    """The next direction, and whether the sample must grow. `current` says if `found` is of x."""
    xp, (x, value, _, memory), shape = namespace(now.x), now, options.shape
    sampling, active = memory.sampling, _active_set(objective, now)
    curvature = memory.curvature.with_sketch(shape, found, current, ~trying, active is None)
    curvature, direction, gap = curvature.plan(shape, x, value, sampling.estimate.gradient, active)
    stall = memory.stall.after(value, _slack(now), gap.remaining, ~trying)

    allowed = Tolerance.at(tol, value, memory.decrease, sampling.estimate.value_spread).gap
    if active is not None:
        # Newton's method is dear while entries still come and go.
        steady = (~active.free | (active.inside(x) & active.inside(x + direction))).all()
        allowed = xp.where(steady, allowed, xp.minimum(allowed, transition.round_off(value)))
    settled = (_CAUTION * gap.remaining <= allowed) | (stall.idle >= PATIENCE)
    exact = objective.is_exact(sampling.chunks)
    noisy = gap.remaining <= KEPT * sampling.noise(objective) * gap.sampling_error
    grow = trying & ~exact & (outgrown | settled | noisy)
    wanted = cond(grow, lambda: next_size(objective, sampling.wanted), lambda: sampling.wanted)
    memory = memory._replace(
        sampling=sampling._replace(wanted=wanted),
        curvature=curvature,
        direction=direction,
        stall=stall,
        near=settled & exact,
    )
    return now._replace(memory=memory)
