"""Penalised fits beside the tools that people use for them. Times are of a second, warm run.

python -m benchmarks.penalties grids DATA    20 penalties in 5 folds of the standardised spambase
python -m benchmarks.penalties intercepts    a logistic model with 30,000 random intercepts

The gap is the largest excess of an objective over the lower of the two, as a share of it.
"""

import argparse
import time
from pathlib import Path

import jax
import numpy as np
from scipy import optimize, special
from sklearn.linear_model import Lasso, LogisticRegression
from sklearn.model_selection import GridSearchCV, KFold

import sls_jax as sls
from benchmarks import datasets
from benchmarks.convex.measure import print_table
from sls_jax.sklearn import LineSearchClassifier, LineSearchRegressor

HEADER = ["Job", "Ours (s)", "Peer (s)", "Ratio", "Our gap", "Peer's gap"]


def race(title, ours, peer):
    """Each contender returns its objectives."""
    seconds, values = [], []
    for run in ours, peer:
        run()
        began = time.perf_counter()
        values.append(np.asarray(run()))
        seconds.append(time.perf_counter() - began)
    gaps = [f"{np.max(value / np.min(values, 0) - 1):.0e}" for value in values]
    return [title, *(f"{s:.2f}" for s in seconds), f"{seconds[0] / seconds[1]:.2f}", *gaps]


def grids(folder):
    x, y = datasets.table(folder, "spambase")
    folds = list(KFold(5, shuffle=True, random_state=0).split(x))

    def search(model, grid, objective):
        def scoring(fitted, *held_out):
            return {"score": fitted.score(*held_out), "objective": objective(fitted)}

        def run():
            found = GridSearchCV(model, grid, scoring=scoring, refit=False, cv=folds).fit(x, y)
            return found.cv_results_["split0_test_objective"]

        return run

    first_x, first_y = x[folds[0][0]], y[folds[0][0]]

    def logistic(model):
        scores, w = first_x @ model.coef_[0] + model.intercept_, model.coef_[0]
        return np.sum(np.logaddexp(0, scores) - first_y * scores) + w @ w / (2 * model.C)

    def lasso(model):
        residuals = first_x @ model.coef_ + model.intercept_ - first_y
        return np.mean(residuals**2) / 2 + model.alpha * abs(model.coef_).sum()

    by_c, by_alpha = {"C": np.logspace(-3, 2, 20)}, {"alpha": np.logspace(-4, -1, 20)}
    jobs = [
        ("Logistic", LineSearchClassifier(), LogisticRegression(max_iter=1000), by_c, logistic),
        ("Lasso", LineSearchRegressor(l1_ratio=1), Lasso(), by_alpha, lasso),
    ]
    return [
        race(title, search(ours, *rest), search(peer, *rest)) for title, ours, peer, *rest in jobs
    ]


def intercepts(per_group, groups=30_000, columns=5):
    rng, rows = np.random.default_rng(0), groups * per_group
    x, group = rng.normal(size=(rows, columns)), rng.integers(groups, size=rows)
    scores = x @ rng.normal(size=columns) + rng.normal(size=groups)[group]
    y = 1.0 * (scores > rng.logistic(size=rows))

    def value_and_gradient(p):
        w, u = p[:columns], p[columns:]
        scores = x @ w + u[group]
        slopes = special.expit(scores) - y
        value = np.sum(np.logaddexp(0, scores) - y * scores) + u @ u / 2
        return value, np.concatenate([slopes @ x, np.bincount(group, slopes, groups) + u])

    def loss(p, row):
        score = row[0] @ p[0] + p[1][row[1]]
        return jax.nn.softplus(score) - row[2] * score

    def ours():
        start = np.zeros(columns), np.zeros(groups)
        fit = sls.minimize(loss, start, (x, group, y), penalty=lambda p: p[1] @ p[1] / (2 * rows))
        assert fit.success
        return value_and_gradient(np.concatenate(fit.params).astype(float))[0]

    def peer():
        start = np.zeros(columns + groups)
        return optimize.minimize(value_and_gradient, start, jac=True, method="L-BFGS-B").fun

    return race(f"{per_group} rows to an intercept", ours, peer)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("table", choices=["grids", "intercepts"])
    parser.add_argument("data", type=Path, nargs="?", default=Path("data"))
    options = parser.parse_args()
    if options.table == "grids":
        print_table(HEADER, grids(options.data))
    else:
        print_table(HEADER, [intercepts(per_group) for per_group in (5, 20)])


if __name__ == "__main__":
    main()
