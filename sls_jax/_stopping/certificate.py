"""Whether a point is a minimum. Methods propose points, and only this says "converged".

A point passes if, by the true Hessian and by the loss itself:

1. Newton's step would gain no more than the tolerance.
2. Some way beyond that step, every slope has turned.
3. No step lowers the loss along a direction of zero or negative curvature.
4. No parameter has drifted to where it has no effect.
5. The dtype resolves all this.

A point that fails comes with the step that refutes it, and with the likely cause.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core import transition
from sls_jax._core.backend import namespace, norm, select, with_row
from sls_jax._core.result import Status
from sls_jax._curvature import dense, krylov
from sls_jax._curvature.newton import CANCELLING, Slope
from sls_jax._fit.box import Box
from sls_jax._fit.moves import Findings
from sls_jax._fit.preconditioner import MAX_DENSE
from sls_jax._fit.quasi_newton import Preconditioning
from sls_jax._fit.tolerance import Tolerance
from sls_jax._objective.mean_loss import Objective
from sls_jax._stopping import flat
from sls_jax._stopping.agreement import agreement
from sls_jax._stopping.site import CLEAR, Candidate, Landscape, Site

FEW = 24  # parameters up to which the whole Hessian costs about as much as a Krylov solve
MOST_DENSE = 128  # and up to which it is formed if the examples are too few to precondition one


class Verdict(NamedTuple):
    status: jax.Array  # CONVERGED, or the likely cause should no step get further
    findings: Findings
    gap: jax.Array
    parts: jax.Array  # of the step to try next: see `Newton`
    gain: jax.Array  # what that step was seen to gain, if it has no slope to show for it
    units: jax.Array  # the root of the Hessian's diagonal
    slack: jax.Array  # the round-off of the loss, from the size of the terms that it is made of
    passes: jax.Array

    @classmethod
    def none(cls, x: jax.Array) -> "Verdict":
        xp, rows = namespace(x), 1 + len(x) * (len(x) <= MAX_DENSE)
        parts, zero = xp.zeros((rows, len(x)), x.dtype), xp.zeros((), x.dtype)
        status, none = xp.int32(Status.RUNNING.code), xp.int32(0)
        return cls(status, Findings.none(x), zero + np.inf, parts, zero, parts[0], zero, none)


def is_small(parameters: int, examples: int) -> bool:
    return parameters <= (MOST_DENSE if examples <= 16 * parameters else FEW)


def uses_matrix(objective: Objective) -> bool:
    return is_small(objective.layout.size, objective.size)


def least_passes(objective: Objective) -> int:
    return 5 + (objective.layout.size if uses_matrix(objective) else 2)


def examine(
    objective: Objective,
    landscape: Landscape,
    at: Candidate,
    tolerance: Tolerance,
    room: jax.Array,
    previous: jax.Array,
    preconditioning: Callable[[jax.Array], Preconditioning],
) -> Verdict:
    """`certify` by the cheaper solver, given the passes of the `previous` examination.

    The matrix takes over once conjugate gradients cost as much, or cannot resolve the curvature.
    """
    xp, size = namespace(at.x), objective.layout.size
    # A solve that was cut short gets twice as many passes next time.
    allowed = 2 * previous + MOST_DENSE + 2 * least_passes(objective)
    if uses_matrix(objective):
        return certify(landscape, at, tolerance, xp.minimum(room, allowed))
    # A trace would have to compile both solvers, so only the host changes to the matrix.
    if not objective.on_host or size > MAX_DENSE or room < 2 * (size + FEW):
        return certify(landscape, at, tolerance, xp.minimum(room, allowed), preconditioning)
    spent: Any = 0
    if previous <= size:
        first = certify(landscape, at, tolerance, min(allowed, size + FEW), preconditioning)
        if first.status != Status.PRECISION.code:
            return first
        spent = first.passes
    verdict = certify(landscape, at, tolerance, min(room - spent, allowed + 2 * size))
    return verdict._replace(passes=verdict.passes + spent)


def certify(
    landscape: Landscape,
    at: Candidate,
    tolerance: Tolerance,
    room: Any,
    preconditioning: Callable[[jax.Array], Preconditioning] | None = None,
) -> Verdict:
    """In at most `room` passes. With no `preconditioning` of the free parameters, H is formed."""
    xp, eps = namespace(at.x), np.finfo(at.x.dtype).eps
    face, times = landscape.face(at.x, at.gradient, at.spread), landscape.hessian(at.x)
    box = None if landscape.constraints is None else Box.around(at.x, face)
    slope = Slope(at.x, face.gradient, face.free, at.spread, tolerance.size, at.origin, box)
    # A gain below the round-off of the loss could not be seen.
    enough = tolerance.gap / 2 + transition.round_off(tolerance.size)
    if preconditioning is None:
        model = dense.solve(times, slope, room - 3, enough)
    else:
        model = krylov.solve(times, slope, room - 3, enough, preconditioning(face.free))

    # No point is nearer than its rounding. One that tends to zero is held to that of its start.
    units = model.units * face.free
    # That cannot cost more than the rounding of the decrease, however steep a pole becomes.
    least = xp.minimum(eps * units * abs(at.origin), xp.sqrt(eps * abs(tolerance.decrease)))
    costs = (eps * xp.hypot(units * at.x, least)) ** 2 + model.uncertainty
    round_off = costs.sum() + transition.round_off(tolerance.size)
    # A loss that is zero but for rounding is no fault of the dtype, unless large terms cancel.
    exact = abs(at.value) <= xp.minimum(CLEAR * costs.sum(), eps * model.joint + least @ least)
    blurred = (round_off > tolerance.resolution) & ~exact
    # Newton's step says nothing of the gap where a curvature is negative, so it must vanish there.
    allowed = model.convex * tolerance.gap / 2 + round_off
    stationary = model.solved & (model.gap <= allowed)

    extent = norm(units * at.x)
    cancelled = transition.round_off(xp.sqrt(tolerance.size) * extent)
    slack = transition.round_off(abs(at.value) + tolerance.size) + cancelled
    site = Site(
        landscape, at, face, model, tolerance.size, round_off, slack, allowed + slack, exact
    )
    agreed = agreement(site, slope.noise(model.diagonal), stationary, room - 1 - model.products)
    passes = model.products + agreed.passes
    reach = xp.sqrt(abs(at.value)) + extent
    # Where the step has no slope to go by, as at a maximum, the loss must show the way.
    level = xp.fmin(model.gap, -face.gradient @ model.parts.sum(0)) <= allowed
    doubting = dataclasses.replace(site, model=model.flattened(agreed.doubted))
    down = flat.way_down(doubting, reach, level & (model.gap < np.inf), room - passes)
    passes += down.passes
    drift = flat.drifted(site, stationary & (down.gain == 0), room - passes)

    gone = drift.gone | agreed.fading | (model.inert & ~down.awake & (at.felt | down.woken))
    unused = model.inert & ~at.felt & ~down.woken
    # With no gradient anywhere, ever, a flat loss cannot be told from a minimum.
    pointless = gone.any() | (unused.sum() == landscape.size)
    # Along a flat valley that bends, only the loss can show a fall, and round-off may hide it.
    hidden = (down.halvings > 1) & (cancelled > CANCELLING * tolerance.resolution) & ~exact
    imprecise = blurred | agreed.bent | hidden
    confirmed = stationary & agreed.holds & down.searched & drift.searched
    # A slope with no curvature of its own is no minimum, even if that has only underflowed.
    confirmed &= ~((model.diagonal == 0) & (face.gradient != 0)).any()
    status = Status.first(
        (Status.NO_EFFECT, stationary & pointless & ~blurred),
        (Status.PRECISION, imprecise),
        (Status.STALLED, ~confirmed | (down.gain > 0)),
        (Status.CONVERGED, True),
    )
    blamed = imprecise & (costs > costs.max() / 100)
    findings = Findings(blamed, gone & stationary & ~blurred, unused & stationary)
    parts = with_row(model.parts, -1, model.parts[-1] + agreed.onwards)
    parts = select(down.gain > 0, with_row(xp.zeros_like(parts), 0, down.step), parts)
    passes += drift.passes
    return Verdict(status, findings, model.gap, parts, down.gain, units, slack, passes)
