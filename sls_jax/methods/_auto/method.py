"""The default method: preconditioned L-BFGS on a growing sample, tested on fresh examples.

A move is one sweep. It either evaluates a trial point on the sample in hand, or evaluates the
present point on the examples by which the sample grows. One sweep in the program serves both, which
keeps compilation short.
"""

import dataclasses
import math
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sls_jax._core import transition, trees
from sls_jax._core.checks import require_between
from sls_jax._core.result import Status
from sls_jax._core.transition import Rule
from sls_jax._objective import estimates
from sls_jax._objective.chunks import scramble
from sls_jax._objective.flatten import Layout
from sls_jax._objective.mean_loss import Objective, Sample
from sls_jax.methods._auto import sketch
from sls_jax.methods._auto.curvature import Curvature
from sls_jax.methods._auto.preconditioner import Shape
from sls_jax.methods._auto.sketch import Sketch
from sls_jax.methods._base import Iterate, Method, Move
from sls_jax.methods._stopping import Certificate

_RULE = Rule(init_alpha=1.0, max_alpha=1.0, theta=0.01, gamma=2.0)
_GROWTH = 4
_KEPT = 0.25  # the share of a decrease that fresh examples must confirm, or the sample grows
_GROW_AFTER, _RESTART_AFTER, _STALL_AFTER = 12, 30, 60  # moves without progress
_SUSPECT_AFTER, _MAX_CANCELLATION = 2, 1e3
_COPIES = 8  # of the sketch, or of the pairs' steps, that can be alive at once


class Memory(NamedTuple):
    chunks: jax.Array  # in the sample in hand
    wanted: jax.Array  # chunks in the sample for the next trial
    gradient: jax.Array
    direction: jax.Array
    origin: jax.Array  # the start, to return to if new examples have no finite loss
    curvature: Curvature
    certificate: Certificate


class _Verdict(NamedTuple):
    success: jax.Array
    change: jax.Array  # of the loss, on the examples that decided
    outgrown: jax.Array  # the sample in hand no longer speaks for the rest
    informative: jax.Array  # the trial's pair describes the curvature near x
    examples: jax.Array
    cost: jax.Array


@dataclasses.dataclass(frozen=True)
class Auto(Method):
    """Preconditioned L-BFGS on a growing sample, with each trial tested on fresh examples.

    Attributes:
        memory_bytes: The budget for the preconditioner and the L-BFGS pairs, working copies
            included. The least that they can use is 16 copies of the parameters.
    """

    memory_bytes: int = 2**30

    # Not options: the ablation overrides them to measure what each part contributes.
    _pairs: ClassVar[int] = 16
    _accuracy: ClassVar[float] = 0.5  # the test's standard error, in units of δ²
    _subsample: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_between("memory_bytes", self.memory_bytes, 0)

    def _entries(self, layout: Layout) -> int:
        return int(self.memory_bytes) // (_COPIES * layout.dtype.itemsize)

    def _chunk_shape(self, size: int, layout: Layout) -> tuple[int, int]:
        buckets = Shape.rows_for(layout.size, self._entries(layout))
        rows = min(max(size // 64, 256), 2048)
        group_size = min(max(size // (2 * buckets), 1), 32)
        return rows, max(2, min(rows // group_size, buckets))

    def _shape(self, objective: Objective) -> Shape:
        layout, groups = objective.layout, objective.chunking.groups
        return Shape.fit(layout.size, self._entries(layout), groups, objective.max_chunks)

    def _default_tol(self, finite: bool, dtype: jnp.dtype) -> float:
        return float(jnp.finfo(dtype).eps) if finite else super()._default_tol(finite, dtype)

    def _start(self, objective: Objective, x: jax.Array) -> Iterate:
        pairs = max(2, min(self._pairs, self._entries(objective.layout) // len(x)))
        curvature = Curvature.empty(self._shape(objective), pairs, x)
        wanted = _next_size(objective, 0 if self._subsample else objective.max_chunks)
        zero = jnp.zeros_like(x)
        memory = Memory(jnp.int32(0), wanted, zero, zero, x, curvature, Certificate.start(x))
        return Iterate.start(x, transition.initial_state(_RULE, x.dtype), memory)

    def _move(
        self, objective: Objective, now: Iterate, key: jax.Array, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        sample = _sample(now.memory)
        cost = objective.examples(sample.stop) - objective.examples(sample.start)
        untested = _growing(now.memory) | objective.is_exact(sample.stop)
        least = cost + jnp.where(untested, 0, 2 * objective.examples(1))
        return lax.cond(
            least <= room,
            lambda: self._sweep_and_decide(objective, now, key, cost, room - cost, tol),
            lambda: (now, Move.over_budget(now)),
        )

    def _sweep_and_decide(
        self,
        objective: Objective,
        now: Iterate,
        key: jax.Array,
        cost: jax.Array,
        room: jax.Array,
        tol: jax.Array,
    ) -> tuple[Iterate, Move]:
        x, value, search, memory = now
        shape, growing, chunks = self._shape(objective), _growing(memory), memory.wanted
        size, exact = objective.examples(chunks), objective.is_exact(chunks)

        point = jnp.where(growing, x, x + search.alpha * memory.direction)
        found = sketch.sweep(objective, point, _sample(memory), shape.rows)
        finite = jnp.isfinite(found.value + (0 * point) @ found.gradient)
        verdict = self._judge(objective, now, point, found, finite & ~growing, key, room)

        slope = memory.direction @ memory.gradient
        rule = _RULE._replace(accelerate=~verdict.success)
        tried = transition.advance(rule, search, slope, verdict.success, slope < 0)
        # A rejection on the old sample says nothing about the length of the next direction.
        search = trees.select(growing, search._replace(alpha=jnp.ones_like(value)), tried)
        accepted = ~growing & tried.accepted
        value, gradient = trees.select(
            growing | accepted, _pooled(objective, now, found), (value, memory.gradient)
        )

        step = jnp.where(verdict.informative, point - x, 0)
        curvature = memory.curvature.with_pair(
            shape, step, found.gradient - memory.gradient, accepted
        )
        curvature = curvature.doubted(shape, memory.certificate.doubting)
        curvature = self._learn(curvature, shape, found, finite & (growing | accepted), growing)
        curvature = curvature.forgetting(memory.certificate.idle == _RESTART_AFTER)
        x = jnp.where(accepted, point, x)
        noise = jnp.where(exact, 0, 1 / size.astype(x.dtype) - 1 / objective.size)
        curvature, direction, outlook = curvature.plan(shape, x, value, gradient, noise)
        exhausted = outlook.remaining <= _KEPT * outlook.sampling_error
        if objective.finite:
            # However quiet the sample, one example outside it could matter this much.
            unseen = noise * jnp.maximum(memory.certificate.decrease, abs(value))
            outlook = outlook._replace(sampling_error=outlook.sampling_error + unseen)
        decrease = jnp.where(accepted, -verdict.change, 0)
        certificate, settled, converged = memory.certificate.observe(
            tol, value, gradient, outlook, decrease, growing
        )

        outgrown = verdict.outgrown | exhausted | settled | (certificate.idle >= _GROW_AFTER)
        wanted = jnp.where(outgrown & ~growing, _next_size(objective, chunks), chunks)
        lost = growing & ~finite
        status = Status.first(
            (Status.NOT_FINITE, lost & (memory.certificate.decrease == 0)),
            # Short of the whole set, only a sample that is mostly new can vouch for the point.
            (Status.CONVERGED, converged & ~lost & (exact | (growing & (memory.chunks > 0)))),
            (Status.STALLED, certificate.idle >= _STALL_AFTER),
        )
        x, certificate = trees.select(lost, (memory.origin, Certificate.start(x)), (x, certificate))
        chunks = jnp.where(lost, 0, chunks)
        grad_norm = jnp.sqrt(memory.gradient @ memory.gradient)
        memory = Memory(chunks, wanted, gradient, direction, memory.origin, curvature, certificate)
        move = Move(~growing, cost + verdict.cost, status, grad_norm, size, verdict.examples)
        return Iterate(x, value, search, memory), move

    def _learn(
        self, curvature: Curvature, shape: Shape, found: Sketch, current: jax.Array, new: jax.Array
    ) -> Curvature:
        return curvature.with_sketch(shape, found, current, new)

    def _judge(
        self,
        objective: Objective,
        now: Iterate,
        point: jax.Array,
        found: Sketch,
        is_trial: jax.Array,
        key: jax.Array,
        room: jax.Array,
    ) -> _Verdict:
        """Test a trial on the sample in hand and then, unless that is exact, on other examples."""
        x, value, search, memory = now
        chunks, exact = memory.wanted, objective.is_exact(memory.wanted)
        slope, trial_slope = memory.direction @ memory.gradient, memory.direction @ found.gradient
        # A loss that subtracts large numbers is no more precise than its parameters make it.
        wobble = x * memory.curvature.spread
        sensitivity = jnp.sqrt(wobble @ wobble / found.examples)
        # A small loss may also be the difference of terms as large as the first one. Suspect that
        # only once progress halts, for it lets the slopes decide more of the trials.
        cancelled = jnp.minimum(memory.certificate.decrease, _MAX_CANCELLATION * abs(value))
        cancelled = jnp.where(memory.certificate.idle >= _SUSPECT_AFTER, cancelled, 0)
        slack = transition.round_off(abs(value) + sensitivity + cancelled)
        change = found.value - value
        change = jnp.where(
            abs(change) <= 2 * slack, search.alpha * (slope + trial_slope) / 2, change
        )
        passed = is_trial & transition.sufficient_decrease(_RULE, search, change, slope)
        # On a parabola the factor is 2. Far above it, the trial has hit a wall such as exp's.
        gentle = search.alpha * (trial_slope - slope) <= 3 * (change - search.alpha * slope)

        rest = objective.max_chunks - chunks
        most = jnp.minimum(chunks, rest)
        shuffle = (scramble(jnp.uint32(0), jax.random.key_data(key)) >> 1).astype(jnp.int32)
        first = chunks + shuffle % (rest - most + 1)
        by_delta = self._accuracy * transition.delta_squared_for(_RULE, search, slope)

        def agrees(fresh: jax.Array) -> jax.Array:
            return fresh <= _KEPT * change + slack

        def error(fresh: jax.Array) -> jax.Array:
            # δ² can lag far above the decrease, and noise alone must not make the sample grow.
            return jnp.where(agrees(fresh), by_delta, jnp.minimum(by_delta, -change / 2)) + slack

        held_out = passed & (rest > 0)
        chunks_left = jnp.where(held_out, jnp.minimum(most, room // (2 * objective.examples(1))), 0)
        sample = Sample(first, first + chunks_left)
        fresh, precise, used = estimates.paired_change(objective, x, point, sample, error, -change)
        confirmed = transition.sufficient_decrease(_RULE, search, fresh, slope, slack)
        return _Verdict(
            success=passed & (confirmed | ~held_out),
            change=jnp.where(held_out, fresh, change),
            outgrown=held_out & ~(agrees(fresh) & precise),
            informative=is_trial & (passed | gentle),
            examples=objective.examples(jnp.where(exact, chunks, used)),
            cost=2 * objective.examples(used),
        )


def _growing(memory: Memory) -> jax.Array:
    return memory.wanted > memory.chunks


def _sample(memory: Memory) -> Sample:
    return Sample(jnp.where(_growing(memory), memory.chunks, 0), memory.wanted)


def _next_size(objective: Objective, chunks: jax.Array | int) -> jax.Array:
    """Sizes count down from the largest, so that none falls just short of it."""
    most = objective.max_chunks
    levels = range(int(math.log(most, _GROWTH)) + 1)
    sizes = jnp.array([round(most / _GROWTH**level) for level in levels], jnp.int32)
    return jnp.min(jnp.where(sizes > chunks, sizes, most))


def _pooled(objective: Objective, now: Iterate, found: Sketch) -> tuple[jax.Array, jax.Array]:
    """The value and gradient on the whole sample, of which the sweep may have seen only the end."""
    start, stop, _ = _sample(now.memory)
    # Empty slots make the size of a part approximate, but that of the whole set is known.
    pooled = found.examples + objective.examples(start)
    share = found.examples / jnp.where(objective.is_exact(stop), objective.size, pooled)
    return jax.tree.map(
        lambda old, new: jnp.where(start == 0, new, old + share * (new - old)),
        (now.value, now.memory.gradient),
        (found.value, found.gradient),
    )
