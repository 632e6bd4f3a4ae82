"""The probe beyond Newton's step, for parameters that ran off along a tail of the loss.

Counterexample: with separable classes Newton's step gains next to nothing, but no minimum exists.
"""

from typing import NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import namespace
from sls_jax._fit.model import CLEAR, Model

RISE = 1e3  # times the round-off: how far the model expects the loss to rise at the probe
_NAMED = 0.01  # of the largest effect: the least for which a parameter is named


def step(model: Model, slopes: jax.Array, round_off: jax.Array) -> jax.Array:
    """Newton's step for these `slopes`, made so long that a minimum's far side must show."""
    xp = namespace(slopes)
    length = xp.sqrt(RISE * round_off) / xp.sqrt(model.gain(slopes))
    return model.shift(-length * (slopes / model.curvatures))


def leading(effects: jax.Array) -> jax.Array:
    return (effects > 0) & (effects >= _NAMED * effects.max())


class Travel(NamedTuple):
    """The part of the way from the start that has no effect, according to the model.

    Counterexample: one long step carries a rate so far along exp(−rate) that Newton's step no
    longer shows it. The loss then rises on the way back, and stays level on the way onwards.
    """

    onwards: jax.Array
    together: jax.Array  # the part of it along flat directions. Other entries move alone
    separate: jax.Array  # √Hᵢᵢ times each of its entries

    @classmethod
    def of(cls, model: Model, x: jax.Array, origin: jax.Array, size: jax.Array) -> "Travel":
        """`size` is that of the loss."""
        xp, eps = namespace(x), np.finfo(x.dtype).eps
        alone = model.free * _outwards(x, origin)
        idle = (alone != 0) & (model.separate(alone) ** 2 < eps ** (2 / 3) * size)

        way = _outwards(model.Q @ (x / model.scale), model.Q @ (origin / model.scale))
        curvatures, slight = abs(model.eigenvalues), eps**0.5
        flat = (curvatures < slight) & (curvatures * way**2 < slight * size)
        together = model.shift(xp.where(flat & (way**2 > slight * size), way, 0))
        onwards = xp.where(idle, alone, together)
        return cls(onwards, together, abs(model.separate(onwards)))

    @property
    def back(self) -> jax.Array:
        """It stops short of zero, where a loss that ignores scale magnifies any error."""
        return self.onwards / CLEAR - self.onwards

    def one_sided(
        self,
        gradient: jax.Array,
        y_back: jax.Array,
        y_onwards: jax.Array,
        round_off: jax.Array,
        clear: jax.Array,
    ) -> jax.Array:
        """The entries that ran off, from the gradient's differences on the two ways.

        A flat direction is found only roughly, so its effect must be `clear`.
        """
        xp, effects = namespace(gradient), abs(y_back * self.onwards)
        # By Cauchy and Schwarz, a quadratic's effect on an entry is no more than this.
        quadratic = self.separate * xp.sqrt(abs(self.onwards @ y_onwards)) + round_off
        alone = (abs(y_onwards) <= abs(gradient)) & (effects > CLEAR * quadratic)
        together = abs(y_back @ self.together) > CLEAR * abs(y_onwards @ self.together) + clear
        return alone | (together & leading(effects))


def _outwards(end: jax.Array, start: jax.Array) -> jax.Array:
    """The way that coordinates have gone away from zero, or else zero."""
    xp = namespace(end)
    return xp.sign(end) * xp.maximum(abs(end) - abs(start), 0)
