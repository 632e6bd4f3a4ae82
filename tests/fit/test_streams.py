"""The default method on streams whose mean is known exactly."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sls_jax as sls
from benchmarks.expectations import more_programs, problems, programs
from sls_jax._fit.stream import start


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


def solved(make, key, **options):
    program = make()
    options |= program.options
    return program, sls.minimize(program.loss, program.start, program.draw, key=key, **options)


@pytest.mark.parametrize(
    "make", [programs.stock, programs.kelly, programs.fire, programs.lasso, programs.capped_orders]
)
def test_bounds_ruin_and_rare_events_end_within_the_tolerance(make):
    for key in range(3):
        program, result = solved(make, key, tol=3e-2)
        assert result.success
        assert program.value(result.params) - program.least < program.allowed(3e-2)
        assert abs(result.value - program.value(result.params)) < 4 * result.value_error


def test_a_bound_that_only_noise_holds_is_no_success():
    def loss(share, noise):
        gain = share * (3e-4 + 0.01 * noise[0])
        return 2.5 * gain**2 - gain

    for key in range(10):
        assert not sls.minimize(loss, 0.5, normal, bounds=(0, 1), key=key, max_samples=2e5).success


def test_a_start_on_the_best_corner_ends_there():
    result = sls.minimize(lambda x, noise: x @ (1 + noise), np.zeros(3), normal, bounds=(0, 1))
    assert result.success and not result.params.any()


def test_an_event_whose_chance_is_above_the_tolerance_is_seen():
    def loss(w, noise):
        return (w - 1 - 5e3 * (noise[0] > 3.5401)) ** 2  # one draw in 5,000

    for key in range(3):
        result = sls.minimize(loss, 0.0, normal, key=key, max_samples=3e5)
        assert result.status == "budget" and result.samples <= 3e5


def test_noise_that_has_become_rare_on_the_way_is_waited_for():
    """One claim in 9,000 reaches the upper bound, and the others' gradient holds the run there."""
    for key in range(10):
        _, result = solved(more_programs.stop_loss, key, tol=1e-2)
        assert result.success and result.params[0] == pytest.approx(2.5, abs=1)


def test_a_step_of_the_test_that_hits_a_wall_does_not_blind_the_trials():
    problem = problems.far_posterior(None)
    for key in range(100, 110):
        options = {"tol": 1e-2, "max_samples": 10**6, "key": key}
        assert sls.minimize(problem.loss, problem.start, problem.draw, **options).success


@pytest.mark.parametrize(
    "make", [more_programs.sealed_bid, programs.fine, programs.posted_price, programs.late_fee]
)
def test_a_jump_is_named(make):
    for key in range(3):
        with pytest.warns(UserWarning, match="likely cause is a jump"):
            assert solved(make, key, tol=1e-2)[1].status == "discontinuous"


def test_a_run_does_not_drift_along_a_direction_that_no_draw_feels():
    """Logits that all drift by 45 overflow their gradient, which then passes for a jump."""
    for key in 11, 26, 35, 46, 69:
        assert abs(solved(more_programs.routing, key, max_samples=3e4)[1].params.mean()) < 2


def test_a_plateau_on_a_bound_is_no_success():
    """The draws' gradients raise a reserve price until nothing is sold."""
    for key in range(5):
        with pytest.warns(UserWarning, match="jump|plateau"):
            assert not solved(programs.reserve_price, key, tol=1e-2)[1].success


def test_a_plateau_whose_slope_is_lost_in_noise_is_left_for_an_independent_run(monkeypatch):
    """The last scale has shrunk, and its row of the factor does its work."""
    problem = problems.low_rank(None)
    plateau = jax.tree.map(np.copy, problem.start)
    plateau["log_scale"][-1], plateau["factor"][-1] = -3, 100

    def led_there(objective, x, options):
        return start(objective, x, options)._replace(x=objective.layout.flatten(plateau))

    monkeypatch.setattr("sls_jax._fit.stream.start", led_there)
    runs = [
        sls.minimize(problem.loss, problem.start, problem.draw, tol=1e-2, key=key)
        for key in range(3)
    ]
    # By chance, one independent run in thirty ends on the same plateau.
    assert np.median([problem.excess(run.params) for run in runs]) < 1e-2 * problem.least


def test_a_draw_that_is_finite_nowhere_ends_the_run():
    def loss(w, noise):
        return (w - jnp.log(1 + jnp.exp(jnp.where(noise[0] > 3, 1e3, noise[1])))) ** 2

    assert sls.minimize(loss, -2.0, normal, max_samples=1e6).status == "not-finite"


def test_a_stream_with_no_noise_leaves_a_saddle_and_ends_at_the_minimum():
    result = sls.minimize(
        lambda x, _: 1 + (x[0] - 3) ** 2 + (x[1] ** 2 - 1) ** 2, np.zeros(2), normal
    )
    assert result.success
    np.testing.assert_allclose(abs(result.params), [3, 1], atol=1e-3)


def test_a_mean_that_the_dtype_cannot_resolve_is_named():
    with pytest.warns(UserWarning, match="dtype limits params"):
        result = sls.minimize(lambda x, noise: (x - 1e6 - noise[0]) ** 2, 0.0, normal)
    assert result.status == "precision"


def test_the_test_keeps_to_every_budget():
    for budget in range(4_000, 40_000, 1_700):
        result = solved(programs.kelly, 0, tol=1.0, max_samples=budget)[1]
        assert result.samples <= budget


RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    "stream",
    [
        lambda key, n: RNG.normal(size=(n, 3)),
        lambda key, n: normal(key, n) + RNG.normal(size=(n, 3)),
        jax.jit(lambda key, n: normal(jax.random.key(0), n), static_argnums=1),
    ],
    ids=["NumPy", "partly NumPy", "another key"],
)
def test_a_stream_that_ignores_its_key_is_refused(stream):
    with pytest.raises(ValueError, match="its key.*jax.random"):
        sls.minimize(distance, np.zeros(3), stream)


def test_a_callback_that_follows_its_key_is_a_stream():
    def stream(key, n):
        def on_host(seed):
            return np.float32(np.random.default_rng(np.asarray(seed)).normal(size=(n, 3)))

        shape = jax.ShapeDtypeStruct((n, 3), np.float32)
        return jax.pure_callback(on_host, shape, jax.random.key_data(key))

    result = sls.minimize(distance, np.zeros(3), stream, max_samples=4000)
    np.testing.assert_allclose(result.params, [1, -2, 3], atol=0.15)


def test_the_value_has_its_error_and_no_more_digits():
    result = sls.minimize(distance, np.zeros(3), normal, max_samples=2e4)
    assert result.value_error == pytest.approx((6 / 1e4) ** 0.5, rel=0.3)
    assert "Raise max_samples," in result.advice
    for value, error, shown in [
        (3.01234, 0.0245, "3.01 ± 0.02"),
        (-12345.6, 96, "-12300 ± 100"),
        (-0.004, 0.03, "0.00 ± 0.03"),
        (3.0044e-12, 7e-15, "3.004e-12 ± 7e-15"),
    ]:
        assert f"value  {shown}\n" in repr(
            dataclasses.replace(result, value=value, value_error=error)
        )
    assert sls.minimize(distance, np.zeros(3), np.eye(3)).value_error == 0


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
