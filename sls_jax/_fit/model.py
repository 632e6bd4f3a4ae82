"""The quadratic model of the loss, in eigenvectors of its Hessian under Jacobi scaling."""

from typing import NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import namespace, norm

CLEAR = 16  # times its round-off: a quantity that is certainly there
CANCELLING = 100  # times their joint effect: more than separate effects reach by chance
_SPURIOUS = 10  # times the relative slope


class Model(NamedTuple):
    """The Hessian of the scaled parameters x / `scale`: all of it, or along a few directions."""

    scale: jax.Array  # Jacobi scaling
    Q: jax.Array  # the directions, as rows of length one or zero
    eigenvalues: jax.Array
    errors: jax.Array  # of the eigenvalues
    lowest: jax.Array  # eigenvalue of the whole Hessian, or the best estimate of it
    diagonal: jax.Array  # its size in the scaled parameters. It is zero only for a row of zeros
    xHx: jax.Array  # far below Σ Hᵢᵢxᵢ² if large parameters cancel
    free: jax.Array
    dense: jax.Array  # whether Q is a whole basis
    resolved: jax.Array  # whether it can be trusted to show any gain that is left
    products: jax.Array  # that it took

    @classmethod
    def empty(cls, x: jax.Array, rows: int) -> "Model":
        xp = namespace(x)
        ones, zeros, no = xp.ones_like(x), xp.zeros(rows, x.dtype), xp.bool_(False)
        Q = xp.zeros((rows, len(x)), x.dtype)
        return cls(ones, Q, zeros, zeros, zeros[0], ones, zeros[0], ones > 0, no, no, xp.int32(0))

    @property
    def curvatures(self) -> jax.Array:
        return abs(self.eigenvalues) + self.errors + np.finfo(self.Q.dtype).tiny ** 0.75

    @property
    def null(self) -> jax.Array:
        return abs(self.eigenvalues) <= 4 * self.errors

    @property
    def convex(self) -> jax.Array:
        return (self.null | (self.eigenvalues > 0)).all()

    @property
    def zero_rows(self) -> jax.Array:
        return self.free & (self.diagonal == 0)

    def separate(self, x: jax.Array) -> jax.Array:
        """√Hᵢᵢ·xᵢ for the free entries."""
        return self.free * namespace(x).sqrt(self.diagonal) * (x / self.scale)

    def slopes(self, gradient: jax.Array, noise: jax.Array) -> jax.Array:
        """Along Q. With no curvature, as between duplicate columns, `noise` is no slope."""
        slopes = self.Q @ (self.scale * gradient)
        return namespace(slopes).where(self.null & (abs(slopes) <= 4 * noise), 0, slopes)

    def gain(self, slopes: jax.Array) -> jax.Array:
        """What Newton's step would take off the loss: half of Newton's decrement."""
        return slopes @ (slopes / self.curvatures) / 2

    def spurious_curvature(self, gradient: jax.Array, reach: jax.Array) -> jax.Array:
        """The most curvature that can come only of lying off the floor of a bent valley.

        A straight line from such a point climbs the valley's side, even if the floor is level.
        """
        return _SPURIOUS * norm(self.scale * gradient) / reach

    def flatness(self, gradient: jax.Array, reach: jax.Array) -> jax.Array:
        """Eigenvalues up to this size say nothing."""
        return 4 * self.errors + self.spurious_curvature(gradient, reach)

    def shift(self, coordinates: jax.Array) -> jax.Array:
        return self.free * self.scale * (coordinates @ self.Q)
