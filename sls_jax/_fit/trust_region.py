"""The trust-region subproblem, in the eigenvectors of the model.

Nocedal and Wright, Numerical Optimization (2nd edition), sections 4.3 and 4.5. Departures:

- An eigenvalue counts by its size (their section 3.4), and a separate move leaves a saddle.
- The region is a box in the eigenvectors' coordinates, which gives λ with no iteration.
- Under bounds or L1, `box.py` minimises the damped model within them.
"""

from typing import NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import namespace, norm, once, select
from sls_jax._fit import box
from sls_jax._fit.model import CLEAR, Model
from sls_jax._objective.constraints import ActiveSet


class Step(NamedTuple):
    shift: jax.Array
    length: jax.Array  # in the norm of the trust region
    curving: jax.Array  # pᵀHp
    leaves_saddle: jax.Array
    damped: jax.Array  # the eigenvalues of B + λI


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
    # The directions of a Krylov model are not at right angles.
    aimed = p + stride / 2 * leaves_saddle * (xp.arange(len(p)) == lowest)
    taken = xp.where(model.dense, model.Q @ scaled, aimed)
    length = xp.maximum(leaves_saddle * stride, abs(p).max())
    return Step(model.scale * scaled, length, model.eigenvalues @ taken**2, leaves_saddle, damped)


def correction(model: Model, p: Step, y: jax.Array) -> jax.Array:
    """The second-order correction of a step that changed the gradient by y, less its long parts.

    A straight step climbs the side of a curved valley, and this leads back to its floor. Nocedal
    and Wright use it for curved constraints, in section 15.6.
    """
    unforeseen = model.Q @ (model.scale * y) - model.eigenvalues * (
        model.Q @ (p.shift / model.scale)
    )
    back = -unforeseen / p.damped
    return model.shift(namespace(y).where(abs(back) < p.length / 4, back, 0))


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
