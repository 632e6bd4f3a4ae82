"""`argmin` under JAX's transformations, and its derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fits import classification, least_squares, logistic, regression, squared_error
from jax.sharding import PartitionSpec
from scipy import optimize

import sls_jax as sls

X, Y = regression(60, 3)
START = np.zeros(3, np.float32)


def ridge(w, strength):
    return strength / 2 * w @ w


def fitted(y=Y, strength=0.1, weights=None, start=START):
    weights = jnp.ones(len(Y)) if weights is None else weights

    def loss(w, example, _):
        return squared_error(w, example)

    return sls.argmin(loss, start, (X, y), (strength,), penalty=ridge, weights=weights)


def closed_form(y=Y, strength=0.1, weights=None, x=X):
    shares = jnp.ones(len(y)) if weights is None else weights
    weighted = x.T * shares[None] / shares.sum()
    return jnp.linalg.solve(weighted @ x + strength * jnp.eye(x.shape[1]), weighted @ y)


def test_weights_are_frequencies_and_the_penalty_counts_once():
    counts = np.arange(60) % 4
    fit, x, y = fitted(weights=np.float32(counts)), *(np.repeat(a, counts, 0) for a in (X, Y))
    assert fit.success and all(isinstance(field, jax.Array) for field in fit)
    np.testing.assert_allclose(fit.params, closed_form(y, x=x), atol=1e-5)
    value = squared_error(fit.params, (x, y)).mean() + ridge(fit.params, 0.1)
    assert fit.value == pytest.approx(float(value), rel=1e-5)


def test_a_negative_weight_is_a_failure():
    weights = jnp.ones(60).at[7].set(-1)
    assert not jax.jit(fitted)(weights=weights).success
    with pytest.raises(ValueError, match="row 7"):
        fitted(weights=weights)


def test_a_missing_row_is_ignored_only_if_it_has_no_weight():
    y, fit = jnp.asarray(Y).at[0].set(jnp.nan), jax.jit(fitted)
    assert not fit(y, weights=jnp.ones(60)).success
    found = fit(y, weights=jnp.ones(60).at[0].set(0)).params
    np.testing.assert_allclose(found, closed_form(Y[1:], x=X[1:]), atol=1e-5)


def test_a_second_call_compiles_nothing(caplog):
    weights = jnp.ones(60)
    fitted(weights=weights)
    with jax.log_compiles():
        fitted(Y + 1, 0.3, weights)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("mode", [jax.jacfwd, jax.jacrev])
def test_derivatives_in_data_args_and_weights_hold_from_any_start(mode):
    at = Y, jnp.float32(0.1), jnp.arange(60.0) % 3
    expected = jax.jit(mode(closed_form, (0, 1, 2)))(*at)
    found = jax.jit(mode(lambda *at: fitted(*at).params, (0, 1, 2, 3)))
    for start in START, np.asarray(closed_form(*at)):
        *derivatives, by_start = found(*at, start)
        assert not by_start.any()
        for ours, theirs in zip(derivatives, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5)


def test_second_derivatives_in_what_the_loss_closes_over():
    def both(scale):
        fit = sls.argmin(lambda w: jnp.exp(w) - scale * w, 0.0)
        return jnp.stack([fit.params, fit.value])

    # The minimum is s − s·log s, at log s.
    np.testing.assert_allclose(jax.hessian(both)(2.0), [-1 / 4, -1 / 2], rtol=1e-4)


def test_derivatives_on_a_bound_and_under_l1():
    def fit(target, l1, upper):
        def loss(w):
            return (w - target) @ (w - target) / 2 + w[0] * w[1] / 2

        return (sls.argmin(loss, START, bounds=(None, upper), l1=l1).params,) * 2

    at = jnp.array([2, 5, 0.1]), jnp.float32(0.5), jnp.float32(2)
    (by_target, by_l1, by_upper), params = jax.jit(jax.jacrev(fit, (0, 1, 2), has_aux=True))(*at)
    np.testing.assert_allclose(params, [0.5, 2, 0], atol=1e-6)
    np.testing.assert_allclose(by_target, np.diag([1, 0, 0]), atol=1e-6)
    np.testing.assert_allclose([by_l1, by_upper], [[-1, 0, 0], [-0.5, 1, 0]], atol=1e-6)


def test_a_fit_that_fails_spoils_no_other_and_has_no_derivative():
    x, _ = regression(60, 2)
    noisy = np.float32(x[:, 0] > np.random.default_rng(0).logistic(size=60))
    labels = np.stack([noisy, x[:, 0] > 0, noisy * np.nan])

    def fit(x, y):
        fit = sls.argmin(logistic, START[:2], (x, y), (0.0,))
        return fit.params.sum(), fit

    slopes, fits = jax.jacrev(jax.vmap(fit, (None, 0)), has_aux=True)(x, labels)
    assert fits.success.tolist() == [True, False, False]
    assert np.isfinite(slopes[0]).all() and np.isnan(slopes[1:]).all()
    assert fits.passes[2] == 1 and fits.passes[1] < 5 * fits.passes[0]
    alone = sls.minimize(logistic, START[:2], (x, noisy), (0.0,))
    np.testing.assert_allclose(fits.params[0], alone.params, atol=1e-3)


def test_a_failed_fit_has_no_derivative_even_where_its_slope_has_none():
    def median(y):
        return sls.argmin(lambda m, y: abs(m - y), 0.0, y).params

    assert np.isnan(jax.grad(median)(jnp.array([1.0, 2.0, 7.0]))).all()


def test_a_loss_with_only_a_custom_vjp_has_a_derivative():
    exp = jax.custom_vjp(lambda x: jnp.exp(x))
    exp.defvjp(lambda x: (exp(x), x), lambda x, cotangent: (cotangent * exp(x),))
    slope = jax.jacfwd(lambda s: sls.argmin(lambda w: exp(w) - s * w, 0.0).params)(2.0)
    assert slope == pytest.approx(1 / 2)


def test_traced_constraints_that_make_no_sense_are_a_failure():
    def fit(lower, l1):
        return sls.argmin(lambda w: (w - 1) ** 2, 0.0, bounds=(lower, 0.5), l1=l1).success

    found = jax.vmap(fit)(jnp.array([0.0, 3.0, 0.0]), jnp.array([0.1, 0.1, -1.0]))
    assert found.tolist() == [True, False, False]


def test_lax_map_and_shard_map():
    targets = np.float32(np.arange(16)[:, None] * Y)
    mesh = jax.sharding.Mesh(jax.devices()[:4], "fits")

    def fits(targets):
        def one(y):
            return sls.argmin(squared_error, START, (X, y)).params

        return jax.lax.map(one, targets, batch_size=2)

    split = PartitionSpec("fits")
    found = jax.jit(jax.shard_map(fits, mesh=mesh, in_specs=split, out_specs=split))(targets)
    np.testing.assert_allclose(found, least_squares(X, targets.T).T, atol=1e-4)


def test_a_saddle_is_left_and_a_budget_is_kept():
    def loss(w):
        return (w[0] * w[1] - 1) ** 2 + (w[0] - w[1]) ** 2 + 1

    fit, short = (sls.argmin(loss, START[:2], max_passes=most) for most in (None, 9))
    assert fit.success and fit.value == pytest.approx(1)
    assert not short.success and short.passes <= 9


def test_correlated_columns_under_bounds_agree_with_scipy():
    x, y = regression(200, 12)
    x = x + 3 * x[:, :1]
    fit = sls.argmin(squared_error, np.zeros(12), (x, y), bounds=(-0.1, 0.4))
    expected = optimize.lsq_linear(x.astype(float), y, (-0.1, 0.4), "bvls").x
    assert fit.success and fit.passes < 150
    np.testing.assert_allclose(fit.params, expected, atol=1e-4)


def test_many_parameters_agree_with_minimize_and_have_a_derivative():
    (x, y), start = classification(500, 130), np.zeros(130)

    def size(l2):
        fit = sls.argmin(logistic, start, (x, y), (l2,))
        return fit.params @ fit.params

    def by_minimize(l2):
        return float(np.sum(sls.minimize(logistic, start, (x, y), (l2,)).params ** 2))

    value, slope = jax.value_and_grad(size)(0.1)
    assert value == pytest.approx(by_minimize(0.1), rel=1e-3)
    assert slope == pytest.approx((by_minimize(0.105) - by_minimize(0.095)) / 0.01, rel=2e-2)


@pytest.mark.parametrize("outer", [jax.jacfwd, jax.jacrev])
@pytest.mark.parametrize("inner", [jax.jacfwd, jax.jacrev])
def test_a_failed_fit_has_no_second_derivative_and_spoils_no_other(inner, outer):
    def chosen(a, b, index):  # b / 2a, and a fit with no minimum
        def one(sign):
            return sls.argmin(lambda w: sign * a * w * w - b * w, 1.0).params

        return jax.vmap(one)(jnp.array([1.0, -1.0]))[index]

    second = jax.jit(outer(inner(chosen), (0, 1)))
    np.testing.assert_allclose(second(2.0, 3.0, 0), [3 / 8, -1 / 8], rtol=1e-4)
    assert np.isnan(second(2.0, 3.0, 1)).all()


def test_the_derivative_of_a_stiff_smoother_with_many_parameters():
    size, strength = 200, 1e4
    y = np.sin(np.linspace(0, 6, size)) + 0.3 * np.random.default_rng(0).normal(size=size)

    def trend(y):  # Hodrick and Prescott's
        def loss(u):
            return jnp.sum((u - y) ** 2) + strength * jnp.sum(jnp.diff(u, 2) ** 2)

        return sls.argmin(loss, jnp.zeros(size)).params[50]

    second = np.diff(np.eye(size), 2, axis=0)
    expected = np.linalg.inv(np.eye(size) + strength * second.T @ second)[50]
    np.testing.assert_allclose(jax.grad(trend)(y), expected, atol=1e-3 * expected.max())


def by_closure(a):
    rows = np.float32([1, 3])
    return sls.argmin(lambda m, y: (m - a * y) ** 2, 0.0, rows, penalty=lambda m: a * m**2).params


def by_args(a):
    def loss(m, y, a):
        return (m - a * y) ** 2 + a * m**2

    return sls.argmin(loss, 0.0, np.float32([1, 3]), (a,)).params


def sharded(function, **options):
    mesh, split = jax.sharding.Mesh(jax.devices()[:2], "fits"), PartitionSpec("fits")
    specs = {"in_specs": split, "out_specs": split}
    return jax.jit(jax.shard_map(jax.vmap(function), mesh=mesh, **specs, **options))


ON_DEVICES = {
    "pmap": lambda fit: jax.pmap(jax.grad(fit)),
    "shard_map": lambda fit: sharded(jax.grad(fit)),
    "unchecked": lambda fit: sharded(jax.grad(fit), check_vma=False),
    "from outside": lambda fit: jax.grad(lambda a: sharded(fit)(a).sum()),
}


@pytest.mark.parametrize("way", ON_DEVICES)
@pytest.mark.parametrize("fit", [by_closure, by_args])
def test_the_derivative_on_several_devices(fit, way):
    a = np.float32([1, 3])  # the fit is 2a / (1 + a)
    np.testing.assert_allclose(ON_DEVICES[way](fit)(a), 2 / (1 + a) ** 2, rtol=1e-4)


def test_the_derivative_in_a_value_that_the_devices_share():
    def total(a):
        def fit(y):
            return sls.argmin(lambda m, y: (m - a * y) ** 2, 0.0, y).params

        return sharded(fit)(np.float32([[1, 3], [2, 6]])).sum()

    assert jax.grad(total)(1.5) == pytest.approx(2 + 4)


def test_a_rule_that_closes_over_a_traced_value_gives_a_fit_but_refuses_its_derivative():
    def fit(a):
        scaled = jax.custom_jvp(lambda w: a * w)
        scaled.defjvp(lambda primals, tangents: (a * primals[0], a * tangents[0]))
        return sls.argmin(lambda w: (scaled(w) - 1) ** 2, 0.0).params

    assert jax.jit(fit)(4.0) == pytest.approx(1 / 4)
    with pytest.raises(TypeError, match="argument of the rule"):
        jax.grad(fit)(4.0)


def test_fits_in_batches_are_those_made_at_once(monkeypatch):
    targets = np.float32(np.random.default_rng(0).normal(size=(19, len(Y))))

    def fits():
        return jax.vmap(lambda y: sls.argmin(lambda w, e: squared_error(w, e), START, (X, y)))

    monkeypatch.setattr("sls_jax._solve.batches._BATCH_ENTRIES", 1)
    assert "length=3" in str(jax.make_jaxpr(fits())(targets))
    found = fits()(targets)
    assert found.success.all()
    np.testing.assert_allclose(found.params, least_squares(X, targets.T).T, atol=1e-5)
