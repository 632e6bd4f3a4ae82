"""What the default method keeps between moves, and which examples its next sweep reads."""

import math
from typing import NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import namespace
from sls_jax._curvature.quasi_newton import Curvature
from sls_jax._objective.mean_loss import Objective, Sample
from sls_jax.methods._auto import probes
from sls_jax.methods._auto.certificate import Certificate, Tally
from sls_jax.methods._auto.trial import LEAST_EXAMPLES

_GROWTH = 4  # which halves the sampling error
_SURVEY_BUDGET = 3  # passes. With fewer, the survey and the last growth would leave none to use


class Origin(NamedTuple):
    """The start. A sample can mislead, so the run returns to it if more examples prefer it."""

    x: jax.Array
    value: jax.Array
    exact: jax.Array  # whether that is the loss on the whole set


class Memory(NamedTuple):
    chunks: jax.Array  # in the sample in hand
    examples: jax.Array  # in it, which empty slots make fewer
    wanted: jax.Array  # chunks in the sample for the next trial
    gradient: jax.Array
    direction: jax.Array
    origin: Origin
    curvature: Curvature
    tally: Tally
    certificate: Certificate

    @classmethod
    def start(cls, x: jax.Array, wanted: jax.Array, curvature: Curvature) -> "Memory":
        xp = namespace(x)
        zero, zeros = xp.zeros((), x.dtype), xp.zeros_like(x)
        origin = Origin(x, zero + np.nan, xp.bool_(False))
        progress = Tally.start(x), Certificate.none(x)
        return cls(xp.int32(0), zero, wanted, zeros, zeros, origin, curvature, *progress)

    def within_budget(self, objective: Objective, room: jax.Array) -> "Memory":
        """Grow to the whole set while the budget allows, to compare the end with the start."""
        xp, unseen = namespace(room), objective.size - objective.examples(self.chunks)
        # A trial and its test evaluate twice the sample at most.
        last_chance = (room - 2 * objective.examples(self.wanted + 1) < unseen) & (room >= unseen)
        wanted = xp.where(self.origin.exact & last_chance, objective.max_chunks, self.wanted)
        return self._replace(wanted=wanted)


class Purpose(NamedTuple):
    """That of a sweep. Exactly one is true."""

    surveying: jax.Array
    growing: jax.Array
    probing: jax.Array
    trying: jax.Array

    @classmethod
    def of(cls, objective: Objective, memory: Memory, room: jax.Array) -> "Purpose":
        partial = (memory.chunks > 0) | (memory.wanted < objective.max_chunks)
        affordable = objective.finite & (room // _SURVEY_BUDGET >= objective.size)
        surveying = ~memory.origin.exact & partial & affordable
        growing = ~surveying & (memory.wanted > memory.chunks)
        probing = ~surveying & ~growing & memory.certificate.probing
        return cls(surveying, growing, probing, ~(surveying | growing | probing))

    def sample(self, objective: Objective, memory: Memory) -> Sample:
        xp = namespace(memory.chunks)
        # One chunk shows whether a penalty, or any example, feels the step aside.
        glance = self.probing & (memory.certificate.kind == probes.ASIDE)
        stop = xp.where(self.surveying, objective.max_chunks, xp.where(glance, 1, memory.wanted))
        return Sample(xp.where(self.growing, memory.chunks, 0), stop)


def next_size(objective: Objective, chunks: jax.Array) -> jax.Array:
    """Sizes count down from the largest, so that none falls just short of it."""
    xp, most = namespace(chunks), objective.max_chunks
    least = max(1, LEAST_EXAMPLES / (objective.shards * objective.chunking.rows))
    levels = range(max(0, int(math.log(most / least, _GROWTH) + 0.2)) + 1)
    sizes = xp.array([round(most / _GROWTH**level) for level in levels], np.int32)
    return xp.min(xp.where(sizes > chunks, sizes, most))
