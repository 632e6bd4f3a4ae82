"""An independent run from the start, which must not end below the point that has passed.

Counterexample: a normal with a low-rank covariance. A scale shrinks while its row of the factor
grows, until the slope back is lost in noise. Nothing measured there can tell the plateau from a
minimum. But chance led there, so a second run seldom ends in the same place.
"""

from typing import Any, NamedTuple

import jax
import numpy as np

from sls_jax._core import transition
from sls_jax._core.backend import namespace, norm, while_loop
from sls_jax._core.result import Status
from sls_jax._fit.moves import Iterate
from sls_jax._fit.stream import trial
from sls_jax._fit.stream.memory import Setting, changed, start
from sls_jax._fit.stream.rare_events import FEWEST_DRAWS
from sls_jax._fit.stream.windows import bucket_sums
from sls_jax._objective.mean_loss import Sample

_RIVALS = 3  # at most. One that ends clearly higher has shown nothing, so another follows


class Contest(NamedTuple):
    rival: Iterate  # the latest
    lower: jax.Array  # whether it ended clearly below the point
    rivals_left: jax.Array
    cost: jax.Array  # in chunks

    @property
    def upholds(self) -> jax.Array:
        return ~self.lower & (self.rivals_left == 0)


class _Lead(NamedTuple):
    """How far the rival's loss lies below the point's."""

    mean: jax.Array
    error: jax.Array
    chunks: jax.Array


def contested(
    setting: Setting, now: Iterate, allowed: jax.Array, budget: jax.Array, wanted: jax.Array
) -> Contest:
    """If that is `wanted`, in at most `budget` chunks."""
    xp, memory = namespace(now.x), now.memory
    allowed = allowed + transition.round_off(now.value)

    def going(contest: Contest) -> jax.Array:
        return (contest.rivals_left > 0) & (contest.cost + 2 <= budget)

    def again(contest: Contest) -> Contest:
        rival = start(setting.objective, memory.origin, setting.options)
        rival = changed(rival, drawn=contest.rival.memory.drawn)
        rival, cost = _run(setting, rival, xp.minimum(2 * memory.drawn, budget - contest.cost))
        cost += contest.cost

        draws = xp.maximum(memory.pool.draws, rival.memory.pool.draws)
        most = xp.minimum(setting.chunks_for(2 * draws), (budget - cost) // 2)
        lead = _lead(setting, rival, now.x, allowed, most)
        cost += 2 * lead.chunks
        # A draw that is not finite at the point is a loss for it, and one to be read again.
        drawn, lost = rival.memory.drawn + lead.chunks, lead.mean == np.inf
        doubted = xp.where(lost, drawn, xp.maximum(memory.doubted, rival.memory.doubted))
        lower = lost | (lead.mean > xp.maximum(lead.error, allowed / 2))
        higher = ~lost & ~(lead.mean + 2 * lead.error >= -allowed)
        return Contest(
            rival=changed(rival, drawn=drawn, doubted=doubted),
            lower=lower,
            # A round that used up the budget was cut short, and does not count.
            rivals_left=xp.where(cost + 2 <= budget, higher * (contest.rivals_left - 1), _RIVALS),
            cost=cost,
        )

    rivals = xp.int32(_RIVALS) * wanted
    return while_loop(going, again, Contest(now, xp.bool_(False), rivals, xp.int32(0)))


def _run(setting: Setting, rival: Iterate, budget: jax.Array) -> tuple[Iterate, jax.Array]:
    """Trials, until the rival's own test would be due. Also returns their cost."""
    xp = namespace(rival.x)

    def going(carry: Any) -> jax.Array:
        rival, status, cost = carry
        return ~rival.memory.ready & (status == Status.RUNNING.code) & (cost + 2 <= budget)

    def tried(carry: Any) -> Any:
        rival, _, cost = carry
        window = xp.minimum(rival.memory.window, (budget - cost) // 2)
        rival, move = trial.tried(setting, rival, window, budget - cost)
        return rival, move.status, cost + move.cost // setting.objective.examples(1)

    rival, _, cost = while_loop(going, tried, (rival, xp.int32(Status.RUNNING.code), xp.int32(0)))
    return rival, cost


def _lead(
    setting: Setting, rival: Iterate, x: jax.Array, allowed: jax.Array, most: jax.Array
) -> _Lead:
    """On common draws, which are doubled until the lead is clear, or clearly within tolerance."""
    xp, first, constraints = namespace(x), rival.memory.drawn, setting.objective.constraints
    by_l1 = 0 if constraints is None else constraints.penalty(x) - constraints.penalty(rival.x)
    fewest = setting.chunks_for(xp.asarray(FEWEST_DRAWS, x.dtype))

    def going(lead: _Lead) -> jax.Array:
        unclear = (lead.mean <= 2 * lead.error) & (lead.mean + 2 * lead.error >= allowed)
        return unclear & (lead.chunks < most)

    def widened(lead: _Lead) -> _Lead:
        chunks = xp.minimum(xp.maximum(2 * lead.chunks, fewest), most)
        sample = Sample(first + lead.chunks, first + chunks)
        sizes, values, _ = bucket_sums(setting, sample, x, rival.x)
        differences = xp.where(xp.isfinite(values[0]), values[0] - values[1], np.inf)
        mean = differences.sum() / sizes.sum()
        error = norm(differences - sizes * mean) / sizes.sum()
        older = lead.chunks.astype(x.dtype) / chunks.astype(x.dtype)
        return _Lead(
            mean=older * lead.mean + (1 - older) * (mean + by_l1),
            error=xp.hypot(older * lead.error, (1 - older) * error),
            chunks=chunks,
        )

    return while_loop(going, widened, _Lead(0 * allowed, allowed, xp.int32(0)))
