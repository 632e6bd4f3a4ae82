"""Newton's step on the pool's gradient, and the gap that it leaves."""

from typing import NamedTuple

import jax

from sls_jax._core.backend import namespace, norm, select
from sls_jax._fit.conjugate_gradients import Linear
from sls_jax._fit.moves import Iterate
from sls_jax._fit.sketch import Sketch
from sls_jax._fit.stream.local_model import LocalModel
from sls_jax._fit.stream.memory import Setting, changed
from sls_jax._fit.stream.secants import WIDE, Secants
from sls_jax._fit.stream.windows import swept

SWEEPS = 3 * WIDE  # of the secants' draws, besides the solve
_FARTHEST = 1e6  # steps, for the look beyond
_NOTICEABLE = 1 / 128  # of the tolerance. A smaller fall may be round-off


class NewtonGap(NamedTuple):
    gap: jax.Array  # after the step if that helps, and else before it
    u: jax.Array  # Newton's step
    s: jax.Array  # the same within the bounds
    y: jax.Array  # the change of the gradient over s
    helps: jax.Array
    cost: jax.Array  # in chunks

    def taken(self, setting: Setting, now: Iterate, found: Sketch) -> Iterate:
        """The iterate after the step, if it helps."""
        xp, pool = namespace(now.x), now.memory.pool
        active = setting.active_set(now.x, pool.gradient)
        value = now.value + self.s @ (active.gradient + self.y / 2)
        spread = xp.hypot(pool.value_spread, found.weight * norm(found.centred() @ self.s))
        pool = pool._replace(gradient=pool.gradient + self.y, value_spread=spread)
        after = changed(now._replace(x=active.project(now.x + self.s), value=value), pool=pool)
        return select(self.helps, after, now)


def measured(
    model: LocalModel, M_inverse: Linear, secants: Secants, allowed: jax.Array, budget: jax.Array
) -> NewtonGap:
    """`M_inverse` is among the unsure entries, and `budget` is for the solve."""
    setting, x, g = model.setting, model.now.x, model.now.memory.pool.gradient
    xp, active = namespace(x), setting.active_set(x, g)
    newton = secants.solved(-active.gradient, active.free, model.inverse(active.free), budget)
    gap, u = newton.energy / 2, xp.nan_to_num(newton.u)

    sample = secants.widened(WIDE * secants.chunks).sample
    point = active.project(x + u)
    here, there = swept(setting, sample, x, point)
    y = there.gradient - here.gradient + 0 * there.value
    end = setting.active_set(point, g + y).gradient
    left = gap * (end @ M_inverse(end)) / (active.gradient @ M_inverse(active.gradient))
    frees_an_entry = ((end != 0) & ~model.unsure).any()
    helps = (left < gap) & (gap <= 4 * allowed) & ~frees_an_entry

    # If the loss still falls where the model has it rising by the tolerance, the model is wrong.
    reach = xp.clip(xp.nan_to_num((allowed / gap) ** 0.5), 2, _FARTHEST)
    far = active.project(x + reach * u)
    (beyond,) = swept(setting, sample, far)
    slope = setting.active_set(far, g + beyond.gradient - here.gradient).gradient @ (far - x)
    falling = (slope < 0) & (far != point).any() & (gap * reach > _NOTICEABLE * allowed)

    gap = xp.where(falling, xp.maximum(gap, allowed), xp.where(helps, left, gap))
    return NewtonGap(gap, newton.u, point - x, y, helps, newton.cost + SWEEPS * secants.chunks)
