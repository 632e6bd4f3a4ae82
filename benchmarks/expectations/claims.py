"""How often "converged" is false on stochastic programs whose mean is known exactly.

python -m benchmarks.expectations.claims seen|unseen TOL KEYS [PROGRAM ...]
"""

import collections
import sys
import warnings

import numpy as np

import sls_jax as sls
from benchmarks.expectations.more_programs import MORE_SEEN
from benchmarks.expectations.programs import SEEN
from benchmarks.expectations.unseen import UNSEEN

BUDGET_WITH_KINKS = 10**6  # a mean that is not smooth may never pass, and would use up the default

if __name__ == "__main__":
    group, tol, keys, *names = sys.argv[1:]
    tol, totals = float(tol), collections.Counter()
    warnings.simplefilter("ignore")
    for make in {"seen": SEEN + MORE_SEEN, "unseen": UNSEEN}[group]:
        if names and make.__name__ not in names:
            continue
        program = make()
        budget = None if program.smooth else BUDGET_WITH_KINKS
        options = {"tol": tol, "max_samples": budget, "progress": False} | program.options
        runs = [
            sls.minimize(program.loss, program.start, program.draw, key=key, **options)
            for key in range(int(keys))
        ]
        gaps = np.array([program.value(run.params) - program.least for run in runs if run.success])
        shares = gaps / program.allowed(tol)
        totals.update(runs=len(runs), false=int(np.sum(shares > 1)))
        totals.update(smooth=program.smooth * len(runs), converged=program.smooth * len(gaps))
        print(
            f"{make.__name__:18}{dict(collections.Counter(str(run.status) for run in runs))},",
            f"the worst at {shares.max(initial=0):.2g} of the tolerance,",
            f"{np.median([run.samples for run in runs]):,.0f} evaluations",
            flush=True,
        )
    print(
        "{false} false in {runs} runs. {converged} of {smooth} smooth ones converged.".format(
            **totals
        )
    )
