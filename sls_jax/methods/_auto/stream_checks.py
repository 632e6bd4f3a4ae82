"""How a run on a stream ends: by the check on secants or, if noise is no issue, the certificate."""

from collections.abc import Callable

import jax
import numpy as np

from sls_jax._core.backend import cond, namespace, norm, select
from sls_jax._core.result import Status
from sls_jax._fit.moves import Findings, Iterate, Move
from sls_jax._fit.preconditioner import Preconditioner
from sls_jax._fit.quasi_newton import Curvature
from sls_jax._fit.sketch import Sketch
from sls_jax._objective.constraints import Face
from sls_jax._objective.mean_loss import Sample
from sls_jax._stopping import certificate, sampled
from sls_jax.methods._auto import pool
from sls_jax.methods._auto.examination import examined
from sls_jax.methods._auto.pool import changed
from sls_jax.methods._auto.sampling import LEAST_EXAMPLES, Estimate
from sls_jax.methods._auto.setting import Setting

_CURVATURE_SHARE = 16  # the check measures curvature on one in so many of its draws
_CLEAR = 4  # standard errors
_LEAST_SWEEPS = 6  # of those, without which it could not pass
_WITNESSES = 16 * LEAST_EXAMPLES  # new draws that must all agree, for a loss to have no noise


def if_due(
    setting: Setting, now: Iterate, room: jax.Array, otherwise: Callable[[], tuple[Iterate, Move]]
) -> tuple[Iterate, Move]:
    """`room` is in chunks."""
    xp, memory, draws = namespace(now.x), now.memory, now.memory.sampling.estimate.examples
    new = setting.chunks_for(xp.maximum(draws, LEAST_EXAMPLES))
    some = setting.chunks_for(xp.maximum(draws / _CURVATURE_SHARE, LEAST_EXAMPLES))

    def examining() -> tuple[Iterate, Move]:
        many = xp.maximum(setting.chunks_for(0 * draws + _WITNESSES), memory.sampling.wanted)
        passes = certificate.least_passes(setting.objective)
        due = (memory.course.wait <= 0) & ~memory.course.following
        due &= xp.where(memory.sampling.estimate.noiseless, room - many, room // many) > passes
        return cond(due, lambda: _examined(setting, now, many, room), otherwise)

    due = memory.drawing.ready & (draws >= memory.drawing.least)
    due &= room >= new + _LEAST_SWEEPS * some
    return cond(due, lambda: _checked(setting, now, new, some, room), examining)


def _checked(
    setting: Setting, now: Iterate, new: jax.Array, some: jax.Array, room: jax.Array
) -> tuple[Iterate, Move]:
    """Double the pool with `new` chunks, and measure the curvature on `some` of them."""
    (objective, shape, *_), xp, (x, _, _, memory) = setting, namespace(now.x), now
    sampling, course = memory.sampling, memory.course
    sample = Sample(sampling.chunks, sampling.chunks + some)
    found = setting.swept(x, Sample(sample.start, sample.start + new))
    value, known = sampling.pooled(now.value, found)
    now = changed(now, chunks=sample.start + new, ready=xp.bool_(False))

    def checked() -> tuple[Iterate, jax.Array, jax.Array]:
        here, origin = setting.swept(x, sample), setting.swept(sampling.origin.x, sample)
        # The trials' own sum counts lucky windows and not unlucky ones.
        decrease = xp.fmin(memory.decrease, origin.value - here.value)
        after = changed(now._replace(value=value), decrease=decrease)
        allowed = setting.tolerance(after).gap
        real, unbounded = xp.arange(len(x)) < sum(objective.layout.sizes), xp.full_like(x, np.inf)
        face = Face(-unbounded, unbounded, known.gradient, real)
        if objective.constraints is not None:
            face = objective.constraints.face(x, known.gradient)
            face = face._replace(free=face.free & real)
        # The model's units may date from a point with far larger gradients. It is then blind to
        # these parameters, so one whose slope stands clear of its noise gets today's unit too.
        steep = face.free & (abs(face.gradient) * xp.sqrt(known.examples) > _CLEAR * found.spread())
        units = xp.where(steep, xp.hypot(found.spread(), face.gradient), np.inf)
        weight = allowed * known.examples / len(x) / _CLEAR
        solve = course.curvature.preconditioning(shape, face.free).solve
        verdict = sampled.check(
            lambda point: setting.swept(point, sample),
            lambda vector: solve(vector) + weight * (vector / units) / units,
            *(x, here, face, known.examples, allowed, setting.longest(x), (room - new) // some - 2),
        )
        step, turn, passed = verdict.step, verdict.turn, verdict.passed
        error = xp.nan_to_num(verdict.error, posinf=0)
        felt = course.curvature.preconditioner.felt
        inert = passed & face.free & (found.spread() == 0) & (found.gradient == 0)
        findings = Findings(x != x, inert & felt, inert & ~felt)
        status = Status.first((Status.NO_EFFECT, findings.flat.any()), (Status.CONVERGED, passed))
        curvature = cond(
            steep.any(),
            lambda: _in_new_units(setting, now, found._replace(gradient=known.gradient)),
            lambda: course.curvature,
        )
        after = changed(
            after._replace(x=select(passed, x + step, x)),
            course=course._replace(
                curvature=curvature.with_pair(shape, step, turn, xp.bool_(False), face.free),
                cheap=step,
                verdict=course.verdict._replace(findings=findings),
            ),
            estimate=known._replace(gradient=known.gradient + passed * turn),
            measured=error,
        )
        needed = sampled.MARGIN * error / setting.tolerance(after).gap / 2
        after = changed(after, least=xp.fmax(1.25 * known.examples, needed))
        return after, status, verdict.sweeps + 2

    unchecked = pool.skipped(now), xp.int32(Status.RUNNING.code), xp.int32(0)
    after, status, sweeps = cond(xp.isfinite(value), checked, lambda: unchecked)
    sizes = objective.examples(2 * new), objective.examples(some)
    cost = objective.examples(new) + sweeps * sizes[1]
    return after, Move(xp.bool_(False), cost, status, norm(known.gradient), *sizes)


def _in_new_units(setting: Setting, now: Iterate, found: Sketch) -> Curvature:
    yes, blank = namespace(now.x).bool_(True), Preconditioner.empty(setting.shape, 0 * now.x)
    curvature = now.memory.course.curvature._replace(preconditioner=blank)
    return curvature.with_sketch(setting.shape, found, yes, yes, True)


def _examined(
    setting: Setting, now: Iterate, many: jax.Array, room: jax.Array
) -> tuple[Iterate, Move]:
    """Put `many` new chunks to the certificate, as a finite set. If they all agree, one will do."""
    objective, xp, sampling = setting.objective, namespace(now.x), now.memory.sampling
    found = setting.swept(now.x, Sample(sampling.chunks, sampling.chunks + many))
    estimate = Estimate.of(found)
    chunks, spent = xp.where(estimate.noiseless, 1, many), many + estimate.noiseless
    sample, passes = Sample(sampling.chunks, sampling.chunks + chunks), (room - spent) // chunks
    # Draws whose gradients agree may still differ by a constant.
    own = cond(estimate.noiseless, lambda: setting.swept(now.x, sample).value, lambda: found.value)
    now = changed(now, chunks=sampling.chunks + many, wanted=chunks)
    now = select(
        xp.isfinite(found.value),
        changed(now._replace(value=found.value), estimate=estimate),
        pool.skipped(now),
    )
    status, none = xp.int32(Status.RUNNING.code), xp.int32(0)
    after, made = cond(
        xp.isfinite(found.value) & (passes >= certificate.least_passes(objective)),
        lambda: examined(setting, now, sample, passes, found.value - own),
        lambda: (now, Move(xp.bool_(False), none, status, norm(found.gradient), none, none)),
    )
    return after, made._replace(cost=made.cost + objective.examples(spent))
