"""The L-BFGS direction on flat vectors, from any initial matrix.

Nocedal and Wright, Numerical Optimization (2nd edition), Algorithm 7.4, in matrix form.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax

from sls_jax._core.backend import cholesky, namespace, solve_lower, with_row


class Pairs(NamedTuple):
    """A ring of the latest steps s and gradient changes y, scaled so that ⟨s, y⟩ = 1."""

    steps: jax.Array
    changes: jax.Array
    added: jax.Array

    @classmethod
    def empty(cls, memory: int, x: jax.Array) -> "Pairs":
        xp = namespace(x)
        ring = xp.zeros((memory, len(x)), x.dtype)
        return cls(ring, ring, xp.int32(0))

    def with_pair(self, step: jax.Array, change: jax.Array) -> "Pairs":
        """Add a pair, unless its curvature is not positive and finite."""
        xp, curvature = namespace(step), step @ change
        usable = xp.isfinite(curvature) & (curvature > 0)
        slot = self.added % len(self.steps)

        def put(ring: jax.Array, row: jax.Array) -> jax.Array:
            return with_row(ring, slot, xp.where(usable, row / xp.sqrt(curvature), ring[slot]))

        return Pairs(put(self.steps, step), put(self.changes, change), self.added + usable)

    def latest(self) -> tuple[jax.Array, jax.Array]:
        slot = (self.added - 1) % len(self.steps)
        return self.steps[slot], self.changes[slot]

    def within(self, free: jax.Array) -> "Pairs":
        """The pairs of the problem in the `free` entries, less those that lay mostly outside it."""
        xp = namespace(free)
        steps, changes = self.steps * free[None], self.changes * free[None]
        curvatures = xp.sum(steps * changes, 1, keepdims=True)
        scales = xp.where(abs(curvatures - 1) < 0.5, 1 / xp.sqrt(curvatures), 0)
        return Pairs(scales * steps, scales * changes, self.added)

    def direction(
        self, gradient: jax.Array, initial: Callable[[jax.Array], jax.Array]
    ) -> jax.Array:
        """−H·gradient, where H is the pairs' update of the matrix that `initial` multiplies by.

        Each of the usual two loops is a triangular solve. Empty slots are zero, and drop out.
        """
        xp, steps, changes = namespace(gradient), self.steps, self.changes
        # Newest first. This permutation is its own inverse.
        order = (self.added - 1 - xp.arange(len(steps), dtype=self.added.dtype)) % len(steps)
        overlaps = xp.tril((steps @ changes.T)[order][:, order], -1)
        overlaps += xp.eye(len(steps), dtype=gradient.dtype)
        weights = solve_lower(overlaps, -(steps @ gradient)[order])
        vector = initial(-gradient - weights[order] @ changes)
        weights = solve_lower(overlaps, weights - (changes @ vector)[order], transposed=True)
        return vector + weights[order] @ steps

    def updated(self, root: jax.Array) -> jax.Array:
        """R such that RᵀR is the pairs' update of rootᵀ·root."""
        xp, (steps, changes) = namespace(root), self._oldest_first(self.steps, self.changes)
        overlaps = xp.tril(changes @ steps.T, -1) + xp.eye(len(steps), dtype=root.dtype)
        weights = solve_lower(overlaps, xp.eye(len(steps), dtype=root.dtype)).T @ steps
        return xp.concatenate([root - root @ changes.T @ weights, weights])

    def corrections(self, products: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Y and A, where the pairs' update of B is B + YᵀY − AᵀA. `products` are B·`steps`."""
        xp = namespace(products)
        steps, changes, products = self._oldest_first(self.steps, self.changes, products)
        overlaps, empty = xp.tril(steps @ changes.T, -1), xp.diag(~steps.any(1))
        factor = cholesky(steps @ products.T + overlaps @ overlaps.T + empty)
        return changes, solve_lower(factor, products + overlaps @ changes)

    def _oldest_first(self, *rings: jax.Array) -> list[jax.Array]:
        return [namespace(ring, self.added).roll(ring, -self.added, 0) for ring in rings]
