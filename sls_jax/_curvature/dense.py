"""Newton's equations for few parameters, by the eigenvectors of the whole Hessian."""

from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import eigh, namespace, norm, select, while_loop, with_row
from sls_jax._curvature.newton import CANCELLING, Newton, Slope, outwards
from sls_jax._fit.box import confined, lowest_inwards
from sls_jax._fit.hessian import Times

_SIGNIFICANT = 10  # times its round-off: a slope or a curvature that is certainly there


class Spectrum(NamedTuple):
    """H⁻¹ = Σ vvᵀ/λ over the rows v of `directions`. Each has length one in `units`."""

    curvatures: jax.Array
    directions: jax.Array
    units: jax.Array  # the root of the Hessian's diagonal, unless other entries outweigh that
    matrix: jax.Array  # of all parameters, free or not
    active: jax.Array  # the free parameters whose row of the Hessian is not zero
    noise: jax.Array  # curvatures up to this size may be round-off
    finite: jax.Array
    products: jax.Array

    @property
    def null(self) -> jax.Array:
        return abs(self.curvatures) <= self.noise


def spectrum(times: Times, free: jax.Array, dtype: Any, room: Any) -> Spectrum:
    """The Hessian of the `free` parameters. It takes one product for each, and `room` at most."""
    xp, size, eps = namespace(free), len(free), np.finfo(dtype).eps
    identity, least = xp.eye(size, dtype=dtype), least_curvature(dtype)
    whole = times(identity, size)
    diagonal, matrix = abs(xp.diagonal(whole)), xp.where(free[None] & free[:, None], whole, 0)
    finite = xp.isfinite(matrix).all()
    matrix = xp.where(finite, matrix / 2 + matrix.T / 2, 0)
    active = (matrix != 0).any(1)
    units = xp.sqrt(xp.where(active & (diagonal > 0), diagonal, 1))
    # Only at a saddle can an entry outweigh the diagonal.
    units = units * xp.sqrt(xp.where(active, abs(matrix / units[None]).max(1) / units, 1))
    scaled = matrix / units[None] / units[:, None] + identity * ~active[None]
    curvatures, vectors = eigh(scaled)
    directions = vectors.T * (active / units)[None]

    # Eigenvalues are good only to eps times the largest. But along a flat direction the large
    # terms cancel before the examples are summed, so a product along it sees much further.
    def unresolved(carry: tuple[Spectrum, jax.Array]) -> jax.Array:
        count = carry[0].null.sum()
        return carry[1] & (count > 0) & (carry[0].products + count <= room)

    def measured_again(carry: tuple[Spectrum, jax.Array]) -> tuple[Spectrum, jax.Array]:
        found, count = carry[0], carry[0].null.sum(dtype=np.int32)
        order, first = xp.argsort(abs(found.curvatures)), xp.arange(size) < count
        curvatures, directions = found.curvatures[order], found.directions[order]
        # Another length gives other round-off, so the change since the last reading measures it.
        length = xp.sqrt(found.products.astype(dtype) + 0.1)
        overlaps = times(length * directions, count) @ directions.T / length
        overlaps = xp.where(first[:, None] & xp.isfinite(overlaps), overlaps, 0)
        shares = xp.where(first[None], 0, overlaps / curvatures[None])
        block = (overlaps - shares @ overlaps.T) * first[None]
        noise = _SIGNIFICANT * abs(block - xp.diag(first * curvatures)).max()
        # A rising diagonal keeps the other directions last, and as they are.
        rising = (norm(block.ravel()) + least) * xp.linspace(2, 3, size, dtype=dtype)
        refined, vectors = eigh((block + block.T) / 2 + xp.diag(~first * rising))
        after = found._replace(
            curvatures=xp.where(first, refined, curvatures),
            directions=vectors.T @ (directions - shares @ directions),
            noise=xp.clip(noise, least, found.noise),
            products=found.products + count,
        )
        # The first change shows the error of the matrix, and not yet that of a product.
        sharper = (noise < found.noise / _SIGNIFICANT) | (found.products == size)
        return after, sharper & (noise > least)

    first = curvatures, directions, units, whole, active, xp.sqrt(eps), finite, xp.int32(size)
    return while_loop(unresolved, measured_again, (Spectrum(*first), xp.bool_(True)))[0]


def least_curvature(dtype: Any) -> float:
    """A direction is rounded by about eps, and so has that squared as its curvature."""
    return float(2 * np.finfo(dtype).eps) ** 2


def solve(times: Times, at: Slope, room: Any, enough: Any) -> Newton:
    """Negative curvature counts by its size, so that the step always descends.

    `enough` is the gain that would matter.
    """
    xp, x, eps = namespace(at.x), at.x, np.finfo(at.x.dtype).eps
    found = spectrum(times, at.free, x.dtype, room)
    directions, null, diagonal = found.directions, found.null, abs(xp.diagonal(found.matrix))
    curvatures = xp.maximum(abs(found.curvatures), found.noise)

    # With no curvature and no slope, as between duplicate columns, there is nothing to gain.
    slopes, noises = directions @ at.gradient, directions * at.noise(diagonal)[None]
    # Where the loss's own arithmetic cancels, its slopes are as much noisier as its curvatures.
    counted = ~null | (abs(slopes) > xp.maximum(_SIGNIFICANT, found.noise / eps) * norm(noises))
    lengths = xp.where(counted, -slopes / curvatures, 0)
    uncertainty = (counted / xp.where(null, least_curvature(x.dtype), curvatures)) @ noises**2
    coordinates = directions @ (found.units * (found.units * x))
    joint = curvatures @ coordinates**2

    # Where large parameters cancel, curvatures that fall step by step into round-off may go on.
    along = xp.where(~null & (curvatures < eps**0.5), coordinates, 0)
    cancelling = along @ along > CANCELLING * (joint + at.size)
    lost = cancelling & null.any() & (~null & (curvatures < eps)).any()
    uncertainty += xp.where(lost, at.size * norm((null[:, None] * directions).T) * found.units, 0)

    travel = outwards(coordinates, directions @ (found.units * (found.units * at.origin)))
    idle = (curvatures < eps**0.5) & (curvatures * travel**2 <= xp.sqrt(enough * at.size))

    # No curvature stops a slope where it is negative, so it may go on for the parameters' own size.
    onwards = abs(coordinates) * (found.curvatures < -found.noise)
    gap, inert = abs(slopes) @ xp.maximum(abs(lengths) / 2, onwards), at.free & ~found.active
    turn = lengths @ directions @ xp.where(at.free[:, None], found.matrix, 0)
    # A slope with no curvature at all calls for a step of the parameter's own size.
    linear = xp.where(inert, -xp.sign(at.gradient) * xp.maximum(abs(x), 1), 0)
    reach = xp.sqrt(at.size) + norm(found.units * found.active * x)
    lengths = xp.where(null & (reach > 0), xp.clip(lengths, -reach, reach), lengths)
    parts = xp.concatenate([lengths[:, None] * directions, linear[None]])
    upwards = found.curvatures > found.noise
    convex, inward = (upwards | null).all(), xp.zeros_like(x)
    if at.box is not None:
        scaled = directions * found.units[None]
        matrix = (scaled.T * found.curvatures[None]) @ scaled
        # An entry is as good as on its edge if the way there could not be seen in the loss.
        inwards = at.box.inwards(xp.sqrt(eps * at.size) / found.units)
        inward = lowest_inwards(matrix, found.active & ~convex, inwards) / found.units
        stiffness = xp.where(null, xp.fmax(counted * abs(slopes / lengths), eps), curvatures)
        step = lengths @ directions
        inside = confined(step, directions / xp.sqrt(stiffness)[:, None], at.box)
        whole = with_row(xp.zeros_like(parts), 0, inside + linear)
        parts = select((inside != step).any() & (inside @ at.gradient < 0), whole, parts)
    return Newton(
        parts=parts,
        gap=xp.where((linear != 0).any(), np.inf, gap),
        turn=turn,
        convex=convex,
        solved=found.finite & (found.products + null.sum() <= room),
        diagonal=diagonal,
        uncertainty=uncertainty,
        joint=joint,
        inert=inert,
        flat=directions * ~upwards[:, None],
        flatness=0,
        inward=inward,
        stiff=directions * (upwards / xp.sqrt(curvatures))[:, None],
        drift=xp.where(idle, travel, 0) @ directions,
        products=found.products,
    )
