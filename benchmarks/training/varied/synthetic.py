"""Jobs that need no data set: factorisations, an equation and variational inference."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import random
from jax.tree_util import Partial

from benchmarks.training.varied.job import (
    Job,
    batches_of,
    drawn_layers,
    float32,
    job_of,
    mlp,
    seeded,
)


def _factor_loss(p, batch):
    return jnp.mean((jnp.sum(p["user"][batch[0]] * p["item"][batch[1]], -1) - batch[2]) ** 2)


def factorisation(kind, steps=2000):
    """Synthetic ratings around 3.5, of rank 6 with noise of variance 0.09, fitted at rank 8."""
    rng = np.random.default_rng(0)
    full = 3.5 + 0.45 * rng.normal(size=(400, 5)) @ rng.normal(size=(5, 300))
    full += 0.3 * rng.normal(size=full.shape)
    user, item = np.divmod(rng.permutation(full.size)[:40_000].astype(np.int32), 300)
    cells = user, item, full[user, item].astype(np.float32)
    train, test = tuple(c[:32_000] for c in cells), tuple(c[32_000:] for c in cells)

    def draw(rng):
        table = rng.random if kind == "uniform" else lambda size: kind * rng.normal(size=size)
        return {"user": table((400, 8)), "item": table((300, 8))}

    return job_of(draw, _factor_loss, batches_of(train, 256), steps, test, first_rate=3e-2)


def _poisson_solution(x):
    return jnp.sin(np.pi * x) + 0.3 * jnp.sin(4 * np.pi * x)


def _second_derivative(f, x):
    def first(x):
        return jax.jvp(f, (x,), (jnp.ones_like(x),))[1]

    return jax.jvp(first, (x,), (jnp.ones_like(x),))[1]


def _pinn_loss(layers, x):
    def u(x):
        return mlp(layers, x, jnp.tanh)

    residual = _second_derivative(u, x) - _second_derivative(_poisson_solution, x)
    return jnp.mean(residual**2) + 100 * jnp.mean(u(jnp.array([[-1.0], [1.0]])) ** 2)


def _collocation(key):
    return random.uniform(key, (64, 1), minval=-1)


def pinn(steps=3000):
    """Poisson's equation in one dimension. The held-out loss is the residual on a fine grid."""
    draw, grid = (
        lambda rng: drawn_layers(rng, [1, 32, 32, 1]),
        float32(np.linspace(-1, 1, 1000)[:, None]),
    )
    return job_of(draw, _pinn_loss, Partial(_collocation), steps, grid)


def _elbo_loss(precision, mean, p, key):
    offset = p["loc"] + jnp.exp(p["log_scale"]) * random.normal(key, mean.shape) - mean
    return offset @ precision @ offset / 2 - jnp.sum(p["log_scale"])


def variational(start, weight_size=1.0, steps=2000):
    """Mean-field VI for a linear regression, one draw a step. Evaluated by KL to the posterior."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(500, 20)) @ (np.eye(20) + 0.12 * rng.normal(size=(20, 20)))
    y = x @ (weight_size * rng.normal(size=20)) + rng.normal(size=500)
    precision = x.T @ x + np.eye(20) / (3 * weight_size) ** 2
    mean = np.linalg.solve(precision, x.T @ y)

    def draw(rng):  # "uniform" is NumPyro's default
        loc = rng.uniform(-2, 2, 20) if start == "uniform" else np.zeros(20)
        return {"loc": loc, "log_scale": np.full(20, np.log(0.1))}

    def divergence(p):
        offset, log_scale = np.asarray(p["loc"]) - mean, np.asarray(p["log_scale"], float)
        spread = np.diag(precision) @ np.exp(2 * log_scale) + offset @ precision @ offset
        return (spread - 20 - np.linalg.slogdet(precision)[1]) / 2 - log_scale.sum()

    loss = Partial(_elbo_loss, *float32((precision, mean)))
    return Job(seeded(draw), loss, Partial(lambda key: key), steps, divergence, 0.1)
