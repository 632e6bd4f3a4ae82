"""A random gradient, tested on exact values."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sls_jax._core import transition, trees
from sls_jax._core.checks import require_between, require_positive
from sls_jax._core.transition import Rule
from sls_jax._fit.moves import Iterate, Move
from sls_jax._objective.mean_loss import Objective, Sample
from sls_jax.methods._published import draw_gradient, rule_of
from sls_jax.methods._rivals import shared
from sls_jax.methods._rivals.shared import Rival


class Sampled(NamedTuple):
    chunks: jax.Array  # in the latest gradient; zero until f(x) is known


@dataclasses.dataclass(frozen=True)
class CartisScheinberg(Rival):
    """The line search of Cartis and Scheinberg (2017). The loss never rises, at a pass a trial.

    Attributes:
        p_g: The probability with which ‖g − ∇f‖ ≤ κ_g α‖g‖, above ½.
        kappa_g: κ_g. By default L/2, with L the curvature along the first gradient.
        init_alpha: The first step size. By default 1/L.
        max_alpha: The largest step size. By default 16/L.
        theta: The fraction of the predicted decrease that a trial must achieve.
        gamma: The factor by which α grows and shrinks.
        whiten: Run in the whitened coordinates of `PaquetteScheinberg`.
    """

    p_g: float = 0.9
    kappa_g: float | None = None
    init_alpha: float | None = None
    max_alpha: float | None = None
    theta: float = 0.5
    gamma: float = 2.0
    whiten: bool = False

    _needs_exact_values = True

    def __post_init__(self) -> None:
        Rule(theta=self.theta, gamma=self.gamma).checked()
        require_between("p_g", self.p_g, 0.5, 1)
        require_positive(self, "kappa_g", "init_alpha", "max_alpha")

    def _rule(self, curvature: jax.Array) -> Rule:
        return rule_of(self, curvature)

    def _first_memory(self, objective: Objective, x: jax.Array) -> Sampled:
        return Sampled(jnp.int32(0))

    def _attempt(
        self, objective: Objective, now: Iterate, key: jax.Array, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        x, value, search, memory = now
        rule, frame = self._rule(memory.curvature), memory.frame
        known = self.whiten | (memory.own.chunks > 0)  # a stage has evaluated its first point
        spare = jnp.where(known, room - objective.size, 0)
        drawn = draw_gradient(self, objective, now, memory.own.chunks, key, spare)
        gradient = drawn.moments.mean[1:]
        direction = -frame.solve(gradient)
        slope, trial = direction @ gradient, x + search.alpha * direction

        left = jnp.where(drawn.sufficient | ~known, room - drawn.cost, 0)
        chunks = shared.affordable(objective, objective.max_chunks, left)
        if self.whiten:  # then a renewal at this point costs nothing
            frame, (_, after, _), _ = frame.survey(objective, trial, chunks)
        else:
            after = shared.mean_loss(objective, trial, Sample(0, chunks))
        # No allowance for round-off, which would let the loss rise.
        success = transition.sufficient_decrease(rule, search, after - value, slope)
        advanced = transition.advance(rule, search, slope, success, shared.is_usable(value, slope))
        search = trees.select(known, advanced, search)

        variance = frame.variance(drawn.moments)
        error = shared.gradient_error(objective, gradient, variance, drawn.chunks)
        own = Sampled(jnp.maximum(drawn.chunks, 1))
        seen = Iterate(trial, after, search, memory._replace(frame=frame, own=own))
        made, move = shared.concluded(objective, now, seen, tol, known, gradient, error, chunks)
        size = objective.examples(drawn.chunks)
        return made, move._replace(cost=drawn.cost + move.cost, gradient_size=size)
