"""A running average of the parameters that forgets at a rate set by its own age."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sls_jax._core import trees
from sls_jax._core.types import PyTree

_POWER = 3  # step t weighs about t³
# So the average lags by these parts of the way: on a straight path, and on a random walk.
LAG, WALK_LAG = 1 / (_POWER + 2), (2 * _POWER + 3) ** -0.5

Path = tuple[str, ...]


class AverageState(NamedTuple):
    """The running average in an `AdamLinesearchState`, and how many iterates it holds.

    With `planned_steps`, which is `total_steps`, the last iterate is the one to evaluate.
    """

    mean: PyTree
    num_averaged: jax.Array
    planned_steps: jax.Array | None = None


def initial_average(wide_params: PyTree, planned_steps: jax.Array | None) -> AverageState:
    return AverageState(optax.tree.zeros_like(wide_params), jnp.zeros((), jnp.int32), planned_steps)


def including(average: AverageState, params: PyTree) -> AverageState:
    mean = jax.tree.map(
        functools.partial(_blend, next_weight(average.num_averaged)), average.mean, params
    )
    return average._replace(mean=mean, num_averaged=optax.safe_increment(average.num_averaged))


def offset(average: AverageState, wide_params: PyTree) -> PyTree:
    """x − x̄. An infinite entry, such as a mask, stays where it is."""
    return jax.tree.map(
        lambda x, m: jnp.where(jnp.isfinite(x), x - m, 0), wide_params, average.mean
    )


def eval_params(opt_state: PyTree, params: PyTree) -> PyTree:
    """The parameters to evaluate or save. Go on training with `params`, not with these.

    They are the running average that `adam_linesearch()` and `soap_linesearch()` keep, found
    in any nesting of the state. With `total_steps`, or with another optimizer, they are `params`.

    Examples:
        >>> import jax.numpy as jnp, sls_jax as sls
        >>> params = jnp.ones(2)
        >>> print(sls.eval_params(sls.adam_linesearch().init(params), params))
        [1. 1.]
    """
    for average in trees.find(opt_state, AverageState):
        if average.planned_steps is not None:
            continue
        (count,) = jax.tree.leaves(average.num_averaged)  # flax nnx keeps each array in a box
        means, leaves = by_path(average.mean), by_path(params)
        if not means.keys() <= leaves.keys():
            raise ValueError(
                "The optimizer state holds an average of other parameters. Call "
                "eval_params(opt_state, params) with a tree like the one given to opt.init."
            )
        for name, mean in means.items():
            if trees.is_inexact(param := leaves[name]):
                # Runs that vmap or pmap has stacked have one count each.
                weight = jnp.expand_dims(next_weight(count), range(count.ndim, mean.ndim))
                leaves[name] = _blend(weight, mean, param).astype(jnp.result_type(param))
        params = jax.tree.unflatten(jax.tree.structure(params), leaves.values())
    return params


def by_path(tree: PyTree) -> dict[Path, Any]:
    """The leaves, under paths that do not depend on the kinds of container or on flax's boxes."""
    found = {}
    for keys, leaf in jax.tree.leaves_with_path(tree):
        path = tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)
        while path[-1:] == ("value",):
            path = path[:-1]
        found[path] = leaf
    return found


def next_weight(num_averaged: jax.Array) -> jax.Array:
    """That of the next iterate."""
    return (_POWER + 1) / (num_averaged.astype(jnp.float32) + _POWER + 1)


def _blend(weight: jax.Array, mean: jax.Array, param: jax.Array) -> jax.Array:
    if not trees.is_inexact(param):
        return mean
    # As a difference, so that a frozen parameter keeps its value exactly.
    return mean + weight * (jnp.asarray(param, mean.dtype) - mean)
