"""The derivative of a fit, by the implicit function theorem.

The slope stays zero for the free parameters, so H·dx = −d(slope). The others move with their bound.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.custom_derivatives import SymbolicZero, zero_from_primal

from sls_jax._core import trees
from sls_jax._core.backend import norm, once
from sls_jax._fit import dense, hessian
from sls_jax._fit.conjugate_gradients import conjugate_gradients

_MOST_DENSE = 128  # parameters up to which the Hessian is formed


class Solution(NamedTuple):
    x: jax.Array
    value: jax.Array
    success: jax.Array
    passes: jax.Array
    scale: jax.Array  # about the Jacobi scaling


def differentiable(
    solve: Callable[..., Solution], smooth: Callable[..., jax.Array], work: int
) -> Callable[..., Solution]:
    """`solve(start, inputs, seed)` minimises `smooth(x, inputs)` under `inputs.constraints`."""
    tied = jax.custom_jvp(lambda found, inputs, start: found)

    def solved(start: jax.Array, inputs: Any, seed: jax.Array) -> Solution:
        return tied(solve(*lax.stop_gradient((start, inputs, seed))), inputs, start)

    def total(x: jax.Array, inputs: Any) -> jax.Array:
        if inputs.constraints is None:
            return smooth(x, inputs)
        return smooth(x, inputs) + inputs.constraints.l1 @ (jnp.sign(x) * x)

    @jax.default_matmul_precision("highest")  # JAX calls this later, outside the fit
    def derivative(primals: Any, tangents: Any) -> tuple[Solution, Solution]:
        found, inputs = tied(*primals), primals[1]
        x, free, (leaves, tree) = found.x, jnp.ones(len(found.x), bool), jax.tree.flatten(inputs)
        changes = dict(enumerate(jax.tree.leaves(tangents[1])))
        changes = {i: t for i, t in changes.items() if not isinstance(t, SymbolicZero)}
        if inputs.constraints is not None:
            lower, upper, l1 = inputs.constraints
            free = (lower < x) & (x < upper) & ((x != 0) | (l1 == 0))

        def with_free_fixed(changed: dict[int, jax.Array]) -> tuple[jax.Array, ...]:
            inputs = jax.tree.unflatten(tree, [changed.get(*pair) for pair in enumerate(leaves)])
            point = x
            if inputs.constraints is not None:
                lower, upper, _ = inputs.constraints
                point = jnp.where(x <= lower, lower, jnp.where(x >= upper, upper, x))
            return point, *jax.value_and_grad(total)(point, inputs)

        # Reverse mode and its transpose, because forward mode fails on a custom_vjp.
        outputs, pullback = jax.vjp(with_free_fixed, {i: leaves[i] for i in changes})
        kept = jax.tree.map(functools.partial(_zero_unless, found.success), changes)
        ((held, change, slope),) = jax.linear_transpose(pullback, outputs)((kept,))
        product = hessian.product(functools.partial(smooth, inputs=inputs), x)
        step = lax.custom_linear_solve(
            lambda v: jnp.where(free, product(free * v), v),
            -(free * slope),
            _inverse(*lax.stop_gradient((x, inputs, found.scale)), smooth, free, work),
            symmetric=True,
        )
        both = jnp.append(held + free * step, change)
        every = sum(change.sum().real.astype(x.dtype) for change in changes.values())
        both += _nan_unless(found.success, jnp.zeros_like(both) + every * _one_through(inputs, x))
        unmoved = zero_from_primal(found, symbolic_zeros=True)
        return found, unmoved._replace(x=both[:-1], value=both[-1])

    tied.defjvp(derivative, symbolic_zeros=True)
    return solved


def _zero_unless(success: jax.Array, change: jax.Array) -> jax.Array:
    """But under `shard_map`, a change that all devices share must stay the same on each."""
    kept = jnp.where(success, change, 0)
    before, after = (jax.typeof(array).update(weak_type=False) for array in (change, kept))
    return kept if before == after else change


def _one_through(inputs: Any, x: jax.Array) -> jax.Array:
    """One, with finite derivatives of every order in every input. Through it, those get NaN too."""
    leaves = trees.inexact_leaves(inputs)
    zeros = (jnp.where(jnp.isfinite(leaf), leaf - lax.stop_gradient(leaf), 0) for leaf in leaves)
    return jnp.exp(sum(zero.sum().real.astype(x.dtype) for zero in zeros))


def _nan_unless(success: jax.Array, change: jax.Array) -> jax.Array:
    """Zero or NaN. In reverse, a fit that nothing depends on adds no NaN to the other fits'."""

    def nan_unless(fine: jax.Array, like: jax.Array) -> jax.Array:
        return jnp.where(fine, jnp.zeros_like(like), jnp.nan)

    return lax.custom_linear_solve(
        lambda v: v,
        change,
        solve=lambda _, v: nan_unless(success, v),
        transpose_solve=lambda _, v: nan_unless(success | (v == 0), v),
    )


def _inverse(
    x: jax.Array,
    inputs: Any,
    scale: jax.Array,
    smooth: Callable[..., jax.Array],
    free: jax.Array,
    work: int,
) -> Callable[[Any, jax.Array], jax.Array]:
    """H⁻¹ among the free parameters. It is zero along redundant directions, as in a softmax."""
    function, eps = functools.partial(smooth, inputs=inputs), jnp.finfo(x.dtype).eps
    if len(x) <= _MOST_DENSE:
        products = functools.partial(hessian.of_function, function, work, x)
        model = dense.resolved(products, x, free)
        directions = model.Q * (free * model.scale)[None]
        rows = jnp.where(model.null, 0, 1 / model.eigenvalues)[:, None] * directions
        return lambda _, vector: (directions @ vector) @ rows

    product = hessian.product(function, x)

    def scaled(vector: jax.Array) -> jax.Array:
        return free * scale * product(free * scale * vector)

    def solve(target: jax.Array) -> jax.Array:
        enough = eps**0.75 * norm(target)
        return conjugate_gradients(
            scaled, target, lambda r: r, lambda now: norm(now.r) <= enough, 10 * len(x)
        ).x

    def by_krylov(_: Any, vector: jax.Array) -> jax.Array:
        size = jnp.maximum(norm(scale * vector), jnp.finfo(x.dtype).tiny)
        target = free * scale * vector / size
        solution = solve(target)
        residual = target - scaled(solution)
        # Round-off leaves a residual of eps times the condition number, however good the solution
        # is. Then a step of iterative refinement measures the error itself.
        correction = once(norm(residual) > eps**0.5, lambda: solve(residual), 0 * residual)
        solved = norm(correction) <= eps**0.25 * norm(solution)
        return jnp.where(solved, size * scale * (solution + correction), jnp.nan)

    return by_krylov
