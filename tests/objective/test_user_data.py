"""Every way in goes through the same checks. Most tests stop before anything is compiled."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import sparse

from sls_jax._objective import precision, user_data
from sls_jax._objective.chunks import Chunking

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SEED = np.array([0, 7], np.uint32)
ROWS = 1000
X = np.random.default_rng(0).normal(size=(ROWS, 3))
LABELS = ["age", "price", "when"]


def batches(x, size=300):
    return (x[start : start + size] for start in range(0, x.shape[0], size))


def memory_map(x, folder):
    np.save(folder / "x.npy", x)
    return np.load(folder / "x.npy", mmap_mode="r")


WAYS = {
    "array": lambda x, _: x,
    "memory map": memory_map,
    "batches": lambda x, _: batches(x),
    "batches of one row": lambda x, _: batches(x, 1),
    "frame": lambda x, _: pd.DataFrame(x, columns=LABELS),
    "batches of frames": lambda x, _: batches(pd.DataFrame(x, columns=LABELS)),
}
MORE_WAYS = {
    "device": lambda x, _: jnp.asarray(x),
    "two devices": lambda x, _: jax.device_put(
        x, jax.NamedSharding(jax.sharding.Mesh(jax.devices()[:2], "rows"), jax.P("rows"))
    ),
    "sparse": lambda x, _: sparse.csc_matrix(x),
    "sparse batches": lambda x, _: batches(sparse.csr_array(x)),
}


def opened(data, max_rows=None):
    _, data, _ = user_data.prepared(None, data, (), max_rows)
    return user_data.open_source(data, SEED, Chunking(user_data.length(data), 4, 16, 16))


def rows_of(data):
    """What the loss would see, in the order in which it would see it."""
    source, _alive = opened(data)
    fields = vars(source) | {"data": jax.tree.map(lambda leaf: leaf[0], source.data)}
    batch, present = jax.jit(lambda s: jax.lax.map(s.read, jnp.arange(4)))(type(source)(**fields))
    return jax.tree.map(lambda leaf: np.asarray(leaf)[np.asarray(present)], batch)


def with_entry(value, dtype=float):
    x = (100 * X).astype(dtype)
    x[734, 1] = value
    return x


def column_in(way, number):
    return f"column {LABELS[number]!r}" if "frame" in way else f"column {number}"


@pytest.mark.parametrize("way", WAYS | MORE_WAYS)
def test_a_nan_is_named_by_row_and_column(way, tmp_path):
    with pytest.raises(ValueError, match=f"data has a NaN in row 734, {column_in(way, 1)}"):
        opened((WAYS | MORE_WAYS)[way](with_entry(np.nan), tmp_path))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("value", [1e300, 1_700_000_000_000])
def test_a_number_beyond_32_bits_does_not_wrap(way, value, tmp_path):
    with pytest.raises(ValueError, match=f"row 734, {column_in(way, 1)}, which is too large"):
        opened(WAYS[way](with_entry(value, type(value)), tmp_path))


def test_the_pure_solver_checks_numpy_data_too():
    with pytest.raises(ValueError, match="row 734, column 1"):
        user_data.by_shard(with_entry(2**40, int), SEED, Chunking(ROWS, 4, 16, 16))


@pytest.mark.parametrize("split", [lambda x: x, batches])
def test_masked_entries_are_refused(split):
    with pytest.raises(ValueError, match="masked entry in row 734, column 1"):
        opened(split(np.ma.masked_equal(with_entry(-9999), -9999)))
    opened(split(np.ma.masked_equal(X, -9999)))


def test_what_is_no_number_is_named():
    frame = pd.DataFrame({"flag": X[:, 0] > 0, "age": pd.array(np.arange(ROWS), "Int64")})
    np.testing.assert_array_equal(user_data.as_arrays(frame), np.c_[X[:, 0] > 0, :ROWS])
    frame.loc[5, "age"] = None
    with pytest.raises(ValueError, match="NaN in row 5, column 'age'"):
        opened(frame)
    with pytest.raises(TypeError, match="'Oslo' in row 0, column 'city'"):
        opened(pd.DataFrame({"age": X[:, 0], "city": "Oslo"}, dtype=object))
    with pytest.raises(ValueError, match=r"data\['price'\] has an inf in row 734\."):
        opened(dict(pd.DataFrame(with_entry(np.inf), columns=LABELS)))
    with pytest.raises(TypeError, match="fields as a dict"):
        opened(pd.DataFrame(X).to_records())


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("dtype", [float, int])
def test_digits_lost_in_float32_are_named_once(way, dtype, tmp_path):
    x = (100 * X).astype(dtype)
    x[:, 2] = 1_700_000_000 + 60 * np.arange(ROWS)
    with pytest.warns(UserWarning, match=f"{column_in(way, 2)} loses.*Centre.*float64") as caught:
        opened(WAYS[way](x, tmp_path))
    assert len(caught) == 1
    with precision.float64(True):
        opened(WAYS[way](x, tmp_path))


@pytest.mark.parametrize("split", [lambda x: x, batches])
def test_ordinary_columns_do_not_warn(split):
    noise, steps = X[:, 0], np.arange(ROWS)
    columns = [
        2000 + steps % 20,  # years
        37.77 + 0.01 * noise,  # latitudes in one city
        1.7e9 + 3e4 * steps,  # a year of timestamps
        1e-12 * noise,
        1e12 * np.exp(noise),
        np.full(ROWS, 0.1),
        (0.1 + noise) - noise,  # constant but for round-off
    ]
    with warnings.catch_warnings(record=True, action="always") as caught:
        opened(split(np.column_stack(columns)))
    assert not caught


def test_a_budget_that_leaves_rows_unread_says_so():
    with pytest.warns(UserWarning, match="first 600 rows.*max_samples"):
        assert len(user_data.spool(batches(X), 500)) == 600
    assert len(user_data.spool(batches(X), 950)) == ROWS


def test_empty_batches_are_skipped():
    found = user_data.spool(iter([X[:0], X[:400], np.array([]), X[400:], X[:0]]), None)
    np.testing.assert_array_equal(found, X.astype(np.float32))
    with pytest.raises(ValueError, match="empty"):
        user_data.spool(iter([X[:0]]), None)


def test_batches_whose_columns_move_are_refused():
    frame = pd.DataFrame(X, columns=LABELS)
    with pytest.raises(ValueError, match="row 1000.*same order"):
        user_data.spool(iter([frame, frame[LABELS[::-1]]]), None)
    with pytest.raises(ValueError, match="sparse in some batches"):
        user_data.spool(iter([X, sparse.csr_array(X)]), None)


def test_data_on_the_host_keeps_every_bit_in_a_float64_scope(tmp_path):
    others = {
        "stamp": 1_700_000_000_000 + np.arange(ROWS),
        "wave": X[:, 0] + 1j * X[:, 1],
        "small wave": (X + 1j).astype(np.complex64),
        "flag": X > 0,
    }
    with precision.float64(True):
        expected = rows_of(others | {"x": X})
        found = rows_of(others | {"x": memory_map(X, tmp_path)})
    order = expected["stamp"] - 1_700_000_000_000
    assert sorted(order) == list(range(ROWS)) != list(order)
    for name, column in (others | {"x": X}).items():
        np.testing.assert_array_equal(expected[name], column[order], strict=True)
        np.testing.assert_array_equal(found[name], column[order], strict=True)
