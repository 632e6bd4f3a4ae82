"""Which examples the default method reads next, and what it knows from those in hand."""

import math
from typing import NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import cond, namespace, select
from sls_jax._core.transition import round_off
from sls_jax._fit.moves import Iterate
from sls_jax._fit.sketch import Sketch
from sls_jax._objective.mean_loss import Objective, Sample
from sls_jax.methods._auto.direction import Course

LEAST_EXAMPLES = 256  # fewer do not give a standard error that can be trusted
_GROWTH = 4  # which halves the sampling error
SURVEY_BUDGET = 3  # passes. With fewer, the survey and the last growth would leave none to use


class Estimate(NamedTuple):
    """What the sample in hand says at a point, besides the loss."""

    examples: jax.Array
    gradient: jax.Array
    spread: jax.Array  # the standard deviation of one example's gradient
    value_spread: jax.Array  # and of its loss

    @classmethod
    def of(cls, found: Sketch) -> "Estimate":
        return cls(found.examples, found.gradient, found.spread(), found.value_spread)

    @property
    def noiseless(self) -> jax.Array:
        return (self.spread <= round_off(self.gradient)).all()


class Origin(NamedTuple):
    """The start. A sample can mislead, so the run returns to it if more examples prefer it."""

    x: jax.Array
    value: jax.Array
    exact: jax.Array  # whether that is the loss on the whole set


class Sampling(NamedTuple):
    chunks: jax.Array  # in the sample in hand
    wanted: jax.Array  # in the sample for the next trial
    origin: Origin
    estimate: Estimate  # at the iterate

    @classmethod
    def start(cls, x: jax.Array, wanted: jax.Array) -> "Sampling":
        xp = namespace(x)
        zero, zeros = xp.zeros((), x.dtype), xp.zeros_like(x)
        origin = Origin(x, zero + np.nan, xp.bool_(False))
        return cls(xp.int32(0), wanted, origin, Estimate(zero, zeros, zeros, zero))

    def within_budget(self, objective: Objective, room: jax.Array) -> "Sampling":
        """Grow to the whole set while the budget allows, to compare the end with the start."""
        xp, unseen = namespace(room), objective.size - objective.examples(self.chunks)
        # A trial and its test evaluate twice the sample at most.
        last_chance = (room - 2 * objective.examples(self.wanted + 1) < unseen) & (room >= unseen)
        wanted = xp.where(self.origin.exact & last_chance, objective.max_chunks, self.wanted)
        return self._replace(wanted=wanted)

    def wants_survey(self, objective: Objective, room: jax.Array) -> jax.Array:
        """One pass at the start gives the loss there, and each parameter's unit."""
        unread = self.estimate.examples == 0
        partial = (self.chunks > 0) | (unread & (self.wanted < objective.max_chunks))
        return ~self.origin.exact & partial & (room // SURVEY_BUDGET >= objective.size)

    def next_sample(self, objective: Objective, surveying: jax.Array) -> Sample:
        """The whole set, the examples by which the sample grows, or the sample in hand."""
        xp = namespace(self.chunks)
        start = xp.where(~surveying & (self.wanted > self.chunks), self.chunks, 0)
        return Sample(start, xp.where(surveying, objective.max_chunks, self.wanted))

    def pooled(self, value: jax.Array, found: Sketch) -> tuple[jax.Array, Estimate]:
        """The value and the estimate of the whole sample, once it has grown by `found`."""
        old, new = self.estimate, Estimate.of(found)
        examples = old.examples + new.examples
        share = new.examples / examples
        gradient = old.gradient + share * (new.gradient - old.gradient)
        both = (
            value + share * (found.value - value),
            new._replace(examples=examples, gradient=gradient),
        )
        return select(self.chunks > 0, both, (found.value, new))

    def noise(self, objective: Objective) -> jax.Array:
        """The variance of the sample's mean, as a share of one example's."""
        share = 1 / self.estimate.examples - 1 / objective.size
        return namespace(share).where(objective.is_exact(self.wanted), 0, share)


def next_size(objective: Objective, chunks: jax.Array) -> jax.Array:
    """Sizes count down from the largest, so that none falls just short of it."""
    xp, most = namespace(chunks), objective.max_chunks
    least = max(1, LEAST_EXAMPLES / (objective.shards * objective.chunking.rows))
    levels = range(max(0, int(math.log(most / least, _GROWTH) + 0.2)) + 1)
    sizes = xp.array([round(most / _GROWTH**level) for level in levels], np.int32)
    return xp.min(xp.where(sizes > chunks, sizes, most))


def sampled(
    objective: Objective, now: Iterate, point: jax.Array, found: Sketch, surveying: jax.Array
) -> Iterate:
    """Take in a survey, or the examples by which the sample grows."""
    xp, (x, value, search, memory), sampling = namespace(now.x), now, now.memory.sampling
    origin, whole = sampling.origin, surveying | objective.is_exact(sampling.wanted)
    pooled = sampling.pooled(value, found)
    seen, at_origin = select(surveying, found.value, pooled[0]), (point == origin.x).all()
    origin = select(at_origin & (whole | ~origin.exact), Origin(origin.x, seen, whole), origin)
    # A run that began with too small a budget surveys its start once it is given more.
    belated = surveying & (sampling.chunks > 0)
    x = select(belated, x, point)
    value, estimate = select(belated, (value, sampling.estimate), pooled)
    # Rejections before say nothing about the length of a direction from other examples.
    search = search._replace(alpha=xp.where(sampling.chunks > 0, 1, search.alpha))
    chunks = select(surveying, sampling.chunks, sampling.wanted)
    memory = memory._replace(sampling=Sampling(chunks, sampling.wanted, origin, estimate))
    after = Iterate(x, value, search, memory)
    lost = ~at_origin & (~xp.isfinite(value) | (origin.exact & (value > origin.value)))
    return cond(lost, lambda: anew(after, origin.x, origin.value), lambda: after)


def anew(now: Iterate, x: jax.Array, value: jax.Array) -> Iterate:
    """Go on from another point. What was learned on the way to this one would mislead."""
    sampling, course = now.memory.sampling, now.memory.course
    memory = now.memory._replace(
        sampling=sampling._replace(chunks=0 * sampling.chunks),
        course=Course.start(x, course.curvature.forgetting(), course.verdict),
        decrease=namespace(x).fmax(sampling.origin.value - value, 0),
    )
    return Iterate(x, value, now.search, memory)
