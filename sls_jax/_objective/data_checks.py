"""The checks that each array of data goes through, whichever way it came in."""

import re
import warnings
from collections.abc import Sequence
from numbers import Number
from typing import Any

import jax
import numpy as np
from scipy import sparse

from sls_jax._core import trees

_ROWS_SAMPLED = 128
_MAX_ROUNDING = 2.0**-12  # of a column's range: half of float32's digits
_TEXT_OR_DATE = re.compile("date|time|duration|period|string|utf8|binary|categorical|enum", re.I)
_ENCODE = "Encode text and dates as numbers, and fill in or drop missing entries."


class Table(np.ndarray):
    """The values of a data frame. Its labels stay with them, for messages."""

    labels: Sequence[Any] | None = None


def name_of(path: Any) -> str:
    return f"data{jax.tree_util.keystr(path)}"


def device_dtype(leaf: Any) -> Any:
    dtype = leaf.dtype.newbyteorder("=") if isinstance(leaf, np.ndarray) else leaf.dtype
    return jax.dtypes.canonicalize_dtype(dtype, allow_extended_dtype=True)


def as_array(name: str, leaf: Any, first_row: int = 0) -> Any:
    """A JAX array, a NumPy array of numbers, or a CSR matrix. Only the last is checked in full."""
    if sparse.issparse(leaf):
        return _as_csr(name, leaf, first_row)
    labels, dtypes = _columns(leaf)
    _refuse_text_and_dates(name, dtypes, labels)
    if labels and {"b"} < {getattr(dtype, "kind", "O") for dtype in dtypes} <= set("biuf"):
        leaf = leaf.to_numpy(float, na_value=np.nan)  # or pandas would box every entry
    array: Any = leaf if isinstance(leaf, jax.Array | np.memmap | Table) else np.asarray(leaf)
    if array.ndim == 0:
        raise ValueError(
            f"{name} is a {type(leaf).__name__} with no first axis to count examples along. Turn "
            "lists into NumPy arrays, wrap a data loader in iter(), and pass constants in `args`."
        )
    if isinstance(array, jax.Array):
        return array
    if array.dtype.names:
        raise TypeError(
            f"{name} is an array of records. Pass its fields as a dict: "
            "{field: records[field] for field in records.dtype.names}."
        )
    if isinstance(leaf, np.ma.MaskedArray) and np.ma.is_masked(leaf):
        place = _place(_first(np.ma.getmaskarray(leaf)), None, first_row)
        raise ValueError(
            f"{name} has a masked entry in {place}. Drop that row, or fill it in with "
            ".filled(value). If the loss should ignore the entry, pass the mask as another array."
        )
    _refuse_text_and_dates(name, [array.dtype], None)
    if array.dtype.kind == "O":
        array = _as_numbers(name, array, labels, first_row)
    if labels is not None:
        array = array.view(Table)
        array.labels = labels
    return array


def checked_rows(name: str, leaf: Any, rows: slice, dtype: Any, first_row: int = 0) -> np.ndarray:
    """Some rows in the `device_dtype`, which threads cannot look up: float64 is set by thread."""
    given = np.asarray(leaf)[rows]
    with np.errstate(over="ignore"):
        cast = np.ascontiguousarray(given, dtype)
    good = np.isfinite(cast) if trees.is_inexact(given) else cast == given
    if not good.all():
        index = _first(~good)
        raise _bad_entry(name, leaf, index, given[index], first_row + (rows.start or 0))
    return cast


def _bad_entry(name: str, leaf: Any, index: Sequence[int], value: Any, first_row: int = 0) -> Any:
    place = _place(index, getattr(leaf, "labels", None), first_row)
    if np.isfinite(value):
        return ValueError(
            f"{name} has {value} in {place}, which is too large for JAX's 32 bits. Subtract an "
            "offset or change the unit, or turn on float64 with jax_enable_x64."
        )
    return ValueError(
        f"{name} has {'a NaN' if np.isnan(value) else 'an inf'} in {place}. Drop that row or fill "
        "it in. If the loss should ignore the entry, make it zero and pass a mask."
    )


class Rounding:
    """Compares what float32 takes from each column with the column's range, on a few rows."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.labels: Sequence[Any] | None = None
        self.low: Any = np.inf
        self.high: Any = -np.inf
        self.error: Any = 0.0

    def see(self, leaf: Any) -> "Rounding":
        """Integers count too: they reach the loss whole, but are rounded when they meet a float."""
        wide = leaf.dtype.itemsize > 4 or (leaf.dtype.itemsize == 4 and leaf.dtype.kind != "f")
        if leaf.dtype.kind in "iuf" and wide and jax.dtypes.canonicalize_dtype(float) == "float32":
            rows = np.asarray(leaf)[:: 1 + len(leaf) // _ROWS_SAMPLED].astype(float)
            self.labels = getattr(leaf, "labels", None)
            self.low = np.minimum(self.low, rows.min(0))
            self.high = np.maximum(self.high, rows.max(0))
            self.error = np.maximum(self.error, abs(rows.astype(np.float32) - rows).max(0))
        return self

    def warn(self) -> None:
        spread = np.asarray(self.high - self.low)
        varies = spread > 64 * np.finfo(float).eps * abs(self.high)  # by more than round-off
        harmed = varies & (self.error > _MAX_ROUNDING * spread)
        if harmed.any():
            index, others = _first(harmed), harmed.sum() - 1
            warnings.warn(
                f"{self.name}{_column(index, self.labels)} loses digits in float32: its values, "
                f"near {np.asarray(self.high)[index]:.3g}, span {spread[index]:.2g} and are "
                f"rounded by up to {np.asarray(self.error)[index]:.2g}"
                f"{f' (and so do {others:,} more columns)' if others else ''}. Centre the column "
                "by subtracting its mean, or use float64 with jax_enable_x64.",
                stacklevel=2,
            )


def _columns(leaf: Any) -> tuple[list[Any] | None, Sequence[Any]]:
    """Their labels, if it is a frame, and their dtypes, if it is not yet an array."""
    if hasattr(type(leaf), "num_rows"):  # Arrow. A pandas frame has an attribute for each column
        return leaf.column_names, leaf.schema.types
    if hasattr(leaf, "columns"):
        return list(leaf.columns), leaf.dtypes
    return None, [] if trees.is_array(leaf) else [getattr(leaf, "dtype", getattr(leaf, "type", ""))]


def _refuse_text_and_dates(name: str, dtypes: Sequence[Any], labels: Sequence[Any] | None) -> None:
    """By the dtype, since a frame turns a date into a number, and NumPy does so with "02139"."""
    for index, dtype in enumerate(dtypes):
        if getattr(dtype, "kind", "") in set("SUTmM") or _TEXT_OR_DATE.search(str(dtype)):
            raise TypeError(
                f"{name}{_column([index], labels) if labels else ''} is not numbers: its dtype is "
                f"{dtype}. {_ENCODE}"
            )


def _as_numbers(name: str, objects: np.ndarray, labels: Any, first_row: int) -> np.ndarray:
    kinds = set(map(type, objects.flat)) - {type(None)}  # None becomes NaN, and is reported as that
    numbers = {kind for kind in kinds if issubclass(kind, Number | np.bool_)} - {np.timedelta64}
    if not (wrong := kinds - numbers):
        return objects.astype(float)
    index = next(i for i, entry in np.ndenumerate(objects) if type(entry) in wrong)
    raise TypeError(
        f"{name} is not all numbers: it has {objects[index]!r:.50} in "
        f"{_place(index, labels, first_row)}. {_ENCODE}"
    )


def _as_csr(name: str, matrix: Any, first_row: int) -> Any:
    if matrix.ndim != 2:
        raise ValueError(f"{name} is sparse with shape {matrix.shape}. Make it a matrix, or dense.")
    csr = sparse.csr_array(matrix)
    csr = csr if trees.is_inexact(csr) else csr.astype(float)
    with np.errstate(over="ignore"):
        good = np.isfinite(np.asarray(csr.data, device_dtype(csr)))
    if not good.all():
        (entry,) = _first(~good)
        row = int(np.searchsorted(csr.indptr, entry, "right")) - 1
        raise _bad_entry(name, csr, (row, csr.indices[entry]), csr.data[entry], first_row)
    return csr


def _first(flags: np.ndarray) -> tuple[int, ...]:
    return tuple(map(int, np.unravel_index(np.argmax(flags), flags.shape)))


def _place(index: Sequence[int], labels: Sequence[Any] | None, first_row: int) -> str:
    return f"row {first_row + index[0]}{_column(index[1:], labels)}"


def _column(index: Sequence[int], labels: Sequence[Any] | None) -> str:
    if len(index) != 1:
        return f", entry {tuple(map(int, index))}" if len(index) else ""
    return f", column {index[0]}" if labels is None else f", column {labels[index[0]]!r}"
