"""How many draws it takes to trust that no rare event has been missed.

With n draws, an event whose chance is 6/n is missed once in 400 tests.
"""

import jax

from sls_jax._core.backend import namespace
from sls_jax._fit.moves import Iterate
from sls_jax._fit.sketch import Sketch
from sls_jax._fit.stream.memory import Pool, Setting

SIGHTINGS = 6
FEWEST_DRAWS, _MOST_DRAWS = 2**12, 2**24  # that may be asked for
_AT_A_TIME = 3  # times the draws so far, since more of them may make a handful into many


def draws_for_chance(tol: jax.Array) -> jax.Array:
    """To see any event whose chance is above `tol`."""
    return namespace(tol).clip(SIGHTINGS / tol, FEWEST_DRAWS, _MOST_DRAWS)


def draws_for_worth(setting: Setting, now: Iterate, found: Sketch, allowed: jax.Array) -> jax.Array:
    """To see a known event, if its slope over the way back to the start is worth the tolerance.

    That is for the entries whose noise has died away, or comes from a handful of draws.
    Counterexample: an insurer keeps claims up to a limit so high that hardly one reaches it.
    """
    xp, memory, pool = namespace(allowed), now.memory, now.memory.pool
    largest = abs(found.centred()).max(0)
    from_a_handful = 2 * largest > pool.spread * pool.draws**0.5
    slopes = xp.where(Pool.of(found).quiet, memory.loudest, from_a_handful * largest)
    worth = slopes @ abs(now.x - memory.origin)
    # No number of draws could show that a loss of zero is so to within a share of itself.
    if_zero = (abs(now.value) <= allowed) * setting.tol * abs(memory.decrease)
    draws = xp.minimum(SIGHTINGS * worth / xp.maximum(allowed, if_zero), _MOST_DRAWS)
    return xp.minimum(draws, _AT_A_TIME * pool.draws)
