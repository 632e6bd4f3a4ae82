"""A quadratic model's minimum on the faces of a box, by holding one entry after another.

Cutting Newton's step off at the box would spoil a step that relies on correlated entries to cancel.
"""

from typing import NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import namespace, norm, while_loop


class Box(NamedTuple):
    """The least and the greatest step of each entry."""

    lower: jax.Array
    upper: jax.Array


class _Path(NamedTuple):
    reached: jax.Array  # inside the box. The model has fallen all the way to it
    aim: jax.Array  # the model's minimum, with the held entries where they are
    root: jax.Array  # R, where RᵀR is the inverse Hessian of the entries that are `loose`
    loose: jax.Array


def confined(step: jax.Array, root: jax.Array, box: Box) -> jax.Array:
    """Follow `step` to the first edge, hold that entry, aim anew, and so on."""
    xp, eps = namespace(step), np.finfo(step.dtype).eps

    def crossing(path: _Path) -> jax.Array:
        return path.loose & ((path.aim < box.lower) | (path.aim > box.upper))

    def held(path: _Path) -> _Path:
        reached, aim, root, loose = path
        edges = xp.clip(aim, *box)
        arrivals = xp.nan_to_num((edges - reached) / (aim - reached))
        first = xp.argmin(xp.where(crossing(path), arrivals, np.inf))
        loose, length = loose & (xp.arange(len(aim)) != first), norm(root[:, first])
        column = xp.nan_to_num(root[:, first] / length)
        response = column @ root
        shifted = aim + xp.nan_to_num((edges - aim)[first] / length) * response
        return _Path(
            reached + arrivals[first] * (aim - reached),
            xp.where(loose, shifted, edges),
            root - column[:, None] * response[None],
            loose,
        )

    start = _Path(xp.zeros_like(step), step, root, xp.ones(len(step), bool))
    _, aim, _, loose = while_loop(lambda path: crossing(path).any(), held, start)
    # Twice the rounding, so that x + step cannot fall just short of the edge.
    return xp.where(loose, aim, aim * (1 + 2 * eps))
