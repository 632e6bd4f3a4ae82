"""What must hold for the formulas of `covariance`. Each is measured, and refused if it fails."""

import numpy as np

from sls_jax._core.types import PyTree
from sls_jax._curvature import dense
from sls_jax._inference.sweeps import DIRECTIONS, Sweeps
from sls_jax._inference.table import flat, names

_ROUND_OFF = 16  # of a sum over a chunk, in units of the dtype's epsilon
_STATIONARY = 0.1  # the longest Newton step that passes, in standard errors
_LASTING = 0.5  # curvature that a second look finds to be less than this share was never there
_MISMATCH = 1 / 3  # between the Hessian and the curvature over two standard errors
_MAX_SHARE = 0.75  # of one row in a parameter's curvature: the error is then about half its due
_NO_SPREAD = 1e-12  # of the largest variance
_SUSPECTS = 8  # parameters that are looked at row by row, which takes a sweep for each
_NAMES_SHOWN = 8


def whitening_basis(sweeps: Sweeps, params: PyTree) -> np.ndarray:
    """B such that BᵀHB = I, and so H⁻¹ = BBᵀ. The flattest directions come first."""
    x, dtype = flat(params), np.float64 if sweeps.eps < 1e-10 else np.float32

    def times(rows: np.ndarray, count: int) -> np.ndarray:
        found = np.zeros_like(rows)
        found[:count] = sweeps.hessian_times(x, rows[:count])
        return found

    with np.errstate(all="ignore"):
        found = dense.spectrum(times, np.ones(len(x), bool), dtype, 4 * len(x))  # type: ignore[arg-type]
    if not found.finite:
        raise ValueError(
            "The loss has no finite second derivative at params. Pass a converged fit, and look "
            "for a log, root or division at the edge of its domain."
        )
    if not found.active.all():
        straight = np.eye(len(x))[:, ~found.active]
        sloped = np.diag(sweeps.spread(x, 0 * x, straight)) > 0
        if sloped.any():
            raise _not_smooth(straight[:, sloped], params)
        raise _not_identified(straight, params)
    order = np.argsort(found.curvatures)
    values, directions = (np.asarray(part, float)[order] for part in found[:2])
    floor = max(_ROUND_OFF * np.finfo(float).eps, (_ROUND_OFF * sweeps.eps) ** 2)
    noise = max(float(found.noise), floor * abs(values).max())
    if values[0] <= noise:
        unscaled = (directions[values <= noise] * found.units).T
        raise _not_identified(unscaled, params, curves_down=values[0] < -noise)
    return directions.T / np.sqrt(values)


def far_from_stationary(
    params: PyTree, step: np.ndarray, errors: np.ndarray, resolution: float
) -> str | None:
    """A warning, if Newton's `step` is long. `resolution` is the epsilon of the fit's dtype."""
    excess = abs(step) - _STATIONARY * errors - _ROUND_OFF * resolution * abs(flat(params))
    if np.any(excess > 0):
        worst = int(np.argmax(excess / (abs(step) + errors + np.finfo(float).tiny)))
        return (
            f"params is not a stationary point of the loss: a Newton step would move "
            f"{names(params)[worst]} by {-step[worst]:.3g}, and its standard error is "
            f"{errors[worst]:.3g}. Pass a converged fit of the same loss, data, args, penalty and "
            "weights. The errors do not hold at a bound or under an L1 penalty."
        )
    return None


def require_lasting_curvature(
    sweeps: Sweeps, params: PyTree, basis: np.ndarray, step: np.ndarray
) -> None:
    """Beside a curved valley of minima, as for a·b, H is regular only until a Newton step."""
    flattest = basis[:, :DIRECTIONS]
    curvature = np.nan_to_num(sweeps.hessian_times(flat(params) - step, flattest.T) @ flattest)
    values, vectors = np.linalg.eigh((curvature + curvature.T) / 2)
    if values[0] < _LASTING:
        raise _not_identified(_relative(basis, flattest @ vectors[:, values < _LASTING]), params)


def is_exact(sweeps: Sweeps, params: PyTree, basis: np.ndarray, spread: np.ndarray) -> bool:
    """Whether the errors are only round-off. `spread` is the parameters' covariance in `basis`."""
    size = np.linalg.norm(np.linalg.inv(basis) * flat(params))
    return bool(np.trace(spread) <= (_ROUND_OFF * sweeps.eps * size) ** 2)


def require_spread(params: PyTree, basis: np.ndarray, spread: np.ndarray) -> None:
    values, vectors = np.linalg.eigh(spread)
    if (unseen := values < _NO_SPREAD * values[-1]).any():
        raise ValueError(
            "A sandwich would be too small, because the data does not vary along some change of "
            f"{_listed(_relative(basis, basis @ vectors[:, unseen]), params)}. Only a penalty "
            "holds them, as with random effects, or they belong to one row or group. If the loss "
            'is a negative log-likelihood, use kind="hessian". Or drop a redundant parameter.'
        )


def require_smooth(sweeps: Sweeps, params: PyTree, basis: np.ndarray, errors: np.ndarray) -> None:
    """Across each parameter's 95% interval, the slope must change about as the Hessian says.

    Near a kink, a few rows hold all the curvature, and other rows do so a little way off. The sum
    may then agree by chance, so twice its standard deviation counts too. A smooth loss that is far
    from quadratic fails as well, but its rows change 16 times less over a quarter of the way.
    """
    x, variances, weights = flat(params), np.sum(basis**2, 1), sweeps.units.weights
    steps = (errors / variances)[:, None] * basis @ basis.T  # the others follow, to stay lowest
    ahead, behind = np.split(sweeps.gradients(x + 2 * np.vstack([steps, -steps])), 2)
    bent = np.zeros(len(x), bool)
    with np.errstate(all="ignore"):
        expected = errors**2 / variances
        mismatch = abs(np.sum((ahead - behind) * steps, 1) / 4 / expected - 1)
        for index in np.argsort(-mismatch)[:_SUSPECTS]:
            here, far = sweeps.curvatures(x, steps[index], [1 / 32, 2])
            deviation = np.sqrt(weights @ (far - here) ** 2) / weights.sum() / expected[index]
            if mismatch[index] + 2 * deviation > _MISMATCH:
                (near,) = sweeps.curvatures(x, steps[index], [1 / 2])
                bent[index] = weights @ abs(near - here) > weights @ abs(far - here) / 8
    if bent.any():
        raise _not_smooth(bent[:, None], params)


def require_low_leverage(
    sweeps: Sweeps, params: PyTree, basis: np.ndarray, errors: np.ndarray
) -> None:
    """A fit follows a row that decides it, so that row's residual understates its noise.

    With a random sign on each row's Hessian, the many cancel and such a row stands out. For the
    parameters that this points to, each row's share of the curvature is then measured.
    """
    x, variances = flat(params), np.sum(basis**2, 1)
    shape = np.clip(len(x), _SUSPECTS, DIRECTIONS), len(x)
    directions = np.random.default_rng(0).choice([-1.0, 1.0], shape) @ basis.T
    products = sweeps.hessian_times(x, directions, signed=True) @ basis @ basis.T
    leverage, decided = np.mean(products**2, 0) / variances, np.zeros(len(x), bool)
    for index in np.argsort(-leverage)[: min(_SUSPECTS, np.sum(leverage > _MAX_SHARE**2 / 8))]:
        length = max(errors[index] / 100, sweeps.eps**0.5 * abs(x[index]))
        (by_row,) = sweeps.curvatures(x, length * basis @ basis[index] / variances[index], [1.0])
        decided[index] = sweeps.units.largest_share(by_row) > _MAX_SHARE
    if decided.any():
        unit = "row" if sweeps.units.groups is None else "group"
        raise ValueError(
            f"A sandwich would be too small, because one {unit} decides "
            f"{_listed(decided[:, None], params)}. Merge rare levels and look for outliers. If the "
            'loss is a negative log-likelihood of independent rows, use kind="hessian".'
        )


def _relative(basis: np.ndarray, directions: np.ndarray) -> np.ndarray:
    return directions / np.linalg.norm(basis, axis=1)[:, None]


def _listed(directions: np.ndarray, params: PyTree) -> str:
    shares = np.linalg.norm(directions, axis=1)
    found = np.array(names(params))[shares > shares.max() / 100]
    more = f" and {len(found) - _NAMES_SHOWN:,} more" if len(found) > _NAMES_SHOWN else ""
    return ", ".join(found[:_NAMES_SHOWN]) + more


def _not_smooth(directions: np.ndarray, params: PyTree) -> Exception:
    return ValueError(
        f"The loss has a kink, or bends sharply, within two standard errors of "
        f"{_listed(directions, params)}, so its second derivative says nothing about their errors. "
        "Smooth it over a wider range, or bootstrap the fit."
    )


def _not_identified(directions: np.ndarray, params: PyTree, curves_down: bool = False) -> Exception:
    listed = _listed(directions, params)
    if curves_down:
        return ValueError(
            f"The loss curves downwards along {listed}. So params is not a minimum, or lies on a "
            "kink, or these parameters are not identified. Pass a converged fit of a smooth loss, "
            "or fix one of them."
        )
    return ValueError(
        f"The Hessian is singular: these parameters are not identified: {listed}. Some change of "
        "them leaves the loss the same. Drop a redundant column or parameter, or centre columns "
        "with a large offset."
    )
