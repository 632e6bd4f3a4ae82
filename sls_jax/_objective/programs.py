"""Compiled programs, kept for the most recent losses only.

`jax.jit` with the loss as a static argument would keep every loss that it has ever seen, and a loop
that makes a new kind of loss for each fit would run out of memory.
"""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax

from sls_jax._objective import tracing

_KEPT = 32  # enough for `compare` to run every method twice without compiling again


@functools.lru_cache(_KEPT)
def compiled(function: Callable[..., Any], static: Hashable, stream: Hashable = None) -> Any:
    """`function(static, *arrays)`, compiled. A `stream` is let go with its entry."""

    def program(*arrays: Any) -> Any:
        # By default a GPU or TPU rounds the factors of a float32 product to 10 or 7 bits.
        with jax.default_matmul_precision("highest"), tracing.as_last_read():
            return function(static, *arrays)

    return jax.jit(program)
