"""Data as users hold it: frames of three libraries, and losses that branch."""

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


def test_a_column_may_be_called_num_rows():
    frame = pd.DataFrame({"num_rows": [1.0, 2.0, 3.0], "seconds": [2.0, 4.0, 6.0]})
    result = sls.minimize(lambda w, row: (w * row["num_rows"] - row["seconds"]) ** 2, 0.0, frame)
    assert result.params == pytest.approx(2, 1e-4)


def test_a_branch_that_is_not_taken_may_be_undefined_for_a_sparse_row():
    def loss(w, example):
        def logged():  # NaN for a negative target
            return squared_error(w, example) * jnp.sqrt(example[1])

        return jax.lax.cond(example[1] > 0, logged, lambda: squared_error(w, example))

    root = np.sqrt(np.where(Y > 0, np.sqrt(abs(Y)), 1))
    for x in (X, sparse.csr_array(X)):
        found = sls.minimize(loss, np.zeros(3), (x, Y)).params
        np.testing.assert_allclose(found, least_squares(root[:, None] * X, root * Y), atol=1e-3)
