"""A loss is read anew at each call, and its values are no part of the compiled program."""

import dataclasses
import functools
import gc
import sys
from pathlib import Path

import equinox
import flax.linen
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fits import least_squares, regression, regression_stream, squared_error
from jax import lax
from jax.experimental.ode import odeint
from jax.extend.core import Jaxpr

import sls_jax as sls
from sls_jax._objective import tracing
from sls_jax._objective.loss_checks import checked_penalty
from sls_jax._objective.tracing import hoisted

W = np.array([0.5, 1.5, 2.5], np.float32)


@dataclasses.dataclass
class Knobs:
    number: float
    array: np.ndarray = dataclasses.field(default_factory=lambda: np.ones(3))

    def plain(self, w):
        return self.number * jnp.sum(self.array * w**2.0)


def scanned(knobs):
    def body(total, entry):
        return knobs.number * total + entry * jnp.sum(knobs.array), total

    return lambda w: sum(map(jnp.sum, lax.scan(body, 0.0, w, reverse=True)))


def looped(knobs):
    def going(count):
        return count < 3 * knobs.number

    return lambda w: lax.while_loop(going, lambda count: count + 0.5, 0.0) * knobs.plain(w)


def with_jvp(knobs):
    same = jax.custom_jvp(lambda w: w)
    same.defjvp(lambda primals, tangents: (primals[0], knobs.number * tangents[0]))
    return lambda w: jnp.sum(knobs.array * same(w) ** 2)


def with_vjp(knobs):
    same = jax.custom_vjp(lambda w: w)
    same.defvjp(lambda w: (w, None), lambda _, cotangent: (knobs.number * cotangent,))
    return lambda w: jnp.sum(knobs.array * same(w) ** 2)


def with_rule_that_closes_over_a_tracer(knobs):
    def loss(w):
        factor = knobs.number * jnp.asarray(knobs.array)
        scaled = jax.custom_jvp(lambda w: w * factor)
        scaled.defjvp(lambda primals, tangents: (primals[0] * factor, tangents[0] * factor))
        return jnp.sum(scaled(w))

    return loss


def with_callback(knobs):
    def loss(w):
        read = jax.pure_callback(lambda: np.float32(knobs.number), jax.ShapeDtypeStruct((), "f"))
        return read * jnp.sum(knobs.array * w)

    return loss


def with_key(knobs):
    def loss(w):
        draws = jax.random.normal(jax.random.key(int(knobs.number)), (3,))
        return jnp.sum(knobs.array * w * draws)

    return loss


def with_helper(knobs):
    helper = jax.jit(lambda w: knobs.plain(w))
    return lambda w: jax.nn.relu(helper(w))


def branched(knobs):
    branches = [jnp.sum, lambda w: knobs.plain(w)]
    return lambda w: lax.cond(w[0] > 1, *branches, w)


SHARED = {
    "plain": lambda knobs: knobs.plain,
    "jit": lambda knobs: jax.jit(lambda w: knobs.plain(w)),
    "helper": with_helper,
    "key": with_key,
}
NESTED = {
    "checkpoint": lambda knobs: jax.checkpoint(lambda w: knobs.plain(w)),
    "cond": branched,
    "scan": scanned,
    "while": looped,
}
WITH_PYTHON = {
    "jvp": with_jvp,
    "vjp": with_vjp,
    "tracer in a rule": with_rule_that_closes_over_a_tracer,
    "callback": with_callback,
}
LOSSES = SHARED | NESTED | WITH_PYTHON


@pytest.mark.parametrize("kind", LOSSES)
def test_a_changed_variable_is_seen_and_an_unchanged_loss_is_the_same_program(kind):
    knobs, compiled = Knobs(1.0), {}
    loss = LOSSES[kind](knobs)
    for number in (1.0, 2.0, 3.0, 1.0):
        knobs.number, knobs.array = number, np.full(3, number + 1)
        program, values, _ = hoisted(loss, W)
        assert hoisted(loss, W).program is program
        found = compiled.setdefault(program, jax.jit(jax.value_and_grad(program)))(W, values)
        wanted = jax.jit(jax.value_and_grad(LOSSES[kind](dataclasses.replace(knobs))))(W)
        np.testing.assert_allclose(np.hstack(found), np.hstack(wanted), rtol=1e-5)


@pytest.mark.parametrize("kind", SHARED)
def test_a_new_closure_over_other_values_is_the_same_program(kind):
    one, other = (hoisted(SHARED[kind](Knobs(x, np.full(3, x))), W) for x in (1.0, 2.0))
    assert one.program is other.program


@pytest.mark.parametrize("kind", NESTED)
def test_so_is_one_whose_loop_or_branch_reads_other_arrays(kind):
    one, other = (hoisted(NESTED[kind](Knobs(2.0, np.full(3, x))), W) for x in (1.0, 2.0))
    assert one.program is other.program


def by_odeint(knobs):
    def inflow(level, time):
        return knobs.number + 0 * level

    return lambda w: w + odeint(inflow, 0.0, jnp.arange(2.0))[1]


def by_diffrax(knobs):
    dx = pytest.importorskip("diffrax")
    term = dx.ODETerm(lambda t, y, _: knobs.number + 0 * y)
    return lambda w: dx.diffeqsolve(term, dx.Euler(), 0.0, 1.0, 1.0, w, max_steps=1).ys[0]


def by_piecewise(knobs):
    pieces = [lambda w: w + knobs.number, lambda w: w + knobs.number]
    return lambda w: jnp.piecewise(w, [w < 0], pieces)


def by_flax(knobs):
    class Model(flax.linen.Module):
        def __call__(self, w):
            return w + knobs.number

    return functools.partial(jax.jit(Model().apply), {})


def by_installed_package(knobs):
    path = Path(jax.__file__).parents[1] / "my_lab" / "model.py"
    return jax.jit(eval(compile("lambda w: w + knobs.number", path, "eval"), {"knobs": knobs}))


KEEP_TRACES = {
    "odeint": by_odeint,
    "diffrax": by_diffrax,
    "piecewise": by_piecewise,
    "flax": by_flax,
    "installed package": by_installed_package,
    "filter_jit": lambda knobs: equinox.filter_jit(lambda w: w + knobs.number),
    "our own wrapper": lambda knobs: jax.jit(checked_penalty(lambda w: w + knobs.number)),
    "inlined jit": lambda knobs: jax.jit(lambda w: w + knobs.number, inline=True),
}


@pytest.mark.parametrize("library", KEEP_TRACES)
def test_a_changed_variable_is_seen_through_code_that_keeps_its_traces(library):
    shifted = KEEP_TRACES[library](knobs := Knobs(1.0))
    for knobs.number in (1.0, 5.0):
        program, values, _ = hoisted(lambda w: shifted(w) ** 2, np.float32(0))
        assert jax.jit(program)(np.float32(2), values) == pytest.approx((2 + knobs.number) ** 2)


def test_a_function_that_a_cache_comes_to_keep_is_still_read_anew():
    knobs = Knobs(1.0)

    def shifted(w):
        return w + knobs.number

    kept = jax.jit(shifted, inline=True)
    for knobs.number, helper in enumerate([shifted, kept, kept, shifted, kept]):
        program, values, _ = hoisted(helper, np.float32(0))
        assert program(np.float32(0), values) == knobs.number


def test_so_is_one_that_is_kept_by_a_trace_that_fails():
    knobs = Knobs(1.0)
    helper = jax.jit(lambda: jnp.float32(knobs.number))
    with pytest.raises(ZeroDivisionError):
        hoisted(lambda w: w * helper() + 1 / 0, 1.0)
    knobs.number = 2.0
    program, values, _ = hoisted(lambda w: w * helper(), 1.0)
    assert program(1.0, values) == 2


def test_a_debugger_keeps_its_hook():
    def hook(*_):
        return None

    before = sys.gettrace()
    sys.settrace(hook)
    try:
        hoisted(jnp.sum, W)
        assert sys.gettrace() is hook
    finally:
        sys.settrace(before)


def in_loops(w):
    total, _ = lax.scan(lambda total, entry: (total + entry, None), 0.0, jax.vmap(lambda x: x)(w))
    return lax.cond(total > 0, lambda: jnp.sin(total), lambda: total)


LASTING = {
    "plain": lambda w: jnp.sum((w - 1) ** 2),
    "JAX's rules": lambda w: jax.nn.softplus(w[0]) + jax.nn.relu(w[1]),
    "linear algebra": lambda w: jnp.einsum("i,i", w, jnp.linalg.solve(jnp.diag(w), w)),
    "loops": in_loops,
    "helper": with_helper(Knobs(1.0)),
    "own rule": with_vjp(Knobs(1.0)),
}


@pytest.mark.parametrize("kind", LASTING)
def test_the_traces_that_readings_leave_behind_are_bounded(kind, monkeypatch, frozen_heap):
    def jaxprs_after(readings):
        for _ in range(readings):
            hoisted(LASTING[kind], W)
        gc.collect()
        return sum(type(found) is Jaxpr for found in gc.get_objects())

    monkeypatch.setattr(tracing, "_MOST_ENTRIES", 5)  # fewer than any reading leaves
    assert jaxprs_after(3) >= jaxprs_after(6)


def test_hundreds_of_readings_make_no_other_function_compile_again(monkeypatch):
    traces = []
    own = jax.jit(lambda: traces.append(None))
    monkeypatch.setattr(tracing, "_entries", 0)
    for _ in range(300):
        own()
        hoisted(LASTING["helper"], W)
    assert len(traces) == 1


def test_caches_may_be_dropped_inside_a_trace(monkeypatch):
    def outer(number):
        program, values, _ = hoisted(scanned(Knobs(number)), W)
        return program(W, values)

    monkeypatch.setattr(tracing, "_MOST_ENTRIES", 0)
    assert jax.jit(outer)(2.0) == pytest.approx(scanned(Knobs(2.0))(W))


def test_a_rule_beside_a_softplus_is_still_read():
    knobs = Knobs(1.0)
    ruled = with_jvp(knobs)
    first = hoisted(lambda w: jax.nn.softplus(ruled(w)), W).program
    knobs.number = 2.0
    assert hoisted(lambda w: jax.nn.softplus(ruled(w)), W).program is not first


def test_a_changed_variable_is_seen_through_a_helper_of_a_rule():
    knobs = Knobs(1.0)
    slope = jax.jit(lambda w: 2 * (w - knobs.number))
    loss = jax.custom_vjp(lambda w: (w - knobs.number) ** 2)
    loss.defvjp(lambda w: (loss(w), w), lambda w, cotangent: (cotangent * slope(w),))
    for knobs.number in (1.0, 3.0):
        assert sls.minimize(loss, 0.0).params == pytest.approx(knobs.number, 1e-3)
        assert sls.argmin(loss, 0.0).params == pytest.approx(knobs.number, 1e-3)


def test_so_is_one_in_a_rule_for_one_of_jaxs_own_functions_under_jit():
    knobs, square = Knobs(1.0), jax.custom_jvp(jnp.square)
    square.defjvp(lambda w, dw: (jnp.square(w[0]), knobs.number * dw[0]))
    loss = jax.jit(square)
    first = hoisted(loss, 1.0).program
    knobs.number = 2.0
    assert hoisted(loss, 1.0).program is not first


def test_a_new_rule_for_one_of_jaxs_own_functions_is_another_program():
    def loss_with(slope):
        square = jax.custom_jvp(jnp.square)
        square.defjvp(lambda w, dw: (jnp.square(w[0]), slope * w[0] * dw[0]))
        return square

    first, again, other = (hoisted(loss_with(slope), 1.0).program for slope in (2.0, 2.0, -2.0))
    assert first is again and first is not other


def test_a_ref_is_read_as_it_is_now(tmp_path):
    target = jax.new_ref(jnp.ones(3))

    def loss(w):
        return jnp.sum((w - target[...]) ** 2)

    for value in (1.0, 2.0):
        target[...] = jnp.full(3, value)
        np.testing.assert_allclose(sls.minimize(loss, W, checkpoint=tmp_path).params, value, 1e-4)
        np.testing.assert_allclose(sls.argmin(loss, W).params, value, 1e-4)
    slope = jax.grad(lambda a: sls.argmin(lambda w: loss(w - a), W).params[0])(1.0)
    assert slope == pytest.approx(1)


def test_so_is_one_that_each_row_looks_up(tmp_path):
    table = jax.new_ref(jnp.zeros(2))

    def loss(w, index):
        return (w - table[index]) ** 2

    for value in (1.0, 2.0):
        table[...] = jnp.array([0, 2 * value])
        found = sls.minimize(loss, 0.0, np.arange(2), checkpoint=tmp_path).params
        assert found == pytest.approx(value, 1e-4)


def test_another_callback_is_another_program():
    one, other = (hoisted(with_callback(Knobs(1.0)), W) for _ in range(2))
    assert one.program is not other.program


def test_a_differential_equation_is_the_same_program_again():
    dx = pytest.importorskip("diffrax")

    def loss(rate):
        term = dx.ODETerm(lambda t, y, _: -factor * rate * y)
        return dx.diffeqsolve(term, dx.Euler(), 0.0, 1.0, 0.25, 1.0, max_steps=4).ys[0]

    programs = []
    for factor in (1.0, 1.0, 2.0):
        program, values, _ = hoisted(loss, 1.0)
        programs.append(program)
        assert factor == 1 or jax.jit(program)(1.0, values) == pytest.approx((1 - factor / 4) ** 4)
    assert programs[0] is programs[1]


def test_constants_of_every_dtype_keep_it():
    def loss(w):
        slopes = jax.grad(lambda w, n: jnp.sum(w * n), (0, 1), allow_int=True)(w, jnp.arange(3))
        halves = 0.3 * w.astype(jnp.bfloat16) + 2
        return jnp.sum(slopes[0] * halves * abs(1j + w) * (w > 1) * np.uint8(200))

    program, values, _ = hoisted(loss, W)
    assert jax.jit(program)(W, values) == pytest.approx(jax.jit(loss)(W))


def test_closed_over_tracers_become_values():
    def outer(number):
        program, values, _ = hoisted(scanned(Knobs(number)), W)
        return jax.jit(program)(W, values)

    assert jax.grad(outer)(2.0) == pytest.approx(jax.grad(lambda x: scanned(Knobs(x))(W))(2.0))


def test_minimize_and_solver_follow_an_array_that_changes_in_place(caplog):
    data, offset, start = regression(24, 3), np.zeros(3), np.zeros(3)

    def loss(w, example):
        return squared_error(w - offset, example)

    sls.minimize(loss, start, data)
    offset += 1
    with jax.log_compiles():
        found = np.asarray(sls.minimize(loss, start, data).params)
    np.testing.assert_allclose(found, least_squares(*data) + 1, atol=1e-3)
    assert "Compiling" not in caplog.text

    init, step = sls.solver(loss, "backtracking")
    first = step(init(start, data), data)
    offset += 1
    assert step(init(start, data), data).value > first.value


def test_a_changed_stream_is_seen():
    def stream(key, n):
        x, y = regression_stream(key, n)
        return x, factor * y

    for factor in (1.0, 2.0):
        found = sls.minimize(squared_error, np.zeros(3), stream).params
        np.testing.assert_allclose(found, factor * np.arange(1, 4), atol=0.1)
