"""Whether the loss does what the quadratic model says, some way beyond Newton's step."""

from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import namespace, norm, select, while_loop
from sls_jax._stopping.site import CLEAR, Site

_LEAST = 4  # times Newton's step. By then the slope of any loss with a minimum nearby has turned


class Agreement(NamedTuple):
    holds: jax.Array
    bent: jax.Array  # the parameters lie on a slope whose curvature is not its own
    fading: jax.Array  # the parameters whose slope only fades, however far they go
    onwards: jax.Array  # what to add to Newton's step, for those whose slope persists
    passes: jax.Array


class _Readings(NamedTuple):
    multiple: jax.Array  # of Newton's step, at the first reading
    first: tuple[jax.Array, jax.Array, jax.Array]  # as `Site.change` gives it
    finite: jax.Array  # how many readings were
    persisting: jax.Array  # the entries whose slope no reading has turned
    passes: jax.Array


def agreement(site: Site, noise: jax.Array, wanted: jax.Array, room: Any) -> Agreement:
    """`noise` is the gradient's round-off. The step is long enough to rise clear of round-off.

    A slope that does not turn is that of a plateau, or one example has lent all the curvature.
    Chance can also leave one as it was, so those entries are taken further, alone.
    """
    xp, at, model, face = namespace(site.at.x), site.at, site.model, site.face
    eps, newton, gradient = np.finfo(at.x.dtype).eps, model.parts.sum(0), face.gradient
    least_rise = xp.fmin(site.visible, site.round_off + site.slack + 2 * model.gap)
    aim = xp.sqrt(CLEAR * (CLEAR * site.round_off + least_rise))
    # The model is weakest where it is flattest. That matters if the gap is above round-off, or if
    # the curvature there is so slight that being off a valley's floor by round-off could lend it.
    loose, softness = model.gap > site.round_off, model.stiff**2 @ model.diagonal
    valley = model.stiff[xp.argmax(softness)] * (loose | (softness.max() > eps**-0.5))
    valley, slope = xp.where(valley @ gradient > 0, -valley, valley), abs(valley @ gradient)
    multiple = xp.clip(xp.nan_to_num(aim / xp.sqrt(model.gap)), _LEAST, _LEAST * CLEAR**2)

    # The slopes that are more than round-off: by their size, or by how far they would lead.
    steep = multiple * abs(gradient) > CLEAR / 2 * xp.sqrt(model.diagonal) * xp.sqrt(site.round_off)
    far = CLEAR * multiple * abs(newton) > xp.maximum(abs(at.x), abs(at.x - at.origin))
    far &= abs(gradient) > eps**0.5 * at.spread

    def unsure(last: _Readings) -> jax.Array:
        again = xp.where(last.finite == 0, last.multiple >= _LEAST, last.persisting.any())
        return wanted & again & (last.finite < 2) & (last.passes < room)

    def read(last: _Readings) -> _Readings:
        first, step = last.finite == 0, last.multiple * newton
        step = xp.where(first, step + aim * valley, CLEAR * last.persisting * step)
        moved, rise, turn = seen = site.change(step)
        persisting = last.persisting & face.holds(at.x + moved) & (abs(turn / gradient) <= 1)
        after = _Readings(
            last.multiple, select(first, seen, last.first), last.finite + 1, persisting, last.passes
        )
        # Outside the loss's domain, try a shorter step.
        outside = first & ~xp.isfinite(rise + turn @ moved)
        after = select(outside, last._replace(multiple=last.multiple / _LEAST), after)
        return after._replace(passes=last.passes + 1)

    still, none = ~((newton != 0) | (valley != 0)).any(), xp.int32(0)
    suspects = (steep | far) & ~site.exact & wanted & ~still
    start = _Readings(multiple, (0 * at.x, 0 * aim, 0 * at.x), none + still, suspects, none)
    multiple, (moved, rise, turn), count, persisting, passes = while_loop(unsure, read, start)

    clipped = (face.free & ~face.holds(at.x + moved)).any()
    bent = _is_bent(site, valley, aim + multiple * slope, turn + multiple * gradient) & ~clipped
    convex = (-site.visible <= rise) & ((rise <= turn @ moved + site.visible) | site.exact)
    holds = (count > 0) & convex & ~persisting.any() & ~bent
    # With a loose gap, the curvature along the step must be the model's within a factor of two.
    predicted = 2 * multiple * (multiple * model.gap + aim * slope) + valley.any() * aim**2
    ratio = turn @ moved / predicted
    holds &= ~loose | clipped | ((ratio > 1 / 2) & (ratio < 2))
    if (constraints := site.landscape.constraints) is not None:
        # What the constraints hold must still be held at the end of Newton's step.
        pull = constraints.face(at.x, at.gradient + model.turn).gradient
        holds &= site.exact | (face.free | (abs(pull) <= CLEAR * noise)).all()
    persisting &= count > 1
    onwards = xp.where(persisting & (newton * gradient < 0), multiple * newton, 0)
    return Agreement(holds, bent & ~loose, persisting & far, onwards, passes)


def _is_bent(site: Site, valley: jax.Array, length: jax.Array, turn: jax.Array) -> jax.Array:
    """Whether half of the curvature along a sloping `valley` may be lent by its side.

    A point beside a floor that bends has more curvature than the floor: its distance from the
    floor, times how fast a straight step leaves it. The step went `length` times `valley`, and
    `turn` is how the gradient changed, less what its part along Newton's step accounts for.
    """
    xp, gradient, stiff = namespace(valley), site.face.gradient, site.model.stiff
    units, eps = xp.sqrt(site.model.diagonal), np.finfo(valley.dtype).eps
    across = stiff * (xp.arange(len(stiff)) != xp.argmax(norm(stiff * units[None])))[:, None]
    extent = norm(units * site.at.x)
    lent = 2 * xp.hypot(norm(across @ gradient), eps * extent) * norm(across @ turn)
    # A level floor, of which every point is a minimum, may bend as it likes.
    slopes = abs(valley @ gradient) * extent > site.round_off * norm(units * valley)
    return (lent > length**2 / 2) & slopes & ~site.exact
