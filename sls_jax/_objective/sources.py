"""Where chunks come from: arrays, a shuffled copy of them, the host, or a stream.

A source answers `read(index)` with a chunk of one fixed random order, and `draw(key)` with a chunk
of independent examples. Both return the batch, and which of its slots hold a row. All sources of
arrays give the same chunks for the same seed. Their first axis is the shard, which the objective
maps over before it reads.
"""

import dataclasses
import weakref
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sls_jax._core.types import PyTree
from sls_jax._objective.chunks import Chunking
from sls_jax._objective.tracing import Program

Chunk = tuple[PyTree, jax.Array]


def static() -> Any:
    return dataclasses.field(metadata={"static": True})


def as_key(seed: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(seed, impl="threefry2x32")


@dataclasses.dataclass(frozen=True)
class _Finite:
    data: PyTree
    seed: jax.Array
    chunking: Chunking = static()

    def read(self, index: jax.Array) -> Chunk:
        rows = self.chunking.rows
        return self._at(index * rows + jnp.arange(rows, dtype=jnp.int32))

    def draw(self, key: jax.Array) -> Chunk:
        rows = self.chunking.rows
        return self._at(jax.random.randint(key, (rows,), 0, self.chunking.count * rows, jnp.int32))

    def _at(self, slots: jax.Array) -> Chunk:
        rows = self.chunking.row_at(slots.astype(jnp.uint32), self.seed).astype(jnp.int32)
        present = rows < self.chunking.size
        return self._take(jnp.where(present, rows, 0)), present

    def _take(self, rows: jax.Array) -> PyTree:
        return jax.tree.map(lambda leaf: leaf.at[rows].get(mode="promise_in_bounds"), self.data)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Arrays(_Finite):
    """Gathers its chunks from the user's arrays."""

    def shuffled(self) -> "ShuffledCopy":
        slots = jnp.arange(self.chunking.count * self.chunking.rows, dtype=jnp.int32)
        copy = jax.vmap(lambda shard: Arrays(shard, self.seed, self.chunking)._at(slots))(self.data)
        return ShuffledCopy(copy, self.seed, self.chunking)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ShuffledCopy(_Finite):
    """Slices its chunks, which is cheaper. `data` is the slots, and which of them hold a row."""

    def read(self, index: jax.Array) -> Chunk:
        rows = self.chunking.rows
        start = index.astype(jnp.uint32) * rows
        chunk = jax.tree.map(lambda leaf: lax.dynamic_slice_in_dim(leaf, start, rows), self.data)
        # Without the barrier, XLA slices once for the forward pass and again for the backward.
        return lax.optimization_barrier(chunk)

    def _at(self, slots: jax.Array) -> Chunk:
        return self._take(slots)


class HostTable:
    """Columns that stay on the host. Compiled code finds them by number, so it can be reused."""

    alive: "weakref.WeakValueDictionary[int, HostTable]" = weakref.WeakValueDictionary()

    def __init__(self, columns: list[np.ndarray], dtypes: list[np.dtype]) -> None:
        self.columns, self.dtypes = columns, dtypes
        self.number = max(self.alive, default=0) + 1
        self.alive[self.number] = self


def _fetch(number: jax.Array, rows: jax.Array) -> list[np.ndarray]:
    table, index = HostTable.alive[int(np.asarray(number))], np.asarray(rows)
    pairs = zip(table.columns, table.dtypes, strict=True)
    return [_as_words(np.asarray(column[index], dtype)) for column, dtype in pairs]


def _as_words(array: np.ndarray) -> np.ndarray:
    """A callback's thread is outside any float64 scope, so 64-bit numbers travel as words."""
    return array[..., None].view(np.uint32) if array.itemsize >= 8 else array


def _from_words(words: jax.Array, dtype: np.dtype) -> jax.Array:
    if words.dtype == dtype:
        return words
    if dtype.kind != "c":
        return lax.bitcast_convert_type(words, dtype)
    part = jnp.finfo(dtype).dtype
    real, imaginary = (lax.bitcast_convert_type(half, part) for half in jnp.split(words, 2, -1))
    return lax.complex(real, imaginary).reshape(words.shape[:-1])


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class HostArrays(_Finite):
    """Fetches its chunks from the `HostTable` whose number is `data`."""

    structure: Any = static()
    example: tuple[jax.ShapeDtypeStruct, ...] = static()

    def _take(self, rows: jax.Array) -> PyTree:
        sent = [_as_words(np.empty((0, *e.shape), e.dtype)) for e in self.example]
        shapes = [jax.ShapeDtypeStruct((len(rows), *s.shape[1:]), s.dtype) for s in sent]
        fetched = jax.pure_callback(_fetch, shapes, self.data, rows, vmap_method="sequential")
        return self.structure.unflatten(map(_from_words, fetched, (e.dtype for e in self.example)))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Stream:
    """Calls the user's `sample(key, n)`. `data` is the shard's number, to tell their keys apart."""

    data: jax.Array
    seed: jax.Array
    chunking: Chunking = static()
    sample: Program = static()  # one chunk, from a key and `values`
    values: PyTree = ()  # what the user's function closes over

    def read(self, index: jax.Array) -> Chunk:
        return self.draw(jax.random.fold_in(as_key(~self.seed), index))

    def draw(self, key: jax.Array) -> Chunk:
        batch = self.sample(jax.random.fold_in(key, self.data), self.values)
        return batch, jnp.ones(self.chunking.rows, bool)


Source = Arrays | ShuffledCopy | HostArrays | Stream
