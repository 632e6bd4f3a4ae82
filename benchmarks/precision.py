"""Running under a chosen floating-point precision."""

import contextlib

import jax


@contextlib.contextmanager
def x64(enabled=True):
    """`jax.enable_x64`, which jax 0.7 does not have."""
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", enabled)
    try:
        yield
    finally:
        jax.config.update("jax_enable_x64", before)
