"""Newton's equations Hu = b on a stream, with differences of gradients on common draws as H.

A draw's own Hessian will not do. It misses the curvature that kinks add to the mean.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import cond, namespace, norm, while_loop
from sls_jax._fit.conjugate_gradients import Iteration, conjugate_gradients
from sls_jax._fit.stream.memory import Setting
from sls_jax._fit.stream.windows import standard_error, swept
from sls_jax._objective.mean_loss import Sample

CALIBRATIONS = 6  # at most. Each costs two sweeps
WIDE = 4  # times the secants' draws, for what is measured only once
_ROUNDS = 3  # products for each parameter. A quadratic needs one, so more would only follow a bend
_ULPS = 256  # the least length of a secant, so that rounding does not turn it


class Solution(NamedTuple):
    u: jax.Array
    energy: jax.Array  # bᵀH⁻¹b. Infinite if the solve failed
    negative: jax.Array  # whether it met negative curvature. u is then a secant along that
    cost: jax.Array  # in chunks


class Secants(NamedTuple):
    setting: Setting
    x: jax.Array
    sample: Sample
    span: jax.Array  # sᵀMs of each secant s, where M is the model of H

    @property
    def chunks(self) -> Any:
        return self.sample.stop - self.sample.start

    def widened(self, chunks: jax.Array) -> "Secants":
        return self._replace(sample=Sample(self.sample.start, self.sample.start + chunks))

    def ends(self, s: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Two points that lie `s` apart: x ± s/2, shifted as far as the bounds demand."""
        xp, x, bounds = namespace(s), self.x, self.setting.objective.constraints
        if bounds is None:
            return x - s / 2, x + s / 2
        a = xp.clip(x - s / 2, bounds.lower - xp.minimum(s, 0), bounds.upper - xp.maximum(s, 0))
        return bounds.project(a), bounds.project(a + s)

    def length(self, p: jax.Array, pMp: jax.Array) -> jax.Array:
        """The multiple of p that is a secant."""
        xp, x, bounds = namespace(p), self.x, self.setting.objective.constraints
        longest = self.setting.longest(x)
        if bounds is not None:
            longest = xp.minimum(longest, bounds.upper - bounds.lower)
        shortest = _ULPS * np.finfo(x.dtype).eps * (abs(x) @ abs(p / norm(p))) / norm(p)
        length = xp.maximum(self.span**0.5 / pMp**0.5, shortest)
        length = xp.minimum(length, xp.where(p != 0, longest / abs(p), np.inf).min())
        return xp.where(xp.isfinite(length), length, 0)

    def product(self, p: jax.Array, pMp: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Hp, and twice the standard error of pᵀHp. It costs two sweeps."""
        length = self.length(p, pMp)
        before, after = swept(self.setting, self.sample, *self.ends(length * p))
        doubt = 2 * standard_error(before, (after.centred() - before.centred()) @ p)
        y = after.gradient - before.gradient + 0 * (after.value + before.value)
        return y / length, doubt / length

    def calibrated(
        self, p: jax.Array, pMp: jax.Array, widest: jax.Array
    ) -> tuple["Secants", jax.Array]:
        """With the span at which the loss along p bends by this one, and draws enough to see it.

        A secant that reaches a wall overstates the curvature, and a short one crosses too few
        kinks. The sample grows to `widest` chunks at most. Also returns the cost.
        """
        xp = namespace(p)

        def measured(carry: Any) -> Any:
            tries, _, span, chunks, cost = carry
            now = self._replace(span=span).widened(chunks)
            length = now.length(p, pMp)
            Hp, doubt = now.product(p, pMp)
            ratio = length**2 * (p @ Hp) / self.span
            factor = xp.where(xp.isfinite(ratio), xp.clip(1 / abs(ratio), 1 / 16, 16), 1 / 4)
            rough = (3 * doubt >= abs(p @ Hp)) & (chunks < widest)
            fits = (ratio <= 2) & (rough | (ratio >= 1 / 4))
            span = xp.where(fits, span, factor * span)
            going = (rough & fits) | (now._replace(span=span).length(p, pMp) != length)
            wider = xp.where(rough & fits, xp.minimum(4 * chunks, widest), chunks)
            return tries + 1, going, span, wider, cost + 2 * chunks

        first = xp.int32(0), p.any(), self.span, self.chunks, xp.int32(0)
        *_, span, chunks, cost = while_loop(lambda c: (c[0] < CALIBRATIONS) & c[1], measured, first)
        return self._replace(span=span).widened(chunks), cost

    def solved(
        self, b: jax.Array, free: jax.Array, M_inverse: Callable, budget: jax.Array
    ) -> Solution:
        """Among the `free` entries, in at most `budget` chunks.

        Curvature within its error of zero ends the solve, and counts as being that error.
        """
        xp, size = namespace(b), len(b)
        zeros, b = xp.zeros_like(b), free * b

        # The vectors have a second half, in which p carries Mp. So a product knows its length.
        def preconditioned(r: jax.Array) -> jax.Array:
            return xp.concatenate([free * M_inverse(r[:size]), r[:size]])

        def times(p: jax.Array) -> jax.Array:
            Hp, doubt = self.product(p[:size], p[:size] @ p[size:])
            return xp.concatenate([(p[:size] @ Hp > doubt) * free * Hp, zeros])

        # One flat direction may hold only a hundredth of an entry's usual share of b.
        floor = b @ M_inverse(b) / (100 * size)

        def small(now: Iteration) -> jax.Array:
            return now.r[:size] @ M_inverse(now.r[:size]) <= floor

        most = xp.minimum(_ROUNDS * size + 2, budget // (2 * self.chunks) - 1)
        end = conjugate_gradients(times, xp.concatenate([b, zeros]), preconditioned, small, most)
        u, (p, Mp) = end.x[:size], end.p.reshape(2, size)
        energy = xp.where(small(end) | end.indefinite, abs(b @ u), np.inf)

        cost = 2 * self.chunks * (end.products + end.indefinite)

        def along_flat() -> Solution:
            (Hp, doubt), length = self.product(p, p @ Mp), self.length(p, p @ Mp)
            negative = ~(p @ Hp >= -2 * doubt - self.span / (64 * length**2))
            multiple = xp.where(negative, np.inf, end.ry / doubt)
            step = xp.where(xp.isfinite(multiple), u + multiple * p, length * p)
            return Solution(step, energy + multiple * end.ry, negative, cost)

        return cond(end.indefinite, along_flat, lambda: Solution(u, energy, end.indefinite, cost))
