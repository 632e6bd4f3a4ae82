"""A symmetric start leads to a saddle. The default method goes on from there to a minimum."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fits import least_squares, regression, squared_error

import sls_jax as sls


def two_decays(b, row):
    return (b[:2] @ jnp.exp(-b[2:] * row[0]) - row[1]) ** 2


def decays():
    rng = np.random.default_rng(0)
    t = rng.uniform(0, 6, 2000)
    return t, 2 * np.exp(-0.3 * t) + 3 * np.exp(-2 * t) + 0.02 * rng.normal(size=2000)


@pytest.mark.parametrize("key", range(4))
def test_equal_components_are_parted(key):
    result = sls.minimize(two_decays, np.ones(4), decays(), key=key)
    assert result.success
    np.testing.assert_allclose(np.sort(result.params[2:]), [0.3, 2], rtol=0.02)


def test_the_pure_pair_parts_them_too():
    (init, step), data = sls.solver(two_decays, max_passes=500), decays()
    state, step = init(np.ones(4), data, key=2), jax.jit(step)
    while not state.done:
        state = step(state, data)
    assert state.success
    np.testing.assert_allclose(np.sort(state.params[2:]), [0.3, 2], rtol=0.02)


def test_a_parameter_with_no_gradient_does_not_hide_the_tie():
    def loss(b, row):
        return two_decays(b[:4], row) + (b[4] * row[0]) ** 2

    result = sls.minimize(loss, np.array([1, 1, 1, 1, 0.0]), decays())
    assert result.success
    np.testing.assert_allclose(np.sort(result.params[2:]), [0, 0.3, 2], rtol=0.02)


def test_a_mixture_finds_both_rates():
    def loss(p, count):
        weights = jax.nn.log_sigmoid(jnp.array([p[0], -p[0]]))
        return -jax.nn.logsumexp(weights + count * p[1:] - jnp.exp(p[1:]))

    counts = np.random.default_rng(0).poisson([2, 9], (1000, 2)).ravel()
    result = sls.minimize(loss, np.zeros(3), counts)
    assert result.success
    np.testing.assert_allclose(np.sort(np.exp(result.params[1:])), [2, 9], rtol=0.05)


def two_layers(params, row):
    return squared_error(params["first"] * params["second"], (row[0], row[1] - params["bias"]))


def test_layers_that_start_at_zero_learn_and_an_unused_weight_stays():
    x, y = regression()
    x[:, 2] = 0
    start = {"first": np.zeros(5), "second": 0.0, "bias": 0.0}
    with pytest.warns(UserWarning, match=r"did not depend on params\['first'\]\[2\] at"):
        result = sls.minimize(two_layers, start, (x, y + 1))
    assert result.success
    weights = result.params["first"] * result.params["second"]
    best = least_squares(np.column_stack([x[:, [0, 1, 3, 4]], np.ones(len(x))]), y + 1)
    np.testing.assert_allclose(np.delete(weights, 2), best[:4], atol=1e-3)
    assert result.params["first"][2] == 0


@pytest.mark.parametrize(("sign", "least"), [(1, 1), (-1, 0)])
def test_a_parameter_with_no_gradient_leaves_a_maximum_but_not_a_minimum(sign, least):
    result = sls.minimize(lambda p: (p[0] ** 2 + sign) ** 2 + (p[1] - 2) ** 2 + 1, np.zeros(2))
    assert result.success
    assert result.value == pytest.approx(least + 1, abs=1e-5)


def test_duplicate_and_empty_columns_cost_few_passes():
    x, y = regression()
    plain = sls.minimize(squared_error, np.zeros(5), (x, y))
    x[:, 1], x[:, 2] = x[:, 0], 0
    with pytest.warns(UserWarning, match="did not depend on"):
        result = sls.minimize(squared_error, np.zeros(5), (x, y))
    assert result.success and result.passes < plain.passes + 8
