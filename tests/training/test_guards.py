"""Numerical faults that break other line searches, and the guard against each."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from loops import START, bare, error, problems, quadratic, run, wired

import sls_jax as sls

both = pytest.mark.parametrize("make", [bare, sls.stochastic_linesearch])


def attempt(opt, direction, params, state=None, **keywords):
    updates, state = opt.update(direction, state or opt.init(params), params, **keywords)
    return updates, sls.linesearch_state(state)


@functools.partial(jax.jit, static_argnums=0)
def descend(make, steps, scale, spell, factor, moves, cliff):
    opt = make()

    def step(i, carry):
        def loss(x):
            value = (
                quadratic(x, jnp.where(i < moves, jnp.where(moves < 2**30, 1 / 3, 1.0), 2.0))
                * scale
            )
            value *= jnp.where((spell[0] <= i) & (i < spell[1]), factor, 1)
            return jnp.where((jnp.max(abs(x)) > 3) & (cliff != 0), cliff, value)

        return wired(opt, loss, *carry)

    return jax.lax.fori_loop(0, steps, step, (START, opt.init(START)))


def suffer(make, steps, scale=1.0, spell=(0, 0), factor=1.0, moves=2**30, cliff=0.0):
    """A quadratic that is multiplied by `factor` for a `spell` of steps, and is `cliff` far out."""
    return descend(make, steps, scale, spell, factor, moves, cliff)


@both
@pytest.mark.parametrize("bad", [1, 10_000])
def test_nan_batches_cost_nothing_but_their_steps(make, bad):
    x, state = suffer(make, bad + 70, spell=(5, 5 + bad), factor=np.nan)
    np.testing.assert_array_equal(x, suffer(make, 70)[0])
    assert error(x) < 1e-3
    assert sls.linesearch_state(state).num_skipped >= bad


@both
@pytest.mark.parametrize("cliff", [-np.inf, np.inf, np.nan])
def test_a_trial_value_that_is_not_finite_fails(make, cliff):
    assert error(suffer(make, 80, cliff=cliff)[0]) < 1e-3


@both
def test_zero_gradients_do_not_inflate_alpha(make):
    flat = {"spell": (0, 10_000), "factor": 0.0}
    assert sls.linesearch_state(suffer(make, 10_000, **flat)[1]).alpha == 1
    assert error(suffer(make, 10_070, **flat)[0]) < 1e-3


@both
def test_follows_a_target_that_moves_long_after_convergence(make):
    assert error(suffer(make, 1_000_120, moves=1_000_000)[0], 2.0) < 1e-3


@pytest.mark.parametrize("scale", [1e12, 1e-12])
@pytest.mark.parametrize(("make", "steps"), [(bare, 110), (sls.stochastic_linesearch, 90)])
def test_the_scale_of_the_loss_costs_only_the_search_for_alpha(make, steps, scale):
    assert error(suffer(make, steps, scale)[0]) < 1e-3


def test_the_slope_decides_when_an_offset_hides_the_decrease():
    @jax.custom_vjp
    def reverse_only(x):
        return x

    reverse_only.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent,))

    def loss(x, _):
        return quadratic(reverse_only(x)) + 1e6

    assert error(run(sls.stochastic_linesearch(), loss, START, 300)[0]) < 1e-6
    assert error(run(bare(), loss, START, 300)[0]) > 1e-3


@pytest.mark.parametrize(
    "opt", [sls.stochastic_linesearch(), sls.adam_linesearch(600), sls.accumulating_linesearch()]
)
def test_a_loss_that_is_rounded_to_half_precision_and_then_cast_up_and_scaled(opt):
    def loss(x, _):
        return 3 * jax.lax.reduce_precision(quadratic(x) + 40, 8, 7)

    assert error(run(opt, loss, START + 0.1, 600)[0]) < 0.05


def test_alpha_stays_finite_on_a_loss_with_no_floor():
    _, state = run(bare(), lambda x, _: 1e-20 * jnp.sum(x), START, 200)
    assert sls.linesearch_state(state).alpha == np.float32(1e30)


def test_acceleration_does_without_a_reverse_mode():
    def value_fn(x):
        return jax.lax.while_loop(lambda v: v < 0, lambda v: -v, quadratic(x))

    opt = sls.stochastic_linesearch(init_alpha=0.01)
    step = jax.jit(lambda x: wired(opt, quadratic, x, opt.init(x), value_fn=value_fn))
    assert sls.linesearch_state(step(START)[1]).accepted


@both
def test_float16_whose_squared_gradient_overflows(make):
    start = START.astype(np.float16)
    assert np.isinf(jnp.sum(jax.grad(lambda x: 100 * quadratic(x))(start) ** 2))
    x, _ = run(make(), lambda x, _: 100 * quadratic(x), start, 150)
    assert x.dtype == jnp.float16
    assert error(x) < 2e-3


@pytest.mark.parametrize(
    ("value", "direction", "grad"),
    [(np.nan, -1, 1), (np.inf, -1, 1), (1, 0, 1), (1, 1, 1), (1, -1, np.inf), (1, np.nan, 1)],
)
def test_an_unusable_step_is_skipped_and_counted(value, direction, grad):
    opt, one = sls.scale_by_stochastic_linesearch(init_delta=3.0), jnp.ones(2)
    updates, state = attempt(
        opt, direction * one, one, value=value, grad=grad * one, value_fn=lambda _: -5.0
    )
    np.testing.assert_array_equal(updates, 0)
    assert (state.alpha, state.delta, state.num_skipped, state.num_trials) == (1, 3, 1, 0)
    assert state.skipped and not state.accepted and state.steps_without_move == 1


def test_a_slope_that_underflows_is_not_a_skip():
    opt, tiny = sls.scale_by_stochastic_linesearch(), jnp.full(2, 1e-25)
    _, state = attempt(opt, -tiny, tiny, value=1.0, grad=tiny, value_fn=lambda _: 1.0)
    assert state.accepted


def test_a_bad_batch_stays_out_of_the_moments():
    opt = sls.stochastic_linesearch(optax.adam(1.0))
    step = sls.make_step(lambda x, factor: factor * quadratic(x), opt)
    x, before, _ = step(START, opt.init(START), 1.0)
    for factor in np.nan, 1e25:
        chex.assert_trees_all_equal(step(x, before, factor)[1].direction, before.direction)


@pytest.mark.parametrize(("ulps", "accepted"), [(4, True), (32, False)])
def test_accepts_within_round_off(ulps, accepted):
    opt, grad = sls.scale_by_stochastic_linesearch(), jnp.full(2, 1e-6)
    trial_value = 1 + ulps * np.finfo(np.float32).eps
    _, state = attempt(opt, -grad, grad, value=1.0, grad=grad, value_fn=lambda _: trial_value)
    assert state.accepted == accepted


def test_a_failure_at_the_floor_restarts_alpha():
    opt, one = sls.scale_by_stochastic_linesearch(init_alpha=0.5, gamma=1e20), jnp.ones(2)
    state, alphas = None, []
    for _ in range(3):
        _, state = attempt(opt, -one, one, state, value=1.0, grad=one, value_fn=lambda _: 2.0)
        alphas.append(float(state.alpha))
    np.testing.assert_allclose(alphas, [5e-21, 1e-30, 0.5], rtol=1e-6)
    assert state.delta_squared == np.float32(1e-30)


def test_the_trial_is_the_rounded_point_that_is_applied():
    opt, params, seen = bare(init_alpha=0.013), jnp.ones(3, jnp.bfloat16), []
    grad = jnp.array([0.3, 1.1, 2.7])
    updates, _ = attempt(
        opt, grad, params, value=1.0, grad=grad, value_fn=lambda x: seen.append(x) or 0.0
    )
    chex.assert_trees_all_equal(seen[0], optax.apply_updates(params, updates), strict=True)
    assert np.all(seen[0] < 1)


@pytest.mark.parametrize("direction", [None, optax.rmsprop(1.0), optax.noisy_sgd(1.0, 0.0, key=0)])
def test_integer_and_none_leaves_pass_through(direction):
    opt = sls.stochastic_linesearch(direction)
    params = {"x": START, "count": jnp.int32(7), "absent": None}
    if direction is not None:
        opt = optax.masked(opt, {"x": True, "count": False, "absent": None})
    step, state = sls.make_step(lambda p: p["count"] * quadratic(p["x"]), opt), opt.init(params)
    for _ in range(100):
        params, state, _ = step(params, state)
    assert error(params["x"]) < 1e-2
    assert params["count"] == 7 and params["count"].dtype == jnp.int32 and params["absent"] is None


def test_float0_gradients_become_zero_updates():
    opt, params = sls.stochastic_linesearch(init_alpha=0.01), (START, jnp.int32(2))

    def loss(p):
        return p[1] * quadratic(p[0])

    value, grad = jax.value_and_grad(loss, allow_int=True)(params)
    updates, state = attempt(opt, grad, params, value=value, grad=grad, value_fn=loss)
    assert state.accepted and updates[1] == 0 and updates[1].dtype == jnp.int32


@pytest.mark.parametrize(("accelerate", "growth"), [(False, 2 * 2), (True, 4 * 8)])
def test_gamma_grows_only_after_eight_equal_outcomes(accelerate, growth):
    opt = bare(accelerate=accelerate)
    step, carry, alphas = sls.make_step(jnp.sum, opt), (START, opt.init(START)), []
    for _ in range(10):
        carry = step(*carry)[:2]
        alphas.append(sls.linesearch_state(carry[1]).alpha)
    assert (alphas[7], alphas[9]) == (2**8, 2**8 * growth)


def test_a_jam_at_a_kink_is_diagnosed_and_a_small_theta_cures_it():
    def loss(x, _):
        return jnp.sum(abs(x - jnp.linspace(0.1, 3, 10)) * jnp.linspace(1, 10, 10))

    solve = jax.jit(lambda theta: run(bare(theta=theta), loss, START, 1000))
    (jammed, state), (free, _) = solve(0.5), solve(0.1)
    assert loss(free, 0) < loss(jammed, 0) / 10
    assert "theta=0.1" in problems(state)
    # The advice for an optimizer that has no theta.
    assert loss(run(sls.adam_linesearch(1000), loss, START, 1000)[0], 0) < loss(jammed, 0) / 10
