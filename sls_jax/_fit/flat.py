"""The probe along flat directions, of which the Hessian says nothing.

Counterexample: two equal components of a mixture part only in the third or the fourth power.
"""

import jax
import numpy as np

from sls_jax._core.backend import namespace, norm
from sls_jax._fit.arbitrary import arbitrary
from sls_jax._fit.model import CLEAR, Model
from sls_jax._objective.constraints import ActiveSet

_KICK = 0.5  # of the reach, so that a fall of the fourth power stands clear of round-off
_UNSCALED = 0.1  # of its size, or of one: the kick of a parameter that has no curvature at all


def kick(
    model: Model, flat: jax.Array, reach: jax.Array, x: jax.Array, active: ActiveSet, sign: int
) -> jax.Array:
    """An arbitrary step along the `flat` rows of Q. It leaves a bound inwards."""
    xp = namespace(x)
    scaled = model.shift(flat * (_KICK * reach * arbitrary(model.eigenvalues, 0)))
    unscaled = _UNSCALED * xp.maximum(abs(x), 1) * arbitrary(x, 1)
    step = sign * xp.where(model.zero_rows, unscaled, scaled)
    return xp.where(x <= active.lower, abs(step), xp.where(x >= active.upper, -abs(step), step))


def leap(model: Model, flat: jax.Array, reach: jax.Array) -> jax.Array:
    """A step as long as the parameters are large, if a kick is far shorter.

    Counterexample: two of NIST's three exponentials in Lanczos3 merge, with weights of opposite
    signs. That is a valley of minima, until both weights are positive.
    """
    length = namespace(reach).sqrt(model.xHx)
    direction = flat * arbitrary(model.eigenvalues, 0)
    return (length > CLEAR * reach) * length * model.shift(direction / norm(direction))


def is_quadratic(above_tangent: jax.Array, bend: jax.Array, margin: jax.Array) -> jax.Array:
    """Whether the loss along a step is a parabola. `bend` is the change of its slope."""
    return abs(bend - 2 * above_tangent) <= abs(above_tangent) / 2 + margin


def persists(
    direction: jax.Array, slope: jax.Array, gradient: jax.Array, y: jax.Array
) -> jax.Array:
    """Whether a faint slope outlasts a kick that changes the gradient by y. Round-off does not.

    Counterexample: one row holds −1e9 in three columns. They then look like duplicates, but the
    other rows still pull them apart.
    """
    rounding = np.finfo(y.dtype).eps * (abs(direction) @ abs(gradient))
    return CLEAR * (abs(direction @ y) + rounding) < slope


def offset_columns(model: Model) -> jax.Array:
    """Columns that look like multiples of others, which are so much smaller as to be lost in them.

    Counterexample: timestamps from one hour, in float32, look like a multiple of the intercept.
    Their slope is below its round-off.
    """
    eps = np.finfo(model.scale.dtype).eps
    used = model.free & (model.diagonal > 0)
    huge = used & (model.scale < CLEAR * eps * (used * model.scale).max())
    signs = namespace(huge).sign(arbitrary(model.scale, 0))
    shares = ((model.null * (model.Q @ (huge * signs))) @ model.Q) ** 2
    return model.dense & huge & (CLEAR * shares > 1) & (CLEAR * (shares @ ~huge) > 1)
