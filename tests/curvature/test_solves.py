"""The Hessian's products, and the two solves of Newton's equations, against NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import optimize

from sls_jax._curvature import dense, krylov
from sls_jax._curvature.newton import Slope
from sls_jax._fit import hessian
from sls_jax._fit.box import Box, confined, descended
from sls_jax._fit.lbfgs import Pairs
from sls_jax._fit.quasi_newton import Preconditioning

ROTATION = np.linalg.qr(np.random.default_rng(0).normal(size=(30, 30)))[0]


def solved(solve, curvatures, gradient, free=True):
    matrix, ones = ROTATION * curvatures @ ROTATION.T, np.ones(30)
    at = Slope(ones, gradient, (ones > 0) & free, ones, np.float64(1), 0 * ones, None)
    model = (Preconditioning(lambda vector: free * vector, ones),) * (solve is krylov.solve)
    with np.errstate(all="ignore"):
        return matrix, solve(lambda rows, _: rows @ matrix, at, 500, 1.0, *model)


@pytest.mark.parametrize("solve", [dense.solve, krylov.solve])
@pytest.mark.parametrize("redundant", [0, 3])
def test_the_decrement_is_that_of_the_pseudo_inverse(solve, redundant):
    curvatures = np.geomspace(1e-3, 1, 30) * (np.arange(30) >= redundant)
    gradient = ROTATION @ (1e-3 * np.sqrt(curvatures))
    matrix, found = solved(solve, curvatures, gradient)
    assert found.solved and found.gap == pytest.approx(1e-6 * (30 - redundant) / 2, rel=1e-6)
    np.testing.assert_allclose(matrix @ found.parts.sum(0), -gradient, atol=1e-9)


@pytest.mark.parametrize("solve", [dense.solve, krylov.solve])
def test_negative_curvature_is_found_with_no_gradient(solve):
    matrix, found = solved(solve, np.append(-1e-3, np.geomspace(0.1, 1, 29)), np.zeros(30))
    assert found.flat.sum(0) @ matrix @ found.flat.sum(0) < 0


def test_conjugate_directions_are_mixed_to_show_most_of_a_negative_curvature():
    matrix, found = solved(krylov.solve, np.append(-1e-3, np.geomspace(1e-3, 1, 29)), np.zeros(30))
    direction = found.flat[0] / np.linalg.norm(found.flat[0])
    assert direction @ matrix @ direction < -5e-4


@pytest.mark.parametrize("solve", [dense.solve, krylov.solve])
def test_the_model_predicts_the_slopes_of_entries_that_are_held(solve):
    free = np.arange(30) >= 5
    matrix, found = solved(solve, np.geomspace(1e-2, 1, 30), 1e-3 * free, free)
    assert not found.parts[:, ~free].any() and abs(found.turn[~free]).min() > 1e-6
    np.testing.assert_allclose(found.turn, matrix @ found.parts.sum(0), atol=1e-12)


@np.errstate(all="ignore")
def test_projected_gradients_reach_the_least_point_of_a_box():
    root, aim, ones = np.geomspace(1, 4, 30)[:, None] * ROTATION, ROTATION[0] * 5, np.ones(30)
    matrix = root.T @ root
    found = descended(lambda v: matrix @ v, -matrix @ aim, ones, aim, Box(-ones, ones))
    expected = optimize.lsq_linear(root, root @ aim, (-1, 1), "bvls").x
    assert abs(expected).max() == 1
    np.testing.assert_allclose(found, expected, atol=1e-5)


@np.errstate(invalid="ignore")
def test_a_confined_step_is_the_least_on_the_face_that_it_reaches():
    root, step = np.geomspace(1, 30, 30)[:, None] * ROTATION, ROTATION[0] * 5
    found = confined(step, np.linalg.inv(root).T, Box(np.full(30, -1.0), np.full(30, 1.0)))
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
