"""A point at which a run might end, and how to look at the loss around it."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import namespace
from sls_jax._curvature.newton import Newton
from sls_jax._fit import hessian
from sls_jax._objective.constraints import Constraints, Face
from sls_jax._objective.mean_loss import Objective, Sample

CLEAR = 16  # times its round-off: a change that is certainly there

Evaluate = Callable[[jax.Array], tuple[jax.Array, jax.Array]]


class Landscape(NamedTuple):
    """A loss on fixed examples. Each evaluation and each product is one pass over them."""

    evaluate: Evaluate  # the value and the gradient, without the L1 penalty
    hessian: Callable[[jax.Array], hessian.Times]
    constraints: Constraints | None
    size: int  # of the vector, without its padding

    @classmethod
    def of(cls, objective: Objective, sample: Sample, evaluate: Evaluate) -> "Landscape":
        def hessian_at(x: jax.Array) -> hessian.Times:
            return hessian.of_sample(objective, x, sample)

        return cls(evaluate, hessian_at, objective.constraints, sum(objective.layout.sizes))

    def at(self, x: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The value with the L1 penalty, and the gradient without it."""
        value, gradient = self.evaluate(x)
        return value + (0 if self.constraints is None else self.constraints.penalty(x)), gradient

    def face(self, x: jax.Array, gradient: jax.Array, spread: jax.Array | float = 0) -> Face:
        """An entry on a bound that has no slope is free, for the curvature may lead it away."""
        xp = namespace(x)
        real = xp.arange(len(x)) < self.size
        if self.constraints is None:
            return Face(xp.full_like(x, -np.inf), xp.full_like(x, np.inf), gradient, real)
        face = self.constraints.face(x, gradient)
        level = abs(gradient) <= CLEAR * np.finfo(x.dtype).eps * spread
        level &= (self.constraints.l1 == 0) & (face.lower < face.upper)
        return face._replace(free=real & (face.free | level))


class Candidate(NamedTuple):
    x: jax.Array
    value: jax.Array  # with the L1 penalty
    gradient: jax.Array  # without it
    spread: jax.Array  # the standard deviation of one example's gradient
    origin: jax.Array
    felt: jax.Array  # the parameters that have had a gradient


@dataclasses.dataclass(frozen=True)
class Site:
    """A candidate, with the quadratic model there."""

    landscape: Landscape
    at: Candidate
    face: Face
    model: Newton
    size: jax.Array  # of the loss
    round_off: jax.Array  # what it may add to the model's gap
    slack: jax.Array  # and to a value of the loss
    visible: jax.Array  # a change of the loss that is neither tolerated nor round-off
    exact: jax.Array  # whether the loss is zero but for rounding

    def change(self, step: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        """What the constraints leave of a step, and how that changes the loss and the gradient."""
        point = self.face.project(self.at.x + step)
        value, gradient = self.landscape.at(point)
        return point - self.at.x, value - self.at.value, gradient - self.at.gradient
