"""The meaning of `tol`, and what the dtype can resolve."""

from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core import transition
from sls_jax._core.backend import namespace, norm
from sls_jax._fit.model import CANCELLING, CLEAR, Model

# The standard error of a gradient's round-off is about 0.15 of eps times its terms' size.
_GRADIENT_NOISE = 0.3


class Tolerance(NamedTuple):
    """`tol` times the smaller of |f| and the decrease so far. A bad start cannot loosen it."""

    tol: jax.Array
    size: jax.Array  # |f|, less any constant that dwarfs all that varies
    gap: jax.Array  # the f − f* that is tolerated
    decrease: jax.Array  # of the loss since the start

    @classmethod
    def at(
        cls, tol: Any, value: jax.Array, decrease: jax.Array, value_spread: Any = np.inf
    ) -> "Tolerance":
        """`value_spread` is the standard deviation of one example's loss."""
        xp, round_off = namespace(value, decrease), transition.round_off(value)
        size = xp.minimum(abs(value), xp.maximum(xp.maximum(value_spread, decrease), 8 * round_off))
        scale = xp.where(decrease <= transition.round_off(size), size, xp.minimum(size, decrease))
        least = xp.minimum(tol, np.finfo(value.dtype).eps)
        return cls(tol, size, xp.maximum(tol * scale, least * size), decrease)

    @property
    def resolution(self) -> jax.Array:
        """The most that round-off may add to `gap`. Beyond it, the dtype is too coarse.

        Unless `tol` allows more, the loss must keep two thirds of its digits: 2e-5 in float32.
        """
        eps = np.finfo(self.size.dtype).eps
        return namespace(self.size).maximum(self.tol / 2, eps ** (2 / 3)) * self.size

    @property
    def noise(self) -> jax.Array:
        """The round-off of an entry of the gradient, under Jacobi scaling."""
        return _GRADIENT_NOISE * np.finfo(self.size.dtype).eps * self.size**0.5


class Rounding(NamedTuple):
    """What the dtype costs at a point, in the units of the loss."""

    by_entry: jax.Array  # the rounding of each parameter, and of its slope
    gain: jax.Array  # that Newton's step may promise at the minimum itself
    slack: jax.Array  # by which two values of the loss may differ
    exact_fit: jax.Array  # whether the loss is zero but for rounding

    @classmethod
    def at(
        cls,
        tolerance: Tolerance,
        model: Model,
        slopes: jax.Array,
        x: jax.Array,
        value: jax.Array,
        origin: jax.Array,
    ) -> "Rounding":
        xp, eps, separate = namespace(x), np.finfo(x.dtype).eps, model.separate(x)
        # A loss whose minimum is zero at x = 0 has digits for ever. It counts as zero far below the
        # rounding of the start, so that a bad start does not loosen the tolerance.
        least = eps * xp.minimum((eps * model.separate(origin)) ** 2, eps * abs(tolerance.decrease))
        noise = xp.minimum(tolerance.noise, CLEAR * abs(slopes))
        by_slopes = noise * (noise / model.curvatures) @ model.Q**2
        by_entry = (eps * separate) ** 2 + xp.minimum(model.diagonal, 1) * by_slopes
        # Where large parameters cancel, curvatures that fall step by step into round-off may go on.
        cancelling = separate @ separate > CANCELLING * (model.xHx + tolerance.size)
        graded = (~model.null & (abs(model.eigenvalues) < eps)).any()
        lost = (cancelling & graded & model.null) * tolerance.size @ model.Q**2
        by_entry += xp.minimum(model.diagonal, 1) * lost
        # A second derivative goes with 1/x², which may underflow.
        vast = (abs(x) > (eps / np.finfo(x.dtype).tiny) ** 0.5) & (model.diagonal > 0)
        by_entry += vast * tolerance.size
        cancelled = xp.sqrt(tolerance.size) * norm(separate)
        # Where large terms cancel, a loss as small as their rounding is not known to be zero.
        zero = xp.minimum(CLEAR * by_entry.sum(), eps * model.xHx) + least.sum()
        exact_fit = abs(value) <= zero
        return cls(
            by_entry=by_entry,
            gain=by_entry.sum() + eps * tolerance.size + exact_fit * zero,
            slack=transition.round_off(abs(value) + tolerance.size + cancelled),
            exact_fit=exact_fit,
        )
