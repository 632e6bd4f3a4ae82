"""Parameters as one real vector, which is what the methods of `minimize` work on."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from sls_jax._core import trees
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

    @property
    def dtype(self) -> jnp.dtype:
        return trees.scalar_dtype(self.leaves)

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

    @property
    def size(self) -> int:
        return sum(self.sizes) + self.padding

    def flatten(self, params: PyTree) -> jax.Array:
        parts = []
        for leaf in jax.tree.leaves(params):
            parts += [jnp.real(leaf), jnp.imag(leaf)] if jnp.iscomplexobj(leaf) else [leaf]
        parts.append(jnp.zeros(self.padding))
        return jnp.concatenate([jnp.asarray(part, self.dtype).ravel() for part in parts])

    def unflatten(self, x: jax.Array) -> PyTree:
        """The parameters, with any leading axes that `x` has."""
        pieces = jax.lax.split(x[..., : sum(self.sizes)], self.sizes, x.ndim - 1)
        leaves = []
        for piece, shape, leaf in zip(pieces, self.shapes, self.leaves, strict=True):
            piece = piece.reshape(x.shape[:-1] + shape)
            if leaf.dtype.kind == "c":
                piece = jax.lax.complex(*jnp.moveaxis(piece, x.ndim - 1, 0))
            leaves.append(piece.astype(leaf.dtype))
        return self.structure.unflatten(leaves)
