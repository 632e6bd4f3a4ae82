"""Trials along the step that the certificate found, and a whole method that is made of them."""

from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core import transition
from sls_jax._core.backend import namespace, norm, select, varying_as, while_loop
from sls_jax._core.result import Status
from sls_jax._core.transition import LinesearchState, Rule
from sls_jax._curvature.newton import shortened
from sls_jax._fit.tolerance import Tolerance
from sls_jax._stopping.certificate import Verdict, certify
from sls_jax._stopping.site import Candidate, Landscape

# Newton's step keeps half of its linear prediction, so θ = ½ would reject half.
RULE = Rule(init_alpha=1.0, theta=0.01, gamma=2.0)
STEPS = 100  # that `descend` is given, unless the user sets a budget
FRUITLESS = 3  # examinations in a row with no progress, after which a run ends
_STEEP = 0.2  # of its slope. An exponential keeps 1/e after Newton's step, and a parabola none


class Tally(NamedTuple):
    """How long there has been no progress."""

    records: jax.Array  # the lowest value, and the lowest estimate of f − f*, that were progress
    idle: jax.Array  # readings since then

    @classmethod
    def start(cls, x: jax.Array) -> "Tally":
        xp = namespace(x)
        return cls(xp.full(2, np.inf, x.dtype), xp.int32(0))

    def after(
        self, value: jax.Array, slack: jax.Array, gap: jax.Array, anew: Any = False
    ) -> "Tally":
        """A value that is lower by no more than its round-off, `slack`, is no progress."""
        xp = namespace(value)
        better = (xp.array([value + slack, 2 * gap]) < self.records) | anew
        records = xp.where(better, xp.array([value, gap]), self.records)
        return Tally(records, xp.where(better.any(), 0, self.idle + 1))


def direction(verdict: Verdict, units: jax.Array, alpha: jax.Array) -> jax.Array:
    """A small α shortens the longest parts of the step first, as a trust region would."""
    step = shortened(verdict.parts, units, alpha * norm(verdict.parts * units[None]).max())
    return step / namespace(alpha).minimum(alpha, 1)


def goes_on(search: LinesearchState, kept: jax.Array, moved: jax.Array) -> jax.Array:
    """Whether to try the step again, after a trial that left the share `kept` of the slope.

    It is shortened until it has `moved` the point, and doubled for as long as it is steep.
    """
    longer = search.accepted & (search.alpha > 1) & (kept > _STEEP * ~moved)
    rejected = ~search.accepted & ~search.skipped
    shortest = max(np.finfo(kept.dtype).eps ** 2, transition.FLOOR)  # where α would start again
    return longer | (rejected & ~moved & (search.alpha > shortest))


def measured_change(change: jax.Array, by_slopes: jax.Array, slack: jax.Array) -> jax.Array:
    """Where round-off hides a change of the loss, the slopes at both ends give it."""
    return namespace(change).where(abs(change) <= 2 * slack, by_slopes, change)


class Descent(NamedTuple):
    at: Candidate
    status: jax.Array
    passes: jax.Array
    search: LinesearchState
    decrease: jax.Array
    units: jax.Array  # the largest so far, so that a parameter is not free to leap once it fades
    radius: jax.Array  # of the next step, in those units
    tally: Tally


def descend(
    landscape: Landscape,
    x: jax.Array,
    tol: Any,
    room: Any,
    note: Any = None,
    examine: Any = certify,
) -> Descent:
    """Newton's method in a trust region, for few parameters, in at most `room` passes.

    On the host, `note(before, after)` is told of each trial. `examine` stands in for `certify`.
    """
    xp, least = namespace(x), len(x) + 5
    value, gradient = landscape.at(x)
    finite = xp.isfinite(value) & xp.isfinite(gradient).all()

    def examined(now: Descent) -> Descent:
        at, tolerance = now.at, Tolerance.at(tol, now.at.value, now.decrease)
        verdict = examine(landscape, at, tolerance, room - now.passes)
        tally = now.tally.after(at.value, transition.round_off(at.value), verdict.gap)
        ends = (verdict.status == Status.CONVERGED.code) | (tally.idle >= FRUITLESS)
        units = xp.maximum(now.units, verdict.units)
        longest = norm(verdict.parts * units[None]).max()
        alpha = xp.where((now.radius > 0) & (now.radius < longest), now.radius / longest, 1)
        now = now._replace(
            status=xp.where(ends, verdict.status, now.status),
            passes=now.passes + verdict.passes,
            search=now.search._replace(alpha=xp.where(verdict.gain > 0, 1, alpha)),
            units=units,
            tally=tally,
        )

        def tried(carry: tuple[Descent, Any, Any]) -> tuple[Descent, Any, Any]:
            after = _tried(landscape, verdict, carry[0], carry[2])
            if note is not None:
                note(carry[0], after[0])
            return after

        now = while_loop(
            lambda carry: carry[1] & (carry[0].passes < room),
            tried,
            (now, ~ends | (verdict.status == Status.CONVERGED.code), xp.bool_(False)),
        )[0]
        # A step that did not need all of the radius says nothing against it.
        reached = now.search.alpha * longest
        radius = xp.where(now.search.alpha > 1, xp.maximum(now.radius, reached), reached)
        return now._replace(radius=radius)

    def going(now: Descent) -> jax.Array:
        return (now.status == Status.RUNNING.code) & (now.passes + least <= room)

    start = Descent(
        at=Candidate(x, value, gradient, 0 * x, x, gradient != 0),
        status=Status.first((Status.NOT_FINITE, ~finite)),
        passes=xp.int32(1),
        search=transition.initial_state(RULE, x.dtype, xp),
        decrease=xp.zeros_like(value),
        units=xp.zeros_like(x),
        radius=xp.sqrt(abs(value)),
        tally=Tally.start(x),
    )
    end = while_loop(going, examined, start)
    running = end.status == Status.RUNNING.code
    return end._replace(status=xp.where(running, Status.BUDGET.code, end.status))


def _tried(
    landscape: Landscape, verdict: Verdict, now: Descent, moved: jax.Array
) -> tuple[Descent, jax.Array, jax.Array]:
    xp, at, alpha = namespace(now.at.x), now.at, now.search.alpha
    face = landscape.face(at.x, at.gradient)
    aim = direction(verdict, now.units, alpha)
    point = face.project(at.x + alpha * aim)
    value, gradient = landscape.at(point)

    along = (point - at.x) / alpha
    slope = xp.minimum(along @ face.gradient, -verdict.gain)
    end_slope = along @ (face.gradient + (gradient - at.gradient))
    change = measured_change(
        value - at.value + 0 * end_slope, alpha * (slope + end_slope) / 2, verdict.slack
    )
    success = (slope < 0) & transition.sufficient_decrease(RULE, now.search, change, slope)
    usable = ((aim @ face.gradient < 0) | (verdict.gain > 0)) & (point != at.x).any()
    rule = varying_as(success, RULE._replace(accelerate=~success))
    search = transition.advance(rule, now.search, slope, success, usable)

    there = at._replace(x=point, value=value, gradient=gradient, felt=at.felt | (gradient != 0))
    now = now._replace(
        at=select(search.accepted, there, at),
        passes=now.passes + 1,
        search=search,
        decrease=now.decrease - xp.where(search.accepted, change, 0),
    )
    # A point that has passed is only polished, by one step.
    again = goes_on(search, end_slope / slope, moved) & (now.status == Status.RUNNING.code)
    return now, again, moved | search.accepted
