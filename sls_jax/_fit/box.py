"""The quadratic model inside a box: its minimum, and its negative curvature.

Nocedal and Wright, Numerical Optimization (2nd edition): the active-set method of section 16.5,
and the gradient projection of section 16.7. The active set only grows here, for the next step of
the fit frees entries again.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import indices, namespace, norm, select, while_loop, with_row
from sls_jax._objective.constraints import ActiveSet

_ITERATIONS = 64  # of gradient projection and of power iteration, which need only be rough


class Box(NamedTuple):
    """The least and the greatest step of each entry."""

    lower: jax.Array
    upper: jax.Array

    @classmethod
    def around(cls, x: jax.Array, active: ActiveSet) -> "Box":
        # Twice the rounding, so that x + step cannot fall just short of an edge.
        margin = 1 + 2 * np.finfo(x.dtype).eps
        return cls((active.lower - x) * margin, (active.upper - x) * margin)


class _Path(NamedTuple):
    reached: jax.Array  # inside the box. The model has fallen all the way to it
    aim: jax.Array  # the model's minimum, with the held entries where they are
    root: jax.Array  # R, where RᵀR is the inverse Hessian of the entries that are `loose`
    loose: jax.Array


def active_set_step(step: jax.Array, root: jax.Array, box: Box) -> jax.Array:
    """Follow `step` to the first edge, hold that entry, aim anew, and so on.

    Cutting the step off would spoil it wherever it relies on correlated entries to cancel.
    """
    xp, used = namespace(step), indices(root.any(0))
    whole, step, root = step, step[used], root[indices(root.any(1))][:, used]
    box = Box(box.lower[used], box.upper[used])

    def crossing(path: _Path) -> jax.Array:
        return path.loose & ((path.aim < box.lower) | (path.aim > box.upper))

    def held(path: _Path) -> _Path:
        reached, aim, root, loose = path
        edges = xp.clip(aim, *box)
        arrivals = xp.where(crossing(path), (edges - reached) / (aim - reached), np.inf)
        first = xp.argmin(arrivals)
        loose, length = loose & (xp.arange(len(aim)) != first), norm(root[:, first])
        length = xp.where(length > 0, length, np.inf)
        column = root[:, first] / length
        response = column @ root
        shifted = aim + (edges - aim)[first] / length * response
        return _Path(
            reached + arrivals[first] * (aim - reached),
            xp.where(loose, shifted, edges),
            root - column[:, None] * response[None],
            loose,
        )

    start = _Path(xp.zeros_like(step), step, root, xp.ones(len(step), bool))
    return with_row(whole, used, while_loop(lambda path: crossing(path).any(), held, start).aim)


def projected_gradients(
    times: Callable[[jax.Array], jax.Array],
    gradient: jax.Array,
    root_diagonal: jax.Array,
    aim: jax.Array,
    box: Box,
) -> jax.Array:
    """Towards `aim`, and then down projected gradients with Barzilai and Borwein's lengths."""
    xp = namespace(aim)

    def iterated(carry: tuple[Any, Any, Any, Any]) -> tuple[Any, Any, Any, Any]:
        left, step, slope, aim = carry
        move = aim - step
        product = times(move)
        curvature = move @ product
        share = xp.where(curvature > 0, xp.clip(-slope @ move / curvature, 0, 1), 0)
        step, slope = select(share == 1, aim, step + share * move), slope + share * product
        long, short = (
            (root_diagonal * move) @ (root_diagonal * move),
            (product / root_diagonal) @ (product / root_diagonal),
        )
        length = xp.where(left % 2 == 1, long / curvature, curvature / short)
        aim = xp.clip(step - length * (slope / root_diagonal) / root_diagonal, *box)
        return (left - 1) * (share > 0), step, slope, aim

    start = xp.int32(_ITERATIONS), 0 * aim, gradient, xp.clip(aim, *box)
    return while_loop(lambda carry: carry[0] > 0, iterated, start)[1]


def lowest_inwards(hessian: jax.Array, free: jax.Array, inwards: jax.Array) -> jax.Array:
    """A direction of negative curvature that leaves a corner inwards, or zero if none is found.

    An eigenvector may lead out of the box both ways. So this is projected power iteration, from
    each axis.
    """
    xp, size = namespace(hessian), len(hessian)
    inwards = free * inwards
    identity = xp.eye(size, dtype=hessian.dtype)
    shifted = identity - hessian / abs(hessian).sum(1).max()

    def iterated(carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        rows = carry[1] @ shifted
        rows = xp.where(free[None] & (rows * inwards[None] >= 0), rows, 0)
        return carry[0] - 1, xp.nan_to_num(rows / norm(rows)[:, None])

    start = xp.int32(_ITERATIONS) * inwards.any(), xp.concatenate([identity, -identity])
    rows = while_loop(lambda carry: carry[0] > 0, iterated, start)[1]
    curvatures = xp.sum(rows @ hessian * rows, 1)
    negative = inwards.any() & (curvatures.min() < -(np.finfo(hessian.dtype).eps ** 0.5))
    return negative * rows[xp.argmin(curvatures)]
