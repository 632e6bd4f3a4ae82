"""What an optimizer state says about a run that has stopped making progress."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from sls_jax._core import trees
from sls_jax._core.transition import LinesearchState
from sls_jax._core.types import PyTree
from sls_jax._training.accumulating import AccumulatingLinesearchState
from sls_jax._training.adam import AdamLinesearchState

_MANY_SKIPS = 20  # in a row; momentum points uphill for about ten steps at most
_MANY_REJECTIONS = 50  # 40 halvings are enough for a loss that is 1e12 times too large
_TINY_ALPHA, _TINY_STEP = 1e-6, 1e-5  # such steps barely change float32 parameters of size one
_READY_MADE: Any = AdamLinesearchState, AccumulatingLinesearchState
_SEARCHES: Any = *_READY_MADE, LinesearchState

DISAGREEMENT = (
    "The usual causes are a fresh dropout key in value_fn, BatchNorm in evaluation mode there, "
    "another batch, or a penalty that only one of them includes. Compute value, grad and value_fn "
    "from one function with one key and one state, as sls.make_step does."
)
DECAY = (
    "With optax.add_decayed_weights or adamw, the direction descends a penalty that the loss "
    "lacks: add the penalty to the loss instead, or use the weight_decay option if there is one."
)
MULTI_STEPS = (
    "optax.MultiSteps gives the line search the mean gradient of all micro-batches, but the "
    "value, grad and value_fn of the last one only, so α is fitted to a single micro-batch. Drop "
    "MultiSteps and pass the whole batch to sls.make_step(loss, opt, micro_batches=k)."
)
_LBFGS = (
    "optax.lbfgs gives a zero direction once a step is rejected and the batch changes. Use "
    "sls.stochastic_linesearch(optax.lbfgs(linesearch=None)), or pass gradient_fallback=True."
)
SURROGATE = (
    "A straight-through or other surrogate gradient is not the derivative of the loss, so no trial "
    "can confirm it. sls.adam_linesearch and sls.soap_linesearch train such models."
)
_DEATH = (
    "If the loss is still high, the network has died: a step was so long that its units or its "
    "softmax no longer respond. Start again, or from an earlier checkpoint, with a lower rate:"
)
_LOWER_RATE = "divide rate_scale, which is 1 by default, by ten."
_ON_THE_FLOOR = (
    " The trials fail, so the rate comes from the path of the parameters. That is as it should be "
    "with a straight-through or other surrogate gradient. Without one, run sls.check_step."
)
_REPLICAS = (
    "The devices hold different step sizes. If they are replicas of one model, they have drifted "
    "apart, because each tested its own shard: pass axis_name to sls.make_step or to the optimizer."
)


class Diagnosis(NamedTuple):
    """Print it, or test `problems`.

    Attributes:
        summary: Where each line search stands.
        problems: Each symptom, with its causes and their remedies. Empty for a healthy run.
    """

    summary: str
    problems: tuple[str, ...]

    def __repr__(self) -> str:
        return "\n".join([self.summary, *(f"- {problem}" for problem in self.problems)])


def diagnose(opt_state: PyTree) -> Diagnosis:
    """Explain, from its state alone, why an optimizer has stalled. Call it outside `jit`.

    It takes any state that contains line searches, also from `vmap` or `pmap`.

    Examples:
        >>> import jax.numpy as jnp, sls_jax as sls
        >>> sls.diagnose(sls.stochastic_linesearch().init(jnp.zeros(2)))
        α = 1 after 0 trials and 0 skips.
    """
    searches = trees.find(opt_state, _SEARCHES)
    if not searches:
        raise ValueError(
            "There is no line search in this state. Pass the optimizer's state; if it comes from "
            "a checkpoint, restore it with opt.init(params) as the target."
        )
    if isinstance(jax.tree.leaves(searches)[0], jax.core.Tracer):
        raise TypeError("diagnose reads the state on the host. Call it outside jit.")
    has_lbfgs = bool(trees.find(opt_state, optax.ScaleByLBFGSState))
    summaries, problems = [], [MULTI_STEPS] if under_multi_steps(opt_state) else []
    for state in searches:
        is_adam = isinstance(state, AdamLinesearchState)
        search = LinesearchState(*jax.tree.leaves(getattr(state, "linesearch", state)))  # unboxed
        if is_adam and state.progress is not None:
            problems.extend(_of_network(state))
        if _devices_disagree(search.alpha):
            problems.append(_REPLICAS)
        runs = [LinesearchState(*fields) for fields in zip(*map(np.ravel, search), strict=True)]
        symptoms = [list(_symptoms(run, state, has_lbfgs)) for run in runs]
        ailing = [index for index, found in enumerate(symptoms) if found]
        shown = ailing[0] if ailing else 0
        label = f"Run {shown} of {len(runs)} ({len(ailing)} stalled): " if len(runs) > 1 else ""
        summaries.append(label + _summary(runs[shown], is_adam))
        problems.extend(symptoms[shown])
    return Diagnosis("\n".join(summaries), tuple(problems))


def _of_network(state: AdamLinesearchState) -> Iterator[str]:
    fields = state.pace.idle_steps, state.num_steps, state.average.planned_steps
    idle, steps, *planned = jax.device_get(jax.tree.leaves(fields))
    if dead := np.max(np.sum(idle >= _MANY_SKIPS, axis=-1)):
        yield (
            f"{dead} of the {idle.shape[-1]} arrays get next to no gradient, for up to "
            f"{idle.max():.0f} steps. That is harmless if the loss has stopped using them, or is "
            f"at its minimum. {_DEATH} {_LOWER_RATE}"
        )
    if planned and (late := np.max(steps - planned[0])) > 0:
        yield (
            f"The run is {late:.0f} steps past total_steps, where the rate has decayed to almost "
            "nothing. total_steps counts calls of update, not epochs. Raise it or leave it out."
        )


def how_to_negate(opt_state: PyTree) -> str:
    """The remedy for a direction that ascends."""
    if trees.find(opt_state, _READY_MADE):
        return (
            "This optimizer takes the plain gradient: remove what negates it earlier in the chain."
        )
    return "The line search takes a negated direction: put optax.sgd(1.0) before it, once."


def under_multi_steps(opt_state: PyTree) -> bool:
    wrappers = trees.find(opt_state, optax.MultiStepsState)
    return any(trees.find(wrapper.inner_opt_state, LinesearchState) for wrapper in wrappers)


def _devices_disagree(alpha: jax.Array) -> bool:
    copies = [np.asarray(shard.data) for shard in getattr(alpha, "addressable_shards", [])]
    return len({copy.item() for copy in copies if copy.size == 1}) > 1


def _summary(run: LinesearchState, is_adam: bool) -> str:
    summary = f"α = {run.alpha:.3g} after {run.num_trials} trials and {run.num_skipped} skips."
    if is_adam and _collapse(run):
        summary += _ON_THE_FLOOR
    if not is_adam and run.steps_without_move and not run.skipped:
        summary += (
            " The latest trial was rejected. That is routine, and its zero update is not "
            "convergence: stop on a small step only when linesearch_state(opt_state).accepted."
        )
    return summary


def _symptoms(run: LinesearchState, state: PyTree, has_lbfgs: bool) -> Iterator[str]:
    still, trials, skips = int(run.steps_without_move), int(run.num_trials), int(run.num_skipped)
    is_adam = isinstance(state, AdamLinesearchState)
    lower_rate = _LOWER_RATE if is_adam else "set max_alpha to a tenth of that step's α."
    why_skipped = (
        "If the loss or the gradient is not finite, look for NaN in the data. A gradient of zero "
        f"marks a minimum only if the loss is low. {_DEATH} {lower_rate} Otherwise the direction "
        f"is zero or ascends. {how_to_negate(state)} {DECAY} sls.check_step tells these apart."
    )
    why_skipped = f"{_LBFGS} {why_skipped}" if has_lbfgs else why_skipped
    if run.skipped and min(still, skips) >= _MANY_SKIPS:
        yield f"Nothing has moved for {still} steps, and the latest was skipped. {why_skipped}"
    elif skips > max(trials, 5 * _MANY_SKIPS):
        yield f"{skips} of {skips + trials} steps were skipped. {why_skipped}"

    if not is_adam and (symptom := _collapse(run)):
        at_a_kink = "use sls.adam_linesearch" if isinstance(state, _READY_MADE) else "try theta=0.1"
        yield (
            f"{symptom}. Unless a very steep loss has converged, the trials contradict grad or "
            f"value, and sls.check_step shows which. {SURROGATE} Or value_fn disagrees with value. "
            f"{DISAGREEMENT} If check_step passes, the run is jammed at a kink: {at_a_kink}."
        )


def _collapse(run: LinesearchState) -> str | None:
    # αδ² is about the squared length of a step, whatever the scale of the loss.
    if run.alpha < _TINY_ALPHA and float(run.alpha) ** 0.5 * float(run.delta) < _TINY_STEP:
        return "α has collapsed"
    return f"{-run.streak} trials in a row have failed" if run.streak <= -_MANY_REJECTIONS else None
