"""The L-BFGS direction on flat vectors, from any initial matrix."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax


class Pairs(NamedTuple):
    """A ring of the latest steps s and gradient changes y, scaled so that ⟨s, y⟩ = 1."""

    steps: jax.Array
    changes: jax.Array
    added: jax.Array

    @classmethod
    def empty(cls, memory: int, x: jax.Array) -> "Pairs":
        ring = jnp.zeros((memory, len(x)), x.dtype)
        return cls(ring, ring, jnp.int32(0))

    def with_pair(self, step: jax.Array, change: jax.Array) -> "Pairs":
        """Add a pair, unless its curvature is not positive and finite."""
        curvature = step @ change
        usable = jnp.isfinite(curvature) & (curvature > 0)
        slot = self.added.astype(jnp.uint32) % len(self.steps)

        def put(ring: jax.Array, row: jax.Array) -> jax.Array:
            row = jnp.where(usable, row * lax.rsqrt(curvature), ring[slot])
            return lax.dynamic_update_index_in_dim(ring, row, slot, 0)

        return Pairs(put(self.steps, step), put(self.changes, change), self.added + usable)

    def latest(self, age: jax.Array | int = 0) -> tuple[jax.Array, jax.Array]:
        slot = (self.added - 1 - age).astype(jnp.uint32) % len(self.steps)
        return self.steps[slot], self.changes[slot]

    def direction(
        self, gradient: jax.Array, initial: Callable[[jax.Array], jax.Array]
    ) -> jax.Array:
        """−H·gradient, where H is the pairs' update of the matrix that `initial` multiplies by."""
        vector, weights = self.project(gradient)
        return self.restore(initial(vector), weights)

    def project(self, gradient: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The first of the two loops: the vector for the initial matrix, and the pairs' weights."""

        def backward(
            age: jax.Array, carry: tuple[jax.Array, jax.Array]
        ) -> tuple[jax.Array, jax.Array]:
            (step, change), (vector, weights) = self.latest(age), carry
            weight = step @ vector
            return vector - weight * change, weights.at[age].set(weight)

        empty = jnp.zeros(len(self.steps), gradient.dtype)
        return lax.fori_loop(0, self._count, backward, (-gradient, empty))

    def restore(self, vector: jax.Array, weights: jax.Array) -> jax.Array:
        """The second loop."""

        def forward(index: jax.Array, vector: jax.Array) -> jax.Array:
            age = self._count - 1 - index
            step, change = self.latest(age)
            return vector + (weights[age] - change @ vector) * step

        return lax.fori_loop(0, self._count, forward, vector)

    @property
    def _count(self) -> jax.Array:
        return jnp.minimum(self.added, len(self.steps))
