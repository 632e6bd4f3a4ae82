"""Type aliases shared by every layer."""

from typing import Any, TypeAlias

import jax

PyTree: TypeAlias = Any
Scalar: TypeAlias = float | jax.Array
