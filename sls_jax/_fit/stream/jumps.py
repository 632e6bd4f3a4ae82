"""Whether values agree with gradients. They do not if a draw's loss has jumps.

Along a short segment, a draw's change of value is compared with Simpson's rule on its slopes. Only
the mean of the difference must vanish, so kinks and rejection samplers pass.
"""

from typing import NamedTuple

import jax

from sls_jax._core import transition
from sls_jax._core.backend import namespace, norm, while_loop
from sls_jax._fit.stream.memory import CLEAR
from sls_jax._fit.stream.secants import Secants
from sls_jax._fit.stream.windows import bucket_sums
from sls_jax._objective.mean_loss import Sample


class Comparison(NamedTuple):
    agree: jax.Array
    differ: jax.Array  # neither, if the draws could not tell
    inert: jax.Array  # the entries in which no draw had a gradient, anywhere on the segment
    s: jax.Array  # the segment
    sample: Sample  # the next to use
    cost: jax.Array  # in chunks


def compared(
    secants: Secants, s: jax.Array, first: Sample, delta_squared: jax.Array, room: jax.Array
) -> Comparison:
    """New draws are doubled until the difference is clear, or known to within `delta_squared`."""
    xp, setting = namespace(s), secants.setting

    def going(now: Comparison) -> jax.Array:
        affordable = now.cost + 3 * (now.sample.stop - now.sample.start) <= room
        return ~now.agree & ~now.differ & affordable

    def measured(now: Comparison) -> Comparison:
        (a, b), (start, stop, _) = secants.ends(now.s), now.sample
        sizes, values, gradients = bucket_sums(setting, now.sample, a, b)
        middle = bucket_sums(setting, now.sample, (a + b) / 2)[2][0]
        slopes, draws = gradients @ (b - a), sizes.sum()
        trapezoid = (slopes[0] + slopes[1]) / 2
        simpson = (trapezoid + 2 * middle @ (b - a)) / 3
        differences = values[1] - values[0] - simpson
        mean = differences.sum() / draws
        error = norm(differences - sizes * mean) / draws
        # The rule's own error, and that of rounding, are no sign of a jump.
        excused = abs((simpson - trapezoid).sum()) + transition.round_off(abs(values[0]).sum())
        beyond, finite = abs(mean) - excused / draws, xp.isfinite(mean)
        # Draws that all agree hide no jump from the trials, and their rounding does not average out.
        spread = norm(values - sizes[None] * values.sum(1, keepdims=True) / draws)
        alike = (spread <= transition.round_off(norm(values))).all() & finite
        return Comparison(
            agree=alike | (beyond + 2 * error <= 2 * delta_squared),
            differ=~alike & (beyond - CLEAR * error > delta_squared),
            inert=~gradients.any((0, 1)),
            s=xp.where(finite, now.s, now.s / 4),
            sample=Sample(stop, stop + 2 * (stop - start)),
            cost=now.cost + 3 * (stop - start),
        )

    no = xp.bool_(False)
    return while_loop(going, measured, Comparison(no, no, s != s, s, first, xp.int32(0)))
