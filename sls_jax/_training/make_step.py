"""A loss and an optimizer, wired into a compiled training step."""

import functools
import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import optax
from jax import lax

from sls_jax._core import trees
from sls_jax._core.checks import require_count
from sls_jax._core.transition import LinesearchState
from sls_jax._core.types import PyTree
from sls_jax._training.diagnose import MULTI_STEPS, under_multi_steps
from sls_jax._training.trial_inputs import ValueFn, scalar_loss


class StepInfo(NamedTuple):
    """What the loss returned before the step.

    Attributes:
        value: The loss.
        aux: Its auxiliary output, or None. With micro-batches it has one row for each, in order.
        state: The mutable state for the next step, or None.
    """

    value: jax.Array
    aux: PyTree
    state: PyTree


Step = Callable[..., tuple[PyTree, optax.OptState, StepInfo]]


def make_step(
    loss: Callable[..., Any],
    opt: optax.GradientTransformation,
    *,
    micro_batches: int = 1,
    axis_name: Hashable | None = None,
) -> Step:
    """Make the compiled `step(params, opt_state, *batch, **keywords) -> params, opt_state, info`.

    `loss(params, *batch, **keywords)` returns `value` or `(value, aux)`. The gradient and the
    trial get the same arguments, so they see the same dropout masks. Two keywords are special:

    - `key` is folded with the index of the micro-batch and of the replica, if there are any.
    - With `state`, such as BatchNorm's statistics, the loss returns `(value, state)` or
      `(value, state, aux)`. It advances once a step, never in a trial, and not on a NaN batch.

    `info` has the fields `value`, `aux` and `state`.

    Args:
        loss: The mean loss of a batch.
        opt: Any optax optimizer, with a line search or without.
        micro_batches: Split the arrays of `batch` into so many equal parts along their first axis,
            and evaluate one at a time to save memory. The trial covers them all.
        axis_name: The `pmap` or `shard_map` axis over which to average the loss, its gradient and
            `state`. `aux` stays each replica's own.

    Examples:
        >>> import jax.numpy as jnp, sls_jax as sls
        >>> opt, params = sls.stochastic_linesearch(), jnp.zeros(())
        >>> step = sls.make_step(lambda w, x, y: jnp.mean((w * x - y) ** 2), opt)
        >>> opt_state, x = opt.init(params), jnp.array([1.0, -1.0])
        >>> for _ in range(5):
        ...     params, opt_state, info = step(params, opt_state, x, 2 * x)
        >>> print(params, info.value)
        2.0 0.0
    """
    require_count("micro_batches", micro_batches)
    if not (callable(loss) and hasattr(opt, "update")):
        raise TypeError("make_step takes the loss function first and an optax optimizer second.")
    evaluate = functools.partial(_evaluate, loss, axis_name)
    if micro_batches > 1:
        evaluate = functools.partial(_accumulate, evaluate, micro_batches)
    if axis_name is not None:
        evaluate = functools.partial(_average, evaluate, axis_name)

    @jax.jit
    def compiled(
        params: PyTree, opt_state: optax.OptState, batch: tuple, keywords: dict[str, Any]
    ) -> tuple[PyTree, optax.OptState, StepInfo]:
        if under_multi_steps(opt_state):
            warnings.warn(MULTI_STEPS, stacklevel=1)

        def with_info(point: PyTree) -> tuple[jax.Array, StepInfo]:
            info = evaluate(point, batch, keywords)
            return info.value, info

        grad, info = jax.grad(with_info, has_aux=True, allow_int=True)(params)
        grad = optax.tree.conj(trees.without_float0(grad))
        updates, opt_state = searched_update(
            opt, opt_state, params, info.value, grad, lambda point: with_info(point)[0]
        )
        if info.state is not None:
            info = info._replace(state=finite_state(info.value, info.state, keywords["state"]))
        return trees.moved(params, updates), opt_state, info

    def step(
        params: PyTree, opt_state: optax.OptState, /, *batch: PyTree, **keywords: Any
    ) -> tuple[PyTree, optax.OptState, StepInfo]:
        if any(map(callable, jax.tree.leaves(params))):
            raise TypeError(
                "params holds functions as well as arrays. Split an equinox model with params, "
                "static = eqx.partition(model, eqx.is_inexact_array), and call "
                "eqx.combine(params, static) in the loss."
            )
        return compiled(params, opt_state, batch, keywords)

    return step


def searched_update(
    opt: optax.GradientTransformation,
    opt_state: optax.OptState,
    params: PyTree,
    value: jax.Array,
    grad: PyTree,
    value_fn: ValueFn,
) -> tuple[PyTree, optax.OptState]:
    """`opt.update` with the keywords that it takes."""
    if isinstance(opt, optax.GradientTransformation):  # MultiSteps is none, yet passes keywords on
        opt = optax.with_extra_args_support(opt)
    ours = own_keywords(opt_state, params)
    return opt.update(grad, opt_state, params, value=value, grad=grad, value_fn=value_fn, **ours)


def own_keywords(opt_state: optax.OptState, params: PyTree) -> dict[str, PyTree]:
    """Those that only our line searches take. optax's own refuse them."""
    return {"all_params": params} if trees.find(opt_state, LinesearchState) else {}


def _evaluate(
    loss: Callable[..., Any], axis_name: Hashable, params: PyTree, batch: tuple, keywords: dict
) -> StepInfo:
    # Fresh containers, so that a loss that mutates its arguments (flax nnx and equinox do) leaves
    # them as they were for the trial.
    params, batch, fresh = jax.tree.map(lambda leaf: leaf, (params, batch, keywords))
    output = loss(params, *batch, **fresh)
    value = scalar_loss(output, "The result of the loss")
    rest, state = list(output[1:]) if isinstance(output, tuple) else [], None
    if keywords.get("state") is not None:
        state = rest.pop(0) if rest else None
        chex.assert_trees_all_equal_structs(
            keywords["state"],
            state,
            custom_message="A loss that is given state must return (value, state) or (value, "
            "state, aux), with a state of the same structure.",
            exception_type=TypeError,
        )
    if axis_name is not None:  # in every micro-batch: `shard_map` wants a scan's carry replicated
        state = _mean(state, axis_name)
    return StepInfo(value, rest[0] if len(rest) == 1 else tuple(rest) or None, state)


def _accumulate(
    evaluate: Callable[..., StepInfo],
    count: int,
    params: PyTree,
    batch: tuple,
    keywords: dict[str, Any],
) -> StepInfo:
    shapes = [jnp.shape(leaf) for leaf in jax.tree.leaves(batch)]
    if not shapes or any(not shape or shape[0] % count for shape in shapes):
        raise ValueError(
            f"micro_batches={count} must divide the first axis of every positional array, but the "
            f"shapes are {shapes}. Pass whatever is not part of the batch by keyword."
        )
    # On a mesh a part is every count-th example, so that a sharded batch stays where it is, unless
    # the auxiliary output has axes, in which the order of the examples might show.
    interleaved = not jax.typeof(jax.tree.leaves(batch)[0]).sharding.mesh.empty
    if interleaved:
        parts = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]).swapaxes(0, 1), batch)
        first = jax.tree.map(lambda x: x[0], parts)
        aux = jax.eval_shape(lambda: evaluate(params, first, keywords).aux)
        interleaved = not any(leaf.shape for leaf in jax.tree.leaves(aux))
    if not interleaved:
        parts = jax.tree.map(functools.partial(_consecutive, count), batch)

    @jax.checkpoint  # or the gradient would keep the activations of all parts
    def one(state: PyTree, indexed: tuple[jax.Array, tuple]) -> tuple[PyTree, tuple]:
        index, part = indexed
        current = keywords if state is None else keywords | {"state": state}
        info = evaluate(params, part, _with_folded_key(current, index))
        return info.state, (info.value, info.aux)

    state, (values, aux) = lax.scan(one, keywords.get("state"), (jnp.arange(count), parts))
    return StepInfo(jnp.mean(values), aux, state)


def _consecutive(count: int, array: jax.Array) -> jax.Array:
    spec = jax.typeof(array).sharding.spec  # names only explicit axes
    sharding = jax.sharding.PartitionSpec(None, *spec) if any(spec) else None
    return jnp.reshape(array, (count, len(array) // count, *array.shape[1:]), out_sharding=sharding)


def _average(
    evaluate: Callable[..., StepInfo],
    axis_name: Hashable,
    params: PyTree,
    batch: tuple,
    keywords: dict[str, Any],
) -> StepInfo:
    # An identity whose derivative is averaged. Under pmap, the gradient of a mean over replicas
    # would otherwise be each replica's own.
    shared = jax.custom_jvp(lambda tree: tree)
    shared.defjvp(lambda primals, tangents: (primals[0], _mean(tangents[0], axis_name)))
    info = evaluate(shared(params), batch, _with_folded_key(keywords, lax.axis_index(axis_name)))
    return info._replace(value=_mean(info.value, axis_name))


def _mean(tree: PyTree, axis_name: Hashable) -> PyTree:
    return jax.tree.map(lambda x: lax.pmean(x, axis_name) if trees.is_inexact(x) else x, tree)


def _with_folded_key(keywords: dict[str, Any], index: jax.Array) -> dict[str, Any]:
    if keywords.get("key") is None:
        return keywords
    return keywords | {"key": jax.tree.map(lambda k: jax.random.fold_in(k, index), keywords["key"])}


def finite_state(value: jax.Array, after: PyTree, before: PyTree) -> PyTree:
    """Statistics ignore a NaN batch. Counters and keys go on, so the next draw differs."""
    # A statistic that was already infinite, such as a running minimum, must not block the rest.
    finite = jnp.isfinite(value) & (trees.all_finite(after) | ~trees.all_finite(before))
    return jax.tree.map(
        lambda new, old: jnp.where(finite, new, old) if trees.is_inexact(new) else new,
        after,
        before,
    )
