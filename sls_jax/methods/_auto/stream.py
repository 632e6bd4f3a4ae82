"""How the default method samples a stream: every trial has new draws, and every draw counts.

A trial evaluates a window of draws at both of its ends. The difference between the ends has far
less noise than either. It tests the step, gives L-BFGS its pair, and carries the pool to the new
point. The window grows when δ asks for a more accurate test.
"""

import jax
import numpy as np

from sls_jax._core import transition
from sls_jax._core.backend import cond, namespace, norm, select
from sls_jax._core.result import Status
from sls_jax._fit.arbitrary import arbitrary
from sls_jax._fit.moves import Iterate, Move
from sls_jax._fit.quasi_newton import Curvature
from sls_jax._fit.sketch import Sketch
from sls_jax._objective.mean_loss import Sample
from sls_jax._stopping import sampled
from sls_jax.methods._auto import pool, stream_checks
from sls_jax.methods._auto.direction import PATIENCE
from sls_jax.methods._auto.pool import changed
from sls_jax.methods._auto.sampling import Estimate
from sls_jax.methods._auto.setting import Setting
from sls_jax.methods._auto.trial import KEPT, RULE, tried

_NUDGE = 1e-6  # of each parameter. Noise cannot lead off a saddle that every draw shares
_SURPRISE = 30  # times the pool's spread: a window with more has met a tail that the pool missed
_DOMINANT = 0.9  # of a window's noise. A draw with so much is held while steps keep shrinking it
_FILLING = 10  # windows, at least, to fill the pool that the tolerance needs
_LONG = 64  # windows, at least, in all the draws so far, once a run has outlasted that
_SHRINKING = 0.8  # Newton's step on an exponential leaves 1/e


def move(setting: Setting, now: Iterate, room: jax.Array) -> tuple[Iterate, Move]:
    room //= setting.objective.examples(1)
    window = namespace(now.x).minimum(now.memory.sampling.wanted, room // 2)

    def trying() -> tuple[Iterate, Move]:
        over = now, Move.over_budget(now)
        return cond(window > 0, lambda: on_window(setting, now, window), lambda: over)

    after, made = stream_checks.if_due(setting, now, room, trying)
    hopeless = after.search.skipped & (after.search.steps_without_move >= PATIENCE**2)
    status = namespace(now.x).where(hopeless, Status.NOT_FINITE.code, made.status)
    return after, made._replace(status=status)


def on_window(setting: Setting, now: Iterate, window: jax.Array) -> tuple[Iterate, Move]:
    """Before any draw is known, the step is a nudge, which is always taken."""
    objective, xp, (x, _, search, memory) = setting.objective, namespace(now.x), now
    known, face = memory.sampling.estimate, setting.face(now)
    first, direction = known.examples == 0, memory.course.direction(search.alpha)
    point = x + search.alpha * direction
    point = point if face is None else face.project(point)
    nudged = x + _NUDGE * xp.where(x == 0, 1, x) * arbitrary(x, 0)
    nudged = nudged if objective.constraints is None else objective.constraints.project(nudged)
    point = select(first, nudged, point)
    sample = Sample(memory.sampling.chunks, memory.sampling.chunks + window)
    here, there = setting.swept(x, sample), setting.swept(point, sample)

    def started() -> tuple[Iterate, Sketch]:
        nudge = first & xp.isfinite(there.value)
        found = select(nudge, there, here)
        return _anew(setting, now, xp.where(nudge & (there.spread() != 0), point, x), found), found

    def usable() -> Iterate:
        after, found = cond(
            anew, started, lambda: _tried(setting, now, direction, point, here, there)
        )
        return _planned(setting, after, found, anew)

    surprise = ~memory.drawing.held & (norm(here.spread()) > _SURPRISE * norm(known.spread))
    anew, finite = first | surprise, xp.isfinite(here.value)
    after = cond(finite, usable, lambda: pool.skipped(now))
    after = changed(after, chunks=xp.where(after.memory.drawing.held, sample.start, sample.stop))
    size, status = objective.examples(window), xp.int32(Status.RUNNING.code)
    sizes = xp.maximum(xp.round(known.examples).astype(np.int32), size), size
    return after, Move(~anew | ~finite, 2 * size, status, norm(known.gradient), *sizes)


def _anew(setting: Setting, now: Iterate, x: jax.Array, found: Sketch) -> Iterate:
    """Begin the pool and the model of curvature with this window."""
    course, noise = now.memory.course, norm(found.centred())
    curvature = Curvature.empty(setting.shape, len(course.curvature.pairs.steps), now.x)
    search = now.search._replace(alpha=namespace(x).ones_like(now.search.alpha))
    return changed(
        Iterate(x, found.value, search, now.memory),
        course=course._replace(curvature=curvature),
        estimate=Estimate.of(found),
        held=noise.max() > _DOMINANT * norm(noise),
    )


def _tried(
    setting: Setting,
    now: Iterate,
    direction: jax.Array,
    point: jax.Array,
    here: Sketch,
    there: Sketch,
) -> tuple[Iterate, Sketch]:
    """Also returns the window at the point where the trial leaves the run."""
    objective, xp, (x, value, search, memory) = setting.objective, namespace(now.x), now
    (_, window, _, known), held, face = memory.sampling, memory.drawing.held, setting.face(now)
    # The window's own slope at x gives way to the pool's, which has less noise.
    step, offset = point - x, known.gradient - here.gradient
    older = ~held * known.examples / (known.examples + here.examples)
    # A step that changes the loss by more than its spread has left the range of that slope.
    excused = xp.maximum(older * (step @ offset), -here.value_spread)
    change = there.value - here.value + excused
    end = there._replace(value=value + change, gradient=there.gradient + offset)
    after, outcome = tried(setting, now, direction, point, end, None)
    accepted = after.search.accepted
    found = select(accepted, there, here)
    value, estimate = pool.carried(now, here, found, older)
    estimate = estimate._replace(examples=xp.minimum(estimate.examples, objective.size))

    shrunk = norm(there.spread()) < _SHRINKING * norm(here.spread())
    held &= xp.where(accepted, shrunk, search.steps_without_move < PATIENCE)
    gradient = known.gradient if face is None else face.gradient
    by_delta = setting.accuracy * transition.delta_squared_for(RULE, search, direction @ gradient)
    rough = outcome.informative & (sampled.standard_error(here, here.centred() @ step) > by_delta)
    disagrees = step @ offset < (1 - KEPT) * (step @ gradient)
    most = _widest(setting, now, estimate.examples)
    wider = xp.maximum(xp.minimum(window + window // 4 + 1, most), window)
    window = xp.where((rough | disagrees) & accepted & ~held, wider, window)
    # The noise for which the window grew went with the draw that was held.
    window = xp.where(memory.drawing.held & ~held, (memory.sampling.wanted + 1) // 2, window)
    return changed(after._replace(value=value), estimate=estimate, wanted=window, held=held), found


def _widest(setting: Setting, now: Iterate, pooled: jax.Array) -> jax.Array:
    """In chunks. A bent valley needs many trials, and growth at each would starve it of them."""
    xp, drawing = namespace(now.x), now.memory.drawing
    needed = xp.fmax(sampled.MARGIN * drawing.error / setting.tolerance(now).gap / 2, drawing.least)
    most = xp.maximum(setting.chunks_for(needed / _FILLING), now.memory.sampling.chunks // _LONG)
    most = xp.minimum(most, setting.chunks_for(2 * pooled))
    return xp.minimum(most, setting.objective.max_chunks // 4)


def _restrained(setting: Setting, x: jax.Array, step: jax.Array, gradient: jax.Array) -> jax.Array:
    """Limit the step in the parameters that set a width.

    Far from the optimum their gradient is noise, and the loss is too large to feel them collapse.
    """
    if setting.widths is None:
        return step
    xp, longest = namespace(x), setting.longest(x)
    cut = xp.clip(step, -longest, longest)
    return select(cut @ gradient < 0, cut, step * xp.minimum((longest / abs(step)).min(), 1))


def _planned(setting: Setting, now: Iterate, found: Sketch, anew: jax.Array) -> Iterate:
    """The next cheap direction, and whether the point is to be checked or examined."""
    xp, shape, (x, value, _, memory) = namespace(now.x), setting.shape, now
    known, course, face = memory.sampling.estimate, memory.course, setting.face(now)
    curvature = course.curvature.with_sketch(shape, found, xp.bool_(True), anew, face is None)
    curvature, cheap, (remaining, error) = curvature.plan(shape, x, value, known.gradient, face)
    now, cheap = changed(now, error=error), _restrained(setting, x, cheap, known.gradient)
    allowed, noise = setting.tolerance(now).gap, error / known.examples
    trials = course.trials.after(value, 0 * value, remaining, remaining < noise)

    exact = known.noiseless
    settled = (exact & (sampled.MARGIN * remaining <= allowed)) | (trials.idle >= 2 * PATIENCE)
    wait = xp.where(settled, 0, course.wait - exact)
    course = course._replace(curvature=curvature, cheap=cheap, trials=trials, wait=wait)
    # The check doubles the pool, which halves the noise.
    ready = ~exact & (sampled.MARGIN * (noise / 2 + remaining) <= allowed)
    return changed(now, course=course, ready=ready)
