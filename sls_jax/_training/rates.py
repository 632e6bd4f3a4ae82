"""The rate of each array of parameters: α, times the array's share, times a schedule.

The sizes of the arrays give the shares and the first α. Measurements decide α from there on.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from sls_jax._core import transition, trees
from sls_jax._core.types import PyTree
from sls_jax._training import options
from sls_jax._training.batch_trial import Mean

_REACH = 2.0  # a random walk at the first α covers so many times the typical size in a run
_GAIN = 5.0  # momentum tolerates at least so many times the step that one batch supports
_DISCORD = 50.0  # the factor by which either guess at the first α may be too low or high
_WARMUP_FRACTION = 0.1  # a rate that is too high is found out before it is reached
_OPEN_HORIZON = 2000  # a run of unknown length begins like one of so many steps


class PaceState(NamedTuple):
    """The rates in an `AdamLinesearchState`. Each vector has one entry for each leaf.

    Attributes:
        rates: The factor of each leaf's latest step: what a learning rate would have been.
        sizes: The standard deviation of each leaf's first entries.
        shares: Each leaf's multiple of α. Zero as long as it has had no gradient.
        idle_steps: Since each leaf's latest gradient that was not zero, if it has had one.
    """

    rates: jax.Array
    sizes: jax.Array
    shares: jax.Array
    idle_steps: jax.Array


def initial_state(wide_params: PyTree) -> PaceState:
    sizes = _vector(jax.tree.map(_size, wide_params), trees.scalar_dtype(wide_params))
    return PaceState(jnp.zeros_like(sizes), sizes, jnp.zeros_like(sizes), jnp.zeros_like(sizes))


@jax.jit
def _size(leaf: jax.Array) -> jax.Array:
    leaf = jnp.nan_to_num(leaf, posinf=0, neginf=0) if leaf.size else jnp.zeros(())
    return jnp.where(jnp.std(leaf) > transition.round_off(abs(jnp.mean(leaf))), jnp.std(leaf), 0)


def _vector(scalars: PyTree, dtype: jnp.dtype) -> jax.Array:
    """Never empty, because orbax cannot save an empty array."""
    return jnp.array(jax.tree.leaves(scalars) or [0], dtype)


def shared_out(pace: PaceState, gradient: PyTree, mean: Mean) -> tuple[PaceState, jax.Array]:
    """The shares, and the typical size. Frozen arrays have no part in either.

    A small or constant array, such as a bias, moves as if it had the typical size.
    """
    dtype = pace.sizes.dtype
    active = mean(_vector(jax.tree.map(lambda leaf: jnp.sum(abs(leaf)), gradient), dtype)) > 0
    moving = (pace.shares > 0) | active
    counts = _vector(jax.tree.map(lambda leaf: float(leaf.size), gradient), dtype)
    counts = jnp.where(moving & (pace.sizes > 0), counts, 0)
    typical = jnp.sum(counts * pace.sizes) / jnp.maximum(jnp.sum(counts), 1)
    shares = jnp.maximum(pace.sizes / jnp.where(typical > 0, typical, 1), 1)
    idle_steps = jnp.where(moving & ~active, pace.idle_steps + 1, 0)
    return pace._replace(shares=jnp.where(moving, shares, 0), idle_steps=idle_steps), typical


def times(factors: jax.Array, tree: PyTree) -> PyTree:
    """Each leaf times its entry of `factors`."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [factors[i] * leaf for i, leaf in enumerate(leaves)])


def first_alpha(
    supported: jax.Array, typical_size: jax.Array, total_steps: int | jax.Array | None
) -> jax.Array:
    """What the sizes suggest, within a few times the step that one batch has `supported`.

    One batch supports very little where its curvature is its own, as with BatchNorm. A short run
    could not make up for such a start, so there the sizes may raise it further.
    """
    suggested = _REACH * typical_size / jnp.sqrt(horizon(total_steps, supported.dtype)[0])
    least = jnp.minimum(suggested / _DISCORD, _DISCORD * supported)
    return jnp.maximum(jnp.clip(suggested, supported, _GAIN * supported), least)


def schedule(step: jax.Array, total_steps: int | jax.Array | None) -> jax.Array:
    """The factor for warm-up and decay at `step`, which counts from 1."""
    length, warmup = horizon(total_steps, step.dtype)
    decay = jnp.maximum(length - step + 1, 1) / (length + 1 - warmup)
    return jnp.minimum(step / warmup, 1 if total_steps is None else decay)


def horizon(total_steps: int | jax.Array | None, dtype: jnp.dtype) -> tuple[jax.Array, jax.Array]:
    """The length of the run and of its warm-up."""
    length = jnp.asarray(_OPEN_HORIZON if total_steps is None else total_steps, dtype)
    return length, jnp.maximum(_WARMUP_FRACTION * length, 1)


def scales(rate_scale: PyTree, params: PyTree, count: jax.Array) -> jax.Array:
    """The user's factor for each leaf, after `count` steps."""
    factors = jax.tree.map(lambda factor: options.at_step(factor, count), rate_scale)
    try:
        return _vector(jax.tree.broadcast(factors, params), trees.scalar_dtype(params))
    except ValueError as error:
        raise ValueError(
            "rate_scale must be a number, a schedule, or a tree of them in which each stands for a "
            f"subtree of params. It is {jax.tree.structure(rate_scale)}, and params is "
            f"{jax.tree.structure(params)}."
        ) from error
