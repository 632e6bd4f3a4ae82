"""A run in progress: compiled blocks of trials, and the history that they leave on the host."""

import dataclasses
import functools
import time
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sls_jax._core.result import OUTCOMES, History, Result, Status
from sls_jax._core.types import PyTree
from sls_jax._objective import placement
from sls_jax._objective.sources import Source
from sls_jax._solve import solver
from sls_jax._solve.solver import Limits, Plan, SolverState

MAX_BLOCK = 256

# The columns of the log. Checkpoints store it, so new ones go last.
_VALUE, _GRAD_NORM, _ALPHA, _DELTA, _GRADIENT_SIZE, _FUNCTION_SIZE, _OUTCOME, _SAMPLES = range(8)
_SECONDS = 8


class Run(NamedTuple):
    """Replaced whole after each block, so that an interrupt always finds it consistent."""

    state: SolverState
    limits: Limits
    params: PyTree
    log: tuple[np.ndarray, ...]  # one row a trial, in pieces

    @property
    def samples(self) -> int:
        return int(_evaluations(np.asarray(self.state._spent), self.state._size))

    @property
    def status(self) -> Status:
        return list(Status)[int(np.asarray(self.state._status))]

    @property
    def whole_log(self) -> np.ndarray:
        return np.concatenate([np.empty((0, _SECONDS + 1)), *self.log])

    def extended(self, plan: Plan, source: Source, args: tuple[Any, ...], trials: int) -> "Run":
        """The run after at most so many more trials."""
        began = time.perf_counter()
        state, params, records = _block(plan, self.state, source, args, self.limits, trials)
        count, reals, integers = placement.to_host(jax.block_until_ready(records))
        if count == 0:
            return self._replace(state=state, params=params)
        samples = _evaluations(integers[:count, 3:], state._size)
        share = (samples - self.samples + 1) / (samples[-1] - self.samples + 1)
        before = self.log[-1][-1, _SECONDS] if self.log else 0.0
        seconds = before + share * (time.perf_counter() - began)
        rows = np.column_stack([reals[:count], integers[:count, :3], samples, seconds])
        return Run(state, self.limits, params, (*self.log, rows))

    def reopened(self, limits: Limits) -> "Run":
        """A run that has ended goes on if its tolerance or its budget has changed."""
        if all(map(np.array_equal, limits, self.limits)):
            return self
        state = dataclasses.replace(self.state, _status=jnp.int32(Status.RUNNING.code))
        return self._replace(state=state, limits=limits)

    def result(self, status: Status) -> Result:
        log, size = self.whole_log, self.state._size or np.nan
        history = History(
            value=log[:, _VALUE],
            grad_norm=log[:, _GRAD_NORM],
            alpha=log[:, _ALPHA],
            delta=log[:, _DELTA],
            gradient_size=log[:, _GRADIENT_SIZE].astype(np.int64),
            function_size=log[:, _FUNCTION_SIZE].astype(np.int64),
            outcome=np.array(OUTCOMES)[log[:, _OUTCOME].astype(int)],
            passes=log[:, _SAMPLES] / size,
            samples=log[:, _SAMPLES].astype(np.int64),
        )
        value, samples = float(np.asarray(self.state.value)), self.samples
        return Result(
            self.params, value, status, samples / size, samples, history, log[:, _SECONDS]
        )


def _evaluations(spent: np.ndarray, size: int | None) -> np.ndarray:
    return spent[..., 0].astype(np.int64) * solver.unit_of(size) + spent[..., 1]


@functools.partial(jax.jit, static_argnames="plan")
def _block(
    plan: Plan,
    state: SolverState,
    source: Source,
    args: tuple[Any, ...],
    limits: Limits,
    trials: jax.Array,
) -> tuple[SolverState, PyTree, PyTree]:
    layout = state._layout

    def record(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        state, count, reals, integers = carry
        state, tried = solver.move(plan, state, source, args, limits)
        state = placement.split_vectors(state, layout.size, layout.sharding)
        search = state.linesearch
        outcome = jnp.int32(2) + search.skipped - search.accepted - search.reliable
        numbers = jnp.stack([state.value, state._grad_norm, search.alpha, search.delta])
        counts = jnp.concatenate([state._sizes, outcome[None], state._spent])
        return state, count + tried, reals.at[count].set(numbers), integers.at[count].set(counts)

    empty = jnp.zeros((MAX_BLOCK, 4), layout.dtype), jnp.zeros((MAX_BLOCK, 5), jnp.int32)
    state, *records = lax.while_loop(
        lambda carry: ~carry[0].done & (carry[1] < trials), record, (state, jnp.int32(0), *empty)
    )
    return state, state.params, records
