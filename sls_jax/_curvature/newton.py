"""What a solve of Newton's equations is given, and what it finds."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import namespace, norm
from sls_jax._fit.box import Box

# The standard error of a gradient's round-off is about 0.15 of eps times its terms' size.
_GRADIENT_NOISE = 0.3
CANCELLING = 100  # times their joint effect: more than separate effects reach by chance


class Slope(NamedTuple):
    """The gradient at x, with what is needed to tell it from round-off."""

    x: jax.Array
    gradient: jax.Array  # zero for the entries that are not `free`
    free: jax.Array
    spread: jax.Array  # the standard deviation of one example's gradient
    size: jax.Array  # of the loss
    origin: jax.Array  # where the run began
    box: Box | None  # that a step must stay in

    def noise(self, diagonal: jax.Array) -> jax.Array:
        """The round-off of each entry of the gradient, given the Hessian's diagonal."""
        xp = namespace(self.x)
        terms = xp.maximum(self.spread, xp.sqrt(self.size) * xp.sqrt(diagonal))
        return _GRADIENT_NOISE * np.finfo(self.x.dtype).eps * terms


class Newton(NamedTuple):
    """The quadratic model at a point."""

    parts: jax.Array  # rows that add up to Newton's step. They are conjugate, so each can be cut
    gap: jax.Array  # the decrease that the step predicts: half of Newton's decrement
    turn: jax.Array  # the change of the gradient that it predicts, also of entries that are held
    solved: jax.Array  # False if products ran out, or were not finite
    convex: jax.Array  # whether no curvature is clearly negative
    diagonal: jax.Array  # of the Hessian, in absolute value
    uncertainty: jax.Array  # what each gradient entry's round-off could add to `gap`
    joint: jax.Array  # xᵀHx, which is far below Σ Hᵢᵢxᵢ² if large parameters cancel
    inert: jax.Array  # the free parameters whose row of the Hessian is zero
    flat: jax.Array  # rows: directions with next to no curvature or less, with Σ Hᵢᵢvᵢ² ≤ 1
    flatness: Any  # the curvature that they may have all the same
    inward: jax.Array  # one of negative curvature that leads into the box, or zero
    stiff: jax.Array  # rows R, where RᵀR is H⁻¹ in the other directions, if that is known
    drift: jax.Array  # the part of the way from the origin that the model says has no effect
    products: jax.Array
    iterate: Callable[..., tuple[jax.Array, jax.Array]] | None = None  # if `stiff` is not known

    @property
    def units(self) -> jax.Array:
        return namespace(self.diagonal).sqrt(self.diagonal)

    @property
    def lengths(self) -> jax.Array:
        """Of the rows of `stiff`, in the units. The flattest direction has the longest."""
        return norm(self.stiff * self.units[None])

    def correction(self, turn: jax.Array, radius: Any, room: Any) -> tuple[jax.Array, Any]:
        """The step across the flat directions that would cause this `turn`, and its products."""
        if self.iterate is None:
            return shortened((self.stiff @ turn)[:, None] * self.stiff, self.units, radius), 0
        for direction in self.flat:
            unit = namespace(turn).nan_to_num(direction / norm(self.units * direction))
            turn = turn - unit @ turn * self.diagonal * unit
        step, products = self.iterate(turn, radius, room)
        return shortened(step[None], self.units, radius), products

    def flattened(self, rows: jax.Array) -> "Newton":
        """With these `rows` of `stiff` among the flat directions instead."""
        flat = namespace(rows).where(rows[:, None], self.stiff / self.lengths[:, None], self.flat)
        return self._replace(flat=flat, stiff=self.stiff * ~rows[:, None])


def shortened(parts: jax.Array, units: jax.Array, radius: Any) -> jax.Array:
    """The step, with each of its parts cut to the `radius`, as measured in `units`."""
    xp, lengths = namespace(parts), norm(parts * units[None])
    return xp.where(lengths > radius, radius / lengths, 1) @ parts


def outwards(end: jax.Array, start: jax.Array) -> jax.Array:
    """The way that coordinates have gone away from zero, or else zero.

    It begins on this side of zero, because a loss that ignores scale may jump there.
    """
    xp = namespace(end)
    return xp.sign(end) * xp.maximum(abs(end) - abs(start), 0)
