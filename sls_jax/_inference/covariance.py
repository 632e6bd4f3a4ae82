"""The covariance and the standard errors of fitted parameters."""

import warnings
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from sls_jax._core import trees
from sls_jax._core.types import PyTree
from sls_jax._inference import conditions
from sls_jax._inference.sweeps import Sweeps
from sls_jax._inference.table import Covariance, flat
from sls_jax._inference.units import Units
from sls_jax._objective import loss_checks, placement, precision, user_data
from sls_jax._objective.flatten import Layout
from sls_jax._objective.loss_checks import Loss
from sls_jax._objective.user_data import prepared

MAX_PARAMETERS = 4096  # the matrix then takes 128 MiB, and its eigenvalues some seconds


def covariance(
    loss: Loss,
    params: PyTree,
    data: Any = None,
    args: tuple[Any, ...] = (),
    kind: Literal["sandwich", "hessian"] = "sandwich",
    *,
    penalty: Loss | None = None,
    weights: Any = None,
    groups: Any = None,
) -> Covariance:
    """The covariance and the standard errors of parameters that minimise the mean of `loss`.

    The loss runs in float64 if the platform and the loss allow it.

    Args:
        loss: As for `minimize`, and so are `data`, `args`, `penalty` and `weights`. The data must
            not be a stream. N is the number of rows, or the sum of the weights.
        params: The minimum: at most 4,096 real numbers.
        kind: With H the Hessian of what was minimised, and S the covariance of the examples'
            gradients, "sandwich" is H⁻¹SH⁻¹/N, and holds for any smooth loss. "hessian" is H⁻¹/N,
            and holds if the loss is the negative log-likelihood of a model that is right.
        groups: A label for each row. Rows with the same label need not be independent.

    Raises:
        ValueError: If the formula does not hold: the parameters are not identified, lie near a
            kink, or have too few rows or groups for a sandwich. The message names them.

    Examples:
        >>> import numpy as np, sls_jax as sls
        >>> sls.covariance(lambda p, y: (p["mean"] - y) ** 2, {"mean": 2.0}, np.arange(5.0))
        name  estimate  std. error     z       p        95% interval
        mean         2      0.6325  3.16  0.0016  [0.76041, 3.23959]
    """
    params = user_data.as_numpy(params)
    _check_request(params, data, kind, groups)
    resolution = float(jnp.finfo(Layout.of(params).dtype).eps)
    params = placement.to_host(params)
    x, sandwich = flat(params), kind == "sandwich"
    with precision.float64(precision.has_float64()):
        loss, data, args = prepared(_penalised(loss, penalty, data is not None), data, args, None)
        data, args = jax.tree.map(_on_host, (data, args))
    units = Units.of(user_data.length(data), weights, groups)
    if sandwich:
        units.require_enough(len(x))

    with Sweeps.opened(loss, params, data, args, units) as sweeps:
        basis, (gradient,) = conditions.whitening_basis(sweeps, params), sweeps.gradients(x[None])
        spread = sweeps.spread(x, gradient, basis) if sandwich else np.eye(len(x)) / units.size
        matrix = units.correction(len(x)) * basis @ spread @ basis.T
        step, errors = basis @ (gradient @ basis), np.sqrt(np.maximum(np.diag(matrix), 0))
        warning = conditions.far_from_stationary(params, step, errors, resolution)
        if not (exact := conditions.is_exact(sweeps, params, basis, spread)):
            conditions.require_smooth(sweeps, params, basis, errors)
        if not warning:
            conditions.require_lasting_curvature(sweeps, params, basis, step)
        if sandwich and not exact:
            conditions.require_spread(params, basis, spread)
        if sandwich:
            conditions.require_low_leverage(sweeps, params, basis, errors)
    if warning:
        warnings.warn(warning, stacklevel=2)
    return Covariance(params, (matrix + matrix.T) / 2, kind)


def _check_request(params: PyTree, data: Any, kind: str, groups: Any) -> None:
    if trees.is_traced((params, jax.device_put(0))):
        raise TypeError("covariance cannot run under jit, vmap or grad. Call it on a finished fit.")
    if kind not in ("sandwich", "hessian"):
        raise ValueError(f'kind must be "sandwich" or "hessian", but it is {kind!r}.')
    if callable(data):
        raise ValueError("Standard errors need a finite data set. Pass arrays or batches.")
    if groups is not None and kind == "hessian":
        raise ValueError('kind="hessian" assumes independent rows. With groups, leave kind out.')
    layout = Layout.of(params)
    if any(leaf.dtype.kind == "c" for leaf in layout.leaves):
        raise TypeError("params must be real. Pass real and imaginary parts as separate arrays.")
    if layout.size > MAX_PARAMETERS:
        raise ValueError(
            f"params has {layout.size:,} numbers, and covariance takes at most "
            f"{MAX_PARAMETERS:,}. Hold those that are not of interest fixed, in `args`."
        )


def _penalised(loss: Loss, penalty: Loss | None, has_example: bool) -> Loss:
    """The penalty is the same in every row, so it adds to H and not to S."""
    if penalty is None:
        return loss
    checked = loss_checks.checked_penalty(penalty)
    return lambda params, *rest: loss(params, *rest) + checked(params, *rest[has_example:])


def _on_host(leaf: Any) -> Any:
    """A JAX array of numbers as a NumPy array. Anything else stays."""
    numbers = isinstance(leaf, jax.Array) and not jnp.issubdtype(leaf.dtype, jax.dtypes.extended)
    return placement.to_host(leaf) if numbers else leaf
