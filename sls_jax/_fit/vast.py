"""A set so large that the budget cannot go over it a few times is read as a stream.

The usual moves take over if the rows run out, a window overflows, or the budget is raised.
"""

from typing import NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import cond, select
from sls_jax._fit import approach, stream, table
from sls_jax._fit.finish import Finish
from sls_jax._fit.moves import Iterate, Move
from sls_jax._fit.sampling import FULL_PASS_BUDGET, next_size
from sls_jax._objective.mean_loss import Objective


class Memory(NamedTuple):
    table: table.Memory
    stream: stream.Memory

    @property
    def finish(self) -> Finish:
        return self.table.finish


def move(
    objective: Objective,
    now: Iterate,
    budget: jax.Array,
    tol: jax.Array,
    table_options: approach.Options,
    stream_options: stream.Options,
) -> tuple[Iterate, Move]:
    memory, drawing = now.memory, now.memory.stream
    sampling = memory.table.approach.sampling
    unread = sampling.estimate.examples == 0

    def as_stream() -> tuple[Iterate, Move]:
        after, made = stream.move(
            objective, now._replace(memory=drawing), budget, tol, stream_options
        )
        return after._replace(memory=memory._replace(stream=after.memory)), made

    def as_table() -> tuple[Iterate, Move]:
        chunks = (drawing.pool.draws // objective.examples(1)).astype(np.int32)
        wanted = next_size(objective, chunks - 1)
        handed = memory.table.approach._replace(
            sampling=sampling._replace(wanted=wanted), decrease=drawing.decrease
        )
        handed = select(unread & (drawing.drawn > 0), handed, memory.table.approach)
        before = now._replace(memory=memory.table._replace(approach=handed))
        after, made = table.move(objective, before, budget, tol, table_options)
        return after._replace(memory=memory._replace(table=after.memory)), made

    streaming = unread & (budget // FULL_PASS_BUDGET < objective.size)
    return cond(streaming & ~stream.exhausted(objective, drawing), as_stream, as_table)
