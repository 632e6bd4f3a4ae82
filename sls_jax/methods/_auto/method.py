"""The default method's options, and the sizes that follow from them. `move.py` has the method."""

import dataclasses
from typing import Any, ClassVar

import jax
import numpy as np

from sls_jax._core import transition
from sls_jax._core.backend import namespace
from sls_jax._core.checks import require_between
from sls_jax._curvature import sketch
from sls_jax._curvature.preconditioner import Shape
from sls_jax._curvature.quasi_newton import Curvature
from sls_jax._objective.chunks import Chunking, rounded_up
from sls_jax._objective.flatten import Layout
from sls_jax._objective.mean_loss import Objective, Sample
from sls_jax.methods._auto import trial
from sls_jax.methods._auto.memory import Memory, next_size
from sls_jax.methods._auto.move import Mover
from sls_jax.methods._base import Findings, Iterate, Method, Move

_COPIES = 8  # of the sketch, or of the pairs' steps, that can be alive at once
_CHUNKS = 128  # at most, in a data set, so that the first sample is about a hundredth of it
_LEAST_CHUNKS = 32  # so that the empty slots of the last one are a few percent at most
_GROUP_SIZE = 32  # examples, for which a gradient costs little more than its share of the chunk's


@dataclasses.dataclass(frozen=True)
class Auto(Method):
    """Preconditioned L-BFGS on a growing sample, with each trial tested on fresh examples.

    Attributes:
        memory_bytes: The budget for the preconditioner and the L-BFGS pairs, working copies
            included. The least that they can use is 16 copies of the parameters.
    """

    memory_bytes: int = 2**30

    _memory_tag = "2"
    _runs_on_host = True
    _takes_constraints = True

    # Not options: the ablation overrides them to measure what each part contributes.
    _pairs: ClassVar[int] = 16
    _accuracy: ClassVar[float] = 0.5  # the test's standard error, in units of δ²
    _subsample: ClassVar[bool] = True

    def __post_init__(self) -> None:
        require_between("memory_bytes", self.memory_bytes, 0)

    def _entries(self, layout: Layout) -> int:
        return int(self.memory_bytes) // (_COPIES * layout.dtype.itemsize)

    def _chunk_shape(self, size: int, layout: Layout) -> tuple[int, int]:
        size, buckets = rounded_up(size), Shape.rows_for(layout.size, self._entries(layout))
        # A chunk should stay in a CPU's cache, and should keep an accelerator busy.
        most = 2**11 if jax.default_backend() == "cpu" else 2**18
        rows = min(max(size // _CHUNKS, min(size // _LEAST_CHUNKS, trial.LEAST_EXAMPLES), 1), most)
        group_size = min(rounded_up(max(size // (2 * buckets), 1)), _GROUP_SIZE)
        return rows, max(2, min(rows // group_size, buckets))

    def _chunking(self, size: int, rows: int, groups: int) -> Chunking:
        return Chunking.standard(size, rows, groups)

    def _shape(self, objective: Objective) -> Shape:
        layout, chunking = objective.layout, objective.chunking
        return Shape.fit(layout.size, self._entries(layout), chunking.groups, chunking.capacity)

    def _default_tol(self, finite: bool, dtype: np.dtype) -> float:
        return float(np.finfo(dtype).eps) if finite else super()._default_tol(finite, dtype)

    def _start(self, objective: Objective, x: jax.Array) -> Iterate:
        xp = namespace(x)
        pairs = max(2, min(self._pairs, self._entries(objective.layout) // len(x)))
        wanted = next_size(objective, xp.int32(0 if self._subsample else objective.max_chunks))
        memory = Memory.start(x, wanted, Curvature.empty(self._shape(objective), pairs, x))
        return Iterate.start(x, transition.initial_state(trial.RULE, x.dtype, xp), memory)

    def _rebuilt(self, objective: Objective, core: Iterate, gradient_size: Any) -> Iterate:
        memory = self._start(objective, core.x).memory
        wanted = next_size(objective, (gradient_size - 1) // objective.examples(1))
        return core._replace(memory=memory._replace(wanted=wanted))

    def _compile(self, objective: Objective, now: Iterate) -> None:
        sketch.sweep(objective, now.x, Sample(0, 0), self._shape(objective).rows)
        if now.memory.wanted < objective.max_chunks:
            points, limits = np.stack([now.x, now.x]), np.zeros(3, np.int32)
            objective.call(trial.paired_change, points, limits, np.ones(4, now.x.dtype))

    def _findings(self, memory: Memory) -> Findings:
        return memory.certificate.findings

    def _move(
        self, objective: Objective, now: Iterate, key: Any, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        return Mover(objective, self._shape(objective), tol, self._accuracy).move(now, room)
