"""Is the decrease reliable? The measurement that decides how many times α a network moves.

A trial looks at one batch along d = x − x̄, from the running average x̄ to the parameters x:

    progress = −∇f(x̄)·d              how fast the loss of the average falls, since it moves along d
    noise = (∇f(x) − ∇f(x̄))·d / 2     the loss that x owes to its scatter around the average

Their ratio falls about as the rate rises, so it gives the *balanced* rate, at which they would be
equal, whatever rate is running. No losses of different batches are compared.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from sls_jax._core import trees
from sls_jax._core.transition import LinesearchState
from sls_jax._core.types import PyTree
from sls_jax._training import batch_trial, gradients
from sls_jax._training.trial_inputs import ValueFn

_SPAN = 0.2  # a trial takes the slope at x̄ between the points x̄ ± _SPAN·d
_MEMORY = 3.0  # the means cover about the latest third of the run
_OUTLIER = 10.0  # times the usual sample: one freak batch must not steer the rate for long
_GAIN = 4.5  # the rate over α, where α is the balanced rate
_TRUST = 0.7  # the weight of the balanced rate against α, in logarithms. It is the noisier one
_GAIN_RANGE = 2.0, 1000.0  # α prevails on a plateau, which shows no progress at any rate


class ProgressState(NamedTuple):
    """What the trials have measured.

    Attributes:
        gain: The rate over α, before warm-up and decay.
        mean_progress: The running mean of the progress times the rate at which it was made.
        mean_noise: That of the noise.
        spread: That of the size of a sample.
    """

    gain: jax.Array
    mean_progress: jax.Array
    mean_noise: jax.Array
    spread: jax.Array


def resumed(gain: jax.Array, alpha: jax.Array, noise: jax.Array) -> ProgressState:
    """A state whose means support this `gain`."""
    balanced = alpha * (gain / _GAIN) ** (1 / _TRUST)
    return ProgressState(gain, balanced * noise, noise, noise)


def sample(
    params: PyTree, average: PyTree, grad: PyTree, value_fn: ValueFn, mean: batch_trial.Mean
) -> jax.Array:
    """This batch's progress and noise, for two calls of `value_fn`."""
    offset = optax.tree.sub(gradients.widened(params), average)
    behind, ahead = (batch_trial.stepped(params, 1 + side, offset) for side in (_SPAN, -_SPAN))
    before = mean(trees.widen(value_fn(behind)))
    difference, linear = batch_trial.change(behind, ahead, before, grad, value_fn, mean)
    # Where the loss is too coarse to show any curvature, the gradient must speak alone.
    rest = batch_trial.excess(before, difference, linear)
    return jnp.stack([-linear - rest, -rest / 2]) / (2 * _SPAN)


def including(
    state: ProgressState,
    measured: jax.Array,
    rate: jax.Array,
    search: LinesearchState,
    ageing: jax.Array,
) -> ProgressState:
    """The state after a `sample` that was taken at `rate`, and stands for `ageing` of the run."""
    weight = -jnp.expm1(-_MEMORY * ageing)
    bound = _OUTLIER * (state.spread + search.delta_squared)
    progress, noise = jnp.clip(jnp.nan_to_num(measured), -bound, bound)
    latest = rate * progress, noise, jnp.maximum(abs(progress), abs(noise))
    progress, noise, spread = optax.incremental_update(latest, state[1:], weight)

    # The noise counts with its standard error, so that a few lucky samples raise nothing.
    balanced = jnp.fmax(progress / (abs(noise) + spread * jnp.sqrt(weight) / 2), 0)
    wanted = batch_trial.rounded(_GAIN * (balanced / search.alpha) ** _TRUST)
    # The recovery from a spike looks like progress. The gain rises slowly, so that the rate still
    # falls with α there.
    gain = jnp.clip(jnp.minimum(wanted, state.gain / (1 - weight) ** 2), *_GAIN_RANGE)
    return optax.tree.cast_like(ProgressState(gain, progress, noise, spread), state)
