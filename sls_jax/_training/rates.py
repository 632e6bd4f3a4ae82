"""From the line search's α to the rate at which each array of parameters moves.

α is a step that one batch supports by itself. Momentum tolerates a small multiple of it along
curvature that is the batch's own, and a large one along curvature that batches share. No fixed
multiple will do, because larger steps flatten a network's loss and so raise α: the loop runs away
in either direction. So the multiple, the gain, is drawn towards a reference rate that depends on
the size of the parameters. Nothing here sees the loss, whose level may drift for any reason.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from sls_jax._core import trees
from sls_jax._core.transition import LinesearchState
from sls_jax._core.types import PyTree
from sls_jax._training import gradients, matrices, options

_USUAL_GAIN = 10.0  # 1 / (1 − momentum): each gradient then moves the parameters by α in a step
_LEAST_GAIN, _MOST_GAIN = 1.5, 100.0  # so that α prevails where the sizes mislead
_REACH = 4.0  # a random walk at the reference rate covers this many times an array's size
_PULL = 0.8  # how far the gain is drawn from the usual one to the reference rate, in logarithms
_CONSTANT = 0.999  # share of a leaf's mean square that its mean explains
_STRUCTURED = 1.3  # a `matrices.structure` that random entries do not reach
# A trained array's size is knowledge, not room to move, so its walk covers little of it. Where that
# is too slow, in a small network, it gets the gain that suited the fine-tuning benchmarks.
_TRAINED_REACH, _TRAINED_GAIN = 0.04, 6.0
_KERNEL_REACH = (
    4.0  # times more for convolutions, which are fine-tuned at higher rates than the rest
)
_WARMUP_FRACTION = 0.1  # α and the second moment settle meanwhile
# A run of unknown length warms up and plans as one of a few thousand steps, or five times its age.
_OPEN_WARMUP, _OPEN_HORIZON, _OPEN_STRETCH = 200, 1000, 5


class RateState(NamedTuple):
    """Users save this, so its fields never change. Its vectors have one entry for each leaf.

    Attributes:
        rates: The factor of each leaf's latest step: what a learning rate would have been.
        sizes: Each leaf's first root mean square, or more if it has outgrown a random walk.
            Negated for a leaf that was trained before.
        walked: The mean square that a constant start and a random walk at these rates explain.
        mean_loss, recent_loss: Not used. Checkpoints are restored into this structure.
        num_losses: Finite batches so far, but none after `total_steps`.
    """

    rates: jax.Array
    sizes: jax.Array
    walked: jax.Array
    mean_loss: jax.Array
    recent_loss: jax.Array
    num_losses: jax.Array


def initial_state(params: PyTree) -> RateState:
    leaves = jax.tree.leaves(gradients.widened(params))
    dtype = trees.scalar_dtype(params)
    measures = jnp.array([_measured(leaf) for leaf in leaves], dtype).reshape(-1, 3)
    counts = jnp.array([float(leaf.size) for leaf in leaves], dtype)
    reaches = jnp.array([_KERNEL_REACH if leaf.ndim > 3 else 1 for leaf in leaves], dtype)
    sizes, walked = _first_sizes(measures, counts, reaches)
    unused = jnp.zeros((), dtype), jnp.zeros((), dtype)
    return RateState(jnp.zeros_like(sizes), sizes, walked, *unused, jnp.zeros((), jnp.int32))


@jax.jit
def _measured(leaf: jax.Array) -> jax.Array:
    """Its mean square, the square of its mean, and its structure."""
    centre = jnp.mean(leaf)
    structure = matrices.structure(jnp.real(leaf - centre)) if leaf.ndim > 1 and leaf.size else 0
    return jnp.append(mean_squares([leaf, centre]), structure)


@jax.jit
def _first_sizes(
    measures: jax.Array, counts: jax.Array, reaches: jax.Array
) -> tuple[jax.Array, jax.Array]:
    squares, centres, structure = measures.T
    # A constant, such as a bias or the scale of a normalisation, says nothing of how far to move.
    # Such leaves take the size of a typical entry of the others, if there are any.
    varied = centres < _CONSTANT * squares
    trained = varied & (structure > _STRUCTURED)
    varied = jnp.where(jnp.any(varied), varied, squares > 0)
    weights = jnp.where(varied, counts, 0)
    weights /= jnp.maximum(jnp.sum(weights), 1)
    sizes = jnp.where(varied, jnp.sqrt(squares), jnp.sum(weights * jnp.sqrt(squares)))
    sizes = jnp.where(trained, -reaches * sizes, sizes)
    # Not every trained array shows it, so all go with the majority, a new head included.
    sizes = jnp.where(jnp.sum(weights * trained) > 0.5, -jnp.sum(weights * abs(sizes)), sizes)
    return sizes, jnp.where(varied, 0, squares)


def mean_squares(params: PyTree) -> jax.Array:
    """Of each leaf. Zero where it has no meaning."""
    means = [trees.inner(x, x) / float(max(jnp.size(x), 1)) for x in jax.tree.leaves(params)]
    return jnp.nan_to_num(jnp.array(means, trees.scalar_dtype(params)), posinf=0)


def scales(rate_scale: PyTree, params: PyTree, count: jax.Array) -> jax.Array:
    """The user's factor for each leaf, after `count` steps."""
    factors = jax.tree.map(lambda f: options.at_step(f, count), rate_scale)
    try:
        leaves = jax.tree.leaves(jax.tree.broadcast(factors, params))
    except ValueError as error:
        raise ValueError(
            "rate_scale must be a number, a schedule, or a tree of them in which each stands for a "
            f"subtree of params. It is {jax.tree.structure(rate_scale)}, and params is "
            f"{jax.tree.structure(params)}."
        ) from error
    return jnp.array(leaves, trees.scalar_dtype(params))


def advance(
    state: RateState,
    search: LinesearchState,
    squares: jax.Array,
    scales: jax.Array,
    step: jax.Array,
    total_steps: int | jax.Array | None,
) -> RateState:
    """The rates of `step`, which counts from 1. `squares` are `mean_squares`, or zeros to skip."""
    alpha = search.alpha
    sizes = grown(state, squares)
    horizon, factor = schedule(step.astype(alpha.dtype), total_steps)
    wanted = reference(sizes, horizon)
    drawn = _USUAL_GAIN * (wanted / (_USUAL_GAIN * alpha)) ** _PULL
    peaks = jnp.clip(drawn, _LEAST_GAIN, _MOST_GAIN) * alpha
    peaks = jnp.where(sizes < 0, jnp.maximum(wanted, _TRAINED_GAIN * alpha), peaks)
    # While every trial has failed, α may be too large by any factor.
    rates = jnp.where(search.streak == -search.num_trials, 0, scales * factor * peaks)
    counted = jnp.where(step <= horizon, optax.safe_increment(state.num_losses), state.num_losses)
    return state._replace(
        rates=rates, sizes=sizes, walked=state.walked + rates**2, num_losses=counted
    )


def grown(state: RateState, squares: jax.Array) -> jax.Array:
    """The sizes. Growth that noise explains must not count, or it and the rates would run away."""
    unexplained = jnp.sqrt(jnp.maximum(squares - state.walked, 0))
    return jnp.where(state.sizes < 0, state.sizes, jnp.maximum(state.sizes, unexplained))


def reference(sizes: jax.Array, horizon: jax.Array) -> jax.Array:
    return jnp.where(sizes < 0, _TRAINED_REACH, _REACH) * abs(sizes) / jnp.sqrt(horizon)


def schedule(step: jax.Array, total_steps: int | jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """The length of run to plan for, and the factor for warm-up and decay."""
    if total_steps is None:
        return _OPEN_HORIZON + _OPEN_STRETCH * step, jnp.minimum(step / _OPEN_WARMUP, 1)
    total = jnp.asarray(total_steps, step.dtype)
    warmup = jnp.maximum(_WARMUP_FRACTION * total, 1)
    remaining = jnp.maximum(total - step + 1, 1)
    return total, jnp.minimum(step / warmup, remaining / (total + 1 - warmup))
