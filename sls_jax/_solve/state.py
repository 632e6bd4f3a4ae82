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
from sls_jax._objective.chunks import MAX_SAMPLE
from sls_jax._objective.flatten import Layout
from sls_jax._objective.sources import static
from sls_jax.methods._base import Iterate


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

    # The fields of `Progress`, under the names that users' stored states have.
    _iterate: Iterate
    _status: jax.Array
    _spent: jax.Array
    _grad_norm: jax.Array
    _sizes: jax.Array
    _moves: jax.Array
    _seed: jax.Array
    _layout: Layout = static()
    _size: int | None = static()
    _memory_tag: str = static()

    def __getstate__(self) -> dict[str, Any]:
        """The memory's private classes go in a pickle of their own, which is allowed to fail."""
        *core, memory = self._iterate
        outline = pickle.dumps(jax.tree.map(lambda _: 0, memory))
        return vars(self) | {"_iterate": core, "memory": (outline, jax.tree.leaves(memory))}

    def __setstate__(self, stored: dict[str, Any]) -> None:
        try:
            outline, leaves = stored.pop("memory")
            memory = jax.tree.unflatten(jax.tree.structure(pickle.loads(outline)), leaves)
        except Exception:  # it is another release's, so the next step rebuilds it
            memory, stored["_memory_tag"] = None, ""
        x, value, search = stored["_iterate"][:3]
        vars(self).update(stored, _iterate=Iterate(x, value, search, memory))

    @property
    def params(self) -> PyTree:
        """The last accepted point."""
        return jax.device_put(self._layout.unflatten(self._iterate.x))

    @property
    def value(self) -> jax.Array:
        """The latest estimate of the loss there."""
        return self._iterate.value

    @property
    def linesearch(self) -> LinesearchState:
        """α, δ and the latest outcome."""
        return self._iterate.search

    @property
    def status(self) -> Status | np.ndarray:
        """Why the run ended, or "running". After `vmap` it is an array. Read it outside `jit`."""
        if isinstance(self._status, jax.core.Tracer):
            raise TypeError("A status is text. Inside jit, use state.done and state.success.")
        return np.array(list(Status), object)[np.asarray(self._status)]

    @property
    def done(self) -> jax.Array:
        """Whether the run has ended. Further steps then change nothing."""
        return self._status != Status.RUNNING.code

    @property
    def success(self) -> jax.Array:
        """Whether the tolerance was met."""
        return self._status == Status.CONVERGED.code

    @property
    def samples(self) -> jax.Array:
        """Evaluations of one example so far, as a float."""
        return self._spent[..., 0] * float(self._size or MAX_SAMPLE) + self._spent[..., 1]

    @property
    def passes(self) -> jax.Array:
        """Those divided by N. NaN for a stream."""
        return self.samples / (self._size or math.nan)


def opened(state: SolverState) -> Progress:
    return Progress(*_fields(state))


def sealed(progress: Progress) -> SolverState:
    return SolverState(*_fields(progress))


def _fields(instance: Any) -> list[Any]:
    return [getattr(instance, field.name) for field in dataclasses.fields(instance)]
