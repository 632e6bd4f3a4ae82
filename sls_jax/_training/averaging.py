"""A running average of the parameters that forgets at a rate set by its own age."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from sls_jax._core import trees
from sls_jax._core.types import PyTree

_POWER = 12  # step t weighs about t¹², so the last sixth of a run holds nine tenths of the weight


class AverageState(NamedTuple):
    """The running average in an `AdamLinesearchState`, and how many iterates it holds."""

    mean: PyTree
    num_averaged: jax.Array


def initial_average(wide_params: PyTree) -> AverageState:
    return AverageState(optax.tree.zeros_like(wide_params), jnp.zeros((), jnp.int32))


def including(average: AverageState, params: PyTree) -> AverageState:
    mean = jax.tree.map(
        functools.partial(_blend, _weight(average.num_averaged)), average.mean, params
    )
    return AverageState(mean, optax.safe_increment(average.num_averaged))


def eval_params(opt_state: PyTree, params: PyTree) -> PyTree:
    """The parameters to evaluate or save. Go on training with `params`, not with these.

    They are the running average that `adam_linesearch()` and `soap_linesearch()` keep without
    `total_steps`, found in any nesting of the state. If nothing is averaged, they are `params`.

    Examples:
        >>> import jax.numpy as jnp, sls_jax as sls
        >>> params = jnp.ones(2)
        >>> print(sls.eval_params(sls.adam_linesearch().init(params), params))
        [1. 1.]
    """
    for average in trees.find(opt_state, AverageState):
        (count,) = jax.tree.leaves(average.num_averaged)  # flax nnx keeps each array in a box
        try:
            params = jax.tree.map(
                functools.partial(_averaged, _weight(count)),
                _unboxed(average, params),
                params,
                is_leaf=lambda node: isinstance(node, optax.MaskedNode | None),
            )
        except ValueError as error:
            raise ValueError(
                "The optimizer state holds an average of other parameters. Call "
                "eval_params(opt_state, params) with a tree like the one given to opt.init."
            ) from error
    return params


def _unboxed(average: AverageState, params: PyTree) -> PyTree:
    """The mean, in the boxes of `params` and not in those that `nnx.Optimizer` puts around it."""
    if trees.is_array(average.num_averaged):
        return average.mean
    return jax.tree.unflatten(jax.tree.structure(params), jax.tree.leaves(average.mean))


def _weight(num_averaged: jax.Array) -> jax.Array:
    """That of the next iterate."""
    return (_POWER + 1) / (num_averaged.astype(jnp.float32) + _POWER + 1)


def _blend(weight: jax.Array, mean: jax.Array, param: jax.Array) -> jax.Array:
    if not trees.is_inexact(param):
        return mean
    # As a difference, so that a frozen parameter keeps its value exactly.
    return mean + weight * (jnp.asarray(param, mean.dtype) - mean)


def _averaged(weight: jax.Array, mean: jax.Array, param: PyTree) -> PyTree:
    if isinstance(mean, optax.MaskedNode | None) or not trees.is_inexact(param):
        return param
    return _blend(weight, mean, param).astype(jnp.result_type(param))
