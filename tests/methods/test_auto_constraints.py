"""Bounds and the L1 penalty."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fits import regression, squared_error
from scipy import optimize
from sklearn.linear_model import Lasso

import sls_jax as sls

X, Y = (array.astype(float) for array in regression(3000, 30))
X += 0.7 * X[:, :1]
START = np.zeros(30)


@pytest.mark.parametrize("method", ["auto", sls.methods.Auto(memory_bytes=2**15)])
@pytest.mark.parametrize("bounds", [(0, np.inf), (-0.5, np.linspace(0, 1, 30))])
def test_bounds_agree_with_scipy_and_are_never_left(bounds, method, x64):
    def guarded(weights, example, lower, upper):
        inside = jnp.all((lower <= weights) & (weights <= upper))
        jax.debug.callback(seen.append, inside)
        return squared_error(weights, example)

    seen, limits = [], tuple(np.broadcast_to(bound, 30) * 1.0 for bound in bounds)
    result = sls.minimize(guarded, START, (X, Y), limits, method, bounds=bounds)
    expected = optimize.lsq_linear(X, Y, limits, "bvls", tol=1e-14)
    assert result.success and seen and all(seen)
    np.testing.assert_allclose(result.params, expected.x, atol=1e-6)
    held = expected.active_mask != 0
    assert held.sum() > 5
    np.testing.assert_array_equal(np.asarray(result.params)[held], expected.x[held])


@pytest.mark.parametrize("positive", [False, True])
def test_l1_finds_the_lasso_and_a_new_value_compiles_nothing(positive, x64, caplog):
    bounds = (0, None) if positive else None
    sls.minimize(squared_error, START, (X, Y), l1=1.0, bounds=bounds)
    for l1 in (0.2, 0.6, 100):
        with jax.log_compiles():
            result = sls.minimize(squared_error, START, (X, Y), l1=l1, bounds=bounds)
        lasso = Lasso(l1, fit_intercept=False, tol=1e-14, max_iter=10**5, positive=positive)
        expected, found = lasso.fit(X, Y).coef_, np.asarray(result.params)
        assert result.success and (expected == 0).any()
        np.testing.assert_array_equal(found == 0, expected == 0)
        np.testing.assert_allclose(found, expected, atol=1e-6)
        value = np.mean(squared_error(found, (X, Y))) + l1 * abs(found).sum()
        assert result.value == pytest.approx(value, rel=1e-12)
    assert "Compiling" not in caplog.text


def bowl(params):
    return sum(jnp.sum((leaf - 2) ** 2) for leaf in jax.tree.leaves(params))


TREE = {"a": np.zeros(2), "b": {"c": np.zeros(1), "d": 0.0}}
OPTIONS = {"bounds": (None, {"a": np.array([0.1, np.inf]), "b": None}), "l1": {"a": 0, "b": 1.0}}


def test_a_prefix_of_the_tree_and_a_bound_that_float32_lacks():
    found = sls.minimize(bowl, TREE, **OPTIONS).params
    np.testing.assert_allclose(np.hstack(jax.tree.leaves(found)), [0.1, 2, 1.5, 1.5], atol=1e-3)
    assert 0.1 - 1e-8 < float(found["a"][0]) <= 0.1
    assert sls.minimize(bowl, np.full(2, 0.1), bounds=(0.1, 0.1)).success


def test_the_pure_pair_takes_them_traced():
    @jax.jit
    def fit(l1):
        init, step = sls.solver(bowl, bounds=OPTIONS["bounds"], l1={"a": 0, "b": l1})
        return jax.lax.while_loop(lambda state: ~state.done, step, init(TREE))

    state = fit(5.0)
    assert state.success and state.params["b"]["d"] == 0
    np.testing.assert_allclose(state.params["a"], [0.1, 2], atol=1e-3)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bounds": ({"a": None, "b": {"c": 1, "d": 0}}, None)}, r"outside.*\['b'\]\['c'\]\[0\]"),
        ({"bounds": (0, {"a": np.array([1, -1]), "b": 1})}, r"above the upper.*\['a'\]\[1\]"),
        ({"bounds": (np.nan, None)}, "NaN"),
        ({"bounds": 1}, "pair"),
        ({"bounds": ({"a": 0}, None)}, "lower bound does not match"),
        ({"l1": {"a": np.ones(3), "b": 0}}, "l1 does not match"),
        ({"l1": {"a": 0, "b": -1}}, r"negative.*\['b'\]\['d'\]"),
        ({"l1": 1, "method": "paquette-scheinberg"}, "cannot take bounds or l1"),
    ],
)
def test_bad_constraints_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        sls.minimize(bowl, TREE, **options)
    with pytest.raises((TypeError, ValueError), match=message):
        sls.solver(bowl, **options).init(TREE)


def test_a_lasso_on_exactly_collinear_columns_takes_few_passes():
    rng = np.random.default_rng(0)
    x = np.eye(3)[rng.integers(3, size=(4000, 12))].reshape(4000, -1)
    y = x @ rng.normal(size=36) + rng.normal(size=4000)
    result = sls.minimize(squared_error, np.zeros(36), (x, y), l1=0.003, max_passes=100)
    best = Lasso(0.003, fit_intercept=False, tol=1e-10, max_iter=10**5).fit(x, y).coef_
    least = squared_error(best, (x, y)).mean() + 0.003 * abs(best).sum()
    assert result.success and result.value == pytest.approx(least, rel=1e-5)
