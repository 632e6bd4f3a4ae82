"""What the parts of the default method share during one move."""

from typing import NamedTuple

import jax
import numpy as np

from sls_jax._core import transition
from sls_jax._core.backend import namespace, norm
from sls_jax._fit import sketch
from sls_jax._fit.moves import Iterate
from sls_jax._fit.preconditioner import Shape
from sls_jax._fit.sketch import Sketch
from sls_jax._fit.tolerance import Tolerance
from sls_jax._objective.constraints import Face
from sls_jax._objective.mean_loss import Objective, Sample

_MAX_CANCELLATION = 1e3  # more slack than this would let the loss rise visibly


class Setting(NamedTuple):
    objective: Objective
    shape: Shape
    tol: jax.Array
    accuracy: float  # the test's standard error, in units of δ²

    def tolerance(self, now: Iterate) -> Tolerance:
        estimate = now.memory.sampling.estimate
        return Tolerance.at(self.tol, now.value, now.memory.decrease, estimate.value_spread)

    def swept(self, point: jax.Array, sample: Sample) -> Sketch:
        """Its value has the L1 penalty, and is NaN if the gradient is not finite."""
        constraints = self.objective.constraints
        found = sketch.sweep(self.objective, point, sample, self.shape.rows)
        penalty = 0 if constraints is None else constraints.penalty(point)
        return found._replace(value=found.value + penalty + (0 * point) @ found.gradient)

    def chunks_for(self, examples: jax.Array) -> jax.Array:
        xp, objective = namespace(examples), self.objective
        chunks = xp.ceil(examples / objective.examples(1))
        return xp.minimum(chunks, objective.max_chunks).astype(np.int32)

    def face(self, now: Iterate) -> Face | None:
        constraints, gradient = self.objective.constraints, now.memory.sampling.estimate.gradient
        return None if constraints is None else constraints.face(now.x, gradient)


def slack(now: Iterate, halted: jax.Array | bool = False) -> jax.Array:
    """The round-off of the loss, from the size of the terms that it may be the difference of."""
    xp, (x, value, _, memory), estimate = namespace(now.x), now, now.memory.sampling.estimate
    by_parameters = norm(x * estimate.spread) / xp.sqrt(estimate.examples)
    # They may also be as large as the first loss. Suspect that only once progress halts, for it
    # lets the slopes decide more of the trials.
    cancelled = xp.where(halted, xp.minimum(memory.decrease, _MAX_CANCELLATION * abs(value)), 0)
    return transition.round_off(abs(value) + by_parameters + cancelled)
