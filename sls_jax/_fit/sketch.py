"""One sweep that gives the value, the gradient, and a sketch of the gradients' covariance.

The examples of a shuffled sample are summed into a fixed number of buckets. The centred buckets R
satisfy E[RᵀR] = C, the covariance of one example's gradient. Unlike a subsample of that many
gradients, they see every example, and so every rare feature.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sls_jax._core.backend import head, namespace, norm
from sls_jax._objective.mean_loss import Objective, Sample
from sls_jax._objective.sources import Chunk

_NOISE = 10  # variances: about the error of the kurtosis, and so the least square of a unit


class Sketch(NamedTuple):
    examples: jax.Array
    value: jax.Array
    value_spread: jax.Array  # the standard deviation of one example's loss
    gradient: jax.Array
    sizes: jax.Array  # of the buckets, of which the first `filled` are in use
    sums: jax.Array
    filled: jax.Array

    def centred(self) -> jax.Array:
        """The buckets less their share of the gradient. R is these times `weight`."""
        return self.sums - self.sizes[:, None] * self.gradient[None]

    def spread(self) -> jax.Array:
        """The standard deviation of each entry of one example's gradient."""
        return self.weight * norm(self.centred().T)

    def units(self, centred: jax.Array) -> jax.Array:
        """The size of each entry of an example's gradient, in the examples where it is not zero.

        Unlike a standard deviation, this is the same for a rare feature as for a common one. It is
        the root of the fourth moment over the second, which the buckets' kurtosis gives.
        """
        xp, largest = namespace(centred), abs(centred).max(0)
        squares = (centred / xp.where(largest > 0, largest, 1)[None]) ** 2
        second, fourth = squares.sum(0), xp.einsum("ij,ij->j", squares, squares)
        excess = fourth / xp.maximum(second, 1) - 3 * second / self.filled.astype(second.dtype)
        size = largest * xp.sqrt(xp.maximum(excess, 0) + _NOISE * second / self.examples)
        return xp.maximum(size, abs(self.gradient))

    @property
    def weight(self) -> jax.Array:
        xp, filled = namespace(self.examples), self.filled.astype(self.examples.dtype)
        return xp.sqrt(filled / xp.maximum(filled - 1, 1) / self.examples)


def sweep(objective: Objective, x: jax.Array, sample: Sample, buckets: int) -> Sketch:
    """`buckets` must be a multiple of the groups in a chunk."""
    xp, groups = namespace(x), objective.chunking.groups
    limits = xp.array([sample.start, sample.stop], np.int32)
    found = objective.call(_bucket_sums, x, limits, slots=buckets // groups)
    filled = xp.minimum(buckets, groups * xp.minimum(buckets, limits[1] - limits[0]))
    scalars, sums = (head(part.reshape(buckets, -1), filled) for part in found)
    sizes, values = scalars.T
    examples = sizes.sum()
    value, gradient = values.sum() / examples, xp.ones_like(sizes) @ sums / examples
    found = Sketch(examples, value, value, gradient, sizes, sums, filled)
    return found._replace(value_spread=found.weight * norm(values - sizes * value))


def penalised(objective: Objective, x: jax.Array, sample: Sample, buckets: int) -> Sketch:
    """As `sweep`. Its value has the L1 penalty, and is NaN if the gradient is not finite."""
    found = sweep(objective, x, sample, buckets)
    penalty = 0 if objective.constraints is None else objective.constraints.penalty(x)
    return found._replace(value=found.value + penalty + (0 * x) @ found.gradient)


def _bucket_sums(
    objective: Objective, x: jax.Array, limits: jax.Array, slots: int
) -> tuple[jax.Array, ...]:
    def add(so_far: tuple[jax.Array, ...], index: jax.Array, chunk: Chunk) -> tuple[jax.Array, ...]:
        slot = (index - limits[0]).astype(jnp.uint32) % slots
        sizes, values, gradients = objective.unpenalised.group_sums(x, chunk)
        return jax.tree.map(
            lambda total, more: lax.dynamic_update_index_in_dim(total, total[slot] + more, slot, 0),
            so_far,
            (jnp.stack([sizes, values], 1), gradients),
        )

    groups = objective.chunking.groups
    empty = tuple(jnp.zeros((slots, groups, width), x.dtype) for width in (2, len(x)))
    scalars, gradients = objective.total(objective.sweep(add, empty, Sample(limits[0], limits[1])))
    if objective.terms.penalty is None:
        return scalars, gradients
    sums = objective.with_penalty(x, scalars[..., 0], jnp.dstack([scalars[..., 1], gradients]))
    return scalars.at[..., 1].set(sums[..., 0]), sums[..., 1:]
