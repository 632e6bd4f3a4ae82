"""A state as a flat dict of numbers, for any logger."""

from typing import Any

import jax
import numpy as np

from sls_jax._core import trees
from sls_jax._core.transition import LinesearchState
from sls_jax._core.types import PyTree
from sls_jax._solve.state import SolverState, opened
from sls_jax._training.accumulating import AccumulatingLinesearchState
from sls_jax._training.adam import AdamLinesearchState

_FIELDS = ("accepted", "reliable", "skipped", "steps_without_move", "num_trials", "num_skipped")
_OPTIMIZERS: Any = AdamLinesearchState, AccumulatingLinesearchState, LinesearchState


def metrics(state: PyTree, prefix: str = "") -> dict[str, float]:
    """The scalars of a state, as Python floats by name. Call it outside `jit`.

    Every state gives `alpha`, `delta`, `accepted`, `reliable`, `skipped`, `steps_without_move`,
    `num_trials` and `num_skipped`. `adam_linesearch` and `soap_linesearch` add `rate`, the median
    learning rate of the arrays, and `accumulating_linesearch` adds `batches_wanted`. A solver's
    state adds `value`, `grad_norm`, `gradient_size`, `function_size`,
    `samples` and, unless it reads a stream, `passes`.

    Args:
        state: An optimizer's state, or a solver's, such as `minimize` gives to its callback. With
            several line searches, keys start with a number: `1/alpha`. With axes from `vmap` or
            `pmap`, they end in an index: `alpha/1`.
        prefix: Put before every key.

    Examples:
        >>> import jax.numpy as jnp, sls_jax as sls
        >>> state = sls.stochastic_linesearch().init(jnp.zeros(2))
        >>> sls.metrics(state, "search/")["search/alpha"]
        1.0
    """
    searches, flat = by_search(state), {}
    for number, arrays in enumerate(searches):
        start = f"{prefix}{number}/" if len(searches) > 1 else prefix
        for name, array in arrays.items():
            for index, entry in np.ndenumerate(array):
                flat["/".join([start + name, *map(str, index)])] = float(entry)
    return flat


def by_search(state: PyTree) -> list[dict[str, np.ndarray]]:
    """What there is to log of each line search, with any leading axes that the state has."""
    is_solver = isinstance(state, SolverState)
    searches = [state.linesearch] if is_solver else trees.find(state, LinesearchState)
    if not searches:
        raise ValueError(
            f"There is no line search in this {type(state).__name__}. Pass the state of an "
            "optimizer that contains one, or of a solver."
        )
    if isinstance(jax.tree.leaves(searches)[0], jax.core.Tracer):
        raise TypeError(
            "A state is read on the host. Return sls.linesearch_state(opt_state) from the compiled "
            "function, and pass that."
        )
    if is_solver:
        return [_of_search(state.linesearch) | _of_solver(state)]
    return [_of_optimizer(found) for found in trees.find(state, _OPTIMIZERS)]


def _of_search(search: LinesearchState) -> dict[str, Any]:
    search = LinesearchState(*jax.device_get(jax.tree.leaves(search)))  # without flax nnx's boxes
    return {name: np.asarray(getattr(search, name)) for name in ("alpha", "delta", *_FIELDS)}


def _of_optimizer(state: Any) -> dict[str, Any]:
    if isinstance(state, AdamLinesearchState):
        rates = np.asarray(jax.tree.leaves(state.pace.rates)[0])
        return _of_search(state.linesearch) | {"rate": np.median(rates, axis=-1)}
    if isinstance(state, AccumulatingLinesearchState):
        wanted = np.asarray(jax.tree.leaves(state.batches_wanted)[0])
        return _of_search(state.linesearch) | {"batches_wanted": wanted}
    return _of_search(state)


def _of_solver(state: SolverState) -> dict[str, Any]:
    # Not the whole state, which holds many copies of the parameters.
    now = opened(state)
    value, norm, sizes, spent = jax.device_get((state.value, now.grad_norm, now.sizes, now.spent))
    samples = spent[..., 0] * float(now.unit) + spent[..., 1]
    found = {
        "value": value,
        "grad_norm": norm,
        "gradient_size": sizes[..., 0],
        "function_size": sizes[..., 1],
        "samples": samples,
    }
    return found if now.size is None else found | {"passes": samples / now.size}
