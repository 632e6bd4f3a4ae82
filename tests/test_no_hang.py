"""Jobs of an ordinary size, compiled as users compile them, on two cores as in Colab.

Two batches of LAPACK calls can wait for each other there for good, so each job has a time limit.
"""

import os
import subprocess
import sys

import pytest

PREAMBLE = """
import os
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
import jax, jax.numpy as jnp, numpy as np, sls_jax as sls
rng = np.random.default_rng(0)
"""

WIDE_LAYERS = """
def loss(w, x):
    return jnp.mean((jnp.tanh(x @ w[0]) @ w[1] - x) ** 2)

def fall(opt, shape, transform):
    w, x = np.float32(rng.normal(size=shape) / 32), np.float32(rng.normal(size=(8, shape[-1])))
    step = sls.make_step(lambda w: loss(w, x), opt)
    w, step = tuple(w), jax.jit(transform(step))
    state, values = transform(opt.init)(w), []
    for _ in range(20):
        w, state, info = step(w, state)
        values.append(info.value)
    return np.max(values[-1] / values[0])

assert fall(sls.adam_linesearch(20), (2, 1024, 1024), lambda f: f) < 0.1
assert fall(sls.soap_linesearch(20), (2, 1024, 1024), lambda f: f) < 0.1
assert fall(sls.soap_linesearch(20), (2, 2, 256, 256), jax.vmap) < 0.1
"""

FACTORISATIONS = """
from sls_jax._core import backend

roots = np.float32(rng.normal(size=(6, 64, 128, 128)) / 32)
matrices = list(roots @ roots.mT + np.eye(128, dtype="f"))

def whitened(matrix):
    factor = backend.cholesky(matrix)
    return backend.solve_lower(factor, backend.solve_lower(factor, matrix).T)

side_by_side = jax.jit(lambda stacks: [jax.vmap(whitened)(stack) for stack in stacks])
for _ in range(10):
    assert abs(np.array(side_by_side(matrices)) - np.eye(128)).max() < 1e-4
"""


@pytest.mark.parametrize(
    "job", [WIDE_LAYERS, FACTORISATIONS], ids=["wide layers", "factorisations"]
)
def test_it_finishes(job):
    environment = {name: value for name, value in os.environ.items() if name != "XLA_FLAGS"}
    environment["JAX_PLATFORMS"] = "cpu"
    subprocess.run([sys.executable, "-c", PREAMBLE + job], env=environment, timeout=240, check=True)
