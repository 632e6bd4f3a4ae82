"""The covariance and the standard errors of fitted parameters, or of functions of them."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np

from sls_jax._core import trees
from sls_jax._core.types import PyTree
from sls_jax._inference import delta_method
from sls_jax._inference.quantities import MAX_SIZE, Quantities
from sls_jax._inference.sweeps import Sweeps
from sls_jax._inference.table import Covariance, flat, listed
from sls_jax._inference.units import Units
from sls_jax._objective import loss_checks, placement, precision, user_data
from sls_jax._objective.constraints import Constraints
from sls_jax._objective.flatten import Layout
from sls_jax._objective.loss_checks import Loss

_LEAST_UNITS = 5  # with fewer, the spread of their gradients is itself mostly noise


def covariance(
    loss: Loss,
    params: PyTree,
    data: Any = None,
    args: tuple[Any, ...] = (),
    kind: Literal["sandwich", "hessian"] = "sandwich",
    *,
    of: Callable[[PyTree], PyTree] | None = None,
    penalty: Loss | None = None,
    bounds: Any = None,
    l1: PyTree = None,
    weights: Any = None,
    weight_kind: Literal["counts", "sampling"] | None = None,
    groups: Any = None,
) -> Covariance:
    """The covariance and the standard errors of parameters that minimise the mean of `loss`.

    The loss runs in float64 if the platform and the loss allow it.

    Args:
        loss: As for `minimize`, and so are `data`, `args`, `penalty`, `bounds`, `l1` and `weights`.
            The data must not be a stream. A parameter that `bounds` or `l1` holds counts as
            fixed, and its error is NaN.
        params: The minimum: at most 4,096 real numbers.
        kind: With H the Hessian of what was minimised, and S the covariance of the examples'
            gradients, "sandwich" is H⁻¹SH⁻¹/N, and holds for any smooth loss. "hessian" is H⁻¹/N,
            and holds if the loss is the negative log-likelihood of a model that is right.
        of: A function of `params` that returns a tree of quantities. The result is then about
            those, by the delta method, and only they need be identified.
        weight_kind: "counts" repeat rows, so N is their sum. "sampling" is for survey weights and
            inverse variances, whose scale does not matter. By default, whole numbers are counts.
        groups: A label for each row. Rows with the same label need not be independent.

    Raises:
        ValueError: If `params` is no minimum, or a quantity is not identified, lies near a kink, or
            has too few rows or groups behind it for a sandwich. The message names them.

    Examples:
        >>> import numpy as np, sls_jax as sls
        >>> sls.covariance(lambda p, y: (p["mean"] - y) ** 2, {"mean": 2.0}, np.arange(5.0))
        name  estimate  std. error     z       p        95% interval
        mean         2      0.6325  3.16  0.0016  [0.76041, 3.23959]
    """
    params = user_data.as_numpy(params)
    _check_request(params, data, kind, weight_kind, groups)
    layout = Layout.of(params)
    params = placement.to_host(params)
    constraints = placement.to_host(Constraints.of(layout, bounds, l1))
    quantities = Quantities.of(of, params)
    loss = _penalised(loss, penalty, data is not None)
    with precision.float64(precision.has_float64()):
        loss, data, args = user_data.prepared(loss, data, args)
        data, args = jax.tree.map(_on_host, (data, args))
    units = Units.of(user_data.length(data), weights, weight_kind, groups)
    _check_units(units, kind)

    with Sweeps.opened(loss, params, data, args, units) as sweeps:
        free, slope = np.ones(layout.size, bool), sweeps.gradient()
        if constraints is not None:
            _require_inside(constraints, layout.flatten(params), params)
            _, _, slope, free = constraints.active_set(layout.flatten(params), slope)
        quantities.require_derivative(free)
        matrix = np.zeros((len(quantities.jacobian),) * 2)
        if free.any():
            sweeps, sandwich = dataclasses.replace(sweeps, free=free), kind == "sandwich"
            matrix = delta_method.matrix(sweeps, quantities, slope[free], sandwich, layout.dtype)
    fixed = quantities.jacobian[:, ~free].any(1) & ~quantities.jacobian[:, free].any(1)
    matrix[fixed] = matrix[:, fixed] = np.nan
    notes = _notes(params, units, weights is not None, constraints, ~free)
    return Covariance(quantities.values, matrix, kind, notes, quantities.name)


def _check_request(params: PyTree, data: Any, kind: str, weight_kind: Any, groups: Any) -> None:
    if trees.is_traced((params, jax.device_put(0))):
        raise TypeError("covariance cannot run under jit, vmap or grad. Call it on a finished fit.")
    if kind not in ("sandwich", "hessian"):
        raise ValueError(f'kind must be "sandwich" or "hessian", but it is {kind!r}.')
    if weight_kind not in (None, "counts", "sampling"):
        raise ValueError(f'weight_kind must be "counts" or "sampling", but it is {weight_kind!r}.')
    if callable(data):
        raise ValueError("Standard errors need a finite data set. Pass arrays or batches.")
    if groups is not None and kind == "hessian":
        raise ValueError('kind="hessian" assumes independent rows. With groups, leave kind out.')
    layout = Layout.of(params)
    if any(leaf.dtype.kind == "c" for leaf in layout.leaves):
        raise TypeError("params must be real. Pass real and imaginary parts as separate arrays.")
    if layout.size > MAX_SIZE:
        raise ValueError(
            f"params has {layout.size:,} numbers, and covariance takes at most "
            f"{MAX_SIZE:,}. Bootstrap the fit instead."
        )


def _check_units(units: Units, kind: str) -> None:
    if kind == "hessian" and units.sampling:
        raise ValueError(
            'kind="hessian" does not hold for sampling weights, which is how weights that are not '
            "whole numbers are read. Leave kind out. If the weighted sum of the losses is the "
            'negative log-likelihood, as with exact inverse variances, pass weight_kind="counts".'
        )
    if kind == "sandwich" and units.number < _LEAST_UNITS:
        remedy = "Make each observation a row." if units.groups is None else "Use smaller groups."
        raise ValueError(
            f"There are too few {units.name} for a sandwich: {units.number:.10g}, where it needs "
            f"{_LEAST_UNITS}. {remedy}{delta_method.likelihood_advice(units)}"
        )


def _require_inside(constraints: Constraints, x: Any, params: PyTree) -> None:
    """A bound may have been rounded inwards by one step."""
    outside = np.nextafter(x, constraints.project(x)) != constraints.project(x)
    if outside.any():
        raise ValueError(f"{listed(params, outside)} is outside the bounds. Pass those of the fit.")


def _notes(
    params: PyTree, units: Units, weighted: bool, constraints: Constraints | None, held: np.ndarray
) -> tuple[str, ...]:
    notes = []
    if units.sampling:
        notes.append(f"The weights are read as sampling weights: N = {units.size:,} rows.")
    elif weighted:
        notes.append(
            f"The weights are read as counts: N = {units.size:,.10g}. For survey weights or "
            'inverse variances, pass weight_kind="sampling".'
        )
    if constraints is not None:
        by_l1 = held & (constraints.l1 > 0) & (flat(params) == 0)
        for cause, chosen in ("on a bound", held & ~by_l1), ("at zero by l1", by_l1):
            if chosen.any():
                notes.append(f"Held {cause}, and counted as fixed: {listed(params, chosen)}.")
    return tuple(notes)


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
