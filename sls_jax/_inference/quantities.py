"""What the errors are wanted for: the parameters, or a function of them, and its Jacobian."""

import contextlib
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sls_jax._core.types import PyTree
from sls_jax._inference.table import flat, listed
from sls_jax._objective import placement, precision
from sls_jax._objective.flatten import Layout

MAX_SIZE = 4096  # the matrix then takes 128 MiB, and its eigenvalues some seconds
_PARTS_SHOWN = 4


class Quantities(NamedTuple):
    values: PyTree
    jacobian: np.ndarray
    stepped: np.ndarray  # those with no slope that still vary, as a share above a threshold does
    name: str  # of the whole tree

    @classmethod
    def of(cls, function: Callable[[PyTree], PyTree] | None, params: PyTree) -> "Quantities":
        if function is None:
            size = len(flat(params))
            return cls(params, np.eye(size), np.zeros(size, bool), "params")
        if not callable(function):
            raise TypeError(
                f"of must be a function, as in of=lambda p: p[0], not {function!r:.60}."
            )
        # As the loss may, the function may insist on float32.
        with contextlib.suppress(TypeError), precision.float64(precision.has_float64()):
            wide = jax.tree.map(lambda leaf: leaf.astype(float), params)
            return cls(*_linearised(function, wide), "of")
        return cls(*_linearised(function, params), "of")

    def require_derivative(self, free: np.ndarray) -> None:
        finite = np.isfinite(self.jacobian[:, free]).all(1) & np.isfinite(flat(self.values))
        if self.name == "of" and (wrong := ~finite | self.stepped).any():
            raise ValueError(
                f"The delta method needs a derivative, but that of {self.listed(wrong)} is not "
                "finite, or is zero although the quantity varies. Write it with smooth functions, "
                "or bootstrap the fit."
            )

    def listed(self, chosen: np.ndarray) -> str:
        return listed(self.values, chosen, self.name)


def selector(params: PyTree, chosen: np.ndarray) -> str:
    """The source of a function that returns the `chosen` parameters, or the first of them."""
    parts, start = [], 0
    for number, (path, leaf) in enumerate(jax.tree.leaves_with_path(params)):
        mask = chosen[start : start + leaf.size]
        start += leaf.size
        source = f"p{jax.tree_util.keystr(path)}"
        if any(isinstance(key, jax.tree_util.FlattenedIndexKey) for key in path):
            source = f"jax.tree.leaves(p)[{number}]"
        if mask.all():
            parts.append(source)
            continue
        source += ".ravel()" if leaf.ndim > 1 else ""
        for first, end in np.flatnonzero(np.diff(np.r_[0, mask, 0])).reshape(-1, 2):
            parts.append(f"{source}[{first}]" if end == first + 1 else f"{source}[{first}:{end}]")
    return "lambda p: " + (parts[0] if len(parts) == 1 else f"({', '.join(parts[:_PARTS_SHOWN])})")


def _linearised(
    function: Callable[[PyTree], PyTree], params: PyTree
) -> tuple[PyTree, np.ndarray, np.ndarray]:
    def vector(x: jax.Array) -> tuple[jax.Array, PyTree]:
        found = function(layout.unflatten(x))
        leaves = jax.tree.leaves(found)
        if not all(jnp.issubdtype(jnp.result_type(leaf), jnp.floating) for leaf in leaves):
            raise TypeError("of must return real floating-point numbers, or a tree of them.")
        if not 0 < (size := sum(map(jnp.size, leaves))) <= MAX_SIZE:
            raise ValueError(
                f"of returns {size:,} numbers, but must return from 1 to {MAX_SIZE:,}. Ask for "
                "more than that in several calls."
            )
        return jnp.concatenate([jnp.ravel(leaf) for leaf in leaves]), found

    layout = Layout.of(params)
    x = jnp.asarray(layout.flatten(params))
    try:
        with jax.default_matmul_precision("highest"):
            jacobian, values = jax.jacrev(vector, has_aux=True)(x)
    except (jax.errors.TracerArrayConversionError, jax.errors.ConcretizationTypeError) as error:
        raise TypeError(
            "JAX cannot differentiate of. Write it with jax.numpy, and not with NumPy, math, "
            "float() or pandas."
        ) from error
    values, jacobian = placement.to_host(values), np.asarray(jacobian, float)
    stepped = ~jacobian.any(axis=1)
    if stepped.any():
        elsewhere = x * np.random.default_rng(0).normal(size=len(x)).astype(x.dtype)
        stepped &= ~np.isclose(vector(elsewhere)[0], flat(values))
    return values, jacobian, np.asarray(stepped)
