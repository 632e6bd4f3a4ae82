"""The parts of Newton's method, against NumPy and scipy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

from sls_jax._fit import dense, hessian, krylov
from sls_jax._fit.box import Box, active_set_step, projected_gradients
from sls_jax._fit.conjugate_gradients import conjugate_gradients
from sls_jax._fit.lbfgs import Pairs
from sls_jax._fit.model import Model
from sls_jax._fit.problem import Problem
from sls_jax._fit.quasi_newton import Preconditioning
from sls_jax._objective.constraints import ActiveSet

ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(30, 30)))[0]
ONES, NOISE = np.ones(30), np.float64(1e-16)


def with_eigenvalues(eigenvalues):
    return ROTATION * eigenvalues @ ROTATION.T


def by_matrix(matrix, gradient, free):
    return dense.resolved(lambda rows: rows @ matrix, ONES, free)


def by_krylov(matrix, gradient, free):
    problem = Problem(None, lambda _, rows: rows @ matrix, None, 30)
    active, previous = ActiveSet(None, None, gradient, free), Model.empty(ONES, 2)
    accuracy = krylov.Accuracy(np.float64(1e-4), np.float64(1), NOISE, np.True_)
    with np.errstate(all="ignore"):
        identity = Preconditioning(lambda vector: vector, ONES)
        return krylov.measure(problem, ONES, active, previous, identity, accuracy, 1000)


@pytest.mark.parametrize("measure", [by_matrix, by_krylov])
@pytest.mark.parametrize("redundant", [0, 3])
def test_the_gain_is_that_of_the_pseudo_inverse(measure, redundant):
    eigenvalues = np.geomspace(1e-4, 1, 30) * (np.arange(30) >= redundant)
    matrix, gradient = with_eigenvalues(eigenvalues), ROTATION @ (1e-3 * np.sqrt(eigenvalues))
    model = measure(matrix, gradient, ONES > 0)
    slopes = model.slopes(gradient, NOISE)
    assert model.resolved
    assert model.gain(slopes) == pytest.approx(1e-6 * (30 - redundant) / 2, rel=1e-6)
    np.testing.assert_allclose(matrix @ model.shift(slopes / model.curvatures), gradient, atol=1e-6)


@pytest.mark.parametrize("measure", [by_matrix, by_krylov])
def test_negative_curvature_is_found_with_no_gradient(measure):
    matrix = with_eigenvalues(np.append(-1e-3, np.geomspace(0.1, 1, 29)))
    model = measure(matrix, 0 * ONES, ONES > 0)
    direction = model.scale * model.Q[model.eigenvalues.argmin()]
    assert not model.convex and direction @ matrix @ direction < 0


@pytest.mark.parametrize("measure", [by_matrix, by_krylov])
def test_entries_that_are_held_stay(measure):
    matrix, free = with_eigenvalues(np.geomspace(1e-4, 1, 30)), np.arange(30) >= 5
    model = measure(matrix, 1e-4 * free, free)
    step = model.shift(model.slopes(1e-4 * free, NOISE) / model.curvatures)
    assert not step[:5].any()
    assert step.sum() == pytest.approx(np.linalg.solve(matrix[5:, 5:], ONES[5:] / 1e4).sum(), 1e-2)


def test_float32_resolves_an_eigenvalue_far_below_its_epsilon():
    root = np.float32(np.append(np.ones(29), 1e-5)[:, None] * ROTATION)
    model = dense.resolved(lambda rows: rows @ root.T @ root, np.float32(ONES), ONES > 0)
    least = np.linalg.svd(np.float64(root) * model.scale)[1][-1] ** 2
    assert model.resolved and model.lowest == pytest.approx(least, rel=0.05) and least < 1e-9


def test_conjugate_gradients_solve_in_as_many_steps_as_there_are_eigenvalues():
    scale = np.geomspace(1, 1e3, 30)
    matrix = scale[:, None] * with_eigenvalues(np.resize([1.0, 2, 5], 30)) * scale
    found = conjugate_gradients(lambda p: matrix @ p, ONES, lambda r: r / scale**2, lambda _: 0, 3)
    np.testing.assert_allclose(found.x, np.linalg.solve(matrix, ONES), rtol=1e-8)


def test_conjugate_gradients_stop_at_negative_curvature():
    matrix = with_eigenvalues(np.linspace(-1, 5, 30))
    found = conjugate_gradients(lambda p: matrix @ p, ONES, lambda r: r, lambda _: False, 100)
    assert found.indefinite and found.p @ matrix @ found.p < 0 < ONES @ found.x


@np.errstate(all="ignore")
def test_projected_gradients_reach_the_least_point_of_a_box():
    root, aim, ones = np.geomspace(1, 4, 30)[:, None] * ROTATION, ROTATION[0] * 5, np.ones(30)
    matrix = root.T @ root
    found = projected_gradients(lambda v: matrix @ v, -matrix @ aim, ones, aim, Box(-ones, ones))
    expected = optimize.lsq_linear(root, root @ aim, (-1, 1), "bvls").x
    assert abs(expected).max() == 1
    np.testing.assert_allclose(found, expected, atol=1e-5)


@np.errstate(invalid="ignore")
def test_a_confined_step_is_the_least_on_the_face_that_it_reaches():
    root, step = np.geomspace(1, 30, 30)[:, None] * ROTATION, ROTATION[0] * 5
    found = active_set_step(step, np.linalg.inv(root).T, Box(np.full(30, -1.0), np.full(30, 1.0)))
    held = abs(found) >= 1
    assert held.any() and abs(found).max() == pytest.approx(1)
    ends = np.where(held, found - 1e-12, -np.inf), np.where(held, found + 1e-12, np.inf)
    expected = optimize.lsq_linear(root, root @ step, ends, "bvls").x
    np.testing.assert_allclose(found, expected, atol=1e-8)


@pytest.mark.parametrize("opaque", [False, True])
def test_a_product_needs_only_a_custom_vjp(opaque):
    def slope(x):
        return jax.pure_callback(np.exp, x, x, vmap_method="expand_dims") if opaque else jnp.exp(x)

    exp = jax.custom_vjp(jnp.exp)
    exp.defvjp(lambda x: (jnp.exp(x), x), lambda x, cotangent: (cotangent * slope(x),))
    x, vector = jnp.array([0.5, -1.0]), jnp.array([1.0, 2.0])
    found = hessian.product(lambda x: exp(x).sum(), x)(vector)
    np.testing.assert_allclose(found, np.exp(x) * vector, rtol=1e-3)


def test_the_root_of_the_pairs_update_gives_their_direction():
    pairs, root = Pairs.empty(4, ROTATION[0]), np.triu(ROTATION)
    for step in np.cumsum(ROTATION[:6], 0):
        pairs = pairs.with_pair(step, np.arange(1, 31) * step)
    expected = pairs.direction(ROTATION[9], lambda vector: root.T @ root @ vector)
    np.testing.assert_allclose(-pairs.updated(root).T @ pairs.updated(root) @ ROTATION[9], expected)


@pytest.mark.parametrize("count", [2, 6])
def test_the_corrections_of_the_pairs_invert_their_direction(count):
    pairs = Pairs.empty(4, ROTATION[0])
    for step in np.cumsum(ROTATION[:count], 0):
        pairs = pairs.with_pair(step, np.arange(1, 31) * step)
    added, removed = pairs.corrections(7 * pairs.steps)
    matrix = 7 * np.eye(30) + added.T @ added - removed.T @ removed
    step = pairs.direction(ROTATION[9], lambda vector: vector / 7)
    np.testing.assert_allclose(matrix @ step, -ROTATION[9], atol=1e-12)
