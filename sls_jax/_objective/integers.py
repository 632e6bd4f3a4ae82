"""Refuses a loss whose arithmetic on a column of integers would wrap around in JAX's 32 bits.

The least and the greatest value of each integer are followed through the loss's jaxpr. Bounds have
the shape (2, rows, *shape). They are first taken over all rows at once, which is quick but may
overstate a result, and only then row by row.
"""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal

from sls_jax._core.types import PyTree
from sls_jax._objective import placement, user_data
from sls_jax._objective.data_checks import device_dtype, name_of

_ELEMENTWISE: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "square": np.square,
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "max": np.maximum,
    "min": np.minimum,
    "floor_divide": lambda x, y: x // np.where(y == 0, 1, y),
    "remainder": lambda x, y: np.where(x * y > 0, np.minimum(abs(x), abs(y)), abs(y)) * np.sign(y),
    "shift_left": lambda x, y: x * 2**y,
    "shift_right_arithmetic": lambda x, y: x // 2**y,
    "_where": np.where,
}
_ON_CONSTANTS: dict[str, Any] = {"and": np.bitwise_and, "shift_right_logical": np.right_shift}
_REDUCTIONS: dict[str, Any] = {"reduce_sum": np.sum, "reduce_prod": np.prod}
_RUNNING: dict[str, Any] = {"cumsum": np.cumsum, "cumprod": np.cumprod}


class _Range(NamedTuple):
    bounds: np.ndarray
    source: str = ""  # the user's array that it comes from, if any


def require_no_overflow(closed: Any, params: PyTree, data: PyTree, args: tuple[Any, ...]) -> None:
    """`closed` is the trace of `loss(params, example, *args)`."""
    columns = {name_of(path): leaf for path, leaf in jax.tree.leaves_with_path(data)}
    others = [_known(leaf, "args") if _is_narrow(leaf) else None for leaf in jax.tree.leaves(args)]
    narrow = {name: placement.to_host(leaf) for name, leaf in columns.items() if _is_narrow(leaf)}

    def follow(bounds: dict[str, Any]) -> None:
        given = [_Range(np.array(bounds[n], float), n) if n in bounds else None for n in columns]
        with np.errstate(all="ignore"):
            _follow(closed, [None] * len(jax.tree.leaves(params)) + given + others)

    try:
        if narrow or any(others):
            follow({name: ([leaf.min(0)], [leaf.max(0)]) for name, leaf in narrow.items()})
    except OverflowError:
        if not narrow:
            raise
        for rows in user_data.blocks(max(narrow.values(), key=np.size)):
            follow({name: (leaf[rows], leaf[rows]) for name, leaf in narrow.items()})


def _is_narrow(leaf: Any) -> bool:
    """Unsigned 32 bits are left alone, since hashes rely on their wrapping."""
    if not isinstance(leaf, np.ndarray | np.generic | jax.Array | int) or np.size(leaf) == 0:
        return False
    leaf = np.asarray(leaf) if isinstance(leaf, int) else leaf
    traced = isinstance(leaf, jax.core.Tracer)
    return not traced and leaf.dtype != np.uint32 and device_dtype(leaf) in (np.int32, np.uint32)


def _known(value: Any, source: str = "") -> _Range:
    return _Range(np.broadcast_to(placement.to_host(value), (2, 1, *np.shape(value))), source)


def _follow(closed: Any, inputs: Sequence[_Range | None]) -> list[_Range | None]:
    jaxpr = getattr(closed, "jaxpr", closed)
    # Calls, loops and branches all take the last of their equation's inputs.
    ranges = dict(zip(reversed(jaxpr.invars), reversed(inputs), strict=False))
    consts = zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=False)
    concrete = ((var, const) for var, const in consts if not isinstance(const, jax.core.Tracer))
    ranges |= {var: _known(const) for var, const in concrete if _is_integer(var)}

    def read(atom: Any) -> _Range | None:
        if not _is_integer(atom):
            return None
        found = _known(atom.val) if isinstance(atom, Literal) else ranges.get(atom)
        return found and found._replace(bounds=_shaped(found.bounds, atom.aval.shape))

    for eqn in jaxpr.eqns:
        given = list(map(read, eqn.invars))
        name = eqn.params.get("name") if eqn.primitive.name == "jit" else eqn.primitive.name
        inner = [p for p in jax.tree.leaves(eqn.params) if hasattr(p, "eqns")]
        if name == "_where" and not all(given):
            name = "jit"  # its condition is unknown, so it is followed like any other call
        # For x ** y, JAX squares x six times and selects. What it does not select may wrap.
        if name not in ("mul", "_where"):
            _require_room(given, eqn.invars)
        given = given[name == "select_n" :]  # either case may be chosen
        integer = any(map(_is_integer, eqn.outvars))
        if inner and not (integer and name in _ELEMENTWISE):
            for body in inner if any(given) else ():  # of several branches, the last one stands
                ranges.update(zip(eqn.outvars, _follow(body, given), strict=False))
        elif integer and (all(given) or (given[0] and name not in _ELEMENTWISE)):
            source = max((one.source for one in given if one), default="")
            results = _apply(name, eqn, [one.bounds.astype(float) for one in given if one])
            for var, bounds in zip(eqn.outvars, results, strict=False):
                chosen_type = source and var.aval.dtype != eqn.invars[0].aval.dtype
                is_cast = name == "convert_element_type"
                ranges[var] = None if is_cast and chosen_type else _Range(bounds, source)
    _require_room(outputs := list(map(read, jaxpr.outvars)), jaxpr.outvars)
    return outputs


def _apply(name: str, eqn: Any, given: list[np.ndarray]) -> Sequence[np.ndarray]:
    params, shape = eqn.params, eqn.outvars[0].aval.shape
    aligned = [
        x.reshape(*x.shape[:2], *[1] * (len(shape) + 2 - x.ndim), *x.shape[2:]) for x in given
    ]
    if name in _ON_CONSTANTS and [np.array_equal(*x) for x in given] == [True, True]:
        return [_ON_CONSTANTS[name](*(x.astype(int) for x in aligned))]
    if name in _ELEMENTWISE or name == "integer_pow":
        function = _ELEMENTWISE.get(name, lambda x: x ** params.get("y", 1))
        corners = itertools.product(*((*x, np.clip(0, *x)) for x in aligned))
        values = np.array([function(*corner) for corner in corners])
        return [np.array([np.fmin.reduce(values), np.fmax.reduce(values)])]  # 0 · ∞ is NaN
    if name == "iota":
        return [_known(np.indices(shape, sparse=True)[params["dimension"]]).bounds]
    first = given[0]
    if name in _REDUCTIONS:
        return [_REDUCTIONS[name](first, tuple(axis + 2 for axis in params["axes"]))]
    if name in _RUNNING:
        return [_RUNNING[name](first, params["axis"] + 2)]
    if name == "dot_general":
        terms = math.prod(first.shape[2 + axis] for axis in params["dimension_numbers"][0][0])
        greatest = terms * math.prod(abs(_shaped(x, ())).max(0) for x in given)
        return [np.array([-greatest * any(x.min() < 0 for x in given), greatest])]
    if name == "slice":
        ends = (
            params["start_indices"],
            params["limit_indices"],
            params["strides"] or [1] * len(shape),
        )
        return [first[:, :, *map(slice, *ends)]]
    if name == "unstack":
        return list(np.moveaxis(first, params["axis"] + 2, 0))
    if name in ("select_n", "concatenate", "stack"):
        return [_shaped(np.stack(np.broadcast_arrays(*(_shaped(x, ()) for x in given)), 2), ())]
    return [first] * len(eqn.outvars)  # it only moves entries, or makes them no greater


def _shaped(bounds: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """If the number of entries differs, each gets the bounds of them all."""
    flat = bounds.reshape(*bounds.shape[:2], -1)
    if flat.shape[2] == math.prod(shape):
        return flat.reshape(*flat.shape[:2], *shape)
    hull = np.array([flat[0].min(1), flat[1].max(1)]).reshape(2, -1, *[1] * len(shape))
    return np.broadcast_to(hull, (*hull.shape[:2], *shape))


def _is_integer(atom: Any) -> bool:
    return getattr(atom.aval, "dtype", None) in (np.int32, np.uint32) and atom.aval.size > 0


def _require_room(ranges: Sequence[_Range | None], atoms: Sequence[Any]) -> None:
    for found, atom in zip(ranges, atoms, strict=True):
        if not (found and found.source):
            continue
        low, high, limits = found.bounds.min(), found.bounds.max(), np.iinfo(atom.aval.dtype)
        if low < limits.min or high > limits.max:
            raise OverflowError(
                f"The loss computes with the integers in {found.source}, and reaches "
                f"{max(low, high, key=abs):.3g}, which wraps around in JAX's {limits.dtype}. "
                "Convert them with .astype(float), or turn on 64 bits with jax_enable_x64."
            )
