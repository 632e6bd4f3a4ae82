"""The value and the pool after new draws: at the same point, or at the end of a step."""

import jax
import numpy as np

from sls_jax._core.backend import namespace
from sls_jax._fit.moves import Iterate
from sls_jax._fit.sketch import Sketch
from sls_jax._fit.stream.memory import Pool


def joined(
    old_value: jax.Array, old: Pool, new_value: jax.Array, new: Pool
) -> tuple[jax.Array, Pool]:
    xp, draws = namespace(new_value), old.draws + new.draws
    share = new.draws / draws

    def mixed(before: jax.Array, after: jax.Array) -> jax.Array:
        return xp.hypot((1 - share) ** 0.5 * before, share**0.5 * after)

    return old_value + share * (new_value - old_value), Pool(
        draws=draws,
        gradient=old.gradient + share * (new.gradient - old.gradient),
        spread=mixed(old.spread, new.spread),
        value_spread=mixed(old.value_spread, new.value_spread),
    )


def carried(
    now: Iterate, here: Sketch, spread: jax.Array, there: Sketch, older: jax.Array
) -> tuple[jax.Array, Pool]:
    """From one window at both ends of a step. `spread` is that of its gradients `here`.

    The window's error at the start is known from the pool, whose share of the draws is `older`.
    As a control variate, it corrects the end as far as a draw's noise is the same at both: by the
    slope β of a regression, which explains a share R² of the noise.

    All entries share one β. Their own would tilt a direction that no draw feels, and the run would
    slide along it without end.
    """
    xp, pool, end = namespace(now.x), now.memory.pool, Pool.of(there)
    unit = xp.hypot(spread, end.spread)
    unit = xp.where(unit > 0, unit, 1)[None]
    a, b = (here.centred() / unit).ravel(), (there.centred() / unit).ravel()
    aa, ab, bb = a @ a, a @ b, b @ b
    beta = xp.fmin(xp.fmax(ab / aa, 0), 1)
    R2 = xp.fmin(xp.fmax(beta * (2 * ab - beta * aa) / bb, 0), 1)
    return there.value + beta * older * (now.value - here.value), end._replace(
        draws=here.examples / xp.maximum(1 - R2 * older, np.finfo(older.dtype).eps),
        gradient=there.gradient + beta * older * (pool.gradient - here.gradient),
    )
