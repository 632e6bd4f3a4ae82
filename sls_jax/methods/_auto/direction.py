"""Which direction the default method tries: the cheap one of L-BFGS, or the certificate's.

The certificate examines the point when the cheap model sees nothing left, or has stopped paying.
If the point fails, the trials follow the step that refuted it.
"""

from typing import NamedTuple

import jax

from sls_jax._core.backend import cond, namespace
from sls_jax._core.result import Status
from sls_jax._core.transition import LinesearchState, round_off
from sls_jax._fit.quasi_newton import Curvature
from sls_jax._stopping.certificate import Verdict
from sls_jax.methods import _newton
from sls_jax.methods._newton import Tally

PATIENCE = 12  # trials with no progress, after which a direction or a sample is given up


class Course(NamedTuple):
    curvature: Curvature
    cheap: jax.Array  # its direction
    rate: jax.Array  # what its latest trials gained, each
    trials: Tally
    wait: jax.Array  # cheap trials before the next examination
    verdict: Verdict  # of the latest one
    following: jax.Array  # whether the trials follow that verdict's step
    gained: jax.Array  # by them
    examinations: Tally

    @classmethod
    def start(cls, x: jax.Array, curvature: Curvature, verdict: Verdict) -> "Course":
        xp, tally = namespace(x), Tally.start(x)
        zero, wait = xp.zeros((), x.dtype), _wait(verdict.passes)
        return cls(curvature, 0 * x, zero, tally, wait, verdict, xp.bool_(False), zero, tally)

    def direction(self, alpha: jax.Array) -> jax.Array:
        def refuting() -> jax.Array:
            return _newton.direction(self.verdict, self.curvature.preconditioner.unit, alpha)

        return cond(self.following, refuting, lambda: self.cheap)

    def examined(self, verdict: Verdict, value: jax.Array) -> tuple["Course", jax.Array]:
        """Also returns a status code."""
        xp = namespace(value)
        tally = self.examinations.after(value, round_off(value), verdict.gap)
        ends = (verdict.status == Status.CONVERGED.code) | (tally.idle >= _newton.FRUITLESS)
        # A run that has ended may be given a new tolerance, and must then go on.
        course = self._replace(
            trials=self.trials._replace(idle=0 * tally.idle),
            wait=_wait(verdict.passes),
            verdict=verdict,
            following=~ends & (verdict.parts != 0).any(),
            gained=0 * value,
            examinations=tally._replace(idle=xp.where(ends, 0, tally.idle)),
        )
        return course, xp.where(ends, verdict.status, Status.RUNNING.code)

    def tried(
        self, search: LinesearchState, decrease: jax.Array, kept: jax.Array, exact: jax.Array
    ) -> "Course":
        """After a trial at whose end the share `kept` of the slope was left."""
        xp, gained = namespace(decrease), self.gained + decrease

        def followed() -> Course:
            following = _newton.goes_on(search, kept, self.gained > 0)
            pays = gained > self.rate * self.verdict.passes.astype(gained.dtype)
            wait = xp.where(pays & ~following, 0, self.wait)
            return self._replace(following=following, gained=gained, wait=wait)

        def cheaply() -> Course:
            return self._replace(rate=(self.rate + decrease) / 2, wait=self.wait - exact)

        return cond(self.following, followed, cheaply)


def _wait(passes: jax.Array) -> jax.Array:
    """Examinations that do not pay take at most half of the passes."""
    return passes + 2 * PATIENCE
