import collections
import gc
import os
from pathlib import Path

import jax
import pytest

# The tests spend their time compiling, which these flags make about four times quicker.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1"
    " --xla_disable_hlo_passes=simplify-while-loops,while-loop-invariant-code-motion"
    + " --xla_cpu_use_fusion_emitters=false"
    * (jax.__version_info__ < (0, 11)),
)
jax.config.update("jax_num_cpu_devices", 8)
jax.config.update("jax_traceback_in_locations_limit", 0)
# Tracing makes millions of objects that live long, and the collector would visit them all often.
gc.set_threshold(100_000)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`-m broad` is the first case of every fourth test in each file, and all on stored files."""
    functions = collections.defaultdict(list)
    for item in items:
        seen = functions[item.path]
        if "stored" in item.path.name or (item.originalname not in seen and len(seen) % 4 == 0):
            item.add_marker("broad")
        if item.originalname not in seen:
            seen.append(item.originalname)


def pytest_sessionfinish():
    gc.freeze()  # or pytest and Python would search every trace for garbage, several times over


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Each holds hundreds of memory mappings, and Linux ends a process that has 65,530."""
    yield
    maps = Path("/proc/self/maps")
    if maps.exists() and maps.read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()


@pytest.fixture
def frozen_heap():
    """The collector sees only what the test makes, and not the millions of older objects."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def x64():
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", False)


@pytest.fixture
def shared_data():
    path = Path(__file__).parents[2] / "shared" / "data"
    if not path.is_dir():
        pytest.skip("the public data sets are not beside this checkout")
    return path
