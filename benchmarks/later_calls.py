"""What a process pays after its first fit. Linux only.

python -m benchmarks.later_calls            a new loss, and new numbers of rows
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
from benchmarks.convex.measure import print_table, timed
from benchmarks.convex.problems import classification
from benchmarks.processes import in_new_process

ROWS, COLUMNS = 30_000, 120


def _calls():
    """The seconds and the compilations of each call."""
    rng, events = np.random.default_rng(0), []
    x = rng.normal(size=(2 * ROWS, COLUMNS))
    y = x @ rng.normal(size=COLUMNS) / COLUMNS**0.5 > rng.logistic(size=len(x))
    jax.monitoring.register_event_duration_secs_listener(lambda name, *_, **__: events.append(name))

    def call(problem, rows):
        events.clear()
        data = tuple(leaf[:rows] for leaf in problem.data)
        _, seconds = timed(lambda: sls.minimize(problem.loss, problem.params, data, progress=False))
        return seconds, sum("backend_compile" in name for name in events)

    first, second = classification(x, y, 1e-3), classification(x, y, 2e-3)
    found = {"The first call": [call(first, ROWS)], "The same again": [call(first, ROWS)]}
    found["A new loss"] = [call(second, ROWS)]
    for title, factor in (("within 10%", 1.1), ("within a factor of 2", 2)):
        sizes = ROWS * factor ** rng.uniform(-1, 1, 10)
        found[f"A new number of rows, {title}"] = [call(first, int(size)) for size in sizes]
    return found


def new_problems():
    runs = [in_new_process(_calls) for _ in range(3)]
    seconds = {name: np.median([np.mean(run[name], 0)[0] for run in runs]) for name in runs[0]}
    rows = [
        [
            name,
            f"{seconds[name]:.2f}",
            f"{seconds[name] / seconds['The first call']:.2f}",
            f"{sum(count > 0 for _, count in calls)} of {len(calls)}",
        ]
        for name, calls in runs[0].items()
    ]
    print_table(["Call", "Mean seconds", "Share of the first", "Calls that compiled"], rows)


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
    parser.add_argument("table", choices=["closures", "diffrax"], nargs="?")
    parser.add_argument("--count", type=int, default=1000, help="of closures")
    options = parser.parse_args()
    if options.table == "closures":
        closures(options.count)
    elif options.table == "diffrax":
        differential_equation()
    else:
        new_problems()


if __name__ == "__main__":
    main()
