"""A user's function as it is now: a program that keys compiled code, and the values that it reads.

`jax.jit` keeps a function's first trace, and with it every variable that the function read. So the
function is traced afresh at each call. Its numbers and arrays become an argument, and what is left
is compared with earlier programs.
"""

import contextlib
import functools
import hashlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from sls_jax._core.checks import refusing_derivative
from sls_jax._core.types import PyTree
from sls_jax._objective import jaxprs, placement
from sls_jax._objective.contexts import Reading
from sls_jax._objective.hoisting import Reader

_programs: "weakref.WeakValueDictionary[Hashable, Program]" = weakref.WeakValueDictionary()
_without_derivative = refusing_derivative(
    "A custom_jvp or custom_vjp in the loss closes over a traced value, so the fit has no "
    "derivative in what the loss closes over. Make that value an argument of the rule."
)


class Program:
    """`program(*inputs, values)`. Traces that differ only in their values give the same object."""

    run: Callable[..., Any]
    mesh: Any  # with Explicit axes, if the function closes over an array on one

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


def hoisted(function: Callable[..., Any], *inputs: PyTree, has_gradient: bool = True) -> Traced:
    """Trace `function(*inputs)`, which is then `program(*inputs, values)` for these shapes.

    Inputs may be arrays, tracers or `ShapeDtypeStruct`s. With `has_gradient`, the result is a
    scalar that will be differentiated in the first input.
    """
    with Reading() as reading:
        jaxpr, structure, mesh = _on_its_mesh(reading, function, inputs)
        reader = Reader()
        if mesh is None and not jax.sharding.get_abstract_mesh().manual_axes:
            key, flat = reader.read(jaxpr)
            values = reader.values()

            def run(*arguments: PyTree) -> PyTree:
                return structure.unflatten(flat(arguments[-1], *jax.tree.leaves(arguments[:-1])))

        else:
            key = reader.key(jaxpr)
            run, values = _traced_for_each_type(function, len(inputs), jaxpr, mesh)

        key = key, structure, jax.tree.structure(inputs)
        if has_gradient and reader.rules:  # only the gradient shows what a rule reads
            known = _gradient_key(reading.value, key, tuple(reader.rules))
            with contextlib.suppress(jax.errors.UnexpectedTracerError):
                if not known:
                    gradient, _ = reading.trace(jax.grad(run), (*inputs, values))
                    known += [] if _tracers(gradient) else [reader.key(gradient)]
            if not known:
                return _whole(reading, function, inputs, jaxpr)
            key = key, *known
    return Traced(_interned(key, run, mesh), values, jaxpr)


@functools.lru_cache(4)
def _gradient_key(context: object, key: Hashable, rules: tuple[Any, ...]) -> list[Hashable]:
    """A place for it. The very same rules in the same context are JAX's own, and cannot change."""
    return []


def _on_its_mesh(reading: Reading, function: Any, inputs: PyTree) -> tuple[Any, Any, Any]:
    """Its trace, and the mesh to enter, if it closes over an array on Explicit axes."""
    mesh = jax.sharding.get_abstract_mesh()
    try:
        jaxpr, structure = reading.trace(function, inputs)
    except ValueError as error:
        if "context mesh" not in str(error):
            raise
    else:
        meshes = (jax.typeof(array).sharding.mesh for array in _arrays(jaxpr))
        explicit = [found for found in meshes if found.explicit_axes]
        if not explicit or mesh.manual_axes or mesh.explicit_axes:
            return jaxpr, structure, None
        mesh = explicit[0]
    return *reading.trace(placement.with_explicit_axes(function, mesh), inputs), mesh


def _traced_for_each_type(function: Any, count: int, jaxpr: Any, mesh: Any) -> tuple[Any, PyTree]:
    """Under `shard_map` or Explicit axes, a trace holds only for inputs that are split alike."""
    arrays, traces = _arrays(jaxpr), {}

    def run(*arguments: PyTree) -> PyTree:
        *inputs, values = arguments
        leaves = jax.tree.leaves(inputs)
        if (types := tuple(map(jax.typeof, leaves))) not in traces:
            with Reading() as reading:
                traces[types] = reading.trace(function, inputs)
        jaxpr, structure = traces[types]
        given = dict(zip(map(id, arrays), values["arrays"], strict=True))
        consts = [given.get(id(const), const) for const in jaxpr.consts]
        return structure.unflatten(jaxprs.with_consts(jaxpr, consts, leaves))

    values = {"arrays": list(map(placement.movable, arrays))}
    if mesh is None:
        return run, values
    specs = {"arrays": [jax.typeof(array).sharding.spec for array in arrays]}
    on_auto_axes = placement.with_explicit_axes(lambda values: values, mesh, (specs,))(values)
    return placement.with_explicit_axes(run, mesh, (*[jax.P()] * count, specs)), on_auto_axes


def _whole(reading: Reading, function: Any, inputs: PyTree, jaxpr: Any) -> Traced:
    """A rule that closes over a traced value cannot run again, so the function itself is called."""
    gradient, _ = reading.trace(jax.value_and_grad(function), inputs)
    key = Reader().key(gradient), jax.tree.structure(inputs)
    program = _interned(key, lambda *arguments: function(*arguments[:-1]))
    return Traced(program, _without_derivative({"arrays": _tracers(gradient)}), jaxpr)


def _arrays(jaxpr: Any) -> list[Any]:
    return [const for const in jaxpr.consts if isinstance(const, jax.Array)]


def _tracers(jaxpr: Any) -> list[Any]:
    return [const for const in jaxpr.consts if isinstance(const, jax.core.Tracer)]


def _interned(key: Hashable, run: Callable[..., Any], mesh: Any = None) -> Program:
    program = _programs.setdefault(key, Program(key))
    program.run = run  # the rules of an earlier trace may read variables that have changed since
    program.mesh = mesh
    return program
