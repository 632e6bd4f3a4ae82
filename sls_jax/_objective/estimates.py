"""Means and variances of values and gradients over a sample."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sls_jax._core import trees
from sls_jax._objective.chunks import MAX_SAMPLE
from sls_jax._objective.mean_loss import Objective, Sample
from sls_jax._objective.sources import Chunk

_CONVINCING = 2**20  # examples after which a demand beyond the limit is no longer put down to noise


class Moments(NamedTuple):
    """The running mean and spread of a vector, over examples that are seen in groups."""

    examples: jax.Array
    groups: jax.Array
    mean: jax.Array
    spread: jax.Array  # Σ over groups of size × (group's mean − mean)²

    @classmethod
    def empty(cls, width: int, dtype: jnp.dtype) -> "Moments":
        return cls(*(jnp.zeros(shape, dtype) for shape in ((), (), width, width)))

    @classmethod
    def of_groups(cls, sizes: jax.Array, sums: jax.Array) -> "Moments":
        mean = sums.sum(0) / jnp.maximum(sizes.sum(), 1)
        sizes = sizes[:, None]
        spread = jnp.sum((sums - sizes * mean[None]) ** 2 / jnp.maximum(sizes, 1), 0)
        return cls(sizes.sum(), jnp.sum(sizes > 0, dtype=sums.dtype), mean, spread)

    @property
    def variance(self) -> jax.Array:
        """Of one example, unbiased. A single group says nothing about it."""
        return jnp.where(self.groups > 1, self.spread / (self.groups - 1), jnp.inf)

    def merged(self, other: "Moments") -> "Moments":
        examples = self.examples + other.examples
        share, shift = other.examples / jnp.maximum(examples, 1), other.mean - self.mean
        spread = self.spread + other.spread + self.examples * share * shift * shift
        return Moments(examples, self.groups + other.groups, self.mean + share * shift, spread)


def moments(
    objective: Objective, measure: Callable[[Chunk], Moments], width: int, sample: Sample
) -> Moments:
    """Merge what `measure` finds in each chunk of a sample."""
    empty = Moments.empty(width, objective.layout.dtype)
    parts = objective.sweep(lambda seen, _, chunk: seen.merged(measure(chunk)), empty, sample)
    examples, groups = objective.total((parts.examples, parts.groups))
    sizes = parts.examples[:, None]
    mean = objective.total(sizes / jnp.maximum(examples, 1) * parts.mean)
    spread = objective.total(parts.spread + sizes * (parts.mean - mean[None]) ** 2)
    return Moments(examples, groups, mean, spread)


def values(objective: Objective, x: jax.Array, trial: jax.Array, sample: Sample) -> Moments:
    """f(x), f(trial) and their paired difference. Each example costs two evaluations."""
    points = jnp.stack([x, trial])

    def measure(chunk: Chunk) -> Moments:
        batch, present = chunk
        before, after = jax.vmap(objective.unpenalised.losses, (0, None))(points, batch)
        rows = jnp.stack([before, after, after - before], 1)
        return Moments.of_groups(present.astype(x.dtype), jnp.where(present[:, None], rows, 0))

    found = moments(objective, measure, 3, sample)
    before, after = jax.vmap(objective.penalty)(points)
    return found._replace(mean=found.mean + jnp.stack([before, after, after - before]))


def value_and_gradient(objective: Objective, x: jax.Array, sample: Sample) -> Moments:
    """f(x) followed by ∇f(x), in one vector. Each example costs one evaluation."""

    def measure(chunk: Chunk) -> Moments:
        sizes, value_sums, gradient_sums = objective.unpenalised.group_sums(x, chunk)
        return Moments.of_groups(sizes, jnp.column_stack([value_sums, gradient_sums]))

    found = moments(objective, measure, 1 + len(x), sample)
    return found._replace(mean=objective.with_penalty(x, 1, found.mean))


class Enlarged(NamedTuple):
    moments: Moments
    chunks: jax.Array
    cost: jax.Array
    sufficient: jax.Array  # False if the budget ran out first, or if `beyond_limit`
    beyond_limit: jax.Array  # a stream would need a larger sample than one step can count


def enlarge(
    objective: Objective,
    estimate: Callable[[Sample], Moments],
    needed: Callable[[Moments], jax.Array],
    guess: jax.Array,
    key: jax.Array,
    room: jax.Array,
    evaluations: int = 1,
) -> Enlarged:
    """Draw `guess` chunks, then add to them until they hold the `needed` number of examples.

    Each example costs so many `evaluations`, and no more than `room` are made.
    """

    def next_sample(so_far: Enlarged, chunks: jax.Array) -> tuple[Sample, jax.Array]:
        start = jnp.where(objective.is_exact(chunks), 0, so_far.chunks)
        cost = evaluations * (objective.examples(chunks) - objective.examples(start))
        return Sample(start, chunks, key), so_far.cost + cost

    def affordable(carry: tuple[Enlarged, jax.Array]) -> jax.Array:
        hopeless = carry[0].beyond_limit & (carry[0].moments.examples >= _CONVINCING)
        return ~carry[0].sufficient & ~hopeless & (next_sample(*carry)[1] <= room)

    def extend(carry: tuple[Enlarged, jax.Array]) -> tuple[Enlarged, jax.Array]:
        so_far, chunks = carry
        sample, cost = next_sample(so_far, chunks)
        more = estimate(sample)
        found = trees.select(jnp.equal(sample.start, 0), more, so_far.moments.merged(more))
        wanted = objective.chunks_for(size := needed(found))
        beyond = jnp.logical_and(not objective.finite, size > MAX_SAMPLE)
        # More examples cannot mend an estimate that is not finite.
        sufficient = ((wanted <= chunks) & ~beyond) | ~trees.all_finite(found.mean)
        # A small sample can ask for far too much, so look again before trusting it.
        following = jnp.clip(wanted, chunks + chunks // 4 + 1, 16 * chunks)
        return Enlarged(found, chunks, cost, sufficient, beyond), jnp.minimum(
            following, objective.max_chunks
        )

    shapes = jax.eval_shape(lambda: estimate(Sample(0, guess, key)))
    nothing = jax.tree.map(lambda leaf: jnp.zeros(leaf.shape, leaf.dtype), shapes)
    start = Enlarged(nothing, jnp.int32(0), jnp.int32(0), jnp.bool_(False), jnp.bool_(False))
    return lax.while_loop(affordable, extend, (start, guess))[0]
