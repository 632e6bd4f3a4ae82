"""`argmin`: a fit as a pure function of arrays, for `jit`, `vmap` and `grad`."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sls_jax._core.backend import varying_as
from sls_jax._core.result import Status
from sls_jax._core.types import PyTree
from sls_jax._curvature import hessian
from sls_jax._objective import loss_checks, placement, programs, tracing, user_data
from sls_jax._objective.constraints import Constraints
from sls_jax._objective.flatten import Layout
from sls_jax._objective.mean_loss import Loss
from sls_jax._objective.sources import as_key
from sls_jax._solve import implicit
from sls_jax._solve.plan import check_limits, prepared, seed_of
from sls_jax._solve.solver import solver
from sls_jax._stopping import certificate
from sls_jax._stopping.site import Landscape
from sls_jax.methods import _newton


class Fit(NamedTuple):
    """What `argmin` returns. Every field is made of arrays.

    Attributes:
        params: The last accepted point.
        value: The mean loss there, with the penalties.
        success: Whether the tolerance was met.
        passes: All evaluations of one example, divided by N.
    """

    params: PyTree
    value: jax.Array
    success: jax.Array
    passes: jax.Array


@placement.with_auto_axes
def argmin(
    loss: Loss,
    params: PyTree,
    data: Any = None,
    args: tuple[Any, ...] = (),
    *,
    bounds: tuple[PyTree, PyTree] | None = None,
    l1: PyTree = None,
    penalty: Callable[..., jax.Array] | None = None,
    weights: Any = None,
    tol: float | None = None,
    max_passes: float | None = None,
    key: jax.Array | int | None = None,
) -> Fit:
    """Minimise the mean of `loss` over `data`, as a function that JAX can transform.

    The arguments are those of `minimize`, except that the data must be arrays in memory. A traced
    value cannot raise an error, so NaN data or a negative weight makes `success` false.

    The fit is differentiable in `data`, `args`, `weights`, `bounds`, `l1` and whatever the loss and
    the penalty close over. The derivative of a fit that has not converged is NaN.

    Args:
        max_passes: With few parameters, the default is enough for 100 of Newton's steps. With
            many, it is 10,000.

    Examples:
        >>> import jax, jax.numpy as jnp, sls_jax as sls
        >>> def mean(y):
        ...     return sls.argmin(lambda m, y: (m - y) ** 2, 0.0, y).params
        >>> print(jax.vmap(mean)(jnp.array([[1.0, 3.0], [2.0, 6.0]])))
        [2. 4.]
        >>> print(jax.grad(mean)(jnp.array([1.0, 3.0])))
        [0.5 0.5]
    """
    if callable(data):
        raise TypeError("argmin needs arrays. Draw a sample from the stream, or use minimize.")
    check_limits(max_passes, None, tol)
    layout, (loss, data, loss_args) = Layout.of(params), prepared(loss, data, args, None)
    user_data.check_on_host(data)
    example = user_data.example_of(data)
    traced = loss_checks.traced(loss, layout.like, example, loss_args)
    extra = tracing.hoisted(penalty or (lambda *_: 0.0), layout.like, *args)
    rows = loss_checks.affordable_rows(traced.jaxpr, layout.like, example)
    problem = _Problem(traced.program, extra.program, layout, rows, tol, max_passes)
    constraints = Constraints.of(layout, bounds, l1)
    inputs = _Inputs(data, weights, (*loss_args, traced.values), (*args, extra.values), constraints)
    return programs.compiled(_fit, problem)(params, inputs, seed_of(key))


class _Inputs(NamedTuple):
    data: PyTree
    weights: jax.Array | None
    loss_args: tuple[Any, ...]
    penalty_args: tuple[Any, ...]
    constraints: Constraints | None


@dataclasses.dataclass(frozen=True)
class _Problem:
    loss: tracing.Program
    penalty: tracing.Program
    layout: Layout
    rows: int  # that fit in memory at a time
    tol: float | None
    max_passes: float | None

    def mean(self, x: jax.Array, inputs: _Inputs) -> jax.Array:
        """The smooth part of what is minimised."""
        params = self.layout.unflatten(x)

        def loss(example: PyTree) -> jax.Array:
            return self.loss(params, example, *inputs.loss_args).astype(x.dtype)

        if user_data.length(inputs.data) <= self.rows:
            losses = jax.vmap(loss)(inputs.data)
        else:
            losses = lax.map(jax.checkpoint(loss), inputs.data, batch_size=self.rows)
        mean = jnp.average(losses, weights=inputs.weights)
        if inputs.weights is not None:
            mean = jnp.where((inputs.weights >= 0).all(), mean, jnp.nan)
        return (mean + self.penalty(params, *inputs.penalty_args)).astype(x.dtype)

    def by_newton(self, x: jax.Array, inputs: _Inputs) -> implicit.Solution:
        """All rows at once, with none of the sampling that a small fit has no use for."""
        mean = functools.partial(self.mean, inputs=inputs)
        together = max(1, self.rows // user_data.length(inputs.data))
        hessian_at = functools.partial(hessian.of_function, mean, together=together)
        landscape = Landscape(jax.value_and_grad(mean), hessian_at, inputs.constraints, len(x))
        room = _newton.STEPS * (len(x) + 5) if self.max_passes is None else self.max_passes
        tol = jnp.asarray(jnp.finfo(x.dtype).eps if self.tol is None else self.tol, x.dtype)
        end = _newton.descend(landscape, x, tol, int(min(room, 2**30)))
        success = end.status == Status.CONVERGED.code
        return implicit.Solution(
            end.at.x, end.at.value, success, end.passes.astype(x.dtype), end.units
        )

    def by_default_method(self, x: jax.Array, inputs: _Inputs, seed: Any) -> implicit.Solution:
        weights = (
            jnp.ones(user_data.length(inputs.data)) if inputs.weights is None else inputs.weights
        )

        def loss(x: jax.Array, row: PyTree, loss_args: Any, penalty_args: Any) -> jax.Array:
            params = self.layout.unflatten(x)
            return row[1] * self.loss(params, row[0], *loss_args) + self.penalty(
                params, *penalty_args
            )

        bounds, l1 = (
            (None, None)
            if inputs.constraints is None
            else (inputs.constraints[:2], inputs.constraints.l1)
        )
        init, step = solver(loss, max_passes=self.max_passes, tol=self.tol, bounds=bounds, l1=l1)
        given = (inputs.data, weights / weights.mean()), (inputs.loss_args, inputs.penalty_args)
        start = init(x, *given, as_key(seed))
        end = lax.while_loop(lambda state: ~state.done, lambda state: step(state, *given), start)
        units = end._iterate.memory.course.verdict.units
        return implicit.Solution(
            end.params, end.value, end.success, end.passes.astype(x.dtype), units
        )


def _fit(problem: _Problem, params: PyTree, inputs: _Inputs, seed: jax.Array) -> Fit:
    x, size = problem.layout.flatten(params), user_data.length(inputs.data)

    def solve(x: jax.Array, inputs: _Inputs, seed: jax.Array) -> implicit.Solution:
        x = x if inputs.constraints is None else inputs.constraints.project(x)
        # Or `shard_map` would sum the gradients of the fits that share a start.
        x = varying_as(problem.mean(x, inputs) > 0, x)
        if size <= problem.rows and certificate.is_small(len(x), size):
            return problem.by_newton(x, inputs)
        return problem.by_default_method(x, inputs, seed)

    found = implicit.differentiable(solve, problem.mean)(x, inputs, seed)
    return Fit(problem.layout.unflatten(found.x), found.value, found.success, found.passes)
