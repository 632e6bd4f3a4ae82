"""Newton's steps and the probes in turn, up to a verdict. Every fit on fixed examples ends here."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import cond, namespace, once, select, while_loop
from sls_jax._core.result import Status
from sls_jax._fit import dense, krylov, newton, probes
from sls_jax._fit.krylov import Accuracy
from sls_jax._fit.model import Model
from sls_jax._fit.moves import Findings
from sls_jax._fit.newton import Descent
from sls_jax._fit.preconditioner import MAX_DENSE
from sls_jax._fit.probes import Probes
from sls_jax._fit.problem import Point, Problem
from sls_jax._fit.quasi_newton import Preconditioning
from sls_jax._objective.constraints import ActiveSet

FEW = 24  # parameters up to which the whole Hessian costs no more than a Krylov model
_FIRST_PRODUCTS = 128  # for a Krylov model. One that is cut short gets twice as many next time
_DENSE_MODELS = 4  # that the budget must hold, to change to the matrix

Precondition = Callable[[jax.Array], Preconditioning]  # among the free parameters


class Finish(NamedTuple):
    descent: Descent
    probes: Probes
    probing: jax.Array  # whether the best point is that of the probes
    dense: jax.Array  # whether the next model is to be the whole Hessian
    status: jax.Array
    findings: Findings

    @classmethod
    def start(cls, point: Point, dense: bool = False) -> "Finish":
        xp, size = namespace(point.x), len(point.x)
        return cls(
            descent=Descent.start(point, size if size <= MAX_DENSE or dense else 2),
            probes=Probes.none(point),
            probing=xp.bool_(False),
            dense=xp.bool_(dense | (size <= FEW)),
            status=xp.int32(Status.RUNNING.code),
            findings=Findings.none(point.x),
        )

    @classmethod
    def at(cls, problem: Problem, x: jax.Array) -> "Finish":
        """For Newton's method alone, with dense models. It takes one pass."""
        start = cls.start(problem.at(x), dense=True)
        finite = namespace(x).isfinite(start.best.value)
        descent = start.descent._replace(passes=start.descent.passes + 1)
        return start._replace(descent=descent, status=Status.first((Status.NOT_FINITE, ~finite)))

    def restarted(self, point: Point, decrease: jax.Array) -> "Finish":
        xp = namespace(point.x)
        return self._replace(
            descent=self.descent.restarted(point, decrease),
            probing=xp.bool_(False),
            status=xp.int32(Status.RUNNING.code),
            findings=Findings.none(point.x),
        )

    def continuing(
        self, point: Point, origin: jax.Array, decrease: jax.Array, near: jax.Array
    ) -> "Finish":
        """From where another method has led."""
        fresh = self.restarted(point, decrease)
        return fresh._replace(descent=fresh.descent._replace(origin=origin, near=near))

    def reopened(self) -> "Finish":
        return self.restarted(self.probes.plan.point, self.probes.plan.decrease)

    @property
    def best(self) -> Point:
        return select(self.probing, self.probes.plan.point, self.descent.point)

    @property
    def running(self) -> jax.Array:
        return self.status == Status.RUNNING.code

    @property
    def model_passes(self) -> jax.Array:
        """The least that a new model takes."""
        size = len(self.descent.point.x)
        return namespace(self.dense).where(self.dense, size, krylov.LEAST_PRODUCTS + 1)

    @property
    def least_passes(self) -> jax.Array:
        """That the next move needs."""
        return 1 + (self.descent.descending & self.descent.stale) * self.model_passes


def move(
    problem: Problem, now: Finish, tol: Any, budget: Any, precondition: Precondition | None = None
) -> Finish:
    """A step or a probe, in `budget` passes. With no preconditioner, every model is dense."""
    return cond(
        now.descent.descending,
        lambda: _stepped(problem, now, tol, budget, precondition),
        lambda: _probed(problem, now, tol),
    )


def run(
    problem: Problem,
    start: Finish,
    tol: Any,
    budget: Any,
    precondition: Precondition | None = None,
    lowest: Any = -np.inf,
) -> Finish:
    """Moves until a verdict, for at most `budget` passes, or until the loss is below `lowest`."""

    def going(now: Finish) -> jax.Array:
        affordable = now.descent.passes + now.least_passes <= budget
        return now.running & affordable & ~(now.descent.point.value < lowest)

    def stepped(now: Finish) -> Finish:
        return _stepped(problem, now, tol, budget - now.descent.passes, precondition)

    # Under vmap a branch costs as much as both of its sides, so each kind of move has its loop.
    def descended_and_probed(now: Finish) -> Finish:
        now = while_loop(lambda now: going(now) & now.descent.descending, stepped, now)
        return while_loop(
            lambda now: going(now) & ~now.descent.descending,
            lambda now: _probed(problem, now, tol),
            now,
        )

    return while_loop(going, descended_and_probed, start)


def _stepped(
    problem: Problem, now: Finish, tol: Any, budget: Any, precondition: Precondition | None
) -> Finish:
    xp, size = namespace(now.dense), len(now.descent.point.x)
    always_dense = precondition is None or size <= FEW
    never_dense = len(now.descent.model.Q) != size

    def measure(x: jax.Array, active: ActiveSet, previous: Model, accuracy: Accuracy) -> Model:
        def whole() -> Model:
            return dense.measure(lambda rows: problem.products(x, rows), x, active.free, previous)

        def by_krylov() -> Model:
            assert precondition is not None
            most = xp.minimum(budget - 1, _FIRST_PRODUCTS + 2 * previous.products)
            preconditioning = precondition(active.free)
            return krylov.measure(problem, x, active, previous, preconditioning, accuracy, most)

        if always_dense or never_dense:
            return whole() if always_dense else by_krylov()
        return cond(now.dense, whole, by_krylov)

    descent, plan = newton.step(problem, now.descent, tol, measure), now.probes.plan
    probing = now.probing & ~(descent.point.value < plan.point.value - plan.margin)
    # A descent from a probe need only show that it leads no lower.
    saddle = (descent.model.eigenvalues < -descent.flatness).any()
    ended = probing & (descent.gain <= plan.margin) & ~saddle
    stage = xp.where(ended, newton.SETTLED, descent.stage)
    descent = descent._replace(stage=stage, near=descent.near & ~probing)
    after = now._replace(descent=descent, probing=probing)
    return after if always_dense or never_dense else _dense_if_needed(after, budget)


def _dense_if_needed(now: Finish, budget: Any) -> Finish:
    """The matrix takes over once a Krylov model has cost as much in vain, or cannot be trusted."""
    descent, model, size = now.descent, now.descent.model, len(now.descent.point.x)
    needed = (~model.resolved & (model.products >= size)) | (descent.stage == newton.STALLED)
    needed |= descent.near & krylov.is_ill_conditioned(model, descent.point)
    switch = needed & ~now.dense & ~now.probing & (budget - model.products > _DENSE_MODELS * size)
    anew = descent.restarted(descent.point, descent.decrease)
    return now._replace(descent=select(switch, anew, descent), dense=now.dense | switch)


def _probed(problem: Problem, now: Finish, tol: Any) -> Finish:
    before = once(~now.probing, lambda: probes.planned(problem, now.descent, tol), now.probes)
    plan = before.plan

    def tried() -> tuple[Probes, Descent, jax.Array]:
        after, found, descend = probes.tried(problem, before)
        rise = found.value - plan.point.value
        descent = select(descend, now.descent.restarted(found, plan.decrease - rise), now.descent)
        return after, descent._replace(passes=descent.passes + 1), descend & (rise < -plan.margin)

    untried = before, now.descent, namespace(now.dense).bool_(False)
    after, descent, lower = once(before.next < probes.DONE, tried, untried)
    done = (after.next == probes.DONE) & ~descent.descending
    verdict = probes.verdict(after, descent.origin, problem.size)
    status, findings = select(done, verdict, (now.status, now.findings))
    return Finish(descent, after, ~lower, now.dense, status, findings)
