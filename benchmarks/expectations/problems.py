"""Objectives with no finite data set. Each has an exact mean, so the excess loss has no noise."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.flatten_util import ravel_pytree
from jax.scipy.stats import norm

from benchmarks.datasets import table
from benchmarks.precision import x64

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(80)


@dataclasses.dataclass(frozen=True)
class Expectation:
    loss: Callable  # (params, one draw) -> scalar
    start: Any
    draw: Callable  # (key, n) -> n draws
    mean: Callable  # params -> the expectation of the loss
    calm: Any = None  # where the search for the least mean begins, if the start is too steep

    def excess(self, params):
        """How far the mean loss is above its minimum. Infinite if it is not finite."""
        value = self._exact(_flat(params))[0]
        return max(value - self.least, 0) if np.isfinite(value) else np.inf

    @functools.cached_property
    def least(self):
        x = _flat(self.calm or self.start)
        x = x + 1e-3 * np.random.default_rng(0).normal(size=len(x))  # off any saddle
        options = {"maxcor": 100, "ftol": 0, "gtol": 0, "maxiter": 3000}
        for _ in range(3):
            found = scipy.optimize.minimize(
                self._exact, x, jac=True, method="L-BFGS-B", options=options
            )
            x = found.x
        return found.fun

    def _exact(self, x):
        with x64():
            value, gradient = self._program(x)
        return float(value), np.asarray(gradient)

    @functools.cached_property
    def _program(self):
        unravel = ravel_pytree(jax.tree.map(lambda leaf: np.asarray(leaf, float), self.start))[1]
        return jax.jit(jax.value_and_grad(lambda x: self.mean(unravel(x))))


def _flat(params):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(params)]).astype(float)


def _normal(*shape):
    return lambda key, n: jax.random.normal(key, (n, *shape))


def _zeros(*shape):
    return np.zeros(shape, np.float32)


def _single(*arrays):
    """JAX remembers a float64 constant in the precision of its first use, and we use two."""
    return [np.asarray(array, np.float32) for array in arrays]


def _normal_mean(function, mean, variance):
    """Of a smooth function of each entry of a normal vector, by Gauss–Hermite quadrature."""
    points = mean[..., None] + jnp.sqrt(variance)[..., None] * _NODES
    return function(points) @ (_WEIGHTS / _WEIGHTS.sum())


def _mean_log_normal(mean, variance, scale):
    """E log N(z; 0, scale) for z with this mean and variance, summed."""
    return jnp.sum(norm.logpdf(mean, 0, scale) - variance / scale**2 / 2)


def _variational(log_joint, mean_log_joint, size, full=False):
    """The negative ELBO of a Gaussian, in nats, from NumPyro's usual first scale.

    `mean_log_joint` takes the mean, and the variances or, if `full`, the covariance.
    """

    def loss(q, noise):
        z = q["mean"] + jnp.exp(q["log_scale"]) * noise
        z += jnp.tril(q["lower"], -1) @ noise if full else 0
        return -log_joint(z) - q["log_scale"].sum()

    def mean(q):
        spread = jnp.exp(2 * q["log_scale"])
        if full:
            factor = jnp.diag(jnp.exp(q["log_scale"])) + jnp.tril(q["lower"], -1)
            spread = factor @ factor.T
        return -mean_log_joint(q["mean"], spread) - q["log_scale"].sum()

    start = {"mean": _zeros(size), "log_scale": _zeros(size) + np.float32(np.log(0.1))}
    start |= {"lower": _zeros(size, size)} if full else {}
    return Expectation(loss, start, _normal(size), mean)


def schools(_):
    """Rubin's eight schools."""
    effects, errors = _single([28, 8, -3, 7, -1, 1, 18, 12], [15, 10, 16, 11, 9, 11, 10, 18])

    def half_cauchy(log_scale):
        return log_scale - jnp.log1p(jnp.exp(2 * log_scale) / 25)

    def log_joint(z):
        prior = norm.logpdf(z[0], 0, 5) + half_cauchy(z[1]) + norm.logpdf(z[2:]).sum()
        return prior + norm.logpdf(effects, z[0] + jnp.exp(z[1]) * z[2:], errors).sum()

    def mean_log_joint(m, v):
        shift = jnp.exp(m[1] + v[1] / 2) * m[2:]
        variance = v[0] + jnp.exp(2 * m[1] + 2 * v[1]) * (m[2:] ** 2 + v[2:]) - shift**2
        prior = _mean_log_normal(m[0], v[0], 5) + _mean_log_normal(m[2:], v[2:], 1)
        prior += _normal_mean(half_cauchy, m[1], v[1])
        return prior + _mean_log_normal(effects - m[0] - shift, variance, errors)

    return _variational(log_joint, mean_log_joint, 10)


def regression(folder, full=False):
    """House prices in thousands, on columns as they come."""
    x, y = table(folder, "537_houses", standardise=False)
    x, y = _single(np.c_[x[::40, :6], np.ones(len(x[::40]))], y[::40] / 1000)

    def log_joint(z):
        return norm.logpdf(z, 0, 100).sum() + norm.logpdf(y, x @ z[:-1], jnp.exp(z[-1])).sum()

    def mean_log_joint(m, spread):
        c = spread if full else jnp.diag(spread)
        # Weighting a normal by the precision exp(−2z) shifts its mean.
        squares = jnp.sum((y - x @ (m - 2 * c[-1])[:-1]) ** 2) + jnp.sum(x @ c[:-1, :-1] * x)
        fit = jnp.exp(2 * c[-1, -1] - 2 * m[-1]) * squares / 2
        return _mean_log_normal(m, jnp.diag(c), 100) + len(y) * (norm.logpdf(0.0) - m[-1]) - fit

    return _variational(log_joint, mean_log_joint, 8, full)


def logistic(folder):
    x, y = table(folder, "spambase")
    x, y = _single(x[::5], y[::5])

    def log_joint(z):
        score = x @ z[:-1] + z[-1]
        return norm.logpdf(z, 0, 2).sum() + jnp.sum(y * score - jax.nn.softplus(score))

    def mean_log_joint(m, v):
        score, variance = x @ m[:-1] + m[-1], x**2 @ v[:-1] + v[-1]
        fit = y * score - _normal_mean(jax.nn.softplus, score, variance)
        return _mean_log_normal(m, v, 2) + fit.sum()

    return _variational(log_joint, mean_log_joint, x.shape[1] + 1)


def groups(_, count=500):
    """Counts with a random intercept for each group: a thousand variational parameters."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(count, 4))
    x, y = _single(x, rng.poisson(np.exp(1 + 0.5 * x + 0.7 * rng.normal(size=(count, 1)))))

    def log_joint(z):
        score = z[3:, None] + z[1] * x
        prior = norm.logpdf(z[:3], 0, 2).sum() + norm.logpdf(z[3:], z[0], jnp.exp(z[2])).sum()
        return prior + jnp.sum(y * score - jnp.exp(score))

    def mean_log_joint(m, v):
        score, variance = m[3:, None] + m[1] * x, v[3:, None] + v[1] * x**2
        squares = jnp.sum((m[3:] - m[0]) ** 2 + v[3:] + v[0])
        prior = _mean_log_normal(m[:3], v[:3], 2) + count * (norm.logpdf(0.0) - m[2])
        prior -= jnp.exp(2 * v[2] - 2 * m[2]) * squares / 2
        return prior + jnp.sum(y * score - jnp.exp(score + variance / 2))

    return _variational(log_joint, mean_log_joint, count + 3)


def newsvendor(_):
    """Order twenty goods before their demand is known. A draw's cost has kinks, the mean none."""
    usual, margin = _single(np.geomspace(10, 5000, 20), np.linspace(1.2, 6, 20))

    def loss(order, noise):
        return jnp.sum((order - margin * jnp.minimum(order, usual * jnp.exp(0.4 * noise))) / usual)

    def mean(order):
        share = order / usual
        z = jnp.log(jnp.maximum(share, 1e-9)) / 0.4
        return jnp.sum(share - margin * (np.exp(0.08) * norm.cdf(z - 0.4) + share * norm.sf(z)))

    return Expectation(loss, _zeros(20) + 1, _normal(20), mean)


def control(_):
    """A feedback gain for a noisy chain of four integrators, differentiated through 30 steps."""
    drift, push = _single(np.eye(4) * 0.95 + np.eye(4, k=1) * 0.2, np.eye(4)[:, 2:])

    def loss(gain, noise):
        def step(state, shock):
            action = -gain @ state
            return drift @ state + push @ action + shock, state @ state + action @ action

        return jax.lax.scan(step, jnp.zeros(4), noise)[1].mean()

    def mean(gain):
        def step(c, _):
            closed = drift - push @ gain
            return closed @ c @ closed.T + np.eye(4), jnp.trace(c) + jnp.trace(gain @ c @ gain.T)

        return jax.lax.scan(step, jnp.zeros((4, 4)), length=30)[1].mean()

    return Expectation(loss, _zeros(2, 4), _normal(30, 4), mean)


def _correlated(size, units):
    """A factor of a covariance with neighbours correlated by 0.9, in units up to `units`."""
    lags = abs(np.arange(size)[:, None] - np.arange(size))
    return np.float32(np.geomspace(1, units, size)[:, None] * np.linalg.cholesky(0.9**lags))


def _rows(size, units, noise):
    """A stream of (x, error) with correlated normal x, the true weights, and the factor of x."""
    factor = _correlated(size, units)

    def draw(key, n):
        first, second = jax.random.split(key)
        return jax.random.normal(first, (n, size)) @ factor.T, noise(second, (n,))

    return draw, np.float32(np.cos(np.arange(size)) / np.geomspace(1, units, size)), factor


def quantile(_):
    """Quantile regression: every kink ties all the parameters together."""
    draw, truth, factor = _rows(10, 100, jax.random.normal)

    def loss(line, row):
        residual = row[0] @ (truth - line["w"]) + row[1] - line["b"]
        return jnp.maximum(0.9 * residual, -0.1 * residual)

    def mean(line):
        scale = jnp.sqrt(1 + jnp.sum(((truth - line["w"]) @ factor) ** 2))
        z = line["b"] / scale
        return scale * (norm.pdf(z) - z * norm.sf(z)) + 0.1 * line["b"]

    return Expectation(loss, {"w": _zeros(10), "b": _zeros()}, draw, mean)


def least_squares(_, size=100, noise=jax.random.normal, variance=1):
    """One row's Hessian has rank one, so a few draws say little about the curvature."""
    draw, truth, factor = _rows(size, 100, noise)
    return Expectation(
        lambda w, row: (row[0] @ (truth - w) + row[1]) ** 2,
        _zeros(size),
        draw,
        lambda w: jnp.sum(((truth - w) @ factor) ** 2) + variance,
    )


def heavy_tails(_):
    """Student's errors with three degrees of freedom: the loss has no finite variance."""
    return least_squares(_, 3, lambda key, shape: jax.random.t(key, 3, shape), variance=3)


def utility(_):
    """Exponential utility of a portfolio. A step too far overflows in the tails."""
    factor = _correlated(8, 30)
    gains = np.float32(0.3 * np.geomspace(1, 30, 8) * np.linspace(0.5, 1.5, 8))
    return Expectation(
        lambda w, noise: jnp.exp(-w @ (gains + factor @ noise)),
        _zeros(8),
        _normal(8),
        lambda w: jnp.exp(jnp.sum((w @ factor) ** 2) / 2 - w @ gains),
    )


def rare_events(_):
    """Logistic regression with one positive in 300, so most small samples have none."""
    truth = np.float32([1, -0.5, 0.5])

    def draw(key, n):
        first, second = jax.random.split(key)
        x = jax.random.normal(first, (n, 3))
        return x, jax.random.bernoulli(second, jax.nn.sigmoid(x @ truth - 6.4))

    def loss(line, row):
        score = row[0] @ line["w"] + line["b"]
        return jax.nn.softplus(score) - row[1] * score

    def mean(line):
        odds = jnp.array(-6.4), jnp.array(truth @ truth)
        rate = _normal_mean(jax.nn.sigmoid, *odds)
        slope = _normal_mean(lambda z: jax.nn.sigmoid(z) * jax.nn.sigmoid(-z), *odds)
        spent = _normal_mean(jax.nn.softplus, line["b"], line["w"] @ line["w"])
        return spent - rate * line["b"] - slope * truth @ line["w"]  # by Stein's lemma

    return Expectation(loss, {"w": _zeros(3), "b": _zeros()}, draw, mean)


def counts(_):
    """Poisson regression on large columns. At the start, a few draws dwarf all the others."""
    rng = np.random.default_rng(0)
    x = np.c_[rng.normal(size=(200, 3)) * [1, 10, 60], np.ones(200)]
    x, y = _single(x, rng.poisson(np.exp(x @ [0.3, 0.03, 0.005, 2])))

    def log_joint(z):
        return norm.logpdf(z, 0, 10).sum() + jnp.sum(y * (x @ z) - jnp.exp(x @ z))

    def mean_log_joint(m, v):
        return _mean_log_normal(m, v, 10) + jnp.sum(y * (x @ m) - jnp.exp(x @ m + x**2 @ v / 2))

    calm = {"mean": [0, 0, 0, 2], "log_scale": _zeros(4) - 8}
    return dataclasses.replace(_variational(log_joint, mean_log_joint, 4), calm=calm)


def far_posterior(_):
    """Columns in units from 0.01 to 1,000, and a start thousands of standard deviations away."""
    rng = np.random.default_rng(0)
    x = np.c_[rng.normal(size=(200, 3)) * [1e3, 1e-2, 5] + [0, 0, 50], np.ones(200)]
    x, y = _single(x, x @ [0.02, 300, -4, 700] + 2 * rng.normal(size=200))

    def log_joint(z):
        return norm.logpdf(z, 0, 1000).sum() + norm.logpdf(y, x @ z, 2).sum()

    def mean_log_joint(m, v):
        return _mean_log_normal(m, v, 1000) + _mean_log_normal(y - x @ m, x**2 @ v, 2)

    calm = {"mean": [0.02, 300, -4, 700], "log_scale": [-9, 2, -6, -2]}
    return dataclasses.replace(_variational(log_joint, mean_log_joint, 4), calm=calm)


def gaussian_full(_):
    """A full covariance in 20 dimensions. On 20 draws or fewer the loss has no lower bound."""
    whiten, centre = _single(np.linalg.inv(_correlated(20, 10)), 10 * np.cos(np.arange(20)))
    return _variational(
        lambda z: -jnp.sum((whiten @ (z - centre)) ** 2) / 2,
        lambda m, c: -(jnp.sum((whiten @ (m - centre)) ** 2) + jnp.sum(whiten @ c * whiten)) / 2,
        20,
        full=True,
    )


def low_rank(_):
    """A covariance of rank three plus a diagonal. Turning the factor changes only the draws."""
    factor, centre = _correlated(12, 10), np.float32(10 * np.cos(np.arange(12)))
    whiten = np.linalg.inv(factor)

    def entropy(q):
        inner = q["factor"].T @ q["factor"] + np.eye(3)
        return q["log_scale"].sum() + jnp.linalg.slogdet(inner)[1] / 2

    def loss(q, noise):
        z = q["mean"] + jnp.exp(q["log_scale"]) * (noise[:12] + q["factor"] @ noise[12:])
        return jnp.sum((whiten @ (z - centre)) ** 2) / 2 - entropy(q)

    def mean(q):
        spread = whiten * jnp.exp(q["log_scale"]) @ jnp.hstack([np.eye(12), q["factor"]])
        return (jnp.sum((whiten @ (q["mean"] - centre)) ** 2) + jnp.sum(spread**2)) / 2 - entropy(q)

    start = {"mean": _zeros(12), "log_scale": _zeros(12) - 2, "factor": _zeros(12, 3)}
    return Expectation(loss, start, _normal(15), mean)


def valley(_):
    """Curvatures from 1 to 1e-4 along oblique axes, under noise that is the same along all."""
    axes = np.linalg.qr(np.random.default_rng(0).normal(size=(30, 30)))[0]
    root = np.float32(np.geomspace(1, 1e-2, 30)[:, None] * axes)

    def mean(x):
        return 10 + jnp.sum((root @ (x - 30)) ** 2) / 2

    return Expectation(lambda x, noise: mean(x) + noise @ x / 100, _zeros(30), _normal(30), mean)


def component(_):
    """The first principal component, from a start of zeros, which is a saddle for every draw."""
    factor = _correlated(10, 3)
    return Expectation(
        lambda w, noise: (w @ w) ** 2 / 2 - (w @ factor @ noise) ** 2,
        _zeros(10),
        _normal(10),
        lambda w: (w @ w) ** 2 / 2 - jnp.sum((w @ factor) ** 2),
    )


def regression_full(folder):
    return regression(folder, full=True)


MAIN = schools, regression, regression_full, logistic, groups, newsvendor, control
AWKWARD = (
    *(quantile, least_squares, heavy_tails, utility, rare_events, counts),
    *(far_posterior, gaussian_full, low_rank, valley, component),
)
PROBLEMS = {make.__name__: make for make in MAIN + AWKWARD}
