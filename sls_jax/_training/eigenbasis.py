"""A step towards the eigenvectors of a covariance, made of matrix products alone.

It takes Jacobi's rotation for every pair of axes at once (Golub and Van Loan, Matrix Computations,
section 8.5), and makes their sum orthogonal by the Newton–Schulz iteration.

A QR decomposition would do as well, but XLA leaves that to LAPACK. On a CPU, its threads slow down
the steps that follow, and two batches of decompositions can wait for each other for good.
"""

import functools

import jax
import jax.numpy as jnp

DAMPING = 1e-4  # of the mean, so that round-off does not choose a basis or get a full step
_NEWTON_SCHULZ_STEPS = 4  # they reach round-off in float32, and the next turn mends what is left

_product = functools.partial(jnp.matmul, precision="highest")


def turned(Q: jax.Array, C: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """For bases Q and covariances C in them: new bases, the covariances in those, and the turns."""
    if Q.size == 1:  # a side that is not rotated
        return Q, C, Q
    A = _contracted(_jacobi_tangents(C))
    # A is skew with a norm of at most 1, so I + A has squared singular values between 1 and 2.
    X = (Q + _product(Q, A)) / 1.5**0.5
    X = jax.lax.fori_loop(0, _NEWTON_SCHULZ_STEPS, _newton_schulz, X)
    R = _product(Q.mT, X)
    return X, _product(R.mT, _product(C, R)), R


def _jacobi_tangents(C: jax.Array) -> jax.Array:
    """Entry (p, q) is the tangent of the smaller angle that would make C[p, q] zero."""
    variances = jnp.diagonal(C, axis1=1, axis2=2)
    level = jnp.mean(variances, 1)[:, None, None] + jnp.finfo(C.dtype).tiny
    C, gap = C / level, (variances[:, None] - variances[:, :, None]) / level / 2
    t = jnp.where(gap < 0, -C, C) / (abs(gap) + jnp.sqrt(gap**2 + C**2) + DAMPING)
    return jnp.triu(t, 1) - jnp.triu(t, 1).mT


def _contracted(A: jax.Array) -> jax.Array:
    """Turns that share an axis are shortened, until the norm is at most 1.

    The absolute row sums of AᵀA make a diagonal D ⪰ AᵀA, so ‖D^-¼ A D^-¼‖ ≤ 1.
    """
    D = jnp.maximum(jnp.sum(abs(_product(A, A)), 2), 1)
    root = jax.lax.rsqrt(jnp.sqrt(D))
    return root[:, :, None] * A * root[:, None]


def _newton_schulz(_: jax.Array, X: jax.Array) -> jax.Array:
    return 1.5 * X - 0.5 * _product(X, _product(X.mT, X))
