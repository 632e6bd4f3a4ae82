"""A floor and a ceiling for a network's rate, from the path of the parameters alone.

Trials assume that the gradient is the loss's derivative, and that the loss stays the same from step
to step. A straight-through gradient fails every trial, and a policy's or a GAN's loss rewards any
step. These bounds assume neither, since they evaluate no loss.

To cover a distance D in T noisy steps of unit size, the rate of stochastic approximation is D/√T.

    floor = D/√T            D is the furthest that the parameters have drifted
    ceiling = _REACH·s/√T   s is the typical size of their first entries

A rising floor lifts the ceiling. Taking D from the path is the idea of DoG (Ivgi, Hinder and
Carmon, arXiv:2302.12022). We depart from it in two ways, so that the floor cannot feed itself:

- The distance is from the running average x̄, and not from the start.
- Only the part counts that a random walk of the same steps would not explain. The comparison is
  that of the cumulative step-size adaptation of CMA-ES (Hansen, arXiv:1604.00772).
"""

import jax
import jax.numpy as jnp

from sls_jax._core import trees
from sls_jax._core.types import PyTree, Scalar
from sls_jax._training import averaging, batch_trial, rates
from sls_jax._training.rates import PaceState

_REACH = 7.5  # a walk of T steps at the ceiling would end so many first sizes away
_HEADROOM = 4.0  # the ceiling over the floor at least, so that a start that is too small can grow
_FIRST_DISTANCE = 1e-3  # of the first size, so that a run whose trials all fail can begin to drift


def limits(pace: PaceState, alpha: jax.Array, horizon: Scalar) -> tuple[jax.Array, jax.Array]:
    """The floor and the ceiling, before the shares, the warm-up and the decay."""
    size = rates.typical(pace.sizes, pace.shares > 0)
    # A start from constants has no size. Each bound then takes a length that is safe for it.
    floor = (pace.distance + _FIRST_DISTANCE * jnp.where(size > 0, size, alpha)) / horizon**0.5
    ceiling = _REACH * jnp.where(size > 0, size, 1) / horizon**0.5
    return floor, jnp.maximum(ceiling, _HEADROOM * floor)


def walked(pace: PaceState, weight: jax.Array) -> PaceState:
    """After a step at `pace.rates`, and after x̄ has taken in its end with this `weight`."""
    walks = (1 - weight) ** 2 * (pace.walks + pace.rates**2)
    return pace._replace(walks=walks)


def travelled(pace: PaceState, offset: PyTree) -> PaceState:
    """With the lengths that `offset` = x − x̄ shows."""
    squares = rates.mean_squares(offset, pace.sizes.dtype)
    moving = pace.shares > 0
    # A random walk's mean square has a χ² law. Three standard errors are put down to chance.
    chance = 1 + 3 * jnp.sqrt(2 / jnp.maximum(trees.counts(offset, squares.dtype), 1))
    drifts = jnp.maximum(squares - chance * pace.walks, 0) / jnp.where(moving, pace.shares, 1) ** 2
    drift = jnp.sqrt(jnp.sum(drifts * moving) / jnp.maximum(jnp.sum(moving), 1))
    return pace._replace(
        spans=jnp.maximum(pace.spans, batch_trial.rounded(jnp.sqrt(squares) / averaging.WALK_LAG)),
        distance=jnp.maximum(pace.distance, batch_trial.rounded(drift / averaging.LAG)),
    )
