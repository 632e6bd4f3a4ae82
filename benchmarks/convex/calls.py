"""The default call, run to "converged", against `optax.lbfgs`, which is told when it is near."""

import jax
import numpy as np

import sls_jax as sls
from benchmarks.convex import peers, problems
from benchmarks.convex.measure import GAP, KEYS, geometric_mean, print_table, timed
from benchmarks.processes import in_new_process


def passes(cases):
    """Medians over the keys."""
    rows, counts = [], []
    for case in cases:
        results = [case.minimize(key=key) for key in KEYS]
        counts.append(np.median([result.passes for result in results]))
        gap = max(case.gap_of(case.problem.objective(result.params)) for result in results)
        statuses = ", ".join(sorted({str(result.status) for result in results}))
        rows.append([case.name, f"{counts[-1]:.0f}", statuses, f"{gap:.0e}"])
    mean = ["Geometric mean", f"{geometric_mean(counts):.0f}", "", ""]
    print_table(["", "Passes", "Status", "Largest final gap"], [*rows, mean])


def _rebuilt(data, l2):
    """A loss is a closure, which cannot be sent to another process."""
    return problems.classification(*data, l2) if l2 else problems.least_squares(*data)


def first_and_warm(call):
    first = timed(call)[1]
    return first, timed(call, 3 if first < 5 else 1)[1]


def _ours(data, l2):
    loss, params, data, _ = _rebuilt(data, l2)
    return first_and_warm(lambda: sls.minimize(loss, params, data, progress=False).params)


def _theirs(data, l2, goal):
    loss, params, data, _ = _rebuilt(data, l2)
    run, data = peers.lbfgs_loop(loss, goal), jax.device_put(data)
    return first_and_warm(lambda: run(params, data))


def seconds(cases):
    """Each in a new process. Ours starts from NumPy data, and the peer's is on the device."""
    rows, gains = [], []
    for case in cases:
        problem = case.problem.data, case.problem.l2
        goal = case.optimum + GAP * (case.initial - case.optimum)
        ours, theirs = in_new_process(_ours, *problem), in_new_process(_theirs, *problem, goal)
        gains.append(np.divide(theirs, ours))
        pairs = zip(ours, gains[-1], strict=True)
        rows.append([case.name, *(f"{time:.3f} ({gain:.2f}×)" for time, gain in pairs)])
    means = (f"{geometric_mean(column):.2f}×" for column in np.transpose(gains))
    print_table(["Seconds (our speed)", "First call", "Warm"], [*rows, ["Geometric mean", *means]])
