import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sls_jax as sls
from sls_jax import problems, theory

PROVEN = theory.Constants.sufficient(smoothness=1.0)
LOOSE = dataclasses.replace(theory.Constants.sufficient(1.0, 4.0), p_g=0.7, p_f=0.8)
PROBLEMS = [problems.nonconvex(), problems.convex(), problems.strongly_convex()]


def simulate(constants, **habits):
    return theory.simulate(problems.convex(), theory.Oracle(constants, **habits), 40, runs=2000)


def test_the_bound_takes_numbers_arrays_and_tracers():
    assert theory.renewal_reward_bound(1, 6, 2) == 4
    np.testing.assert_allclose(theory.renewal_reward_bound(np.array([0.6, 0.75]), 6, 2), [10, 5.5])
    assert jax.jit(theory.renewal_reward_bound)(0.75, 6.0, 2.0) == 5.5


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("p", (0.5, 1, 1)), ("p", (1.1, 1, 1)), ("phi0", (0.9, -1, 1)), ("decrease", (0.9, 1, 0))],
)
def test_the_bound_refuses_what_it_does_not_cover(name, arguments):
    with pytest.raises(ValueError, match=f"^{name} must"):
        theory.renewal_reward_bound(*arguments)


def test_a_run_that_is_cut_off_has_no_mean():
    assert set(theory.renewal_reward_times(1.0, 10.0, 1.0)) == {10}
    assert (
        theory.mean_interval(theory.renewal_reward_times(0.6, 10, 1, max_steps=12)).mean == np.inf
    )


def test_intervals_cover_as_often_as_they_say():
    interval = theory.mean_interval(np.random.default_rng(0).normal(size=(200, 4000)), 0.9)
    assert np.mean((interval.low < 0) & (interval.high > 0)) == pytest.approx(0.9, abs=0.02)


@pytest.mark.parametrize(
    ("change", "failed"),
    [
        ({}, []),
        ({"p_g": 0.94}, ["p_g"]),
        ({"p_g": 0.4}, ["p_g·p_f", "p_g"]),
        ({"p_f": 0.9999}, ["1 − p_f"]),
        ({"eps_f": 0.13}, ["eps_f"]),
        ({"nu": 0.9}, ["nu/(1 − nu)"]),
        ({"nu": 0.999}, ["1 − p_f"]),
        ({"max_alpha": math.inf}, ["max_alpha", "eps_f", "1 − p_f"]),
    ],
)
def test_the_check_names_what_fails(change, failed):
    assert [c.name for c in dataclasses.replace(PROVEN, **change).failures()] == failed


@pytest.mark.parametrize("smoothness", [1e-6, 3.0])
def test_the_defaults_break_three_conditions_at_any_scale(smoothness):
    constants = theory.Constants.of(sls.methods.PaquetteScheinberg(), smoothness)
    assert [c.name for c in constants.failures()] == ["eps_f", "p_g", "1 − p_f"]
    assert constants.safe_alpha == pytest.approx(0.25 / smoothness)
    assert theory.Constants.sufficient(smoothness, gamma=1.3, theta=0.1).failures() == []
    with pytest.raises(ValueError, match="no bound.*eps_f"):
        constants.stopping_time_bound(1.0, 0.1, 1.0)


def test_the_formulas():
    constants = dataclasses.replace(LOOSE, kappa_g=0.5, eps_f=0.25, nu=0.75)
    assert constants.potential(4.0, 3.0, 2.0, 2.0) == pytest.approx(3 + (18 + 2) / 4)
    assert constants.convex_potential(3.0, 2.0) == pytest.approx(1 / 1.5 - 1 / 3)
    assert constants.strongly_convex_potential(3.0, 2.0) == pytest.approx(math.log(2))
    assert constants.gradient_size(6.0, 2.0, 0.5) == pytest.approx(6 / (0.3 * 0.25))
    assert constants.function_size(6.0, 2.0, 0.5, 1.0) == pytest.approx(12 / (0.2 / 16))
    assert constants.function_size(6.0, 2.0, 0.5, 0.1) == pytest.approx(6 / (0.25e-4), rel=1e-5)


def accuracy(paths, constants):
    step = paths.alpha * paths.estimate_norm
    gradient = paths.gradient_error <= 1.001 * constants.kappa_g * step
    return gradient, paths.value_error <= 1.001 * constants.eps_f * step**2


def test_an_oracle_is_as_accurate_as_it_says():
    paths = simulate(LOOSE)
    gradient, values = accuracy(paths, LOOSE)
    # An error that is meant to harm can be small enough to count as accurate.
    assert 0.7 <= gradient.mean() < 0.85 and 0.8 <= values.mean() < 0.95
    assert 0.1 < np.mean((paths.value_error / (LOOSE.theta * paths.delta**2)) ** 2) <= 1
    assert accuracy(simulate(LOOSE, honour_delta=False), LOOSE)[1].mean() == pytest.approx(
        0.8, abs=0.01
    )


def test_an_accurate_step_below_safe_alpha_succeeds():
    paths = simulate(LOOSE)
    accurate = np.logical_and(*accuracy(paths, LOOSE))
    safe = paths.alpha <= LOOSE.safe_alpha
    assert np.sum(accurate & safe) > 1000 and paths.accepted[accurate & safe].all()
    assert not paths.accepted[accurate & ~safe].all()


def test_each_step_obeys_the_inequality_that_the_derivation_rests_on():
    paths = theory.Paths(*map(np.float64, simulate(LOOSE)))
    gradient, values = accuracy(paths, LOOSE)
    state = paths.grad_norm, paths.alpha, paths.delta
    allowed = (
        -LOOSE.potential(0, *state) / 2
        + np.where(gradient, 0, 3.5 * LOOSE.potential(0, paths.grad_norm, paths.alpha, 0))
        + np.where(values, 0, LOOSE.potential(2 * paths.value_error, 0, 0, 0))
    )
    phi = LOOSE.potential(paths.gap, *state)
    assert np.all(np.diff(phi) <= (allowed + 1e-6 * phi)[:, :-1])


def test_stopping_times_are_those_of_the_paths():
    below = simulate(LOOSE).gap < 0.02
    times = theory.stopping_times(
        problems.convex(), theory.Oracle(LOOSE), 0.02, runs=2000, max_steps=39
    )
    assert 0.05 < np.isinf(times).mean() < 0.95
    assert np.mean(times == np.where(below.any(1), below.argmax(1), np.inf)) > 0.995


@pytest.mark.parametrize("problem", PROBLEMS)
def test_a_problem_has_the_constants_that_it_states(problem):
    points = np.random.default_rng(0).normal(size=(500, len(problem.start))).astype(np.float32)
    curvatures = np.linalg.eigvalsh(jax.jit(jax.vmap(jax.hessian(problem.value)))(points))
    assert abs(curvatures).max() == pytest.approx(problem.smoothness)
    if problem.strong_convexity is None:
        assert curvatures.min() < -0.1 and problem.value(jnp.array([1e18, 0])) > problem.minimum
    else:
        assert curvatures.min() == pytest.approx(problem.strong_convexity, abs=1e-5)
        assert problem.value(0 * points[0]) == problem.minimum

    each = jax.jit(jax.vmap(jax.value_and_grad(problem.loss), (None, 0)))
    for examples in (problem.data(20_000), problem.sample(jax.random.key(0), 20_000)):
        values, gradients = each(points[0], examples)
        assert np.mean(values) == pytest.approx(float(problem.value(points[0])), abs=3e-3)
        variances = np.var(values), np.var(gradients, 0).sum()
        np.testing.assert_allclose(variances, problem.noise**2, rtol=0.05)


def audit(**options):
    problem, method = problems.strongly_convex(noise=0.3), sls.methods.PaquetteScheinberg(**options)
    return theory.audit(problem.loss, problem.start, problem.data(8192), (), method, max_passes=30)


def test_an_audit_confirms_honest_variances():
    report = audit()
    sampled = report.result.history.gradient_size < 8192
    np.testing.assert_array_equal(~np.isnan(report.gradient_error), sampled)
    assert np.mean(report.gradient_error[sampled] <= 1) >= 0.9
    assert np.nanmax(report.value_error) < 1 and np.isnan(report.value_error[-1])
    problem = problems.strongly_convex()
    change = problem.value(report.result.params) - problem.value(problem.start)
    assert report.true_change.sum() == pytest.approx(float(change), rel=1e-4)
    assert f"of {sampled.sum()} sampled trials" in repr(report)


def test_an_audit_exposes_variances_that_are_understated():
    report = audit(gradient_variance=0.0, value_variance=0.0)
    assert np.mean(report.gradient_error <= 1) < 0.5 and np.mean(report.value_error <= 1) < 0.5
    assert report.squared_error.mean() > 1


def test_an_audit_refuses_what_it_cannot_check():
    problem = problems.convex()
    with pytest.raises(ValueError, match="needs exact values"):
        theory.audit(problem.loss, problem.start, problem.sample)
    with pytest.raises(TypeError, match="PaquetteScheinberg"):
        theory.audit(problem.loss, problem.start, problem.data(9), method="bollapragada")
