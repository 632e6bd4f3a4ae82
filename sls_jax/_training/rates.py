"""From the line search's α to the rate at which each array of parameters moves.

α is a step that one batch supports by itself. Momentum tolerates a small multiple of it along
curvature that is the batch's own, and a large one along curvature that batches share. No fixed
multiple will do, because larger steps flatten a network's loss and so raise α: the loop runs away
in either direction. So the multiple, the gain, is drawn towards a reference rate that depends on
the size of the parameters, and it has to be earned by a falling loss.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from sls_jax._core import trees
from sls_jax._core.transition import LinesearchState
from sls_jax._core.types import PyTree
from sls_jax._training import gradients

_LEAST_GAIN, _USUAL_GAIN, _MOST_GAIN = 1.5, 10.0, 100.0
_REACH = 4.0  # a random walk at the reference rate covers this many times an array's size
_PULL = 0.8  # how far the gain is drawn from the usual one to the reference rate, in logarithms
_EARNED_GAIN = 5.0  # for each δ² by which the recent loss lies below the mean of the whole run
_RECENT_STEPS = 50
_CONSTANT = 0.999  # share of a leaf's mean square that its mean explains
_WARMUP_FRACTION = 0.1
_OPEN_WARMUP, _OPEN_HORIZON, _OPEN_STRETCH = 200, 1000, 5  # for a run of unknown length


class RateState(NamedTuple):
    """Users save this, so its fields never change. Its vectors have one entry for each leaf.

    Attributes:
        rates: The factor of each leaf's latest step: what a learning rate would have been.
        sizes: Each leaf's first root mean square, or more if it has outgrown a random walk.
        walked: The mean square that a constant start and a random walk at these rates explain.
        mean_loss: The mean of all finite values.
        recent_loss: The mean of about the last 50.
        num_losses: Their number.
    """

    rates: jax.Array
    sizes: jax.Array
    walked: jax.Array
    mean_loss: jax.Array
    recent_loss: jax.Array
    num_losses: jax.Array


def initial_state(params: PyTree) -> RateState:
    squares = mean_squares(params)
    centres = mean_squares([jnp.mean(x) for x in jax.tree.leaves(gradients.widened(params))])
    # A constant, such as a bias or the scale of a normalisation, says nothing of how far to move.
    # Such leaves take the size of a typical entry of the others, if there are any.
    varied = centres < _CONSTANT * squares
    varied = jnp.where(jnp.any(varied), varied, squares > 0)
    sizes = jnp.sqrt(squares)
    counts = jnp.array([float(jnp.size(leaf)) for leaf in jax.tree.leaves(params)], sizes.dtype)
    weights = jnp.where(varied, counts, 0)
    typical = jnp.sum(weights * sizes) / jnp.maximum(jnp.sum(weights), 1)
    return RateState(
        rates=jnp.zeros_like(sizes),
        sizes=jnp.where(varied, sizes, typical),
        walked=jnp.where(varied, 0, squares),
        mean_loss=jnp.zeros((), sizes.dtype),
        recent_loss=jnp.zeros((), sizes.dtype),
        num_losses=jnp.zeros((), jnp.int32),
    )


def mean_squares(params: PyTree) -> jax.Array:
    """Of each leaf. Zero where it has no meaning."""
    means = [trees.inner(x, x) / float(max(jnp.size(x), 1)) for x in jax.tree.leaves(params)]
    return jnp.nan_to_num(jnp.array(means, trees.scalar_dtype(params)), posinf=0)


def advance(
    state: RateState,
    search: LinesearchState,
    value: jax.Array,
    squares: jax.Array,
    step: jax.Array,
    total_steps: int | jax.Array | None,
) -> RateState:
    """The rates of `step`, which counts from 1. `squares` are `mean_squares`, or zeros to skip."""
    alpha = search.alpha
    num_losses = optax.safe_increment(state.num_losses)
    seen, value = num_losses.astype(alpha.dtype), value.astype(alpha.dtype)
    mean_loss = optax.incremental_update(value, state.mean_loss, 1 / seen)
    recency = jnp.maximum(1 / _RECENT_STEPS, 5 / (seen + 4))
    recent_loss = optax.incremental_update(value, state.recent_loss, recency)
    # Growth that noise explains must not count, or rates and sizes would feed each other.
    sizes = jnp.maximum(state.sizes, jnp.sqrt(jnp.maximum(squares - state.walked, 0)))

    horizon, schedule = _schedule(step.astype(alpha.dtype), total_steps)
    reference = _REACH * sizes / jnp.sqrt(horizon)
    drawn = _USUAL_GAIN * (reference / (_USUAL_GAIN * alpha)) ** _PULL
    earned = _EARNED_GAIN * (mean_loss - recent_loss) / search.delta_squared
    gain = jnp.clip(jnp.minimum(drawn, earned), _LEAST_GAIN, _MOST_GAIN)
    # While every trial has failed, α may be too large by any factor.
    rates = jnp.where(search.streak == -search.num_trials, 0, schedule * gain * alpha)
    return RateState(rates, sizes, state.walked + rates**2, mean_loss, recent_loss, num_losses)


def _schedule(step: jax.Array, total_steps: int | jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """The length of run to plan for, and the factor for warm-up and decay."""
    if total_steps is None:
        return _OPEN_HORIZON + _OPEN_STRETCH * step, jnp.minimum(step / _OPEN_WARMUP, 1)
    total = jnp.asarray(total_steps, step.dtype)
    warmup = jnp.maximum(_WARMUP_FRACTION * total, 1)
    remaining = jnp.maximum(total - step + 1, 1)
    return total, jnp.minimum(step / warmup, remaining / (total + 1 - warmup))
