"""The derivative of a fit, by the implicit function theorem.

The slope stays zero for the free parameters, so H·dx = −d(slope). The others move with their bound.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sls_jax._core.backend import norm
from sls_jax._curvature import dense, hessian
from sls_jax._stopping.certificate import MOST_DENSE


class Solution(NamedTuple):
    x: jax.Array
    value: jax.Array
    success: jax.Array
    passes: jax.Array
    units: jax.Array  # about the root of the Hessian's diagonal


def differentiable(
    solve: Callable[..., Solution], smooth: Callable[[jax.Array, Any], jax.Array]
) -> Callable[..., Solution]:
    """`solve(start, inputs, seed)` minimises `smooth(x, inputs)` under `inputs.constraints`."""
    solved = jax.custom_jvp(solve)

    def total(x: jax.Array, inputs: Any) -> jax.Array:
        if inputs.constraints is None:
            return smooth(x, inputs)
        return smooth(x, inputs) + inputs.constraints.l1 @ (jnp.sign(x) * x)

    @jax.default_matmul_precision("highest")  # JAX calls this later, outside the fit
    def derivative(primals: Any, tangents: Any) -> tuple[Solution, Solution]:
        found, (_, inputs, _), (_, changes, _) = solved(*primals), primals, tangents
        x, free, held = found.x, jnp.ones(len(found.x), bool), jnp.zeros_like(found.x)
        if inputs.constraints is not None:
            (lower, upper, l1), (by_lower, by_upper, _) = inputs.constraints, changes.constraints
            free = (lower < x) & (x < upper) & ((x != 0) | (l1 == 0))
            held = jnp.where(x <= lower, by_lower, jnp.where(x >= upper, by_upper, 0))

        at_inputs = functools.partial(smooth, inputs=inputs)
        slope = jax.jvp(jax.grad(total), (x, inputs), (held, changes))[1]
        product = hessian.product(at_inputs, x)
        inverse = _inverse(*lax.stop_gradient((x, inputs, found.units)), smooth, free)
        step = lax.custom_linear_solve(
            lambda v: jnp.where(free, product(free * v), v),
            -(free * slope),
            inverse,
            symmetric=True,
        )
        trusted = jnp.where(found.success, 1, jnp.nan).astype(x.dtype)
        step = trusted * (held + free * step)
        change = trusted * jax.jvp(total, (x, inputs), (held, changes))[1]
        constant = jnp.zeros((), jax.dtypes.float0), 0 * found.passes, jnp.zeros_like(x)
        return found, Solution(step, change, *constant)

    solved.defjvp(derivative)
    return solved


def _inverse(
    x: jax.Array, inputs: Any, units: jax.Array, smooth: Callable[..., jax.Array], free: jax.Array
) -> Callable[[Any, jax.Array], jax.Array]:
    """H⁻¹ among the free parameters. It is zero along redundant directions, as in a softmax."""
    function, eps = functools.partial(smooth, inputs=inputs), jnp.finfo(x.dtype).eps
    if len(x) <= MOST_DENSE:
        found = dense.spectrum(hessian.of_function(function, x), free, x.dtype, 4 * len(x))
        rows = jnp.where(found.null, 0, 1 / found.curvatures)[:, None] * found.directions
        return lambda _, vector: (found.directions @ vector) @ rows

    product, units = hessian.product(function, x), jnp.where(free & (units > 0), units, 1)

    def scaled(vector: jax.Array) -> jax.Array:
        return free * product(free * vector / units) / units

    def by_krylov(_: Any, vector: jax.Array) -> jax.Array:
        size = jnp.maximum(norm(vector / units), jnp.finfo(x.dtype).tiny)
        target = free * vector / units / size
        solution = jax.scipy.sparse.linalg.cg(scaled, target, tol=eps**0.75)[0]
        solved = norm(scaled(solution) - target) <= eps**0.5
        return jnp.where(solved, size * solution / units, jnp.nan)

    return by_krylov
