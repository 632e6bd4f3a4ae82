"""A set so large that the budget cannot go over it a few times is read as a stream.

The usual moves take over if the rows run out, a window overflows, or the budget is raised.
"""

import jax

from sls_jax._core.backend import cond, select
from sls_jax._fit import stream
from sls_jax._fit.moves import Iterate, Move
from sls_jax.methods._auto import move as finite
from sls_jax.methods._auto.sampling import SURVEY_BUDGET, next_size
from sls_jax.methods._auto.setting import Setting


def move(
    setting: Setting, now: Iterate, room: jax.Array, options: stream.Options
) -> tuple[Iterate, Move]:
    objective, memory, drawing = setting.objective, now.memory, now.memory.drawing
    unread = memory.sampling.estimate.examples == 0
    streaming = unread & (room // SURVEY_BUDGET < objective.size)
    streaming &= ~stream.exhausted(objective, drawing)

    def as_stream() -> tuple[Iterate, Move]:
        after, made = stream.move(
            objective, now._replace(memory=drawing), room, setting.tol, options
        )
        return after._replace(memory=memory._replace(drawing=after.memory)), made

    size = next_size(objective, setting.chunks_for(drawing.pool.draws) - 1)
    handed = memory._replace(
        sampling=memory.sampling._replace(wanted=size), decrease=drawing.decrease
    )
    handed = now._replace(memory=select(unread & (drawing.drawn > 0), handed, memory))
    return cond(streaming, as_stream, lambda: finite.move(setting, handed, room))
