"""What the published method and its rivals share: all that happens between their trials.

A run measures the curvature L first, so that no method is handed a worse scale than another. With
`whiten`, it is a sequence of stages, each the method itself in coordinates of its own. A claim of
convergence counts only once Newton's method has confirmed it.
"""

import abc
import dataclasses
import functools
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from sls_jax._core import transition, trees
from sls_jax._core.backend import cond, norm
from sls_jax._core.result import Status
from sls_jax._core.transition import LinesearchState, Rule
from sls_jax._fit import hessian, sizes
from sls_jax._fit.moves import Findings, Iterate, Move
from sls_jax._objective import estimates
from sls_jax._objective.flatten import Layout
from sls_jax._objective.mean_loss import Objective, Sample
from sls_jax.methods._base import Method
from sls_jax.methods._claim import Claim, awaits_examination, examined
from sls_jax.methods._frames import Frame, Plain, Point, Whitened, pass_chunks
from sls_jax.methods._monitor import Monitor

Tree = TypeVar("Tree")

_PILOT = 256  # examples that measure the curvature. The search corrects a rough figure


class Memory(NamedTuple):
    curvature: jax.Array  # L in the frame's coordinates. Zero until it is measured
    frame: Frame
    anchor: Point  # the latest iterate that a whitened run has evaluated exactly
    wants_anchor: jax.Array  # whether the next trial needs the present one to be
    misled: jax.Array  # whether samples have led the run above its anchor
    monitor: Monitor
    claim: Claim
    own: Any


class Staged(Method):
    whiten: bool

    _memory_tag: ClassVar[str] = "4"

    @abc.abstractmethod
    def _rule(self, curvature: jax.Array) -> Rule: ...

    @abc.abstractmethod
    def _attempt(
        self, objective: Objective, now: Iterate, key: jax.Array, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        """As `_move`, but the iterate is discarded if the status is `Status.BUDGET`."""

    def _first_memory(self, objective: Objective, x: jax.Array) -> Any:
        return ()

    def _with_sample(self, own: Any, examples: jax.Array, chunks: jax.Array) -> Any:
        """The first memory, for a stored run whose gradients had samples of this size."""
        return own

    def _needs_curvature(self) -> bool:
        return True

    def _anchors(self, objective: Objective) -> bool:
        """Whether the trials rely on the anchor."""
        return False

    def _in_new_stage(self, search: LinesearchState) -> LinesearchState:
        return search

    def _batch_shape(self, size: int, layout: Layout) -> tuple[int, int]:
        """The method's own wish for `_chunk_shape`."""
        return super()._chunk_shape(size, layout)

    def _chunk_shape(self, size: int, layout: Layout) -> tuple[int, int]:
        rows, groups = self._batch_shape(size, layout)
        if not self.whiten:
            return rows, groups
        their_rows, their_groups = sizes.chunk_shape(size, layout)
        return rows, min(max(groups, rows * their_groups // their_rows), their_groups)

    def _start(self, objective: Objective, x: jax.Array) -> Iterate:
        shape = sizes.sketch_shape(objective)
        memory = Memory(
            curvature=jnp.asarray(not (self.whiten or self._needs_curvature()), x.dtype),
            frame=Whitened.start(x, shape) if self.whiten else Plain(),
            anchor=Point.nowhere(x),
            wants_anchor=jnp.bool_(False),
            misled=jnp.bool_(False),
            monitor=Monitor.start(x),
            claim=Claim.none(x),
            own=self._first_memory(objective, x),
        )
        search = transition.initial_state(self._rule(jnp.ones((), x.dtype)), x.dtype)
        return Iterate.start(x, search, memory)

    def _rebuilt(self, objective: Objective, core: Iterate, gradient_size: Any) -> Iterate:
        memory = self._start(objective, core.x).memory
        own = self._with_sample(memory.own, gradient_size, objective.chunks_for(gradient_size))
        return core._replace(memory=memory._replace(own=own))

    def _findings(self, memory: Memory) -> Findings:
        return memory.claim.findings

    def _move(
        self, objective: Objective, now: Iterate, key: jax.Array, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        with jax.default_matmul_precision("highest"):
            return cond(
                awaits_examination(now),
                lambda: examined(objective, now, room, tol),
                lambda: self._search(objective, now, key, room, tol),
            )

    def _search(
        self, objective: Objective, now: Iterate, key: jax.Array, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        """Any move but an examination. Unlike that, these run only in a trace."""
        memory = now.memory
        next_work = [
            (memory.claim.chunks > 0) | memory.wants_anchor | _renewal_due(now),
            memory.curvature == 0,
            True,
        ]
        branches = [
            lambda: self._survey(objective, now, room),
            lambda: self._calibrate(objective, now, key, room),
            lambda: self._work(objective, now, key, room, tol),
        ]
        after, move = lax.switch(jnp.argmax(jnp.array(next_work)), branches)
        return either(move.status == Status.BUDGET.code, now, after), move

    def _work(
        self, objective: Objective, now: Iterate, key: jax.Array, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        after, move = self._attempt(objective, now, key, room, tol)
        memory, claims = after.memory, move.status == Status.CONVERGED.code
        chunks = objective.chunks_for(jnp.inf if objective.finite else move.gradient_size)
        due = claims & (memory.monitor.steps >= memory.claim.not_before)
        memory = memory._replace(claim=memory.claim._replace(chunks=due * chunks))
        if self.whiten:
            memory = memory._replace(frame=memory.frame.charged(objective, move.cost))
        status = jnp.where(move.status == Status.STALLED.code, memory.claim.cause, move.status)
        status = jnp.where(claims, Status.RUNNING.code, status)
        return _anchored(objective, after._replace(memory=memory)), move._replace(status=status)

    def _calibrate(
        self, objective: Objective, now: Iterate, key: jax.Array, room: jax.Array
    ) -> tuple[Iterate, Move]:
        memory = now.memory
        value, curvature, cost = _measure_curvature(objective, memory.frame, now.x, key, room)
        if self.whiten:
            memory = memory._replace(frame=dataclasses.replace(memory.frame, scale=curvature))
            value, curvature = now.value, jnp.ones_like(curvature)
        # A run that is resumed without its memory keeps its α and δ.
        first = value, transition.initial_state(self._rule(curvature), now.x.dtype)
        value, search = trees.select(now.search.num_trials > 0, (now.value, now.search), first)
        calibrated = Iterate(now.x, value, search, memory._replace(curvature=curvature))
        return calibrated, Move.between_trials(now, cost, (Status.BUDGET, cost == 0))

    def _survey(self, objective: Objective, now: Iterate, room: jax.Array) -> tuple[Iterate, Move]:
        """Evaluate x on the whole set: for a new stage, an anchor, or a claim."""
        x, value, search, memory = now
        frame, claim = memory.frame, memory.claim
        chunks = jnp.where(claim.chunks > 0, claim.chunks, pass_chunks(objective))
        size = objective.examples(chunks)
        known = self.whiten and objective.finite and jnp.all(frame.surveyed == x)
        frame, found, spread = cond(
            known,
            lambda: (memory.frame, *memory.frame.latest()),
            lambda: memory.frame.survey(objective, x, jnp.where(size <= room, chunks, 0)),
        )
        cost = jnp.where(known, 0, size)

        if self.whiten:
            due = _renewal_due(now)
            frame = lax.cond(due, Whitened.renewed, lambda frame: frame, frame)
            search = trees.select(due, self._in_new_stage(search), search)
        spread = jnp.where(jnp.isfinite(spread), spread, 0)  # one example has none
        claim = trees.select(claim.chunks > 0, claim._replace(at=found, spread=spread), claim)
        memory = memory._replace(frame=frame, wants_anchor=jnp.bool_(False), claim=claim)
        # A search along a line may be comparing with the value of its own batch, so that stays.
        value = jnp.where(jnp.isnan(value), found.value, value)
        after = _anchored(objective, Iterate(x, value, search, memory))
        finite = trees.all_finite(found)
        if self._anchors(objective):
            anchor = now.memory.anchor
            lower = finite & (found.value <= anchor.value + transition.round_off(anchor.value))
            misled = ~(lower | now.memory.misled) & trees.all_finite(anchor.x)
            after, finite = either(misled, _back_at_anchor(now), after), finite | misled
        return after, Move.between_trials(
            now,
            jnp.where(cost <= room, cost, 0),
            (Status.BUDGET, cost > room),
            (Status.NOT_FINITE, ~finite),
        )


def either(condition: jax.Array, chosen: Tree, otherwise: Tree) -> Tree:
    """As `trees.select`, which would compile a kernel for each of a memory's many leaves."""
    return cond(condition, lambda: chosen, lambda: otherwise)


def observe(
    now: Iterate,
    tol: jax.Array,
    value: jax.Array,
    gradient: jax.Array,
    error: jax.Array,
    decrease: jax.Array,
) -> tuple[Monitor, jax.Array]:
    """`Monitor.observe`, in the run's frame, for a trial from `now`."""
    frame = now.memory.frame
    whitened = frame.solve(gradient) if isinstance(frame, Whitened) else None
    return now.memory.monitor.observe(tol, now.x, value, gradient, error, decrease, whitened)


def _renewal_due(now: Iterate) -> jax.Array:
    """A stage ends on an accepted trial, so that no search along a line is cut in two."""
    frame = now.memory.frame
    if isinstance(frame, Plain):
        return jnp.bool_(False)
    return frame.due & (now.search.accepted | (frame.stage == 0))


def _anchored(objective: Objective, now: Iterate) -> Iterate:
    memory = now.memory
    if isinstance(memory.frame, Plain) or not objective.finite:
        return now
    found, _ = memory.frame.latest()
    anchor = trees.select(found.is_at(now.x), found, memory.anchor)
    return now._replace(memory=memory._replace(anchor=anchor))


def _back_at_anchor(now: Iterate) -> Iterate:
    """Samples have missed an example that matters. The run goes on without any."""
    memory, (x, value, _) = now.memory, now.memory.anchor
    memory = memory._replace(
        frame=dataclasses.replace(memory.frame, worked=jnp.zeros_like(value)),
        wants_anchor=jnp.bool_(False),
        misled=jnp.bool_(True),
        monitor=memory.monitor._replace(decrease=memory.monitor.decrease - (value - now.value)),
        claim=memory.claim._replace(chunks=jnp.int32(0)),
    )
    return Iterate(x, value, now.search, memory)


def _measure_curvature(
    objective: Objective, frame: Frame, x: jax.Array, key: jax.Array, room: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The value, a positive curvature along the gradient, and their cost (zero without room)."""
    chunks = objective.chunks_for(_PILOT)
    sweeps = 2 if isinstance(frame, Plain) else 1
    pilot = Sample(0, jnp.where(sweeps * objective.examples(chunks) <= room, chunks, 0), key)
    times = functools.partial(hessian.of_sample, objective, pilot, x)
    if isinstance(frame, Plain):
        mean = estimates.value_and_gradient(objective, x, pilot).mean
        value, length = mean[0], jnp.linalg.norm(mean[1:])
        curvature = norm(times((mean[1:] / norm(mean[1:]))[None])[0])
    else:
        _, value, gradient = frame.origin
        length = jnp.sqrt(gradient @ frame.solve(gradient))
        image = times(frame.solve(gradient)[None] / length)[0]
        curvature = jnp.sqrt(image @ frame.solve(image))
    # Where the loss is linear, settle for a first step of unit length.
    for fallback in (length, 1):
        curvature = jnp.where(jnp.isfinite(curvature) & (curvature > 0), curvature, fallback)
    return value, curvature, sweeps * objective.examples(pilot.stop)
