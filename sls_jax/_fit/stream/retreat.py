"""A draw that is not finite is evidence that the mean is not, so the run moves back."""

from typing import Any

import jax
import numpy as np

from sls_jax._core import transition
from sls_jax._core.backend import namespace, select, while_loop
from sls_jax._core.result import Status
from sls_jax._fit.approach import RULE
from sls_jax._fit.moves import Iterate
from sls_jax._fit.stream.memory import Setting, changed
from sls_jax._fit.stream.windows import swept
from sls_jax._objective.mean_loss import Sample

_SHARES = 1 / 16, 1 / 4, 1  # of the way back to the start
_SETBACKS = 32  # after which the optimum is taken to lie where the mean is not finite


def retreated(
    setting: Setting, now: Iterate, sample: Sample, budget: jax.Array, final: bool
) -> tuple[Iterate, jax.Array, jax.Array]:
    """Go back until `sample` is finite. Also returns a status, and the chunks that were evaluated.

    If there is no way back, a `final` point ends the run. From any other, smaller windows may be
    finite and lead away. The test reads the sample again, so it is not left out of the verdict.
    """
    xp, (x, _, search, memory) = namespace(now.x), now
    chunks, no = sample.stop - sample.start, xp.bool_(False)
    most = xp.minimum(len(_SHARES), budget // chunks) * (x != memory.origin).any()

    def further(carry: Any) -> Any:
        point = memory.origin + (1 - xp.array(_SHARES, x.dtype)[carry[0]]) * (x - memory.origin)
        point = xp.clip(point, xp.minimum(x, memory.origin), xp.maximum(x, memory.origin))
        return carry[0] + 1, point, swept(setting, sample, point)[0].value

    first = xp.int32(0), x, xp.full((), np.nan, x.dtype)
    tries, point, value = while_loop(lambda c: (c[0] < most) & ~xp.isfinite(c[2]), further, first)
    found = xp.isfinite(value)
    # A pool with no draws makes the next trial begin anew.
    back = changed(
        Iterate(point, value, search, memory), pool=memory.pool._replace(draws=0 * value)
    )
    after = changed(
        select(found, back, changed(now, window=(memory.window + 1) // 2)),
        drawn=xp.maximum(memory.drawn, sample.stop),
        doubted=xp.maximum(memory.doubted, sample.stop),
        setbacks=memory.setbacks + 1,
        held=no,
        ready=no,
        tested=0 * memory.tested,
    )
    if not final:
        after = after._replace(search=transition.advance(RULE, search, 0 * search.alpha, no, no))
    lost = (final & ~found & (tries == len(_SHARES))) | (memory.setbacks + 1 >= _SETBACKS)
    return after, Status.first((Status.NOT_FINITE, lost)), tries * chunks
