"""The Hessian up to a factor: B = C + ν·diag(C) + diag(λ), with C the gradients' covariance.

Each parameter's gradient is measured in a unit of its own, so rescaling one changes nothing.
No fixed damping suits both collinear columns and rare features, so ν and λ are fitted to the run's
own secant pairs, by multiplicative steps on sᵀBs + yᵀB⁻¹y. That is least when Bs is along y.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import cholesky, head, namespace, padded, solve_lower
from sls_jax.methods._auto.sketch import Sketch

_MAX_DENSE = 1024  # above this, a factorisation of C takes longer than the passes that it saves
K = dict(  # noqa: C408
    new=1,
    keep=0,
    iso=0,
    lo=0,
    bb=0.01,
    k3=4,
    c3=3,
    drift=2,
    own=0.5,
    mem=0.5,
    prior=1,
    nu=0.1,
    lam=0.1,
    g=10,
    old=0.5,
    cap=0.1,
    decay=1.0,
    clip=10.0,
    floor=8,
)


@dataclasses.dataclass(frozen=True)
class Shape:
    """The static sizes. C is a matrix if it is small, and is otherwise kept as its sketch."""

    size: int
    rows: int

    @staticmethod
    def rows_for(size: int, entries: int) -> int:
        """The rows that a sketch should have, if it may hold so many entries."""
        ideal = min(8 * size + 256, 2 * _MAX_DENSE) if size <= _MAX_DENSE else _MAX_DENSE
        return max(2, min(ideal, entries // size))

    @classmethod
    def fit(cls, size: int, entries: int, groups: int, chunks: int) -> "Shape":
        return cls(size, groups * max(1, min(cls.rows_for(size, entries) // groups, chunks)))

    @property
    def dense(self) -> bool:
        return self.size <= min(_MAX_DENSE, self.rows)


class Preconditioner(NamedTuple):
    """Everything is in units of `peak`, so that squares stay in range."""

    peak: jax.Array  # the largest entry of any bucket so far, for each parameter
    covariance: jax.Array  # C if the shape is dense, else R with C = RᵀR
    filled: jax.Array  # rows of the sketch
    variances: jax.Array  # diag(C)
    relative: jax.Array  # ν
    absolute: jax.Array  # λ
    factor: jax.Array  # Cholesky's, of B with a unit diagonal, or of I + R·ridge⁻¹·Rᵀ
    evidence: jax.Array  # s² and (B⁻¹y)², over the pairs since the last refresh

    @classmethod
    def empty(cls, shape: Shape, x: jax.Array) -> "Preconditioner":
        xp, size = namespace(x), shape.size
        rank = size if shape.dense else shape.rows
        shapes = size, (rank, size), (), size, (), size, (rank, rank), (2, 1 + size)
        zeros = cls(*(xp.zeros(shape, x.dtype) for shape in shapes))
        return zeros._replace(filled=xp.int32(0))

    @property
    def unit(self) -> jax.Array:
        return namespace(self.peak).where(self.peak > 0, self.peak, 1)

    @property
    def ridge(self) -> jax.Array:
        return self.relative * self.variances + self.absolute

    @property
    def diagonal(self) -> jax.Array:
        return self.variances + self.ridge

    def solve(self, shape: Shape, vector: jax.Array, free: Any = True) -> jax.Array:
        """B⁻¹ times a vector, or that of B's `free` block if it was `factorised` so."""

        def by_factor(right: jax.Array) -> jax.Array:
            return solve_lower(self.factor, solve_lower(self.factor, right), transposed=True)

        xp, unit = namespace(vector), self.unit
        if shape.dense:
            scale = free / xp.sqrt(self.diagonal)
            return scale * by_factor(scale * (vector / unit)) / unit
        rows, inverse = head(self.covariance, self.filled), free / self.ridge
        vector = vector / unit
        return (vector - by_factor(rows @ (inverse * vector)) @ rows) * inverse / unit

    def times(self, shape: Shape, vector: jax.Array) -> jax.Array:
        """B times a vector."""
        vector, rows = self.unit * vector, self.covariance
        product = rows @ vector if shape.dense else (rows @ vector) @ rows
        return self.unit * (product + self.ridge * vector)

    def informed(self, shape: Shape, step: jax.Array, solved: jax.Array) -> "Preconditioner":
        """Take note of how s and B⁻¹y weigh the terms of B. A zero step is ignored."""
        xp = namespace(step)
        both = xp.stack([step, solved]) * self.unit[None]
        both /= abs(both).max(1, keepdims=True)
        products = both @ (self.covariance if shape.dense else head(self.covariance, self.filled).T)
        by_covariance = xp.sum(products * (both if shape.dense else products), 1, keepdims=True)
        terms = xp.concatenate([by_covariance, both**2], 1)
        terms /= by_covariance + (both**2 @ self.ridge)[:, None]
        return self._replace(evidence=self.evidence + xp.where(xp.isfinite(terms.sum()), terms, 0))

    def refreshed(self, shape: Shape, sketch: Sketch) -> "Preconditioner":
        """With C from a new sketch. It is of no use until it is `factorised`."""
        xp, first = namespace(self.peak), self.filled == 0
        rows = sketch.centred()
        largest = xp.maximum(xp.maximum(rows.max(0), -rows.min(0)), abs(sketch.gradient))
        z = (rows / xp.where(largest > 0, largest, 1)[None]) ** 2
        m2, m4 = z.sum(0), xp.einsum("ij,ij->j", z, z)
        n = sketch.examples
        F = sketch.filled.astype(n.dtype)
        u2 = xp.maximum(m4 / m2 - K["k3"] * m2 / F, 0) + K["c3"] * m2 / n
        largest = xp.maximum(largest * xp.sqrt(xp.where(m2 > 0, u2, 0)), abs(sketch.gradient))
        peak = xp.maximum(K["decay"] * self.peak, largest)
        if K["iso"] == 1:
            peak = 0 * peak + 1
        if K["iso"] == 2:
            peak = np.maximum(peak, K["lo"])
        if K["iso"] == 3:
            peak = np.minimum(peak, K["lo"])
        new = self._replace(peak=peak, filled=sketch.filled)
        rows *= (sketch.weight / new.unit)[None]
        kept = xp.where(self.peak > 0, self.peak / new.unit, 0)
        if shape.dense:
            covariance = rows.T @ rows
            old = K["old"]
            covariance = xp.where(
                first,
                covariance,
                (1 - old) * covariance + old * self.covariance * kept[:, None] * kept[None],
            )
            variances = xp.diagonal(covariance)
        else:
            covariance = padded(rows, self.covariance.shape)
            variances = xp.einsum("ij,ij->j", rows, rows)
        # Far from a minimum the gradient dwarfs its spread, and C says little. Begin close to plain
        # gradient descent then, which also keeps a nonconvex fit in the basin where it starts.
        gradient = sketch.gradient / new.unit
        initial = K["lam"] * xp.mean(xp.sqrt(variances)) ** 2 + K["g"] * gradient @ gradient
        return new._replace(
            covariance=covariance,
            variances=variances,
            relative=xp.where(first, K["nu"], self.relative),
            absolute=xp.where(
                first,
                initial,
                xp.where((self.peak == 0) & (peak > 0), self.absolute * K["new"], self.absolute)
                * xp.where(self.peak > 0, xp.maximum(kept, 1e-3) ** K["keep"], 1),
            ),
        )

    def refitted(self, shape: Shape) -> "Preconditioner":
        """With the damping that the evidence asks for. It is of no use until it is `factorised`."""
        xp, eps = namespace(self.peak), np.finfo(self.peak.dtype).eps

        def change(weights: jax.Array) -> jax.Array:
            by_step, by_change = self.evidence[:, 1:] @ weights / self.evidence[:, 0]
            ratio = xp.minimum(xp.maximum(by_change / by_step, 0.01), 100) / K["drift"]
            return xp.where(xp.isnan(ratio), 1, ratio)

        by_step, by_change = self.evidence[:, 1:] * self.absolute[None]
        common = by_change.sum() / by_step.sum()
        prior = K["prior"] * by_change.mean() + K["mem"] * by_change.sum() * 0
        own = (by_change + prior) / (common * by_step + prior)
        own = xp.clip(own ** K["own"], 1 / K["clip"], K["clip"])
        absolute = self.absolute * change(self.absolute) * xp.where(xp.isnan(own), 1, own)
        # ν makes up for the sketch's noise. More would hide flat directions, less would let
        # round-off make B indefinite.
        relative = self.relative * change(self.variances)
        relative = xp.minimum(relative, K["cap"] * shape.size / self.filled.astype(eps.dtype))
        relative = xp.maximum(relative, min(K["floor"] * eps * shape.size, 1))
        absolute = xp.clip(absolute, eps**4, eps**-2)
        return self._replace(relative=relative, absolute=absolute, evidence=0 * self.evidence)

    def factorised(self, shape: Shape, free: Any = True) -> "Preconditioner":
        xp = namespace(self.peak)
        if shape.dense:
            scale = free / xp.sqrt(self.diagonal)
            identity = xp.eye(shape.size, dtype=scale.dtype)
            matrix = xp.where(identity > 0, 1, self.covariance * scale[:, None] * scale[None])
        else:
            rows = head(self.covariance, self.filled) * (free / xp.sqrt(self.ridge))[None]
            identity = xp.eye(len(rows), dtype=rows.dtype)
            matrix = identity + rows @ rows.T
        factor = cholesky(matrix)
        # Should round-off defeat the factorisation, a diagonal serves until the next one.
        factor = xp.where(
            xp.isfinite(factor[-1, -1]), factor, identity * (1 if shape.dense else 1e18)
        )
        return self._replace(factor=padded(factor, self.factor.shape))
