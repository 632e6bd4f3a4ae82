"""Checks a claim of convergence with a Newton step, which shares no blind spot with the method.

A gradient method cannot see a column in tiny units, or the flat direction between two collinear
ones. Conjugate gradients on the true Hessian can, with each parameter measured against the spread
of its own gradient. The step is only looked at: the iterate does not take it.
"""

import enum
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from sls_jax._core import transition, trees
from sls_jax.methods._frames import Point

_MARGIN = 4  # where the loss flattens like 1/x, a Newton step predicts a quarter of what is left
_LEAST_PRODUCTS = 64  # a check may use so many, and one more for each trial so far


class Phase(enum.IntEnum):
    RESTING = 0
    OPENING = 1  # needs the gradient at x
    SOUNDING = 2  # needs the Hessian's product with the parameters whose gradient has vanished
    SOLVING = 3  # needs its product with `direction`
    CLOSING = 4  # needs the gradient at x + step
    CONFIRMED = 5


class Confirmation(NamedTuple):
    phase: jax.Array
    chunks: jax.Array  # all of a finite set, or as much of a stream as the method's gradient used
    not_before: jax.Array  # the trial from which a claim is checked again, after one has failed
    products: jax.Array
    start: Point
    unit: jax.Array  # of each gradient entry. Zero if no example's loss depends on the parameter
    step: jax.Array
    residual: jax.Array
    direction: jax.Array
    fit: jax.Array  # the residual's squared length in the preconditioner's norm
    stiffest: jax.Array  # the largest curvature so far, in `unit`

    @classmethod
    def resting(cls, x: jax.Array) -> "Confirmation":
        counts = (jnp.int32(0) for _ in range(4))
        vectors = (jnp.zeros(shape, x.dtype) for shape in (*[x.shape] * 4, (), ()))
        return cls._make([*counts, Point.nowhere(x), *vectors])

    def claimed(self, when: jax.Array, trials: jax.Array, chunks: jax.Array) -> "Confirmation":
        when &= trials >= self.not_before
        phase = jnp.where(when, Phase.OPENING, self.phase)
        return self._replace(phase=phase, chunks=jnp.where(when, chunks, self.chunks))

    def opened(self, here: Point, spread: jax.Array, felt: jax.Array) -> "Confirmation":
        """`felt` marks the parameters that have had a gradient. They may now be on a plateau."""
        unit = jnp.hypot(jnp.where(jnp.isfinite(spread), spread, 0), here.gradient)
        silent, zero = felt & (unit == 0), jnp.zeros_like(here.x)
        return self._replace(
            phase=jnp.where(silent.any(), jnp.int32(Phase.SOUNDING), Phase.SOLVING),
            products=jnp.int32(0),
            start=here,
            unit=unit,
            step=zero,
            residual=-here.gradient,
            direction=silent.astype(zero.dtype),
            fit=jnp.full_like(here.value, jnp.inf),
            stiffest=jnp.zeros_like(here.value),
        )

    def by_unit(self, vector: jax.Array) -> jax.Array:
        """A diagonal preconditioner, for a method that has none."""
        return jnp.where(self.unit > 0, vector / self.unit / self.unit, 0)

    def multiplied(
        self,
        product: Callable[[jax.Array], jax.Array],
        solve: Callable[[jax.Array], jax.Array],
        allowed: jax.Array,
        trials: jax.Array,
    ) -> "Confirmation":
        """One product with the Hessian. `allowed` is the f − f* that is tolerated."""
        sounding, solved = self.phase == Phase.SOUNDING, solve(self.residual)
        fit = self.residual @ solved
        direction = solved + jnp.where(fit > 0, fit / self.fit, 0) * self.direction
        image = product(jnp.where(sounding, self.direction, direction))
        curvature = direction @ image
        length = jnp.where(fit == 0, 0, fit / curvature)
        step, residual = self.step + length * direction, self.residual - length * image
        stiffest = jnp.fmax(self.stiffest, curvature / jnp.sum((self.unit * direction) ** 2))
        after = self._replace(
            step=step, residual=residual, direction=direction, fit=fit, stiffest=stiffest
        )

        # What the residual would be worth along the flattest direction that the dtype can tell from
        # round-off. That lies between eps, where products fail, and eps², where gradients do.
        flattest = stiffest * jnp.finfo(fit.dtype).eps ** 1.5
        hidden = jnp.where(jnp.all(residual == 0), 0, residual @ self.by_unit(residual) / flattest)
        gain = -self.start.gradient @ step / 2
        sound = ((fit == 0) | (curvature > 0)) & (_MARGIN * gain <= allowed)
        finished = sound & (gain + hidden / 2 <= allowed / 2)
        going = finished | (sound & (self.products < _LEAST_PRODUCTS + trials))
        after = after._replace(phase=jnp.where(finished, Phase.CLOSING, self.phase))

        curved = jnp.all((self.direction == 0) | (image != 0))
        after, going = trees.select(
            sounding, (self._replace(phase=jnp.int32(Phase.SOLVING)), curved), (after, going)
        )
        after = after._replace(products=self.products + 1)
        return after._failed_unless(going, trials)

    def closed(
        self,
        there: Point,
        spread: jax.Array,
        examples: jax.Array,
        allowed: jax.Array,
        decrease: jax.Array,
        trials: jax.Array,
    ) -> "Confirmation":
        """Confirmed if the loss behaved along the step as the quadratic model said."""
        (x, value, gradient), left = self.start, abs(there.gradient)
        close = abs(there.value - value) <= allowed / 2 + transition.round_off(value)
        # One extreme example can lend a parameter a curvature that a few more steps would shed. It
        # shows as a gradient that Newton's step did not remove, as large as its standard error.
        within_noise = 2 * left * jnp.sqrt(examples.astype(x.dtype)) <= spread
        removed = 16 * left <= abs(gradient)
        alike = (spread <= transition.round_off(examples.astype(x.dtype) * left)) | (examples == 1)
        settled = within_noise | removed | (alike & (abs(self.step) <= transition.round_off(x)))
        # An exact fit leaves only round-off, which has no standard error to speak of.
        vanished = abs(value) <= transition.round_off(transition.round_off(decrease))
        confirmed = self._replace(phase=jnp.int32(Phase.CONFIRMED))
        return confirmed._failed_unless(close & (settled.all() | vanished), trials)

    def _failed_unless(self, passed: jax.Array, trials: jax.Array) -> "Confirmation":
        """The wait keeps checks to less than half of the work, and to few in all."""
        wait = jnp.maximum(self.products + 2, trials // 4)
        return self._replace(
            phase=jnp.where(passed, self.phase, Phase.RESTING), not_before=trials + wait
        )
