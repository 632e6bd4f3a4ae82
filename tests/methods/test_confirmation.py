"""The check of a claim of convergence, on quadratics whose remaining decrease is known."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from sls_jax.methods._confirmation import Confirmation, Phase
from sls_jax.methods._frames import Point

ALLOWED, N = 1e-4, 1000


@jax.jit
def confirms(hessian, gradient, spread, gradient_after):
    x, trials = jnp.ones(2), jnp.int32(0)
    check = Confirmation.resting(x).opened(Point(x, x[0], gradient), spread, x > 0)
    check = lax.while_loop(
        lambda check: (check.phase == Phase.SOUNDING) | (check.phase == Phase.SOLVING),
        lambda check: check.multiplied(hessian.dot, check.by_unit, ALLOWED, trials),
        check,
    )
    there = Point(x + check.step, 1 + gradient @ check.step / 2, gradient_after)
    closed = check.closed(there, spread, jnp.int32(N), ALLOWED, x[0], trials)
    return (check.phase == Phase.CLOSING) & (closed.phase == Phase.CONFIRMED)


def ask(hessian, gradient, spread=(1, 1), gradient_after=(0, 0)):
    return bool(confirms(*map(np.float32, (hessian, gradient, spread, gradient_after))))


@pytest.mark.parametrize(
    ("hessian", "weak", "spread"),
    [
        (np.eye(2), [0, 1], [1, 1]),
        (np.diag([1, 1e-16]), [0, 1], [1, 1e-8]),
        ([[1, 1 - 1e-6], [1 - 1e-6, 1]], [1, -1], [1, 1]),
    ],
    ids=["round", "tiny unit", "collinear"],
)
def test_it_measures_what_is_left_along_the_weakest_direction(hessian, weak, spread):
    def gradient(left):
        return np.dot(hessian, weak) * np.sqrt(2 * left / np.dot(weak, np.dot(hessian, weak)))

    assert ask(hessian, gradient(ALLOWED / 20) + [1e-4, 1e-4 * spread[1]], spread)
    assert not ask(hessian, gradient(ALLOWED) + [1e-4, 1e-4 * spread[1]], spread)


def test_a_saddle_a_kink_and_a_plateau_are_not_minima():
    assert not ask(np.diag([1, -1]), [1e-4, 1e-5])
    assert not ask(np.zeros((2, 2)), [1e-4, 1e-4])
    assert not ask(np.diag([1, 0]), [1e-4, 0], spread=[1, 0])
    assert ask(np.eye(2), [1e-4, 0], spread=[1, 0])


def test_a_gradient_that_survives_the_step_must_be_within_its_noise():
    stiff, error = np.diag([1, 1e4]), N**-0.5
    assert ask(stiff, [0, error / 4], gradient_after=[0, error / 4])
    assert not ask(stiff, [0, error], gradient_after=[0, error / 1.5])
