"""The α/δ state machine, on scalars. Every method in the package decides its steps here.

outcome      condition                      α                δ²
reliable     fˢ ≤ f⁰ + θαs and −αs ≥ δ²     min(α_max, γα)   γδ²
unreliable   fˢ ≤ f⁰ + θαs and −αs < δ²     min(α_max, γα)   δ²/γ
rejected     otherwise                      α/γ              δ²/γ
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from sls_jax._core.backend import cond, namespace
from sls_jax._core.checks import require_between
from sls_jax._core.types import Scalar

FLOOR, CEILING = 1e-30, 1e30  # α and δ² stay in here, so float32 never loses them
_PATIENCE = 8  # equal outcomes in a row before acceleration begins
_MAX_POWER = 16  # so that one step moves α by at most five of float32's 76 decades
_MAX_COUNT = 2**31 - 1


class LinesearchState(NamedTuple):
    """The line search after its latest step. Users save this, so its fields never change.

    Attributes:
        alpha: The step size that the next trial will use.
        delta_squared: δ², in the units of the loss. `delta` is its root.
        accepted: Whether the latest trial passed the sufficient-decrease test.
        reliable: Whether it passed and also predicted a decrease of at least δ².
        skipped: Whether there was no trial, for want of a finite value or a descent direction.
        steps_without_move: Rejections and skips since the last accepted trial.
        num_trials: Trials so far.
        num_skipped: Skips so far.
        streak: Trials in a row that were accepted (positive) or rejected (negative).
    """

    alpha: jax.Array
    delta_squared: jax.Array
    accepted: jax.Array
    reliable: jax.Array
    skipped: jax.Array
    steps_without_move: jax.Array
    num_trials: jax.Array
    num_skipped: jax.Array
    streak: jax.Array

    @property
    def delta(self) -> jax.Array:
        """δ. The square is what is stored, so that γ = 2 scales it without rounding."""
        return self.delta_squared**0.5


class Rule(NamedTuple):
    """The constants of the table. Any of the numbers may be traced."""

    init_alpha: Scalar = 1.0
    max_alpha: Scalar = math.inf
    init_delta: Scalar | None = None  # None: δ² starts at the first predicted decrease
    theta: Scalar = 0.5
    gamma: Scalar = 2.0
    shrink: Scalar | None = None  # what a rejection divides α by, if not γ
    accelerate: bool | jax.Array = False  # raise γ to a growing power during a long streak

    def checked(self) -> "Rule":
        require_between("init_alpha", self.init_alpha, 0)
        require_between("max_alpha", self.max_alpha, 0, closed=True)
        require_between("theta", self.theta, 0, 1)
        require_between("gamma", self.gamma, 1)
        if self.init_delta is not None:
            require_between("init_delta", self.init_delta, 0)
        return self


def initial_state(rule: Rule, dtype: DTypeLike, xp: Any = jnp) -> LinesearchState:
    delta = xp.asarray(1.0 if rule.init_delta is None else rule.init_delta, dtype)
    alpha = xp.minimum(xp.asarray(rule.init_alpha, dtype), xp.asarray(rule.max_alpha, dtype))
    # Separate arrays, because one buffer cannot be donated twice.
    flags = [xp.zeros((), bool) for _ in range(3)]
    counts = [xp.zeros((), xp.int32) for _ in range(4)]
    return LinesearchState(_bounded(alpha), _bounded(delta**2), *flags, *counts)


def round_off(value: jax.Array) -> jax.Array:
    """How far two evaluations of the same loss may differ."""
    size = abs(1.0 * namespace(value).asarray(value))
    return 8 * jnp.finfo(size.dtype).eps * size


def sufficient_decrease(
    rule: Rule, state: LinesearchState, change: jax.Array, slope: jax.Array, slack: Scalar = 0.0
) -> jax.Array:
    """The Armijo test on `change` = fˢ − f⁰. A trial value that is not finite fails."""
    return namespace(change).isfinite(change) & (change <= rule.theta * state.alpha * slope + slack)


def delta_squared_for(rule: Rule, state: LinesearchState, slope: jax.Array) -> jax.Array:
    """The δ² that holds for a trial with this slope, which the first trial may yet have to set."""
    if rule.init_delta is not None:
        return state.delta_squared
    predicted = (-state.alpha * slope).astype(state.alpha.dtype)
    return namespace(predicted).where(
        state.num_trials == 0, _bounded(predicted), state.delta_squared
    )


def advance(
    rule: Rule,
    state: LinesearchState,
    slope: jax.Array,
    success: Any,
    usable: jax.Array | bool = True,
) -> LinesearchState:
    """Apply one row of the table, or count a skip if there was no `usable` trial."""
    apply = _compiled_row if namespace(state.alpha, slope, success, usable) is jnp else _row
    return apply(rule, state, slope, success, usable)


def _row(
    rule: Rule, state: LinesearchState, slope: jax.Array, success: jax.Array, usable: Any
) -> LinesearchState:
    """`cond` is `lax.cond`, or an `if` on NumPy's scalars."""
    xp, dtype = namespace(slope), state.alpha.dtype
    predicted = (-state.alpha * slope).astype(dtype)
    delta_squared = delta_squared_for(rule, state, slope)
    reliable = success & (predicted >= delta_squared)

    streak = xp.where(
        success,
        _increment(xp.maximum(state.streak, 0)),
        -_increment(xp.maximum(-state.streak, 0)),
    )
    power = xp.where(rule.accelerate, _clipped(abs(streak) - _PATIENCE + 1, 1, _MAX_POWER), 1)
    gamma = (xp.asarray(rule.gamma, dtype) ** power).astype(dtype)
    shrink = (
        gamma if rule.shrink is None else (xp.asarray(rule.shrink, dtype) ** power).astype(dtype)
    )
    max_alpha = xp.asarray(rule.max_alpha, dtype)
    restart = xp.minimum(xp.asarray(rule.init_alpha, dtype), max_alpha)

    def successful() -> tuple[jax.Array, jax.Array]:
        return xp.minimum(max_alpha, gamma * state.alpha), cond(
            reliable, lambda: gamma * delta_squared, lambda: delta_squared / gamma
        )

    def unsuccessful() -> tuple[jax.Array, jax.Array]:
        alpha = xp.where(state.alpha <= FLOOR, restart, state.alpha / shrink)
        return alpha, delta_squared / gamma

    alpha, next_delta_squared = cond(success, successful, unsuccessful)
    accepted = usable & success
    skipped = xp.logical_not(usable)
    return LinesearchState(
        alpha=xp.where(usable, _bounded(alpha), state.alpha),
        delta_squared=xp.where(usable, _bounded(next_delta_squared), state.delta_squared),
        accepted=accepted,
        reliable=usable & reliable,
        skipped=skipped,
        steps_without_move=xp.where(accepted, 0, _increment(state.steps_without_move)),
        num_trials=_increment(state.num_trials, usable),
        num_skipped=_increment(state.num_skipped, skipped),
        streak=xp.where(usable, streak, state.streak),
    )


_compiled_row = jax.jit(_row)  # or an eager loop would compile the branches again at every step


def _bounded(value: jax.Array) -> jax.Array:
    return _clipped(value, FLOOR, CEILING)


def _clipped(value: jax.Array, low: float, high: float) -> jax.Array:
    xp = namespace(value)
    return xp.minimum(xp.maximum(value, low), high)


def _increment(count: jax.Array, when: jax.Array | bool = True) -> jax.Array:
    return count + (when & (count < _MAX_COUNT))
