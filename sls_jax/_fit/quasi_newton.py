"""A quasi-Newton model: L-BFGS pairs, with the sketched preconditioner B as the initial matrix.

Nocedal and Wright, Numerical Optimization (2nd edition), section 7.2, with H⁰ = γB⁻¹ for γI.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import cond, head, indices, namespace, select, with_row
from sls_jax._fit.box import Box, active_set_step, projected_gradients
from sls_jax._fit.lbfgs import Pairs
from sls_jax._fit.preconditioner import Preconditioner, Shape
from sls_jax._fit.sketch import Sketch
from sls_jax._objective.constraints import ActiveSet

# A low-rank factorisation takes rows² products of two rows. A trial takes as long as so many:
_PER_EXAMPLE, _PER_ROW = 4, 128
_SCALE_RANGE = 100


class Preconditioning(NamedTuple):
    """A model of the Hessian. Only the number of products depends on how good it is."""

    solve: Callable[[jax.Array], jax.Array]
    scale: jax.Array  # its Jacobi scaling, times any number


class PredictedGap(NamedTuple):
    """What the model says about the present point, in the units of the loss."""

    remaining: jax.Array  # f − f* on the sample in hand. Infinite before any curvature is known
    sampling_error: jax.Array  # how far one example's optimum lies above the true one


class Curvature(NamedTuple):
    pairs: Pairs
    preconditioner: Preconditioner
    stretch: jax.Array  # lengthens the direction for as long as no positive curvature is met
    staleness: jax.Array  # reaches 1 when a new factorisation has been earned

    @classmethod
    def empty(cls, shape: Shape, pairs: int, x: jax.Array) -> "Curvature":
        one = namespace(x).ones((), x.dtype)
        return cls(Pairs.empty(pairs, x), Preconditioner.empty(shape, x), one, 0 * one)

    def with_pair(
        self, shape: Shape, step: jax.Array, change: jax.Array, accepted: jax.Array, free: Any
    ) -> "Curvature":
        xp, pairs, old = namespace(step), self.pairs.with_pair(step, change), self.preconditioner
        added = pairs.added > self.pairs.added

        def informed() -> Preconditioner:
            step, change = (free * vector for vector in pairs.latest())
            return old.informed(shape, step, old.solve(shape, change, free))

        stretch = xp.where(accepted, xp.minimum(4 * self.stretch, 1e30), self.stretch)
        return Curvature(
            pairs, cond(added, informed, lambda: old), xp.where(added, 1, stretch), self.staleness
        )

    def with_sketch(
        self,
        shape: Shape,
        sketch: Sketch,
        current: jax.Array,
        new_sample: jax.Array,
        factorise: bool,
    ) -> "Curvature":
        """Use a sketch if it is of the `current` point, and if that is worth the time."""
        xp, old = namespace(sketch.value), self.preconditioner
        rows = sketch.filled.astype(sketch.value.dtype)
        staleness = self.staleness + (_PER_EXAMPLE * sketch.examples + _PER_ROW * rows) / rows**2
        due = current & (new_sample | (staleness >= 1) | shape.dense)

        def renewed() -> Preconditioner:
            new = cond(due, lambda: old.refreshed(shape, sketch, new_sample), lambda: old)
            return new.refitted(shape).factorised(shape) if factorise else new.refitted(shape)

        new = cond((due | shape.dense) & (due | (old.filled > 0)), renewed, lambda: old)
        return self._replace(preconditioner=new, staleness=xp.where(due, 0, staleness))

    def forgetting(self) -> "Curvature":
        pairs = Pairs.empty(len(self.pairs.steps), self.pairs.steps[0])
        return self._replace(pairs=pairs, stretch=namespace(self.stretch).ones_like(self.stretch))

    def plan(
        self,
        shape: Shape,
        x: jax.Array,
        value: jax.Array,
        gradient: jax.Array,
        active: ActiveSet | None,
    ) -> tuple["Curvature", jax.Array, PredictedGap]:
        """The next direction, and the gap that it predicts."""
        xp, known, model = namespace(x), self.pairs.added > 0, self
        free: Any = True
        if active is not None:
            gradient, free = active.gradient, active.free
            model = self._within(shape, free)
        scale = self._scale(shape, model.preconditioner, value, gradient, free)
        direction = model._newton(shape, gradient, scale, free)
        predicted = -direction @ gradient / 2
        if active is not None:
            inside = model._by_active_set if shape.dense else self._by_projected_gradients
            direction = inside(shape, free, scale, direction, gradient, Box.around(x, active))
        preconditioner = model.preconditioner
        remaining = xp.where(known & (predicted >= 0), predicted, np.inf)
        gap = PredictedGap(
            remaining=xp.where((gradient == 0).all(), 0, remaining),
            sampling_error=scale
            * (preconditioner.variances @ (free / preconditioner.diagonal))
            / 2,
        )
        direction = xp.where(xp.isfinite(predicted), direction, 0)
        return self._replace(preconditioner=preconditioner), direction, gap

    def preconditioning(self, shape: Shape, free: jax.Array) -> Preconditioning:
        """The model among the `free` parameters, for a Krylov solve."""
        xp = namespace(free)
        model = cond(free.all(), lambda: self, lambda: self._within(shape, free))
        inner, one = model.preconditioner, xp.ones_like(self.stretch)
        scale = self._scale(shape, inner, one, xp.ones_like(inner.unit), free)
        scale = xp.where(scale > 0, scale, 1)

        def solve(vector: jax.Array) -> jax.Array:
            return -model._newton(shape, vector, scale, free) / self.stretch

        return Preconditioning(solve, 1 / (inner.unit * xp.sqrt(inner.diagonal)))

    def _scale(
        self, shape: Shape, inner: Preconditioner, value: jax.Array, gradient: jax.Array, free: Any
    ) -> jax.Array:
        """B⁻¹ is scaled to the latest pair. Without one, the direction aims to halve |f|."""
        xp, known, (step, change) = namespace(gradient), self.pairs.added > 0, self.pairs.latest()
        probe = xp.where(known, change, gradient)
        aim = xp.where(known, abs((free * step) @ change), xp.where(value == 0, 1, abs(value)) / 2)
        scale = aim / (probe @ inner.solve(shape, probe, free))
        # One stiff direction in that pair would make every other step vanish. The scale that the
        # pair's step gives does not suffer so, and bounds it from below.
        stiffness = (free * step) @ inner.times(shape, free * step)
        scale = xp.where(known, xp.maximum(scale, stiffness / aim / _SCALE_RANGE), scale)
        return xp.where(xp.isfinite(scale), scale, 0)

    def _within(self, shape: Shape, free: jax.Array) -> "Curvature":
        preconditioner = self.preconditioner.factorised(shape, free)
        return self._replace(pairs=self.pairs.within(free), preconditioner=preconditioner)

    def _newton(self, shape: Shape, gradient: jax.Array, scale: jax.Array, free: Any) -> jax.Array:
        def initial(vector: jax.Array) -> jax.Array:
            return scale * self.preconditioner.solve(shape, vector, free)

        return self.stretch * self.pairs.direction(gradient, initial)

    def _by_active_set(
        self, shape: Shape, free: Any, scale: Any, step: jax.Array, gradient: jax.Array, box: Box
    ) -> jax.Array:
        """The step within the box, if B is dense."""
        xp = namespace(step)

        def one_by_one() -> jax.Array:
            root = xp.sqrt(scale) * self.preconditioner.inverse_root(free)
            return active_set_step(step, self.pairs.updated(root), box)

        inside = cond((xp.clip(step, *box) != step).any(), one_by_one, lambda: step)
        return select(xp.clip(inside, *box) @ gradient < 0, inside, step)

    def _by_projected_gradients(
        self, shape: Shape, free: Any, scale: Any, step: jax.Array, gradient: jax.Array, box: Box
    ) -> jax.Array:
        """The step within the box, if B has low rank. It needs only products with B."""
        xp, inner, used = namespace(step), self.preconditioner, indices(free)
        products = inner.times(shape, self.pairs.steps) / scale
        added, removed = (rows[:, used] for rows in self.pairs.corrections(products))
        units, ridge = inner.unit[used] / xp.sqrt(scale), inner.ridge[used]
        rows = head(inner.covariance, inner.filled)[:, used]

        def times(vector: jax.Array) -> jax.Array:
            initial = units * (rows @ (units * vector) @ rows + ridge * (units * vector))
            return (initial + added @ vector @ added - removed @ vector @ removed) / self.stretch

        narrow = Box(*(xp.where(free, edge, 0)[used] for edge in box))
        roots = units * xp.sqrt(inner.diagonal[used] / self.stretch)
        inside = projected_gradients(times, gradient[used], roots, step[used], narrow)
        inside = with_row(0 * step, used, inside)
        return select(inside @ gradient < 0, inside, step)
