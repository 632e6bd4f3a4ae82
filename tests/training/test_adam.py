"""What `adam_linesearch` and `eval_params` promise, on a small network with noisy targets."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sls_jax as sls

STEPS = 600
NOISE = 0.1  # variance of the targets about the truth

rng = np.random.default_rng(0)
X = rng.normal(size=(4096, 4)).astype(np.float32)
TRUTH = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] / 2
Y = TRUTH + NOISE**0.5 * rng.normal(size=4096).astype(np.float32)
START = {
    "hidden": jnp.asarray(rng.normal(size=(4, 32)) / 2, jnp.float32),
    "bias": jnp.zeros(32),
    "out": jnp.asarray(rng.normal(size=32) / 32**0.5, jnp.float32),
}
ROWS = rng.integers(4096, size=(STEPS, 32))


def loss(params, x, y):
    x, y = x.astype(params["out"].dtype), y.astype(params["out"].dtype)
    return jnp.mean((jax.nn.relu(x @ params["hidden"] + params["bias"]) @ params["out"] - y) ** 2)


def train(opt, params=START, scales=1.0, rows=ROWS):
    step = sls.make_step(lambda params, x, y, scale: scale * loss(params, x, y), opt)

    def body(carry, batch):
        return step(*carry, *batch)[:2], None

    batches = X[rows], Y[rows], jnp.broadcast_to(scales, len(rows))
    return jax.lax.scan(body, (params, opt.init(params)), batches)[0]


def error(params, state):
    """The loss that the noise accounts for, plus the distance from the truth."""
    return NOISE + loss(optax.tree.cast(sls.eval_params(state, params), jnp.float32), X, TRUTH)


@functools.cache
def tuned_adam():
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, STEPS // 20, STEPS)
    run = jax.vmap(lambda rate: error(*train(optax.adam(lambda count: rate * shape(count)))))
    return float(run(jnp.logspace(-3, 0, 7)).min())


@pytest.mark.parametrize("total_steps", [STEPS, None])
def test_matches_tuned_adam_whatever_the_scale_the_first_alpha_and_nan_batches(total_steps):
    run = jax.jit(
        lambda scales, alpha: error(
            *train(sls.adam_linesearch(total_steps, init_alpha=alpha), scales=scales)
        )
    )
    ones = np.ones(STEPS, np.float32)
    plain = run(ones, 1e-4)
    assert plain < 1.05 * tuned_adam()
    spoiled = np.where(np.arange(STEPS) % 100 == 0, np.nan, ones)
    cases = [(1e12 * ones, 1e-4), (1e-12 * ones, 1e-4), (ones, 1e-7), (ones, 1e2), (spoiled, 1e-4)]
    np.testing.assert_allclose([run(*case) for case in cases], plain, rtol=0.03)


def test_the_average_beats_the_last_iterate():
    params, state = train(sls.adam_linesearch())
    assert error(params, state) < 0.98 * error(params, ())


def test_eval_params_is_params_when_nothing_is_averaged():
    for opt in sls.adam_linesearch(10), optax.adam(1e-3):
        assert sls.eval_params(opt.init(START), START) is START


def test_eval_params_refuses_another_tree():
    with pytest.raises(ValueError, match="average of other parameters"):
        sls.eval_params(sls.adam_linesearch().init(START), {"params": START})


@pytest.mark.parametrize(("total_steps", "copies"), [(10, 2), (None, 3)])
def test_copies_of_the_parameters_in_the_state(total_steps, copies):
    state = sls.adam_linesearch(total_steps).init(jnp.ones(1000))
    assert optax.tree.size(state) // 1000 == copies


@pytest.mark.parametrize(("value", "entry"), [(np.nan, 1.0), (1.0, np.nan), (1.0, -np.inf)])
def test_a_bad_batch_leaves_everything_but_the_counters(value, entry):
    opt = sls.adam_linesearch(weight_decay=0.1)
    params, before = train(opt, rows=ROWS[:70])
    grad = START | {"bias": START["bias"].at[3].set(entry)}
    updates, after = opt.update(
        grad, before, params, value=value, grad=grad, value_fn=lambda _: 0.0
    )
    chex.assert_trees_all_equal(updates, optax.tree.zeros_like(params))
    for field in "preconditioner", "momentum", "average":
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
    opt = sls.adam_linesearch(STEPS)
    step, carry, gains = sls.make_step(loss, opt), (START, opt.init(START)), []
    for rows in [*ROWS, *ROWS[:5]]:
        carry = step(*carry, X[rows], Y[rows])[:2]
        gains.append(carry[1].pace.rates / carry[1].linesearch.alpha)
    gains = np.array(gains)
    assert (gains[0] < 0.1).all() and (gains[59] > 1.49).all() and gains.max() < 100.01
    assert (gains[STEPS - 1 :] > 0).all() and (gains[STEPS - 1 :] < 0.2).all()


def test_weight_decay_is_decoupled_and_masked():
    mask = {"hidden": True, "bias": False, "out": False}
    params, state = train(sls.adam_linesearch(), rows=ROWS[:20])
    plain, decayed = (
        sls.make_step(loss, opt)(params, state, X[:32], Y[:32])
        for opt in (sls.adam_linesearch(), sls.adam_linesearch(weight_decay=0.5, mask=mask))
    )
    chex.assert_trees_all_close(plain[1], decayed[1], atol=1e-6)
    shrunk = plain[0]["hidden"] - 0.5 * plain[1].pace.rates[1] * params["hidden"]
    chex.assert_trees_all_close(decayed[0], plain[0] | {"hidden": shrunk}, atol=1e-6)


def test_frozen_parameters_neither_move_nor_decay():
    frozen = optax.freeze({"hidden": True, "bias": False, "out": False})
    params, state = train(optax.chain(frozen, sls.adam_linesearch(weight_decay=0.01)))
    np.testing.assert_array_equal(params["hidden"], START["hidden"])
    np.testing.assert_array_equal(sls.eval_params(state, params)["hidden"], START["hidden"])
    assert error(params, state) < error(START, ()) / 3


@pytest.mark.parametrize(
    "opt",
    [
        optax.chain(optax.clip_by_global_norm(0.1), sls.adam_linesearch(STEPS)),
        sls.adam_linesearch(STEPS, preconditioner=optax.scale_by_factored_rms()),
    ],
    ids=["clipped", "factored"],
)
def test_variants_train(opt):
    assert error(*train(opt)) < 1.15 * tuned_adam()


@pytest.mark.parametrize(("dtype", "total_steps"), [(jnp.bfloat16, None), (jnp.float16, STEPS)])
def test_half_precision(dtype, total_steps):
    start = optax.tree.cast(START, dtype)
    params, state = train(sls.adam_linesearch(total_steps), start)
    chex.assert_trees_all_equal_dtypes(params, sls.eval_params(state, params), start)
    assert error(params, state) < 1.1 * tuned_adam()


@pytest.mark.parametrize("total_steps", [STEPS, None])
def test_full_batch_interpolates(total_steps):
    params, state = train(sls.adam_linesearch(total_steps), rows=np.tile(np.arange(32), (STEPS, 1)))
    assert loss(sls.eval_params(state, params), X[:32], Y[:32]) < 1e-3


def test_a_trained_network_is_not_thrown_out_of_its_minimum():
    trained, _ = train(sls.adam_linesearch(STEPS))
    last_iterate, _ = train(sls.adam_linesearch(), trained, rows=ROWS[::-1][:300])
    assert error(last_iterate, ()) < 1.25 * error(trained, ())


def test_a_start_that_is_far_too_small_is_outgrown():
    start = optax.tree.scale(0.01, START)
    assert error(*train(sls.adam_linesearch(STEPS), start)) < 1.3 * tuned_adam()


def test_constant_leaves_take_the_size_of_the_others():
    params = jnp.zeros(4), jnp.ones(4), jnp.array([0.1, -0.1])
    np.testing.assert_allclose(sls.adam_linesearch().init(params).pace.sizes, 0.1, rtol=1e-6)


@pytest.mark.parametrize(
    ("option", "value"),
    [("total_steps", 1e-3), ("total_steps", 0), ("trial_every", 0), ("weight_decay", -1.0)],
)
def test_bad_options_are_named(option, value):
    with pytest.raises(ValueError, match=option):
        sls.adam_linesearch(**{option: value})
