"""A generalised inverse of the Hessian, from its eigenvectors after Jacobi scaling.

Any generalised inverse gives the same variance to an estimable quantity, which is one whose
gradient is orthogonal to the null space (Searle, Linear Models, chapter 5).
"""

from typing import NamedTuple

import numpy as np

from sls_jax._inference.sweeps import ROUND_OFF, Sweeps

_READINGS = 4  # of a small curvature. Two might agree by chance
_SIGNIFICANT = 10  # times their differences: a curvature that is certainly there
_NEGLIGIBLE = 1e-10  # of the loss
_LASTING = 2  # the factor by which a Newton step may change a curvature that is really there


class Inverse(NamedTuple):
    """H⁻ = B·diag(signs)·Bᵀ. The columns of B and of `flat` are changes of the parameters."""

    basis: np.ndarray  # B
    signs: np.ndarray
    flat: np.ndarray  # with no curvature. A quantity's variance along them is at least |J·flat|²
    scales: np.ndarray  # the roots of H's diagonal
    eps: float  # of the loss's arithmetic, as measured

    @classmethod
    def of(cls, sweeps: Sweeps) -> "Inverse":
        matrix = sweeps.hessian_times(np.eye(len(sweeps.x)))
        if not np.isfinite(matrix).all():
            raise ValueError(
                "The loss has no finite second derivative at params. Pass a converged fit with "
                "its bounds, and look for a log, root or division at the edge of its domain."
            )
        diagonal = abs(np.diag(matrix))
        present = ~_on_a_plateau(sweeps, np.eye(len(matrix)), diagonal)
        matrix = (matrix + matrix.T) / 2 * np.outer(present, present)
        active = matrix.any(1)
        matrix = matrix[np.ix_(active, active)]
        scales = np.sqrt(np.where(diagonal > 0, diagonal, 1))[active]
        # Only at a saddle can an entry outweigh the diagonal.
        scales *= np.sqrt(abs(matrix / scales).max(1, initial=0) / scales)
        values, vectors = np.linalg.eigh(matrix / scales / scales[:, None])
        directions = np.zeros((len(active), len(values)))
        directions[active] = vectors / scales[:, None]

        # The loss may compute in a coarser type than its parameters. A further product shows it.
        largest = abs(values).max(initial=1)
        mixture = np.random.default_rng(0).normal(size=len(values))
        again = sweeps.hessian_times((directions @ mixture)[None])[0] @ directions
        eps = abs(again - values * mixture).max(initial=0) / largest
        eps = max(eps, float(np.finfo(sweeps.layout.dtype).eps))

        small, noise = abs(values) < np.sqrt(eps) * largest, 0.0
        if small.any():
            regular = directions[:, ~small], values[~small]
            values[small], directions[:, small], noise = _refined(
                sweeps, directions[:, small], *regular, eps
            )
        null = abs(values) <= max(noise, (ROUND_OFF * eps) ** 2 * largest)
        null |= _on_a_plateau(sweeps, directions, abs(values) * ~null)
        basis = directions[:, ~null] / np.sqrt(abs(values[~null]))
        # Far below every true curvature, and far above the round-off in a null direction.
        least = np.sqrt(eps) * abs(values[~null]).min(initial=1)
        idle = np.eye(len(active))[:, ~active] / np.sqrt(np.maximum(diagonal[~active], eps**4))
        flat = np.hstack([directions[:, null] / np.sqrt(least), idle])
        return cls(basis, np.sign(values[~null]), flat, np.sqrt(diagonal), eps)

    def newton_step(self, gradient: np.ndarray) -> np.ndarray:
        return -self.basis @ (self.signs * (gradient @ self.basis))

    def lasting(self, sweeps: Sweeps, gradient: np.ndarray) -> "Inverse":
        """Directions count as flat if their curvature does not outlast a Newton step.

        So it is beside a curved valley of minima, as for a·b, and where a parameter runs off.
        """
        later = sweeps.hessian_times(self.basis.T, self.newton_step(gradient)) @ self.basis
        later = np.where(np.isfinite(later), later, 0)
        values, vectors = np.linalg.eigh((later + later.T) / 2)
        lasts = (abs(values) > 1 / _LASTING) & (abs(values) < _LASTING)
        basis = self.basis @ vectors
        flat = np.hstack([self.flat, basis[:, ~lasts]])
        return self._replace(basis=basis[:, lasts], signs=np.sign(values[lasts]), flat=flat)


def _on_a_plateau(sweeps: Sweeps, directions: np.ndarray, curvatures: np.ndarray) -> np.ndarray:
    """The directions in which the fit ran off so far that H⁻¹ would blow up round-off.

    A small curvature may only be a matter of units. Then the loss rises as little as it predicts.
    """

    here, found = sweeps.values(0), np.zeros(len(curvatures), bool)
    predicted = _NEGLIGIBLE * abs(here).mean()
    for index in np.flatnonzero((curvatures > 0) & (curvatures < predicted)):
        move = np.sqrt(predicted / curvatures[index]) * directions[:, index]
        rise = np.mean(sweeps.values(move) + sweeps.values(-move) - 2 * here)
        found[index] = not rise < predicted / np.sqrt(_NEGLIGIBLE)
    return found


def _refined(
    sweeps: Sweeps, small: np.ndarray, regular: np.ndarray, curvatures: np.ndarray, eps: float
) -> tuple[np.ndarray, np.ndarray, float]:
    """The small eigenvalues by Rayleigh-Ritz, their directions, and their round-off.

    Those of a matrix are good only to eps times the largest. But along a flat direction the large
    terms cancel before the rows are summed, so a product along it sees much further.
    """
    small = small - regular @ (sweeps.hessian_times(small.T) @ regular / curvatures).T
    rng, readings = np.random.default_rng(0), []
    for length in rng.uniform(1, 2, _READINGS):  # each length and point has other round-off
        nudge = ROUND_OFF * eps * sweeps.x * rng.uniform(-1, 1, len(sweeps.x))
        readings.append(sweeps.hessian_times(length * small.T, nudge) @ small / length)
    block = np.mean(readings, 0)
    values, vectors = np.linalg.eigh((block + block.T) / 2)
    return values, small @ vectors, _SIGNIFICANT * float(abs(readings - block).max())
