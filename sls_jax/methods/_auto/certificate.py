"""Whether a run may end, and with which status. The model proposes, and the probes confirm."""

from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core import transition
from sls_jax._core.backend import namespace, with_row
from sls_jax._core.result import Status
from sls_jax.methods._auto import probes
from sls_jax.methods._auto.curvature import Outlook
from sls_jax.methods._auto.preconditioner import Preconditioner
from sls_jax.methods._auto.sketch import Sketch
from sls_jax.methods._base import Findings
from sls_jax.methods._stopping import tolerated_gap

CAUTION = 8  # a quasi-Newton model underestimates f − f*, for it has not seen every direction
_BLURRED = 300  # epsilons of the loss that rounding may cost, before the dtype is the limit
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
        self, value: jax.Array, remaining: jax.Array, decrease: jax.Array, new_sample: jax.Array
    ) -> "Tally":
        xp = namespace(value)
        marks = xp.array([value + transition.round_off(value), 2 * remaining])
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


class Certificate(NamedTuple):
    """The probes that remain to be made, and the status if they all pass."""

    steps: jax.Array  # one row for each kind of probe
    status: jax.Array  # running, unless a check is under way
    allowed: jax.Array
    scale: jax.Array
    spread: jax.Array
    findings: Findings

    @classmethod
    def none(cls, x: jax.Array) -> "Certificate":
        xp = namespace(x)
        steps, zero = xp.zeros((probes.COUNT, len(x)), x.dtype), xp.zeros((), x.dtype)
        findings = Findings(*(xp.zeros(len(x), bool) for _ in Findings._fields))
        return cls(steps, xp.int32(Status.RUNNING.code), zero, zero, xp.zeros_like(x), findings)

    @classmethod
    def proposed(
        cls,
        settled: jax.Array,
        x: jax.Array,
        origin: jax.Array,
        value: jax.Array,
        gradient: jax.Array,
        free: Any,
        sketch: Sketch,
        model: Preconditioner,
        outlook: Outlook,
        tol: jax.Array,
        allowed: jax.Array,
    ) -> "Certificate":
        """For a run that has `settled`, or else stalled."""
        xp, columns = namespace(x), probes.Columns.of(sketch, free)
        # One stiff direction makes the model's scale collapse. For a sum of squares or a
        # likelihood, the spread of the loss is another measure of it.
        scale = xp.maximum(outlook.scale, xp.minimum(sketch.value_spread, abs(value)))
        lower, murky = probes.towards_a_lower_loss(columns, sketch, model, gradient, scale, allowed)
        idle = probes.without_effect(columns, model, x, origin, gradient, free)
        steps = xp.concatenate([xp.where(settled, lower, 0), xp.stack(idle)])

        cancels = probes.norm(columns.spread * x) > _CANCELLED * columns.scatter(x)
        coarse = blurred(tol, value, sketch, outlook) & (cancels | ~exact_fit(value, outlook))
        blame = xp.where(coarse, outlook.rounding, (columns.spread * lower[probes.TWINS]) ** 2)
        imprecise = murky | ((coarse | ~settled) & (blame > blame.max() / 100))
        status = Status.first(
            (Status.PRECISION, imprecise.any()), (Status.CONVERGED, settled), (Status.STALLED, True)
        )
        findings = cls.none(x).findings._replace(imprecise=imprecise)
        return cls(steps, status, allowed, scale, columns.spread, findings)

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

    def after_probe(
        self, step: jax.Array, gradient: jax.Array, change: jax.Array, rise: jax.Array
    ) -> "Certificate":
        """Over `step`, the gradient changed by `change` and the loss by `rise`."""
        xp, kind, (imprecise, flat, unused) = namespace(step), self.kind, self.findings
        finite = xp.isfinite(rise) & xp.isfinite(change).all()
        seeking = kind < probes.ONWARDS
        gain = probes.gain(kind, step, gradient, change, self.spread, self.scale)
        # Outside the loss's domain, try again with a shorter step.
        again = seeking & ~finite & (-(step @ gradient) > self.allowed)
        refuted = seeking & ~again & ~(finite & (gain <= self.allowed))

        flat |= (kind == probes.ONWARDS) & (step != 0) & (rise <= self.allowed)
        unused |= (kind == probes.UNUSED) & (step != 0) & (change == 0)
        pointless = flat.any() | (unused.all() & (self.status == Status.CONVERGED.code))
        status = xp.where(pointless, Status.NO_EFFECT.code, self.status)
        return self._replace(
            steps=with_row(self.steps, kind, xp.where(again, step / 4, 0)),
            status=xp.where(refuted, Status.RUNNING.code, status),
            findings=Findings(imprecise & ~refuted, flat, unused),
        )
