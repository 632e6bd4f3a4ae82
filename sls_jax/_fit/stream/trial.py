"""One trial on a stream: Paquette and Scheinberg's test, along a direction of L-BFGS.

A window of new draws is evaluated at both ends of the step. The difference has far less noise than
either end. It tests the step, gives L-BFGS its pair, and carries the pool to the new point, as in a
recursive gradient estimate. The window grows when δ asks for a more accurate test.
"""

import jax
import numpy as np

from sls_jax._core import transition
from sls_jax._core.backend import cond, namespace, norm, select
from sls_jax._core.result import Status
from sls_jax._fit.approach import RULE
from sls_jax._fit.arbitrary import arbitrary
from sls_jax._fit.moves import Iterate, Move
from sls_jax._fit.quasi_newton import Curvature
from sls_jax._fit.sketch import Sketch
from sls_jax._fit.stream.memory import MARGIN, PATIENCE, Pool, Setting, changed
from sls_jax._fit.stream.retreat import retreated
from sls_jax._fit.stream.windows import BLOCK, standard_error, swept
from sls_jax._objective.constraints import ActiveSet
from sls_jax._objective.mean_loss import Sample

_NUDGE = 1e-6  # of each parameter. Noise cannot lead off a saddle that every draw shares
_SURPRISE = 30  # times the pool's spread: a window with more has met a tail that the pool missed
_DOMINANT = 0.9  # of a window's noise. A draw with so much is held while steps keep shrinking it
_SHRINKING = 0.8  # Newton's step on an exponential leaves 1/e
_KEPT = 0.25  # the share of the pool's slope that a window must confirm, or it grows
_AMPLE = 8  # standard errors of a fall. The window then need not grow, and at twice that it halves
_FILLING = 4  # windows, at least, to fill the pool that the tolerance needs
_LONG = 64  # windows, at least, in all the draws so far, once a run has outlasted that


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
    before = Pool.of(here)
    surprise = ~memory.held & (norm(before.spread) > _SURPRISE * norm(memory.pool.spread))
    anew, finite = first | surprise, xp.isfinite(here.value)

    def started() -> tuple[Iterate, Sketch]:
        start, found = select(first & xp.isfinite(there.value), (point, there), (x, here))
        return _anew(setting, now, start, found), found

    def usable() -> tuple[Iterate, jax.Array, jax.Array]:
        after, found = cond(
            anew, started, lambda: _decided(setting, now, active, point, here, there)
        )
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
    setting: Setting, now: Iterate, active: ActiveSet, point: jax.Array, here: Sketch, there: Sketch
) -> tuple[Iterate, Sketch]:
    """Also returns the window at the point where the trial leaves the run."""
    xp, (x, value, search, memory), pool = namespace(now.x), now, now.memory.pool
    step, y = point - x, there.gradient - here.gradient
    slope, curvature = step @ active.gradient, step @ y
    # The window's own slope gives way to the pool's, which has less noise. But a step that changes
    # the loss by more than its spread has left the range of that slope.
    offset = step @ (pool.gradient - here.gradient)
    older = ~memory.held * pool.draws / (pool.draws + here.examples)
    change = there.value - here.value + xp.maximum(older * offset, -here.value_spread)
    change = xp.where(abs(change) <= 2 * _round_off(now), slope + curvature / 2, change)
    success = (slope < 0) & transition.sufficient_decrease(
        RULE, search, change, slope / search.alpha
    )
    rule, usable = RULE._replace(accelerate=~success), memory.direction @ active.gradient < 0
    after = transition.advance(rule, search, slope / search.alpha, success, usable)
    accepted = after.accepted
    # On a parabola the factor is 2. Far above it, the trial has hit a wall such as exp's.
    informative = success | (curvature <= 3 * (change - slope))
    model = memory.curvature.with_pair(
        setting.options.shape, informative * step, y, accepted, active.free
    )

    x, found = select(accepted, (point, there), (x, here))
    value, pool = _carried(setting, now, here, found, older)
    shrunk = accepted & (norm(pool.spread) < _SHRINKING * norm(here.spread()))
    held = memory.held & xp.where(accepted, shrunk, 2 * search.steps_without_move < PATIENCE)
    window = cond(
        accepted & ~held,
        lambda: _next_window(setting, now, active, step, here, pool),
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


def _carried(
    setting: Setting, now: Iterate, here: Sketch, there: Sketch, older: jax.Array
) -> tuple[jax.Array, Pool]:
    """The value and the pool at the end of a step, from one window of draws at both ends.

    The window's error at the start is known from the pool, whose share of the draws is `older`.
    As a control variate, it corrects the end as far as a draw's noise is the same at both.
    All entries share one slope. Their own would tilt a direction that no draw feels, and the run
    would slide along it without end.
    """
    xp, pool, end = namespace(now.x), now.memory.pool, Pool.of(there)
    unit = xp.hypot(here.spread(), end.spread)
    before, after = (each.centred() / xp.where(unit > 0, unit, 1)[None] for each in (here, there))
    both, first = xp.sum(before * after, 0), xp.sum(before**2, 0)
    slope = xp.clip(xp.nan_to_num(both.sum() / first.sum()), 0, 1)
    explained = xp.clip(
        xp.nan_to_num(slope * (2 * both - slope * first).sum() / xp.sum(after**2)), 0, 1
    )
    draws = here.examples / xp.maximum(1 - explained * older, np.finfo(older.dtype).eps)
    return there.value + slope * older * (now.value - here.value), end._replace(
        draws=xp.minimum(draws, setting.objective.size),
        gradient=there.gradient + slope * older * (pool.gradient - here.gradient),
    )


def _next_window(
    setting: Setting, now: Iterate, active: ActiveSet, step: jax.Array, here: Sketch, pool: Pool
) -> jax.Array:
    """After an accepted `step`, which leads to the new `pool`."""
    xp, search, memory = namespace(now.x), now.search, now.memory
    fall, error = -step @ active.gradient, standard_error(here, here.centred() @ step)
    delta_squared = transition.delta_squared_for(RULE, search, memory.direction @ active.gradient)
    # Rejections can leave δ² far below a fall that the window shows clearly.
    rough = error > xp.maximum(setting.options.accuracy * delta_squared, fall / _AMPLE)
    unconfirmed = step @ (here.gradient - memory.pool.gradient) > (1 - _KEPT) * fall
    narrower = xp.where(2 * error < fall / _AMPLE, (memory.window + 1) // 2, memory.window)
    return cond(rough | unconfirmed, lambda: _wider(setting, now, pool.draws), lambda: narrower)


def _wider(setting: Setting, now: Iterate, pooled: jax.Array) -> jax.Array:
    """In chunks. A bent valley needs many trials, and growth at each would starve it of them."""
    xp, memory = namespace(now.x), now.memory
    needed = xp.fmax(MARGIN * memory.noise / setting.allowed(now) / 2, memory.least)
    most = xp.maximum(setting.chunks_for(needed / _FILLING), memory.drawn // _LONG)
    most = xp.minimum(most, setting.chunks_for(2 * pooled))
    most = xp.minimum(most, setting.objective.max_chunks // 4)
    wider = xp.minimum(memory.window + memory.window // 2 + 1, most)
    return xp.maximum(xp.where(wider > 4 * BLOCK, wider - wider % BLOCK, wider), memory.window)


def _planned(setting: Setting, now: Iterate, found: Sketch, anew: jax.Array) -> Iterate:
    """The next direction, and whether the test is due."""
    xp, shape, (x, value, _, memory) = namespace(now.x), setting.options.shape, now
    pool, constraints = memory.pool, setting.objective.constraints
    active = None if constraints is None else constraints.active_set(x, pool.gradient)
    model = memory.curvature.with_sketch(shape, found, xp.bool_(True), anew, active is None)
    model, direction, (gap, noise) = model.plan(shape, x, value, pool.gradient, active)
    direction = _restrained(setting, x, direction, pool.gradient)
    now = changed(now, curvature=model, direction=direction, noise=noise)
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
