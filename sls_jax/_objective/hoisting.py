"""Splits a jaxpr into a key that describes it, its values, and a function that takes them.

Numbers inside a loop, a branch or a rule stay in the key, and what cannot be compared gets a key
that equals no other. Either way a change compiles again, and is never missed.
"""

import collections
import dataclasses
import hashlib
import itertools
import types
import uuid
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np

from sls_jax._core.types import PyTree
from sls_jax._objective import jaxprs, placement


def key(jaxpr: Any) -> Hashable:
    """Describes a jaxpr together with its values."""
    outline, constants, _, _ = _numbered(jaxpr)
    return outline, tuple(map(_content, constants.values()))


def split(jaxpr: Any, structure: Any) -> tuple[Hashable, Callable[..., PyTree], PyTree]:
    """Its key, `run(*inputs, values)`, and the values: arrays, and a vector for each dtype."""
    outline, constants, steps, outputs = _numbered(jaxpr)
    exponents = {given[1] for eqn, given, _ in steps if jaxprs.is_power(eqn)}
    held: dict[str, list[Any]] = collections.defaultdict(list)
    fixed, places = {}, {}
    for number, value in constants.items():
        # XLA turns `x ** 2.0` into a product if it sees the 2.
        is_square = number in exponents and isinstance(value, np.ndarray) and np.all(value == 2)
        if is_square or isinstance(value, jax.Ref) or value.dtype == jax.dtypes.float0:
            fixed[number] = value
            continue
        kind = "arrays" if isinstance(value, jax.Array) or value.shape else value.dtype.name
        places[number] = kind, len(held[kind])
        held[kind].append(placement.movable(value))

    def run(*arguments: PyTree) -> PyTree:
        listed = {kind: list(some) for kind, some in arguments[-1].items()}
        made = dict(enumerate(jax.tree.leaves(arguments[:-1]))) | fixed
        made |= {number: listed[kind][index] for number, (kind, index) in places.items()}
        for eqn, given, results in steps:
            made.update(zip(results, jaxprs.run(eqn, [made[at] for at in given]), strict=True))
        return structure.unflatten(made[at] for at in outputs)

    values = {kind: some if kind == "arrays" else np.array(some) for kind, some in held.items()}
    return (outline, *places.items(), *map(_content, fixed.values())), run, values


def _numbered(jaxpr: Any) -> tuple[Hashable, dict[int, Any], list[Any], tuple[int, ...]]:
    """An outline, and the constants, steps and outputs, with a number for each array."""
    inputs = jaxprs.input_types(jaxpr)
    numbers, constants, steps = itertools.count(len(inputs)), {}, []
    outline: list[Hashable] = []

    def constant(value: Any, aval: Any) -> int:
        if not isinstance(value, jax.Array | jax.Ref):
            # JAX reuses its float32 copy of a NumPy array for as long as anyone holds that copy.
            value = np.array(value, aval.dtype)
        constants[number := next(numbers)] = value
        outline.append(aval)
        return number

    def record(eqn: Any, given: list[int]) -> list[int]:
        known = [constants[number] for number in given if number in constants]
        if len(known) == len(given) > 0 and isinstance(known[0], jax.Ref):
            # A `Ref` is read now if it can be, since JAX takes none in a linear solve.
            return [constant(found, jax.typeof(found)) for found in jaxprs.bind(eqn, known)]
        steps.append((eqn, given, results := [next(numbers) for _ in eqn.outvars]))
        outline.append((eqn.primitive, tuple(given), _frozen(jaxprs.settings(eqn))))
        return results

    outputs = tuple(jaxprs.evaluate(jaxpr, range(len(inputs)), constant, record))
    return (inputs, tuple(outline), outputs), constants, steps, outputs


def _frozen(param: Any) -> Hashable:
    if isinstance(param, tuple | list):
        return tuple(map(_frozen, param))
    if jaxprs.is_jaxpr(param):
        return key(param)
    if isinstance(param, float | np.generic | np.ndarray | jax.Array):
        return _content(param)
    if hasattr(param, "callback_func"):  # JAX wraps a callback anew in each trace
        return _Live((_identity(param.callback_func), param.in_tree), param)
    try:
        hash(param)
    except TypeError:
        return uuid.uuid4()
    return param


@dataclasses.dataclass(frozen=True)
class _Live:
    """What is read only when the program runs. It is kept alive, so an `id` can stand for it."""

    identity: Hashable
    value: Any = dataclasses.field(compare=False)

    def __repr__(self) -> str:
        return uuid.uuid4().hex  # no digest can vouch for it


def _identity(function: Any) -> Hashable:
    """Of a callback. It reads and writes its variables, so they must be the very same ones."""
    if not isinstance(function, types.FunctionType):
        return _frozen(function)
    if function.__module__ == "equinox._errors":  # diffrax's checks only raise, with a random mark
        return function.__code__
    parts = function.__code__, function.__globals__, function.__defaults__, function.__kwdefaults__
    return tuple(map(id, parts + (function.__closure__ or ())))


def _content(value: Any) -> Hashable:
    if isinstance(value, jax.core.Tracer | jax.Ref):
        return _Live(id(value), value)
    if isinstance(value, jax.Array) and jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key):
        with jax.core.eval_context():
            value = jax.random.key_data(value)
    array = placement.to_host(value) if isinstance(value, jax.Array) else np.asarray(value)
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
