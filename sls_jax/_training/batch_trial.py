"""Trials on a loader's batch."""

from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import optax
from jax import lax

from sls_jax._core import transition, trees
from sls_jax._core.transition import LinesearchState, Rule
from sls_jax._core.types import PyTree, Scalar
from sls_jax._training import gradients
from sls_jax._training.trial_inputs import ValueFn, unresolved

Mean = Callable[[jax.Array], jax.Array]

THETA = 0.8  # α is then 0.4 of the step that is best for one batch, which overshoots for the rest
_CURVATURE_WEIGHT = 0.2  # that of a trial in the running mean of the curvature, which is 1/α
# The limits of one trial's effect on that mean. Noise in the loss reaches both equally often, so
# α climbs out of it.
_CURVATURE_CHANGE = 1 / 8, 4.0


def replica_mean(axis_name: Hashable | None) -> Mean:
    return lambda scalar: scalar if axis_name is None else lax.pmean(scalar, axis_name)


def scaled(alpha: Scalar, direction: PyTree, params: PyTree) -> PyTree:
    """α·direction, rounded once to the direction's dtype. Integer parameters get zeros."""

    def scale(d: jax.Array, param: jax.Array) -> jax.Array | None:
        if d is None:
            return None
        if not trees.is_inexact(param):
            return jnp.zeros_like(param)
        return (alpha * trees.widen(d)).astype(jnp.result_type(d))

    return jax.tree.map(scale, direction, params, is_leaf=trees.is_none)


def stepped(params: PyTree, alpha: Scalar, ascent: PyTree) -> PyTree:
    return trees.moved(params, scaled(-alpha, ascent, params))


def evaluated(
    params: PyTree, point: PyTree, grad: PyTree, value_fn: ValueFn, mean: Mean
) -> tuple[jax.Array, jax.Array]:
    """The loss at `point`, and the change from `params` that `grad` predicts.

    The prediction is for the step as it was rounded, or half precision would drive α to zero.
    """
    step = optax.tree.sub(gradients.widened(point), gradients.widened(params))
    return mean(trees.widen(value_fn(point))), mean(trees.inner(step, grad))


def excess(before: jax.Array, difference: jax.Array, linear: jax.Array) -> jax.Array:
    """By how much a change of the loss exceeds its linear part and round-off."""
    before = trees.widen(before)  # eight ulps of half precision would hide every decrease
    rest = difference - linear - transition.round_off(before)
    return jnp.where(unresolved(before, difference, linear), 0, rest)


def armijo(
    rule: Rule,
    search: LinesearchState,
    slope: jax.Array,
    value: jax.Array,
    trial_value: jax.Array,
    linear: jax.Array,
) -> LinesearchState:
    """One row of the table, for a step of α along a direction with this `slope`.

    γ follows the margin of the test, so α settles on the same step from any start. One steep batch
    outweighs many flat ones, as it must where a narrow valley hides its walls from most trials.
    """
    rest = excess(value, trial_value - trees.widen(value), linear)
    passed = transition.sufficient_decrease(rule, search, linear + rest, linear / search.alpha)
    allowed = (1 - rule.theta) * abs(linear)
    curvature = jnp.nan_to_num(rest / allowed, nan=jnp.inf)
    weight = jnp.where(searching(search), 1, _CURVATURE_WEIGHT)
    factor = rounded(jnp.clip(1 + weight * (curvature - 1), *_CURVATURE_CHANGE))
    rule = rule._replace(gamma=jnp.maximum(factor, 1 / factor))
    return transition.advance(rule, search, slope, passed, jnp.isfinite(slope) & (slope < 0))


def rounded(factor: jax.Array) -> jax.Array:
    """To a few percent, or feedback would amplify the round-off of another device or unit."""
    return lax.reduce_precision(factor, exponent_bits=8, mantissa_bits=4)


def searching(search: LinesearchState) -> jax.Array:
    """Whether all trials so far have ended alike, so that α has yet to find its scale."""
    return abs(search.streak) == search.num_trials
