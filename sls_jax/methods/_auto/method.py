"""The default method: preconditioned L-BFGS on a growing sample, tested on fresh examples.

A move is one sweep, for one of four purposes:

| Purpose | Point       | Examples                                |
| grow    | x           | those by which the sample grows         |
| try     | x + αd      | the sample in hand                      |
| look back | the start | the sample in hand, if x may be no better |
| probe   | beside x    | the sample in hand, before the run ends |
"""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple

import jax
import numpy as np

from sls_jax._core import transition
from sls_jax._core.backend import cond, namespace, select
from sls_jax._core.checks import require_between
from sls_jax._core.result import Status
from sls_jax._objective.chunks import Chunking, rounded_up
from sls_jax._objective.constraints import Face
from sls_jax._objective.flatten import Layout
from sls_jax._objective.mean_loss import Objective, Sample
from sls_jax.methods._auto import probes, sketch, trial
from sls_jax.methods._auto.certificate import CAUTION, Certificate, Tally, blurred
from sls_jax.methods._auto.curvature import Curvature
from sls_jax.methods._auto.preconditioner import Shape
from sls_jax.methods._auto.sketch import Sketch, norm
from sls_jax.methods._auto.trial import KEPT, LEAST_EXAMPLES, RULE, Trial, Verdict
from sls_jax.methods._base import Findings, Iterate, Method, Move

_GROWTH = 4
_GROW_AFTER, _RESTART_AFTER, _STALL_AFTER = 12, 30, 60  # moves without progress
_SUSPECT_AFTER, _MAX_CANCELLATION = 2, 1e3
_COPIES = 8  # of the sketch, or of the pairs' steps, that can be alive at once
_CHECKABLE = 3  # passes, below which a budget is not spent on comparing the end with the start


class Origin(NamedTuple):
    """The start. A sample can mislead, so the run returns to it if all examples prefer it."""

    x: jax.Array
    value: jax.Array
    error: jax.Array  # of that value, at three standard errors
    doubted: jax.Array  # whether the present point has yet to be shown better
    checkable: jax.Array  # whether the budget allows for that


class Memory(NamedTuple):
    chunks: jax.Array  # in the sample in hand
    examples: jax.Array  # in it, which empty slots make fewer
    wanted: jax.Array  # chunks in the sample for the next trial
    gradient: jax.Array
    direction: jax.Array
    origin: Origin
    curvature: Curvature
    tally: Tally
    certificate: Certificate


class _Purpose(NamedTuple):
    growing: jax.Array
    looking_back: jax.Array
    probing: jax.Array
    trying: jax.Array

    @classmethod
    def of(cls, memory: Memory) -> "_Purpose":
        growing = memory.wanted > memory.chunks
        looking_back = ~growing & memory.origin.doubted
        probing = ~growing & ~looking_back & memory.certificate.probing
        return cls(growing, looking_back, probing, ~(growing | looking_back | probing))


@dataclasses.dataclass(frozen=True)
class Auto(Method):
    """Preconditioned L-BFGS on a growing sample, with each trial tested on fresh examples.

    Attributes:
        memory_bytes: The budget for the preconditioner and the L-BFGS pairs, working copies
            included. The least that they can use is 16 copies of the parameters.
    """

    memory_bytes: int = 2**30

    _memory_tag = "2"
    _runs_on_host = True
    _takes_constraints = True

    # Not options: the ablation overrides them to measure what each part contributes.
    _pairs: ClassVar[int] = 16
    _accuracy: ClassVar[float] = 0.5  # the test's standard error, in units of δ²
    _subsample: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_between("memory_bytes", self.memory_bytes, 0)

    def _entries(self, layout: Layout) -> int:
        return int(self.memory_bytes) // (_COPIES * layout.dtype.itemsize)

    def _chunk_shape(self, size: int, layout: Layout) -> tuple[int, int]:
        size, buckets = rounded_up(size), Shape.rows_for(layout.size, self._entries(layout))
        # A chunk should stay in a CPU's cache, and should keep an accelerator busy.
        most = 2**11 if jax.default_backend() == "cpu" else 2**18
        rows = min(max(size // 128, min(size // 32, LEAST_EXAMPLES), 1), most)
        group_size = min(rounded_up(max(size // (4 * buckets), 1)), 32)
        return rows, max(2, min(rows // group_size, buckets))

    def _chunking(self, size: int, rows: int, groups: int) -> Chunking:
        return Chunking.standard(size, rows, groups)

    def _shape(self, objective: Objective) -> Shape:
        layout, chunking = objective.layout, objective.chunking
        return Shape.fit(layout.size, self._entries(layout), chunking.groups, chunking.capacity)

    def _default_tol(self, finite: bool, dtype: np.dtype) -> float:
        return float(np.finfo(dtype).eps) if finite else super()._default_tol(finite, dtype)

    def _start(self, objective: Objective, x: jax.Array) -> Iterate:
        xp = namespace(x)
        pairs = max(2, min(self._pairs, self._entries(objective.layout) // len(x)))
        zero, zeros = xp.zeros((), x.dtype), xp.zeros_like(x)
        memory = Memory(
            chunks=xp.int32(0),
            examples=zero,
            wanted=_next_size(objective, xp.int32(0 if self._subsample else objective.max_chunks)),
            gradient=zeros,
            direction=zeros,
            origin=Origin(x, zero, zero, xp.bool_(False), xp.bool_(False)),
            curvature=Curvature.empty(self._shape(objective), pairs, x),
            tally=Tally.start(x),
            certificate=Certificate.none(x),
        )
        return Iterate.start(x, transition.initial_state(RULE, x.dtype, xp), memory)

    def _rebuilt(self, objective: Objective, core: Iterate, gradient_size: Any) -> Iterate:
        memory = self._start(objective, core.x).memory
        wanted = _next_size(objective, (gradient_size - 1) // objective.examples(1))
        return core._replace(memory=memory._replace(wanted=wanted))

    def _compile(self, objective: Objective, now: Iterate) -> None:
        sketch.sweep(objective, now.x, Sample(0, 0), self._shape(objective).rows)
        if now.memory.wanted < objective.max_chunks:
            points, limits = np.stack([now.x, now.x]), np.zeros(3, np.int32)
            objective.call(trial.paired_change, points, limits, np.ones(4, now.x.dtype))

    def _findings(self, memory: Memory) -> Findings:
        return memory.certificate.findings

    def _move(
        self, objective: Objective, now: Iterate, key: Any, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        now = now._replace(memory=_within_budget(objective, now, room))
        xp, memory, purpose = namespace(now.x), now.memory, _Purpose.of(now.memory)
        # One chunk shows whether a parameter that no example uses has a penalty.
        glance = purpose.probing & (memory.certificate.kind == probes.UNUSED)
        sample = Sample(
            xp.where(purpose.growing, memory.chunks, 0), xp.where(glance, 1, memory.wanted)
        )
        cost = objective.examples(sample.stop) - objective.examples(sample.start)
        tested = purpose.trying & ~objective.is_exact(sample.stop)
        return cond(
            cost + tested * 2 * objective.examples(1) <= room,
            lambda: self._sweep_and_decide(objective, now, purpose, sample, cost, room - cost, tol),
            lambda: (_unless_worse(now), Move.over_budget(now)),
        )

    def _sweep_and_decide(
        self,
        objective: Objective,
        now: Iterate,
        purpose: _Purpose,
        sample: Sample,
        cost: jax.Array,
        room: jax.Array,
        tol: jax.Array,
    ) -> tuple[Iterate, Move]:
        xp, (x, value, search, memory) = namespace(now.x), now
        face, gradient, _ = _face(objective, x, memory.gradient)
        step = xp.where(
            purpose.probing,
            memory.certificate.steps[memory.certificate.kind],
            search.alpha * memory.direction,
        )
        point = x + step if face is None else face.project(x + step)
        point = xp.where(purpose.growing, x, xp.where(purpose.looking_back, memory.origin.x, point))
        found = sketch.sweep(objective, point, sample, self._shape(objective).rows)
        if objective.constraints is not None:
            found = found._replace(value=found.value + objective.constraints.penalty(point))
        found = found._replace(value=found.value + (0 * point) @ found.gradient)  # or NaN
        change = found.gradient - memory.gradient

        direction = memory.direction if face is None else (point - x) / search.alpha
        slope = direction @ gradient
        made = Trial(x, point, slope, slope + direction @ change, found.value - value, _slack(now))
        verdict = cond(
            purpose.trying,
            lambda: trial.judge(objective, search, made, memory.wanted, room, self._accuracy),
            lambda: Verdict.none(x),
        )
        rule, usable = RULE._replace(accelerate=~verdict.success), memory.direction @ gradient < 0
        search = cond(
            purpose.trying,
            lambda: transition.advance(rule, search, xp.minimum(slope, 0), verdict.success, usable),
            lambda: search,
        )
        certificate = cond(
            purpose.probing,
            lambda: memory.certificate.after_probe(
                point - x, gradient, change, found.value - value
            ),
            lambda: memory.certificate,
        )
        after = Iterate(x, value, search, memory._replace(certificate=certificate))
        after = cond(
            purpose.probing & certificate.open,
            lambda: after,
            lambda: self._updated(objective, after, purpose, point, found, verdict, tol),
        )
        ended = after.memory.certificate
        lost = ~xp.isfinite(after.value) & (after.x == memory.origin.x).all()
        status = xp.where(
            lost, Status.NOT_FINITE.code, xp.where(ended.probing, Status.RUNNING.code, ended.status)
        )
        # A run that has ended may be given a new tolerance, and must then go on.
        ended = ended._replace(status=xp.where(ended.probing, ended.status, Status.RUNNING.code))
        after = after._replace(memory=after.memory._replace(certificate=ended))
        size, fresh = objective.examples(memory.wanted), objective.examples(verdict.chunks)
        tested = xp.where(objective.is_exact(memory.wanted), size, fresh)
        return after, Move(purpose.trying, cost + 2 * fresh, status, norm(gradient), size, tested)

    def _updated(
        self,
        objective: Objective,
        now: Iterate,
        purpose: _Purpose,
        point: jax.Array,
        found: Sketch,
        verdict: Verdict,
        tol: jax.Array,
    ) -> Iterate:
        """Learn from the sweep at `point`, and choose what to do next."""
        xp, shape, (x, value, search, memory) = namespace(now.x), self._shape(objective), now
        chunks, exact, growing = memory.wanted, objective.is_exact(memory.wanted), purpose.growing
        accepted = purpose.trying & search.accepted
        returned = purpose.looking_back & ~(value <= found.value)
        moved = growing | accepted | returned
        step = xp.where(verdict.informative | purpose.probing, point - x, 0)
        free = _face(objective, x, memory.gradient)[2]
        curvature = memory.curvature.with_pair(
            shape, step, found.gradient - memory.gradient, accepted, free
        )
        examples, *pooled = _pooled(now, found, growing)
        x, value, gradient = select(moved, (point, *pooled), (x, value, memory.gradient))
        origin = _reviewed(objective, memory, purpose, x, value, found)

        # What was learned on the way to a point that is given up would mislead.
        curvature, tally = cond(
            returned,
            lambda: (Curvature.empty(shape, len(curvature.pairs.steps), x), Tally.start(x)),
            lambda: (curvature, memory.tally),
        )
        curvature = self._learn(
            curvature,
            shape,
            found,
            moved & xp.isfinite(value) & ~origin.doubted | (growing & xp.isfinite(value)),
            growing | returned,
            objective.constraints is None,
        )
        curvature = cond(tally.idle == _RESTART_AFTER, curvature.forgetting, lambda: curvature)
        face, slope, free = _face(objective, x, gradient)
        curvature, direction, outlook = curvature.plan(shape, x, value, gradient, face)
        decrease = xp.where(accepted, -verdict.change, 0)
        tally = tally.after(value, outlook.remaining, decrease, growing)

        allowed = tally.allowed(tol, value, found, outlook)
        noise = xp.where(exact, 0, 1 / examples - 1 / objective.size) * outlook.sampling_error
        seen = (curvature.preconditioner.peak > 0).any() | (value == 0) | ~xp.any(free)
        remaining = xp.where(seen & (slope == 0).all(), 0, CAUTION * outlook.remaining)
        settled = (remaining <= allowed) & ~purpose.probing
        # Where the dtype is the limit, go on for as long as that gains anything.
        settled &= ~blurred(tol, value, found, outlook) | (tally.idle >= _GROW_AFTER) | ~exact
        # One unseen example can change everything, so only the whole of a finite set can vouch
        # for a point. A stream's sample must be mostly new.
        vouched = settled & exact
        if not objective.finite:
            vouched = growing & (memory.chunks > 0) & (2 * (remaining / CAUTION + noise) <= allowed)
        ending = (vouched | (tally.idle >= _STALL_AFTER)) & ~origin.doubted
        certificate = cond(
            ending & xp.isfinite(value),
            lambda: Certificate.proposed(
                vouched,
                x,
                origin.x,
                value,
                slope,
                free,
                found,
                curvature.preconditioner,
                outlook,
                tol,
                allowed,
            ),
            lambda: memory.certificate,
        )

        outgrown = (
            verdict.outgrown
            | settled
            | (outlook.remaining <= KEPT * noise)
            | (tally.idle >= _GROW_AFTER)
        )
        wanted = xp.where(outgrown & purpose.trying, _next_size(objective, chunks), chunks)
        # A rejection before says nothing about the length of the next direction.
        renewed = ~purpose.trying & (memory.chunks > 0)
        search = search._replace(alpha=xp.where(renewed, 1, search.alpha))
        memory = Memory(
            chunks, examples, wanted, gradient, direction, origin, curvature, tally, certificate
        )
        return Iterate(x, value, search, memory)

    def _learn(
        self,
        curvature: Curvature,
        shape: Shape,
        found: Sketch,
        current: jax.Array,
        new: jax.Array,
        factorise: bool,
    ) -> Curvature:
        return curvature.with_sketch(shape, found, current, new, factorise)


def _face(
    objective: Objective, x: jax.Array, gradient: jax.Array
) -> tuple[Face | None, jax.Array, Any]:
    """With the gradient of the penalised loss, and the entries that are free to move."""
    if objective.constraints is None:
        return None, gradient, True
    face = objective.constraints.face(x, gradient)
    return face, face.gradient, face.free


def _slack(now: Iterate) -> jax.Array:
    xp, (x, value, _, memory) = namespace(now.x), now
    # A loss that subtracts large numbers is no more precise than its parameters make it.
    model = memory.curvature.preconditioner
    sensitivity = norm(x * model.peak * xp.sqrt(model.variances)) / xp.sqrt(memory.examples)
    # A small loss may also be the difference of terms as large as the first one. Suspect that
    # only once progress halts, for it lets the slopes decide more of the trials.
    cancelled = xp.minimum(memory.tally.decrease, _MAX_CANCELLATION * abs(value))
    cancelled = xp.where(memory.tally.idle >= _SUSPECT_AFTER, cancelled, 0)
    return transition.round_off(abs(value) + sensitivity + cancelled)


def _next_size(objective: Objective, chunks: jax.Array) -> jax.Array:
    """Sizes count down from the largest, so that none falls just short of it."""
    xp, most = namespace(chunks), objective.max_chunks
    least = max(1, LEAST_EXAMPLES / (objective.shards * objective.chunking.rows))
    levels = range(max(0, int(math.log(most / least, _GROWTH) + 0.2)) + 1)
    sizes = xp.array([round(most / _GROWTH**level) for level in levels], np.int32)
    return xp.min(xp.where(sizes > chunks, sizes, most))


def _pooled(now: Iterate, found: Sketch, growing: jax.Array) -> tuple[jax.Array, ...]:
    """The size, value and gradient of the sample in hand, of which a sweep may see only the end."""
    examples = now.memory.examples + found.examples
    share = found.examples / examples
    value = now.value + share * (found.value - now.value)
    gradient = now.memory.gradient + share * (found.gradient - now.memory.gradient)
    return select(
        growing & (now.memory.chunks > 0),
        (examples, value, gradient),
        (found.examples, found.value, found.gradient),
    )


def _reviewed(
    objective: Objective,
    memory: Memory,
    purpose: _Purpose,
    x: jax.Array,
    value: jax.Array,
    found: Sketch,
) -> Origin:
    xp, origin = namespace(x), memory.origin
    at_origin = (x == origin.x).all()
    error = xp.where(
        objective.is_exact(memory.wanted), 0, 3 * found.value_spread / xp.sqrt(found.examples)
    )
    measured = origin._replace(value=xp.where(purpose.growing, value, found.value), error=error)
    origin = select(purpose.looking_back | (purpose.growing & at_origin), measured, origin)
    better = value < origin.value - origin.error
    return origin._replace(doubted=purpose.growing & ~at_origin & ~better)


def _within_budget(objective: Objective, now: Iterate, room: jax.Array) -> Memory:
    """Grow to the whole set while the budget still allows, so that no example goes unseen."""
    if not objective.finite:
        return now.memory
    xp, size, memory = namespace(room), objective.size, now.memory
    unseen = size - objective.examples(memory.chunks)
    origin = memory.origin._replace(
        checkable=memory.origin.checkable | (room // _CHECKABLE >= size)
    )
    look_back = xp.where(now.value < origin.value - 2 * origin.error, 0, size)
    # A trial and its test evaluate three times the sample at most.
    last_chance = (room - 3 * objective.examples(memory.wanted) < unseen + look_back) & (
        room >= unseen
    )
    wanted = xp.where(
        origin.checkable & last_chance & (memory.chunks > 0), objective.max_chunks, memory.wanted
    )
    return memory._replace(wanted=wanted, origin=origin)


def _unless_worse(now: Iterate) -> Iterate:
    """At the end of the budget, give up a point that could not be shown better than the start."""
    xp, memory = namespace(now.x), now.memory
    worse = memory.origin.doubted & (memory.origin.checkable | ~xp.isfinite(now.value))
    fresh = memory._replace(
        chunks=0 * memory.chunks,
        origin=memory.origin._replace(doubted=xp.bool_(False)),
        tally=Tally.start(now.x),
    )
    return select(worse, Iterate(memory.origin.x, memory.origin.value, now.search, fresh), now)
