"""A look at the loss before anything runs: is it a scalar, and what does an example cost?"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sls_jax._core import trees
from sls_jax._core.types import PyTree
from sls_jax._objective import jaxprs, tracing

Loss = Callable[..., jax.Array]

_CHUNK_BYTES = 2**28
_MADE, _STEP = 16, 1024  # the work of making a number, and of starting a step


class Cost(NamedTuple):
    rows: int  # the examples that fit in a chunk's memory
    work: int  # roughly, the numbers that one example reads or makes
    shared: int  # the work that depends on the parameters alone, and is done once for a chunk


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


def cost(jaxpr: Any, params: PyTree, example: PyTree) -> Cost:
    first, leaves = len(jax.tree.leaves(params)), jax.tree.leaves(example)
    varying = [0 <= index - first < len(leaves) for index in range(len(jaxprs.input_types(jaxpr)))]
    made, work = _bytes(leaves), 0
    by_example = jaxprs.steps_from(jaxpr, varying)
    for times, kept, read in by_example:
        made += times * _bytes(kept)
        work += times * sum(map(_entries, [*kept, *read]))
    either = [index < first or varies for index, varies in enumerate(varying)]
    shared = max(_block_work(jaxprs.steps_from(jaxpr, either)) - _block_work(by_example), 0)
    # The steps of a loop cost the same however few rows a chunk has.
    shared += _STEP * sum(times for times, _, _ in by_example if times > 1)
    return Cost(max(2, _CHUNK_BYTES // (made + 1)), work, shared)


def _block_work(steps: list[tuple[Any, ...]]) -> int:
    """In numbers that a matrix product reads. One that is made costs more, and so does a step."""
    return sum(
        times * (_STEP + _MADE * sum(map(_entries, kept)) + sum(map(_entries, read)))
        for times, kept, read in steps
    )


def _entries(array: Any) -> int:
    return math.prod(getattr(array, "shape", [0]))


def _bytes(arrays: Sequence[Any]) -> int:
    return sum(_entries(array) * array.dtype.itemsize for array in arrays if _entries(array))
