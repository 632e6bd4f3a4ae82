"""Short, damped solves by conjugate gradients, for the directions that Newton's step cannot see."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import namespace, norm, while_loop
from sls_jax._curvature.newton import outwards

Linear = Callable[[jax.Array], jax.Array]

SHARE = 32  # of its usual size, below which a part counts as absent


class Damped(NamedTuple):
    """Lengths are in `units`, and entries that have none are left out."""

    product: Linear  # with the Hessian of the free parameters
    precondition: Linear
    units: jax.Array

    def flat_direction(self, mixed: jax.Array, slight: Any, room: Any) -> tuple[jax.Array, jax.Array, jax.Array]:
        """One of length one or else zero, its curvature, and the products taken.

        `mixed` has a part of about length one along each direction with no curvature.
        """
        xp, pull = namespace(mixed), self.units * (self.units * mixed)
        part, left, products = self._filtered(pull, slight, 1 / SHARE, SHARE**-2, room)
        length = norm(self.units * part)
        curvature = abs(slight * (part @ (pull - left) / length**2 - 1))
        found = length > 1 / SHARE
        return xp.where(found, part / length, 0), xp.where(found, curvature, 0), products

    def drift(
        self, x: jax.Array, origin: jax.Array, felt: jax.Array, room: Any
    ) -> tuple[jax.Array, jax.Array]:
        """The part of the way from the origin that has next to no curvature, and the products.

        Its error changes the loss by less than `felt`.
        """
        xp, units, reach = namespace(x), self.units, felt**0.5
        pull, damping = units * (units * (x - origin)), np.finfo(x.dtype).eps ** (2 / 3)
        part, _, products = self._filtered(pull, damping, 4 * reach, reach / 16, room)
        part = (norm(units * part) > reach) * part / norm(units * part)
        travel = outwards(*((units * part) @ (units * point) for point in (x, origin)))
        return xp.where(xp.isfinite(part).all(), travel * part, 0), products

    def correction(self, turn: jax.Array, radius: Any, room: Any) -> tuple[jax.Array, jax.Array]:
        """Roughly H⁻¹·turn, damped to lie within the `radius`, and the products taken."""
        size = self._dual_norm(turn)
        part, _, products = self._filtered(turn, size / radius / SHARE, 0, size / SHARE, room)
        return namespace(turn).nan_to_num(part * (SHARE * radius / size)), products

    def _dual_norm(self, vector: jax.Array) -> jax.Array:
        return norm(namespace(vector).where(self.units > 0, vector / self.units, 0))

    def _filtered(
        self, pull: jax.Array, damping: Any, least: Any, error: Any, room: Any
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """μ(H + μ)⁻¹·pull to within `error`, unless it proves shorter than `least`.

        Also returns the residual and the products taken.
        """
        xp, units = namespace(pull), self.units

        def unfinished(carry: tuple[Any, ...]) -> jax.Array:
            left = self._dual_norm(carry[1])
            return (carry[-1] < room) & (left > error) & (norm(units * carry[0]) + left > least)

        def iterated(carry: tuple[Any, ...]) -> tuple[Any, ...]:
            part, residual, direction, last_fit, products = carry
            solved = xp.where(units > 0, self.precondition(residual), 0)
            fit = residual @ solved
            direction = solved + fit / last_fit * direction
            unit = direction / norm(units * direction)
            image = self.product(unit) / damping + units * (units * unit)
            length = (residual @ unit) / (unit @ image)
            return part + length * unit, residual - length * image, direction, fit, products + 1

        start = 0 * pull, pull, 0 * pull, xp.full((), np.inf, pull.dtype), xp.int32(0)
        part, residual, *_, products = while_loop(unfinished, iterated, start)
        return part, residual, products
