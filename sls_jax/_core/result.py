"""What a run of `minimize` reports."""

import dataclasses
import enum
import html
from typing import NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import namespace
from sls_jax._core.types import PyTree


class Status(enum.StrEnum):
    """Why a run ended. Checkpoints store a member's position, so new ones go last."""

    RUNNING = "running"
    CONVERGED = "converged"
    BUDGET = "budget"
    STALLED = "stalled"
    NOT_FINITE = "not-finite"
    STOPPED = "stopped"
    INTERRUPTED = "interrupted"
    PRECISION = "precision"
    NO_EFFECT = "no-effect"
    SAMPLE_LIMIT = "sample-limit"
    ERROR = "error"
    DISCONTINUOUS = "discontinuous"

    @property
    def advice(self) -> str:
        return _ADVICE[self]

    @property
    def code(self) -> int:
        """The number that stands for this status in compiled code."""
        return _CODES[self]

    @staticmethod
    def first(*cases: tuple["Status", jax.Array | bool]) -> jax.Array:
        """The code of the first status whose condition holds, or that of RUNNING."""
        xp = namespace(*(condition for _, condition in cases))
        code = xp.int32(Status.RUNNING.code)
        for status, condition in reversed(cases):
            code = xp.where(condition, status.code, code)
        return code


_CODES = {status: code for code, status in enumerate(Status)}

_EITHER_BUDGET = "max_passes (max_samples for a stream)"
_ADVICE = {
    Status.RUNNING: "The run has not ended.",
    Status.CONVERGED: "The tolerance was met.",
    Status.BUDGET: (
        f"The budget ran out before the tolerance was met. Raise {_EITHER_BUDGET}, or loosen tol."
    ),
    Status.STALLED: (
        "The loss stopped falling before the tolerance was met. If that is round-off, use float64 "
        "or loosen tol. Otherwise check that the loss is smooth and bounded below, and that its "
        "gradient is right."
    ),
    Status.NOT_FINITE: (
        "The loss or its gradient is not finite for some example at these parameters. Look for a "
        "log, root or division that leaves its domain, or start elsewhere."
    ),
    Status.STOPPED: "The callback ended the run. Pass result.params to minimize to go on.",
    Status.INTERRUPTED: "The run was interrupted. Pass result.params to minimize to go on.",
    Status.PRECISION: (
        "The parameters' dtype has too few digits to reach the optimum. Centre columns that lie "
        "far from zero, such as dates and years, by subtracting their mean. Or use float64: call "
        'jax.config.update("jax_enable_x64", True), and pass float64 parameters and data.'
    ),
    Status.NO_EFFECT: (
        "Some parameters no longer affect the loss, so this is a plateau and not a minimum. Add a "
        "penalty or bounds, or start elsewhere."
    ),
    Status.SAMPLE_LIMIT: (
        "The accuracy that the method demands needs a sample of more than 2^28 examples, which is "
        "the limit for one step. Loosen tol, or the method's constants."
    ),
    Status.ERROR: "An exception ended the run. These are the last parameters before it.",
    Status.DISCONTINUOUS: (
        "The draws' values disagree with their gradients, so the point may be far from the "
        "minimum. The likely cause is a jump, such as a comparison, round or argmax of something "
        "that depends on the parameters. Smooth it, for instance with a sigmoid, or put its exact "
        "mean in its place. Otherwise look for a stop_gradient or a wrong derivative rule."
    ),
}

OUTCOMES = ("reliable", "unreliable", "rejected", "skipped")


class History(NamedTuple):
    """NumPy arrays with one entry for each trial.

    Attributes:
        value: The estimate of the loss after the trial.
        grad_norm: ‖g‖ before it.
        alpha: α after it.
        delta: δ after it.
        gradient_size: Examples in the gradient's sample.
        function_size: Examples in the sample that tested the trial.
        outcome: "reliable", "unreliable", "rejected" or "skipped".
        passes: Evaluations so far, divided by N. NaN for a stream.
        samples: Evaluations so far.
    """

    value: np.ndarray
    grad_norm: np.ndarray
    alpha: np.ndarray
    delta: np.ndarray
    gradient_size: np.ndarray
    function_size: np.ndarray
    outcome: np.ndarray
    passes: np.ndarray
    samples: np.ndarray


@dataclasses.dataclass(frozen=True, repr=False)
class Result:
    """The end of a run.

    Attributes:
        params: The last accepted point.
        value: The mean loss there, on the latest sample: exact once that is the whole data set.
        status: Why the run ended. `advice` says what to do next.
        passes: All evaluations of one example, divided by N. NaN for a stream.
        samples: All evaluations of one example.
        history: One entry for each trial.
        seconds: The time at each trial, without compilation. It is read between compiled blocks
            of trials, and shared out by evaluations within one.
        notes: What the run found out about particular parameters, by name.
        value_error: The standard error of `value` on a stream, and 0 otherwise. NaN if the method
            keeps none.
    """

    params: PyTree
    value: float
    status: Status
    passes: float
    samples: int
    history: History
    seconds: np.ndarray
    notes: tuple[str, ...] = ()
    value_error: float = 0.0

    @property
    def advice(self) -> str:
        """What the status means and what to do next, with the parameters that it concerns."""
        advice = self.status.advice
        if np.isnan(self.passes):
            advice = advice.replace(_EITHER_BUDGET, "max_samples")
        return " ".join([advice, *self.notes])

    @property
    def success(self) -> bool:
        """Whether the tolerance was met."""
        return self.status is Status.CONVERGED

    def __repr__(self) -> str:
        return "\n".join(f"{name:<7}{text}" for name, text in self._summary().items())

    def _repr_html_(self) -> str:
        rows = (
            f'<tr><th>{name}</th><td style="text-align:left">{html.escape(text)}</td></tr>'
            for name, text in self._summary().items()
        )
        return f"<table>{''.join(rows)}</table>"

    def _summary(self) -> dict[str, str]:
        counts = {name: np.sum(self.history.outcome == name) for name in OUTCOMES}
        outcomes = ", ".join(f"{count} {name}" for name, count in counts.items() if count)
        passes = "" if np.isnan(self.passes) else f"{self.passes:,.1f} passes, "
        return {
            "status": f"{self.status}. {self.advice}",
            "value": _with_error(self.value, self.value_error),
            "trials": outcomes or "none",
            "cost": f"{passes}{self.samples:,} evaluations",
        }


def _with_error(value: float, error: float) -> str:
    """Down to the first digit of the error."""
    if not (0 < error < np.inf and np.isfinite(value)):
        return f"{value:.8g}"
    place = int(np.floor(np.log10(error := float(f"{error:.0e}"))))
    rounded = round(value, -place) + 0.0
    if place < -8 or place > 8:
        digits = int(np.log10(max(abs(rounded), error)) // 1) - place
        return f"{rounded:.{digits}e} ± {error:.0e}"
    return f"{rounded:.{max(-place, 0)}f} ± {error:.{max(-place, 0)}f}"
