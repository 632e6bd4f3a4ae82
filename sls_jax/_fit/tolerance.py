"""The meaning of `tol`."""

from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core import transition
from sls_jax._core.backend import namespace


class Tolerance(NamedTuple):
    """`tol` times the smaller of |f| and the decrease so far. A bad start cannot loosen it."""

    tol: jax.Array
    size: jax.Array  # |f|, less any constant that dwarfs all that varies
    gap: jax.Array  # the f − f* that is tolerated
    decrease: jax.Array  # of the loss since the start

    @classmethod
    def at(
        cls, tol: Any, value: jax.Array, decrease: jax.Array, spread: Any = np.inf
    ) -> "Tolerance":
        """`spread` is the standard deviation of one example's loss."""
        xp, round_off = namespace(value, decrease), transition.round_off(value)
        size = xp.minimum(abs(value), xp.maximum(xp.maximum(spread, decrease), 8 * round_off))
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
