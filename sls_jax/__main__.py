"""Fit logistic or softmax regression, with no learning rate and no batch size."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special

from sls_jax._core import optional_imports
from sls_jax._core.result import Result, Status
from sls_jax._linear import models
from sls_jax._solve.plan import check_limits
from sls_jax.methods._names import METHODS


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parser().parse_args(arguments)
    try:
        check_limits(options.max_passes, None, options.tol)
        x, labels = _load(options.file)
        (count, width), classes = x.shape, labels.max() + 1
        name = options.file or "digits"
        print(f"{name}: {count:,} examples, {width:,} features, {classes} classes", flush=True)
        result = models.fit(
            models.log_loss,
            x,
            labels,
            weights=np.ones(count),
            l2=0.5,
            intercept=np.zeros(() if classes == 2 else classes),
            method=options.method,
            max_passes=options.max_passes,
            tol=options.tol,
        )
    except (ValueError, ModuleNotFoundError) as error:
        sys.exit(f"error: {error}")
    _report(result, options.method, x, labels)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m sls_jax",
        description=__doc__,
        epilog="The loss is the mean cross-entropy plus |w|^2 / 2N, without the intercept.",
    )
    parser.add_argument(
        "file",
        nargs="?",
        type=Path,
        metavar="FILE",
        help="a LIBSVM file: plain, .gz, .bz2 or .xz (default: scikit-learn's digits)",
    )
    parser.add_argument(
        "--method",
        default="auto",
        choices=METHODS,
        metavar="NAME",
        help="%(choices)s (default: %(default)s)",
    )
    parser.add_argument(
        "--max-passes",
        type=float,
        default=1000,
        metavar="N",
        help="the budget, in passes over the data (default: %(default)s)",
    )
    parser.add_argument(
        "--tol", type=float, default=1e-10, help="the relative gap to reach (default: %(default)s)"
    )
    return parser


def _load(path: Path | None) -> tuple[Any, np.ndarray]:
    with optional_imports.needed("sklearn", "sklearn"):
        from sklearn.datasets import load_digits

        from sls_jax._linear import libsvm
    if path is not None:
        return libsvm.read(path)
    pixels, labels = load_digits(return_X_y=True)
    return pixels / 16, labels


def _report(result: Result, method: str, x: Any, labels: np.ndarray) -> None:
    # `result.value` is only an estimate if the run ended on a sample.
    w, b = result.params
    scores = x @ w + b
    if scores.ndim == 1:
        scores = np.column_stack([np.zeros_like(scores), scores])
    errors = -special.log_softmax(scores, 1)[np.arange(len(labels)), labels]
    remedies = {
        Status.BUDGET: "Raise --max-passes, or loosen --tol.",
        Status.STALLED: "The loss stopped falling. Loosen --tol, or try another --method.",
        Status.INTERRUPTED: "This is the run so far.",
    }
    print(f"method    {method}")
    print(f"status    {result.status}. {remedies.get(result.status, result.status.advice)}")
    print(f"loss      {errors.mean() + np.sum(w**2) / (2 * len(labels)):.10g}")
    print(f"accuracy  {np.mean(scores.argmax(1) == labels):.2%} on the training data")
    print(f"passes    {result.passes:,.1f} in {len(result.history.value):,} trials")


if __name__ == "__main__":
    main()
