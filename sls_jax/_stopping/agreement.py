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
    """`noise` is the gradient's round-off. The step is long enough to rise clear of round-off."""
    xp, at, model, face = namespace(site.at.x), site.at, site.model, site.face
    newton, gradient, lengths = model.parts.sum(0), face.gradient, model.lengths
    least_rise = xp.fmin(site.visible, site.round_off + site.slack + 2 * model.gap)
    aim = xp.sqrt(CLEAR * (CLEAR * site.round_off + least_rise))
    # The model is weakest where it is flattest, so the step also goes down that way.
    valley = model.stiff[xp.argmax(lengths)]
    valley, slope = xp.where(valley @ gradient > 0, -valley, valley), abs(valley @ gradient)
    multiple = xp.clip(xp.nan_to_num(aim / xp.sqrt(model.gap)), _LEAST, _LEAST * CLEAR**2)
    share = aim / multiple  # of `valley`, for each Newton step

    # The slopes that are more than round-off: by their size, or by how far they would lead.
    steep = multiple * abs(gradient) > CLEAR / 2 * model.units * xp.sqrt(site.round_off)
    far = CLEAR * multiple * abs(newton) > xp.maximum(abs(at.x), abs(at.x - at.origin))
    far &= abs(gradient) > np.finfo(at.x.dtype).eps ** 0.5 * at.spread
    readings = _readings(site, multiple, share * valley, steep | far, wanted, room)
    multiple, (moved, rise, turn), count, persisting, passes = readings

    clipped = (face.free & ~face.holds(at.x + moved)).any()
    compared, aim = (passes > 0) & ~site.exact & ~clipped, multiple * share
    bending = 2 * (turn + multiple * gradient) / (aim + multiple * slope) ** 2
    bent = compared & _is_bent(site, lengths, bending)
    convex = (-site.visible <= rise) & ((rise <= turn @ moved + site.visible) | site.exact)
    holds = (count > 0) & convex & ~persisting.any() & ~bent
    # A loose gap and slight curvatures are believed only if the step meets the model's curvature.
    predicted = 2 * multiple * (multiple * model.gap + aim * slope) + valley.any() * aim**2
    ratio = turn @ moved / predicted
    loose, quadratic = model.gap > site.round_off, (ratio > 1 / 2) & (ratio < 2)
    checked = wanted & loose & ~clipped & valley.any()
    contracts, more = _contracts(site, checked & quadratic, room - passes)
    holds &= ~loose | clipped | (quadratic & (contracts | ~checked))
    doubted = compared & ~quadratic & model.convex & (lengths > CLEAR)
    if (constraints := site.landscape.constraints) is not None:
        # What the constraints hold must still be held at the end of Newton's step.
        pull = constraints.face(at.x, at.gradient + model.turn).gradient
        holds &= site.exact | (face.free | (abs(pull) <= CLEAR * noise)).all()
    persisting &= count > 1
    onwards = xp.where(persisting & (newton * gradient < 0), multiple * newton, 0)
    return Agreement(holds, bent & ~loose, doubted, persisting & far, onwards, passes + more)


def _readings(
    site: Site, multiple: jax.Array, aside: jax.Array, sloped: jax.Array, wanted: Any, room: Any
) -> _Readings:
    """Look at the loss a `multiple` of Newton's step away, with a step `aside` added to each.

    A slope that does not turn is that of a plateau, or one example has lent all the curvature.
    Chance can also leave one as it was, so those entries are taken further, alone.
    """
    xp, at, face, newton = namespace(aside), site.at, site.face, site.model.parts.sum(0)

    def unsure(last: _Readings) -> jax.Array:
        again = xp.where(last.finite == 0, last.multiple >= _LEAST, last.persisting.any())
        return wanted & again & (last.finite < 2) & (last.passes < room)

    def read(last: _Readings) -> _Readings:
        first, step = last.finite == 0, last.multiple * newton
        step = xp.where(first, step + last.multiple * aside, CLEAR * last.persisting * step)
        moved, rise, turn = seen = site.change(step)
        persisting = last.persisting & face.holds(at.x + moved) & (abs(turn / face.gradient) <= 1)
        after = _Readings(
            last.multiple, select(first, seen, last.first), last.finite + 1, persisting, last.passes
        )
        # Outside the loss's domain, try a shorter step.
        outside = first & ~xp.isfinite(rise + turn @ moved)
        after = select(outside, last._replace(multiple=last.multiple / _LEAST), after)
        return after._replace(passes=last.passes + 1)

    still, none = ~((newton != 0) | (aside != 0)).any(), xp.int32(0)
    suspects = sloped & ~site.exact & wanted & ~still
    start = _Readings(multiple, (0 * at.x, 0 * multiple, 0 * at.x), none + still, suspects, none)
    return while_loop(unsure, read, start)


def _contracts(site: Site, wanted: jax.Array, room: Any) -> tuple[jax.Array, jax.Array]:
    """Whether the same Hessian halves the slope that Newton's step leaves, and the passes taken.

    It does not if a slope across a valley has hidden one along it, which has less curvature.
    """
    xp, stiff = namespace(site.at.x), site.model.stiff

    def stepped(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        passes, step, _, last = carry
        slopes = stiff @ (site.face.gradient + site.change(step)[2])
        return passes + 1, step - slopes @ stiff, last, slopes @ slopes / 2

    start = xp.int32(0), site.model.parts.sum(0), site.model.gap, site.model.gap
    steps = xp.where(wanted & (room >= 2), 2, 0)
    passes, _, before, after = while_loop(lambda carry: carry[0] < steps, stepped, start)
    return (passes > 0) & (after <= before / 4 + site.round_off), passes


def _is_bent(site: Site, lengths: jax.Array, bending: jax.Array) -> jax.Array:
    """Whether the flattest direction slopes, and half of its curvature may not be its own.

    A point beside the floor of a valley that bends has curvature that the floor lacks: its distance
    from the floor, times how fast a straight step leaves it. `bending` is the gradient's second
    derivative along that step, and `lengths` are those of the rows of `Newton.stiff`.
    """
    xp, stiff, x = namespace(lengths), site.model.stiff, site.at.x
    across, slopes = xp.arange(len(stiff)) != xp.argmax(lengths), stiff @ site.face.gradient
    extent = norm(site.model.units * x)
    beside = xp.hypot(norm(across * slopes), np.finfo(x.dtype).eps * extent)
    # A floor may bend as it likes if it is level for as far as the parameters are large.
    level = norm(~across * slopes) * extent <= site.round_off * lengths.max()
    return (beside * norm(across * (stiff @ bending)) > 1 / 2) & ~level
