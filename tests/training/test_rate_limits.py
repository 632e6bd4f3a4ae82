"""The floor and the ceiling of the rate, on jobs where trials mislead."""

import functools

import jax
import numpy as np
import optax
import pytest
from loops import problems, run

import sls_jax as sls
from benchmarks.training.contenders import CONTENDERS, FIRST_ALPHA
from benchmarks.training.irregular import IRREGULAR, games

START = np.float32(np.random.default_rng(0).normal(size=400))


@functools.cache
def median(job, name, setting):
    train = IRREGULAR[job](None).trainer(CONTENDERS[name])
    return np.median([train(seed, setting) for seed in range(3)])


@pytest.mark.parametrize(
    ("job", "best_rate", "name", "bound"),
    [
        ("ternary", 0.003, "adam_linesearch", 1.5),
        ("ternary", 0.003, "soap_linesearch", 2),
        ("ternary", 0.003, "adam_linesearch()", 2),  # tuned Adam has a decay
        ("far_posterior", 1.0, "adam_linesearch", 1),
        ("clicks", 0.03, "adam_linesearch", 1.5),
    ],
)
def test_the_rate_does_not_collapse(job, best_rate, name, bound):
    assert median(job, name, FIRST_ALPHA) < bound * median(job, "Adam", best_rate)


def test_a_policy_survives_and_one_that_was_driven_too_hard_is_diagnosed_and_cured():
    @jax.jit
    def play(seed, rate_scale):
        opt = sls.adam_linesearch(960, rate_scale=rate_scale)
        params, state = games.ppo_policy(opt, seed, 960)
        return games.mean_return(params), state

    def seeds(rate_scale):
        return zip(*(play(seed, rate_scale) for seed in range(4)), strict=True)

    returns, states = seeds(10.0)
    dead = [state for state, score in zip(states, returns, strict=True) if score < 15]
    assert dead and all("divide rate_scale" in problems(state) for state in dead)
    returns, states = seeds(1.0)
    assert min(returns) > 200
    # The first six arrays are the policy's. The critic's units may saturate in a good run.
    assert not any(state[1].pace.idle_steps[:6].any() for state in states)


def noise(x, index):
    """Every batch rewards any step, and no batch agrees with another."""
    return x @ jax.random.normal(jax.random.key(index), x.shape)


@pytest.mark.parametrize("total_steps", [900, None])
@pytest.mark.parametrize("rate_scale", [1, 10])
def test_a_random_walk_does_not_lift_the_limits(total_steps, rate_scale):
    opt = sls.adam_linesearch(total_steps, rate_scale=rate_scale)
    state = run(opt, noise, START, 800)[1]
    assert state.linesearch.alpha > 1e3 and state.pace.distance < state.pace.spans[0] / 100
    assert state.pace.rates[0] / rate_scale < 10 * START.std() / 30


@pytest.mark.parametrize("distance", [1e-6, 1.0, 1e4])
def test_from_zeros_it_arrives_at_any_distance(distance):
    def loss(x, _):
        return optax.huber_loss(x / distance, START).mean()

    x = run(sls.adam_linesearch(1000), loss, 0 * START, 1000)[0]
    np.testing.assert_allclose(x / distance, START, atol=0.01)


def test_the_sizes_are_those_of_weights_that_were_loaded_after_init():
    opt = sls.adam_linesearch()
    state = run(opt, noise, START / 8, 2, opt.init(START))[1]
    assert state.pace.sizes == pytest.approx(START.std() / 8)
