"""Held-out loss against tuned Adam's."""

import statistics

from benchmarks.training.contenders import FIRST_ALPHA, TUNED


def print_row(*cells) -> None:
    texts = (cell if isinstance(cell, str) else f"{cell:.3f}" for cell in cells)
    print("|", " | ".join(texts), "|", flush=True)


def print_header(*names: str) -> None:
    print_row(*names)
    print("|---" * len(names) + "|")


def _geometric_means(rows) -> list[float]:
    return [statistics.geometric_mean(column) for column in zip(*rows, strict=True)]


def configured(results, column: str, seeds: int, **changes) -> tuple[str, float]:
    """A contender's name and setting. `column` may end in the setting, as `Adam@0.001` does."""
    name, _, setting = column.partition("@")
    if setting:
        return name, float(setting)
    return name, results.best_rate(name, seeds, **changes) if name in TUNED else FIRST_ALPHA


def median_loss(results, column: str, seeds: int, **changes) -> float:
    return results.median(*configured(results, column, seeds, **changes), seeds, **changes)


def against_adam(all_results, columns, seeds: int) -> None:
    print_header("Workload", "Tuned Adam (rate)", *columns)
    rows = []
    for name, results in all_results:
        tuned = median_loss(results, "Adam", seeds)
        rows.append([median_loss(results, column, seeds) / tuned for column in columns])
        print_row(name, f"{tuned:.4g} ({results.best_rate('Adam', seeds):g})", *rows[-1])
    print_row("geometric mean", "", *_geometric_means(rows))
    print_row("median", "", *map(statistics.median, zip(*rows, strict=True)))
    print_row("worst", "", *map(max, zip(*rows, strict=True)))
