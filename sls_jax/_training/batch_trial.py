"""Trials on a loader's batch, for optimizers whose α moves in small steps once it has its scale."""

from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
import optax
from jax import lax

from sls_jax._core import transition, trees
from sls_jax._core.transition import LinesearchState, Rule
from sls_jax._core.types import PyTree
from sls_jax._training import gradients
from sls_jax._training.transformation import scaled
from sls_jax._training.trial_inputs import ValueFn, unresolved

Mean = Callable[[jax.Array], jax.Array]

THETA = 0.8  # α is then 0.4 of the step that is best for one batch, which overshoots for the rest
_SEARCH_FACTOR = 2.0  # the table's usual γ


def replica_mean(axis_name: Hashable | None) -> Mean:
    return lambda scalar: scalar if axis_name is None else lax.pmean(scalar, axis_name)


def change(
    alpha: jax.Array,
    ascent: PyTree,
    params: PyTree,
    value: jax.Array,
    grad: PyTree,
    value_fn: ValueFn,
    mean: Mean,
) -> tuple[jax.Array, jax.Array]:
    """The change of the loss over −α·ascent: its linear part, and the rest less round-off.

    Both belong to the step as the parameters' dtype rounds it.
    """
    point = trees.moved(params, scaled(-alpha, ascent, params))
    step = optax.tree.sub(gradients.widened(point), gradients.widened(params))
    linear = mean(trees.inner(step, grad))
    before = trees.widen(value)  # eight ulps of half precision would hide every decrease
    difference = mean(trees.widen(value_fn(point))) - before
    rest = difference - linear - transition.round_off(before)
    rest = jnp.where(unresolved(before, difference, linear), 0, rest)
    return linear.astype(alpha.dtype), rest.astype(alpha.dtype)


def searching(search: LinesearchState) -> jax.Array:
    """Whether all trials so far have ended alike, so that α has yet to find its scale."""
    return abs(search.streak) == search.num_trials


def advance(
    rule: Rule, search: LinesearchState, slope: jax.Array, passed: jax.Array, finite: jax.Array
) -> LinesearchState:
    """One row of the table, by factors of two while α is still `searching`.

    After that only failures accelerate. A burst of growth in α can wreck a network for good.
    """
    coarse = searching(search)
    rule = rule._replace(
        gamma=jnp.where(coarse, _SEARCH_FACTOR, rule.gamma),
        shrink=jnp.where(
            coarse, _SEARCH_FACTOR, rule.gamma if rule.shrink is None else rule.shrink
        ),
        accelerate=~coarse & (search.streak < 0),
    )
    usable = finite & jnp.isfinite(slope) & (slope < 0)
    return transition.advance(rule, search, slope, passed, usable)
