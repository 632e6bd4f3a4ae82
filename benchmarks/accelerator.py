"""`minimize` against `optax.lbfgs` on ten million rows, on JAX's default device.

python -m benchmarks.accelerator [--rows N]

It needs no download, and about 4 GB of memory on the host and on the device.
"""

import argparse
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import expit

from benchmarks.convex import calls, peers
from benchmarks.convex.measure import GAP, Case, print_table

COLUMNS, BLOCK = 32, 10**5


def logistic(weights, example):
    score = example[0] @ weights
    return jax.nn.softplus(score) - example[1] * score


def examples(rows):
    rng = np.random.default_rng(0)
    x, y = np.empty((rows, COLUMNS), "f4"), np.empty(rows, "f4")
    truth = rng.normal(size=COLUMNS) / 3
    for start in range(0, rows, BLOCK):
        x[start : start + BLOCK] = block = rng.standard_normal((BLOCK, COLUMNS), "f4")
        y[start : start + BLOCK] = block @ truth > rng.logistic(size=BLOCK)
    return x, y


class Tall(NamedTuple):
    """Its objective and optimum are computed on the host, since a TPU has no float64."""

    loss: Any
    params: Any
    data: Any

    def blocks(self):
        for start in range(0, len(self.data[1]), BLOCK):
            yield (leaf[start : start + BLOCK].astype(float) for leaf in self.data)

    def objective(self, w):
        scores = ((x @ np.asarray(w, float), y) for x, y in self.blocks())
        return sum(np.sum(np.logaddexp(0, z) - y * z) for z, y in scores) / len(self.data[1])

    def optimum(self):
        """Newton's method, with the Hessian of the first block."""
        w, (first, _) = np.zeros(len(self.params)), next(self.blocks())
        for _ in range(8):
            gradient = sum((expit(x @ w) - y) @ x for x, y in self.blocks()) / len(self.data[1])
            weights = expit(first @ w) * expit(-first @ w) / len(first)
            w -= np.linalg.solve((first.T * weights) @ first, gradient)
        return self.objective(w)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=float, default=1e7, help="rounded up to a multiple of 1e5")
    options = parser.parse_args()
    rows = int(np.ceil(options.rows / BLOCK)) * BLOCK
    problem = Tall(logistic, np.zeros(COLUMNS, "f4"), examples(rows))
    case = Case("tall", problem, problem.optimum())
    goal = case.optimum + GAP * (case.initial - case.optimum)
    loop, data = peers.lbfgs_loop(problem.loss, goal), jax.device_put(problem.data)
    jax.config.update("jax_enable_compilation_cache", False)
    ours = calls.first_and_warm(lambda: case.minimize().params)
    theirs = calls.first_and_warm(lambda: loop(problem.params, data))

    print(f"{rows:,} rows of {COLUMNS} columns on {jax.devices()[0].device_kind}\n")
    pairs = zip(("First call", "Warm"), ours, theirs, strict=True)
    cells = [[name, f"{a:.3f}", f"{b:.3f}", f"{b / a:.2f}×"] for name, a, b in pairs]
    print_table(["Seconds", 'minimize, to "converged"', "optax.lbfgs, to 1e-5", "Our speed"], cells)


if __name__ == "__main__":
    main()
