"""A claim of convergence by the published method or a rival. Newton's method must confirm it."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sls_jax._core import transition
from sls_jax._core.backend import cond, namespace
from sls_jax._core.result import Status
from sls_jax._fit import finish, hessian
from sls_jax._fit.finish import Finish
from sls_jax._fit.moves import Findings, Iterate, Move
from sls_jax._fit.problem import Point, Problem
from sls_jax._objective import estimates
from sls_jax._objective.mean_loss import Objective, Sample
from sls_jax.methods import _frames


class Claim(NamedTuple):
    chunks: jax.Array  # to examine it on, or zero if there is none
    at: _frames.Point  # its x is NaN until it has been surveyed on those
    spread: jax.Array  # of each entry of one example's gradient there
    origin: jax.Array  # where the run began
    not_before: jax.Array  # the trial from which a claim is examined again, after one has failed
    cause: jax.Array  # the status that the latest examination gave
    findings: Findings

    @classmethod
    def none(cls, x: jax.Array) -> "Claim":
        none, stalled = jnp.int32(0), jnp.int32(Status.STALLED.code)
        nowhere = _frames.Point.nowhere(x)
        return cls(none, nowhere, jnp.zeros_like(x), x, none, stalled, Findings.none(x))


def awaits_examination(now: Iterate) -> jax.Array:
    claim = now.memory.claim
    return (claim.chunks > 0) & (claim.at.x == now.x).all()


def examined(
    objective: Objective, now: Iterate, room: jax.Array, tol: jax.Array
) -> tuple[Iterate, Move]:
    """Newton's method goes on from the claim, which holds if that ends within the tolerance.

    The iterate does not take its steps.
    """
    frame, claim, monitor = now.memory.frame, now.memory.claim, now.memory.monitor
    xp, size = namespace(now.x), objective.examples(claim.chunks)

    def evaluate(point: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        mean = objective.call(_value_and_gradient, point, claim.chunks)
        return mean[0], mean[1:], xp.full_like(mean[0], jnp.inf)

    products = functools.partial(hessian.of_sample, objective, Sample(0, claim.chunks))
    problem = Problem(evaluate, products, None, sum(objective.layout.sizes))
    point = Point(now.x, claim.at.value, claim.at.gradient, xp.full_like(now.value, jnp.inf))
    start = Finish.start(point).continuing(point, claim.origin, monitor.decrease, xp.bool_(True))
    tolerance = start.descent.tolerance(tol)
    lowest = point.value - tolerance.gap - transition.round_off(point.value)
    preconditioning = frame.preconditioning(claim.spread)
    end = finish.run(problem, start, tol, room // size, lambda _: preconditioning, lowest)

    # An exact fit has no digits left by which to differ.
    refuted = end.descent.point.value < lowest - xp.where(end.running, 0, end.probes.plan.margin)
    passed = (end.status == Status.CONVERGED.code) & ~refuted
    passes = end.descent.passes
    # The wait keeps examinations to less than half of the work, and to few in all.
    after = claim._replace(
        chunks=xp.int32(0),
        at=claim.at._replace(x=xp.full_like(now.x, jnp.nan)),
        not_before=monitor.steps + ~passed * xp.maximum(passes, monitor.steps // 4),
        cause=xp.where(passed | refuted | end.running, Status.STALLED.code, end.status),
        findings=end.findings,
    )
    value = xp.where(passed, claim.at.value, now.value)
    cut_short = end.running & ~refuted
    move = Move.between_trials(
        now, passes * size, (Status.BUDGET, cut_short), (Status.CONVERGED, passed)
    )
    ended = now._replace(value=value, memory=now.memory._replace(claim=after))
    return cond(cut_short, lambda: now, lambda: ended), move


def _value_and_gradient(objective: Objective, x: jax.Array, chunks: jax.Array) -> jax.Array:
    return estimates.value_and_gradient(objective, x, Sample(0, chunks)).mean
