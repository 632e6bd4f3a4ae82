"""Every method of `minimize` on the seven problems."""

from benchmarks.convex.measure import print_table
from sls_jax.methods._names import METHODS

SHORT_BUDGET = 30


def every_method(cases):
    names, rows = [], [[f"`{method}`"] for method in METHODS]
    for case in cases:
        names.append(case.name)
        for method, row in zip(METHODS, rows, strict=True):
            result = case.minimize(method=method, max_passes=SHORT_BUDGET, tol=1e-7)
            gap = case.gap_of(case.problem.objective(result.params))
            row.append(f"{gap:.0e}" if gap > 1e-6 else "< 1e-6")
    print_table([f"Gap within {SHORT_BUDGET} passes", *names], rows)
