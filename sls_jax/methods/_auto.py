"""The default method. It only chooses among the parts of `_fit/`, and gives them their sizes."""

import dataclasses
from typing import Any, ClassVar

import jax
import numpy as np

from sls_jax._core.backend import namespace
from sls_jax._core.checks import require_between
from sls_jax._fit import approach, sizes, stream, table, vast
from sls_jax._fit.moves import Findings, Iterate, Move
from sls_jax._fit.preconditioner import Shape
from sls_jax._fit.sampling import next_size
from sls_jax._objective.chunks import Chunking
from sls_jax._objective.flatten import Layout
from sls_jax._objective.mean_loss import Objective
from sls_jax.methods._base import Method


@dataclasses.dataclass(frozen=True)
class Auto(Method):
    """Trust-region Newton, after L-BFGS on a growing sample if the Hessian is dear.

    Attributes:
        memory_bytes: The budget for the preconditioner and the L-BFGS pairs, working copies
            included. The least that they can use is 16 copies of the parameters.
    """

    memory_bytes: int = sizes.MEMORY_BYTES

    _memory_tag = "6"
    _runs_on_host = True
    _takes_constraints = True
    _stream_as_rows = 2**6  # which gives chunks of 16 draws

    # Not options: a benchmark and a test override them.
    _accuracy: ClassVar[float] = 0.5  # the test's standard error, in units of δ²
    _vast: ClassVar[int] = 2**20  # rows from which a small budget reads a set as a stream

    def __post_init__(self) -> None:
        require_between("memory_bytes", self.memory_bytes, 0)

    def _chunk_shape(self, size: int, layout: Layout) -> tuple[int, int]:
        return sizes.chunk_shape(size, layout, self.memory_bytes)

    def _chunking(self, size: int, rows: int, groups: int) -> Chunking:
        return Chunking.standard(size, rows, groups)

    def _shape(self, objective: Objective) -> Shape:
        return sizes.sketch_shape(objective, self.memory_bytes)

    def _options(self, objective: Objective) -> approach.Options:
        pairs = sizes.pairs(objective.layout, self.memory_bytes)
        return approach.Options(self._shape(objective), pairs, self._accuracy)

    def _default_tol(self, finite: bool, dtype: np.dtype) -> float:
        return float(np.finfo(dtype).eps) if finite else super()._default_tol(finite, dtype)

    def _stream_options(self, objective: Objective) -> stream.Options:
        return stream.Options.of(objective, self.memory_bytes)._replace(accuracy=self._accuracy)

    def _start(self, objective: Objective, x: jax.Array) -> Iterate:
        return self._with_sample(objective, x, 0)

    def _rebuilt(self, objective: Objective, core: Iterate, gradient_size: Any) -> Iterate:
        chunks = (gradient_size - 1) // objective.examples(1)
        return core._replace(memory=self._with_sample(objective, core.x, chunks).memory)

    def _with_sample(self, objective: Objective, x: jax.Array, chunks: Any) -> Iterate:
        """A start whose first sample has more than so many chunks."""
        if not objective.finite:
            return stream.start(objective, x, self._stream_options(objective))
        chunks = next_size(objective, namespace(x).int32(chunks))
        first = table.start(x, chunks, self._options(objective))
        if objective.size < self._vast:
            return first
        drawing = stream.start(objective, x, self._stream_options(objective))
        return first._replace(memory=vast.Memory(first.memory, drawing.memory))

    def _compile(self, objective: Objective, now: Iterate, room: Any) -> None:
        if not objective.finite:
            stream.compile_sweep(objective, now.x, self._stream_options(objective))
        elif isinstance(now.memory, table.Memory):
            table.compile_programs(objective, now, room, self._options(objective))

    def _findings(self, memory: table.Memory | vast.Memory | stream.Memory) -> Findings:
        if isinstance(memory, stream.Memory):
            return stream.findings(memory)
        return memory.finish.findings

    def _value_error(self, memory: stream.Memory) -> jax.Array:
        return stream.value_error(memory)

    def _move(
        self, objective: Objective, now: Iterate, key: Any, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        if not objective.finite:
            return stream.move(objective, now, room, tol, self._stream_options(objective))
        if isinstance(now.memory, table.Memory):
            return table.move(objective, now, room, tol, self._options(objective))
        options = self._options(objective), self._stream_options(objective)
        return vast.move(objective, now, room, tol, *options)
