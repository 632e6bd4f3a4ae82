"""Read a classification problem from a LIBSVM file."""

import bz2
import codecs
import gzip
import io
import lzma
import zlib
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.datasets import load_svmlight_file

from sls_jax._linear import features

_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_FEW_CLASSES, _MAX_CLASSES = 10, 1000
_MAX_WEIGHTS = 2**22  # a fit holds a few dozen copies
_FORMAT = (
    "Each line must be a numeric label, then index:value pairs with rising whole indices below "
    "2^31, as in '-1 3:0.5 7:1'. A compressed file's name must end in .gz, .bz2 or .xz."
)


def read(path: Path) -> tuple[Any, np.ndarray]:
    """The columns that are in use, as a sparse matrix, and each row's class, counted from zero."""
    try:
        with _OPENERS.get(path.suffix.lower(), open)(path, "rb") as file:
            lines = file.read().removeprefix(codecs.BOM_UTF8).splitlines()
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise ValueError(
            f"Cannot read {path}: {reason}. Check the path, and that the file is complete and "
            "compressed as its name says."
        ) from None

    parsed = _parsed(lines)
    if parsed is None:
        number = _first_bad_line(lines)
        shown = repr(lines[number][:50])[1:]
        raise ValueError(f"Line {number + 1} of {path} is not LIBSVM data: {shown}. {_FORMAT}")
    x, y = parsed
    if x.nnz == 0:
        raise ValueError(f"{path} holds no features. {_FORMAT}")
    x, _ = features.without_empty_columns(x)
    classes, labels, counts = np.unique(y, return_inverse=True, return_counts=True)
    if len(classes) == 1:
        raise ValueError(
            f"Every label in {path} is {y[0]:g}. Give a file with two or more classes."
        )
    # Classes repeat. Among prices or counts, many values occur only once.
    scattered = len(classes) > _FEW_CLASSES and np.mean(counts == 1) > 1 / 4
    if scattered or len(classes) > _MAX_CLASSES or (len(classes) > 2 and np.any(classes % 1)):
        raise ValueError(
            f"{path} has {len(classes):,} different labels, which look like a regression target. "
            f"The demo takes up to {_MAX_CLASSES:,} whole-numbered classes, most of them with "
            "several examples. For regression, use sls_jax.sklearn.LineSearchRegressor."
        )
    weights = x.shape[1] * (1 if len(classes) == 2 else len(classes))
    if weights > _MAX_WEIGHTS:
        raise ValueError(
            f"{path} needs {weights:,} weights, and the demo fits at most {_MAX_WEIGHTS:,}. Drop "
            "rare features or classes."
        )
    return x, labels


def _parsed(lines: list[bytes]) -> tuple[Any, np.ndarray] | None:
    try:
        x, y = load_svmlight_file(io.BytesIO(b"\n".join(lines)), zero_based=True)
    except (ValueError, OverflowError):
        return None
    return (x, y) if np.isfinite(x.data).all() and np.isfinite(y).all() else None


def _first_bad_line(lines: list[bytes]) -> int:
    """By bisection, because the parser does not say."""
    low, high = 0, len(lines)
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if _parsed(lines[low:middle]) is None else (middle, high)
    return low
