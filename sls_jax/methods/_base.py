"""What the solver asks of a method."""

import abc
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sls_jax._core.result import Status
from sls_jax._core.transition import LinesearchState
from sls_jax._objective.flatten import Layout
from sls_jax._objective.mean_loss import Objective

_GRADIENT_ENTRIES = 2**22  # in the group gradients of one chunk


class Iterate(NamedTuple):
    """What a method carries from one move to the next."""

    x: jax.Array
    value: jax.Array  # the latest estimate of f(x), NaN before the first
    search: LinesearchState
    memory: Any  # the method's own

    @classmethod
    def start(cls, x: jax.Array, search: LinesearchState, memory: Any) -> "Iterate":
        return cls(x, jnp.full((), jnp.nan, x.dtype), search, memory)


class Move(NamedTuple):
    """The account of one move: a trial, or work that prepares for one."""

    tried: jax.Array  # whether the state machine advanced
    cost: jax.Array  # evaluations of one example
    status: jax.Array  # a `Status.code`
    grad_norm: jax.Array
    gradient_size: jax.Array
    function_size: jax.Array

    @classmethod
    def over_budget(cls, now: Iterate) -> "Move":
        none, status = jnp.int32(0), jnp.int32(Status.BUDGET.code)
        return cls(jnp.bool_(False), none, status, jnp.zeros_like(now.value), none, none)


class Method(abc.ABC):
    """A direction, a sampling rule and a test. Subclasses are frozen dataclasses of options."""

    def _chunk_shape(self, size: int, layout: Layout) -> tuple[int, int]:
        """The rows and the gradient groups that a chunk should have, for a data set of `size`."""
        rows = min(max(size // 64, 16), 256)
        return rows, max(2, _GRADIENT_ENTRIES // layout.size)

    def _default_tol(self, finite: bool, dtype: jnp.dtype) -> float:
        return 1e-4

    @abc.abstractmethod
    def _start(self, objective: Objective, x: jax.Array) -> Iterate:
        """The first iterate. It evaluates nothing."""

    @abc.abstractmethod
    def _move(
        self, objective: Objective, now: Iterate, key: jax.Array, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        """Make one move with at most `room` evaluations. `key` is new at every move.

        If the move does not fit, report `Status.BUDGET` and leave the iterate as it is.
        """
