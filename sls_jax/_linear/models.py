"""Linear models with an L2 penalty, fitted by `minimize` in float64."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from sls_jax._core.result import Result
from sls_jax._linear.features import design_of, without_empty_columns
from sls_jax._solve.minimize import minimize
from sls_jax.methods._auto.method import Auto

ScoreLoss = Callable[[jax.Array, jax.Array], jax.Array]

_X64_HOME: Any = jax if hasattr(jax, "enable_x64") else jax.experimental  # it moved after 0.7


def log_loss(score: jax.Array, label: jax.Array) -> jax.Array:
    """Logistic for one score, softmax for several."""
    if score.ndim == 0:
        return jax.nn.softplus(jnp.where(label == 1, -score, score))
    # Unlike logsumexp(score) − score[label], this keeps its digits when the loss is tiny.
    is_label = jnp.arange(len(score)) == label
    others = jax.nn.logsumexp(jnp.where(is_label, -jnp.inf, score))
    return jax.nn.softplus(others - jnp.sum(jnp.where(is_label, score, 0)))


def squared_error(prediction: jax.Array, target: jax.Array) -> jax.Array:
    return jnp.sum((prediction - target) ** 2)


def fit(
    loss: ScoreLoss,
    x: Any,
    y: np.ndarray,
    weights: np.ndarray,
    penalty: float,
    intercept: np.ndarray,
    fit_intercept: bool = True,
    **options: Any,
) -> Result:
    """Minimise (Σ weight·loss(x·w + b, y) + penalty·‖w‖²) / Σ weight. `params` is (w, b).

    `intercept` is where b starts, and has the shape of a score. `options` go to `minimize`.
    """
    coefficients = np.zeros((x.shape[1], *intercept.shape))
    used: Any = slice(None)
    centre = np.zeros(0)
    if sparse.issparse(x):
        x, used = without_empty_columns(x)
    features, rows, width = design_of(x)
    count, columns = x.shape
    if fit_intercept and not sparse.issparse(x):
        # The intercept absorbs the shift, and a column such as a date no longer imitates it.
        centre = weights @ features.values[:count, :columns] / weights.sum()
        features.values[:count, :columns] -= centre

    # Padding has a real target, so that a loss with a domain stays finite where it has no weight.
    shares = np.where(rows >= 0, weights[rows], 0) * (len(rows) / weights.sum())
    start = np.zeros((width, *intercept.shape)), intercept
    args = np.float64(penalty / weights.sum()), np.float64(fit_intercept)
    if sparse.issparse(x) and options.get("method", "auto") == "auto":
        options["method"] = _auto_for_sparse(start[0].size)
    with _X64_HOME.enable_x64(True):
        result = minimize(_Penalised(loss), start, (features, y[rows], shares), args, **options)
        w, b = jax.device_get(result.params)
    coefficients[used] = w[:columns]
    b = np.asarray(fit_intercept * b - centre @ w[: len(centre)])
    return dataclasses.replace(result, params=(coefficients, b))


def _auto_for_sparse(parameters: int) -> Auto:
    """A large, dense sketch costs more time than the passes over sparse rows that it would save."""
    return Auto(memory_bytes=min(max(2**10 * parameters, 2**26), 2**28))


@dataclasses.dataclass(frozen=True)
class _Penalised:
    """The loss of a bundle of rows. Equal instances share their compiled code."""

    loss: ScoreLoss

    def __call__(
        self, params: Any, bundle: Any, penalty: jax.Array, has_intercept: jax.Array
    ) -> jax.Array:
        (w, b), (features, targets, shares) = params, bundle
        losses = jax.vmap(self.loss)(features.times(w, len(shares)) + has_intercept * b, targets)
        if jnp.shape(losses) != shares.shape:
            raise ValueError(
                "loss(score, target) must return a scalar for one example, but its shape is "
                f"{jnp.shape(losses)[1:]}. Sum over the classes or targets."
            )
        return jnp.sum(shares * losses) + penalty * jnp.sum(w**2)
