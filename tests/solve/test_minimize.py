"""What `minimize` promises whatever the method: budgets, history, input, interruption."""

import contextlib
import gc
import os
import re
import signal
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from fits import least_squares, regression, regression_stream, squared_error
from jax import export

import sls_jax as sls
from sls_jax._objective import programs, sources
from sls_jax._solve import terminal

METHODS = ["auto", "paquette-scheinberg"]
START, DATA = np.zeros(5), regression()


@pytest.mark.parametrize("method", METHODS)
def test_passes_count_every_evaluation_and_keep_to_the_budget(method):
    seen = []

    def counted(weights, example):
        value = squared_error(weights, example)
        jax.debug.callback(lambda _: seen.append(None), jax.lax.stop_gradient(value))
        return value

    data = regression(512)
    for budget in (0.1, 1.7, 4.0):
        seen.clear()
        result = sls.minimize(counted, START, data, method=method, max_passes=budget)
        jax.effects_barrier()
        assert len(seen) == result.samples == result.passes * 512 <= budget * 512
        assert result.status == "budget" and not result.success
        assert "max_passes" in result.status.advice
    assert result.samples > 0


@pytest.mark.parametrize("method", METHODS)
def test_history_follows_the_state_machine(method):
    states = []
    result = sls.minimize(squared_error, START, DATA, method=method, callback=states.append)
    history = result.history
    assert result.success and {len(column) for column in history} == {len(states)}
    np.testing.assert_allclose(result.params, least_squares(*DATA), atol=2e-2)
    np.testing.assert_allclose(result.value, np.mean(squared_error(result.params, DATA)), 1e-5)
    assert list(history.alpha) == [state.linesearch.alpha for state in states]
    assert list(history.passes) == pytest.approx([float(state.passes) for state in states])
    growth = np.where(history.outcome[1:] == "reliable", 2, 0.5)
    np.testing.assert_allclose(history.delta[1:] ** 2, growth * history.delta[:-1] ** 2, 1e-5)
    assert np.all(np.diff(result.seconds) > 0)
    assert "converged" in repr(result) and "converged" in result._repr_html_()


@pytest.mark.parametrize("method", METHODS)
def test_new_values_of_the_same_shape_compile_nothing(method, caplog):
    def ridge(weights, example, l2):
        return squared_error(weights, example) + l2 * weights @ weights

    with jax.log_compiles():
        first = sls.minimize(ridge, START, DATA, (0.1,), method, max_passes=500)
        assert "Compiling" in caplog.text and len(set(first.history.gradient_size)) > 1
        caplog.clear()
        other = regression(seed=1)
        sls.minimize(ridge, START + 1, other, (0.5,), method, max_passes=9, tol=1e-3, key=4)
    assert "Compiling" not in caplog.text


def test_data_as_users_have_it_gives_the_same_run(tmp_path):
    x, y = DATA
    np.save(tmp_path / "x.npy", x)
    forms = {
        "float64": (x.astype(float), y.astype(float)),
        "by column": (np.asfortranarray(x), y),
        "big-endian": (x.astype(">f4"), y),
        "pandas": (pd.DataFrame(x, index=np.arange(len(x))[::-1]), pd.Series(y, dtype="Float32")),
        "device": (jnp.asarray(x), y),
        "memory map": (np.load(tmp_path / "x.npy", mmap_mode="r"), y),
        "iterator": ((x[i : i + 700], y[i : i + 700]) for i in range(0, len(x), 700)),
    }
    expected = sls.minimize(squared_error, START, DATA, max_passes=3)
    for name, data in forms.items():
        result = sls.minimize(squared_error, START, data, max_passes=3)
        np.testing.assert_allclose(result.params, expected.params, atol=1e-5, err_msg=name)


def test_keys_of_every_kind_agree_and_matter():
    keys = [3, jax.random.key(3), jax.random.PRNGKey(3), 4]
    found = [sls.minimize(squared_error, START, DATA, key=k, max_passes=1).value for k in keys]
    assert found[0] == found[1] == found[2] != found[3]


def test_an_endless_iterator_is_read_as_far_as_the_budget():
    batches = (regression(100, seed=0) for _ in iter(int, 1))
    assert 0 < sls.minimize(squared_error, START, batches, max_samples=3000).samples <= 3000


def test_the_callback_can_stop_the_run():
    result = sls.minimize(
        squared_error, START, DATA, callback=lambda s: s.linesearch.num_trials > 1
    )
    assert result.status == "stopped" and len(result.history.value) == 2


@pytest.mark.parametrize("presses", [1, 2])
def test_ctrl_c_returns_the_run_so_far(presses):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # background jobs inherit SIG_IGN
    points = []

    def press(state):
        points.append(state.params)
        for _ in range(presses if len(points) == 2 else 0):
            os.kill(os.getpid(), signal.SIGINT)

    with pytest.warns(UserWarning, match="interrupted"):
        result = sls.minimize(squared_error, START, DATA, callback=press)
    assert result.status == "interrupted" and len(result.history.value) == 2
    np.testing.assert_array_equal(result.params, points[-1])
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_ctrl_c_while_a_memory_map_is_read_returns_the_run(tmp_path, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    np.save(tmp_path / "x.npy", DATA[0])

    class Pressing(dict):
        def __missing__(self, _):
            for _ in range(2):
                signal.getsignal(signal.SIGINT)(signal.SIGINT, None)

    def sabotage(state):
        monkeypatch.setattr(sources.HostTable, "alive", Pressing())

    data = np.load(tmp_path / "x.npy", "r"), DATA[1]
    with pytest.warns(UserWarning, match="interrupted"):
        result = sls.minimize(squared_error, START, data, callback=sabotage)
    assert len(result.history.value) == 1


def test_the_progress_bar_shows_only_when_wanted(capsys):
    sls.minimize(squared_error, START, DATA, progress=False)
    assert capsys.readouterr().err == ""
    sls.minimize(squared_error, START, DATA, progress=True)
    assert "passes" in capsys.readouterr().err


@pytest.mark.parametrize("watched", [False, True])
def test_the_default_bar_stays_out_of_logs(watched, capsys, monkeypatch):
    monkeypatch.setattr(terminal, "_DELAY", 0)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: watched)
    sls.minimize(squared_error, START, DATA)
    assert ("\r" in capsys.readouterr().err) == watched


def test_an_exception_carries_the_run_so_far():
    def give_up(weights):
        if len(points) == 2:
            raise RuntimeError("too many steps")

    def loss(weights, example):
        jax.debug.callback(give_up, jax.lax.stop_gradient(weights))
        return squared_error(weights, example)

    points = []
    with pytest.raises(Exception, match="too many steps") as caught:
        sls.minimize(loss, START, DATA, callback=lambda state: points.append(state.params))
    with contextlib.suppress(Exception):  # JAX would raise it again at its next barrier
        jax.effects_barrier()
    result = caught.value.result
    assert result.status == "error" and len(result.history.value) == 2
    np.testing.assert_array_equal(result.params, points[-1])


def test_with_no_data_the_loss_takes_the_parameters_and_args():
    result = sls.minimize(lambda x, centre: jnp.sum((x - centre) ** 2) + 1, START, args=(3.0,))
    assert result.success
    np.testing.assert_allclose(result.params, 3, atol=1e-3)


def test_a_similar_number_of_rows_compiles_nothing(caplog):
    sls.minimize(squared_error, START, DATA)
    with jax.log_compiles():
        for rows in (2100, 3001, 4096):
            data = regression(rows)
            found = np.asarray(sls.minimize(squared_error, START, data).params)
            np.testing.assert_allclose(found, least_squares(*data), atol=1e-3)
    assert "Compiling" not in caplog.text


@pytest.mark.parametrize("chosen", [None, "bfloat16"])
def test_products_have_the_highest_precision_unless_the_user_chose_one_for_the_loss(chosen):
    init, step = sls.solver(squared_error)
    with jax.default_matmul_precision(chosen):
        text = str(jax.make_jaxpr(step)(jax.eval_shape(init, START, DATA), DATA))
    found = set(re.findall(r"precision=\(?([\w.]+)", text))
    assert found == {"Precision.HIGHEST"} | ({"Precision.DEFAULT"} if chosen else set())


def spoiled(value, convert=np.asarray):
    x = DATA[0].astype(float)
    x[1234, 2] = value
    return convert(x), DATA[1]


BAD = {
    "ragged": ({"data": (DATA[0], DATA[1][1:])}, r"ragged.*data\[1\] has 2999"),
    "empty": ({"data": (DATA[0][:0], DATA[1][:0])}, "empty"),
    "empty iterator": ({"data": iter([])}, "empty"),
    "uneven batches": ({"data": iter([DATA, regression(columns=4)])}, "row 3000"),
    "lists": ({"data": [[1.0], [2.0]]}, "NumPy arrays"),
    "text": ({"data": (DATA[0], np.full(3000, "a"))}, r"data\[1\] is not numbers"),
    "too long": ({"data": np.broadcast_to(0.0, 2**28 + 1)}, "stream"),
    "nan": ({"data": spoiled(np.nan)}, r"data\[0\].*row 1234"),
    "inf on the device": ({"data": spoiled(np.inf, jnp.asarray)}, r"data\[0\].*row 1234"),
    "beyond float32": ({"data": spoiled(1e300)}, "row 1234"),
    "vector loss": ({"loss": lambda w, example: w * example[0]}, "scalar"),
    "auxiliary output": ({"loss": lambda w, example: (w[0], {})}, "scalar"),
    "integer loss": ({"loss": lambda w, example: jnp.argmax(w)}, "floating"),
    "nan start": ({"params": START * np.nan}, "start is not finite"),
    "nan loss": ({"loss": lambda w, example: jnp.log(w[0] - 1)}, "start is not finite"),
    "integer parameters": ({"params": np.zeros(5, int)}, "floating point, not integer"),
    "no parameters": ({"params": {}}, "empty"),
    "args": ({"args": 1.0}, "tuple"),
    "method": ({"method": "newton"}, "paquette-scheinberg"),
    "tol": ({"tol": -1}, "tol"),
    "budget": ({"max_passes": 0}, "max_passes"),
    "stream's shape": ({"data": lambda key, n: jnp.zeros(5)}, "first axis"),
    "stream's budget": (
        {"params": np.zeros(3), "data": regression_stream, "max_passes": 1},
        "max_samples",
    ),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_input_is_named(case):
    changes, message = BAD[case]
    with pytest.raises((ValueError, TypeError), match=message):
        sls.minimize(**{"loss": squared_error, "params": START, "data": DATA} | changes)


@pytest.mark.parametrize("method", METHODS)
def test_the_pure_pair_scans_and_vmaps_to_the_same_run(method):
    init, step = sls.solver(squared_error, method)
    data = jax.tree.map(jnp.asarray, DATA)

    def run(key):
        start = init(START, data, key=key)
        return jax.lax.scan(lambda state, _: (step(state, data), None), start, length=3)[0]

    keys = jax.random.split(jax.random.key(0), 3)
    states = jax.jit(jax.vmap(run))(keys)
    for key, params, passes in zip(keys, states.params, states.passes, strict=True):
        alone = sls.minimize(
            squared_error,
            START,
            DATA,
            (),
            method,
            key=key,
            callback=lambda s: s.linesearch.num_trials == 3,
        )
        np.testing.assert_allclose(params, alone.params, atol=1e-4)
        assert passes == pytest.approx(alone.passes)


@pytest.mark.parametrize("method", METHODS)
def test_memory_follows_the_chunk_and_not_the_sample(method):
    init, step = sls.solver(squared_error, method)
    rows = 10**8
    data = jax.ShapeDtypeStruct((rows, 5), np.float32), jax.ShapeDtypeStruct((rows,), np.float32)
    program = jax.jit(step).lower(jax.eval_shape(init, START, data), data).compile()
    assert program.memory_analysis().temp_size_in_bytes < rows / 100


@pytest.mark.parametrize("method", METHODS)
def test_the_step_exports_with_no_host_callback(method):
    init, step = sls.solver(squared_error, method)
    lower = export.export(jax.jit(step), platforms=["cpu", "cuda", "tpu"])
    module = lower(jax.eval_shape(init, START, DATA), DATA).mlir_module()
    assert not re.search(r"custom_call @\w*callback", module)


def test_old_losses_are_let_go(frozen_heap):
    """It comes last, since it drops the programs that the other tests share."""

    def fit_a_closure(centre):
        def loss(x):
            return (x - centre) ** 2

        sls.minimize(loss, 0.0, max_passes=1)
        return weakref.ref(loss)

    first = fit_a_closure(1.0)
    for index in range(programs.compiled.cache_info().maxsize):
        programs.compiled(print, index)
    gc.collect()
    assert first() is None
