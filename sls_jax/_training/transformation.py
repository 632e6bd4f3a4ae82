"""The line search as an optax transformation: one trial a step, on the caller's batch."""

import contextlib
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sls_jax._core import transition, trees
from sls_jax._core.transition import LinesearchState
from sls_jax._core.types import PyTree, Scalar
from sls_jax._training import options
from sls_jax._training.batch_trial import replica_mean, scaled, stepped
from sls_jax._training.trial_inputs import ValueFn, penalised, trial_inputs, unresolved


def scale_by_stochastic_linesearch(
    init_alpha: Scalar = 1.0,
    max_alpha: Scalar = math.inf,
    init_delta: Scalar | None = None,
    theta: Scalar = 0.5,
    gamma: Scalar = 2.0,
    *,
    accelerate: bool = False,
    gradient_fallback: bool = False,
    weight_decay: options.Scheduled | None = None,
    axis_name: Hashable | None = None,
) -> optax.GradientTransformationExtraArgs:
    """Scale a descent direction by α if one trial decreases the loss enough, and by zero if not.

    `update` takes an already negated direction and the keywords `value`, `grad` and `value_fn`.
    Further keywords go to `value_fn` if it takes them, and it may return `(loss, aux)`. Inside
    `optax.masked` or `optax.partition`, pass the whole tree too, as `all_params`. A step whose
    value or slope is not finite, or whose direction does not descend, is skipped: α and δ stay as
    they are.

    Args:
        init_alpha: The first step size.
        max_alpha: The largest step size.
        init_delta: The first δ. By default δ² starts at the first predicted decrease.
        theta: The fraction of the predicted decrease that a trial must achieve, in (0, 1).
        gamma: The factor by which α and δ² grow and shrink, above 1.
        accelerate: Depart from the table in two ways. After eight equal outcomes in a row, γ is
            raised to a growing power. When round-off hides the decrease, the slope at the trial
            point decides, if `value_fn` can be differentiated.
        gradient_fallback: Try −`grad` where the direction does not descend. `optax.lbfgs` needs
            this on mini-batches, where a rejection makes its direction zero. The fallback moves
            every parameter whose `grad` is not zero, frozen or not.
        weight_decay: That of an `optax.add_decayed_weights` at the start of the chain. The trial
            then tests the loss plus ½·weight_decay·‖params‖², which that direction descends.
        axis_name: The `pmap` or `shard_map` axis over which to average values and slopes, so that
            all replicas take the same decision.

    Examples:
        >>> import jax, jax.numpy as jnp, optax, sls_jax as sls
        >>> opt = optax.chain(optax.sgd(1.0), sls.scale_by_stochastic_linesearch(init_alpha=0.25))
        >>> loss, params = lambda x: jnp.sum(x**2), jnp.ones(2)
        >>> value, grad = jax.value_and_grad(loss)(params)
        >>> updates, state = opt.update(
        ...     grad, opt.init(params), params, value=value, grad=grad, value_fn=loss
        ... )
        >>> print(updates, sls.linesearch_state(state).alpha)
        [-0.5 -0.5] 0.5

    References:
        Paquette and Scheinberg, A Stochastic Line Search Method with Convergence Rate Analysis,
        arXiv:1807.07994.
    """
    rule = options.checked_rule(
        init_alpha, max_alpha, init_delta, theta, gamma, accelerate=accelerate
    )
    if weight_decay is not None:
        options.require_factor("weight_decay", weight_decay)
    average = replica_mean(axis_name)

    def slope_of(direction: PyTree, grad: PyTree) -> tuple[jax.Array, jax.Array]:
        """⟨d, g⟩, and whether it is finite and negative, even if it underflows."""
        slope = average(trees.inner(direction, grad))
        descends = jnp.isfinite(slope) & (slope < 0)
        return slope, trees.when(
            slope == 0, lambda: average(_rescaled_slope(direction, grad)) < 0, descends
        )

    def init(params: PyTree) -> LinesearchState:
        return transition.initial_state(rule, trees.scalar_dtype(params))

    def update(
        updates: PyTree, state: LinesearchState, params: PyTree = None, **keywords: Any
    ) -> tuple[PyTree, LinesearchState]:
        value, grad, value_fn = trial_inputs(params, keywords)
        state = options.within_cap(rule, state)
        if weight_decay is not None:
            decay = options.at_step(weight_decay, state.num_trials + state.num_skipped)
            value, grad, value_fn = penalised(decay, params, value, grad, value_fn)
        value = average(value)
        slope, descends = slope_of(updates, grad)
        if gradient_fallback:
            updates = jax.tree.map(
                lambda d, g: jnp.where(descends, d, -g).astype(jnp.result_type(d)),
                updates,
                trees.without_float0(grad),
            )
            slope, descends = slope_of(updates, grad)
        usable = jnp.isfinite(value) & descends

        step = scaled(state.alpha, updates, params)
        trial = trees.moved(params, step)
        change = average(trees.widen(value_fn(trial))) - trees.widen(value)
        slack = transition.round_off(value)
        success = transition.sufficient_decrease(rule, state, change, slope, slack)
        if accelerate:
            demanded = -rule.theta * state.alpha * slope
            hidden = jnp.maximum(abs(change), demanded) <= 2 * slack
            hidden |= unresolved(value, change, demanded)
            by_values = success

            def by_slope() -> jax.Array:
                ahead = _slope_at(value_fn, trial, updates, axis_name)
                if ahead is None:
                    return by_values
                trapezoid = state.alpha * (slope + ahead) / 2
                return transition.sufficient_decrease(rule, state, trapezoid, slope)

            success = trees.when(usable & hidden & jnp.isfinite(change), by_slope, by_values)

        state = transition.advance(rule, state, slope, success & trees.all_finite(trial), usable)
        return trees.select(state.accepted, step, optax.tree.zeros_like(step)), state

    return optax.GradientTransformationExtraArgs(init, update)


def linesearch_state(opt_state: PyTree) -> LinesearchState:
    """Find the state of the line search in an optimizer state, however deeply it is nested."""
    found = trees.find(opt_state, LinesearchState)
    if len(found) != 1:
        raise ValueError(
            f"Expected one line search in the optimizer state, but found {len(found)}. Pass the "
            "state of an optimizer that contains one, or the part of the state that you mean."
        )
    return found[0]


def _rescaled_slope(direction: PyTree, grad: PyTree) -> jax.Array:
    """A multiple of the slope that does not underflow. Zero if the direction is."""
    sizes = [jnp.max(abs(trees.widen(d)), initial=0) for d in trees.inexact_leaves(direction)]
    largest = jnp.max(jnp.array([jnp.finfo(jnp.float32).tiny, *sizes]))
    unit = jax.tree.map(lambda d: trees.widen(d) / largest if trees.is_inexact(d) else d, direction)
    return trees.inner(unit, grad)


def _slope_at(
    value_fn: ValueFn, point: PyTree, direction: PyTree, axis_name: Hashable | None
) -> jax.Array | None:
    """The slope at `point`, the same on all replicas, or None if JAX cannot give it."""
    average = replica_mean(axis_name)

    def along(distance: jax.Array) -> jax.Array:
        return average(value_fn(stepped(point, -distance, direction)))

    start = jnp.zeros((), trees.scalar_dtype(direction))
    with contextlib.suppress(TypeError, ValueError, NotImplementedError):
        return jax.jacfwd(along)(start)
    # Only reverse mode passes a `custom_vjp`. Under pmap it gives each replica its own slope, which
    # cannot be averaged if the collective, an effect of `value_fn`, is over an axis unknown here.
    if axis_name is None and jax.make_jaxpr(along)(start).effects:
        return None
    with contextlib.suppress(ValueError, NotImplementedError):
        return average(jax.grad(along)(start))
    return None
