"""Data as users hold it: frames of three libraries, integers, and losses that branch."""

import datetime

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from fits import least_squares, regression, squared_error
from scipy import sparse

import sls_jax as sls
from sls_jax._objective import user_data

X, Y = regression(64, 3)
COLUMNS = {"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], "y": Y}
FRAMES = {
    "pandas": pd.DataFrame,
    "polars": lambda columns: pytest.importorskip("polars").DataFrame(columns),
    "arrow": lambda columns: pytest.importorskip("pyarrow").table(columns),
    "arrow batch": lambda columns: pytest.importorskip("pyarrow").record_batch(columns),
}
NOT_NUMBERS = {
    "digits": ["02139", "10001"],
    "date": [datetime.date(2020, 1, 1)] * 2,
    "time": np.array(["2020-01-01", "2021-01-01"], "datetime64[ns]"),
    "duration": np.array([1, 2], "timedelta64[ns]"),
}


@pytest.mark.parametrize("kind", NOT_NUMBERS)
@pytest.mark.parametrize("library", FRAMES)
def test_text_and_dates_are_refused_in_a_frame_and_alone(library, kind):
    frame = FRAMES[library]({"size": [0.5, 1.0], "odd": NOT_NUMBERS[kind]})
    with pytest.raises(TypeError, match="column 'odd'.*Encode text and dates"):
        user_data.as_arrays(frame)
    for alone in (frame["odd"], np.array(NOT_NUMBERS[kind]), np.array(frame["odd"])[:, None]):
        with pytest.raises(TypeError, match="Encode text and dates"):
            user_data.as_arrays(alone)


@pytest.mark.parametrize("library", FRAMES)
@pytest.mark.parametrize("way", ["whole", "batches", "columns"])
def test_a_loss_reads_columns_by_name(library, way):
    def loss(w, row):
        return squared_error(w, (jnp.array([row["a"], row["b"], row["c"]]), row["y"]))

    frame = FRAMES[library](COLUMNS)
    columns = {name: frame[name] for name in COLUMNS}
    data = {"whole": frame, "batches": iter([frame[:40], frame[40:]]), "columns": columns}[way]
    found = sls.minimize(loss, pd.Series(0.0, list("abc")), data).params
    np.testing.assert_allclose(found, least_squares(X, Y), atol=1e-3)


N = np.arange(0, 2000, 20)
WRAPS = {
    "cube": (lambda n: n**3, N),
    "product": (lambda n: n[0] * n[1], (1000 * N, N)),
    "constant": (lambda n: 86_400 * -n * 365, N),
    "powers": (lambda n: jnp.sum(n ** jnp.arange(4)), N),
    "high power": (lambda n: jnp.sum(n ** jnp.array([1, 40])), 10**6 * N),
    "unsigned": (lambda n: n * n * n, N.astype(np.uint64)),
    "row": (lambda row: row[1] ** 3, np.c_[N % 2, N]),
    "sum": (jnp.sum, np.full((9, 3), 2**30)),
    "dot": (lambda row: row @ row, np.c_[N, 30 * N]),
    "helper": (lambda n: jax.jit(jnp.square)(jnp.where(n > 5, 100 * n, 0)), N),
    "branch": (lambda n: jax.lax.cond(n > 0, lambda: n**3, lambda: n), N),
}
FITS = {
    "square": (lambda n: n**2 - n // 3 + n % 7, N),
    "powers": (lambda n: jnp.sum(n ** jnp.arange(3)), N),
    "powers of a row": (lambda row: jnp.sum(row[:, None] ** np.arange(3)), np.c_[N, -N]),
    "converted": (lambda n: (1.0 * n) ** 3 + n.astype(float) ** 3, N),
    "index": (lambda n: jnp.arange(4000)[2 * n + 1] ** 2, N),
    "row": (lambda row: (lambda _, b: b**3 * row[1])(*row), np.c_[10**5 * N, N % 50]),
    "duration": (lambda t: (t[1] - t[0]) ** 2, (10**6 * N, 10**6 * N + N)),
    "remainder": (lambda n: (n % 1000) ** 3, 10**6 * N + N),
    "seed": (lambda n: jax.random.randint(jax.random.key(n), (), 0, 9), 10**6 * N),
    "hash": (lambda n: n.astype(jnp.uint32) * jnp.uint32(2654435761), N),
}


def start(function, data):
    init, _ = sls.solver(lambda w, example: w * function(example))
    return jax.eval_shape(lambda: init(0.0, data))


@pytest.mark.parametrize("case", WRAPS)
def test_integers_that_would_wrap_are_refused(case):
    with pytest.raises(OverflowError, match=r"integers in data.*astype\(float\)"):
        start(*WRAPS[case])


@pytest.mark.filterwarnings("ignore:.*loses digits")
@pytest.mark.parametrize("case", FITS)
def test_integers_that_fit_are_taken(case):
    assert start(*FITS[case]).value.shape == ()


def test_a_branch_that_is_not_taken_may_be_undefined_for_a_sparse_row():
    def loss(w, example):
        def logged():  # NaN for a negative target
            return squared_error(w, example) * jnp.sqrt(example[1])

        return jax.lax.cond(example[1] > 0, logged, lambda: squared_error(w, example))

    root = np.sqrt(np.where(Y > 0, np.sqrt(abs(Y)), 1))
    for x in (X, sparse.csr_array(X)):
        found = sls.minimize(loss, np.zeros(3), (x, Y)).params
        np.testing.assert_allclose(found, least_squares(root[:, None] * X, root * Y), atol=1e-3)
