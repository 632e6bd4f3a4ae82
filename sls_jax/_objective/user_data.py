"""Users' data: checked, then opened as a source of chunks."""

import functools
import itertools
import math
import os
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sls_jax._core import trees
from sls_jax._core.types import PyTree
from sls_jax._objective.chunks import MAX_SAMPLE, Chunking
from sls_jax._objective.sources import Arrays, HostArrays, HostTable, ShuffledCopy, Source

_BLOCK_BYTES = 2**21  # the host handles this much at a time
_SPOOL_BYTES = 2**33
_ALIGNMENT = 64  # a CPU device adopts a buffer that is so aligned, rather than copy it


def as_arrays(data: PyTree) -> PyTree:
    """`data` with every leaf an array, and all of one length."""
    found, structure = jax.tree.flatten_with_path(data)
    leaves = {_name(path): _as_array(_name(path), leaf) for path, leaf in found}
    lengths = {name: len(leaf) for name, leaf in leaves.items()}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise ValueError(f"The data is ragged: every array needs the same length, but {listed}.")
    if not any(lengths.values()):
        raise ValueError("The data is empty. Pass arrays with one row for each example.")
    if max(lengths.values()) > MAX_SAMPLE:
        raise ValueError(f"The data has more than {MAX_SAMPLE:,} rows. Sample it with a stream.")
    return jax.tree.unflatten(structure, leaves.values())


def length(data: PyTree) -> int:
    return len(jax.tree.leaves(data)[0])


def example_of(data: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], _dtype(leaf)), data)


def by_shard(data: PyTree, seed: jax.Array, chunking: Chunking) -> Arrays:
    shards = jax.tree.map(lambda x: jnp.reshape(x, (-1, chunking.size, *x.shape[1:])), data)
    return Arrays(shards, seed, chunking)


def open_source(data: PyTree, seed: Any, chunking: Chunking) -> tuple[Source, object]:
    """A source for what `as_arrays` returned, and what must stay alive while it is read."""
    if any(isinstance(leaf, np.memmap) for leaf in jax.tree.leaves(data)):
        return leave_on_host(data, seed, chunking)
    return load(data, seed, chunking), None


def load(data: PyTree, seed: Any, chunking: Chunking) -> ShuffledCopy:
    """One shuffled copy on the device, made where the data is."""
    if all(map(_is_on_host, jax.tree.leaves(data))):
        copy = _shuffle_on_host(jax.tree.map(np.asarray, data), seed, chunking)
        return ShuffledCopy(jax.device_put(copy), seed, chunking)
    source, bad_rows = _load_on_device(data, seed, chunking)
    for path, row in jax.tree.leaves_with_path(jax.device_get(bad_rows)):
        if row < length(data):
            raise _not_finite(path, row)
    return source


def leave_on_host(data: PyTree, seed: Any, chunking: Chunking) -> tuple[HostArrays, HostTable]:
    """A source, and the table that must be kept alive while it is used."""
    data = jax.tree.map(np.asarray, data)
    for block in _blocks(data):
        _checked_rows(data, example_of(data), block)
    example, structure = jax.tree.flatten(example_of(data))
    table = HostTable(jax.tree.leaves(data), [leaf.dtype for leaf in example])
    number = jnp.array([table.number], jnp.int32)
    return HostArrays(number, seed, chunking, structure, tuple(example)), table


def spool(batches: Iterator[PyTree], max_rows: float | None) -> PyTree:
    """Write an iterator's batches to temporary memory maps, since a sample is read many times."""
    first = as_arrays(next(batches, None))
    leaves, structure = jax.tree.flatten(example := example_of(first))
    rows = 0
    with ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile()) for _ in leaves]
        for batch in map(as_arrays, itertools.chain([first], batches)):
            if example_of(batch) != example:
                raise ValueError(
                    f"The batch at row {rows} holds {example_of(batch)}, but the first held "
                    f"{example}. Only the number of rows may differ between batches."
                )
            for file, leaf in zip(files, jax.tree.leaves(batch), strict=True):
                file.write(np.asarray(leaf, _dtype(leaf)).tobytes())
            rows += length(batch)
            if max_rows is not None and rows >= max_rows:
                break
            if rows > MAX_SAMPLE or sum(file.tell() for file in files) > _SPOOL_BYTES:
                raise ValueError(
                    f"The iterator has given {rows:,} rows and not ended. Set max_samples if it "
                    "is endless. Write data over 8 GiB to a numpy.memmap, and pass that."
                )
        maps = (
            np.memmap(file, leaf.dtype, "r", shape=(rows, *leaf.shape))
            for file, leaf in zip(files, leaves, strict=True)
        )
        return jax.tree.unflatten(structure, maps)


def _name(path: Any) -> str:
    return f"data{jax.tree_util.keystr(path)}"


def _dtype(leaf: Any) -> Any:
    dtype = leaf.dtype.newbyteorder("=") if isinstance(leaf, np.ndarray) else leaf.dtype
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def _as_array(name: str, leaf: Any) -> np.ndarray | jax.Array:
    array = leaf if isinstance(leaf, jax.Array | np.memmap) else np.asarray(leaf)
    if array.ndim == 0:
        raise ValueError(
            f"{name} is a {type(leaf).__name__} with no first axis to count examples along. Turn "
            "lists and sparse matrices into NumPy arrays, wrap a data loader in iter(), and pass "
            "constants in `args`."
        )
    if isinstance(array, np.ndarray) and array.dtype.kind in "OSUmM":
        try:
            return array.astype(object).astype(float)
        except (TypeError, ValueError) as error:
            raise TypeError(
                f"{name} is not all numbers ({error}). Encode text and dates as numbers, and fill "
                "in or drop missing entries."
            ) from None
    return array


def _is_on_host(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return True
    plain = not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended)
    return plain and [device.platform for device in leaf.sharding.device_set] == ["cpu"]


def _blocks(data: PyTree) -> list[slice]:
    step = 1 + _BLOCK_BYTES // (16 + sum(leaf[:1].nbytes for leaf in jax.tree.leaves(data)))
    return [slice(start, min(start + step, length(data))) for start in range(0, length(data), step)]


def _checked_rows(data: PyTree, model: PyTree, block: slice) -> list[np.ndarray]:
    """Some rows of each leaf, in the dtypes of `model`."""
    columns = []
    for (path, leaf), like in zip(
        jax.tree.leaves_with_path(data), jax.tree.leaves(model), strict=True
    ):
        with np.errstate(over="ignore"):
            columns.append(cast := np.ascontiguousarray(leaf[block], like.dtype))
        good = np.isfinite(cast) if trees.is_inexact(leaf) else cast == leaf[block]
        if not good.all():
            raise _not_finite(path, block.start + np.argwhere(~good)[0, 0])
    return columns


def _not_finite(path: Any, row: int) -> ValueError:
    return ValueError(
        f"{_name(path)} has a NaN, an inf or a number too large for its dtype in row {row}. Drop "
        "that row or fill it in. If the loss should ignore the entry, make it zero and pass a mask."
    )


def _shuffle_on_host(data: PyTree, seed: Any, chunking: Chunking) -> tuple[PyTree, np.ndarray]:
    slots, room = chunking.count * chunking.rows, chunking.capacity * chunking.rows
    copy = jax.tree.map(lambda leaf: _aligned((1, room, *leaf.shape[1:]), _dtype(leaf)), data)
    present = _aligned((1, room), np.dtype(bool))

    def place(rows: slice, columns: list[np.ndarray]) -> None:
        places = chunking.slot_of(np.arange(rows.start, rows.stop, dtype=np.uint32), seed)
        present[0, places] = rows.start < chunking.size
        for target, column in zip(jax.tree.leaves(copy), columns, strict=True):
            target[0, places] = column

    # Rows are read in order and scattered, because data frames are stored by column.
    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        list(pool.map(lambda block: place(block, _checked_rows(data, copy, block)), _blocks(data)))
    place(slice(chunking.size, slots), _checked_rows(data, copy, slice(0, 1)))
    return copy, present


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)  # pages that are never written cost nothing
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


@functools.partial(jax.jit, static_argnames="chunking")
def _load_on_device(
    data: PyTree, seed: jax.Array, chunking: Chunking
) -> tuple[ShuffledCopy, PyTree]:
    def first_bad_row(leaf: jax.Array) -> jax.Array | None:
        if not trees.is_inexact(leaf):
            return None
        rows = jax.lax.broadcasted_iota(jnp.int32, leaf.shape, 0)
        return jnp.min(jnp.where(jnp.isfinite(leaf), len(leaf), rows), initial=len(leaf))

    return by_shard(data, seed, chunking).shuffled(), jax.tree.map(first_bad_row, data)
