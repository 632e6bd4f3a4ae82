"""Linear models for scikit-learn, fitted by `minimize`. They need the `sklearn` extra."""

import inspect
import numbers
import warnings
from typing import Any, Self

import numpy as np
from scipy import special

from sls_jax._core import optional_imports
from sls_jax._core.result import Status
from sls_jax._linear import models
from sls_jax._linear.separation import separable_class
from sls_jax._objective import weights as frequency_weights
from sls_jax.methods._base import Method

with optional_imports.needed("sklearn", "sklearn"):
    from sklearn.base import BaseEstimator, ClassifierMixin, MultiOutputMixin, RegressorMixin
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.utils import check_array, check_random_state, check_scalar
    from sklearn.utils.class_weight import compute_class_weight
    from sklearn.utils.metaestimators import available_if
    from sklearn.utils.multiclass import check_classification_targets
    from sklearn.utils.validation import check_is_fitted, validate_data

__all__ = ["LineSearchClassifier", "LineSearchRegressor"]

_TOL = 1e-20  # on the objective, so the coefficients get about half as many digits
_LOG_OF_ZERO = -1000.0  # finite, but its exponential is zero
_INPUT: dict[str, Any] = {"accept_sparse": "csr", "dtype": (np.float64, np.float32)}
_SEPARABLE = (
    "The classes are separable: a linear function of X tells class {!r} from the rest, for some "
    "rows or all. With no penalty the coefficients then grow without end. Set a finite C."
)


class _LinearModel(BaseEstimator):
    coef_: np.ndarray
    intercept_: np.ndarray
    warm_start = False  # for estimators that were pickled without it

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _fit(
        self,
        default_loss: models.ScoreLoss,
        X: Any,
        y: np.ndarray,
        weights: np.ndarray,
        l1: float | np.ndarray,
        l2: float | np.ndarray,
        coef: np.ndarray | None,
        intercept: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        if self.loss is not None and not callable(self.loss):
            raise TypeError(f"loss must be None or a function loss(score, y), not {self.loss!r}.")
        for name in "fit_intercept", "warm_start":
            check_scalar(getattr(self, name), name, (bool, np.bool_))
        self.result_ = result = models.fit(
            self.loss or default_loss,
            X,
            y,
            weights,
            l2,
            intercept,
            self.fit_intercept,
            l1,
            coef,
            method=self.method,
            max_passes=self.max_passes,
            tol=self.tol,
            key=check_random_state(self.random_state).randint(2**31 - 1),
            progress=bool(self.verbose),
        )
        self.n_iter_ = len(result.history.value)
        if result.status is Status.INTERRUPTED:
            raise KeyboardInterrupt  # or Ctrl-C would only skip to a grid search's next fit
        return result.params

    def _resumes(self, columns: int, scores: int) -> bool:
        """Whether to start from the last fit."""
        shape = np.atleast_2d(getattr(self, "coef_", ())).shape
        return self.warm_start and shape == (scores, columns)

    def _warn_unless_converged(self, cause: str | None = None) -> None:
        if cause or not self.result_.success:
            warnings.warn(
                f"{type(self).__name__} did not converge in {self.result_.passes:,.0f} passes. "
                f"{cause or self.result_.advice}",
                ConvergenceWarning,
                stacklevel=3,
            )

    def _scores(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "coef_")
        return validate_data(self, X, reset=False, **_INPUT) @ self.coef_.T + self.intercept_


class LineSearchClassifier(ClassifierMixin, _LinearModel):
    """Minimises C·Σ loss + ½‖w‖²: by default, the model of `LogisticRegression`.

    Args:
        C: The inverse of the penalty's strength. `numpy.inf` turns the penalty off.
        l1_ratio: With r from 0 to 1, the penalty is r·‖w‖₁ + ½(1 − r)·‖w‖², as in
            `LogisticRegression`. The L1 part makes some coefficients exactly zero.
        loss: `loss(score, label)` for one example, in `jax.numpy`. `label` is an index into
            `classes_`. `score` is a scalar for two classes, and otherwise has an entry for each.
            With a loss of your own, there is no `predict_proba`.
        fit_intercept: Whether to add an intercept, which is not penalised.
        class_weight: A dict of weights by label, or "balanced".
        method: As for `minimize`, and so are `max_passes` and `tol`.
        random_state: Seeds the samples.
        verbose: Show a progress bar.
        warm_start: Start from the last fit, if it has the same shape.

    Attributes:
        classes_, coef_, intercept_: As in `LogisticRegression`.
        n_iter_: The number of trials.
        result_: The run, for its status and for `sls_jax.plot`.

    Examples:
        >>> from sklearn.datasets import load_iris
        >>> from sls_jax.sklearn import LineSearchClassifier
        >>> X, y = load_iris(return_X_y=True)
        >>> round(LineSearchClassifier().fit(X, y).score(X, y), 2)
        0.97
    """

    classes_: np.ndarray
    l1_ratio = 0.0  # for estimators that were pickled without it

    def __init__(
        self,
        C: float = 1.0,
        *,
        l1_ratio: float = 0.0,
        loss: models.ScoreLoss | None = None,
        fit_intercept: bool = True,
        class_weight: dict[Any, float] | str | None = None,
        method: str | Method = "auto",
        max_passes: float | None = None,
        tol: float | None = _TOL,
        random_state: Any = 0,
        verbose: bool = False,
        warm_start: bool = False,
    ) -> None:
        self.C = C
        self.l1_ratio = l1_ratio
        self.loss = loss
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.method = method
        self.max_passes = max_passes
        self.tol = tol
        self.random_state = random_state
        self.verbose = verbose
        self.warm_start = warm_start

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to dense or sparse `X`, and labels of any type."""
        if not (isinstance(self.C, numbers.Real) and float(self.C) > 0):
            raise ValueError(f"C must be a positive number, but it is {self.C!r}.")
        X, y = validate_data(self, X, y, **_INPUT)
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        weights = _checked_weights(sample_weight, len(y))
        weights = weights * self._class_weights(y, labels, weights)[labels]
        if len(np.unique(labels[weights > 0])) < 2:
            raise ValueError("y has only one class with any weight. Give examples of two or more.")

        # With no weight, a class's intercept has no optimum but −∞, so the rest are fitted alone.
        endless = self.loss is None and self.fit_intercept
        fitted = (np.bincount(labels, weights) > 0) | (not endless)
        binary = len(self.classes_) == 2
        w, b = None, np.zeros(() if binary else fitted.sum())
        if self._resumes(X.shape[1], 1 if binary else len(fitted)):
            w, b = (part[0 if binary else fitted].T for part in (self.coef_, self.intercept_))
        ratio = _checked_ratio(self.l1_ratio)
        l1, l2 = ratio / self.C, (1 - ratio) / (2 * self.C)
        numbers_among_fitted = np.maximum(np.cumsum(fitted) - 1, 0)[labels]
        w, b = self._fit(models.log_loss, X, numbers_among_fitted, weights, l1, l2, w, b)
        if b.ndim and self.loss is None:  # softmax ignores what all classes have in common
            w, b = w if l1 else w - w.mean(1, keepdims=True), b - b.mean()
            spread = np.eye(len(fitted))[fitted]
            w, b = w @ spread, np.where(fitted, b @ spread, b.min() + _LOG_OF_ZERO)
        self.coef_, self.intercept_ = np.atleast_2d(w.T), np.atleast_1d(b)
        self._warn_unless_converged(self._separation(X, labels, weights))
        return self

    def decision_function(self, X: Any) -> np.ndarray:
        """The score of each class, or for two classes that of the second."""
        scores = self._scores(X)
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def predict(self, X: Any) -> np.ndarray:
        """The class with the highest score."""
        best = self._by_class(self._scores(X)).argmax(1)
        return self.classes_[best]

    @available_if(lambda self: self.loss is None)
    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each class, in the order of `classes_`."""
        return special.softmax(self._by_class(self._scores(X)), 1)

    @available_if(lambda self: self.loss is None)
    def predict_log_proba(self, X: Any) -> np.ndarray:
        """The logarithm of `predict_proba`."""
        return special.log_softmax(self._by_class(self._scores(X)), 1)

    def _by_class(self, scores: np.ndarray) -> np.ndarray:
        return np.hstack([np.zeros_like(scores), scores]) if len(self.classes_) == 2 else scores

    def _class_weights(self, y: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> np.ndarray:
        # As in `LogisticRegression`, "balanced" counts sample weights from scikit-learn 1.7 on.
        counted = "sample_weight" in inspect.signature(compute_class_weight).parameters
        options = {"sample_weight": weights} if counted else {}
        with np.errstate(divide="ignore"):
            found = compute_class_weight(self.class_weight, classes=self.classes_, y=y, **options)
        return np.where(np.bincount(labels, weights) > 0, found, 0)

    def _separation(self, X: Any, labels: np.ndarray, weights: np.ndarray) -> str | None:
        if self.loss is not None or np.isfinite(self.C):
            return None
        X, labels = X[weights > 0], labels[weights > 0]
        scores = self._by_class(X @ self.coef_.T + self.intercept_)
        found = separable_class(X, labels, scores, self.fit_intercept)
        return None if found is None else _SEPARABLE.format(self.classes_.tolist()[found])


class LineSearchRegressor(MultiOutputMixin, RegressorMixin, _LinearModel):
    """Minimises Σ loss + alpha·‖w‖²: by default, the model of `Ridge`.

    Args:
        alpha: The strength of the penalty, or one for each target. It is not the step size α.
        l1_ratio: A number r from 0 to 1 gives the model of `ElasticNet(alpha, l1_ratio=r)`, and 1
            that of `Lasso(alpha)`: ½·mean loss + alpha·(r·‖w‖₁ + ½(1 − r)·‖w‖²). As there, `alpha`
            is then weighed against the mean loss, and not the sum.
        loss: `loss(prediction, target)` for one example, in `jax.numpy`, in place of the squared
            error. Both have the shape of a row of `y`. The other arguments are those of
            `LineSearchClassifier`.

    Attributes:
        coef_, intercept_: As in `Ridge`.
        n_iter_: The number of trials.
        result_: The run, for its status and for `sls_jax.plot`.

    Examples:
        >>> from sls_jax.sklearn import LineSearchRegressor
        >>> model = LineSearchRegressor(alpha=0).fit([[0], [1], [2]], [1, 3, 5])
        >>> print(model.predict([[3]]).round(6))
        [7.]
    """

    l1_ratio: float | None = None  # for estimators that were pickled without it

    def __init__(
        self,
        alpha: float | np.ndarray = 1.0,
        *,
        l1_ratio: float | None = None,
        loss: models.ScoreLoss | None = None,
        fit_intercept: bool = True,
        method: str | Method = "auto",
        max_passes: float | None = None,
        tol: float | None = _TOL,
        random_state: Any = 0,
        verbose: bool = False,
        warm_start: bool = False,
    ) -> None:
        self.alpha = alpha
        self.l1_ratio = l1_ratio
        self.loss = loss
        self.fit_intercept = fit_intercept
        self.method = method
        self.max_passes = max_passes
        self.tol = tol
        self.random_state = random_state
        self.verbose = verbose
        self.warm_start = warm_start

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to dense or sparse `X`, and one target or a column for each of several."""
        X, y = validate_data(self, X, y, multi_output=True, y_numeric=True, **_INPUT)
        y = check_array(y, dtype=np.float64, ensure_2d=False, input_name="y")
        weights = _checked_weights(sample_weight, len(y))
        alpha = _checked_alpha(self.alpha, y.shape[1:])
        l1, l2 = 0 * alpha, alpha
        if self.l1_ratio is not None:
            ratio, strength = _checked_ratio(self.l1_ratio), alpha * weights.sum()
            l1, l2 = 2 * ratio * strength, (1 - ratio) * strength

        # A loss of the user's may have a link, so that predictions are not in the units of y.
        shift = np.average(y, 0, weights) * (self.fit_intercept and self.loss is None)
        w, b = None, np.zeros(y.shape[1:])
        if self._resumes(X.shape[1], b.size):
            w, b = self.coef_.T.reshape(-1, *b.shape), np.reshape(self.intercept_, b.shape) - shift
        w, b = self._fit(models.squared_error, X, y - shift, weights, l1, l2, w, b)
        self.coef_, self.intercept_ = w.T if b.size > 1 else w.ravel(), b + shift
        self._warn_unless_converged()
        return self

    def predict(self, X: Any) -> np.ndarray:
        """X·w + b."""
        return self._scores(X)


def _checked_ratio(ratio: Any) -> float:
    if not (isinstance(ratio, numbers.Real) and 0 <= float(ratio) <= 1):
        raise ValueError(f"l1_ratio must be a number from 0 to 1, but it is {ratio!r}.")
    return float(ratio)


def _checked_alpha(alpha: Any, targets: tuple[int, ...]) -> np.ndarray:
    found = np.asarray(alpha)
    if found.dtype.kind not in "biuf" or not np.all((found >= 0) & (found < np.inf)):
        raise ValueError(f"alpha must be zero or a positive number, but it is {alpha!r}.")
    if found.size != 1 and found.shape != targets:
        raise ValueError(
            f"alpha must be one number, or one for each column of y, but its shape is "
            f"{found.shape} and a row of y has {targets}."
        )
    return found.astype(float).squeeze()


def _checked_weights(sample_weight: Any, count: int) -> np.ndarray:
    if sample_weight is None or isinstance(sample_weight, numbers.Real):
        sample_weight = np.full(count, 1 if sample_weight is None else sample_weight)
    weights = check_array(sample_weight, ensure_2d=False, input_name="sample_weight")
    return frequency_weights.checked(weights, count, "sample_weight")
