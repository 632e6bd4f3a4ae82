"""What must hold for the error of a quantity. Each condition is measured for each quantity.

With J a quantity's gradient, d = H⁻¹J is the cheapest way to change it: the others follow, to keep
the loss lowest. Only what the loss and the data do along d bears on that quantity's error.
"""

import functools

import numpy as np

from sls_jax._inference.inverse import Inverse
from sls_jax._inference.sweeps import Sweeps

_MAX_MISMATCH = 0.2  # between H and the curvature across an interval
_MAX_NOISE = 0.07  # of H in a bend: an error is off by 20% at three times this
_NARROW = 0.6  # of the rows' squared curvature, that slopes do not match. Huber's loss has 0.45
_LEAST_DROP = 0.02  # of the curvature across an interval, in rows that lie at the bottom of a bend
_MAX_FLAT = 0.1  # what flat directions may add to a variance
_MAX_UNSEEN = 0.3  # of a variance: a sandwich's error is then a sixth too small
_NO_SPREAD = 1e-12  # of the largest variance
_PROBES = 128  # they estimate a leverage to about an eighth
_SUSPECTS = 8  # quantities that are looked at row by row, which takes sweeps for each


def not_identified(jacobian: np.ndarray, inverse: Inverse) -> np.ndarray:
    along_flat = np.sum((jacobian @ inverse.flat) ** 2, 1)
    variances = np.sum((jacobian @ inverse.basis) ** 2, 1)
    return along_flat > _MAX_FLAT * variances


def too_few_units(
    sweeps: Sweeps, basis: np.ndarray, directions: np.ndarray, row_spread: np.ndarray
) -> np.ndarray:
    """Whether much of a variance cannot show in the residuals, from which a sandwich is made.

    A fit follows each unit by its leverage, so the share Σᵤ|BᵀHᵤd|² is lost, where dᵀHd = 1
    (Chesher and Jewitt, 1987, for least squares). That is about P/N in a balanced design, 1/G for
    a slope within G groups, and 1 if one unit decides. Lost too is whatever no row varies along.
    """
    values, vectors = np.linalg.eigh(row_spread)
    silent = np.sum((directions @ vectors[:, values < _NO_SPREAD * values.max(initial=0)]) ** 2, 1)
    leverage = np.zeros(len(directions))
    if len(directions) > _SUSPECTS:
        # Hutchinson's estimate. With a random sign for each unit, the cross terms cancel.
        probes = np.random.default_rng(0).choice([-1.0, 1.0], (_PROBES, basis.shape[1]))
        products = sweeps.hessian_times(probes @ basis.T, signed=True) @ basis
        leverage = np.mean((products @ directions.T) ** 2, 0)
    for index in np.argsort(abs(leverage + silent - _MAX_UNSEEN))[:_SUSPECTS]:
        if leverage[index] == 0 or leverage[index] + silent[index] > _MAX_UNSEEN / 2:
            times = functools.partial(sweeps.row_products, basis @ directions[index])
            leverage[index] = sum(np.sum((part @ basis) ** 2) for part in sweeps.by_unit(times))
    return leverage + silent > _MAX_UNSEEN


def straight(sweeps: Sweeps, jacobian: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Whether a quantity depends on a parameter that has slopes and no curvature."""
    if scales.all():
        return np.zeros(len(jacobian), bool)
    parts = sweeps.by_unit(functools.partial(sweeps.row_gradients, 0))
    sloped = sum(abs(part).sum(0) for part in parts) > 0
    return np.count_nonzero(jacobian[:, sloped & (scales == 0)], axis=1) > 0


def bent(
    sweeps: Sweeps, steps: np.ndarray, curvatures: np.ndarray, strict: np.ndarray
) -> np.ndarray:
    """Whether the slope fails to change as H says, across each 95% interval.

    `steps` move each quantity by its error, and `curvatures` are those of H along them. Those
    that are `strict` must also have an H that chance has not decided.
    """
    ahead, behind = np.split(sweeps.gradients(2 * np.vstack([steps, -steps])), 2)
    mismatch = abs(np.sum((ahead - behind) * steps, 1) / 4 / curvatures - 1)
    found, passed = np.zeros(len(steps), bool), 0
    for index in np.argsort(-mismatch):
        found[index] = _is_bent(sweeps, steps[index], mismatch[index], strict[index])
        passed += not found[index]
        if passed == _SUSPECTS:
            break
    return found


def _is_bent(sweeps: Sweeps, step: np.ndarray, mismatch: float, strict: bool) -> bool:
    """Near a kink, a few rows hold all the curvature, and other rows do so a little way off."""

    def slopes(length: float) -> np.ndarray:
        return sweeps.collected(lambda batch: sweeps.row_gradients(length * step, batch) @ step)

    def mean_curvatures(length: float) -> np.ndarray:
        return (slopes(length) - slopes(-length)) / (2 * length)

    weights, squares = sweeps.units.weights, sweeps.units.factors() ** 2
    here = sweeps.collected(lambda batch: sweeps.row_products(step, batch) @ step)
    change = mean_curvatures(2) - here
    # The rows' changes may cancel by chance, so twice the deviation of their sum counts too.
    deviation = np.sqrt(squares @ change**2) / (weights @ here)
    # A smooth loss that is far from quadratic changes 16 times less over a quarter of the way.
    is_far = mismatch + 2 * deviation > _MAX_MISMATCH
    if is_far and weights @ abs(mean_curvatures(1 / 2) - here) > weights @ abs(change) / 8:
        return True
    if not strict:
        return False
    # In a wider bend it is chance which rows lie at the bottom, so H is noisy. Those rows have
    # curvature and no slope, whereas in a regular model a row's shares of the two agree on average.
    slope = slopes(0)
    scatter = (slope - np.average(slope, weights=weights)) ** 2
    shares = here / (weights @ here)
    excess = squares * (shares - scatter / (weights @ scatter))
    is_noisy = excess @ shares > max(_MAX_NOISE**2, _NARROW * squares @ shares**2)
    is_convex = weights @ abs(shares) < 2  # unlike the rows of a mixture, which curve both ways
    return bool(is_noisy and is_convex and excess @ change < -_LEAST_DROP * excess @ here)
