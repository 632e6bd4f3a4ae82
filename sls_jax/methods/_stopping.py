"""When to stop: the meaning of `tol`, and two ways to tell that it is met."""

from typing import NamedTuple

import jax
import jax.numpy as jnp

from sls_jax._core import transition, trees
from sls_jax._core.result import Status
from sls_jax._core.types import Scalar

_IDLE_LIMIT = 200  # α crosses the whole range of float32 in fewer steps
_CAUTION = 8  # a quasi-Newton model underestimates f − f*, for it has not seen every direction


def tolerated_gap(tol: Scalar, value: jax.Array, decrease: jax.Array) -> jax.Array:
    """`tol` times the smaller of |f| and the decrease so far, ignoring one that is round-off."""
    size, eps = abs(value), jnp.finfo(value.dtype).eps
    scale = jnp.where(decrease <= transition.round_off(value), size, jnp.minimum(size, decrease))
    return jnp.maximum(tol * scale, jnp.minimum(tol, eps) * (size + eps * decrease))


class _Anchor(NamedTuple):
    x: jax.Array
    gradient: jax.Array
    decrease: jax.Array


class Monitor(NamedTuple):
    """Estimates f − f* as ‖∇f‖²/2μ for a method that has no model of the curvature.

    μ is the curvature between now and a point from the first half of the run. Progress over so
    long a stretch lies along the flat directions, where the remaining decrease is. Flatter ones
    may yet be unseen, so the decrease over that stretch is added.
    """

    older: _Anchor
    newer: _Anchor
    steps: jax.Array
    idle: jax.Array  # trials since the last one that measurably lowered the loss
    decrease: jax.Array
    curvature: jax.Array

    @classmethod
    def start(cls, x: jax.Array) -> "Monitor":
        anchor = _Anchor(x, jnp.zeros_like(x), jnp.zeros((), x.dtype))
        return cls(anchor, anchor, jnp.int32(0), jnp.int32(0), *jnp.zeros(2, x.dtype))

    def observe(
        self,
        tol: Scalar,
        x: jax.Array,
        value: jax.Array,
        gradient: jax.Array,
        gradient_error: jax.Array,
        decrease: jax.Array,
    ) -> tuple["Monitor", jax.Array]:
        """Take note of a trial from `x`, and return a status code.

        `gradient_error` is the mean squared error of `gradient`, and `decrease` is zero for a
        trial that was rejected.
        """
        here, steps = _Anchor(x, gradient, self.decrease), self.steps + 1
        renew = (steps & (steps - 1)) == 0
        older = trees.select(steps == 1, here, trees.select(renew, self.newer, self.older))
        idle = jnp.where(decrease > transition.round_off(value), 0, self.idle + 1)
        moved = x - older.x
        curvature = (gradient - older.gradient) @ moved / (moved @ moved)
        # Once the whole stretch is round-off, it shows no curvature.
        blind = self.decrease - older.decrease <= transition.round_off(value)
        curvature = jnp.where(blind & (self.curvature > 0), self.curvature, curvature)
        newer = trees.select(renew, here, self.newer)
        monitor = Monitor(older, newer, steps, idle, self.decrease + decrease, curvature)

        squared = (jnp.linalg.norm(gradient) + 2 * jnp.sqrt(gradient_error)) ** 2
        remaining = jnp.where((curvature > 0) & (steps > 16), squared / curvature / 2, jnp.inf)
        remaining += monitor.decrease - older.decrease
        stationary = (squared == 0) & ((monitor.decrease > 0) | (value == 0))
        converged = stationary | (remaining <= tolerated_gap(tol, value, monitor.decrease))
        return monitor, Status.first(
            (Status.NOT_FINITE, ~trees.all_finite((value, gradient))),
            (Status.CONVERGED, converged),
            (Status.STALLED, idle >= _IDLE_LIMIT),
        )


class Outlook(NamedTuple):
    """What a model of the curvature says about the present point, in the units of the loss."""

    remaining: jax.Array  # f − f* on the sample in hand. Infinite before any curvature is known
    sampling_error: jax.Array  # how far that sample's optimum lies above the true one
    resolution: jax.Array  # what rounding the parameters costs
    spread: jax.Array  # the standard deviation of each entry of one example's gradient


class Certificate(NamedTuple):
    """Judges a method that has a model of the curvature, without taking the model's word for it.

    Under too much damping the model sees nothing left to gain, so it is asked to look once more
    with none. At a kink it sees nothing either, so the gradient must also be small, entry by entry,
    beside its own spread or its largest value so far.
    """

    peak: jax.Array
    decrease: jax.Array
    previous: jax.Array  # the last estimate of f − f*
    records: jax.Array  # the lowest value and the lowest such estimate that counted as progress
    idle: jax.Array  # moves since then
    doubting: jax.Array  # whether the model should drop its damping for the next move
    checked_at: jax.Array  # the decrease when it last did

    @classmethod
    def start(cls, x: jax.Array) -> "Certificate":
        never = jnp.full(2, jnp.inf, x.dtype)
        peak, decrease = jnp.zeros_like(x), jnp.zeros((), x.dtype)
        return cls(peak, decrease, never[0], never, jnp.int32(0), jnp.bool_(False), -never[0])

    def observe(
        self,
        tol: Scalar,
        value: jax.Array,
        gradient: jax.Array,
        outlook: Outlook,
        decrease: jax.Array,
        new_sample: jax.Array,
    ) -> tuple["Certificate", jax.Array, jax.Array]:
        """Also say whether `tol` is met on the sample in hand, and whether it is met in truth."""
        eps = jnp.finfo(value.dtype).eps
        now = jnp.stack([value, outlook.remaining])
        marks = jnp.stack([value + transition.round_off(value), 2 * outlook.remaining])
        better = (marks < self.records) | new_sample
        decrease = self.decrease + decrease
        allowed = tolerated_gap(tol, value, decrease) + _CAUTION * outlook.resolution
        checked_at = jnp.where(self.doubting, decrease, self.checked_at)
        checked = decrease - checked_at <= allowed
        certificate = Certificate(
            peak=jnp.maximum(self.peak, abs(gradient)),
            decrease=decrease,
            previous=outlook.remaining,
            records=jnp.where(better, now, self.records),
            idle=jnp.where(better.any(), 0, self.idle + 1),
            doubting=~checked & (_CAUTION * outlook.remaining <= allowed),
            checked_at=checked_at,
        )

        scales = jnp.maximum(certificate.peak, outlook.spread)
        largest = scales.max()
        # The floor excuses entries that are nothing but round-off.
        relative = gradient / jnp.maximum(scales, eps**0.5 * largest)
        size = relative @ relative / len(relative)
        small = size <= jnp.maximum(tol, eps)
        # With no gradient anywhere, ever, a flat loss cannot be told from a minimum.
        stationary = jnp.where(largest > 0, size == 0, value == 0)

        remaining = _CAUTION * jnp.maximum(outlook.remaining, self.previous)
        remaining = jnp.where(stationary, 0, jnp.where(small & checked, remaining, jnp.inf))
        return certificate, remaining <= allowed, remaining + 2 * outlook.sampling_error <= allowed
