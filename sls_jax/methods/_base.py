"""What the solver asks of a method."""

import abc
from typing import Any, ClassVar

import jax
import jax.numpy as jnp

from sls_jax._fit.moves import Findings, Iterate, Move
from sls_jax._objective.chunks import Chunking
from sls_jax._objective.flatten import Layout
from sls_jax._objective.mean_loss import Objective

_GRADIENT_ENTRIES = 2**22  # in the group gradients of one chunk


class Method(abc.ABC):
    """A direction, a sampling rule and a test. Subclasses are frozen dataclasses of options.

    What follows is the interface between a method and the solver. Its underscores hide it from
    users, who see only the options.
    """

    _memory_tag: ClassVar[str] = "1"  # names the layout of `Iterate.memory` in what users store
    _runs_on_host: ClassVar[bool] = False  # whether `_start` and `_move` also work on NumPy arrays
    _takes_constraints: ClassVar[bool] = False
    _stream_as_rows: ClassVar[int] = 2**14  # a stream's chunks are those of a data set this large

    def _chunking(self, size: int, rows: int, groups: int) -> Chunking:
        return Chunking.fit(size, rows, groups)

    def _rebuilt(self, objective: Objective, core: Iterate, gradient_size: Any) -> Iterate:
        """A stored iterate with new memory, in place of one that has another layout."""
        return core._replace(memory=self._start(objective, core.x).memory)

    def _compile(self, objective: Objective, now: Iterate, room: Any) -> None:  # noqa: B027
        """On the host, call the programs that the run is likely to need, on no examples."""

    def _findings(self, memory: Any) -> Findings | None:
        return None

    def _value_error(self, memory: Any) -> Any:
        """The standard error of the iterate's value, on a stream."""
        return jnp.nan

    def _chunk_shape(self, size: int, layout: Layout) -> tuple[int, int]:
        """The rows and the gradient groups that a chunk should have, for a data set of `size`."""
        rows = min(max(size // 64, 16), 256)
        return rows, max(2, _GRADIENT_ENTRIES // layout.size)

    def _default_tol(self, finite: bool, dtype: jnp.dtype) -> float:
        return 1e-4

    @abc.abstractmethod
    def _start(self, objective: Objective, x: jax.Array) -> Iterate:
        """The first iterate. It evaluates nothing."""

    @abc.abstractmethod
    def _move(
        self, objective: Objective, now: Iterate, key: Any, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        """Make one move with at most `room` evaluations. `key` is new each time, or None.

        If the move does not fit, report `Status.BUDGET` and leave the iterate as it is.
        """
