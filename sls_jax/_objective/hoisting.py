"""Reads a jaxpr into a key that describes it, and a function that takes its values as arguments."""

import collections
import dataclasses
import functools
import hashlib
import os
import types
import uuid
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from sls_jax._core.types import PyTree
from sls_jax._objective import sparse_products

Run = Callable[..., Sequence[Any]]  # (values, *inputs) to outputs
_JAX = os.path.dirname(jax.__file__) + os.sep
_LIBRARIES = os.path.dirname(os.path.dirname(jax.__file__))
_WITH_RULES = "custom_jvp_call", "custom_vjp_call"

_keys_of_jax: "weakref.WeakKeyDictionary[Any, Hashable]" = weakref.WeakKeyDictionary()
_helpers_met: "weakref.WeakKeyDictionary[Any, object]" = weakref.WeakKeyDictionary()


class Reader:
    def __init__(self) -> None:
        self.met_old_trace = False  # of one of the user's own functions, which JAX has kept
        self.rules: list[Any] = []  # the equations whose derivatives come from outside JAX
        self._held: dict[str, list[Any]] = collections.defaultdict(list)
        self._token = object()

    def values(self) -> PyTree:
        """The arrays, and the numbers of each dtype in one vector."""
        held = self._held.items()
        return {kind: some if kind == "arrays" else np.array(some, kind) for kind, some in held}

    def key(self, closed: Any) -> Hashable:
        """Describes a jaxpr together with its values."""
        if (key := _keys_of_jax.get(closed)) is None:
            key = self.read(closed, hoist=False)[0]
            if _is_from_jax(closed) and not self.rules:
                _keys_of_jax[closed] = key
        return key

    def read(self, closed: Any, hoist: bool = True) -> tuple[Hashable, Run]:
        jaxpr = getattr(closed, "jaxpr", closed)
        consts = dict(zip(jaxpr.constvars, getattr(closed, "consts", ()), strict=False))
        places: dict[Any, Any] = {var: index for index, var in enumerate(jaxpr.invars)}
        places |= {var: self._place(const, var.aval, hoist) for var, const in consts.items()}

        def place(atom: Any, hoist: bool = hoist) -> Hashable:
            if isinstance(atom, Literal):
                return self._place(atom.val, atom.aval, hoist)
            return places[atom]

        keys, steps, count = [], [], len(jaxpr.invars)
        for eqn in jaxpr.eqns:
            given = tuple(place(atom, hoist and not _is_square(eqn, atom)) for atom in eqn.invars)
            key, step = self._step(eqn, hoist)
            keys.append((eqn.primitive, given, key))
            steps.append((step, given))
            places.update(zip(eqn.outvars, range(count, count + len(eqn.outvars)), strict=True))
            count += len(eqn.outvars)
        outputs = tuple(map(place, jaxpr.outvars))

        def run(values: PyTree, *inputs: Any) -> list[Any]:
            made = list(inputs)
            for step, given in steps:
                made += step(values, *(_fetch(at, made, values) for at in given))
            return [_fetch(at, made, values) for at in outputs]

        return (tuple(var.aval for var in jaxpr.invars), tuple(keys), outputs), run

    def _place(self, value: Any, aval: Any, hoist: bool) -> Hashable:
        if not hoist or aval.dtype == jax.dtypes.float0:
            return _Fixed(_content(value), aval, value)
        is_array = isinstance(value, jax.Array) or aval.shape != ()
        kind = "arrays" if is_array else aval.dtype.name
        # JAX reuses its float32 copy of a NumPy array for as long as anyone holds that copy.
        self._held[kind].append(value if isinstance(value, jax.Array) else np.array(value))
        return kind, len(self._held[kind]) - 1, aval

    def _step(self, eqn: Any, hoist: bool) -> tuple[Hashable, Run]:
        name, params = eqn.primitive.name, eqn.params
        inner = [p for p in _flat(params.values()) if hasattr(p, "eqns")]
        for helper in (jaxpr for jaxpr in inner if _LIBRARIES not in _source(jaxpr)):
            self.met_old_trace |= _helpers_met.setdefault(helper, self._token) is not self._token
        if name in _WITH_RULES:
            self.rules += [] if _is_from_jax(params["call_jaxpr"]) else [eqn]
            return self.key(params["call_jaxpr"]), functools.partial(_bind, eqn)
        opened = hoist and name in _NESTED and not params.get("branches_platforms")
        if not opened or (name == "jit" and _is_from_jax(*inner)):
            return self._frozen(tuple(params.items())), functools.partial(_bind, eqn)
        runs: dict[str, Any] = {}
        rest = dict(params)
        for label, param in params.items():
            if found := [self.read(p) for p in _flat([param]) if hasattr(p, "eqns")]:
                rest[label], runs[label] = zip(*found, strict=True)
        if name == "cond":
            runs["shared"] = sparse_products.entry_types(eqn)
        return self._frozen(tuple(rest.items())), functools.partial(_NESTED[name], rest | runs)

    def _frozen(self, param: Any) -> Hashable:
        if isinstance(param, tuple | list):
            return tuple(map(self._frozen, param))
        if hasattr(param, "eqns"):
            return self.key(param)
        if isinstance(param, float | np.generic | np.ndarray | jax.Array):
            return _content(param)
        calls = callable(param) and not isinstance(param, type | jax.sharding.Mesh)
        return param if isinstance(param, Hashable) and not calls else _Callback(param)


@dataclasses.dataclass(frozen=True)
class _Fixed:
    """A value that stays in the program."""

    content: Hashable
    aval: Any
    value: Any = dataclasses.field(compare=False, repr=False)


@dataclasses.dataclass(frozen=True, eq=False)
class _Callback:
    """Python that compiled code calls. It reads its variables when it runs."""

    function: Any

    def __hash__(self) -> int:
        return hash(type(self.function))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Callback) and _alike(self.function, other.function)

    def __repr__(self) -> str:
        return uuid.uuid4().hex  # no digest can vouch for it


def _alike(one: Any, other: Any, depth: int = 12) -> bool:
    """Whether two objects act alike. JAX wraps a callback anew in each trace."""
    if one is other or type(one) is not type(other) or depth == 0:
        return one is other
    if isinstance(one, types.FunctionType) and one.__module__ == "equinox._errors":
        return one.__code__ is other.__code__  # diffrax's checks only raise, with a random mark
    if isinstance(one, types.FunctionType):
        # A user's function may write to its variables, so it must have the very same ones.
        wrapper = one.__code__.co_filename.startswith(_LIBRARIES)
        one, other = (
            (f.__code__, id(f.__globals__), f.__defaults__, f.__kwdefaults__)
            + tuple(_wrapped(c.cell_contents) if wrapper else id(c) for c in f.__closure__ or ())
            for f in (one, other)
        )
    elif isinstance(one, functools.partial):
        one, other = ((f.func, f.args, *f.keywords.items()) for f in (one, other))
    elif dataclasses.is_dataclass(one) and type(one).__module__.startswith("jax."):
        names = [field.name for field in dataclasses.fields(one)]
        one, other = (tuple(getattr(f, name) for name in names) for f in (one, other))
    if isinstance(one, tuple):
        pairs = zip(one, other, strict=False)
        return len(one) == len(other) and all(_alike(a, b, depth - 1) for a, b in pairs)
    return isinstance(one, Hashable) and not isinstance(one, jax.Array) and (one == other) is True


def _wrapped(content: Any) -> Any:
    return tuple(content.items()) if isinstance(content, dict) else content


def _content(value: Any) -> Hashable:
    if isinstance(value, jax.core.Tracer):
        return _Callback(value)
    if isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key):
        value = jax.random.key_data(value)
    array = np.asarray(value)
    return array.dtype.name, array.shape, hashlib.sha256(array.tobytes()).hexdigest()


def _fetch(place: Any, made: list[Any], values: PyTree) -> Any:
    if isinstance(place, int):
        return made[place]
    if isinstance(place, _Fixed):
        return place.value
    kind, index, _ = place
    return (
        values[kind][index] if kind == "arrays" else lax.index_in_dim(values[kind], index, 0, False)
    )


def _flat(params: Any) -> list[Any]:
    return [p for param in params for p in (param if isinstance(param, tuple) else [param])]


def _source(closed: Any) -> str:
    return getattr(closed, "jaxpr", closed).debug_info.func_src_info or ""


def _is_from_jax(closed: Any) -> bool:
    """One of JAX's own functions. Those of its control flow wrap a user's."""
    source = _source(closed)
    return _JAX in source and "control_flow" not in source and "custom_" not in source


def _is_square(eqn: Any, atom: Any) -> bool:
    """XLA turns `x ** 2.0` into a product, if it sees the 2."""
    is_exponent = eqn.primitive.name == "pow" and atom is eqn.invars[1]
    return is_exponent and isinstance(atom, Literal) and bool(np.all(np.asarray(atom.val) == 2))


def _bind(eqn: Any, _: PyTree, *inputs: Any) -> Sequence[Any]:
    found = eqn.primitive.get_bind_params(eqn.params)
    functions, params = found if isinstance(found, tuple) else ((), found)  # as in jax 0.7
    with eqn.ctx.manager:
        outputs = eqn.primitive.bind(*functions, *inputs, **params)
    return outputs if eqn.primitive.multiple_results else [outputs]


def _call(params: Any, values: PyTree, *inputs: Any) -> Sequence[Any]:
    return params["jaxpr"][0](values, *inputs)


def _checkpoint(params: Any, values: PyTree, *inputs: Any) -> Sequence[Any]:
    body = functools.partial(params["jaxpr"][0], values)
    return jax.checkpoint(body, policy=params["policy"])(*inputs)


def _switch(params: Any, values: PyTree, index: Any, *inputs: Any) -> Sequence[Any]:
    if not params["shared"]:
        return lax.switch(
            index, [functools.partial(b, values, *inputs) for b in params["branches"]]
        )
    # This is what JAX makes of a mapped cond, but it would copy a sparse matrix for each row.
    shared, outputs = {entries.shape for entries in params["shared"]}, []
    for number, branch in enumerate(params["branches"]):
        guarded = [
            x if jnp.shape(x) in shared else jnp.where(index == number, x, lax.stop_gradient(x))
            for x in inputs
        ]
        outputs.append(branch(values, *guarded))
    return [lax.select_n(index, *cases) for cases in zip(*outputs, strict=True)]


def _while(params: Any, values: PyTree, *inputs: Any) -> Sequence[Any]:
    split, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
    return lax.while_loop(
        lambda carry: params["cond_jaxpr"][0](values, *inputs[:split], *carry)[0],
        lambda carry: params["body_jaxpr"][0](values, *inputs[split:start], *carry),
        list(inputs[start:]),
    )


def _scan(params: Any, values: PyTree, *inputs: Any) -> Sequence[Any]:
    if "ft_in" in params:  # as in jax 0.12
        start, carried, _ = map(len, params["ft_in"].unpack())
    else:
        start, carried = params["num_consts"], params["num_carry"]

    def body(carry: list[Any], row: Any) -> Any:
        outputs = params["jaxpr"][0](values, *inputs[:start], *carry, *row)
        return outputs[:carried], outputs[carried:]

    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, rows = list(inputs[start : start + carried]), inputs[start + carried :]
    carry, stacked = lax.scan(body, carry, rows, **options)
    return [*carry, *stacked]


# These are built again around their bodies, so that the values inside become arguments too.
_NESTED = {"jit": _call, "remat2": _checkpoint, "cond": _switch, "while": _while, "scan": _scan}
