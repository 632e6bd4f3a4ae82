"""The transformation against an independent NumPy version of the table."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sls_jax as sls


def table(x, alpha, delta2, loss, grad, theta, gamma, max_alpha):
    predicted = alpha * grad @ grad
    if loss(x - alpha * grad) > loss(x) - theta * predicted:
        return "rejected", x, alpha / gamma, delta2 / gamma
    moved = (x - alpha * grad, min(max_alpha, gamma * alpha))
    if predicted >= delta2:
        return "reliable", *moved, gamma * delta2
    return "unreliable", *moved, delta2 / gamma


def quadratic(x, target):
    return ((x - target) ** 2 * np.array([0.3, 1.0, 2.7], np.float32)).sum() / 2


def stepper(opt):
    def step(x, state, target):
        value, grad = jax.value_and_grad(quadratic)(x, target)
        updates, state = opt.update(
            grad, state, x, value=value, grad=grad, value_fn=quadratic, target=target, other=1
        )
        return optax.apply_updates(x, updates), state

    return step


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("theta", "gamma", "max_alpha"), [(0.5, 2.0, np.inf), (0.3, 1.5, 0.8)])
def test_follows_the_table(request, compiled, dtype, theta, gamma, max_alpha):
    if dtype == np.float64:
        request.getfixturevalue("x64")
    search = sls.scale_by_stochastic_linesearch(0.1, max_alpha, 0.7, theta, gamma)
    opt = optax.chain(optax.sgd(1.0), search)
    step = jax.jit(stepper(opt)) if compiled else stepper(opt)
    expected, alpha, delta2, still, seen = np.full(3, 2.0), 0.1, 0.49, 0, set()
    x = jnp.asarray(expected, dtype)
    state = opt.init(x)
    for target in np.random.default_rng(0).normal(size=(60, 3)).astype(dtype):
        grad = (expected - target) * np.array([0.3, 1.0, 2.7], np.float32)
        outcome, expected, alpha, delta2 = table(
            expected,
            alpha,
            delta2,
            lambda x, t=target: quadratic(x, t),
            grad,
            theta,
            gamma,
            max_alpha,
        )
        still = still + 1 if outcome == "rejected" else 0
        seen.add(outcome)
        with jax.numpy_rank_promotion("raise"):
            x, state = step(x, state, target)
        found = sls.linesearch_state(state)
        tolerance = 200 * np.finfo(dtype).eps
        np.testing.assert_allclose(x, expected, atol=tolerance)
        np.testing.assert_allclose([found.alpha, found.delta**2], [alpha, delta2], rtol=tolerance)
        assert (found.accepted, found.reliable) == (outcome != "rejected", outcome == "reliable")
        assert found.steps_without_move == still
        assert found.alpha.dtype == found.delta.dtype == x.dtype == dtype
    assert seen == {"reliable", "unreliable", "rejected"}


def test_traces_once():
    opt, traces = sls.stochastic_linesearch(), []

    @jax.jit
    def step(*arguments):
        traces.append(None)
        return stepper(opt)(*arguments)

    x = jnp.ones(3, jnp.float32)
    state = opt.init(x)
    for target in np.random.default_rng(0).normal(size=(30, 3)):
        x, state = step(x, state, target)
    assert len(traces) == 1


def test_delta_starts_from_the_first_predicted_decrease():
    opt = sls.stochastic_linesearch(init_alpha=0.25)
    x = jnp.array([0.0, 3.0, 0.0])
    _, state = stepper(opt)(x, opt.init(x), 0.0)
    assert sls.linesearch_state(state).delta_squared == 2 * 0.25 * 9


@pytest.mark.parametrize(
    "option",
    [{"theta": 1}, {"gamma": 1}, {"init_alpha": 0}, {"max_alpha": -1}, {"init_delta": np.nan}],
)
def test_constants_out_of_range_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        sls.scale_by_stochastic_linesearch(**option)


def test_state_lookup_needs_exactly_one_search():
    with pytest.raises(ValueError, match="found 0"):
        sls.linesearch_state(optax.adam(1.0).init(jnp.ones(1)))
