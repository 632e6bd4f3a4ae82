"""What the test knows about the point: secants for H, and a model M to precondition them."""

from typing import NamedTuple

import jax
import numpy as np

from sls_jax._core import transition
from sls_jax._core.backend import namespace
from sls_jax._fit.arbitrary import arbitrary
from sls_jax._fit.conjugate_gradients import Linear
from sls_jax._fit.moves import Iterate
from sls_jax._fit.stream.memory import CLEAR, Setting
from sls_jax._fit.stream.secants import Secants
from sls_jax._objective.mean_loss import Sample

_SPAN = 16  # tolerances. Each end of a secant then lies at twice the gap that is tolerated


class LocalModel(NamedTuple):
    now: Iterate
    secants: Secants
    rounding_gap: jax.Array  # comes of rounding x, and is tolerated in any case
    unsure: jax.Array  # the entries that are free, or that only noise may hold
    diagonal: jax.Array  # is added to the trials' model of H⁻¹

    @classmethod
    def at(cls, setting: Setting, now: Iterate, sample: Sample) -> "LocalModel":
        """It costs two sweeps of `sample`."""
        xp, x, pool = namespace(now.x), now.x, now.memory.pool
        eps = np.finfo(x.dtype).eps
        shortest = Secants(setting, x, sample, span=0 * now.value)
        s = 2 * eps * x * arbitrary(x, 0)
        Hs, _ = shortest.product(s, xp.ones_like(now.value))
        rounding_gap = xp.nan_to_num(s @ Hs, posinf=0)
        allowed = xp.maximum(setting.allowed(now), rounding_gap)
        resolved = eps ** (2 / 3) * pool.value_spread + transition.FLOOR

        unsure = setting.active_set(x, pool.gradient).free
        unsure |= setting.active_set(x, pool.gradient - pool.doubt).free
        unsure |= setting.active_set(x, pool.gradient + pool.doubt).free
        return cls(
            now=now,
            secants=shortest._replace(span=_SPAN * xp.maximum(allowed, resolved)),
            rounding_gap=rounding_gap,
            unsure=unsure,
            diagonal=xp.fmin(_steep_entries(setting, now, allowed), abs(s / Hs)),
        )

    @property
    def setting(self) -> Setting:
        return self.secants.setting

    def inverse(self, free: jax.Array) -> Linear:
        """M⁻¹, among the `free` entries."""
        solve = self.now.memory.curvature.preconditioning(self.setting.options.shape, free).solve
        return lambda r: free * (solve(free * r) + self.diagonal * r)

    def even_gradient(self) -> jax.Array:
        """A gradient of arbitrary signs, in which the model gives every entry the same weight."""
        x, inner = self.now.x, self.now.memory.curvature.preconditioner
        return self.setting.movable(x) * inner.unit * inner.diagonal**0.5 * arbitrary(x, 1)


def _steep_entries(setting: Setting, now: Iterate, allowed: jax.Array) -> jax.Array:
    """A guess at the diagonal of H⁻¹, for the entries whose slope stands clear of its noise.

    The model's units may date from a point with far larger gradients. It is then blind to these.
    """
    xp, pool = namespace(now.x), now.memory.pool
    slope = abs(setting.active_set(now.x, pool.gradient).gradient)
    units = xp.where(slope > pool.doubt, xp.hypot(pool.spread, slope), np.inf)
    weight = allowed * xp.where(pool.spread > slope, pool.draws, 1) / (CLEAR * len(slope))
    return xp.nan_to_num(weight / units / units, posinf=0)
