"""The default method on streams whose mean is known exactly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sls_jax as sls
from benchmarks.expectations import problems


def normal(key, n):
    return jax.random.normal(key, (n, 3))


def distance(x, noise):
    return jnp.sum((x - np.float32([1, -2, 3]) - noise) ** 2)


@pytest.mark.parametrize(
    ("name", "excess"),
    [
        ("schools", 0.02),
        ("newsvendor", 0.02),  # kinks
        ("counts", 0.02),  # overflows at the start
        ("heavy_tails", 0.01),
        ("component", 0.5),  # starts on a saddle, 430 above the minimum
    ],
)
def test_a_small_budget_gets_near(name, excess):
    problem = problems.PROBLEMS[name](None)
    runs = [
        sls.minimize(problem.loss, problem.start, problem.draw, max_samples=20_000, key=key)
        for key in range(3)
    ]
    assert max(run.samples for run in runs) <= 20_000
    assert np.median([problem.excess(run.params) for run in runs]) < excess


@pytest.mark.parametrize("name", ["quantile", "counts"])
def test_the_pools_slope_does_not_excuse_a_step_far_uphill(name):
    problem = problems.PROBLEMS[name](None)
    for key in range(8):
        run = sls.minimize(problem.loss, problem.start, problem.draw, max_samples=5000, key=key)
        assert problem.excess(run.params) < problem.excess(problem.start)


def test_kinks_are_no_obstacle_to_success():
    problem = problems.newsvendor(None)
    result = sls.minimize(problem.loss, problem.start, problem.draw)
    assert result.success and result.samples < 200_000
    assert problem.excess(result.params) < 1e-4 * abs(problem.least)
    sizes = result.history.function_size
    assert sizes[0] == 16 and sizes[-1] > 500


def test_a_constant_does_not_loosen_the_tolerance():
    result = sls.minimize(lambda x, noise: 1e5 + distance(x, noise), np.full(3, 1e3), normal)
    assert result.success and np.sum((result.params - np.array([1, -2, 3])) ** 2) < 0.01


def test_a_start_at_the_optimum_ends():
    result = sls.minimize(distance, np.array([1.0, -2, 3]), normal, tol=1e-2, max_samples=1e6)
    assert result.success
    np.testing.assert_allclose(result.params, [1, -2, 3], atol=0.05)


def test_a_minimum_of_zero_ends():
    def loss(x, noise):
        return distance(x, noise) - 3

    result = sls.minimize(loss, np.zeros(3), normal, tol=1e-2, max_samples=1e6)
    assert result.success
    np.testing.assert_allclose(result.params, [1, -2, 3], atol=0.05)


def test_bounds_and_l1():
    result = sls.minimize(distance, np.zeros(3), normal, bounds=(None, 1.5), l1=2.5, tol=1e-3)
    assert result.success and result.params[0] == 0 and result.params[2] == 1.5
    assert result.params[1] == pytest.approx(-0.75, abs=0.07)


@pytest.mark.parametrize(
    "loss",
    [lambda x, noise: distance(x, 0) + noise[0], lambda x, noise: (noise @ (x - 1)) ** 2],
    ids=["no noise in the gradient", "none at the optimum"],
)
def test_without_noise_the_answer_is_exact(loss):
    result = sls.minimize(loss, np.zeros(3), normal, max_samples=1e6)
    assert result.success and result.params[0] == pytest.approx(1, abs=2e-3)


def test_noise_that_most_windows_miss_is_not_taken_for_none():
    def loss(x, chance):
        return (x - 1) ** 2 + 500 * (chance < 1 / 500) * x**2

    def uniform(key, n):
        return jax.random.uniform(key, (n,))

    for key in range(5):
        result = sls.minimize(loss, 3.0, uniform, tol=1e-2, key=key, max_samples=1e7)
        assert result.success and 2 * (result.params - 0.5) ** 2 < 1e-2 * 1.5


def test_a_slope_that_was_once_far_steeper_is_not_overlooked():
    def loss(x, noise):
        calm = (
            100 + jnp.sum((x[:2] - noise[:2]) ** 2) + jnp.exp(2 * x[2]) * noise[2] ** 2 / 2 - x[2]
        )
        return calm + 1e7 * jax.nn.relu(x[0] - 5) * (x[2] + 20 + noise[2]) ** 2

    for key in range(6):
        result = sls.minimize(loss, np.array([6.0, 3, -10]), normal, key=key, tol=1e-3)
        assert result.success and abs(result.params[2]) < 0.2


def test_a_loss_with_no_minimum_is_no_success():
    result = sls.minimize(lambda x, noise: x @ (1 + noise), np.zeros(3), normal, max_samples=3e5)
    assert not result.success


def test_a_start_that_is_never_finite_is_refused():
    with pytest.raises(ValueError, match="start is not finite"):
        sls.minimize(lambda x, noise: jnp.log(x @ x - 1 - noise[0] ** 2), np.zeros(3), normal)


class Vast(sls.methods.Auto):
    _vast = 2**10


def test_a_vast_set_is_read_as_a_stream_until_the_budget_is_raised(tmp_path):
    rows = np.random.default_rng(0).normal(size=(2**16, 3)).astype(np.float32)
    best = rows.mean(0) + np.array([1, -2, 3])
    options = {"data": rows, "method": Vast(), "checkpoint": tmp_path}
    first = sls.minimize(distance, np.zeros(3), max_passes=1, **options)
    assert first.passes <= 1 and first.history.gradient_size[-1] > len(rows) / 4
    np.testing.assert_allclose(first.params, best, atol=0.02)
    second = sls.minimize(distance, np.zeros(3), **options)
    assert second.success
    np.testing.assert_allclose(second.params, best, atol=1e-3)


def test_a_vast_set_inside_jit():
    rows = np.random.default_rng(0).normal(size=(2**12, 3)).astype(np.float32)
    init, step = sls.solver(distance, method=Vast(), max_passes=2.5)
    state, step = init(np.zeros(3), rows), jax.jit(step)
    while not state.done:
        state = step(state, rows)
    np.testing.assert_allclose(state.params, rows.mean(0) + np.array([1, -2, 3]), atol=0.02)
