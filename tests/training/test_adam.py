"""What `adam_linesearch` and `eval_params` promise, on a small network with noisy targets."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from loops import problems, wired
from networks import ROWS, START, STEPS, X, Y, error, loss, train, tuned_adam

import sls_jax as sls

ONES = np.ones(STEPS, np.float32)
EVERYWHERE = dict.fromkeys(START, 1.0)
MASK = {"hidden": True, "bias": False, "out": False}
either = pytest.mark.parametrize("knows_length", [True, False])


@functools.partial(jax.jit, static_argnums=0)
def compiled(knows_length, options, *arguments):
    return train(sls.adam_linesearch(**options, mask=MASK), *arguments)


def varied(knows_length, params=START, scales=ONES, offsets=0 * ONES, rows=ROWS, **options):
    """The parameters and the state after each step, from one program for all the numbers."""
    defaults = {"init_alpha": 1e-4, "weight_decay": 0.0, "rate_scale": EVERYWHERE}
    options = defaults | {"total_steps": STEPS if knows_length else None} | options
    return jax.device_get(compiled(knows_length, options, params, scales, offsets, rows))


def at(history, step=-1):
    return jax.tree.map(lambda leaf: leaf[step], history)


def final_error(*arguments, **options):
    return error(*at(varied(*arguments, **options)))


@either
def test_is_near_tuned_adam_whatever_the_scale_the_first_alpha_and_nan_batches(knows_length):
    spoiled = np.where(np.arange(STEPS) % 100 == 0, np.nan, ONES)
    cases = [{"scales": scales} for scales in (ONES, 1e12 * ONES, 1e-12 * ONES, spoiled)]
    cases += [{"init_alpha": 1e-7}, {"init_alpha": 1e2}]
    errors = [final_error(knows_length, **case) for case in cases]
    np.testing.assert_allclose(errors[1:3], errors[0], rtol=0.01)
    np.testing.assert_allclose(errors, errors[0], rtol=0.2)
    assert max(errors) < 2.1 * tuned_adam()


@either
@pytest.mark.parametrize("rise", [3.0, -3.0])
def test_the_rates_do_not_depend_on_the_level_of_the_loss(knows_length, rise):
    ramp = np.linspace(0, rise, STEPS, dtype=np.float32)
    plain, shifted = (varied(knows_length, offsets=shift)[1] for shift in (0 * ramp, ramp))
    np.testing.assert_allclose(shifted.pace.rates.sum(0), plain.pace.rates.sum(0), rtol=0.05)


def test_the_step_is_nesterovs():
    params, state = varied(True)
    trace = state.momentum[0].trace["out"]
    ascent = trace[1:] - 0.9 * trace[:-1]
    assert 0.5 < np.sqrt(np.mean(ascent**2)) < 1.1
    expected = -0.1 * state.pace.rates[1:, 2:] * (ascent + 0.9 * trace[1:])
    np.testing.assert_allclose(np.diff(params["out"], axis=0), expected, atol=1e-6)


def test_the_average_beats_the_last_iterate():
    params, state = at(varied(False))
    assert error(params, state) < 0.6 * error(params)


def test_the_average_weighs_step_t_by_about_its_twelfth_power():
    params, state = varied(False)
    weights = np.prod(np.arange(STEPS + 1.0)[:, None] + np.arange(1, 13), axis=1)
    iterates = np.concatenate([START["out"][None], params["out"]])
    expected = np.average(iterates, axis=0, weights=weights)
    np.testing.assert_allclose(sls.eval_params(at(state), at(params))["out"], expected, atol=1e-5)


def test_eval_params_is_params_when_nothing_is_averaged():
    for opt in sls.adam_linesearch(10), optax.adam(1e-3):
        assert sls.eval_params(opt.init(START), START) is START


@pytest.mark.parametrize("runs", [3, 32])  # 32 is also the length of each array's last axis
def test_eval_params_of_stacked_runs_is_that_of_each(runs):
    stacked = at(varied(False), slice(0, 10 * runs, 10))
    found = sls.eval_params(stacked[1], stacked[0])
    chex.assert_trees_all_close(at(found, 2), sls.eval_params(*at(stacked, 2)[::-1]))


def test_eval_params_refuses_another_tree():
    with pytest.raises(ValueError, match="average of other parameters"):
        sls.eval_params(sls.adam_linesearch().init(START), {"params": START})


@pytest.mark.parametrize(("total_steps", "copies"), [(10, 2), (None, 3)])
def test_copies_of_the_parameters_in_the_state(total_steps, copies):
    state = jax.eval_shape(sls.adam_linesearch(total_steps).init, np.ones(1000, np.float32))
    assert sum(leaf.size for leaf in jax.tree.leaves(state)) // 1000 == copies


@pytest.mark.parametrize("make", [sls.adam_linesearch, sls.soap_linesearch])
def test_a_bad_batch_leaves_everything_but_the_counters(make):
    opt = make(weight_decay=0.1)

    @jax.jit
    def update(state, value, entry):
        grad = START | {"bias": jnp.asarray(START["bias"]).at[3].set(entry)}
        return opt.update(grad, state, START, value=value, grad=grad, value_fn=lambda _: 0.0)

    moving, before = update(opt.init(START), 1.0, 1.0)
    assert moving["hidden"].all()
    for value, entry in (np.nan, 1.0), (1.0, np.nan), (1.0, -np.inf):
        updates, after = update(before, value, entry)
        chex.assert_trees_all_equal(updates, optax.tree.zeros_like(START))
        for field in "preconditioner", "momentum", "average", "pace":
            chex.assert_trees_all_equal(getattr(after, field), getattr(before, field))
        assert after.linesearch.alpha == before.linesearch.alpha
        assert after.linesearch.skipped and after.linesearch.num_skipped == 1


def test_most_steps_call_no_value_fn():
    opt, calls = sls.adam_linesearch(), []

    def counted(params, x, y):
        jax.debug.callback(lambda: calls.append(1))
        return loss(params, x, y)

    step, carry = sls.make_step(counted, opt), (START, opt.init(START))
    for rows in ROWS:
        carry = step(*carry, X[rows], Y[rows])[:2]
    jax.effects_barrier()
    assert len(calls) - STEPS == carry[1].linesearch.num_trials
    assert STEPS / 8 < len(calls) - STEPS < STEPS / 3


def test_the_step_warms_up_decays_and_stays_within_its_bounds():
    _, state = varied(True, total_steps=500)
    gains = state.pace.rates / state.linesearch.alpha[:, None]
    assert (
        (gains[0] < 2.01).all()
        and (gains[49] > 2 * gains[0]).all()
        and (gains[49] > 1.49).all()
        and gains.max() < 100.01
    )
    assert (gains[499:] > 0).all() and (gains[499:] < gains[49] / 100).all()


@pytest.mark.parametrize(("size", "gain"), [(1e-5, 1.5), (1e3, 100)])
def test_alpha_bounds_the_rate_whatever_the_sizes(size, gain):
    opt, params = sls.adam_linesearch(1, init_alpha=1e-3), np.float32([size, -size])
    _, state = jax.jit(lambda x: wired(opt, lambda x: jnp.sum(x), x, opt.init(x)))(params)
    assert state.pace.rates[0] == pytest.approx(gain * state.linesearch.alpha)


def test_running_past_total_steps_is_diagnosed_and_the_rate_is_logged():
    spoiled = np.where(np.arange(STEPS) % 100 == 0, np.nan, ONES)
    assert not problems(at(varied(True, scales=spoiled)[1])) + problems(at(varied(False)[1]))
    _, state = varied(True, total_steps=500)
    assert not problems(at(state, 499)) and "100 steps past total_steps" in problems(at(state))
    assert sls.metrics(at(state, 99))["rate"] == np.median(state.pace.rates[99]) > 0


def test_weight_decay_is_decoupled_and_masked():
    plain, decayed = (at(varied(True, total_steps=1, weight_decay=x), 0) for x in (0.0, 0.5))
    chex.assert_trees_all_close(plain[1], decayed[1], atol=1e-7)
    shrinking = 0.5 * plain[1].pace.rates[1] * START["hidden"]
    assert abs(shrinking).max() > 1e-4
    expected = plain[0] | {"hidden": plain[0]["hidden"] - shrinking}
    chex.assert_trees_all_close(decayed[0], expected, atol=1e-6)


def test_rate_scale_as_a_tree_of_numbers():
    factors = {"bias": 2.0, "hidden": 0.0, "out": 0.5}
    (_, plain), (params, scaled) = varied(True), varied(True, rate_scale=factors)
    np.testing.assert_allclose(scaled.pace.rates[0], [2, 0, 0.5] * plain.pace.rates[0], rtol=1e-6)
    np.testing.assert_array_equal(params["hidden"][-1], START["hidden"])


@pytest.mark.parametrize(
    ("rate_scale", "expected"),
    [(3, [3, 3, 3]), (lambda count: count + 2, [2, 2, 2]), ((lambda count: count, 4), [0, 0, 4])],
)
def test_rate_scale_as_a_number_a_schedule_and_for_subtrees(rate_scale, expected):
    params = (np.float32([1, -1]), np.float32([1, -1])), np.float32([1, -1])

    def rates(opt):
        return jax.jit(lambda: wired(opt, optax.tree.sum, params, opt.init(params))[1].pace.rates)()

    found = rates(sls.adam_linesearch(1, rate_scale=rate_scale)) / (100 * 2e-4)  # gain and α
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_rate_scale_of_another_structure_is_named():
    opt = sls.adam_linesearch(rate_scale={"head": 1.0})
    with pytest.raises(ValueError, match="(?s)rate_scale must be.*head.*hidden"):
        sls.make_step(loss, opt)(START, opt.init(START), X, Y)


def test_frozen_parameters_neither_move_nor_decay():
    opt = optax.chain(optax.freeze(MASK), sls.adam_linesearch(weight_decay=0.01))
    params, state = at(jax.device_get(train(opt)))
    np.testing.assert_array_equal(params["hidden"], START["hidden"])
    np.testing.assert_array_equal(sls.eval_params(state, params)["hidden"], START["hidden"])
    assert error(params, state) < error(START) / 10


@pytest.mark.parametrize(
    ("opt", "dtype"),
    [
        (optax.chain(optax.clip_by_global_norm(0.1), sls.adam_linesearch(STEPS)), jnp.float32),
        (sls.adam_linesearch(STEPS, preconditioner=optax.scale_by_factored_rms()), jnp.float32),
        (sls.adam_linesearch(), jnp.bfloat16),
        (sls.adam_linesearch(STEPS), jnp.float16),
        (sls.soap_linesearch(STEPS), jnp.bfloat16),
    ],
    ids=["clipped", "factored", "bfloat16", "float16", "soap in bfloat16"],
)
def test_variants_train(opt, dtype):
    start = optax.tree.cast(START, dtype)
    params, state = at(jax.device_get(train(opt, start)))
    chex.assert_trees_all_equal_dtypes(params, sls.eval_params(state, params), start)
    assert error(params, state) < 1.9 * tuned_adam()


def test_noise_between_value_and_value_fn_does_not_stall_it():
    opt = sls.adam_linesearch(STEPS)

    def step(carry, inputs):
        x, y, noise = inputs
        value_fn = lambda params: (1 + noise) * loss(params, x, y)  # noqa: E731
        return wired(opt, lambda params: loss(params, x, y), *carry, value_fn=value_fn), None

    noise = 0.05 * np.random.default_rng(0).normal(size=STEPS).astype(np.float32)
    params, _ = jax.lax.scan(step, (START, opt.init(START)), (X[ROWS], Y[ROWS], noise))[0]
    assert error(params) < 2.1 * tuned_adam()


@either
def test_full_batch_interpolates(knows_length):
    params, state = at(varied(knows_length, rows=np.tile(np.arange(32), (STEPS, 1))))
    assert loss(sls.eval_params(state, params), X[:32], Y[:32]) < 1e-3


def test_a_trained_network_is_not_thrown_out_of_its_minimum():
    trained, _ = at(varied(True))
    params, state = varied(False, trained, rows=ROWS[::-1])
    assert error(at(params, 300)) < 2.5 * error(trained)
    assert error(*at((params, state))) < error(trained)


def test_a_start_that_is_far_too_small_is_outgrown():
    assert final_error(True, optax.tree.scale(0.01, START)) < 3.5 * tuned_adam()


def first_sizes(*leaves):
    return sls.adam_linesearch().init([np.float32(leaf) for leaf in leaves]).pace.sizes


def test_constant_leaves_take_the_size_of_the_others():
    np.testing.assert_allclose(first_sizes(np.zeros(2), np.ones(2), [0.1, -0.1]), 0.1, rtol=1e-6)


def test_trained_arrays_are_told_from_new_ones_and_move_less():
    rng = np.random.default_rng(0)
    normal, vector = rng.normal(size=(64, 64)), np.array([1.0, -1.0])
    padded = normal * (np.arange(64) > 0)[:, None]
    for new in normal, rng.random((64, 64)), np.linalg.qr(normal)[0], np.eye(64), padded:
        expected = [np.sqrt(np.mean(new**2)), 1]
        np.testing.assert_allclose(first_sizes(new, vector), expected, rtol=1e-5)
    body = normal + 0.4 * np.outer(*rng.normal(size=(2, 64)))
    assert (first_sizes(body, body, vector, normal) < 0).all()
    assert list(first_sizes(body, normal, normal) < 0) == [True, False, False]

    opt = sls.adam_linesearch(1, init_alpha=1e-3)  # α is 2e-3 after the first trial
    step, size = sls.make_step(jnp.sum, opt), np.sqrt(np.mean(body**2))
    cases = (body, 0.04 * size), (body[None, None], 0.16 * size), (body / 100, 6 * 2e-3)
    for start, rate in *cases, (normal, 100 * 2e-3):
        state = step(np.float32(start), opt.init(np.float32(start)))[1]
        assert state.pace.rates[0] == pytest.approx(rate, rel=1e-4)


@pytest.mark.parametrize("make", [sls.adam_linesearch, sls.soap_linesearch])
@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("total_steps", 1e-3),
        ("total_steps", 0),
        ("trial_every", 0),
        ("weight_decay", -1.0),
        ("rate_scale", {"body": -1.0}),
        ("rate_scale", "small"),
    ],
)
def test_bad_options_are_named(make, option, value):
    with pytest.raises(ValueError, match=option):
        make(**{option: value})
