"""Whether a run may end, and with which status. The model proposes, and the probes confirm."""

from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core import transition
from sls_jax._core.backend import cond, namespace, with_row
from sls_jax._core.result import Status
from sls_jax._curvature.preconditioner import Preconditioner
from sls_jax._curvature.quasi_newton import Outlook
from sls_jax._curvature.sketch import Sketch
from sls_jax.methods._auto import probes, saddle
from sls_jax.methods._base import Findings
from sls_jax.methods._stopping import tolerated_gap

CAUTION = 8  # a quasi-Newton model underestimates f − f*, for it has not seen every direction
_WALL = 0.2  # a parabola bends by ½ of the change of its slope, a quartic by ¼ and a kink by 1
_BLURRED = 64  # epsilons of the loss that rounding may cost: in float32, `allowed` stays under 1e-4
_RETRIES = 4  # of one kind of probe: it left the loss's domain, or is part of a search
_CANCELLED = 1000  # terms so many times larger than their sum make even an exact fit suspect


class Tally(NamedTuple):
    """The progress of a run."""

    decrease: jax.Array
    records: jax.Array  # the lowest value, and the lowest estimate of f − f*, that were progress
    idle: jax.Array  # moves since then

    @classmethod
    def start(cls, x: jax.Array) -> "Tally":
        xp = namespace(x)
        return cls(xp.zeros((), x.dtype), xp.full(2, np.inf, x.dtype), xp.int32(0))

    def after(
        self,
        value: jax.Array,
        slack: jax.Array,
        remaining: jax.Array,
        decrease: jax.Array,
        new_sample: jax.Array,
    ) -> "Tally":
        """A value that is lower by no more than its round-off, `slack`, is no progress."""
        xp = namespace(value)
        marks = xp.array([value + slack, 2 * remaining])
        better = (marks < self.records) | new_sample
        records = xp.where(better, xp.array([value, remaining]), self.records)
        return Tally(self.decrease + decrease, records, xp.where(better.any(), 0, self.idle + 1))

    def allowed(
        self, tol: jax.Array, value: jax.Array, sketch: Sketch, outlook: Outlook
    ) -> jax.Array:
        """The f − f* that counts as converged. No point is nearer than its rounding."""
        xp = namespace(value)
        # A constant that is added to the loss must not loosen the tolerance.
        varying = xp.array(
            [sketch.value_spread, self.decrease, CAUTION * transition.round_off(value)]
        )
        size = xp.minimum(abs(value), varying.max())
        return tolerated_gap(tol, size, self.decrease) + CAUTION * outlook.rounding.sum()


def blurred(tol: jax.Array, value: jax.Array, sketch: Sketch, outlook: Outlook) -> jax.Array:
    """Whether rounding the parameters costs too much for any point to be called the optimum."""
    xp, eps = namespace(value), np.finfo(value.dtype).eps
    size = xp.maximum(abs(value), sketch.value_spread)
    return outlook.rounding.sum() > xp.maximum(tol, _BLURRED * eps) * size


def exact_fit(value: jax.Array, outlook: Outlook) -> jax.Array:
    """Whether the loss is itself no more than rounding."""
    return abs(value) <= CAUTION * outlook.rounding.sum()


class Candidate(NamedTuple):
    """A point at which a run might end, and what is known there."""

    x: jax.Array
    origin: jax.Array
    value: jax.Array
    gradient: jax.Array  # zero for the entries that are not `free`
    free: Any
    sketch: Sketch
    model: Preconditioner
    outlook: Outlook


class Certificate(NamedTuple):
    """The probes that remain to be made, and the status if they all pass."""

    steps: jax.Array  # one row for each kind of probe
    status: jax.Array  # running, unless a check is under way
    allowed: jax.Array
    scale: jax.Array
    spread: jax.Array
    residual: jax.Array  # the gradient, less what the DIAGONAL probes so far account for
    retries: jax.Array
    findings: Findings

    @classmethod
    def none(cls, x: jax.Array) -> "Certificate":
        xp = namespace(x)
        steps, zero = xp.zeros((probes.COUNT, len(x)), x.dtype), xp.zeros((), x.dtype)
        findings = Findings(*(xp.zeros(len(x), bool) for _ in Findings._fields))
        return cls(
            steps,
            xp.int32(Status.RUNNING.code),
            zero,
            zero,
            steps[0],
            steps[0],
            xp.int32(0),
            findings,
        )

    @classmethod
    def proposed(
        cls, candidate: Candidate, settled: jax.Array, tol: jax.Array, allowed: jax.Array
    ) -> "Certificate":
        """For a run that has `settled`, or else stalled."""
        x, origin, value, gradient, free, sketch, model, outlook = candidate
        xp, columns = namespace(x), probes.Columns.of(sketch, free)
        # C is about so many times the Hessian, for squares as for a likelihood. The model's
        # own figure will not do: one stiff direction collapses it, and damping inflates it.
        scale = xp.minimum(sketch.value_spread, xp.maximum(abs(value), outlook.scale))
        lower, tied, murky = probes.towards_a_lower_loss(
            columns, sketch, model, x, gradient, scale, allowed
        )
        idle = probes.without_effect(columns, model, x, origin, gradient, free, tied)
        awaiting_aside = xp.zeros((probes.COUNT - probes.UNUSED, len(x)), x.dtype)
        steps = xp.concatenate([xp.where(settled, lower, 0), xp.stack(idle), awaiting_aside])

        # The model's rounding also grows at a kink, so only the sketch's may blame the dtype.
        rounding = (np.finfo(x.dtype).eps * x * columns.spread) ** 2 / scale
        measured = outlook._replace(rounding=xp.where(scale > 0, rounding, 0))
        inexact = columns.cancel(x, _CANCELLED) | ~(
            exact_fit(value, outlook) | exact_fit(value, measured)
        )
        coarse = blurred(tol, value, sketch, measured) & inexact
        blame = xp.where(coarse, rounding, (columns.spread * lower[probes.TWINS]) ** 2)
        imprecise = murky | ((coarse | ~settled) & (blame > blame.max() / 100))
        status = Status.first(
            (Status.PRECISION, imprecise.any()),
            (Status.STALLED, ~settled | (blurred(tol, value, sketch, outlook) & inexact)),
            (Status.RUNNING, columns.drowned(gradient, sketch.examples) & inexact),
            (Status.CONVERGED, True),
        )
        findings = cls.none(x).findings._replace(imprecise=imprecise)
        return cls(steps, status, allowed, scale, columns.spread, gradient, xp.int32(0), findings)

    @property
    def open(self) -> jax.Array:
        return self.status != Status.RUNNING.code

    @property
    def probing(self) -> jax.Array:
        return self.open & (self.steps != 0).any()

    @property
    def kind(self) -> jax.Array:
        """That of the next probe."""
        return namespace(self.steps).argmax((self.steps != 0).any(1))

    @property
    def escaping(self) -> jax.Array:
        """Whether the next probe looks for a way down from a saddle."""
        return self.kind > probes.ASIDE

    def after_probe(
        self,
        x: jax.Array,
        step: jax.Array,
        found: Sketch,
        gradient: jax.Array,
        change: jax.Array,
        rise: jax.Array,
        slack: jax.Array,
    ) -> "Certificate":
        """Over `step` from x, the gradient changed by `change` and the loss by `rise`."""
        xp, kind, (imprecise, flat, unused) = namespace(step), self.kind, self.findings
        finite = xp.isfinite(rise) & xp.isfinite(change).all()
        seeking, escaping = kind < probes.ONWARDS, self.escaping
        gain = probes.gain(kind, step, gradient, change, self.spread, self.scale)
        # Outside the loss's domain, try again with a shorter step.
        spare = self.retries < _RETRIES
        again = (seeking | escaping) & ~finite & spare
        # A step that meets a wall, at a kink or on the side of a curved valley, proves nothing.
        curvature, bend = step @ change, rise - step @ gradient
        expected = probes.norm(self.spread * step) ** 2 / self.scale
        hopeful = (kind < probes.DIAGONAL) | ((step @ gradient) ** 2 > 2 * self.allowed * expected)
        walled = hopeful & (expected > 0) & (abs(bend - curvature / 2) > _WALL * curvature + slack)
        walled |= cond(
            kind == probes.OPPOSED,
            lambda: saddle.felt(step, self.spread, found),
            lambda: xp.bool_(False),
        )
        refuted = seeking & ~again & (walled | ~(finite & (gain <= self.allowed)))

        residual, conjugate = probes.beside_a_stiff_step(
            step, change, self.residual, self.spread, self.scale, self.allowed
        )
        following = (kind == probes.DIAGONAL) & finite & spare & (conjugate != 0).any()
        retry = xp.where(again, step / 4, xp.where(following, conjugate, 0))

        least = self.allowed + slack
        refuted |= escaping & finite & (rise < -least)
        retry = cond(
            escaping & finite & spare,
            lambda: saddle.next_step(step, change, self.spread, least),
            lambda: retry,
        )
        steps = with_row(self.steps, kind, retry)
        steps = cond(
            kind == probes.ASIDE,
            lambda: xp.concatenate(
                [steps[: probes.UNUSED], saddle.first_steps(x, step, self.spread, found)]
            ),
            lambda: steps,
        )

        # Past a minimum, however shallow, the gradient grows again.
        fading = abs(gradient + change) <= abs(gradient) + self.spread / _CANCELLED
        # Where there is none at either end, the rise is that of other parameters.
        level = (fading & (rise <= least)) | ((gradient == 0) & (change == 0))
        flat = flat | (kind == probes.ONWARDS) & (step != 0) & level
        unused = unused | (kind == probes.ASIDE) & (step != 0) & (self.spread == 0) & (change == 0)
        pointless = flat.any() | (unused.all() & (self.status == Status.CONVERGED.code))
        status = xp.where(pointless, Status.NO_EFFECT.code, self.status)
        return self._replace(
            steps=steps,
            residual=xp.where(following, residual, self.residual),
            retries=xp.where((retry != 0).any(), self.retries + 1, 0),
            status=xp.where(refuted, Status.RUNNING.code, status),
            findings=Findings(*(mask & ~refuted for mask in (imprecise, flat, unused))),
        )
