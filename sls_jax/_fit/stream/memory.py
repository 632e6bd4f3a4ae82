"""What a run on a stream keeps, and the tolerance that follows from it."""

from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core import transition
from sls_jax._core.backend import namespace
from sls_jax._fit import sizes
from sls_jax._fit.approach import RULE
from sls_jax._fit.moves import Findings, Iterate
from sls_jax._fit.preconditioner import Shape
from sls_jax._fit.quasi_newton import Curvature
from sls_jax._fit.sketch import Sketch
from sls_jax._fit.stall import StallCounter
from sls_jax._fit.tolerance import Tolerance
from sls_jax._objective.constraints import ActiveSet
from sls_jax._objective.mean_loss import Objective

MARGIN = 8  # the tolerance over the gap that noise is expected to leave
CLEAR = 4  # standard errors, beyond which an estimate is not put down to chance
PATIENCE = 24  # trials with no progress, after which the point is put to the test
_ROWS = 512  # of a sketch, at most. Each trial factorises it, and has few draws to pay for that
_LEEWAY = 10  # how far the scale of the loss may lie from that of its noise


class Options(NamedTuple):
    shape: Shape
    pairs: int  # of L-BFGS
    accuracy: float = 0.5  # a trial's standard error, in units of δ²
    absolute: bool = False  # whether `tol` is in the units of the loss
    widths: np.ndarray | None = None  # the entries that set a draw's width, on a scale like log's

    @classmethod
    def of(cls, objective: Objective, memory_bytes: int = sizes.MEMORY_BYTES) -> "Options":
        shape, groups = sizes.sketch_shape(objective, memory_bytes), objective.chunking.groups
        rows = min(shape.rows, max(_ROWS // groups, 1) * groups)
        return cls(Shape(shape.size, rows), sizes.pairs(objective.layout, memory_bytes))


class Pool(NamedTuple):
    """The recursive estimate of the gradient at the iterate, from all draws so far."""

    draws: jax.Array  # so many new ones would be as accurate
    gradient: jax.Array
    spread: jax.Array  # the standard deviation of one draw's gradient
    value_spread: jax.Array  # and of its loss

    @classmethod
    def of(cls, found: Sketch) -> "Pool":
        return cls(found.examples, found.gradient, found.spread(), found.value_spread)

    @property
    def value_error(self) -> jax.Array:
        return self.value_spread / self.draws**0.5

    @property
    def doubt(self) -> jax.Array:
        """How far each entry of the gradient may be off."""
        return CLEAR * self.spread / self.draws**0.5

    @property
    def quiet(self) -> jax.Array:
        """The entries with no noise. Sums of many equal gradients still differ by rounding."""
        return self.doubt <= transition.round_off(self.gradient)

    @property
    def noiseless(self) -> jax.Array:
        return self.quiet.all()


class Memory(NamedTuple):
    drawn: jax.Array  # chunks so far
    window: jax.Array  # chunks of the next trial
    held: jax.Array  # whether that has the same draws, because one dwarfs the rest
    pool: Pool
    loudest: jax.Array  # the largest spread that each entry of the gradient has had
    curvature: Curvature
    direction: jax.Array
    origin: jax.Array  # the start
    decrease: jax.Array  # of the loss, since then
    noise: jax.Array  # tr(H⁻¹C)/2 by the model. The optimum of n draws has a gap of this over n
    measured: jax.Array  # the same by the latest test
    ready: jax.Array  # whether the test is due
    tested: jax.Array  # draws that the test has made at this point. They are then the whole pool
    wanted: jax.Array  # draws that its next round should bring that to
    least: jax.Array  # draws that the pool needs before the next test
    doubted: jax.Array  # chunks up to the latest that was not finite at some point
    setbacks: jax.Array  # windows that were not finite at the iterate, since the noise last shrank
    stall: StallCounter
    findings: Findings


def start(objective: Objective, x: jax.Array, options: Options) -> Iterate:
    xp = namespace(x)
    zero, zeros = xp.zeros((), x.dtype), xp.zeros_like(x)
    none, no = xp.int32(0), xp.bool_(False)
    memory = Memory(
        drawn=none,
        window=xp.int32(1),
        held=no,
        pool=Pool(zero, zeros, zeros, zero),
        loudest=zeros,
        curvature=Curvature.empty(options.shape, options.pairs, x),
        direction=zeros,
        origin=x,
        decrease=zero,
        noise=zero,
        measured=zero,
        ready=no,
        tested=zero,
        wanted=zero,
        least=zero,
        doubted=none,
        setbacks=none,
        stall=StallCounter.start(x),
        findings=Findings.none(x),
    )
    return Iterate.start(x, transition.initial_state(RULE, x.dtype, xp), memory)


def changed(now: Iterate, **fields: Any) -> Iterate:
    return now._replace(memory=now.memory._replace(**fields))


class Setting(NamedTuple):
    """What is fixed during a move."""

    objective: Objective
    options: Options
    tol: jax.Array

    def allowed(self, now: Iterate) -> jax.Array:
        """The gap that is tolerated."""
        xp, memory = namespace(now.x), now.memory
        exact = Tolerance.at(self.tol, now.value, memory.decrease, memory.pool.value_spread)
        if self.objective.finite:
            return exact.gap
        if self.options.absolute:
            return self.tol
        least = xp.minimum(self.tol, np.finfo(now.x.dtype).eps) * exact.size
        return xp.fmax(self.tol * _scale(now), xp.maximum(least, np.finfo(least.dtype).tiny))

    def movable(self, x: jax.Array) -> jax.Array:
        """The entries that are neither padding nor fixed by their bounds."""
        bounds = self.objective.constraints
        real = namespace(x).arange(len(x)) < sum(self.objective.layout.sizes)
        return real if bounds is None else real & (bounds.lower < bounds.upper)

    def active_set(self, x: jax.Array, gradient: jax.Array) -> ActiveSet:
        if self.objective.constraints is not None:
            active = self.objective.constraints.active_set(x, gradient)
            return active._replace(free=active.free & self.movable(x))
        unbounded = namespace(x).full_like(x, np.inf)
        return ActiveSet(-unbounded, unbounded, gradient, self.movable(x))

    def longest(self, x: jax.Array) -> jax.Array:
        """The step in each entry beyond which no quadratic model is to be trusted."""
        xp, widths = namespace(x), self.options.widths is not None and self.options.widths
        return xp.where(widths, xp.maximum(abs(x) / 4, 1), np.inf).astype(x.dtype)

    def chunks_for(self, draws: jax.Array) -> jax.Array:
        xp, objective = namespace(draws), self.objective
        chunks = xp.ceil(draws / (objective.shards * objective.chunking.rows))
        return xp.fmin(chunks, objective.max_chunks).astype(np.int32)


def _scale(now: Iterate) -> jax.Array:
    """The smaller of |f| and the decrease, with the noise as a unit where it hides them.

    A constant in the loss must not loosen the tolerance, nor a start at the optimum make it zero.
    """
    xp, memory, pool = namespace(now.x), now.memory, now.memory.pool
    noise = xp.where(memory.tested > 0, memory.measured, memory.noise)
    scales = xp.array([abs(now.value), memory.decrease])
    clear = scales > 3 * xp.array([pool.value_error, 2 * noise / pool.draws])
    unit = noise / len(now.x)
    unit = xp.where(clear.any(), unit, xp.minimum(unit, pool.value_spread))
    scales = xp.where(clear, scales, xp.maximum(scales, unit / _LEEWAY))
    return xp.minimum(scales.min(), _LEEWAY * xp.fmax(noise, pool.value_spread))
