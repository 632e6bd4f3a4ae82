"""What optax asks of its own optimizers, and JAX's transformations of a step."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from loops import START, bare, quadratic, run, wired

import sls_jax as sls

both = pytest.mark.parametrize("make", [bare, sls.stochastic_linesearch])


def fixed(x, _):
    return quadratic(x)


@both
@pytest.mark.parametrize("dtype", [np.float32, np.complex64])
def test_parabola_and_rosenbrock(make, dtype):
    unit = dtype(1 + 1j) if dtype == np.complex64 else dtype(1)
    target = np.array([1, -1, 1], dtype) * unit
    x, _ = run(make(), lambda x, _: jnp.sum(abs(x - target) ** 2), np.array([-1, 10, 1], dtype), 20)
    np.testing.assert_allclose(x, target, atol=1e-4)

    def rosenbrock(x, _):
        return optax.tree.norm([unit - x[0], 10 * (x[1] - x[0] ** 2)], squared=True)

    x, _ = run(make(), rosenbrock, np.zeros(2, dtype), 30_000)
    np.testing.assert_allclose(x, [unit, unit**2], atol=3e-2)


@both
def test_tree_map_params_touches_only_copies_of_the_parameters(make):
    opt = make(optax.adam(1.0))
    state = opt.init({"x": START})
    mapped = optax.tree_map_params(opt, lambda leaf: leaf + 1, state)
    np.testing.assert_array_equal(optax.tree.get(mapped, "mu")["x"], 1)
    chex.assert_trees_all_equal(sls.linesearch_state(mapped), sls.linesearch_state(state))


@pytest.mark.parametrize(
    ("factory", "dtype"),
    [(sls.scale_by_stochastic_linesearch, np.float32), (sls.stochastic_linesearch, np.complex64)],
)
def test_inject_hyperparams_changes_nothing(factory, dtype):
    def result(make):
        opt = make(init_alpha=0.25, theta=0.25, init_delta=2.0, weight_decay=0.0)
        if factory is sls.scale_by_stochastic_linesearch:
            opt = optax.chain(optax.sgd(1.0), opt)
        x, state = run(opt, lambda x, _: quadratic(abs(x - 3)), START.astype(dtype), 10)
        return x, sls.linesearch_state(state)

    chex.assert_trees_all_close(
        result(optax.inject_hyperparams(factory)), result(factory), rtol=1e-5
    )


@both
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16, jnp.float32, jnp.float64])
def test_types_are_unchanged_and_strong_under_x64(x64, make, dtype):
    opt, params = make(optax.adam(1.0, eps=1e-3)), jnp.zeros(10, dtype)
    state = opt.init(params)
    keywords = {"value": quadratic(params), "grad": params, "value_fn": quadratic}
    after = jax.eval_shape(functools.partial(opt.update, **keywords), params, state, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(after, (params, state))
    searches = sls.linesearch_state(after), sls.linesearch_state(state)
    assert not any(leaf.weak_type for leaf in jax.tree.leaves(searches))


@both
def test_multi_steps_on_one_batch_equals_single_steps(make):
    x, _ = run(optax.MultiSteps(make(), 4), fixed, START, 40)
    np.testing.assert_allclose(x, run(make(), fixed, START, 10)[0], rtol=1e-5)


@both
def test_one_trace_with_donated_buffers_equals_scan(make):
    opt, traces = make(), []

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(x, state):
        traces.append(None)
        return wired(opt, quadratic, x, state)

    first = x = jnp.zeros(10)
    first_state = state = opt.init(x)
    for _ in range(10):
        x, state = step(x, state)
    assert len(traces) == 1
    assert first.is_deleted() and sls.linesearch_state(first_state).alpha.is_deleted()
    chex.assert_trees_all_close((x, state), run(opt, fixed, START, 10), rtol=1e-5)


@both
def test_eager_steps_do_not_compile_again(make, caplog):
    opt = make()

    def descend():
        x, state = jnp.asarray(START), opt.init(START)
        for _ in range(15):  # the offset brings in the test by slope
            x, state = wired(opt, lambda x: quadratic(x) + 1e7, x, state)

    descend()
    with jax.log_compiles():
        descend()
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(1.0)
        assert "Compiling" in caplog.text


@both
def test_256_runs_under_vmap_equal_single_runs(make):
    rng = np.random.default_rng(0)
    targets = rng.normal(size=(256, 10)).astype(np.float32)
    alphas = (10 ** rng.uniform(-3, 3, 256)).astype(np.float32)
    targets[7] = np.nan

    @jax.jit
    def solve(alpha, target):
        return run(make(init_alpha=alpha), lambda x, _: quadratic(x, target), START, 20)

    singles = jax.device_get([solve(*run) for run in zip(alphas, targets, strict=True)])
    x, state = jax.tree.map(lambda *leaves: np.stack(leaves), *singles)
    batched_x, batched_state = jax.vmap(solve)(alphas, targets)
    np.testing.assert_allclose(batched_x, x, atol=1e-5)
    chex.assert_trees_all_close(batched_state, state, rtol=1e-5)
    assert "Run 7 of 256 (1 stalled)" in sls.diagnose(batched_state).summary
