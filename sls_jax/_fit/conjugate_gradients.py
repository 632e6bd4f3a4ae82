"""Preconditioned conjugate gradients for Ax = b.

Nocedal and Wright, Numerical Optimization (2nd edition), Algorithm 5.3, from x = 0. Departures:

- It stops at a direction p with pᵀAp ≤ 0, as their Algorithm 7.1 does, and leaves x as it was.
- The loop begins at the preconditioner, so that a trace holds it only once.
- The caller says when the residual is small enough.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import namespace, while_loop

Linear = Callable[[jax.Array], jax.Array]


class Iteration(NamedTuple):
    x: jax.Array
    r: jax.Array  # the residual Ax − b
    p: jax.Array  # the latest direction
    Ap: jax.Array
    ry: jax.Array  # rᵀM⁻¹r, before the step along p
    indefinite: jax.Array  # whether pᵀAp was not positive, or not finite
    products: jax.Array


def conjugate_gradients(
    A: Linear, b: jax.Array, M_inverse: Linear, solved: Callable[[Iteration], Any], most: Any
) -> Iteration:
    """Iterate until `solved`, with at most so many products."""
    xp = namespace(b)

    def going(now: Iteration) -> jax.Array:
        return ~now.indefinite & (now.products < most) & xp.logical_not(solved(now))

    def iterated(now: Iteration) -> Iteration:
        y = M_inverse(now.r)
        ry = now.r @ y
        beta = ry / now.ry
        p = -y + beta * now.p
        Ap = A(p)
        alpha = ry / (p @ Ap)
        indefinite = ~((alpha > 0) & (alpha < np.inf))
        x = xp.where(indefinite, now.x, now.x + alpha * p)
        r = xp.where(indefinite, now.r, now.r + alpha * Ap)
        return Iteration(x, r, p, Ap, ry, indefinite, now.products + 1)

    zeros, infinity = xp.zeros_like(b), xp.full((), np.inf, b.dtype)
    first = Iteration(zeros, -b, zeros, zeros, infinity, xp.bool_(False), xp.int32(0))
    return while_loop(going, iterated, first)
