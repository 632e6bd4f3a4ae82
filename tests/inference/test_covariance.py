import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.flatten_util import ravel_pytree
from scipy import sparse, stats

import sls_jax as sls

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

RNG = np.random.default_rng(0)
ROWS = 5000  # more than a chunk, and no whole number of them
CLEAN = RNG.normal(size=(ROWS, 3))
X = np.column_stack([np.ones(ROWS), CLEAN * [1e5, 1e-4, 10] + [3e5, 0, 2000]])
SCORE = CLEAN @ [0.5, -0.3, 0.2]
Y = SCORE + RNG.normal(size=ROWS) * (1 + abs(CLEAN[:, 0]))


def squares(w, example):
    return (example[0] @ w - example[1]) ** 2 / 2


def logistic(w, example):
    score = example[0] @ w
    return jax.nn.softplus(score) - example[1] * score


def poisson(w, example):
    score = example[0] @ w
    return jnp.exp(score) - example[1] * score


def least_squares(x, y):
    """The fit and its sandwich, by QR, which never forms the ill-conditioned XᵀX."""
    q, r = np.linalg.qr(x)
    w = np.linalg.solve(r, q.T @ y)
    half = np.linalg.solve(r, q.T * (y - x @ w))
    return w, half @ half.T


BEST, SANDWICH = least_squares(X, Y)


@pytest.mark.parametrize(("kind", "theirs"), [("hessian", "nonrobust"), ("sandwich", "HC0")])
@pytest.mark.parametrize("loss", [logistic, poisson])
def test_unscaled_fits_agree_with_statsmodels(loss, kind, theirs):
    glm = pytest.importorskip("statsmodels.genmod.generalized_linear_model")
    y, family = np.random.default_rng(1).poisson(np.exp(SCORE)), glm.families.Poisson()
    if loss is logistic:
        y, family = np.minimum(y, 1), glm.families.Binomial()
    peer = glm.GLM(y, X, family).fit(cov_type=theirs, tol=1e-10, wls_method="qr")
    found = sls.covariance(loss, peer.params.astype(np.float32), (X, y), kind=kind)
    np.testing.assert_allclose(found.standard_errors, peer.bse, rtol=1e-5)
    units = np.outer(peer.bse, peer.bse)
    np.testing.assert_allclose(found.matrix / units, peer.cov_params() / units, atol=1e-5)
    assert jnp.zeros(1).dtype == jnp.float32


@pytest.mark.parametrize("way", ["frame", "memory map", "batches", "sparse", "sparse batches"])
def test_every_kind_of_data_gives_the_same_matrix(way, tmp_path):
    np.save(tmp_path / "x.npy", X)
    x = sparse.csr_array(X) if "sparse" in way else X
    data = {"frame": pd.DataFrame(X), "memory map": np.load(tmp_path / "x.npy", "r")}.get(way, x), Y
    if "batches" in way:
        data = ((x[i : i + 700], Y[i : i + 700]) for i in range(0, ROWS, 700))
    np.testing.assert_allclose(sls.covariance(squares, BEST, data).matrix, SANDWICH, rtol=1e-7)


@pytest.mark.parametrize("kind", ["sandwich", "hessian", "groups"])
def test_weights_are_repeated_rows_and_groups_agree_with_statsmodels(kind):
    glm = pytest.importorskip("statsmodels.genmod.generalized_linear_model")
    rng = np.random.default_rng(2)
    counts, labels = rng.poisson(2, ROWS), (40 * rng.random(ROWS) ** 2).astype(int)
    y = rng.poisson(np.exp(SCORE + rng.normal(size=40)[labels] / 3))
    model = glm.GLM(*(np.repeat(a, counts, 0) for a in (y, X)), glm.families.Poisson())
    ours, theirs = {"kind": kind}, {"cov_type": "HC0" if kind == "sandwich" else "nonrobust"}
    if kind == "groups":
        ours = {"groups": pd.Series(labels).map("firm {}".format)}
        theirs = {"cov_type": "cluster", "cov_kwds": {"groups": np.repeat(labels, counts)}}
    peer = model.fit(tol=1e-10, wls_method="qr", **theirs)
    found = sls.covariance(poisson, peer.params, (X, y), weights=counts, **ours)
    np.testing.assert_allclose(found.standard_errors, peer.bse, rtol=1e-5)


def test_a_penalty_adds_to_the_hessian_and_not_to_the_spread():
    inverse = np.linalg.inv(CLEAN.T @ CLEAN / ROWS + 0.6 * np.eye(3))
    w = inverse @ CLEAN.T @ Y / ROWS
    spread = np.cov(CLEAN.T * (CLEAN @ w - Y), ddof=0)
    found = sls.covariance(
        lambda w, row, _: squares(w, row), w, (CLEAN, Y), (0.3,), penalty=lambda w, k: k * w @ w
    )
    np.testing.assert_allclose(found.matrix, inverse @ spread @ inverse / ROWS, rtol=1e-7)


def test_random_intercepts_have_the_errors_of_a_mixed_model_and_no_sandwich():
    group = np.arange(600) % 20
    y = Y[:600] + 3 * Y[-20:][group]
    u = (np.bincount(group, y) / 30 - y.mean()) * 30 / 31

    def errors(kind):
        return sls.covariance(
            lambda p, row: (row[0] - p["b"] - p["u"][row[1]]) ** 2 / 2,
            {"b": y.mean(), "u": u},
            (y, group),
            kind=kind,
            penalty=lambda p: p["u"] @ p["u"] / (2 * 600),
        ).standard_errors

    assert errors("hessian")["b"] == pytest.approx(np.sqrt(1 / 20 + 1 / 600))
    with pytest.raises(ValueError, match="Only a penalty"):
        errors("sandwich")


def test_a_level_with_one_row_has_no_sandwich():
    x = np.column_stack([X[:, :3], np.arange(ROWS) == 7])
    with pytest.raises(ValueError, match=r"too few rows decide params\[3\]\."):
        sls.covariance(squares, least_squares(x, Y)[0] + [0, 0, 0, 1e-3], (x, Y))


def absolute(w, example, width, ridge):
    residual = example[0] @ w - example[1]
    return jnp.sqrt(residual**2 + width**2) + ridge * w @ w


@pytest.mark.parametrize(("width", "ridge"), [(1e-4, 0), (1e-7, 0.01), (0.3, 0), (1.5, 0)])
def test_a_sharp_bend_is_refused_and_a_wide_one_is_not(width, ridge):
    data, args = (CLEAN[:1000], Y[:1000]), (float(width), float(ridge))
    w = sls.minimize(absolute, np.zeros(3), data, args, max_passes=300).params
    if width > 1:
        assert np.all(abs(sls.covariance(absolute, w, data, args).standard_errors - 0.07) < 0.03)
    else:
        with pytest.raises(ValueError, match="kink"):
            sls.covariance(absolute, w, data, args)


def fits_near_a_kink(width):
    for seed in range(10):
        data, args = (CLEAN[:1000], np.random.default_rng(seed).normal(size=1000)), (width, 0.0)
        yield sls.minimize(absolute, np.zeros(3), data, args, max_passes=300).params, data, args


def test_errors_in_a_wide_bend_are_right():
    noise = stats.norm.ppf((np.arange(10**5) + 0.5) / 10**5)
    lengths = np.hypot(noise, 1)
    true = np.std(noise / lengths) / np.mean(lengths**-3) / np.sqrt(1000)
    for fit in fits_near_a_kink(1.0):
        np.testing.assert_allclose(sls.covariance(absolute, *fit).standard_errors, true, rtol=0.2)


@pytest.mark.parametrize("width", [0.01, 0.03, 0.3])
def test_a_narrower_bend_is_refused(width):
    for fit in fits_near_a_kink(width):
        with pytest.raises(ValueError, match="kink"):
            sls.covariance(absolute, *fit)


@pytest.mark.parametrize("ridge", [0.0, 0.01])
def test_so_is_a_kink(ridge):
    def loss(w, y):
        return abs(w - y) + ridge * w**2

    with pytest.raises(ValueError, match="kink"):
        sls.covariance(loss, np.median(Y), Y)


def test_a_loss_with_no_data_a_numpy_array_or_a_gradient_that_has_no_derivative():
    @jax.custom_vjp
    def cube(w):
        return w**3

    def backward(w, cotangent):
        return (
            jax.lax.while_loop(
                lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] * w), (0, 3 * cotangent)
            )[1],
        )

    cube.defvjp(lambda w: (w**3, w), backward)
    best = np.array([1.0, 2.0])
    found = sls.covariance(lambda w: jnp.sum(cube(w) / 3 - w * best**2), best, kind="hessian")
    np.testing.assert_allclose(found.matrix, np.diag(1 / (2 * best)), atol=1e-8)


def test_random_draws_are_those_of_the_fit():
    def draws():
        return jnp.exp(jax.random.normal(jax.random.key(0), (4,)))

    fixed = np.asarray(draws(), float)
    gain = fixed.mean() / np.mean(fixed**2)
    found = sls.covariance(lambda w, y: jnp.mean((w * draws() - y) ** 2), gain * Y.mean(), Y)
    assert found.standard_errors == pytest.approx(gain * Y.std() / np.sqrt(ROWS), 1e-5)


def test_random_draws_and_a_column_of_years():
    def loss(w, example):
        return squares(w, example) * jax.random.uniform(jax.random.key(0))

    errors = sls.covariance(loss, BEST, (X, Y)).standard_errors
    np.testing.assert_allclose(errors, np.sqrt(np.diag(SANDWICH)), rtol=1e-3)


def test_sharded_data():
    x, y = CLEAN.astype(np.float32), Y.astype(np.float32)
    w, expected = least_squares(x.astype(float), y)
    split = jax.NamedSharding(jax.make_mesh((8,), ("rows",)), jax.P("rows"))
    found = sls.covariance(squares, w, jax.device_put((x, y), split))
    np.testing.assert_allclose(found.matrix, expected, rtol=1e-7)


def test_a_column_that_nearly_repeats_the_intercept():
    x = X + [0, 0, 0, 1e7]
    w, expected = least_squares(x, Y)
    np.testing.assert_allclose(sls.covariance(squares, w, (x, Y)).matrix, expected, rtol=1e-6)


def test_more_parameters_than_one_block_of_directions():
    x = np.random.default_rng(1).normal(size=(300, 40))
    w, expected = least_squares(x, Y[:300])
    np.testing.assert_allclose(sls.covariance(squares, w, (x, Y[:300])).matrix, expected, 1e-7)


def test_float32_serves_a_loss_that_insists_on_it_and_a_platform_without_float64(monkeypatch):
    precisions = []

    def looped(w, example):
        precisions.append(jax.config.jax_default_matmul_precision)
        add = lambda total, pair: (total + pair[0] * pair[1], None)  # noqa: E731
        return (jax.lax.scan(add, np.float32(0), (example[0], w))[0] - example[1]) ** 2 / 2

    errors = [sls.covariance(looped, BEST, (X, Y)).standard_errors]
    monkeypatch.setattr(jax, "default_backend", lambda: "tpu")
    errors.append(sls.covariance(squares, BEST, (X, Y)).standard_errors)
    np.testing.assert_allclose(errors, [np.sqrt(np.diag(SANDWICH))] * 2, rtol=1e-4)
    assert precisions[-1] == "highest"


NIST = {
    "Misra1a": lambda b, x: b[0] * (1 - jnp.exp(-b[1] * x)),
    "Lanczos3": lambda b, x: b[::2] @ jnp.exp(-b[1::2] * x),
    "Thurber": lambda b, x: jnp.polyval(b[3::-1], x) / (1 + x * jnp.polyval(b[:3:-1], x)),
}


@pytest.mark.parametrize("name", NIST)
def test_certified_standard_deviations(name, shared_data, x64):
    """NIST's come from the model's tangent, whose squared error has the Hessian JᵀJ."""
    text = (shared_data / "nist" / f"{name}.dat").read_text()
    certified, expected = np.array(re.findall(r"b\d+ *= *\S+ +\S+ +(\S+) +(\S+)", text), float).T
    deviation = float(re.search(r"Residual Standard Deviation: *(\S+)", text)[1])
    y, x = np.loadtxt(text.splitlines()[60:]).T

    def loss(b, example, deviation):
        value, change = jax.jvp(lambda b: NIST[name](b, example[0]), (certified,), (b - certified,))
        return ((value + change - example[1]) / deviation) ** 2 / 2

    found = sls.covariance(loss, certified, (x, y), (deviation,), "hessian")
    np.testing.assert_allclose(found.standard_errors, expected, rtol=1e-7)


def test_a_tree_of_parameters_and_its_table():
    def loss(p, example):
        return squares(jnp.append(p["<b>"], p["slopes"]), example)

    params = {"slopes": BEST[None, 1:], "<b>": BEST[0]}
    found = sls.covariance(loss, params, (X, Y))
    errors = np.sqrt(np.diag(SANDWICH))
    assert jax.tree.map(np.shape, found.standard_errors) == jax.tree.map(np.shape, params)
    np.testing.assert_allclose(ravel_pytree(found.standard_errors)[0], errors, rtol=1e-6)
    name, *numbers = re.split(r"  +\[?|, (?=-?\d+\.)|\]$", repr(found).splitlines()[-1])[:-1]
    b, error = BEST[3], errors[3]
    z, p = round(b / error, 2), float(f"{2 * stats.norm.sf(b / error):.2g}")
    expected = b, error, z, p, b - 1.96 * error, b + 1.96 * error
    assert name == "slopes[0, 2]" and list(map(float, numbers)) == pytest.approx(expected, 1e-3, 0)
    assert "<td>&lt;b&gt;</td>" in found._repr_html_()
    long = repr(sls.Covariance(np.zeros(100), np.eye(100), "hessian"))
    assert "(40 more)" in long and "params[99]" in long


@pytest.mark.parametrize(
    ("column", "names"),
    [(0 * X[:, 0], r"params\[3\]"), (1e-3 * X[:, 1], r"params\[1\], params\[3\]")],
)
def test_parameters_that_are_not_identified_are_named(column, names):
    w = np.append(least_squares(X[:, :3], Y)[0], 0)
    with pytest.raises(ValueError, match=rf"not identified: {names}\."):
        sls.covariance(squares, w, (np.column_stack([X[:, :3], column]), Y))


def product(p, example):
    return (p["a"] * p["b"] * example[0] + p["c"] - example[1]) ** 2


@pytest.mark.parametrize("miss", [-1e-4, 1e-4])
def test_so_are_the_factors_of_a_product_on_either_side_of_its_minimum(miss):
    c, slope = least_squares(np.column_stack([X[:, 0], SCORE]), Y)[0]
    with pytest.raises(ValueError, match=r" a, b\.") as raised:
        sls.covariance(product, {"a": 2.0, "b": slope / 2 + miss, "c": c}, (SCORE, Y))
    assert "not identified" in str(raised.value)


def test_a_point_that_is_not_stationary_is_refused_and_an_exact_fit_is_not():
    moved = BEST + [0, 0, np.sqrt(SANDWICH[2, 2]), 0]
    with pytest.raises(ValueError, match=r"not a minimum.*params\[2\]"):
        sls.covariance(squares, moved, (X, Y))
    exact = sls.covariance(squares, BEST.astype(np.float32), (X, X @ BEST))
    assert np.all(exact.standard_errors < 1e-5 * abs(BEST))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": -np.ones(ROWS)}, "not negative"),
        ({"weights": np.full(ROWS, 1 / ROWS), "weight_kind": "counts"}, "too few rows"),
        ({"weights": np.full(ROWS, 0.5), "kind": "hessian"}, "sampling weights"),
        ({"weight_kind": "survey"}, '"counts" or "sampling"'),
        ({"bounds": (1e6, None)}, "outside the bounds"),
        ({"of": 0}, "must be a function"),
        ({"of": np.exp}, "jax.numpy"),
        ({"of": jnp.argmax}, "floating-point"),
        ({"of": lambda w: X @ w}, "from 1 to 4,096"),
        ({"of": lambda w: jnp.sqrt(-abs(w))}, "needs a derivative"),
        ({"of": lambda w: jnp.mean(X @ w > 0)}, "needs a derivative"),
        ({"groups": ["a", "b", "c", "d", "e", np.nan, "f", "g"] * (ROWS // 8)}, "missing label"),
        ({"groups": np.ma.masked_equal(np.arange(ROWS) % 50, 7)}, "missing label"),
        ({"groups": np.arange(7)}, "one label for each row"),
        ({"groups": np.arange(ROWS) % 4}, "too few groups"),
        ({"groups": np.where(Y > 0, Y, np.nan)}, "missing label"),
        ({"groups": ["a", None] * (ROWS // 2)}, "missing label"),
        ({"groups": np.arange(ROWS), "kind": "hessian"}, "independent rows"),
        ({"data": (X[:19], Y[:19]), "params": least_squares(X[:19], Y[:19])[0]}, "too few rows"),
        ({"data": None}, 'kind="hessian"'),
        ({"kind": "robust"}, "sandwich"),
        ({"data": lambda key, n: X[:n]}, "finite data set"),
        ({"params": np.zeros(4097), "data": iter(int, 1)}, "at most 4,096"),
        ({"params": BEST + 0j}, "real"),
        ({"params": BEST * np.nan, "loss": logistic}, "no finite"),
        ({"data": (X, np.where(np.arange(ROWS) == 4500, np.nan, Y))}, "row 4500"),
        ({"loss": lambda w, example: w * example[0]}, "scalar"),
    ],
)
def test_bad_input_is_named(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sls.covariance(**{"loss": squares, "params": BEST, "data": (X, Y)} | changes)
