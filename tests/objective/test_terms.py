"""`penalty=` and `weights=`, against repeated rows and the normal equations."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

import sls_jax as sls

RNG = np.random.default_rng(0)
X = RNG.normal(size=(3000, 3))
Y = X @ [1.0, -2.0, 3.0] + X[:, 0] ** 2 + RNG.normal(size=len(X))
COUNTS = RNG.poisson(np.exp(X[:, 0]))
ZEROS = np.zeros(3, np.float32)


def squares(w, example, strength):
    return (example[0] @ w - example[1]) ** 2


def ridge(w, strength):
    return strength * w @ w


def best(counts=COUNTS, strength=0.5):
    x, y = np.repeat(X, counts, 0), np.repeat(Y, counts)
    w = np.linalg.solve(x.T @ x / len(y) + strength * np.eye(3), x.T @ y / len(y))
    return w, np.mean((x @ w - y) ** 2) + strength * w @ w


def fit(data=(X, Y), loss=squares, **options):
    options = {"penalty": ridge, "weights": COUNTS} | options
    return sls.minimize(loss, ZEROS, data, (0.5,), **options)


@pytest.mark.parametrize("way", ["arrays", "series", "tiny", "sparse", "batches", "sharded"])
def test_weights_are_repeated_rows_and_the_penalty_is_added_once(way):
    data, weights = (X, Y), {"series": pd.Series(COUNTS), "tiny": 1e-300 * COUNTS}.get(way, COUNTS)
    if way == "sparse":
        data = sparse.csr_array(X), Y
    if way == "batches":
        data = iter([(X[:100], Y[:100]), (X[100:], Y[100:])])
    if way == "sharded":
        split = jax.NamedSharding(jax.make_mesh((8,), ("rows",)), jax.P("rows"))
        data, weights = jax.device_put((data, weights), split)
    result, (w, value) = fit(data, weights=weights), best()
    assert result.success and result.value == pytest.approx(value, 1e-5)
    np.testing.assert_allclose(result.params, w, atol=2e-3)


def test_other_methods_see_both():
    methods = ["paquette-scheinberg-whitened", "backtracking"]
    options = {"penalty": ridge, "weights": COUNTS, "max_passes": 300}
    for result in sls.compare(squares, ZEROS, (X, Y), (0.5,), methods, **options).values():
        assert result.value == pytest.approx(best()[1], 1e-3)


def test_the_loss_of_a_row_with_no_weight_need_not_be_finite():
    def loss(w, example, strength):
        return squares(w, example, strength) + 0 * jnp.log(example[2] * (1 + w @ w))

    assert fit((X, Y, 1.0 * COUNTS), loss).value == pytest.approx(best()[1], 1e-5)


def test_the_penalty_is_evaluated_once_a_sweep_and_as_it_is_now():
    calls = []

    def counted(w, _):
        jax.debug.callback(lambda: calls.append(1))
        return ridge(w, strength)

    for strength in (0.5, 5.0):
        calls.clear()
        result = fit(penalty=counted)
        assert result.value == pytest.approx(best(strength=strength)[1], 1e-5)
        assert 0 < len(calls) < 5 * result.passes  # a pass has 24 chunks


def test_the_last_test_sees_a_saddle_that_only_the_penalty_makes():
    result = sls.minimize(
        lambda w, y: (w[0] - y) ** 2, ZEROS[:2], Y, penalty=lambda w: (w[1] ** 2 - 1) ** 2
    )
    assert result.success and abs(result.params[1]) == pytest.approx(1, abs=1e-3)


def test_a_checkpoint_refuses_other_weights_and_follows_another_penalty(tmp_path):
    fit(checkpoint=tmp_path)
    with pytest.raises(ValueError, match="digest of data"):
        fit(checkpoint=tmp_path, weights=COUNTS + 1)
    resumed = fit(checkpoint=tmp_path, penalty=lambda w, strength: ridge(w, 4 * strength))
    assert resumed.value == pytest.approx(best(strength=2)[1], 1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": np.where(np.arange(3000) == 7, -1, 1)}, "row 7 has -1"),
        ({"weights": COUNTS + np.inf}, "must be finite"),
        ({"weights": 0 * COUNTS}, "all zero"),
        ({"weights": COUNTS[1:]}, r"shape \(3000,\)"),
        ({"weights": COUNTS.astype(str)}, "real numbers"),
        ({"data": lambda key, n: (X[:n], Y[:n])}, "stream has no rows"),
        ({"data": (X, Y + np.nan)}, r"^data\[1\] has a NaN"),
        ({"penalty": 0.1}, "must be a function"),
        ({"penalty": lambda w, _: w**2}, r"penalty\(params, \*args\) must return a scalar"),
    ],
)
def test_bad_input_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(**options)


def by_data(y):
    return sls.minimize(lambda w, y: (w - y) ** 2, 0.0, y).params


def by_closure(y):
    return sls.minimize(lambda w: jnp.sum((w - y) ** 2), 0.0).params


@pytest.mark.parametrize("transform", [jax.jit, jax.vmap, jax.grad])
@pytest.mark.parametrize("function", [by_data, by_closure])
def test_minimize_under_a_transformation_names_argmin(function, transform):
    with pytest.raises(TypeError, match="argmin"):
        transform(function)(jnp.ones((2, 3)))


def test_so_it_does_under_jit_with_nothing_traced():
    with pytest.raises(TypeError, match="argmin"):
        jax.jit(lambda: by_data(Y))()


@pytest.mark.parametrize("transform", [jax.jacfwd, jax.grad])
def test_the_solver_refuses_to_be_differentiated(transform):
    def stepped(shift):
        init, step = sls.solver(lambda w, y: (w - y - shift) ** 2, "backtracking")
        return step(init(0.0, Y), Y).params

    with pytest.raises(TypeError, match="argmin"):
        transform(stepped)(1.0)
