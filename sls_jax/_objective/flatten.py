"""Parameters as one real vector, which is what the methods of `minimize` work on."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sls_jax._core import trees
from sls_jax._core.backend import namespace
from sls_jax._core.types import PyTree


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each leaf lies in the vector. Unlike an `unravel` closure, it can key a jit cache."""

    structure: Any
    leaves: tuple[jax.ShapeDtypeStruct, ...]
    sharding: Any = None  # of the vector, which is padded with zeros so that it splits evenly

    @classmethod
    def of(cls, params: PyTree, sharding: Any = None) -> "Layout":
        found, structure = jax.tree.flatten_with_path(params)
        for path, leaf in found:
            if not trees.is_array(leaf) or not trees.is_inexact(leaf):
                raise TypeError(
                    f"params{jax.tree_util.keystr(path)} is {getattr(leaf, 'dtype', type(leaf))}, "
                    "but parameters must be floating point, not integer or any other type. Convert "
                    "it with jnp.asarray(..., float), or pass it in `args` if it is a constant."
                )
        leaves = (jax.ShapeDtypeStruct(jnp.shape(p), jnp.result_type(p)) for _, p in found)
        layout = cls(structure, tuple(leaves), sharding)
        if layout.size == 0:
            raise ValueError("params is empty. Pass the arrays to be fitted.")
        return layout

    @functools.cached_property
    def dtype(self) -> jnp.dtype:
        return trees.scalar_dtype(self.leaves)

    @property
    def like(self) -> PyTree:
        """The parameters' tree, with a `ShapeDtypeStruct` for each array."""
        return self.structure.unflatten(self.leaves)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """The shape of each leaf's real numbers: a complex leaf has a first axis of two."""
        return [(2, *p.shape) if p.dtype.kind == "c" else p.shape for p in self.leaves]

    @property
    def sizes(self) -> list[int]:
        return [math.prod(shape) for shape in self.shapes]

    @property
    def padding(self) -> int:
        return 0 if self.sharding is None else -sum(self.sizes) % self.sharding.num_devices

    @functools.cached_property
    def size(self) -> int:
        return sum(self.sizes) + self.padding

    def flatten(self, params: PyTree) -> jax.Array:
        leaves = jax.tree.leaves(params)
        xp, parts = namespace(*leaves), []
        for leaf, like in zip(leaves, self.leaves, strict=True):
            parts += [xp.real(leaf), xp.imag(leaf)] if like.dtype.kind == "c" else [leaf]
        parts.append(xp.zeros(self.padding))
        return xp.concatenate([xp.asarray(part, self.dtype).ravel() for part in parts])

    def unflatten(self, x: jax.Array | np.ndarray) -> PyTree:
        """The parameters, with any leading axes that `x` has."""
        xp, leaves = namespace(x), []
        pieces = xp.split(x[..., : sum(self.sizes)], np.cumsum(self.sizes)[:-1], x.ndim - 1)
        for piece, shape, leaf in zip(pieces, self.shapes, self.leaves, strict=True):
            piece = piece.reshape(x.shape[:-1] + shape)
            if leaf.dtype.kind == "c":
                real, imaginary = xp.moveaxis(piece, x.ndim - 1, 0)
                piece = real + 1j * imaginary
            leaves.append(xp.asarray(piece, leaf.dtype))
        return self.structure.unflatten(leaves)

    def names(self, chosen: np.ndarray, most: int = 5) -> str:
        """The first entries of a mask, as a user writes them: `params['w'][3]`. Empty if none."""
        found: list[str] = []
        for path, leaf in jax.tree.leaves_with_path(self.unflatten(chosen.astype(self.dtype))):
            name = f"params{jax.tree_util.keystr(path)}"
            found += [f"{name}{at.tolist() or ''}" for at in np.argwhere(leaf != 0)[:most]]
        more = np.count_nonzero(chosen[: sum(self.sizes)]) - most
        return ", ".join(found[:most]) + (f" and {more:,} more" if more > 0 else "")
