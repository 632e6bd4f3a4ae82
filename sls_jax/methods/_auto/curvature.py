"""A model of the curvature: L-BFGS pairs on top of the sketched preconditioner."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sls_jax.methods._auto.preconditioner import Preconditioner, Shape
from sls_jax.methods._auto.sketch import Sketch
from sls_jax.methods._lbfgs import Pairs
from sls_jax.methods._stopping import Outlook

_MAX_STALE = 8  # moves between factorisations of a low-rank preconditioner
_PRODUCTS_PER_EXAMPLE = 4  # a factorisation's row products cost as much as so few evaluations


class Curvature(NamedTuple):
    pairs: Pairs
    preconditioner: Preconditioner
    stretch: jax.Array  # lengthens the direction for as long as no positive curvature is met
    staleness: jax.Array  # reaches 1 when a new factorisation has been earned

    @classmethod
    def empty(cls, shape: Shape, pairs: int, x: jax.Array) -> "Curvature":
        one = jnp.ones((), x.dtype)
        return cls(Pairs.empty(pairs, x), Preconditioner.empty(shape, x.dtype), one, 0 * one)

    @property
    def spread(self) -> jax.Array:
        return self.preconditioner.unit * jnp.sqrt(self.preconditioner.variances)

    def with_pair(
        self, shape: Shape, step: jax.Array, change: jax.Array, accepted: jax.Array
    ) -> "Curvature":
        pairs, preconditioner = self.pairs.with_pair(step, change), self.preconditioner
        added = pairs.added > self.pairs.added
        if shape.dense:
            step, change = pairs.latest()
            solved = preconditioner.solve(shape, change[None])[0]
            preconditioner = preconditioner.informed(shape, jnp.where(added, step, 0), solved)
        stretch = jnp.where(accepted, jnp.minimum(4 * self.stretch, 1e30), self.stretch)
        return Curvature(pairs, preconditioner, jnp.where(added, 1, stretch), self.staleness)

    def with_sketch(
        self, shape: Shape, sketch: Sketch, current: jax.Array, new_sample: jax.Array
    ) -> "Curvature":
        """Use a sketch if it is of the `current` point, and if that is worth the time."""
        old = self.preconditioner
        if shape.dense:
            return self._replace(preconditioner=old.refreshed(shape, sketch, current))
        earned = _PRODUCTS_PER_EXAMPLE * sketch.examples / sketch.filled**2
        staleness = self.staleness + jnp.maximum(earned, 1 / _MAX_STALE)
        due = current & (new_sample | (staleness >= 1))
        new = lax.cond(due, lambda: old.refreshed(shape, sketch, current), lambda: old)
        return self._replace(preconditioner=new, staleness=jnp.where(due, 0, staleness))

    def doubted(self, shape: Shape, when: jax.Array) -> "Curvature":
        """Only a dense C stands without damping."""
        return self._replace(preconditioner=self.preconditioner.undamped(when & shape.dense))

    def forgetting(self, when: jax.Array) -> "Curvature":
        pairs = self.pairs._replace(added=jnp.where(when, 0, self.pairs.added))
        return self._replace(pairs=pairs, stretch=jnp.where(when, 1, self.stretch))

    def plan(
        self, shape: Shape, x: jax.Array, value: jax.Array, gradient: jax.Array, noise: jax.Array
    ) -> tuple["Curvature", jax.Array, Outlook]:
        """The next direction, and the outlook for a gradient whose covariance is `noise`·C."""
        preconditioner, known = self.preconditioner, self.pairs.added > 0
        unit, diagonal = preconditioner.unit, preconditioner.diagonal
        step, change = self.pairs.latest()
        vector, weights = self.pairs.project(gradient)
        probe = jnp.where(known, change, gradient / unit)
        solved, vector = preconditioner.solve(shape, jnp.stack([probe, vector / unit]))
        # B⁻¹ is scaled to the latest pair. Without one, the direction aims to halve |f|.
        aim = jnp.where(value == 0, unit, abs(value)) / 2
        scale = jnp.where(known, 1, aim / unit / unit) / (probe @ solved)
        scale = jnp.where(jnp.isfinite(scale), scale, 0)
        direction = self.stretch * self.pairs.restore(scale * unit * vector, weights)
        if not shape.dense:  # a solve of its own in `with_pair` would read the whole sketch again
            preconditioner = preconditioner.informed(shape, jnp.where(known, step, 0), solved)

        predicted = -direction @ gradient / 2
        dimension = preconditioner.variances @ (1 / diagonal)
        rounding = (jnp.finfo(x.dtype).eps * x) ** 2 @ diagonal / scale
        outlook = Outlook(
            remaining=jnp.where(known & (predicted >= 0), predicted, jnp.inf),
            sampling_error=scale * unit * unit * dimension * noise / 2,
            resolution=jnp.where(known & (scale > 0), rounding, 0),
            spread=self.spread,
        )
        direction = jnp.where(jnp.isfinite(predicted), direction, 0)
        return self._replace(preconditioner=preconditioner), direction, outlook
