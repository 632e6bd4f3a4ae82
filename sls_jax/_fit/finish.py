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

Precondition = Callable[[jax.Array], Preconditioning]  # among the free parameters


class Finish(NamedTuple):
    descent: Descent
    probes: Probes
    probing: jax.Array  # whether the best point is that of the probes
    dense: jax.Array  # whether the next model is to be the whole Hessian
    status: jax.Array
    findings: Findings

    @classmethod
    def start(cls, point: Point, dense: Any = False) -> "Finish":
        xp, size = namespace(point.x), len(point.x)
        return cls(
            descent=Descent.start(point, size if size <= MAX_DENSE or dense is True else 2),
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
        return self.restarted(self.probes.point, self.probes.decrease)

    @property
    def best(self) -> Point:
        return select(self.probing, self.probes.point, self.descent.point)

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
    problem: Problem, now: Finish, tol: Any, room: Any, precondition: Precondition | None = None
) -> Finish:
    """A step or a probe, in `room` passes. With no preconditioner, every model is dense."""
    return cond(
        now.descent.descending,
        lambda: _stepped(problem, now, tol, room, precondition),
        lambda: _probed(problem, now, tol),
    )


def run(
    problem: Problem,
    start: Finish,
    tol: Any,
    room: Any,
    precondition: Precondition | None = None,
    lowest: Any = -np.inf,
) -> Finish:
    """Moves until a verdict, for at most `room` passes, or until the loss is below `lowest`."""

    def going(now: Finish) -> jax.Array:
        affordable = now.descent.passes + now.least_passes <= room
        return now.running & affordable & ~(now.descent.point.value < lowest)

    def stepped(now: Finish) -> Finish:
        return _stepped(problem, now, tol, room - now.descent.passes, precondition)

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
    problem: Problem, now: Finish, tol: Any, room: Any, precondition: Precondition | None
) -> Finish:
    xp, size = namespace(now.dense), len(now.descent.point.x)
    could_be_dense = len(now.descent.model.Q) == size

    def measure(x: jax.Array, active: ActiveSet, previous: Model, accuracy: Accuracy) -> Model:
        def whole() -> Model:
            return dense.measure(lambda rows: problem.products(x, rows), x, active.free, previous)

        if precondition is None or size <= FEW:
            return whole()

        def by_krylov() -> Model:
            most = xp.minimum(room - 1, _FIRST_PRODUCTS + 2 * previous.products)
            model = precondition(active.free)
            return krylov.measure(problem, x, active, previous, model, accuracy, most)

        return cond(now.dense, whole, by_krylov) if could_be_dense else by_krylov()

    descent = newton.step(problem, now.descent, tol, measure)
    lower = descent.point.value < now.probes.point.value - now.probes.margin
    probing = now.probing & ~lower
    # A descent from a probe need only show that it leads no lower.
    ended = (
        probing
        & (descent.gain <= now.probes.margin)
        & (descent.model.eigenvalues >= -descent.flatness).all()
    )
    stage = xp.where(ended, newton.SETTLED, descent.stage)
    descent = descent._replace(stage=stage, near=descent.near & ~probing)
    after = now._replace(descent=descent, probing=probing)
    if precondition is None or not could_be_dense:
        return after

    # The matrix takes over once a Krylov model has cost as much in vain, or has led nowhere.
    model, stalled = descent.model, descent.stage == newton.STALLED
    in_vain = ~model.resolved & (model.products >= size)
    in_vain |= descent.near & krylov.is_ill_conditioned(model, descent.point)
    switch = ~now.dense & (in_vain | stalled) & ~probing & (room - model.products > 4 * size)
    anew = descent.restarted(descent.point, descent.decrease)
    return after._replace(descent=select(switch, anew, descent), dense=now.dense | switch)


def _probed(problem: Problem, now: Finish, tol: Any) -> Finish:
    descent = now.descent
    plan = once(~now.probing, lambda: probes.planned(problem, descent, tol), now.probes)

    def tried() -> tuple[Probes, Descent, jax.Array]:
        after, found, descend = probes.tried(problem, plan)
        rise = found.value - plan.point.value
        moved = select(descend, descent.restarted(found, plan.decrease - rise), descent)
        return after, moved._replace(passes=descent.passes + 1), descend & (rise < -plan.margin)

    no = namespace(now.dense).bool_(False)
    plan, descent, lower = once(plan.next < probes.DONE, tried, (plan, descent, no))
    done = (plan.next == probes.DONE) & ~descent.descending
    ended = probes.verdict(plan, descent.origin, problem.size)
    status, findings = select(done, ended, (now.status, now.findings))
    return Finish(descent, plan, ~lower, now.dense, status, findings)
