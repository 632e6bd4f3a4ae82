"""A user's function as it is now: a program that keys compiled code, and the values that it reads.

`jax.jit` keeps a function's first trace, and with it every variable that the function read. So the
function is traced afresh at each call. Its numbers and arrays become an argument, and what is left
is compared with earlier programs.
"""

import contextlib
import hashlib
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from sls_jax._core.checks import refusing_derivative
from sls_jax._core.types import PyTree
from sls_jax._objective import jaxprs, placement
from sls_jax._objective.hoisting import Reader

# JAX keeps a helper's trace under this context's value, and each reading of a loss has a new one.
_context, _reading = jax.make_user_context(), object()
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


def chosen_precision() -> str:
    return getattr(jax.config, "jax_default_matmul_precision") or "highest"  # noqa: B009


def as_last_read() -> contextlib.AbstractContextManager[Any]:
    """JAX runs rules of derivatives long after the trace. Here they too meet no older trace."""
    return _context(_reading)


def hoisted(function: Callable[..., Any], *inputs: PyTree, has_gradient: bool = True) -> Traced:
    """Trace `function(*inputs)`, which is then `program(*inputs, values)` for these shapes.

    Inputs may be arrays, tracers or `ShapeDtypeStruct`s. With `has_gradient`, the result is a
    scalar that will be differentiated in the first input.
    """
    global _reading
    _reading = object()
    jaxpr, structure, mesh = _on_its_mesh(function, inputs)
    reader = Reader()
    if mesh is None and not jax.sharding.get_abstract_mesh().manual_axes:
        key, flat = reader.read(jaxpr)
        values = reader.values()

        def run(*arguments: PyTree) -> PyTree:
            return structure.unflatten(flat(arguments[-1], *jax.tree.leaves(arguments[:-1])))

    else:
        key = reader.key(jaxpr)
        run, values = _traced_for_each_type(function, len(inputs), jaxpr, mesh)

    if has_gradient and reader.has_rules:  # only the gradient shows what a rule reads
        try:
            gradient, _ = _trace(jax.grad(run), (*inputs, values))
        except jax.errors.UnexpectedTracerError:
            gradient = None
        if gradient is None or _tracers(gradient):
            return _whole(function, inputs, jaxpr)
        key = key, reader.key(gradient)
    key = key, structure, jax.tree.structure(inputs)
    return Traced(_interned(key, run, mesh), values, jaxpr)


def _on_its_mesh(function: Callable[..., Any], inputs: PyTree) -> tuple[Any, Any, Any]:
    """Its trace, and the mesh to enter, if it closes over an array on Explicit axes."""
    mesh = jax.sharding.get_abstract_mesh()
    try:
        jaxpr, structure = _trace(function, inputs)
    except ValueError as error:
        if "context mesh" not in str(error):
            raise
    else:
        meshes = (jax.typeof(array).sharding.mesh for array in _arrays(jaxpr))
        explicit = [found for found in meshes if found.explicit_axes]
        if not explicit or mesh.manual_axes or mesh.explicit_axes:
            return jaxpr, structure, None
        mesh = explicit[0]
    return *_trace(placement.with_explicit_axes(function, mesh), inputs), mesh


def _traced_for_each_type(function: Any, count: int, jaxpr: Any, mesh: Any) -> tuple[Any, PyTree]:
    """Under `shard_map` or Explicit axes, a trace holds only for inputs that are split alike."""
    arrays, traces = _arrays(jaxpr), {}

    def run(*arguments: PyTree) -> PyTree:
        *inputs, values = arguments
        leaves = jax.tree.leaves(inputs)
        if (types := tuple(map(jax.typeof, leaves))) not in traces:
            traces[types] = _trace(function, inputs)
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


def _whole(function: Callable[..., Any], inputs: PyTree, jaxpr: Any) -> Traced:
    """A rule that closes over a traced value cannot run again, so the function itself is called."""
    gradient, _ = _trace(jax.value_and_grad(function), inputs)
    key = Reader().key(gradient), jax.tree.structure(inputs)
    program = _interned(key, lambda *arguments: function(*arguments[:-1]))
    return Traced(program, _without_derivative({"arrays": _tracers(gradient)}), jaxpr)


def _arrays(jaxpr: Any) -> list[Any]:
    return [const for const in jaxpr.consts if isinstance(const, jax.Array)]


def _tracers(jaxpr: Any) -> list[Any]:
    return [const for const in jaxpr.consts if isinstance(const, jax.core.Tracer)]


def _trace(function: Callable[..., Any], inputs: PyTree) -> tuple[Any, Any]:
    with as_last_read(), jax.default_matmul_precision(chosen_precision()):
        jaxpr, result = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*inputs)
    return jaxpr, jax.tree.structure(result)


def _interned(key: Hashable, run: Callable[..., Any], mesh: Any = None) -> Program:
    program = _programs.setdefault(key, Program(key))
    program.run = run  # the rules of an earlier trace may read variables that have changed since
    program.mesh = mesh
    return program
