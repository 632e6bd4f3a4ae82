"""What a process pays after its first fit. Linux only.

python -m benchmarks.later_calls closures   memory over 1,000 new closures
python -m benchmarks.later_calls diffrax    the wait for the first pass of a repeated fit
"""

import argparse
import gc
import re
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import sls_jax as sls
from benchmarks.convex.measure import print_table


def _resident():
    return int(re.search(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def closures(count):
    data, rows = np.random.default_rng(0).normal(size=200), []
    for call in range(1, count + 1):
        sls.minimize(lambda mean, y, c=call: (mean - y - c) ** 2, 0.0, data, progress=False)
        if call == 1 or call % max(1, count // 10) == 0:
            maps = Path("/proc/self/maps").read_text().splitlines()
            rows.append([f"{call:,}", f"{_resident():.0f}", f"{len(maps):,}"])
    print_table(["Closures so far", "Resident MB", "Memory mappings"], rows)


def differential_equation():
    import diffrax

    def field(_, y, w):  # Lotka and Volterra's
        return y * jnp.array([w[0] - w[1] * y[1], w[2] * y[0] - w[3]])

    def loss(w):
        problem = diffrax.ODETerm(field), diffrax.Tsit5(), 0.0, 2.0, 0.1, jnp.ones(2), w
        options = {
            "saveat": diffrax.SaveAt(ts=np.linspace(0, 2, 10)),
            "stepsize_controller": diffrax.PIDController(1e-5, 1e-5),
        }
        return jnp.sum((diffrax.diffeqsolve(*problem, **options).ys - 1.2) ** 2)

    def trace():
        with context(object()):  # or JAX would answer with the trace that it has kept
            jax.make_jaxpr(jax.grad(loss))(start)

    def fit():
        sls.minimize(loss, start, max_passes=1, progress=False)

    def clocks(call):
        gc.collect()
        began = np.array([time.perf_counter(), time.process_time(), _resident()])
        call()
        return np.array([time.perf_counter(), time.process_time(), _resident()]) - began

    start, context = np.ones(4, np.float32), jax.make_user_context()
    calls = {"One trace of the gradient": trace, "minimize again, for one pass": fit}
    rounds = [[clocks(call) for call in calls.values()] for _ in range(8)]
    rows = [
        [name, *(f"{figure:.2f}" for figure in figures)]
        for name, figures in zip(calls, np.median(rounds[1:], 0), strict=True)
    ]
    print_table(["Call", "Median seconds", "CPU seconds", "MB kept"], rows)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", choices=["closures", "diffrax"])
    parser.add_argument("--count", type=int, default=1000, help="of closures")
    options = parser.parse_args()
    if options.table == "closures":
        closures(options.count)
    else:
        differential_equation()


if __name__ == "__main__":
    main()
