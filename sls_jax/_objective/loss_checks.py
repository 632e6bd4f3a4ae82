"""A look at the loss before anything runs: is it a scalar, and what does an example cost?"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from sls_jax._core.types import PyTree
from sls_jax._objective.flatten import Layout
from sls_jax._objective.mean_loss import Loss

_MARK = 7919  # a batch size that no other axis is likely to have
_CHUNK_BYTES = 2**28


def affordable_rows(loss: Loss, layout: Layout, example: PyTree, args: tuple[Any, ...]) -> int:
    """How many examples fit in a chunk, judging by the arrays that the loss makes for each."""
    batch = jax.tree.map(lambda e: jax.ShapeDtypeStruct((_MARK, *e.shape), e.dtype), example)
    params = layout.structure.unflatten(layout.leaves)
    jaxpr = _losses.trace(loss, params, batch, args).jaxpr.jaxpr
    return max(2, _CHUNK_BYTES * _MARK // (_batched_bytes(jaxpr.invars) + _made_bytes(jaxpr) + 1))


@functools.partial(jax.jit, static_argnames="loss")
def _losses(loss: Loss, params: PyTree, batch: PyTree, args: tuple[Any, ...]) -> jax.Array:
    def checked(example: PyTree) -> jax.Array:
        value = loss(params, example, *args)
        if not isinstance(value, jax.Array | float) or jnp.shape(value) != ():
            raise ValueError(
                "loss(params, example) must return a scalar, but it returned "
                f"{jax.tree.map(jax.typeof, value)}. It is given one example, not a batch. Sum "
                "over any other axes, and return nothing else."
            )
        if not jnp.issubdtype(jnp.result_type(value), jnp.floating):
            raise TypeError(f"The loss must be real floating point, not {jnp.result_type(value)}.")
        return jnp.asarray(value)

    return jax.vmap(checked)(batch)


def _batched_bytes(variables: list[Any]) -> int:
    batched = (v.aval for v in variables if _MARK in getattr(v.aval, "shape", ()))
    return sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in batched)


def _made_bytes(jaxpr: Any) -> int:
    total = 0
    for equation in jaxpr.eqns:
        inner = [p for p in jax.tree.leaves(equation.params) if hasattr(p, "eqns")]
        total += sum(map(_made_bytes, inner)) if inner else _batched_bytes(equation.outvars)
    return total
