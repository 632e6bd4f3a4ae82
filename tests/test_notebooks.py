"""How a notebook gets the package. `.ci/colab` does the same with a real pip."""

import importlib.util
import json
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
WHEEL = "sls_jax-0.1.0-py3-none-any.whl"


def code_cells(path):
    return [cell for cell in json.loads(path.read_bytes())["cells"] if cell["cell_type"] == "code"]


FIRST_CELL = "".join(code_cells(NOTEBOOKS[0])[0]["source"])


@pytest.fixture
def start(monkeypatch, tmp_path):
    """Runs the first cell, and returns what it asked pip to install."""

    def run(folder=tmp_path, installed=False, upload=None, error=""):
        asked = []

        def pip(command, **_):
            asked.append(Path(command[-1].removesuffix("[benchmarks]")))
            return subprocess.CompletedProcess(command, int(bool(error)), "", error)

        with monkeypatch.context() as patch:
            patch.chdir(folder)
            patch.setattr(tempfile, "tempdir", str(tmp_path))
            patch.setattr(subprocess, "run", pip)
            patch.setattr(importlib.util, "find_spec", lambda name: installed or None)
            if upload is not None:
                files = types.SimpleNamespace(upload=lambda: upload)
                patch.setitem(sys.modules, "google.colab", types.SimpleNamespace(files=files))
            exec(FIRST_CELL, {})
        return asked

    return run


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_notebooks_start_alike_and_hold_outputs(path):
    cells = code_cells(path)
    assert "".join(cells[0]["source"]) == FIRST_CELL
    assert any(cell["outputs"] for cell in cells)


def test_an_installed_package_comes_first_and_then_the_checkout(start):
    assert start(ROOT / "notebooks", installed=True, upload={}) == []
    assert start(ROOT / "notebooks", upload={}) == [ROOT.resolve()]


@pytest.mark.parametrize("name", [WHEEL, WHEEL.replace(".whl", " (1).whl")])
def test_colab_asks_for_the_wheel(start, name, capsys):
    (wheel,) = start(upload={"notes.txt": b"other", name: b"wheel"})
    assert (wheel.name, wheel.read_bytes()) == (WHEEL, b"wheel")
    assert "make wheel" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "pip install"),
        ({"upload": {}}, "No .whl file"),
        ({"upload": {WHEEL: b""}, "error": "is invalid"}, "is invalid"),
    ],
)
def test_a_failure_says_why(start, options, message):
    with pytest.raises(RuntimeError, match=message):
        start(**options)
