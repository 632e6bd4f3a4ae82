"""The line search inside, around and beside optax's own transformations."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from loops import (
    CURVATURES,
    START,
    bare,
    error,
    problems,
    quadratic,
    regression,
    run,
    squared_error,
    wired,
)

import sls_jax as sls

PAIR = {"a": START, "b": START}
ONLY_A = {"a": True, "b": False}


def fixed(x, _):
    return quadratic(x)


def coupled(p):
    return quadratic(p["a"]) + quadratic(p["b"]) + jnp.sum((p["a"] - p["b"]) ** 2)


def on_mini_batches(w, i):
    x, y, _ = regression()
    rows = jax.random.choice(jax.random.key(i), len(y), (32,), replace=False)
    return squared_error(w, jnp.asarray(x)[rows], jnp.asarray(y)[rows])


def train(opt, loss, params, steps):
    step, state = sls.make_step(loss, opt), opt.init(params)
    for _ in range(steps):
        params, state, _ = step(params, state)
    return params, state


COMPOSED = {
    "named_chain": lambda: optax.named_chain(
        ("direction", optax.sgd(1.0)), ("search", sls.scale_by_stochastic_linesearch())
    ),
    "apply_if_finite": lambda: optax.apply_if_finite(bare(), 3),
    "clip_by_global_norm": lambda: bare(optax.clip_by_global_norm(1.0), optax.sgd(1.0)),
    "clip": lambda: optax.chain(optax.clip(0.5), sls.stochastic_linesearch()),
    "schedule before": lambda: bare(optax.sgd(optax.linear_schedule(0.0, 1.0, 20))),
    "schedule after": lambda: optax.chain(
        bare(), optax.scale_by_schedule(optax.cosine_decay_schedule(1.0, 400))
    ),
    "adam": lambda: bare(optax.adam(1.0)),
    "momentum": lambda: bare(optax.sgd(1.0, momentum=0.9)),
    "lbfgs": lambda: optax.lbfgs(linesearch=sls.scale_by_stochastic_linesearch()),
}


@pytest.mark.parametrize("name", COMPOSED)
def test_converges_when_composed(name):
    x, state = run(COMPOSED[name](), fixed, START, 400)
    assert error(x) < 1e-3
    assert sls.linesearch_state(state).alpha > 1e-9


def test_ascent_directions_from_momentum_leave_alpha_alone():
    opt = bare(optax.sgd(1.0, momentum=0.9), init_alpha=0.01)
    x, state = run(opt, fixed, START, 5)
    _, after = wired(opt, lambda x: 1e-3 * quadratic(x, -5.0), x, state)
    assert sls.linesearch_state(after).skipped
    assert sls.linesearch_state(after).alpha == sls.linesearch_state(state).alpha


def test_a_schedule_can_cap_alpha():
    make = optax.inject_hyperparams(sls.stochastic_linesearch)
    _, state = run(make(max_alpha=optax.linear_schedule(0.02, 0.01, 5)), fixed, START, 10)
    assert sls.linesearch_state(state).alpha == pytest.approx(0.01)


@pytest.mark.parametrize(
    "factory", [sls.stochastic_linesearch, sls.adam_linesearch, sls.accumulating_linesearch]
)
def test_alpha_follows_a_cap_that_warms_up_from_zero(factory):
    opt = optax.inject_hyperparams(factory)(max_alpha=optax.linear_schedule(0.0, 1.0, 5, 2))
    step, x, state = sls.make_step(quadratic, opt), START, opt.init(START)
    for count in range(60):
        x, state, _ = step(x, state)
        assert count > 2 or abs(x).max() < 1e-20
    assert error(x) < 0.7


def test_apply_if_finite_hides_a_nan_batch():
    opt = optax.apply_if_finite(bare(optax.adam(1.0)), 3)
    x, state = run(opt, lambda x, i: quadratic(x) * jnp.where(i == 3, jnp.nan, 1), START, 400)
    assert error(x) < 1e-3 and state.total_notfinite == 1


def test_lbfgs_recovers_from_a_rejected_first_step():
    opt = optax.lbfgs(linesearch=sls.scale_by_stochastic_linesearch(init_alpha=1e3))
    assert not sls.linesearch_state(run(opt, fixed, START, 1)[1]).accepted
    assert error(run(opt, fixed, START, 100)[0]) < 1e-3


@pytest.mark.parametrize(
    "opt",
    [
        sls.stochastic_linesearch(optax.lbfgs(linesearch=None), init_alpha=1e3),
        optax.lbfgs(linesearch=sls.scale_by_stochastic_linesearch(1e3, gradient_fallback=True)),
    ],
)
def test_lbfgs_recovers_on_mini_batches(opt):
    w, _ = run(opt, on_mini_batches, START[:8], 300)
    assert error(w, regression()[2]) < 1e-3


def test_lbfgs_on_mini_batches_without_the_fallback_is_diagnosed():
    opt = optax.lbfgs(linesearch=sls.scale_by_stochastic_linesearch(init_alpha=1e3))
    assert "gradient_fallback=True" in problems(run(opt, on_mini_batches, START[:8], 30)[1])


def test_a_rejection_rewinds_lbfgs_but_not_adam():
    for direction, count in [(optax.lbfgs(linesearch=None), 0), (optax.adam(1.0), 1)]:
        _, state = run(sls.stochastic_linesearch(direction, init_alpha=1e3), fixed, START, 1)
        assert sls.linesearch_state(state).streak == -1
        assert optax.tree.get(state, "count") == count


@pytest.mark.parametrize(
    "opt",
    [
        bare(optax.add_decayed_weights(2.0), optax.sgd(1.0), weight_decay=2.0, accelerate=True),
        sls.stochastic_linesearch(weight_decay=2.0),
    ],
)
def test_weight_decay_reaches_the_ridge_solution(opt):
    assert error(run(opt, fixed, START, 100)[0], CURVATURES / (CURVATURES + 2)) < 1e-5
    sls.check_step(opt, START + 2, value_fn=quadratic)


def test_frozen_arrays_do_not_decay_but_those_that_the_loss_ignores_do():
    opt = optax.chain(optax.freeze([True, False, False]), sls.stochastic_linesearch(weight_decay=2))
    # The gradient of the frozen array is zero at first, as behind a head of zeros.
    start = [START + 1, START, START + 1]
    frozen, free, ignored = run(opt, lambda p, _: quadratic(p[0] * p[1]), start, 100)[0]
    np.testing.assert_array_equal(frozen, 1)
    assert error(free, CURVATURES / (CURVATURES + 2)) < 1e-4 and error(ignored, 0) < 1e-4


@pytest.mark.parametrize("factory", [sls.stochastic_linesearch, sls.adam_linesearch])
def test_weight_decay_follows_a_schedule(factory):
    opt = factory(weight_decay=lambda count: jnp.where(count < 150, 2.0, 0.0))
    advance = jax.jit(lambda x, state: run(opt, fixed, x, 150, state))
    x, state = advance(START, opt.init(START))
    assert error(x) > 0.2 and error(advance(x, state)[0]) < 0.05


def test_decay_that_the_search_is_not_told_of_is_named():
    opt = bare(optax.add_decayed_weights(2.0), optax.sgd(1.0))
    assert "add_decayed_weights" in problems(run(opt, fixed, START + 2, 100)[1])
    with pytest.raises(ValueError, match="weight_decay option"):
        sls.check_step(opt, START + 2, value_fn=quadratic)


def test_multi_steps_trains_but_is_never_silent_about_its_trial():
    opt = optax.MultiSteps(sls.stochastic_linesearch(), 2)
    w, state = run(opt, on_mini_batches, START[:8], 300)
    assert error(w, regression()[2]) < 1e-3
    assert "micro_batches=k" in problems(state)
    with pytest.warns(UserWarning, match="micro_batches=k"):
        train(opt, quadratic, START, 1)
    with pytest.raises(ValueError, match="micro_batches=k"):
        sls.check_step(opt, START, value_fn=quadratic)


@pytest.mark.parametrize(
    "opt",
    [
        bare(optax.freeze({"a": False, "b": True}), optax.sgd(1.0)),
        optax.selective_transform(bare(), freeze_mask={"a": False, "b": True}),
        optax.chain(
            optax.masked(sls.stochastic_linesearch(), ONLY_A), optax.freeze({"a": False, "b": True})
        ),
    ],
)
def test_frozen_parameters_stay_and_the_rest_converge(opt):
    params, _ = train(opt, coupled, PAIR, 60)
    np.testing.assert_array_equal(params["b"], 0)
    assert error(params["a"], CURVATURES / (CURVATURES + 2)) < 1e-3


@pytest.mark.parametrize("other", [optax.sgd(0.05), sls.stochastic_linesearch()])
def test_partition(other):
    opt = optax.partition({True: sls.stochastic_linesearch(), False: other}, ONLY_A)
    params, state = train(opt, coupled, PAIR, 200)
    assert error(params["a"]) < 1e-3 and error(params["b"]) < 1e-3
    assert "α =" in sls.diagnose(state).summary


@pytest.mark.parametrize("masks_keywords", [False, True])
def test_a_partial_tree_is_refused_with_the_remedy(masks_keywords):
    opt = optax.masked(bare(), ONLY_A, mask_compatible_extra_args=masks_keywords)
    keywords = {"all_params": PAIR} if masks_keywords else {}
    with pytest.raises(ValueError, match="all_params=params.*mask_compatible_extra_args"):
        wired(opt, coupled, PAIR, opt.init(PAIR), **keywords)


@pytest.mark.parametrize("make", [bare, sls.stochastic_linesearch])
def test_auxiliary_output_and_keywords(make):
    opt = make(init_alpha=0.01)

    def value_fn(x, target):
        return quadratic(x, target), {"size": x.size}

    def loss(x):
        return quadratic(x, 2.0)

    expected = wired(opt, loss, START, opt.init(START))
    got = wired(opt, loss, START, opt.init(START), value_fn=value_fn, target=2.0, unrelated="x")
    assert sls.linesearch_state(got[1]).accepted
    chex.assert_trees_all_equal(got, expected)

    def open_ended(x, **rest):
        assert rest.keys() == {"target"}
        return quadratic(x, **rest)

    got = wired(opt, loss, START, opt.init(START), value_fn=open_ended, target=2.0)
    chex.assert_trees_all_equal(got, expected)


@pytest.mark.parametrize("make", [bare, sls.stochastic_linesearch])
def test_a_call_without_the_keywords_is_told_what_to_write(make):
    opt = make()
    with pytest.raises(TypeError, match=r"(?s)value, grad, value_fn.*value=value.*make_step"):
        opt.update(START, opt.init(START), START)
    with pytest.raises(TypeError, match="not given params"):
        opt.update(START, opt.init(START), value=1.0, grad=START, value_fn=quadratic)
    with pytest.raises(TypeError, match="real scalar.*float32\\[10\\].*mean"):
        wired(opt, quadratic, START, opt.init(START), value_fn=lambda x: x)
    with pytest.raises(TypeError, match="must be a function"):
        wired(opt, quadratic, START, opt.init(START), value_fn=1.0)


def test_a_negative_weight_decay_is_refused():
    with pytest.raises(ValueError, match="weight_decay must"):
        sls.stochastic_linesearch(weight_decay=-1.0)


def test_state_fields_do_not_clash_with_those_of_optax():
    direction = optax.inject_hyperparams(optax.sgd)(learning_rate=1.0)
    state = sls.stochastic_linesearch(direction).init(START)
    assert optax.tree.get(state, "learning_rate") == 1 and optax.tree.get(state, "count") == 0
    assert optax.tree.get(state, "value") is None and optax.tree.get(state, "grad") is None
    assert optax.tree.get(state, "alpha") == 1


def test_a_rejection_is_told_apart_from_convergence():
    opt = bare()
    x, state = wired(opt, quadratic, START, opt.init(START))
    np.testing.assert_array_equal(x, START)
    assert not sls.linesearch_state(state).accepted
    assert "not convergence" in str(sls.diagnose(state))
