"""What `adam_linesearch` and `eval_params` promise, on a small network with noisy targets."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from loops import problems, run, wired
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
    defaults = {"init_alpha": 1e-4, "b1": 0.9, "weight_decay": 0.0, "rate_scale": EVERYWHERE}
    options = defaults | {"total_steps": STEPS if knows_length else None} | options
    return jax.device_get(compiled(knows_length, options, params, scales, offsets, rows))


def at(history, step=-1):
    return jax.tree.map(lambda leaf: leaf[step], history)


def final_error(*arguments, **options):
    return error(*at(varied(*arguments, **options)))


@either
def test_is_near_tuned_adam_whatever_the_scale_the_first_alpha_and_nan_batches(knows_length):
    spoiled = np.where(np.arange(STEPS) % 100 == 0, np.nan, ONES)
    cases = [{"scales": scales} for scales in (ONES, 1e13 * ONES, 1e-12 * ONES, spoiled)]
    cases += [{"init_alpha": 1e-7}, {"init_alpha": 1e2}]
    errors = [final_error(knows_length, **case) for case in cases]
    np.testing.assert_allclose(errors[1:3], errors[0], rtol=0.01)
    np.testing.assert_allclose(errors, errors[0], rtol=0.2)
    held_out = np.add(errors, 0.1)  # with the targets' noise
    np.testing.assert_allclose(held_out, held_out[0], rtol=0.03)
    assert max(held_out) < 1.05 * (tuned_adam() + 0.1)


@either
@pytest.mark.parametrize("rise", [3.0, -3.0])
def test_the_rates_do_not_depend_on_the_level_of_the_loss(knows_length, rise):
    ramp = np.linspace(0, rise, STEPS, dtype=np.float32)
    plain, shifted = (varied(knows_length, offsets=shift)[1] for shift in (0 * ramp, ramp))
    np.testing.assert_allclose(shifted.pace.rates.sum(0), plain.pace.rates.sum(0), rtol=0.05)


@pytest.mark.parametrize("b1", [0.9, 0.5, 0.0])
def test_the_step_is_nesterovs(b1):
    params, state = varied(True, b1=b1)
    trace = state.momentum[0].trace["out"]
    ascent = trace[1:] - b1 * trace[:-1]
    assert 0.5 < np.sqrt(np.mean(ascent**2)) < 1.1
    expected = (b1 - 1) * state.pace.rates[1:, 2:] * (ascent + b1 * trace[1:])
    np.testing.assert_allclose(np.diff(params["out"], axis=0), expected, atol=1e-6)


@pytest.mark.parametrize("make", [sls.adam_linesearch, sls.soap_linesearch])
def test_b2_is_the_decay_of_the_second_moment(make):
    opt, x = make(b2=0.5), np.ones(2, np.float32)
    state = run(opt, lambda x, i: jnp.where(i, 3, 1) * x.sum(), x, 2)[1]
    nu = state.preconditioner.nu  # SOAP's has its bias corrected
    assert nu[0] == pytest.approx((0.25 + 0.5 * 9) / (1 if make is sls.adam_linesearch else 0.75))
    with pytest.raises(ValueError, match="give the decay to your own"):
        make(b2=0.95, preconditioner=sls.scale_by_soap())


def test_the_average_beats_the_last_iterate():
    params, state = at(varied(False))
    assert error(params, state) < 0.6 * error(params)


def test_the_average_weighs_step_t_by_about_its_cube():
    params, state = varied(False)
    weights = np.prod(np.arange(STEPS + 1.0)[:, None] + np.arange(1, 4), axis=1)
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


@pytest.mark.parametrize("total_steps", [10, None])
def test_the_state_holds_three_copies_of_the_parameters(total_steps):
    state = jax.eval_shape(sls.adam_linesearch(total_steps).init, np.ones(1000, np.float32))
    assert sum(leaf.size for leaf in jax.tree.leaves(state)) // 1000 == 3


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
        for field in "preconditioner", "momentum", "average", "pace", "progress":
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
    trials = carry[1].linesearch.num_trials
    assert len(calls) - STEPS == 3 * trials and STEPS / 8 < trials < STEPS / 3


def test_the_rate_is_a_multiple_of_alpha_with_warm_up_and_decay():
    _, state = varied(True, total_steps=500)
    factors = state.pace.rates[:, 0] / state.pace.shares[:, 0]
    factors /= state.progress.gain * state.linesearch.alpha
    np.testing.assert_allclose(factors[[24, 49, 274, 499, 599]], [0.5, 1, 0.5, 0, 0], atol=3e-3)
    assert factors[-1] > 0


@either
def test_a_wrong_alpha_is_corrected(knows_length):
    @jax.jit
    def going_on(factor, params, state):
        search = state.linesearch._replace(alpha=factor * state.linesearch.alpha)
        opt, rows = sls.adam_linesearch(STEPS if knows_length else None), ROWS[12:]
        batch_loss = lambda p, i: loss(p, jnp.asarray(X[rows])[i], jnp.asarray(Y[rows])[i])  # noqa: E731
        return run(opt, batch_loss, params, len(rows), state._replace(linesearch=search))

    early = at(varied(knows_length), 11)
    for factor in 1 / 30, 30:
        assert error(*going_on(factor, *early)) < 2.1 * tuned_adam()


def test_the_rate_does_not_run_away_in_a_narrow_valley():
    def rosenbrock(x, _):
        return (1 - x[0]) ** 2 + 100 * (x[1] - x[0] ** 2) ** 2

    def solve(start):
        x, state = run(sls.adam_linesearch(), rosenbrock, start, 5000)
        return rosenbrock(sls.eval_params(state, x), 0)

    starts = np.random.default_rng(0).normal(size=(40, 2)) * np.logspace(-3, 0.5, 40)[:, None]
    assert jax.lax.map(solve, np.float32(starts)).max() < 0.1


def test_one_freak_batch_does_not_steer_the_rate():
    offsets = np.where(np.arange(STEPS) == 399, 1e6, 0).astype(np.float32)
    plain, freak = (varied(False, scales=ONES + x)[1].pace.rates[:, 0] for x in (0, offsets))
    assert 0.2 < freak[-1] / plain[-1] < 5


def test_running_past_total_steps_is_diagnosed_and_the_rate_is_logged():
    spoiled = np.where(np.arange(STEPS) % 100 == 0, np.nan, ONES)
    assert not problems(at(varied(True, scales=spoiled)[1])) + problems(at(varied(False)[1]))
    _, state = varied(True, total_steps=500)
    assert not problems(at(state, 499)) and "100 steps past total_steps" in problems(at(state))
    for total_steps in 2000, None:  # as it advises
        opt = sls.adam_linesearch(total_steps)
        later = sls.make_step(loss, opt)(START, at(state), X[:32], Y[:32])[1]
        assert not problems(later) and sls.metrics(later)["rate"] > 50 * state.pace.rates[-1, 0]
    assert sls.metrics(at(state, 99))["rate"] == np.median(state.pace.rates[99]) > 0


def test_metrics_name_each_rate_and_work_under_jit():
    state = at(varied(True, rate_scale=EVERYWHERE | {"bias": 0.0})[1], 99)
    found = sls.metrics(state, "opt/", each_rate=True)
    assert [found[f"opt/rate/{name}"] for name in sorted(START)] == list(state.pace.rates)
    assert found["opt/rate"] == pytest.approx(state.pace.rates[1:].mean())
    traced = jax.jit(lambda state: sls.metrics(state, "opt/", each_rate=True))(state)
    assert {name: float(value) for name, value in traced.items()} == pytest.approx(found)


def test_a_dead_network_is_diagnosed_with_the_remedy():
    opt, (params, state) = sls.adam_linesearch(), at(varied(False), 99)
    dead = params | {"bias": params["bias"] - 100}
    state = run(opt, lambda p, _: loss(p, X[:32], Y[:32]), dead, 30, state)[1]
    assert "3 of the 3 arrays" in problems(state) and "converged" not in problems(state)
    assert "has died" in problems(state) and "lower rate" in problems(state)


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

    opt = sls.adam_linesearch(1, rate_scale=rate_scale)
    state = jax.jit(lambda: wired(opt, optax.tree.sum, params, opt.init(params))[1])()
    peak = state.progress.gain * state.linesearch.alpha
    np.testing.assert_allclose(state.pace.rates / peak, expected, rtol=1e-6)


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


def test_large_arrays_move_faster_and_frozen_ones_play_no_part():
    def rates(**frozen):
        params = {"small": np.float32([1, -1]), "large": np.float32([7, -7]), "zero": np.zeros(2)}
        opt = sls.adam_linesearch(100)

        def bowl(p, _):
            return sum(jnp.sum((p[name] - 3) ** 2) for name in params)

        return sls.metrics(run(opt, bowl, params | frozen, 3)[1], each_rate=True)

    alone, beside = rates(), rates(base=np.float32(np.arange(1e4)))
    assert beside == pytest.approx(alone | {"rate/base": 0}, rel=1e-4)
    shares = [alone[f"rate/{name}"] / alone["rate/zero"] for name in ("small", "large")]
    assert shares == pytest.approx([0.25**0.5, 1.75**0.5])


@pytest.mark.parametrize("make", [sls.adam_linesearch, sls.soap_linesearch])
@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("total_steps", 1e-3),
        ("total_steps", 0),
        ("trial_every", 0),
        ("b1", 1.0),
        ("b2", -0.1),
        ("weight_decay", -1.0),
        ("rate_scale", {"body": -1.0}),
        ("rate_scale", "small"),
    ],
)
def test_bad_options_are_named(make, option, value):
    with pytest.raises(ValueError, match=option):
        make(**{option: value})
