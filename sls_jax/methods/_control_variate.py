"""Estimates from a sample, corrected by that sample's error at an anchor where f and ∇f are known.

The correction has a mean of zero, so the estimates stay unbiased. At a distance r from the anchor,
a gradient's variance is of order r² and a value's of order r⁴.
"""

import jax
import jax.numpy as jnp
from jax import lax

from sls_jax._objective import estimates
from sls_jax._objective.estimates import Moments
from sls_jax._objective.mean_loss import Objective, Sample
from sls_jax._objective.sources import Chunk
from sls_jax.methods._frames import Buckets, Point, Whitened


def value_and_gradient(
    objective: Objective, frame: Whitened, anchor: Point, x: jax.Array, sample: Sample
) -> Buckets:
    """Each example costs two evaluations."""
    sizes, sums = lax.map(lambda x: frame.estimate(objective, x, sample), jnp.stack([x, anchor.x]))
    known = sizes[0][:, None] * jnp.append(anchor.value, anchor.gradient)[None]
    return Buckets(sizes[0], sums[0] - sums[1] + known)


def values(
    objective: Objective, anchor: Point, x: jax.Array, trial: jax.Array, sample: Sample
) -> Moments:
    """As `estimates.values`. Each example costs three evaluations, or two if x is the anchor."""

    def measure(chunk: Chunk) -> Moments:
        batch, present = chunk
        sizes, at_anchor, gradients = objective.group_sums(anchor.x, chunk)

        def rise(point: jax.Array) -> jax.Array:
            """Each group's estimate of f(point) − f(anchor), times its size."""
            losses = jnp.where(present, objective.losses(point, batch), 0)
            step = point - anchor.x
            beyond_tangent = losses.reshape(len(sizes), -1).sum(1) - at_anchor - gradients @ step
            return beyond_tangent + sizes * (anchor.gradient @ step)

        after = rise(trial)
        before = lax.cond(anchor.is_at(x), lambda: 0 * at_anchor, lambda: rise(x))
        return Moments.of_groups(sizes, jnp.stack([before, after, after - before], 1))

    found = estimates.moments(objective, measure, 3, sample)
    return found._replace(mean=found.mean.at[:2].add(anchor.value))
