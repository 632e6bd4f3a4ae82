"""The default method on the kinds of problem that it must serve with nothing tuned."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fits import (
    classification,
    least_squares,
    logistic,
    logistic_gap,
    regression,
    regression_stream,
    squared_error,
)

import sls_jax as sls
from benchmarks import nist


def scaled_loss(weights, example, scale, offset):
    return scale * squared_error(weights, example) + offset


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e12, 0), (1e-12, 0), (1, 1e6), (1, -1e3)])
def test_the_unit_and_the_zero_of_the_loss_do_not_matter(scale, offset):
    data = regression()
    result = sls.minimize(scaled_loss, np.zeros(5), data, (float(scale), float(offset)))
    assert result.success and result.passes < 30
    np.testing.assert_allclose(result.params, least_squares(*data), atol=2e-3)


def test_unscaled_columns():
    x, y = regression()
    scales = np.array([1e-4, 1e-2, 1, 1e2, 1e4], np.float32)
    result = sls.minimize(scaled_loss, np.zeros(5), (x * scales, y), (1.0, 0.0))
    assert result.success and result.passes < 60
    np.testing.assert_allclose(result.params * scales, least_squares(x, y), atol=2e-3)


@pytest.mark.parametrize("tol", [None, 1e-2])
def test_damping_does_not_hide_a_column_that_imitates_the_intercept(tol):
    z, _ = regression(20_000, 3)
    x, y = np.column_stack([2000 + 5 * z[:, 0], 1e5 * z[:, 1], np.ones(len(z))]), z.sum(1)
    result = sls.minimize(squared_error, np.zeros(3), (x, y), tol=tol)
    best = np.mean(squared_error(least_squares(x, y), (x, y)))
    assert np.mean(squared_error(np.asarray(result.params, float), (x, y))) < best * (
        1 + (tol or 1e-5)
    )


def test_a_fit_with_no_residual_converges():
    x, _ = regression()
    result = sls.minimize(scaled_loss, np.zeros(5), (x, x @ np.arange(5.0)), (1.0, 0.0))
    assert result.success
    np.testing.assert_allclose(result.params, np.arange(5.0), atol=1e-4)


def test_a_start_at_the_optimum_converges_at_once():
    data = regression()
    result = sls.minimize(scaled_loss, least_squares(*data), data, (1.0, 0.0))
    assert result.success and result.passes < 15


def test_float64_reaches_its_own_accuracy(x64):
    data = regression()
    with jax.numpy_rank_promotion("raise"):
        result = sls.minimize(squared_error, np.zeros(5), data)
    assert result.success and result.params.dtype == np.float64
    np.testing.assert_allclose(result.params, least_squares(*data), atol=1e-7)


@pytest.mark.parametrize("tol", [1e-2, 1e-4, 1e-6])
def test_success_means_the_gap_is_within_tol_despite_rare_features_and_sorting(tol):
    x, y = classification(20_000, 30)
    x[:, 10:] *= np.random.default_rng(0).random((20_000, 20)) < 1e-3
    x[:, 20:] *= 30
    for key in range(3):
        result = sls.minimize(logistic, np.zeros(30), (x, y), tol=tol, key=key)
        assert result.success and result.passes < 40
        assert logistic_gap(result.params, x, y) <= tol


def test_samples_grow_and_trials_are_tested_on_fewer_examples():
    history = sls.minimize(logistic, np.zeros(30), classification(20_000, 30)).history
    assert np.all(np.diff(history.gradient_size) >= 0)
    assert history.gradient_size[0] < 1000 and history.gradient_size[-1] == 20_000
    assert np.all(history.function_size <= history.gradient_size)


def test_delta_sizes_the_test():
    init, step = sls.solver(squared_error, max_passes=50)
    data = regression(60_000)
    state = init(np.zeros(5), data)
    memory = state._progress.iterate.memory
    sampling = memory.approach.sampling._replace(wanted=jnp.int32(8))
    memory = memory._replace(approach=memory.approach._replace(sampling=sampling))
    larger = state._progress.iterate._replace(memory=memory)
    state = step(sls.SolverState(state._progress.replace(iterate=larger)), data)

    def examples_tested(delta_squared):
        search = state.linesearch._replace(delta_squared=jnp.float32(delta_squared))
        iterate = state._progress.iterate._replace(search=search)
        after = step(sls.SolverState(state._progress.replace(iterate=iterate)), data)
        return after._progress.sizes[1]

    assert examples_tested(1e-9) >= 4 * examples_tested(1.0) > 0


@pytest.mark.parametrize(("rows", "columns"), [(1, 3), (10, 4), (10, 300), (600, 1500)])
def test_few_examples_or_many_parameters(rows, columns):
    x, y = classification(rows, columns)
    result = sls.minimize(logistic, np.zeros(columns), (x, y))
    assert result.success
    assert (
        np.abs(
            jax.grad(lambda w: jax.vmap(logistic, (None, 0))(w, (x, y)).mean())(result.params)
        ).max()
        < 2e-5
    )


def test_the_state_of_ten_million_parameters_fits_the_budget():
    init, _ = sls.solver(lambda table, row: table[row] ** 2)
    params, rows = jax.ShapeDtypeStruct((10**7,), jnp.float32), jnp.arange(10_000)
    curvature = jax.eval_shape(init, params, rows)._progress.iterate.memory.approach.curvature
    assert (
        sum(leaf.size * 4 for leaf in jax.tree.leaves(curvature))
        < sls.methods.Auto().memory_bytes / 2
    )


def test_a_small_memory_budget_still_converges():
    x, y = classification(2000, 200)
    result = sls.minimize(logistic, np.zeros(200), (x, y), method=sls.methods.Auto(memory_bytes=1))
    assert result.success and logistic_gap(result.params, x, y) < 1e-6


def test_a_network_with_a_mixed_pytree():
    def loss(params, example):
        hidden = jnp.tanh(example[0] * params["in"] + params["bias"])
        return (hidden @ params["out"][0] + params["out"][1] - example[1]) ** 2

    rng, x = np.random.default_rng(0), np.linspace(-3, 3, 2000)
    params = {
        "in": rng.normal(size=12),
        "bias": rng.normal(size=12),
        "out": (np.zeros(12), 0.0),
        "none": None,
    }
    result = sls.minimize(loss, params, (x, np.sin(2 * x)), max_passes=200)
    assert result.value < 1e-4
    assert jax.tree.structure(result.params) == jax.tree.structure(params)


def test_complex_parameters():
    points = np.exp(1j * np.linspace(0, 1, 50))
    result = sls.minimize(lambda z, point: abs(z - point) ** 2, 0j, points)
    assert result.success
    np.testing.assert_allclose(result.params, points.mean(), atol=1e-4)


def test_rosenbrock_with_no_noise():
    def rosenbrock(x, _):
        return (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2

    result = sls.minimize(rosenbrock, np.array([-1.2, 1.0]), np.zeros(1))
    assert result.success
    np.testing.assert_allclose(result.params, 1, atol=1e-4)


@pytest.mark.parametrize("tol", [1e-2, 1e-3])
def test_a_stream_stops_within_its_sampling_error(tol):
    gaps = []
    for key in range(20):
        limits = {"tol": tol, "max_samples": 10_000 / tol}
        result = sls.minimize(squared_error, np.zeros(3), regression_stream, key=key, **limits)
        assert result.success and np.isnan(result.passes)
        gaps.append(np.sum((result.params - np.arange(1, 4)) ** 2) / 2)
    # The gap is random, so only a wide margin on average keeps a rare run within the tolerance.
    assert max(gaps) <= tol * 0.5 and np.mean(gaps) <= tol * 0.5 / 8


def test_variational_inference_finds_the_mean_field_optimum():
    precision, mean = np.array([[40.0, 3.0], [3.0, 0.5]]), np.array([2.0, -5.0])

    def negative_elbo(q, noise):
        offset = q["mean"] + jnp.exp(q["log_scale"]) * noise - mean
        return offset @ precision @ offset / 2 - q["log_scale"].sum()

    start = {"mean": np.zeros(2), "log_scale": np.zeros(2)}
    result = sls.minimize(negative_elbo, start, lambda key, n: jax.random.normal(key, (n, 2)))
    assert result.success
    np.testing.assert_allclose(result.params["mean"], mean, atol=0.05)
    np.testing.assert_allclose(np.exp(result.params["log_scale"]), np.diag(precision) ** -0.5, 0.02)


def test_examples_outside_the_first_sample_may_leave_the_domain():
    y = np.ones(20_000, np.float32)
    y[777] = 0.0

    def loss(x, y):
        return (x - 2) ** 2 - jnp.log(1 + 2 * y - x)

    result = sls.minimize(loss, -5.0, y)
    assert np.isfinite(result.value) and 0.99 < result.params < 1


@jax.custom_vjp
def wrong_way(x):
    return x


wrong_way.defvjp(lambda x: (x, None), lambda _, cotangent: (-cotangent,))

HOPELESS = {
    "a wrong gradient": lambda w, example: squared_error(wrong_way(w), example),
    "no gradient": lambda w, example: jnp.floor(squared_error(w, example)) + 1,
    "no minimum": lambda w, example: w.sum() + example[1],
}


@pytest.mark.filterwarnings("ignore:minimize ended")
@pytest.mark.parametrize("fault", HOPELESS)
def test_a_stall_is_never_a_success(fault):
    result = sls.minimize(HOPELESS[fault], np.zeros(5), regression(200))
    assert result.status == ("no-effect" if fault == "no gradient" else "stalled")
    assert np.isfinite(result.params).all()


def test_a_kink_short_of_the_minimum_is_a_stall():
    def kinked(x, _):
        return 100 * abs(x[1] - x[0] ** 2) + abs(1 - x[0]) + 1

    result = sls.minimize(kinked, np.array([-1.2, 1.0]), np.zeros(1))
    assert result.status == "stalled" and result.value > 1 + 1e-5


@pytest.mark.parametrize("name", ["Lanczos3", "Nelson"])
def test_certified_regressions(name, shared_data, x64):
    *_, (result, digits) = nist.fit(shared_data / "nist", name)
    assert result.success and digits >= 4
