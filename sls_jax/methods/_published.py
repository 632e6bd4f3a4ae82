"""The method as published: d = −g, independent samples, Chebyshev's sizes."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from sls_jax._core import sample_sizes, transition, trees
from sls_jax._core.checks import require_between
from sls_jax._core.result import Status
from sls_jax._core.transition import Rule
from sls_jax._objective import estimates
from sls_jax._objective.estimates import Enlarged, Moments
from sls_jax._objective.mean_loss import Objective, Sample
from sls_jax.methods._base import Iterate, Method, Move
from sls_jax.methods._stopping import Monitor

_PILOT = 256  # examples that measure the curvature


class Memory(NamedTuple):
    curvature: jax.Array  # zero until it is measured
    gradient: jax.Array  # the latest trial's g
    values: jax.Array  # and its f⁰ and fˢ
    chunks: jax.Array  # in its gradient sample and its function sample
    monitor: Monitor


@dataclasses.dataclass(frozen=True)
class PaquetteScheinberg(Method):
    """The stochastic line search of Paquette and Scheinberg, taken literally.

    The defaults that have units come from L, the curvature along the first gradient.

    Attributes:
        p_g: The probability with which ‖g − ∇f‖ ≤ κ_g α‖g‖.
        p_f: The probability with which f⁰ and fˢ are both within ε_f α²‖g‖².
        kappa_g: κ_g. By default L/2.
        eps_f: ε_f. By default L/2.
        gradient_variance: A bound on E‖∇f̃ − ∇f‖² for one example. By default it is estimated.
        value_variance: A bound on the variance of one example's loss. By default it is estimated.
        init_alpha: The first step size. By default 1/L.
        max_alpha: The largest step size. By default 16/L.
        init_delta: The first δ. By default δ² starts at the first predicted decrease.
        theta: The fraction of the predicted decrease that a trial must achieve.
        gamma: The factor by which α and δ² grow and shrink.
    """

    p_g: float = 0.9
    p_f: float = 0.9
    kappa_g: float | None = None
    eps_f: float | None = None
    gradient_variance: float | None = None
    value_variance: float | None = None
    init_alpha: float | None = None
    max_alpha: float | None = None
    init_delta: float | None = None
    theta: float = 0.5
    gamma: float = 2.0

    def __post_init__(self) -> None:
        Rule(init_delta=self.init_delta, theta=self.theta, gamma=self.gamma).checked()
        require_between("p_g", self.p_g, 0, 1)
        require_between("p_f", self.p_f, 0, 1)
        require_between("p_g * p_f", self.p_g * self.p_f, 0.5, 1)
        for name in ("kappa_g", "eps_f", "init_alpha", "max_alpha"):
            if getattr(self, name) is not None:
                require_between(name, getattr(self, name), 0)
        for name in ("gradient_variance", "value_variance"):
            if getattr(self, name):
                require_between(name, getattr(self, name), 0)

    def _rule(self, curvature: jax.Array) -> Rule:
        alphas = _given(self.init_alpha, 1 / curvature), _given(self.max_alpha, 16 / curvature)
        return Rule(*alphas, self.init_delta, self.theta, self.gamma)

    def _accuracies(self, curvature: jax.Array) -> tuple[jax.Array, jax.Array]:
        """κ_g and ε_f."""
        return _given(self.kappa_g, curvature / 2), _given(self.eps_f, curvature / 2)

    def _start(self, objective: Objective, x: jax.Array) -> Iterate:
        units = (self.kappa_g, self.eps_f, self.init_alpha, self.max_alpha)
        curvature = jnp.asarray(None not in units, x.dtype)  # no need to measure what is unused
        values, chunks = jnp.zeros(2, x.dtype), jnp.ones(2, jnp.int32)
        memory = Memory(curvature, jnp.zeros_like(x), values, chunks, Monitor.start(x))
        return Iterate.start(x, transition.initial_state(self._rule(curvature), x.dtype), memory)

    def _move(
        self, objective: Objective, now: Iterate, key: jax.Array, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        return lax.cond(
            now.memory.curvature == 0,
            lambda: self._calibrate(objective, now, key, room),
            lambda: self._trial(objective, now, key, room, tol),
        )

    def _calibrate(
        self, objective: Objective, now: Iterate, key: jax.Array, room: jax.Array
    ) -> tuple[Iterate, Move]:
        value, curvature, cost = measure_curvature(objective, now.x, key, room)
        search = transition.initial_state(self._rule(curvature), now.x.dtype)
        calibrated = Iterate(now.x, value, search, now.memory._replace(curvature=curvature))
        status, none = Status.first((Status.BUDGET, cost == 0)), jnp.int32(0)
        move = Move(jnp.bool_(False), cost, status, jnp.zeros_like(value), none, none)
        return trees.select(cost > 0, calibrated, now), move

    def _trial(
        self, objective: Objective, now: Iterate, key: jax.Array, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        x, _, search, memory = now
        rule = self._rule(memory.curvature)
        gradient_key, value_key = jax.random.split(key)

        drawn = self._draw_gradient(objective, now, gradient_key, room)
        value, gradient = drawn.moments.mean[0], drawn.moments.mean[1:]
        slope, trial = -gradient @ gradient, x - search.alpha * gradient
        usable = jnp.isfinite(value) & jnp.isfinite(slope) & jnp.any(gradient != 0)

        left = jnp.where(drawn.sufficient & usable, room - drawn.cost, 0)
        tested = self._draw_values(objective, now, trial, slope, value_key, left)
        before, after, change = jnp.where(usable, tested.moments.mean, value)
        slack = transition.round_off(before)
        success = transition.sufficient_decrease(rule, search, change, slope, slack)
        search = transition.advance(rule, search, slope, success, usable)

        size = objective.examples(drawn.chunks)
        error = self._gradient_variance(drawn.moments) / size
        error = jnp.where(objective.is_exact(drawn.chunks), 0, error)
        decrease = jnp.where(search.accepted, -change, 0)
        monitor, status = memory.monitor.observe(tol, x, before, gradient, error, decrease)
        chunks = jnp.stack([drawn.chunks, tested.chunks])
        memory = Memory(memory.curvature, gradient, jnp.stack([before, after]), chunks, monitor)
        x, value = trees.select(search.accepted, (trial, after), (x, before))

        tried = drawn.sufficient & (tested.sufficient | ~usable)
        status = jnp.where(tried, status, Status.BUDGET.code)
        sizes = size, objective.examples(tested.chunks)
        move = Move(tried, drawn.cost + tested.cost, status, jnp.sqrt(-slope), *sizes)
        return trees.select(tried, Iterate(x, value, search, memory), now), move

    def _gradient_variance(self, found: Moments) -> jax.Array:
        return _given(self.gradient_variance, found.variance[1:].sum())

    def _draw_gradient(
        self, objective: Objective, now: Iterate, key: jax.Array, room: jax.Array
    ) -> Enlarged:
        kappa_g, _ = self._accuracies(now.memory.curvature)

        def needed(found: Moments) -> jax.Array:
            variance, norm = self._gradient_variance(found), jnp.linalg.norm(found.mean[1:])
            size = sample_sizes.gradient_size(variance, now.search.alpha, norm, self.p_g, kappa_g)
            # A sample whose gradients all vanish may have missed the examples that matter.
            return jnp.where((norm == 0) & objective.finite, jnp.inf, size)

        def estimate(sample: Sample) -> Moments:
            return estimates.value_and_gradient(objective, now.x, sample)

        guess = jnp.maximum(now.memory.chunks[0] // 8, 1)
        return estimates.enlarge(objective, estimate, needed, guess, key, room)

    def _draw_values(
        self,
        objective: Objective,
        now: Iterate,
        trial: jax.Array,
        slope: jax.Array,
        key: jax.Array,
        room: jax.Array,
    ) -> Enlarged:
        _, eps_f = self._accuracies(now.memory.curvature)
        rule, alpha = self._rule(now.memory.curvature), now.search.alpha
        delta_squared = transition.delta_squared_for(rule, now.search, slope)

        def needed(found: Moments) -> jax.Array:
            variance = _given(self.value_variance, found.variance[:2].max())
            return sample_sizes.function_size(
                variance, alpha, jnp.sqrt(-slope), delta_squared, self.p_f, eps_f, self.theta
            )

        def estimate(sample: Sample) -> Moments:
            return estimates.values(objective, now.x, trial, sample)

        guess = jnp.maximum(now.memory.chunks[1] // 32, 1)
        return estimates.enlarge(objective, estimate, needed, guess, key, room, evaluations=2)


def measure_curvature(
    objective: Objective, x: jax.Array, key: jax.Array, room: jax.Array
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """The value, a positive curvature along the gradient, and their cost (zero without room)."""
    chunks = objective.chunks_for(_PILOT)
    pilot = Sample(0, jnp.where(2 * objective.examples(chunks) <= room, chunks, 0), key)
    mean = estimates.value_and_gradient(objective, x, pilot).mean
    curvature = estimates.curvature(objective, x, mean[1:], pilot)
    # Where the loss is linear, settle for a first step of unit length.
    for fallback in (jnp.linalg.norm(mean[1:]), 1):
        curvature = jnp.where(jnp.isfinite(curvature) & (curvature > 0), curvature, fallback)
    return mean[0], curvature, 2 * objective.examples(pilot.stop)


def _given(option: float | None, default: jax.Array) -> jax.Array:
    return default if option is None else jnp.asarray(option, default.dtype)
