"""Running a measurement in a process that has compiled nothing."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import jax


def in_new_process(function, *arguments):
    """The process has done its imports and found its devices, and has no compilation cache."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, function.__module__])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(_call, function, *arguments).result()


def _call(function, *arguments):
    jax.config.update("jax_enable_compilation_cache", False)
    jax.devices()
    return function(*arguments)
