"""The test that ends a run on a stream. It trusts nothing but n new draws at the iterate.

Let g be their gradient, C its covariance for one draw, and λᵢ the eigenvalues of H⁻¹C/2. Newton's
step from g ends with a gap of about Σλᵢχᵢ²/n. A point passes if all of these hold:

1. n is enough to have seen any event whose chance is above the tolerance.
2. 8(Σλ + max λ/2)/n is within the tolerance. One λ then exceeds it once in 2,000 tests, and several
   more rarely. An entry on a bound, or at zero under L1, counts unless its slope clearly holds it.
3. Newton's step leaves little of g, and the slope has turned a little beyond it.
4. Values agree with gradients.
5. Every draw is finite, and so are those that once were not.

The test goes in rounds. Each adds draws at the same point, until there are as many as 2 demands.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core import transition
from sls_jax._core.backend import cond, namespace, norm, select, while_loop
from sls_jax._core.result import Status
from sls_jax._fit.arbitrary import arbitrary
from sls_jax._fit.moves import Findings, Iterate, Move
from sls_jax._fit.preconditioner import Preconditioner
from sls_jax._fit.quasi_newton import Curvature
from sls_jax._fit.sketch import Sketch
from sls_jax._fit.stream import jumps
from sls_jax._fit.stream.memory import CLEAR, MARGIN, PATIENCE, Pool, Setting, changed
from sls_jax._fit.stream.retreat import retreated
from sls_jax._fit.stream.secants import CALIBRATIONS, Secants, Solution
from sls_jax._fit.stream.windows import swept
from sls_jax._objective.mean_loss import Sample

_SIGHTINGS = 6  # expected, of an event whose chance is `tol`. It is then missed once in 400 tests
_DRAWS = 2**12, 2**24  # the least and the most that this may ask for
_SECANT_DRAWS, _SECANT_SHARE = 512, 64  # secants have so many draws, or one in so many of the n
_NOISES = 32  # vectors, which give a trace to within a quarter
_WIDE = 4  # times the secants' draws, for what is measured only once
_GROWTH = 1.25  # of the draws over those that seem needed, so that one round is usually enough
_SPAN = 4  # tolerances. A secant's far end then lies at twice the gap that is tolerated
_FIXED_SWEEPS = 2 + 4 * CALIBRATIONS + 5 * _WIDE  # of the secants' draws, besides the two solves
_LEAST_SWEEPS = _FIXED_SWEEPS + 16


class _Sizes(NamedTuple):
    """Of a round, in chunks."""

    new: jax.Array
    secants: jax.Array
    values: jax.Array
    reserved: jax.Array  # for all but the solves


def is_due(setting: Setting, now: Iterate, room: jax.Array) -> jax.Array:
    def affordable() -> jax.Array:
        sizes = _sizes(setting, now)
        return room - sizes.reserved >= (_LEAST_SWEEPS - _FIXED_SWEEPS) * sizes.secants

    return cond(now.memory.ready, affordable, lambda: now.memory.ready)


def _least_draws(setting: Setting) -> jax.Array:
    return namespace(setting.tol).clip(_SIGHTINGS / setting.tol, *_DRAWS)


def _sizes(setting: Setting, now: Iterate) -> _Sizes:
    xp, memory, least = namespace(now.x), now.memory, _least_draws(setting)
    guess = xp.where(memory.tested > 0, 0, _GROWTH * MARGIN * memory.noise / setting.allowed(now))
    draws = xp.fmin(xp.fmax(guess, memory.wanted), 8 * memory.pool.draws)
    draws = xp.maximum(xp.maximum(draws, least), _GROWTH * memory.tested)
    new = setting.chunks_for(draws - memory.tested)
    secants = setting.chunks_for(xp.maximum(draws / _SECANT_SHARE, _SECANT_DRAWS))
    secants = xp.minimum(secants, xp.maximum(new // _WIDE, 1))
    values = setting.chunks_for(least / _SIGHTINGS)
    return _Sizes(new, secants, values, memory.doubted + new + _FIXED_SWEEPS * secants + 3 * values)


def tested(setting: Setting, now: Iterate, room: jax.Array) -> tuple[Iterate, Move]:
    """One round, in at most `room` chunks."""
    xp, memory, sizes = namespace(now.x), now.memory, _sizes(setting, now)
    doubted = Sample(0 * memory.doubted, memory.doubted)
    cleared = cond(
        memory.doubted > 0,
        lambda: xp.isfinite(swept(setting, doubted, now.x)[0].value),
        lambda: xp.bool_(True),
    )
    sample = Sample(memory.drawn, memory.drawn + sizes.new)
    (found,), spent = swept(setting, sample, now.x), memory.doubted + sizes.new
    now = changed(now, drawn=sample.stop, held=xp.bool_(False))
    after, status, cost = cond(
        cleared & xp.isfinite(found.value),
        lambda: _judged(setting, _pooled(setting, now, found), found, sizes, room - spent),
        lambda: retreated(setting, now, select(cleared, sample, doubted), room - spent, final=True),
    )
    size, cost = (
        setting.objective.examples(sizes.new),
        setting.objective.examples(1) * (spent + cost),
    )
    return after, Move(xp.bool_(False), cost, status, norm(found.gradient), size, size)


def _pooled(setting: Setting, now: Iterate, found: Sketch) -> Iterate:
    """The pool becomes the draws of the test's rounds, and no others."""
    xp, old, new = namespace(now.x), now.memory.pool, Pool.of(found)
    draws = now.memory.tested + new.draws
    share = new.draws / draws

    def mixed(before: jax.Array, after: jax.Array) -> jax.Array:
        return xp.hypot((1 - share) ** 0.5 * before, share**0.5 * after)

    both = Pool(
        draws,
        old.gradient + share * (new.gradient - old.gradient),
        mixed(old.spread, new.spread),
        mixed(old.value_spread, new.value_spread),
    )
    value = now.value + share * (found.value - now.value)
    value, pool = select(now.memory.tested > 0, (value, both), (found.value, new))
    # Windows must be wide enough to see the noise that these draws saw.
    missed = (new.spread > CLEAR * old.spread + transition.round_off(new.gradient)).any()
    window = xp.maximum(now.memory.window, missed * setting.chunks_for(new.draws / 2))
    return changed(now._replace(value=value), pool=pool, tested=draws, window=window)


def _judged(
    setting: Setting, now: Iterate, found: Sketch, sizes: _Sizes, room: jax.Array
) -> tuple[Iterate, jax.Array, jax.Array]:
    """Also returns a status, and the chunks that were evaluated."""
    xp, (x, value, _, memory), pool = namespace(now.x), now, now.memory.pool
    first, shape = memory.drawn - sizes.new, setting.options.shape
    wide = Sample(first, first + _WIDE * sizes.secants)
    now = changed(now, decrease=_decrease(setting, now, wide))
    real = xp.arange(len(x)) < sum(setting.objective.layout.sizes)
    face, doubt = setting.face(x, pool.gradient), CLEAR * pool.spread / pool.draws**0.5
    free = real & face.free
    unsure = real & (setting.face(x, pool.gradient - doubt).free | face.free)
    unsure |= real & setting.face(x, pool.gradient + doubt).free

    # The gap that comes of rounding x is tolerated in any case.
    secants = Secants(setting, x, Sample(first, first + sizes.secants), 0 * value)
    rounding = 2 * np.finfo(x.dtype).eps * x * arbitrary(x, 0)
    coarse = xp.nan_to_num(rounding @ secants.product(rounding, 1 + 0 * value)[0], posinf=0)
    allowed = xp.maximum(setting.allowed(now), coarse)

    # The model's units may date from a point with far larger gradients. It is then blind to these
    # entries, so one whose slope stands clear of its noise gets today's unit too.
    steep = free & (abs(face.gradient) > doubt)
    units = xp.where(steep, xp.hypot(pool.spread, face.gradient), np.inf)
    weight = allowed * xp.where(pool.spread > abs(face.gradient), pool.draws, 1) / (CLEAR * len(x))

    def inverse(among: jax.Array) -> Callable[[jax.Array], jax.Array]:
        solve = memory.curvature.preconditioning(shape, among).solve
        return lambda r: among * (solve(among * r) + weight * (r / units) / units)

    model, anywhere = inverse(unsure), memory.curvature.preconditioning(shape, real)
    w = real * anywhere.units * arbitrary(x, 1)
    # ξ has the covariance C. Where there is no noise, the solve only looks for a saddle.
    noiseless = (pool.spread <= transition.round_off(pool.gradient)).all()
    rows = found.weight * found.centred()
    xi = unsure * xp.where(noiseless, w, _noise(rows, model, first))
    span = _SPAN * xp.maximum(allowed, np.finfo(x.dtype).eps ** (2 / 3) * pool.value_spread)
    secants, sweeps = secants._replace(span=span).calibrated(model(xi), xi @ model(xi))
    spare = (room - 3 * sizes.values) // sizes.secants - _FIXED_SWEEPS
    noise = secants.solved(xi, unsure, model, spare // 2)
    total, largest = _eigenvalues(noise, rows, unsure.sum().astype(x.dtype))
    share = found.examples / pool.draws
    measured = (1 - share) * memory.measured + share * xp.where(noiseless, 0, total + largest / 2)
    now = changed(now, measured=xp.where(xp.isfinite(measured), measured, memory.measured))
    allowed = xp.maximum(setting.allowed(now), coarse)
    needed = MARGIN * measured / allowed

    newton = secants.solved(-face.gradient, free, inverse(free), spare - noise.sweeps)
    step, y, gap = _stepped(setting, now, newton, wide, model, unsure, allowed)
    cost = (sweeps + noise.sweeps + newton.sweeps + 2 + 5 * _WIDE) * sizes.secants
    passes = (needed <= pool.draws) & (4 * gap <= allowed)
    goes_on = xp.isfinite(needed) & (needed > pool.draws)
    goes_on &= gap <= xp.maximum(allowed, MARGIN * measured / pool.draws)

    # A bias of the gradient that costs an eighth of the tolerance changes the value by this much.
    accuracy = span / len(x) ** 0.5
    p = real * anywhere.solve(w)
    if setting.objective.constraints is not None:
        p *= setting.objective.constraints.lower < setting.objective.constraints.upper
    long, sweeps = secants._replace(span=16 * span).calibrated(p * (passes | ~goes_on), abs(p @ w))
    s, cost = long.length(p, abs(p @ w)) * p, cost + sweeps * sizes.secants
    values = Sample(memory.drawn, memory.drawn + sizes.values)
    most = xp.minimum(room - cost, 3 * sizes.values + 6 * setting.chunks_for(pool.draws))
    check = jumps.compared(secants, s, values, accuracy, most * (passes | ~goes_on))

    passes &= check.agree
    felt = memory.curvature.preconditioner.felt
    inert = passes & free & check.inert & (pool.spread == 0) & (pool.gradient == 0)
    too_coarse = passes & (setting.tol * abs(value) < coarse) & (64 * coarse < abs(value))
    too_coarse &= coarse > setting.allowed(now)
    findings = Findings(
        too_coarse & (abs(x * w) >= abs(x * w).max() / 2), inert & felt, inert & ~felt
    )
    status = Status.first(
        (Status.DISCONTINUOUS, check.differ),
        (Status.NO_EFFECT, findings.flat.any() | (inert == real).all()),
        (Status.PRECISION, too_coarse),
        (Status.CONVERGED, passes),
        (Status.STALLED, ~goes_on & (memory.idle >= 3 * PATIENCE)),
    )
    now = changed(
        now,
        drawn=check.sample.start,
        findings=findings,
        ready=goes_on,
        wanted=xp.where(goes_on, _GROWTH * needed, pool.draws),
        least=xp.where(goes_on, needed / 4, _GROWTH * pool.draws),
    )

    def moved() -> Iterate:
        after = now._replace(x=face.project(x + step), value=value + step @ (face.gradient + y / 2))
        return changed(after, pool=pool._replace(gradient=pool.gradient + y), tested=0 * value)

    def corrected() -> Iterate:
        """The trials go on from Newton's step, with what the test has learned."""
        curvature = cond(
            steep.any(), lambda: _in_new_units(setting, now, found), lambda: memory.curvature
        )
        direction = xp.nan_to_num(
            xp.where(noiseless & ~xp.isfinite(noise.energy), noise.u, newton.u)
        )
        return changed(
            now._replace(search=now.search._replace(alpha=xp.ones_like(now.search.alpha))),
            curvature=curvature.with_pair(shape, step, y, xp.bool_(False), face.free),
            direction=direction * xp.where(direction @ face.gradient > 0, -1, 1).astype(x.dtype),
        )

    return (
        cond(passes, moved, lambda: cond(goes_on, lambda: now, corrected)),
        status,
        cost + check.cost,
    )


def _decrease(setting: Setting, now: Iterate, sample: Sample) -> jax.Array:
    """The trials' own sum counts lucky windows and not unlucky ones."""
    xp, memory = namespace(now.x), now.memory
    here, origin = swept(setting, sample, now.x, memory.origin)
    offset = (memory.origin - now.x) @ (memory.pool.gradient - here.gradient)
    decrease = origin.value - here.value + offset
    return xp.where(xp.isfinite(decrease), decrease, memory.decrease)


def _noise(rows: jax.Array, model: Callable[[jax.Array], jax.Array], seed: jax.Array) -> jax.Array:
    """A vector ξ with the covariance C, scaled so that ξᵀM⁻¹ξ has its mean, tr(M⁻¹C).

    The estimate ξᵀH⁻¹ξ of tr(H⁻¹C) then varies only as far as M is unlike H.
    """
    xp = namespace(rows)

    def drawn(carry: Any) -> Any:
        xi = xp.sign(arbitrary(rows[:, 0], seed + carry[0])) @ rows
        return carry[0] + 1, carry[1] + xi @ model(xi), xi

    first = xp.int32(0), 0 * rows[0, 0], 0 * rows[0]
    _, total, xi = while_loop(lambda carry: carry[0] < _NOISES, drawn, first)
    return xp.nan_to_num(xi * (total / _NOISES / (xi @ model(xi))) ** 0.5)


def _eigenvalues(noise: Solution, rows: jax.Array, count: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The sum of the λs by Hutchinson's estimator, and the largest by a Rayleigh quotient."""
    xp = namespace(rows)
    largest = xp.nan_to_num(norm(rows @ noise.u) ** 2 / noise.energy) / 2
    total = xp.clip(noise.energy / 2, largest, count * largest)
    return xp.where(xp.isfinite(noise.energy), total, np.inf), largest


def _stepped(
    setting: Setting,
    now: Iterate,
    newton: Solution,
    sample: Sample,
    model: Callable[[jax.Array], jax.Array],
    unsure: jax.Array,
    allowed: jax.Array,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The step to take, the change of the gradient over it, and the gap that it leaves."""
    xp, x, gradient = namespace(now.x), now.x, now.memory.pool.gradient
    face, gap = setting.face(x, gradient), newton.energy / 2
    point = face.project(x + xp.nan_to_num(newton.u))
    reach = xp.clip(xp.nan_to_num((allowed / gap) ** 0.5), 2, 1e6)
    far = face.project(x + reach * xp.nan_to_num(newton.u))
    (here, there), (beyond,) = swept(setting, sample, x, point), swept(setting, sample, far)
    y = there.gradient - here.gradient + 0 * there.value
    end = setting.face(point, gradient + y)
    left = gap * (end.gradient @ model(end.gradient)) / (face.gradient @ model(face.gradient))
    better = (left < gap) & ~((end.gradient != 0) & ~unsure).any() & (gap <= 4 * allowed)
    falling = setting.face(far, gradient + beyond.gradient - here.gradient).gradient @ (far - x) < 0
    falling &= (far != point).any() & (2 * gap * reach > allowed / 64)
    gap = xp.where(falling, xp.maximum(gap, allowed), xp.where(better, left, gap))
    return better * (point - x), xp.where(better, y, 0), gap


def _in_new_units(setting: Setting, now: Iterate, found: Sketch) -> Curvature:
    yes, shape = namespace(now.x).bool_(True), setting.options.shape
    curvature = now.memory.curvature._replace(preconditioner=Preconditioner.empty(shape, 0 * now.x))
    return curvature.with_sketch(shape, found, yes, yes, True)
