"""The renewal-reward process of Blanchet, Cartis, Menickelly and Scheinberg (2017)."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sls_jax._core.checks import require_between, require_count
from sls_jax._core.types import Scalar
from sls_jax._objective.sources import as_key
from sls_jax._solve.plan import seed_of


def renewal_reward_bound(p: Scalar, phi0: Scalar, decrease: Scalar) -> Scalar:
    """The bound p/(2p − 1) · Φ₀/decrease + 1 on the mean stopping time. It takes arrays too.

    Args:
        p: The probability that the step size goes up while it is below Ā. Above ½.
        phi0: The potential at the start.
        decrease: Θh(Ā), the mean fall of the potential in a step of size Ā.
    """
    _require_process(p, phi0, decrease)
    return p / (2 * p - 1) * phi0 / decrease + 1


def renewal_reward_times(
    p: float,
    phi0: float,
    decrease: float,
    *,
    gamma: float = 2.0,
    runs: int = 1000,
    max_steps: int = 1_000_000,
    key: jax.Array | int | None = None,
) -> np.ndarray:
    """Stopping times of the process that `renewal_reward_bound` is about, one for each run.

    A starts at Ā. At each step Φ falls by decrease·A/Ā, and then A is multiplied by γ, up to Ā,
    with probability p, or else divided by γ. A run stops when Φ is used up, and has a time of
    infinity if `max_steps` come first. The larger γ is, the tighter the bound.
    """
    _require_process(p, phi0, decrease)
    require_between("gamma", gamma, 1)
    require_count("runs", runs)
    require_count("max_steps", max_steps)
    times = _times(keys_for(key, runs), p, phi0 / decrease, gamma, max_steps)
    return np.asarray(times, float)


def keys_for(key: jax.Array | int | None, runs: int) -> jax.Array:
    return jax.random.split(as_key(jnp.asarray(seed_of(key))), runs)


@jax.jit
@functools.partial(jax.vmap, in_axes=(0, None, None, None, None))
def _times(key: jax.Array, p: Scalar, needed: Scalar, gamma: Scalar, max_steps: int) -> jax.Array:
    def step(carry: tuple) -> tuple:
        steps, depth, reward = carry
        up = jax.random.bernoulli(jax.random.fold_in(key, steps), p)
        return (
            steps + 1,
            jnp.where(up, jnp.maximum(depth - 1, 0), depth + 1),
            reward + gamma**-depth,
        )

    steps, _, reward = lax.while_loop(
        lambda carry: (carry[2] < needed) & (carry[0] < max_steps),
        step,
        (jnp.int32(0), jnp.zeros(()), jnp.zeros(())),
    )
    return jnp.where(reward < needed, jnp.inf, steps)


def _require_process(p: Scalar, phi0: Scalar, decrease: Scalar) -> None:
    for name, value, holds, wanted in (
        ("p", p, lambda p: (p > 0.5) & (p <= 1), "in (0.5, 1], or the step size can collapse"),
        ("phi0", phi0, lambda phi0: phi0 >= 0, "at least zero"),
        ("decrease", decrease, lambda decrease: decrease > 0, "positive"),
    ):
        if not isinstance(value, jax.core.Tracer) and not np.all(holds(np.asarray(value))):
            raise ValueError(f"{name} must be {wanted}, but it is {value}.")
