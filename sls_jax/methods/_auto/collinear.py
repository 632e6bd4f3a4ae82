"""Directions in which the examples' gradients nearly cancel, which damping hides from the model.

A column of years beside an intercept makes one. They are found from the sketch with no damping, by
a singular value decomposition of a block of its columns, each of which has length one.
"""

from typing import NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import namespace, with_row

_BLOCK = 256  # columns, whose decomposition then takes some hundredths of a second
_CLOSE = 0.03  # the model resolves singular values above this without help
_SIGNATURE = 8  # random projections by which two columns are compared


def twins(columns: jax.Array) -> jax.Array:
    """Which columns nearly equal another, up to sign. Sorting by a projection pairs them."""
    xp, rows = namespace(columns), len(columns)
    projections = np.random.default_rng(0).standard_normal((rows, _SIGNATURE)) / _SIGNATURE**0.5
    signatures = abs(columns.T @ projections.astype(columns.dtype))
    order = xp.argsort(signatures, axis=0).T
    ranked = signatures[order]
    close = xp.sum((ranked[:, 1:] - ranked[:, :-1]) ** 2, 2) < _CLOSE**2
    close = xp.pad(close, ((0, 0), (1, 0))) | xp.pad(close, ((0, 0), (0, 1)))
    return xp.take_along_axis(close, xp.argsort(order, axis=1), 1).any(0) & (signatures[:, 0] > 0)


class Spectrum(NamedTuple):
    """The decomposition of the columns of highest priority."""

    values: jax.Array
    vectors: jax.Array  # in rows
    chosen: jax.Array  # the columns

    @classmethod
    def of(cls, columns: jax.Array, priority: jax.Array) -> "Spectrum":
        """Columns with a priority of zero are left out."""
        xp, rows = namespace(columns), len(columns)
        # With more columns than half the rows, some would look dependent by chance.
        chosen = xp.argsort(-priority)[: min(_BLOCK, max(rows // 2, 16))]
        if xp is np:
            chosen = chosen[: max(1, np.count_nonzero(priority))]
        used = priority[chosen] > 0
        # A column that is left out gets a row of its own, and so a singular value of one.
        block = xp.concatenate(
            [columns[:, chosen] * used[None], xp.diag(~used)], dtype=columns.dtype
        )
        _, values, vectors = xp.linalg.svd(xp.linalg.qr(block, mode="r"))
        return cls(values, vectors, chosen)

    def direction(self, gradient: jax.Array, noise: float) -> jax.Array:
        """−C⁻¹g over the small singular values that are above `noise`."""
        xp, along = namespace(gradient), self.vectors @ gradient[self.chosen]
        hidden = (self.values > noise) & (self.values < _CLOSE)
        block = -xp.where(hidden, along / self.values**2, 0) @ self.vectors
        return with_row(xp.zeros_like(gradient), self.chosen, block)

    def faint_part(self, vector: jax.Array) -> jax.Array:
        """Its part along the directions whose curvature is lost in that of the others."""
        block = (self._faint * (self.vectors @ vector[self.chosen])) @ self.vectors
        return with_row(namespace(vector).zeros_like(vector), self.chosen, block)

    def beyond_dtype(self, like: jax.Array) -> jax.Array:
        """The columns whose singular values fall step by step into round-off, as a cubic's do.

        Values that drop there at once are those of exact duplicates, behind which nothing hides.
        """
        xp, eps = namespace(like), np.finfo(like.dtype).eps
        lost, faint = self.values < 8 * eps, self._faint
        involved = faint.astype(like.dtype) @ self.vectors**2 > 1e-2
        found = involved & lost.any() & (faint & (self.values > eps**0.8)).any()
        return with_row(xp.zeros(len(like), bool), self.chosen, found)

    @property
    def _faint(self) -> jax.Array:
        return self.values < np.finfo(self.values.dtype).eps ** 0.5
