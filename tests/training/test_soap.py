"""The matrix preconditioner, and `soap_linesearch`. Its other guards are `adam_linesearch`'s."""

import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen
from jax import export
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from loops import run

import sls_jax as sls
from sls_jax._training.eigenbasis import turned

rng = np.random.default_rng(0)
LEFT, RIGHT = (np.linalg.qr(rng.normal(size=(n, n)))[0].astype(np.float32) for n in (8, 16))
TARGET = rng.normal(size=(8, 16)).astype(np.float32)
START = rng.normal(size=(8, 16)).astype(np.float32)
SCALES = np.outer(np.logspace(0, -1.5, 8), np.logspace(0, -1.5, 16)).astype(np.float32)


def test_it_finds_the_bases_and_whitens_gradients_that_adam_cannot():
    soap, white = sls.scale_by_soap(), rng.normal(size=(1500, 8, 16)).astype(np.float32)
    state, outputs = jax.lax.scan(
        lambda state, gradient: soap.update(gradient, state)[::-1],
        soap.init(START),
        LEFT @ (SCALES * white) @ RIGHT.T,
    )
    rows, columns = np.asarray(state.row_basis[0]), np.asarray(state.column_basis[0])
    assert abs(LEFT.T @ rows).max(1).min() > 0.95  # in any order
    assert abs(RIGHT.T @ columns).max(1).min() > 0.9
    np.testing.assert_allclose(rows.T @ rows, np.eye(8), atol=1e-5)
    recovered = LEFT.T @ np.asarray(outputs[500:]) @ RIGHT
    assert np.mean((recovered - white[500:]) ** 2) < 0.05


@pytest.mark.parametrize("rank", [1, 5, 128])
def test_turns_stay_orthogonal_and_find_the_leading_eigenvector(rank):
    factor = np.random.default_rng(rank).normal(size=(128, rank)) * 0.7 ** np.arange(rank)
    covariance = np.float32(factor @ factor.T)
    basis, rotated, turn = np.eye(128, dtype="f")[None], covariance[None], jax.jit(turned)
    for _ in range(20):
        basis, rotated, _ = jax.device_get(turn(basis, rotated))
        np.testing.assert_allclose(basis[0].T @ basis[0], np.eye(128), atol=5e-5)
    np.testing.assert_allclose(basis[0] @ rotated[0] @ basis[0].T, covariance, atol=5e-3)
    assert rotated[0].diagonal().max() == pytest.approx(np.linalg.eigvalsh(covariance)[-1], 1e-3)


def test_vectors_and_complex_arrays_are_divided_as_by_adam_and_zeros_stay():
    gradients = START[0], START + 1j * TARGET, np.float32(2)
    adam, soap = optax.scale_by_rms(0.99, bias_correction=True), sls.scale_by_soap()

    def twice(opt, gradients):
        state = opt.update(optax.tree.scale(3.0, gradients), opt.init(gradients))[1]
        return opt.update(gradients, state)[0]

    twice = jax.jit(twice, static_argnums=0)
    chex.assert_trees_all_close(twice(soap, gradients), twice(adam, gradients), rtol=1e-3)
    assert not twice(soap, 0 * START).any()


def test_it_solves_an_ill_conditioned_problem_far_better_than_adam():
    def loss(w, _):
        return jnp.sum((SCALES * (LEFT.T @ (w - TARGET) @ RIGHT)) ** 2)

    adam, soap = (
        run(make(400), loss, START, 400)[0] for make in (sls.adam_linesearch, sls.soap_linesearch)
    )
    assert loss(soap, 0) < loss(adam, 0) / 5


@pytest.mark.parametrize(
    ("shape", "rows", "columns"),
    [
        ((3, 3, 64, 128), (6, 96), (1, 128)),
        ((128, 64, 3, 3), (1, 128), (6, 96)),
        ((128_000, 1024), (1, 1), (8, 128)),
        ((4096, 16384), (32, 128), (128, 128)),
        ((1009, 100), (1, 1), (1, 100)),
        ((0, 4), (1, 1), (1, 1)),
    ],
    ids=["flax convolution", "equinox convolution", "embedding", "wide", "prime", "empty"],
)
def test_blocks_and_the_bound_on_memory(shape, rows, columns):
    state = jax.eval_shape(sls.scale_by_soap().init, jax.ShapeDtypeStruct(shape, jnp.float32))
    assert (state.row_basis.shape[:2], state.column_basis.shape[:2]) == (rows, columns)
    sides = np.prod(rows) + np.prod(columns)
    assert sum(leaf.size for leaf in jax.tree.leaves(state)) <= np.prod(shape) + 2 * 128 * sides + 1


def test_blocks_are_preconditioned_apart():
    soap = sls.scale_by_soap(max_block=4)
    gradient = START.reshape(2, 4, 16) * np.float32([1, 0])[:, None, None]

    def step(state, scale):
        return soap.update(gradient + scale * gradient**2, state)[::-1]

    state, outputs = jax.lax.scan(step, soap.init(gradient), jnp.linspace(-1, 1, 30))
    assert state.row_basis.shape == (2, 4, 4) and state.column_basis.shape == (4, 4, 4)
    assert outputs[-1, 0].all() and not outputs[:, 1].any()


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_sharded_parameters_stay_sharded_and_train_as_on_one_device(axis_type):
    opt = sls.soap_linesearch(60, preconditioner=sls.scale_by_soap(max_block=8))
    step = sls.make_step(lambda w: jnp.sum(SCALES**0.5 * (w - TARGET) ** 2), opt)

    def train(w):
        state = opt.init(w)
        for _ in range(60):
            w, state, info = jax.block_until_ready(step(w, state))
        return w, state, float(info.value)

    mesh = jax.make_mesh((8,), ("data",), axis_types=(axis_type,))
    split, expected = NamedSharding(mesh, P(None, "data")), train(START)[2]
    with jax.set_mesh(mesh):
        w, state, value = train(jax.device_put(START, split))
    assert value == pytest.approx(expected, rel=0.01) and value < 0.1
    assert w.sharding.is_equivalent_to(split, 2)
    assert state.preconditioner.nu.sharding.is_equivalent_to(split, 2)


def test_every_product_is_exact_on_any_platform_and_types_are_unchanged(x64):
    opt, params = (
        sls.soap_linesearch(),
        (START.astype(jnp.bfloat16), np.float64(START), np.int32(1)),
    )
    state = opt.init(params)
    step = sls.make_step(lambda p: jnp.sum(p[0] ** 2) + jnp.sum(p[1] ** 2), opt)
    exported = export.export(jax.jit(step), platforms=("cpu", "cuda", "tpu"))(params, state)
    products = re.findall(r"stablehlo.dot_general.*", exported.mlir_module())
    assert products and all("HIGHEST, HIGHEST" in product for product in products)
    assert "lapack" not in exported.mlir_module()
    after = exported.out_tree.unflatten(exported.out_avals)[:2]
    chex.assert_trees_all_equal_shapes_and_dtypes(after, (params, state))


def test_every_number_can_be_injected():
    injected = optax.inject_hyperparams(sls.scale_by_soap)(max_block=4)
    found, expected = (
        jax.jit(opt.update)(TARGET, opt.init(START))[0]
        for opt in (injected, sls.scale_by_soap(max_block=4))
    )
    np.testing.assert_allclose(found, expected, rtol=1e-4)
    with pytest.raises(TypeError, match="static_args"):
        jax.jit(injected.init)(START)


def test_the_bases_do_not_inherit_the_names_of_a_parameters_axes():
    state = sls.scale_by_soap().init(linen.Partitioned(START, ("model", None)))
    specs = linen.get_partition_spec(state)
    assert specs.nu == P("model", None) and specs.row_basis == specs.column_covariance == P()


@pytest.mark.parametrize("option", [{"decay": 1.0}, {"max_block": 0}, {"refresh_every": 0.5}])
def test_bad_options_are_named(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        sls.scale_by_soap(**option)
