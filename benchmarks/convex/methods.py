"""The published method and its rivals on the convex problems, with and without whitening."""

import dataclasses

import numpy as np

import sls_jax as sls
from benchmarks.convex import peers
from benchmarks.convex.measure import TARGET, geometric_mean, print_table, trace
from sls_jax.methods import PaquetteScheinberg
from sls_jax.methods._names import METHODS

BUDGET, SHORT_BUDGET = 100, 30
WHITENED = PaquetteScheinberg(whiten=True)
LITERAL = {name: m for name, m in METHODS.items() if not getattr(m, "whiten", True)}


def with_proven_constants():
    c = sls.theory.Constants.sufficient(smoothness=1.0, max_alpha=16.0)
    method = PaquetteScheinberg(c.p_g, c.p_f, c.kappa_g, c.eps_f, whiten=True)
    assert not sls.theory.Constants.of(method, smoothness=1.0).failures()
    return method


def _passes_table(cases, methods, extra):
    """A miss shows its last gap, and counts as the budget in the mean."""
    rows = []
    for name, method in methods.items():
        runs = [trace(case, BUDGET, method=method, tol=1e-7) for case in cases]
        cells = [
            f"{r.passes:.0f}" if gaps[-1] <= TARGET else f"({gaps[-1]:.0e})" for r, gaps in runs
        ]
        counts = [r.passes if gaps[-1] <= TARGET else BUDGET for r, gaps in runs]
        mean = "over " * (BUDGET in counts) + f"{geometric_mean(counts):.0f}"
        rises = sum(np.sum(np.diff(gaps, prepend=1) > TARGET) for _, gaps in runs)
        moves = sum(np.isin(r.history.outcome, ("reliable", "unreliable")).sum() for r, _ in runs)
        rows.append([name, *cells, mean, f"{rises} of {moves}"])
    header = [f"Passes to 1e-4, or (the gap after {BUDGET})", *(case.name for case in cases)]
    print_table([*header, "Geometric mean", "Steps that raised the gap by 1e-4"], [*rows, *extra])


def whitened(cases):
    counts = [peers.lbfgs_passes(case) for case in cases]
    peer = ["`optax.lbfgs`", *(f"{n:.0f}" for n in (*counts, geometric_mean(counts))), ""]
    methods = {"At its defaults": WHITENED, "With constants that pass": with_proven_constants()}
    _passes_table(cases, methods, [peer])


def _gaps_table(cases, methods):
    rows = []
    for name, method in methods.items():
        results = [
            case.minimize(method=method, max_passes=SHORT_BUDGET, tol=1e-7) for case in cases
        ]
        gaps = [
            c.gap_of(c.problem.objective(r.params)) for c, r in zip(cases, results, strict=True)
        ]
        rows.append([f"`{name}`", *(f"{gap:.0e}" if gap > 1e-6 else "< 1e-6" for gap in gaps)])
    print_table([f"Gap within {SHORT_BUDGET} passes", *(case.name for case in cases)], rows)


def every_method(cases):
    """Each with its default options, and with the same whitening."""
    methods = {name: dataclasses.replace(method, whiten=True) for name, method in LITERAL.items()}
    _gaps_table(cases, methods | {"auto": "auto"})


def unwhitened(cases):
    _gaps_table(cases, LITERAL)
