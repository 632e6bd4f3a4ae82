"""Held-out loss against tuned and untuned peers, and how little it moves under abuse."""

import statistics

from benchmarks.training.contenders import FIRST_ALPHA, TUNED

ABUSES = {
    "loss × 1e6": {"loss_scale": 1e6},
    "loss × 1e-6": {"loss_scale": 1e-6},
    "loss + 3t/T": {"rise": 3.0},
    "first α × 1e3": {"setting": FIRST_ALPHA * 1e3},
    "first α × 1e-3": {"setting": FIRST_ALPHA / 1e3},
    "1% NaN batches": {"nan_rate": 0.01},
}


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


def returns(results, columns, seeds: int) -> None:
    print_header("Optimizer", "Mean return", "Standard deviation", "Worst seed")
    for name in ["Adam", *columns]:
        _, setting = configured(results, name, seeds)
        found = [-results.loss(name, setting, seed) for seed in range(seeds)]
        figures = statistics.mean(found), statistics.pstdev(found), min(found)
        label = f"{name} ({setting:g})" if name in TUNED else name
        print_row(label, *(f"{figure:.0f}" for figure in figures))


def under_abuse(all_results, optimizer: str, seeds: int) -> None:
    print_header("Workload", *ABUSES)
    rows = []
    for name, results in all_results:
        plain, *abused = (
            results.median(optimizer, seeds=seeds, **{"setting": FIRST_ALPHA} | abuse)
            for abuse in [{}, *ABUSES.values()]
        )
        rows.append([loss / plain for loss in abused])
        print_row(name, *rows[-1])
    print_row("geometric mean", *_geometric_means(rows))
