"""Arrays of parameters seen as matrices."""

import math

import jax
import jax.numpy as jnp
from jax import lax

_POWER_STEPS = 12


def row_axes(shape: tuple[int, ...]) -> int:
    """How many leading axes form the rows: as many as make the matrix most nearly square.

    This separates the inputs of a convolution or of attention from its outputs, in any layout.
    """
    splits = range(1, len(shape))
    return min(splits, key=lambda at: math.prod(shape[:at]) + math.prod(shape[at:]), default=0)


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    at = row_axes(shape)
    return math.prod(shape[:at]), math.prod(shape[at:])


def structure(centred: jax.Array) -> jax.Array:
    """The largest singular value, over that of independent entries with the same variance.

    It is at most about 1 for a random initialisation (Marchenko–Pastur), and training raises it.
    """
    rows, columns = matrix_shape(centred.shape)
    axes = tuple(range(centred.ndim))
    at = row_axes(centred.shape)
    unit = centred / jnp.sqrt(jnp.mean(centred**2))

    # Sums of products, which need no reshaping and so suit any sharding.
    def multiplied(vector: jax.Array) -> jax.Array:
        image = jnp.sum(unit * vector, axes[at:], keepdims=True) / jnp.sqrt(jnp.sum(vector**2))
        return jnp.sum(unit * image, axes[:at], keepdims=True)

    start = jnp.sum(unit**3, axes[:at], keepdims=True)
    vector = lax.fori_loop(0, _POWER_STEPS, lambda _, vector: multiplied(vector), start)
    return jnp.sum(vector**2) ** 0.25 / (rows**0.5 + columns**0.5)
