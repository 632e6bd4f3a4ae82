"""Short, damped solves by conjugate gradients, for directions that Newton's step cannot judge."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import namespace, norm, while_loop
from sls_jax._curvature.newton import outwards

Linear = Callable[[jax.Array], jax.Array]

ROUGH = 1 / 32  # the relative error of a solve that need only show the way
_FAR = 16  # times the error that is felt: the least that a drift costs by the diagonal alone


class Damped(NamedTuple):
    """Lengths are in `units`, and entries that have none are left out."""

    product: Linear  # with the Hessian of the free parameters
    precondition: Linear
    units: jax.Array

    def flat_direction(self, mixed: jax.Array, slight: Any, room: Any) -> tuple[jax.Array, ...]:
        """One of length one or else zero, its curvature, and the products taken.

        `mixed` has a part of length one or so along each direction whose curvature is `slight`.
        """

        def unsure(length: jax.Array, error: jax.Array) -> jax.Array:
            return error > ROUGH * (1 + length)

        xp, pull = namespace(mixed), self.units * (self.units * mixed)
        part, residual, products = self._filtered(pull, slight, unsure, room)
        length = norm(self.units * part)
        curvature, found = abs(slight * (part @ (pull - residual) / length**2 - 1)), length > ROUGH
        return xp.where(found, part / length, 0), xp.where(found, curvature, 0), products

    def drift(self, x: jax.Array, origin: jax.Array, felt: Any, room: Any) -> tuple[jax.Array, ...]:
        """The part of the way from the origin that has next to no curvature, and the products.

        Its error changes the loss by less than `felt`.
        """

        def unsure(length: jax.Array, error: jax.Array) -> jax.Array:
            return ((length + error) ** 2 > _FAR * felt) & (_FAR**2 * error**2 > felt)

        xp, units, damping = namespace(x), self.units, np.finfo(x.dtype).eps ** (2 / 3)
        part, _, products = self._filtered(units * (units * (x - origin)), damping, unsure, room)
        part = (norm(units * part) ** 2 > felt) * part / norm(units * part)
        travel = outwards(*((units * part) @ (units * point) for point in (x, origin)))
        return xp.where(xp.isfinite(part).all(), travel * part, 0), products

    def correction(self, turn: jax.Array, radius: Any, room: Any) -> tuple[jax.Array, jax.Array]:
        """About H⁻¹·turn, and the products taken. The shorter the `radius`, the more damping."""
        allowed = ROUGH * self._error(turn)
        damping = allowed / radius
        part, _, products = self._filtered(turn, damping, lambda _, error: error > allowed, room)
        return namespace(turn).nan_to_num(part / damping), products

    def _error(self, residual: jax.Array) -> jax.Array:
        return norm(namespace(residual).where(self.units > 0, residual / self.units, 0))

    def _filtered(
        self, pull: jax.Array, damping: Any, unsure: Callable[..., jax.Array], room: Any
    ) -> tuple[jax.Array, jax.Array, jax.Array]:
        """μ(H + μ)⁻¹·pull, its residual, and the products taken while `unsure(length, error)`."""
        xp, units = namespace(pull), self.units

        def unfinished(carry: tuple[Any, ...]) -> jax.Array:
            return (carry[-1] < room) & unsure(norm(units * carry[0]), self._error(carry[1]))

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
