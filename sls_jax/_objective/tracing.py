"""A user's function as it is now: a program that keys compiled code, and the values that it reads.

`jax.jit` keeps a function's first trace, and with it every variable that the function read. So the
function is traced again at each call. Its numbers and arrays become an argument, and what is left
is compared with earlier programs.
"""

import contextlib
import functools
import hashlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from sls_jax._core.types import PyTree
from sls_jax._objective.hoisting import Reader

_programs: "weakref.WeakValueDictionary[Hashable, Program]" = weakref.WeakValueDictionary()


class Program:
    """`program(*inputs, values)`. Traces that differ only in their values give the same object."""

    run: Callable[..., Any]

    def __init__(self, key: Hashable) -> None:
        self.key = key

    def __call__(self, *arguments: Any) -> Any:
        return self.run(*arguments)

    @property
    def digest(self) -> str:
        """Equal digests mean equal programs. With another jax, a program may get another one."""
        return hashlib.sha256(repr(self.key).encode()).hexdigest()[:12]


class Traced(NamedTuple):
    program: Program
    values: PyTree  # what the function closes over, tracers included
    jaxpr: Any


def chosen_precision() -> str:
    return getattr(jax.config, "jax_default_matmul_precision") or "highest"  # noqa: B009


def hoisted(function: Callable[..., Any], *inputs: PyTree, has_gradient: bool = True) -> Traced:
    """Trace `function(*inputs)`, which is then `program(*inputs, values)` for these shapes.

    Inputs may be arrays, tracers or `ShapeDtypeStruct`s. With `has_gradient`, the result is a
    scalar that will be differentiated in the first input.
    """
    if jax.sharding.get_abstract_mesh().manual_axes:  # a trace fixes what varies between replicas
        return _whole(function, inputs, has_gradient)
    jaxpr, result = _trace(function, inputs)
    key, run = (reader := Reader()).read(jaxpr)
    if reader.met_old_trace:  # JAX has kept a helper's trace, but not under a new axis name
        jaxpr, result = _trace(function, inputs, axis_name=object())
        key, run = (reader := Reader()).read(jaxpr)
    structure, values = jax.tree.structure(result), reader.values()

    def closure_free(*arguments: PyTree) -> PyTree:
        return jax.tree.unflatten(structure, run(arguments[-1], *jax.tree.leaves(arguments[:-1])))

    if has_gradient and reader.rules:  # only the gradient shows what a rule reads
        known = _gradient_key(key, tuple(reader.rules))
        with contextlib.suppress(jax.errors.UnexpectedTracerError):
            if not known:
                gradient, _ = _trace(jax.grad(closure_free), (*inputs, values))
                if not any(isinstance(const, jax.core.Tracer) for const in gradient.consts):
                    known.append(Reader().key(gradient))
        if not known:  # the rule closes over a traced value
            return _whole(function, inputs, has_gradient)
        key = key, *known
    key = key, structure, jax.tree.structure(inputs)
    return Traced(_interned(key, closure_free), values, jaxpr)


@functools.lru_cache(4)
def _gradient_key(key: Hashable, rules: tuple[Any, ...]) -> list[Hashable]:
    """A place for it. Rules are the same objects again if a library's `jit` has kept them."""
    return []


def _whole(function: Callable[..., Any], inputs: PyTree, has_gradient: bool) -> Traced:
    """As `hoisted`, for a trace that cannot be run again. New values then compile again."""
    jaxpr, _ = _trace(function, inputs)
    shown = _trace(jax.value_and_grad(function), inputs)[0] if has_gradient else jaxpr
    key = "whole", Reader().key(shown), jax.tree.structure(inputs)
    return Traced(_interned(key, lambda *arguments: function(*arguments[:-1])), (), jaxpr)


def _trace(function: Callable[..., Any], inputs: PyTree, axis_name: Hashable = __name__) -> Any:
    # JAX keeps traces by the function's identity and by the axes in scope.
    trace = jax.make_jaxpr(lambda *x: function(*x), axis_env=[(axis_name, 1)], return_shape=True)
    with jax.default_matmul_precision(chosen_precision()):
        return trace(*inputs)


def _interned(key: Hashable, run: Callable[..., Any]) -> Program:
    program = _programs.setdefault(key, Program(key))
    program.run = run  # the rules of an earlier trace may read variables that have changed since
    return program
