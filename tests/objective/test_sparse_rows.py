import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fits import least_squares, squared_error
from scipy import sparse

import sls_jax as sls
from sls_jax._objective import user_data
from sls_jax._objective.flatten import Layout
from sls_jax._objective.tracing import hoisted
from sls_jax._solve.plan import Plan

RNG = np.random.default_rng(0)


def lopsided(rows, columns):
    """Five entries a row, some in one place, but the first row is full and the second empty."""
    rng = np.random.default_rng(0)
    down = np.concatenate([np.repeat(np.arange(2, rows), 5), np.zeros(columns, int)])
    across = np.concatenate([rng.integers(columns, size=5 * (rows - 2)), np.arange(columns)])
    return sparse.coo_array((rng.normal(size=len(down)), (down, across)))


def on_rows(function, matrix):
    """`function(w, row)` as a function of w and a span, and the spans of all rows."""
    wrapped, spans, args = user_data.prepared(function, matrix, ())
    return lambda w, span: wrapped(w, span, *args), spans


@pytest.mark.parametrize("outputs", [(), (3,)])
def test_values_and_derivatives_match_a_dense_matrix_however_they_are_mapped(outputs):
    x = lopsided(24, 300)  # the full row takes more than one round of the loop
    points = RNG.normal(size=(2, 300, *outputs)).astype(np.float32) / 10

    def loss(w, row):
        return jnp.sum(jnp.sin(row @ w))

    def everything(loss, rows):
        def total(w, batch):
            return jax.vmap(loss, (None, 0))(w, batch).sum()

        w, groups = points[0], rows.reshape(2, 12, -1)
        return (
            jax.vmap(total, (0, None))(points, rows),
            jax.vmap(jax.value_and_grad(total), (None, 0))(w, groups),
            jax.vmap(jax.grad(total))(points, groups),
            jax.vmap(lambda v: jax.jvp(lambda w: jax.grad(total)(w, rows), (w,), (v,))[1])(points),
        )

    found = jax.jit(lambda: everything(*on_rows(loss, x)))()
    expected = jax.jit(lambda: everything(loss, x.toarray()))()
    for ours, dense in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(ours, dense, rtol=1e-4, atol=1e-4)


def test_the_other_forms_of_a_row():
    x = (lopsided(6, 9) != 0).tolil()
    w = RNG.normal(size=(2, 9)).astype(np.float32)
    w[:, 8] = np.inf  # must reach only the rows that have that column
    function, spans = on_rows(lambda _, row: (w @ row, row.todense()), x)
    product, dense = jax.jit(jax.vmap(function, (None, 0)))(None, spans)
    np.testing.assert_array_equal(dense, x.toarray())
    np.testing.assert_allclose(product, x.tocsr() @ w.T, atol=1e-5)


@pytest.mark.parametrize(
    ("loss", "message"),
    [(lambda w, row: row @ w[1:], r"shape \(9,\)"), (lambda w, row: (w * row).sum(), "todense")],
)
def test_what_a_row_cannot_do_is_named(loss, message):
    with pytest.raises(TypeError, match=message):
        sls.minimize(loss, np.zeros(9), lopsided(6, 9))


def test_a_full_row_does_not_make_a_matrix_or_a_chunk_dense():
    x = lopsided(50_000, 50_000)
    loss, spans, args = user_data.prepared(lambda w, row: jnp.sin(row @ w), x, ())
    held = sum(leaf.nbytes for leaf in jax.tree.leaves((spans, args)))
    assert held < 2.5 * 8 * x.nnz

    def total(w, spans, args):
        return jax.vmap(lambda span: loss(w, span, *args))(spans).sum()

    program = jax.jit(jax.grad(total)).lower(np.zeros(50_000), spans[:2048], args).compile()
    assert program.memory_analysis().temp_size_in_bytes < held


def test_a_branch_for_each_row_does_not_copy_the_matrix():
    def branching(w, row):
        return jax.lax.cond(row @ w > 0, lambda: jnp.sin(row @ w), lambda: row @ w)

    x = lopsided(50_000, 10)
    loss, spans, args = user_data.prepared(branching, x, ())
    program, values, _ = hoisted(loss, np.zeros(10), spans[0], *args)

    def total(w, spans, args):
        return jax.vmap(lambda span: program(w, span, *args, values))(spans).sum()

    by_group = jax.jit(jax.vmap(jax.grad(total), (None, 0, None)))
    compiled = by_group.lower(np.zeros(10), spans[:256].reshape(16, 16, 2), args).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < x.nnz


def test_a_branch_inside_a_checkpoint_is_right_too():
    def loss(w, example):
        return jax.lax.cond(example[1] > 0, squared_error, squared_error, w, example)

    x, y = lopsided(200, 5).tocsr(), RNG.normal(size=200)
    found = sls.minimize(jax.checkpoint(loss), np.zeros(5), (x, y)).params
    np.testing.assert_allclose(found, least_squares(x.toarray(), y), atol=1e-3)


@pytest.mark.parametrize(("columns", "fewest", "most"), [(50, 512, 20_000), (100_000, 8, 32)])
def test_wide_rows_share_their_dense_gradients(columns, fewest, most):
    loss, spans, args = user_data.prepared(lambda w, row: row @ w, lopsided(20_000, columns), ())
    chunking = Plan.of(loss, sls.methods.Auto(), Layout.of(np.zeros(columns)), spans, args)[
        0
    ].chunking(spans)
    assert fewest <= chunking.count * chunking.groups <= most


def test_so_do_rows_that_look_up_one_of_many_parameters():
    index, layout = np.arange(20_000), Layout.of(np.zeros(100_000))
    plan, _ = Plan.of(lambda w, row: w[row] ** 2, sls.methods.Auto(), layout, index, ())
    assert 8 <= plan.chunking(index).count * plan.chunking(index).groups <= 32


def test_a_fit_from_a_matrix_or_from_batches():
    x = lopsided(3000, 40).tocsr()
    y = x @ RNG.normal(size=40) + RNG.normal(size=3000)
    result = sls.minimize(squared_error, np.zeros(40), (x, y))
    assert result.success
    np.testing.assert_allclose(result.params, least_squares(x.toarray(), y), atol=1e-3)
    batches = ((x[i : i + 700], y[i : i + 700]) for i in range(0, 3000, 700))
    spooled = user_data.spool(batches, None)
    assert (spooled[0] != x).nnz == 0 and len(spooled[1]) == 3000


def test_the_pure_solver_takes_a_matrix_too():
    x = lopsided(200, 5).tocsr()
    data = x, x @ np.arange(5.0) + RNG.normal(size=200)
    init, step = sls.solver(squared_error, "backtracking")
    state = jax.jit(lambda: step(init(np.zeros(5), data), data))()
    assert state.value == pytest.approx(
        np.mean(squared_error(np.asarray(state.params), data)), 1e-5
    )
