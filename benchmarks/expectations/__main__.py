"""The default method on streams: beside its peers, without δ, and how far to trust its success.

python -m benchmarks.expectations DATA peers|speed|theorem|ablation|trust [PROBLEM ...]
"""

import sys
import time
import warnings

import numpy as np

import sls_jax as sls
from benchmarks.expectations import peers
from benchmarks.expectations.problems import AWKWARD, MAIN, PROBLEMS
from benchmarks.expectations.variants import VARIANTS

BUDGET = 20_000


def minimized(problem, key, **options):
    return sls.minimize(
        problem.loss, problem.start, problem.draw, key=key, progress=False, **options
    )


def medians(problem, run, keys=5):
    """Of the excess loss, the evaluations and the seconds. The median leaves out compilation."""
    rows = []
    for key in range(keys):
        began = time.perf_counter()
        params, evaluations = run(key)
        seconds = time.perf_counter() - began
        rows.append((problem.excess(params), evaluations, seconds))
    return np.median(rows, 0)


def ours(problem, keys=5, **options):
    def run(key):
        result = minimized(problem, key, **options)
        return result.params, result.samples

    return medians(problem, run, keys)


def show(label, row):
    print(
        f"  {label:28} excess {row[0]:<9.2g} {row[1]:9,.0f} evaluations {row[2]:6.2f} s", flush=True
    )


def against_peers(_, problem):
    show("minimize, on a budget", ours(problem, max_samples=BUDGET))
    show("minimize, to the end", ours(problem))
    adam = peers.adam(problem, BUDGET)
    best = min(peers.RATES, key=lambda rate: problem.excess(adam(rate, 5)[0]))
    show(f"Adam at {best:g}", medians(problem, lambda key: adam(best, key)))
    show("deterministic ADVI", medians(problem, peers.deterministic_advi(problem)))


def speed(_, problem):
    """Warm, and each as a ratio to a peer in the same process."""
    adam = peers.adam(problem, BUDGET)
    best = min(peers.RATES, key=lambda rate: problem.excess(adam(rate, 5)[0]))
    target, _, adam_seconds = medians(problem, lambda key: adam(best, key))
    excess, _, seconds = ours(problem, max_samples=BUDGET)
    budgets = (BUDGET * 2 ** (half / 2) for half in range(-10, 5))
    rows = (ours(problem, 3, max_samples=budget) for budget in budgets)
    reached = next((row[2] for row in rows if row[0] <= target), np.inf)
    _, evaluations, long = ours(problem, 1, max_samples=10**6, tol=1e-7)
    _, draws, bare = medians(problem, peers.bare_gradients(problem), 3)
    print(
        f"  excess {excess:.2g}, Adam's {target:.2g}. A draw is {adam_seconds / seconds:.2f} times",
        f"as quick as Adam's. Its loss takes {reached / adam_seconds:.2f} of its run.",
        f"A long run has {evaluations / long / (draws / bare):.2f} of the bare rate.",
        flush=True,
    )


def theorem(_, problem):
    method = "paquette-scheinberg-whitened"
    show(method, ours(problem, 1, method=method, max_samples=10**6))


def ablation(_, problem):
    """A run that has not ended by 200,000 evaluations counts as that many."""
    for label, method in VARIANTS.items():
        excess = ours(problem, 3, method=method, max_samples=BUDGET)[0]
        show(label, (excess, *ours(problem, 3, method=method, max_samples=200_000)[1:]))


def trust(make, problem):
    """The awkward problems get a looser tolerance, or they would need millions of draws each."""
    tol, keys = (1e-4, 15) if make in MAIN else (1e-2, 10)
    keys = 60 if make is PROBLEMS["low_rank"] else keys  # ten keys may all miss its plateaus
    allowed = tol * min(abs(problem.least), problem.excess(problem.start))
    runs = [minimized(problem, key, tol=tol, max_samples=10**6) for key in range(100, 100 + keys)]
    shares = np.array([problem.excess(run.params) / allowed for run in runs if run.success])
    print(
        f"  {len(shares)} of {keys} converged, {np.sum(shares > 1)} above the tolerance, the worst",
        f"at {shares.max(initial=0):.2g} of it,",
        f"{np.median([run.samples for run in runs]):,.0f} evaluations",
        flush=True,
    )


if __name__ == "__main__":
    folder, part, *names = sys.argv[1:]
    parts = {
        "peers": against_peers,
        "speed": speed,
        "theorem": theorem,
        "ablation": ablation,
        "trust": trust,
    }
    warnings.simplefilter("ignore")
    for make in [PROBLEMS[name] for name in names] or MAIN + AWKWARD * (part == "trust"):
        print(make.__name__)
        parts[part](make, make(folder))
