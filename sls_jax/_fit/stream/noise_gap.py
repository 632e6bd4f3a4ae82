"""The gap that the gradient's noise leaves, by Hutchinson's estimate of a trace.

Let C be the covariance of one draw's gradient, and λᵢ the eigenvalues of H⁻¹C/2. Newton's step from
the gradient of n draws ends with a gap of about Σλᵢχᵢ²/n. This measures Σλ + max λ/2. One λ exceeds
eight times that over n once in 2,000 tests, and several do so more rarely.
"""

from typing import Any

import jax
import numpy as np

from sls_jax._core.backend import namespace, norm, while_loop
from sls_jax._fit.arbitrary import arbitrary
from sls_jax._fit.conjugate_gradients import Linear
from sls_jax._fit.sketch import Sketch
from sls_jax._fit.stream.local_model import LocalModel
from sls_jax._fit.stream.secants import Solution

_VECTORS = 32  # which give a trace to within a quarter


def of_one_draw(model: LocalModel, found: Sketch, solution: Solution) -> jax.Array:
    """Σλ + max λ/2, from the solution of Hu = ξ. Infinite at a saddle, or if the solve failed."""
    xp = namespace(found.value)
    # The largest λ is a Rayleigh quotient, after one step of the power method.
    uCu = (found.weight * norm(found.centred() @ solution.u)) ** 2
    largest = xp.nan_to_num(uCu / solution.energy) / 2
    total = xp.clip(solution.energy / 2, largest, model.unsure.sum(dtype=largest.dtype) * largest)
    gap = xp.where(xp.isfinite(solution.energy), total + largest / 2, np.inf)
    gap = xp.where(model.now.memory.pool.noiseless, 0, gap)
    return xp.where(solution.negative, np.inf, gap)


def like_noise(model: LocalModel, M_inverse: Linear, found: Sketch) -> jax.Array:
    """A vector ξ with the covariance C, scaled so that ξᵀM⁻¹ξ has its mean, tr(M⁻¹C).

    The estimate ξᵀH⁻¹ξ of tr(H⁻¹C) then varies only as far as M is unlike H. If there is no noise,
    any vector will do to look for a saddle.
    """
    xp, memory = namespace(found.value), model.now.memory
    rows = found.weight * found.centred()

    def drawn(carry: Any) -> Any:
        count, total, _ = carry
        xi = xp.sign(arbitrary(rows[:, 0], memory.drawn + count)) @ rows
        return count + 1, total + xi @ M_inverse(xi), xi

    first = xp.int32(0), 0 * found.value, 0 * found.gradient
    _, total, xi = while_loop(lambda carry: carry[0] < _VECTORS, drawn, first)
    xi = xp.nan_to_num(xi * (total / _VECTORS / (xi @ M_inverse(xi))) ** 0.5)
    return model.unsure * xp.where(memory.pool.noiseless, model.even_gradient(), xi)
