"""When the published method and its rivals claim convergence, which Newton's method then tests."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from sls_jax._core import transition, trees
from sls_jax._core.result import Status
from sls_jax._core.types import Scalar
from sls_jax._fit.tolerance import Tolerance

_IDLE_LIMIT = 200  # α crosses the whole range of float32 in fewer steps
_REST = 30  # trials with no measurable decrease, after which the estimate has nothing to go on
_WARM_UP = 16  # trials before a stretch is long enough to lie along the flat directions
_FLATTEST = 1 / 4  # in whitened coordinates. It sets when a claim is checked, not whether it holds


class _Anchor(NamedTuple):
    x: jax.Array
    gradient: jax.Array
    decrease: jax.Array


class Monitor(NamedTuple):
    """Claims convergence when ‖∇f‖²/2μ, its estimate of f − f*, is small. It can be wrong.

    μ is the curvature between now and a point from the first half of the run. Progress over so
    long a stretch lies along the flat directions, where the remaining decrease is. Flatter ones
    may yet be unseen, so the decrease over that stretch is added.
    """

    older: _Anchor
    newer: _Anchor
    steps: jax.Array
    idle: jax.Array  # trials since the last one that measurably lowered the loss
    decrease: jax.Array
    curvature: jax.Array

    @classmethod
    def start(cls, x: jax.Array) -> "Monitor":
        anchor = _Anchor(x, jnp.zeros_like(x), jnp.zeros((), x.dtype))
        decrease, curvature = jnp.zeros(2, x.dtype)
        return cls(anchor, anchor, jnp.int32(0), jnp.int32(0), decrease, curvature)

    def observe(
        self,
        tol: Scalar,
        x: jax.Array,
        value: jax.Array,
        gradient: jax.Array,
        gradient_error: jax.Array,
        decrease: jax.Array,
        whitened: jax.Array | None = None,
    ) -> tuple["Monitor", jax.Array]:
        """Take note of a trial from `x`, and return a status code.

        `gradient_error` is the mean squared error of `gradient`, and `decrease` is zero for a
        trial that was rejected. In whitened coordinates, `whitened` is PPᵀ times the gradient.
        """
        here, steps = _Anchor(x, gradient, self.decrease), self.steps + 1
        renew = (steps & (steps - 1)) == 0
        older = trees.select(steps == 1, here, trees.select(renew, self.newer, self.older))
        idle = jnp.where(decrease > transition.round_off(value), 0, self.idle + 1)
        moved = x - older.x
        curvature = (gradient - older.gradient) @ moved / (moved @ moved)
        # Once the whole stretch is round-off, it shows no curvature.
        blind = self.decrease - older.decrease <= transition.round_off(value)
        curvature = jnp.where(blind & (self.curvature > 0), self.curvature, curvature)
        newer = trees.select(renew, here, self.newer)
        monitor = Monitor(older, newer, steps, idle, self.decrease + decrease, curvature)

        norm = jnp.linalg.norm(gradient) if whitened is None else jnp.sqrt(gradient @ whitened)
        squared = (norm + 2 * jnp.sqrt(gradient_error)) ** 2
        if whitened is None:
            measured = (curvature > 0) & (steps > _WARM_UP)
            remaining = jnp.where(measured, squared / curvature / 2, jnp.inf)
            remaining += monitor.decrease - older.decrease
        else:
            # After an accepted trial, the check can begin from what that trial has evaluated.
            remaining = jnp.where(decrease > 0, squared / _FLATTEST / 2, jnp.inf)
        # Beside an exact fit, the loss falls measurably for as long as there are digits.
        vanished = abs(value) <= transition.round_off(transition.round_off(monitor.decrease))
        at_rest = (squared == 0) | ((gradient_error == 0) & ((idle >= _REST) | vanished))
        claims = at_rest | (remaining <= Tolerance.at(tol, value, monitor.decrease).gap)
        return monitor, Status.first(
            (Status.NOT_FINITE, ~trees.all_finite((value, gradient))),
            (Status.STALLED, idle >= _IDLE_LIMIT),
            (Status.CONVERGED, claims),
        )
