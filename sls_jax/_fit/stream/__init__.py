"""The default fit on a stream: trials on new draws, and one test that allows for their noise.

| File        | Job                                                              |
| memory      | The options, what a run keeps, and the meaning of `tol`          |
| windows     | The loss on a range of draws, at one point or two                |
| trial       | One trial, decided by the α/δ rule, and the next direction       |
| pooling     | How the gradient of all draws so far takes in new ones           |
| window_size | How many draws the next trial takes                              |
| retreat     | What follows when a draw is not finite                           |
| secants     | Newton's equations, with differences of gradients as the Hessian |
| verdict     | The test that ends a run                                         |

The parts of the test are `local_model`, `rare_events`, `noise_gap`, `newton_gap`, `jumps` and
`rival`.

A finite set can be read as a stream, each chunk once. It is never put to the test.
"""

import jax
import numpy as np

from sls_jax._core.backend import cond, namespace
from sls_jax._fit.moves import Findings, Iterate, Move
from sls_jax._fit.stream import trial, verdict, windows
from sls_jax._fit.stream.memory import Memory, Options, Setting, start
from sls_jax._objective.mean_loss import Objective, Sample

__all__ = [
    "Memory",
    "Options",
    "compile_sweep",
    "exhausted",
    "findings",
    "move",
    "start",
    "value_error",
]


def move(
    objective: Objective, now: Iterate, budget: jax.Array, tol: jax.Array, options: Options
) -> tuple[Iterate, Move]:
    """One trial or one round of the test, in at most `budget` evaluations."""
    xp, setting = namespace(now.x), Setting(objective, options, tol)
    budget = budget // objective.examples(1)
    window = xp.minimum(now.memory.window, budget // 2)

    def trying() -> tuple[Iterate, Move]:
        over = now, Move.over_budget(now)
        return cond(window > 0, lambda: trial.tried(setting, now, window, budget), lambda: over)

    if objective.finite:
        window = xp.minimum(window, _unread(objective, now.memory))
        return trying()
    due = verdict.is_due(setting, now, budget)
    return cond(due, lambda: verdict.tested(setting, now, budget), trying)


def compile_sweep(objective: Objective, x: jax.Array, options: Options) -> None:
    """On the host, call the one compiled program on no draws."""
    windows.bucket_sums(Setting(objective, options, x[0]), Sample(0, 0), x)


def exhausted(objective: Objective, memory: Memory) -> jax.Array:
    """Whether a finite set can be read as a stream no longer: it ran out, or was not finite."""
    return (_unread(objective, memory) <= 0) | (memory.setbacks > 0)


def findings(memory: Memory) -> Findings:
    return memory.findings


def value_error(memory: Memory) -> jax.Array:
    """The standard error of the iterate's value. NaN before the first draw."""
    with np.errstate(invalid="ignore"):
        return memory.pool.value_error


def _unread(objective: Objective, memory: Memory) -> jax.Array:
    """The last chunk is left out, since it may be almost empty."""
    return objective.max_chunks - 1 - memory.drawn
