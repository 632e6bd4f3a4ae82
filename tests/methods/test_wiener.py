"""The Gaussian process of the probabilistic line search, against dense float64 algebra."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from sls_jax.methods._rivals import wiener

TIMES = np.array([1.0, 2.0, 0.4, 0.0])  # the last is not seen
STATES = np.array([[-0.5, -0.2], [-0.1, 0.9], [-0.3, -0.7], [9.0, 9.0]])


def kernel(s, t):
    a, b = s + 10, t + 10
    low = min(a, b)

    def with_slope(a, b):
        return a * a / 2 if a < b else a * b - b * b / 2

    value = low**3 / 3 + abs(a - b) * low**2 / 2
    return np.array([[value, with_slope(a, b)], [with_slope(b, a), low]])


def dense_posterior(noise, at):
    def gram(left, right):
        return np.block([[kernel(s, t) for t in right] for s in left])

    seen, observed = [0, *TIMES[:3]], np.append([0, -1], STATES[:3])
    weights = np.linalg.solve(gram(seen, seen) + np.diag(np.tile(noise, 4)), gram(seen, at))
    return observed @ weights, gram(at, at) - gram(at, seen) @ weights


@jax.jit
def query(noise, t):
    posterior = wiener.Posterior.fit(jnp.array(TIMES), jnp.array(STATES), TIMES > 0, noise)
    return *posterior.at(jnp.stack([0 * t, t])), posterior.assess(t, 0.05, 0.5)[2]


@pytest.mark.parametrize("noise", [(0.0, 0.0), (0.01, 0.04), (4.0, 0.5)])
@pytest.mark.parametrize("t", [0.7, 1.5, 3.0])
def test_the_posterior_and_the_probability_of_a_wolfe_point(noise, t):
    mean, covariance = dense_posterior(noise, [0, t])
    found = query(np.float32(noise), np.float32(t))
    np.testing.assert_allclose(found[0], mean, atol=1e-3)
    np.testing.assert_allclose(found[1], covariance, atol=1e-3)

    f0, s0, f, s = np.random.default_rng(0).multivariate_normal(mean, covariance, 100_000).T
    ceiling = abs(mean[1]) + 2 * np.sqrt(abs(covariance[1, 1]))
    wolfe = (f <= f0 + 0.05 * t * s0) & (s >= 0.5 * s0) & (s - 0.5 * s0 <= ceiling)
    assert found[2] == pytest.approx(wolfe.mean(), abs=0.01)


@pytest.mark.parametrize("correlation", [-0.99, -0.3, 0.6, 0.999])
def test_the_bivariate_normal(correlation):
    points = np.array([[0.3, -0.2], [-1.0, 2.0], [1.5, 1.4], [0.0, 30.0]])
    expected = stats.multivariate_normal(cov=[[1, correlation], [correlation, 1]]).cdf(points)
    found = jax.jit(wiener.bivariate_normal_cdf)(*points.T, correlation)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_only_a_cell_with_a_minimum_gives_a_candidate():
    t = np.array([-2.0, 0.0, 0.0, 1.5, 3.0])
    minima = jax.jit(wiener.cubic_minima)(t, np.stack([t**3 - 3 * t, 3 * t**2 - 3], 1))
    np.testing.assert_allclose(minima, [np.nan, np.nan, 1, np.nan], rtol=1e-6)
