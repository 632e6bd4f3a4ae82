"""The optimizers for data loaders under JAX's transformations and optax's wrappers."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax import export
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from loops import START, quadratic, regression, run, squared_error, wired

import sls_jax as sls

FACTORIES = {
    "adam": functools.partial(sls.adam_linesearch, weight_decay=1e-6),
    "accumulating": sls.accumulating_linesearch,
}
both = pytest.mark.parametrize("make", FACTORIES.values(), ids=FACTORIES)
X, Y, _ = regression(noise=0.1)


def steps(step, carry, *batch, count=50):
    for _ in range(count):
        # Queued collectives can deadlock when eight devices share a core.
        carry = jax.block_until_ready(step(*carry, *batch))
    return carry


def fit(opt, w, state, x, y):
    return wired(opt, lambda w: squared_error(w, x, y), w, state)


@functools.cache
def on_one_device(make):
    opt, w = make(), jnp.zeros(8)
    w, _ = steps(jax.jit(functools.partial(fit, opt)), (w, opt.init(w)), X, Y)
    assert squared_error(w, X, Y) < 0.9 * np.mean(Y**2)
    return w


@both
def test_complex_parabola_and_rosenbrock_with_injected_hyperparameters(make):
    opt, unit = optax.inject_hyperparams(make)(), 1 + 1j
    target = np.array([unit, unit**2], np.complex64)

    @jax.jit
    def solve(start, curved):
        def loss(x, _):
            rosenbrock = jnp.array([unit - x[0], 10 * (x[1] - x[0] ** 2)])
            return optax.tree.norm(jnp.where(curved, rosenbrock, x - target), squared=True)

        x, state = run(opt, loss, start, 10_000)
        return sls.eval_params(state, x)

    for start, curved in ([-1, 10], False), ([0, 0], True):
        np.testing.assert_allclose(solve(np.array(start, np.complex64), curved), target, atol=3e-2)


@both
def test_one_trace_with_donation_and_unknown_keywords_equals_eager_steps(make):
    opt, traces = make(), []

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(x, state):
        traces.append(None)
        return wired(opt, quadratic, x, state, meant_for_another_link=1)

    x = jnp.zeros(10)
    eager = steps(functools.partial(wired, opt, quadratic), (START, opt.init(START)), count=7)
    chex.assert_trees_all_close(steps(step, (x, opt.init(x)), count=7)[0], eager[0], rtol=1e-4)
    assert len(traces) == 1 and x.is_deleted() and eager[0].all()


@both
@pytest.mark.parametrize(
    ("dtype", "loss_dtype"), [(jnp.bfloat16, jnp.float64), (jnp.float64, jnp.float32)]
)
def test_types_are_unchanged_and_strong_under_x64(x64, make, dtype, loss_dtype):
    def loss(params):
        return sum(map(quadratic, params)).astype(loss_dtype)

    opt, params = make(), (jnp.zeros(10, dtype), jnp.zeros(10, jnp.float32))
    state = opt.init(params)
    update = functools.partial(opt.update, value=loss(params), grad=params, value_fn=loss)
    after = jax.eval_shape(update, params, state, params)
    chex.assert_trees_all_equal_shapes_and_dtypes(after, (params, state))
    assert not any(leaf.weak_type for leaf in jax.tree.leaves((after, state)))


@both
def test_integer_key_and_none_leaves_pass_through(make):
    opt = make()
    params = {"x": START, "index": jnp.arange(3), "key": jax.random.key(0), "nothing": None}
    step = sls.make_step(lambda params: quadratic(params["x"]), opt)
    after, state = steps(lambda *carry: step(*carry)[:2], (params, opt.init(params)), count=200)
    after = sls.eval_params(state, after)
    assert quadratic(after["x"]) < 0.1 * quadratic(START)
    assert (after["index"] == params["index"]).all() and after["key"] == params["key"]


@both
def test_a_partition_trains_and_averages_only_its_part(make):
    opt = optax.partition({"ours": make(), "still": optax.set_to_zero()}, ("ours", "still"))
    step, params = sls.make_step(lambda p: quadratic(p[0]) + quadratic(p[1]), opt), (START, START)
    after, state = steps(lambda *carry: step(*carry)[:2], (params, opt.init(params)), count=200)
    trained, still = sls.eval_params(state, after)
    assert quadratic(trained) < 0.1 * quadratic(START) and not still.any()


@both
def test_tree_map_params_and_tree_get(make):
    opt = make()
    state = opt.init({"x": START, "y": START})
    mapped = optax.tree_map_params(opt, lambda _: "copy", state)
    for before, after in zip(jax.tree.leaves(state), jax.tree.leaves(mapped), strict=True):
        assert isinstance(after, str) == (before.shape == START.shape)
    assert [optax.tree.get(state, name) for name in ("value", "grad", "learning_rate")] == [
        None
    ] * 3
    assert optax.tree.get(state, "count") == 0  # the preconditioner's, and no other


@both
def test_runs_under_vmap_equal_single_runs(make):
    def solve(target, alpha):
        return run(make(init_alpha=alpha), lambda x, _: quadratic(x, target), START, 30)[0]

    targets, alphas = np.random.default_rng(0).normal(size=(256, 10)), np.logspace(-4, 1, 256)
    single = jax.lax.map(lambda pair: solve(*pair), (targets, alphas))
    np.testing.assert_allclose(jax.vmap(solve)(targets, alphas), single, atol=1e-4)


@both
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_parameters_and_data(make, axis_type):
    opt, mesh = make(), jax.make_mesh((8,), ("data",), axis_types=(axis_type,))
    expected, split = on_one_device(make), NamedSharding(mesh, P("data"))
    with jax.set_mesh(mesh):
        w, x, y = jax.device_put((np.zeros(8, np.float32), X, Y), split)

        def loss(w, x, y):
            whole = jax.sharding.reshard(w, P()) if axis_type == AxisType.Explicit else w
            return jnp.mean((jnp.sum(x * whole, axis=1) - y) ** 2)

        step = sls.make_step(loss, opt)
        w, state = steps(lambda *inputs: step(*inputs)[:2], (w, opt.init(w)), x, y)
    np.testing.assert_allclose(w, expected, atol=1e-3)
    assert optax.tree.get(state, "trace").sharding.is_equivalent_to(split, 1)


@both
@pytest.mark.parametrize("mapping", ["pmap", "shard_map"])
def test_replicas_decide_as_one_device_does(make, mapping):
    opt, w = make(axis_name="data"), jnp.zeros(8)

    def step(w, state, x, y):
        loss = functools.partial(squared_error, x=x, y=y)
        grad = jax.lax.pmean(2 * (x @ w - y) @ x / len(y), "data")
        updates, state = opt.update(grad, state, w, value=loss(w), grad=grad, value_fn=loss)
        return w + updates, state

    if mapping == "pmap":
        carry = jax.tree.map(lambda leaf: np.stack([leaf] * 8), (w, opt.init(w)))
        w, _ = steps(jax.pmap(step, "data"), carry, X.reshape(8, 8, 8), Y.reshape(8, 8))
    else:
        mesh = jax.make_mesh((8,), ("data",), axis_types=(AxisType.Auto,))
        specs = P(), P(), P("data"), P("data")
        mapped = jax.jit(jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=P()))
        w, _ = steps(mapped, (w, opt.init(w)), X, Y)
    np.testing.assert_allclose(w, np.broadcast_to(on_one_device(make), w.shape), atol=1e-3)


@both
def test_exports_for_three_platforms_without_calling_the_host(make):
    opt = make()
    leaves, structure = jax.tree.flatten((START, opt.init(START)))
    step = jax.jit(lambda *a: jax.tree.leaves(wired(opt, quadratic, *structure.unflatten(a))))
    exported = export.export(step, platforms=("cpu", "cuda", "tpu"))(*leaves)
    assert "callback" not in exported.mlir_module()
    chex.assert_trees_all_close(exported.call(*leaves), step(*leaves))


@both
def test_any_values_gradients_and_trials_leave_parameters_alpha_and_delta_finite(make):
    opt = make()

    @jax.jit
    def suffer(events):
        def body(carry, event):
            (x, state), grad = carry, event[2:]
            keywords = {"value": event[0], "grad": grad, "value_fn": lambda _: event[1]}
            updates, state = opt.update(grad, state, x, **keywords)
            search = sls.linesearch_state(state)
            points = x + updates, sls.eval_params(state, x + updates)
            return (x + updates, state), (points, jnp.array([search.alpha, search.delta]))

        return jax.lax.scan(body, (jnp.ones(2), opt.init(jnp.ones(2))), events)[1]

    @settings(derandomize=True, deadline=None, max_examples=50, database=None)
    @given(st.lists(st.tuples(*[st.floats(width=32)] * 4), min_size=1, max_size=12))
    def check(events):
        points, scalars = suffer(np.resize(np.array(events, np.float32), (600, 4)))
        assert np.isfinite(points).all() and np.isfinite(scalars).all() and (scalars > 0).all()

    check()


@pytest.mark.parametrize(
    ("opt", "fields"),
    [
        (
            sls.adam_linesearch(10),
            "preconditioner.count preconditioner.nu momentum[0].trace average.mean "
            "average.num_averaged average.planned_steps num_steps gradient_unit pace.rates "
            "pace.sizes pace.shares pace.idle_steps pace.first_gradients pace.spans pace.walks "
            "pace.distance progress.gain progress.mean_progress progress.mean_noise "
            "progress.spread",
        ),
        (
            sls.accumulating_linesearch(),
            "batches_wanted batches_gathered num_steps evidence.is_open evidence.slope "
            "evidence.own_curvature evidence.num_fresh evidence.curvature_sum "
            "evidence.curvature_squares ascent mean_gradient gradient_noise gradient_unit "
            "preconditioner.count preconditioner.nu momentum.trace",
        ),
    ],
    ids=FACTORIES,
)
def test_the_fields_that_checkpoints_hold_change_only_together_with_upgraded(opt, fields):
    leaves = jax.tree.leaves_with_path(opt.init(START)._replace(linesearch=None))
    assert [jax.tree_util.keystr(path)[1:] for path, _ in leaves] == fields.split()
