"""What the optimizers for data loaders share: wide, unitless gradients and finite updates."""

import jax
import jax.numpy as jnp
import optax

from sls_jax._core import trees
from sls_jax._core.types import PyTree, Scalar

_LARGEST = 1e8  # mean size of a unitless gradient; its square must fit in float32


def rms_preconditioner(decay: Scalar) -> optax.GradientTransformation:
    """Adam's division by the root of the second moment."""
    return optax.scale_by_rms(decay, eps=1e-8, eps_in_sqrt=False, bias_correction=True)


def widened(tree: PyTree) -> PyTree:
    """Every leaf in at least float32, with zeros for integers and their `float0` gradients."""

    def widen(leaf: jax.Array) -> jax.Array:
        if trees.is_inexact(leaf):
            return trees.widen(leaf)
        return jnp.zeros(jnp.shape(leaf), jnp.float32)

    return jax.tree.map(widen, tree)


def totals(tree: PyTree) -> jax.Array:
    """The sum of the absolute entries of each leaf."""
    return trees.per_leaf(lambda leaf: jnp.sum(abs(leaf)), tree, trees.scalar_dtype(tree))


def mean_magnitude(tree: PyTree) -> jax.Array:
    """The mean absolute entry of the arrays that are not all zero. Not finite if any is not."""
    sums = totals(tree)
    counts = trees.counts(tree, sums.dtype)
    return jnp.sum(sums) / jnp.maximum(jnp.sum(jnp.where(sums != 0, counts, 0)), 1)


def unitless(gradient: PyTree, magnitude: jax.Array, unit: jax.Array) -> tuple[PyTree, jax.Array]:
    """The gradient over `unit`, and `unit`, which the first magnitude above zero sets for good.

    A preconditioner's ε then means the same whatever the scale of the loss.
    """
    unit = jnp.where(unit > 0, unit, magnitude.astype(unit.dtype))
    factor = 1 / jnp.where(unit > 0, jnp.maximum(unit, magnitude / _LARGEST), 1)
    return jax.tree.map(lambda leaf: leaf * factor.astype(leaf.dtype), gradient), unit


def applicable(updates: PyTree, params: PyTree, allowed: jax.Array | bool = True) -> PyTree:
    """Updates in the parameters' dtypes: zero unless `allowed`, and where they would overflow."""

    def narrow(update: jax.Array, param: jax.Array) -> jax.Array:
        if not trees.is_inexact(param):
            return jnp.zeros_like(param)
        update = update.astype(jnp.result_type(param))
        return jnp.where(allowed & jnp.isfinite(param + update), update, 0)

    return jax.tree.map(narrow, updates, params)
