"""The rate of each array of parameters: the measured one, times a share and a schedule."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from sls_jax._core import transition, trees
from sls_jax._core.types import PyTree
from sls_jax._training import options

_SIZE_POWER = 0.5  # an array's rate follows its size, but a size may be arbitrary
_IDLE = 1e-4  # an array whose gradient has fallen so much further than another's counts as idle
_WARMUP_FRACTION = 0.1  # the rate is measured while it is still too low to do harm
_OPEN_WARMUP = 200  # steps, in a run of unknown length


class PaceState(NamedTuple):
    """The rates in an `AdamLinesearchState`. Each vector has one entry for each leaf.

    Attributes:
        rates: The factor of each leaf's latest step: what a learning rate would have been.
        sizes: The standard deviation of each leaf's first entries.
        shares: Each leaf's multiple of the rate. Zero as long as it has had no gradient.
        idle_steps: Since each leaf's latest gradient that was not tiny beside its first.
        first_gradients: The absolute sum of each leaf's first gradient that was not zero.
        spans: How far a typical entry of each leaf has moved.
        walks: The mean square of each leaf's x − x̄, had its steps been a random walk.
        distance: How far the parameters have drifted beyond such a walk. It sets the floor.
    """

    rates: jax.Array
    sizes: jax.Array
    shares: jax.Array
    idle_steps: jax.Array
    # Earlier pickles end here.
    first_gradients: jax.Array = None  # type: ignore[assignment]
    spans: jax.Array = None  # type: ignore[assignment]
    walks: jax.Array = None  # type: ignore[assignment]
    distance: jax.Array = None  # type: ignore[assignment]


def initial_state(params: PyTree) -> PaceState:
    dtype, count = trees.scalar_dtype(params), max(len(jax.tree.leaves(params)), 1)
    vectors = (jnp.zeros(count, dtype) for _ in PaceState._fields[:-1])
    return PaceState(*vectors)._replace(distance=jnp.zeros((), dtype))


def sized(pace: PaceState, params: PyTree, is_first: jax.Array) -> PaceState:
    """The first step measures the sizes, since weights may have been loaded after `init`."""

    def deviations() -> jax.Array:
        means = jax.tree.map(jnp.mean, params)
        sizes = jnp.sqrt(mean_squares(optax.tree.sub(params, means), pace.sizes.dtype))
        level = abs(trees.per_leaf(lambda mean: mean, means))
        return jnp.where(sizes > transition.round_off(level), sizes, 0)

    return pace._replace(sizes=trees.when(is_first, deviations, pace.sizes))


def mean_squares(tree: PyTree, dtype: jnp.dtype) -> jax.Array:
    """Of each leaf. Zero where it is not finite."""
    totals = trees.per_leaf(lambda leaf: jnp.sum(abs(leaf) ** 2), tree, dtype)
    return jnp.nan_to_num(totals / trees.counts(tree, dtype), posinf=0)


def typical(sizes: jax.Array, moving: jax.Array) -> jax.Array:
    """The mean size of the arrays that have one and are not frozen. Zero if there are none."""
    counted = moving & (sizes > 0)
    return jnp.sum(sizes * counted) / jnp.maximum(jnp.sum(counted), 1)


def shared_out(pace: PaceState, totals: jax.Array) -> PaceState:
    """Large arrays move faster. One that starts constant is typical, and one that moves grows."""
    moving = (pace.shares > 0) | (totals > 0)
    sizes = jnp.where(pace.sizes > 0, pace.sizes, typical(pace.sizes, moving))
    sizes = jnp.maximum(sizes, pace.spans)
    shares = jnp.where(sizes > 0, sizes / typical(sizes, moving), 1) ** _SIZE_POWER
    return pace._replace(shares=jnp.where(moving, shares, 0))


def watched(pace: PaceState, totals: jax.Array) -> PaceState:
    """Count the idle steps. The gradient of a saturated softmax is tiny, but seldom zero."""
    first = jnp.where(pace.first_gradients > 0, pace.first_gradients, totals)
    left = jnp.where(first > 0, totals / first, 0)
    # At a minimum all gradients fall together, which is no fault until they are round-off.
    least = jnp.maximum(
        _IDLE * jnp.minimum(jnp.max(left), 1), transition.round_off(jnp.ones_like(left))
    )
    idle = (pace.shares > 0) & (left <= least)
    return pace._replace(first_gradients=first, idle_steps=jnp.where(idle, pace.idle_steps + 1, 0))


def running(pace: PaceState) -> jax.Array:
    """The rate of the latest step, before it was shared out."""
    return jnp.max(pace.rates / jnp.where(pace.shares > 0, pace.shares, 1))


def times(factors: jax.Array, tree: PyTree) -> PyTree:
    """Each leaf times its entry of `factors`."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [factors[i] * leaf for i, leaf in enumerate(leaves)])


def schedule(step: jax.Array, total_steps: int | jax.Array | None) -> jax.Array:
    """The factor for warm-up and decay at `step`, which counts from 1."""
    if total_steps is None:
        return jnp.minimum(step / _OPEN_WARMUP, 1)
    warmup = jnp.maximum(_WARMUP_FRACTION * total_steps, 1)
    decay = jnp.maximum(total_steps - step + 1, 1) / (total_steps + 1 - warmup)
    return jnp.minimum(step / warmup, decay)


def horizon(step: jax.Array, total_steps: jax.Array | None) -> jax.Array:
    """The run's length. With no decay, it wanders as far as a planned run three times as long."""
    return 3 * (step + _OPEN_WARMUP) if total_steps is None else total_steps


def scales(rate_scale: PyTree, params: PyTree, count: jax.Array) -> jax.Array:
    """The user's factor for each leaf, after `count` steps."""
    factors = jax.tree.map(lambda factor: options.at_step(factor, count), rate_scale)
    try:
        factors = jax.tree.broadcast(factors, params)
    except ValueError as error:
        raise ValueError(
            "rate_scale must be a number, a schedule, or a tree of them in which each stands for a "
            f"subtree of params. It is {jax.tree.structure(rate_scale)}, and params is "
            f"{jax.tree.structure(params)}."
        ) from error
    return trees.per_leaf(lambda factor: factor, factors, trees.scalar_dtype(params))
