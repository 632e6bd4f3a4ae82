"""Measures whether the loss's arithmetic on integers wraps around, for any row of the data.

Arithmetic on its integer inputs is done again in float32, which rounds but never wraps. An entry
that the two disagree on is lost, as is all that is computed from it. The loss wraps if it uses one.
int64 cannot serve instead: JAX fails to compile some of its operations inside a 32-bit `jit`.
"""

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sls_jax._core import trees
from sls_jax._core.types import PyTree
from sls_jax._objective import jaxprs, placement, programs, user_data
from sls_jax._objective.data_checks import device_dtype
from sls_jax._objective.sources import Stream, as_key
from sls_jax._objective.tracing import Program


class _Value(NamedTuple):
    array: Any
    lost: Any = None  # which entries have wrapped, if it is computed from integer inputs


def checked_start(
    loss: Program,
    params: PyTree,
    data: PyTree,
    args: tuple[Any, ...],
    axis_name: Hashable | None = None,
) -> PyTree:
    """`params`, unless `loss(params, row, *args)` wraps. A trace cannot raise, and gets NaN."""
    is_stream = isinstance(data, Stream)
    named = user_data.named(jax.eval_shape(lambda: _rows(data)) if is_stream else data)
    named += [("args", leaf) for leaf in jax.tree.leaves(args[:-1])]
    named += [("what it closes over", leaf) for leaf in args[-1].get("arrays", ())]
    if not any(followed := tuple(_can_wrap(leaf) for _, leaf in named)):
        return params
    program = programs.compiled(_wraps, (loss, followed), data.sample if is_stream else None)
    wraps = functools.partial(program, params, args)
    if trees.is_traced((params, data, args)) or jax.sharding.get_abstract_mesh().manual_axes:
        wrapped = wraps(data) if axis_name is None else lax.psum(1 * wraps(data), axis_name)
        return jax.tree.map(lambda leaf: jnp.where(wrapped, jnp.nan, leaf), params)
    with jax.core.eval_context():
        if not any(map(wraps, [data] if is_stream else user_data.in_equal_blocks(data))):
            return params
    names = dict.fromkeys(name for name, _ in itertools.compress(named, followed))
    raise OverflowError(
        f"The loss computes with the integers in {' and '.join(names)}, and a result wraps around "
        "in its dtype. Convert them with .astype(float), or use int64 with jax_enable_x64. "
        "For a hash that wraps on purpose, convert them with .astype('uint32')."
    )


def _can_wrap(leaf: Any) -> bool:
    """Unsigned 32 bits are left alone, since hashes rely on their wrapping."""
    leaf = leaf if hasattr(leaf, "dtype") else np.asarray(leaf)
    is_integer = jnp.issubdtype(leaf.dtype, jnp.integer) and leaf.dtype != np.uint32
    return is_integer and device_dtype(leaf).itemsize < 8


def _rows(data: PyTree) -> PyTree:
    """A stream has no end, so one chunk stands for it."""
    return data.sample(as_key(data.seed), data.values) if isinstance(data, Stream) else data


def _wraps(static: Any, params: PyTree, args: tuple[Any, ...], data: PyTree) -> jax.Array:
    loss, followed = static

    def of_row(params: PyTree, row: PyTree, args: tuple[Any, ...]) -> jax.Array:
        jaxpr = jax.make_jaxpr(functools.partial(loss, params))(row, *args)
        return _flagged(jaxpr, jax.tree.leaves((row, args)), followed)[1]

    check = of_row if loss.mesh is None else placement.with_explicit_axes(of_row, loss.mesh)
    return jax.vmap(check, (None, 0, None))(*lax.stop_gradient((params, _rows(data), args))).any()


def _flagged(jaxpr: Any, inputs: list[Any], followed: Sequence[bool] = ()) -> tuple[list[Any], Any]:
    """Its outputs, and whether it wraps. It follows the marked inputs, or else all signed ones."""
    flags: list[Any] = []

    def use(values: list[_Value], wholly: Any = True) -> None:
        flags.extend((value.lost & wholly).any() for value in values if value.lost is not None)

    def apply(eqn: Any, operands: list[_Value]) -> list[_Value]:
        arrays = [operand.array for operand in operands]
        results = jaxprs.bind(eqn, arrays) if eqn.outvars else []  # or it only prints
        if not results or all(operand.lost is None for operand in operands):
            return list(map(_Value, results))
        if lost := _lost(eqn, operands, results):
            return list(map(_Value, results, lost))
        use(operands, jaxprs.needs_high_bits(eqn, arrays))
        flags.append(jaxprs.look_inside(eqn, arrays, _flagged))
        return [_whole(result, _is_signed(result)) for result in results]

    given = itertools.zip_longest(inputs, followed or map(_is_signed, inputs))
    values = list(itertools.starmap(_whole, given))
    use(outputs := jaxprs.evaluate(jaxpr, values, lambda value, _: _Value(value), apply))
    return [output.array for output in outputs], jnp.array(flags).any()


def _whole(array: Any, is_followed: bool) -> _Value:
    return _Value(array, jnp.zeros_like(array, bool) if is_followed else None)


def _is_signed(array: Any) -> bool:
    return jnp.issubdtype(jax.typeof(array).dtype, jnp.signedinteger)


def _lost(eqn: Any, operands: list[_Value], results: list[Any]) -> list[Any]:
    """For each result. Empty if the operation is not arithmetic that floats can do too."""
    dtype = results[0].dtype
    if all(lost is None or jax.typeof(array).dtype != dtype for array, lost in operands):
        return []

    def as_float(value: _Value) -> Any:
        if jax.typeof(value.array).dtype != dtype:
            return value.array
        number = lax.convert_element_type(value.array, np.float32)
        return number if value.lost is None else jnp.where(value.lost, jnp.nan, number)

    arrays = [value.array for value in operands]
    floats = jaxprs.in_float32(eqn, arrays, list(map(as_float, operands)), dtype)
    half = 2.0 ** (8 * dtype.itemsize - 1)  # wrapping moves a number by twice this, or more
    pairs = zip(floats, results, strict=False)
    return [~(abs(true - found.astype(np.float32)) < half) for true, found in pairs]
