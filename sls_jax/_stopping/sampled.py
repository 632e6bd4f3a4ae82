"""The certificate where no sample is exact: Newton's decrement, from secants on common draws.

A draw's own Hessian will not do. It misses the curvature that kinks add to the mean.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from sls_jax._core.backend import namespace, norm, while_loop
from sls_jax._fit.arbitrary import arbitrary
from sls_jax._fit.sketch import Sketch
from sls_jax._objective.constraints import Face

MARGIN = 8  # the tolerance over the expected gap. With one parameter, 1 run in 200 then exceeds it
_ROUGH = 32  # products that go into the step of a point that has already failed
_ROUNDS = 3  # products for each parameter. A quadratic needs one, so more would only follow a bend


class Verdict(NamedTuple):
    passed: jax.Array
    step: jax.Array  # Newton's
    turn: jax.Array  # of the gradient, over that step
    error: jax.Array  # how far one draw's optimum lies above the true one, at least
    sweeps: jax.Array


class _Iteration(NamedTuple):
    step: jax.Array
    residual: jax.Array
    direction: jax.Array
    energy: jax.Array  # the model's curvature along it
    fit: jax.Array  # the residual's squared length in the model's norm
    gap: jax.Array
    error: jax.Array
    products: jax.Array


def standard_error(found: Sketch, centred: jax.Array) -> jax.Array:
    """Of a mean, from its centred sums over the buckets."""
    return found.weight * norm(centred) / namespace(centred).sqrt(found.examples)


def check(
    sweep: Callable[[jax.Array], Sketch],
    solve: Callable[[jax.Array], jax.Array],
    x: jax.Array,
    here: Sketch,
    face: Face,
    draws: jax.Array,
    allowed: jax.Array,
    longest: Any,
    room: Any,
) -> Verdict:
    """Conjugate gradients, preconditioned by `solve`, in at most `room` sweeps.

    `face.gradient` is the mean of so many `draws`. Each product is the change of the gradient over
    a step that spans the tolerance, on the draws of `here`, and no entry of it is past `longest`.
    Curvature that does not stand clear of its standard error ends the solve, and negative curvature
    fails the point.
    """
    xp, centred = namespace(x), here.centred()
    # The addition gives the residual a part along every direction, so a saddle cannot hide.
    gradient = face.gradient + face.free * here.spread() * arbitrary(x, 0) / xp.sqrt(10 * draws)
    direction = -solve(gradient)
    fit = -gradient @ direction
    floor = fit / (100 * len(x))

    def iterated(now: _Iteration) -> _Iteration:
        length = xp.sqrt(MARGIN * allowed / now.energy)
        length = xp.minimum(length, (longest / abs(now.direction)).min())
        probe = face.project(x + length * now.direction) - x
        there = sweep(x + probe)
        turn = face.free * (there.gradient - here.gradient)
        curvature = probe @ turn
        doubt = 2 * standard_error(here, (there.centred() - centred) @ probe)
        slope, resolved = probe @ now.residual, curvature > doubt
        curvature = xp.where(curvature < -2 * doubt, 0, xp.maximum(curvature, doubt))
        multiple = -slope / curvature
        residual = now.residual + multiple * turn
        image = solve(residual)
        kept, fit = image @ turn / curvature, residual @ image
        noise = (here.weight * norm(centred @ probe)) ** 2 / curvature / 2
        return _Iteration(
            now.step
            + xp.where(resolved, multiple, xp.clip(xp.nan_to_num(multiple), -1, 1)) * probe,
            residual,
            kept * probe - image,
            fit + (kept * length) ** 2 * now.energy,
            xp.where(resolved, fit, 0),
            now.gap - multiple * slope / 2,
            now.error + xp.where(resolved, noise, 0),
            now.products + 1,
        )

    def solved(now: _Iteration) -> jax.Array:
        return (now.fit <= floor) | (now.products >= _ROUNDS * len(x))

    def going(now: _Iteration) -> jax.Array:
        failed = (MARGIN * now.gap > 2 * allowed) & (now.products >= _ROUGH)
        return ~solved(now) & ~failed & (now.products < room - 1)

    first = _Iteration(0 * x, gradient, direction, fit, fit, 0 * fit, 0 * fit, xp.int32(0))
    end = while_loop(going, iterated, first)
    step = face.project(x + end.step) - x
    turn = sweep(x + step).gradient - here.gradient
    harmless = step @ (face.gradient + turn / 2) <= allowed / MARGIN
    # A step that the loss does not bear out is not taken, so x keeps both errors.
    gap = xp.where(harmless, xp.maximum(end.gap, end.error / draws), end.gap + end.error / draws)
    passed = solved(end) & (MARGIN * gap <= 2 * allowed)
    step, turn = xp.where(harmless | ~passed, xp.stack([step, turn]), 0)
    return Verdict(passed, step, turn, end.error, end.products + 1)
