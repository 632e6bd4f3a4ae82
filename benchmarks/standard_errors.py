"""Standard errors beside statsmodels' (which must be installed), and in simulations.

python -m benchmarks.standard_errors agreement
python -m benchmarks.standard_errors coverage [survey panel derived] [--repeats 1500]
python -m benchmarks.standard_errors kinks [--repeats 100]
"""

import argparse
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import statsmodels.api as sm
from scipy import special, stats

import sls_jax as sls


def squares(w, row):
    return (row[0] @ w - row[1]) ** 2


def poisson(w, row):
    return jnp.exp(row[0] @ w) - row[1] * (row[0] @ w)


def logistic(w, row):
    return jax.nn.softplus(row[0] @ w) - row[1] * (row[0] @ w)


def smoothed_absolute(w, row, width):
    return jnp.hypot(row[0] @ w - row[1], width)


def agreement():
    """For each case, the largest relative difference from statsmodels' errors."""
    rng = np.random.default_rng(0)
    shop = np.repeat(np.arange(40), 20)
    x = np.c_[np.ones(800), rng.normal(size=(800, 2)) + rng.normal(size=(40, 2))[shop] / 2]
    y = rng.poisson(np.exp(x @ [1, 0.3, -0.2] + 0.3 * rng.normal(size=40)[shop]))
    inverse_chances, counts = 1 / rng.uniform(0.002, 0.02, 800), rng.integers(1, 6, 800)
    robust, clustered = {"cov_type": "HC0"}, {"cov_type": "cluster", "cov_kwds": {"groups": shop}}

    def glm(x=x, **weights):
        return sm.GLM(y, x, sm.families.Poisson(), **weights)

    def difference(peer, expected=None, loss=poisson, **options):
        data = peer.model.exog, peer.model.endog
        found = sls.covariance(loss, peer.params, data, **options).standard_errors
        return np.max(abs(found / (peer.bse if expected is None else expected) - 1))

    def marginal_effects(w):
        chances = jax.nn.sigmoid(x @ w)
        return jnp.mean(chances * (1 - chances)) * w[1:]

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "cov_type not fully supported")
        surveyed = glm(var_weights=inverse_chances).fit(**robust)
        both = glm(var_weights=inverse_chances).fit(**clustered)
        counted = glm(freq_weights=counts).fit(**robust)
    panel = glm(np.c_[x[:, 1:], np.eye(40)[shop]]).fit(**clustered)
    logit = sm.Logit(1.0 * (y > 2), x).fit(disp=False, **robust)
    margins = logit.get_margeff().margeff_se
    return {
        "var_weights": difference(surveyed, weights=inverse_chances),
        "freq_weights": difference(counted, weights=counts),
        "clusters": difference(glm().fit(**clustered), groups=shop),
        "clusters and var_weights": difference(both, weights=inverse_chances, groups=shop),
        "fixed effects": difference(panel, panel.bse[:2], groups=shop, of=lambda w: w[:2]),
        "get_margeff": difference(logit, margins, logistic, of=marginal_effects),
    }


def survey(rng):
    """The population's slope, from 1,000 rows that were likelier to be drawn if y is high."""
    x = rng.normal(size=10_000)
    y = 1 + 0.5 * x + rng.normal(size=10_000)
    chances = 0.05 + 0.25 * special.expit(y - 1)
    drawn = np.flatnonzero(rng.random(10_000) < chances)[:1000]
    data, weights = (sm.add_constant(x[drawn]), y[drawn]), 1 / chances[drawn]
    fit = sls.minimize(squares, np.zeros(2), data, weights=weights)
    return sls.covariance(squares, fit.params, data, weights=weights, of=lambda w: w[1]), 0.5


def panel(rng):
    """A slope beside 60 fixed effects. Each unit's 12 rows have noise that is a random walk."""
    unit, effects = np.repeat(np.arange(60), 12), rng.normal(size=60)
    x, noise = rng.normal(size=(2, 60, 12)).cumsum(2).reshape(2, -1)
    x = x + effects[unit]
    data = np.c_[x, np.eye(60)[unit]], 0.5 * x + effects[unit] + noise
    fit = sls.minimize(squares, np.zeros(61), data)
    return sls.covariance(squares, fit.params, data, groups=unit, of=lambda w: w[0]), 0.5


def derived(rng):
    """The dose at which half respond, which is a ratio of a logistic fit's parameters."""
    dose = rng.uniform(0, 10, 400)
    data = sm.add_constant(dose), rng.random(400) < special.expit(0.6 * (dose - 4))
    fit = sls.minimize(logistic, np.zeros(2), data)
    return sls.covariance(logistic, fit.params, data, of=lambda w: -w[0] / w[1]), 4.0


def coverage(study, repeats):
    """The share of 95% intervals that hold the truth. A refusal would end the run."""
    results = (study(np.random.default_rng(seed)) for seed in range(repeats))
    return np.mean([abs(r.params - truth) < 1.96 * r.standard_errors for r, truth in results])


def near_a_kink(rows, width, repeats):
    """For each fit that is not refused, its errors over those that the noise's law gives."""
    noise = stats.norm.ppf((np.arange(10**5) + 0.5) / 10**5)
    lengths = np.hypot(noise, width)
    scale = np.std(noise / lengths) / np.mean(width**2 / lengths**3)
    ratios = []
    for seed in range(repeats):
        rng = np.random.default_rng(seed)
        x = sm.add_constant(rng.normal(size=(rows, 2)))
        problem = (x, rng.normal(size=rows)), (width,)
        fit = sls.minimize(smoothed_absolute, np.zeros(3), *problem)
        try:
            errors = sls.covariance(smoothed_absolute, fit.params, *problem).standard_errors
        except ValueError:
            continue
        ratios.append(errors / scale / np.sqrt(np.diag(np.linalg.inv(x.T @ x))))
    return np.array(ratios)


def main():
    studies = {study.__name__: study for study in (survey, panel, derived)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["agreement", "coverage", "kinks"])
    parser.add_argument("studies", nargs="*", default=list(studies))
    parser.add_argument("--repeats", type=int)
    options = parser.parse_args()
    if options.part == "agreement":
        for name, difference in agreement().items():
            print(f"{name}: {difference:.1e}")
    elif options.part == "coverage":
        for name in options.studies:
            print(f"{name}: {coverage(studies[name], options.repeats or 1500):.1%}", flush=True)
    else:
        for rows in 200, 1000:
            for width in 0.03, 0.1, 0.2, 0.3, 0.5, 1.0, 100.0:  # the last is least squares
                misses = abs(near_a_kink(rows, width, options.repeats or 100) - 1)
                print(
                    f"{rows} rows, width {width}: {len(misses)} fits accepted, "
                    f"{np.sum(misses > 0.2)} of {misses.size} errors off by over 20%, "
                    f"at worst by {misses.max(initial=0):.0%}",
                    flush=True,
                )


if __name__ == "__main__":
    main()
