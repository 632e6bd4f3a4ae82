"""The coordinates in which a method measures steps and gradients: the user's, or whitened ones.

A method that runs on f(x₀ + Pz) needs P only as PPᵀ. Its step in x is −α·PPᵀg, and the squared
length of its gradient is gᵀPPᵀg. So the iterate stays in x, and `solve` applies PPᵀ.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sls_jax._core.backend import namespace
from sls_jax._fit import sketch
from sls_jax._fit.preconditioner import Shape
from sls_jax._fit.quasi_newton import Curvature, Preconditioning
from sls_jax._fit.sketch import Sketch
from sls_jax._objective import estimates
from sls_jax._objective.estimates import Moments
from sls_jax._objective.mean_loss import Objective, Sample
from sls_jax._objective.sources import Chunk, static

# The passes that a method works before each renewal of P. The Hessian changes fastest early on, and
# the damping needs about a dozen renewals to find its level.
STAGES = (0, *[0.25] * 20, 1, 2, 4, 8, 16, 32)
_STREAM_PASS = 2**14  # examples of a stream that stand for a pass: 8 for each row of a large sketch
_PAIRS = 16  # as in the default method
_BUCKETS = 32  # a variance from so many is good to a quarter, and each costs one solve


class Point(NamedTuple):
    x: jax.Array
    value: jax.Array
    gradient: jax.Array

    @classmethod
    def nowhere(cls, x: jax.Array) -> "Point":
        return cls(jnp.full_like(x, jnp.nan), jnp.zeros((), x.dtype), jnp.zeros_like(x))

    def is_at(self, x: jax.Array) -> jax.Array:
        return jnp.all(self.x == x)


class Buckets(NamedTuple):
    """A sample summed into groups, so that the variance along any vector needs no second sweep."""

    sizes: jax.Array
    sums: jax.Array  # in each row, a sum of values followed by a sum of gradients

    @classmethod
    def of(cls, objective: Objective, x: jax.Array, sample: Sample, slots: int = 1) -> "Buckets":
        """Each group of a chunk has so many `slots`, which the chunks take in turn."""

        def add(so_far: Buckets, index: jax.Array, chunk: Chunk) -> Buckets:
            sizes, values, gradients = objective.unpenalised.group_sums(x, chunk)
            more = cls(sizes, jnp.column_stack([values, gradients]))
            return jax.tree.map(lambda old, new: old.at[index % slots].add(new), so_far, more)

        shape = slots, objective.chunking.groups
        empty = cls(jnp.zeros(shape, x.dtype), jnp.zeros((*shape, 1 + len(x)), x.dtype))
        sizes, sums = objective.total(objective.sweep(add, empty, sample))
        return cls(sizes.ravel(), objective.with_penalty(x, sizes, sums).reshape(sizes.size, -1))

    @property
    def examples(self) -> jax.Array:
        return self.sizes.sum()

    @property
    def mean(self) -> jax.Array:
        return self.sums.sum(0) / jnp.maximum(self.examples, 1)

    @property
    def variance(self) -> jax.Array:
        return Moments.of_groups(*self).variance

    def variance_along(self, vector: jax.Array) -> jax.Array:
        return Moments.of_groups(self.sizes, (self.sums[:, 1:] @ vector)[:, None]).variance[0]

    def merged(self, other: "Buckets") -> "Buckets":
        return jax.tree.map(jnp.add, self, other)


class Plain(NamedTuple):
    """P = I."""

    def solve(self, vector: jax.Array) -> jax.Array:
        return vector

    def estimate(self, objective: Objective, x: jax.Array, sample: Sample) -> Moments:
        """f(x) followed by ∇f(x), in a form that `variance` takes."""
        return estimates.value_and_gradient(objective, x, sample)

    def variance(self, found: Moments | Buckets) -> jax.Array:
        """The mean squared distance of one example's gradient from their mean."""
        return found.variance[1:].sum()

    def survey(
        self, objective: Objective, x: jax.Array, chunks: jax.Array
    ) -> tuple["Plain", Point, jax.Array]:
        """Evaluate x on the first chunks. Also gives the spread of each entry of the gradient."""
        found = self.estimate(objective, x, Sample(0, chunks))
        return self, Point(x, found.mean[0], found.mean[1:]), jnp.sqrt(found.variance[1:])

    def preconditioning(self, spread: jax.Array) -> Preconditioning:
        units = namespace(spread).where(spread > 0, spread, 1)
        return Preconditioning(lambda vector: vector / units / units, 1 / units)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Whitened:
    """PPᵀ is the default method's model of the inverse Hessian, held fixed within a stage.

    That is its preconditioner B⁻¹/`scale`, updated as in L-BFGS by the steps of earlier stages.
    """

    model: Curvature
    scale: jax.Array  # makes the latest measured curvature 1
    stage: jax.Array
    worked: jax.Array  # passes in this stage
    origin: Point  # of this stage
    surveyed: jax.Array  # the point of the latest survey
    sketch: Sketch  # and what that found, so that a renewal there costs nothing
    shape: Shape = static()

    @classmethod
    def start(cls, x: jax.Array, shape: Shape) -> "Whitened":
        shapes = (), (), (), x.shape, shape.rows, (shape.rows, len(x))
        empty = Sketch._make([*(jnp.zeros(each, x.dtype) for each in shapes), jnp.int32(0)])
        counts = jnp.ones((), x.dtype), jnp.int32(0), jnp.zeros((), x.dtype)
        places = Point.nowhere(x), Point.nowhere(x).x
        return cls(
            Curvature.empty(shape, min(_PAIRS, shape.rows), x), *counts, *places, empty, shape
        )

    def _solve(self, vector: jax.Array) -> jax.Array:
        def initial(vector: jax.Array) -> jax.Array:
            return self.model.preconditioner.solve(self.shape, vector) / self.scale

        return -self.model.pairs.direction(vector, initial)

    solve = jax.jit(_solve)  # so that its many uses in a trial are traced once

    def estimate(self, objective: Objective, x: jax.Array, sample: Sample) -> Buckets:
        slots = max(1, min(_BUCKETS, self.shape.rows) // objective.chunking.groups)
        return Buckets.of(objective, x, sample, slots)

    @jax.jit
    def variance(self, found: Buckets) -> jax.Array:
        sizes, sums = found.sizes, found.sums[:, 1:]
        if len(sizes) > _BUCKETS:
            where = jnp.arange(len(sizes)) % _BUCKETS
            sizes, sums = (jax.ops.segment_sum(part, where, _BUCKETS) for part in (sizes, sums))
        centred = sums - sizes[:, None] * found.mean[None, 1:]
        squares = jnp.sum(centred * jax.vmap(self.solve)(centred), 1) / jnp.maximum(sizes, 1)
        degrees = jnp.sum(sizes > 0, dtype=sums.dtype) - 1
        return jnp.where(degrees > 0, abs(squares.sum()) / degrees, jnp.inf)

    def survey(
        self, objective: Objective, x: jax.Array, chunks: jax.Array
    ) -> tuple["Whitened", Point, jax.Array]:
        found = sketch.sweep(objective, x, Sample(0, chunks), self.shape.rows)
        frame = dataclasses.replace(self, surveyed=x, sketch=found)
        return frame, *frame.latest()

    def latest(self) -> tuple[Point, jax.Array]:
        """What the latest survey found."""
        found = self.sketch
        return Point(self.surveyed, found.value, found.gradient), found.spread()

    def preconditioning(self, spread: jax.Array) -> Preconditioning:
        inner = self.model.preconditioner
        return Preconditioning(self._solve, 1 / (inner.unit * inner.diagonal**0.5))

    @property
    def due(self) -> jax.Array:
        lengths = jnp.array([*STAGES, jnp.inf], self.worked.dtype)
        return self.worked >= lengths[self.stage]

    def charged(self, objective: Objective, cost: jax.Array) -> "Whitened":
        passes = cost.astype(self.worked.dtype) / objective.examples(pass_chunks(objective))
        return dataclasses.replace(self, worked=self.worked + passes)

    def renewed(self) -> "Whitened":
        """The next stage, from the latest survey."""
        shape, (here, _), yes = self.shape, self.latest(), jnp.bool_(True)
        step, change = here.x - self.origin.x, here.gradient - self.origin.gradient
        model = self.model.with_pair(shape, step, change, yes, True)
        model = model.with_sketch(shape, self.sketch, yes, yes, True)
        _, change = model.pairs.latest()
        scale = change @ model.preconditioner.solve(shape, change)
        return dataclasses.replace(
            self,
            model=model,
            scale=jnp.where(jnp.isfinite(scale) & (scale > 0), scale, self.scale),
            stage=self.stage + 1,
            worked=jnp.zeros_like(self.worked),
            origin=here,
        )


Frame = Plain | Whitened


def pass_chunks(objective: Objective) -> jax.Array:
    return objective.chunks_for(jnp.inf if objective.finite else _STREAM_PASS)
