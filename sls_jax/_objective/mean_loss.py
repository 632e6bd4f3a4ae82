"""The mean loss over a traced number of fixed-size chunks: any sample size, one compilation."""

import dataclasses
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sls_jax._core.backend import namespace
from sls_jax._core.types import PyTree
from sls_jax._objective import programs
from sls_jax._objective.chunks import MAX_SAMPLE, Chunking
from sls_jax._objective.constraints import Constraints
from sls_jax._objective.flatten import Layout
from sls_jax._objective.sources import Chunk, ShuffledCopy, Source, Stream
from sls_jax._objective.terms import Terms

Carry = TypeVar("Carry")


class Sample(NamedTuple):
    """Chunks `start` to `stop` of the shuffled order, or of the independent draws of `key`.

    The same `Sample` always gives the same examples. A keyed one that reaches the end of a finite
    set is that set itself, if it starts at zero.
    """

    start: jax.Array | int
    stop: jax.Array | int
    key: jax.Array | None = None


@dataclasses.dataclass(frozen=True)
class Objective:
    """A loss and its examples, as the methods see them."""

    terms: Terms
    layout: Layout
    source: Source
    args: tuple[Any, ...]
    axis_name: Hashable | None = None
    precision: str = "highest"  # of the matrix products in the loss
    constraints: Constraints | None = None
    work: int = 1  # roughly, the numbers that the loss reads or makes for one chunk
    on_host: bool = False  # whether the method runs on NumPy, outside any trace

    def call(self, function: Callable[..., Carry], *arrays: Any, **static: Hashable) -> Carry:
        """`function(self, *arrays, **static)`. From the host, it is a compiled program."""
        if not self.on_host:
            return function(self, *arrays, **static)
        if (program := self._programs.get(name := (function, *static.items()))) is None:
            key = function, self.terms, self.layout, self.precision, name[1:]
            stream = getattr(self.source, "sample", None)
            program = self._programs[name] = programs.compiled(_apply, key, stream)
        return jax.tree.map(np.asarray, program(self._shared_source, self.args, *arrays))

    @functools.cached_property
    def _programs(self) -> dict[Hashable, Any]:
        return {}

    @functools.cached_property
    def _shared_source(self) -> Source:
        """A copy is read by slot alone, so its program need not know how many rows there are."""
        if not isinstance(self.source, ShuffledCopy):
            return self.source
        full = self.chunking.capacity
        chunking = dataclasses.replace(
            self.chunking, size=full * self.chunking.rows, count=full, spare=0
        )
        return dataclasses.replace(self.source, chunking=chunking)

    @property
    def chunking(self) -> Chunking:
        return self.source.chunking

    @property
    def finite(self) -> bool:
        return not isinstance(self.source, Stream)

    @functools.cached_property
    def shards(self) -> int:
        replicas = 1 if self.axis_name is None else lax.axis_size(self.axis_name)
        return replicas * self._local_shards

    @functools.cached_property
    def size(self) -> int:
        """N, or a number that no sample of a stream reaches."""
        return self.shards * self.chunking.size if self.finite else 4 * MAX_SAMPLE

    @functools.cached_property
    def max_chunks(self) -> int:
        """The largest sample: all of a finite set, or as much of a stream as a step can count."""
        return self.chunking.count if self.finite else self.chunking.count // self.shards

    def examples(self, chunks: jax.Array | int) -> jax.Array:
        """The size, and so the cost, of a sample of so many chunks."""
        xp = namespace(chunks)
        return xp.minimum(xp.int32(chunks) * (self.shards * self.chunking.rows), self.size)

    def chunks_for(self, examples: jax.Array | float) -> jax.Array:
        """The chunks that hold so many examples, at least one. Infinity and NaN ask for all."""
        chunks = jnp.ceil(jnp.asarray(examples) / (self.shards * self.chunking.rows))
        return jnp.clip(jnp.fmin(chunks, MAX_SAMPLE).astype(jnp.int32), 1, self.max_chunks)

    def is_exact(self, chunks: jax.Array | int) -> jax.Array:
        return namespace(chunks).logical_and(self.finite, chunks >= self.max_chunks)

    def losses(self, x: jax.Array, batch: PyTree) -> jax.Array:
        params = self.layout.unflatten(x)
        with jax.default_matmul_precision(self.precision):
            values = jax.vmap(lambda row: self.terms.of_example(params, row, self.args))(batch)
        values = values.astype(x.dtype)
        return values if self.terms.penalty is None else values + self.penalty(x)

    @property
    def unpenalised(self) -> "Objective":
        """For a sweep that adds the `penalty` at its end, and so not in every chunk."""
        return dataclasses.replace(self, terms=dataclasses.replace(self.terms, penalty=None))

    def penalty(self, x: jax.Array) -> jax.Array:
        """The user's function, or zero. The L1 penalty is among the constraints."""
        with jax.default_matmul_precision(self.precision):
            return jnp.asarray(self.terms.of_params(self.layout.unflatten(x), self.args), x.dtype)

    def with_penalty(self, x: jax.Array, sizes: Any, sums: jax.Array) -> jax.Array:
        """Add it to sums over so many examples, which hold a value and then a gradient."""
        if self.terms.penalty is None:
            return sums
        each = jnp.append(*jax.value_and_grad(self.penalty)(x))
        return sums + jnp.tensordot(jnp.asarray(sizes, x.dtype), each, 0)

    def group_sums(self, x: jax.Array, chunk: Chunk) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The number of examples in each group, and the sums of their values and gradients."""

        def total(x: jax.Array, batch: PyTree, present: jax.Array) -> jax.Array:
            return jnp.sum(jnp.where(present, self.losses(x, batch), 0))

        shape = (self.chunking.groups, self.chunking.group_size)
        batch, present = jax.tree.map(lambda leaf: leaf.reshape(*shape, *leaf.shape[1:]), chunk)
        by_group = jax.vmap(jax.value_and_grad(total), (None, 0, 0))
        return present.sum(1, dtype=x.dtype), *by_group(self.per_replica(x), batch, present)

    def sweep(
        self, fold: Callable[[Carry, jax.Array, Chunk], Carry], initial: Carry, sample: Sample
    ) -> Carry:
        """Fold `fold(carry, index, chunk)` over a sample, with a row of the result for each shard.

        The loop has no reverse mode, so differentiate inside `fold`.
        """

        def over_shard(source: Source) -> Carry:
            def chunk_at(index: jax.Array) -> Chunk:
                if sample.key is None:
                    return source.read(index)
                key = jax.random.fold_in(sample.key, index)
                if not self.finite:
                    return source.draw(key)
                exact = self.is_exact(sample.stop)
                return lax.cond(exact, lambda: source.read(index), lambda: source.draw(key))

            return lax.fori_loop(
                jnp.int32(sample.start),
                jnp.int32(sample.stop),
                lambda index, carry: fold(carry, index, chunk_at(index)),
                self.per_replica(initial),
            )

        return self._by_shard(over_shard)

    def on_chunk(self, measure: Callable[[Chunk], Carry], index: jax.Array) -> Carry:
        """Measure one chunk of the shuffled order, with a row of the result for each shard."""
        return self._by_shard(lambda source: measure(source.read(index)))

    def total(self, by_shard: PyTree) -> PyTree:
        """Sum the rows that `sweep` returned, over all devices."""
        local = jax.tree.map(lambda leaf: leaf.sum(0, dtype=leaf.dtype), by_shard)
        return local if self.axis_name is None else lax.psum(local, self.axis_name)

    def per_replica(self, tree: PyTree) -> PyTree:
        """Mark values as differing between replicas, or `shard_map` would sum their gradients."""
        if self.axis_name is None:
            return tree
        zero = 0 * lax.axis_index(self.axis_name)
        return jax.tree.map(lambda leaf: leaf + zero.astype(leaf.dtype), tree)

    def _by_shard(self, function: Callable[[Source], Carry]) -> Carry:
        def on_data(data: PyTree) -> Carry:
            return function(dataclasses.replace(self.source, data=data))

        if self._local_shards > 1:
            return jax.vmap(on_data)(self.source.data)
        only = on_data(jax.tree.map(lambda leaf: leaf[0], self.source.data))
        return jax.tree.map(lambda leaf: leaf[None], only)

    @functools.cached_property
    def _local_shards(self) -> int:
        return len(jax.tree.leaves(self.source.data)[0])


def _apply(key: tuple[Any, ...], source: Source, args: tuple[Any, ...], *arrays: Any) -> Any:
    function, terms, layout, precision, static = key
    objective = Objective(terms, layout, source, args, precision=precision)
    return function(objective, *arrays, **dict(static))
