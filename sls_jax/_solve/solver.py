"""The pure solver: a method, its budget and its record, as `init` and `step`."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from sls_jax._core import trees
from sls_jax._core.checks import refusing_derivative
from sls_jax._core.types import PyTree
from sls_jax._objective import placement, user_data
from sls_jax._objective.flatten import Layout
from sls_jax._objective.loss_checks import Loss
from sls_jax._objective.sources import Arrays
from sls_jax._objective.user_data import prepared
from sls_jax._objective.weights import attached
from sls_jax._solve.plan import Inputs, Limits, Plan, check_limits, seed_of
from sls_jax._solve.state import Progress, SolverState
from sls_jax.methods._base import Method
from sls_jax.methods._names import resolve

_without_derivative = refusing_derivative(
    "solver cannot be differentiated: the derivative of its trials is not that of the minimum. "
    "Use sls.argmin, or apply jax.lax.stop_gradient to what you give the solver."
)


class Solver(NamedTuple):
    init: Callable[..., SolverState]
    step: Callable[..., SolverState]


def solver(
    loss: Loss,
    method: str | Method = "auto",
    *,
    max_passes: float | None = None,
    max_samples: float | None = None,
    tol: float | None = None,
    bounds: Any = None,
    l1: PyTree = None,
    penalty: Loss | None = None,
    weights: Any = None,
    axis_name: Hashable | None = None,
) -> Solver:
    """What `minimize` runs, as two pure functions for your own `jit`, `scan` and `vmap`.

    `init(params, data, args=(), key=None)` returns a state, and `step(state, data, args=())` makes
    one trial. Give both the same data and `args`: arrays, or a stream. The state has `params`,
    `value`, `linesearch`, `status`, `done`, `success`, `passes` and `samples`.
    It cannot be differentiated: use `argmin` for that.

    Args:
        axis_name: The `pmap` or `shard_map` axis over which the data is split, in equal parts.
            Replicas need the same parameters and key. The other arguments are those of `minimize`.
    """
    chosen = resolve(method)
    check_limits(max_passes, max_samples, tol)

    def problem(layout: Layout, data: Any, args: tuple[Any, ...], seed: Any) -> tuple[Plan, Inputs]:
        example_loss, data, args = prepared(loss, data, args, None)
        data = attached(data, weights, layout.dtype, axis_name)
        plan, args = Plan.of(example_loss, chosen, layout, data, args, axis_name, penalty)
        # However the data is sharded, it is one part here, and the compiler splits the work.
        source = (
            plan.stream(data, seed) if callable(data) else Arrays(data, seed, plan.chunking(data))
        )
        return plan, Inputs(source, args, plan.constraints(bounds, l1))

    @placement.with_auto_axes
    def init(
        params: PyTree, data: Any = None, args: tuple[Any, ...] = (), key: Any = None
    ) -> SolverState:
        params = user_data.as_numpy(params)
        plan, inputs = problem(Layout.of(params), data, args, seed_of(key))
        if inputs.constraints is not None and not trees.is_traced((params, bounds, l1)):
            inputs.constraints.require_inside(
                plan.layout, plan.layout.flatten(placement.to_host(params))
            )
        rows = inputs.source.data if isinstance(inputs.source, Arrays) else inputs.source
        params = plan.terms.checked_start(params, rows, inputs.args, axis_name)
        return SolverState(plan.run(start, _without_data(inputs), params))

    @placement.with_auto_axes
    def step(state: SolverState, data: Any = None, args: tuple[Any, ...] = ()) -> SolverState:
        now = state._progress
        plan, inputs = problem(now.layout, data, args, now.seed)
        limits = plan.limits(now, max_passes, max_samples, tol)
        if now.memory_tag != chosen._memory_tag:
            now = plan.run(rebuilt, _without_data(inputs), now)
        return SolverState(plan.run(_advance, inputs, now, limits))

    return Solver(init, step)


def start(plan: Plan, inputs: Inputs, params: PyTree) -> Progress:
    return plan.split(plan.start(plan.objective(inputs), params))


def rebuilt(plan: Plan, inputs: Inputs, stored: Progress) -> Progress:
    return plan.split(plan.rebuilt(plan.objective(inputs), stored))


def _without_data(inputs: Inputs) -> Inputs:
    """For a program that reads none, wherever it lies."""
    if isinstance(source := inputs.source, Arrays):
        source = Arrays(np.zeros(1), source.seed, source.chunking)
    return inputs._replace(source=source, args=())


def _advance(plan: Plan, inputs: Inputs, now: Progress, limits: Limits) -> Progress:
    """Move until a trial is made or the run ends."""
    inputs, now = _without_derivative((inputs, now))
    if isinstance(source := inputs.source, Arrays):
        inputs = inputs._replace(
            source=user_data.by_shard(source.data, source.seed, source.chunking)
        )
    objective = plan.objective(inputs)
    after, _ = lax.while_loop(
        lambda carry: ~carry[0].done & ~carry[1],
        lambda carry: plan.move(objective, carry[0], limits),
        (now, jnp.bool_(False)),
    )
    return _without_derivative(after)  # a loss may also close over a traced value
