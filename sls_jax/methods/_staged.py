"""What the published method and its rivals share: all that happens between their trials.

A run measures the curvature L first, so that no method is handed a worse scale than another. With
`whiten`, it is a sequence of stages, each the method itself in coordinates of its own. A claim of
convergence counts only once it is confirmed.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from sls_jax._core import transition, trees
from sls_jax._core.result import Status
from sls_jax._core.transition import LinesearchState, Rule
from sls_jax._objective import estimates
from sls_jax._objective.estimates import Moments
from sls_jax._objective.flatten import Layout
from sls_jax._objective.mean_loss import Objective, Sample
from sls_jax._objective.sources import Chunk
from sls_jax.methods._auto.method import Auto
from sls_jax.methods._base import Iterate, Method, Move
from sls_jax.methods._confirmation import Confirmation, Phase
from sls_jax.methods._frames import Frame, Plain, Point, Whitened, pass_chunks
from sls_jax.methods._stopping import Monitor, tolerated_gap

Tree = TypeVar("Tree")

_PILOT = 256  # examples that measure the curvature. The search corrects a rough figure
PRECONDITIONED = Auto()  # whitening takes its sizes and its memory budget from this


class Memory(NamedTuple):
    curvature: jax.Array  # L in the frame's coordinates. Zero until it is measured
    frame: Frame
    anchor: Point  # the latest iterate that a whitened run has evaluated exactly
    wants_anchor: jax.Array  # whether the next trial needs the present one to be
    misled: jax.Array  # whether samples have led the run above its anchor
    monitor: Monitor
    confirmation: Confirmation
    own: Any


class Staged(Method):
    whiten: bool

    _memory_tag: ClassVar[str] = "2"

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
        their_rows, their_groups = PRECONDITIONED._chunk_shape(size, layout)
        return rows, min(max(groups, rows * their_groups // their_rows), their_groups)

    def _start(self, objective: Objective, x: jax.Array) -> Iterate:
        shape = PRECONDITIONED._shape(objective)
        memory = Memory(
            curvature=jnp.asarray(not (self.whiten or self._needs_curvature()), x.dtype),
            frame=Whitened.start(x, shape) if self.whiten else Plain(),
            anchor=Point.nowhere(x),
            wants_anchor=jnp.bool_(False),
            misled=jnp.bool_(False),
            monitor=Monitor.start(x),
            confirmation=Confirmation.resting(x),
            own=self._first_memory(objective, x),
        )
        search = transition.initial_state(self._rule(jnp.ones((), x.dtype)), x.dtype)
        return Iterate.start(x, search, memory)

    def _rebuilt(self, objective: Objective, core: Iterate, gradient_size: Any) -> Iterate:
        memory = self._start(objective, core.x).memory
        own = self._with_sample(memory.own, gradient_size, objective.chunks_for(gradient_size))
        return core._replace(memory=memory._replace(own=own))

    def _move(
        self, objective: Objective, now: Iterate, key: jax.Array, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        memory, phase = now.memory, now.memory.confirmation.phase
        next_work = [
            (phase == Phase.SOUNDING) | (phase == Phase.SOLVING),
            (phase != Phase.RESTING) | memory.wants_anchor | _renewal_due(now),
            memory.curvature == 0,
            True,
        ]
        branches = [
            lambda: _multiply(objective, now, room, tol),
            lambda: self._survey(objective, now, room, tol),
            lambda: self._calibrate(objective, now, key, room),
            lambda: self._work(objective, now, key, room, tol),
        ]
        with jax.default_matmul_precision("highest"):
            after, move = lax.switch(jnp.argmax(jnp.array(next_work)), branches)
        return either(move.status == Status.BUDGET.code, now, after), move

    def _work(
        self, objective: Objective, now: Iterate, key: jax.Array, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        after, move = self._attempt(objective, now, key, room, tol)
        memory, claims = after.memory, move.status == Status.CONVERGED.code
        chunks = objective.chunks_for(jnp.inf if objective.finite else move.gradient_size)
        confirmation = memory.confirmation.claimed(claims, memory.monitor.steps, chunks)
        memory = memory._replace(confirmation=confirmation)
        if self.whiten:
            memory = memory._replace(frame=memory.frame.charged(objective, move.cost))
        status = jnp.where(claims, Status.RUNNING.code, move.status)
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
        return calibrated, _between_trials(now, cost, (Status.BUDGET, cost == 0))

    def _survey(
        self, objective: Objective, now: Iterate, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        """Evaluate a point on the whole set: for a new stage, an anchor, or a confirmation."""
        x, value, search, memory = now
        frame, check, monitor = memory.frame, memory.confirmation, memory.monitor
        opening, closing = check.phase == Phase.OPENING, check.phase == Phase.CLOSING
        point = jnp.where(closing, x + check.step, x)
        chunks = jnp.where(opening | closing, check.chunks, pass_chunks(objective))
        size = objective.examples(chunks)
        cost, affordable = size, jnp.where(size <= room, chunks, 0)
        if self.whiten and objective.finite:
            known = jnp.all(frame.surveyed == point)
            cost = jnp.where(known, 0, size)
            frame, found, spread = lax.cond(
                known,
                lambda: (memory.frame, *memory.frame.latest()),
                lambda: memory.frame.survey(objective, point, affordable),
            )
        else:
            frame, found, spread = frame.survey(objective, point, affordable)

        if self.whiten:
            due = _renewal_due(now) & ~closing
            frame = lax.cond(due, Whitened.renewed, lambda frame: frame, frame)
            search = trees.select(due, self._in_new_stage(search), search)
        allowed = tolerated_gap(tol, check.start.value, monitor.decrease)
        closed = check.closed(found, spread, size, allowed, monitor.decrease, monitor.steps)
        opened = check.opened(found, spread, monitor.felt)
        check = either(opening, opened, either(closing, closed, check))

        memory = memory._replace(frame=frame, wants_anchor=jnp.bool_(False), confirmation=check)
        # A search along a line may be comparing with the value of its own batch, so that stays.
        confirmed = check.phase == Phase.CONFIRMED
        value = jnp.select([confirmed, jnp.isnan(value)], [check.start.value, found.value], value)
        after, finite = (
            _anchored(objective, Iterate(x, value, search, memory)),
            trees.all_finite(found),
        )
        if self._anchors(objective):
            anchor = now.memory.anchor
            lower = finite & (found.value <= anchor.value + transition.round_off(anchor.value))
            misled = ~(lower | closing | now.memory.misled) & trees.all_finite(anchor.x)
            after, finite = either(misled, _back_at_anchor(now), after), finite | misled
        return after, _between_trials(
            now,
            jnp.where(cost <= room, cost, 0),
            (Status.BUDGET, cost > room),
            (Status.NOT_FINITE, ~closing & ~finite),
            (Status.CONVERGED, confirmed),
        )


def either(condition: jax.Array, chosen: Tree, otherwise: Tree) -> Tree:
    """As `trees.select`, which would compile a kernel for each of a memory's many leaves."""
    return lax.cond(condition, lambda: chosen, lambda: otherwise)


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
        confirmation=Confirmation.resting(x),
    )
    return Iterate(x, value, now.search, memory)


def _multiply(
    objective: Objective, now: Iterate, room: jax.Array, tol: jax.Array
) -> tuple[Iterate, Move]:
    frame, check, monitor = now.memory.frame, now.memory.confirmation, now.memory.monitor
    cost = objective.examples(check.chunks)
    sample = Sample(0, jnp.where(cost <= room, check.chunks, 0))
    check = check.multiplied(
        _hessian(objective, now.x, sample),
        check.by_unit if isinstance(frame, Plain) else frame.solve,
        tolerated_gap(tol, check.start.value, monitor.decrease),
        monitor.steps,
    )
    move = _between_trials(now, objective.examples(sample.stop), (Status.BUDGET, cost > room))
    return now._replace(memory=now.memory._replace(confirmation=check)), move


def _between_trials(now: Iterate, cost: jax.Array, *statuses: tuple[Status, jax.Array]) -> Move:
    return Move.over_budget(now)._replace(cost=cost, status=Status.first(*statuses))


def _measure_curvature(
    objective: Objective, frame: Frame, x: jax.Array, key: jax.Array, room: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The value, a positive curvature along the gradient, and their cost (zero without room)."""
    chunks = objective.chunks_for(_PILOT)
    sweeps = 2 if isinstance(frame, Plain) else 1
    pilot = Sample(0, jnp.where(sweeps * objective.examples(chunks) <= room, chunks, 0), key)
    if isinstance(frame, Plain):
        mean = estimates.value_and_gradient(objective, x, pilot).mean
        value, length = mean[0], jnp.linalg.norm(mean[1:])
        curvature = estimates.curvature(objective, x, mean[1:], pilot)
    else:
        _, value, gradient = frame.origin
        length = jnp.sqrt(gradient @ frame.solve(gradient))
        image = _hessian(objective, x, pilot)(frame.solve(gradient) / length)
        curvature = jnp.sqrt(image @ frame.solve(image))
    # Where the loss is linear, settle for a first step of unit length.
    for fallback in (length, 1):
        curvature = jnp.where(jnp.isfinite(curvature) & (curvature > 0), curvature, fallback)
    return value, curvature, sweeps * objective.examples(pilot.stop)


def _hessian(
    objective: Objective, x: jax.Array, sample: Sample
) -> Callable[[jax.Array], jax.Array]:
    """The product of a vector with the sample's Hessian. Each example costs one evaluation."""

    def product(vector: jax.Array) -> jax.Array:
        def measure(chunk: Chunk) -> Moments:
            batch, present = chunk

            def total(x: jax.Array) -> jax.Array:
                return jnp.sum(jnp.where(present, objective.losses(x, batch), 0))

            # Reverse mode twice, because forward mode fails on a custom_vjp.
            image = jax.grad(lambda x: jax.grad(total)(x) @ vector)(objective.per_replica(x))
            return Moments.of_groups(present.sum(dtype=x.dtype)[None], image[None])

        return estimates.moments(objective, measure, len(x), sample).mean

    return product
