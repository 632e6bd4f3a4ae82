"""A look at the loss before anything runs: is it a scalar, and what does an example cost?"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Var

from sls_jax._core import trees
from sls_jax._core.types import PyTree
from sls_jax._objective import sparse_products, tracing

Loss = Callable[..., jax.Array]

_CHUNK_BYTES = 2**28
_COPIES_IN_A_BRANCH = 4
_PRODUCTS = "dot_general", "conv_general_dilated", "triangular_solve"


class Cost(NamedTuple):
    rows: int  # the examples that fit in a chunk's memory
    work: int  # roughly, the numbers that one example reads or makes


def traced(loss: Loss, params: PyTree, example: PyTree, args: tuple[Any, ...]) -> tracing.Traced:
    """The loss as it is now. Call its program as `program(params, example, *args, values)`."""
    advice = (
        "It is given one example, not a batch. Sum over any other axes, and return nothing else."
    )
    return tracing.hoisted(_scalar(loss, "loss(params, example)", advice), params, example, *args)


def checked_penalty(penalty: Loss) -> Loss:
    if not callable(penalty):
        raise TypeError(
            f"penalty must be a function penalty(params, *args), but it is {penalty!r}. For a "
            "ridge, write penalty=lambda w: 0.1 * jnp.sum(w**2)."
        )
    return _scalar(penalty, "penalty(params, *args)", "Sum over the parameters.")


def _scalar(function: Loss, name: str, advice: str) -> Loss:
    def checked(*arguments: Any) -> jax.Array:
        value = function(*arguments)
        if not trees.is_array(value) or jnp.shape(value) != ():
            shapes = jax.tree.map(lambda x: f"{jnp.result_type(x)}{list(jnp.shape(x))}", value)
            raise ValueError(f"{name} must return a scalar, but it returned {shapes}. {advice}")
        if not jnp.issubdtype(jnp.result_type(value), jnp.floating):
            raise TypeError(f"{name} must be real floating point, not {jnp.result_type(value)}.")
        return value

    return checked


def cost(closed: Any, params: PyTree, example: PyTree) -> Cost:
    first, count = (len(jax.tree.leaves(tree)) for tree in (params, example))
    inputs = closed.jaxpr.invars[first : first + count]
    made, work = _bytes(inputs), 0
    for times, kept, read in _steps_from(inputs, closed.jaxpr):
        made += times * _bytes(kept)
        work += times * sum(map(_entries, [*kept, *read]))
    return Cost(max(2, _CHUNK_BYTES // (made + 1)), work)


def _entries(variable: Any) -> int:
    return math.prod(getattr(variable.aval, "shape", [0]))


def _bytes(variables: Sequence[Any]) -> int:
    return sum(_entries(v) * v.aval.dtype.itemsize for v in variables if _entries(v))


def _steps_from(inputs: Sequence[Any], jaxpr: Any, times: int = 1) -> Iterator[tuple[Any, ...]]:
    """How often each step runs, the arrays that it makes, and the larger ones that it reads whole.

    What depends on the parameters alone is left out, since it is made once for a whole chunk.
    """
    varying = set(inputs)
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        varies = [isinstance(given, Var) and given in varying for given in equation.invars]
        if not any(varies):
            continue
        if name == "cond" and varies[0]:
            # Each example takes its own branch, with its own copy of whatever the branches read.
            shared = sparse_products.entry_types(equation)
            varies = [given.aval not in shared for given in equation.invars]
            yield times * _COPIES_IN_A_BRANCH, list(itertools.compress(equation.invars, varies)), []
        varying.update(equation.outvars)
        found = [p for p in jax.tree.leaves(equation.params) if hasattr(p, "eqns")]
        if not found:
            yield times, equation.outvars, equation.invars if name in _PRODUCTS else []
        for inner in (getattr(p, "jaxpr", p) for p in found):
            # Calls, loops and branches all take the last of their equation's inputs.
            pairs = zip(reversed(inner.invars), reversed(varies), strict=False)
            steps = equation.params.get("length", 1)  # a gradient keeps every step of a scan
            yield from _steps_from([given for given, flag in pairs if flag], inner, times * steps)
