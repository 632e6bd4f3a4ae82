"""What the loss does where the Hessian cannot say: along directions that do not curve upwards."""

from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import namespace, norm, while_loop
from sls_jax._curvature.newton import outwards
from sls_jax._fit.arbitrary import arbitrary
from sls_jax._stopping.site import CLEAR, Site

_ALONE = 2  # the row of the parameters that drift alone, after those that drift together


class WayDown(NamedTuple):
    step: jax.Array
    gain: jax.Array  # zero if there is none
    searched: jax.Array
    awake: jax.Array  # the parameters that had a gradient after the last and shortest step
    woken: jax.Array  # and after any step
    halvings: jax.Array
    rise: jax.Array  # finite if `step` is yet to be tried: the rise before it was corrected
    queued: jax.Array  # the step to try before a new one is drawn, if it is not zero
    passes: jax.Array


class Drift(NamedTuple):
    gone: jax.Array  # the parameters that no longer have an effect
    searched: jax.Array
    row: jax.Array  # of the way to try next
    onwards: jax.Array  # its rise onwards. If that is level, the way back is next
    unopposed: jax.Array  # the entries whose slope that step onwards did not turn
    passes: jax.Array


def way_down(site: Site, reach: jax.Array, wanted: jax.Array, room: Any) -> WayDown:
    """Try ever shorter steps until one lowers the loss, or the loss no longer feels them.

    A straight step climbs the side of a valley that bends. Newton's step leads back to its floor.
    """
    xp, x, model, face = namespace(site.at.x), site.at.x, site.model, site.face
    # Any real fall counts, however loose the tolerance, for it may go on.
    units, visible = model.units, site.round_off + site.slack
    inwards = xp.where(x <= face.lower, 1, xp.where(x >= face.upper, -1, 0)).astype(x.dtype)

    def tried(last: WayDown) -> WayDown:
        correcting, drawing = last.rise < np.inf, ~last.queued.any()
        step, cut = _drawn(site, reach, inwards, last.halvings)
        step = xp.where(drawing, step, last.queued)
        step = xp.where(inwards == 0, step, inwards * abs(step))
        step, rise, turn = site.change(xp.where(correcting, last.step, step))

        # Round-off can pass for a fall of the loss, but not for a change of its slope too.
        falls = (-rise > visible) & (abs(turn @ step) > visible) & xp.isfinite(rise)
        expected = visible + 2 * model.flatness * norm(units * step) ** 2
        level = xp.maximum(abs(rise), abs(turn * step) @ model.inert) <= expected
        radius, awake = xp.maximum(norm(units * step), xp.sqrt(site.size) / CLEAR), turn != 0
        spare = (~falls & ~level) * (room - last.passes - 1)
        correction, products = model.correction(turn, radius, spare)
        corrects = (rise - correction @ turn / 2 < -visible) & (rise < last.rise / 2) & ~falls
        queued = xp.where(rise > expected, _suggested(step, rise, turn, model.inert, drawing), 0)
        queued = xp.where(correcting, last.queued, queued)
        return WayDown(
            step=xp.where(model.inert & ~awake, 0, xp.where(corrects, step - correction, step)),
            gain=xp.where(falls, -rise, 0),
            searched=falls | (level & drawing & ~cut & ~correcting & ~corrects),
            awake=awake,
            woken=last.woken | awake,
            halvings=last.halvings + (~corrects & ~queued.any()),
            rise=xp.where(corrects, rise, np.inf),
            queued=queued,
            passes=last.passes + 1 + products,
        )

    def going(last: WayDown) -> jax.Array:
        short = last.halvings >= 2 * np.finfo(x.dtype).nmant
        return wanted & ~last.searched & ~short & (last.passes < room)

    nobody, none, zero = xp.zeros(len(x), bool), xp.int32(0), xp.zeros_like(reach)
    needless = ~(model.inert.any() | (model.flat != 0).any())
    start = WayDown(0 * x, zero, needless, nobody, nobody, none, zero + np.inf, 0 * x, none)
    return while_loop(going, tried, start)


def _drawn(
    site: Site, reach: jax.Array, inwards: jax.Array, halvings: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """An arbitrary step among the flat directions, and whether any entry of it was cut short."""
    xp, x, model, odd = namespace(reach), site.at.x, site.model, halvings % 2 == 1
    step = arbitrary(model.flat[:, 0], halvings) @ model.flat
    step = xp.where(reach > 0, reach, 1) * xp.where(model.inward.any() & ~odd, model.inward, step)
    step, sizes = xp.where(step @ inwards < 0, -step, step), xp.maximum(abs(x), 1)
    step += model.inert * sizes * arbitrary(x, halvings + len(x))
    # A parameter with hardly any curvature gets a step so long that it can spoil the others'.
    cut = odd & (abs(step) > sizes)
    return xp.ldexp(xp.where(cut, xp.copysign(sizes, step), step), -halvings), cut.any()


def _suggested(
    step: jax.Array, rise: jax.Array, turn: jax.Array, inert: jax.Array, is_new: jax.Array
) -> jax.Array:
    """Where a rise of the third order or higher, as in a deep network of zeros, may be a fall."""
    xp = namespace(step)
    # In a product, the first factor's entries account for the whole rise. Mirror only those.
    shares = inert * xp.maximum(turn * step, 0)
    mirrored = ~inert | ((shares > 0) & (xp.cumsum(shares) - shares < rise))
    # A rise that is much steeper than a quartic's hides a lower order that falls.
    steep = (turn @ step > 5 * rise) & ~inert.any()
    return xp.where(steep, step / 2, xp.where(is_new, xp.where(mirrored, -step, step), 0))


def drifted(site: Site, wanted: jax.Array, room: Any) -> Drift:
    """Find parameters that have run off, alone or together, to where they have no effect.

    The loss then rises on the way back, but not on the way onwards. Between redundant parameters
    it rises both ways, or neither.
    """
    xp, at, part = namespace(site.at.x), site.at, site.model.drift
    units, clear = site.model.units, xp.sqrt(site.visible * site.size)
    travel, out = at.x - at.origin, site.face.free * outwards(at.x, at.origin)
    part = (norm(units * part) ** 2 > clear) * part
    # Flat directions are found only roughly. If one rises, try the whole way of those it holds.
    whole = xp.where(2 * part / travel > 1, travel, 0)
    # A parameter that ran off alone took its curvature with it, so no direction seems flat.
    alone = xp.where((units * out) ** 2 < np.finfo(out.dtype).eps ** (2 / 3) * site.size, out, 0)
    drifts, rows = xp.stack([part, whole, alone]), xp.arange(3, dtype=np.int32)

    def following(row: Any) -> jax.Array:
        return xp.where(drifts.any(1) & (rows >= row), rows, len(rows)).min()

    def tried(last: Drift) -> Drift:
        drift, back = drifts[last.row], last.onwards <= clear
        _, rise, turn = site.change(xp.where(back, -drift, drift))
        shares = (units * drift) ** 2 + xp.nan_to_num(abs(turn * drift))
        # What is wrong in a rough direction can be felt only on the way back.
        rises = ~(abs(rise) <= CLEAR * (last.onwards + site.visible) + clear * (last.row < _ALONE))
        # One row among thousands is lost in the loss's round-off, but not in its own slope's.
        pushed = last.unopposed & (last.row == _ALONE) & (-turn * drift > site.visible)
        gone = back & (rises | pushed) & (shares > shares.max() / 100)
        unopposed = (abs(turn) <= abs(site.face.gradient)) & site.face.holds(at.x + drift)
        onwards = xp.where(back, np.inf, abs(rise))
        # A direction that is level both ways is redundant, and needs no second try.
        row = following(xp.maximum(last.row + ~(onwards <= clear), back * _ALONE))
        searched = gone.any() | (row == len(rows))
        return Drift(gone, searched, row, onwards, unopposed, last.passes + 1)

    def going(last: Drift) -> jax.Array:
        return ~last.searched & (last.passes < room)

    first, never, nobody = following(0), xp.full_like(clear, np.inf), xp.zeros(len(out), bool)
    needless = ~wanted | site.exact | (first == len(rows))
    return while_loop(going, tried, Drift(nobody, needless, first, never, nobody, xp.int32(0)))
