"""The evaluations that must confirm the model before a run ends, and what each of them shows.

A probe is a step that is evaluated and not taken, unless it leads down from a saddle. The
directions come from the latest sketch, with none of the model's damping and none of its pairs.
Those that have nothing to look at are zero.

| Probe     | Direction                                         | Finds                            |
| TWINS     | Newton's, between columns that are nearly equal   | an offset, such as a year's      |
| COLLINEAR | Newton's, where more columns nearly cancel        | a valley                         |
| OPPOSED   | along large parameters whose effects cancel       | a valley that bends out of sight |
| DIAGONAL  | the gradient over each parameter's variance       | a unit or a scale that is stale  |
| ONWARDS   | further, for parameters whose gradient has faded  | a plateau, or separable classes  |
| ASIDE     | where no example has a gradient, on one chunk     | parameters that have no effect   |
| UNUSED    | for parameters that had none, if that woke them   | a saddle, from a start at zero   |
| TIED      | between equal parameters, if that parted them     | a saddle, from a symmetric start |
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import namespace
from sls_jax._curvature.preconditioner import Preconditioner
from sls_jax._curvature.sketch import Sketch, norm
from sls_jax.methods._auto.collinear import Spectrum, twins
from sls_jax.methods._auto.saddle import arbitrary

COUNT = 8
TWINS, COLLINEAR, OPPOSED, DIAGONAL, ONWARDS, ASIDE, UNUSED, TIED = range(COUNT)

_REACH = 8  # tolerances that a probe would gain if the loss were linear; a kink then shows
_LOCAL = 0.1  # but it moves the examples' losses by no more than this share of their spread
_FADED = 1e-3  # a gradient's size against its peak, beside that of the least faded parameter
_ONWARDS = 16  # times the way that a parameter has come
_OPPOSITION = 8  # times their joint effect: more than separate effects reach by chance
_STIFF = 100  # times the curvature that the variances predict
_COARSE = 100  # tolerances by which the estimate for single parameters may err


class Columns(NamedTuple):
    """The sketch R, with each column divided by its length."""

    unit: jax.Array
    spread: jax.Array  # those lengths: the standard deviation of one example's gradient

    @classmethod
    def of(cls, sketch: Sketch, free: Any) -> "Columns":
        xp, rows = namespace(sketch.value), sketch.centred()
        largest = xp.maximum(rows.max(0), -rows.min(0))
        # The spread of a gradient that is the same for all examples is round-off.
        noise = 8 * np.finfo(rows.dtype).eps * sketch.sizes.max() * abs(sketch.gradient)
        varies = free & (largest > noise) & xp.isfinite(largest)
        rows = xp.where(varies[None], rows / largest[None], 0)
        lengths = xp.sqrt(xp.einsum("ij,ij->j", rows, rows))
        spread = xp.where(varies, sketch.weight * lengths * largest, 0)
        return cls(rows / xp.where(varies, lengths, 1)[None], spread)

    def drowned(self, gradient: jax.Array, examples: jax.Array) -> jax.Array:
        """Whether one bucket is nearly all of the sketch and the gradient, and hides the rest."""
        xp = namespace(gradient)
        unbalanced = (self.spread > 0) & (abs(gradient) * xp.sqrt(examples) > _LOCAL * self.spread)
        shares = self.unit**2 @ unbalanced.astype(gradient.dtype)
        return shares.max() > (1 - _LOCAL) * xp.maximum(xp.count_nonzero(self.spread), 2)

    def scatter(self, step: jax.Array) -> jax.Array:
        """The standard deviation of the change that a step makes to one example's loss."""
        return norm(self.unit @ (self.spread * step))

    def cancel(self, x: jax.Array, times: float) -> jax.Array:
        """Whether the parameters' separate effects are so many times their joint one."""
        return norm(self.spread * x) > times * self.scatter(x)


def towards_a_lower_loss(
    columns: Columns,
    sketch: Sketch,
    model: Preconditioner,
    x: jax.Array,
    gradient: jax.Array,
    scale: jax.Array,
    allowed: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The steps from TWINS to DIAGONAL, one between tied parameters, and those beyond the dtype."""
    xp, eps, varies = namespace(gradient), np.finfo(gradient.dtype).eps, columns.spread > 0
    spread = xp.where(varies, columns.spread, model.unit * xp.sqrt(model.diagonal))
    relative = gradient / spread

    def local(step: jax.Array, needed: Any) -> jax.Array:
        most = xp.maximum(_LOCAL * sketch.value_spread, _REACH * allowed)
        step *= xp.minimum(1, most / columns.scatter(step))
        return xp.where(needed & xp.isfinite(step).all(), step, 0)

    def sized(direction: jax.Array, needed: Any) -> jax.Array:
        return local(direction / -(direction @ relative) * (_REACH * allowed) / spread, needed)

    def hidden(spectrum: Spectrum, noise: float) -> jax.Array:
        direction = spectrum.direction(relative, noise)
        return sized(direction, -scale * (direction @ relative) > allowed)

    # Rare features are often exact twins, which is harmless, so the common ones go first.
    common = 1 / xp.maximum(abs(columns.unit).max(0), eps)
    paired = Spectrum.of(columns.unit, xp.where(twins(columns.unit), common, 0))
    steepest = Spectrum.of(columns.unit, xp.where(varies, abs(relative) + eps**2, 0))
    unseen = steepest.faint_part(spread * x)
    opposed, apart = norm(unseen) > _OPPOSITION * columns.scatter(x), unseen / spread
    steps = (
        hidden(paired, 2 * eps),
        # Among all columns, some cancel exactly but for the loss's round-off, as a softmax's do.
        hidden(steepest, 300 * eps),
        # Uphill, because a slope that is round-off must not pass for a gain.
        local(xp.where(apart @ gradient > 0, apart, -apart), opposed),
        sized(-relative, True),
    )
    tied = steepest.faint_part(arbitrary(x))
    tied = xp.where(varies & (tied != 0), tied / norm(tied) * sketch.value_spread / spread, 0)
    # Rare features also nearly coincide, but a fit does not play them against each other.
    murky = paired.beyond_dtype(x)
    return xp.stack(steps), tied, murky & columns.cancel(x * murky, _OPPOSITION)


def without_effect(
    columns: Columns,
    model: Preconditioner,
    x: jax.Array,
    origin: jax.Array,
    gradient: jax.Array,
    free: Any,
    tied: jax.Array,
) -> list[jax.Array]:
    """The steps of ONWARDS and ASIDE."""
    xp = namespace(x)
    left = xp.where(model.peak > 0, xp.hypot(columns.spread, gradient) / model.unit, 0)
    faded = left <= _FADED * left.max()
    faded = free & xp.where((faded & (x != origin)).any(), faded, left.max() < _FADED)
    unused = free & (model.peak == 0) & (gradient == 0)
    return [
        xp.where(faded, _ONWARDS * (x - origin), 0),
        xp.where(unused, xp.where(x == 0, 1, -x / 2), tied),
    ]


def gain(
    kind: jax.Array,
    step: jax.Array,
    gradient: jax.Array,
    change: jax.Array,
    spread: jax.Array,
    scale: jax.Array,
) -> jax.Array:
    """What a probe shows is left to gain. `change` is that of the gradient over its step."""
    xp, slope, curvature = namespace(step), step @ gradient, step @ change
    along = xp.where(curvature > 0, slope / curvature * slope / 2, np.inf)
    # Stiff parameters can mask a soft one in the sum, so each is also judged alone, by the larger
    # of its variance and its measured curvature.
    measured = xp.where(step * change > 0, gradient * step * (gradient / change), np.inf)
    alone = xp.minimum(scale * (gradient / spread) ** 2, measured)
    alone = xp.where((kind == DIAGONAL) & (spread > 0) & (step != 0), alone, 0)
    return xp.maximum(xp.where(slope < 0, along, 0), alone.max() / 2 / _COARSE)


def beside_a_stiff_step(
    step: jax.Array,
    change: jax.Array,
    residual: jax.Array,
    spread: jax.Array,
    scale: jax.Array,
    allowed: jax.Array,
) -> tuple[jax.Array, jax.Array]:
    """One iteration of conjugate gradients: its residual, and its step, or zero if none is needed.

    A probe that meets far more curvature than expected has seen only that direction.
    """
    xp, curvature = namespace(step), step @ change
    residual = residual - (step @ residual) / curvature * change
    direction = -xp.where(spread > 0, residual / spread / spread, 0)
    direction -= (direction @ change) / curvature * step
    direction *= _REACH * allowed / -(direction @ residual)
    direction *= xp.minimum(1, _LOCAL * scale / norm(spread * direction))
    stiff = curvature > _STIFF * norm(spread * step) ** 2 / scale
    return residual, xp.where(
        stiff & (spread > 0).any() & xp.isfinite(direction).all(), direction, 0
    )
