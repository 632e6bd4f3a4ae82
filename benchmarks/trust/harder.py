"""Twenty more kinds of fit, most with too many parameters for the whole Hessian to be cheap."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.special import gammaln, logsumexp

from benchmarks.trust.nonlinear import (
    Fit,
    _correlated,
    _log_uniform,
    _rotation,
    _squares,
    kinds_in,
)


def wide_well(rng):
    def loss(w, rotation, depth, stiffness):
        z = rotation @ w
        return depth * (z[0] ** 2 - 1) ** 2 + (stiffness * z[1:]) @ z[1:] + 1

    args = _rotation(rng, 160), _log_uniform(rng, -3, 0), _log_uniform(rng, -1, 1, 159)
    return Fit(loss, np.zeros(160), None, args)


def wide_factorisation(rng):
    def loss(w, target):
        return jnp.mean((w[:120].reshape(40, 3) @ w[120:].reshape(3, 20) - target) ** 2)

    start = np.full(180, rng.choice([0, 0.1, 1]))
    return Fit(loss, start, None, (_log_uniform(rng, -2, 2) * rng.normal(size=(40, 20)),))


def factorisation_of_ratings(rng):
    def loss(w, example):
        users, items = w[:40].reshape(20, 2), w[40:].reshape(10, 2)
        return (users[example[0].astype(int)] @ items[example[1].astype(int)] - example[2]) ** 2

    users, items = rng.integers(20, size=2000), rng.integers(10, size=2000)
    table = rng.normal(size=(20, 2)) @ rng.normal(size=(2, 10))
    start = np.full(60, rng.choice([0, 0.3]))
    return Fit(loss, start, (users, items, table[users, items] + 0.3 * rng.normal(size=2000)))


def squares_from_a_corner(rng):
    x = rng.normal(size=(1500, 30))
    signal = x @ np.maximum(rng.normal(size=30) - 1, 0) * _log_uniform(rng, -2, 0)
    data = x, signal + rng.normal(size=1500)
    return Fit(lambda w, row: _squares(w**2, row), np.zeros(30), data, (), (0, None))


def mixture_of_regressions(rng):
    def loss(w, example):
        return 2 - logsumexp(-((w.reshape(2, 16) @ example[0] - example[1]) ** 2) / 2)

    x, slopes = rng.normal(size=(2000, 16)), rng.normal(size=(2, 16)) * _log_uniform(rng, -1, 0)
    y = (x * slopes[rng.integers(2, size=2000)]).sum(1) + rng.normal(size=2000)
    return Fit(loss, np.zeros(32), (x, y))


def phase_retrieval(rng):
    x = rng.normal(size=(1200, 30)) * _log_uniform(rng, -1, 1, 30)
    y = (x @ (rng.normal(size=30) / x.std(0))) ** 2 + rng.normal(size=1200)
    return Fit(lambda w, row: ((row[0] @ w) ** 2 - row[1]) ** 2, np.zeros(30), (x, y))


def polynomial_among_columns(rng):
    t = rng.choice([0, 1, 10]) + rng.uniform(0, _log_uniform(rng, 0, 1), 1500)
    x = np.column_stack([t[:, None] ** np.arange(7), rng.normal(size=(1500, 25))])
    y = np.sin(4 * (t - t.min()) / np.ptp(t)) + x[:, 7] + 0.05 * rng.normal(size=1500)
    return Fit(_squares, np.zeros(32), (x, y))


def near_twin_columns(rng):
    x, differences = rng.normal(size=(2, 2000, 20))
    twins = x + _log_uniform(rng, -5, -2) * differences
    y = x.sum(1) + 0.1 * differences[:, 0] + 0.3 * rng.normal(size=2000)
    return Fit(_squares, np.zeros(40), (np.hstack([x, twins]), y))


def wide_poisson_from_a_steep_start(rng):
    def loss(w, example):
        score, count = example[0] @ w, example[1]
        return jnp.exp(score) - count * score + gammaln(count + 1)

    x = rng.normal(size=(1500, 30)) * _log_uniform(rng, -1, 1, 30)
    y, start = rng.poisson(np.exp(x @ (0.15 * rng.normal(size=30) / x.std(0)))), rng.normal(size=30)
    return Fit(loss, start * rng.uniform(10, 60) / abs(x @ start).max(), (x, y))


def dose_response(rng):
    def loss(w, row):
        return (w[0] + (w[1] - w[0]) / (1 + jnp.exp(w[3] * (w[2] - row[0]))) - row[1]) ** 2

    unit, t = _log_uniform(rng, -3, 3), np.linspace(0, 10, 40)
    y = 1 + 4 / (1 + np.exp(1.5 * (rng.uniform(2, 8) - t))) + 0.1 * rng.normal(size=40)
    data = unit * t, y * _log_uniform(rng, -3, 3)
    return Fit(loss, np.full(4, rng.choice([0.0, 1.0])), data)


def damped_wave(rng):
    def loss(w, example):
        t, y = example
        return (w[0] * jnp.exp(-w[1] * t) * jnp.cos(w[2] * t + w[3]) + w[4] - y) ** 2

    span, t = _log_uniform(rng, 0, 2), np.linspace(0, 1, 200)
    start, unit = np.full(5, rng.choice([0.0, 1.0])), _log_uniform(rng, -2, 2)
    y = np.exp(-t) * np.cos(rng.uniform(3, 12) * t + 1) + 0.05 * rng.normal(size=200)
    return Fit(loss, start, (span * t, unit * y))


def power_law(rng):
    t = _log_uniform(rng, 0, rng.uniform(1, 6), 60)
    y = t ** rng.uniform(-1, 1.5) * _log_uniform(rng, -2, 2) * (1 + 0.05 * rng.normal(size=60))
    return Fit(lambda w, row: (w[0] * row[0] ** w[1] + w[2] - row[1]) ** 2, np.ones(3), (t, y))


def student_t(rng):
    def loss(w, y):
        return -jax.scipy.stats.t.logpdf(y, jnp.exp(w[2]), w[0], jnp.exp(w[1]))

    unit, y = _log_uniform(rng, -2, 4), rng.standard_t(rng.uniform(2, 10), 800)
    return Fit(loss, np.zeros(3), unit * (y + rng.choice([0, 30])))


def gaussian_process(rng):
    def loss(w, t, y):
        kernel = jnp.exp(w[0] - (t[:, None] - t) ** 2 * jnp.exp(-2 * w[1]) / 2)
        factor = jnp.linalg.cholesky(kernel + (jnp.exp(w[2]) + 1e-4) * jnp.eye(25))
        z = jax.scipy.linalg.solve_triangular(factor, y, lower=True)
        return z @ z / 2 + jnp.log(jnp.diag(factor)).sum() + 100

    t = np.sort(rng.uniform(0, 6, 25))
    unit, y = _log_uniform(rng, -1.5, 1.5), np.sin(t) + 0.2 * rng.normal(size=25)
    return Fit(loss, np.zeros(3), None, (unit * t, y * _log_uniform(rng, -0.5, 1.5)))


def points_from_distances(rng):
    def squared_distances(points):
        return ((points[:, None] - points) ** 2).sum(-1)

    def loss(w, target):
        return jnp.mean((squared_distances(w.reshape(8, 2)) - target) ** 2)

    points = rng.normal(size=(8, 3)) * [1, _log_uniform(rng, -1, 0), 0.1]
    on_a_line = np.outer(np.arange(8.0), [rng.choice([0, 1]), 0])
    return Fit(loss, on_a_line.ravel(), None, (squared_distances(points),))


def cubic_saddle(rng):
    def loss(w, rotation, strength):
        z = rotation @ w
        return strength * z[0] * z[1] * z[2] + jnp.sum(z**4) + z[3] ** 2 + 1

    return Fit(loss, np.zeros(4), None, (_rotation(rng, 4), _log_uniform(rng, 0, 1)))


def three_layers_of_zeros(rng):
    def loss(w, row):
        return _squares(w[:24].reshape(8, 3) @ w[24:33].reshape(3, 3) @ w[33:], row)

    x = rng.normal(size=(1000, 8))
    y = x @ rng.normal(size=8) * _log_uniform(rng, -1, 1) + rng.normal(size=1000)
    return Fit(loss, np.zeros(36), (x, y))


def lasso_with_an_interaction(rng):
    def loss(w, row):
        return _squares(w[:30] * (1 + w[30] * row[0][0]), row)

    x = _correlated(rng, 1000, 30)
    y = x[:, :3].sum(1) * (1 + 0.3 * x[:, 0]) + rng.normal(size=1000)
    return Fit(loss, np.zeros(31), (x, y), l1=_log_uniform(rng, -4, -1))


def wide_box(rng):
    a = _correlated(rng, 300, 140) * _log_uniform(rng, -1, 1, 140)
    args = a, a @ (rng.normal(0.2, 1, 140) / a.std(0)) + rng.normal(size=300)
    return Fit(lambda w, a, b: jnp.mean((a @ w - b) ** 2), np.zeros(140), None, args, (0, 3))


def rayleigh_quotient_from_an_eigenvector(rng):
    rotation, first = _rotation(rng, 30), rng.integers(30)
    matrix = rotation * _log_uniform(rng, 0, 1, 30) @ rotation.T
    return Fit(lambda w, a: w @ a @ w / (w @ w), rotation[:, first], None, (matrix,))


KINDS = kinds_in(globals())
