"""Small problems with known answers, shared by the tests of `minimize`."""

import jax
import jax.numpy as jnp
import numpy as np


def squared_error(weights, example):
    return (example[0] @ weights - example[1]) ** 2 / 2


def regression(rows=3000, columns=5, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns)).astype(np.float32)
    return x, (x @ rng.normal(size=columns) + rng.normal(size=rows)).astype(np.float32)


def least_squares(x, y):
    return np.linalg.lstsq(np.asarray(x, float), np.asarray(y, float), rcond=None)[0]


def logistic(weights, example, l2=1e-3):
    score = example[0] @ weights
    return jax.nn.softplus(score) - example[1] * score + l2 / 2 * jnp.sum(weights**2)


def classification(rows=4000, columns=6, seed=0):
    """Sorted by class."""
    x, score = regression(rows, columns, seed)
    order = np.argsort(score > 0, kind="stable")
    return x[order], (score[order] > 0).astype(np.float32)


def logistic_value(weights, x, y, l2=1e-3):
    """The mean of `logistic` in float64."""
    weights = np.asarray(weights, float)
    return np.mean(np.logaddexp(0, x @ weights) - y * (x @ weights)) + l2 / 2 * weights @ weights


def logistic_gap(weights, x, y, l2=1e-3):
    """(f − f*)/(f(0) − f*) in float64, with f* from Newton's method."""
    x, best = np.asarray(x, float), np.zeros(x.shape[1])
    for _ in range(30):
        p = (1 + np.tanh(x @ best / 2)) / 2
        hessian = (x.T * p * (1 - p)) @ x / len(x) + l2 * np.eye(len(best))
        best -= np.linalg.solve(hessian, x.T @ (p - y) / len(x) + l2 * best)
    lowest = logistic_value(best, x, y, l2)
    return (logistic_value(weights, x, y, l2) - lowest) / (np.log(2) - lowest)


_DRAWS = np.random.default_rng(0).normal(size=(4096, 1, 4)) * [[1, 1, 1, 1], [1, 1, 1, -1]]
_DRAWS = np.random.default_rng(1).permutation(_DRAWS.reshape(-1, 4)).astype(np.float32)


def regression_stream(key, n):
    """The weights 1, 2, 3 and noise of variance 1, so f − f* is about half the squared error.

    A random stretch of a table costs a fraction of new draws. Each noise comes with both signs.
    """
    rows = (jax.random.randint(key, (), 0, len(_DRAWS)) + jnp.arange(n)) % len(_DRAWS)
    draws = jnp.asarray(_DRAWS)[rows]
    return draws[:, :3], draws[:, :3] @ jnp.arange(1.0, 4.0, dtype=draws.dtype) + draws[:, 3]


def stored_problem():
    """Whole numbers, so that no library's random generator decides the data's digest."""
    x = (np.arange(1.0, 1001)[:, None] * [3, 5, 7] % [11, 13, 17]) / 4 - 1.5
    return squared_error, np.zeros(3), (x, x @ [1, 2, 3] + np.arange(1000) % 4)
