"""L1 logistic and softmax regression, beside saga, liblinear and glum.

python -m benchmarks.lasso DATA

The objective is the mean loss plus l1·Σ|w|, with l1 a hundredth of the least that makes every
weight zero. The gap is (f − f*)/(f(0) − f*), where f* is the lowest value that any run found.

`minimize` runs until its own test says that the gap is met, or for 20 times --cap. A peer is told
when: its iterations double until it is there, and its time is interpolated between its last two
runs. It is given up once a run takes longer than both --cap and `minimize`. Neither liblinear nor
glum has softmax, so the problems with many classes also appear as one class against the rest. glum
is left out unless it is installed: pip install glum.
"""

import argparse
import importlib.util
import time
import warnings
from pathlib import Path

import numpy as np
from scipy import special
from sklearn.linear_model import LogisticRegression

import sls_jax as sls
from benchmarks.convex.problems import PROBLEMS, classification

GAP = 1e-4
ONE_CLASS = {"kddcup": None, "connect4": 2, "fashion": 6}  # a win, and shirts


def objective(x, y, l1, w, b):
    scores = (x @ w.astype(x.dtype)).astype(float) + b
    if scores.ndim == 1:
        scores = np.column_stack([np.zeros_like(scores), scores])
    return -special.log_softmax(scores, 1)[np.arange(len(y)), y].mean() + l1 * abs(w).sum()


def scikit_learn(solver, x, y, l1):
    # Centring speeds saga up, and is not timed. liblinear penalises its intercept unless scaled.
    centre = x.mean(0) if solver == "saga" else np.zeros(x.shape[1], x.dtype)
    x = x - centre
    newer = LogisticRegression().l1_ratio is not None
    options = {"l1_ratio": 1} if newer else {"penalty": "l1"}
    options |= {"C": 1 / (l1 * len(y)), "tol": 1e-12, "intercept_scaling": 1e3, "random_state": 0}

    def fit(iterations):
        model = LogisticRegression(solver=solver, max_iter=iterations, **options).fit(x, y)
        w = model.coef_.T.squeeze()
        return w, model.intercept_.squeeze() - centre @ w

    return fit


def glum(_, x, y, l1):
    from glum import GeneralizedLinearRegressor

    def fit(iterations):
        options = {"alpha": l1, "l1_ratio": 1, "max_iter": iterations, "gradient_tol": 1e-7}
        model = GeneralizedLinearRegressor(family="binomial", **options).fit(x, y)
        return model.coef_, model.intercept_

    return fit


def timed(function, *arguments):
    began = time.perf_counter()
    found = function(*arguments)
    return time.perf_counter() - began, found


def race(fit, value_of, enough, cap):
    """The seconds and the value of each run, with twice the iterations of the one before."""
    runs, iterations = [], 1
    while not runs or (runs[-1][1] > enough and runs[-1][0] < cap):
        seconds, params = timed(fit, iterations)
        runs.append((seconds, value_of(*params)))
        iterations = max(iterations + 1, round(iterations * min(2, 1.2 * cap / seconds)))
    return np.transpose(runs)


def describe(seconds, gaps):
    if gaps.min() > GAP:
        return f"> {seconds[-1]:.1f} s (gap {gaps.min():.0e})"
    there = np.argmax(gaps <= GAP)
    around = slice(max(there - 1, 0), there + 1)
    digits = -np.log(np.maximum(gaps[around], 1e-12))
    return f"{np.interp(-np.log(GAP), digits, seconds[around]):.2f} s"


def row(name, x, y, cap):
    loss, start, (x, y), _ = classification(x, y, l2=0)
    indicators = np.eye(y.max() + 1, dtype=x.dtype)[y]
    l1 = float(abs(x.T @ (indicators - indicators.mean(0))).max()) / len(y) / 100

    def value_of(w, b):
        return objective(x, y, l1, np.asarray(w), np.asarray(b))

    def ours(params, tol, seconds):
        end = time.perf_counter() + seconds
        options = {"l1": {"w": l1, "b": 0}, "tol": tol, "progress": False}
        return sls.minimize(
            loss, params, (x, y), callback=lambda _: time.perf_counter() > end, **options
        )

    first, second = (timed(ours, start, GAP, 0)[0] for _ in range(2))
    warm, result = timed(ours, start, GAP, 20 * cap)
    polished = ours(result.params, GAP / 100, cap)
    top, best = value_of(**start), value_of(**polished.params)
    peers = {"saga": scikit_learn}
    if y.max() == 1:
        peers["liblinear"] = scikit_learn
        peers |= {"glum": glum} if importlib.util.find_spec("glum") else {}
    enough = best + GAP * (top - best) if result.success else -np.inf
    runs = {
        peer: race(make(peer, x, y, l1), value_of, enough, max(cap, warm))
        for peer, make in peers.items()
    }
    best = min(best, *(values.min() for _, values in runs.values()))
    cells = [
        name,
        f"{np.count_nonzero(result.params['w']):,} of {start['w'].size:,}",
        f"{first - second:.2f} s",
        f"{warm:.2f} s ({result.passes:.0f} passes, {result.status}, "
        f"gap {(value_of(**result.params) - best) / (top - best):.0e})",
    ]
    for peer in "saga", "liblinear", "glum":
        seconds, values = runs.get(peer, (None, None))
        cells.append("" if values is None else describe(seconds, (values - best) / (top - best)))
    print("|", " | ".join(cells), "|", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the data folder: see docs/benchmark-data.md")
    parser.add_argument("--only", nargs="+", choices=ONE_CLASS, default=list(ONE_CLASS))
    parser.add_argument("--cap", type=float, default=3, help="seconds for one run of a peer")
    options = parser.parse_args()
    warnings.simplefilter("ignore")  # the peers are cut short on purpose
    print("| Problem | Nonzeros | Compilation | Warm | saga | liblinear | glum |")
    print("|---" * 7 + "|")
    for name in options.only:
        x, y = PROBLEMS[name](options.folder).data
        row(name, x, y, options.cap)
        if ONE_CLASS[name] is not None:
            row(f"{name}, one class", x, y == ONE_CLASS[name], options.cap)


if __name__ == "__main__":
    main()
