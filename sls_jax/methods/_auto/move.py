"""One move of the default method: preconditioned L-BFGS on a growing sample.

A move is one sweep, for one of four purposes:

| Purpose | Point     | Examples                                                     |
| survey  | the start | all, once: for the loss there, and for each parameter's unit |
| grow    | x         | those by which the sample grows                              |
| try     | x + αd    | the sample in hand, and then fresh ones for the test         |
| probe   | beside x  | the sample in hand, before the run ends                      |
"""

import dataclasses
from typing import Any, NamedTuple

import jax

from sls_jax._core import transition
from sls_jax._core.backend import cond, namespace, select
from sls_jax._core.result import Status
from sls_jax._curvature.preconditioner import Shape
from sls_jax._curvature.sketch import Sketch, norm, sweep
from sls_jax._objective.constraints import Face
from sls_jax._objective.mean_loss import Objective, Sample
from sls_jax.methods._auto.certificate import CAUTION, Candidate, Certificate, Tally, blurred
from sls_jax.methods._auto.memory import Memory, Origin, Purpose, next_size
from sls_jax.methods._auto.trial import KEPT, RULE, Trial, Verdict, judge
from sls_jax.methods._base import Iterate, Move

# Moves without progress before each remedy, from the cheapest to the last.
_SUSPECT_ROUND_OFF, _GROW, _FORGET_PAIRS, _GIVE_UP = 2, 12, 30, 60
_MAX_CANCELLATION = 1e3  # more slack than this would let the loss rise visibly


class _Seen(NamedTuple):
    """What a sweep found."""

    purpose: Purpose
    point: jax.Array
    sketch: Sketch
    pooled: tuple[jax.Array, ...]  # the size, value and gradient of the whole sample there
    verdict: Verdict
    slack: jax.Array  # the round-off of the loss
    at_saddle: jax.Array  # the sweep was a probe that is taken if it refutes the certificate


@dataclasses.dataclass(frozen=True)
class Mover:
    objective: Objective
    shape: Shape
    tol: jax.Array
    accuracy: float  # the test's standard error, in units of δ²

    def move(self, now: Iterate, room: jax.Array) -> tuple[Iterate, Move]:
        objective, memory = self.objective, now.memory.within_budget(self.objective, room)
        now, purpose = now._replace(memory=memory), Purpose.of(objective, memory, room)
        sample = purpose.sample(objective, memory)
        cost = objective.examples(sample.stop) - objective.examples(sample.start)
        tested = purpose.trying & ~objective.is_exact(sample.stop)

        def affordable() -> tuple[Iterate, Move]:
            judged, seen = self._sweep_and_judge(now, purpose, sample, room - cost)
            after, status = self._concluded(judged, seen)
            size, fresh = objective.examples(memory.wanted), objective.examples(seen.verdict.chunks)
            sizes = size, select(objective.is_exact(memory.wanted), size, fresh)
            gradient = self._face(now.x, memory.gradient)[1]
            return after, Move(purpose.trying, cost + 2 * fresh, status, norm(gradient), *sizes)

        least = cost + tested * 2 * objective.examples(1)
        return cond(least <= room, affordable, lambda: (now, Move.over_budget(now)))

    def _sweep_and_judge(
        self, now: Iterate, purpose: Purpose, sample: Sample, room: jax.Array
    ) -> tuple[Iterate, _Seen]:
        """Evaluate a point, and let the α/δ rule or the certificate take note of it."""
        objective, xp, (x, value, search, memory) = self.objective, namespace(now.x), now
        certificate, (face, gradient, _) = memory.certificate, self._face(x, memory.gradient)
        probe = certificate.steps[certificate.kind]
        point = x + select(purpose.probing, probe, search.alpha * memory.direction)
        point = point if face is None else face.project(point)
        point = select(purpose.growing, x, select(purpose.surveying, memory.origin.x, point))

        found = sweep(objective, point, sample, self.shape.rows)
        penalty = 0 if objective.constraints is None else objective.constraints.penalty(point)
        not_finite = (0 * point) @ found.gradient  # zero, or else NaN
        found = found._replace(value=found.value + penalty + not_finite)

        direction = memory.direction if face is None else (point - x) / search.alpha
        slope, change = direction @ gradient, found.gradient - memory.gradient
        made = Trial(x, point, slope, slope + direction @ change, found.value - value, _slack(now))

        def tried() -> tuple[Verdict, transition.LinesearchState]:
            verdict = judge(objective, search, made, memory.wanted, room, self.accuracy)
            rule = RULE._replace(accelerate=~verdict.success)
            usable = memory.direction @ gradient < 0
            return verdict, transition.advance(
                rule, search, xp.minimum(slope, 0), verdict.success, usable
            )

        def probed() -> Certificate:
            return certificate.after_probe(
                x, point - x, found, gradient, change, made.change, made.slack
            )

        verdict, advanced = cond(purpose.trying, tried, lambda: (Verdict.none(x), search))
        noted = memory._replace(certificate=cond(purpose.probing, probed, lambda: certificate))
        pooled = _pooled(now, found, purpose.growing)
        at_saddle = purpose.probing & certificate.escaping
        seen = _Seen(purpose, point, found, pooled, verdict, made.slack, at_saddle)
        return Iterate(x, value, advanced, noted), seen

    def _concluded(self, now: Iterate, seen: _Seen) -> tuple[Iterate, jax.Array]:
        """Go on from the sweep, or back to the start. Also returns a status code."""
        xp, memory, purpose, value = namespace(now.x), now.memory, seen.purpose, seen.pooled[1]
        origin, whole = memory.origin, purpose.surveying | self.objective.is_exact(memory.wanted)
        at_origin = purpose.surveying | (purpose.growing & (now.x == origin.x).all())
        origin = select(at_origin & (whole | ~origin.exact), Origin(origin.x, value, whole), origin)
        now = now._replace(memory=memory._replace(origin=origin))

        def onwards() -> Iterate:
            confirmed = purpose.probing & memory.certificate.open
            return cond(confirmed, lambda: now, lambda: self._updated(now, seen))

        worse = ~xp.isfinite(value) | (origin.exact & (value > origin.value))
        after = cond(purpose.growing & ~at_origin & worse, lambda: _restarted(now), onwards)
        certificate, running = after.memory.certificate, Status.RUNNING.code
        status = xp.where(certificate.probing, running, certificate.status)
        status = xp.where(at_origin & ~xp.isfinite(value), Status.NOT_FINITE.code, status)
        # A run that has ended may be given a new tolerance, and must then go on.
        closed = certificate._replace(
            status=xp.where(certificate.probing, certificate.status, running)
        )
        return after._replace(memory=after.memory._replace(certificate=closed)), status

    def _updated(self, now: Iterate, seen: _Seen) -> Iterate:
        """Learn from the sweep, and plan the next direction."""
        xp, (x, value, search, memory) = namespace(now.x), now
        purpose, point, found, pooled, verdict, slack, at_saddle = seen
        accepted = purpose.trying & search.accepted
        step = xp.where(verdict.informative | purpose.probing, point - x, 0)
        change, free = found.gradient - memory.gradient, self._face(x, memory.gradient)[2]
        curvature = memory.curvature.with_pair(self.shape, step, change, accepted, free)

        moved = purpose.growing | accepted | at_saddle | (purpose.surveying & (memory.chunks == 0))
        before = x, memory.examples, value, memory.gradient
        x, examples, value, gradient = select(moved, (point, *pooled), before)
        face, slope, free = self._face(x, gradient)
        current = moved & xp.isfinite(value)
        curvature = curvature.with_sketch(self.shape, found, current, ~purpose.trying, face is None)
        curvature = cond(
            memory.tally.idle == _FORGET_PAIRS, curvature.forgetting, lambda: curvature
        )
        curvature, direction, outlook = curvature.plan(self.shape, x, value, gradient, face)

        decrease = xp.where(accepted, -verdict.change, 0)
        tally = memory.tally.after(value, slack, outlook.remaining, decrease, purpose.growing)
        model = curvature.preconditioner
        candidate = Candidate(x, memory.origin.x, value, slope, free, found, model, outlook)
        memory = memory._replace(
            examples=examples,
            gradient=gradient,
            direction=direction,
            curvature=curvature,
            tally=tally,
        )
        # Rejections before say nothing about the length of a direction from other examples.
        alpha = xp.where(~purpose.trying & (memory.chunks > 0), 1, search.alpha)
        memory = select(purpose.surveying, memory, self._grown_or_ending(memory, seen, candidate))
        return Iterate(x, value, search._replace(alpha=alpha), memory)

    def _grown_or_ending(self, memory: Memory, seen: _Seen, at: Candidate) -> Memory:
        """Decide whether the sample must grow, and whether to put the point to the probes."""
        objective, xp, purpose, tally = self.objective, namespace(at.x), seen.purpose, memory.tally
        chunks, exact = memory.wanted, objective.is_exact(memory.wanted)
        allowed = tally.allowed(self.tol, at.value, at.sketch, at.outlook)
        noise = xp.where(exact, 0, 1 / memory.examples - 1 / objective.size)
        noise = noise * at.outlook.sampling_error
        # With no gradient anywhere, ever, a flat loss cannot be told from a minimum.
        telling = (at.model.peak > 0).any() | (at.value == 0) | ~xp.any(at.free)
        remaining = xp.where(telling & (at.gradient == 0).all(), 0, at.outlook.remaining)
        settled = (CAUTION * remaining <= allowed) & ~purpose.probing
        # Where the dtype is the limit, go on for as long as that gains anything.
        limited = blurred(self.tol, at.value, at.sketch, at.outlook) & exact
        settled &= ~limited | (tally.idle >= _GROW)

        # One unseen example can change everything, so only the whole of a finite set can vouch
        # for a point, with a sketch from near it. A stream's sample must be mostly new.
        near = purpose.trying & (abs(at.sketch.value - at.value) <= allowed + seen.slack)
        vouched = settled & exact & near
        if not objective.finite:
            renewed = purpose.growing & (memory.chunks > 0)
            vouched = renewed & (CAUTION * (remaining + noise) <= allowed)
        certificate = cond(
            (vouched | (tally.idle >= _GIVE_UP)) & xp.isfinite(at.value),
            lambda: Certificate.proposed(at, vouched, self.tol, allowed),
            lambda: memory.certificate,
        )
        exhausted = settled | (remaining <= KEPT * noise) | (tally.idle >= _GROW)
        grow = purpose.trying & (seen.verdict.outgrown | exhausted)
        wanted = cond(grow & ~exact, lambda: next_size(objective, chunks), lambda: chunks)
        return memory._replace(chunks=chunks, wanted=wanted, certificate=certificate)

    def _face(self, x: jax.Array, gradient: jax.Array) -> tuple[Face | None, jax.Array, Any]:
        """With the gradient of the penalised loss, and the entries that are free to move."""
        if self.objective.constraints is None:
            return None, gradient, True
        face = self.objective.constraints.face(x, gradient)
        return face, face.gradient, face.free


def _slack(now: Iterate) -> jax.Array:
    """The round-off of the loss, from the size of the terms that it may be the difference of."""
    xp, (x, value, _, memory) = namespace(now.x), now
    model = memory.curvature.preconditioner
    by_parameters = norm(x * model.peak * xp.sqrt(model.variances)) / xp.sqrt(memory.examples)
    # They may also be as large as the first loss. Suspect that only once progress halts, for it
    # lets the slopes decide more of the trials.
    cancelled = xp.minimum(memory.tally.decrease, _MAX_CANCELLATION * abs(value))
    halted = (memory.tally.idle >= _SUSPECT_ROUND_OFF) | memory.certificate.open
    cancelled = xp.where(halted, cancelled, 0)
    return transition.round_off(abs(value) + by_parameters + cancelled)


def _pooled(now: Iterate, found: Sketch, growing: jax.Array) -> tuple[jax.Array, ...]:
    """A sweep that grows the sample sees only the end of it."""
    examples = now.memory.examples + found.examples
    share = found.examples / examples
    value = now.value + share * (found.value - now.value)
    gradient = now.memory.gradient + share * (found.gradient - now.memory.gradient)
    alone = found.examples, found.value, found.gradient
    return select(growing & (now.memory.chunks > 0), (examples, value, gradient), alone)


def _restarted(now: Iterate) -> Iterate:
    """What was learned on the way to a point that is given up would mislead."""
    memory = now.memory._replace(
        chunks=0 * now.memory.chunks,
        curvature=now.memory.curvature.forgetting(),
        tally=Tally.start(now.x),
    )
    return Iterate(memory.origin.x, memory.origin.value, now.search, memory)
