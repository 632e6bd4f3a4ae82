"""Reads a jaxpr into a key that describes it, and a function that takes its values as arguments.

Numbers inside a loop, a branch or a rule stay in the key, and what cannot be compared gets a key
that equals no other. Either way a change compiles again, and is never missed.
"""

import collections
import dataclasses
import hashlib
import itertools
import types
import uuid
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sls_jax._core.types import PyTree
from sls_jax._objective import jaxprs, placement


class Reader:
    def __init__(self) -> None:
        self.rules: list[Any] = []  # the equations with derivatives that a jaxpr does not show
        self._held: dict[str, list[Any]] = collections.defaultdict(list)

    def values(self) -> PyTree:
        """The arrays, and the numbers of each dtype in one vector."""
        held = self._held.items()
        return {kind: some if kind == "arrays" else np.array(some, kind) for kind, some in held}

    def key(self, jaxpr: Any) -> Hashable:
        """Describes a jaxpr together with its values."""
        return self.read(jaxpr, hoist=False)[0]

    def read(self, jaxpr: Any, hoist: bool = True) -> tuple[Hashable, Callable[..., list[Any]]]:
        """Its key, and `run(values, *inputs)`. Inputs and results are numbered in their order."""
        inputs, steps = jaxprs.input_types(jaxpr), []
        numbers, places = itertools.count(len(inputs)), {}

        def place(operand: Any, hoist: bool = hoist) -> Hashable:
            if isinstance(operand, _Constant) and operand not in places:
                places[operand] = self._place(operand, hoist)
            return places.get(operand, operand)

        def record(eqn: Any, operands: list[Any]) -> list[Any]:
            known = [operand.value for operand in operands if isinstance(operand, _Constant)]
            if hoist and len(known) == len(operands) > 0 and isinstance(known[0], jax.Ref):
                # A `Ref` is read now if it can be, since JAX takes none in a linear solve.
                return [_Constant(found, jax.typeof(found)) for found in jaxprs.bind(eqn, known)]
            if _is_two(exponent := jaxprs.exponent(eqn, operands)):
                place(exponent, hoist=False)  # XLA turns `x ** 2.0` into a product if it sees the 2
            steps.append((eqn, tuple(map(place, operands))))
            return [next(numbers) for _ in eqn.outvars]

        outputs = tuple(map(place, jaxprs.evaluate(jaxpr, range(len(inputs)), _Constant, record)))

        def run(values: PyTree, *inputs: Any) -> list[Any]:
            made = list(inputs)
            for eqn, given in steps:
                made += jaxprs.run(eqn, [_fetch(at, made, values) for at in given])
            return [_fetch(at, made, values) for at in outputs]

        keys = tuple((eqn.primitive, given, self._params(eqn)) for eqn, given in steps)
        return (inputs, keys, outputs), run

    def _place(self, constant: "_Constant", hoist: bool) -> Hashable:
        value, aval = constant.value, constant.aval
        if not hoist or isinstance(value, jax.Ref) or aval.dtype == jax.dtypes.float0:
            return _Fixed((_content(value), aval), value)
        is_array = isinstance(value, jax.Array) or aval.shape != ()
        kind = "arrays" if is_array else aval.dtype.name
        # JAX reuses its float32 copy of a NumPy array for as long as anyone holds that copy.
        held = placement.movable(value) if isinstance(value, jax.Array) else np.array(value)
        self._held[kind].append(held)
        return kind, len(self._held[kind]) - 1, aval

    def _params(self, eqn: Any) -> Hashable:
        if (function := jaxprs.without_rules(eqn)) is not None:
            self.rules.append(eqn)
            return self.key(function)
        return self._frozen(tuple(eqn.params.items()))

    def _frozen(self, param: Any) -> Hashable:
        if isinstance(param, tuple | list):
            return tuple(map(self._frozen, param))
        if jaxprs.is_jaxpr(param):
            return self.key(param)
        if isinstance(param, float | np.generic | np.ndarray | jax.Array):
            return _content(param)
        if hasattr(param, "callback_func"):  # JAX wraps a callback anew in each trace
            return _Live((_identity(param.callback_func), param.in_tree), param)
        return _comparable(param)


@dataclasses.dataclass(frozen=True, eq=False)
class _Constant:
    value: Any
    aval: Any


@dataclasses.dataclass(frozen=True)
class _Fixed:
    """A value that stays in the program."""

    content: Hashable
    value: Any = dataclasses.field(compare=False, repr=False)


class _Live(_Fixed):
    """What is read only when the program runs. It is kept alive, so an `id` can stand for it."""

    def __repr__(self) -> str:
        return uuid.uuid4().hex  # no digest can vouch for it


def _identity(function: Any) -> Hashable:
    """Of a callback. It reads and writes its variables, so they must be the very same ones."""
    if not isinstance(function, types.FunctionType):
        return _comparable(function)
    if function.__module__ == "equinox._errors":  # diffrax's checks only raise, with a random mark
        return function.__code__
    parts = function.__code__, function.__globals__, function.__defaults__, function.__kwdefaults__
    return tuple(map(id, parts + (function.__closure__ or ())))


def _comparable(param: Any) -> Hashable:
    try:
        hash(param)
    except TypeError:
        return uuid.uuid4()
    return param


def _content(value: Any) -> Hashable:
    if isinstance(value, jax.core.Tracer | jax.Ref):
        return _Live(id(value), value)
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        with jax.core.eval_context():
            value = jax.random.key_data(value)
    array = placement.to_host(value) if isinstance(value, jax.Array) else np.asarray(value)
    return array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()


def _is_two(operand: Any) -> bool:
    is_number = isinstance(operand, _Constant) and not isinstance(operand.value, jax.Array)
    return is_number and bool(np.all(np.asarray(operand.value) == 2))


def _fetch(place: Any, made: Sequence[Any], values: PyTree) -> Any:
    if isinstance(place, int):
        return made[place]
    if isinstance(place, _Fixed):
        return place.value
    kind, index, _ = place
    held = values[kind]
    return held[index] if kind == "arrays" else lax.index_in_dim(held, index, 0, False)
