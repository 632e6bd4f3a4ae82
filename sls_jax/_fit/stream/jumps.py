"""Whether values agree with gradients. They do not if a draw's loss has jumps.

Along a short segment, a draw's change of value is compared with Simpson's rule on its slopes. Only
the mean of the difference must vanish, so kinks and rejection samplers pass.
"""

from typing import NamedTuple

import jax

from sls_jax._core import transition
from sls_jax._core.backend import namespace, norm, while_loop
from sls_jax._fit.stream.local_model import LocalModel
from sls_jax._fit.stream.memory import CLEAR
from sls_jax._fit.stream.windows import bucket_sums
from sls_jax._objective.mean_loss import Sample

# Evaluations that a comparison may take: three points on four samples, and on two pools.
_MOST_CHUNKS, _MOST_POOLS = 3 * (1 + 2 + 4 + 8), 3 * 2


class Comparison(NamedTuple):
    agree: jax.Array
    strikes: jax.Array  # clear differences. The second is on a shorter segment, and is believed
    inert: jax.Array  # the entries in which no draw had a gradient at either end
    share: jax.Array  # of the segment, for the next comparison
    sample: Sample  # and its draws
    cost: jax.Array  # in chunks

    @property
    def differ(self) -> jax.Array:
        return self.strikes >= 2


def compared(
    model: LocalModel, chunks: jax.Array, budget: jax.Array, wanted: jax.Array
) -> Comparison:
    """If that is `wanted`. New draws are doubled until the difference is clear or clearly small.

    The accuracy has the part of δ² in the paper's demand on function estimates. δ² itself will not
    do, since a jump makes trials fail and so shrinks it without end.
    """
    setting, secants, memory = model.setting, model.secants, model.now.memory
    xp, (s, cost) = namespace(secants.x), _segment(model, wanted)
    most = _MOST_CHUNKS * chunks + _MOST_POOLS * setting.chunks_for(memory.pool.draws)
    budget = wanted * xp.minimum(budget, cost + most)
    # A bias of the gradient that costs an eighth of the tolerance shows as twice this.
    accuracy = secants.span / (8 * len(s) ** 0.5)

    def going(now: Comparison) -> jax.Array:
        affordable = now.cost + 3 * (now.sample.stop - now.sample.start) <= budget
        return ~now.agree & ~now.differ & affordable

    def measured(now: Comparison) -> Comparison:
        (a, b), (start, stop, _) = secants.ends(now.share * s), now.sample
        sizes, values, gradients = bucket_sums(setting, now.sample, a, b)
        middle = bucket_sums(setting, now.sample, (a + b) / 2)[2][0]
        trapezoid = (gradients[0] + gradients[1]) @ (b - a) / 2
        simpson = (trapezoid + 2 * middle @ (b - a)) / 3
        differences, draws = values[1] - values[0] - simpson, sizes.sum()
        mean = differences.sum() / draws
        error = norm(differences - sizes * mean) / draws
        # The rule's own error, and that of rounding, are no sign of a jump.
        excused = abs((simpson - trapezoid).sum()) + transition.round_off(
            abs(values[0]).sum() + abs(values[1]).sum()
        )
        beyond, finite = abs(mean) - excused / draws, xp.isfinite(mean)
        # Draws that are all alike hide no jump from trials, and their rounding does not cancel.
        spread = norm(values - sizes[None] * values.sum(1, keepdims=True) / draws)
        alike = finite & (spread <= transition.round_off(norm(values))).all()
        agree = alike | (beyond + 2 * error <= 2 * now.share * accuracy)
        differ = ~agree & (beyond - CLEAR * error > now.share * accuracy)
        return Comparison(
            agree=agree,
            strikes=now.strikes + differ,
            inert=~gradients.any((0, 1)),
            share=xp.where(finite & ~differ, now.share, now.share / 4),
            sample=Sample(stop, stop + 2 * (stop - start)),
            cost=now.cost + 3 * (stop - start),
        )

    first = Comparison(
        agree=xp.bool_(False),
        strikes=xp.int32(0),
        inert=xp.zeros(len(s), bool),
        share=xp.ones_like(accuracy),
        sample=Sample(memory.drawn, memory.drawn + chunks),
        cost=cost,
    )
    return while_loop(going, measured, first)


def _segment(model: LocalModel, wanted: jax.Array) -> tuple[jax.Array, jax.Array]:
    """It moves every entry by two secants, so that a jump that matters is crossed a dozen times.

    Also returns the cost.
    """
    setting, secants, w = model.setting, model.secants, model.even_gradient()
    movable = setting.movable(secants.x)
    M_inverse = model.now.memory.curvature.preconditioning(setting.options.shape, movable).solve
    p = wanted * movable * M_inverse(w)
    long, cost = secants._replace(span=4 * secants.span).calibrated(p, abs(p @ w), secants.chunks)
    return long.length(p, abs(p @ w)) * p, cost
