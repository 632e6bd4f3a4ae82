"""A set so large that the budget cannot go over it a few times is read as a stream.

The usual moves take over if the rows run out, a window overflows, or the budget is raised.
"""

import jax

from sls_jax._core.backend import cond, namespace, select
from sls_jax._fit.moves import Iterate, Move
from sls_jax.methods._auto import move as finite
from sls_jax.methods._auto.pool import changed
from sls_jax.methods._auto.sampling import SURVEY_BUDGET, next_size
from sls_jax.methods._auto.setting import Setting
from sls_jax.methods._auto.stream import on_window


def move(setting: Setting, now: Iterate, room: jax.Array) -> tuple[Iterate, Move]:
    objective, xp = setting.objective, namespace(now.x)
    (drawn, wanted, _, pool), active = now.memory.sampling, now.memory.drawing.active
    wanted, affordable = xp.where(active, wanted, 1), room // (2 * objective.examples(1))
    window = xp.minimum(xp.minimum(wanted, affordable), objective.max_chunks - 1 - drawn)
    streaming = (active | (pool.examples == 0)) & (room // SURVEY_BUDGET < objective.size)
    streaming &= (drawn < objective.max_chunks - 1) & (now.search.num_skipped == 0)

    def as_stream() -> tuple[Iterate, Move]:
        begun, over = changed(now, wanted=wanted, active=streaming), (now, Move.over_budget(now))
        return cond(window > 0, lambda: on_window(setting, begun, window), lambda: over)

    size = next_size(objective, setting.chunks_for(pool.examples) - 1)
    handed = select(active, changed(now, chunks=0 * drawn, wanted=size, active=streaming), now)
    return cond(streaming, as_stream, lambda: finite.move(setting, handed, room))
