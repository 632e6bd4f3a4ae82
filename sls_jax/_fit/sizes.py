"""The sizes of a sketch and of the chunks that fill it, for a budget of memory."""

import jax

from sls_jax._fit.preconditioner import Shape
from sls_jax._objective.chunks import rounded_up
from sls_jax._objective.flatten import Layout
from sls_jax._objective.mean_loss import Objective

MEMORY_BYTES = 2**30
_COPIES = 8  # of the sketch, or of the pairs' steps, that can be alive at once
_PAIRS = 16  # of L-BFGS, at most
_CHUNKS = 128  # at most, in a data set, so that the first sample is about a hundredth of it
_LEAST_CHUNKS = 4  # so that the empty slots of the last one are a fifth at most
_LEAST_ROWS = 256  # in a chunk, if there are enough for that many chunks
_GROUP_SIZE = 32  # examples, for which a gradient costs little more than its share of the chunk's


def entries(layout: Layout, memory_bytes: int = MEMORY_BYTES) -> int:
    return int(memory_bytes) // (_COPIES * layout.dtype.itemsize)


def pairs(layout: Layout, memory_bytes: int = MEMORY_BYTES) -> int:
    return max(2, min(_PAIRS, entries(layout, memory_bytes) // layout.size))


def chunk_shape(size: int, layout: Layout, memory_bytes: int = MEMORY_BYTES) -> tuple[int, int]:
    """The rows and the gradient groups of a chunk."""
    size, buckets = rounded_up(size), Shape.rows_for(layout.size, entries(layout, memory_bytes))
    # A chunk should stay in a CPU's cache, and should keep an accelerator busy.
    most = 2**11 if jax.default_backend() == "cpu" else 2**18
    rows = min(max(size // _CHUNKS, min(size // _LEAST_CHUNKS, _LEAST_ROWS), 1), most)
    group_size = min(rounded_up(max(size // (2 * buckets), 1)), _GROUP_SIZE)
    return rows, max(2, min(rows // group_size, buckets))


def sketch_shape(objective: Objective, memory_bytes: int = MEMORY_BYTES) -> Shape:
    layout, chunking = objective.layout, objective.chunking
    return Shape.fit(layout.size, entries(layout, memory_bytes), chunking.groups, chunking.capacity)
