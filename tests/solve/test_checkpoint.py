"""Saving and resuming `minimize`."""

import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from fits import least_squares, regression, regression_stream, squared_error

import sls_jax as sls

HERE = Path(__file__).parents[1]


def run(source, folder, **options):
    x, y = regression(columns=3)
    if source == "memory map":
        np.save(folder / "x.npy", x)
        x = np.load(folder / "x.npy", mmap_mode="r")
    data = regression_stream if source == "stream" else (x, y)
    return sls.minimize(squared_error, np.zeros(3), data, **options)


def assert_identical(result, expected):
    np.testing.assert_array_equal(result.params, expected.params)
    np.testing.assert_equal(result.history, expected.history)
    assert (result.value, result.status, result.samples) == (
        expected.value,
        expected.status,
        expected.samples,
    )


VICTIM = """
import os, pathlib, signal, sys, numpy as np
from sls_jax._solve import checkpoint
from solve.test_checkpoint import run
source, folder, moment = sys.argv[1], pathlib.Path(sys.argv[2]), sys.argv[3]
checkpoint._WORK_PER_SAVE = 0
def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)
def write_half(file, **arrays):
    savez(file, **arrays)
    file.truncate(file.tell() // 2)
    die()
def sabotage(state):
    if state.linesearch.num_trials == 3:
        np.savez = write_half if moment == "during a save" else die()
savez = np.savez
run(source, folder, checkpoint=folder, callback=sabotage)
"""


@pytest.mark.parametrize(
    ("source", "moment"),
    [("arrays", "during a save"), ("memory map", "between saves"), ("stream", "during a save")],
)
def test_a_killed_run_resumes_bit_for_bit(source, moment, tmp_path):
    killed = subprocess.run([sys.executable, "-c", VICTIM, source, tmp_path, moment], cwd=HERE)
    assert killed.returncode == -signal.SIGKILL
    trials = []
    resumed = run(
        source,
        tmp_path,
        checkpoint=tmp_path,
        callback=lambda s: trials.append(s.linesearch.num_trials),
    )
    assert trials[0] == 4
    assert_identical(resumed, run(source, tmp_path))


@pytest.mark.parametrize("method", ["auto", "paquette-scheinberg"])
def test_a_stopped_run_resumes_and_a_finished_one_returns(method, tmp_path):
    expected = run("arrays", tmp_path, method=method)
    run("arrays", tmp_path, method=method, checkpoint=tmp_path, callback=lambda _: True)
    for _ in range(2):
        assert_identical(run("arrays", tmp_path, method=method, checkpoint=tmp_path), expected)


def test_a_larger_budget_goes_on(tmp_path):
    first = run("arrays", tmp_path, checkpoint=tmp_path, max_passes=2)
    second = run("arrays", tmp_path, checkpoint=tmp_path, max_passes=50)
    assert first.status == "budget" and second.success
    np.testing.assert_array_equal(second.seconds[: len(first.seconds)], first.seconds)


OTHER_RUNS = {
    "parameter shapes": {"params": np.zeros(4), "data": regression(columns=4)},
    "data shapes": {"data": regression(2000, 3)},
    "digest of data": {"data": regression(columns=3, seed=1)},
    "method": {"method": "paquette-scheinberg"},
    "key": {"key": 1},
}


@pytest.mark.parametrize("difference", OTHER_RUNS)
def test_another_run_is_refused_and_the_checkpoint_kept(difference, tmp_path):
    run("arrays", tmp_path, checkpoint=tmp_path)
    saved = (tmp_path / "checkpoint.npz").read_bytes()
    call = {"params": np.zeros(3), "data": regression(columns=3)} | OTHER_RUNS[difference]
    with pytest.raises(ValueError, match=f"Cannot resume.*{difference}"):
        sls.minimize(squared_error, checkpoint=tmp_path, **call)
    assert (tmp_path / "checkpoint.npz").read_bytes() == saved


def test_a_damaged_or_newer_file_is_refused(tmp_path):
    np.savez(tmp_path / "checkpoint.npz", header=json.dumps({"version": 99}))
    with pytest.raises(ValueError, match="Upgrade"):
        run("arrays", tmp_path, checkpoint=tmp_path)
    (tmp_path / "checkpoint.npz").write_bytes(b"PK\x03\x04")
    with pytest.raises(ValueError, match="not a whole checkpoint"):
        run("arrays", tmp_path, checkpoint=tmp_path)


def stored_problem():
    """Whole numbers, so that no library's random generator decides the data's digest."""
    x = (np.arange(1.0, 1001)[:, None] * [3, 5, 7] % [11, 13, 17]) / 4 - 1.5
    return squared_error, np.zeros(3), (x, x @ [1, 2, 3] + np.arange(1000) % 4)


@pytest.mark.parametrize(
    "stored", sorted((HERE / "stored").glob("minimize-*/*")), ids=lambda path: path.name
)
def test_stored_checkpoints_open(stored, tmp_path):
    """They stand for users' files, so they are never written again."""
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    before = np.load(stored / "checkpoint.npz")["log"]
    loss, start, data = stored_problem()
    result = sls.minimize(loss, start, data, (), stored.name, max_passes=200, checkpoint=tmp_path)
    assert 0 < len(before) < len(result.seconds)
    np.testing.assert_array_equal(result.history.value[: len(before)], before[:, 0])
    np.testing.assert_allclose(result.params, least_squares(*data), atol=0.5)
