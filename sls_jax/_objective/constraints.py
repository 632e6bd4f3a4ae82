"""Bounds and the L1 penalty, on the flat vector. Both are handled by projecting a trial."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sls_jax._core import trees
from sls_jax._core.backend import namespace
from sls_jax._core.types import PyTree
from sls_jax._objective.flatten import Layout


class ActiveSet(NamedTuple):
    """The box around a point in which the penalised loss is smooth."""

    lower: jax.Array
    upper: jax.Array
    gradient: jax.Array  # of the penalised loss in this box, and zero for entries that are held
    free: jax.Array

    def project(self, x: jax.Array) -> jax.Array:
        return namespace(x).clip(x, self.lower, self.upper)

    def inside(self, x: jax.Array) -> jax.Array:
        """Which entries are inside, and not on an edge."""
        return (self.lower < x) & (x < self.upper)


class Constraints(NamedTuple):
    lower: jax.Array
    upper: jax.Array
    l1: jax.Array

    @classmethod
    def of(cls, layout: Layout, bounds: Any, l1: PyTree) -> "Constraints | None":
        """From the arguments of `minimize`. Values that are traced cannot be checked."""
        if bounds is None and l1 is None:
            return None
        if any(leaf.dtype.kind == "c" for leaf in layout.leaves):
            raise TypeError("bounds and l1 need real parameters. Split complex ones in two.")
        lower, upper = (None, None) if bounds is None else _sides(layout, bounds)
        found = cls(
            _vector("The lower bound", layout, lower, -np.inf, towards=np.inf),
            _vector("The upper bound", layout, upper, np.inf, towards=-np.inf),
            _vector("l1", layout, l1, 0.0),
        )
        if namespace(*found) is np:
            message = "The lower bound is above the upper bound, or one is NaN, for"
            _refuse(layout, found.crossed, message)
            _refuse(layout, found.unusable_l1, "l1 is negative or not finite for")
        return found

    @property
    def crossed(self) -> Any:
        """Rounded inwards, equal bounds may have crossed by one step."""
        xp = namespace(self.lower)
        lower = self.lower if xp is np else jax.lax.stop_gradient(self.lower)
        return ~(xp.nextafter(lower, -np.inf) <= self.upper)

    @property
    def unusable_l1(self) -> Any:
        return ~((self.l1 >= 0) & (self.l1 < np.inf))

    def require_inside(self, layout: Layout, x: Any) -> None:
        """A start on a bound may have been rounded to just outside it. `project` mends that."""
        below, above = np.nextafter(self.lower, -np.inf), np.nextafter(self.upper, np.inf)
        _refuse(layout, (x < below) | (x > above), "The start is outside the bounds for")

    def project(self, x: jax.Array) -> jax.Array:
        return namespace(x, self.lower).clip(x, self.lower, self.upper)

    def penalty(self, x: jax.Array) -> jax.Array:
        return self.l1 @ abs(x)

    def active_set(self, x: jax.Array, gradient: jax.Array) -> ActiveSet:
        """An entry at a bound, or at zero under the penalty, is free only if leaving descends."""
        xp = namespace(x)
        side = xp.where(x == 0, -xp.sign(gradient), xp.sign(x))
        slope, kinked = gradient + side * self.l1, self.l1 > 0
        lower = xp.where(kinked & (side >= 0), xp.maximum(self.lower, 0), self.lower)
        upper = xp.where(kinked & (side <= 0), xp.minimum(self.upper, 0), self.upper)
        held = ((x <= lower) & (slope >= 0)) | ((x >= upper) & (slope <= 0))
        return ActiveSet(lower, upper, xp.where(held, 0, slope), ~held)


def _sides(layout: Layout, bounds: Any) -> tuple[PyTree, PyTree]:
    """From `(lower, upper)`, or from scipy's `Bounds` or its pair for each parameter."""
    size = sum(layout.sizes)
    if hasattr(bounds, "lb") and hasattr(bounds, "ub"):
        return _by_entry(layout, bounds.lb, -np.inf), _by_entry(layout, bounds.ub, np.inf)
    count = len(bounds) if isinstance(bounds, tuple | list) or np.ndim(bounds) == 2 else 0
    are_pairs = count == size and all(map(_is_pair, bounds))
    if are_pairs and size != 2:
        lower, upper = zip(*bounds, strict=True)
        return _by_entry(layout, lower, -np.inf), _by_entry(layout, upper, np.inf)
    if are_pairs and not _is_plainly_two_sides(bounds):
        (a, b), (c, d) = bounds
        raise ValueError(
            "With two parameters, these bounds can be read in two ways. For a (low, high) pair for "
            f"each parameter, write bounds=scipy.optimize.Bounds([{a}, {c}], [{b}, {d}]). For "
            f"(lower, upper), write bounds=scipy.optimize.Bounds([{a}, {b}], [{c}, {d}])."
        )
    if count != 2 or not isinstance(bounds, tuple | list):
        raise TypeError(
            "bounds must be a pair (lower, upper), each None, a number, or a tree like params. "
            f"Or give scipy's Bounds, or a (low, high) pair for each of the {size} parameters."
        )
    return bounds[0], bounds[1]


def _is_pair(pair: Any) -> bool:
    if type(pair) not in (tuple, list):
        return getattr(pair, "shape", ()) == (2,)
    return len(pair) == 2 and all(end is None or jnp.isscalar(end) for end in pair)


def _is_plainly_two_sides(bounds: Any) -> bool:
    """Two arrays, or a tuple of two lists as `curve_fit` takes."""
    for_pairs = (tuple,) if isinstance(bounds, tuple) else (tuple, list)
    return isinstance(bounds, tuple | list) and not any(type(side) in for_pairs for side in bounds)


def _by_entry(layout: Layout, side: Any, default: float) -> PyTree:
    """One number for all parameters, or one for each in the order in which they were given."""
    entries = [default if entry is None else entry for entry in side]
    numbers = (jnp if trees.is_traced(entries) else np).array(entries)
    if numbers.size == 1:
        return numbers.reshape(())
    if numbers.size == sum(layout.sizes) and len(layout.leaves) == 1:
        return layout.structure.unflatten([numbers.reshape(layout.leaves[0].shape)])
    if numbers.size == len(layout.leaves) and isinstance(layout.like, tuple | list):
        return layout.structure.unflatten(numbers)
    raise ValueError(
        f"These bounds have {numbers.size} entries on a side, so params must be one array or list "
        "of that many numbers. For any other tree, give bounds=(lower, upper), each like params."
    )


def _vector(
    name: str, layout: Layout, prefix: PyTree, default: float, towards: float | None = None
) -> jax.Array:
    """A prefix of the parameters' tree as a vector, rounded to their dtypes `towards` a side."""

    def spread(value: Any, like: jax.ShapeDtypeStruct) -> Any:
        xp = jnp if isinstance(value, jax.core.Tracer) else np
        value = xp.broadcast_to(xp.asarray(default if value is None else value), like.shape)
        with np.errstate(over="ignore"):
            rounded = value.astype(like.dtype)
        if towards is None:
            return rounded
        outside = rounded < value if towards > 0 else rounded > value
        fixed = rounded if xp is np else jax.lax.stop_gradient(rounded)  # nextafter has none
        return xp.where(outside, xp.nextafter(fixed, xp.full_like(rounded, towards)), rounded)

    def over(value: Any, subtree: PyTree) -> PyTree:
        return jax.tree.map(lambda like: spread(value, like), subtree)

    shapes = layout.like
    try:
        if isinstance(shapes, jax.ShapeDtypeStruct):  # a list then stands for an array
            return layout.flatten(spread(prefix, shapes))
        return layout.flatten(jax.tree.map(over, prefix, shapes, is_leaf=lambda node: node is None))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"{name} does not match params ({error}). Give None, a number, or a tree like params "
            "with None, a number or an array in place of any part."
        ) from None


def _refuse(layout: Layout, wrong: np.ndarray, message: str) -> None:
    if wrong.any():
        raise ValueError(f"{message} {layout.names(wrong)}. Correct it, or leave it out.")
