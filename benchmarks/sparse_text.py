"""The classifier on wide sparse text, beside scikit-learn's lbfgs. It needs no download.

python -m benchmarks.sparse_text

The documents are synthetic: 20,000 of log-normal length, over 100,000 words with Zipf's
frequencies, as tf-idf. Each solver gets the least budget that reaches a gap, (f − f*)/(f(0) − f*).
"""

import argparse
import time
import warnings

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression

from sls_jax.sklearn import LineSearchClassifier

SOLVERS = {
    "ours": lambda C, budget: LineSearchClassifier(C, max_passes=budget),
    "lbfgs": lambda C, budget: LogisticRegression(C=C, tol=0, max_iter=budget),
}
MOST = 512  # passes or iterations


def corpus(documents=20_000, words=100_000):
    rng = np.random.default_rng(0)
    lengths = np.ceil(rng.lognormal(4.6, 0.8, documents)).astype(int)
    frequencies = 1 / (rng.permutation(words) + 10)
    tokens = rng.choice(words, lengths.sum(), p=frequencies / frequencies.sum())
    places = np.repeat(np.arange(documents, dtype=np.int32), lengths), tokens.astype(np.int32)
    counts = sparse.coo_array((np.ones(len(tokens)), places), (documents, words)).tocsr()
    x = TfidfTransformer().fit_transform(counts)
    return x, 4 * x @ rng.normal(size=words) + rng.logistic(size=documents) > 0


def objective(model, x, y):
    losses = np.logaddexp(0, np.where(y, -1, 1) * model.decision_function(x))
    return (losses.sum() + np.sum(model.coef_**2) / (2 * model.C)) / len(y)


def seconds(model, x, y):
    began = time.perf_counter()
    model.fit(x, y)
    return time.perf_counter() - began


def least_budget(reaches):
    low, high = 0, 8
    while not reaches(high):
        low, high = high, 2 * high
        if high > MOST:
            return None
    while high - low > 1 + high // 16:
        middle = (low + high) // 2
        low, high = (low, middle) if reaches(middle) else (middle, high)
    return high


def row(x, y, C, gap):
    best = objective(LogisticRegression(C=C, solver="newton-cg", tol=1e-10).fit(x, y), x, y)
    cells, times = [f"{C:g}", f"{gap:.0e}"], []
    for make in SOLVERS.values():

        def reaches(budget, make=make):
            return objective(make(C, budget).fit(x, y), x, y) - best <= gap * (np.log(2) - best)

        budget = least_budget(reaches)
        times.append(min(seconds(make(C, budget), x, y) for _ in range(2)) if budget else np.inf)
        cells.append(f"{times[-1]:.2f} s ({budget or f'over {MOST}'})")
    print("|", " | ".join(cells), f"| {times[1] / times[0]:.2f}× |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--C", type=float, nargs="+", default=[1, 100])
    parser.add_argument("--gap", type=float, default=1e-4)
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # the fits are cut short on purpose
    x, y = corpus()
    first, second = (seconds(SOLVERS["ours"](1, 2), x, y) for _ in range(2))
    print(f"{x.shape[0]:,} × {x.shape[1]:,}, {x.nnz:,} nonzeros. The times below are warm:")
    print(f"our first call takes {first - second:.1f} s more.\n")
    print("| C | Gap | Ours (passes) | lbfgs (iterations) | Our speed |\n" + "|---" * 5 + "|")
    for C in options.C:
        row(x, y, C, options.gap)


if __name__ == "__main__":
    main()
