"""From the keywords of `update` to the value, gradient and loss that a trial needs."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sls_jax._core import transition, trees
from sls_jax._core.types import PyTree, Scalar

ValueFn = Callable[[PyTree], jax.Array]

_KEYWORDS = ("value", "grad", "value_fn")

_HOW_TO_CALL = """
With flax's nnx.Optimizer, call sls.nnx_step(loss, model, optimizer, *batch) in place of nnx.grad
and optimizer.update. With a tree of arrays, write
    value, grad = jax.value_and_grad(value_fn)(params)
    updates, opt_state = opt.update(
        grad, opt_state, params, value=value, grad=grad, value_fn=value_fn)
where value_fn(params) is the loss on the current batch, or let sls.make_step(loss, opt) do it.
flax's TrainState.apply_gradients and a MultiSteps inside optax.chain do not pass these keywords on:
docs/training-loops.md has recipes. For NumPyro's SVI, use sls_jax.numpyro.optimizer(opt)."""

_PARTIAL_TREE = (
    "Inside optax.masked or optax.partition the line search sees only some of the parameters, but "
    "value_fn needs all of them. Add all_params=params to the keywords of update (sls.make_step "
    "does), and leave mask_compatible_extra_args off. To freeze parameters, you can instead put "
    "optax.freeze(mask) before the line search."
)


def trial_inputs(params: PyTree, keywords: dict[str, Any]) -> tuple[jax.Array, PyTree, ValueFn]:
    """`value`, `grad` in the shape of `params`, and `value_fn` as a scalar function of `params`."""
    given = {"params": params} | {name: keywords.get(name) for name in _KEYWORDS}
    if missing := [name for name, argument in given.items() if argument is None]:
        raise TypeError(f"The line search was not given {', '.join(missing)}. {_HOW_TO_CALL}")
    value, grad, loss = (keywords[name] for name in _KEYWORDS)
    if not callable(loss):
        raise TypeError(f"value_fn must be a function of the parameters. {_HOW_TO_CALL}")
    value = scalar_loss(value, "value")
    forwarded = _forwarded(loss, keywords)

    def value_fn(point: PyTree) -> jax.Array:
        return scalar_loss(loss(point, **forwarded), "The result of value_fn")

    if not trees.find(params, optax.MaskedNode):
        return value, grad, value_fn
    everything = keywords.get("all_params")
    if everything is None or trees.find(everything, optax.MaskedNode):
        raise ValueError(_PARTIAL_TREE)
    grad = jax.tree.map(lambda p, g: p if _is_masked(p) else g, params, grad, is_leaf=_is_masked)
    return value, grad, lambda point: value_fn(_completed(point, everything))


def _forwarded(loss: Callable[..., Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """The keywords that `loss` names after its first argument, and the user's rest for `**rest`."""
    parameters = inspect.signature(loss).parameters
    names = set(parameters)
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        names |= keywords.keys() - {*_KEYWORDS, "all_params"}
    return {name: keywords[name] for name in names - set(list(parameters)[:1]) if name in keywords}


def trained_part(
    initialised: PyTree, updates: PyTree, params: PyTree, grad: PyTree, value_fn: ValueFn
) -> tuple[PyTree, PyTree, PyTree, ValueFn]:
    """The other arguments, for just the leaves that are not None in `initialised`.

    An equinox model, with its functions and frozen arrays, is `params` while `opt.init` saw a part.
    """
    if trees.same_structure(initialised, params) and trees.same_structure(updates, params):
        return updates, params, grad, value_fn

    def merged(choose: Callable[..., Any], *others: PyTree) -> PyTree:
        return jax.tree.map(choose, initialised, *others, is_leaf=trees.is_none)

    def or_zero(seen: Any, leaf: Any) -> Any:
        return jnp.zeros_like(seen) if leaf is None else leaf

    updates, grad = (
        merged(lambda seen, leaf: None if seen is None else or_zero(seen, leaf), tree)
        for tree in (updates, grad)
    )
    part = merged(lambda seen, leaf: None if seen is None else leaf, params)

    def whole_fn(point: PyTree) -> jax.Array:
        return value_fn(merged(lambda seen, new, old: old if seen is None else new, point, params))

    return updates, part, grad, whole_fn


def unresolved(value: jax.Array, change: jax.Array, predicted: jax.Array) -> jax.Array:
    """Whether the loss stayed exactly the same because it was rounded more than its dtype shows.

    It may have been computed in a format as coarse as bfloat16, and then cast up or scaled.
    """
    return (change == 0) & (abs(predicted) <= transition.round_off(value.astype(jnp.bfloat16)))


def scalar_loss(output: Any, name: str) -> jax.Array:
    """The loss in `output`, which may be followed by auxiliary output."""
    loss = output[0] if isinstance(output, tuple) and output else output
    if not trees.is_array(loss):
        found = f"a {type(loss).__name__}"
    elif jnp.shape(loss) or jnp.iscomplexobj(loss):
        found = f"{jnp.result_type(loss)}{list(jnp.shape(loss))}"
    else:
        return jnp.asarray(loss)
    raise TypeError(
        f"{name} must be a real scalar, or a tuple that starts with one, but it is {found}. "
        "Take the mean over the batch, and return anything else as (loss, aux)."
    )


def with_decay(grad: PyTree, params: PyTree, weight_decay: Scalar) -> PyTree:
    """The gradient of the loss plus ½·weight_decay·‖params‖²."""

    def add(g: jax.Array | None, param: jax.Array) -> jax.Array | None:
        if g is None or not trees.is_inexact(param):
            return g
        return jnp.asarray(g + weight_decay * param, jnp.result_type(g))

    return jax.tree.map(add, grad, params, is_leaf=trees.is_none)


def penalised(
    weight_decay: Scalar, params: PyTree, value: jax.Array, grad: PyTree, value_fn: ValueFn
) -> tuple[jax.Array, PyTree, ValueFn]:
    """The inputs of a trial, for the loss plus ½·weight_decay·‖params‖²."""

    def penalty(point: PyTree) -> jax.Array:
        return weight_decay / 2 * trees.inner(point, point)

    grad = with_decay(grad, params, weight_decay)
    return value + penalty(params), grad, lambda point: value_fn(point) + penalty(point)


def _is_masked(node: Any) -> bool:
    return isinstance(node, optax.MaskedNode)


def _completed(part: PyTree, whole: PyTree) -> PyTree:
    return jax.tree.map(lambda p, w: w if _is_masked(p) else p, part, whole, is_leaf=_is_masked)
