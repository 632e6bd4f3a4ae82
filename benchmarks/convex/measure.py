"""A problem with its gap, and how a solver's way to the target is recorded."""

import dataclasses
import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import sls_jax as sls

TARGET = 1e-4
GAP = 1e-5  # at which a peer is stopped, when ours runs to "converged"
KEYS = (0, 1, 2)

# f*, in float64.
OPTIMA = {
    "a9a": 0.3233491733,
    "w8a": 0.05107364811,
    "kddcup": 0.01673015011,
    "sleep": 0.7381766629,
    "connect4": 0.6015576451,
    "fashion": 0.4524722122,
    "houses_raw": 2416060540.0,
    "mushrooms": 0.01447099976,
    "spambase": 0.2108574904,
}


@dataclasses.dataclass
class Case:
    name: str
    problem: Any
    optimum: float

    @functools.cached_property
    def data(self):
        return jax.tree.map(jnp.asarray, self.problem.data)

    @functools.cached_property
    def initial(self):
        return self.problem.objective(self.problem.params)

    @property
    def goal(self):
        return self.optimum + TARGET * (self.initial - self.optimum)

    @functools.cached_property
    def compiled_mean(self):
        return jax.jit(self.mean)

    def mean(self, params, data):
        return jax.vmap(self.problem.loss, (None, 0))(params, data).mean()

    def gap_of(self, value):
        return (value - self.optimum) / (self.initial - self.optimum)

    def gap(self, params):
        """In float32, which is good to about 1e-6."""
        return self.gap_of(float(self.compiled_mean(params, self.data)))

    def meets_target(self, params):
        return self.gap_of(self.problem.objective(params)) <= TARGET

    def minimize(self, **options):
        problem = self.problem
        return sls.minimize(problem.loss, problem.params, problem.data, progress=False, **options)


def timed(function, repeats=1):
    """The result and the seconds of the fastest call."""
    calls = []
    for _ in range(repeats):
        began = time.perf_counter()
        calls.append((jax.block_until_ready(function()), time.perf_counter() - began))
    return min(calls, key=lambda call: call[1])


def trace(case, max_passes, **options):
    """Run `minimize` until it meets the target, and take the true gap after every trial."""
    gaps = []

    def note(state):
        gaps.append(case.gap(state.params))
        return gaps[-1] <= TARGET and case.meets_target(state.params)

    result = case.minimize(max_passes=max_passes, callback=note, **options)
    return result, np.array(gaps)


def geometric_mean(values):
    return float(np.exp(np.mean(np.log(values))))


def print_table(header, rows):
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(row) + " |")
    print(flush=True)
