"""The state of a run: as the solver works on it, and as users hold it."""

import dataclasses
import math
import pickle
from typing import Any

import jax
import numpy as np

from sls_jax._core.result import Status
from sls_jax._core.transition import LinesearchState
from sls_jax._core.types import PyTree
from sls_jax._fit.moves import Iterate
from sls_jax._objective.chunks import MAX_SAMPLE
from sls_jax._objective.flatten import Layout
from sls_jax._objective.sources import static


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Progress:
    iterate: Iterate
    status: jax.Array  # a `Status.code`
    spent: jax.Array  # (whole units, remainder), because evaluations overflow int32
    grad_norm: jax.Array
    sizes: jax.Array  # of the latest gradient's sample and of its test
    moves: jax.Array
    seed: jax.Array
    layout: Layout = static()
    size: int | None = static()  # N, or None for a stream
    memory_tag: str = static()

    @property
    def unit(self) -> int:
        return self.size or MAX_SAMPLE

    @property
    def done(self) -> jax.Array:
        return self.status != Status.RUNNING.code

    def replace(self, **changes: Any) -> "Progress":
        return dataclasses.replace(self, **changes)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SolverState:
    """The state of `solver`, as a pytree. Read it through its properties."""

    _progress: Progress

    def __getstate__(self) -> dict[str, Any]:
        """The memory's private classes go in a pickle of their own, which is allowed to fail."""
        *core, memory = self._progress.iterate
        outline = pickle.dumps(jax.tree.map(lambda _: 0, memory))
        fields = {f"_{name}": field for name, field in vars(self._progress).items()}
        return fields | {"_iterate": core, "memory": (outline, jax.tree.leaves(memory))}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        try:
            outline, leaves = stored.pop("memory")
            memory = jax.tree.unflatten(jax.tree.structure(pickle.loads(outline)), leaves)
        except Exception:  # it is another release's, so the next step rebuilds it
            memory, stored["_memory_tag"] = None, ""
        x, value, search = stored["_iterate"][:3]
        stored["_iterate"] = Iterate(x, value, search, memory)
        vars(self)["_progress"] = Progress(**{name[1:]: field for name, field in stored.items()})

    @property
    def params(self) -> PyTree:
        """The last accepted point."""
        return jax.device_put(self._progress.layout.unflatten(self._progress.iterate.x))

    @property
    def value(self) -> jax.Array:
        """The latest estimate of the loss there."""
        return self._progress.iterate.value

    @property
    def linesearch(self) -> LinesearchState:
        """α, δ and the latest outcome."""
        return self._progress.iterate.search

    @property
    def status(self) -> Status | np.ndarray:
        """Why the run ended, or "running". After `vmap` it is an array. Read it outside `jit`."""
        if isinstance(self._progress.status, jax.core.Tracer):
            raise TypeError("A status is text. Inside jit, use state.done and state.success.")
        return np.array(list(Status), object)[np.asarray(self._progress.status)]

    @property
    def done(self) -> jax.Array:
        """Whether the run has ended. Further steps then change nothing."""
        return self._progress.done

    @property
    def success(self) -> jax.Array:
        """Whether the tolerance was met."""
        return self._progress.status == Status.CONVERGED.code

    @property
    def samples(self) -> jax.Array:
        """Evaluations of one example so far, as a float."""
        spent = self._progress.spent
        return spent[..., 0] * float(self._progress.unit) + spent[..., 1]

    @property
    def passes(self) -> jax.Array:
        """Those divided by N. NaN for a stream."""
        return self.samples / (self._progress.size or math.nan)
