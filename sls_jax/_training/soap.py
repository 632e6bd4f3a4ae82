"""SOAP's preconditioner: Adam's division, in the eigenbasis of each matrix's gradients."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sls_jax._core import trees
from sls_jax._core.types import PyTree, Scalar
from sls_jax._training import options
from sls_jax._training.eigenbasis import DAMPING, turned

_TABLE = 4  # a side over so many times the other lists tokens or pixels; rotating it overfits

_einsum = functools.partial(jnp.einsum, precision="highest")


class SoapState(NamedTuple):
    """The state of `scale_by_soap`. Users save this, so its fields never change.

    Attributes:
        num_updates: Calls of `update` so far.
        nu: The second moment of the rotated gradient.
        row_basis, column_basis: For each leaf, an orthogonal matrix for each block of that side.
        row_covariance, column_covariance: The gradient's covariances, in those bases.
    """

    num_updates: jax.Array
    nu: PyTree
    row_basis: PyTree
    column_basis: PyTree
    row_covariance: PyTree
    column_covariance: PyTree


class _Leaf(NamedTuple):
    nu: jax.Array
    row_basis: jax.Array
    column_basis: jax.Array
    row_covariance: jax.Array
    column_covariance: jax.Array


def scale_by_soap(
    decay: Scalar = 0.99, *, max_block: int = 128, refresh_every: int = 10
) -> optax.GradientTransformation:
    """Rotate each matrix's gradient, divide it by the root of its second moment, and rotate back.

    It has no momentum, and its output has entries of order one. An array with more axes counts as
    the matrix that is most nearly square. Vectors and complex arrays are only divided, as by Adam.

    A side longer than `max_block` is cut into equal blocks, each rotated by itself, or is left
    alone if it is over four times the other of two axes, as in an embedding table. Beside one copy
    of the parameters, the state holds at most 2·max_block·(rows + columns) numbers for a matrix.

    Args:
        decay: That of the second moment and of the covariances.
        max_block: The most rows or columns that are rotated together.
        refresh_every: Steps between improvements of the bases, each of 13 products a block.

    Examples:
        >>> import jax.numpy as jnp, sls_jax as sls
        >>> sls.scale_by_soap().init(jnp.zeros((3, 3, 64, 128))).row_basis.shape
        (6, 96, 96)

    References:
        Vyas et al., SOAP: Improving and Stabilizing Shampoo using Adam, arXiv:2409.11321.
    """
    decay = options.checked_decay("decay", decay)
    options.require_count("max_block", max_block)
    options.require_count("refresh_every", refresh_every)

    def identities(side: int, leaf: jax.Array) -> np.ndarray:
        shape = _matrix_shape(jnp.shape(leaf))
        length, other = shape[side], shape[1 - side]
        is_matrix = min(shape) > 0 and jnp.ndim(leaf) > 1 and not jnp.iscomplexobj(leaf)
        is_table = jnp.ndim(leaf) == 2 and length > max(int(max_block), _TABLE * other)
        limit = int(max_block) if is_matrix and not is_table else 1
        block = max(size for size in range(1, limit + 1) if length % size == 0)
        count = length // block if block > 1 else 1
        return np.tile(np.eye(block, dtype=trees.scalar_dtype(leaf)), (count, 1, 1))

    def init(params: PyTree) -> SoapState:
        if isinstance(max_block, jax.core.Tracer):
            raise TypeError("max_block sets shapes. List it in inject_hyperparams' static_args.")
        plain = jax.tree.map(_without_sharding_names, params, is_leaf=_is_box)
        bases = [jax.tree.map(functools.partial(identities, side), plain) for side in (0, 1)]
        nu = jax.tree.map(lambda leaf: jnp.zeros_like(leaf, trees.scalar_dtype(leaf)), params)
        # Made on the host, since every shape would take a compilation.
        rotations = jax.device_put([*bases, *jax.tree.map(np.zeros_like, bases)])
        return SoapState(jnp.zeros((), jnp.int32), nu, *rotations)

    def update(
        updates: PyTree, state: SoapState, params: PyTree = None
    ) -> tuple[PyTree, SoapState]:
        count = optax.safe_increment(state.num_updates)
        weight = (1 - decay) / (1 - decay ** count.astype(jnp.float32))  # corrects the bias
        gradients = jax.tree.leaves(updates)
        leaves = map(_Leaf, *map(jax.tree.leaves, state[1:]))
        results = [
            _on_any_mesh(_preconditioned, (gradient, leaf), gradient, leaf, weight)
            for gradient, leaf in zip(gradients, leaves, strict=True)
        ]
        stale = [leaf for _, leaf in results]
        due = (count <= refresh_every) | (count % refresh_every == 0)
        fresh = trees.when(due, lambda: [_on_any_mesh(_refreshed, x, x) for x in stale], stale)
        fields = (_like(old, [x[at] for x in fresh]) for at, old in enumerate(state[1:]))
        return _like(updates, [ascent for ascent, _ in results]), SoapState(count, *fields)

    return optax.GradientTransformation(init, update)


def _matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    """The most nearly square, which separates a kernel's inputs from its outputs in any layout."""
    splits = [(math.prod(shape[:at]), math.prod(shape[at:])) for at in range(1, len(shape))]
    return min(splits, key=sum, default=(1, math.prod(shape)))


def _like(tree: PyTree, leaves: list[jax.Array]) -> PyTree:
    return jax.tree.unflatten(jax.tree.structure(tree), leaves)


def _is_box(node: Any) -> bool:
    return hasattr(type(node), "get_metadata") or hasattr(type(node), "get_partition_spec")


def _without_sharding_names(node: Any) -> Any:
    """flax keeps a parameter in a box that names how its axes are split. A basis has other axes."""
    if hasattr(type(node), "get_metadata"):  # nnx
        return type(node)(*jax.tree.leaves(node, is_leaf=lambda inner: inner is not node))
    return node.replace(names=()) if _is_box(node) else node


def _on_any_mesh(function: Callable, like: PyTree, *arguments: PyTree) -> PyTree:
    """Where shardings are explicit, the compiler chooses those within. The result has `like`'s."""
    shardings = jax.tree.map(lambda array: jax.typeof(array).sharding, like)
    if axes := jax.tree.leaves(shardings)[0].mesh.explicit_axes:
        specs = jax.tree.map(lambda sharding: sharding.spec, shardings)
        function = jax.sharding.auto_axes(function, axes=axes, out_sharding=specs)
    return function(*arguments)


def _with_whole_rotations(leaf: _Leaf) -> _Leaf:
    """Left alone, the compiler may split their blocks in a way that jax 0.9 cannot return."""
    mesh = jax.typeof(leaf.nu).sharding.mesh
    if not mesh.are_all_axes_auto:
        return leaf
    whole = jax.NamedSharding(mesh, jax.P())
    return _Leaf(leaf.nu, *jax.lax.with_sharding_constraint(leaf[1:], whole))


@jax.jit
def _preconditioned(gradient: jax.Array, leaf: _Leaf, weight: jax.Array) -> tuple[jax.Array, _Leaf]:
    matrix = trees.widen(gradient).reshape(_matrix_shape(gradient.shape))
    rotated = _rotated(matrix, leaf.row_basis, leaf.column_basis)
    nu = optax.incremental_update(abs(rotated) ** 2, leaf.nu.reshape(matrix.shape), weight)
    floor = jnp.finfo(nu.dtype).tiny
    scaled = rotated * jax.lax.rsqrt(nu + DAMPING**2 * jnp.mean(nu) + floor)
    ascent = _rotated(scaled, leaf.row_basis.mT, leaf.column_basis.mT)

    def including(covariance: jax.Array, rows: jax.Array, nu: jax.Array) -> jax.Array:
        if covariance.size == 1:
            return covariance
        # Every column counts alike, or the few largest would choose the basis of the rows.
        spread = jnp.mean(nu, 0)
        rows = rows * jnp.sqrt(jnp.mean(spread) / (spread + DAMPING * jnp.mean(spread) + floor))
        blocks = _squeezed(rows.reshape(*covariance.shape[:2], -1))
        latest = _einsum("...ic,...jc->...ij", blocks, blocks)
        return optax.incremental_update(latest, covariance, weight)

    leaf = leaf._replace(
        nu=nu.reshape(gradient.shape),
        row_covariance=including(leaf.row_covariance, rotated, nu),
        column_covariance=including(leaf.column_covariance, rotated.T, nu.T),
    )
    return ascent.reshape(gradient.shape).astype(gradient.dtype), _with_whole_rotations(leaf)


def _rotated(matrix: jax.Array, rows: jax.Array, columns: jax.Array) -> jax.Array:
    """rowsᵀ · matrix · columns, where both are block diagonal, or of size 1 for the identity."""
    shape = matrix.shape
    if rows.size > 1:
        rows = _squeezed(rows)
        matrix = _einsum("...ij,...ic->...jc", rows, matrix.reshape(*rows.shape[:-1], -1))
    if columns.size > 1:
        columns = _squeezed(columns)
        matrix = _einsum("r...i,...ij->r...j", matrix.reshape(-1, *columns.shape[:-1]), columns)
    return matrix.reshape(shape)


def _squeezed(blocks: jax.Array) -> jax.Array:
    """XLA copies the operands of a batched product, even if the batch is one."""
    return blocks[0] if len(blocks) == 1 else blocks


@jax.jit
def _refreshed(leaf: _Leaf) -> _Leaf:
    row_basis, row_covariance, row_turn = turned(leaf.row_basis, leaf.row_covariance)
    column_basis, column_covariance, turn = turned(leaf.column_basis, leaf.column_covariance)
    # Variances mix by the squares of the turn, as those of uncorrelated entries do.
    nu = _rotated(leaf.nu.reshape(_matrix_shape(leaf.nu.shape)), row_turn**2, turn**2)
    nu = nu.reshape(leaf.nu.shape)
    return _with_whole_rotations(
        _Leaf(nu, row_basis, column_basis, row_covariance, column_covariance)
    )
