"""The covariance J·H⁻SH⁻·Jᵀ of quantities with the Jacobian J, or the reason why it does not hold.

Huber's sandwich and the delta method: van der Vaart, Asymptotic Statistics, chapters 5 and 3.
Spreads and directions are in the basis B of `Inverse`, in which H is the identity.
"""

import warnings

import jax.numpy as jnp
import numpy as np

from sls_jax._inference import conditions
from sls_jax._inference.inverse import Inverse
from sls_jax._inference.quantities import Quantities, selector
from sls_jax._inference.sweeps import ROUND_OFF, Sweeps
from sls_jax._inference.table import listed
from sls_jax._inference.units import Units

_STATIONARY = 0.1  # the longest Newton step that passes, in standard errors


@np.errstate(all="ignore")
def matrix(
    sweeps: Sweeps, quantities: Quantities, slope: np.ndarray, sandwich: bool, dtype: jnp.dtype
) -> np.ndarray:
    """`slope` is the gradient with that of `l1`, and `dtype` is the one that the fit had."""
    units, by_row, jacobian = sweeps.units, sweeps.ungrouped(), quantities.jacobian[:, sweeps.free]
    first = Inverse.of(sweeps)
    resolution = max(float(jnp.finfo(dtype).eps), first.eps)
    size = np.linalg.norm(first.scales * sweeps.x)
    rounding = ROUND_OFF * resolution * size

    # Far from a stationary point, the other conditions would blame the wrong parameters.
    decrement = np.linalg.norm(slope @ first.basis)
    is_visible = decrement**2 / 2 > 2 * resolution * abs(sweeps.values(0)).mean()
    noise = np.trace(by_row.spread(first.basis)) if sandwich else len(first.signs) / units.size
    slopes = np.where(first.scales > 0, abs(slope) / first.scales, 0)
    if is_visible and decrement > _STATIONARY * np.sqrt(noise) + rounding:
        raise _not_a_minimum(sweeps, "still slopes", slopes)
    inverse = first.lasting(sweeps, slope)
    basis = inverse.basis
    if (inverse.signs < 0).any():
        downwards = first.scales * np.linalg.norm(basis[:, inverse.signs < 0], axis=1)
        raise _not_a_minimum(sweeps, "curves downwards", downwards)

    whitened = jacobian @ basis
    spread = sweeps.spread(basis) if sandwich else np.eye(basis.shape[1]) / units.size
    found = units.correction(basis.shape[1]) * whitened @ spread @ whitened.T
    errors = np.sqrt(np.diag(found).clip(0))
    lengths = np.linalg.norm(whitened, axis=1)
    directions = whitened / lengths[:, None]

    flat = conditions.not_identified(jacobian, inverse)
    judged = ~flat & (lengths > 0)
    sparse = np.zeros_like(flat)
    if sandwich:
        row_spread = spread if units.groups is None else by_row.spread(basis)
        sparse[judged] = conditions.too_few_units(sweeps, basis, directions[judged], row_spread)
    moves = abs(jacobian @ inverse.newton_step(slope))
    unsettled = judged & ~sparse & (moves > _STATIONARY * errors + rounding * lengths)
    if is_visible and unsettled.any():
        raise _not_a_minimum(sweeps, "still slopes", slopes)

    kinked = flat & conditions.straight(by_row, jacobian, first.scales)
    # The errors of an exact fit are too short a way to measure a curvature over.
    reach = np.maximum(errors / lengths, ROUND_OFF**2 * first.eps * size)[judged]
    steps = reach[:, None] * directions[judged] @ basis.T
    kinked[judged] = conditions.bent(by_row, steps, reach**2, sandwich & ~sparse[judged])
    if (flat | kinked | sparse).any():
        raise _refusal(quantities, units, sandwich, flat & ~kinked, kinked, sparse)
    if unsettled.any():
        warnings.warn(
            f"A Newton step would move {quantities.listed(unsettled)} by up to "
            f"{max((moves / errors)[unsettled]):.2g} standard errors, which {dtype} cannot see in "
            "the loss. Fit with jax_enable_x64. If the fit had bounds or l1, pass them.",
            stacklevel=4,
        )
    return (found + found.T) / 2


def _not_a_minimum(sweeps: Sweeps, evidence: str, sizes: np.ndarray) -> ValueError:
    chosen = sweeps.whole(sizes >= sizes.max() / 10) > 0
    names = listed(sweeps.layout.unflatten(sweeps.fit), chosen)
    return ValueError(
        f"params is not a minimum: the loss {evidence} along {names}. If the fit had bounds or l1, "
        "pass the same here, as for args, penalty and weights. Otherwise go on from params with "
        "minimize. If the loss has a kink, smooth it."
    )


def likelihood_advice(units: Units) -> str:
    if units.groups is not None or units.sampling:
        return ""
    return ' If the loss is a smooth negative log-likelihood, use kind="hessian".'


def _refusal(
    quantities: Quantities, units: Units, sandwich: bool, *failed: np.ndarray
) -> ValueError:
    flat, kinked, sparse = failed
    reasons, advice = [], likelihood_advice(units) if sandwich else ""
    if flat.any():
        reasons.append(
            f"These are not identified: {quantities.listed(flat)}. Some change of them leaves the "
            "loss the same. Drop a redundant column or parameter, or centre columns with a large "
            "offset. A sharp kink in the loss can look the same: smooth it."
        )
    if kinked.any():
        reasons.append(
            "The loss has a kink, or bends sharply, within two standard errors of "
            f"{quantities.listed(kinked)}, so its second derivative does not give their errors. "
            "Smooth it over a wider range, or bootstrap the fit. If it had bounds or l1, pass "
            f"them.{advice}"
        )
    if sparse.any():
        reasons.append(
            f"A sandwich would be too small, because too few {units.name} decide "
            f"{quantities.listed(sparse)}. Only a penalty holds them, as with random effects, or "
            "they rest on a rare level or an outlier. Merge rare levels, or use more "
            f"{units.name}.{advice}"
        )
    sound = ~(flat | kinked | sparse)
    if quantities.name == "params" and sound.any():
        reasons.append(f"Others have errors: pass of={selector(quantities.values, sound)}")
    elif quantities.name == "params" and flat.any():
        reasons.append("Or pass of=, a function that the data decide, such as a prediction.")
    elif sound.any():
        reasons.append("The others have errors: leave these out of what `of` returns.")
    return ValueError("\n".join(reasons))
