"""One trial on a stream: Paquette and Scheinberg's test, along a direction of L-BFGS.

A window of new draws is evaluated at both ends of the step. The difference has far less noise than
either end. It tests the step, gives L-BFGS its pair, and carries the pool to the new point, as in a
recursive gradient estimate.
"""

from typing import NamedTuple

import jax
import numpy as np

from sls_jax._core import transition
from sls_jax._core.backend import cond, namespace, norm, select
from sls_jax._core.result import Status
from sls_jax._fit.approach import RULE
from sls_jax._fit.arbitrary import arbitrary
from sls_jax._fit.moves import Iterate, Move
from sls_jax._fit.newton import measured_change
from sls_jax._fit.quasi_newton import Curvature
from sls_jax._fit.sketch import Sketch
from sls_jax._fit.stream import pooling, window_size
from sls_jax._fit.stream.memory import MARGIN, PATIENCE, Pool, Setting, changed
from sls_jax._fit.stream.retreat import retreated
from sls_jax._fit.stream.windows import swept
from sls_jax._objective.constraints import ActiveSet
from sls_jax._objective.mean_loss import Sample

_NUDGE = 1e-6  # of each parameter. Noise cannot lead off a saddle that every draw shares
_SURPRISE = 30  # times the pool's spread: a window with more has met a tail that the pool missed
_DOMINANT = 0.9  # of a window's noise. A draw with so much is held while steps keep shrinking it
_SHRINKING = 0.8  # Newton's step on an exponential leaves 1/e


class _Trial(NamedTuple):
    """One window of draws at both ends of a step."""

    point: jax.Array  # the far end
    here: Sketch
    there: Sketch
    spread: jax.Array  # of one draw's gradient, here


def tried(
    setting: Setting, now: Iterate, window: jax.Array, budget: jax.Array
) -> tuple[Iterate, Move]:
    """`window` and `budget` count chunks. With no pool, the step is a nudge, and always taken."""
    objective, xp, (x, _, search, memory) = setting.objective, namespace(now.x), now
    first, active = memory.pool.draws == 0, setting.active_set(x, memory.pool.gradient)
    point = cond(
        first,
        lambda: _nudged(setting, x),
        lambda: active.project(x + search.alpha * memory.direction),
    )
    sample = Sample(memory.drawn, memory.drawn + window)
    here, there = swept(setting, sample, x, point)
    trial = _Trial(point, here, there, here.spread())
    surprise = ~memory.held & (norm(trial.spread) > _SURPRISE * norm(memory.pool.spread))
    anew, finite = first | surprise, xp.isfinite(here.value)

    def started() -> tuple[Iterate, Sketch]:
        start, found = select(first & xp.isfinite(there.value), (point, there), (x, here))
        return _anew(setting, now, start, found), found

    def usable() -> tuple[Iterate, jax.Array, jax.Array]:
        after, found = cond(anew, started, lambda: _decided(setting, now, active, trial))
        after = changed(
            after,
            drawn=xp.where(after.memory.held, sample.start, sample.stop),
            doubted=xp.where(xp.isfinite(there.value), memory.doubted, sample.stop),
            tested=0 * memory.tested,
        )
        return _planned(setting, after, found, anew), xp.int32(Status.RUNNING.code), 0 * window

    after, status, extra = cond(
        finite, usable, lambda: retreated(setting, now, sample, budget - 2 * window, final=False)
    )
    size = objective.examples(window)
    pooled = xp.maximum(xp.round(memory.pool.draws).astype(np.int32), size)
    cost = 2 * size + extra * objective.examples(1)
    return after, Move(~anew | ~finite, cost, status, norm(memory.pool.gradient), pooled, size)


def _nudged(setting: Setting, x: jax.Array) -> jax.Array:
    xp, constraints = namespace(x), setting.objective.constraints
    point = x + _NUDGE * xp.where(x == 0, 1, x) * arbitrary(x, 0)
    return point if constraints is None else constraints.project(point)


def _anew(setting: Setting, now: Iterate, x: jax.Array, found: Sketch) -> Iterate:
    """Begin the pool and the model of curvature with this window."""
    noise, options = norm(found.centred()), setting.options
    search = now.search._replace(alpha=namespace(x).ones_like(now.search.alpha))
    return changed(
        Iterate(x, found.value, search, now.memory),
        curvature=Curvature.empty(options.shape, options.pairs, now.x),
        pool=Pool.of(found),
        held=noise.max() > _DOMINANT * norm(noise),
    )


def _decided(
    setting: Setting, now: Iterate, active: ActiveSet, trial: _Trial
) -> tuple[Iterate, Sketch]:
    """Also returns the window at the point where the trial leaves the run."""
    xp, search, memory = namespace(now.x), now.search, now.memory
    point, here, there, spread = trial
    s, y = point - now.x, there.gradient - here.gradient
    slope, curvature = s @ active.gradient, s @ y

    # The window's own slope gives way to the pool's, which has less noise. But a step that changes
    # the loss by more than its spread has left the range of that slope.
    older = ~memory.held * memory.pool.draws / (memory.pool.draws + here.examples)
    offset = older * (s @ (memory.pool.gradient - here.gradient))
    change = there.value - here.value + xp.maximum(offset, -here.value_spread)
    change = measured_change(change, slope + curvature / 2, _round_off(now))
    success = transition.sufficient_decrease(RULE, search, change, slope / search.alpha)
    success &= slope < 0
    rule, usable = RULE._replace(accelerate=~success), memory.direction @ active.gradient < 0
    after = transition.advance(rule, search, slope / search.alpha, success, usable)
    accepted = after.accepted

    # On a parabola the factor is 2. Far above it, the trial has hit a wall such as exp's.
    informative = success | (curvature <= 3 * (change - slope))
    shape = setting.options.shape
    model = memory.curvature.with_pair(shape, informative * s, y, accepted, active.free)

    x, found = select(accepted, (point, there), (now.x, here))
    value, pool = pooling.carried(now, here, spread, found, older)
    pool = pool._replace(draws=xp.minimum(pool.draws, setting.objective.size))
    shrunk = accepted & (norm(pool.spread) < _SHRINKING * norm(spread))
    held = memory.held & xp.where(accepted, shrunk, 2 * search.steps_without_move < PATIENCE)
    window = cond(
        accepted & ~held,
        lambda: window_size.after_step(setting, now, active, s, here, pool.draws),
        lambda: memory.window,
    )
    memory = memory._replace(
        # The noise for which the window grew went with the draw that was held.
        window=xp.where(memory.held & ~held, (memory.window + 1) // 2, window),
        held=held,
        pool=pool,
        curvature=model,
        decrease=memory.decrease - xp.where(accepted, change, 0),
        setbacks=memory.setbacks * ~(shrunk & memory.held),
    )
    return Iterate(x, value, after, memory), found


def _round_off(now: Iterate) -> jax.Array:
    """Of the loss, from the size of the terms that it may be the difference of."""
    pool = now.memory.pool
    return transition.round_off(abs(now.value) + norm(now.x * pool.spread) / pool.draws**0.5)


def _planned(setting: Setting, now: Iterate, found: Sketch, anew: jax.Array) -> Iterate:
    """The next direction, and whether the test is due."""
    xp, shape, (x, value, _, memory) = namespace(now.x), setting.options.shape, now
    pool, constraints = memory.pool, setting.objective.constraints
    active = None if constraints is None else constraints.active_set(x, pool.gradient)
    model = memory.curvature.with_sketch(shape, found, xp.bool_(True), anew, active is None)
    model, direction, (gap, noise) = model.plan(shape, x, value, pool.gradient, active)
    direction = _restrained(setting, x, direction, pool.gradient)
    loudest = xp.fmax(memory.loudest, ~pool.quiet * pool.spread)
    now = changed(now, curvature=model, direction=direction, noise=noise, loudest=loudest)
    allowed = setting.allowed(now)
    # While noise is what limits the gap, more draws are progress.
    stall = memory.stall.after(-memory.decrease, allowed / MARGIN, gap, gap < noise / pool.draws)
    # A model underestimates the gap, and a test that comes early may find a plateau and pass it.
    near = (MARGIN * (gap + noise / pool.draws / 2) <= allowed) & (pool.draws >= memory.least)
    near &= now.search.accepted | now.search.skipped  # a rejection shows that the model is wrong
    overdue = (stall.idle > 0) & (stall.idle % PATIENCE == 0)
    return changed(now, stall=stall, ready=near | overdue)


def _restrained(setting: Setting, x: jax.Array, step: jax.Array, gradient: jax.Array) -> jax.Array:
    """Limit the step in the parameters that set a width.

    Far from the optimum their gradient is noise, and the loss is too large to feel them collapse.
    """
    if setting.options.widths is None:
        return step
    xp, longest = namespace(x), setting.longest(x)
    cut = xp.clip(step, -longest, longest)
    return select(cut @ gradient < 0, cut, step * xp.minimum((longest / abs(step)).min(), 1))
