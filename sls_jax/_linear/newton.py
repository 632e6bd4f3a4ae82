"""A small linear model by Newton's method. Its Hessian XᵀDX takes one matrix product.

Only the loss's derivatives in the score are compiled. The steps and the certificate are `argmin`'s.
"""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sls_jax._core import backend
from sls_jax._core.result import Result, Status
from sls_jax._fit import hessian
from sls_jax._objective import loss_checks, programs
from sls_jax._objective.constraints import Constraints
from sls_jax._objective.sparse_rows import standard_size
from sls_jax._solve import record
from sls_jax._stopping.certificate import MOST_DENSE, Verdict, certify
from sls_jax._stopping.site import Landscape
from sls_jax.methods import _newton

_MOST_WORK = 2**30  # products in one Hessian. Beyond that, sampling the rows is quicker
_CLEAR = 1e-3  # of its length: what is left of each column once the earlier ones are taken out


def suits(rows: int, parameters: int) -> bool:
    return parameters <= MOST_DENSE and rows * parameters**2 <= _MOST_WORK


def fit(
    loss: Callable[..., jax.Array],
    x: np.ndarray,
    y: np.ndarray,
    shares: np.ndarray,
    start: np.ndarray,
    l2: np.ndarray,
    l1: np.ndarray,
    tol: float,
) -> Result:
    """Minimise Σ share·loss(x·w, y) + Σ l2·w² + Σ l1·|w|. Call it in a float64 scope."""
    count, shape, ridge = len(x), start.shape, l2.ravel()
    score, target = (jax.ShapeDtypeStruct(array.shape[1:], array.dtype) for array in (start, y))
    program, values, _ = loss_checks.traced(loss, score, target, ())
    # Spare rows repeat real ones, so that similar folds share their compiled code.
    rows = np.arange(standard_size(count, 64)) % count
    given = jax.device_put((y[rows], values))
    latest: dict[str, Any] = {}

    def at(w: np.ndarray) -> list[np.ndarray]:
        if not np.array_equal(w, latest.get("w", ())):
            found = programs.compiled(_derivatives, program)((x @ w.reshape(shape))[rows], *given)
            latest.update(w=w, found=[(np.asarray(part)[:count].T * shares).T for part in found])
        return latest["found"]

    def evaluate(w: Any) -> tuple[Any, Any]:
        losses, slopes, _ = at(w)
        return losses.sum() + ridge @ w**2, (x.T @ slopes).ravel() + 2 * ridge * w

    def hessian_at(w: Any) -> Any:
        curvatures = at(w)[2]
        if not np.array_equal(curvatures, latest.get("curvatures", ())):  # as in least squares
            latest.update(curvatures=curvatures, matrix=_gram(x, curvatures) + np.diag(2 * ridge))
        matrix = latest["matrix"]

        def times(vectors: np.ndarray, some: int) -> np.ndarray:
            if some == len(w):
                return vectors @ matrix
            # The matrix has rounded away the flat directions that the certificate asks about.
            scores = x @ vectors[:some].reshape(some, len(start), -1)
            scores = np.einsum("nkl,vnl->vnk", curvatures, scores)
            found = 2 * ridge * vectors
            found[:some] += (x.T @ scores).reshape(some, -1)
            return found

        return times

    log: list[Any] = []
    edge, began = np.full(start.size, np.inf), time.perf_counter()
    constraints = Constraints(-edge, edge, l1.ravel()) if l1.any() else None  # type: ignore[arg-type]

    def note(before: _newton.Descent, now: _newton.Descent) -> None:
        search, face = now.search, landscape.face(before.at.x, before.at.gradient)
        reals = now.at.value, np.linalg.norm(face.gradient), search.alpha, search.delta
        counts = count, count, record.outcome_of(search), int(now.passes) * count
        log.append((*reals, *counts, time.perf_counter() - began))

    landscape = Landscape(evaluate, hessian_at, constraints, start.size)
    with np.errstate(all="ignore"):
        room = _newton.STEPS * (start.size + 5)
        end = _newton.descend(landscape, start.ravel(), np.float64(tol), room, note, _examine)  # type: ignore[arg-type]
    status, samples = list(Status)[int(end.status)], int(end.passes) * count
    return record.result_of(log, end.at.x.reshape(shape), end.at.value, status, samples, count)


def _examine(landscape: Landscape, at: Any, tolerance: Any, room: int) -> Verdict:
    """Far from the end, a plainly positive Hessian needs no eigenvectors and no certificate."""
    if landscape.constraints is None:
        matrix = landscape.hessian(at.x)(np.eye(landscape.size), landscape.size)  # type: ignore[arg-type]
        factor, units = backend.cholesky(matrix), np.sqrt(np.diag(matrix))
        whitened = backend.solve_lower(factor, at.gradient)
        gap = whitened @ whitened / 2
        if np.all(np.diag(factor) > _CLEAR * units) and gap > tolerance.resolution:
            step = -backend.solve_lower(factor, whitened, transposed=True)
            none: Any = Verdict.none(at.x)._replace(gap=gap, parts=step[None])
            return none._replace(status=Status.STALLED.code, units=units, passes=landscape.size)
    return certify(landscape, at, tolerance, room)


def _derivatives(loss: Any, scores: jax.Array, targets: jax.Array, values: Any) -> Any:
    def of_row(score: jax.Array, target: jax.Array) -> Any:
        def of_scores(flat: jax.Array) -> jax.Array:
            return loss(flat.reshape(score.shape), target, values)

        value, slope = jax.value_and_grad(of_scores)(score.ravel())
        times = hessian.product(of_scores, score.ravel())
        return value, slope, jax.vmap(times)(jnp.eye(score.size))

    return jax.vmap(of_row)(scores, targets)


def _gram(x: np.ndarray, curvatures: np.ndarray) -> np.ndarray:
    width, scores = x.shape[1], curvatures.shape[1]
    matrix = np.zeros((width, scores, width, scores))
    for i, j in zip(*np.triu_indices(scores), strict=True):
        if (column := curvatures[:, i, j, None]).min() >= 0:
            scaled = x * np.sqrt(column)
            block = scaled.T @ scaled  # NumPy sees the symmetry, and does half of the work
        else:
            block = x.T @ (x * column)
        matrix[:, i, :, j] = matrix[:, j, :, i] = block
    return matrix.reshape(width * scores, -1)
