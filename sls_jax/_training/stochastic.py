"""A direction and the line search, ready to use."""

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from sls_jax._core import trees
from sls_jax._core.transition import LinesearchState
from sls_jax._core.types import PyTree, Scalar
from sls_jax._training import options
from sls_jax._training.transformation import scale_by_stochastic_linesearch
from sls_jax._training.trial_inputs import penalised, trial_inputs, with_decay


class StochasticLinesearchState(NamedTuple):
    direction: optax.OptState
    linesearch: LinesearchState


def stochastic_linesearch(
    direction: optax.GradientTransformation | None = None,
    init_alpha: Scalar = 1.0,
    max_alpha: Scalar = math.inf,
    init_delta: Scalar | None = None,
    theta: Scalar = 0.5,
    gamma: Scalar = 2.0,
    *,
    accelerate: bool = True,
    gradient_fallback: bool = False,
    weight_decay: options.Scheduled | None = None,
    axis_name: Hashable | None = None,
) -> optax.GradientTransformationExtraArgs:
    """`direction` followed by `scale_by_stochastic_linesearch`, which takes the other arguments.

    Unlike a bare chain, it holds the direction's state still on a batch that is not finite, and
    `accelerate` is on. With `optax.lbfgs(linesearch=None)` as the direction, it also forgets a
    rejected step, and clears a memory that no longer gives a descent direction.

    Args:
        direction: Turns gradients into a negated descent direction. By default `optax.sgd(1.0)`.
        weight_decay: Minimise the loss plus ½·weight_decay·‖params‖². The direction receives the
            gradient of that sum, so it must add no decay of its own. It may be a schedule. Arrays
            that are frozen earlier in the chain do not decay.

    Examples:
        >>> import jax.numpy as jnp, sls_jax as sls
        >>> opt, params = sls.stochastic_linesearch(), jnp.zeros(2)
        >>> step, opt_state = sls.make_step(lambda x: jnp.sum((x - 3) ** 2), opt), opt.init(params)
        >>> for _ in range(5):
        ...     params, opt_state, info = step(params, opt_state)
        >>> print(params)
        [3. 3.]
    """
    chooser = optax.with_extra_args_support(optax.sgd(1.0) if direction is None else direction)
    search = scale_by_stochastic_linesearch(
        init_alpha,
        max_alpha,
        init_delta,
        theta,
        gamma,
        accelerate=accelerate,
        gradient_fallback=gradient_fallback,
        weight_decay=weight_decay,
        axis_name=axis_name,
    )

    def init(params: PyTree) -> StochasticLinesearchState:
        return StochasticLinesearchState(chooser.init(params), search.init(params))

    def update(
        updates: PyTree, state: StochasticLinesearchState, params: PyTree = None, **keywords: Any
    ) -> tuple[PyTree, StochasticLinesearchState]:
        value, grad, value_fn = trial_inputs(params, keywords)
        if weight_decay is not None:
            count = state.linesearch.num_trials + state.linesearch.num_skipped
            decay = options.at_step(weight_decay, count)
            free = jax.tree.map(_unless_frozen, updates, grad, params, is_leaf=trees.is_none)
            updates = with_decay(updates, free, decay)
            value, grad, value_fn = penalised(decay, params, value, grad, value_fn)
        updates = trees.without_float0(updates)
        finite = trees.all_finite((value, updates))

        resolved = keywords | {"value": value, "grad": grad, "value_fn": value_fn}
        resolved.pop("all_params", None)
        updates, advanced = chooser.update(updates, state.direction, params, **resolved)
        # A finite gradient can still overflow a second moment.
        finite &= trees.all_finite(advanced) | ~trees.all_finite(state.direction)
        if axis_name is not None:
            finite = jax.lax.pmin(finite.astype(jnp.int32), axis_name) > 0
        updates, linesearch = search.update(updates, state.linesearch, params, **keywords)
        kept = _next_direction_state(state.direction, advanced, finite, linesearch)
        return updates, StochasticLinesearchState(kept, linesearch)

    return optax.GradientTransformationExtraArgs(init, update)


def _unless_frozen(update: jax.Array | None, grad: jax.Array, param: jax.Array) -> jax.Array:
    """The parameter, with zeros where an earlier link of the chain has zeroed its gradient."""
    if update is None or update is grad or not trees.is_inexact(param):
        return param
    return jnp.where((update != 0) | ((grad == 0) & jnp.any(update != 0)), param, 0)


def _next_direction_state(
    before: PyTree, after: PyTree, finite: jax.Array, linesearch: LinesearchState
) -> PyTree:
    """Moments advance on every finite batch: rewinding them on a rejection is far slower.

    L-BFGS is the opposite. A step that did not move gives it a pair with no displacement, from
    which it concludes that the inverse Hessian is zero.
    """

    def is_lbfgs(node: Any) -> bool:
        return isinstance(node, optax.ScaleByLBFGSState)

    def choose(old: PyTree, new: PyTree) -> PyTree:
        if is_lbfgs(old):
            new = trees.select(linesearch.accepted, new, old)
            new = trees.select(linesearch.skipped, optax.tree.zeros_like(old), new)
        kept = trees.select(finite, new, old)
        return jax.tree.map(lambda k, o: k.astype(jnp.asarray(o).dtype), kept, old)

    return jax.tree.map(choose, before, after, is_leaf=is_lbfgs)
