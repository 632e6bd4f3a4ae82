"""Stochastic programs that had no part in shaping the test. Do not tune to them."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from scipy import special, stats

from benchmarks.expectations.programs import (
    Program,
    exponential,
    market,
    normal,
    normal_mean,
    shortfall,
    together,
    uniform,
)


def glide_path():
    """The share in stocks in each of three decades, under a power utility."""
    drift = np.float32([0.5, 0.2, -0.2])

    def growth(share, log_return, xp):
        return (1 + share * xp.expm1(log_return)) ** -2

    def mean(w):
        decades = zip(w, drift, strict=True)
        return np.prod(
            [normal_mean(lambda z, w=w, m=m: growth(w, m + z / 2, np)) for w, m in decades]
        )

    return Program(
        lambda w, z: growth(w, drift + z / 2, jnp).prod(), np.zeros(3), normal(3), mean, (0.0, 1.0)
    )


def entropic_risk():
    """A portfolio and its certainty equivalent, which is the last entry."""
    gains, factor = market(6, 0.6)
    return Program(
        lambda v, z: v[6] + jnp.expm1(-2 * (v[:6] @ (gains + factor @ z) + v[6])) / 2,
        np.zeros(7),
        normal(6),
        lambda v: (
            v[6] + np.expm1(2 * np.sum((v[:6] @ factor) ** 2) - 2 * (v[:6] @ gains + v[6])) / 2
        ),
    )


def capped_cvar():
    """The worst 2% of losses, less a reward for return, with at most 30% in each fund."""
    gains, factor = market(5, 0.3)

    def loss(v, z):
        gain = v[:5] @ (gains + factor @ z[:5]) + 0.02 * z[5]
        return v[5] + 50 * jax.nn.relu(-gain - v[5]) - 4 * v[:5] @ gains

    def mean(v):
        scale = np.hypot(np.linalg.norm(v[:5] @ factor), 0.02)
        return v[5] + 50 * shortfall(-v[:5] @ gains - v[5], scale) - 4 * v[:5] @ gains

    bounds = np.r_[np.zeros(5), -np.inf], np.r_[np.full(5, 0.3), np.inf]
    return Program(loss, np.zeros(6), normal(6), mean, bounds)


def slow_movers():
    """Six goods with exponential demand. Two are not worth stocking."""
    usual, penalty = np.float32(np.geomspace(2, 900, 6)), np.float32([9, 0.8, 3, 40, 0.95, 2])
    return Program(
        lambda q, e: jnp.sum(q + penalty * jax.nn.relu(usual * e - q)),
        np.ones(6),
        exponential(6),
        lambda q: np.sum(q + penalty * usual * np.exp(-q / usual)),
        (0.0, np.inf),
    )


def random_yield():
    """Between half and all of an order arrives whole, for a normal demand."""
    yields = 0.5 + (np.arange(2000) + 0.5) / 4000
    return Program(
        lambda q, d: q[0] + 6 * jax.nn.relu(1000 + 50 * d[0] - (1 + d[1]) / 2 * q[0]),
        np.zeros(1),
        together(normal(), uniform()),
        lambda q: q[0] + 6 * shortfall(1000 - yields * q[0], 50).mean(),
    )


def fork_join():
    """The logarithms of two service rates. A job waits for the slower server."""
    price = np.float32([0.01, 2])
    return Program(
        lambda t, e: jnp.max(e * jnp.exp(-t)) + price @ jnp.exp(t),
        np.full(2, -3.0),
        exponential(2),
        lambda t: np.exp(-t).sum() - 1 / np.exp(t).sum() + price @ np.exp(t),
    )


def claim_counts():
    """A Poisson regression with an L1 penalty."""
    truth = np.float32([0.5, -0.3, 0.06, 0, 0, 0.02, 0, 0.2])

    def draw(key, n):
        first, second = random.split(key)
        x = random.normal(first, (n, 8))
        return x, random.poisson(second, jnp.exp(x @ truth))

    return Program(
        lambda w, row: jnp.exp(row[0] @ w) - row[1] * (row[0] @ w),
        np.zeros(8),
        draw,
        lambda w: np.exp(w @ w / 2) - np.exp(truth @ truth / 2) * w @ truth,
        l1=0.05,
    )


def advertising():
    """Spending on five channels whose returns saturate at a random rate."""
    worth, rate = np.float32([900, 40, 300, 5000, 10]), np.float32([0.02, 0.02, 0.3, 0.001, 2])
    return Program(
        lambda s, e: jnp.sum(s + worth * jnp.expm1(-rate * e * s)),
        np.zeros(5),
        exponential(5),
        lambda s: np.sum(s + worth * (1 / (1 + rate * s) - 1)),
        (0.0, np.inf),
    )


def markdown():
    """A price that starts so high that almost nobody buys."""
    return Program(
        lambda p, z: -(p[0] - 20) * jax.nn.sigmoid((50 + 8 * z - p[0]) / 5),
        np.array([110.0]),
        normal(),
        lambda p: -(p[0] - 20) * normal_mean(lambda z: special.expit((50 + 8 * z - p[0]) / 5)),
    )


def risk_factors():
    """Two factors that reconstruct six returns. They can be turned, and there are saddles."""
    _, factor = market(6, 0.7)

    def residual(v, returns):
        w = v.reshape(6, 2)
        return ((returns - w @ (w.T @ returns)) ** 2).sum()

    return Program(
        lambda v, z: residual(v, factor @ z),
        0.01 * np.cos(np.arange(12.0) ** 2),
        normal(6),
        lambda v: residual(v, factor),
    )


def depot():
    """The mean distance to customers around three towns, from a site in a zone."""
    towns = np.float32([[0, 0], [10, 1], [4, 9]])
    return Program(
        lambda x, z: jnp.linalg.norm(x - towns - 2 * z, axis=1).mean(),
        np.array([20.0, -5.0]),
        normal(3, 2),
        lambda x: stats.rice.mean(np.linalg.norm(x - towns, axis=1) / 2, scale=2).mean(),
        (np.array([6.0, -5.0]), np.array([20.0, 20.0])),
    )


def sales_bonus():
    """Effort with a quadratic cost, a commission, and a bonus above a quota."""
    return Program(
        lambda e, z: e[0] ** 2 / 2 - (e[0] + z) - 1.5 * (e[0] + z > 2),
        np.zeros(1),
        normal(),
        lambda e: e[0] ** 2 / 2 - e[0] - 1.5 * stats.norm.sf(2 - e[0]),
        smooth=False,
    )


def credit_limit():
    """Interest on what is drawn, a loss that grows with its square, and lognormal demand."""

    def loss(limit, z):
        drawn = jnp.minimum(jnp.exp(z), limit[0])
        return 0.05 * drawn**2 - 0.3 * drawn

    def mean(limit):
        t = np.log(limit[0])
        first, second = (
            np.exp(k**2 / 2) * stats.norm.cdf(t - k) + limit[0] ** k * stats.norm.sf(t)
            for k in (1, 2)
        )
        return 0.05 * second - 0.3 * first

    return Program(loss, np.full(1, 0.2), normal(), mean, (0.1, 100.0))


def backup_power():
    """Capacity against a peak that comes one day in 50, and is then exponential."""
    return Program(
        lambda c, d: c[0] + 400 * (d[0] < 0.02) * jax.nn.relu(30 * d[1] - c[0]),
        np.zeros(1),
        together(uniform(), exponential()),
        lambda c: c[0] + 8 * 30 * np.exp(-c[0] / 30),
        (0.0, np.inf),
    )


def sparse_hedge():
    """The variance of a book after trades in eight close substitutes, each with a fee."""
    _, factor = market(8, 0.95)
    book = np.float32(np.sin(np.arange(8) ** 2))
    return Program(
        lambda t, z: ((book + t) @ factor @ z) ** 2,
        np.zeros(8),
        normal(8),
        lambda t: np.sum(((book + t) @ factor) ** 2),
        l1=0.002,
    )


def maintenance():
    """Four replacement ages. Each day of use after an exponential failure costs."""
    life, cost = np.float32([3, 40, 200, 15]), np.float32([1, 2, 0.1, 30])
    return Program(
        lambda a, e: jnp.sum((5 + cost * jax.nn.relu(a - life * e)) / a),
        np.ones(4),
        exponential(4),
        lambda a: np.sum((5 + cost * (a + life * np.expm1(-a / life))) / a),
        (0.5, 60.0),
    )


def call_centre():
    """Staff for three shifts, with a cost that is exponential in the lack of them."""
    calls = np.float32([12, 80, 300])
    return Program(
        lambda n, z: jnp.sum(n + 20 * jnp.exp((calls - n) / calls**0.5 + z)),
        calls / 2,
        normal(3),
        lambda n: np.sum(n + 20 * np.exp((calls - n) / calls**0.5 + 0.5)),
    )


def expectile_premium():
    """A linear tariff for which charging too little costs nineteen times as much."""
    truth = np.float32([2, -1, 0.5])

    def loss(v, z):
        residual = z[:3] @ (truth - v[:3]) + z[3] - v[3]
        return jnp.where(residual > 0, 0.95, 0.05) * residual**2

    def mean(v):
        scale = np.hypot(np.linalg.norm(truth - v[:3]), 1)
        t = v[3] / scale
        above = (1 + t**2) * stats.norm.sf(t) - t * stats.norm.pdf(t)
        return scale**2 * (0.05 * (1 + t**2) + 0.9 * above)

    return Program(loss, np.zeros(4), normal(4), mean)


def two_products():
    """Prices for substitutes with linear demand, whose level is lognormal."""
    slopes, level = np.float32([[3, -1], [-1, 0.5]]), np.float32([100, 20])
    return Program(
        lambda p, z: -(p - 10) @ (level * jnp.exp(z / 2 - 1 / 8) - slopes @ p),
        np.full(2, 10.0),
        normal(2),
        lambda p: -(p - 10) @ (level - slopes @ p),
        (10.0, 250.0),
    )


def tilted_sampler():
    """The shift of a normal under which an exponential payoff has the least second moment."""
    return Program(
        lambda m, z: jnp.exp(jnp.sum(0.4 * z - m * z + m**2 / 2)),
        np.full(3, -0.2),
        normal(3),
        lambda m: np.exp(np.sum((0.4 - m) ** 2 + m**2) / 2),
    )


UNSEEN = (
    *(glide_path, entropic_risk, capped_cvar, slow_movers, random_yield, fork_join, claim_counts),
    *(advertising, markdown, risk_factors, depot, sales_bonus, credit_limit, backup_power),
    *(sparse_hedge, maintenance, call_centre, expectile_premium, two_products, tilted_sampler),
)
