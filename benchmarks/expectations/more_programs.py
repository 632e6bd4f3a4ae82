"""More stochastic programs, which were in view while the test was revised."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from scipy import stats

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


def rebalancing():
    """Trades away from an even portfolio, with proportional costs."""
    gains, factor = market(10, 0.7)
    return Program(
        lambda t, z: jnp.exp(-3 * (0.1 + t) @ (gains + factor @ z)),
        np.zeros(10),
        normal(10),
        lambda t: np.exp(4.5 * np.sum(((0.1 + t) @ factor) ** 2) - 3 * (0.1 + t) @ gains),
        l1=0.02,
    )


def index_tracking():
    """Twelve similar funds, held long, track an index that is short of some."""
    _, factor = market(12, 0.9)
    index = np.float32(0.08 + 0.1 * np.sin(np.arange(12)))
    return Program(
        lambda w, z: ((w - index) @ factor @ z[:12] + 0.01 * z[12]) ** 2,
        np.full(12, 0.2),
        normal(13),
        lambda w: np.sum(((w - index) @ factor) ** 2) + 1e-4,
        (0.0, 0.2),
    )


def bonds():
    """Three bonds that default independently, and a logarithmic utility."""
    chance, coupon = np.float32([0.002, 0.02, 0.05]), np.float32([0.003, 0.03, 0.03])
    cases = np.array(list(np.ndindex(2, 2, 2)))
    weights = np.prod(np.where(cases, chance, 1 - chance), 1)
    return Program(
        lambda w, u: -jnp.log1p(w @ jnp.where(u < chance, -0.7, coupon)),
        np.zeros(3),
        uniform(3),
        lambda w: -weights @ np.log1p(np.where(cases, -0.7, coupon) @ w),
        (0.0, 0.45),
    )


def value_at_risk():
    """The 99% CVaR of a lognormal loss."""
    return Program(
        lambda t, z: t[0] + 100 * jax.nn.relu(jnp.exp(z) - t[0]),
        np.ones(1),
        normal(),
        lambda t: (
            t[0]
            + 100 * np.exp(0.5) * stats.norm.sf(np.log(t[0]) - 1)
            - 100 * t[0] * stats.norm.sf(np.log(t[0]))
        ),
        (0.01, np.inf),
    )


def hedged_shortfall():
    """Two futures hedge a position, so that its loss beyond a limit is least."""
    exposure, futures = np.float32([1, 0.6, 0.3]), np.float32([[1, 0.2, 0], [0.7, 0.7, 0]])
    return Program(
        lambda h, z: jax.nn.relu((exposure - h @ futures) @ z + 0.02 * h.sum() - 0.3),
        np.zeros(2),
        normal(3),
        lambda h: shortfall(0.02 * h.sum() - 0.3, np.linalg.norm(exposure - h @ futures)),
    )


def spare_parts():
    """Stocks for Poisson demands. The mean is piecewise linear, with its minimum at a kink."""
    rates, counts = np.float32([0.05, 2, 7]), np.arange(60)[:, None]
    chances = stats.poisson.pmf(counts, rates)
    below = np.float32(chances.cumsum(0))
    return Program(
        lambda s, u: jnp.sum(s + 9 * jax.nn.relu(jnp.sum(below < u, 0) - s)),
        np.full(3, 0.5),
        uniform(3),
        lambda s: np.sum(s + 9 * (chances * np.maximum(counts - s, 0)).sum(0)),
        (0.0, 30.0),
        smooth=False,
    )


def warehouse():
    """Two shops, and a warehouse that pools what they may lack together."""

    def loss(x, z):
        demand = 100 + 30 * z
        return x @ np.float32([1, 1, 0.2]) + 4 * (
            jax.nn.relu(demand - x[:2]).sum() / 2 + jax.nn.relu(demand.sum() - x.sum()) / 2
        )

    def mean(x):
        lacking = shortfall(100 - x[:2], 30).sum() + shortfall(200 - x.sum(), 30 * np.sqrt(2))
        return x @ [1, 1, 0.2] + 2 * lacking

    return Program(loss, np.zeros(3), normal(2), mean, (0.0, np.inf))


def deductible():
    """The share to cede of a claim that comes one year in fifty, and is exponential."""
    nodes, weights = np.polynomial.laguerre.laggauss(40)

    def loss(share, u):
        kept = (1 - share[0]) * (u[0] < 0.02) * -10 * jnp.log1p(-u[1])
        return 0.3 * share[0] + kept + 0.05 * kept**2

    def mean(share):
        kept = (1 - share[0]) * 10 * nodes
        return 0.3 * share[0] + 0.02 * weights @ (kept + 0.05 * kept**2)

    return Program(loss, np.zeros(1), uniform(2), mean, (0.0, 1.0))


def flood_wall():
    """The height of a wall against Gumbel floods, which overtop the best one in 1 year of 300."""
    levels = np.linspace(0, 40, 40_001)

    def mean(height):
        return height[0] + 300 * np.trapezoid(stats.gumbel_r.sf(height[0] + levels), levels)

    return Program(
        lambda height, flood: height[0] + 300 * jax.nn.relu(flood - height[0]),
        np.array([12.0]),
        lambda key, n: random.gumbel(key, (n,)),
        mean,
    )


def service_rates():
    """Three M/M/1 queues. A customer's time in each is exponential, at the spare rate."""
    arrivals, cost = np.float32([1, 4, 9]), np.float32([2, 0.1, 1])
    return Program(
        lambda rate, u: jnp.sum(cost * rate - arrivals * jnp.log1p(-u) / (rate - arrivals)),
        arrivals + 0.1,
        uniform(3),
        lambda rate: np.sum(cost * rate + arrivals / (rate - arrivals)),
        (arrivals + 0.01, arrivals + 5),
    )


def routing():
    """Logits that split a random load among four servers, of which one is redundant."""
    speed = np.float32([1, 2, 3, 5])

    def shares(x, exp):
        return exp(x) / exp(x).sum()

    return Program(
        lambda x, z: jnp.sum((shares(x, jnp.exp) * jnp.exp(0.5 * z)) ** 2 / speed),
        np.zeros(4),
        normal(4),
        lambda x: np.exp(0.5) * np.sum(shares(x, np.exp) ** 2 / speed),
    )


def price_list():
    """Five goods that substitute for each other, under a cap on prices."""
    slopes, base = np.float32(2.5 * np.eye(5) - 0.3), np.float32([10, 14, 6, 20, 9])
    return Program(
        lambda p, z: -(p - 2) @ (base * (1 + 0.3 * z) - slopes @ p),
        np.full(5, 2.0),
        normal(5),
        lambda p: -(p - 2) @ (base - slopes @ p),
        (2.0, 7.5),
    )


def elastic_price():
    """The logarithm of a price, under a random elasticity."""

    def profit(x, z, exp):
        return 100 * (exp(x[0]) - 1) * exp(-(2.5 + 0.4 * z) * x[0])

    return Program(
        lambda x, z: -profit(x, z, jnp.exp),
        np.array([0.05]),
        normal(),
        lambda x: -normal_mean(lambda z: profit(x, z, np.exp)),
        (0.0, 2.0),
    )


def sparse_logistic():
    """Labels follow one of six features."""

    def loss(w, draw):
        z, u = draw
        return jax.nn.softplus(w @ z) - (u < jax.nn.sigmoid(2 * z[0])) * (w @ z)

    def mean(w):
        pull = normal_mean(lambda z: z / (1 + np.exp(-2 * z)))
        return normal_mean(lambda z: np.logaddexp(0, np.linalg.norm(w) * z)) - pull * w[0]

    return Program(loss, np.full(6, 0.3), together(normal(6), uniform()), mean, l1=0.01)


def trucks():
    """Two depots' stocks. A shortage at either sends a truck, at a fixed cost."""
    usual = np.float32([40, 90])

    def mean(q):
        lacking = shortfall(usual - q, 0.25 * usual)
        return np.sum(q + 3 * lacking) + 60 * (1 - np.prod(stats.norm.cdf(4 * (q / usual - 1))))

    def loss(q, z):
        lacking = jax.nn.relu(usual * (1 + 0.25 * z) - q)
        return jnp.sum(q + 3 * lacking) + 60 * (lacking > 0).any()

    return Program(loss, np.zeros(2), normal(2), mean, (0.0, 200.0), smooth=False)


def sealed_bid():
    """A first-price auction against one uniform bid."""
    return Program(
        lambda bid, rival: jnp.where(bid[0] > rival, bid[0] - 0.8, 0),
        np.array([0.7]),
        uniform(),
        lambda bid: bid[0] * (bid[0] - 0.8),
        (0.0, 1.0),
        smooth=False,
    )


def margin_call():
    """Leverage, with a fee if the loss passes a limit."""

    def mean(w):
        called = stats.norm.cdf((-0.5 / w[0] - 0.08) / 0.2)
        return -0.08 * w[0] + 0.02 * w[0] ** 2 + 0.1 * called

    return Program(
        lambda w, z: (
            -0.08 * w[0] + 0.5 * (0.2 * w[0] * z) ** 2 + 0.1 * (w[0] * (0.08 + 0.2 * z) < -0.5)
        ),
        np.array([0.3]),
        normal(),
        mean,
        (0.1, 5.0),
        smooth=False,
    )


def overbooking():
    """Seats to sell, when a random share of the passengers comes."""
    return Program(
        lambda n, z: -n[0] + 4 * jax.nn.relu(n[0] * (0.9 + 0.04 * z) - 180),
        np.array([150.0]),
        normal(),
        lambda n: -n[0] + 4 * shortfall(0.9 * n[0] - 180, 0.04 * abs(n[0])),
    )


def stop_loss():
    """The retention of a Pareto claim, with a quadratic cost of what is kept."""

    def premium(d):
        return 1.5 / (1 + d) ** 2 / 2

    def loss(d, e):
        kept = jnp.minimum(jnp.expm1(e / 3), d[0])
        return premium(d[0]) + kept + 0.1 * kept**2

    def mean(d):
        share = d[0] / (1 + d[0])
        return premium(d[0]) + (1 - (1 - share) ** 2) / 2 + 0.1 * share**2

    return Program(loss, np.full(1, 0.1), exponential(), mean, (0.0, 20.0))


MORE_SEEN = (
    *(rebalancing, index_tracking, bonds, value_at_risk, hedged_shortfall, spare_parts, warehouse),
    *(deductible, flood_wall, service_rates, routing, price_list, elastic_price, sparse_logistic),
    *(trucks, sealed_bid, margin_call, overbooking, stop_loss),
)
