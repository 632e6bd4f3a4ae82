"""Where the Hessian cannot say whether a point is a minimum, the loss itself is asked.

A probe is a step from the settled point. If the loss there is not what the model expects, Newton's
method starts again from it. The point passes if no probe leads lower.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import namespace, norm, select
from sls_jax._core.result import Status
from sls_jax._fit import newton
from sls_jax._fit.arbitrary import arbitrary
from sls_jax._fit.model import CLEAR, Model
from sls_jax._fit.moves import Findings
from sls_jax._fit.newton import Descent
from sls_jax._fit.problem import Point, Problem
from sls_jax._fit.tolerance import Rounding
from sls_jax._objective.constraints import ActiveSet

BEYOND, BACK, ONWARDS, VALLEY, KICK, KICK_BACK, LEAP, LEAP_BACK, DONE = range(9)
_RISE = 1e3  # times the round-off: what the model expects beyond Newton's step
_KICK = 0.5  # of the `reach`, so that a fall of the fourth power stands clear of round-off


class Probes(NamedTuple):
    point: Point  # that they start from
    decrease: jax.Array  # of the loss, from the run's start to there
    steps: jax.Array  # one row for each probe, which is zero if it is not needed
    length: jax.Array  # of the next probe, as a share of its step
    next: jax.Array
    margin: jax.Array  # a change of the loss that is more than round-off
    round_off: jax.Array
    settled: jax.Array
    zero_rows: jax.Array
    silent: jax.Array  # those of them that have had no gradient at any probe
    ran_off: jax.Array
    imprecise: jax.Array
    together: jax.Array  # the part of the step ONWARDS that moves along flat directions
    separate: jax.Array  # √Hᵢᵢ times each entry of that step
    back: jax.Array  # the change of the gradient at BACK
    faint: jax.Array  # the direction of the slope that was taken for round-off, while it persists

    @classmethod
    def none(cls, point: Point) -> "Probes":
        xp, x = namespace(point.x), point.x
        zeros, nobody, zero = xp.zeros_like(x), xp.zeros(len(x), bool), xp.zeros((), x.dtype)
        steps = xp.zeros((DONE, len(x)), x.dtype)
        counts = xp.int32(DONE), zero, zero, xp.bool_(False)
        return cls(point, zero, steps, zero + 1, *counts, *[nobody] * 4, *[zeros] * 4)

    def following(self, index: Any) -> jax.Array:
        xp = namespace(self.steps)
        indices = xp.arange(DONE, dtype=np.int32)
        return xp.where((self.steps != 0).any(1) & (indices >= index), indices, DONE).min()


def planned(problem: Problem, end: Descent, tol: Any) -> Probes:
    xp, point, model = namespace(end.point.x), end.point, end.model
    active, tolerance = problem.active_set(point), end.tolerance(tol)
    slopes = model.slopes(active.gradient, tolerance.noise)
    rounding = Rounding.at(tolerance, model, slopes, point.x, point.value, end.origin)
    coarse = (rounding.gain > tolerance.resolution) & ~rounding.exact_fit
    flat = (model.eigenvalues <= end.flatness) | ~end.settled

    round_off = xp.maximum(rounding.gain, xp.where(end.settled, end.gain, 0))
    beyond = _beyond_newtons_step(model, xp.where(flat, 0, slopes), round_off)
    alone, together = _idle_travel(model, point.x, end.origin, tolerance.size)
    onwards = xp.where(alone != 0, alone, together)
    back = onwards / CLEAR - onwards  # near zero, a loss that ignores scale magnifies any error
    reach, extent = newton.reach(point.value, slopes), norm(model.separate(point.x))
    kick = flat * (_KICK * arbitrary(slopes, 0))
    kicks = [_kicked(model, point.x, active, sign, reach * kick) for sign in (1, -1)]
    joint = xp.sqrt(model.xHx)
    leap = (joint > CLEAR * reach) * joint * model.shift(kick / norm(kick))
    sloping = norm(flat * slopes) * extent > tolerance.resolution
    valley = _beyond_newtons_step(model, sloping * flat * slopes, round_off)
    steps = xp.stack([model.shift(beyond), back, onwards, model.shift(valley), *kicks, leap, -leap])
    wanted = (
        xp.array([end.settled] * 4 + [True] * 2 + [end.settled] * 2) & ~rounding.exact_fit & ~coarse
    )
    steps = xp.where(wanted[:, None] & xp.isfinite(steps), steps, 0)

    underflown = (
        tolerance.noise**2 < np.finfo(point.x.dtype).tiny * np.finfo(point.x.dtype).eps
    ) & ~rounding.exact_fit
    ignored = model.Q @ (model.scale * active.gradient) - slopes
    probes = Probes.none(point)._replace(
        decrease=end.decrease,
        steps=steps,
        margin=rounding.slack + CLEAR * rounding.gain,
        settled=end.settled,
        zero_rows=model.zero_rows,
        silent=model.zero_rows,
        imprecise=coarse & (rounding.by_entry > rounding.by_entry.max() / 100),
        ran_off=underflown & (point.x != end.origin),
        together=together,
        separate=abs(model.separate(onwards)),
        round_off=round_off,
        faint=(steps[KICK] != 0).any() * model.shift(ignored * (abs(ignored) > 0)),
    )
    return probes._replace(next=probes.following(0))


def _beyond_newtons_step(model: Model, slopes: jax.Array, round_off: jax.Array) -> jax.Array:
    """Far beyond Newton's step a minimum rises again. Separable classes never do."""
    xp = namespace(slopes)
    return -slopes / model.curvatures / xp.sqrt(model.gain(slopes)) * xp.sqrt(_RISE * round_off)


def _idle_travel(
    model: Model, x: jax.Array, origin: jax.Array, size: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """The way from the start that the model says has no effect: of entries, and of directions.

    A long step can carry parameters so far along a tail that Newton's step no longer shows it.
    """
    xp, idle = namespace(x), np.finfo(x.dtype).eps ** 0.5
    alone = model.free * _outwards(x, origin)
    alone = xp.where(model.separate(alone) ** 2 < idle ** (4 / 3) * size, alone, 0)
    travel = _outwards(model.Q @ (x / model.scale), model.Q @ (origin / model.scale))
    curvatures = abs(model.eigenvalues)
    unfelt = (
        (curvatures < idle) & (curvatures * travel**2 < idle * size) & (travel**2 > idle * size)
    )
    return alone, model.shift(xp.where(unfelt, travel, 0))


def _outwards(end: jax.Array, start: jax.Array) -> jax.Array:
    """It begins on this side of zero, because a loss that ignores scale may jump there."""
    xp = namespace(end)
    return xp.sign(end) * xp.maximum(abs(end) - abs(start), 0)


def _kicked(model: Model, x: jax.Array, active: ActiveSet, sign: int, kick: jax.Array) -> jax.Array:
    """Along flat directions. Equal components of a mixture part only in the third or fourth power."""
    xp = namespace(x)
    unscaled = _KICK / 5 * xp.maximum(abs(x), 1) * arbitrary(x, 1)
    step = sign * xp.where(model.zero_rows, unscaled, model.shift(kick))
    return xp.where(x <= active.lower, abs(step), xp.where(x >= active.upper, -abs(step), step))


def tried(problem: Problem, probes: Probes) -> tuple[Probes, Point, jax.Array]:
    """Evaluate the next probe. Also says whether to descend from the point that it found."""
    xp, point, index = namespace(probes.steps), probes.point, probes.next
    active, margin = problem.active_set(point), probes.margin
    aim = point.x + probes.length * probes.steps[index]
    found = problem.at(active.project(aim))
    p, y, rise = found.x - point.x, found.gradient - point.gradient, found.value - point.value
    clipped, curving = (found.x != aim).any(), 2 * _RISE * probes.round_off * probes.length**2

    fades = (index == BEYOND) & ~clipped & (CLEAR * (p @ y) < curving) & (CLEAR * rise < curving)
    shares = abs(p * active.gradient)
    ran_off = fades & (shares > shares.max() / 100)
    ran_off |= (index == ONWARDS) & _is_one_sided(probes, p, y, active.gradient) & (found.x == aim)

    bent = (index == VALLEY) & (p @ y > CLEAR * curving)
    kicked, woken = (index == KICK) | (index == KICK_BACK), probes.zero_rows & (found.gradient != 0)
    above_tangent = rise - p @ active.gradient
    surprising = (abs(p @ y - 2 * above_tangent) > abs(above_tangent) / 2 + margin) | woken.any()
    # Round-off changes from point to point. A slope that does not is real, as when one row holds
    # huge values in several columns.
    slope, terms = probes.faint @ active.gradient, abs(probes.faint) @ abs(point.gradient)
    persists = CLEAR * (abs(probes.faint @ y) + np.finfo(p.dtype).eps * terms) < slope
    after = probes._replace(
        next=probes.following(index + 1),
        length=xp.ones_like(probes.length),
        silent=probes.silent & ~(kicked & woken),
        ran_off=probes.ran_off | ran_off,
        imprecise=probes.imprecise | (bent & (abs(p) > 0)),
        back=select(index == BACK, y, probes.back),
        faint=xp.where(kicked & ~persists, 0, probes.faint),
    )
    descend = (rise < -margin) | ran_off.any() | (kicked & (surprising | ~probes.settled))
    descend |= (index >= LEAP) & (CLEAR**2 * rise < abs(point.value))
    # A parameter that the loss does not depend on stays where it was.
    found = found._replace(x=xp.where(kicked & probes.zero_rows & ~woken, point.x, found.x))
    # Outside the loss's domain, try a shorter step.
    inside = xp.isfinite(found.value) | ~xp.isfinite(aim).all()
    inside &= (index < LEAP) | (probes.length <= 1 / 4)
    shorter = probes._replace(length=probes.length / 2)
    return select(inside, after, shorter), found, descend & xp.isfinite(found.value)


def _is_one_sided(probes: Probes, p: jax.Array, y: jax.Array, gradient: jax.Array) -> jax.Array:
    """The entries whose slope steepens on the way back, and stays level on the way onwards."""
    xp, along = namespace(p), probes.together
    felt, clear = abs(probes.back * p), xp.sqrt(probes.margin * abs(probes.point.value))
    # By Cauchy and Schwarz, a quadratic could make an entry feel no more than this.
    quadratic = probes.separate * xp.sqrt(abs(p @ y)) + probes.round_off
    alone = (abs(y) <= abs(gradient)) & (felt > CLEAR * quadratic)
    # A flat direction is found only roughly, and what is wrong in it is felt on the way back.
    together = abs(probes.back @ along) > CLEAR * abs(y @ along) + clear
    return alone | (together & (felt > felt.max() / 100))


def verdict(probes: Probes, origin: jax.Array, size: int) -> tuple[jax.Array, Findings]:
    """A status code, once no probe has led lower. The problem has `size` parameters."""
    moved, settled = probes.point.x != origin, probes.settled
    imprecise = probes.imprecise | (probes.faint != 0) & settled
    flat = ~imprecise.any() & (probes.ran_off | (settled & probes.silent & moved))
    unused = settled & probes.silent & ~moved
    # With no gradient anywhere, ever, a flat loss cannot be told from a minimum.
    status = Status.first(
        (Status.PRECISION, imprecise.any()),
        (Status.NO_EFFECT, flat.any() | (unused.sum() == size)),
        (Status.STALLED, ~settled),
        (Status.CONVERGED, True),
    )
    return status, Findings(imprecise, flat, unused)
