"""What a method carries from one move to the next, and what it reports of each."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from sls_jax._core.backend import namespace
from sls_jax._core.result import Status
from sls_jax._core.transition import LinesearchState


class Iterate(NamedTuple):
    """What a method carries from one move to the next."""

    x: jax.Array
    value: jax.Array  # the latest estimate of f(x), NaN before the first
    search: LinesearchState
    memory: Any  # the method's own

    @classmethod
    def start(cls, x: jax.Array, search: LinesearchState, memory: Any) -> "Iterate":
        return cls(x, namespace(x).full((), jnp.nan, x.dtype), search, memory)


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
        xp = namespace(now.x)
        none, status = xp.int32(0), xp.int32(Status.BUDGET.code)
        return cls(xp.bool_(False), none, status, xp.zeros_like(now.value), none, none)

    @classmethod
    def between_trials(
        cls, now: Iterate, cost: jax.Array, *statuses: tuple[Status, jax.Array]
    ) -> "Move":
        return cls.over_budget(now)._replace(cost=cost, status=Status.first(*statuses))


class Findings(NamedTuple):
    """What is known about particular parameters, as masks over the vector."""

    imprecise: jax.Array  # the dtype limits them
    flat: jax.Array  # they have stopped affecting the loss
    unused: jax.Array  # they never did

    @classmethod
    def none(cls, x: jax.Array) -> "Findings":
        return cls(*(namespace(x).zeros(len(x), bool) for _ in cls._fields))
