"""The Hessian up to a factor: B = C + ν·diag(C) + diag(λ) + μI, with C the gradients' covariance.

Each parameter's gradient is measured in a unit of its own, so rescaling one changes nothing. Only
μI is in the user's units, as an L2 penalty is. It starts too small to hold any parameter back.
No fixed damping suits both collinear columns and rare features, so ν, λ and μ are fitted to the
run's own secant pairs, by multiplicative steps on sᵀBs + yᵀB⁻¹y. That is least when Bs is along y.
"""

import dataclasses
from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import cholesky, cond, head, namespace, padded, select, solve_lower
from sls_jax._fit.sketch import Sketch

MAX_DENSE = 1024  # above this, a factorisation of C takes longer than the passes that it saves
_FIRST_DAMPING = 0.1  # of the variances. It is also the most that a sketch's noise can call for
_DRIFT = 2  # damping hides the directions that would show it needless, so it must prove itself
_MOST_CHANGE = 100  # of the damping in one step, since a single pair is weak evidence
_MOST_CAUTION = 1e4  # more damping for a parameter that starts small, which may be by chance
_OUTGROWN = 4  # a unit is kept until it is so many times too small, since its estimate is noisy


@dataclasses.dataclass(frozen=True)
class Shape:
    """The static sizes. C is a matrix if it is small, and is otherwise kept as its sketch."""

    size: int
    rows: int

    @staticmethod
    def rows_for(size: int, entries: int) -> int:
        """The rows that a sketch should have, if it may hold so many entries."""
        ideal = min(8 * size + 256, 2 * MAX_DENSE) if size <= MAX_DENSE else MAX_DENSE
        return max(2, min(ideal, entries // size))

    @classmethod
    def fit(cls, size: int, entries: int, groups: int, chunks: int) -> "Shape":
        return cls(size, groups * max(1, min(cls.rows_for(size, entries) // groups, chunks)))

    @property
    def dense(self) -> bool:
        return self.size <= min(MAX_DENSE, self.rows)


class Preconditioner(NamedTuple):
    """Everything is in units of `peak`, so that squares stay in range."""

    peak: jax.Array  # each parameter's unit: see `Sketch.units`. Zero until it has had a gradient
    smallest: jax.Array  # of those that are not zero
    covariance: jax.Array  # C if the shape is dense, else R with C = RᵀR
    filled: jax.Array  # rows of the sketch
    variances: jax.Array  # diag(C)
    relative: jax.Array  # ν
    absolute: jax.Array  # λ. Before the first sketch it holds the sizes of the parameters
    uniform: jax.Array  # μ, in the smallest of the units
    factor: jax.Array  # Cholesky's, of B with a unit diagonal, or of I + R·ridge⁻¹·Rᵀ
    evidence: jax.Array  # how s and B⁻¹y weigh C and each entry, over the latest pairs

    @classmethod
    def empty(cls, shape: Shape, x: jax.Array) -> "Preconditioner":
        xp, size = namespace(x), shape.size
        rank = size if shape.dense else shape.rows
        shapes = size, (), (rank, size), (), size, (), size, (), (rank, rank), (2, 1 + size)
        zeros = cls(*(xp.zeros(shape, x.dtype) for shape in shapes))
        return zeros._replace(filled=xp.int32(0), absolute=abs(x))

    @property
    def has_had_gradient(self) -> jax.Array:
        return self.peak > 0

    @property
    def unit(self) -> jax.Array:
        return self.peak + ~self.has_had_gradient

    @property
    def spread(self) -> jax.Array:
        """The standard deviation of each entry of one example's gradient."""
        return self.peak * self.variances**0.5

    @property
    def identity(self) -> jax.Array:
        """The diagonal of I in the user's units, scaled so that its largest entry is one."""
        return (self.has_had_gradient * self.smallest / self.unit) ** 2

    @property
    def ridge(self) -> jax.Array:
        return self.relative * self.variances + self.absolute + self.uniform * self.identity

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

    def inverse_root(self, free: jax.Array) -> jax.Array:
        """R with RᵀR = B⁻¹ among the `free` entries, if B is dense and was `factorised` so."""
        scales = free / namespace(free).sqrt(self.diagonal) / self.unit
        return solve_lower(self.factor, namespace(free).diag(scales))

    def times(self, shape: Shape, vectors: jax.Array) -> jax.Array:
        """B times a vector, or times each row."""
        rows = self.covariance if shape.dense else head(self.covariance, self.filled)
        vectors = self.unit * vectors
        products = vectors @ rows if shape.dense else vectors @ rows.T @ rows
        return self.unit * (products + self.ridge * vectors)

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

    def refreshed(self, shape: Shape, sketch: Sketch, new_sample: Any = True) -> "Preconditioner":
        """With C from a new sketch. It is of no use until it is `refitted`."""
        xp, centred = namespace(self.peak), sketch.centred()
        first = (self.filled == 0) | ~self.has_had_gradient.any()

        def in_units(peak: jax.Array) -> tuple[jax.Array, ...]:
            rows = centred * (sketch.weight / xp.where(peak > 0, peak, 1))[None]
            return peak, rows, xp.einsum("ij,ij->j", rows, rows)

        def in_new_units() -> tuple[jax.Array, ...]:
            units = sketch.units(centred)
            return in_units(xp.where(units > _OUTGROWN * self.peak, units, self.peak))

        same = in_units(self.peak)
        fitting = (same[2] <= 1).all() & (abs(sketch.gradient) <= _OUTGROWN * self.peak).all()
        peak, rows, variances = cond(new_sample | ~fitting, in_new_units, lambda: same)
        smallest = xp.where(peak > 0, peak, peak.max()).min()
        # μ keeps its size in the user's units when a smaller unit appears.
        uniform = self.uniform * xp.fmax(self.smallest / smallest, 1) ** 2
        new = self._replace(peak=peak, smallest=smallest, uniform=uniform, filled=sketch.filled)
        if shape.dense:
            # The mean of two sketches is less noisy than one, and C changes slowly.
            kept, covariance = self.peak / new.unit, rows.T @ rows
            mean = (covariance + self.covariance * kept[:, None] * kept[None]) / 2
            covariance = select(first, covariance, mean)
            variances = xp.diagonal(covariance)
        else:
            covariance = padded(rows, self.covariance.shape)
        new = new._replace(covariance=covariance, variances=variances)
        return cond(first, lambda: new._first_damped(sketch.gradient), lambda: new)

    def _first_damped(self, gradient: jax.Array) -> "Preconditioner":
        """Far from a minimum the gradient dwarfs its spread, and C says little.

        So begin close to gradient descent, in steps that follow the sizes of the parameters where
        those are not zero. That also keeps a nonconvex fit in the basin where it starts.
        """
        xp, gradient, reach = namespace(gradient), gradient / self.unit, self.absolute * self.peak
        common = _FIRST_DAMPING * xp.mean(xp.sqrt(self.variances)) ** 2
        common += gradient @ gradient / _FIRST_DAMPING
        caution = xp.where(reach > 0, xp.minimum((reach.max() / reach) ** 2, _MOST_CAUTION), 1)
        relative = self.relative + _FIRST_DAMPING
        return self._replace(relative=relative, absolute=common * caution, uniform=common)

    def refitted(self, shape: Shape) -> "Preconditioner":
        """With the damping that the evidence asks for. It is of no use until it is `factorised`."""
        xp, eps = namespace(self.peak), np.finfo(self.peak.dtype).eps

        def limited(ratio: jax.Array) -> jax.Array:
            return xp.where(xp.isnan(ratio), 1, ratio.clip(1 / _MOST_CHANGE, _MOST_CHANGE))

        terms = xp.array([self.variances, self.identity, self.absolute])
        by_step, by_change = self.evidence[:, 1:] @ terms.T
        # The λs drift twice as fast as μ, which so takes over where it explains as much.
        ratios = by_change / by_step / xp.array([_DRIFT, _DRIFT, _DRIFT**2], eps.dtype)
        # Each term moves against C. With no data there is none, and they move against the λs.
        reference = self.evidence[1, 0] / self.evidence[0, 0]
        lead = limited(ratios[1] / ratios[2])  # of μ over the λs, even if both are at the limit
        ratios = limited(ratios / select(self.variances.any(), reference, ratios[2]))

        # Each λ also moves against the others, as far as its evidence stands out from their mean.
        shares = self.evidence[:, 1:] * self.absolute[None] * shape.size
        own = limited((shares[1] / by_change[2] + 1) / (shares[0] / by_step[2] + 1))
        absolute = (self.absolute * ratios[2] * xp.sqrt(own)).clip(eps**4, eps**-2)
        uniform = (self.uniform * ratios[2] * lead).clip(eps**4, eps**-2)
        # ν makes up for the sketch's noise. More would hide flat directions, less would let
        # round-off make B indefinite.
        most = _FIRST_DAMPING * shape.size / self.filled.astype(eps.dtype)
        relative = xp.minimum(self.relative * ratios[0], most)
        relative = xp.maximum(relative, min(8 * eps * shape.size, 1))
        evidence = 0 * self.evidence
        return self._replace(
            relative=relative, absolute=absolute, uniform=uniform, evidence=evidence
        )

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
        factor = cond(
            xp.isfinite(factor[-1, -1]),
            lambda: factor,
            lambda: identity * (1 if shape.dense else 1e18),
        )
        return self._replace(factor=padded(factor, self.factor.shape))
