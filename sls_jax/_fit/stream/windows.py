"""The loss on a range of draws. Two points share the draws, and one compiled call."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sls_jax._core.backend import head, namespace, norm
from sls_jax._fit.sketch import Sketch
from sls_jax._fit.stream.memory import Setting
from sls_jax._objective.mean_loss import Objective, Sample
from sls_jax._objective.sources import Chunk

BLOCK = 8  # chunks of a stream that are drawn and evaluated together


def swept(setting: Setting, sample: Sample, *points: jax.Array) -> list[Sketch]:
    """At one point or two. A value has the L1 penalty, and is NaN if its gradient is not finite."""
    xp, constraints = namespace(*points), setting.objective.constraints
    sizes, values, gradients = bucket_sums(setting, sample, *points)
    draws, filled = sizes.sum(), (sizes > 0).sum(dtype=np.int32)

    def sketch(x: jax.Array, values: jax.Array, sums: jax.Array) -> Sketch:
        value, gradient = values.sum() / draws, xp.ones_like(sizes) @ sums / draws
        found = Sketch(draws, value, value, gradient, sizes, sums, filled)
        spread = found.weight * norm(values - sizes * value)
        penalty = 0 if constraints is None else constraints.penalty(x)
        return found._replace(value=value + penalty + (0 * x) @ gradient, value_spread=spread)

    return [sketch(x, values[end], gradients[end]) for end, x in enumerate(points)]


def bucket_sums(
    setting: Setting, sample: Sample, *points: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The draws in each bucket and, for each point, the sums of their values and gradients."""
    xp, objective = namespace(*points), setting.objective
    groups = objective.chunking.groups
    slots = setting.options.shape.rows // groups
    block = min(BLOCK, slots) if _by_draw(objective) else 1
    slots -= slots % block
    limits = xp.array([sample.start, sample.stop, len(points)], np.int32)
    ends = xp.array([points[0], points[-1]])
    found = objective.call(_bucket_sums, ends, limits, slots=slots, block=block)
    filled = groups * xp.minimum(slots, limits[1] - limits[0])
    scalars, gradients = (head(part.swapaxes(0, 1), filled).swapaxes(0, 1) for part in found)
    return scalars[0, :, 0], scalars[..., 1], gradients


def standard_error(found: Sketch, centred: jax.Array) -> jax.Array:
    """Of a mean, from its centred sums over the buckets."""
    return found.weight * norm(centred) / found.examples**0.5


def _bucket_sums(
    objective: Objective, points: jax.Array, limits: jax.Array, slots: int, block: int
) -> tuple[jax.Array, jax.Array]:
    """Whole blocks first, and then the chunks that are left over. Each chunk has a slot."""
    start, stop, ends = limits
    groups, size = objective.chunking.groups, points.shape[1]

    def add(count: int, first: jax.Array, step: jax.Array, sums: Any) -> Any:
        index = first + step * count
        chunks = _read(objective, index + jnp.arange(count, dtype=jnp.int32))

        def at_end(end: jax.Array, sums: Any) -> Any:
            sizes, values, gradients = _group_sums(objective, points[end], chunks)
            corner = 0 * end, end, (index - start) % slots, 0 * end, 0 * end

            def added(total: jax.Array, more: jax.Array) -> jax.Array:
                more = more[:, None]
                more += lax.dynamic_slice(total, corner, more.shape)
                return lax.dynamic_update_slice(total, more, corner)

            return jax.tree.map(added, sums, (jnp.stack([sizes, values], -1), gradients))

        return lax.fori_loop(0 * ends, ends, at_end, sums)

    shards = len(jax.tree.leaves(objective.source.data)[0])
    sums = tuple(jnp.zeros((shards, 2, slots, groups, width), points.dtype) for width in (2, size))
    sums = objective.per_replica(sums)
    for count in sorted({block, 1}, reverse=True):
        left = (stop - start) % block if count < block else stop - start
        sums = lax.fori_loop(
            0 * left, left // count, functools.partial(add, count, stop - left), sums
        )
    scalars, gradients = (part.reshape(2, slots * groups, -1) for part in objective.total(sums))
    if objective.terms.penalty is None:
        return scalars, gradients
    both = jnp.dstack([scalars[..., 1], gradients])
    both = jax.vmap(objective.with_penalty)(points, scalars[..., 0], both)
    return scalars.at[..., 1].set(both[..., 0]), both[..., 1:]


def _group_sums(objective: Objective, x: jax.Array, chunks: Chunk) -> tuple[jax.Array, ...]:
    """As `Objective.group_sums`, with the axes (shard, chunk, group)."""
    if not _by_draw(objective):
        by_chunk = jax.vmap(objective.unpenalised.group_sums, (None, 0))
        return jax.vmap(by_chunk, (None, 1))(x, chunks)

    def loss(x: jax.Array, draw: Any) -> jax.Array:
        with jax.default_matmul_precision(objective.precision):
            params = objective.layout.unflatten(x)
            return objective.terms.of_example(params, draw, objective.args).astype(x.dtype)

    # Under nested vmaps, XLA's matrix products can be ten times slower than under one.
    draws = jax.tree.map(lambda leaf: leaf.reshape(chunks[1].size, *leaf.shape[3:]), chunks[0])
    values, gradients = jax.vmap(jax.value_and_grad(loss), (None, 0))(
        objective.per_replica(x), draws
    )
    found = jnp.ones_like(values), values, gradients
    return tuple(part.reshape(1, len(chunks[1]), -1, *part.shape[1:]) for part in found)


def _by_draw(objective: Objective) -> bool:
    """Whether each draw has a gradient of its own. Only then is a chunk too small to be quick."""
    return not objective.finite and objective.chunking.group_size == 1


def _read(objective: Objective, indices: jax.Array) -> Chunk:
    """With the axes (chunk, shard, row)."""
    read = functools.partial(objective.on_chunk, lambda chunk: chunk)
    if len(indices) == 1:
        return jax.tree.map(lambda leaf: leaf[None], read(indices[0]))
    try:
        return jax.vmap(read)(indices)
    except (NotImplementedError, ValueError):  # the stream has a callback that cannot be batched
        return lax.map(read, indices)
