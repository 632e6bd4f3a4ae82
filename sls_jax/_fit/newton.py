"""Trust-region Newton. Its own step is the test for convergence.

Nocedal and Wright, Numerical Optimization (2nd edition), Algorithm 4.1. Departures:

- The radius Δ is α times `reach`, and the α/δ rule updates it, with Armijo's test in place of ρ.
- Below the round-off of the loss, the trapezoid rule on the gradients measures the decrease.
- A step may be followed up with no new model. One that ends on a steep slope, as on an
  exponential, is doubled. One that fails is corrected to second order.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core import transition
from sls_jax._core.backend import namespace, once, select, varying_as
from sls_jax._core.transition import LinesearchState, Rule
from sls_jax._fit.krylov import Accuracy
from sls_jax._fit.model import CLEAR, Model
from sls_jax._fit.problem import Point, Problem
from sls_jax._fit.stall import StallCounter
from sls_jax._fit.tolerance import Rounding, Tolerance
from sls_jax._fit.trust_region import Step, correction, trust_region_step
from sls_jax._objective.constraints import ActiveSet

# Newton's step keeps half of its linear prediction, so θ = ½ would reject half.
RULE = Rule(theta=0.01, shrink=4.0)
_PATIENCE = 4  # models in a row that show no progress, after which the descent has stalled
_MARGIN = 64  # times the gain. In a valley along one axis, spurious curvature sets the scaling
_STEEP = 0.2  # of its slope: a step that leaves more is doubled. On a parabola, none is left

# A descent has settled when Newton's step would gain no more than the tolerance.
DESCENDING, SETTLED, STALLED = range(3)

Measure = Callable[[jax.Array, ActiveSet, Model, Accuracy], Model]


class Descent(NamedTuple):
    point: Point
    search: LinesearchState
    model: Model
    stale: jax.Array  # whether the next step needs a new model
    follow_up: jax.Array  # the latest step, doubled or corrected, if that is to be tried next
    gain: jax.Array  # of Newton's step, by the model
    earlier_gain: jax.Array  # and by the model before it
    near: jax.Array  # whether the next model may be the last
    flatness: jax.Array  # see `Model.flatness`
    stall: StallCounter
    stage: jax.Array
    origin: jax.Array  # where the run began
    decrease: jax.Array  # of the loss since then
    passes: jax.Array

    @classmethod
    def start(cls, point: Point, rows: int) -> "Descent":
        """The model will have so many `rows`."""
        xp, x = namespace(point.x), point.x
        model, infinity = Model.empty(x, rows), xp.full((), np.inf, x.dtype)
        return cls(
            point=point,
            search=transition.initial_state(RULE, x.dtype, xp),
            model=model,
            stale=xp.bool_(True),
            follow_up=xp.zeros_like(x),
            gain=infinity,
            earlier_gain=infinity,
            near=xp.bool_(False),
            flatness=model.errors,
            stall=StallCounter.start(x),
            stage=xp.int32(DESCENDING),
            origin=x,
            decrease=xp.zeros((), x.dtype),
            passes=xp.int32(0),
        )

    def restarted(self, point: Point, decrease: jax.Array) -> "Descent":
        fresh = Descent.start(point, 1)
        return self._replace(
            point=point,
            search=self.search._replace(alpha=fresh.search.alpha),
            stale=fresh.stale,
            follow_up=fresh.follow_up,
            gain=fresh.gain,
            near=fresh.near,
            stall=fresh.stall,
            stage=fresh.stage,
            decrease=decrease,
        )

    @property
    def descending(self) -> jax.Array:
        return self.stage == DESCENDING

    @property
    def settled(self) -> jax.Array:
        return self.stage == SETTLED

    def tolerance(self, tol: Any) -> Tolerance:
        return Tolerance.at(tol, self.point.value, self.decrease, self.point.value_spread)


def reach(value: jax.Array, slopes: jax.Array) -> jax.Array:
    """The length of a scaled step that changes the loss by about its own size."""
    xp = namespace(value)
    length = xp.maximum(xp.sqrt(abs(value)), abs(slopes).max())
    return xp.where(length > 0, length, 1)


def measured_change(change: jax.Array, by_slopes: jax.Array, slack: jax.Array) -> jax.Array:
    """Where round-off hides a change of the loss, the slopes at both ends give it."""
    return namespace(change).where(abs(change) <= 2 * slack, by_slopes, change)


def step(problem: Problem, now: Descent, tol: Any, measure: Measure) -> Descent:
    """One trial, on a new model if the point has moved. The last trial only polishes the point."""
    xp, point = namespace(now.point.x), now.point
    active, tolerance = problem.active_set(point), now.tolerance(tol)
    following_up = (now.follow_up != 0).any()
    measuring = now.stale & ~following_up
    least = xp.maximum(tolerance.gap, np.finfo(point.x.dtype).eps * tolerance.size)
    accuracy = Accuracy(least, tolerance.resolution, tolerance.noise, now.near)
    model = once(measuring, lambda: measure(point.x, active, now.model, accuracy), now.model)

    slopes = model.slopes(active.gradient, tolerance.noise)
    rounding = Rounding.at(tolerance, model, slopes, point.x, point.value, now.origin)
    unit = reach(point.value, slopes)
    # The first trial is the whole of Newton's step, unless the model has no minimum.
    whole = (now.stall.value == np.inf) & model.convex
    search = now.search._replace(alpha=xp.where(whole, transition.CEILING, now.search.alpha))
    radius, constrained = search.alpha * unit, problem.constraints is not None
    p = trust_region_step(model, slopes, radius, unit, point.x, active, constrained)
    p = select(following_up, p._replace(shift=now.follow_up, curving=0 * p.curving), p)
    trial = problem.at(active.project(point.x + p.shift))
    search, change = _decided(search, point, active, trial, p.length / unit, p.curving, rounding)

    s, y = trial.x - point.x, trial.gradient - point.gradient
    kept = 1 + (s @ y) / (s @ active.gradient)  # of the slope
    steep = (kept > _STEEP) & model.convex & (p.length < radius / 2)
    steep = xp.where(following_up, now.stale & (kept > 0), steep)
    steep &= search.accepted & (-change > tolerance.resolution)
    back = correction(model, p, y)
    correctable = ~search.accepted & ~following_up & model.dense & (back != 0).any()
    # A corrected step that passes counts as a success of the step that it corrects.
    regained = now.search.alpha * RULE.shrink * RULE.gamma  # type: ignore[operator]
    alpha = xp.where(search.accepted & ~now.stale, regained, now.search.alpha)
    moved = now._replace(
        point=select(search.accepted, trial, point),
        search=select(following_up, search._replace(alpha=alpha), search),
        model=model,
        stale=search.accepted | (following_up & now.stale),
        follow_up=xp.where(steep, 2 * s, xp.where(correctable, s + back, 0)),
        decrease=now.decrease - xp.where(search.accepted, change, 0),
        passes=now.passes + measuring * model.products + 1,
    )
    judged = _judged(moved, now, active, slopes, p, tolerance, rounding)
    judged = judged._replace(flatness=model.flatness(active.gradient, unit))
    return select(following_up, moved, judged)


def _judged(
    after: Descent,
    before: Descent,
    active: ActiveSet,
    slopes: jax.Array,
    p: Step,
    tolerance: Tolerance,
    rounding: Rounding,
) -> Descent:
    """Whether the descent ends, by the gain of Newton's step from the point before."""
    xp, search, model = namespace(slopes), after.search, after.model
    # A slope with no curvature at all is no minimum, even if that has only underflowed.
    gain = xp.where((model.zero_rows & (active.gradient != 0)).any(), np.inf, model.gain(slopes))
    small = (gain <= rounding.gain) & ((gain <= tolerance.resolution) | rounding.exact_fit)
    # The gain is the gap if every direction clearly curves upwards. In a curved valley it is far
    # below the gap at each step. So there a loose tolerance must be met twice, and by a fast fall.
    unit = reach(before.point.value, slopes)
    bowl = model.lowest > model.spurious_curvature(active.gradient, unit)
    small |= bowl & (_MARGIN * gain <= tolerance.gap)
    earlier = xp.where(before.stale, before.gain, before.earlier_gain)
    small |= (xp.maximum(earlier, gain) <= tolerance.gap) & (CLEAR * gain <= earlier)
    # The gain of a Krylov step that the box cuts off is only a bound, and need not fall.
    aim = before.point.x + p.shift
    cut_off = ~model.dense & (active.project(aim) != aim).any()
    small |= cut_off & (CLEAR * xp.maximum(earlier, gain) <= tolerance.gap)
    near = small | (gain <= 2 * tolerance.resolution)
    small &= ~p.leaves_saddle

    counted = before.stall.after(before.point.value, rounding.slack, gain)
    stall = select(before.stale, counted, before.stall)
    vanished = search.skipped | (CLEAR**2 * p.length <= xp.sqrt(rounding.gain))
    stalled = (vanished & ~search.accepted & ~small) | (stall.idle >= _PATIENCE)
    settled = model.resolved & (small | (stalled & (gain <= tolerance.gap + rounding.gain)))
    stage = xp.where(stalled, STALLED, DESCENDING)
    return after._replace(
        stale=after.stale | small,
        gain=gain,
        earlier_gain=earlier,
        near=near,
        stall=stall,
        stage=xp.where(settled, SETTLED, stage).astype(np.int32),
    )


def _decided(
    search: LinesearchState,
    point: Point,
    active: ActiveSet,
    trial: Point,
    alpha: jax.Array,
    curving: jax.Array,
    rounding: Rounding,
) -> tuple[LinesearchState, jax.Array]:
    """The rule's verdict on a step that used `alpha` of the radius, and the change of the loss."""
    xp, p = namespace(alpha), trial.x - point.x
    linear = p @ active.gradient
    predicted = linear + curving / 2
    by_slopes = linear + p @ (trial.gradient - point.gradient) / 2
    # The loss may lose more digits than can be seen from outside. That is the likelier fault if
    # the slopes bear the model out.
    borne_out = abs(by_slopes - predicted) < -predicted / 4
    hidden = borne_out * np.finfo(p.dtype).eps ** (2 / 3) * abs(point.value)
    slack, change = xp.maximum(rounding.slack, hidden), trial.value - point.value
    change = xp.where(-predicted <= 2 * slack, measured_change(change, by_slopes, slack), change)

    # At a saddle there is no slope, so the curvature's prediction stands in for one.
    slope, used = xp.minimum(linear, predicted) / alpha, search._replace(alpha=alpha)
    success = (slope < 0) & transition.sufficient_decrease(RULE, used, change, slope)
    after = transition.advance(varying_as(success, RULE), used, slope, success, (p != 0).any())
    # A step that did not need all of the radius says nothing against it.
    spare = after.skipped | after.accepted
    radius = xp.where(spare, xp.fmax(after.alpha, search.alpha), after.alpha)
    return after._replace(alpha=radius), change
