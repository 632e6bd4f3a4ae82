"""The objective and the optimum of a linear model, in NumPy and float64.

Nothing here is shared with a solver under test. Weights are one matrix, with a row for each column
of the design and a column for each score.
"""

from typing import NamedTuple

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.sparse.linalg
from scipy.special import expit, logsumexp, softmax

_DIRECT = 100  # parameters up to which Newton's equations are solved by elimination
_ACCURACY = 1e-9  # of an optimum, relative to the loss. The benchmark judges at 1e-4


def losses(kind, z, y):
    if kind == "softmax":
        return logsumexp(z, 1) - z[np.arange(len(y)), y]
    z = z[:, 0]
    if kind == "squares":
        return (z - y) ** 2
    return (np.logaddexp(0, z) if kind == "logistic" else np.exp(z)) - y * z


def derivatives(kind, z, y):
    """By the scores: the gradient, the Hessian's diagonal, and the product with the Hessian."""
    if kind == "softmax":
        p = softmax(z, 1)
        first = p - np.eye(z.shape[1])[y]
        return first, p * (1 - p), lambda v: p * (v - (p * v).sum(1, keepdims=True))
    if kind == "squares":
        first, second = 2 * (z - y[:, None]), np.full_like(z, 2)
    elif kind == "logistic":
        first, second = expit(z) - y[:, None], expit(z) * expit(-z)
    else:
        first, second = np.exp(z) - y[:, None], np.exp(z)
    return first, second, lambda v: second * v


class Model(NamedTuple):
    kind: str
    design: np.ndarray  # its last column is the intercept's
    y: np.ndarray
    ridge: np.ndarray  # a column: the penalty is Σ ridge · w² / 2

    @property
    def shape(self):
        return self.design.shape[1], int(self.y.max()) + 1 if self.kind == "softmax" else 1

    def value(self, w):
        with np.errstate(all="ignore"):
            return losses(self.kind, self.design @ w, self.y).mean() + np.sum(self.ridge * w**2) / 2

    def gradient(self, w):
        first = derivatives(self.kind, self.design @ w, self.y)[0]
        return self.design.T @ first / len(self.y) + self.ridge * w

    def newton_step(self, w, gradient):
        _, second, product = derivatives(self.kind, self.design @ w, self.y)
        diagonal = (self.design**2).T @ second / len(self.y) + self.ridge
        unit = np.where(diagonal > 0, diagonal, 1) ** -0.5

        def scaled_hessian(flat):
            v = unit * flat.reshape(w.shape)
            image = self.design.T @ product(self.design @ v) / len(self.y) + self.ridge * v
            return (unit * image).ravel() + 1e-13 * flat  # softmax has directions with no effect

        target = -(unit * gradient).ravel()
        if w.size <= _DIRECT:
            step = np.linalg.solve([scaled_hessian(row) for row in np.eye(w.size)], target)
        else:
            operator = scipy.sparse.linalg.LinearOperator(
                (w.size,) * 2, scaled_hessian, dtype=float
            )
            step = scipy.sparse.linalg.cg(operator, target, rtol=1e-3, maxiter=500)[0]
        return unit * step.reshape(w.shape)


def optimum(model):
    """By an orthogonal factorisation for least squares, and otherwise by Newton's method."""
    rows, columns = model.design.shape
    if model.kind == "squares" and columns < rows:
        design = np.vstack([model.design, np.diag(np.sqrt(model.ridge[:, 0] * rows / 2))])
        target = np.append(model.y, np.zeros(columns))
        return model.value(scipy.linalg.lstsq(design, target, lapack_driver="gelsy")[0][:, None])
    if not model.ridge.any():
        model = model._replace(design=np.linalg.qr(model.design)[0])
    w = np.zeros(model.shape)
    value = model.value(w)
    for _ in range(200):
        gradient = model.gradient(w)
        step = model.newton_step(w, gradient)
        remaining = -np.sum(gradient * step)
        length = _step_length(lambda t, w=w, step=step: model.value(w + t * step), value, remaining)
        if not length:
            break
        w = w + length * step
        value = model.value(w)
    _require_accurate(remaining, value)
    return value


def _step_length(along, value, slope):
    """Long steps count too: an outlier's curvature can hold Newton's own step to a crawl."""
    lengths = [t for t in 0.5 ** np.arange(40) if t == 1 or t * slope > 1e-14 * abs(value)]
    length = next((t for t in lengths if along(t) < value), 0)
    while length and along(2 * length) < along(length):
        length *= 2
    return length


def constrained_optimum(model, lower, upper, l1):
    """With bounds that admit zero and an L1 penalty, for a model that has a ridge."""
    shape, zero = model.shape, np.zeros(model.shape)

    def of_parts(flat):
        """w = u − v. The term u·v, which is zero at the optimum, stops both from drifting up."""
        u, v = flat.reshape(2, *shape)
        gradient = model.gradient(u - v)
        value = model.value(u - v) + np.sum(l1 * (u + v) + u * v / 10)
        return value, np.ravel([l1 + gradient + v / 10, l1 - gradient + u / 10])

    limits = np.ravel([upper + zero, zero - lower])
    parts = np.zeros_like(limits)
    for _ in range(8):  # L-BFGS-B can stop early
        found = scipy.optimize.minimize(
            of_parts,
            parts,
            jac=True,
            method="L-BFGS-B",
            bounds=scipy.optimize.Bounds(0, limits),
            options={"maxcor": 30, "ftol": 0, "gtol": 1e-9},
        )
        parts = found.x
    projected = np.clip(found.x - found.jac, 0, limits) - found.x
    _require_accurate(projected @ projected / model.ridge[0, 0], found.fun)
    return found.fun


def _require_accurate(remaining, value):
    if not abs(remaining) <= _ACCURACY * abs(value):
        raise RuntimeError(f"The reference optimum {value} is uncertain by {remaining:.1e}.")
