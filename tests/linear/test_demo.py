import bz2
import gzip
import lzma
import subprocess
import sys

import numpy as np
import pytest
from sklearn.datasets import load_digits
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from sls_jax.__main__ import main
from sls_jax._linear import libsvm

SAMPLE = b"+1 1:0.5 3:1\n-1 2:1 2000000000:2\n+1 1:1\n-1 3:-1\n"


def report(capsys, *arguments):
    main([str(argument) for argument in arguments])
    printed = capsys.readouterr()
    assert "\r" not in printed.err
    return dict(line.split(maxsplit=1) for line in printed.out.splitlines()[1:])


def optimum(x, y):
    model = LogisticRegression(solver="newton-cg", tol=1e-10).fit(x, y)
    return log_loss(y, model.predict_proba(x)) + np.sum(model.coef_**2) / (2 * len(y))


def test_digits(capsys):
    x, y = load_digits(return_X_y=True)
    found = report(capsys)
    assert found["status"].startswith("converged")
    assert float(found["loss"]) == pytest.approx(optimum(x / 16, y), rel=1e-8)
    assert found["accuracy"].startswith("98.")


def test_a9a(capsys, shared_data):
    found = report(capsys, shared_data / "libsvm" / "a9a.gz")
    assert float(found["loss"]) == pytest.approx(0.3233491733, abs=1e-9)


def test_a_very_wide_file_and_a_budget(capsys, tmp_path):
    (path := tmp_path / "wide").write_bytes(SAMPLE)
    x = [[0.5, 0, 1, 0], [0, 1, 0, 2], [1, 0, 0, 0], [0, 0, -1, 0]]
    assert float(report(capsys, path)["loss"]) == pytest.approx(optimum(x, [1, 0, 1, 0]))
    short = report(capsys, path, "--max-passes", 2)
    assert "Raise --max-passes" in short["status"]
    assert float(short["passes"].split()[0]) <= 2


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.gz", gzip.compress(SAMPLE, mtime=0)),
        ("a.bz2", bz2.compress(SAMPLE)),
        ("a.xz", lzma.compress(SAMPLE)),
        ("windows.txt", b"\xef\xbb\xbf# a comment\r\n" + SAMPLE.replace(b"\n", b"\r\n")),
    ],
    ids=["gz", "bz2", "xz", "windows"],
)
def test_other_forms_read_alike(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    x, labels = libsvm.read(tmp_path / name)
    assert labels.tolist() == [1, 0, 1, 0]
    assert x.toarray()[:2].tolist() == [[0.5, 0, 1, 0], [0, 1, 0, 2]]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("missing", None, "No such file"),
        ("cut.gz", gzip.compress(SAMPLE, mtime=0)[:-12], "is complete"),
        ("empty", b"", "no features"),
        ("table.csv", b"a,b\n1,2\n", "Line 1 of .* not LIBSVM data: 'a,b'"),
        ("nan", SAMPLE + b"1 1:nan\n" + SAMPLE, "Line 5 "),
        ("huge", SAMPLE + b"1 99999999999:1\n", "Line 5 "),
        ("one", b"1 1:1\n1 2:1\n", "two or more classes"),
        ("prices", b"0.5 1:1\n1.5 1:2\n2.7 1:3\n", "regression target"),
        ("dollars", b"".join(b"%d 1:1\n" % (i * i // 50) for i in range(40)), "regression target"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_get_a_cause_and_a_remedy(tmp_path, name, content, message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        main([str(tmp_path / name)])


def test_the_extras_are_optional():
    script = """
import runpy, sys, sls_jax
assert not {"matplotlib", "sklearn"} & set(sys.modules)
sys.modules["matplotlib"] = sys.modules["sklearn"] = None
for name in "plot", "sklearn":
    try:
        __import__(f"sls_jax.{name}")
    except ImportError as error:
        print(error)
runpy.run_module("sls_jax", run_name="__main__")
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert 'pip install ".[plot]"' in done.stdout and 'pip install ".[sklearn]"' in done.stdout
    assert done.returncode == 1
    assert 'pip install ".[sklearn]"' in done.stderr and "Traceback" not in done.stderr
