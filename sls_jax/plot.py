"""Plots of one run, and of several side by side. They need the `plot` extra."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from sls_jax import _metrics
from sls_jax._core import optional_imports
from sls_jax._core.result import OUTCOMES, Result

with optional_imports.needed("plot", "matplotlib"):
    from matplotlib import pyplot
    from matplotlib.axes import Axes
    from matplotlib.ticker import LogLocator, MaxNLocator

__all__ = ["compare", "history"]

_Columns = dict[str, np.ndarray]

_BINS = 120  # of the outcomes' panel
_COLOURS = ("#000000", "#0072b2", "#d55e00", "#009e73", "#cc79a7", "#666666", "#b8860b")
_DASHES = ("-", "--", "-.", ":")
_MARKERS = "osD^vPX*<>h"
_COSTS = {"passes": "passes over the data", "samples": "evaluations", "seconds": "seconds"}


def history(
    run: Any, values: ArrayLike | None = None, *, axes: Sequence[Axes] | None = None
) -> np.ndarray:
    """Draw the loss, α, δ, the sample sizes and the outcomes of a run, one above the other.

    The panels of the loss and of the sizes are left out if the run does not record them.

    Args:
        run: A `Result`, or what your own loop logged at each step: a list of states or of
            `sls.metrics` dicts, or one state stacked by `lax.scan`. `sls.linesearch_state` gives
            the small part of an optimizer's state that is needed.
        values: The loss at each step, since an optimizer's state does not hold it.
        axes: One for each panel. By default a new figure is made.

    Returns:
        The axes, as an array.
    """
    columns = run.history._asdict() if isinstance(run, Result) else _logged(run)
    length = len(columns["alpha"])
    if length == 0:
        raise ValueError("The run made no trial, so there is nothing to draw. Raise its budget.")
    if values is not None:
        columns["value"] = np.asarray(values, float)
        if columns["value"].shape != (length,):
            raise ValueError(
                f"values must hold one loss for each of the {length} steps, but its shape is "
                f"{columns['value'].shape}."
            )
    labels = {"value": "loss", "alpha": "step size α", "delta": "accuracy δ"}
    labels |= {"gradient_size": "sample size", "outcome": "outcome"}
    labels = {name: label for name, label in labels.items() if name in columns}
    panels = _panels(axes, list(labels.values()))

    steps = np.arange(1, length + 1)
    for ax, (name, label) in zip(panels, labels.items(), strict=True):
        if name == "outcome":
            _draw_outcomes(ax, columns[name])
        elif name == "gradient_size":
            _draw_sizes(ax, steps, columns)
        else:
            ax.plot(steps, columns[name], color="black", linewidth=1, marker="." * (length == 1))
            ax.set_yscale(_scale(columns[name]))
        if ax.get_yscale() == "log":
            ax.yaxis.set_minor_locator(LogLocator(subs=[3]))  # more would crowd a low panel
        ax.set_ylabel(label)
        ax.grid(alpha=0.25)
        ax.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
        if axes is not None or ax is panels[-1]:
            ax.set_xlabel("trial" if isinstance(run, Result) else "step")
    return panels


def compare(
    runs: Mapping[str, Result | tuple[ArrayLike, ArrayLike]],
    by: str | None = None,
    *,
    optimum: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw the loss of each run against its cost.

    A result's line follows the method's own estimates, which are noisy while its sample is small.
    The large marker is `result.value`, which `sls.compare` measures alike for all methods.

    Args:
        runs: Results by label, as `sls.compare` returns. A pair `(costs, losses)` adds a run of
            any other optimizer.
        by: "passes", "samples" or "seconds". By default passes, or samples for a stream.
        optimum: f*. If given, f − f* is drawn, wherever it is positive.
        ax: Where to draw. By default a new figure is made.
    """
    if not isinstance(runs, Mapping) or not runs:
        raise ValueError('runs must be a dict with at least one run, such as {"auto": result}.')
    stream = any(isinstance(run, Result) and np.isnan(run.passes) for run in runs.values())
    by = by or ("samples" if stream else "passes")
    if by not in _COSTS:
        raise ValueError(f"by must be one of {', '.join(_COSTS)}, but it is {by!r}.")
    if stream and by == "passes":
        raise ValueError('A stream has no passes to count. Use by="samples" or by="seconds".')
    curves = {label: _curve(label, run, by) for label, run in runs.items()}
    if ax is None:
        _, ax = pyplot.subplots(figsize=(7, 4.2), layout="constrained")

    for number, (label, (costs, losses)) in enumerate(curves.items(), len(ax.lines) // 2):
        if optimum is not None:
            losses = np.where(losses > optimum, losses - optimum, np.nan)
        look: dict[str, Any] = {
            "color": _COLOURS[number % len(_COLOURS)],
            "marker": _MARKERS[number % len(_MARKERS)],
        }
        dashes = _DASHES[number % len(_DASHES)]
        some = slice(None, None, 1 + len(costs) // 8)
        ax.plot(costs, losses, label=label, ls=dashes, lw=1.2, ms=4, markevery=some, **look)
        ax.plot(costs[-1:], losses[-1:], ls="", ms=8, mec="white", zorder=3, **look)
    ax.set_yscale(_scale(np.concatenate([line.get_ydata() for line in ax.lines])))
    ax.set(xlabel=_COSTS[by], ylabel="loss" if optimum is None else "loss − optimum")
    ax.grid(alpha=0.25)
    ax.legend(fontsize="small", handlelength=3.5)
    return ax


def _curve(label: str, run: Any, by: str) -> tuple[np.ndarray, np.ndarray]:
    if isinstance(run, Result):
        costs = run.seconds if by == "seconds" else getattr(run.history, by)
        last = costs.max(initial=0) if by == "seconds" else getattr(run, by)
        return np.append(costs, last), np.append(run.history.value, run.value)
    if not isinstance(run, tuple | list) or len(run) != 2 or len(run[0]) != len(run[1]):
        raise ValueError(f"{label!r} must be a Result, or a pair (costs, losses) of equal lengths.")
    return np.asarray(run[0], float), np.asarray(run[1], float)


def _logged(log: Any) -> _Columns:
    if isinstance(log, list):
        if not log:
            raise ValueError("The log is empty. Append sls.metrics(opt_state) after each step.")
        rows = [_row(entry) for entry in log]
        columns = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    else:
        columns = _row(log)
    if columns["alpha"].ndim != 1:
        raise ValueError(
            f"Expected one α for each step, but their shape is {columns['alpha'].shape}. Pass a "
            "list with a state for each step. After vmap or pmap, pick one run with jax.tree.map."
        )
    flags = [columns[name] > 0 for name in ("skipped", "reliable", "accepted")]
    outcome = np.select(flags, ["skipped", "reliable", "unreliable"], "rejected")
    # A step without a trial, as most of `adam_linesearch`'s are, still shows the last outcome.
    is_new = np.diff(columns["num_trials"] + columns["num_skipped"], prepend=0) != 0
    return columns | {"outcome": np.where(is_new, outcome, "")}


def _row(entry: Any) -> dict[str, Any]:
    keys = entry if isinstance(entry, Mapping) else ()
    marks = [key for key in keys if isinstance(key, str) and "steps_without_move" in key]
    if marks:
        prefix = marks[0].removesuffix("steps_without_move")
        found = [{k.removeprefix(prefix): v for k, v in entry.items() if k.startswith(prefix)}]
    else:
        found = _metrics.by_search(entry)
    if len(found) > 1 or len(marks) > 1 or "alpha" not in found[0]:
        raise ValueError("The log holds several line searches. Log the state of the one to draw.")
    return {name: np.asarray(value) for name, value in found[0].items()}


def _panels(axes: Any, labels: list[str]) -> np.ndarray:
    if axes is None:
        size = 7, 0.5 + 1.35 * len(labels)
        figure, axes = pyplot.subplots(len(labels), sharex=True, figsize=size, layout="constrained")
        figure.align_ylabels()
    if np.size(axes) != len(labels):
        raise ValueError(
            f"This run needs {len(labels)} axes ({', '.join(labels)}), but got {np.size(axes)}."
        )
    return np.ravel(axes)


def _scale(values: np.ndarray) -> str:
    finite = values[np.isfinite(values)]
    return "log" if finite.size and 0 < 10 * finite.min() < finite.max() else "linear"


def _draw_sizes(ax: Axes, steps: np.ndarray, columns: _Columns) -> None:
    # A trial that has already failed on the gradient's sample is tested on no other.
    tested = np.where(columns["function_size"] > 0, columns["function_size"], np.nan)
    ax.step(steps, columns["gradient_size"], where="mid", color="black", lw=1, label="gradient")
    ax.plot(steps, tested, "x", color=_COLOURS[2], markersize=3, label="function")
    ax.set_yscale(_scale(np.append(tested, columns["gradient_size"])))
    ax.margins(y=0.15)
    ax.legend(fontsize="small", ncols=2)


def _draw_outcomes(ax: Axes, outcomes: np.ndarray) -> None:
    """A row for each outcome. In a long run, a bar's height is its share of a stretch of trials."""
    names = [name for name in OUTCOMES if name != "skipped" or name in outcomes]
    starts = np.arange(0, len(outcomes), -(-len(outcomes) // _BINS))
    edges = np.append(starts, len(outcomes)) + 0.5
    trials = np.maximum(np.add.reduceat(outcomes != "", starts), 1)
    for row, name in enumerate(reversed(names)):
        share = np.add.reduceat(outcomes == name, starts) / trials
        colour = _COLOURS[names.index(name)]
        ax.stairs(row + 0.8 * share, edges, baseline=row, fill=True, color=colour, label=name)
    ax.set_yticks(np.arange(len(names)) + 0.4, names[::-1])
    ax.set_ylim(-0.1, len(names) - 0.1)
