"""The default method with its rule for the window replaced."""

import dataclasses
import math

import numpy as np

from sls_jax._fit.stream.memory import changed
from sls_jax.methods import Auto


class WithoutDelta(Auto):
    """The window still grows if it contradicts the pool."""

    _accuracy = math.inf


@dataclasses.dataclass(frozen=True)
class Timetable(Auto):
    growth: float = 1.1  # of the window, at each trial

    def _move(self, objective, now, key, room, tol):
        chunks = min(self.growth ** int(now.search.num_trials), 2**20)
        return super()._move(objective, changed(now, window=np.int32(chunks)), key, room, tol)


VARIANTS = {
    "default": Auto(),
    "without δ": WithoutDelta(),
    **{f"{100 * (growth - 1):.0f}% a trial": Timetable(growth=growth) for growth in (1.04, 1.1)},
}
