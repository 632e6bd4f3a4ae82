"""Linear models with L1 and L2 penalties, fitted by `minimize` in float64 where possible."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from sls_jax._core.result import Result
from sls_jax._linear.features import padded, without_empty_columns
from sls_jax._linear.wide import LEAST_WIDTH, WideAuto
from sls_jax._objective import precision
from sls_jax._solve.minimize import fit as minimize_quietly

ScoreLoss = Callable[[jax.Array, jax.Array], jax.Array]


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
    l2: float | np.ndarray,
    intercept: np.ndarray,
    fit_intercept: bool = True,
    l1: float | np.ndarray = 0.0,
    tol: float | None = None,
    **options: Any,
) -> Result:
    """Minimise (Σ weight·loss(x·w + b, y) + Σ l2·w² + Σ l1·|w|) / Σ weight. `params` is (w, b).

    `intercept` is where b starts, and has the shape of a score. So may `l1` and `l2`, for a
    penalty on each target. `options` go to `minimize`.
    """
    coefficients = np.zeros((x.shape[1], *intercept.shape))
    used: Any = slice(None)
    if sparse.issparse(x):
        x, used = without_empty_columns(x)
    count, width = x.shape
    # The intercept absorbs the shift, and a column such as a date no longer imitates it.
    centre = fit_intercept * (weights @ x) / weights.sum()
    features = padded(x, centre)
    spare = features.shape[0] - count

    # Padding has a real target, so that a loss with a domain stays finite where it has no weight.
    targets = np.concatenate([y, np.repeat(y[:1], spare, 0)])
    shares = np.pad(weights, (0, spare)) * (len(targets) / weights.sum())
    start = {"coef": np.zeros((features.shape[1], *intercept.shape)), "intercept": intercept}
    # Spare parameters get a penalty, or they would be reported as having no effect.
    ridge = np.ones_like(start["coef"])
    ridge[:width] = l2 / weights.sum()
    shift = np.pad(centre, (0, len(ridge) - width)) if sparse.issparse(x) else None
    args = ridge, np.float64(fit_intercept), shift
    if np.any(l1):
        options["l1"] = {"coef": np.broadcast_to(l1 / weights.sum(), ridge.shape), "intercept": 0}
    wide = sparse.issparse(x) and width >= LEAST_WIDTH
    if wide and loss is log_loss and l2 and options.get("method", "auto") == "auto":
        options["method"] = WideAuto.for_log_loss(x, float(l2 / weights.mean()))
    if tol and not precision.has_float64():
        tol = max(tol, float(np.finfo(np.float32).eps))
    with precision.float64(precision.has_float64()):
        data = features, targets, shares
        result = minimize_quietly(_Penalised(loss), start, data, args, tol=tol, **options)
        w, b = (np.asarray(result.params[name], float) for name in start)
    coefficients[used] = w[:width]
    b = np.asarray(fit_intercept * b - centre @ w[:width])
    notes = result.notes if width == len(coefficients) else ()  # they count only columns in use
    return dataclasses.replace(result, params=(coefficients, b), notes=notes)


@dataclasses.dataclass(frozen=True)
class _Penalised:
    """The loss of one row."""

    loss: ScoreLoss

    def __call__(
        self, params: Any, example: Any, l2: jax.Array, has_intercept: jax.Array, centre: Any
    ) -> jax.Array:
        w, b, (row, target, share) = params["coef"], params["intercept"], example
        shift = 0 if centre is None else centre @ w  # a sparse matrix cannot be centred beforehand
        value = self.loss(row @ w + (has_intercept * b - shift), target)
        if jnp.shape(value) != ():
            raise ValueError(
                "loss(score, target) must return a scalar for one example, but its shape is "
                f"{jnp.shape(value)}. Sum over the classes or targets."
            )
        return share * value + jnp.sum(l2 * w**2) + (1 - has_intercept) * jnp.sum(b**2)
