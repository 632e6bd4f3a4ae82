"""The quadratic model of the loss, in eigenvectors of the Hessian, and its trust-region step.

Nocedal and Wright, Numerical Optimization (2nd edition), sections 4.3 and 4.5. Departures:

- An eigenvalue counts by its size, and a saddle is left by a separate move (their section 3.4).
- The region is a box in the eigenvectors' coordinates, which gives λ with no iteration.
"""

from typing import NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import namespace, norm, once, select
from sls_jax._fit import box
from sls_jax._objective.constraints import ActiveSet

CLEAR = 16  # times its round-off: a quantity that is certainly there
_LENT = 10  # times the relative slope: the most curvature that a point beside a valley is lent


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

    def lent(self, gradient: jax.Array, reach: jax.Array) -> jax.Array:
        """The curvature that a point beside a curved valley may have, though the valley has none."""
        return _LENT * norm(self.scale * gradient) / reach

    def flatness(self, gradient: jax.Array, reach: jax.Array) -> jax.Array:
        """Eigenvalues up to this size say nothing."""
        return 4 * self.errors + self.lent(gradient, reach)

    def shift(self, coordinates: jax.Array) -> jax.Array:
        return self.free * self.scale * (coordinates @ self.Q)


class Step(NamedTuple):
    shift: jax.Array
    length: jax.Array  # in the norm of the trust region
    curving: jax.Array  # pᵀHp
    leaves_saddle: jax.Array


def trust_region_step(
    model: Model,
    slopes: jax.Array,
    radius: jax.Array,
    reach: jax.Array,
    x: jax.Array,
    active: ActiveSet,
    constrained: bool,
) -> Step:
    """p(λ) = −(B + λI)⁻¹g, for the least λ that keeps every coordinate within the radius."""
    xp = namespace(x)
    damping = xp.maximum((abs(slopes) / radius - model.curvatures).max(), 0)
    damped = model.curvatures + damping
    p = -slopes / damped

    lowest = xp.argmin(model.eigenvalues)
    saddle = model.eigenvalues[lowest] < -model.flatness(active.gradient, reach)[lowest]
    way_out = saddle * xp.where(slopes[lowest] > 0, -model.Q[lowest], model.Q[lowest])
    scaled = model.free * (p @ model.Q)
    if constrained:
        scaled, way_out = _inside(model, scaled, damped, way_out, box.Box.around(x, active))
    leaves_saddle = (way_out != 0).any()
    stride = xp.minimum(radius, reach)
    scaled = scaled + stride / 2 * way_out

    # Rounding must not move a parameter that nothing pulls on.
    rounded = model.zero_rows | (abs(scaled) <= CLEAR * np.finfo(x.dtype).eps * norm(scaled))
    scaled = xp.where(rounded & (active.gradient == 0), 0, scaled)
    # A few directions are not at right angles.
    taken = xp.where(
        model.dense,
        model.Q @ scaled,
        p + stride / 2 * leaves_saddle * (xp.arange(len(p)) == lowest),
    )
    length = xp.maximum(leaves_saddle * stride, abs(p).max())
    return Step(model.scale * scaled, length, model.eigenvalues @ taken**2, leaves_saddle)


def _inside(
    model: Model, p: jax.Array, damped: jax.Array, way_out: jax.Array, edges: box.Box
) -> tuple[jax.Array, jax.Array]:
    """The step and the way out of a saddle, within the box. A few directions cannot mend them."""
    xp = namespace(p)
    edges = box.Box(edges.lower / model.scale, edges.upper / model.scale)
    inwards = model.free * ((edges.lower == 0).astype(p.dtype) - (edges.upper == 0))
    way_out = select((way_out @ inwards < 0), -way_out, way_out)

    def along_the_edges() -> jax.Array:
        hessian = model.Q.T * model.eigenvalues[None] @ model.Q
        return box.lowest_inwards(hessian, model.free, inwards)

    if len(model.Q) != len(p):
        return p, way_out
    root = model.free[None] * model.Q / xp.sqrt(damped)[:, None]
    blocked = model.dense & (way_out * inwards < 0).any()
    inside = once(model.dense, lambda: box.active_set_step(p, root, edges), p)
    return inside, once(blocked, along_the_edges, way_out)
