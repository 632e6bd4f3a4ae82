"""Float64 for the length of a call, where the platform has it. JAX's global setting stays."""

from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.experimental

_X64_HOME: Any = jax if hasattr(jax, "enable_x64") else jax.experimental  # it moved after 0.7


def has_float64() -> bool:
    """A TPU lacks it, and so does Apple's Metal."""
    return jax.default_backend() in ("cpu", "gpu")


def float64(on: bool) -> AbstractContextManager[Any]:
    return _X64_HOME.enable_x64(on)
