"""Micro-batches, accumulated until the estimates are as accurate as α and δ demand.

A round stays at one point. It gathers gradients until their mean may choose a direction, and then
tests that direction on the batches that follow. A failed trial keeps what was gathered.
"""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sls_jax._core import transition, trees
from sls_jax._core.transition import LinesearchState, Rule
from sls_jax._core.types import PyTree, Scalar
from sls_jax._training import batch_trial, gradients, options
from sls_jax._training.trial_inputs import trained_part, trial_inputs

_GROW, _SHRINK = 1.02, 1.1  # gentle, because the batch is proportional to α/δ²
_LONG_STREAK = 48  # passes in a row, which chance gives once in thousands of rounds
_SIGNAL = 25.0  # times δ² and the noise: a predicted decrease that shows the problem has changed
_NOISE_SHARE = 0.5  # of δ², that gradient noise may add to the predicted decrease
_SECOND_MOMENT = 0.999  # Adam's: the preconditioner must change little within a round
_NOISE_MEMORY = 0.9  # about ten batches, a few rounds at the start
# The gain is 1 / (1 − momentum). It grows with the steps as in Nesterov's method, and with the
# batch because it multiplies noise too. Without the limit it would ring for a whole short run.
_MOST_GAIN, _GAIN_PER_BATCH, _STEPS_PER_GAIN = 30.0, 3.0, 3.0


class Evidence(NamedTuple):
    """About the open trial. Curvature is the change beyond the linear part, over α·|slope|."""

    is_open: jax.Array
    slope: jax.Array
    own_curvature: jax.Array  # on the last batch that chose the direction
    num_fresh: jax.Array
    curvature_sum: jax.Array
    curvature_squares: jax.Array


class AccumulatingLinesearchState(NamedTuple):
    """The state of `accumulating_linesearch`. Users save this, so its fields never change.

    Attributes:
        batches_wanted: How many batches like the recent ones the next direction needs.
        batches_gathered: How many are in `mean_gradient`. Zero just after a step.
        num_steps: Steps that moved the parameters.
        linesearch: α, δ and the outcome of the latest trial.
        evidence: What the batches have said of the open trial.
        ascent: The direction of that trial, negated.
        mean_gradient: The mean gradient at the current parameters, over `gradient_unit`.
        gradient_noise: The variance of one batch's gradient, in the preconditioner's norm.
        gradient_unit: The mean absolute entry of the first gradient.
        preconditioner: The state of the preconditioner.
        momentum: The trace of the steps.
    """

    batches_wanted: jax.Array
    batches_gathered: jax.Array
    num_steps: jax.Array
    linesearch: LinesearchState
    evidence: Evidence
    ascent: PyTree
    mean_gradient: PyTree
    gradient_noise: jax.Array
    gradient_unit: jax.Array
    preconditioner: optax.OptState
    momentum: optax.OptState


def accumulating_linesearch(
    preconditioner: optax.GradientTransformation | None = None,
    *,
    max_batches: int = 1_000_000,
    init_alpha: Scalar = 1e-4,
    max_alpha: Scalar = math.inf,
    axis_name: Hashable | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Accumulate batches until α and δ are satisfied, so that the last iterate converges.

    Call `update` once for each batch, with gradients and the keywords `value`, `grad` and
    `value_fn`. Like `optax.MultiSteps`, it emits zeros until it steps. It gathers gradients until
    their noise accounts for at most δ²/2 of the predicted decrease, and then tests their direction
    on further batches until the standard error is at most (1 − θ)δ². δ falls when steps predict
    little, so the effective batch grows by itself and no schedule is needed.

    `optax.tree.get(opt_state, "batches_wanted")` is the size that it wants, in batches like the
    recent ones. The step adds momentum to the one that was tested, so the convergence theorem does
    not cover it. A batch that is not finite is counted as a skip and otherwise ignored.

    Args:
        preconditioner: Turns a gradient into an ascent direction, linearly and with no momentum, as
            `optax.scale_by_rms` does. Its state advances on every batch. By default Adam's.
        max_batches: The largest `batches_wanted`.
        init_alpha: Where the search for α begins.
        max_alpha: The largest α.
        axis_name: The `pmap` or `shard_map` axis over which to average values and slopes, so that
            all replicas take the same decision. Average the gradients yourself, as for Adam.

    Examples:
        >>> import jax, jax.numpy as jnp, sls_jax as sls
        >>> opt, params = sls.accumulating_linesearch(), jnp.zeros(2)
        >>> step = sls.make_step(lambda mean, x: jnp.mean((x - mean) ** 2), opt)
        >>> state = opt.init(params)
        >>> for x in 3 + jax.random.normal(jax.random.key(0), (3000, 8, 2)):
        ...     params, state, _ = step(params, state, x)
        >>> print(abs(params - 3).max() < 0.2, state.batches_wanted > 10)
        True True
    """
    options.require_count("max_batches", max_batches)
    rule = options.checked_rule(init_alpha, max_alpha, theta=batch_trial.THETA)
    precondition = preconditioner or gradients.rms_preconditioner(_SECOND_MOMENT)
    mean = batch_trial.replica_mean(axis_name)

    def init(params: PyTree) -> AccumulatingLinesearchState:
        wide, dtype = gradients.widened(params), trees.scalar_dtype(params)
        return AccumulatingLinesearchState(
            batches_wanted=jnp.ones((), jnp.int32),
            batches_gathered=jnp.zeros((), jnp.int32),
            num_steps=jnp.zeros((), jnp.int32),
            linesearch=transition.initial_state(rule, dtype),
            evidence=_no_evidence(dtype),
            ascent=optax.tree.zeros_like(wide),
            mean_gradient=optax.tree.zeros_like(wide),
            gradient_noise=jnp.zeros((), dtype),
            gradient_unit=jnp.zeros((), dtype),
            preconditioner=precondition.init(wide),
            momentum=optax.trace(0.0).init(wide),
        )

    def update(
        updates: PyTree, state: AccumulatingLinesearchState, params: PyTree = None, **keywords: Any
    ) -> tuple[PyTree, AccumulatingLinesearchState]:
        value, grad, value_fn = trial_inputs(params, keywords)
        updates, params, grad, value_fn = trained_part(
            state.ascent, updates, params, grad, value_fn
        )
        state = state._replace(linesearch=options.within_cap(rule, state.linesearch))
        gradient, wide = gradients.widened(updates), gradients.widened(params)
        value, magnitude = mean(value), mean(gradients.mean_magnitude(gradient))
        gradient, unit = gradients.unitless(gradient, magnitude, state.gradient_unit)
        own_ascent, second_moment = precondition.update(gradient, state.preconditioner, wide)
        own_square = mean(trees.inner(own_ascent, grad))
        finite = jnp.isfinite(value) & jnp.isfinite(magnitude) & jnp.isfinite(own_square)

        gathered = state.batches_gathered + 1
        share = 1 / gathered.astype(jnp.float32)
        mean_gradient = optax.incremental_update(gradient, state.mean_gradient, share)
        mean_ascent, _ = precondition.update(mean_gradient, second_moment, wide)

        search, fresh = state.linesearch, state.evidence.is_open
        # In the units of `grad`, which differ from those of `updates` after clipping.
        to_loss = own_square / mean(trees.inner(own_ascent, gradient))
        to_loss = jnp.where(jnp.isfinite(to_loss), to_loss, unit)
        mean_square = to_loss * mean(trees.inner(mean_ascent, mean_gradient))
        doubt = share * jnp.maximum(state.gradient_noise, own_square)
        evident = mean_square > _SIGNAL * jnp.maximum(search.delta_squared / search.alpha, doubt)
        opening = ~fresh & ((gathered >= state.batches_wanted) | evident)
        ascent = trees.select(opening, mean_ascent, state.ascent)

        def weigh() -> tuple[Evidence, jax.Array]:
            point = batch_trial.stepped(params, search.alpha, ascent)
            after, linear = batch_trial.evaluated(params, point, grad, value_fn, mean)
            rest = batch_trial.excess(value, after - trees.widen(value), linear)
            # If rounding has undone the step, any change is round-off, and must not shrink α more.
            rest = ((linear != 0) * rest).astype(search.alpha.dtype)
            variance = own_square - mean(trees.inner(ascent, grad))
            noise = optax.incremental_update(variance, state.gradient_noise, 1 - _NOISE_MEMORY)
            evidence = _with_batch(state.evidence, -mean_square, rest / search.alpha)
            return evidence, jnp.where(fresh, noise, state.gradient_noise)

        evidence, noise = trees.when(opening | fresh, weigh, (state.evidence, state.gradient_noise))
        advanced = state._replace(
            batches_gathered=gathered,
            evidence=evidence,
            ascent=ascent,
            mean_gradient=mean_gradient,
            gradient_noise=noise,
            gradient_unit=unit,
            preconditioner=second_moment,
        )
        advanced, passed = _decide(rule, advanced, max_batches)
        step, advanced = _step(advanced, search.alpha, mean_ascent, passed)
        skipped = transition.advance(rule, search, jnp.zeros_like(unit), False, usable=False)
        state = trees.select(finite, advanced, state._replace(linesearch=skipped))
        return gradients.applicable(step, params, finite & passed), state

    return optax.GradientTransformationExtraArgs(init, update)


def _no_evidence(dtype: jnp.dtype) -> Evidence:
    kinds = bool, dtype, dtype, jnp.int32, dtype, dtype
    return Evidence(*(jnp.zeros((), kind) for kind in kinds))


def _with_batch(evidence: Evidence, slope: jax.Array, rest: jax.Array) -> Evidence:
    """Add a batch whose loss changed by α·`rest` beyond its linear part, or open a trial on it."""
    slope = jnp.where(evidence.is_open, evidence.slope, slope)
    curvature = rest / -slope
    opened = evidence._replace(is_open=jnp.ones((), bool), slope=slope, own_curvature=curvature)
    extended = evidence._replace(
        num_fresh=evidence.num_fresh + 1,
        curvature_sum=evidence.curvature_sum + curvature,
        curvature_squares=evidence.curvature_squares + curvature**2,
    )
    return trees.select(evidence.is_open, extended, opened)


def _decide(
    rule: Rule, state: AccumulatingLinesearchState, max_batches: int
) -> tuple[AccumulatingLinesearchState, jax.Array]:
    """Close the trial if its evidence is enough for δ. Also returns whether it passed."""
    search, evidence, wanted = state.linesearch, state.evidence, state.batches_wanted
    count = jnp.maximum(evidence.num_fresh, 2).astype(search.alpha.dtype)
    curvature = evidence.curvature_sum / count
    squared_error = (evidence.curvature_squares / count - curvature**2) / (count - 1)
    predicted = -search.alpha * evidence.slope
    # δ² climbs by only γ a round, so it jumps when the problem has changed.
    changed = predicted > _SIGNAL * search.delta_squared
    awake = jnp.where(changed, jnp.minimum(predicted, transition.CEILING), search.delta_squared)
    vague = squared_error > ((1 - rule.theta) * awake / predicted) ** 2
    decided = (evidence.num_fresh >= 2) & ~(vague & (evidence.num_fresh < wanted))

    # A fresh batch's own slope is a control variate, which leaves its curvature. Where the loss
    # turns linear that says nothing, so the batch that chose the direction must agree.
    change = predicted * (jnp.maximum(curvature, evidence.own_curvature) - 1)
    passed = transition.sufficient_decrease(rule, search, change, evidence.slope)
    # α moves by factors of two until it has found its scale. After that only failures accelerate,
    # because a burst of growth can wreck a network for good.
    coarse = batch_trial.searching(search)
    rule = rule._replace(
        gamma=jnp.where(coarse | (search.streak >= _LONG_STREAK), 2.0, _GROW),
        shrink=jnp.where(coarse, 2.0, _SHRINK),
        accelerate=~coarse & (search.streak < 0),
    )
    usable = decided & jnp.isfinite(evidence.slope) & (evidence.slope < 0)
    woken = search._replace(delta_squared=awake)
    after = transition.advance(rule, woken, evidence.slope, passed, usable)

    # Below this, one batch is enough. δ² must not wander far above, or the batch would grow late.
    one_batch = after.alpha * jnp.maximum(state.gradient_noise, 0) / _NOISE_SHARE
    ceiling = jnp.clip(jnp.maximum(one_batch, predicted), transition.FLOOR, transition.CEILING)
    reset = coarse | (after.delta_squared > ceiling)
    after = after._replace(
        delta_squared=jnp.where(reset & ~after.skipped, ceiling, after.delta_squared)
    )
    demand = jnp.ceil(jnp.nan_to_num(one_batch / after.delta_squared))
    demand = jnp.clip(demand, 1, jnp.minimum(2.0 * wanted, max_batches)).astype(jnp.int32)
    search, evidence, wanted = trees.select(
        decided, (after, _no_evidence(search.alpha.dtype), demand), (search, evidence, wanted)
    )
    state = state._replace(linesearch=search, evidence=evidence, batches_wanted=wanted)
    return state, decided & after.accepted


def _step(
    state: AccumulatingLinesearchState, alpha: jax.Array, ascent: PyTree, passed: jax.Array
) -> tuple[PyTree, AccumulatingLinesearchState]:
    """Nesterov's step. Its momentum, which multiplies noise too, grows only with the batch."""
    gain = jnp.minimum(1 + state.num_steps / _STEPS_PER_GAIN, _MOST_GAIN)
    gain = jnp.minimum(gain, _GAIN_PER_BATCH * state.batches_gathered).astype(jnp.float32)
    plain = jax.tree.map(lambda leaf: -alpha.astype(leaf.dtype) * leaf, ascent)
    step, momentum = optax.trace(1 - 1 / gain, nesterov=True).update(plain, state.momentum)
    return step, state._replace(
        batches_gathered=jnp.where(passed, 0, state.batches_gathered),
        num_steps=state.num_steps + passed,
        momentum=trees.select(passed, momentum, state.momentum),
    )
