"""How long a run has made no progress."""

from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import namespace


class StallCounter(NamedTuple):
    value: jax.Array  # the lowest that was progress
    gap: jax.Array  # and the lowest estimate of f − f*
    idle: jax.Array  # readings since then

    @classmethod
    def start(cls, x: jax.Array) -> "StallCounter":
        xp = namespace(x)
        return cls(xp.full((), np.inf, x.dtype), xp.full((), np.inf, x.dtype), xp.int32(0))

    def after(
        self, value: jax.Array, slack: jax.Array, gap: jax.Array, anew: Any = False
    ) -> "StallCounter":
        """Progress is a value that is lower by more than `slack`, or a gap that has halved."""
        xp = namespace(value)
        lower, nearer = (value + slack < self.value) | anew, (2 * gap < self.gap) | anew
        return StallCounter(
            xp.where(lower, value, self.value),
            xp.where(nearer, gap, self.gap),
            xp.where(lower | nearer, 0, self.idle + 1),
        )
