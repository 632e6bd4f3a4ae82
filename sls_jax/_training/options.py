"""The optimizers' options, which may be schedules, or arrays from `optax.inject_hyperparams`.

That wrapper casts every number to the dtype of the parameters, complex or not. A schedule may
pass through zero, so the range of an array is not checked.
"""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from sls_jax._core import checks, transition
from sls_jax._core.transition import LinesearchState, Rule
from sls_jax._core.types import Scalar

Scheduled = Scalar | Callable[[jax.Array], Any]


def require_count(name: str, value: Any) -> None:
    if not isinstance(value, jax.Array):
        checks.require_count(name, value)


def require_factor(name: str, value: Any) -> None:
    if callable(value) or isinstance(value, jax.Array):
        return
    if isinstance(value, str) or not 0 <= value < math.inf:
        raise ValueError(f"{name} must be zero or positive, but it holds {value!r}.")


def checked_decay(name: str, value: Scalar) -> Scalar:
    """The decay of a moment, in a type that cannot widen the state."""
    if isinstance(value, jax.Array):
        return value.real.astype(jnp.float32)
    if isinstance(value, str) or not 0 <= value < 1:
        raise ValueError(f"{name} must lie in [0, 1), but it is {value!r}.")
    return float(value)


def at_step(option: Scheduled, count: jax.Array) -> Any:
    return jnp.real(option(count) if callable(option) else option)


def checked_rule(*constants: Scalar | None, **named: Any) -> Rule:
    rule = Rule(*jax.tree.map(lambda number: number.real, constants), **named)
    (rule._replace(max_alpha=1.0) if isinstance(rule.max_alpha, jax.Array) else rule).checked()
    return rule


def within_cap(rule: Rule, search: LinesearchState) -> LinesearchState:
    """α under the `max_alpha` of this step. If a cap of zero held it down, it starts afresh."""
    if not isinstance(rule.max_alpha, jax.Array):
        return search
    alpha = jnp.where(search.alpha <= transition.FLOOR, rule.init_alpha, search.alpha)
    alpha = jnp.maximum(jnp.minimum(alpha, rule.max_alpha), transition.FLOOR)
    return search._replace(alpha=alpha.astype(search.alpha.dtype))
