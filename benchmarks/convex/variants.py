"""The default method with one part changed at a time."""

import numpy as np

from benchmarks.convex.measure import KEYS, TARGET, geometric_mean, print_table, trace
from sls_jax._fit.preconditioner import Shape
from sls_jax.methods import Auto

BUDGET = 100


class WithoutDelta(Auto):
    """The test is always of one chunk, and never asks for a larger sample."""

    _accuracy = 1e15


class StrictDelta(Auto):
    _accuracy = Auto._accuracy / 8


class WholeSet(Auto):
    _subsample = False


class TwoPairs(Auto):
    _pairs = 2


class WithoutCovariance(Auto):
    """A sketch of two rows leaves little more than each parameter's unit."""

    def _shape(self, objective):
        return Shape(objective.layout.size, objective.chunking.groups)

    def _chunk_shape(self, size, layout):
        return super()._chunk_shape(size, layout)[0], 2


ABLATIONS = {
    "The default": Auto(),
    "δ cut off from the test": WithoutDelta(),
    "δ eight times as strict": StrictDelta(),
    "Whole set from the start": WholeSet(),
    "Two L-BFGS pairs, not 16": TwoPairs(),
    "A sketch of two rows": WithoutCovariance(),
}


def ablation(cases):
    passes = {name: [] for name in ABLATIONS}
    rises = {name: [] for name in ABLATIONS}
    names = []
    for case in cases:
        names.append(case.name)
        for name, method in ABLATIONS.items():
            runs = [trace(case, BUDGET, method=method, key=key) for key in KEYS]
            passes[name].append(
                np.median([r.passes if gaps[-1] <= TARGET else np.inf for r, gaps in runs])
            )
            for result, gaps in runs:
                moved = np.isin(result.history.outcome, ("reliable", "unreliable"))
                rises[name] += list(np.diff(gaps, prepend=1)[moved] > 1e-5)
    rows = [
        [
            name,
            *(f"{count:.1f}" if count < np.inf else f"over {BUDGET}" for count in counts),
            "over " * (np.inf in counts) + f"{geometric_mean(np.minimum(counts, BUDGET)):.1f}",
            f"{sum(rises[name])} of {len(rises[name])}",
        ]
        for name, counts in passes.items()
    ]
    print_table(["Passes", *names, "Geometric mean", "Accepted steps that raised f"], rows)
