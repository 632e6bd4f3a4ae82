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
from sls_jax._training import batch_trial
from sls_jax._training.trial_inputs import ValueFn

_SPAN = 0.2  # a trial takes the slope at x̄ between the points x̄ ± _SPAN·d
_MEMORY = 2.0  # the means cover about the latest half of the run
_SLEW = 6.0  # the gain changes no faster than this power of the age
_OUTLIER = 10.0  # times the usual sample: one freak batch must not steer the rate for long
_GAIN = 3.5  # the rate over α, where α is the balanced rate
_LEAST_GAIN = 0.25  # after a spike the steps are tiny and show no progress, but α makes up for it
_TRUST = 0.7  # the weight of the balanced rate against α, in logarithms. It is the noisier one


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


def probed(
    params: PyTree,
    alpha: jax.Array,
    ascent: PyTree,
    offset: PyTree,
    grad: PyTree,
    value_fn: ValueFn,
    mean: batch_trial.Mean,
) -> tuple[tuple[jax.Array, jax.Array], jax.Array]:
    """The loss and its linear part at x − α·ascent, and this batch's progress and noise.

    The three points share one loop, so that the model is compiled once for them all.
    """

    def probe(row: jax.Array) -> tuple[jax.Array, jax.Array]:
        back = jax.tree.map(lambda a, d: row[0] * a + row[1] * d, ascent, offset)
        point = batch_trial.stepped(params, 1, back)
        return batch_trial.evaluated(params, point, grad, value_fn, mean)

    rows = jnp.array([[alpha, 0], [0, 1 + _SPAN], [0, 1 - _SPAN]], alpha.dtype)
    (value, behind, ahead), linears = trees.each(probe, rows)
    linear = linears[2] - linears[1]
    # Where the loss is too coarse to show any curvature, the gradient must speak alone.
    rest = batch_trial.excess(behind, ahead - behind, linear)
    return (value, linears[0]), jnp.stack([-linear - rest, -rest / 2]) / (2 * _SPAN)


def including(
    state: ProgressState,
    sample: jax.Array,
    rate: jax.Array,
    search: LinesearchState,
    ageing: jax.Array,
) -> ProgressState:
    """The means after a `sample` that was taken at `rate`, and stands for `ageing` of the run."""
    bound = _OUTLIER * (state.spread + search.delta_squared)
    progress, noise = jnp.clip(jnp.nan_to_num(sample), -bound, bound)
    size = jnp.maximum(abs(progress), abs(noise))
    # Nor may the past be that much larger, or a steep start would outweigh the rest of the run.
    fading = jnp.fmin(_OUTLIER * size / state.spread, 1)
    past = optax.tree.scale(fading, state[1:])
    means = optax.incremental_update((rate * progress, noise, size), past, _weight(ageing))
    return optax.tree.cast_like(ProgressState(state.gain, *means), state)


def steered(
    state: ProgressState,
    before: jax.Array,
    alpha: jax.Array,
    ageing: jax.Array,
    limits: tuple[jax.Array, jax.Array],
) -> ProgressState:
    """The gain that the means ask for, now that α has changed from `before`.

    It keeps the rate within its `limits`, so that the rate leaves one as soon as it should.
    """
    # The noise counts with its standard error, so that a few lucky samples raise nothing.
    noise = abs(state.mean_noise) + state.spread * jnp.sqrt(_weight(ageing)) / 2
    balanced = jnp.fmax(state.mean_progress / noise, 0)
    wanted = batch_trial.rounded(_GAIN * (balanced / alpha) ** _TRUST)
    # The recovery from a spike looks like progress, and a plateau shows none at any rate. So the
    # gain changes slowly. But an α that returns from a collapse must not drag the rate along.
    slew = jnp.exp(_SLEW * ageing)
    gain = jnp.clip(wanted, state.gain / slew * jnp.minimum(before / alpha, 1), state.gain * slew)
    gain = jnp.clip(jnp.maximum(gain, _LEAST_GAIN), limits[0] / alpha, limits[1] / alpha)
    return state._replace(gain=gain.astype(state.gain.dtype))


def _weight(ageing: jax.Array) -> jax.Array:
    return -jnp.expm1(-_MEMORY * ageing)
