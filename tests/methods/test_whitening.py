"""`PaquetteScheinberg(whiten=True)`: the theorem's method, stage by stage, and its savings."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fits import classification, logistic_gap, regression_stream, squared_error

import sls_jax as sls
from sls_jax.methods._frames import STAGES

NAME, N = "paquette-scheinberg-whitened", 8192
X, Y = classification(N, 4)
START, PLAIN = np.zeros(4, np.float32), np.ones(4, np.float32)


def loss(w, example, units, l2):
    score = example[0] @ w
    return jax.nn.softplus(score) - example[1] * score + l2 / 2 * jnp.sum((units * w) ** 2)


def problem(units=PLAIN, x=X, y=Y, l2=1e-3):
    return loss, START, (np.float32(x * units), y), (np.float32(units), np.float32(l2))


def run(method=NAME, max_passes=300, callback=None, **changes):
    return sls.minimize(*problem(**changes), method, max_passes=max_passes, callback=callback)


def test_it_converges_in_any_units():
    plain, units = run(), np.array([1e8, 1, 1e-3, 1e-8])
    scaled = run(units=units)
    assert plain.success and scaled.success and scaled.passes <= 1.5 * plain.passes < 75
    assert logistic_gap(plain.params, X, Y) < 1e-4
    assert logistic_gap(units * scaled.params, X, Y) < 1e-4


def test_its_coordinates_precondition_the_krylov_model_of_many_parameters():
    (x, y), units = classification(N, 40), np.geomspace(1e-3, 1e3, 40, dtype=np.float32)
    result = sls.minimize(loss, np.zeros(40), (x * units, y), (units, 1e-3), NAME)
    assert result.success and logistic_gap(units * result.params, x, y) < 1e-4
    assert result.passes - result.history.passes[-1] < 40


def test_alpha_and_delta_follow_the_table_across_stages():
    history = run().history
    outcome = history.outcome[1:]
    grown = np.minimum(2 * history.alpha[:-1], 16)
    expected = np.where(outcome == "rejected", history.alpha[:-1] / 2, grown)
    np.testing.assert_array_equal(history.alpha[1:], expected)
    factors = (history.delta[1:] / history.delta[:-1]) ** 2
    np.testing.assert_allclose(factors, np.where(outcome == "reliable", 2, 0.5), rtol=1e-5)
    assert history.gradient_size.min() < N / 8 and history.function_size.min() < N / 8


def test_the_last_stage_is_gradient_descent_in_fixed_coordinates():
    log = []
    # Classes that a plane separates have no optimum, so the run outlasts its renewals.
    y = np.float32(X[:, 0] > 0)
    run(max_passes=300, y=y, l2=0, callback=lambda state: log.append(state._progress.iterate))
    last = [now for now in log if now.memory.frame.stage == len(STAGES)]
    assert len(last) > 10 and last[-1] is log[-1]
    inverse = jax.jit(lambda frame: jax.vmap(frame.solve)(jnp.eye(4)))
    matrix = np.float64(inverse(last[0].memory.frame))
    np.testing.assert_array_equal(inverse(last[-1].memory.frame), matrix)
    np.testing.assert_allclose(matrix, matrix.T, atol=1e-4 * abs(matrix).max())
    assert np.linalg.eigvalsh(matrix).min() > 0
    for now in (now for now in last if now.search.accepted):
        trial = jax.device_get(now.memory.own)
        expected = trial.x - trial.alpha * matrix @ trial.gradient
        np.testing.assert_allclose(now.x, expected, atol=1e-5 * abs(expected).max())


def test_with_the_theorems_constants_a_trial_costs_one_pass():
    c = sls.theory.Constants.sufficient(1.0, max_alpha=4.0)
    method = sls.methods.PaquetteScheinberg(
        c.p_g, c.p_f, c.kappa_g, c.eps_f, max_alpha=c.max_alpha, whiten=True
    )
    assert sls.theory.Constants.of(method, 1.0).failures() == []
    result = run(method)
    assert result.success and logistic_gap(result.params, X, Y) < 1e-4
    # A check of convergence that fails would come between two trials.
    assert np.mean(np.diff(result.history.samples) == N) > 0.8
    assert np.diff(result.history.samples).min() == N


@pytest.mark.parametrize("budget", [0.5, 1.01, 2.5, 7])
def test_the_budget_holds(budget):
    result = run(max_passes=budget)
    assert result.status == "budget" and budget - 2 < result.passes <= budget


def test_a_resumed_run_is_the_same_run(tmp_path):
    sls.minimize(*problem(), NAME, checkpoint=tmp_path, callback=lambda state: state.passes > 4)
    resumed = sls.minimize(*problem(), NAME, checkpoint=tmp_path)
    np.testing.assert_array_equal(resumed.params, run().params)


def test_the_corrected_estimates_are_as_accurate_as_assumed():
    reports = [sls.theory.audit(*problem(), NAME, key=key) for key in range(3)]
    for name in ("gradient_error", "value_error"):
        errors = np.concatenate([getattr(report, name) for report in reports])
        sampled = errors[~np.isnan(errors)]
        assert len(sampled) > 10 and np.mean(sampled <= 1) >= 0.9 and sampled.max() > 0.01
    assert np.nanmean(np.concatenate([report.squared_error for report in reports])) < 1


def test_the_curvature_of_one_extreme_example_is_not_believed():
    x = X.copy()
    row = np.argmax(X[:, 0])  # so that the other examples push it further into its own class
    x[row, 0] = 1e8
    best = run().value
    result = run(max_passes=1000, x=x)
    assert result.success and result.value < 1.001 * best


def test_a_step_that_samples_wrongly_accept_is_taken_back():
    x, y = X.copy(), Y.copy()
    row = np.argmax(X[:, 0])
    x[row], y[row] = 1e4 * X[row], 1 - Y[row]  # far on the wrong side, and in few samples
    for budget in (3, 6, 30):
        result = run(max_passes=budget, x=x, y=y)
        scores = np.float64(x) @ np.float64(result.params)
        assert np.mean(np.logaddexp(0, scores) - y * scores) <= np.log(2) + 1e-6


def test_a_stream_is_whitened_too():
    def sample(key, n):
        x, y = regression_stream(key, n)
        return x * jnp.array([1e3, 1, 1e-3]), y

    result = sls.minimize(squared_error, np.zeros(3), sample, method=NAME, max_samples=3e6)
    np.testing.assert_allclose(np.array([1e3, 1, 1e-3]) * result.params, [1, 2, 3], atol=0.5)


def test_compare_labels_it_by_its_name():
    chosen = [sls.methods.PaquetteScheinberg(whiten=True)]
    assert list(sls.compare(*problem(), chosen, max_passes=3)) == [NAME]
