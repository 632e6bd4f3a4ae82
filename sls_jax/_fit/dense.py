"""The whole Hessian as a model, from one block of products.

The products are taken along the previous eigenvectors. Along a flat direction the large terms then
cancel before the examples are summed, so float32 resolves eigenvalues far below its epsilon.
"""

from collections.abc import Callable

import jax
import numpy as np

from sls_jax._core.backend import eigh, namespace, select, varying_as, while_loop
from sls_jax._fit.model import Model

Times = Callable[[jax.Array], jax.Array]  # the Hessian times each row

_RESCALE = 4  # a scale is kept until it is this far off, since a new one spoils the eigenvectors
_FADED = 64  # the most that a scale may lag behind
_CONDITIONED = 1e3  # epsilons: an eigenvalue that any basis resolves


def measure(times: Times, x: jax.Array, free: jax.Array, previous: Model) -> Model:
    xp, eps = namespace(x), np.finfo(x.dtype).eps
    identity = xp.eye(len(x), dtype=x.dtype)
    scale, basis = previous.scale, select(previous.dense, previous.Q, identity)
    products = scale[None] * times((free * scale)[None] * basis)
    finite = xp.isfinite(products)
    products = xp.where(free[None], xp.where(finite, products, 0), basis)

    hessian = basis.T @ products
    diagonal = xp.where((products != 0).any(0), _diagonal(abs(hessian)), 0)
    change = xp.where(diagonal > 0, diagonal, 1) ** -0.5
    # A parameter whose curvature fades must not be free to leap.
    change = xp.where(
        previous.dense, xp.minimum(change, xp.maximum(_RESCALE, change / _FADED)), change
    )
    rescaled = (xp.maximum(change, 1 / change) >= _RESCALE).any()
    change = xp.where(rescaled, change, 1)
    matrix = select(rescaled, change[:, None] * hessian * change[None], products @ basis.T)

    # In falling order, the next matrix is graded so that LAPACK keeps its small eigenvalues.
    rotation = eigh(matrix)[1].T[::-1]
    eigenvalues = xp.sum(rotation @ matrix * rotation, 1)
    noise = eps * abs(matrix) + abs(matrix - matrix.T)
    rounding = xp.sum(abs(rotation) @ noise * abs(rotation), 1)
    # Where the loss's own terms cancel, all flat directions share that noise.
    slight = abs(eigenvalues) < eps
    rounding = xp.maximum(rounding, slight * (slight * rounding).max())
    Q, scale = select(rescaled, rotation, rotation @ basis), scale * change
    same_basis = previous.dense & ~rescaled & (free == previous.free).all()
    conditioned = abs(eigenvalues).min() > _CONDITIONED * eps
    return Model(
        scale=scale,
        Q=Q,
        eigenvalues=eigenvalues,
        errors=2 * rounding + eps**2 * abs(eigenvalues).max(),
        lowest=eigenvalues.min(),
        diagonal=diagonal * change * change,
        xHx=abs(eigenvalues) @ (Q @ (free * x / scale)) ** 2,
        free=free,
        dense=xp.bool_(True),
        resolved=(same_basis | conditioned) & (finite | ~free[None]).all(),
        products=xp.int32(len(x)),
    )


def resolved(times: Times, x: jax.Array, free: jax.Array) -> Model:
    """A model with no previous one. A few turns give the scale, the basis and its eigenvalues."""

    def unresolved(model: Model) -> jax.Array:
        return ~model.resolved & (model.products < 4 * len(x))

    def again(model: Model) -> Model:
        return measure(times, x, free, model)._replace(products=model.products + len(x))

    # Under `shard_map`, the model differs between devices wherever x does.
    return while_loop(unresolved, again, varying_as(x[0] > 0, Model.empty(x, len(x))))


def _diagonal(sizes: jax.Array) -> jax.Array:
    """At a saddle the diagonal can vanish, so the row's other entries count too."""
    xp, largest = namespace(sizes), sizes.max(0)
    by_row = (sizes * (sizes / xp.where(largest > 0, largest, 1)[None])).max(1)
    return xp.maximum(by_row, xp.diagonal(sizes))
