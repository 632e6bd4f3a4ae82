"""Count solved, honestly unsolved and falsely successful fits.

    python -m benchmarks.trust [DATA] [--solver minimize] [--family units] [--list]

A fit is solved if, in float64, f − f* is at most 1e-4 times the smaller of f(start) − f* and |f*|,
or within the round-off of its dtype, 8·eps·|f*|. It is falsely successful if it is not solved
and the solver reported success. Otherwise it is honestly unsolved.

`minimize` and `whitened` (the whitened Paquette–Scheinberg method) have their defaults. `optax` is
optax.lbfgs until no entry of the gradient is above 1e-5. `scipy` is L-BFGS-B with its defaults, and
`scipy-tight` has a memory of 50, ftol=0 and gtol=1e-10. All have the same budget: 1,000 passes, 300
from 1,000 parameters on, and 5,000 on NIST's problems, where only the certified minimum counts.
"""

import argparse
import json
import time
import warnings
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.convex.measure import print_table
from benchmarks.precision import x64
from benchmarks.trust import fits
from benchmarks.trust.solvers import PEERS, SOLVERS

TOLERANCE = 1e-4


class Outcome(NamedTuple):
    family: str
    fit: str
    solver: str
    gap: float  # f − f*, in units that make TOLERANCE the limit
    worse: bool  # than the start
    success: bool
    status: str
    passes: float

    @property
    def verdict(self):
        return "solved" if self.gap <= TOLERANCE else "FALSE" if self.success else "unsolved"

    def __str__(self):
        where = f"{self.verdict:9}{self.solver}: {self.family}: {self.fit}"
        worse = ", WORSE than the start" * self.worse
        return f"{where}: gap {self.gap:.1e}{worse}, {self.passes:.0f} passes, {self.status}"


def remembered(cache, key, compute):
    path = cache and cache / f"{key}.json"
    if path and path.exists():
        return json.loads(path.read_text())
    found = compute()
    if path:
        cache.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(found))
    return found


def attempt(solver, fit):
    """The true loss at the solver's answer, followed by its report."""
    with x64(fit.dtype == np.float64), warnings.catch_warnings(action="ignore"):
        answer = SOLVERS[solver](fit)
    return answer and [float(fit.objective(answer.params)), *answer[1:]]


def judge(family, name, fit, solvers, cache=None):
    key = f"{family}-{fit.digest():08x}"
    best = remembered(cache, key, lambda: float(fit.optimum()))
    initial, round_off = fit.objective(fit.params), 8 * float(np.finfo(fit.dtype).eps) * abs(best)
    unit = max(min(initial - best, abs(best)), round_off / TOLERANCE)
    for solver in solvers:
        kept = cache if solver in PEERS else None
        found = remembered(kept, f"{key}-{solver}", lambda solver=solver: attempt(solver, fit))
        if found:
            value, *report = found
            gap, worse = (value - best) / unit, not value <= initial + TOLERANCE * unit
            if gap < -TOLERANCE / 2:
                raise RuntimeError(f"{solver} went below the reference optimum of {name}.")
            yield Outcome(family, name, solver, gap, worse, *report)


def _counts(outcomes):
    verdicts = [outcome.verdict for outcome in outcomes]
    return [verdicts.count(verdict) for verdict in ("solved", "unsolved", "FALSE")]


def report(outcomes, families, solvers):
    def of(solver, families):
        return [o for o in outcomes if o.solver == solver and o.family in families]

    def cell(found):
        return " / ".join(map(str, _counts(found))) if found else ""

    rows = [[name, *(cell(of(solver, [name])) for solver in solvers)] for name in families]
    print_table(["Solved / honestly unsolved / falsely successful", *solvers], rows)

    rows = []
    for solver in solvers:
        found = of(solver, set(families) - {"bounds", "l1"})
        counts = [
            len(found),
            *_counts(found),
            sum(o.success and not o.gap <= 100 * TOLERANCE for o in found),
            sum(o.verdict == "solved" and not o.success for o in found),
            sum(o.worse for o in found),
        ]
        rows.append([solver, *map(str, counts)])
    header = ["Without bounds or L1", "Fits", "Solved", "Honestly unsolved", "Falsely successful"]
    extras = ["False, with a gap over 1e-2", "Solved, but did not say so", "Worse than the start"]
    print_table(header + extras, rows)


def main(arguments=None):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, nargs="?", help="see docs/benchmark-data.md")
    parser.add_argument("--solver", nargs="+", choices=SOLVERS, default=list(SOLVERS))
    parser.add_argument("--family", nargs="+", choices=fits.FAMILIES, default=fits.FAMILIES)
    parser.add_argument("--match", default="", help="only the fits whose name contains this")
    parser.add_argument("--seed", type=int, default=0, help="another draw of every table")
    parser.add_argument("--cache", type=Path, help="a folder that keeps optima and peers' outcomes")
    parser.add_argument(
        "--list",
        nargs="?",
        const="failures",
        choices=["failures", "all"],
        help="print each false success and unsolved fit, or every fit",
    )
    options = parser.parse_args(arguments)
    families = [name for name in options.family if name != "nist" or options.folder]
    if len(families) < len(options.family):
        print("No data folder was given, so NIST's problems are left out.\n")

    outcomes, began = [], time.perf_counter()
    for family in families:
        for name, make in fits.family(family, options.seed, options.folder):
            if options.match in name:
                for outcome in judge(family, name, make(), options.solver, options.cache):
                    outcomes.append(outcome)
                    if options.list == "all" or (options.list and outcome.verdict != "solved"):
                        print(outcome, flush=True)
    print(f"\n{time.perf_counter() - began:.0f} seconds\n")
    report(outcomes, families, options.solver)


if __name__ == "__main__":
    main()
