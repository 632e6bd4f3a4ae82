"""The default method, told what a penalised fit of wide sparse data knows in advance."""

import dataclasses
from typing import Any

import jax
import numpy as np

from sls_jax._fit.moves import Iterate
from sls_jax._objective.mean_loss import Objective
from sls_jax.methods._auto.method import Auto

LEAST_WIDTH = 4096


@dataclasses.dataclass(frozen=True)
class WideAuto(Auto):
    """Gives no parameter a smaller unit than `least_unit`, and uses every row from the start.

    `Auto` takes each parameter's unit from its gradients. But a rare word's curvature comes from
    the L2 penalty, which is the same for all, and judging it by its few rows takes more passes.
    """

    least_unit: float = 0.0

    _subsample = False  # a sample misses most of the rare words
    _pairs = 8  # on such data, using the pairs is a large part of a trial's time

    @classmethod
    def for_log_loss(cls, x: Any, l2: float) -> "WideAuto":
        """An entry below √(2·l2) adds less curvature than the penalty, whatever its size."""
        typical = np.median(abs(x.data[:: 1 + x.nnz // 1024]))
        return cls(least_unit=float(min(typical, np.sqrt(2 * l2))))

    def _start(self, objective: Objective, x: jax.Array) -> Iterate:
        start = super()._start(objective, x)
        curvature = start.memory.course.curvature
        model = curvature.preconditioner._replace(peak=0 * x + self.least_unit)
        course = start.memory.course._replace(curvature=curvature._replace(preconditioner=model))
        return start._replace(memory=start.memory._replace(course=course))
