"""Twenty kinds of fit beyond linear models. Each takes a random generator, and returns a `Fit`."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import logsumexp


class Fit(NamedTuple):
    loss: Callable
    start: np.ndarray
    data: Any = None
    args: tuple = ()
    bounds: tuple | None = None
    l1: float | None = None


def _log_uniform(rng, low, high, size=None):
    return 10 ** rng.uniform(low, high, size)


def _rotation(rng, size):
    return np.linalg.qr(rng.normal(size=(size, size)))[0]


def _correlated(rng, rows, columns):
    own = _log_uniform(rng, -2, 0) * rng.normal(size=(rows, columns))
    return rng.normal(size=(rows, 1)) + own


def _quadratic(rng, size, most):
    root = np.geomspace(1, _log_uniform(rng, 1, most), size)[:, None] * _rotation(rng, size)
    args = root * _log_uniform(rng, -2, 2, size), rng.normal(size=size)
    return Fit(lambda w, a, b: jnp.sum((a @ w - b) ** 2) + 1, np.zeros(size), None, args)


def small_quadratic(rng):
    return _quadratic(rng, 10, 4)


def medium_quadratic(rng):
    return _quadratic(rng, 40, 3)


def large_quadratic(rng):
    return _quadratic(rng, 150, 1.5)


def rosenbrock_in_units(rng):
    def loss(w, units):
        z = w / units
        return jnp.sum(100 * (z[1:] - z[:-1] ** 2) ** 2 + (1 - z[:-1]) ** 2) + 0.1

    units = _log_uniform(rng, -4, 4, 6)
    return Fit(loss, units * rng.normal(size=6), None, (units,))


def double_well_from_its_saddle(rng):
    def loss(w, rotation, depth):
        z = rotation @ w
        return depth * (z[0] ** 2 - 1) ** 2 + z[1:] @ z[1:] + 1

    return Fit(loss, np.zeros(7), None, (_rotation(rng, 7), _log_uniform(rng, -3, 1)))


def factorisation_from_equal_factors(rng):
    def loss(w, target):
        return jnp.mean((w[:12].reshape(6, 2) @ w[12:].reshape(2, 5) - target) ** 2)

    target = _log_uniform(rng, -2, 2) * rng.normal(size=(6, 5))
    return Fit(loss, np.full(22, rng.choice([0, 0.1, 1])), None, (target,))


def exponentials_from_a_steep_start(rng):
    def loss(w, a):
        return jnp.mean(jnp.cosh(a @ w - 1))

    a, start = rng.normal(size=(12, 4)), rng.normal(size=4)
    return Fit(loss, start * rng.uniform(10, 70) / abs(a @ start).max(), None, (a,))


def indefinite_box_from_a_corner(rng):
    rotation = _rotation(rng, 6)
    curvatures = np.append(_log_uniform(rng, -1, 1, 5), 1)
    a = rotation * curvatures @ rotation.T
    i = rng.integers(6)
    a[i, i] = -_log_uniform(rng, -2, 0)
    return Fit(lambda w, a: w @ a @ w + 1, np.zeros(6), None, (a,), (0, 1))


def non_negative_least_squares(rng):
    a = _correlated(rng, 40, 15) * _log_uniform(rng, -2, 2, 15)
    args = a, a @ (rng.normal(0.3, 1, 15) / a.std(0)) + 0.1 * rng.normal(size=40)
    return Fit(lambda w, a, b: jnp.mean((a @ w - b) ** 2), np.zeros(15), None, args, (0, None))


def mixture_from_equal_components(rng):
    def loss(w, y):
        means, log_scales = w[:2], w[2:]
        return 3 - logsumexp(-(((y - means) * jnp.exp(-log_scales)) ** 2) / 2 - log_scales)

    y = rng.normal(size=1000) + rng.uniform(2, 6) * rng.integers(2, size=1000)
    return Fit(loss, np.zeros(4), y + rng.normal())


def network_from_zeros(rng):
    def loss(w, example):
        hidden = jnp.tanh(example[0] @ w[:24].reshape(6, 4) + w[24:28])
        return (hidden @ w[28:32] + w[32] - example[1]) ** 2 + 1e-3 * w @ w

    x = rng.normal(size=(1000, 6))
    return Fit(loss, np.zeros(33), (x, np.sin(x @ rng.normal(size=6) / 2) + x[:, 0] ** 2 / 4))


def _squares(w, example):
    return (example[0] @ w - example[1]) ** 2


def raw_polynomial(rng):
    t = rng.choice([0, 1, 10]) + rng.uniform(0, _log_uniform(rng, 0, 2), 500)
    y = np.sin(6 * (t - t.min()) / np.ptp(t)) + 0.1 * rng.normal(size=500)
    return Fit(_squares, np.zeros(6), (t[:, None] ** np.arange(6), y))


def poisson_from_a_steep_start(rng):
    def loss(w, example):
        return jnp.exp(example[0] @ w) - example[1] * (example[0] @ w)

    x = np.c_[np.ones(2000), rng.uniform(0, rng.uniform(3, 20), (2000, 3))]
    return Fit(loss, np.ones(4), (x, rng.poisson(np.exp(x[:, 1] / x.max())).astype(float)))


def saturation_curve(rng):
    def loss(w, example):
        return (w[0] * example[0] / (w[1] + example[0]) - example[1]) ** 2

    top, half = _log_uniform(rng, -4, 4, 2)
    dose = half * np.geomspace(0.1, 10, 30)
    y = top * (dose / (half + dose) + 0.03 * rng.normal(size=30))
    return Fit(loss, np.ones(2), (dose, y), (), (0, None))


def peak_in_small_units(rng):
    def loss(w, example):
        return (w[0] * jnp.exp(-(((example[0] - w[1]) / w[2]) ** 2)) + w[3] - example[1]) ** 2

    unit, height, t = *_log_uniform(rng, -6, 1, 2), np.linspace(0, 10, 100)
    y = height * (np.exp(-((t - 5) ** 2)) + 0.05 * rng.normal(size=100))
    start = np.array([height, unit * rng.uniform(2, 8), unit * rng.uniform(0.3, 3), 0])
    return Fit(loss, start, (unit * t, y))


def robust_regression(rng):
    def loss(w, example):
        residual = (example[0] @ w[1:] - example[1]) * jnp.exp(-w[0])
        return w[0] + 2 * jnp.log1p(residual**2 / 3) + 10

    x, unit = np.c_[np.ones(1500), _correlated(rng, 1500, 30)], _log_uniform(rng, -2, 3)
    return Fit(loss, np.zeros(32), (x, unit * (x.sum(1) + rng.standard_t(2, 1500))))


def censored_lifetimes(rng):
    def loss(w, example):
        log_hazard = w[0] * jnp.log(example[0] / w[1])
        return jnp.exp(log_hazard) - example[1] * (log_hazard + jnp.log(w[0] / example[0]))

    t = _log_uniform(rng, -2, 4) * rng.weibull(rng.uniform(0.5, 5), 800)
    end = np.quantile(t, rng.uniform(0.2, 1))
    return Fit(loss, np.ones(2), (np.minimum(t, end), 1.0 * (t < end)), (), (1e-6, None))


def lasso_on_correlated_columns(rng):
    x = _correlated(rng, 1000, 40)
    y = x[:, :5] @ rng.normal(size=5) + 0.3 * rng.normal(size=1000)
    return Fit(_squares, np.zeros(40), (x, y), l1=_log_uniform(rng, -4, -1))


def simplex(rng):
    x = _correlated(rng, 600, 8)
    y = x @ rng.normal(1 / 8, 0.2, 8) + 0.05 * rng.normal(size=600)
    return Fit(lambda z, row: _squares(z / z.sum(), row), np.ones(8), (x, y), (), (0, None))


def two_decays_from_equal_rates(rng):
    def loss(w, example):
        return (w[:2] @ jnp.exp(-jax.nn.softplus(w[2:]) * example[0]) - example[1]) ** 2

    t, fast = np.linspace(0, 8, 80), rng.uniform(2, 8)
    y = np.exp(-0.4 * t) + 2 * np.exp(-fast * t) + _log_uniform(rng, -3, -1) * rng.normal(size=80)
    return Fit(loss, np.ones(4), (t, y))


def kinds_in(names):
    """The functions of a module that make a `Fit`."""
    return {
        name: kind
        for name, kind in names.items()
        if getattr(kind, "__module__", None) == names["__name__"]
        and name.islower()
        and not name.startswith(("_", "kinds"))
    }


KINDS = kinds_in(globals())
