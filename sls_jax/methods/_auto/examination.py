"""How the default method puts its point to the certificate."""

import functools
from typing import Any

import jax

from sls_jax._core.backend import namespace, norm, padded
from sls_jax._core.result import Status
from sls_jax._fit import sketch
from sls_jax._fit.moves import Iterate, Move
from sls_jax._fit.preconditioner import MAX_DENSE
from sls_jax._objective.mean_loss import Sample
from sls_jax._stopping import certificate
from sls_jax._stopping.site import Candidate, Landscape
from sls_jax.methods import _newton
from sls_jax.methods._auto.sampling import anew
from sls_jax.methods._auto.setting import Setting


def examined(
    setting: Setting, now: Iterate, sample: Sample, room: jax.Array, offset: Any = 0
) -> tuple[Iterate, Move]:
    """`room` is in passes over the sample, whose mean loss is `offset` below `now.value`."""
    (objective, shape, *_), xp, (x, value, search, memory) = setting, namespace(now.x), now
    (_, gradient, spread, _), course = memory.sampling.estimate, memory.course

    def evaluate(point: jax.Array) -> tuple[jax.Array, jax.Array]:
        found = sketch.sweep(objective, point, sample, shape.rows)
        return found.value + offset, found.gradient

    landscape, tolerance = Landscape.of(objective, sample, evaluate), setting.tolerance(now)
    felt, matrix = course.curvature.preconditioner.felt, certificate.uses_matrix(objective)
    at = Candidate(x, value, gradient, spread, memory.sampling.origin.x, felt)
    preconditioning = functools.partial(course.curvature.preconditioning, shape)
    # An examination that led nowhere counts as too costly, so that the next one is thorough.
    previous = course.verdict.passes + min(len(x), MAX_DENSE) * (course.examinations.idle > 0)
    verdict = certificate.examine(
        objective, landscape, at, tolerance, room, previous, preconditioning
    )
    verdict = verdict._replace(parts=padded(verdict.parts, course.verdict.parts.shape))
    course, status = course.examined(verdict, value)
    search, passes = search._replace(alpha=xp.ones_like(search.alpha)), verdict.passes
    after = Iterate(x, value, search, memory._replace(course=course))

    # Where a run ends depends on its path, so a failure gets a second one. In a trace, that would
    # double the time to compile.
    failed = (status != Status.RUNNING.code) & (status != Status.CONVERGED.code)
    spare = xp.minimum(room - passes - 1, _newton.STEPS * certificate.least_passes(objective))
    possible = objective.on_host and objective.finite and matrix and not memory.retried
    if possible and failed and spare > 0:
        other = _newton.descend(landscape, memory.sampling.origin.x, setting.tol, spare)
        after = after._replace(memory=after.memory._replace(retried=failed))
        passes += other.passes
        if other.at.value < value - tolerance.resolution:
            after, status = anew(after, other.at.x, other.at.value), xp.int32(Status.RUNNING.code)
    size = objective.examples(sample.stop - sample.start)
    return after, Move(xp.bool_(False), passes * size, status, norm(gradient), size, size)
