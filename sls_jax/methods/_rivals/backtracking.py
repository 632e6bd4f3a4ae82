"""Armijo's backtracking, on exact values and on estimates of a fixed size."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sls_jax._core import trees
from sls_jax._core.checks import require_count, require_positive
from sls_jax._core.transition import Rule
from sls_jax._fit.moves import Iterate, Move
from sls_jax._objective import estimates
from sls_jax._objective.flatten import Layout
from sls_jax._objective.mean_loss import Objective, Sample
from sls_jax.methods._published import rule_of
from sls_jax.methods._rivals import shared
from sls_jax.methods._rivals.shared import Rival


class Exact(NamedTuple):
    known: jax.Array  # whether x has been evaluated yet
    gradient: jax.Array


@dataclasses.dataclass(frozen=True)
class Backtracking(Rival):
    """Gradient descent on the whole data set. α is kept on success and shrunk on failure.

    Attributes:
        init_alpha: The first step size, and so the largest. By default 16/L, with L the curvature
            along the first gradient.
        theta: The fraction of the predicted decrease that a trial must achieve.
        gamma: The factor by which α shrinks.
        whiten: Run in the whitened coordinates of `PaquetteScheinberg`.
    """

    init_alpha: float | None = None
    theta: float = 0.5
    gamma: float = 2.0
    whiten: bool = False

    _needs_exact_values = True

    def __post_init__(self) -> None:
        Rule(theta=self.theta, gamma=self.gamma).checked()
        require_positive(self, "init_alpha")

    def _batch_shape(self, size: int, layout: Layout) -> tuple[int, int]:
        return 256, 2  # it needs no variances

    def _rule(self, curvature: jax.Array) -> Rule:
        first = 16 / curvature if self.init_alpha is None else self.init_alpha
        return Rule(first, theta=self.theta, gamma=1.0, shrink=self.gamma)

    def _first_memory(self, objective: Objective, x: jax.Array) -> Exact:
        return Exact(jnp.bool_(False), jnp.zeros_like(x))

    def _attempt(
        self, objective: Objective, now: Iterate, key: jax.Array, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        x, value, search, memory = now
        rule, (known, gradient) = self._rule(memory.curvature), memory.own
        chunks = shared.affordable(objective, objective.max_chunks, room)
        if self.whiten:  # the stage has evaluated its first point
            known, (_, value, gradient) = jnp.bool_(True), memory.anchor
        direction = -memory.frame.solve(gradient)
        slope, trial = direction @ gradient, x + search.alpha * direction
        frame, found, _ = memory.frame.survey(objective, trial, chunks)

        advanced = shared.judged(rule, search, value, slope, found.value - value)
        search = trees.select(known, advanced, search)
        own = Exact(jnp.bool_(True), jnp.where(search.accepted | ~known, found.gradient, gradient))
        seen = Iterate(trial, found.value, search, memory._replace(frame=frame, own=own))
        now, error = now._replace(value=value), jnp.zeros_like(value)
        return shared.concluded(objective, now, seen, tol, known, gradient, error, chunks)


@dataclasses.dataclass(frozen=True)
class StochasticBacktracking(Rival):
    """The rule for α of `PaquetteScheinberg`, on independent batches that never grow.

    It has no guarantee: the loss can rise, and α can collapse. Unless a batch is the whole data
    set, it cannot tell that it has converged, so give it a budget.

    Attributes:
        batch_size: Examples for the gradient, and again for the test. Rounded to whole chunks.
        init_alpha: The first step size. By default 1/L, with L the curvature along the first
            gradient.
        max_alpha: The largest step size. By default 16/L.
        theta: The fraction of the predicted decrease that a trial must achieve.
        gamma: The factor by which α grows and shrinks.
        whiten: Run in the whitened coordinates of `PaquetteScheinberg`.
    """

    batch_size: int = 128
    init_alpha: float | None = None
    max_alpha: float | None = None
    theta: float = 0.5
    gamma: float = 2.0
    whiten: bool = False

    def __post_init__(self) -> None:
        Rule(theta=self.theta, gamma=self.gamma).checked()
        require_count("batch_size", self.batch_size, 2)
        require_positive(self, "init_alpha", "max_alpha")

    def _batch_shape(self, size: int, layout: Layout) -> tuple[int, int]:
        return min(self.batch_size, 256), 2

    def _rule(self, curvature: jax.Array) -> Rule:
        return rule_of(self, curvature)

    def _attempt(
        self, objective: Objective, now: Iterate, key: jax.Array, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        x, _, search, memory = now
        rule = self._rule(memory.curvature)
        chunks = shared.nearest_chunks(objective, self.batch_size)
        chunks = shared.affordable(objective, chunks, room, evaluations=3)
        for_gradient, for_values = (Sample(0, chunks, part) for part in jax.random.split(key))

        gradient = estimates.value_and_gradient(objective, x, for_gradient).mean[1:]
        direction = -memory.frame.solve(gradient)
        slope, trial = direction @ gradient, x + search.alpha * direction
        before, after, change = estimates.values(objective, x, trial, for_values).mean
        search = shared.judged(rule, search, before, slope, change)

        # A collapse of α would pass for convergence, so only exact gradients count as evidence.
        error = shared.gradient_error(objective, gradient, jnp.inf, chunks)
        now, seen = now._replace(value=before), Iterate(trial, after, search, memory)
        tried = jnp.bool_(True)
        made, move = shared.concluded(objective, now, seen, tol, tried, gradient, error, chunks)
        return made, move._replace(cost=3 * move.cost)
