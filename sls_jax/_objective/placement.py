"""Arrays on several devices. The solver runs under Auto axes, whatever the user's mesh has."""

import contextlib
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from sls_jax._core.types import PyTree


def count_shards(data: PyTree) -> int:
    """Into how many parts the examples are split. Inside a trace, the compiler sees to that."""
    leaves = [leaf for leaf in jax.tree.leaves(data) if _is_concrete(leaf)]
    parts = (len(leaf) // leaf.sharding.shard_shape(leaf.shape)[0] for leaf in leaves)
    return math.lcm(*parts)


def to_auto_axes(tree: PyTree) -> PyTree:
    """The same buffers, described by a mesh with Auto axes."""

    def convert(leaf: Any) -> Any:
        if _named(leaf) is None or AxisType.Explicit not in leaf.sharding.mesh.axis_types:
            return leaf
        return jax.device_put(leaf, NamedSharding(_auto(leaf.sharding.mesh), leaf.sharding.spec))

    return jax.tree.map(convert, tree)


def mesh_context(tree: PyTree) -> contextlib.AbstractContextManager[Any]:
    """Replaces a mesh that the user has set by its twin with Auto axes, or by none."""
    if jax.sharding.get_abstract_mesh().empty:
        return contextlib.nullcontext()
    meshes = [_auto(named.mesh) for leaf in jax.tree.leaves(tree) if (named := _named(leaf))]
    return jax.set_mesh(meshes[0] if meshes else Mesh(np.empty((), object), ()))


def vector_sharding(params: PyTree) -> NamedSharding | None:
    """How to split a flat vector: over every mesh axis that splits some parameter."""
    named = [sharding for leaf in jax.tree.leaves(params) if (sharding := _named(leaf))]
    used = set(jax.tree.leaves([tuple(sharding.spec) for sharding in named]))
    if not used:
        return None
    mesh = named[0].mesh
    return NamedSharding(mesh, PartitionSpec(tuple(a for a in mesh.axis_names if a in used)))


def split_vectors(tree: PyTree, size: int, sharding: NamedSharding | None) -> PyTree:
    """Constrain every leaf whose last axis is a flat vector of parameters."""

    def constrain(leaf: jax.Array) -> jax.Array:
        if sharding is None or leaf.shape[-1:] != (size,):
            return leaf
        spec = PartitionSpec(*[None] * (leaf.ndim - 1), *sharding.spec)
        return jax.lax.with_sharding_constraint(leaf, NamedSharding(sharding.mesh, spec))

    return jax.tree.map(constrain, tree)


def place_like(tree: PyTree, model: PyTree) -> PyTree:
    def place(leaf: Any, like: Any) -> Any:
        return jax.device_put(leaf, like.sharding) if _is_placed(like) else leaf

    return jax.tree.map(place, tree, model)


def movable(array: jax.Array) -> Any:
    """An array that is bound to one device, as one that joins others wherever they lie."""
    if not _is_placed(array) or len(array.sharding.device_set) > 1:
        return array
    if jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key):
        words = movable(jax.random.key_data(array))
        return jax.random.wrap_key_data(words, impl=jax.random.key_impl(array))
    return np.asarray(array)


def to_host(tree: PyTree) -> PyTree:
    """NumPy copies, in every process."""

    def fetch(leaf: Any) -> np.ndarray:
        if _is_concrete(leaf) and not (leaf.is_fully_addressable or leaf.is_fully_replicated):
            return multihost_utils.process_allgather(leaf, tiled=True)
        return np.asarray(leaf)

    return jax.tree.map(fetch, tree)


def wait_for_all_processes() -> None:
    if jax.process_count() > 1:
        multihost_utils.sync_global_devices("sls_jax")


def with_auto_axes(function: Callable[..., Any]) -> Callable[..., Any]:
    """Under Explicit axes, leave `function` to the compiler and replicate its result."""

    @functools.wraps(function)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        if AxisType.Explicit not in (jax.sharding.get_abstract_mesh().axis_types or ()):
            return function(*arguments, **keywords)
        leaves, structure = jax.tree.flatten((arguments, keywords))

        def on_arrays(arrays: dict[int, jax.Array]) -> Any:
            positional, named = jax.tree.unflatten(
                structure, [arrays.get(*pair) for pair in enumerate(leaves)]
            )
            return function(*positional, **named)

        arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}
        return jax.sharding.auto_axes(on_arrays, out_sharding=PartitionSpec())(arrays)

    return wrapped


def with_explicit_axes(
    function: Callable[..., Any], mesh: Any, specs: Any = None
) -> Callable[..., Any]:
    """Arrays on Explicit axes mix with no others, so a function that closes over one runs there."""

    def wrapped(*arguments: Any) -> Any:
        auto = mesh.update(axis_types=(AxisType.Auto,) * len(mesh.axis_names))
        with jax.sharding.use_abstract_mesh(auto):
            return jax.sharding.explicit_axes(function, in_sharding=specs or jax.P())(*arguments)

    return wrapped


def _is_concrete(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array) and not isinstance(leaf, jax.core.Tracer)


def _is_placed(leaf: Any) -> bool:
    return _is_concrete(leaf) and leaf.committed


def _named(leaf: Any) -> Any:
    on_mesh = _is_concrete(leaf) and isinstance(leaf.sharding, NamedSharding)
    return leaf.sharding if on_mesh else None


def _auto(mesh: Any) -> Mesh:
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(AxisType.Auto,) * len(mesh.axis_names))
