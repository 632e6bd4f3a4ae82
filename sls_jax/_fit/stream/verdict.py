"""The test that ends a run on a stream. It trusts nothing but n new draws at the iterate.

A point passes if all of these hold:

1. n is enough to have seen any event whose chance is above the tolerance (`rare_events`).
2. Every draw is finite, and so are those that once were not.
3. Their noise should leave an eighth of the tolerance at most (`noise_gap`). An entry on a bound,
   or at zero under L1, counts unless its slope clearly holds it.
4. Newton's step leaves a quarter of it at most (`newton_gap`).
5. Values agree with gradients, around the point (`jumps`) and on the way from the start.
6. An independent run ends no lower (`rival`).

The test goes in rounds. Each adds draws at the same point, until there are as many as 1 and 3 ask.
"""

from typing import NamedTuple

import jax
import numpy as np

from sls_jax._core import transition
from sls_jax._core.backend import cond, namespace, norm, select
from sls_jax._core.result import Status
from sls_jax._fit.moves import Findings, Iterate, Move
from sls_jax._fit.preconditioner import Preconditioner
from sls_jax._fit.sketch import Sketch
from sls_jax._fit.stream import jumps, newton_gap, noise_gap, pooling, rare_events, rival
from sls_jax._fit.stream.local_model import LocalModel
from sls_jax._fit.stream.memory import CLEAR, MARGIN, PATIENCE, Pool, Setting, changed
from sls_jax._fit.stream.retreat import retreated
from sls_jax._fit.stream.secants import CALIBRATIONS, WIDE, Solution
from sls_jax._fit.stream.windows import swept
from sls_jax._objective.mean_loss import Sample

_SECANT_DRAWS, _SECANT_SHARE = 512, 128  # secants begin with so many, or one in so many of the n
_GROWTH = 1.25  # of the draws over those that seem needed, so that one round is usually enough
_OPENING = 2 * WIDE + 2  # sweeps of the secants' draws, for the decrease and the local model
_RESERVED = _OPENING + 4 * CALIBRATIONS + newton_gap.SWEEPS  # for all but the solves, at most
_SOLVES = 16  # for those, at least


class _Sizes(NamedTuple):
    """Of a round, in chunks."""

    new: jax.Array
    secants: jax.Array
    values: jax.Array

    @classmethod
    def of(cls, setting: Setting, now: Iterate) -> "_Sizes":
        xp, memory = namespace(now.x), now.memory
        least = rare_events.draws_for_chance(setting.tol)
        guess = xp.where(memory.tested > 0, 0, MARGIN * memory.noise / setting.allowed(now))
        draws = xp.fmin(xp.fmax(_GROWTH * guess, memory.wanted), MARGIN * memory.pool.draws)
        draws = xp.maximum(xp.maximum(draws, least), _GROWTH * memory.tested)
        new = setting.chunks_for(draws - memory.tested)
        secants = setting.chunks_for(xp.maximum(draws / _SECANT_SHARE, _SECANT_DRAWS))
        secants = xp.clip(new // WIDE, 1, secants)
        values = setting.chunks_for(least / rare_events.SIGHTINGS)
        return cls(xp.maximum(new, WIDE), secants, values)


class _Gaps(NamedTuple):
    noise: Solution  # of Hu = ξ
    newton: newton_gap.NewtonGap
    allowed: jax.Array
    needed: jax.Array  # draws, for the noise to leave its share of that
    cost: jax.Array  # in chunks


def is_due(setting: Setting, now: Iterate, budget: jax.Array) -> jax.Array:
    def affordable() -> jax.Array:
        new, secants, values = _Sizes.of(setting, now)
        return (budget - now.memory.doubted - new - 3 * values) // secants >= _RESERVED + _SOLVES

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
    (found,) = swept(setting, sample, now.x)
    spent = memory.doubted + sizes.new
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
    both = pooling.joined(now.value, old._replace(draws=now.memory.tested), found.value, new)
    value, pool = select(now.memory.tested > 0, both, (found.value, new))
    # Windows must be wide enough to see the noise that these draws saw.
    missed = (new.spread > CLEAR * old.spread).any() & ~new.noiseless
    window = xp.maximum(now.memory.window, missed * setting.chunks_for(new.draws / 2))
    return changed(now._replace(value=value), pool=pool, tested=pool.draws, window=window)


def _judged(
    setting: Setting, now: Iterate, found: Sketch, sizes: _Sizes, budget: jax.Array
) -> tuple[Iterate, jax.Array, jax.Array]:
    """Also returns a status, and the chunks that were evaluated."""
    xp, draws, idle = namespace(now.x), now.memory.pool.draws, now.memory.stall.idle
    first = now.memory.drawn - sizes.new
    now, risen = _with_decrease(setting, now, Sample(first, first + WIDE * sizes.secants))
    model = LocalModel.at(setting, now, Sample(first, first + sizes.secants))
    now, gaps = _measured(model, found, sizes, budget - 3 * sizes.values)
    _, newton, allowed, needed, cost = gaps
    cost += _OPENING * sizes.secants

    passes = (needed <= draws) & (4 * newton.gap <= allowed)
    goes_on = xp.isfinite(needed) & (needed > draws) & (newton.gap <= allowed * needed / draws)
    stuck = ~passes & ~goes_on & (idle >= PATIENCE)
    # Gradients that lead to a stop above the start have missed jumps on the way.
    misled = risen & (passes | goes_on)
    passes &= ~misled
    check = jumps.compared(model, sizes.values, budget - cost, wanted=passes | stuck)
    cost += check.cost
    passes &= check.agree

    # A loss that is no larger than its rounding has a minimum of zero.
    coarse, size = model.rounding_gap, abs(now.value)
    blurred = passes & (setting.tol * size < coarse) & (coarse < size)
    blurred &= coarse > setting.allowed(now)
    findings = _findings(model, blurred, passes & check.inert)
    pointless = findings.unused.any() & (findings.unused == setting.movable(now.x)).all()
    no_effect = findings.flat.any() | pointless

    now = changed(
        now,
        drawn=check.sample.start,
        findings=findings,
        ready=goes_on,
        wanted=_GROWTH * xp.where(goes_on, needed, draws),
        least=xp.where(goes_on, needed / 4, _GROWTH * draws),
    )
    after = cond(
        passes,
        lambda: changed(newton.taken(setting, now, found), tested=0 * draws),
        lambda: cond(goes_on, lambda: now, lambda: _corrected(setting, now, found, gaps)),
    )
    passes &= ~blurred & ~no_effect
    contest = rival.contested(setting, after, allowed, budget - cost, wanted=passes)
    after = changed(after, drawn=contest.rival.memory.drawn)
    after = select(contest.lower, contest.rival._replace(search=after.search), after)
    status = Status.first(
        (Status.DISCONTINUOUS, check.differ | misled),
        (Status.NO_EFFECT, no_effect),
        (Status.PRECISION, blurred),
        (Status.CONVERGED, passes & contest.upholds),
        (Status.STALLED, stuck & (idle >= 3 * PATIENCE)),
    )
    return after, status, cost + contest.cost


def _with_decrease(setting: Setting, now: Iterate, sample: Sample) -> tuple[Iterate, jax.Array]:
    """Measured since the start. The trials' own sum counts lucky windows and not unlucky ones.

    Also says whether the loss has clearly risen.
    """
    xp, memory = namespace(now.x), now.memory
    here, origin = swept(setting, sample, now.x, memory.origin)
    back = memory.origin - now.x
    decrease = origin.value - here.value + back @ (memory.pool.gradient - here.gradient)
    # With the pool's slope allowed for, convex draws show no rise, whatever events they miss.
    slack = abs(back @ memory.pool.gradient) + transition.round_off(here.value)
    error = (origin.value_spread + here.value_spread) / here.examples**0.5
    risen = -decrease > CLEAR * error + slack + setting.allowed(now)
    return changed(now, decrease=select(xp.isfinite(decrease), decrease, memory.decrease)), risen


def _measured(
    model: LocalModel, found: Sketch, sizes: _Sizes, budget: jax.Array
) -> tuple[Iterate, _Gaps]:
    """The iterate keeps the noise, averaged over the rounds. Its tolerance may depend on that."""
    now, memory, xp = model.now, model.now.memory, namespace(found.value)
    M_inverse = model.inverse(model.unsure)
    xi = noise_gap.like_noise(model, M_inverse, found)
    widest = xp.minimum(sizes.new // WIDE, budget // (_RESERVED + _SOLVES))
    secants = model.secants.widened(xp.where(memory.pool.noiseless, 1, sizes.secants))
    secants, cost = secants.calibrated(M_inverse(xi), xi @ M_inverse(xi), widest)
    spare = budget - _RESERVED * xp.maximum(secants.chunks, sizes.secants)

    noise = secants.solved(xi, model.unsure, M_inverse, spare // 2)
    share = found.examples / memory.pool.draws
    measured = (1 - share) * memory.measured + share * noise_gap.of_one_draw(model, found, noise)
    now = changed(now, measured=xp.where(xp.isfinite(measured), measured, memory.measured))
    allowed = xp.maximum(model.setting.allowed(now), model.rounding_gap)

    newton = newton_gap.measured(model, M_inverse, secants, allowed, spare - noise.cost)
    cost += noise.cost + newton.cost
    for_events = rare_events.draws_for_worth(model.setting, now, found, allowed)
    needed = xp.maximum(MARGIN * measured / allowed, for_events)
    return now, _Gaps(noise, newton, allowed, needed, cost)


def _findings(model: LocalModel, blurred: jax.Array, inert: jax.Array) -> Findings:
    setting, x, memory = model.setting, model.now.x, model.now.memory
    # A plateau is one on a bound too, unless the L1 penalty holds the entry there.
    slight = 0 * x + np.finfo(x.dtype).tiny
    inert &= setting.active_set(x, slight).free | setting.active_set(x, -slight).free
    inert &= (memory.pool.spread == 0) & (memory.pool.gradient == 0)
    had_gradient = memory.curvature.preconditioner.has_had_gradient
    blame = abs(x * model.even_gradient())
    return Findings(
        imprecise=blurred & (blame >= blame.max() / 2),
        flat=inert & had_gradient,
        unused=inert & ~had_gradient,
    )


def _corrected(setting: Setting, now: Iterate, found: Sketch, gaps: _Gaps) -> Iterate:
    """The trials go on, with what the test has learned and in today's units."""
    xp, shape, pool = namespace(now.x), setting.options.shape, now.memory.pool
    active = setting.active_set(now.x, pool.gradient)
    old, yes = now.memory.curvature, xp.bool_(True)
    blank = old._replace(preconditioner=Preconditioner.empty(shape, 0 * now.x))
    steep = (abs(active.gradient) > pool.doubt).any()
    curvature = cond(steep, lambda: blank.with_sketch(shape, found, yes, yes, True), lambda: old)
    u = select(gaps.noise.negative, gaps.noise.u, gaps.newton.u)
    # On a parabola the factor is 1. Far above it, the step has hit a wall such as exp's.
    s, y = gaps.newton.s, gaps.newton.y
    informative = s @ y <= 4 * abs(s @ active.gradient)
    return changed(
        now._replace(search=now.search._replace(alpha=xp.ones_like(now.search.alpha))),
        curvature=curvature.with_pair(shape, informative * s, y, ~yes, active.free),
        direction=xp.nan_to_num(xp.where(u @ active.gradient > 0, -u, u)),
    )
