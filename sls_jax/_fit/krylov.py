"""A model of the Hessian along two directions: Newton's step, and the flattest direction.

Newton's step is that of Nocedal and Wright, Numerical Optimization (2nd edition), Algorithm 7.1.

The flattest direction is a step of inverse iteration from an arbitrary vector. Conjugate gradients
cannot shrink a residual's part along a direction with no positive curvature. So a solve that ends
makes a saddle very unlikely. Compare Royer, O'Neill and Wright, arXiv:1803.02924.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import namespace, norm, once, padded, select, while_loop
from sls_jax._fit.arbitrary import arbitrary
from sls_jax._fit.conjugate_gradients import Iteration, Linear, conjugate_gradients
from sls_jax._fit.model import CANCELLING, CLEAR, Model
from sls_jax._fit.problem import Point, Problem
from sls_jax._fit.quasi_newton import Preconditioning
from sls_jax._objective.constraints import ActiveSet

LEAST_PRODUCTS = 3
SHIFT = 1e-4  # of the diagonal. It lets the search end where directions are exactly flat
_FLATTEST = 1e-16  # eigenvalue that any dtype could resolve
_UNSEEN = 3e-3  # what is left of the arbitrary vector: about the chance to miss a shallow saddle
_BALANCED = 4  # the rows' mean over their geometric mean. By chance alone it is 1.5
_ROUNDS = 6  # of balancing, each of which takes the root of what is wrong
_ROUGH = 0.05  # the relative residual of a step after which the run will go on


class Accuracy(NamedTuple):
    gain: jax.Array  # that would matter
    resolution: jax.Array  # a gain that must not hide even along the flattest direction
    noise: jax.Array  # of an entry of the scaled gradient
    near: jax.Array  # whether the end is near, so that the flattest direction is needed


def measure(
    problem: Problem,
    x: jax.Array,
    active: ActiveSet,
    previous: Model,
    preconditioning: Preconditioning,
    accuracy: Accuracy,
    most: Any,
) -> Model:
    """With at most so many products. The search of a `resolved` previous model is used again."""
    xp, eps = namespace(x), np.finfo(x.dtype).eps

    def product(vector: jax.Array) -> jax.Array:
        largest = xp.maximum(abs(vector).max(), np.finfo(x.dtype).tiny)
        return largest * active.free * problem.products(x, (vector / largest)[None])[0]

    probe, rounds = active.free * arbitrary(x, 0), xp.clip(most // CLEAR, 1, _ROUNDS)
    scale, used, spent = _jacobi_scaling(product, probe, preconditioning.scale, rounds)

    def H(vector: jax.Array) -> jax.Array:
        return used * scale * product(scale * vector)

    def M_inverse(vector: jax.Array) -> jax.Array:
        return xp.where(used, preconditioning.solve(vector / scale) / scale, 0)

    known = accuracy.near & previous.resolved
    b = used * arbitrary(x, 1)
    search = conjugate_gradients(
        lambda vector: H(vector) + SHIFT * vector,
        b,
        M_inverse,
        lambda now: norm(now.r) <= _UNSEEN,
        xp.where(accuracy.near & ~known, most - spent - 2, 0),
    )
    Ax = search.r + b
    v, Av = select(search.indefinite, (search.p, search.Ap), (search.x, Ax))
    flattest = _rayleigh(v, Av - SHIFT * v)
    flattest = select(known, _rescaled(previous, scale), flattest)
    searched = known | (norm(search.r) <= _UNSEEN)

    # A residual r hides a gain of at most ‖r‖²/2 over the least eigenvalue. One far below the
    # Rayleigh quotient over √n would have dominated the search.
    g, flat = used * scale * active.gradient, flattest[1] < CLEAR * SHIFT
    least = xp.maximum(searched * flattest[1] / (4 * len(x) ** 0.5), SHIFT)
    least = xp.where(flat, _FLATTEST, least)
    floor = xp.maximum(xp.sqrt(least) * xp.sqrt(accuracy.gain), 4 * accuracy.noise)

    def solved(now: Iteration) -> jax.Array:
        goes_on = (-g @ now.x / 2 > accuracy.gain) | ~searched
        return norm(now.r) <= xp.where(goes_on, xp.maximum(_ROUGH * norm(g), floor), floor)

    # A shift of the size of round-off keeps the solve from running away along redundant directions.
    newton = conjugate_gradients(
        lambda p: H(p) + 2 * eps * p, -g, M_inverse, solved, most - spent - 1 - search.products
    )
    step = _rayleigh(newton.x, newton.r - g)
    flattest = select(newton.indefinite, _rayleigh(newton.p, newton.Ap), flattest)

    # Only a loss that is as small as its rounding has a use for xᵀHx.
    z = used * x / scale
    needed = accuracy.resolution < eps * (z @ z)
    rows = len(previous.Q)
    eigenvalues = padded(xp.stack([step[1], flattest[1]]), (rows,))
    # Newton's step has taken in the slope along the flattest direction. The error stops a second.
    errors = padded(xp.stack([0 * step[1], flattest[1] > -SHIFT]), (rows,))
    return Model(
        scale=scale,
        Q=padded(xp.stack([step[0], (flattest[1] < CLEAR * SHIFT) * flattest[0]]), (rows, len(x))),
        eigenvalues=eigenvalues,
        errors=errors + (CLEAR * eps) ** 2,
        lowest=xp.minimum(step[1], flattest[1]),
        diagonal=used.astype(x.dtype),
        xHx=once(needed, lambda: abs(z @ H(z)), z @ z),
        free=active.free,
        dense=xp.bool_(False),
        resolved=searched & solved(newton) & (step[1] > 8 * eps),
        products=spent + search.products + newton.products + needed,
    )


def is_ill_conditioned(model: Model, point: Point) -> jax.Array:
    """Whether a gain may hide along directions that are flatter than the search can see."""
    eps = np.finfo(point.x.dtype).eps
    flat = model.lowest < CLEAR * SHIFT
    suspect = _outweigh_the_loss(model, point) | _huge_and_alike(model).any()
    return (flat & suspect) | (model.eigenvalues[0] < 8 * eps)


def beyond_resolution(model: Model, point: Point) -> jax.Array:
    """The entries about which only the whole Hessian, or a finer dtype, could give a verdict."""
    z, flattest = model.separate(point.x), _flattest(model)
    coarse = np.finfo(point.x.dtype).eps > CLEAR * _FLATTEST
    cancelling = _outweigh_the_loss(model, point) & (z @ z > CANCELLING * model.xHx)
    suspects = _huge_and_alike(model) | (coarse & cancelling & (model.lowest < SHIFT))
    return ~model.dense & suspects & (CLEAR * flattest > flattest.max())


def _outweigh_the_loss(model: Model, point: Point) -> jax.Array:
    """Whether the parameters' separate effects do, as those of a polynomial's terms."""
    z = model.separate(point.x)
    return CLEAR * SHIFT * (z @ z) > abs(point.value)


def _huge_and_alike(model: Model) -> jax.Array:
    """Huge columns with a flat direction among them. One row of sentinels makes them look alike."""
    eps = np.finfo(model.scale.dtype).eps
    huge = model.scale < eps**0.5 * (model.diagonal * model.scale).max()
    return huge & (_flattest(model) @ huge > 1 / CLEAR)


def _flattest(model: Model) -> jax.Array:
    """Each entry's share of the flattest direction. All are zero if that is not flat."""
    return model.Q[1:2].sum(0) ** 2


def _jacobi_scaling(
    product: Linear, z: jax.Array, guess: jax.Array, most: Any
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Correct a guess until the rows of the scaled Hessian have like sizes, as one vector z shows.

    Also returns which rows are not zero, and the products. A guess that is far off in one entry
    swamps every row, and needs another round.
    """
    xp = namespace(z)

    def unbalanced(carry: tuple[Any, ...]) -> jax.Array:
        *_, balanced, products = carry
        return ~balanced & (products < most)

    def corrected(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        scale, _, _, products = carry
        rows = abs(scale * product(scale * z))
        used = rows != 0
        count = used.sum(dtype=z.dtype)
        mean = rows.sum() / count
        geometric_mean = xp.exp(xp.log(xp.where(used, rows, 1)).sum() / count)
        # A row can be large without a large diagonal, as when columns are correlated.
        diagonal = xp.where(rows > 0, xp.minimum(rows, mean), 1)
        return scale / xp.sqrt(diagonal), used, ~(mean > _BALANCED * geometric_mean), products + 1

    start = guess, z != 0, xp.bool_(False), xp.int32(0)
    scale, used, _, products = while_loop(unbalanced, corrected, start)
    return scale, used, products


def _rayleigh(v: jax.Array, Hv: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The direction of v and the curvature along it. With no direction, zero and one."""
    xp, length = namespace(v), norm(v)
    curvature = (v / length) @ (Hv / length)
    found = xp.isfinite(curvature)
    return xp.where(found, v / length, 0), xp.where(found, curvature, 1)


def _rescaled(previous: Model, scale: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The previous flattest direction and its curvature. A steep one has left only that."""
    v = previous.Q[1] * previous.scale / scale
    found = _rayleigh(v, previous.eigenvalues[1] * previous.Q[1] * scale / previous.scale)
    return found[0], namespace(v).where(v.any(), found[1], previous.eigenvalues[1])
