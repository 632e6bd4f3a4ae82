"""Passes and seconds to the target, beside the peers', as tables and a plot."""

import json

import jax
import numpy as np
from matplotlib.figure import Figure

from benchmarks.convex import peers
from benchmarks.convex.measure import KEYS, TARGET, Curve, geometric_mean, print_table, timed, trace

SKLEARN_CASES = ("kddcup", "connect4", "fashion")
OURS, LBFGS, LONG, SCIPY, ADAM = STYLES = {
    "minimize": {"color": "black", "linewidth": 2},
    "optax.lbfgs": {"color": "tab:blue", "linestyle": "--"},
    "optax.lbfgs, memory 50": {"color": "tab:cyan", "linestyle": "-."},
    "scipy L-BFGS-B, memory 50": {"color": "tab:green", "linestyle": ":"},
    "Adam, tuned for each budget": {"color": "tab:red", "marker": "o", "linewidth": 0.5},
}


def tuning(case, cache):
    """The peers' best settings. They do not depend on the clock, so they may be kept."""
    path = cache and cache / f"{case.name}.json"
    if path and path.exists():
        return json.loads(path.read_text())
    found = {"adam": peers.Adam(case).tune()}
    found["sklearn"] = peers.tune_sklearn(case) if case.name in SKLEARN_CASES else {}
    if path:
        path.write_text(json.dumps(found))
    return found


def ours(case):
    """The curve of the median key, the median seconds, and the time of compilation."""
    jax.clear_caches()
    _, first = timed(lambda: case.minimize(max_passes=1e-9))
    compilation = first - timed(lambda: case.minimize(max_passes=1e-9))[1]
    curves = []
    for key, budget in zip(KEYS, case.budgets, strict=True):
        traced, gaps = trace(case, key=key)
        _, seconds = timed(lambda k=key, p=budget: case.minimize(key=k, max_passes=p), 3)
        # The whole call is timed, with its check and its shuffle, and shared out among the trials.
        passes = np.append(traced.history.passes[:-1], budget)
        curves.append(Curve(passes, traced.seconds * seconds / traced.seconds[-1], gaps))
    median = sorted(curves, key=lambda curve: curve.passes[-1])[len(KEYS) // 2]
    return median, np.median([curve.seconds[-1] for curve in curves]), compilation


def against_peers(cases, cache, figure):
    curves, passes_rows, time_rows, ratios = {}, [], [], []
    for case in cases:
        settings = tuning(case, cache)
        if not curves:
            peers.optax_lbfgs(case)  # the first compilation also starts the compiler
        curve, seconds, compilation = ours(case)
        jax.clear_caches()
        lbfgs, lbfgs_compilation = peers.optax_lbfgs(case)
        curves[case.name] = found = {
            OURS: curve,
            LBFGS: lbfgs,
            LONG: peers.optax_lbfgs(case, 50)[0],
            SCIPY: peers.scipy_lbfgsb(case),
            ADAM: peers.Adam(case).curve(settings["adam"]),
        }
        sklearn = _best_of_sklearn(case, settings["sklearn"], seconds)

        passes, times = np.array([found[name].at_target() for name in (LBFGS, LONG, SCIPY)]).T
        gains = [*passes / curve.passes[-1], *times / seconds, compilation / lbfgs_compilation]
        ratios.append(gains)
        with_compilation = (times[0] + lbfgs_compilation) / (seconds + compilation)
        passes_rows.append(
            [
                case.name,
                f"{curve.passes[-1]:.1f}",
                *_cells(passes, gains[:3], ".0f"),
                f"{found[ADAM].gaps[-1]:.0e}",
            ]
        )
        time_rows.append(
            [
                case.name,
                f"{seconds:.3f}",
                *_cells(times, gains[3:6], ".2f"),
                sklearn,
                f"{compilation:.2f} / {lbfgs_compilation:.2f} ({gains[6]:.1f}×)",
                f"{with_compilation:.1f}×",
            ]
        )

    means = [f"{geometric_mean(column[np.isfinite(column)]):.1f}×" for column in np.array(ratios).T]
    names = ["Problem", OURS, LBFGS, LONG, SCIPY]
    print_table(
        [*names, "Tuned Adam's gap after 32"],
        [*passes_rows, ["Geometric mean", "", *means[:3], ""]],
    )
    print_table(
        [
            *names,
            "Best of scikit-learn",
            "Compilation, ours / optax's",
            "Against optax, compilation included",
        ],
        [*time_rows, ["Geometric mean", "", *means[3:6], "", means[6], ""]],
    )
    _plot(curves).savefig(figure, dpi=80)


def _best_of_sklearn(case, iterations, ours):
    if not iterations:
        return ""
    seconds, solver = min(
        (peers.fit_sklearn(case, *pair)[1], pair[0]) for pair in iterations.items()
    )
    return f"{seconds:.2f} ({seconds / ours:.1f}×), {solver}"


def _cells(values, gains, spec):
    pairs = zip(values, gains, strict=True)
    return [
        f"{value:{spec}} ({gain:.1f}×)" if value < np.inf else "missed" for value, gain in pairs
    ]


def _plot(curves):
    figure = Figure(figsize=(2.2 * len(curves) + 1, 5.2), layout="constrained")
    grid = figure.subplots(2, len(curves), sharey=True, squeeze=False)
    for column, (name, found) in zip(grid.T, curves.items(), strict=True):
        column[0].set_title(name)
        for axes, cost in zip(column, ("passes", "seconds"), strict=True):
            for label, curve in found.items():
                gaps = np.maximum(curve.gaps, TARGET / 3)
                axes.loglog(getattr(curve, cost), gaps, label=label, **STYLES[label])
            axes.axhline(TARGET, color="grey", linewidth=0.5)
            axes.set(xlabel=cost, ylim=(TARGET / 3, 2))
            axes.minorticks_off()
    figure.supylabel("relative gap")
    figure.legend(*grid[0, 0].get_legend_handles_labels(), loc="outside upper center", ncols=5)
    return figure
