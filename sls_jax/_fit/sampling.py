"""Which examples the approach reads next, and what it knows from those in hand."""

import math
from typing import NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import namespace, select
from sls_jax._fit.sketch import Sketch
from sls_jax._objective.mean_loss import Objective, Sample

LEAST_EXAMPLES = 256  # fewer do not give a standard error that can be trusted
FULL_PASS_BUDGET = 3  # passes. With fewer, the first and the last would leave none to use
_GROWTH = 4  # which halves the sampling error


class Estimate(NamedTuple):
    """What the sample in hand says at the iterate, besides the loss."""

    examples: jax.Array
    gradient: jax.Array
    value_spread: jax.Array  # the standard deviation of one example's loss

    @classmethod
    def of(cls, found: Sketch) -> "Estimate":
        return cls(found.examples, found.gradient, found.value_spread)


class Origin(NamedTuple):
    """The start. A sample can mislead, so the run returns to it if more examples prefer it."""

    x: jax.Array
    value: jax.Array
    exact: jax.Array  # whether that is the loss on the whole set


class Sampling(NamedTuple):
    chunks: jax.Array  # in the sample in hand
    wanted: jax.Array  # in the sample for the next trial
    origin: Origin
    estimate: Estimate

    @classmethod
    def start(cls, x: jax.Array, wanted: jax.Array) -> "Sampling":
        xp = namespace(x)
        zero = xp.zeros((), x.dtype)
        origin = Origin(x, zero + np.nan, xp.bool_(False))
        return cls(xp.int32(0), wanted, origin, Estimate(zero, xp.zeros_like(x), zero))

    def within_budget(self, objective: Objective, budget: jax.Array) -> "Sampling":
        """Grow to the whole set while the budget allows, to compare the end with the start."""
        xp, unseen = namespace(budget), objective.size - objective.examples(self.chunks)
        # A trial and its test evaluate twice the sample at most.
        last_chance = (budget - 2 * objective.examples(self.wanted + 1) < unseen) & (
            budget >= unseen
        )
        wanted = xp.where(self.origin.exact & last_chance, objective.max_chunks, self.wanted)
        return self._replace(wanted=wanted)

    def wants_full_pass(self, objective: Objective, budget: jax.Array) -> jax.Array:
        """One pass at the start gives the loss there, and each parameter's scale."""
        unread = self.estimate.examples == 0
        partial = (self.chunks > 0) | (unread & (self.wanted < objective.max_chunks))
        return ~self.origin.exact & partial & (budget // FULL_PASS_BUDGET >= objective.size)

    def next_sample(self, objective: Objective, full_pass: jax.Array) -> Sample:
        """The whole set, the examples by which the sample grows, or the sample in hand."""
        xp = namespace(self.chunks)
        start = xp.where(~full_pass & (self.wanted > self.chunks), self.chunks, 0)
        return Sample(start, xp.where(full_pass, objective.max_chunks, self.wanted))

    def grown(self, value: jax.Array, found: Sketch) -> tuple[jax.Array, Estimate]:
        """The value and the estimate of the whole sample, once it has grown by `found`."""
        old, new = self.estimate, Estimate.of(found)
        examples = old.examples + new.examples
        share = new.examples / examples
        value = value + share * (found.value - value)
        gradient = old.gradient + share * (new.gradient - old.gradient)
        both = value, Estimate(examples, gradient, new.value_spread)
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
