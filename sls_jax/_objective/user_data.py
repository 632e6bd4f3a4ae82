"""Users' data: checked, then opened as a source of chunks."""

import functools
import math
import operator
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from sls_jax._core import trees
from sls_jax._core.types import PyTree
from sls_jax._objective import data_checks, placement, sparse_rows
from sls_jax._objective.chunks import MAX_SAMPLE, Chunking, rounded_down
from sls_jax._objective.data_checks import Rounding, checked_rows, device_dtype, name_of
from sls_jax._objective.sources import Arrays, HostArrays, HostTable, ShuffledCopy, Source

_BLOCK_BYTES = 2**19  # the host handles this much at a time, so that it stays in the cache
_SPOOL_BYTES = 2**33
_KEPT_ROWS = 2**16
_ALIGNMENT = 64  # a CPU device adopts a buffer that is so aligned, rather than copy it
_EMPTY = "The data is empty. Pass arrays with one row for each example."


def prepared(
    loss: Callable[..., Any], data: Any, args: tuple[Any, ...], max_rows: float | None = None
) -> tuple[Callable[..., Any], Any, tuple[Any, ...]]:
    """The same problem, with data that is either a stream or a tree of dense arrays.

    No data at all is one example that the loss does not see.
    """
    if data is None:
        return prepared(lambda params, _, *rest: loss(params, *rest), np.zeros(1, "f"), args)
    if not isinstance(args, tuple):
        raise TypeError("args must be a tuple. For one argument, write args=(value,).")
    args = as_numpy(args)
    if callable(data):
        return loss, data, args
    data = spool(data, max_rows) if isinstance(data, Iterator) else as_arrays(data)
    return sparse_rows.without_matrices(_with_column_names(loss, data), data, args)


def as_numpy(tree: PyTree) -> PyTree:
    """With a NumPy array for each array of another library, such as a pandas Series."""

    def convert(leaf: Any) -> Any:
        return np.asarray(leaf) if hasattr(leaf, "__array__") and not trees.is_array(leaf) else leaf

    return jax.tree.map(convert, tree)


def _with_column_names(loss: Callable[..., Any], data: PyTree) -> Callable[..., Any]:
    """A frame's row is an array, or a dict if the loss looks up names in it."""
    labels = [getattr(leaf, "labels", None) for leaf in jax.tree.leaves(data)]

    def on_rows(params: PyTree, example: PyTree, *args: Any) -> Any:
        try:
            return loss(params, example, *args)
        except TypeError as error:
            if "string indexing" not in str(error):
                raise
        rows, structure = jax.tree.flatten(example)
        pairs = zip(labels, rows, strict=True)
        by_name = [dict(zip(names, row, strict=True)) if names else row for names, row in pairs]
        return loss(params, jax.tree.unflatten(structure, by_name), *args)

    return on_rows if any(labels) else loss


def as_arrays(data: PyTree) -> PyTree:
    """`data` with every leaf an array or a CSR matrix, and all of one length."""
    data = _of_one_length(data)
    if length(data) == 0:
        raise ValueError(_EMPTY)
    if length(data) > MAX_SAMPLE:
        raise ValueError(f"The data has more than {MAX_SAMPLE:,} rows. Sample it with a stream.")
    return data


def length(data: PyTree) -> int:
    return next((leaf.shape[0] for leaf in jax.tree.leaves(data)), 0)


def example_of(data: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], device_dtype(leaf)), data)


def check_on_host(data: PyTree) -> None:
    """Check the NumPy arrays among the leaves, a block at a time."""
    for name, leaf in named(data):
        if isinstance(leaf, np.ndarray):
            for block in _blocks(leaf):
                checked_rows(name, leaf, block, device_dtype(leaf))
            Rounding(name).see(leaf).warn()


def by_shard(data: PyTree, seed: jax.Array, chunking: Chunking) -> Arrays:
    check_on_host(data)
    shards = jax.tree.map(lambda x: jnp.reshape(x, (-1, chunking.size, *x.shape[1:])), data)
    return Arrays(shards, seed, chunking)


def open_source(data: PyTree, seed: Any, chunking: Chunking) -> tuple[Source, object]:
    """A source for what `prepared` returned, and what must stay alive while it is read."""
    if any(isinstance(leaf, np.memmap) for leaf in jax.tree.leaves(data)):
        return leave_on_host(data, seed, chunking)
    return load(data, seed, chunking), None


def load(data: PyTree, seed: Any, chunking: Chunking) -> ShuffledCopy:
    """One shuffled copy on the device, made where the data is."""
    if all(map(_is_on_host, jax.tree.leaves(data))):
        copy = _shuffle_on_host(jax.tree.map(np.asanyarray, data), seed, chunking)
        return ShuffledCopy(jax.device_put(copy), seed, chunking)
    check_on_host(data)
    source, is_finite = _load_on_device(data, seed, chunking)
    if not is_finite:  # only then is the data gathered, to name the entry
        floats = jax.tree.map(lambda leaf: leaf if trees.is_inexact(leaf) else None, data)
        check_on_host(placement.to_host(floats))
    return source


def leave_on_host(data: PyTree, seed: Any, chunking: Chunking) -> tuple[HostArrays, HostTable]:
    """A source, and the table that must be kept alive while it is used."""
    data = jax.tree.map(np.asanyarray, data)
    check_on_host(data)
    example, structure = jax.tree.flatten(example_of(data))
    columns = [np.asarray(leaf) for leaf in jax.tree.leaves(data)]
    table = HostTable(columns, [leaf.dtype for leaf in example])
    number = jnp.array([table.number], jnp.int32)
    return HostArrays(number, seed, chunking, structure, tuple(example)), table


def spool(batches: Iterator[PyTree], max_rows: float | None) -> PyTree:
    """Write an iterator's batches to temporary memory maps, since a sample is read many times."""
    rows, example, spools = 0, None, []
    with ExitStack() as stack:
        for batch in batches:
            if length(batch := _of_one_length(batch, rows)) == 0:
                continue
            if max_rows is not None and rows >= max_rows:
                warnings.warn(
                    f"Only the iterator's first {rows:,} rows were read, because of max_samples. "
                    "If its order is not random, the fit is biased. To fit every row, set "
                    "max_passes instead.",
                    stacklevel=2,
                )
                break
            if example is None:
                example = example_of(batch)
                for name, _ in named(batch):
                    spools.append(_Spool(name, stack.enter_context(tempfile.TemporaryFile())))
            if example_of(batch) != example:
                raise ValueError(
                    f"The batch at row {rows} holds {example_of(batch)}, but the first held "
                    f"{example}. Only the number of rows may differ between batches."
                )
            for part, leaf in zip(spools, jax.tree.leaves(batch), strict=True):
                part.append(leaf, rows)
            rows += length(batch)
            if rows > MAX_SAMPLE or sum(part.bytes for part in spools) > _SPOOL_BYTES:
                raise ValueError(
                    f"The iterator has given {rows:,} rows and not ended. Set max_samples if it "
                    "is endless. Write data over 8 GiB to a numpy.memmap, and pass that."
                )
        if example is None:
            raise ValueError(_EMPTY)
        leaves, structure = jax.tree.flatten(example)
        pairs = zip(spools, leaves, strict=True)
        return jax.tree.unflatten(structure, [part.whole(rows, leaf) for part, leaf in pairs])


class _Spool:
    """One leaf of every batch: in a file if it is dense, and in memory if it is sparse."""

    def __init__(self, name: str, file: Any) -> None:
        self.name, self.file, self.bytes = name, file, 0
        self.rounding = Rounding(name)
        self.matrices: list[Any] = []
        self.labels = None

    def append(self, leaf: Any, first_row: int) -> None:
        labels = getattr(leaf, "labels", None)
        if self.labels and labels and labels != self.labels:
            raise ValueError(
                f"In the batch at row {first_row}, {self.name} has the columns {labels}, but "
                f"before it had {self.labels}. Give every batch the same columns in the same order."
            )
        if first_row and sparse.issparse(leaf) != bool(self.matrices):
            raise ValueError(f"{self.name} is sparse in some batches only. Make them all alike.")
        self.labels = labels
        if sparse.issparse(leaf):
            self.matrices.append(leaf.copy())  # a loader may use its buffers again
            self.bytes += leaf.data.nbytes + leaf.indices.nbytes + leaf.indptr.nbytes
        else:
            cast = checked_rows(self.name, leaf, slice(None), device_dtype(leaf), first_row)
            self.bytes += self.file.write(cast.tobytes())
            self.rounding.see(leaf)

    def whole(self, rows: int, example: jax.ShapeDtypeStruct) -> Any:
        if self.matrices:
            return sparse.vstack(self.matrices, "csr")
        if trees.is_inexact(example):  # integers are still whole, and are looked at later
            self.rounding.warn()
        stored: Any = np.memmap(self.file, example.dtype, "r", shape=(rows, *example.shape))
        stored.labels = self.labels
        return stored


def named(data: PyTree) -> list[tuple[str, Any]]:
    return [(name_of(path), leaf) for path, leaf in jax.tree.leaves_with_path(data)]


def _of_one_length(data: PyTree, first_row: int = 0) -> PyTree:
    data = jax.tree.map_with_path(
        lambda path, leaf: data_checks.as_array(name_of(path), leaf, first_row), data
    )
    if len({leaf.shape[0] for leaf in jax.tree.leaves(data)}) > 1:
        listed = ", ".join(f"{name} has {leaf.shape[0]}" for name, leaf in named(data))
        raise ValueError(f"The data is ragged: every array needs the same length, but {listed}.")
    return data


def _is_on_host(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return True
    plain = not jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.extended)
    return plain and [device.platform for device in leaf.sharding.device_set] == ["cpu"]


def _blocks(leaf: np.ndarray) -> list[slice]:
    step = 1 + _BLOCK_BYTES // (4 + leaf[:1].nbytes)
    return [slice(start, min(start + step, len(leaf))) for start in range(0, len(leaf), step)]


def in_equal_blocks(data: PyTree) -> Iterator[PyTree]:
    """All rows, in blocks of one shape that may overlap. What lies on devices stays whole."""
    leaves, rows = jax.tree.leaves(data), length(data)
    if not all(map(_is_on_host, leaves)):
        yield data
        return
    data = jax.tree.map(np.asarray, data)
    size = rounded_down(min(_blocks(leaf)[0].stop for leaf in jax.tree.leaves(data)))
    for start in np.minimum(range(0, rows, size), rows - size):
        yield jax.tree.map(operator.itemgetter(slice(start, start + size)), data)


def _shuffle_on_host(data: PyTree, seed: Any, chunking: Chunking) -> tuple[PyTree, np.ndarray]:
    room = chunking.capacity * chunking.rows
    order = _kept_slots if room <= _KEPT_ROWS else _kept_slots.__wrapped__
    filled, empty = order(chunking, tuple(seed))
    present = _aligned((1, room), np.dtype(bool))
    present[0, : chunking.count * chunking.rows] = True
    present[0, empty] = False

    def shuffled(path: Any, leaf: np.ndarray) -> np.ndarray:
        name, copy = name_of(path), _aligned((1, room, *leaf.shape[1:]), device_dtype(leaf))
        slots = _as_records(copy[0])

        def place(block: slice) -> None:
            slots[filled[block]] = _as_records(checked_rows(name, leaf, block, copy.dtype))

        # Rows are read in order and scattered, because data frames are stored by column.
        parts = _blocks(leaf)
        list((pool.map if len(parts) > 1 else map)(place, parts))
        slots[empty] = slots[filled[0]]
        Rounding(name).see(leaf).warn()
        return copy

    with ThreadPoolExecutor(min(8, os.cpu_count() or 1)) as pool:
        return jax.tree.map_with_path(shuffled, data), present


@functools.lru_cache(8)
def _kept_slots(chunking: Chunking, seed: tuple[int, ...]) -> list[np.ndarray]:
    """Those of the rows, and the empty ones. A loop of small fits shuffles them all alike."""
    return np.split(chunking.slots_of_rows(np.array(seed, np.uint32)), [chunking.size])


def _as_records(rows: np.ndarray) -> np.ndarray:
    """One item for each row, which NumPy moves faster than a row of items."""
    if rows.ndim == 1 or rows.size == 0:
        return rows
    return rows.reshape(len(rows), -1).view(f"V{rows[0].nbytes}")[:, 0]


def _aligned(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    size = math.prod(shape) * dtype.itemsize
    raw = np.zeros(size + _ALIGNMENT, np.uint8)  # pages that are never written cost nothing
    return raw[-raw.ctypes.data % _ALIGNMENT :][:size].view(dtype).reshape(shape)


@functools.partial(jax.jit, static_argnames="chunking")
def _load_on_device(data: PyTree, seed: jax.Array, chunking: Chunking) -> tuple[ShuffledCopy, Any]:
    return by_shard(data, seed, chunking).shuffled(), trees.all_finite(data)
