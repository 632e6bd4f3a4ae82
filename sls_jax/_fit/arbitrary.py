"""Vectors that look random, and are the same in every run."""

from typing import Any

import jax
import numpy as np

from sls_jax._core.backend import namespace
from sls_jax._objective.chunks import scramble


def arbitrary(like: jax.Array, seed: Any) -> jax.Array:
    """Numbers of either sign and of size ½ to 1, which share no symmetry with a model."""
    xp = namespace(like)
    words = scramble(xp.arange(len(like), dtype=np.uint32), xp.array([seed, 1], np.uint32))
    uniform = words.astype(like.dtype) / 2.0**32 - 0.5
    return uniform + xp.copysign(0.5, uniform)
