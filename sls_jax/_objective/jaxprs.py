"""All that the package knows of JAX's primitives by name, and of how jaxprs nest."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Literal

from sls_jax._objective import sparse_products

_WITH_RULES = "custom_jvp_call", "custom_vjp_call"
_SOFTPLUS_RULE = f"_logaddexp_jvp at {jax.__path__[0]}"
_PRODUCTS = "dot_general", "conv_general_dilated", "triangular_solve"
_COPIES_IN_A_BRANCH = 4
_FLOAT32 = np.dtype(np.float32)


def bind(eqn: Any, operands: Sequence[Any], **changes: Any) -> list[Any]:
    found = eqn.primitive.get_bind_params(eqn.params | changes)
    functions, params = found if isinstance(found, tuple) else ((), found)  # as in jax 0.7
    with eqn.ctx.manager:
        results = eqn.primitive.bind(*functions, *operands, **params)
    return results if eqn.primitive.multiple_results else [results]


def evaluate(
    jaxpr: Any,
    inputs: Sequence[Any],
    constant: Callable[[Any, Any], Any],
    apply: Callable[[Any, list[Any]], Sequence[Any]] = bind,
) -> list[Any]:
    """Run it on values of any kind, from `constant(value, aval)` and `apply(eqn, operands)`."""
    consts, jaxpr = getattr(jaxpr, "consts", ()), _opened(jaxpr)
    known = dict(zip(jaxpr.invars, inputs, strict=True))
    for var, const in zip(jaxpr.constvars, consts, strict=True):
        known[var] = constant(const, var.aval)

    def read(atom: Any) -> Any:
        return constant(atom.val, atom.aval) if isinstance(atom, Literal) else known[atom]

    for eqn in jaxpr.eqns:
        operands = list(map(read, eqn.invars))
        if eqn.primitive.name == "jit":
            results = evaluate(eqn.params["jaxpr"], operands, constant, apply)
        else:
            results = list(apply(eqn, operands))
        known.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def run(eqn: Any, operands: list[Any]) -> list[Any]:
    """As `bind`. But when JAX maps a `cond`, it copies a sparse matrix, which this leaves out."""
    if eqn.primitive.name != "cond" or not (shared := _entry_types(eqn)):
        return bind(eqn, operands)
    index, *inputs = operands
    results = []
    for number, branch in enumerate(eqn.params["branches"]):
        guarded = [
            x if aval in shared else jnp.where(index == number, x, lax.stop_gradient(x))
            for x, aval in zip(inputs, input_types(branch), strict=True)
        ]
        results.append(evaluate(branch, guarded, lambda value, _: value, run))
    return [lax.select_n(index, *cases) for cases in zip(*results, strict=True)]


def is_jaxpr(param: Any) -> bool:
    return hasattr(param, "eqns")


def input_types(jaxpr: Any) -> tuple[Any, ...]:
    return tuple(var.aval for var in _opened(jaxpr).invars)


def settings(eqn: Any) -> Any:
    """Its parameters, but for the rules of its derivative, which are new objects in each trace."""
    return eqn.params["call_jaxpr"] if eqn.primitive.name in _WITH_RULES else [*eqn.params.items()]


def hides_rules(jaxpr: Any) -> bool:
    """Whether its derivative runs code that may read variables. That of a softplus reads none."""
    ruled = (eqn.params for eqn in _equations(jaxpr) if eqn.primitive.name in _WITH_RULES)
    rules = (getattr(params.get("jvp_jaxpr_fun"), "debug_info", None) for params in ruled)
    return any(_SOFTPLUS_RULE not in str(getattr(rule, "func_src_info", "")) for rule in rules)


def is_power(eqn: Any) -> bool:
    return eqn.primitive.name == "pow"


def steps_from(jaxpr: Any, varying: Sequence[bool], times: int = 1) -> list[tuple[Any, ...]]:
    """How often each step runs, the arrays that it makes, and the larger ones that it reads whole.

    Only steps that depend on the `varying` inputs count. The rest run once for a whole chunk.
    """
    steps: list[tuple[Any, ...]] = []

    def apply(eqn: Any, varies: list[bool]) -> list[bool]:
        if not any(varies):
            return [False] * len(eqn.outvars)
        name, read = eqn.primitive.name, [atom.aval for atom in eqn.invars]
        if name == "cond" and varies[0]:
            # Each example takes its own branch, with its own copy of whatever the branches read.
            shared = _entry_types(eqn)
            varies = [aval not in shared for aval in read]
            steps.append((times * _COPIES_IN_A_BRANCH, list(itertools.compress(read, varies)), []))
        if not _inner(eqn):
            made = [var.aval for var in eqn.outvars]
            steps.append((times, made, read if name in _PRODUCTS else []))
        for inner in _inner(eqn):
            # Calls, loops and branches all take the last of their equation's inputs.
            count = len(input_types(inner))
            last = ([False] * count + varies)[len(varies) :]
            length = eqn.params.get("length", 1)  # a gradient keeps every step of a scan
            steps.extend(steps_from(inner, last, times * length))
        return [True] * len(eqn.outvars)

    evaluate(jaxpr, varying, lambda *_: False, apply)
    return steps


def in_float32(eqn: Any, operands: list[Any], floats: list[Any], dtype: Any) -> list[Any]:
    """The results of an operation on the integer `dtype`, for its `floats`, if it takes them."""
    name = eqn.primitive.name
    if name == "shift_left":
        return [floats[0] * 2 ** floats[1]]
    if name == "shift_right_arithmetic":
        return [floats[0] / 2 ** floats[1]]
    if name == "scatter-add":
        numbers, mode = eqn.params["dimension_numbers"], eqn.params["mode"]
        return [lax.scatter_add(floats[0], operands[1], floats[2], numbers, mode=mode)]
    if eqn.effects or _inner(eqn) or name in ("div", "rem"):  # to divide by zero is not to wrap
        return []
    params = eqn.params.items()
    changes = {key: _FLOAT32 for key, p in params if isinstance(p, np.dtype) and p == dtype}
    try:
        results = bind(eqn, floats, **changes)
    except (TypeError, ValueError):
        return []
    return results if all(result.dtype == _FLOAT32 for result in results) else []


def needs_high_bits(eqn: Any, operands: list[Any]) -> Any:
    """Of its operands. A hash wants only the low ones, which are right even after wrapping."""
    if eqn.primitive.name == "rem":
        return operands[1] & (operands[1] - 1) != 0  # the divisor is no power of two
    is_bitwise = eqn.primitive.name in ("and", "xor", "shift_right_logical")
    return not (is_bitwise or jnp.issubdtype(eqn.outvars[0].aval.dtype, jnp.unsignedinteger))


def look_inside(eqn: Any, operands: list[Any], flagged: Callable[..., Any]) -> Any:
    """Whether `flagged(jaxpr, inputs)`, which gives outputs and a flag, flags a body that runs."""
    name, params = eqn.primitive.name, eqn.params
    if name == "cond":
        flags = [flagged(branch, operands[1:])[1] for branch in params["branches"]]
        return jnp.stack(flags)[operands[0]]
    if name == "while":
        split, start = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

        def going(state: Any) -> Any:
            return flagged(params["cond_jaxpr"], operands[:split] + state[0])[0][0]

        def advance(state: Any) -> Any:
            carry, flag = flagged(params["body_jaxpr"], operands[split:start] + state[0])
            return carry, state[1] | flag

        # Under `shard_map`, the flag must differ between devices wherever an operand does.
        clear = [lax.full_like(x, False, bool, ()) for x in operands if isinstance(x, jax.Array)]
        return lax.while_loop(going, advance, (operands[start:], jnp.array(clear).any()))[1]
    if name == "scan":
        body = _opened(params["jaxpr"])
        end = _count_alike(eqn.invars, body.invars)  # the rows have one axis more outside
        carried = _count_alike(eqn.outvars, body.outvars)

        def step(carry: list[Any], row: list[Any]) -> Any:
            outputs, flag = flagged(params["jaxpr"], operands[: end - carried] + carry + row)
            return outputs[:carried], flag

        carry, rows = operands[end - carried : end], operands[end:]
        return lax.scan(step, carry, rows, params["length"], params["reverse"])[1].any()
    if name in ("remat2", *_WITH_RULES):
        return flagged(*_inner(eqn), operands)[1]
    return False


def _entry_types(eqn: Any) -> set[Any]:
    """The types of the sparse matrices' entries that its bodies multiply by."""
    nested = (step for inner in _inner(eqn) for step in _equations(inner))
    products = (step for step in nested if step.primitive is sparse_products.PRODUCT)
    return {entries.aval for step in products for entries in step.invars[2:]}


def _count_alike(outer: Sequence[Any], inner: Sequence[Any]) -> int:
    return sum(a.aval.shape == b.aval.shape for a, b in zip(outer, inner, strict=True))


def _opened(jaxpr: Any) -> Any:
    return getattr(jaxpr, "jaxpr", jaxpr)  # older releases of JAX wrap it with its constants


def _inner(eqn: Any) -> list[Any]:
    return list(filter(is_jaxpr, jax.tree.leaves(eqn.params)))


def _equations(jaxpr: Any) -> Iterator[Any]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in _inner(eqn):
            yield from _equations(inner)
