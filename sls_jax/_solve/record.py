"""A run in progress: its state, and the history that its trials have left on the host."""

from typing import Any, NamedTuple

import numpy as np

from sls_jax._core.backend import namespace
from sls_jax._core.result import OUTCOMES, History, Result, Status
from sls_jax._core.transition import LinesearchState
from sls_jax._core.types import PyTree
from sls_jax._solve.plan import Limits
from sls_jax._solve.state import Progress

# The columns of the log. Checkpoints store it, so new ones go last.
_VALUE, _GRAD_NORM, _ALPHA, _DELTA, _GRADIENT_SIZE, _FUNCTION_SIZE, _OUTCOME, _SAMPLES = range(8)
_SECONDS = 8


def outcome_of(search: LinesearchState) -> Any:
    """An index into `OUTCOMES`."""
    return np.int32(2) + search.skipped - search.accepted - search.reliable


def entry(now: Progress) -> tuple[PyTree, PyTree]:
    """What the log keeps of a trial: four real numbers and five integers."""
    xp, search = namespace(now.iterate.x), now.iterate.search
    reals = xp.array([now.iterate.value, now.grad_norm, search.alpha, search.delta])
    return reals, xp.concatenate([now.sizes, xp.array([outcome_of(search)]), now.spent])


class Run(NamedTuple):
    """Replaced whole after each block of trials, so that an interrupt finds it consistent."""

    progress: Progress
    limits: Limits
    log: tuple[np.ndarray, ...] = ()  # one row a trial, in pieces

    @property
    def samples(self) -> int:
        return int(self._evaluations(np.asarray(self.progress.spent)))

    @property
    def status(self) -> Status:
        return list(Status)[int(np.asarray(self.progress.status))]

    @property
    def whole_log(self) -> np.ndarray:
        return np.concatenate([np.empty((0, _SECONDS + 1)), *self.log])

    def extended(
        self, after: Progress, reals: np.ndarray, integers: np.ndarray, seconds: float
    ) -> "Run":
        """The run after the trials that have these entries, and that took so long."""
        if not len(reals):
            return self._replace(progress=after)
        samples = self._evaluations(integers[:, 3:])
        spent = samples - self.samples + 1
        clock = (self.log[-1][-1, _SECONDS] if self.log else 0.0) + seconds * spent / spent[-1]
        rows = np.column_stack([reals, integers[:, :3], samples, clock])
        return Run(after, self.limits, (*self.log, rows))

    def reopened(self, limits: Limits) -> "Run":
        """A run that has ended goes on if its tolerance or its budget has changed."""
        if all(map(np.array_equal, limits, self.limits)):
            return self
        running = self.progress.replace(status=np.int32(Status.RUNNING.code))
        return self._replace(progress=running, limits=limits)

    def result(self, params: PyTree, status: Status, notes: tuple[str, ...]) -> Result:
        value, size = self.progress.iterate.value, self.progress.size or np.nan
        return result_of(self.whole_log, params, value, status, self.samples, size, notes)

    def _evaluations(self, spent: np.ndarray) -> np.ndarray:
        return spent[..., 0].astype(np.int64) * self.progress.unit + spent[..., 1]


def result_of(
    log: Any,
    params: PyTree,
    value: Any,
    status: Status,
    samples: int,
    size: float,
    notes: tuple[str, ...] = (),
) -> Result:
    log = np.reshape(log, (-1, _SECONDS + 1))
    history = History(
        value=log[:, _VALUE],
        grad_norm=log[:, _GRAD_NORM],
        alpha=log[:, _ALPHA],
        delta=log[:, _DELTA],
        gradient_size=log[:, _GRADIENT_SIZE].astype(np.int64),
        function_size=log[:, _FUNCTION_SIZE].astype(np.int64),
        outcome=np.array(OUTCOMES)[log[:, _OUTCOME].astype(int)],
        passes=log[:, _SAMPLES] / size,
        samples=log[:, _SAMPLES].astype(np.int64),
    )
    value, seconds = float(np.asarray(value)), log[:, _SECONDS]
    return Result(params, value, status, samples / size, samples, history, seconds, notes)
