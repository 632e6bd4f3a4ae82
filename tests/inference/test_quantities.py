"""Each quantity is judged alone, and every remedy that a refusal gives leads to the right error."""

import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import optimize

import sls_jax as sls
from benchmarks import standard_errors as benchmark
from benchmarks.standard_errors import logistic, poisson, smoothed_absolute, squares

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RNG = np.random.default_rng(0)
X = sm.add_constant(RNG.normal(size=(600, 2)))
Y = X @ [1, 2, -0.5] + RNG.normal(size=600)
UNIT = np.arange(600) // 20
WEIGHTS = RNG.uniform(0.5, 3, 600)


def ols(x=X, y=Y, groups=None):
    if groups is None:
        return sm.OLS(y, x).fit(cov_type="HC0")
    return sm.OLS(y, x).fit(cov_type="cluster", cov_kwds={"groups": groups})


def refusal(*arguments, **options):
    with pytest.raises(ValueError) as raised:
        sls.covariance(*arguments, **options)
    return str(raised.value)


def shown(message):
    return eval(message.split("pass of=")[1])


def check(found, expected, rtol=1e-5):
    errors = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(found.standard_errors)])
    np.testing.assert_allclose(errors, expected, rtol=rtol)


def test_agreement_with_statsmodels():
    assert max(benchmark.agreement().values()) < 1e-5


@pytest.mark.parametrize("scale", [1e-200, 1 / WEIGHTS.sum(), 1e3])
def test_the_scale_of_sampling_weights_does_not_matter(scale):
    peer = sm.WLS(Y, X, WEIGHTS).fit(cov_type="HC0")
    found = sls.covariance(squares, peer.params, (X, Y), weights=pd.Series(scale * WEIGHTS))
    check(found, peer.bse)
    assert "sampling weights: N = 600 rows" in repr(found)


def test_whole_weights_are_counts_unless_they_are_declared_and_the_table_says_which():
    whole = np.floor(WEIGHTS).astype(int)
    peer = sm.WLS(Y, X, whole).fit(cov_type="HC0")
    counted = sls.covariance(squares, peer.params, (X, Y), weights=whole)
    check(counted, ols(X.repeat(whole, 0), Y.repeat(whole)).bse)
    assert f"counts: N = {whole.sum()}." in repr(counted)
    sampled = sls.covariance(squares, peer.params, (X, Y), weights=whole, weight_kind="sampling")
    check(sampled, peer.bse)
    assert f"N = {np.count_nonzero(whole)} rows" in sampled._repr_html_()


def test_exact_inverse_variances_with_the_hessian():
    peer = sm.WLS(Y, X, WEIGHTS).fit(cov_type="fixed scale")
    problem = lambda w, row: squares(w, row) / 2, peer.params, (X, Y), (), "hessian"
    assert 'weight_kind="counts"' in refusal(*problem, weights=WEIGHTS)
    check(sls.covariance(*problem, weights=WEIGHTS, weight_kind="counts"), peer.bse)


def test_fixed_effects_clustered_by_their_unit():
    x = np.c_[X[:, 1:], np.eye(30)[UNIT]]
    peer = ols(x, groups=UNIT)
    message = refusal(squares, peer.params, (x, Y), groups=UNIT)
    assert "too few groups decide params[2], " in message
    assert "args" not in message and "hessian" not in message
    check(
        sls.covariance(squares, peer.params, (x, Y), groups=UNIT, of=shown(message)), peer.bse[:2]
    )


def test_fewer_groups_than_parameters():
    x, groups = np.random.default_rng(1).normal(size=(600, 20)), np.arange(600) // 50
    peer = ols(x, x[:, 0] + X[:, 1], groups)
    check(sls.covariance(squares, peer.params, (x, x[:, 0] + X[:, 1]), groups=groups), peer.bse)


def test_too_few_groups_and_smaller_ones():
    assert "smaller groups" in refusal(squares, ols().params, (X, Y), groups=UNIT // 10)
    check(sls.covariance(squares, ols().params, (X, Y), groups=UNIT), ols(groups=UNIT).bse)


@pytest.mark.parametrize(("treated", "refused"), [(1, True), (2, True), (6, False)])
def test_a_treatment_needs_several_groups(treated, refused):
    x = np.c_[X, treated > UNIT]
    peer = ols(x, groups=UNIT)
    if refused:
        assert "groups decide params[3]." in refusal(squares, peer.params, (x, Y), groups=UNIT)
    else:
        check(sls.covariance(squares, peer.params, (x, Y), groups=UNIT), peer.bse)


@pytest.mark.parametrize("columns", [3, 40])
def test_rare_levels_and_each_remedy(columns):
    common = np.c_[X, np.random.default_rng(1).normal(size=(600, columns - 3))]
    levels = np.eye(3)[np.minimum(np.arange(600) // 3, 2), :2]
    x = np.c_[common, levels]
    peer = ols(x)
    message = refusal(squares, peer.params, (x, Y))
    assert f"too few rows decide params[{columns}], params[{columns + 1}]." in message
    check(sls.covariance(squares, peer.params, (x, Y), of=shown(message)), peer.bse[:columns])
    likelihood = sls.covariance(lambda *a: squares(*a) / 2, peer.params, (x, Y), kind="hessian")
    check(likelihood, np.sqrt(np.diag(peer.normalized_cov_params)))
    merged = np.c_[common, levels.sum(1)]
    check(sls.covariance(squares, ols(merged).params, (merged, Y)), ols(merged).bse)


def test_a_loss_with_no_rows_and_both_remedies():
    def whole(mean):
        return jnp.sum((mean - Y) ** 2) / 2

    assert "Make each observation a row" in refusal(whole, Y.mean())
    check(sls.covariance(whole, Y.mean(), kind="hessian"), 600**-0.5)
    check(sls.covariance(lambda m, y: (m - y) ** 2, Y.mean(), Y), Y.std() / 600**0.5)


def test_a_redundant_column_and_each_remedy():
    x, w, peer = np.c_[X, 1e3 * X[:, 2]], np.append(ols().params, 0), ols()
    message = refusal(squares, w, (x, Y))
    assert "not identified: params[2], params[3]." in message
    check(sls.covariance(squares, w, (x, Y), of=shown(message)), peer.bse[:2])
    check(sls.covariance(squares, w[:3], (x[:, :3], Y)), peer.bse)
    predictions = sls.covariance(squares, w, (x, Y), of=lambda w: x[:5] @ w)
    np.testing.assert_allclose(predictions.matrix, X[:5] @ peer.cov_params() @ X[:5].T, 1e-6)
    message = refusal(squares, w, (x, Y), of=lambda w: {"good": w[1], "bad": w[2] - w[3]})
    assert "not identified: bad." in message and "leave these out" in message


def test_a_vast_offset_and_centring(x64):
    x = X + [0, 0, 1e15]
    centred = x - [0, 0, 1e15]
    w = ols(centred).params
    assert "centre columns" in refusal(squares, w - [1e15 * w[2], 0, 0], (x, Y))
    check(sls.covariance(squares, w, (centred, Y)), ols(centred).bse)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("kind", ["sandwich", "hessian"])
def test_the_shares_of_a_softmax(kind, seed):
    y = np.random.default_rng(seed).choice(3, 600, p=[0.2, 0.3, 0.5])
    shares = np.bincount(y) / 600
    problem = lambda z, y: jax.nn.logsumexp(z) - z[y], np.log(shares) + seed, y, (), kind
    assert re.search("not identified.*pass of=,", refusal(*problem), re.DOTALL)
    found = sls.covariance(*problem, of=jax.nn.softmax)
    np.testing.assert_allclose(found.matrix, (np.diag(shares) - np.outer(shares, shares)) / 600)
    np.testing.assert_allclose(found.params, shares)


@pytest.mark.parametrize("miss", [-1e-4, 0, 1e-4])
def test_a_product_whose_factors_are_not_identified(miss):
    def loss(p, row):
        return squares(jnp.array([p["c"], p["a"] * p["b"]]), row)

    peer = ols(X[:, :2])
    params = {"a": 2.0, "b": peer.params[1] / 2 + miss, "c": peer.params[0]}
    found = sls.covariance(loss, params, (X[:, :2], Y), of=lambda p: (p["c"], p["a"] * p["b"]))
    check(found, peer.bse, 1e-3)


@pytest.mark.parametrize("far", [-15.0, -30.0, -250.0, -1e4])
def test_a_parameter_that_ran_off_leaves_the_others_their_errors(far):
    level = UNIT == 0
    y = (Y > 1) & ~level
    peer = sm.Logit(y[~level], X[~level]).fit(disp=False, cov_type="HC0")
    problem = logistic, np.append(peer.params, far), (np.c_[X, level], y)
    message = refusal(*problem)
    assert "not identified: params[3]." in message
    check(sls.covariance(*problem, of=shown(message)), peer.bse, 1e-3)


def test_a_column_in_tiny_units_has_not_run_off():
    units = np.array([1, 1e-12, 1])
    check(sls.covariance(squares, ols().params / units, (X * units, Y)), ols().bse / units)


def test_the_means_of_a_hidden_markov_model():
    """The states are so far apart that each mean has the error of its own rows' average."""
    states = np.arange(300) // 25 % 2
    y = 20 * states + X[:300, 1]

    def loss(p):
        def step(belief, emission):
            moved = belief[:, None] + jax.nn.log_softmax(p["moves"])
            return jax.nn.logsumexp(moved, 0) + emission, None

        emissions = -((y[:, None] - p["means"]) ** 2) / 2
        start = jax.nn.log_softmax(p["start"]) + emissions[0]
        return -jax.nn.logsumexp(jax.lax.scan(step, start, emissions[1:])[0])

    params = {
        "means": np.bincount(states, y) / 150,
        "moves": np.log([[144, 6], [5, 144]]),
        "start": np.array([0.3, -40.0]),
    }
    of = shown(refusal(loss, params, kind="hessian"))
    check(sls.covariance(loss, params, kind="hessian", of=of), [150**-0.5] * 2)
    stay = sls.covariance(
        loss, params, kind="hessian", of=lambda p: jax.nn.softmax(p["moves"])[0, 0]
    )
    check(stay, np.sqrt(0.96 * 0.04 / 150))


def test_a_gaussian_process_with_an_idle_input(x64):
    x, y = X[:40, 1:], np.sin(2 * X[:40, 1]) + 0.2 * X[40:80, 1]

    def loss(p, x):
        distances = jnp.sum(((x[:, None] - x) / jnp.exp(p[2:])) ** 2, -1)
        kernel = jnp.exp(p[0] - distances / 2) + jnp.exp(p[1]) * jnp.eye(40)
        return (y @ jnp.linalg.solve(kernel, y) + jnp.linalg.slogdet(kernel)[1]) / 2

    best = sls.minimize(loss, np.zeros(3), args=(x[:, :1],)).params
    expected = np.sqrt(np.diag(np.linalg.inv(jax.jit(jax.hessian(loss))(best, x[:, :1]))))
    problem = loss, np.append(best, 10.0), None, (x,), "hessian"
    check(sls.covariance(*problem, of=shown(refusal(*problem))), expected, 1e-3)


def test_the_function_that_is_shown_reaches_into_any_tree():
    def loss(p, row):
        return squares(jnp.array([p["w"][0][0, 0], p["w"][0][1, 1], p["it's"]]), row)

    params = {"w": [np.diag(ols().params[:2])], "it's": ols().params[2]}
    found = sls.covariance(loss, params, (X, Y), of=shown(refusal(loss, params, (X, Y))))
    check(found, ols().bse[[2, 0, 1]])


@pytest.mark.parametrize("lower", [0.0, 0.1, ols().params[2] + 0.02])
def test_a_parameter_on_its_bound_is_fixed(lower):
    bounds, peer = (lower, None), ols(X[:, :2], Y - lower * X[:, 2])
    w = sls.minimize(squares, np.ones(3), (X, Y), bounds=bounds).params
    assert re.search(r"along params\[2\]\. If the fit had bounds", refusal(squares, w, (X, Y)))
    found = sls.covariance(squares, w, (X, Y), bounds=bounds)
    check(found, [*peer.bse, np.nan], 1e-3)
    assert "Held on a bound, and counted as fixed: params[2]." in repr(found)
    derived = sls.covariance(squares, w, (X, Y), bounds=bounds, of=lambda w: (w[1] + w[2], w[2]))
    check(derived, [peer.bse[1], np.nan], 1e-3)


def test_a_held_parameter_may_have_an_infinite_slope_and_a_name_with_markup():
    def loss(p, y):
        return (p["mean"] - y) ** 2 + jnp.sqrt(p["<b>"])

    found = sls.covariance(loss, {"<b>": 0.0, "mean": Y.mean()}, Y, bounds=(0, None))
    check(found, [np.nan, Y.std() / 600**0.5])
    assert "<b>" not in found._repr_html_() and "<td>fixed</td>" in found._repr_html_()


def test_a_lasso_has_the_errors_of_its_active_set():
    x = np.c_[X, np.random.default_rng(1).normal(size=(600, 2))]
    w = np.asarray(sls.minimize(squares, np.zeros(5), (x, Y), l1=0.4).params, float)
    assert "bounds or l1" in refusal(squares, w, (x, Y))
    scores = X * (X @ w[:3] - Y)[:, None]
    half = np.linalg.solve(X.T @ X, (scores - scores.mean(0)).T)
    found = sls.covariance(squares, w, (x, Y), l1=0.4)
    check(found, [*np.linalg.norm(half, axis=1), np.nan, np.nan])
    assert "Held at zero by l1, and counted as fixed: params[3], params[4]." in repr(found)
    check(sls.covariance(squares, 0 * w, (x, Y), l1=100.0), [np.nan] * 5)


def test_an_unfinished_fit_and_going_on():
    start = ols().params + 0.05
    assert "go on from params with minimize" in refusal(squares, start, (X, Y))
    w = sls.minimize(squares, start, (X, Y)).params
    check(sls.covariance(squares, w, (X, Y)), ols().bse, 1e-3)


def test_a_saddle_is_no_minimum():
    def loss(w):
        return w[0] ** 2 + jnp.cos(w[1])

    message = refusal(loss, np.zeros(2), kind="hessian", of=lambda w: w[0])
    assert "curves downwards along params[1]." in message


def test_a_slope_that_float32_cannot_see_gets_a_warning_and_float64_mends_it(request):
    y = np.random.default_rng(0).poisson(np.exp(X @ [10, 0.3, 0.1]))
    peer = sm.GLM(y, X, sm.families.Poisson()).fit(cov_type="HC0")
    w = peer.params + [0, 0, peer.bse[2] / 2]
    with pytest.warns(UserWarning, match=r"params\[2\].*jax_enable_x64") as caught:
        check(sls.covariance(poisson, w, (X, y)), peer.bse, 0.01)
    assert caught[0].filename == __file__
    request.getfixturevalue("x64")
    check(sls.covariance(poisson, sls.minimize(poisson, w, (X, y)).params, (X, y)), peer.bse, 1e-4)


@pytest.mark.parametrize("width", [0.03, 0.1, 0.2, 0.3])
def test_a_bend_that_few_of_200_rows_lie_in_is_refused(width):
    assert len(benchmark.near_a_kink(200, width, 10)) == 0


def test_a_kink_and_both_remedies():
    x, y = X[:, :1], X[:, 1]
    assert "bootstrap" in refusal(smoothed_absolute, np.median(y)[None], (x, y), (1e-3,))
    counts = np.random.default_rng(0).multinomial(600, np.full(600, 1 / 600), 300)
    refits = jax.vmap(
        lambda c: sls.argmin(smoothed_absolute, np.zeros(1), (x, y), (0.05,), weights=c)
    )
    assert refits(counts).params.std() == pytest.approx(np.sqrt(np.pi / 2 / 600), 0.2)
    ratios = benchmark.near_a_kink(1000, 1.0, 5)
    np.testing.assert_allclose(ratios, np.ones((5, 3)), rtol=0.2)


def test_a_heavy_tailed_likelihood_on_few_rows_and_its_hessian():
    def cauchy(m, y):
        return jnp.log1p((m - y) ** 2)

    y = np.tan(np.pi * ((np.arange(100) + 0.5) / 100 - 0.5))
    assert 'kind="hessian"' in refusal(cauchy, 0.0, y)
    check(sls.covariance(cauchy, 0.0, y, kind="hessian"), np.sqrt(2 / 100))


@pytest.mark.parametrize("seed", range(5))
def test_a_small_logistic_fit_is_no_kink(seed):
    x, y = X[:50], np.random.default_rng(seed).logistic(X[:50, 1]) > 0
    peer = sm.Logit(y, x).fit(disp=False, cov_type="HC0")
    check(sls.covariance(logistic, peer.params, (x, y)), peer.bse)


@pytest.mark.parametrize(
    "draw",
    [
        lambda key: jax.random.gamma(key, 2.0),
        lambda key: jax.random.beta(key, 2.0, 3.0),
        lambda key: jax.random.randint(key, (), 0, 100),
    ],
    ids=["gamma", "beta", "randint"],
)
def test_draws_of_any_kind_are_those_of_the_fit(draw):
    def of_row(row):
        return draw(jax.random.fold_in(jax.random.key(0), row))

    rows = np.arange(50, dtype=np.int32)
    draws = np.asarray(jax.jit(jax.vmap(of_row))(rows), float)
    found = sls.covariance(lambda m, row: (m - of_row(row)) ** 2, draws.mean(), rows)
    check(found, draws.std() / 50**0.5)


def test_a_loss_that_casts_to_float32_still_shows_a_redundant_column():
    def loss(w, row):
        return squares(w.astype("float32"), (row[0].astype("float32"), row[1]))

    x, w = np.c_[X, X[:, 1] + X[:, 2]], np.append(ols().params, 0)
    assert "not identified: params[1], params[2], params[3]." in refusal(loss, w, (x, Y))
    check(sls.covariance(loss, w, (x, Y), of=lambda w: w[1] + w[3]), ols().bse[1], 1e-4)


def test_the_recipes_of_the_manual():
    page = (Path(__file__).parents[2] / "docs/standard-errors.md").read_text(encoding="utf-8")
    names = {}
    for sample in re.findall(r"```python\n(.*?)```", page, re.DOTALL)[:3]:
        exec(sample, names)
    income, visits, family = names["income"], names["visits"], sm.families.Poisson()
    peer = sm.GLM(visits, sm.add_constant(income), family).fit(cov_type="HC0")
    curve = peer.get_prediction(sm.add_constant(names["grid"]))
    expected = curve.predicted_mean + np.outer([-1.96, 1.96], curve.se_mean)
    np.testing.assert_allclose(names["band"], expected, rtol=1e-3)

    def excess(slope):
        rest = sm.GLM(visits, np.ones(2000), family, offset=slope * income).fit()
        return rest.deviance - peer.deviance - 3.84

    ends = [optimize.brentq(excess, peer.params[1], end) for end in (0, 1e-4)]
    np.testing.assert_allclose(names["interval"], ends, atol=1e-7)


def test_parameters_that_ran_off_together():
    """The reference level has no events, so the intercept falls as the other levels rise."""
    level = np.arange(600) % 3
    x, y = np.c_[X[:, 0], level == 1, level == 2, X[:, 1]], (X[:, 2] > 0) & (level > 0)
    peer = sm.Logit(y[level > 0], x[level > 0, 1:]).fit(disp=False, cov_type="HC0")
    for far in range(15, 100, 3):
        w = np.r_[-far, peer.params + [far, far, 0]]
        check(sls.covariance(logistic, w, (x, y), of=lambda w: w[3]), peer.bse[2], 1e-3)
