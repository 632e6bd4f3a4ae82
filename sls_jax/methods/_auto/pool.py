"""What the default method keeps of a stream: the gradient of all draws so far, at the iterate.

That is the pool. It lives in `Sampling.estimate`. On a stream `Sampling.chunks` counts the chunks
that were drawn, and `Sampling.wanted` those of the next window.
"""

from typing import NamedTuple

import jax
import numpy as np

from sls_jax._core import transition
from sls_jax._core.backend import namespace
from sls_jax._fit.moves import Iterate
from sls_jax._fit.sketch import Sketch
from sls_jax.methods._auto.sampling import Estimate
from sls_jax.methods._auto.trial import RULE

_OWN = 2  # times the share of its own noise that an entry keeps: the most it takes from the pool


class Drawing(NamedTuple):
    error: jax.Array  # how far one draw's optimum lies above the true one, by the cheap model
    measured: jax.Array  # and by the latest check
    ready: jax.Array  # whether the cheap model sees the tolerance met
    least: jax.Array  # draws that the pool needs for the next check
    held: jax.Array  # whether the next trial has the same draws, because one dwarfs the rest
    active: jax.Array  # whether a finite set is being read as a stream

    @classmethod
    def start(cls, x: jax.Array) -> "Drawing":
        xp = namespace(x)
        zero, no = xp.zeros((), x.dtype), xp.bool_(False)
        return cls(zero, zero, no, zero, no, no)


def carried(
    now: Iterate, here: Sketch, there: Sketch, older: jax.Array
) -> tuple[jax.Array, Estimate]:
    """The value and the pool at the end of a step, from one window of draws at both ends.

    The window's error at the start is known from the pool, whose share of the draws is `older`.
    As a control variate, it corrects the end as far as a draw's noise is the same at both.
    """
    xp, pool = namespace(now.x), now.memory.sampling.estimate
    unit = xp.hypot(here.spread(), there.spread())
    before, after = (end.centred() / xp.where(unit > 0, unit, 1)[None] for end in (here, there))
    both, first = xp.sum(before * after, 0), xp.sum(before**2, 0)
    slope = xp.clip(xp.nan_to_num(both.sum() / first.sum()), 0, 1)
    explained = xp.clip(slope * xp.nan_to_num(both.sum() / xp.sum(after**2)), 0, 1)
    slopes = xp.fmin(slope, _OWN * xp.maximum(both / first, 0))
    return there.value + slope * older * (now.value - here.value), Estimate.of(there)._replace(
        examples=here.examples / xp.maximum(1 - explained * older, np.finfo(older.dtype).eps),
        gradient=there.gradient + slopes * older * (pool.gradient - here.gradient),
    )


def skipped(now: Iterate) -> Iterate:
    """Draws that overflow say nothing. Fewer at a time may all be finite, and lead away."""
    no = namespace(now.x).bool_(False)
    search = transition.advance(RULE, now.search, 0 * now.search.alpha, no, no)
    halved = (now.memory.sampling.wanted + 1) // 2
    return changed(now._replace(search=search), wanted=halved, held=no)


def changed(now: Iterate, **fields: object) -> Iterate:
    """With new values for fields of the memory, of its `Sampling` or of its `Drawing`."""

    def updated(record: NamedTuple) -> NamedTuple:
        return record._replace(**{name: fields[name] for name in fields.keys() & record._fields})

    sampling, drawing = updated(now.memory.sampling), updated(now.memory.drawing)
    return now._replace(memory=updated(now.memory._replace(sampling=sampling, drawing=drawing)))
