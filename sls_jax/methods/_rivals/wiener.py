"""A Gaussian process along a line: the integrated Wiener process, seen through noise.

Its state at t is the pair (value, slope). The line is scaled so that the state observed at zero is
(0, −1), and the first trial is at t = 1.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import ndtr

from sls_jax._core.backend import cholesky, solve_lower
from sls_jax._core.transition import FLOOR, round_off

_OFFSET = 10.0  # the process starts so far before t = 0, which makes its prior there vague
_NODES, _WEIGHTS = np.polynomial.legendre.leggauss(32)  # good to 1e-4 at a correlation of 0.999


class Posterior(NamedTuple):
    """The process, given the state at zero and at those `times` that are `seen`.

    Zero is conditioned on first and in closed form. That takes the offset, which is large, out of
    the Gram matrix, and so float32 is enough.
    """

    origin_mean: jax.Array
    origin_covariance: jax.Array
    times: jax.Array
    seen: jax.Array
    whitener: jax.Array  # the inverse Cholesky factor of the Gram matrix
    residual: jax.Array  # whitened

    @classmethod
    def fit(
        cls, times: jax.Array, states: jax.Array, seen: jax.Array, noise: jax.Array
    ) -> "Posterior":
        """`noise` holds the variances of an observed value and of an observed slope."""
        prior = _wiener_covariance(jnp.asarray(_OFFSET, times.dtype))
        (a, b), (_, c) = prior + jnp.diag(noise)
        gain = prior @ jnp.array([[c, -b], [-b, a]]) / (a * c - b * b)
        mean, covariance = -gain[:, 1], gain * noise[None]

        rows = jnp.repeat(seen, 2)
        gram = _kernel(covariance, times, times) * (rows[:, None] & rows[None])
        jitter = 2 * round_off(jnp.diag(gram))  # for each of the two factors
        gram += jnp.diag(jnp.where(rows, jnp.tile(noise, len(times)) + jitter, 1))
        identity = jnp.eye(len(gram), dtype=gram.dtype)
        whitener = solve_lower(cholesky(gram), identity)
        residual = jnp.where(rows, (states - _carry(times) @ mean).ravel(), 0)
        return cls(mean, covariance, times, seen, whitener, whitener @ residual)

    def at(self, times: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The mean and covariance of the states at `times`, laid end to end."""
        cross = _kernel(self.origin_covariance, self.times, times)
        cross = self.whitener @ jnp.where(jnp.repeat(self.seen, 2)[:, None], cross, 0)
        mean = (_carry(times) @ self.origin_mean).ravel() + self.residual @ cross
        return mean, _kernel(self.origin_covariance, times, times) - cross.T @ cross

    def assess(self, t: jax.Array, c1: float, c2: float) -> tuple[jax.Array, ...]:
        """At t: the mean state, the value's deviation, and P(strong Wolfe conditions)."""
        mean, covariance = self.at(jnp.stack([0 * t, t]))
        conditions = jnp.array([[1, c1 * t, -1, 0], [0, -c2, 0, 1]], t.dtype)
        margins, spread = conditions @ mean, conditions @ covariance @ conditions.T
        deviations = _root(jnp.diag(spread))
        correlation = jnp.clip(spread[0, 1] / deviations[0] / deviations[1], -1, 1)
        # The strong condition bounds the slope by |f′(0)|, for which this is a 95% upper limit.
        ceiling = 2 * c2 * (abs(mean[1]) + 2 * _root(covariance[1, 1]))
        upper = (margins[1] - jnp.stack([0 * t, ceiling])) / deviations[1]
        weak, too_steep = bivariate_normal_cdf(margins[0] / deviations[0], upper, correlation)
        return mean[2:], _root(covariance[2, 2]), jnp.maximum(weak - too_steep, 0)


def bivariate_normal_cdf(h: jax.Array, k: jax.Array, correlation: jax.Array) -> jax.Array:
    """P(X ≤ h, Y ≤ k) for standard normals, by quadrature over the arcsine of the correlation."""
    h, k = jnp.broadcast_arrays(jnp.clip(h, -10, 10), jnp.clip(k, -10, 10))
    nodes, weights = jnp.asarray(_NODES, h.dtype), jnp.asarray(_WEIGHTS, h.dtype)
    end = jnp.arcsin(correlation)

    def integrand(angle: jax.Array) -> jax.Array:
        return jnp.exp(-(((h - k * jnp.sin(angle)) / jnp.cos(angle)) ** 2 + k * k) / 2)

    integral = jnp.tensordot(weights, jax.vmap(integrand)(end * (nodes + 1) / 2), 1) * end / 2
    return ndtr(h) * ndtr(k) + integral / (2 * jnp.pi)


def cubic_minima(times: jax.Array, states: jax.Array) -> jax.Array:
    """The local minimum of the cubic between each two sorted times, or NaN where it has none."""
    width, rise = jnp.diff(times), jnp.diff(states[:, 0])
    left, right = width * states[:-1, 1], width * states[1:, 1]
    square, cube = 3 * rise - 2 * left - right, left + right - 2 * rise
    share = -left / (square + jnp.sqrt(square**2 - 3 * cube * left))
    return jnp.where((width > 0) & (share > 0) & (share < 1), times[:-1] + share * width, jnp.nan)


def expected_improvement(gain: jax.Array, deviation: jax.Array) -> jax.Array:
    score = jnp.clip(gain / deviation, -10, 10)
    return gain * ndtr(score) + deviation * jax.scipy.stats.norm.pdf(score)


def _root(variance: jax.Array) -> jax.Array:
    return jnp.sqrt(jnp.maximum(variance, FLOOR))


def _matrices(*rows: tuple[jax.Array, jax.Array]) -> jax.Array:
    return jnp.stack([jnp.stack(row, -1) for row in rows], -2)


def _carry(t: jax.Array) -> jax.Array:
    """What takes a state forward by t, without noise."""
    one = jnp.ones_like(t)
    return _matrices((one, t), (0 * one, one))


def _wiener_covariance(t: jax.Array) -> jax.Array:
    return _matrices((t**3 / 3, t**2 / 2), (t**2 / 2, t))


def _kernel(origin: jax.Array, s: jax.Array, t: jax.Array) -> jax.Array:
    """The covariance of the states at `s` with those at `t`, given that of the state at zero."""
    s, t = s[:, None], t[None]
    shared = jnp.minimum(s, t)
    inherited = jnp.einsum("sij,jk,tlk->sitl", _carry(s[:, 0]), origin, _carry(t[0]))
    parts = _carry(s - shared), _wiener_covariance(shared), _carry(t - shared)
    return (inherited + jnp.einsum("stij,stjk,stlk->sitl", *parts)).reshape(2 * s.size, 2 * t.size)
