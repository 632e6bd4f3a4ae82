"""`argmin`: a fit as a pure function of arrays, for `jit`, `vmap` and `grad`."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sls_jax._core.backend import varying_as
from sls_jax._core.result import Status
from sls_jax._core.types import PyTree
from sls_jax._fit import finish, hessian, table
from sls_jax._fit.finish import Finish
from sls_jax._fit.preconditioner import MAX_DENSE
from sls_jax._fit.problem import Problem
from sls_jax._objective import placement, programs, user_data
from sls_jax._objective.constraints import Constraints
from sls_jax._objective.flatten import Layout
from sls_jax._objective.loss_checks import Cost, Loss
from sls_jax._objective.sources import as_key
from sls_jax._objective.terms import Terms
from sls_jax._objective.user_data import prepared
from sls_jax._objective.weights import Weighted, attached
from sls_jax._solve import implicit
from sls_jax._solve.batches import in_batches
from sls_jax._solve.plan import check_limits, seed_of
from sls_jax._solve.solver import solver

_DENSE_WORK = 2**28  # numbers in a Hessian of which a whole fit takes less than compiling would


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
    bounds: Any = None,
    l1: PyTree = None,
    penalty: Loss | None = None,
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
        >>> print(jax.vmap(mean)(jnp.array([[1.0, 3.0], [2.0, 6.0]])).round(3))
        [2. 4.]
        >>> print(jax.grad(mean)(jnp.array([1.0, 3.0])).round(3))
        [0.5 0.5]
    """
    if callable(data):
        raise TypeError("argmin needs arrays. Draw a sample from the stream, or use minimize.")
    check_limits(max_passes, None, tol)
    params = user_data.as_numpy(params)
    layout, (loss, data, args) = Layout.of(params), prepared(loss, data, args, None)
    data = attached(data, weights, layout.dtype)
    user_data.check_on_host(data)
    terms, (*own, held), cost = Terms.of(loss, penalty, layout.like, data, args)
    inputs = _Inputs(data, (*own, held._replace(stand_in=None)), Constraints.of(layout, bounds, l1))
    params = terms.checked_start(params, data, inputs.args)
    problem = _Problem(terms, layout, cost, tol, max_passes)
    return programs.compiled(_fit, problem)(params, inputs, seed_of(key))


class _Inputs(NamedTuple):
    data: PyTree
    args: tuple[Any, ...]
    constraints: Constraints | None


@dataclasses.dataclass(frozen=True)
class _Problem:
    terms: Terms
    layout: Layout
    cost: Cost
    tol: float | None
    max_passes: float | None

    def loss(self, x: jax.Array, example: PyTree, args: tuple[Any, ...]) -> jax.Array:
        return self.terms.of_example(self.layout.unflatten(x), example, args).astype(x.dtype)

    def penalty(self, x: jax.Array, args: tuple[Any, ...]) -> jax.Array:
        return jnp.asarray(self.terms.of_params(self.layout.unflatten(x), args), x.dtype)

    def losses(self, x: jax.Array, data: PyTree, args: tuple[Any, ...]) -> jax.Array:
        loss = functools.partial(self.loss, x, args=args)
        if user_data.length(data) <= self.cost.rows:
            return jax.vmap(loss)(data)
        return lax.map(jax.checkpoint(loss), data, batch_size=self.cost.rows)

    def work(self, inputs: _Inputs) -> int:
        return self.cost.shared + self.cost.work * min(
            user_data.length(inputs.data), self.cost.rows
        )

    def mean(self, x: jax.Array, inputs: _Inputs) -> jax.Array:
        """The smooth part of what is minimised."""
        return self.losses(x, inputs.data, inputs.args).mean() + self.penalty(x, inputs.args)

    def masked(self, x: jax.Array, data: Weighted, args: tuple[Any, ...]) -> Weighted:
        """A row with no weight need not have a finite loss, so another row stands in for it.

        The choice does not depend on the weights, so fits that differ only in those share the rows.
        """
        finite = jnp.isfinite(self.losses(x, data.rows, args))
        chosen = jnp.where(finite, jnp.arange(len(finite)), finite.argmax())
        shares = data.shares * jnp.where(finite | (data.shares == 0), 1, jnp.nan)
        return Weighted(jax.tree.map(lambda leaf: leaf[chosen], data.rows), shares)

    def suits_newton(self, rows: int) -> bool:
        """Whether Newton's method goes alone. That spares compiling all of the approach."""
        size, work = self.layout.size, self.cost.shared + rows * self.cost.work
        affordable = (self.max_passes or math.inf) >= table.alone_passes(size)
        cheap = affordable and size <= MAX_DENSE and size * (work + size**2) <= _DENSE_WORK
        return rows <= self.cost.rows and (size <= finish.FEW or cheap)

    def by_newton(self, x: jax.Array, inputs: _Inputs) -> implicit.Solution:
        """All rows at once, with none of the sampling that a small fit has no use for."""

        def with_spread(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            losses = self.losses(x, inputs.data, inputs.args)
            return losses.mean() + self.penalty(x, inputs.args), losses.std()

        def evaluate(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
            (value, spread), gradient = jax.value_and_grad(with_spread, has_aux=True)(x)
            return value, gradient, spread

        mean = functools.partial(self.mean, inputs=inputs)
        products = functools.partial(hessian.of_function, mean, self.work(inputs))
        problem = Problem(evaluate, products, inputs.constraints, len(x))
        room = table.alone_passes(len(x)) if self.max_passes is None else self.max_passes
        tol = jnp.asarray(jnp.finfo(x.dtype).eps if self.tol is None else self.tol, x.dtype)
        end = finish.run(problem, Finish.at(problem, x), tol, int(min(room, 2**30)))
        passes = end.descent.passes.astype(x.dtype)
        success = end.status == Status.CONVERGED.code
        return implicit.Solution(
            end.best.x, end.best.value, success, passes, end.descent.model.scale
        )

    def by_default_method(self, x: jax.Array, inputs: _Inputs, seed: Any) -> implicit.Solution:
        data, args, constraints = inputs
        init, step = solver(
            self.loss,
            max_passes=self.max_passes,
            tol=self.tol,
            bounds=constraints and constraints[:2],
            l1=constraints and constraints.l1,
            penalty=self.terms.penalty and self.penalty,
            weights=data.shares if isinstance(data, Weighted) else None,
        )
        given = data.rows if isinstance(data, Weighted) else data, (args,)
        start = init(x, *given, as_key(seed))
        end = lax.while_loop(lambda state: ~state.done, lambda state: step(state, *given), start)
        scale = end._progress.iterate.memory.finish.descent.model.scale
        return implicit.Solution(
            end.params, end.value, end.success, end.passes.astype(x.dtype), scale
        )


def _fit(problem: _Problem, params: PyTree, inputs: _Inputs, seed: jax.Array) -> Fit:
    x, size = problem.layout.flatten(params), user_data.length(inputs.data)
    if inputs.constraints is not None:
        valid = ~(inputs.constraints.crossed | inputs.constraints.unusable_l1)
        x = jnp.where(valid, inputs.constraints.project(x), jnp.nan)
    if isinstance(inputs.data, Weighted):
        inputs = inputs._replace(data=problem.masked(x, inputs.data, inputs.args))

    def solve(x: jax.Array, inputs: _Inputs, seed: jax.Array) -> implicit.Solution:
        # Or `shard_map` would sum the gradients of the fits that share a start.
        x = varying_as(problem.mean(x, inputs) > 0, x)
        if problem.suits_newton(size):
            return problem.by_newton(x, inputs)
        return problem.by_default_method(x, inputs, seed)

    work, terms = problem.work(inputs), problem.terms
    if terms.loss.hoisted and (terms.penalty is None or terms.penalty.hoisted):
        solve = in_batches(solve, (len(x) + 1) * work + 16 * len(x) ** 2)
    found = implicit.differentiable(solve, problem.mean, work)(x, inputs, seed)
    return Fit(problem.layout.unflatten(found.x), found.value, found.success, found.passes)
