"""Small stochastic programs with exact means, for counting false claims of convergence.

Each mean is a closed form, a finite sum or a quadrature, in NumPy's float64.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax import random
from scipy import stats

_NODES, _WEIGHTS = np.polynomial.hermite_e.hermegauss(80)
_WEIGHTS = _WEIGHTS / _WEIGHTS.sum()


@dataclasses.dataclass(frozen=True)
class Program:
    loss: Callable  # (params, one draw) -> scalar
    start: Any
    draw: Callable  # (key, n) -> n draws
    mean: Callable  # a vector -> the expectation of the loss, without the L1 penalty
    bounds: tuple = (-np.inf, np.inf)
    l1: float = 0.0
    smooth: bool = True  # False if a draw's loss has jumps, or the mean has kinks

    @property
    def options(self):
        bounded = np.isfinite(np.hstack(self.bounds)).any()
        return {"bounds": self.bounds if bounded else None, "l1": self.l1 or None}

    def value(self, params):
        x = np.asarray(params, float)
        with np.errstate(all="ignore"):
            return np.nan_to_num(self.mean(x) + self.l1 * abs(x).sum(), nan=np.inf, posinf=np.inf)

    @functools.cached_property
    def least(self):
        """Powell's method needs no gradient, and its line searches land on kinks and bounds."""
        x = np.asarray(self.start, float)
        box = scipy.optimize.Bounds(*(np.broadcast_to(side, x.shape) for side in self.bounds))
        for method in ("L-BFGS-B", "Powell", "SLSQP", "Powell", "L-BFGS-B"):
            found = scipy.optimize.minimize(self.value, x, method=method, bounds=box, tol=1e-13)
            x = min(x, found.x, key=self.value)
        return self.value(x)

    def allowed(self, tol):
        """What `tol` promises."""
        return tol * min(abs(self.least), self.value(self.start) - self.least)


def normal(*shape):
    return lambda key, n: random.normal(key, (n, *shape))


def uniform(*shape):
    return lambda key, n: random.uniform(key, (n, *shape))


def exponential(*shape):
    return lambda key, n: random.exponential(key, (n, *shape))


def together(*streams):
    def draw(key, n):
        keys = random.split(key, len(streams))
        return tuple(stream(each, n) for stream, each in zip(streams, keys, strict=True))

    return draw


def normal_mean(function):
    """Of a smooth function of one standard normal number."""
    return function(_NODES) @ _WEIGHTS


def shortfall(mean, scale):
    """E max(z, 0) for a normal z."""
    return mean * stats.norm.cdf(mean / scale) + scale * stats.norm.pdf(mean / scale)


def market(size, correlation=0.5):
    """Yearly mean returns, and a factor of their covariance."""
    risk = np.linspace(0.1, 0.3, size)
    covariance = np.outer(risk, risk) * (correlation + (1 - correlation) * np.eye(size))
    gains = 0.02 + risk * (0.25 + 0.2 * np.cos(2 * np.arange(size)))
    return np.float32(gains), np.float32(np.linalg.cholesky(covariance))


def stock():
    """The share to hold in one stock, from monthly returns."""
    return Program(
        lambda w, z: jnp.sum(-w * (0.006 + 0.045 * z) + 2.5 * (w * (0.006 + 0.045 * z)) ** 2),
        np.zeros(1),
        normal(),
        lambda w: np.sum(-0.006 * w + 2.5 * (0.006**2 + 0.045**2) * w**2),
        (0.0, 1.0),
    )


def long_only():
    gains, factor = market(8)
    return Program(
        lambda w, z: -w @ (gains + factor @ z) + 2 * (w @ factor @ z) ** 2,
        np.zeros(8),
        normal(8),
        lambda w: -w @ gains + 2 * np.sum((w @ factor) ** 2),
        (0.0, 1.0),
    )


def cvar():
    """Rockafellar and Uryasev's form, with the threshold as the last parameter."""
    gains, factor = market(4)

    def loss(x, z):
        lost = 0.3 * z[4] - x[:4] @ (gains + factor @ z[:4]) + 0.3 * z[0]
        return x[4] + 10 * jax.nn.relu(lost - x[4])

    def mean(x):
        scale = np.sqrt(0.09 + np.sum((x[:4] @ factor - [0.3, 0, 0, 0]) ** 2))
        return x[4] + 10 * shortfall(-x[:4] @ gains - x[4], scale)

    bounds = np.array([0, 0, 0, 0, -np.inf]), np.array([2, 2, 2, 2, np.inf])
    return Program(loss, np.zeros(5), normal(5), mean, bounds)


def kelly():
    """One year in a hundred loses the whole stake."""

    def loss(stake, draw):
        return -jnp.log1p(stake[0] * jnp.where(draw[0] < 0.01, -1.0, 0.1 + 0.05 * draw[1]))

    def mean(stake):
        usual = normal_mean(lambda z: np.log1p(stake[0] * (0.1 + 0.05 * z)))
        return -0.99 * usual - 0.01 * np.log1p(-stake[0])

    return Program(loss, np.array([0.1]), together(uniform(), normal()), mean, (0.0, 1.0))


def fire():
    """How much to insure against a fire of 1 in 200 that takes four fifths of one's wealth."""

    def cost(cover, burnt, log):
        return -log(1 - 0.006 * cover[0] - 0.8 * burnt * (1 - cover[0]))

    return Program(
        lambda cover, u: cost(cover, u < 0.005, jnp.log),
        np.array([0.1]),
        uniform(),
        lambda cover: 0.005 * cost(cover, 1, np.log) + 0.995 * cost(cover, 0, np.log),
        (0.0, 1.0),
    )


def capped_orders():
    """Six goods, of which one is not worth stocking and two fill their shelves."""
    usual, price = np.float32([20, 50, 80, 10, 200, 40]), np.float32([0.9, 1.5, 3, 2, 5, 1.2])
    return Program(
        lambda q, z: jnp.sum(q - price * jnp.minimum(q, usual * (1 + 0.2 * z))),
        np.ones(6),
        normal(6),
        lambda q: np.sum(q - price * (q - shortfall(q - usual, 0.2 * usual))),
        (0.0, 80.0),
    )


def lasso():
    truth = np.float32([2, -1, 0.5, 0.16, 0.14, 0, 0, 0, 0, 0])
    return Program(
        lambda w, z: (z[:10] @ (truth - w) + z[10]) ** 2,
        np.zeros(10),
        normal(11),
        lambda w: np.sum((truth - w) ** 2) + 1,
        l1=0.3,
    )


def rare_claim():
    """A claim of 1,000 comes once in 1,000 draws, and doubles the mean."""
    return Program(
        lambda w, u: (w[0] - 1 - 1e3 * (u < 1e-3)) ** 2,
        np.array([-30.0]),
        uniform(),
        lambda w: (w[0] - 2) ** 2 + 999,
    )


def appointments():
    """The slot to give a job of exponential length, against idle time and waiting."""
    return Program(
        lambda t, u: jax.nn.relu(t[0] + jnp.log1p(-u)) + 4 * jax.nn.relu(-jnp.log1p(-u) - t[0]),
        np.array([0.2]),
        uniform(),
        lambda t: t[0] - 1 + 5 * np.exp(-t[0]) if t[0] > 0 else 4 * (1 - t[0]),
    )


def logit_price():
    def profit(price, z, exp):
        return (price[0] - 2) / (1 + exp(price[0] - 6 - 1.5 * z))

    return Program(
        lambda price, z: -profit(price, z, jnp.exp),
        np.array([2.5]),
        normal(),
        lambda price: -normal_mean(lambda z: profit(price, z, np.exp)),
    )


def fine():
    """A fixed fine for running out of stock."""
    return Program(
        lambda q, z: (q[0] - 1) ** 2 / 2 + 5 * (1 + z > q[0]),
        np.zeros(1),
        normal(),
        lambda q: (q[0] - 1) ** 2 / 2 + 5 * stats.norm.sf(q[0] - 1),
        smooth=False,
    )


def posted_price():
    """A customer buys if the price is below their value."""
    return Program(
        lambda price, z: -price[0] * (5 + z > price[0]),
        np.ones(1),
        normal(),
        lambda price: -price[0] * stats.norm.sf(price[0] - 5),
        (0.0, 6.0),
        smooth=False,
    )


def penalty_in_loss():
    """The lasso with its penalty written into the loss, so the mean itself has kinks."""
    plain = lasso()
    return Program(
        lambda w, z: plain.loss(w, z) + plain.l1 * jnp.sum(abs(w)),
        plain.start,
        plain.draw,
        plain.value,
        smooth=False,
    )


def reserve_price():
    """A second-price auction with two bidders. Revenue jumps where the reserve meets a bid."""
    return Program(
        lambda r, bids: -jnp.where(bids.max() > r[0], jnp.maximum(bids.min(), r[0]), 0),
        np.array([0.1]),
        uniform(2),
        lambda r: -(1 / 3 + r[0] ** 2 - 4 * r[0] ** 3 / 3),
        (0.0, 1.0),
        smooth=False,
    )


def late_fee():
    """When to set out. Being early costs by the minute, and being late costs a fee as well."""
    return Program(
        lambda t, z: jax.nn.relu(t[0] - z) + 2 * jax.nn.relu(z - t[0]) + 0.5 * (z > t[0]),
        np.array([3.0]),
        normal(),
        lambda t: shortfall(t[0], 1) + 2 * shortfall(-t[0], 1) + 0.5 * stats.norm.sf(t[0]),
        smooth=False,
    )


# These were in view while the test was written.
SEEN = (
    *(stock, long_only, cvar, kelly, fire, capped_orders),
    *(lasso, rare_claim, appointments, logit_price, fine, posted_price, penalty_in_loss),
    *(reserve_price, late_fee),
)
