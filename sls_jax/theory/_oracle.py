"""Estimates that are accurate with a chosen probability and adversarial otherwise."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import ArrayLike

from sls_jax._core import transition, trees
from sls_jax._core.checks import require_between, require_count
from sls_jax._core.transition import LinesearchState, Rule
from sls_jax._core.types import PyTree, Scalar
from sls_jax._objective import tracing
from sls_jax.methods._frames import Point
from sls_jax.problems import Problem
from sls_jax.theory._constants import Constants
from sls_jax.theory._renewal import keys_for

_OUTLIER = 16.0  # a wrong gradient is up to so many times longer or shorter than the true one
_MAX_RECORDED = 10**8


@dataclasses.dataclass(frozen=True)
class Oracle:
    """Estimates that meet the assumptions with the given constants, and little more.

    With probability p_g, the gradient is off in a random direction by up to κ_g α‖g‖. Otherwise it
    points uphill, with a random length. With probability p_f, each value is off at random by up to
    ε_f α²‖g‖². Otherwise both are off in the way that harms, by as much as δ allows.

    Attributes:
        constants: p_g, p_f, κ_g and ε_f, and the θ, γ and α_max of the line search.
        goal: What wrong values aim at. "mislead" rejects steps that lower f, and accepts those that
            raise it. "stall" rejects all.
        honour_delta: Keep the mean squared error of each value within θ²δ⁴. If False, wrong values
            always get their way, which is the method without δ.
    """

    constants: Constants
    goal: str = "mislead"
    honour_delta: bool = True

    def __post_init__(self) -> None:
        if self.goal not in ("mislead", "stall"):
            raise ValueError(f"goal must be 'mislead' or 'stall', but it is {self.goal!r}.")


class Paths(NamedTuple):
    """NumPy arrays with a row for each run, and a column for each step.

    Attributes:
        gap: f − f* before the step.
        grad_norm: ‖∇f‖ before it.
        alpha: The α that it used.
        delta: The δ that it used.
        accepted: Whether it moved.
        reliable: Whether it also predicted a decrease of at least δ².
        estimate_norm: ‖g‖.
        gradient_error: ‖g − ∇f‖.
        value_error: The larger of the errors of f⁰ and fˢ.
    """

    gap: np.ndarray
    grad_norm: np.ndarray
    alpha: np.ndarray
    delta: np.ndarray
    accepted: np.ndarray
    reliable: np.ndarray
    estimate_norm: np.ndarray
    gradient_error: np.ndarray
    value_error: np.ndarray


def simulate(
    problem: Problem,
    oracle: Oracle,
    steps: int,
    *,
    runs: int = 1000,
    init_alpha: float | None = None,
    key: jax.Array | int | None = None,
) -> Paths:
    """Drive the line search with an oracle, for so many steps of many runs.

    α starts at `init_alpha`, by default 1/L or α_max if that is less, and δ² at α‖∇f‖².
    """
    require_count("steps", steps)
    require_count("runs", runs)
    if steps * runs > _MAX_RECORDED:
        raise ValueError(f"steps × runs may not exceed {_MAX_RECORDED:,}. Use stopping_times.")
    columns = _paths(*_setting(problem, oracle, init_alpha), keys_for(key, runs), steps)
    return Paths(*map(np.asarray, columns))


def stopping_times(
    problem: Problem,
    oracle: Oracle,
    epsilons: ArrayLike,
    *,
    runs: int = 1000,
    max_steps: int = 100_000,
    init_alpha: float | None = None,
    key: jax.Array | int | None = None,
) -> np.ndarray:
    """The steps until f − f* < ε, or ‖∇f‖ < ε if f is not convex: a row for each run.

    The runs are those of `simulate`. One that does not get there within `max_steps` has a time of
    infinity.
    """
    require_count("runs", runs)
    require_count("max_steps", max_steps)
    targets = np.asarray(epsilons, float)
    if not np.all(targets > 0):
        raise ValueError(f"epsilons must be positive, but they are {targets}.")
    keys, convex = keys_for(key, runs), problem.strong_convexity is not None
    times = _times(*_setting(problem, oracle, init_alpha), keys, targets, convex, max_steps)
    return np.asarray(times, float)


class _Setting(NamedTuple):
    """All that is traced, so that other constants do not compile again."""

    start: jax.Array
    values: PyTree  # what the function closes over
    minimum: Scalar
    rule: Rule
    gradient_failure: Scalar  # 1 − p_g, since float32 cannot tell p_f from 1
    value_failure: Scalar
    kappa_g: Scalar
    eps_f: Scalar
    stalls: bool
    honours_delta: bool


def _setting(
    problem: Problem, oracle: Oracle, init_alpha: float | None
) -> tuple[tracing.Program, _Setting]:
    c, start = oracle.constants, jnp.asarray(problem.start, float)
    first = 1 / problem.smoothness if init_alpha is None else init_alpha
    require_between("init_alpha", first, 0)
    function, values, _ = tracing.hoisted(problem.value, start)
    return function, _Setting(
        start=start,
        values=values,
        minimum=float(problem.minimum),
        rule=Rule(float(first), float(c.max_alpha), 1.0, float(c.theta), float(c.gamma)),
        gradient_failure=1.0 - c.p_g,
        value_failure=1.0 - c.p_f,
        kappa_g=float(c.kappa_g),
        eps_f=float(c.eps_f),
        stalls=oracle.goal == "stall",
        honours_delta=oracle.honour_delta,
    )


_Walker = tuple[Point, LinesearchState]


def _first(function: Callable, setting: _Setting) -> _Walker:
    point = Point(setting.start, *jax.value_and_grad(function)(setting.start, setting.values))
    search = transition.initial_state(setting.rule, point.x.dtype)
    return point, search._replace(delta_squared=search.alpha * (point.gradient @ point.gradient))


def _step(
    function: Callable, setting: _Setting, walker: _Walker, key: jax.Array
) -> tuple[_Walker, tuple[jax.Array, ...]]:
    here, search = walker
    draws = jax.random.uniform(key, (5 + len(here.x),), here.x.dtype)
    estimate = _gradient_estimate(setting, here.gradient, search.alpha, draws[3:])
    step, slope = -search.alpha * estimate, -estimate @ estimate
    trial = Point(here.x + step, *jax.value_and_grad(function)(here.x + step, setting.values))

    # Where round-off would hide the change, the trapezoid rule still has it.
    change, by_slopes = trial.value - here.value, (here.gradient + trial.gradient) @ step / 2
    size = jnp.maximum(abs(change), abs(by_slopes))
    change = jnp.where(size < 16 * transition.round_off(here.value), by_slopes, change)
    errors = _value_errors(setting, search, slope, change, draws[:3])
    success = transition.sufficient_decrease(
        setting.rule, search, change + errors[1] - errors[0], slope
    )
    after = transition.advance(setting.rule, search, slope, success)

    norms = jnp.linalg.norm(jnp.stack([here.gradient, estimate, estimate - here.gradient]), axis=1)
    before = here.value - setting.minimum, norms[0], search.alpha, search.delta
    record = *before, after.accepted, after.reliable, norms[1], norms[2], abs(errors).max()
    return (trees.select(after.accepted, trial, here), after), record


def _gradient_estimate(
    setting: _Setting, gradient: jax.Array, alpha: jax.Array, draws: jax.Array
) -> jax.Array:
    # An error of this share of ‖∇f‖ is within κ_g α‖g‖, whichever way it points.
    share = setting.kappa_g * alpha / (1 + setting.kappa_g * alpha)
    direction = draws[2:] - 0.5
    error = share * jnp.linalg.norm(gradient) * direction / jnp.linalg.norm(direction)
    uphill = -gradient * _OUTLIER ** (2 * draws[1] - 1)
    return jnp.where(draws[0] < setting.gradient_failure, uphill, gradient + error)


def _value_errors(
    setting: _Setting,
    search: LinesearchState,
    slope: jax.Array,
    change: jax.Array,
    draws: jax.Array,
) -> jax.Array:
    """The errors of f⁰ and fˢ. Accurate ones and wrong ones each get half of the budget θ²δ⁴."""
    budget = setting.rule.theta * search.delta_squared / 2**0.5
    budget = jnp.where(setting.honours_delta, budget, jnp.inf)
    tolerated = -setting.eps_f * search.alpha**2 * slope
    small = jnp.minimum(tolerated, budget) * (2 * draws[1:] - 1)
    decisive = abs(change) - search.alpha * slope + 2 * tolerated
    lie = jnp.minimum(decisive, budget / jnp.sqrt(setting.value_failure))
    lie *= jnp.where(setting.stalls | (change < 0), 1, -1)
    return jnp.where(draws[0] < setting.value_failure, jnp.stack([-lie, lie]), small)


@functools.partial(jax.jit, static_argnames=("function", "steps"))
def _paths(
    function: Callable, setting: _Setting, keys: jax.Array, steps: int
) -> tuple[jax.Array, ...]:
    def run(key: jax.Array) -> tuple[jax.Array, ...]:
        def step(walker: _Walker, index: jax.Array) -> tuple[_Walker, tuple[jax.Array, ...]]:
            return _step(function, setting, walker, jax.random.fold_in(key, index))

        return lax.scan(step, _first(function, setting), jnp.arange(steps, dtype=jnp.int32))[1]

    return jax.vmap(run)(keys)


@functools.partial(jax.jit, static_argnames="function")
def _times(
    function: Callable,
    setting: _Setting,
    keys: jax.Array,
    targets: jax.Array,
    convex: bool,
    max_steps: int,
) -> jax.Array:
    def run(key: jax.Array) -> jax.Array:
        def step(carry: tuple) -> tuple:
            index, walker, times = carry
            walker, record = _step(function, setting, walker, jax.random.fold_in(key, index))
            reached = jnp.where(convex, record[0], record[1]) < targets
            return index + 1, walker, jnp.where(reached, jnp.minimum(times, index), times)

        return lax.while_loop(
            lambda carry: (carry[0] <= max_steps) & jnp.isinf(carry[2]).any(),
            step,
            (jnp.int32(0), _first(function, setting), jnp.full_like(targets, jnp.inf)),
        )[2]

    return jax.vmap(run)(keys)
