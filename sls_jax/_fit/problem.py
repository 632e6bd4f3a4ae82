"""A loss on fixed examples, as Newton's method sees it. Each evaluation or product is one pass."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import namespace
from sls_jax._objective.constraints import ActiveSet, Constraints


class Point(NamedTuple):
    x: jax.Array
    value: jax.Array  # with the L1 penalty. It is NaN if the gradient is not finite
    gradient: jax.Array  # without the penalty
    value_spread: jax.Array  # the standard deviation of one example's loss


class Problem(NamedTuple):
    evaluate: Callable[[jax.Array], tuple[jax.Array, jax.Array, jax.Array]]  # all of `Point` but x
    products: Callable[[jax.Array, jax.Array], jax.Array]  # the Hessian at x times each row
    constraints: Constraints | None
    size: int  # of the vector, without its padding

    def at(self, x: jax.Array) -> Point:
        value, gradient, value_spread = self.evaluate(x)
        if self.constraints is not None:
            value = value + self.constraints.penalty(x)
        return Point(x, value + (0 * x) @ gradient, gradient, value_spread)

    def active_set(self, point: Point) -> ActiveSet:
        """An entry on a bound is free if it has no slope, for the curvature may lead it away."""
        xp, x, gradient = namespace(point.x), point.x, point.gradient
        real = xp.arange(len(x)) < self.size
        if self.constraints is None:
            return ActiveSet(xp.full_like(x, -np.inf), xp.full_like(x, np.inf), gradient, real)
        found = self.constraints.active_set(x, gradient)
        level = (gradient == 0) & (self.constraints.l1 == 0) & (found.lower < found.upper)
        return found._replace(free=real & (found.free | level))
