"""One sweep that gives the value, the gradient, and a sketch of the gradients' covariance.

The examples of a shuffled sample are summed into a fixed number of buckets. The centred buckets R
satisfy E[RᵀR] = C, the covariance of one example's gradient. Unlike a subsample of that many
gradients, they see every example, and so every rare feature.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sls_jax._objective.mean_loss import Objective, Sample
from sls_jax._objective.sources import Chunk

_Buckets = tuple[jax.Array, ...]


class Sketch(NamedTuple):
    examples: jax.Array
    value: jax.Array
    gradient: jax.Array
    sizes: jax.Array  # of the buckets, of which the first `filled` are in use
    sums: jax.Array
    filled: jax.Array

    def rows(self, unit: jax.Array) -> jax.Array:
        """R / unit."""
        degrees = self.examples * jnp.maximum(self.filled - 1, 1) / self.filled
        return (self.sums - self.sizes[:, None] * self.gradient[None]) / (unit * jnp.sqrt(degrees))


def sweep(objective: Objective, x: jax.Array, sample: Sample, buckets: int) -> Sketch:
    """`buckets` must be a multiple of the groups in a chunk."""
    groups = objective.chunking.groups
    slots = buckets // groups

    def add(so_far: _Buckets, index: jax.Array, chunk: Chunk) -> _Buckets:
        slot = (index - sample.start).astype(jnp.uint32) % slots
        sizes, values, gradients = objective.group_sums(x, chunk)
        return jax.tree.map(
            lambda total, more: lax.dynamic_update_index_in_dim(total, total[slot] + more, slot, 0),
            so_far,
            (jnp.stack([sizes, values], 1), gradients),
        )

    empty = tuple(jnp.zeros((slots, groups, width), x.dtype) for width in (2, len(x)))
    scalars, sums = objective.total(objective.sweep(add, empty, sample))
    scalars, sums = scalars.reshape(buckets, 2), sums.reshape(buckets, -1)
    examples, total = scalars.sum(0)
    filled = groups * jnp.minimum(slots, sample.stop - sample.start)
    gradient = jnp.ones(buckets, x.dtype) @ sums / examples
    return Sketch(examples, total / examples, gradient, scalars[:, 0], sums, filled)
