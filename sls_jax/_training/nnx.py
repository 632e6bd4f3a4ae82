"""A training step for flax nnx, whose models change in place."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sls_jax._core.types import PyTree
from sls_jax._training.make_step import finite_state, own_keywords
from sls_jax._training.trial_inputs import scalar_loss


def nnx_step(
    loss: Callable[..., Any], model: Any, optimizer: Any, /, *batch: Any, **keywords: Any
) -> Any:
    """Update a flax nnx model and its `nnx.Optimizer` in place, and return what the loss returned.

    `loss(model, *batch, **keywords)` returns `value` or `(value, aux)`. Each evaluation gets its
    own copy of the arguments, so trials see the gradient's dropout masks. Random streams and
    statistics advance once a step, and statistics ignore a NaN batch. Call it inside `nnx.jit`.
    """
    from flax import nnx

    if not isinstance(optimizer, nnx.Optimizer):
        raise TypeError("nnx_step takes the loss, the model, an nnx.Optimizer and then the batch.")
    arguments, mutable = (model, batch, keywords), nnx.All(nnx.Variable, nnx.Not(nnx.Param))
    graph, state = nnx.split(arguments)
    state, params = jax.tree.map(lambda leaf: leaf, (state, nnx.state(model, optimizer.wrt)))

    def value_fn(point: PyTree) -> tuple[jax.Array, tuple[Any, PyTree]]:
        copies = nnx.merge(graph, jax.tree.map(lambda leaf: leaf, state))
        nnx.update(copies[0], point)
        output = loss(copies[0], *copies[1], **copies[2])
        return scalar_loss(output, "The result of the loss"), (output, nnx.state(copies, mutable))

    (value, (output, advanced)), grad = jax.value_and_grad(value_fn, has_aux=True)(params)
    before = _filled_in(nnx.state(arguments, mutable), advanced)
    nnx.update(arguments, finite_state(value, advanced, before))
    grad, ours = optax.tree.conj(grad), own_keywords(optimizer.opt_state, params)
    optimizer.update(
        model, grad, value=value, grad=grad, value_fn=lambda point: value_fn(point)[0], **ours
    )
    return output


def _filled_in(before: PyTree, after: PyTree) -> PyTree:
    """`before` in the layout of `after`. A model may gain or reshape a variable, as `sow` does."""
    known = dict(jax.tree.leaves_with_path(before))

    def earlier(path: tuple, new: jax.Array) -> jax.Array:
        old = known.get(path, new)
        return old if jnp.shape(old) == jnp.shape(new) else new

    return jax.tree.map_with_path(earlier, after)
