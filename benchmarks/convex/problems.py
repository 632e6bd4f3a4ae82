"""Nine convex problems on public data. Each entry of `PROBLEMS` takes the data folder."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.datasets import fashion_mnist, libsvm, table
from benchmarks.precision import x64


class Problem(NamedTuple):
    loss: Callable  # (params, one example) -> scalar
    params: Any
    data: tuple[np.ndarray, np.ndarray]
    l2: float

    def objective(self, params):
        """The mean loss over all examples, in float64."""
        with x64():
            wide = jax.tree.map(lambda p: jnp.asarray(p, jnp.float64), params)
            x, y = self.data
            return float(jax.vmap(self.loss, (None, 0))(wide, (x.astype(np.float64), y)).mean())


def classification(x, y, l2=None):
    """Logistic (two classes) or softmax regression. The intercept is not penalised."""
    classes, y = np.unique(y, return_inverse=True)
    l2 = 1 / len(y) if l2 is None else l2
    out = () if len(classes) == 2 else (len(classes),)

    def loss(params, example):
        z = example[0] @ params["w"] + params["b"]
        fit = jax.nn.logsumexp(z) - z[example[1]] if out else jax.nn.softplus(z) - example[1] * z
        return fit + l2 / 2 * jnp.sum(params["w"] ** 2)

    params = {"w": np.zeros((x.shape[1], *out), np.float32), "b": np.zeros(out, np.float32)}
    return Problem(loss, params, (x.astype(np.float32), y.astype(np.int32)), l2)


def least_squares(x, y):
    def loss(params, example):
        return (example[0] @ params["w"] + params["b"] - example[1]) ** 2 / 2

    params = {"w": np.zeros(x.shape[1], np.float32), "b": np.zeros((), np.float32)}
    return Problem(loss, params, (x.astype(np.float32), y.astype(np.float32)), 0.0)


def _kddcup(folder):
    x, y = table(folder, "kddcup")
    return classification(x, y == 11, l2=1e-4)


def _connect4(folder):
    x, y = table(folder, "connect-4", standardise=False)
    return classification(np.eye(3)[x.astype(int)].reshape(len(x), -1), y)


PROBLEMS = {
    "a9a": lambda folder: classification(*libsvm(folder, "a9a")),
    "w8a": lambda folder: classification(*libsvm(folder, "w8a")),
    "kddcup": _kddcup,
    "sleep": lambda folder: classification(*table(folder, "sleep")),
    "connect4": _connect4,
    "fashion": lambda folder: classification(*fashion_mnist(folder), l2=1e-3),
    "houses_raw": lambda folder: least_squares(*table(folder, "537_houses", standardise=False)),
    "mushrooms": lambda folder: classification(*libsvm(folder, "mushrooms")),
    "spambase": lambda folder: classification(*table(folder, "spambase")),
}
