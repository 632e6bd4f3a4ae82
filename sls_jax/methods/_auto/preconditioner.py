"""The Hessian up to a factor: B = C + ν·diag(C) + λ·I, with C the gradients' covariance.

No fixed damping suits both unscaled columns and rare features, so ν and λ are fitted to the run's
own secant pairs, by multiplicative steps on sᵀBs + yᵀB⁻¹y. That is least when Bs is along y.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sls_jax.methods._auto.sketch import Sketch

_BLOCK = 256  # rows of the sketch in one matrix product
_MAX_DENSE = 1024
_DRIFT = 2  # damping hides the directions that would show it needless, so it must prove itself
_EXACT = lax.Precision.HIGHEST  # accelerators would otherwise round a Gram matrix out of shape


@dataclasses.dataclass(frozen=True)
class Shape:
    """The static sizes. C is a matrix if it is small, and is otherwise kept as its sketch."""

    size: int
    block: int
    blocks: int
    dense: bool

    @staticmethod
    def rows_for(size: int, entries: int) -> int:
        """The rows that a sketch should have, if it may hold so many entries."""
        ideal = min(8 * size + 256, 2 * _MAX_DENSE) if size <= _MAX_DENSE else _MAX_DENSE
        return max(2, min(ideal, entries // size))

    @classmethod
    def fit(cls, size: int, entries: int, groups: int, chunks: int) -> "Shape":
        slots = max(1, min(cls.rows_for(size, entries) // groups, chunks))
        per_block = max(1, min(_BLOCK // groups, slots))
        block, blocks = per_block * groups, slots // per_block
        return cls(size, block, blocks, dense=size <= min(_MAX_DENSE, block * blocks))

    @property
    def rows(self) -> int:
        return self.block * self.blocks


class Preconditioner(NamedTuple):
    """Gradients are measured in `unit`, so that their squares stay in range."""

    covariance: jax.Array  # C if the shape is dense, else R with C = RᵀR
    variances: jax.Array  # diag(C)
    ridge: jax.Array  # the diagonal that damping adds
    factor: jax.Array  # Cholesky's, of B with a unit diagonal, or of I + R·ridge⁻¹·Rᵀ
    damping: jax.Array  # ν and λ
    evidence: jax.Array  # what the pairs since the last refresh say about them
    unit: jax.Array  # zero before the first refresh

    @classmethod
    def empty(cls, shape: Shape, dtype: jnp.dtype) -> "Preconditioner":
        rank = shape.size if shape.dense else shape.rows
        shapes = (rank, shape.size), shape.size, shape.size, (rank, rank), 2, (2, 3), ()
        return cls(*(jnp.zeros(shape, dtype) for shape in shapes))

    @property
    def diagonal(self) -> jax.Array:
        return self.variances + self.ridge

    def solve(self, shape: Shape, vectors: jax.Array) -> jax.Array:
        """B⁻¹ times each row."""

        def by_factor(right: jax.Array) -> jax.Array:
            return jax.scipy.linalg.cho_solve((self.factor, True), right.T).T

        if shape.dense:
            scale = lax.rsqrt(self.diagonal)[None]
            return scale * by_factor(scale * vectors)
        ridge = self.ridge[None]
        weights = by_factor(jnp.dot(self.covariance, (vectors / ridge).T, precision=_EXACT).T)
        return (vectors - jnp.dot(weights, self.covariance, precision=_EXACT)) / ridge

    def informed(self, shape: Shape, step: jax.Array, solved: jax.Array) -> "Preconditioner":
        """Take note of how s and B⁻¹y weigh the three terms of B. A zero step is ignored."""
        both = jnp.stack([step, solved])
        both /= jnp.max(abs(both), 1, keepdims=True)
        if shape.dense:
            parts = [both * (both @ self.covariance), both**2 * self.variances[None], both**2]
            terms = jnp.stack(parts, 1) @ jnp.ones(shape.size, both.dtype)
        else:
            by_covariance = jnp.sum((self.covariance @ both.T) ** 2, 0)
            terms = jnp.stack([by_covariance, both**2 @ self.variances, jnp.sum(both**2, 1)], 1)
        terms /= (terms @ jnp.append(1, self.damping))[:, None]
        return self._replace(
            evidence=self.evidence + jnp.where(jnp.isfinite(terms.sum()), terms, 0)
        )

    def undamped(self, when: jax.Array) -> "Preconditioner":
        """With no damping to speak of at the next refresh. The fit restores what is needed."""
        least = jnp.min(jnp.where(self.variances > 0, self.variances, jnp.inf))
        lowest = jnp.append(0, jnp.finfo(least.dtype).eps * least)
        return self._replace(
            damping=jnp.where(when, jnp.minimum(lowest, self.damping), self.damping)
        )

    def refreshed(self, shape: Shape, sketch: Sketch, renew: jax.Array) -> "Preconditioner":
        """Refit the damping and factorise again, with C from the sketch if `renew`.

        Only a dense C can be kept, for only it is cheap enough to refactorise for the damping.
        """
        first = self.unit == 0
        largest = jnp.max(abs(sketch.gradient))
        unit = jnp.where(first, jnp.where(largest > 0, largest, 1), self.unit)
        rows, blocks = sketch.rows(unit), -(-sketch.filled // shape.block)
        if shape.dense:
            found = _column_products(shape, rows, blocks)
            found = jnp.where(first, found, (self.covariance + found) / 2)
            covariance = jnp.where(renew, found, self.covariance)
            variances = jnp.diagonal(covariance)
        else:
            covariance = rows
            variances = jnp.sum(rows**2, 0)

        damping = self._fitted_damping(shape, variances, sketch.filled, sketch.gradient / unit)
        ridge = damping[0] * variances + damping[1]
        if shape.dense:
            scale = lax.rsqrt(variances + ridge)
            identity = jnp.eye(shape.size, dtype=rows.dtype)
            matrix = (covariance + identity * ridge[None]) * scale[:, None] * scale[None]
        else:
            identity = jnp.eye(shape.rows, dtype=rows.dtype)
            matrix = identity + _row_products(shape, rows, 1 / ridge, blocks)
        factor = lax.linalg.cholesky(matrix, symmetrize_input=False)
        # Should round-off defeat the factorisation, a diagonal serves until the next one.
        diagonal_only = identity if shape.dense else identity * 1e18
        factor = jnp.where(jnp.isfinite(factor[-1, -1]), factor, diagonal_only)
        evidence = jnp.zeros_like(self.evidence)
        return Preconditioner(covariance, variances, ridge, factor, damping, evidence, unit)

    def _fitted_damping(
        self, shape: Shape, variances: jax.Array, rows: jax.Array, gradient: jax.Array
    ) -> jax.Array:
        eps = jnp.finfo(variances.dtype).eps
        ratios = self.evidence[1] / self.evidence[0]
        change = jnp.clip(ratios[1:] / ratios[0], 0.01, 100) / _DRIFT
        fitted = self.damping * jnp.where(jnp.isnan(change), 1, change)
        # Far from a minimum the gradient dwarfs its spread, and C says little. Begin close to plain
        # gradient descent then, which also keeps a nonconvex fit in the basin where it starts.
        initial = jnp.append(
            0.1, 0.1 * jnp.mean(jnp.sqrt(variances)) ** 2 + 10 * gradient @ gradient
        )
        relative, absolute = jnp.where(self.unit == 0, initial, fitted)
        # ν makes up for the sketch's noise. More would hide flat directions, less would let
        # round-off make B indefinite.
        relative = jnp.minimum(relative, 0.1 * shape.size / rows.astype(variances.dtype))
        relative = jnp.maximum(relative, min(8 * eps * shape.size, 1))
        return jnp.stack([relative, jnp.clip(absolute, eps**4, eps**-2)])


def _column_products(shape: Shape, rows: jax.Array, blocks: jax.Array) -> jax.Array:
    """RᵀR over the first blocks of rows, so that a small sample costs little."""

    def add(index: jax.Array, total: jax.Array) -> jax.Array:
        block = lax.dynamic_slice_in_dim(rows, index * shape.block, shape.block)
        return total + jnp.dot(block.T, block, precision=_EXACT)

    return lax.fori_loop(0, blocks, add, jnp.zeros((shape.size, shape.size), rows.dtype))


def _row_products(
    shape: Shape, rows: jax.Array, weights: jax.Array, blocks: jax.Array
) -> jax.Array:
    """The lower triangle of R·diag(weights)·Rᵀ over the first blocks of rows."""
    down, across = (jnp.asarray(i * shape.block, jnp.int32) for i in np.tril_indices(shape.blocks))

    def fill(index: jax.Array, matrix: jax.Array) -> jax.Array:
        corner = down[index], across[index]
        left, right = (lax.dynamic_slice_in_dim(rows, start, shape.block) for start in corner)
        product = jnp.dot(left * weights[None], right.T, precision=_EXACT)
        return lax.dynamic_update_slice(matrix, product, corner)

    empty = jnp.zeros((shape.rows, shape.rows), rows.dtype)
    return lax.fori_loop(0, blocks * (blocks + 1) // 2, fill, empty)
