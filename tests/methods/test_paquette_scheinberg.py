"""The literal method: its sample sizes, and the accuracy that they buy."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import sls_jax as sls
from sls_jax._core import sample_sizes
from sls_jax.methods import PaquetteScheinberg

DRAWS, START = 300, np.array([1.0, -1.0], np.float32)
NOISE = 3.0


def noisy_bowl(x, noise):
    """f is ‖x‖²/2. At START, V_g = 2·NOISE² and V_f = 2·NOISE²."""
    return x @ x / 2 + NOISE * noise @ x


def gaussian(key, n):
    return jax.random.normal(key, (n, 2))


@functools.partial(jax.jit, static_argnums=0)
def started(method, rows):
    init, data = sls.solver(noisy_bowl, method).init, gaussian if rows is None else rows
    keys = jax.random.split(jax.random.key(0), DRAWS)
    return jax.lax.map(lambda key: init(START, data, key=key), keys)


@functools.partial(jax.jit, static_argnums=0)
def stepped(method, states, rows):
    step, data = sls.solver(noisy_bowl, method).step, gaussian if rows is None else rows
    return jax.lax.map(lambda state: step(state, data), states)


def first_trials(method, rows=None, **start):
    """Options that only shape the `start` need no other compiled step."""
    states = started(dataclasses.replace(method, **start), rows)
    progress = stepped(method, states, rows)._progress
    latest = progress.iterate.memory.own
    gradient, values = np.asarray(latest.gradient), np.asarray(latest.values)
    trial = START - method.init_alpha * gradient
    errors = values - np.column_stack([np.full(DRAWS, START @ START / 2), (trial**2).sum(1) / 2])
    return gradient, errors, np.asarray(progress.sizes)


BASE = PaquetteScheinberg(kappa_g=0.5, eps_f=1.0, init_alpha=0.5, max_alpha=1.0, init_delta=10.0)


@pytest.mark.parametrize(
    ("bounds", "finite"), [({}, True), ({"gradient_variance": 18.0, "value_variance": 18.0}, False)]
)
def test_accuracy_events_are_as_likely_as_promised(bounds, finite):
    half = np.random.default_rng(0).normal(size=(20_000, 2)).astype(np.float32)
    method = dataclasses.replace(BASE, **bounds)
    gradient, errors, sizes = first_trials(method, np.vstack([half, -half]) if finite else None)
    reach = method.init_alpha * np.linalg.norm(gradient, axis=1)
    assert np.mean(np.linalg.norm(gradient - START, axis=1) <= method.kappa_g * reach) >= method.p_g
    assert np.mean(abs(errors).max(1) <= method.eps_f * reach**2) >= method.p_f
    # Chebyshev's sizes at the true gradient are 1,440 and 1,440. Far more would prove nothing.
    assert np.all((np.median(sizes, 0) > 1200) & (np.median(sizes, 0) < 2600))


def test_delta_bounds_the_mean_squared_error_of_the_values():
    lax = dataclasses.replace(BASE, eps_f=100.0)
    bound = (lax.theta * 0.3**2) ** 2
    assert np.mean(first_trials(lax)[1][:, 0] ** 2) > 10 * bound
    # The margin is for estimating a mean square from so few draws.
    assert np.all(np.mean(first_trials(lax, init_delta=0.3)[1] ** 2, 0) <= 1.25 * bound)


def test_sizes_survive_extreme_alpha_and_delta():
    tiny = jnp.float32(1e-30)
    assert sample_sizes.function_size(1.0, tiny, 1.0, tiny, 0.9, 1.0, 0.5) == np.inf
    assert sample_sizes.function_size(1e-36, 1.0, 1.0, 1e-20, 0.9, 1.0, 0.5) == pytest.approx(4e4)
    assert sample_sizes.gradient_size(0.0, tiny, tiny, 0.9, 1.0) == 0


def test_sizes_stop_at_the_whole_set_whatever_the_unit_of_the_loss():
    def loss(x, y, scale):
        return scale * ((x - y) ** 2).sum()

    data = np.random.default_rng(0).normal(2, 1, (1001, 2))
    for scale in (1e-12, 1.0, 1e12):
        result = sls.minimize(loss, START, data, (scale,), "paquette-scheinberg")
        assert result.success and result.passes < 200
        assert result.history.function_size.max() == result.history.gradient_size.max() == 1001
        np.testing.assert_allclose(result.params, data.mean(0), atol=1e-2)


@pytest.mark.parametrize(
    "option",
    [
        {"p_g": 1.0},
        {"p_f": 0.5},
        {"kappa_g": 0},
        {"eps_f": -1},
        {"theta": 2},
        {"value_variance": -1},
    ],
)
def test_constants_out_of_range_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        PaquetteScheinberg(**option)


def test_a_stream_says_when_no_sample_would_do():
    method = dataclasses.replace(BASE, value_variance=1e9)
    with pytest.warns(UserWarning, match="sample"):
        result = sls.minimize(noisy_bowl, START, gaussian, method=method)
    assert result.status == "sample-limit" and result.samples < 1e7
