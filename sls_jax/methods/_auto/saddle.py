"""The search for a way down from a saddle, on which a symmetric start leaves a gradient method.

Equal components of a mixture stay equal, and a network of zeros stays zero. No example's gradient
has a part along the directions that would end the tie, so the sketch is blind to their curvature.
"""

import jax
import numpy as np

from sls_jax._core.backend import namespace
from sls_jax._curvature.sketch import Sketch, norm
from sls_jax._objective.chunks import scramble

_NEAR = 0.1  # of the glance's step, so that the curvature is that of the point itself
_AGREED = 10  # times its spread over examples: such a slope is a penalty's, and theirs is nothing
_CLEAR = 100  # times the least gain that counts, at which a step down aims


def arbitrary(like: jax.Array) -> jax.Array:
    """Numbers from −1 to 1 that share no symmetry with a model."""
    words = namespace(like).arange(len(like), dtype=np.uint32)
    return scramble(words, np.array([1, 2], np.uint32)).astype(like.dtype) / 2.0**31 - 1


def felt(step: jax.Array, spread: jax.Array, there: Sketch) -> jax.Array:
    """Whether the examples feel a step at its end. Between duplicate columns they never do."""
    round_off = np.finfo(step.dtype).eps ** 0.5 * norm(spread * step)
    by_penalty = abs(there.gradient @ step) / _AGREED
    return ~(there.weight * norm(there.centred() @ step) <= round_off + by_penalty)


def first_steps(x: jax.Array, aside: jax.Array, spread: jax.Array, glance: Sketch) -> jax.Array:
    """One for the parameters that never had a gradient, and one for those that are tied.

    Each is zero, which saves its pass, unless a `glance` at x + `aside` shows that it could matter.
    """
    xp, small = namespace(x), np.finfo(x.dtype).eps ** 0.5
    unused, tied = (aside != 0) & (spread == 0), xp.where(spread > 0, aside, 0)
    # A penalty's gradient is the same for all examples, unless there is only one.
    varies = abs(glance.centred()).max(0) > small * abs(glance.sums).max(0)
    woken = (unused & (varies | (glance.examples == 1))).any()
    # With no gradient there is no unit for the step, but also no round-off to hide a tiny one.
    nudge = small * xp.maximum(abs(x), 1) * arbitrary(x)
    return xp.stack(
        [xp.where(unused & woken, nudge, 0), xp.where(felt(tied, spread, glance), _NEAR * tied, 0)]
    )


def next_step(step: jax.Array, change: jax.Array, spread: jax.Array, least: jax.Array) -> jax.Array:
    """After one that did not gain `least`: a longer one if the loss bends down, else another.

    The other is conjugate to it, and so turns towards the lowest curvature.
    """
    xp, curvature = namespace(step), step @ change
    unit = xp.where(spread > 0, spread, 1)
    turned = xp.where(step != 0, change / unit / unit, 0)
    turned /= norm(unit * turned) / norm(unit * step)
    turned -= (turned @ change) / curvature * step
    turned /= norm(unit * turned) / norm(unit * step)
    # Parameters that have no effect stay where they are.
    longer = xp.where(change != 0, step, 0) * xp.sqrt(-2 * _CLEAR * least / curvature)
    following = xp.where(curvature < 0, longer, turned)
    return xp.where(xp.isfinite(following).all(), following, 0)
