"""`minimize` and the pure solver on eight devices, and on two processes."""

import contextlib
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from fits import (
    classification,
    logistic,
    logistic_gap,
    logistic_value,
    regression_stream,
    squared_error,
)
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import sls_jax as sls
from sls_jax._objective import programs as objective_programs
from sls_jax._objective import user_data

ROWS, COLUMNS = 8000, 16
DATA, START = classification(ROWS, COLUMNS), np.zeros(COLUMNS, np.float32)
AXES = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])


def mesh_of(kind, shape=(8,), names=("data",)):
    return jax.make_mesh(shape, names, axis_types=(kind,) * len(shape))


def assert_no_device_holds_the_data(compiled):
    """The compiled text is one device's program, so no array in it may have nearly all rows."""
    shapes = re.findall(r"f32\[([\d,]+)\]", compiled.as_text())
    assert 0 < max(np.prod(list(map(int, shape.split(",")))) for shape in shapes) < DATA[0].size / 2


@pytest.fixture
def programs(monkeypatch):
    """The first call of each compiled function that touches the data."""
    calls, compiled = {}, objective_programs.compiled

    def spied(function):
        def spy(*arguments):
            if function not in calls:
                calls[function] = function.lower(*arguments).compile()
            return function(*arguments)

        return spy

    monkeypatch.setattr(objective_programs, "compiled", lambda *key: spied(compiled(*key)))
    monkeypatch.setattr(user_data, "_load_on_device", spied(user_data._load_on_device))
    return calls


@pytest.mark.parametrize(
    ("kind", "method"),
    [(AxisType.Auto, "auto"), (AxisType.Explicit, "auto"), (AxisType.Auto, "paquette-scheinberg")],
)
def test_sharded_data(kind, method, programs):
    data = jax.device_put(DATA, NamedSharding(mesh_of(kind), P("data")))
    result = sls.minimize(
        logistic, START, data, method=method, tol=1e-6 if method == "auto" else 1e-2
    )
    assert result.success
    assert logistic_gap(result.params, *DATA) < (1e-6 if method == "auto" else 1e-2)
    assert len(programs) >= 2
    for compiled in programs.values():
        assert_no_device_holds_the_data(compiled)


@AXES
@pytest.mark.filterwarnings("error:.*did not depend")  # on the padding of the sharded vector
def test_sharded_parameters_and_data_under_a_set_mesh(kind, tmp_path):
    def loss(params, example):
        return logistic(params["w"], example) + (params["b"] - 1) ** 2

    mesh = mesh_of(kind, (2, 4), ("data", "model"))
    shards = []

    def note(state):
        shards.append(
            state._progress.iterate.memory.approach.curvature.pairs.steps.addressable_shards[
                0
            ].data.shape
        )

    with jax.set_mesh(mesh):
        params = {"w": jax.device_put(START, P("model")), "b": jax.device_put(np.float32(0), P())}
        data = jax.device_put(DATA, P("data"))
        sls.minimize(loss, params, data, max_passes=2, checkpoint=tmp_path)
        result = sls.minimize(loss, params, data, callback=note, checkpoint=tmp_path)
    assert result.success and logistic_gap(result.params["w"], *DATA) < 1e-6
    assert result.params["w"].sharding == params["w"].sharding
    assert shards[-1][1] <= (COLUMNS + 8) / 4


def test_the_first_state_is_sharded_as_later_ones_are(monkeypatch):
    """Or each device would hold all of it, and the trials would compile twice."""

    def stop(_, run, trials):
        raise RuntimeError(run.progress.iterate.memory.approach.curvature.pairs.steps.sharding.spec)

    monkeypatch.setattr("sls_jax._solve.drivers.CompiledDriver.extend", stop)
    start = jax.device_put(START, NamedSharding(mesh_of(AxisType.Auto), P("data")))
    with pytest.raises(RuntimeError, match="None, 'data'"):
        sls.minimize(logistic, start, DATA)


def test_host_data_under_a_set_mesh():
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        assert sls.minimize(logistic, START, DATA).success


CLOSURES = {
    "one device": lambda mesh: jax.devices()[1],
    "replicated": lambda mesh: NamedSharding(mesh, P()),
    "split": lambda mesh: NamedSharding(mesh, P("data")),
}


@pytest.mark.parametrize(
    ("kind", "place", "is_set"),
    [
        (AxisType.Auto, "one device", False),
        (AxisType.Auto, "split", False),
        (AxisType.Explicit, "replicated", False),
        (AxisType.Explicit, "replicated", True),
    ],
)
def test_a_closure_beside_sharded_data(kind, place, is_set, programs):
    def loss(w, example):
        return logistic(w * scale, example)

    mesh = mesh_of(kind)
    scale = jax.device_put(np.full(COLUMNS, 2, np.float32), CLOSURES[place](mesh))
    data = jax.device_put(DATA, NamedSharding(mesh, P("data")))
    with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
        result = sls.minimize(loss, START, data)
    assert result.success and logistic_gap(2 * np.asarray(result.params), *DATA) < 1e-6
    for compiled in programs.values():
        assert_no_device_holds_the_data(compiled)


def test_a_closure_on_an_explicit_mesh_beside_host_data_and_under_grad():
    def fit(door, scale):
        return door(lambda m, y: (m - scale * (y + 1)) ** 2, 0.0, np.array([0, 2])).params

    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        scale = jax.device_put(np.float32(3), P())
        assert fit(sls.minimize, scale) == pytest.approx(6)
        assert jax.jit(jax.grad(lambda scale: fit(sls.argmin, scale)))(scale) == pytest.approx(2)
        spread = sls.covariance(lambda m, y: (m - scale * y) ** 2, 6.0, np.arange(5.0))
        assert spread.matrix[0, 0] == pytest.approx(9 * 2 / 5)


def test_sharded_integers_are_checked_where_they_lie():
    split = NamedSharding(mesh_of(AxisType.Auto), P("data"))
    y, labels = jax.device_put((DATA[0][:, 0], np.arange(ROWS, dtype=np.int32) % 3), split)
    assert sls.minimize(lambda w, row: (w[row[1]] - row[0]) ** 2, np.zeros(3), (y, labels)).success
    assert labels._npy_value is None  # where JAX keeps the whole array, once NumPy has asked for it
    with pytest.raises(OverflowError):
        sls.minimize(lambda w, label: (w - label * 2**30) ** 2, 0.0, labels)


def test_a_fit_comes_back_on_the_device_of_its_start():
    start, data = jax.device_put((START, DATA), jax.devices()[1])
    assert sls.minimize(logistic, start, data).params.devices() == {jax.devices()[1]}


def finish(step, state, data):
    state = jax.lax.while_loop(lambda s: ~s.done, lambda s: step(s, data), state)
    return state.params, state.success, state.passes


def test_the_pure_pair_starts_outside_jit_and_runs_inside_on_sharded_data():
    init, step = sls.solver(logistic)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):  # the solver's own program has Auto axes
        data = jax.device_put(DATA, P("data"))
        start = init(START, data)
        compiled = jax.jit(finish, static_argnums=0).lower(step, start, data).compile()
        params, success, _ = compiled(start, data)
        assert jax.eval_shape(init, START, data).value.shape == ()
    assert success and logistic_gap(params, *DATA) < 1e-6
    assert_no_device_holds_the_data(compiled)


def test_the_pure_pair_under_shard_map_with_traced_weights_and_a_penalty_that_reads_a_tracer():
    def loss(w, example):  # the penalty cancels this term only if both are counted once
        return logistic(w, example) - w @ w / 100

    def fit(data, weights, strength):
        options = {"weights": weights, "penalty": lambda w: strength * w @ w}
        init, step = sls.solver(loss, axis_name="data", max_passes=100, **options)
        return jax.lax.while_loop(lambda s: ~s.done, lambda s: step(s, data), init(START, data))

    # Replicated outputs: shard_map itself checks that no decision can differ between devices.
    specs = {"in_specs": (P("data"), P("data"), P()), "out_specs": P()}
    run = jax.jit(jax.shard_map(fit, mesh=mesh_of(AxisType.Auto), **specs))
    weights = np.float32(np.arange(ROWS) < 6500)
    end, kept = run(DATA, weights, 0.01), [leaf[:6500] for leaf in DATA]
    assert end.success and end.passes < 60 and logistic_gap(end.params, *kept) < 1e-6
    assert end.value == pytest.approx(logistic_value(end.params, *kept), 1e-5)
    assert run(DATA, weights - 0.5, 0.01).status == sls.Status.NOT_FINITE


def test_the_published_method_under_pmap():
    init, step = sls.solver(logistic, "paquette-scheinberg", axis_name="data", tol=1e-2)
    shards = jax.tree.map(lambda leaf: leaf.reshape(2, -1, *leaf.shape[1:]), DATA)
    run = jax.pmap(lambda data: finish(step, init(START, data), data), "data")
    params, success, _ = map(np.asarray, run(shards))
    assert success.all() and (params == params[0]).all() and logistic_gap(params[0], *DATA) < 1e-2


def test_replicas_draw_different_examples_from_a_stream():
    init, step = sls.solver(squared_error, axis_name="data", tol=1e-3)
    run = jax.pmap(lambda w: finish(step, init(w, regression_stream), regression_stream), "data")
    params, success, _ = map(np.asarray, run(np.zeros((8, 3))))
    assert success.all() and np.sum((params[0] - np.arange(1, 4)) ** 2) <= 1e-3


WORKER = """
import sys, jax, numpy as np
rank, port, folder = int(sys.argv[1]), sys.argv[2], sys.argv[3]
address = f"127.0.0.1:{port}"
jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
import sls_jax as sls
from fits import classification, logistic
half = tuple(np.split(leaf, 2)[rank] for leaf in classification(8000, 16))
sharding = jax.NamedSharding(jax.make_mesh((2,), ("data",)), jax.P("data"))
data = jax.make_array_from_process_local_data(sharding, half)
sls.minimize(logistic, np.zeros(16), data, max_passes=2, checkpoint=folder)
result = sls.minimize(logistic, np.zeros(16), data, checkpoint=folder)
assert result.success
np.save(f"{folder}/{rank}.npy", np.asarray(result.params))
"""


def test_two_processes_with_half_of_the_data_each(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    workers = [
        subprocess.Popen(
            [sys.executable, "-c", WORKER, str(rank), str(port), tmp_path],
            cwd=Path(__file__).parents[1],
        )
        for rank in range(2)
    ]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    first, second = (np.load(tmp_path / f"{rank}.npy") for rank in range(2))
    np.testing.assert_array_equal(first, second)
    assert logistic_gap(first, *DATA) < 1e-6
    np.testing.assert_allclose(first, sls.minimize(logistic, START, DATA).params, atol=2e-3)
