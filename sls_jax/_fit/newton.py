"""Trust-region Newton. Its own step is the test for convergence.

Nocedal and Wright, Numerical Optimization (2nd edition), Algorithm 4.1. Departures:

- The radius Δ is α times `reach`, and the α/δ rule updates it. So a step is accepted by Armijo's
  test, and ρ says only whether the radius may grow.
- Below the round-off of the loss, the trapezoid rule on the gradients measures the decrease.
"""

import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core import transition
from sls_jax._core.backend import cond, namespace, select, varying_as
from sls_jax._core.transition import LinesearchState, Rule
from sls_jax._fit.krylov import Accuracy
from sls_jax._fit.model import CLEAR, Model, trust_region_step
from sls_jax._fit.problem import Point, Problem
from sls_jax._fit.stall import StallCounter
from sls_jax._fit.tolerance import Rounding, Tolerance
from sls_jax._objective.constraints import ActiveSet

# Newton's step keeps half of its linear prediction, so θ = ½ would reject half.
RULE = Rule(theta=0.01, gamma=3.0, shrink=4.0)
_PATIENCE = 8  # models in a row that show no progress, after which the descent has stalled

Measure = Callable[[jax.Array, ActiveSet, Model, Accuracy], Model]


class Stage(enum.IntEnum):
    DESCENDING = 0
    SETTLED = 1  # Newton's step would gain no more than the tolerance
    STALLED = 2


class Descent(NamedTuple):
    point: Point
    search: LinesearchState
    model: Model
    stale: jax.Array  # whether the next step needs a new model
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
            gain=infinity,
            earlier_gain=infinity,
            near=xp.bool_(False),
            flatness=model.errors,
            stall=StallCounter.start(x),
            stage=xp.int32(Stage.DESCENDING),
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
            gain=fresh.gain,
            near=fresh.near,
            stall=fresh.stall,
            stage=fresh.stage,
            decrease=decrease,
        )

    @property
    def descending(self) -> jax.Array:
        return self.stage == int(Stage.DESCENDING)

    @property
    def settled(self) -> jax.Array:
        return self.stage == int(Stage.SETTLED)

    def tolerance(self, tol: Any) -> Tolerance:
        return Tolerance.at(tol, self.point.value, self.decrease, self.point.spread)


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
    least = xp.maximum(tolerance.gap, np.finfo(point.x.dtype).eps * tolerance.size)
    accuracy = Accuracy(least, tolerance.resolution, tolerance.noise, now.near)
    model = cond(
        now.stale, lambda: measure(point.x, active, now.model, accuracy), lambda: now.model
    )
    slopes = model.slopes(active.gradient, tolerance.noise)
    rounding = Rounding.at(tolerance, model, slopes, point.x, point.value, now.origin)
    # A slope with no curvature at all is no minimum, even if that has only underflowed.
    gain = xp.where((model.zero_rows & (active.gradient != 0)).any(), np.inf, model.gain(slopes))

    unit = reach(point.value, slopes)
    # The first trial is the whole of Newton's step, unless the model has no minimum.
    convex = (model.null | (model.eigenvalues > 0)).all()
    first = xp.where(convex, np.inf, now.search.alpha)
    now = now._replace(search=now.search._replace(alpha=xp.where(now.stall.value < np.inf, now.search.alpha, xp.minimum(first, transition.CEILING))))
    constrained = problem.constraints is not None
    p = trust_region_step(model, slopes, now.search.alpha * unit, unit, point.x, active, constrained)
    trial = problem.at(active.project(point.x + p.shift))
    search, change = _decided(now, active, trial, p.length / unit, p.curving, rounding.slack)

    # The gain is the gap only where the Hessian holds. A loose tolerance counts once that has
    # shown in Newton's fast convergence: in a curved valley, the gain is small and stays so.
    earlier = xp.where(now.stale, now.gain, now.earlier_gain)
    small = (gain <= rounding.gain) & ((gain <= tolerance.resolution) | rounding.exact_fit)
    small |= (earlier <= tolerance.gap) & (CLEAR * gain <= earlier)
    stall = select(now.stale, now.stall.after(point.value, rounding.slack, gain), now.stall)
    stuck = ~search.accepted & (
        search.skipped | (CLEAR * p.length <= xp.sqrt(rounding.gain) / CLEAR)
    )
    unsure = small & ~model.resolved & ~p.leaves_saddle
    stalled = (stuck & ~unsure) | (stall.idle >= _PATIENCE)
    settled = (small & ~p.leaves_saddle) | (stalled & (gain <= tolerance.gap + rounding.gain))
    stage = xp.where(stalled, int(Stage.STALLED), int(Stage.DESCENDING))
    return now._replace(
        point=select(search.accepted, trial, point),
        search=search,
        model=model,
        stale=search.accepted | unsure,
        gain=gain,
        earlier_gain=earlier,
        near=small | (gain <= 2 * tolerance.resolution),
        flatness=model.flatness(slopes, unit),
        stall=stall,
        stage=xp.where(settled & model.resolved, int(Stage.SETTLED), stage).astype(np.int32),
        decrease=now.decrease - xp.where(search.accepted, change, 0),
        passes=now.passes + now.stale * model.products + 1,
    )


def _decided(
    now: Descent,
    active: ActiveSet,
    trial: Point,
    alpha: jax.Array,
    curving: jax.Array,
    slack: jax.Array,
) -> tuple[LinesearchState, jax.Array]:
    """The rule's verdict on a step that used `alpha` of the radius, and the change of the loss."""
    xp, point = namespace(alpha), now.point
    p = trial.x - point.x
    linear = p @ active.gradient
    by_slopes = linear + p @ (trial.gradient - point.gradient) / 2
    predicted = linear + curving / 2
    change = trial.value - point.value
    # The loss may lose more digits than can be seen from outside. That is the likelier fault if
    # the slopes bear the model out.
    borne_out = abs(by_slopes - predicted) < -predicted / 4
    slack = xp.maximum(slack, borne_out * np.finfo(p.dtype).eps ** (2 / 3) * abs(point.value))
    change = xp.where(-predicted <= 2 * slack, measured_change(change, by_slopes, slack), change)

    # At a saddle there is no slope, so the curvature's prediction stands in for one.
    slope = xp.minimum(linear, predicted) / alpha
    search = now.search._replace(alpha=alpha)
    success = (slope < 0) & transition.sufficient_decrease(RULE, search, change, slope)
    longest = xp.where(change <= predicted / 2, np.inf, alpha)
    rule = varying_as(success, RULE._replace(max_alpha=longest))
    search = transition.advance(rule, search, slope, success, (p != 0).any())
    # A step that did not need all of the radius says nothing against it.
    kept = search.skipped | (search.alpha > alpha)
    alpha = xp.where(kept, xp.fmax(search.alpha, now.search.alpha), search.alpha)
    return search._replace(alpha=alpha), change
