"""Is the decrease reliable? The measurement that decides the rate of a network.

A trial looks at one batch along d = x − x̄, from the running average x̄ to the parameters x:

    progress = −∇f(x̄)·d              how fast the loss of the average falls, since it moves along d
    noise = (∇f(x) − ∇f(x̄))·d / 2     the loss that x owes to its scatter around the average

α grows if progress exceeds the noise, shrinks if it is far below, and stays in between.
No losses of different batches are compared, so their level and drift do not matter.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from sls_jax._core import transition, trees
from sls_jax._core.transition import LinesearchState, Rule
from sls_jax._core.types import PyTree
from sls_jax._training import batch_trial, gradients
from sls_jax._training.trial_inputs import ValueFn, unresolved

_START_TRIALS = 12  # at least so many Armijo trials come first, to find the scale of α
_SPAN = 0.2  # a trial takes the slope at x̄ between the points x̄ ± _SPAN·d
_LEAST_PROGRESS = 1 / 3  # of the noise. The best rate of most networks lies between this and 1
_SPEED = 6.0  # α changes at most like this power of the run's age
_MEMORY = 8  # the means cover about the latest eighth of the run
_OUTLIER = 10.0  # times the usual sample: one freak batch must not steer α for long


class ProgressState(NamedTuple):
    """Running means over the trials: of the progress, of the noise, and of their sizes."""

    mean_progress: jax.Array
    mean_noise: jax.Array
    spread: jax.Array


def starting(search: LinesearchState) -> jax.Array:
    """Whether Armijo trials are still looking for the first α."""
    return (search.num_trials < _START_TRIALS) | batch_trial.searching(search)


def gap(step: jax.Array, trial_every: int | jax.Array) -> jax.Array:
    """Steps between trials. They are closer in a young run, so that the means hold four."""
    return jnp.clip(step // (4 * _MEMORY), 1, jnp.asarray(trial_every).real.astype(step.dtype))


def sample(
    params: PyTree, average: PyTree, grad: PyTree, value_fn: ValueFn, mean: batch_trial.Mean
) -> tuple[jax.Array, jax.Array]:
    """This batch's progress and noise, for two calls of `value_fn`."""
    offset = optax.tree.sub(gradients.widened(params), average)
    behind, ahead = (batch_trial.stepped(params, 1 + side, offset) for side in (_SPAN, -_SPAN))
    before = mean(trees.widen(value_fn(behind)))
    difference, linear = batch_trial.change(behind, ahead, before, grad, value_fn, mean)
    # Where the loss is too coarse to show the difference, the gradient must speak alone.
    difference = jnp.where(unresolved(before, difference, linear), linear, difference)
    return -difference / (2 * _SPAN), (linear - difference) / (4 * _SPAN)


def judged(
    rule: Rule,
    search: LinesearchState,
    means: ProgressState,
    measured: tuple[jax.Array, jax.Array],
    ageing: jax.Array,
    throttle: jax.Array,
    warmth: jax.Array,
) -> tuple[LinesearchState, ProgressState]:
    """One row of the table, with the noise as δ², and a γ that grows with the verdict's margin.

    Args:
        measured: A `sample`.
        ageing: The steps that this trial stands for, over the age of the run.
        throttle: The rate over α. Progress per noise falls about as the rate rises, so this factor
            judges the full α while a warm-up still holds it back, and keeps α from undoing a decay.
        warmth: The share of the warm-up that has passed.
    """
    weight = -jnp.expm1(-_MEMORY * ageing)
    bound = jnp.where(means.spread > 0, _OUTLIER * means.spread, transition.CEILING)
    progress, noise = (jnp.clip(jnp.nan_to_num(x), -bound, bound) for x in measured)
    latest = ProgressState(progress, noise, jnp.maximum(abs(progress), abs(noise)))
    means = optax.tree.cast_like(optax.incremental_update(latest, means, weight), means)

    progress = throttle * means.mean_progress
    noise = jnp.maximum(abs(means.mean_noise), transition.FLOOR)
    doubt = throttle * means.spread * jnp.sqrt(weight) / 2  # about the error of that mean
    # A checkpoint makes little progress at first at any rate, so an early verdict is milder.
    least = _LEAST_PROGRESS * noise * jnp.sqrt(warmth)
    margin = abs(progress - jnp.clip(progress, least, noise))
    margin *= (doubt > 0) / (abs(progress) + noise + doubt)
    rule = rule._replace(gamma=jnp.exp(_SPEED * ageing * margin))
    search = search._replace(delta_squared=noise)
    after = transition.advance(rule, search, -progress / search.alpha, progress >= least)
    return after._replace(delta_squared=noise), means
