"""Checkpoints of `minimize`: one .npz file that is replaced in a single step.

Version 1 holds `header` (JSON: the version, and what identifies the run) and one array for each
leaf of the run's state, named by its path in the tree. A change to any method's state needs a new
version, and a migration in `_read`.
"""

import dataclasses
import hashlib
import json
import os
import time
import zipfile
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sls_jax._core.types import PyTree
from sls_jax._objective import placement, user_data
from sls_jax._objective.flatten import Layout
from sls_jax._objective.sources import Source
from sls_jax._solve.blocks import Run

VERSION = 1
_FILE = "checkpoint.npz"
_ROWS_COMPARED = 64
_WORK_PER_SAVE = 10  # so that saving takes at most a tenth of the time


@dataclasses.dataclass
class Saver:
    directory: Path
    identity: dict[str, str]
    due: float = 0.0

    def resume(self, fresh: Run) -> Run:
        stored = _read(self.directory, self.identity, _contents(fresh))
        if stored is None:
            return fresh
        log = (stored["log"],) if len(stored["log"]) else ()
        run = Run(stored["state"], stored["limits"], fresh.params, log).reopened(fresh.limits)
        return run._replace(state=placement.place_like(run.state, fresh.state))

    def save_if_due(self, run: Run) -> None:
        # Processes must save together, and their clocks do not agree.
        if time.perf_counter() >= self.due or jax.process_count() > 1:
            self.save(run)

    def save(self, run: Run) -> None:
        began = time.perf_counter()
        _write(self.directory, self.identity, _contents(run))
        placement.wait_for_all_processes()
        self.due = time.perf_counter() + _WORK_PER_SAVE * (time.perf_counter() - began)


def identify(
    method: Any, layout: Layout, data: Any, args: PyTree, source: Source
) -> dict[str, str]:
    """What must be the same for a run to be resumed. The loss itself cannot be checked."""
    identity = {
        "method": repr(method),
        "parameter shapes": _shapes(layout.structure.unflatten(layout.leaves)),
        "key": str(source.seed),
        "digest of args": _digest(args),
    }
    chunks = str(dataclasses.astuple(source.chunking))
    if callable(data):
        return identity | {"data shapes": "a stream", "chunks": chunks}
    stride = max(1, user_data.length(data) // _ROWS_COMPARED)
    some_rows = jax.tree.map(lambda leaf: leaf[::stride], data)
    return identity | {
        "data shapes": _shapes(data),
        "digest of data": _digest(some_rows),
        "chunks": chunks,
    }


def _contents(run: Run) -> dict[str, Any]:
    return {"state": run.state, "limits": run.limits, "log": run.whole_log}


def _write(directory: Path, identity: dict[str, Any], tree: PyTree) -> None:
    found = jax.tree.leaves_with_path(placement.to_host(tree))
    if jax.process_index() > 0:
        return
    arrays: dict[str, Any] = {_name(path): leaf for path, leaf in found}
    directory.mkdir(parents=True, exist_ok=True)
    partial = directory / f"{_FILE}.partial"
    with partial.open("wb") as file:
        np.savez(file, header=json.dumps({"version": VERSION, "run": identity}), **arrays)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(directory / _FILE)


def _read(directory: Path, identity: dict[str, Any], like: PyTree) -> PyTree | None:
    """The stored tree, with the structure of `like`, or None if nothing is stored."""
    path = directory / _FILE
    if not path.exists():
        return None
    try:
        with path.open("rb") as file:
            stored = dict(np.load(file))
        header = json.loads(str(stored["header"]))
    except (zipfile.BadZipFile, ValueError, KeyError, EOFError) as error:
        raise ValueError(
            f"{path} is not a whole checkpoint. Move it away to start anew."
        ) from error
    if header["version"] > VERSION:
        raise ValueError(f"{path} has format {header['version']}. Upgrade sls-jax to resume it.")
    for name, now in identity.items():
        if (saved := header["run"].get(name)) != now:
            raise ValueError(
                f"Cannot resume from {path}: it was saved with {name} = {saved}, but this run has "
                f"{now}. Repeat the original call, or choose another directory."
            )
    return jax.tree.map_with_path(lambda path, _: stored[_name(path)], like)


def _name(path: Any) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _shapes(tree: PyTree) -> str:
    return " ".join(
        f"{_name(path)}:{jax.dtypes.canonicalize_dtype(leaf.dtype, True)}{list(leaf.shape)}"
        for path, leaf in jax.tree.leaves_with_path(tree)
    )


def _digest(tree: PyTree) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        is_key = jax.dtypes.issubdtype(jax.typeof(leaf).dtype, jax.dtypes.prng_key)
        leaf = placement.to_host(jax.random.key_data(leaf) if is_key else leaf)
        digest.update(leaf.astype(jax.dtypes.canonicalize_dtype(leaf.dtype)).tobytes())
    return digest.hexdigest()[:12]
