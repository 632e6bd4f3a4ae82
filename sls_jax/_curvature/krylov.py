"""Newton's equations for many parameters, by preconditioned conjugate gradients.

The solve starts from a small arbitrary step. Its residual then has a part along every direction
that has curvature, and cannot fall to round-off until any negative curvature has been met.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import cond, namespace, norm, once, select, while_loop
from sls_jax._curvature.damped import ROUGH, Damped
from sls_jax._curvature.newton import CANCELLING, Newton, Slope
from sls_jax._fit.arbitrary import arbitrary
from sls_jax._fit.hessian import Times
from sls_jax._fit.quasi_newton import Preconditioning

_START = 100  # eps of the loss that the first step costs. More would see a weaker saddle, but later
_FAINT = 2e-5  # of the usual curvature: a negative one that must still show in the residual


class _Iteration(NamedTuple):
    step: jax.Array
    turn: jax.Array
    unseen: jax.Array  # what the directions so far leave of the first step
    residual: jax.Array
    direction: jax.Array
    fit: jax.Array  # the residual's squared length in the preconditioner's norm
    first_fit: jax.Array
    damping: jax.Array  # as a share of the diagonal
    variances: jax.Array  # the diagonal of H⁻¹ over the directions so far, times that of H
    flattest: jax.Array  # a mix of the directions so far, of length one in the units
    lowest: jax.Array  # its curvature, damping included
    products: jax.Array
    solved: jax.Array
    ended: jax.Array


def solve(times: Times, at: Slope, room: Any, enough: Any, model: Preconditioning) -> Newton:
    """To round-off, since a flat valley hides in a small residual. Roughly, if `enough` is left."""
    xp, x, gradient, eps = namespace(at.x), at.x, at.gradient, np.finfo(at.x.dtype).eps

    def product(vector: jax.Array) -> jax.Array:
        largest = xp.maximum(abs(vector).max(), np.finfo(x.dtype).tiny)
        return largest * times((vector / largest)[None], 1)[0]

    model, spent = _completed(model, times, at)
    start = at.free * arbitrary(x, 0) / model.units
    turn = product(start)
    image = turn * at.free
    inert = at.free & (image == 0)
    # The rows' sizes bound the diagonal, and set the scale of the model's.
    rows = abs(image) / model.units
    units = model.units * xp.sqrt(xp.minimum(rows, rows.sum() / xp.sum(rows > 0, dtype=x.dtype)))
    units = xp.where(rows > 0, units, 0)
    separate, noise = norm(units * x) ** 2, at.noise(units**2)
    size = at.size + eps * separate
    # The residual must fall to a share of this step's, which leaves no gain of `enough` unseen.
    cost = xp.maximum(_START * eps * xp.where(size > 0, size, 1), enough)
    length = xp.sqrt(cost) / xp.sqrt(abs(start) @ abs(image))
    start, image = (xp.where(units > 0, length * vector, 0) for vector in (start, image))
    turn *= length
    floor = eps * xp.hypot(at.spread, gradient) + min(eps**0.5, _FAINT) * abs(image)

    def gain(step: jax.Array, residual: jax.Array) -> jax.Array:
        return (residual - gradient) @ step / 2

    def iterated(now: _Iteration) -> _Iteration:
        solved = xp.where(units > 0, model.solve(now.residual), 0)
        fit = now.residual @ solved
        direction = solved + fit / now.fit * now.direction
        unit = direction / norm(units * direction)
        turn = product(unit)
        image = at.free * turn + now.damping * units * (units * unit)
        curvature = unit @ image
        length = (now.residual @ unit) / curvature
        # Slightly negative curvature, as beside a ridge of minima, is passed through.
        promise = xp.maximum(gain(now.step, now.residual), -curvature * length**2 / _START)
        downhill = (curvature < 0) & (promise > enough)
        step = now.step + xp.where(downhill, -length, length) * unit
        residual = now.residual - length * image

        first_fit, gained = xp.where(now.fit == np.inf, fit, now.first_fit), gain(step, residual)
        done = norm(xp.where(floor > 0, residual / floor, 0)) <= 1
        # A step that the box will cut deserves less accuracy still.
        outside = at.box is not None and (xp.clip(step, *at.box) != step).any()
        rough = (gained > enough) & (fit < eps ** xp.where(outside, 0.25, 0.5) * first_fit)
        # Damping keeps the solve from chasing round-off along redundant directions. It is lifted
        # if it holds back a slope that is more than round-off.
        held = now.damping * units * (units * (step - start))
        lifted = (done | rough) & (abs(held) > 2 * noise).any() & (8 * held @ step > gained)
        lifted &= (now.damping > eps**2) & ~downhill
        after = _Iteration(
            step,
            now.turn + length * turn,
            now.unseen - turn @ now.unseen / curvature * unit,
            xp.where(lifted, residual + (1 - eps**0.5) * held, residual),
            direction,
            xp.where(lifted, np.inf, fit),
            first_fit,
            xp.where(lifted, eps**0.5 * now.damping, now.damping),
            now.variances + (units * unit) ** 2 / abs(curvature),
            *_flatter(now.flattest, now.lowest, unit, image, units),
            now.products + 1,
            done & ~lifted & ~downhill,
            downhill | ((done | rough) & ~lifted),
        )
        failed = now._replace(products=after.products, ended=xp.bool_(True))
        return select(xp.isfinite(length), after, failed)

    zeros, zero, idle = xp.zeros_like(x), xp.zeros((), x.dtype), (units == 0).all()
    never = zero + np.inf
    first = start, turn, start, -gradient - image, zeros, never, zero, zero + 2 * eps
    end = while_loop(
        lambda now: ~now.ended & (now.products < room - 1),
        iterated,
        _Iteration(*first, zeros, zeros, never, spent + 1, idle & xp.isfinite(rows).all(), idle),
    )

    # A curvature that the damping hides may have yet flatter ones below it.
    unresolved = end.solved & (end.lowest < 4 * eps) & (separate > CANCELLING * at.size)
    # Only then, or for a loss that is as small as its rounding, is xᵀHx needed.
    needed = unresolved | (end.solved & (at.size < eps * separate))
    joint = once(needed, lambda: abs(x @ (at.free * product(x))), separate)
    lost = unresolved & (separate > CANCELLING * (joint + at.size))
    left = room - 1 - end.products
    spare = xp.where(end.solved, xp.minimum(left, end.products), 0)
    damped = Damped(lambda vector: at.free * product(vector), model.solve, units)
    drift, more = damped.drift(x, at.origin, xp.sqrt(enough * at.size), spare)
    slight, spare = xp.fmin(xp.sqrt(enough / at.size), ROUGH), end.solved * (left - more)
    flat, flatness, last = _flat(damped, end, start, slight, spare)
    solved = end.solved & (more + last < left)
    uncertainty = end.variances * xp.where(units > 0, noise / units, 0) ** 2
    gap = xp.maximum(gain(end.step, end.residual), abs(gradient @ end.step) / 2)
    # What is left of the arbitrary start should not move a parameter that nothing pulls on.
    still = (gradient == 0) & (abs(end.step) <= abs(start))
    step = xp.where(xp.isfinite(end.step) & ~still, end.step, 0)
    if at.box is not None and model.kept_inside is not None:
        step = model.kept_inside(step, gradient, at.box)
    return Newton(
        parts=step[None],
        gap=xp.where((inert & (gradient != 0)).any(), np.inf, gap),
        turn=xp.nan_to_num(end.turn),
        # In a box, one direction of negative curvature may lead outside and hide one that does not.
        solved=solved & (at.box is None or end.lowest > -(eps**0.5)),
        convex=end.lowest >= 0,
        diagonal=units**2,
        uncertainty=uncertainty + xp.where(lost, at.size * (units * x) ** 2 / separate, 0),
        joint=joint,
        inert=inert,
        flat=flat,
        flatness=flatness,
        inward=zeros,
        stiff=zeros[None],
        drift=drift,
        products=end.products + needed + more + last,
        iterate=damped.correction,
    )


def _flat(
    damped: Damped, end: _Iteration, start: jax.Array, slight: jax.Array, room: Any
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The flattest directions that the solve saw and missed, their curvature, and the products.

    Newton's step could take a `slight` curvature away. A direction with more gets less weight.
    """
    xp, units = namespace(start), damped.units
    usual = norm(units * start) / xp.sqrt(xp.sum(units > 0, dtype=start.dtype))
    missed, curvature, products = damped.flat_direction(end.unseen / usual, slight, room)
    rows, curvatures = xp.stack([end.flattest, missed]), xp.stack([end.lowest, curvature])
    weights = (rows.any(1) & (curvatures < slight / ROUGH)) * slight / xp.fmax(curvatures, slight)
    mean = xp.where(weights * curvatures > 0, weights * curvatures, 0).sum() / weights.sum()
    return xp.sqrt(weights)[:, None] * rows, xp.nan_to_num(mean), products


def _flatter(
    old: jax.Array, lowest: jax.Array, new: jax.Array, image: jax.Array, units: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The direction of least curvature in the plane of two, and that curvature.

    No single conjugate direction shows much of a negative curvature, but their mix does.
    """
    xp, overlap = namespace(old), (units * old) @ (units * new)
    across, coupling = new - overlap * old, old @ image - overlap * lowest
    length = norm(units * across)
    # The Hessian in that plane, in the orthonormal basis of `old` and `across`.
    between = coupling / length
    other = (new @ image - overlap * (overlap * lowest + 2 * coupling)) / length**2
    angle = xp.arctan2(-2 * between, other - lowest) / 2
    cosine, sine = xp.cos(angle), xp.sin(angle)
    curvature = cosine**2 * lowest + 2 * cosine * sine * between + sine**2 * other
    mixed = cosine * old + sine / length * across, curvature
    plane = old.any() & (length**2 > np.finfo(old.dtype).eps ** 0.5)
    return select(plane, mixed, select(new @ image < lowest, (new, new @ image), (old, lowest)))


def _completed(
    model: Preconditioning, times: Times, at: Slope
) -> tuple[Preconditioning, jax.Array]:
    """Measure the curvature that a model made from the spread of gradients is blind to.

    That is of parameters which only a penalty touches. Also returns the products that it took.
    """
    xp, spreads = namespace(at.x), at.spread > np.finfo(at.x.dtype).eps ** 0.5 * abs(at.gradient)
    blind = at.free & ~spreads & (spreads.any() | (at.gradient == 0))
    seen, count = at.free & ~blind, 2 * blind.any().astype(np.int32)
    probes = arbitrary(at.x, 1)[None] * xp.stack([xp.where(seen, 1 / model.units, 0), blind])
    images = cond(blind.any(), lambda: times(probes, count), lambda: 0 * probes)

    def positive(number: jax.Array) -> jax.Array:
        return xp.where((number > 0) & (number < np.inf), number, 1)

    image, diagonal = seen * images[0], positive(abs(images[1]))
    curvature = abs(probes[0] @ image)
    scale = positive(image @ model.solve(image) / curvature)
    units = xp.sqrt(diagonal / positive(curvature / seen.sum(dtype=curvature.dtype)))

    def solve(vector: jax.Array) -> jax.Array:
        return xp.where(blind, scale * vector / diagonal, model.solve(seen * vector))

    return model._replace(solve=solve, units=xp.where(blind, units, model.units)), count
