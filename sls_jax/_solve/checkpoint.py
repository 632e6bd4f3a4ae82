"""Checkpoints of `minimize`: one .npz file that is replaced in a single step.

docs/checkpoints.md describes the format. Its core never changes. The method's working memory lies
beside it under a tag, and is rebuilt if this release would lay it out otherwise.
"""

import dataclasses
import json
import os
import time
import uuid
import warnings
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sls_jax._core.result import Status
from sls_jax._core.transition import LinesearchState
from sls_jax._fit.moves import Iterate
from sls_jax._objective import placement
from sls_jax._solve import checkpoint_format_1
from sls_jax._solve.drivers import Driver
from sls_jax._solve.identity import digest, digest_of_loss, identify
from sls_jax._solve.plan import Limits
from sls_jax._solve.record import Run

VERSION = 2
_FILE = "checkpoint.npz"
_COUNTS = "status", "spent", "grad_norm", "sizes", "moves", "seed"
_WORK_PER_SAVE = 10  # so that saving takes at most a tenth of the time


class Checkpoint:
    def __init__(self, directory: Path, driver: Driver, data: Any, fresh: Run) -> None:
        self.path, self.driver, self.data, self.due = directory / _FILE, driver, data, 0.0
        chunks = dataclasses.astuple(driver.inputs.source.chunking)[:4]
        core = _core(fresh)
        self.entries = core.keys()
        self.header: dict[str, Any] = {
            "version": VERSION,
            "run": identify(driver.plan, driver.inputs, data),
            "loss": digest_of_loss(driver.plan, driver.inputs),
            "start": digest(core["x"]),
            "memory": f"{fresh.progress.memory_tag} {chunks}",
        }

    def resume(self, fresh: Run) -> Run:
        if not self.path.exists():
            return fresh
        header, arrays = self._read(whole=True)
        run = _from_core(arrays, fresh).reopened(fresh.limits)
        leaves, structure = jax.tree.flatten(fresh.progress.iterate.memory)
        stored = [array for name, array in arrays.items() if name.startswith("memory/")]
        shapes = [[leaf.shape for leaf in both] for both in (stored, leaves)]
        progress = run.progress
        if header.get("loss") != self.header["loss"]:  # what was found may no longer hold
            progress = self.driver.rebuilt(progress.replace(status=np.int32(Status.RUNNING.code)))
        elif header["memory"] == self.header["memory"] and shapes[0] == shapes[1]:
            iterate = progress.iterate._replace(memory=jax.tree.unflatten(structure, stored))
            progress = progress.replace(iterate=iterate)
        else:
            progress = self.driver.rebuilt(progress)
        if self.header["start"] not in (
            header["start"] or self.header["start"],
            digest(arrays["x"]),
        ):
            warnings.warn(
                f"The run in {self.path} goes on from where it was saved, and this call's params, "
                "which differ from its start, are ignored. To use them, choose another directory.",
                stacklevel=4,
            )
        self.header["start"] = header["start"] or self.header["start"]
        return run._replace(progress=placement.place_like(progress, fresh.progress))

    def save_if_due(self, run: Run) -> None:
        # Processes must save together, and their clocks do not agree.
        if time.perf_counter() >= self.due or jax.process_count() > 1:
            self.save(run)

    def save(self, run: Run) -> None:
        began, arrays = time.perf_counter(), _core(run)
        memory = jax.tree.leaves(placement.to_host(run.progress.iterate.memory))
        # Until a trial has had a finite loss there is nothing to keep, and the start may be bad.
        if jax.process_index() == 0 and np.isfinite(arrays["log"][:, 0]).any():
            self._write(arrays | {f"memory/{index}": leaf for index, leaf in enumerate(memory)})
        placement.wait_for_all_processes()
        self.due = time.perf_counter() + _WORK_PER_SAVE * (time.perf_counter() - began)

    def _write(self, arrays: dict[str, Any]) -> None:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        partial = self.path.with_suffix(f".{uuid.uuid4().hex}.partial")  # one for each writer
        try:
            with partial.open("wb") as file:
                np.savez(file, header=json.dumps(self.header), **arrays)
                file.flush()
                os.fsync(file.fileno())
            if self.path.exists():
                self._read(whole=False)  # another run may have taken the directory meanwhile
            partial.replace(self.path)
        finally:
            partial.unlink(missing_ok=True)

    def _read(self, whole: bool) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        """The file in the present format, unless it is of another run."""
        with self.path.open("rb") as file:
            try:
                stored = np.load(file)
                header = json.loads(str(stored["header"]))
                arrays = dict(stored) if whole else {}
                version = header["version"]
                if version == 1:
                    header, arrays = checkpoint_format_1.migrated(header, arrays, self.data)
                run = dict(header["run"]) if version <= VERSION else {}
                if run and whole and (stored.zip.testzip() or self.entries - arrays.keys()):
                    raise ValueError("An entry is damaged or missing.")
            except Exception as error:  # damage can make zipfile and NumPy raise nearly anything
                raise ValueError(
                    f"{self.path} is not a whole checkpoint of sls-jax. Move it away to start anew."
                ) from error
        if version > VERSION:
            raise ValueError(f"{self.path} has format {version}. Upgrade sls-jax to resume it.")
        for name, now in self.header["run"].items():
            if run.get(name) != now:
                raise ValueError(
                    f"Cannot resume from {self.path} or save to it: it was saved with {name} = "
                    f"{run.get(name)}, but this run has {now}. Repeat the original call, or "
                    "choose another directory."
                )
        return header, arrays


def _core(run: Run) -> dict[str, np.ndarray]:
    progress, (x, value, search, _) = run.progress, run.progress.iterate
    core = {"x": x, "value": value, "log": run.whole_log} | run.limits._asdict()
    core |= {f"search/{name}": field for name, field in search._asdict().items()}
    core = placement.to_host(core | {name: getattr(progress, name) for name in _COUNTS})
    return core | {"x": core["x"][: sum(progress.layout.sizes)]}


def _from_core(core: dict[str, Any], fresh: Run) -> Run:
    """The stored run, with no working memory."""
    layout = fresh.progress.layout
    x = np.pad(core["x"][: sum(layout.sizes)], (0, layout.padding))
    search = LinesearchState(*(core[f"search/{name}"] for name in LinesearchState._fields))
    iterate = Iterate(x, core["value"], search, None)  # type: ignore[arg-type]
    progress = fresh.progress.replace(iterate=iterate, **{name: core[name] for name in _COUNTS})
    log = (core["log"],) if len(core["log"]) else ()
    return Run(progress, Limits(core["tol"], core["budget"]), log)
