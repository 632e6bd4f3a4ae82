"""Bounded least squares in float64, against scipy's `lsq_linear` and L-BFGS-B.

python -m benchmarks.bounds [DATA]

An error is the largest difference from `lsq_linear`'s weights, relative to the largest of those,
with each weight measured in the unit of its column. L-BFGS-B is told when it is within 1e-6.
"""

import argparse
import contextlib
from pathlib import Path

import numpy as np
import scipy.optimize

import sls_jax as sls
from benchmarks.convex.measure import print_table
from benchmarks.datasets import table
from benchmarks.precision import x64

TARGET, BUDGET = 1e-6, 2000


def loss(w, example):
    return (example[0] @ w - example[1]) ** 2 / 2


def tables(folder):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(20_000, 50)) + rng.normal(size=(20_000, 1))
    yield "correlated", x, x @ rng.normal(size=50) + rng.normal(size=len(x))
    if folder:
        for name in ("537_houses", "spambase", "sleep"):
            yield name, *table(folder, name)
        yield "537_houses, raw", *table(folder, "537_houses", standardise=False)


def lbfgsb_passes(x, y, bounds, error, memory):
    gram, moment, errors = x.T @ x / len(x), x.T @ y / len(x), []
    free = np.linalg.lstsq(x, y)[0]

    def objective(w):
        """The loss less a constant, which is quicker and has less round-off."""
        errors.append(error(w))
        if errors[-1] <= TARGET:
            raise StopIteration
        return (w - free) @ gram @ (w - free) / 2, gram @ w - moment

    options = {"maxcor": memory, "ftol": 0, "gtol": 0, "maxfun": BUDGET}
    with contextlib.suppress(StopIteration):
        limits = scipy.optimize.Bounds(*bounds)
        scipy.optimize.minimize(
            objective, 0 * free, jac=True, method="L-BFGS-B", bounds=limits, options=options
        )
    return str(len(errors)) if errors[-1] <= TARGET else f"missed ({min(errors):.0e})"


def row(x, y, bounds):
    q, r = np.linalg.qr(x)
    unit = np.linalg.norm(x, axis=0)
    scaled = tuple(bound * unit for bound in bounds)
    best = scipy.optimize.lsq_linear(r / unit, q.T @ y, scaled, "bvls", tol=1e-14)

    def error(w):
        return abs(np.asarray(w) * unit - best.x).max() / abs(best.x).max()

    log = []
    result = sls.minimize(
        loss,
        np.zeros(x.shape[1]),
        (x, y),
        bounds=bounds,
        max_passes=BUDGET,
        progress=False,
        callback=lambda state: log.append((error(state.params), float(state.passes))),
    )
    reached = next((f"{passes:.1f}" for found, passes in log if found <= TARGET), "missed")
    return [
        f"{np.count_nonzero(best.active_mask)} of {x.shape[1]}",
        f"{error(result.params):.0e}, {result.status} after {result.passes:.1f}",
        reached,
        *(lbfgsb_passes(x, y, bounds, error, memory) for memory in (10, 50)),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, nargs="?", help="see docs/benchmark-data.md")
    rows = []
    for name, x, y in tables(parser.parse_args().folder):
        x, y = np.column_stack([x, np.ones(len(x))]), y.astype(float)
        spread, free = x.std(0)[:-1], np.linalg.lstsq(x, y)[0][:-1]
        box = np.append(np.median(abs(free * spread)) / spread, np.inf)  # the intercept is free
        positive = np.where(box < np.inf, 0, -np.inf), np.full_like(box, np.inf)
        for title, bounds in (("w ≥ 0", positive), ("a box", (-box, box))):
            with x64():
                rows.append([f"{name}, {title}", *row(x, y, bounds)])
    header = ["Problem", "On a bound", "Our final error", "Our passes to 1e-6"]
    print_table([*header, "L-BFGS-B's", "With a memory of 50"], rows)


if __name__ == "__main__":
    main()
