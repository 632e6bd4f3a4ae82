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
    doubted: jax.Array  # the rows of `Newton.stiff` that may have no curvature of their own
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
    # The model is weakest where it is flattest, so the step also goes down that way.
    loose, units = model.gap > site.round_off, xp.sqrt(model.diagonal)
    lengths = norm(model.stiff * units[None])
    valley = model.stiff[xp.argmax(lengths)]
    valley, slope = xp.where(valley @ gradient > 0, -valley, valley), abs(valley @ gradient)
    multiple = xp.clip(xp.nan_to_num(aim / xp.sqrt(model.gap)), _LEAST, _LEAST * CLEAR**2)
    share = aim / multiple  # of `valley`, for each Newton step

    # The slopes that are more than round-off: by their size, or by how far they would lead.
    steep = multiple * abs(gradient) > CLEAR / 2 * units * xp.sqrt(site.round_off)
    far = CLEAR * multiple * abs(newton) > xp.maximum(abs(at.x), abs(at.x - at.origin))
    far &= abs(gradient) > eps**0.5 * at.spread

    def unsure(last: _Readings) -> jax.Array:
        again = xp.where(last.finite == 0, last.multiple >= _LEAST, last.persisting.any())
        return wanted & again & (last.finite < 2) & (last.passes < room)

    def read(last: _Readings) -> _Readings:
        first, step = last.finite == 0, last.multiple * newton
        step = xp.where(
            first, step + last.multiple * share * valley, CLEAR * last.persisting * step
        )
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
    compared, aim = (passes > 0) & ~site.exact & ~clipped, multiple * share
    bending = 2 * (turn + multiple * gradient) / (aim + multiple * slope) ** 2
    bent = compared & _is_bent(site, lengths, bending)
    convex = (-site.visible <= rise) & ((rise <= turn @ moved + site.visible) | site.exact)
    holds = (count > 0) & convex & ~persisting.any() & ~bent
    # A loose gap and slight curvatures are believed only if the step meets the model's curvature.
    predicted = 2 * multiple * (multiple * model.gap + aim * slope) + valley.any() * aim**2
    ratio = turn @ moved / predicted
    quadratic = (ratio > 1 / 2) & (ratio < 2)
    holds &= ~loose | clipped | quadratic
    doubted = compared & ~quadratic & model.convex & (lengths > CLEAR)
    if (constraints := site.landscape.constraints) is not None:
        # What the constraints hold must still be held at the end of Newton's step.
        pull = constraints.face(at.x, at.gradient + model.turn).gradient
        holds &= site.exact | (face.free | (abs(pull) <= CLEAR * noise)).all()
    persisting &= count > 1
    onwards = xp.where(persisting & (newton * gradient < 0), multiple * newton, 0)
    return Agreement(holds, bent & ~loose, doubted, persisting & far, onwards, passes)


def _is_bent(site: Site, lengths: jax.Array, bending: jax.Array) -> jax.Array:
    """Whether the flattest direction slopes, and half of its curvature may not be its own.

    A point beside the floor of a valley that bends has curvature that the floor lacks: its distance
    from the floor, times how fast a straight step leaves it. `bending` is the gradient's second
    derivative along that step, and `lengths` are those of the rows of `Newton.stiff`.
    """
    xp, stiff, x = namespace(lengths), site.model.stiff, site.at.x
    across, slopes = xp.arange(len(stiff)) != xp.argmax(lengths), stiff @ site.face.gradient
    extent = norm(xp.sqrt(site.model.diagonal) * x)
    beside = xp.hypot(norm(across * slopes), np.finfo(x.dtype).eps * extent)
    # A floor may bend as it likes if it is level for as far as the parameters are large.
    level = norm(~across * slopes) * extent <= site.round_off * lengths.max()
    return (beside * norm(across * (stiff @ bending)) > 1 / 2) & ~level
