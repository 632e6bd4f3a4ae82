import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from loops import START, error, quadratic, regression, run, squared_error

import sls_jax as sls

X, Y, TRUTH = regression(noise=0.1)
W = START[:8]
OPT = sls.stochastic_linesearch(init_alpha=0.1)


def train(step, steps, *batch, opt=OPT, params=W, **keywords):
    opt_state = opt.init(params)
    for _ in range(steps):
        params, opt_state, info = step(params, opt_state, *batch, **keywords)
    return params, opt_state, info


def test_equals_the_hand_wired_step_and_traces_once():
    traces = []

    def loss(w, x, y):
        traces.append(None)
        return squared_error(w, x, y)

    step = sls.make_step(loss, OPT)
    train(step, 1, X, Y)
    traces.clear()
    w, state, info = train(step, 5, X, Y)
    assert not traces and info.aux is None and info.state is None
    expected = run(OPT, lambda w, _: squared_error(w, X, Y), W, 5)
    chex.assert_trees_all_close((w, state), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "opt", [optax.sgd(0.2), optax.chain(optax.sgd(1.0), optax.scale_by_backtracking_linesearch(9))]
)
def test_takes_other_optimizers(opt):
    assert error(train(sls.make_step(squared_error, opt), 50, X, Y, opt=opt)[0], TRUTH) < 0.05


def test_conjugates_complex_gradients():
    step = sls.make_step(lambda z: jnp.sum(abs(z - 2j) ** 2), OPT)
    np.testing.assert_allclose(train(step, 20, params=jnp.ones(2, complex))[0], 2j, atol=1e-4)


def test_the_trial_sees_the_same_key_and_state_even_if_the_loss_mutates_it():
    def loss(w, x, y, key, state):
        state["calls"] += 1
        kept = jax.random.bernoulli(jax.random.fold_in(key, state["calls"]), 0.5, y.shape)
        return squared_error(w, x * kept[:, None], y * kept) + state["calls"], state, kept.sum()

    opt = sls.stochastic_linesearch(init_alpha=1e-4)
    step, w, opt_state, state = sls.make_step(loss, opt), W, opt.init(W), {"calls": 0}
    for i in range(8):
        w, opt_state, info = step(w, opt_state, X, Y, key=jax.random.key(i), state=state)
        state = info.state
    assert sls.linesearch_state(opt_state).streak == 8
    assert state == {"calls": 8} and 0 < info.aux < 64


def test_a_nan_batch_leaves_statistics_but_not_counters():
    def loss(w, x, state):
        return squared_error(w, x, Y), {"mean": x.mean(), "count": state["count"] + 1}

    before = {"mean": 0.5, "count": 0}
    w, _, info = train(sls.make_step(loss, OPT), 1, X * np.nan, state=before)
    assert info.state == {"mean": 0.5, "count": 1}
    np.testing.assert_array_equal(w, W)


def test_micro_batches_equal_the_whole_batch():
    def loss(w, x, y, scale, key, state):
        return scale * squared_error(w, x, y), state + len(y), jax.random.uniform(key)

    keywords = {"scale": 2.0, "key": jax.random.key(0), "state": 0}
    *whole, whole_info = train(sls.make_step(loss, OPT), 5, X, Y, **keywords)
    *parts, info = train(sls.make_step(loss, OPT, micro_batches=4), 5, X, Y, **keywords)
    chex.assert_trees_all_close((parts, info.value), (whole, whole_info.value), rtol=1e-4)
    assert info.state == 64 and len(set(info.aux.tolist())) == 4


def test_auxiliary_output_of_micro_batches_is_in_the_order_of_the_batch():
    step = sls.make_step(lambda w, x, y: (squared_error(w, x, y), y, y[0]), OPT, micro_batches=4)
    rows, firsts = train(step, 1, X, Y)[2].aux
    np.testing.assert_array_equal(rows.ravel(), Y)
    np.testing.assert_array_equal(firsts, Y[::16])


def test_micro_batches_need_less_memory():
    def temporary_bytes(count):
        def loss(w, x):
            return jnp.mean(jnp.tanh(jnp.tanh(x @ w[0]) @ w[1]))

        params = jnp.ones((2, 256)), jnp.ones((256, 256))
        step = jax.jit(sls.make_step(loss, OPT, micro_batches=count))
        compiled = step.lower(params, OPT.init(params), jnp.ones((16384, 2))).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(16) < temporary_bytes(1) / 4


def test_buffers_can_be_donated():
    step = jax.jit(sls.make_step(quadratic, OPT), donate_argnums=(0, 1))
    first = jnp.zeros(10)
    assert error(train(step, 70, params=first)[0]) < 1e-3
    assert first.is_deleted()


def test_bad_input_is_named():
    with pytest.raises(TypeError, match="loss function first"):
        sls.make_step(OPT, quadratic)
    with pytest.raises(ValueError, match="micro_batches must be"):
        sls.make_step(quadratic, OPT, micro_batches=0)
    with pytest.raises(ValueError, match=r"micro_batches=5 must divide.*\(64, 8\)"):
        train(sls.make_step(squared_error, OPT, micro_batches=5), 1, X, Y)
    with pytest.raises(TypeError, match="Take the mean"):
        train(sls.make_step(lambda w: w, OPT), 1)
    with pytest.raises(TypeError, match=r"must return \(value, state\)"):
        train(sls.make_step(lambda w, state: w.sum(), OPT), 1, state={"mean": 0.0})
