"""The default method against `optax.lbfgs`: its passes, its first call and a warm call."""

import jax
import numpy as np

import sls_jax as sls
from benchmarks.convex import peers, problems
from benchmarks.convex.measure import KEYS, geometric_mean, print_table, timed
from benchmarks.processes import in_new_process

SMALL = ("a9a", "w8a", "kddcup", "sleep", "houses_raw")


def passes(cases):
    """Medians over the keys."""
    rows, counts = [], []
    for case in cases:
        results = [case.minimize(key=key) for key in KEYS]
        counts.append([np.median(case.budgets), np.median([result.passes for result in results])])
        gap = max(case.gap_of(case.problem.objective(result.params)) for result in results)
        statuses = ", ".join(sorted({str(result.status) for result in results}))
        rows.append([case.name, *(f"{count:.1f}" for count in counts[-1]), statuses, f"{gap:.0e}"])
    means = (f"{geometric_mean(column):.1f}" for column in np.transpose(counts))
    header = ["Passes", "To a gap of 1e-4", "To the end", "Status", "Largest final gap"]
    print_table(header, [*rows, ["Geometric mean", *means, "", ""]])


def warm_seconds(case):
    """Ours is the whole call on NumPy data. The peer has its data on the device."""
    ours = [
        timed(lambda key=key, budget=budget: case.minimize(key=key, max_passes=budget), 3)[1]
        for key, budget in zip(KEYS, case.budgets, strict=True)
    ]
    return np.median(ours), peers.optax_lbfgs(case)[0].at_target()


def warm(cases):
    rows, gains = [], []
    for case in cases:
        ours, (their_passes, theirs) = warm_seconds(case)
        gains.append([theirs / ours, their_passes / np.median(case.budgets)])
        cells = f"{ours:.3f}", f"{theirs:.3f}", f"{gains[-1][0]:.1f}×"
        rows.append([case.name, *cells, f"{their_passes:.0f} ({gains[-1][1]:.1f}×)"])
    means = (f"{geometric_mean(column):.1f}×" for column in np.transpose(gains))
    header = ["Warm seconds to 1e-4", "minimize", "optax.lbfgs", "Ratio", "Its passes"]
    print_table(header, [*rows, ["Geometric mean", "", "", *means]])


def _rebuilt(data, l2):
    """A loss is a closure, which cannot be sent to another process."""
    return problems.classification(*data, l2) if l2 else problems.least_squares(*data)


def _ours(data, l2, options):
    loss, params, data, _ = _rebuilt(data, l2)
    return timed(lambda: sls.minimize(loss, params, data, progress=False, **options).params)[1]


def _theirs(data, l2, goal):
    loss, params, data, _ = _rebuilt(data, l2)
    return timed(lambda: peers.lbfgs_loop(loss, goal)(params, jax.device_put(data)))[1]


def first_call(cases):
    """The median of three new processes for each, which take turns. Both start from NumPy data."""
    rows, gains = [], {}
    for case in cases:
        problem = case.problem.data, case.problem.l2
        runs = [
            (
                in_new_process(_ours, *problem, {"key": key, "max_passes": budget}),
                in_new_process(_theirs, *problem, case.goal),
            )
            for key, budget in zip(KEYS, case.budgets, strict=True)
        ]
        ours, theirs = np.median(runs, 0)
        gains[case.name] = theirs / ours
        cells = f"{ours:.2f}", f"{theirs:.2f}", f"{theirs / ours:.2f}×"
        rows.append([case.name, *cells, f"{in_new_process(_ours, *problem, {}):.2f}"])
    for title, names in (("Geometric mean", gains), ("Of the five small problems", SMALL)):
        if set(names) <= set(gains):
            rows.append([title, "", "", f"{geometric_mean([gains[n] for n in names]):.2f}×", ""])
    header = ["First call, seconds to 1e-4", "minimize", "optax.lbfgs", "Ratio"]
    print_table([*header, "minimize to the end, one run"], rows)
