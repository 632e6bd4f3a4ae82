"""`check_step` on one batch, and `diagnose` on the state that a faulty loop leaves."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from loops import START, bare, problems, quadratic, regression, run, squared_error, wired

import sls_jax as sls

X, Y, _ = regression(noise=0.1)
W = START[:8] + 0.5
OPT = sls.stochastic_linesearch()


def with_dropout(w, key):
    return squared_error(w, X * jax.random.bernoulli(key, 0.8, X.shape), Y)


def with_batch_norm(w, training):
    x = 3 * X + 1
    return squared_error(w, (x - x.mean(0)) / x.std(0) if training else x, Y)


@pytest.mark.parametrize(
    ("loss", "params"),
    [
        (quadratic, START),
        (quadratic, START + 1),
        (quadratic, START + np.float32(1 + 1e-6)),
        (quadratic, START.astype(jnp.bfloat16)),
        (lambda x: 1e12 * quadratic(x), START),
        (lambda x: 1e-12 * quadratic(x), START),
        (lambda x: quadratic(x) + 1e6, START),
        (lambda x: (jnp.sum(abs(x - 1) + jnp.maximum(x, 0)), "aux"), START),
        (lambda z: jnp.sum(abs(z - 1j) ** 2), START.astype(np.complex64)),
        (lambda p: p[1] * quadratic(p[0]), (START, np.int32(3), None)),
    ],
)
def test_correct_wiring_passes(loss, params):
    assert sls.check_step(OPT, params, value_fn=loss) is None


def test_correct_wiring_passes_with_compiled_values_and_further_keywords():
    key = jax.random.key(0)
    value, grad = jax.jit(jax.value_and_grad(with_dropout))(W, key)
    opt = sls.stochastic_linesearch(optax.adam(1.0))
    assert sls.check_step(opt, W, value=value, grad=grad, value_fn=with_dropout, key=key) is None


def test_a_fresh_dropout_key_is_found():
    value = with_dropout(W, jax.random.key(0))
    with pytest.raises(ValueError, match="but value is.*dropout key"):
        sls.check_step(OPT, W, value=value, value_fn=with_dropout, key=jax.random.key(1))
    keys = map(jax.random.key, range(100))
    with pytest.raises(ValueError, match="same parameters.*fixed key"):
        sls.check_step(OPT, W, value_fn=lambda w: with_dropout(w, next(keys)))


def test_batch_norm_in_evaluation_mode_is_found():
    value = with_batch_norm(W, True)
    with pytest.raises(ValueError, match="BatchNorm in evaluation mode"):
        sls.check_step(OPT, W, value=value, value_fn=with_batch_norm, training=False)


@pytest.mark.parametrize("factor", [-1, 0, 0.5, 64])
def test_a_wrong_gradient_is_found_with_its_leaf(factor):
    def loss(p):
        return quadratic(p["good"]) + quadratic(p["bad"])

    params = {"good": START, "bad": START}
    grad = jax.grad(loss)(params)
    with pytest.raises(ValueError, match=r"not the gradient.*params\['bad'\]"):
        sls.check_step(OPT, params, grad=grad | {"bad": factor * grad["bad"]}, value_fn=loss)


@pytest.mark.parametrize("factor", [-1, 0.5, 2])
def test_a_faulty_custom_vjp_is_found(factor):
    faulty = jax.custom_vjp(lambda x: x)
    faulty.defvjp(lambda x: (x, None), lambda _, cotangent: (factor * cotangent,))
    with pytest.raises(ValueError, match="custom_vjp"):
        sls.check_step(OPT, START, value_fn=lambda x: quadratic(faulty(x)))


def test_a_complex_gradient_that_is_not_conjugated_is_found():
    def loss(z):
        return jnp.sum(abs(z - 1j) ** 2)

    z = START.astype(np.complex64)
    with pytest.raises(ValueError, match="conjugated"):
        sls.check_step(OPT, z, grad=jax.grad(loss)(z), value_fn=loss)


@pytest.mark.parametrize(
    ("opt", "loss", "message"),
    [
        (sls.scale_by_stochastic_linesearch(), quadratic, r"ascent.*optax.sgd\(1.0\)"),
        (optax.apply_if_finite(bare(optax.scale_by_adam()), 1), quadratic, "ascent"),
        (bare(optax.set_to_zero()), quadratic, "direction is zero"),
        (optax.sgd(1.0), quadratic, "no line search"),
        (OPT, lambda x: jnp.sum(jnp.sqrt(x)), "not finite"),
    ],
)
def test_other_faults_are_found(opt, loss, message):
    with pytest.raises(ValueError, match=message):
        sls.check_step(opt, START, value_fn=loss)


def test_healthy_runs_have_no_problems():
    assert not problems(run(OPT, lambda w, i: with_dropout(w, jax.random.key(i)), W, 1000)[1])
    assert not problems(run(bare(), lambda x, _: 1e12 * quadratic(x), START, 45)[1])


@pytest.mark.parametrize("make", [bare, sls.stochastic_linesearch])
@pytest.mark.parametrize(
    ("cause", "loss"),
    [
        ("dropout key", lambda w, i, trial: with_dropout(w, jax.random.key(2 * i + trial))),
        ("BatchNorm", lambda w, i, trial: with_batch_norm(w, not trial)),
    ],
)
def test_a_collapse_is_diagnosed(make, cause, loss):
    opt = make()

    def body(carry, i):
        value_fn = lambda w: loss(w, i, True)  # noqa: E731
        carry = wired(opt, lambda w: loss(w, i, False), *carry, value_fn=value_fn)
        return carry, carry[1]

    # With a mismatched key log α is a random walk, so look as often as a user would log.
    states = jax.device_get(jax.lax.scan(body, (W, opt.init(W)), jnp.arange(5000))[1])
    logged = jax.tree.map(lambda leaf: leaf[::100], states)
    assert cause in problems(logged)


def test_adam_linesearch_is_checked_and_diagnosed():
    opt = sls.adam_linesearch(weight_decay=0.1)
    sls.check_step(opt, W, value_fn=with_dropout, key=jax.random.key(0))
    with pytest.raises(ValueError, match="ascent.*remove what negates it"):
        sls.check_step(optax.chain(optax.sgd(1.0), opt), START, value_fn=quadratic)
    advance = jax.jit(
        lambda scale: run(opt, lambda w, i: scale * with_dropout(w, jax.random.key(i)), W, 500)[1]
    )
    assert not problems(advance(1.0))
    assert "NaN" in problems(advance(np.nan))


def with_signs(w, _=None):
    """Weights of ±1, with a straight-through gradient."""
    signs = w + jax.lax.stop_gradient(jnp.sign(w) - w)
    return jnp.mean((X @ (signs - np.sign(X[0]))) ** 2) + jnp.sum(
        (signs - 0.9 * np.sign(X[0])) ** 2
    )


@pytest.mark.parametrize("make", [bare, sls.stochastic_linesearch])
def test_a_surrogate_gradient_is_named_with_the_optimizers_that_take_it(make):
    with pytest.raises(ValueError, match="straight-through.*adam_linesearch"):
        sls.check_step(make(), W, value_fn=with_signs)
    assert "straight-through" in problems(run(make(), with_signs, W, 500)[1])


@pytest.mark.parametrize("make", [sls.accumulating_linesearch, sls.adam_linesearch])
def test_theta_is_not_advised_where_there_is_none(make):
    opt = make()

    def body(carry, _):
        return wired(opt, quadratic, *carry, value_fn=lambda x: quadratic(x) + 1e3), None

    state = jax.lax.scan(body, (START, opt.init(START)), length=200)[0][1]
    assert "check_step" in str(sls.diagnose(state)) and "theta" not in str(sls.diagnose(state))


@pytest.mark.parametrize("make", [sls.adam_linesearch, sls.soap_linesearch])
def test_those_optimizers_train_with_it_and_call_it_no_fault(make):
    with pytest.warns(UserWarning, match="straight-through"):
        sls.check_step(make(), W, value_fn=with_signs)
    w, state = run(make(500), with_signs, W, 500)
    np.testing.assert_array_equal(np.sign(w), np.sign(X[0]))
    assert not problems(state) and "dropout" not in str(sls.diagnose(state))


def test_skips_are_diagnosed():
    _, state = run(sls.scale_by_stochastic_linesearch(), lambda x, _: quadratic(x), START, 30)
    assert "Nothing has moved for 30 steps" in problems(state)
    _, state = run(OPT, lambda x, i: quadratic(x) * jnp.where(i % 40, jnp.nan, 1), START, 201)
    assert "195 of 201 steps were skipped" in problems(state) and "NaN" in problems(state)


def test_diagnose_needs_a_concrete_line_search():
    with pytest.raises(ValueError, match="no line search"):
        sls.diagnose(optax.adam(1.0).init(START))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(sls.diagnose)(OPT.init(START))
