"""The chunks of the next trial. They follow the accuracy that δ asks of its test."""

import jax

from sls_jax._core import transition
from sls_jax._core.backend import cond, namespace
from sls_jax._fit.approach import RULE
from sls_jax._fit.moves import Iterate
from sls_jax._fit.sketch import Sketch
from sls_jax._fit.stream.memory import MARGIN, Setting
from sls_jax._fit.stream.windows import BLOCK, standard_error
from sls_jax._objective.constraints import ActiveSet

_KEPT = 0.25  # the share of the pool's slope that a window must confirm, or it grows
_AMPLE = 8  # standard errors of a fall. The window then need not grow, and at twice that it halves
_FILLING = 4  # windows, at least, to fill the pool that the tolerance needs
_LONG = 64  # windows, at least, in all the draws so far, once a run has outlasted that


def after_step(
    setting: Setting, now: Iterate, active: ActiveSet, s: jax.Array, here: Sketch, pooled: jax.Array
) -> jax.Array:
    """The step s from `now` was accepted, and leaves so many draws `pooled`."""
    xp, search, memory = namespace(now.x), now.search, now.memory
    fall, error = -s @ active.gradient, standard_error(here, here.centred() @ s)
    delta_squared = transition.delta_squared_for(RULE, search, memory.direction @ active.gradient)
    # Rejections can leave δ² far below a fall that the window shows clearly.
    rough = error > xp.maximum(setting.options.accuracy * delta_squared, fall / _AMPLE)
    unconfirmed = s @ (here.gradient - memory.pool.gradient) > (1 - _KEPT) * fall
    narrower = xp.where(2 * error < fall / _AMPLE, (memory.window + 1) // 2, memory.window)
    return cond(rough | unconfirmed, lambda: _wider(setting, now, pooled), lambda: narrower)


def _wider(setting: Setting, now: Iterate, pooled: jax.Array) -> jax.Array:
    """A bent valley needs many trials, and growth at each would starve it of them."""
    xp, memory = namespace(now.x), now.memory
    needed = xp.fmax(MARGIN * memory.noise / setting.allowed(now) / 2, memory.least)
    most = xp.maximum(setting.chunks_for(needed / _FILLING), memory.drawn // _LONG)
    most = xp.minimum(most, setting.chunks_for(2 * pooled))
    most = xp.minimum(most, setting.objective.max_chunks // 4)
    wider = xp.minimum(memory.window + memory.window // 2 + 1, most)
    whole_blocks = wider - wider % BLOCK
    return xp.maximum(xp.where(wider > 4 * BLOCK, whole_blocks, wider), memory.window)
