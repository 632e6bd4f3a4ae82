"""The default method's options, and the sizes that follow from them. `move.py` has the method."""

import dataclasses
from typing import Any, ClassVar

import jax
import numpy as np

from sls_jax._core import transition
from sls_jax._core.backend import namespace
from sls_jax._core.checks import require_between
from sls_jax._fit import sizes, sketch, stream
from sls_jax._fit.moves import Findings, Iterate, Move
from sls_jax._fit.preconditioner import Shape
from sls_jax._fit.quasi_newton import Curvature
from sls_jax._objective.chunks import Chunking
from sls_jax._objective.flatten import Layout
from sls_jax._objective.mean_loss import Objective, Sample
from sls_jax._stopping.certificate import Verdict
from sls_jax.methods._auto import trial, vast
from sls_jax.methods._auto.direction import Course
from sls_jax.methods._auto.move import Memory, move
from sls_jax.methods._auto.sampling import Sampling, next_size
from sls_jax.methods._auto.setting import Setting
from sls_jax.methods._base import Method


@dataclasses.dataclass(frozen=True)
class Auto(Method):
    """Preconditioned L-BFGS on a growing sample, with each trial tested on fresh examples.

    Attributes:
        memory_bytes: The budget for the preconditioner and the L-BFGS pairs, working copies
            included. The least that they can use is 16 copies of the parameters.
    """

    memory_bytes: int = sizes.MEMORY_BYTES

    _memory_tag = "5"
    _runs_on_host = True
    _takes_constraints = True
    _stream_as_rows = 2**9  # which gives chunks of 16 draws

    # Not options: the ablation overrides them to measure what each part contributes.
    _pairs: ClassVar[int] = 16
    _accuracy: ClassVar[float] = 0.5  # the test's standard error, in units of δ²
    _subsample: ClassVar[bool] = True
    _vast: ClassVar[int] = 2**20  # rows from which a small budget reads a set as a stream

    def __post_init__(self) -> None:
        require_between("memory_bytes", self.memory_bytes, 0)

    def _chunk_shape(self, size: int, layout: Layout) -> tuple[int, int]:
        return sizes.chunk_shape(size, layout, self.memory_bytes)

    def _chunking(self, size: int, rows: int, groups: int) -> Chunking:
        return Chunking.standard(size, rows, groups)

    def _shape(self, objective: Objective) -> Shape:
        return sizes.sketch_shape(objective, self.memory_bytes)

    def _default_tol(self, finite: bool, dtype: np.dtype) -> float:
        return float(np.finfo(dtype).eps) if finite else super()._default_tol(finite, dtype)

    def _options(self, objective: Objective) -> stream.Options:
        return stream.Options.of(objective, self.memory_bytes)._replace(accuracy=self._accuracy)

    def _start(self, objective: Objective, x: jax.Array) -> Iterate:
        xp, options = namespace(x), self._options(objective)
        if not objective.finite:
            return stream.start(objective, x, options)
        wanted = next_size(objective, xp.int32(0 if self._subsample else objective.max_chunks))
        pairs = max(
            2, min(self._pairs, sizes.entries(objective.layout, self.memory_bytes) // len(x))
        )
        curvature = Curvature.empty(self._shape(objective), pairs, x)
        course = Course.start(x, curvature, Verdict.none(x))
        drawing = (
            stream.start(objective, x, options).memory if objective.size >= self._vast else None
        )
        zero, no = xp.zeros((), x.dtype), xp.bool_(False)
        memory = Memory(Sampling.start(x, wanted), course, zero, no, drawing)
        return Iterate.start(x, transition.initial_state(trial.RULE, x.dtype, xp), memory)

    def _rebuilt(self, objective: Objective, core: Iterate, gradient_size: Any) -> Iterate:
        memory = self._start(objective, core.x).memory
        if not objective.finite:
            return core._replace(memory=memory)
        wanted = next_size(objective, (gradient_size - 1) // objective.examples(1))
        return core._replace(
            memory=memory._replace(sampling=memory.sampling._replace(wanted=wanted))
        )

    def _compile(self, objective: Objective, now: Iterate) -> None:
        if not objective.finite:
            stream.compile_sweep(objective, now.x, self._options(objective))
            return
        sketch.sweep(objective, now.x, Sample(0, 0), self._shape(objective).rows)
        if now.memory.sampling.wanted < objective.max_chunks:
            points, limits = np.stack([now.x, now.x]), np.zeros(3, np.int32)
            objective.call(trial.paired_change, points, limits, np.ones(4, now.x.dtype))

    def _setting(self, objective: Objective, tol: jax.Array) -> Setting:
        return Setting(objective, self._shape(objective), tol, self._accuracy)

    def _findings(self, memory: Memory | stream.Memory) -> Findings:
        if isinstance(memory, stream.Memory):
            return stream.findings(memory)
        return memory.course.verdict.findings

    def _value_error(self, memory: stream.Memory) -> jax.Array:
        return stream.value_error(memory)

    def _move(
        self, objective: Objective, now: Iterate, key: Any, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        if not objective.finite:
            return stream.move(objective, now, room, tol, self._options(objective))
        setting = self._setting(objective, tol)
        if now.memory.drawing is None:
            return move(setting, now, room)
        return vast.move(setting, now, room, self._options(objective))
