"""Linear models with L1 and L2 penalties, fitted by `minimize` in float64 where possible."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from sls_jax._core.result import Result
from sls_jax._linear import gram
from sls_jax._linear.features import without_empty_columns
from sls_jax._objective import precision
from sls_jax._objective.sparse_rows import standard_size
from sls_jax._solve import minimize
from sls_jax._solve.plan import check_limits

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
    coef: np.ndarray | None = None,
    tol: float | None = None,
    **options: Any,
) -> Result:
    """Minimise (Σ weight·loss(x·w + b, y) + Σ l2·w² + Σ l1·|w|) / Σ weight. `params` is (w, b).

    `intercept` is where b starts, and has the shape of a score. So may `l1` and `l2`, for a
    penalty on each target. w starts at `coef`, or zero. `options` go to `minimize`.
    """
    coefficients = np.zeros((x.shape[1], *intercept.shape)) if coef is None else coef.copy()
    used: Any = slice(None)
    if sparse.issparse(x):
        x, used = without_empty_columns(x)
    # The intercept absorbs the shift, and a column such as a date no longer imitates it.
    centre = fit_intercept * (weights @ x) / weights.sum()
    w = coefficients[used]
    start = w, np.asarray(fit_intercept * (intercept + centre @ w))
    l1, l2 = (np.broadcast_to(strength / weights.sum(), w.shape) for strength in (l1, l2))
    model = _Model(functools.partial(_scalar, loss), x, y, weights, centre, fit_intercept, l1, l2)
    if tol and not precision.has_float64():
        tol = max(tol, float(np.finfo(np.float32).eps))
    is_default = options.get("method", "auto") == "auto" and options.get("max_passes") is None
    small = is_default and precision.has_float64() and gram.suits(len(y), w.size + intercept.size)

    with precision.float64(precision.has_float64()):
        result = model.by_newton(*start, tol) if small else None
        if result is None or not result.success:  # minimize tries harder, and names the cause
            result = model.by_minimize(*start, tol=tol, **options)
    w, b = result.params
    coefficients[:] = 0
    coefficients[used] = w
    notes = result.notes if len(w) == len(coefficients) else ()  # they count only columns in use
    params = coefficients, np.asarray(fit_intercept * b - centre @ w)
    return dataclasses.replace(result, params=params, notes=notes)


@dataclasses.dataclass(frozen=True)
class _Model:
    """Its weighted mean loss is of (x − centre)·w + b. The penalties have the shape of w."""

    loss: ScoreLoss
    x: Any
    y: np.ndarray
    weights: np.ndarray
    centre: np.ndarray
    has_intercept: bool
    l1: np.ndarray
    l2: np.ndarray

    def by_newton(self, w: np.ndarray, b: np.ndarray, tol: float | None) -> Result:
        check_limits(None, None, tol)
        kept = slice(None) if self.weights.all() else self.weights > 0
        shares, extra = self.weights[kept] / self.weights.sum(), int(self.has_intercept)
        x = np.ones((len(shares), len(w) + extra), order="F")
        rows = self.x.toarray() if sparse.issparse(self.x) else self.x
        np.subtract(rows[kept], self.centre, out=x[:, : len(w)])
        pairs = (w, b), (self.l2, 0 * b), (self.l1, 0 * b)
        start, l2, l1 = (np.concatenate([of_w, np.array([of_b])[:extra]]) for of_w, of_b in pairs)
        tol = float(np.finfo(float).eps) if tol is None else tol
        problem = gram.problem_of(self.loss, x, self.y[kept], shares, l2, l1)
        result = gram.fit(problem, start.ravel(), tol, len(x))
        found = result.params.reshape(start.shape)
        return dataclasses.replace(result, params=(found[: len(w)], extra * found[-1]))

    def by_minimize(self, w: np.ndarray, b: np.ndarray, **options: Any) -> Result:
        x, width, centre = self.x, len(w), None
        if sparse.issparse(x):  # folds lack different columns, and spare ones let them share code
            width = standard_size(width, 8)
            x = sparse.csr_array(
                (x.data.astype(float, copy=False), x.indices, x.indptr), (len(self.y), width)
            )
            centre = np.pad(self.centre, (0, width - len(w)))

        def grown(array: np.ndarray, fill: float = 0) -> np.ndarray:
            return np.concatenate([array, np.full((width - len(w), *w.shape[1:]), fill)])

        # Spare parameters get a penalty, or they would be reported as having no effect.
        result = minimize.quietly(
            functools.partial(_row_loss, self.loss),
            {"coef": grown(w), "intercept": b},
            (x - self.centre if centre is None else x, self.y),
            (grown(self.l2, 1), np.float64(self.has_intercept), centre),
            l1={"coef": grown(self.l1), "intercept": 0} if self.l1.any() else None,
            penalty=_ridge,
            weights=self.weights,
            **options,
        )
        found, b = (np.asarray(result.params[name], float) for name in ("coef", "intercept"))
        return dataclasses.replace(result, params=(found[: len(w)], b))


def _scalar(loss: ScoreLoss, score: jax.Array, target: jax.Array) -> jax.Array:
    if jnp.shape(value := loss(score, target)) != ():
        raise ValueError(
            "loss(score, target) must return a scalar for one example, but its shape is "
            f"{jnp.shape(value)}. Sum over the classes or targets."
        )
    return value


def _row_loss(
    loss: ScoreLoss, params: Any, example: Any, _: jax.Array, has_intercept: jax.Array, centre: Any
) -> jax.Array:
    w, b, (row, target) = params["coef"], params["intercept"], example
    shift = 0 if centre is None else centre @ w  # a sparse matrix cannot be centred beforehand
    return loss(row @ w + (has_intercept * b - shift), target)


def _ridge(params: Any, l2: jax.Array, has_intercept: jax.Array, _: Any) -> jax.Array:
    w, b = params["coef"], params["intercept"]
    return jnp.sum(l2 * w**2) + (1 - has_intercept) * jnp.sum(b**2)
