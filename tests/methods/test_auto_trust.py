""" "Converged" is true, in any units, and a run that cannot converge says why."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fits import (
    classification,
    least_squares,
    logistic,
    logistic_gap,
    logistic_value,
    regression,
    squared_error,
)

import sls_jax as sls

# Too little memory for a matrix, so that 200 parameters take the path of very many.
SKETCHED = sls.methods.Auto(memory_bytes=2**20)
SIDES = pytest.mark.parametrize(("columns", "method"), [(5, "auto"), (200, SKETCHED)])


def quietly(*arguments, **options):
    with warnings.catch_warnings(action="ignore"):
        return sls.minimize(*arguments, **options)


def mean_error(weights, x, y):
    return np.mean(squared_error(np.asarray(weights, float), (x.astype(float), y)))


def excess(weights, x, y):
    """f/f* − 1 in float64. The last column is the intercept, and centring keeps lstsq accurate."""
    plain = x.astype(float)
    plain[:, :-1] = (plain - plain.mean(0))[:, :-1] / plain[:, :-1].std(0)
    return mean_error(weights, x, y) / mean_error(least_squares(plain, y), plain, y) - 1


def with_offset(columns, centre, scale):
    x, y = regression(3000, columns)
    x[:, 0], x[:, -1] = centre + scale * x[:, 0], 1
    return x, y


@pytest.mark.parametrize("scale", [300, 1000])
def test_timestamps_that_look_like_the_intercept_are_blamed_on_the_dtype(scale):
    result = quietly(squared_error, np.zeros(60), with_offset(60, 1.7e9, scale))
    assert result.status == "precision" and "params[0]" in result.advice


def in_units(weights, example, units):
    """As `logistic`, in which a well-fitted row's loss cancels to three digits in float32."""
    weights = weights * units
    margin = (2 * example[1] - 1) * (example[0] @ weights)
    return jax.nn.softplus(-margin) + 1e-3 / 2 * jnp.sum(weights**2)


# With few rows the Hessian is mostly the penalty, which in plain units the preconditioner's μI
# matches exactly. In other units Newton's test needs more products.
@pytest.mark.parametrize(("rows", "columns", "factor"), [(4000, 20, 1.1), (64, 20_000, 1.7)])
def test_units_cost_little(rows, columns, factor):
    data, rng = classification(rows, columns), np.random.default_rng(0)
    one = np.arange(columns) == 0
    choices = [0 * one, 8 * one, -8 * one, rng.uniform(-8, 8, columns)]

    def fit(powers):
        units = np.float32(10.0**powers)
        result = sls.minimize(in_units, np.zeros(columns), data, (units,), tol=1e-4)
        assert result.success
        return result.passes, logistic_value(np.asarray(result.params, float) * units, *data)

    (plain_passes, plain_value), *others = map(fit, choices)
    for passes, value in others:
        assert passes <= factor * plain_passes and value == pytest.approx(plain_value, rel=1e-4)


def test_a_nonlinear_parameter_may_have_any_unit(x64):
    t = np.linspace(0, 4, 300)

    def decay(p, example):
        return (p[0] * jnp.exp(-example[0] / p[1]) + p[2] - example[1]) ** 2

    for unit in (1e-16, 1e12):
        result = sls.minimize(decay, np.array([1, 2 * unit, 0]), (unit * t, 3 * np.exp(-t) + 2))
        assert result.success
        np.testing.assert_allclose(result.params, [3, unit, 2], rtol=1e-8)


@SIDES
@pytest.mark.parametrize(("centre", "scale"), [(5e5, 2e5), (1.7e9, 1e7), (2020, 4)])
def test_an_offset_column_is_solved(columns, method, centre, scale):
    x, y = with_offset(columns, centre, scale)
    result = sls.minimize(squared_error, np.zeros(columns), (x, y), method=method)
    assert result.success and excess(result.params, x, y) < 1e-5
    again = sls.minimize(squared_error, result.params, (x, y), method=method)
    assert mean_error(again.params, x, y) > (1 - 1e-5) * mean_error(result.params, x, y)


@SIDES
def test_timestamps_are_beyond_float32_and_named(columns, method):
    data = with_offset(columns, 1.7e9, 2e3)
    with pytest.warns(UserWarning, match=rf"Centre.*float64.*params\[0\], params\[{columns - 1}\]"):
        result = sls.minimize(squared_error, np.zeros(columns), data, method=method)
    assert result.status == "precision" and not result.success and "params[0]" in repr(result)


def test_an_approach_that_is_lost_in_round_off_does_not_use_up_the_budget():
    result = quietly(squared_error, np.zeros(40), with_offset(40, 1.7e9, 1e3), max_passes=2000)
    assert result.status == "precision"


def test_timestamps_are_solved_in_float64(x64):
    x, y = with_offset(5, 1.7e9, 2e3)
    result = sls.minimize(squared_error, np.zeros(5), (x, y))
    assert result.success and excess(result.params, x, y) < 1e-9


def test_rare_features_that_nearly_coincide_are_not_blamed_on_the_dtype():
    x, y = classification()
    x[:, :3] = (np.arange(len(x)) % 100 == 0)[:, None]
    # The third differs from the duplicates in one example, whose good fit makes it faint.
    x[-1, 2:] = 1, *(x[-1, 3:] * 0 + 9 * (x[y == 1, 3:].mean(0) > 0) - 4.5)
    result = sls.minimize(logistic, np.zeros(6), (x, y))
    assert result.success and logistic_gap(result.params, x, y) < 1e-6


def test_a_penalty_is_found_among_features_of_many_sizes():
    x, y = classification(3000, 200)
    x *= np.geomspace(1e-3, 1, 200, dtype=np.float32)
    result = sls.minimize(logistic, np.zeros(200), (x, y), method=SKETCHED)
    assert result.success and logistic_gap(result.params, x, y) < 1e-6
    # The last trial is Newton's. The approach takes 30 with no damping in the user's units.
    assert result.history.passes[-2] < 23


def test_a_cubic_in_the_year_is_not_called_converged():
    z, noise = np.random.default_rng(0).uniform(-1.5, 1.5, (2, 3000))
    x = (2005 + 10 * z[:, None]) ** np.array([1, 2, 3, 0])
    data = x.astype(np.float32), z + z**3 + noise
    assert quietly(squared_error, np.zeros(4), data).status == "precision"


def test_a_valley_that_bends_away_to_infinity_is_not_called_converged():
    # Two exponentials that cancel ever more closely tend to a limit that they never reach.
    def loss(w, row):
        return (w[0] + w[1:3] @ jnp.exp(w[3:] * row[0]) - row[1]) ** 2

    t = np.linspace(0, 1, 32)
    data = t, 1 - t + np.sin(6 * t) / 5
    for key in range(4):
        start = np.array([50, 50, -99, -0.1, -0.05])
        result = quietly(loss, start, data, key=key, max_passes=1000)
        assert result.status in ("stalled", "precision")  # round-off decides which


@pytest.mark.parametrize(
    ("budget", "status"), [(3, "budget"), (4.5, "budget"), (8, "budget"), (300, "precision")]
)
@pytest.mark.parametrize("tol", [None, 1e-2])
def test_an_outlier_cannot_make_the_result_worse_than_the_start(budget, status, tol):
    x, y = regression(20_000)
    x[123] = 99_999_999
    # Rounded so, the solution is one in which the outlier's terms cancel.
    soft = np.delete(x, 123, 0) @ np.linalg.svd(np.ones((1, 5)))[2][1:].T, np.delete(y, 123)
    best = mean_error(least_squares(*soft), *soft)
    for key in range(2):
        result = quietly(squared_error, np.zeros(5), (x, y), max_passes=budget, tol=tol, key=key)
        found = mean_error(result.params, x, y)
        assert found <= mean_error(np.zeros(5), x, y) * (1 + 1e-6) and result.passes <= budget
        assert result.status == status
        assert (found < 1.1 * best) == (status == "precision")


def test_one_wild_entry_does_not_freeze_its_parameter():
    """At first that row is all of the curvature. Once it is classified, it is none of it."""
    x, y = classification()
    clean = sls.minimize(logistic, np.zeros(6), (x, y))
    column = np.argmax(clean.params)
    x[-1, column] = 1e7
    result = sls.minimize(logistic, np.zeros(6), (x, y))
    assert result.success
    np.testing.assert_allclose(result.params, clean.params, atol=2e-2)


def test_separable_classes_are_not_called_converged():
    x, _ = regression(4000, 6)

    def loss(weights, example):
        return jax.nn.softplus(-jnp.sign(example[0]) * (example @ weights))

    with pytest.warns(UserWarning, match=r"separable.*params\[0\]"):
        assert sls.minimize(loss, np.zeros(6), x).status == "no-effect"


@pytest.mark.parametrize("marked_by", ["a column", "two columns", "the reference level", None])
def test_a_separation_of_some_rows_is_found_among_many_parameters(marked_by):
    rng = np.random.default_rng(0)
    x, few = np.c_[np.ones(600), rng.normal(size=(600, 139))], np.arange(600) < 15
    y = x[:, 3] > rng.logistic(size=600)
    if marked_by == "a column":
        x[:, 1] = few
    elif marked_by == "two columns":
        x[:, 1] = x[:, 2] + few * rng.uniform(0.2, 1, 600)
    else:  # three levels, of which the first has no column
        x[:, 1] = ~few & (np.arange(600) % 2 == 0)
        x[:, 2] = ~few & (np.arange(600) % 2 == 1)
    y[few] |= marked_by is not None
    result = quietly(logistic, np.zeros(140), (x, y), (0.0,))  # with no L2 penalty
    assert result.status == ("no-effect" if marked_by else "converged")


@pytest.mark.parametrize(("l2", "status"), [(0.0, "no-effect"), (1e-7, "converged")])
def test_a_level_that_separates_one_row_among_thousands_is_found(l2, status):
    rng = np.random.default_rng(5061)
    x = np.c_[np.ones(5000), rng.normal(size=(5000, 59))]
    y = x[:, 3] > rng.logistic(size=5000)
    x[:, 1], y[0] = np.arange(5000) == 0, True
    assert quietly(logistic, np.zeros(60), (x, y), (l2,)).status == status


@pytest.mark.parametrize("offset", [0.0, 1000.0])
def test_a_scale_that_collapses_into_a_pole_is_not_converged(offset):
    def loss(w):
        return offset + (w[0] - 1) ** 2 + jnp.log(w[1] ** 2)

    assert quietly(loss, np.array([2.0, 2.0])).status == "stalled"


def test_a_parameter_that_runs_onto_a_plateau_is_named():
    def loss(params, y):
        return (params["level"] - y) ** 2 + y**2 * jnp.exp(-params["rate"])

    with pytest.warns(UserWarning, match=r"flat in params\['rate'\]\.$"):
        result = sls.minimize(loss, {"level": 0.0, "rate": 0.0}, regression()[1] + 1)
    assert result.status == "no-effect"


def test_a_plateau_is_named_beside_a_parameter_that_fits_one_row_exactly():
    def loss(w, row):
        return (w[0] + w[1] * jnp.exp(-w[2] * row[0]) - row[1]) ** 2

    # Only the row at time zero stands out, so the rate has no finite best value.
    t, y = np.arange(32.0), np.append(5, (-1) ** np.arange(1, 32) / 10)
    for key in range(4):
        assert quietly(loss, np.array([1, 1, 1.0]), (t, y), key=key).status == "no-effect"


def test_a_parameter_that_never_had_an_effect_is_named_unless_it_has_a_penalty():
    x, y = classification()
    x[:, 2] = 0
    with pytest.warns(UserWarning, match=r"did not depend on params\[2\] at"):
        assert sls.minimize(logistic, np.zeros(6), (x, y), (0.0,)).success
    with warnings.catch_warnings(action="error"):
        assert sls.minimize(logistic, np.zeros(6), (x, y), (1e-3,)).success


def test_a_constant_loss_is_no_success_but_a_start_with_no_residual_is():
    x, _ = regression()
    with pytest.warns(UserWarning, match="written for a batch"):
        result = sls.minimize(lambda w, row: -jax.nn.log_softmax(row[None] @ w)[0], np.ones(5), x)
    assert result.status == "no-effect"
    assert sls.minimize(squared_error, np.zeros(5), (x, np.zeros(3000, np.float32))).success


def test_the_pure_pair_reaches_the_same_verdicts():
    init, step = sls.solver(squared_error, max_passes=500)
    statuses = []
    for data in (with_offset(5, 2020, 4), with_offset(5, 1.7e9, 2e3)):
        state = init(np.zeros(5), data)
        assert state.status is sls.Status.RUNNING
        while not state.done:
            state = step(state, data)
        statuses.append(state.status)
    assert statuses == ["converged", "precision"]
