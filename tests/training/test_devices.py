"""The transformations on eight devices, and lowered for other platforms."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import export
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from loops import START, bare, problems, regression, squared_error, wired

import sls_jax as sls

X, Y, _ = regression(rows=128, noise=1.0)
W = START[:8]
SHARDS = X.reshape(8, -1, 8), Y.reshape(8, -1)
OPTIMIZERS = {
    "bare": bare(),
    "adam": sls.adam_linesearch(),
    "ready-made": sls.stochastic_linesearch(optax.sgd(1.0, momentum=0.5)),
}
each_optimizer = pytest.mark.parametrize("opt", OPTIMIZERS.values(), ids=OPTIMIZERS)


def mesh_of(axis_type):
    return jax.make_mesh((8,), ("data",), axis_types=(axis_type,))


def train(step, w, state, *batch, steps=6):
    for _ in range(steps):
        # Queued collectives can deadlock when eight devices share a core.
        w, state = jax.block_until_ready(step(w, state, *batch)[:2])
    return w, state


@functools.cache
def on_one_device(opt):
    return train(sls.make_step(squared_error, opt), W, opt.init(W), X, Y)


def replicated(tree):
    return jax.tree.map(lambda leaf: np.stack([leaf] * 8), tree)


def assert_same_run(got, expected):
    chex.assert_trees_all_close(*jax.device_get((got, expected)), rtol=1e-3, atol=1e-5)


def assert_replicas_agree(tree):
    for leaf in jax.tree.leaves(tree):
        assert len({np.asarray(shard.data).tobytes() for shard in leaf.addressable_shards}) == 1


@each_optimizer
@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
@pytest.mark.parametrize("sharded", ["data", "parameters"])
def test_on_a_mesh(opt, axis_type, sharded):
    def loss(w, x, y):
        return jnp.mean((jnp.sum(x * w, axis=1) - y) ** 2)

    mesh, expected = mesh_of(axis_type), on_one_device(opt)
    specs = (P(), P("data"), P("data")) if sharded == "data" else (P("data"), P(None, "data"), P())
    placed = jax.device_put((W, X, Y), tuple(NamedSharding(mesh, spec) for spec in specs))
    with jax.set_mesh(mesh):
        state = opt.init(placed[0])
        step = jax.jit(sls.make_step(loss, opt))
        assert "all-gather" not in step.lower(placed[0], state, *placed[1:]).compile().as_text()
        w, state = train(step, placed[0], state, *placed[1:])
    assert_same_run((w, state), expected)
    assert w.sharding.is_equivalent_to(placed[0].sharding, 1)
    assert_replicas_agree(sls.linesearch_state(state))


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_micro_batches_do_not_move_sharded_data(axis_type):
    opt, mesh = sls.stochastic_linesearch(), mesh_of(axis_type)
    expected = on_one_device(opt)
    batch = jax.device_put((X, Y), NamedSharding(mesh, P("data")))
    w = jax.device_put(W, NamedSharding(mesh, P()))
    with jax.set_mesh(mesh):
        step = jax.jit(sls.make_step(squared_error, opt, micro_batches=2))
        program = step.lower(w, opt.init(w), *batch).compile().as_text()
        assert "all-gather" not in program and "all-to-all" not in program
        assert_same_run(train(step, w, opt.init(w), *batch), expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_auxiliary_rows_of_sharded_micro_batches_keep_their_order(axis_type):
    opt, mesh = optax.sgd(0.1), mesh_of(axis_type)
    batch = jax.device_put((X, Y), NamedSharding(mesh, P("data")))
    step = sls.make_step(lambda w, x, y: (squared_error(w, x, y), y), opt, micro_batches=2)
    w = jax.device_put(W, NamedSharding(mesh, P()))
    with jax.set_mesh(mesh):
        np.testing.assert_array_equal(np.ravel(np.asarray(step(w, opt.init(w), *batch)[2].aux)), Y)


@each_optimizer
@pytest.mark.parametrize("check_vma", [True, False])
def test_shard_map(opt, check_vma):
    step = sls.make_step(squared_error, opt, axis_name="data")
    specs = {"in_specs": (P(), P(), P("data"), P("data")), "out_specs": P()}
    step = jax.jit(jax.shard_map(step, mesh=mesh_of(AxisType.Auto), check_vma=check_vma, **specs))
    result = train(step, W, opt.init(W), X, Y)
    assert_same_run(result, on_one_device(opt))
    assert_replicas_agree(train(step, *result, X, Y, steps=40))


@each_optimizer
def test_pmap(opt):
    step = jax.pmap(sls.make_step(squared_error, opt, axis_name="data"), "data")
    result = train(step, *replicated((W, opt.init(W))), *SHARDS)
    assert_same_run(result, replicated(on_one_device(opt)))
    assert_replicas_agree(train(step, *result, *SHARDS, steps=40))


def test_shard_map_with_micro_batches_and_state():
    def loss(w, x, y, state):
        return squared_error(w, x, y), state + x.mean() / 2

    opt = sls.stochastic_linesearch()
    step = sls.make_step(loss, opt, micro_batches=2, axis_name="data")
    w, state, info = jax.jit(
        jax.shard_map(
            lambda x, y: step(W, opt.init(W), x, y, state=jnp.zeros(())),
            mesh=mesh_of(AxisType.Auto),
            in_specs=P("data"),
            out_specs=P(),
        )
    )(X, Y)
    assert_same_run((w, state), sls.make_step(squared_error, opt)(W, opt.init(W), X, Y)[:2])
    np.testing.assert_allclose(info.state, X.mean(), rtol=1e-4)


def test_replicas_draw_their_own_keys_and_share_their_statistics():
    def loss(w, x, y, key, state):
        return squared_error(w, x, y), x.mean(), jax.random.uniform(key)

    opt = sls.stochastic_linesearch()
    step = sls.make_step(loss, opt, axis_name="data")
    _, _, info = jax.pmap(
        lambda x, y: step(W, opt.init(W), x, y, key=jax.random.key(0), state=0.0), "data"
    )(*SHARDS)
    np.testing.assert_allclose(info.state, X.mean(), rtol=1e-4)
    assert len(set(info.aux.tolist())) == 8


@pytest.mark.parametrize("averaged_by", ["optimizer", "user", "nobody"])
def test_pmap_wired_by_hand(averaged_by):
    opt = sls.stochastic_linesearch(axis_name="data" if averaged_by == "optimizer" else None)

    def step(w, state, x, y):
        def value_fn(w):
            value = squared_error(w, x, y)
            return jax.lax.pmean(value, "data") if averaged_by == "user" else value

        value, grad = jax.value_and_grad(value_fn)(w)
        grad = jax.lax.pmean(grad, "data")
        updates, state = opt.update(grad, state, w, value=value, grad=grad, value_fn=value_fn)
        return w + updates, state

    # Long enough to converge, so that the test by slope takes over.
    w, state = train(jax.pmap(step, "data"), *replicated((W, opt.init(W))), *SHARDS, steps=60)
    if averaged_by == "nobody":
        assert "pass axis_name" in problems(state)
    else:
        assert_replicas_agree((w, state))
        np.testing.assert_allclose(np.asarray(w)[0], np.linalg.lstsq(X, Y)[0], atol=1e-5)
        assert "axis_name" not in problems(state)


@pytest.mark.parametrize("axis_name", ["data", None])
def test_replicas_agree_when_the_loss_has_only_a_reverse_mode(axis_name):
    opt, reverse_only = sls.stochastic_linesearch(axis_name=axis_name), jax.custom_vjp(lambda w: w)
    reverse_only.defvjp(lambda w: (w, None), lambda _, cotangent: (cotangent,))

    def step(w, state, x, y):
        def value_fn(w):
            return jax.lax.pmean(squared_error(reverse_only(w), x, y), "data")

        value, grad = value_fn(w), jax.lax.pmean(jax.grad(squared_error)(w, x, y), "data")
        updates, state = opt.update(grad, state, w, value=value, grad=grad, value_fn=value_fn)
        return w + updates, state

    result = train(jax.pmap(step, "data"), *replicated((W, opt.init(W))), *SHARDS, steps=60)
    assert_replicas_agree(result)
    tolerance = 1e-5 if axis_name else 3e-3
    np.testing.assert_allclose(np.asarray(result[0])[0], np.linalg.lstsq(X, Y)[0], atol=tolerance)


def test_axis_name_under_shard_map_gives_the_mean_slope():
    opt = sls.stochastic_linesearch(axis_name="data")

    def step(w, state, x, y):
        def local(w):
            return squared_error(w, x, y) + 1e6

        keywords = {"value": local(w), "value_fn": local}
        return wired(opt, lambda w: jax.lax.pmean(local(w), "data"), w, state, **keywords)

    specs = {"in_specs": (P(), P(), P("data"), P("data")), "out_specs": P()}
    step = jax.jit(jax.shard_map(step, mesh=mesh_of(AxisType.Auto), **specs))
    single = sls.stochastic_linesearch()
    reference = sls.make_step(lambda *args: squared_error(*args) + 1e6, single)
    assert_same_run(train(step, W, opt.init(W), X, Y), train(reference, W, single.init(W), X, Y))


def test_a_nan_on_one_replica_makes_all_skip():
    opt = sls.stochastic_linesearch(optax.adam(1.0))
    x = SHARDS[0].copy()
    x[3, 0, 0] = np.nan
    step = jax.pmap(sls.make_step(squared_error, opt, axis_name="data"), "data")
    w, state = train(step, *replicated((W, opt.init(W))), x, SHARDS[1], steps=1)
    assert np.all(sls.linesearch_state(state).skipped)
    np.testing.assert_array_equal(w, 0)
    np.testing.assert_array_equal(optax.tree.get(state, "mu"), 0)


@each_optimizer
def test_exports_for_cpu_cuda_and_tpu_without_a_callback(opt):
    step = jax.jit(sls.make_step(squared_error, opt))
    arguments = W, opt.init(W), X, Y
    exported = export.export(step, platforms=["cpu", "cuda", "tpu"])(*arguments)
    assert exported.platforms == ("cpu", "cuda", "tpu")
    assert "custom_call" not in exported.mlir_module()  # a host callback is one
    assert not exported.ordered_effects and not exported.unordered_effects
    assert_same_run(exported.call(*arguments), step(*arguments))
