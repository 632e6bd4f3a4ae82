"""Frequency weights. They travel as one more column of the data, so every source carries them."""

import dataclasses
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sls_jax._core.types import PyTree
from sls_jax._objective import placement, user_data
from sls_jax._objective.data_checks import device_dtype


@jax.tree_util.register_pytree_with_keys_class
@dataclasses.dataclass(frozen=True)
class Weighted:
    rows: PyTree
    shares: Any  # the weights divided by their mean

    def tree_flatten_with_keys(self) -> tuple[Any, None]:
        """With an empty key for the rows, messages name them as the user does."""
        return (("", self.rows), (" weights", self.shares)), None

    @classmethod
    def tree_unflatten(cls, _: None, children: Any) -> "Weighted":
        return cls(*children)

    def stand_in(self) -> PyTree | None:
        """A row to evaluate in place of those with no weight, whose loss need not be finite."""
        traced = isinstance(self.shares, jax.core.Tracer)
        shares = self.shares if traced else placement.to_host(self.shares)
        if not traced and shares.all():
            return None
        index = shares.argmax()

        def entry(leaf: Any) -> Any:
            if traced or isinstance(leaf, jax.Array):
                return jnp.asarray(leaf)[index]
            return np.array(leaf[index], device_dtype(leaf))

        return jax.tree.map(entry, self.rows)


def attached(data: Any, weights: Any, dtype: Any, axis_name: Hashable | None = None) -> Any:
    """`data` with its weights, if any. Traced ones cannot be checked, so bad ones give NaN."""
    if weights is None:
        return data
    if callable(data):
        raise ValueError("A stream has no rows to weight. Draw a weight with each example instead.")
    if isinstance(weights, jax.core.Tracer):
        require_length(weights.shape, user_data.length(data))
        mean = (weights := weights.astype(dtype)).mean()
        mean = mean if axis_name is None else lax.pmean(mean, axis_name)
        return Weighted(data, jnp.where(weights >= 0, weights / mean, jnp.nan))
    found = checked(weights, user_data.length(data))
    found = found / found.max()  # or their sum might overflow
    shares = (found / found.mean()).astype(dtype)
    return Weighted(data, placement.place_like(shares, placement.movable(weights)))


def checked(weights: Any, rows: int, name: str = "weights") -> np.ndarray:
    """In float64, on the host."""
    found = placement.to_host(weights) if isinstance(weights, jax.Array) else np.asarray(weights)
    if found.dtype.kind not in "biuf" or np.ma.is_masked(weights):
        raise TypeError(
            f"{name} must be real numbers with none missing, but they are {weights!r:.60}."
        )
    require_length(found.shape, rows, name)
    if (bad := ~(np.isfinite(found) & (found >= 0))).any():
        raise ValueError(
            f"{name} must be finite and not negative, but row {bad.argmax()} has "
            f"{found[bad.argmax()]}. To leave a row out, give it the weight zero."
        )
    if not found.any():
        raise ValueError(f"{name} must not be all zero. Give some row a positive weight.")
    return found.astype(float)


def require_length(shape: Any, rows: int, name: str = "weights", entry: str = "number") -> None:
    if shape != (rows,):
        raise ValueError(
            f"{name} must have one {entry} for each row of the data, and so the shape ({rows},), "
            f"but the shape is {shape}."
        )
