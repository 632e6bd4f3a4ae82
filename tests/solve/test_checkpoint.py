"""Saving and resuming `minimize`."""

import json
import shutil
import signal
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from fits import least_squares, regression, regression_stream, squared_error, stored_problem

import sls_jax as sls
from sls_jax._solve import checkpoint

HERE = Path(__file__).parents[1]


def run(source, folder, **options):
    x, y = regression(columns=3)
    if source == "memory map":
        np.save(folder / "x.npy", x)
        x = np.load(folder / "x.npy", mmap_mode="r")
    if source == "stream":
        return sls.minimize(squared_error, np.zeros(3), regression_stream, **options)
    # With this budget the run has both the approach and Newton's steps.
    return sls.minimize(squared_error, np.zeros(3), (x, y), **{"max_passes": 200} | options)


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


def shifted(offset):
    return lambda weights, example: squared_error(weights - offset, example)


@pytest.mark.parametrize("method", ["auto", "paquette-scheinberg"])
def test_a_stopped_run_resumes_and_a_finished_one_returns(method, tmp_path):
    problem = shifted(1.0), np.zeros(3), regression(columns=3), (), method
    expected = sls.minimize(*problem)
    sls.minimize(*problem, checkpoint=tmp_path, callback=lambda _: True)
    for _ in range(2):
        assert_identical(sls.minimize(*problem, checkpoint=tmp_path), expected)


def test_a_larger_budget_goes_on(tmp_path):
    first = run("arrays", tmp_path, checkpoint=tmp_path, max_passes=2)
    second = run("arrays", tmp_path, checkpoint=tmp_path, max_passes=50)
    assert first.status == "budget" and second.success
    np.testing.assert_array_equal(second.seconds[: len(first.seconds)], first.seconds)


def with_one_row_changed():
    x, y = regression(columns=3)
    y[7] += 1
    return x, y


OTHER_RUNS = {
    "parameter shapes": {"params": np.zeros(4), "data": regression(columns=4)},
    "data shapes": {"data": regression(2000, 3)},
    "digest of data": {"data": with_one_row_changed()},
    "digest of bounds and l1": {"l1": 0.1},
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


@pytest.mark.parametrize("method", ["auto", "paquette-scheinberg"])
def test_a_finished_run_of_another_loss_goes_on_to_its_answer(method, tmp_path):
    data = regression(columns=3)
    for offset in (0.0, 5.0):
        result = sls.minimize(shifted(offset), np.zeros(3), data, (), method, checkpoint=tmp_path)
        assert result.success
        np.testing.assert_allclose(result.params, least_squares(*data) + offset, atol=0.02)


def test_a_damaged_or_newer_file_is_refused(tmp_path):
    np.savez(tmp_path / "checkpoint.npz", header=json.dumps({"version": 99}))
    with pytest.raises(ValueError, match="Upgrade"):
        run("arrays", tmp_path, checkpoint=tmp_path)
    (tmp_path / "checkpoint.npz").write_bytes(b"PK\x03\x04")
    with pytest.raises(ValueError, match="not a whole checkpoint"):
        run("arrays", tmp_path, checkpoint=tmp_path)


def test_damage_at_any_place_is_refused_or_harmless(tmp_path):
    expected = run("arrays", tmp_path, checkpoint=tmp_path)
    whole = (path := tmp_path / "checkpoint.npz").read_bytes()
    directory = whole.index(b"PK\x01\x02")
    for place in (*range(directory, directory + 110), *range(0, len(whole), len(whole) // 40)):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        try:
            found = run("arrays", tmp_path, checkpoint=tmp_path)
        except ValueError as error:
            assert "not a whole checkpoint" in str(error)
        else:
            np.testing.assert_allclose(found.params, expected.params, atol=1e-3)


def test_a_foreign_file_is_named_and_kept(tmp_path):
    np.savez(tmp_path / "checkpoint.npz", header='{"model": "other"}')
    with pytest.raises(ValueError, match="checkpoint.npz is not a whole checkpoint of sls-jax"):
        run("arrays", tmp_path, checkpoint=tmp_path)
    assert "other" in str(np.load(tmp_path / "checkpoint.npz")["header"])


def test_a_different_start_is_ignored_with_a_warning(tmp_path):
    first = run("arrays", tmp_path, checkpoint=tmp_path)
    data = regression(columns=3)
    with pytest.warns(UserWarning, match="params.*ignored"):
        again = sls.minimize(squared_error, np.ones(3), data, max_passes=200, checkpoint=tmp_path)
    assert_identical(again, first)
    with warnings.catch_warnings(action="error"):
        for start in (np.zeros(3), first.params):
            sls.minimize(squared_error, start, data, checkpoint=tmp_path)


def test_a_bad_start_leaves_nothing(tmp_path):
    with pytest.raises(ValueError, match="start is not finite"):
        sls.minimize(squared_error, np.full(3, 1e30), regression(columns=3), checkpoint=tmp_path)
    assert run("arrays", tmp_path, checkpoint=tmp_path).success


def test_two_writers_of_one_run_both_finish(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_WORK_PER_SAVE", 0)
    with ThreadPoolExecutor(2) as pool:
        results = list(pool.map(lambda _: run("arrays", tmp_path, checkpoint=tmp_path), range(2)))
    for result in (*results, run("arrays", tmp_path, checkpoint=tmp_path)):
        assert_identical(result, run("arrays", tmp_path))
    assert [path.name for path in tmp_path.iterdir()] == ["checkpoint.npz"]


def test_a_writer_does_not_replace_another_run(tmp_path):
    def intrude(_):
        (tmp_path / "checkpoint.npz").unlink()
        return run("arrays", tmp_path, checkpoint=tmp_path, key=1).success

    with pytest.raises(ValueError, match="save to it.*key") as caught:
        run("arrays", tmp_path, checkpoint=tmp_path, callback=intrude)
    assert len(caught.value.result.history.value) == 1
    assert run("arrays", tmp_path, checkpoint=tmp_path, key=1).success


def test_a_method_is_its_name_and_the_options_that_were_changed(tmp_path):
    run("arrays", tmp_path, checkpoint=tmp_path, method=sls.methods.Auto(memory_bytes=2**30))
    header = json.loads(str(np.load(tmp_path / "checkpoint.npz")["header"]))
    assert header["version"] == 2 and header["run"]["method"] == "Auto()"


def test_with_another_tag_the_core_carries_over_and_the_memory_is_rebuilt(tmp_path, monkeypatch):
    first = run("arrays", tmp_path, checkpoint=tmp_path, max_passes=2)
    before = dict(np.load(tmp_path / "checkpoint.npz"))
    monkeypatch.setattr(sls.methods.Auto, "_memory_tag", "later")
    assert_identical(run("arrays", tmp_path, checkpoint=tmp_path, max_passes=2), first)
    after = dict(np.load(tmp_path / "checkpoint.npz"))
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert "header" in changed and {name.split("/")[0] for name in changed} == {"header", "memory"}

    resumed = run("arrays", tmp_path, checkpoint=tmp_path)
    assert resumed.success
    assert resumed.history.gradient_size[len(first.seconds)] >= first.history.gradient_size[-1]
    np.testing.assert_allclose(resumed.params, least_squares(*regression(columns=3)), atol=1e-3)


@pytest.mark.parametrize(
    "stored",
    sorted((HERE / "stored").glob("minimize-*/*")),
    ids=lambda path: path.parent.name + path.name,
)
def test_stored_checkpoints_open(stored, tmp_path):
    """They stand for users' files, so they are never written again."""
    shutil.copytree(stored, tmp_path, dirs_exist_ok=True)
    old, (loss, start, data) = np.load(stored / "checkpoint.npz"), stored_problem()
    log, x = old["log"], old.get("x", old.get("state/_iterate/x"))

    def resume(passes):
        return sls.minimize(
            loss, start, data, (), stored.name, max_passes=passes, checkpoint=tmp_path
        )

    np.testing.assert_array_equal(resume(1e-6).params, x)
    alpha = old.get("search/alpha", old.get("state/_iterate/search/alpha"))
    assert np.load(tmp_path / "checkpoint.npz")["search/alpha"] == alpha
    result = resume(200)
    assert 0 < len(log) < len(result.seconds)
    np.testing.assert_array_equal(result.history.value[: len(log)], log[:, 0])
    # Methods whose batches never grow stop at their noise.
    noisy = stored.name in ("stochastic-backtracking", "mahsereci-hennig")
    np.testing.assert_allclose(result.params, least_squares(*data), atol=0.3 if noisy else 0.02)


def test_a_stored_checkpoint_of_a_stream_opens(tmp_path):
    shutil.copytree(HERE / "stored/stream-f92751b", tmp_path, dirs_exist_ok=True)
    log = np.load(tmp_path / "checkpoint.npz")["log"]
    result = run("stream", tmp_path, checkpoint=tmp_path)
    assert result.success and 0 < len(log) < len(result.seconds)
    np.testing.assert_array_equal(result.history.value[: len(log)], log[:, 0])
    np.testing.assert_allclose(result.params, [1, 2, 3], atol=0.15)
