"""A look at the loss before anything runs: is it a scalar, and what does an example cost?"""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from sls_jax._core import trees
from sls_jax._core.types import PyTree
from sls_jax._objective import sparse_products, tracing
from sls_jax._objective.mean_loss import Loss

_CHUNK_BYTES = 2**28
_COPIES_IN_A_BRANCH = 4


def traced(loss: Loss, params: PyTree, example: PyTree, args: tuple[Any, ...]) -> tracing.Traced:
    """The loss as it is now. Call its program as `program(params, example, *args, values)`."""

    def checked(*arguments: Any) -> jax.Array:
        value = loss(*arguments)
        if not trees.is_array(value) or jnp.shape(value) != ():
            shapes = jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", value)
            raise ValueError(
                f"loss(params, example) must return a scalar, but it returned {shapes}. It is "
                "given one example, not a batch. Sum over any other axes, and return nothing else."
            )
        if not jnp.issubdtype(jnp.result_type(value), jnp.floating):
            raise TypeError(f"The loss must be real floating point, not {jnp.result_type(value)}.")
        return value

    return tracing.hoisted(checked, params, example, *args)


def affordable_rows(closed: Any, params: PyTree, example: PyTree) -> int:
    """How many examples fit in a chunk, judging by the arrays that the loss makes from each."""
    first, count = (len(jax.tree.leaves(tree)) for tree in (params, example))
    inputs = closed.jaxpr.invars[first : first + count]
    return max(2, _CHUNK_BYTES // (_bytes(inputs) + _bytes_made_from(inputs, closed.jaxpr) + 1))


def _bytes(variables: Sequence[Any]) -> int:
    arrays = (variable.aval for variable in variables if hasattr(variable.aval, "shape"))
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays)


def _bytes_made_from(inputs: Sequence[Any], jaxpr: Any) -> int:
    """What depends on the parameters alone, such as a penalty, is made once for a whole chunk."""
    varying, total = set(inputs), 0
    for equation in jaxpr.eqns:
        varies = [isinstance(given, Var) and given in varying for given in equation.invars]
        if not any(varies):
            continue
        if equation.primitive.name == "cond" and varies[0]:
            # Each example takes its own branch, with its own copy of whatever the branches read.
            shared = sparse_products.entry_types(equation)
            varies = [given.aval not in shared for given in equation.invars]
            total += _COPIES_IN_A_BRANCH * _bytes(list(itertools.compress(equation.invars, varies)))
        varying.update(equation.outvars)
        found = [p for p in jax.tree.leaves(equation.params) if hasattr(p, "eqns")]
        total += 0 if found else _bytes(equation.outvars)
        for inner in (getattr(p, "jaxpr", p) for p in found):
            # Calls, loops and branches all take the last of their equation's inputs.
            pairs = zip(reversed(inner.invars), reversed(varies), strict=False)
            steps = equation.params.get("length", 1)  # a gradient keeps every step of a scan
            total += steps * _bytes_made_from([given for given, flag in pairs if flag], inner)
    return total
