"""Every code sample runs: those of the README, of the pages in docs/, and of the docstrings."""

import doctest
import importlib
import pkgutil
import re
import sys
import types
import warnings
from pathlib import Path

import jax
import pytest
from matplotlib import pyplot

import sls_jax

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODULES = ["sls_jax", *(m.name for m in pkgutil.walk_packages(sls_jax.__path__, "sls_jax."))]


@pytest.fixture
def script(tmp_path, monkeypatch):
    """The globals of a script in an empty folder. It runs here, since imports take seconds."""
    module = types.ModuleType("samples")
    monkeypatch.setitem(sys.modules, "samples", module)
    monkeypatch.chdir(tmp_path)
    pyplot.switch_backend("Agg")
    with warnings.catch_warnings():
        yield vars(module)
    jax.config.update("jax_enable_x64", False)
    pyplot.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_samples_run_and_links_lead_somewhere(page, script):
    text = page.read_text(encoding="utf-8")
    prose = re.sub(r"```.*?```", "", text, flags=re.DOTALL)
    links = re.findall(r"\]\((?!https?:|#)([^)#]+)", prose)
    assert [link for link in links if not (page.parent / link).exists()] == []

    if page.name == "training-loops.md":
        return  # training/test_recipes.py runs these, and checks what they learn
    for sample in re.finditer(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE):
        lines_above = "\n" * text.count("\n", 0, sample.start(1))  # for tracebacks
        exec(compile(lines_above + sample[1], page, "exec"), script)


def test_docstring_examples():
    results = [doctest.testmod(importlib.import_module(name)) for name in MODULES]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0


def test_the_api_page_lists_every_public_name():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    public = [importlib.import_module(name) for name in MODULES if "._" not in name]
    names = [name for module in public for name in module.__all__]
    assert [name for name in names if not re.search(rf"`[\w.]*\b{name}\b", page)] == []
