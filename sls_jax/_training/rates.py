"""The rate of each array of parameters: the measured one, times a share and a schedule."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from sls_jax._core import transition, trees
from sls_jax._core.types import PyTree, Scalar
from sls_jax._training import options
from sls_jax._training.batch_trial import Mean

_SIZE_POWER = 0.8  # an array's rate follows its size, but a size may be arbitrary
_LEAST_SIZE = 0.1  # of the typical one, so that an array that starts tiny can grow
_WARMUP_FRACTION = 0.1  # the rate is measured while it is still too low to do harm
_OPEN_WARMUP = 200  # steps, in a run of unknown length


class PaceState(NamedTuple):
    """The rates in an `AdamLinesearchState`. Each vector has one entry for each leaf.

    Attributes:
        rates: The factor of each leaf's latest step: what a learning rate would have been.
        sizes: The standard deviation of each leaf's first entries.
        shares: Each leaf's multiple of the rate. Zero as long as it has had no gradient.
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


def shared_out(pace: PaceState, gradient: PyTree, mean: Mean) -> PaceState:
    """Large arrays move faster, and constant ones as is typical. Frozen ones play no part."""
    dtype = pace.sizes.dtype
    active = mean(_vector(jax.tree.map(lambda leaf: jnp.sum(abs(leaf)), gradient), dtype)) > 0
    moving = (pace.shares > 0) | active
    counts = _vector(jax.tree.map(lambda leaf: float(leaf.size), gradient), dtype)
    counts = jnp.where(moving & (pace.sizes > 0), counts, 0)
    typical = jnp.sum(counts * pace.sizes) / jnp.maximum(jnp.sum(counts), 1)
    relative = jnp.where(counts > 0, pace.sizes / typical, 1)
    shares = jnp.maximum(relative, _LEAST_SIZE) ** _SIZE_POWER
    idle_steps = jnp.where(moving & ~active, pace.idle_steps + 1, 0)
    return pace._replace(shares=jnp.where(moving, shares, 0), idle_steps=idle_steps)


def times(factors: jax.Array, tree: PyTree) -> PyTree:
    """Each leaf times its entry of `factors`."""
    leaves, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [factors[i] * leaf for i, leaf in enumerate(leaves)])


def schedule(step: jax.Array, total_steps: int | jax.Array | None) -> jax.Array:
    """The factor for warm-up and decay at `step`, which counts from 1."""
    warmup = _warmup(total_steps)
    if total_steps is None:
        return jnp.minimum(step / warmup, 1)
    decay = jnp.maximum(total_steps - step + 1, 1) / (total_steps + 1 - warmup)
    return jnp.minimum(step / warmup, decay)


def _warmup(total_steps: int | jax.Array | None) -> Scalar:
    return _OPEN_WARMUP if total_steps is None else jnp.maximum(_WARMUP_FRACTION * total_steps, 1)


def lasting(pace: PaceState, step: jax.Array, total_steps: int | jax.Array | None) -> jax.Array:
    """The running rate, less early on: the first progress comes easily, and falls like 1/√step."""
    running = jnp.max(pace.rates / jnp.where(pace.shares > 0, pace.shares, 1))
    return running * jnp.sqrt(step / (step + _warmup(total_steps)))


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
