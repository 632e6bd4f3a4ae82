"""Chebyshev's sample sizes. Each squares last, because α⁴‖g‖⁴ and δ⁴ underflow."""

import jax
import jax.numpy as jnp

from sls_jax._core.types import Scalar


def examples_for(variance: Scalar, error: Scalar) -> jax.Array:
    """How many examples bring the mean squared error of a mean down to `error`²."""
    return jnp.where(variance == 0, 0, (jnp.sqrt(variance) / error) ** 2)


def gradient_size(
    variance: Scalar, alpha: Scalar, grad_norm: Scalar, p_g: Scalar, kappa_g: Scalar
) -> jax.Array:
    """Examples that give ‖g − ∇f‖ ≤ κ_g α‖g‖ with probability p_g."""
    return examples_for(variance, kappa_g * alpha * grad_norm) / (1 - p_g)


def function_size(
    variance: Scalar,
    alpha: Scalar,
    grad_norm: Scalar,
    delta_squared: Scalar,
    p_f: Scalar,
    eps_f: Scalar,
    theta: Scalar,
) -> jax.Array:
    """Examples that put both values within ε_f α²‖g‖² with probability p_f, at an RMSE of θδ²."""
    by_step = 2 * examples_for(variance, eps_f * (alpha * grad_norm) ** 2) / (1 - p_f)
    return jnp.maximum(by_step, examples_for(variance, theta * delta_squared))
