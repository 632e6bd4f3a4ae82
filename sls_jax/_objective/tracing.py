"""A user's function as it is now: a program that keys compiled code, and the values that it reads.

`jax.jit` keeps a function's first trace, and with it every variable that the function read. So the
function is traced afresh at each call, in a new context, which no cache can answer. Its numbers and
arrays become an argument, and what is left is compared with earlier programs.
"""

import contextlib
import dataclasses
import hashlib
import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax

from sls_jax._core.checks import refusing_derivative
from sls_jax._core.types import PyTree
from sls_jax._objective import hoisting, jaxprs, placement

_MOST_ENTRIES = 2**16  # that old contexts may leave in JAX's caches, at 2 to 20 kB each

_context = jax.make_user_context()
_latest, _entries = object(), 0
_programs: "weakref.WeakValueDictionary[Hashable, Program]" = weakref.WeakValueDictionary()
_without_derivative = refusing_derivative(
    "A custom_jvp or custom_vjp in the loss closes over a traced value, so the fit has no "
    "derivative in what the loss closes over. Make that value an argument of the rule."
)


@dataclasses.dataclass(eq=False)
class Program:
    """`program(*inputs, values)`. Traces that differ only in their values give the same object."""

    key: Hashable
    run: Callable[..., Any]
    mesh: Any  # with Explicit axes, if the function closes over an array on one
    hoisted: bool  # False if it calls the function itself, which closes over traced values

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
    context, is_hoisted = _new_context(), True
    jaxpr, structure, mesh = _on_its_mesh(function, inputs, context)
    if mesh is None and not jax.sharding.get_abstract_mesh().manual_axes:
        key, run, values = hoisting.split(jaxpr, structure)
    else:
        key = hoisting.key(jaxpr)
        run, values = _traced_for_each_type(function, len(inputs), jaxpr, mesh)
    if has_gradient and jaxprs.hides_rules(jaxpr):  # only the gradient shows what a rule reads
        gradient = None
        with contextlib.suppress(jax.errors.UnexpectedTracerError):
            gradient, _ = _trace(jax.grad(run), (*inputs, values), context)
        if gradient is None or _consts(gradient, jax.core.Tracer):
            # A rule that closes over a traced value cannot run again, so the function is called.
            gradient, _ = _trace(jax.value_and_grad(function), inputs, context)
            values = _without_derivative({"arrays": _consts(gradient, jax.core.Tracer)})
            key, run, mesh = None, lambda *arguments: function(*arguments[:-1]), None
            is_hoisted = False
        key = key, hoisting.key(gradient)
    key = key, structure, jax.tree.structure(inputs)
    program = _programs.setdefault(key, Program(key, run, mesh, is_hoisted))
    program.run = run  # the rules of an earlier trace may read variables that have changed since
    return Traced(program, values, jaxpr)


def chosen_precision() -> str:
    return getattr(jax.config, "jax_default_matmul_precision") or "highest"  # noqa: B009


def as_last_read() -> contextlib.AbstractContextManager[Any]:
    """JAX runs rules of derivatives long after the trace. Here they too meet no older trace."""
    return _context(_latest)


def _new_context() -> object:
    """JAX keeps the traces of a lasting function for good, and can only drop all of them."""
    global _latest, _entries
    _entries += sys.getrefcount(_latest)  # each entry of a cache has the context in its key
    if _entries > _MOST_ENTRIES:
        jax.clear_caches()
        _entries = 0
    _latest = context = object()
    return context


def _trace(function: Callable[..., Any], inputs: PyTree, context: object) -> tuple[Any, Any]:
    """A jaxpr, and the structure of its result."""
    with _context(context), jax.default_matmul_precision(chosen_precision()):
        jaxpr, result = jax.make_jaxpr(lambda *x: function(*x), return_shape=True)(*inputs)
    return jaxpr, jax.tree.structure(result)


def _on_its_mesh(function: Any, inputs: PyTree, context: object) -> tuple[Any, Any, Any]:
    """Its trace, and the mesh to enter, if it closes over an array on Explicit axes."""
    mesh = jax.sharding.get_abstract_mesh()
    try:
        jaxpr, structure = _trace(function, inputs, context)
    except ValueError as error:
        if "context mesh" not in str(error):
            raise
    else:
        meshes = (jax.typeof(array).sharding.mesh for array in _consts(jaxpr, jax.Array))
        explicit = [found for found in meshes if found.explicit_axes]
        if not explicit or mesh.manual_axes or mesh.explicit_axes:
            return jaxpr, structure, None
        mesh = explicit[0]
    return *_trace(placement.with_explicit_axes(function, mesh), inputs, context), mesh


def _traced_for_each_type(function: Any, count: int, jaxpr: Any, mesh: Any) -> tuple[Any, PyTree]:
    """Under `shard_map` or Explicit axes, a trace holds only for inputs that are split alike."""
    arrays, traces = _consts(jaxpr, jax.Array), {}

    def run(*arguments: PyTree) -> PyTree:
        *inputs, values = arguments
        if (types := tuple(map(jax.typeof, leaves := jax.tree.leaves(inputs)))) not in traces:
            traces[types] = _trace(function, inputs, _latest)
        jaxpr, structure = traces[types]
        given = dict(zip(map(id, arrays), values["arrays"], strict=True))
        return structure.unflatten(jaxprs.evaluate(jaxpr, leaves, lambda x, _: given.get(id(x), x)))

    values = {"arrays": list(map(placement.movable, arrays))}
    if mesh is None:
        return run, values
    specs = {"arrays": [jax.typeof(array).sharding.spec for array in arrays]}
    on_auto_axes = placement.with_explicit_axes(lambda values: values, mesh, (specs,))(values)
    return placement.with_explicit_axes(run, mesh, (*[jax.P()] * count, specs)), on_auto_axes


def _consts(jaxpr: Any, kind: type) -> list[Any]:
    return [const for const in jaxpr.consts if isinstance(const, kind)]
