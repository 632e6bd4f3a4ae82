"""A small linear model as a problem for Newton's method. Its Hessian XᵀDX is one matrix product.

Only the loss's derivatives in the score are compiled, so folds and penalties share one program.
"""

import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sls_jax._core.result import Result, Status
from sls_jax._fit import finish, hessian, table
from sls_jax._fit.finish import Finish
from sls_jax._fit.problem import Problem
from sls_jax._objective import loss_checks, programs
from sls_jax._objective.constraints import Constraints
from sls_jax._objective.sparse_rows import standard_size
from sls_jax._solve import record

_MOST_PARAMETERS = 128
_MOST_WORK = 2**30  # products in one Hessian. Beyond that, sampling the rows is quicker


def suits(rows: int, parameters: int) -> bool:
    return parameters <= _MOST_PARAMETERS and rows * parameters**2 <= _MOST_WORK


def problem_of(
    loss: Callable[..., jax.Array],
    x: np.ndarray,
    y: np.ndarray,
    shares: np.ndarray,
    l2: np.ndarray,
    l1: np.ndarray,
) -> Problem:
    """Σ share·loss(x·w, y) + Σ l2·w² + Σ l1·|w|. Use it in a float64 scope."""
    count, shape, ridge = len(x), l2.shape, l2.ravel()
    score, target = (jax.ShapeDtypeStruct(array.shape[1:], array.dtype) for array in (l2, y))
    program, values, _ = loss_checks.traced(loss, score, target, ())
    # Spare rows repeat real ones, so that similar folds share their compiled code.
    rows = np.arange(standard_size(count, 64)) % count
    given = jax.device_put((y[rows], values))
    latest: dict[str, Any] = {}

    def derivatives(w: np.ndarray) -> list[np.ndarray]:
        if not np.array_equal(w, latest.get("w", ())):
            found = programs.compiled(_derivatives, program)((x @ w.reshape(shape))[rows], *given)
            latest.update(w=w, found=[(np.asarray(part)[:count].T * shares).T for part in found])
        return latest["found"]

    def evaluate(w: Any) -> tuple[Any, Any, Any]:
        losses, slopes, _ = derivatives(w)
        gradient = (x.T @ slopes).ravel() + 2 * ridge * w
        return losses.sum() + ridge @ w**2, gradient, count * losses.std()

    def products(w: Any, vectors: Any) -> Any:
        D = derivatives(w)[2]
        if not np.array_equal(D, latest.get("D", ())):  # it stays the same in least squares
            latest.update(D=D, matrix=_gram(x, D))
        found = vectors @ latest["matrix"]
        # The matrix has rounded away the curvature of flat directions, which the rows still show.
        separate = vectors**2 @ abs(np.diag(latest["matrix"]))
        flat = abs(np.sum(found * vectors, 1)) < np.finfo(float).eps ** 0.5 * separate
        scores = x @ vectors[flat].reshape(-1, x.shape[1], D.shape[1])
        found[flat] = (x.T @ np.einsum("nkl,vnl->vnk", D, scores)).reshape(-1, len(w))
        return found + 2 * ridge[None] * vectors

    edge: Any = np.full(len(ridge), np.inf)
    constraints = Constraints(-edge, edge, l1.ravel()) if l1.any() else None  # type: ignore[arg-type]
    return Problem(evaluate, products, constraints, len(ridge))


@np.errstate(all="ignore")
def fit(problem: Problem, start: Any, tol: float, count: int) -> Result:
    """With the history of a run of `minimize` on `count` rows."""
    began, log = time.perf_counter(), []
    now, room = Finish.at(problem, start), table.alone_passes(problem.size)
    while now.running and now.descent.passes + now.least_passes <= room:
        before, now = now, finish.move(problem, now, np.float64(tol), room)
        if before.descent.descending and not now.probing:
            search, slope = now.descent.search, problem.active_set(before.best).gradient
            reals = now.best.value, np.linalg.norm(slope), search.alpha, search.delta
            counts = count, count, record.outcome_of(search), int(now.descent.passes) * count
            log.append((*reals, *counts, time.perf_counter() - began))
    status = Status.BUDGET if now.running else list(Status)[int(now.status)]
    samples = int(now.descent.passes) * count
    return record.result_of(log, now.best.x, now.best.value, status, samples, count)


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
