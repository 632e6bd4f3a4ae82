"""The test of a trial on examples that did not choose it, as accurate as δ demands.

It is the estimate of f(x + αd) − f(x) in Paquette and Scheinberg (arXiv:1807.07994), with both
values taken on the same examples, and with its variance measured as it goes.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sls_jax._core.backend import namespace
from sls_jax._fit.sampling import LEAST_EXAMPLES
from sls_jax._objective.chunks import scramble
from sls_jax._objective.mean_loss import Objective
from sls_jax._objective.sources import Chunk

KEPT = 0.25  # the share of a decrease that fresh examples must confirm, or the sample grows


class Test(NamedTuple):
    change: jax.Array  # of the loss
    outgrown: jax.Array  # whether the sample in hand no longer speaks for the rest
    chunks: jax.Array  # of fresh examples, each of which was evaluated twice


def on_fresh_examples(
    objective: Objective,
    ends: jax.Array,
    change: jax.Array,
    slack: jax.Array,
    error: jax.Array,
    chunks: jax.Array,
    trials: jax.Array,
    budget: jax.Array,
) -> Test:
    """Test a step between two `ends`, to a standard `error`. The first `chunks` saw a `change`."""
    xp, rest = namespace(ends), objective.max_chunks - chunks
    most = xp.minimum(-(-chunks // 2), rest)  # so the test costs no more than the trial
    shuffle = scramble(trials.astype(np.uint32), objective.source.seed) >> 1
    first = chunks + shuffle.astype(np.int32) % (rest - most + 1)
    most = xp.minimum(most, budget // (2 * objective.examples(1)))
    least = xp.minimum(most, -(-LEAST_EXAMPLES // objective.examples(1)))
    limits = xp.array([first, first + least, first + most], np.int32)

    penalty = 0 * change
    if objective.constraints is not None:
        penalty = objective.constraints.penalty(ends[1]) - objective.constraints.penalty(ends[0])
    agreed = KEPT * change + slack
    # δ² can lag far above the decrease, and noise alone must not make the sample grow.
    errors = error + slack, xp.minimum(error, -change / 2) + slack
    numbers = xp.array([-change, agreed - penalty, *errors], ends.dtype)
    fresh, precise, stop = objective.call(paired_change, ends, limits, numbers)
    fresh = fresh + penalty
    return Test(fresh, ~((fresh <= agreed) & precise), stop - first)


def paired_change(
    objective: Objective, points: jax.Array, limits: jax.Array, numbers: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Estimate f(points[1]) − f(points[0]) chunk by chunk, until the standard error is small.

    `limits` are the first chunk, and the earliest and latest end. `numbers` are a unit near the
    change, which keeps squares in range, a threshold, and the errors allowed below and above it.
    Returns the estimate, whether it became that accurate, and where it stopped.
    """
    unit, threshold, below, above = numbers
    penalty = jnp.diff(jax.vmap(objective.penalty)(points))[0]

    def measure(chunk: Chunk) -> jax.Array:
        batch, present = chunk
        before, after = jax.vmap(objective.unpenalised.losses, (0, None))(points, batch)
        change = jnp.where(present, (after - before) / unit, 0)
        return jnp.stack([present.astype(unit.dtype), change, change**2]) @ jnp.ones_like(change)

    def rough(sums: jax.Array) -> jax.Array:
        count, mean = sums[0], sums[1] / sums[0]
        error = jnp.where(unit * mean + penalty <= threshold, below, above)
        return sums[2] / count - mean**2 > (count - 1) * (error / unit) ** 2

    def unfinished(carry: tuple[jax.Array, jax.Array]) -> jax.Array:
        index, sums = carry
        return (index < limits[2]) & ((index < limits[1]) | rough(sums))

    def extend(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        index, sums = carry
        return index + 1, sums + objective.total(objective.on_chunk(measure, index))

    stop, sums = lax.while_loop(unfinished, extend, (limits[0], jnp.zeros(3, unit.dtype)))
    return unit * sums[1] / sums[0] + penalty, ~rough(sums), stop
