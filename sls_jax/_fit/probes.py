"""Where the Hessian cannot say whether a point is a minimum, the loss itself is asked.

`beyond.py` and `flat.py` give steps from the point at which a descent has ended. If the loss at
one of them is not as expected, Newton's method starts again there. The point passes if none of
that leads lower.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import namespace, norm, select
from sls_jax._core.result import Status
from sls_jax._fit import beyond, flat, krylov, newton
from sls_jax._fit.beyond import Travel
from sls_jax._fit.model import CLEAR
from sls_jax._fit.moves import Findings
from sls_jax._fit.newton import Descent
from sls_jax._fit.problem import Point, Problem
from sls_jax._fit.tolerance import Rounding

BEYOND, BACK, ONWARDS, VALLEY, KICK, KICK_BACK, LEAP, LEAP_BACK, DONE = range(9)
_SHORTEST_LEAP = 1 / 4


class Plan(NamedTuple):
    point: Point
    decrease: jax.Array  # of the loss, from the run's start to there
    settled: jax.Array
    round_off: jax.Array  # the gain that may be left
    margin: jax.Array  # a change of the loss that is more than round-off
    steps: jax.Array  # one row for each probe, which is zero if it is not needed
    travel: Travel
    zero_rows: jax.Array


class Probes(NamedTuple):
    plan: Plan
    next: jax.Array
    length: jax.Array  # of the next probe, as a share of its step
    y_back: jax.Array  # the gradient's difference at BACK
    faint: jax.Array  # the direction of the slope that was taken for round-off, while it persists
    silent: jax.Array  # the zero rows that have had no gradient at any kick
    ran_off: jax.Array
    imprecise: jax.Array

    @classmethod
    def none(cls, point: Point) -> "Probes":
        xp, x = namespace(point.x), point.x
        zero, zeros, nobody = xp.zeros((), x.dtype), xp.zeros_like(x), xp.zeros(len(x), bool)
        steps, travel = xp.zeros((DONE, len(x)), x.dtype), Travel(zeros, zeros, zeros)
        plan = Plan(point, zero, xp.bool_(False), zero, zero, steps, travel, nobody)
        return cls(plan, xp.int32(DONE), zero + 1, zeros, zeros, nobody, nobody, nobody)


def planned(problem: Problem, end: Descent, tol: Any) -> Probes:
    xp, point, model, x = namespace(end.point.x), end.point, end.model, end.point.x
    active, tolerance = problem.active_set(point), end.tolerance(tol)
    slopes = model.slopes(active.gradient, tolerance.noise)
    rounding = Rounding.at(tolerance, model, slopes, x, point.value, end.origin)
    round_off = xp.maximum(rounding.gain, xp.where(end.settled, end.gain, 0))
    coarse = (rounding.gain > tolerance.resolution) & ~rounding.exact_fit
    is_flat = (model.eigenvalues <= end.flatness) | ~end.settled

    # The loss of separable classes only falls, until its digits or its exponent run out.
    limits = np.finfo(x.dtype)
    vanished = ~end.settled & (abs(point.value) < limits.eps**3 * end.decrease)
    vanished |= tolerance.size < limits.tiny / limits.eps
    ran_off = vanished & (model.zero_rows | ~rounding.exact_fit) & (x != end.origin)

    travel = Travel.of(model, x, end.origin, tolerance.size)
    # In a bent valley, spurious curvature may hide a slope that matters.
    sloping = norm(is_flat * slopes) * norm(model.separate(x)) > tolerance.resolution
    reach = newton.reach(xp.where(rounding.exact_fit, end.decrease, point.value), slopes)
    leap, inexact = flat.leap(model, is_flat, reach), end.settled & ~rounding.exact_fit
    candidates = [
        (inexact, beyond.step(model, ~is_flat * slopes, round_off)),
        (inexact, travel.back),
        (inexact, travel.onwards),
        (inexact & sloping, beyond.step(model, is_flat * slopes, round_off)),
        (True, flat.kick(model, is_flat, reach, x, active, 1)),
        (True, flat.kick(model, is_flat, reach, x, active, -1)),
        (inexact, leap),
        (inexact, -leap),
    ]
    steps = xp.stack(
        [xp.where(wanted & ~coarse & ~ran_off.any(), step, 0) for wanted, step in candidates]
    )
    steps = xp.where(xp.isfinite(steps), steps, 0)

    margin = rounding.slack + CLEAR * rounding.gain
    ignored = model.Q @ (model.scale * active.gradient) - slopes
    imprecise = coarse & beyond.leading(rounding.by_entry)
    imprecise |= flat.offset_columns(model) | krylov.beyond_resolution(model, point)
    return Probes(
        plan=Plan(
            point, end.decrease, end.settled, round_off, margin, steps, travel, model.zero_rows
        ),
        next=_following(steps, 0),
        length=xp.ones_like(margin),
        y_back=xp.zeros_like(x),
        faint=xp.where(end.settled & (steps[KICK] != 0).any(), model.shift(ignored), 0),
        silent=model.zero_rows,
        ran_off=ran_off,
        imprecise=imprecise,
    )


def _following(steps: jax.Array, first: Any) -> jax.Array:
    xp = namespace(steps)
    indices = xp.arange(DONE, dtype=np.int32)
    return xp.where((steps != 0).any(1) & (indices >= first), indices, DONE).min()


def tried(problem: Problem, probes: Probes) -> tuple[Probes, Point, jax.Array]:
    """Evaluate the next probe. Also says whether to descend from the point that it found."""
    xp, plan, index = namespace(probes.length), probes.plan, probes.next
    point, active = plan.point, problem.active_set(plan.point)
    aim = point.x + probes.length * plan.steps[index]
    found = problem.at(active.project(aim))
    p, y, rise = found.x - point.x, found.gradient - point.gradient, found.value - point.value

    expected_bend = 2 * beyond.RISE * plan.round_off * probes.length**2
    straight = (found.x == aim).all()
    fades = straight & (CLEAR * xp.maximum(p @ y, rise) < expected_bend)
    ran_off = (index == BEYOND) & fades & beyond.leading(abs(p * active.gradient))
    clear = xp.sqrt(plan.margin * abs(point.value))
    one_sided = plan.travel.one_sided(active.gradient, probes.y_back, y, plan.round_off, clear)
    ran_off |= (index == ONWARDS) & one_sided & (found.x == aim)
    bent = (index == VALLEY) & straight & (p @ y > CLEAR * expected_bend)

    kicked, leapt = (index == KICK) | (index == KICK_BACK), index >= LEAP
    woken = kicked & plan.zero_rows & (found.gradient != 0)
    quadratic = flat.is_quadratic(rise - p @ active.gradient, p @ y, plan.margin)
    persists = flat.persists(probes.faint, probes.faint @ active.gradient, point.gradient, y)
    after = probes._replace(
        next=_following(plan.steps, index + 1),
        length=xp.ones_like(probes.length),
        y_back=select(index == BACK, y, probes.y_back),
        faint=xp.where(kicked & ~persists, 0, probes.faint),
        silent=probes.silent & ~woken,
        ran_off=probes.ran_off | ran_off,
        imprecise=probes.imprecise | (bent & (p != 0)),
    )
    finite = xp.isfinite(found.value)
    shorter = (~finite & xp.isfinite(aim).all()) | (leapt & (probes.length > _SHORTEST_LEAP))
    after = select(shorter, probes._replace(length=probes.length / 2), after)

    descend = (rise < -plan.margin) | ran_off.any() | woken.any()
    descend |= kicked & ~(quadratic & plan.settled)
    descend |= leapt & (CLEAR**2 * rise < abs(point.value))
    # A parameter that the loss does not depend on stays where it was.
    found = found._replace(x=xp.where(kicked & plan.zero_rows & ~woken, point.x, found.x))
    return after, found, descend & finite


def verdict(probes: Probes, origin: jax.Array, size: int) -> tuple[jax.Array, Findings]:
    """A status code, once no probe has led lower. The problem has `size` parameters."""
    moved, settled = probes.plan.point.x != origin, probes.plan.settled
    imprecise = probes.imprecise | beyond.leading(abs(probes.faint * probes.plan.point.gradient))
    gone = ~imprecise.any() & (probes.ran_off | (settled & probes.silent & moved))
    unused = settled & probes.silent & ~moved
    # With no gradient anywhere, ever, a flat loss cannot be told from a minimum.
    status = Status.first(
        (Status.PRECISION, imprecise.any()),
        (Status.NO_EFFECT, gone.any() | (unused.sum() == size)),
        (Status.STALLED, ~settled),
        (Status.CONVERGED, True),
    )
    return status, Findings(imprecise, gone, unused)
