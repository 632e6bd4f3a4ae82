"""Thousands of small fits with `argmin`, beside the usual loops and optimistix.

python -m benchmarks.many_fits [one | derivative]

Each JAX solver runs in a new process, from NumPy data, in float32. A first call includes tracing
and compilation. A fit agrees if its loss is within 1e-4 of the loop's, in float64. optimistix is
left out unless it is installed: pip install optimistix.
"""

import argparse
import importlib.util
import time

import jax
import jax.numpy as jnp
import numpy as np
from scipy import optimize

import sls_jax as sls
from benchmarks.convex.measure import print_table, timed
from benchmarks.precision import x64
from benchmarks.processes import in_new_process

TIMES = np.linspace(0, 6, 24)


def curves(fits):
    rng = np.random.default_rng(0)
    a, k, c = rng.uniform([2, 0.4, 0], [10, 2, 1], (fits, 3)).T[..., None]
    y = a * np.exp(-k * TIMES) + c + 0.1 * rng.normal(size=(fits, len(TIMES)))
    return np.ones(3), (np.broadcast_to(TIMES, y.shape), y)


def residual(w, example):
    return w[0] * jnp.exp(-w[1] * example[0]) + w[2] - example[1]


def curve_loss(w, example):
    return residual(w, example) ** 2


def curve_fit_loop(start, data):
    def curve(t, a, k, c):
        return a * np.exp(-k * t) + c

    return np.array([optimize.curve_fit(curve, TIMES, y, start)[0] for y in data[1]])


def bootstraps(fits):
    rng = np.random.default_rng(0)
    x = np.c_[np.ones(2000), rng.normal(size=(2000, 9)) * np.geomspace(0.1, 30, 9)]
    y = 1.0 * (x @ (0.4 / x.std(0).clip(0.1)) > 4 + rng.logistic(size=2000))
    rows = rng.integers(2000, size=(fits, 2000))
    return np.zeros(10), (x[rows], y[rows])


def logistic(w, example):
    return jax.nn.softplus(example[0] @ w) - example[1] * (example[0] @ w)


def statsmodels_loop(_, data):
    from statsmodels.api import Logit

    return np.array([Logit(y, x).fit(disp=0).params for x, y in zip(*data, strict=True)])


JOBS = {
    "20,000 curves": (curves, 20_000, curve_loss, curve_fit_loop),
    "500 bootstraps": (bootstraps, 500, logistic, statsmodels_loop),
}


def mean(loss, w, data):
    return jax.vmap(loss, (None, 0))(w, data).mean()


def by_argmin(loss, start, data):
    fit = sls.argmin(loss, start, data)
    return fit.params, fit.success


def by_optimistix(loss, start, data):
    """Levenberg–Marquardt where there are residuals. Tighter tolerances are not met in float32."""
    import optimistix as optx

    options = {"y0": jnp.asarray(start), "args": data, "throw": False}
    if loss is curve_loss:
        found = optx.least_squares(residual, optx.LevenbergMarquardt(1e-3, 1e-4), **options)
    else:
        found = optx.minimise(lambda w, data: mean(loss, w, data), optx.BFGS(1e-3, 1e-4), **options)
    return found.value, found.result == optx.RESULTS.successful


def first_and_warm(job, solver):
    make, fits, loss, _ = JOBS[job]
    start, data = make(fits)
    run = jax.jit(jax.vmap(lambda data: solver(loss, start, data)))
    found, first = timed(lambda: run(data))
    return jax.device_get(found), first, timed(lambda: run(data), 3)[1]


def against_loops():
    solvers = {"`argmin`": by_argmin}
    solvers |= {"optimistix": by_optimistix} if importlib.util.find_spec("optimistix") else {}
    rows = []
    for job, (make, fits, loss, loop) in JOBS.items():
        start, data = make(fits)
        theirs, seconds = timed(lambda: loop(start, data), 2)  # noqa: B023
        for name, solver in solvers.items():
            (params, success), *times = in_new_process(first_and_warm, job, solver)
            with x64():
                values = jax.vmap(mean, (None, 0, 0))
                ratios = values(loss, params.astype(float), data) / values(loss, theirs, data)
            speeds = (f"{seconds / time:.2f}× ({time:.2f} s)" for time in times)
            counts = f"{np.sum(np.asarray(ratios) <= 1 + 1e-4):,}", f"{success.sum():,}"
            rows.append([job, name, *speeds, *counts])
    print_table(["Speed against the loop", "", "First call", "Warm", "Agree", "Successes"], rows)


def one_at_a_time():
    start, data = curves(50)

    def ours():
        return [sls.minimize(curve_loss, start, (TIMES, y)).params for y in data[1]]

    seconds = [timed(run, 3)[1] / 50 for run in (ours, lambda: curve_fit_loop(start, data))]
    cells = *(f"{1e3 * time:.2f}" for time in seconds), f"{seconds[0] / seconds[1]:.0f}"
    print_table(["A warm `minimize`, ms", "`curve_fit`, ms", "Ratio"], [cells])


def lasso_derivative():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(1000, 300)).astype(np.float32)
    y = x[:, :10].sum(1) + rng.normal(size=1000).astype(np.float32)

    def size(l1):
        fit = sls.argmin(lambda w, row: (row[0] @ w - row[1]) ** 2, jnp.zeros(300), (x, y), l1=l1)
        return fit.params @ fit.params

    began = time.process_time()
    jax.jit(jax.grad(size)).lower(0.05).compile()
    header = ["CPU-seconds to compile the derivative of a lasso with 300 parameters"]
    print_table(header, [[f"{time.process_time() - began:.1f}"]])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    tables = {
        "loops": against_loops,
        "one": one_at_a_time,
        "derivative": lasso_derivative,
    }
    parser.add_argument("table", nargs="?", choices=tables, default="loops")
    tables[parser.parse_args().table]()


if __name__ == "__main__":
    main()
