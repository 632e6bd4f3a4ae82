"""What the loss does where the Hessian cannot say: along directions that do not curve upwards."""

from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import namespace, norm, while_loop
from sls_jax._curvature.newton import arbitrary
from sls_jax._stopping.site import Site


class WayDown(NamedTuple):
    step: jax.Array
    gain: jax.Array  # zero if there is none
    searched: jax.Array
    awake: jax.Array  # the parameters that had a gradient after the last and shortest step
    woken: jax.Array  # and after any step
    passes: jax.Array


def way_down(site: Site, reach: jax.Array, wanted: jax.Array, room: Any) -> WayDown:
    """Try ever shorter steps until one lowers the loss, or the loss no longer feels them."""
    xp, x, model, face = namespace(site.at.x), site.at.x, site.model, site.face

    def tried(last: WayDown) -> WayDown:
        step = xp.where(reach > 0, reach, 1) * arbitrary(model.flat[:, 0], last.passes) @ model.flat
        sizes = xp.maximum(abs(x), 1)
        step += model.inert * sizes * arbitrary(x, last.passes + len(x))
        # A parameter with hardly any curvature gets a step so long that it can spoil the others'.
        cut = (last.passes % 2 == 1) & (abs(step) > sizes)
        step = xp.where(cut, xp.copysign(sizes, step), step)
        step = xp.where(x <= face.lower, abs(step), xp.where(x >= face.upper, -abs(step), step))
        step, rise, turn = site.change(xp.ldexp(step, -last.passes))
        # Round-off can pass for a fall of the loss, but not for a change of its slope too.
        felt = ~(abs(turn @ step) <= site.visible) & ~(abs(rise) <= site.visible)
        gain, awake = xp.where(felt & (rise < 0) & xp.isfinite(rise), -rise, 0), turn != 0
        step = xp.where(model.inert & ~awake, 0, step)
        searched = (gain > 0) | ~(felt | cut.any())
        return WayDown(step, gain, searched, awake, last.woken | awake, last.passes + 1)

    most, nobody = xp.minimum(room, 2 * np.finfo(x.dtype).nmant), xp.zeros(len(x), bool)
    needless = ~(model.inert.any() | (model.flat != 0).any())
    start = WayDown(0 * x, 0 * reach, needless, nobody, nobody, xp.int32(0))
    return while_loop(lambda last: wanted & ~last.searched & (last.passes < most), tried, start)


def drifted(site: Site, wanted: jax.Array, room: Any) -> tuple[jax.Array, jax.Array]:
    """The parameters that have together run off to where they have no effect, and the passes.

    The loss then rises on the way back, but not on the way onwards. Between redundant parameters
    it rises both ways, or neither.
    """
    xp, at, part = namespace(site.at.x), site.at, site.model.drift
    units, clear = xp.sqrt(site.model.diagonal), xp.sqrt(site.visible * site.size)
    # Flat directions are found only roughly, so also try the whole way of those that they hold.
    travel = at.x - at.origin
    drifts = xp.stack([part, xp.where(2 * part / travel > 1, travel, 0)])

    def tried(carry: tuple[Any, Any, Any]) -> tuple[Any, Any, Any]:
        (row, back), passes = divmod(carry[0], 2), carry[2]
        level = abs(site.change(xp.where(back, -drifts[row], drifts[row]))[1]) <= clear
        return carry[0] + 1 + (~level & (back == 0)), (back == 1) & ~level, passes + 1

    wanted &= ~site.exact & (norm(units * part) ** 2 > clear) & (room >= 2 * len(drifts))
    start = xp.int32(0), xp.bool_(False), xp.int32(0)
    _, found, passes = while_loop(lambda c: wanted & ~c[1] & (c[0] < 2 * len(drifts)), tried, start)
    return found & (abs(units * part) > abs(units * part).max() / 10), passes
