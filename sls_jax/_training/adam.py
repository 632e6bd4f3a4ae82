"""Adam and SOAP with no learning rate: trials measure the rate, and momentum takes the step."""

import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sls_jax._core import transition, trees
from sls_jax._core.transition import LinesearchState
from sls_jax._core.types import PyTree, Scalar
from sls_jax._training import averaging, batch_trial, bounds, gradients, options, progress, rates
from sls_jax._training.progress import ProgressState
from sls_jax._training.soap import scale_by_soap
from sls_jax._training.trial_inputs import trained_part, trial_inputs

_B2 = 0.99  # a memory short enough to follow α
_SOAP_SCALE = 0.75  # on most jobs, SOAP's best rate lies below the measured one
_LEAST_TRIALS = 32  # in a run of any age, so they are closer at the start

_EARLIER_RELEASE = (
    "An earlier release saved this state. Pass it once through "
    "sls.upgraded(opt_state, opt.init(params)), and go on with the result."
)


class AdamLinesearchState(NamedTuple):
    """The state of `adam_linesearch` or `soap_linesearch`. Users save it: see `upgraded`.

    Attributes:
        preconditioner: The state of the preconditioner.
        momentum: The trace of preconditioned gradients.
        average: The running average of the parameters.
        linesearch: α, δ and the outcome of the latest trial.
        num_steps: Calls of `update` so far.
        gradient_unit: The mean absolute entry of the first gradient.
        pace: The rate of each leaf, and what it is derived from.
        progress: What the trials have measured.
    """

    preconditioner: optax.OptState
    momentum: optax.OptState
    average: averaging.AverageState
    linesearch: LinesearchState
    num_steps: jax.Array
    gradient_unit: jax.Array
    pace: rates.PaceState
    progress: ProgressState = None  # type: ignore[assignment]  # earlier pickles end before it


def adam_linesearch(
    total_steps: int | None = None,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = _B2,
    weight_decay: options.Scheduled = 0.0,
    mask: PyTree | Callable[[PyTree], PyTree] | None = None,
    rate_scale: PyTree = 1.0,
    preconditioner: optax.GradientTransformation | None = None,
    init_alpha: Scalar = 1e-4,
    max_alpha: Scalar = math.inf,
    trial_every: int = 16,
    axis_name: Hashable | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Train a neural network on ordinary batches, with no learning rate.

    The parameters move along Adam's momentum, with warm-up and decay. An Armijo trial keeps α near
    the step that one batch supports. The rate is a multiple of α: the larger, the further the
    progress of the parameters' running average exceeds the noise around it. The path of the
    parameters gives it a floor and a ceiling, which hold where trials mislead. A trial does not
    veto the step, so the convergence theorem does not cover this optimizer.

    `update` takes gradients and the keywords `value`, `grad` and `value_fn`. A batch whose value or
    gradient is not finite gives a zero update and leaves the moments as they were. Put clipping and
    `optax.freeze` before it in a chain.

    Args:
        total_steps: How often `update` will be called. If given, the step warms up and then decays
            linearly. If not, stop when you like and evaluate `eval_params(opt_state, params)`.
        b1: The decay of the momentum. Zero turns it off.
        b2: The decay of the second moment. A `preconditioner` of your own takes its place.
        weight_decay: Decoupled weight decay, multiplied by the rate as in `optax.adamw`. Frozen
            arrays, whose gradient has always been zero, do not decay.
        mask: Which leaves decay: a tree of booleans, or a function from the parameters to one.
        rate_scale: Multiplies the rates. A number, an optax schedule, or a tree of these in which
            each stands for a subtree of the parameters, such as `{"body": 0.1, "head": 1.0}`.
        preconditioner: Turns a gradient into an ascent direction with entries of order one and
            no momentum, as `optax.scale_by_rms` does. By default Adam's.
        init_alpha: Where the search for α begins. Each factor of four that it is off costs a step.
        max_alpha: The largest α.
        trial_every: Steps between trials, each of which calls `value_fn` three times. They are
            closer at the start.
        axis_name: The `pmap` or `shard_map` axis over which to average values and slopes, so that
            all replicas take the same decision. Average the gradients yourself, as for Adam.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, sls_jax as sls
        >>> opt = sls.adam_linesearch(total_steps=300)
        >>> loss, params = lambda x: jnp.sum((x - 3) ** 2), jnp.ones(2)
        >>> @jax.jit
        ... def step(params, state):
        ...     value, grad = jax.value_and_grad(loss)(params)
        ...     updates, state = opt.update(
        ...         grad, state, params, value=value, grad=grad, value_fn=loss
        ...     )
        ...     return optax.apply_updates(params, updates), state
        >>> state = opt.init(params)
        >>> for _ in range(300):
        ...     params, state = step(params, state)
        >>> print(params.round(2))
        [3. 3.]
    """
    if total_steps is not None:
        options.require_count("total_steps", total_steps)
    options.require_count("trial_every", trial_every)
    options.require_factor("weight_decay", weight_decay)
    for factor in jax.tree.leaves(rate_scale):
        options.require_factor("rate_scale", factor)
    rule = options.checked_rule(init_alpha, max_alpha, theta=batch_trial.THETA)
    precondition = _or_default(preconditioner, gradients.rms_preconditioner, b2)
    b1 = options.checked_decay("b1", b1)
    momentum = optax.chain(optax.trace(b1, nesterov=True), optax.scale(1 - b1))
    mean = batch_trial.replica_mean(axis_name)

    def planned_steps() -> jax.Array | None:
        return None if total_steps is None else jnp.array(jnp.real(total_steps), jnp.float32)

    def init(params: PyTree) -> AdamLinesearchState:
        wide, dtype = gradients.widened(params), trees.scalar_dtype(params)
        return AdamLinesearchState(
            preconditioner=precondition.init(wide),
            momentum=momentum.init(wide),
            average=averaging.initial_average(wide, planned_steps()),
            linesearch=transition.initial_state(rule, dtype),
            num_steps=jnp.zeros((), jnp.int32),
            gradient_unit=jnp.zeros((), dtype),
            pace=rates.initial_state(params),
            progress=ProgressState(*(jnp.zeros((), dtype) for _ in ProgressState._fields)),
        )

    def update(
        updates: PyTree, state: AdamLinesearchState, params: PyTree = None, **keywords: Any
    ) -> tuple[PyTree, AdamLinesearchState]:
        if getattr(state.pace, "distance", None) is None:
            raise ValueError(_EARLIER_RELEASE)
        value, grad, value_fn = trial_inputs(params, keywords)
        updates, params, grad, value_fn = trained_part(
            state.momentum[0].trace, updates, params, grad, value_fn
        )
        gradient, wide = gradients.widened(updates), gradients.widened(params)
        value, magnitude = mean(value), mean(gradients.mean_magnitude(gradient))
        finite = jnp.isfinite(value) & jnp.isfinite(magnitude)
        step = optax.safe_increment(state.num_steps)
        age = step.astype(state.linesearch.alpha.dtype)

        # The path so far.
        average = trees.select(finite, averaging.including(state.average, params), state.average)
        pace = rates.sized(state.pace, wide, state.average.num_averaged == 0)
        totals = mean(gradients.totals(gradient)).astype(age.dtype)
        pace = rates.watched(rates.shared_out(pace, totals), totals)
        pace = bounds.walked(pace, averaging.next_weight(state.average.num_averaged))

        # The direction.
        gradient, unit = gradients.unitless(gradient, magnitude, state.gradient_unit)
        ascent, second_moment = precondition.update(gradient, state.preconditioner, wide)
        velocity, first_moment = momentum.update(ascent, state.momentum)

        # The measurement.
        search = options.within_cap(rule, state.linesearch)
        limits = bounds.limits(pace, _trusted(search), rates.horizon(age, planned_steps()))
        gap = jnp.minimum(step // _LEAST_TRIALS + 1, jnp.real(trial_every).astype(step.dtype))

        def trial() -> tuple[LinesearchState, ProgressState, rates.PaceState]:
            shared, offset = rates.times(pace.shares, ascent), averaging.offset(average, wide)
            ahead, sample = progress.probed(
                params, search.alpha, shared, offset, grad, value_fn, mean
            )
            slope = -mean(trees.inner(shared, grad))
            after = batch_trial.armijo(rule, search, slope, value, *ahead)
            rate = rates.running(state.pace)
            means = progress.including(state.progress, sample, rate, after, gap / age)
            means = progress.steered(means, search.alpha, after.alpha, gap / age, limits)
            return after, means, bounds.travelled(pace, offset)

        usable = finite & (magnitude > 0)
        skipped = transition.advance(rule, search, search.alpha, False, usable=False)
        untried = trees.select(usable, search, skipped), state.progress, pace
        search, means, pace = trees.when(usable & (step % gap == 0), trial, untried)

        # The step.
        peak = jnp.clip(means.gain * _trusted(search), *limits)
        factors = rates.scales(rate_scale, params, state.num_steps) * pace.shares
        factors *= rates.schedule(age, planned_steps())
        if isinstance(weight_decay, jax.Array) or weight_decay:
            decay = options.at_step(weight_decay, state.num_steps)
            velocity = _decayed(velocity, wide, decay, mask)
            # Trials do not see the decay, which diverges once a step carries a weight past zero.
            peak = jnp.fmin(peak, 1 / (decay * jnp.max(factors))).astype(peak.dtype)
        pace = pace._replace(rates=peak * factors)
        advanced = state._replace(
            preconditioner=second_moment,
            momentum=first_moment,
            gradient_unit=unit,
            pace=pace,
            progress=means,
        )
        state = trees.select(finite, advanced, state)
        average = average._replace(planned_steps=planned_steps())
        state = state._replace(average=average, linesearch=search, num_steps=step)
        return gradients.applicable(rates.times(-pace.rates, velocity), params, finite), state

    return optax.GradientTransformationExtraArgs(init, update)


def soap_linesearch(
    total_steps: int | None = None,
    *,
    b1: Scalar = 0.9,
    b2: Scalar = _B2,
    weight_decay: options.Scheduled = 0.0,
    mask: PyTree | Callable[[PyTree], PyTree] | None = None,
    rate_scale: PyTree = 1.0,
    preconditioner: optax.GradientTransformation | None = None,
    init_alpha: Scalar = 1e-4,
    max_alpha: Scalar = math.inf,
    trial_every: int = 16,
    axis_name: Hashable | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`adam_linesearch` with a matrix preconditioner: fewer steps, each of which costs more.

    The arguments, the guards and the state are those of `adam_linesearch`. The `preconditioner` is
    by default `scale_by_soap()`. Pass a configured one to change its memory or its cost.

    Examples:
        >>> import jax.numpy as jnp, sls_jax as sls
        >>> opt, w = sls.soap_linesearch(total_steps=300), jnp.eye(2)
        >>> step, state = sls.make_step(lambda w: jnp.sum((w - 3) ** 2), opt), opt.init(w)
        >>> for _ in range(300):
        ...     w, state, _ = step(w, state)
        >>> print(w.round(1).ravel())
        [3. 3. 3. 3.]
    """
    return adam_linesearch(
        total_steps,
        b1=b1,
        weight_decay=weight_decay,
        mask=mask,
        rate_scale=jax.tree.map(_for_soap, rate_scale),
        preconditioner=_or_default(preconditioner, scale_by_soap, b2),
        init_alpha=init_alpha,
        max_alpha=max_alpha,
        trial_every=trial_every,
        axis_name=axis_name,
    )


def _for_soap(factor: options.Scheduled) -> options.Scheduled:
    options.require_factor("rate_scale", factor)
    return lambda count: _SOAP_SCALE * options.at_step(factor, count)


def _trusted(search: LinesearchState) -> jax.Array:
    """α, or zero while every trial has failed, since it may then be too large by any factor."""
    return jnp.where(search.streak == -search.num_trials, 0, search.alpha)


def _or_default(
    preconditioner: optax.GradientTransformation | None, default: Callable, b2: Scalar
) -> optax.GradientTransformation:
    if preconditioner is None:
        return default(options.checked_decay("b2", b2))
    if not isinstance(b2, jax.Array) and b2 != _B2:
        raise ValueError(
            "b2 belongs to the default preconditioner. Leave it out, and give the decay to your "
            "own, as in preconditioner=sls.scale_by_soap(0.95)."
        )
    return preconditioner


def _decayed(velocity: PyTree, params: PyTree, weight_decay: Scalar, mask: PyTree) -> PyTree:
    decay = optax.add_decayed_weights(weight_decay, mask)
    trained = jax.tree.map(lambda v, param: jnp.where(jnp.any(v != 0), param, 0), velocity, params)
    return decay.update(velocity, decay.init(params), trained)[0]
