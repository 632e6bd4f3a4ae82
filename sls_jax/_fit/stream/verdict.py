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

from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core import transition
from sls_jax._core.backend import cond, namespace, norm, select, while_loop
from sls_jax._core.result import Status
from sls_jax._fit.arbitrary import arbitrary
from sls_jax._fit.conjugate_gradients import Linear
from sls_jax._fit.moves import Findings, Iterate, Move
from sls_jax._fit.preconditioner import Preconditioner
from sls_jax._fit.sketch import Sketch
from sls_jax._fit.stream import jumps
from sls_jax._fit.stream.memory import CLEAR, MARGIN, PATIENCE, Pool, Setting, changed
from sls_jax._fit.stream.retreat import retreated
from sls_jax._fit.stream.secants import CALIBRATIONS, Secants, Solution
from sls_jax._fit.stream.windows import swept
from sls_jax._objective.mean_loss import Sample

_SIGHTINGS = 6  # expected, of an event whose chance is `tol`. It is then missed once in 400 tests
_DRAWS = 2**12, 2**24  # the least and the most that this may ask for
_SECANT_DRAWS, _SECANT_SHARE = 512, 128  # secants begin with so many, or one in so many of the n
_WIDE = 4  # times the secants' draws, for what is measured only once
_NOISES = 32  # vectors, which give a trace to within a quarter
_GROWTH = 1.25  # of the draws over those that seem needed, so that one round is usually enough
_SPAN = 16  # tolerances. Each end of a secant then lies at twice the gap that is tolerated
_SWEEPS = 2 + 4 * CALIBRATIONS + 5 * _WIDE  # of the secants' draws at most, besides the solves
_SOLVES = 16  # sweeps, at least


class _Sizes(NamedTuple):
    """Of a round, in chunks."""

    new: jax.Array
    secants: jax.Array
    values: jax.Array

    @classmethod
    def of(cls, setting: Setting, now: Iterate) -> "_Sizes":
        xp, memory = namespace(now.x), now.memory
        least = xp.clip(_SIGHTINGS / setting.tol, *_DRAWS)
        guess = xp.where(memory.tested > 0, 0, MARGIN * memory.noise / setting.allowed(now))
        draws = xp.fmin(xp.fmax(_GROWTH * guess, memory.wanted), MARGIN * memory.pool.draws)
        draws = xp.maximum(xp.maximum(draws, least), _GROWTH * memory.tested)
        new = setting.chunks_for(draws - memory.tested)
        secants = setting.chunks_for(xp.maximum(draws / _SECANT_SHARE, _SECANT_DRAWS))
        secants = xp.clip(new // _WIDE, 1, secants)
        return cls(xp.maximum(new, _WIDE), secants, setting.chunks_for(least / _SIGHTINGS))


def is_due(setting: Setting, now: Iterate, budget: jax.Array) -> jax.Array:
    def affordable() -> jax.Array:
        new, secants, values = _Sizes.of(setting, now)
        return (budget - now.memory.doubted - new - 3 * values) // secants >= _SWEEPS + _SOLVES

    return cond(now.memory.ready, affordable, lambda: now.memory.ready)


def tested(setting: Setting, now: Iterate, budget: jax.Array) -> tuple[Iterate, Move]:
    """One round, in at most `budget` chunks."""
    xp, memory, sizes = namespace(now.x), now.memory, _Sizes.of(setting, now)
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
        lambda: _judged(setting, _pooled(setting, now, found), found, sizes, budget - spent),
        lambda: retreated(
            setting, now, select(cleared, sample, doubted), budget - spent, final=True
        ),
    )
    size = setting.objective.examples(sizes.new)
    cost = setting.objective.examples(1) * (spent + cost)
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
    missed = (new.spread > CLEAR * old.spread).any() & ~new.noiseless
    window = xp.maximum(now.memory.window, missed * setting.chunks_for(new.draws / 2))
    return changed(now._replace(value=value), pool=pool, tested=draws, window=window)


def _judged(
    setting: Setting, now: Iterate, found: Sketch, sizes: _Sizes, budget: jax.Array
) -> tuple[Iterate, jax.Array, jax.Array]:
    """Also returns a status, and the chunks that were evaluated."""
    xp, (x, value, _, memory), pool = namespace(now.x), now, now.memory.pool
    first, active = memory.drawn - sizes.new, setting.active_set(x, pool.gradient)
    secants = Secants(setting, x, Sample(first, first + sizes.secants), 0 * value)
    now = changed(now, decrease=_decrease(now, secants))
    # The gap that comes of rounding x is tolerated in any case.
    rounding = 2 * np.finfo(x.dtype).eps * x * arbitrary(x, 0)
    bend = secants.product(rounding, 1 + 0 * value)[0]
    coarse = xp.nan_to_num(rounding @ bend, posinf=0)
    allowed = xp.maximum(setting.allowed(now), coarse)
    resolved = np.finfo(x.dtype).eps ** (2 / 3) * pool.value_spread + transition.FLOOR
    span = _SPAN * xp.maximum(allowed, resolved)
    unsure = active.free | setting.active_set(x, pool.gradient - pool.doubt).free
    unsure |= setting.active_set(x, pool.gradient + pool.doubt).free
    diagonal = xp.fmin(_today(setting, now, allowed), abs(rounding / bend))
    model = _inverse(setting, now, unsure, diagonal)

    # The gap that noise leaves.
    budget -= 3 * sizes.values
    widest = xp.minimum(sizes.new // _WIDE, budget // (_SWEEPS + _SOLVES))
    xi = unsure * _noise(setting, now, found, model)
    secants = secants._replace(span=span).widened(xp.where(pool.noiseless, 1, sizes.secants))
    secants, cost = secants.calibrated(model(xi), xi @ model(xi), widest)
    spare = budget - _SWEEPS * xp.maximum(secants.chunks, sizes.secants)
    noise = secants.solved(xi, unsure, model, spare // 2)
    share = found.examples / pool.draws
    measured = (1 - share) * memory.measured + share * _bound(noise, pool, found, unsure)
    now = changed(now, measured=xp.where(xp.isfinite(measured), measured, memory.measured))
    allowed = xp.maximum(setting.allowed(now), coarse)
    needed = MARGIN * measured / allowed

    # The gap that Newton's step leaves.
    inverse = _inverse(setting, now, active.free, diagonal)
    newton = secants.solved(-active.gradient, active.free, inverse, spare - noise.cost)
    step, y, better, gap = _stepped(now, secants, newton, model, unsure, allowed)
    cost += noise.cost + newton.cost + (2 + 2 * _WIDE) * sizes.secants + 3 * _WIDE * secants.chunks
    passes = (needed <= pool.draws) & (4 * gap <= allowed)
    goes_on = xp.isfinite(needed) & (needed > pool.draws) & (gap <= allowed * needed / pool.draws)
    stuck = ~passes & ~goes_on & (memory.idle >= PATIENCE)

    # Values against gradients, and what the draws show about particular entries.
    secants = secants._replace(span=span).widened(sizes.secants)
    check = _values(now, secants, sizes.values, budget + 3 * sizes.values - cost, passes | stuck)
    passes &= check.agree
    # A loss that is no larger than its rounding has a minimum of zero.
    blurred = passes & (setting.tol * abs(value) < coarse) & (coarse < abs(value))
    blurred &= coarse > setting.allowed(now)
    findings = _findings(setting, now, blurred, passes & check.inert)
    pointless = findings.unused.any() & (findings.unused == setting.movable(x)).all()
    status = Status.first(
        (Status.DISCONTINUOUS, check.differ),
        (Status.NO_EFFECT, findings.flat.any() | pointless),
        (Status.PRECISION, blurred),
        (Status.CONVERGED, passes),
        (Status.STALLED, stuck & (memory.idle >= 3 * PATIENCE)),
    )
    now = changed(
        now,
        drawn=check.sample.start,
        findings=findings,
        ready=goes_on,
        wanted=_GROWTH * xp.where(goes_on, needed, pool.draws),
        least=xp.where(goes_on, needed / 4, _GROWTH * pool.draws),
    )

    def moved() -> Iterate:
        spread = xp.hypot(pool.value_spread, found.weight * norm(found.centred() @ step))
        after = now._replace(
            x=active.project(x + step), value=value + step @ (active.gradient + y / 2)
        )
        after = changed(after, pool=pool._replace(gradient=pool.gradient + y, value_spread=spread))
        return changed(select(better, after, now), tested=0 * value)

    def corrected() -> Iterate:
        return _corrected(setting, now, found, select(noise.negative, noise.u, newton.u), step, y)

    after = cond(passes, moved, lambda: cond(goes_on, lambda: now, corrected))
    return after, status, cost + check.cost


def _decrease(now: Iterate, secants: Secants) -> jax.Array:
    """Since the start. The trials' own sum counts lucky windows and not unlucky ones."""
    memory, sample = now.memory, secants.widened(_WIDE * secants.chunks).sample
    here, origin = swept(secants.setting, sample, now.x, memory.origin)
    offset = (memory.origin - now.x) @ (memory.pool.gradient - here.gradient)
    decrease = origin.value - here.value + offset
    return select(namespace(offset).isfinite(decrease), decrease, memory.decrease)


def _today(setting: Setting, now: Iterate, allowed: jax.Array) -> jax.Array:
    """A guess at the diagonal of H⁻¹, for the entries whose slope stands clear of its noise.

    The model's units may date from a point with far larger gradients. It is then blind to these.
    """
    xp, pool = namespace(now.x), now.memory.pool
    slope = abs(setting.active_set(now.x, pool.gradient).gradient)
    units = xp.where(slope > pool.doubt, xp.hypot(pool.spread, slope), np.inf)
    weight = allowed * xp.where(pool.spread > slope, pool.draws, 1) / (CLEAR * len(slope))
    return xp.nan_to_num(weight / units / units, posinf=0)


def _inverse(setting: Setting, now: Iterate, free: jax.Array, diagonal: jax.Array) -> Linear:
    """M⁻¹, the model of H⁻¹ among the `free` entries."""
    solve = now.memory.curvature.preconditioning(setting.options.shape, free).solve
    return lambda r: free * (solve(free * r) + diagonal * r)


def _units(setting: Setting, now: Iterate) -> jax.Array:
    """A gradient of arbitrary signs, in which the model gives every entry the same weight."""
    inner = now.memory.curvature.preconditioner
    return setting.movable(now.x) * inner.unit * inner.diagonal**0.5 * arbitrary(now.x, 1)


def _noise(setting: Setting, now: Iterate, found: Sketch, model: Linear) -> jax.Array:
    """A vector ξ with the covariance C, scaled so that ξᵀM⁻¹ξ has its mean, tr(M⁻¹C).

    Hutchinson's estimate ξᵀH⁻¹ξ of tr(H⁻¹C) then varies only as far as M is unlike H. If there is
    no noise, any vector will do to look for a saddle.
    """
    xp, rows = namespace(now.x), found.weight * found.centred()

    def drawn(carry: Any) -> Any:
        xi = xp.sign(arbitrary(rows[:, 0], now.memory.drawn + carry[0])) @ rows
        return carry[0] + 1, carry[1] + xi @ model(xi), xi

    first = xp.int32(0), 0 * found.value, 0 * now.x
    _, total, xi = while_loop(lambda carry: carry[0] < _NOISES, drawn, first)
    xi = xp.nan_to_num(xi * (total / _NOISES / (xi @ model(xi))) ** 0.5)
    return xp.where(now.memory.pool.noiseless, _units(setting, now), xi)


def _bound(noise: Solution, pool: Pool, found: Sketch, unsure: jax.Array) -> jax.Array:
    """Σλ + max λ/2. The largest is a Rayleigh quotient, after one step of the power method."""
    xp = namespace(unsure)
    largest = (
        xp.nan_to_num((found.weight * norm(found.centred() @ noise.u)) ** 2 / noise.energy) / 2
    )
    total = xp.clip(noise.energy / 2, largest, unsure.sum(dtype=largest.dtype) * largest)
    failed = noise.negative | ~(xp.isfinite(noise.energy) | pool.noiseless)
    return xp.where(failed, np.inf, xp.where(pool.noiseless, 0, total + largest / 2))


def _stepped(
    now: Iterate,
    secants: Secants,
    newton: Solution,
    model: Linear,
    unsure: jax.Array,
    allowed: jax.Array,
) -> tuple[jax.Array, ...]:
    """The step, the change of the gradient over it, whether to take it, and the gap then left."""
    xp, x, gradient, setting = namespace(now.x), now.x, now.memory.pool.gradient, secants.setting
    active, gap, u = setting.active_set(x, gradient), newton.energy / 2, xp.nan_to_num(newton.u)
    reach = xp.clip(xp.nan_to_num((allowed / gap) ** 0.5), 2, 1e6)
    point, far = active.project(x + u), active.project(x + reach * u)
    sample = secants.widened(_WIDE * secants.chunks).sample
    (here, there), (beyond,) = swept(setting, sample, x, point), swept(setting, sample, far)
    y = there.gradient - here.gradient + 0 * there.value
    end = setting.active_set(point, gradient + y).gradient
    left = gap * (end @ model(end)) / (active.gradient @ model(active.gradient))
    better = (left < gap) & (gap <= 4 * allowed) & ~((end != 0) & ~unsure).any()
    # If the loss still falls where the model has it rising by the tolerance, the model is wrong.
    falling = (
        setting.active_set(far, gradient + beyond.gradient - here.gradient).gradient @ (far - x) < 0
    )
    falling &= (far != point).any() & (128 * gap * reach > allowed)
    gap = xp.where(falling, xp.maximum(gap, allowed), xp.where(better, left, gap))
    return point - x, y, better, gap


def _values(
    now: Iterate, secants: Secants, chunks: jax.Array, budget: jax.Array, wanted: jax.Array
) -> jumps.Comparison:
    """Compare values with gradients, if that is `wanted`, on a segment that moves every entry."""
    xp, setting, memory = namespace(now.x), secants.setting, now.memory
    w, movable = _units(setting, now), setting.movable(now.x)
    p = wanted * movable * memory.curvature.preconditioning(setting.options.shape, movable).solve(w)
    # The segment is two secants long, so that a jump that matters is crossed a dozen times.
    long, cost = secants._replace(span=4 * secants.span).calibrated(p, abs(p @ w), secants.chunks)
    budget = wanted * xp.minimum(
        budget - cost, 45 * chunks + 6 * setting.chunks_for(memory.pool.draws)
    )
    # Along it, a bias of the gradient that costs an eighth of the tolerance shows as twice this.
    accuracy = secants.span / (8 * len(p) ** 0.5)
    sample = Sample(memory.drawn, memory.drawn + chunks)
    check = jumps.compared(secants, long.length(p, abs(p @ w)) * p, sample, accuracy, budget)
    return check._replace(cost=check.cost + cost)


def _findings(setting: Setting, now: Iterate, blurred: jax.Array, inert: jax.Array) -> Findings:
    x, pool, felt = now.x, now.memory.pool, now.memory.curvature.preconditioner.has_had_gradient
    # A plateau is one on a bound too, unless the L1 penalty holds the entry there.
    slight = 0 * x + np.finfo(x.dtype).tiny
    inert &= setting.active_set(x, slight).free | setting.active_set(x, -slight).free
    inert &= (pool.spread == 0) & (pool.gradient == 0)
    blamed = abs(x * _units(setting, now))
    return Findings(blurred & (blamed >= blamed.max() / 2), inert & felt, inert & ~felt)


def _corrected(
    setting: Setting, now: Iterate, found: Sketch, u: jax.Array, step: jax.Array, y: jax.Array
) -> Iterate:
    """The trials go on along u, with what the test has learned, and in today's units."""
    xp, shape, pool = namespace(now.x), setting.options.shape, now.memory.pool
    active, curvature, yes = (
        setting.active_set(now.x, pool.gradient),
        now.memory.curvature,
        xp.bool_(True),
    )
    blank = curvature._replace(preconditioner=Preconditioner.empty(shape, 0 * now.x))
    steep = (abs(active.gradient) > pool.doubt).any()
    curvature = cond(
        steep, lambda: blank.with_sketch(shape, found, yes, yes, True), lambda: curvature
    )
    return changed(
        now._replace(search=now.search._replace(alpha=xp.ones_like(now.search.alpha))),
        curvature=curvature.with_pair(shape, step, y, ~yes, active.free),
        direction=xp.nan_to_num(xp.where(u @ active.gradient > 0, -u, u)),
    )
