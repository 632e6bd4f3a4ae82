"""A state as a flat dict of numbers, for any logger."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sls_jax._core import trees
from sls_jax._core.transition import LinesearchState
from sls_jax._core.types import PyTree
from sls_jax._solve.state import SolverState
from sls_jax._training.accumulating import AccumulatingLinesearchState
from sls_jax._training.adam import AdamLinesearchState

_FIELDS = ("accepted", "reliable", "skipped", "steps_without_move", "num_trials", "num_skipped")
_OPTIMIZERS: Any = AdamLinesearchState, AccumulatingLinesearchState, LinesearchState


def metrics(state: PyTree, prefix: str = "", *, each_rate: bool = False) -> dict[str, Any]:
    """The scalars of a state by name: Python floats, or arrays inside `jit`.

    Every state gives `alpha`, `delta`, `accepted`, `reliable`, `skipped`, `steps_without_move`,
    `num_trials` and `num_skipped`. `adam_linesearch` and `soap_linesearch` add `rate`, the median
    rate of the arrays that move, and `accumulating_linesearch` adds `batches_wanted`. A solver's
    state adds `value`, `grad_norm`, `gradient_size`, `function_size`,
    `samples` and, unless it reads a stream, `passes`.

    Args:
        state: An optimizer's state, or a solver's, such as `minimize` gives to its callback. With
            several line searches, keys start with a number: `1/alpha`. With axes from `vmap` or
            `pmap`, they end in an index: `alpha/1`.
        prefix: Put before every key.
        each_rate: Add each array's rate under its path, such as `rate/encoder/kernel`.

    Examples:
        >>> import jax.numpy as jnp, sls_jax as sls
        >>> state = sls.stochastic_linesearch().init(jnp.zeros(2))
        >>> sls.metrics(state, "search/")["search/alpha"]
        1.0
    """
    searches, flat = by_search(state, each_rate), {}
    for number, arrays in enumerate(searches):
        start = f"{prefix}{number}/" if len(searches) > 1 else prefix
        for name, array in arrays.items():
            for index in np.ndindex(jnp.shape(array)):
                entry, key = array[index], "/".join([start + name, *map(str, index)])
                flat[key] = jnp.asarray(entry, float) if trees.is_traced(entry) else float(entry)
    return flat


def by_search(state: PyTree, each_rate: bool = False) -> list[dict[str, Any]]:
    """What there is to log of each line search, with any leading axes that the state has."""
    is_solver = isinstance(state, SolverState)
    searches = [state.linesearch] if is_solver else trees.find(state, LinesearchState)
    if not searches:
        raise ValueError(
            f"There is no line search in this {type(state).__name__}. Pass the state of an "
            "optimizer that contains one, or of a solver."
        )
    if is_solver:
        return [_of_search(state.linesearch) | _of_solver(state)]
    return [_of_optimizer(found, each_rate) for found in trees.find(state, _OPTIMIZERS)]


def _arrays(tree: PyTree) -> list[Any]:
    """Without flax nnx's boxes, and on the host unless they are traced."""
    leaves = jax.device_get(jax.tree.leaves(tree))
    return [leaf if trees.is_traced(leaf) else np.asarray(leaf) for leaf in leaves]


def _of_search(search: LinesearchState) -> dict[str, Any]:
    search = LinesearchState(*_arrays(search))
    return {name: getattr(search, name) for name in ("alpha", "delta", *_FIELDS)}


def _of_optimizer(state: Any, each_rate: bool) -> dict[str, Any]:
    if isinstance(state, LinesearchState):
        return _of_search(state)
    found = _of_search(state.linesearch)
    if isinstance(state, AccumulatingLinesearchState):
        return found | {"batches_wanted": _arrays(state.batches_wanted)[0]}
    (rates,) = _arrays(state.pace.rates)
    xp = jnp if trees.is_traced(rates) else np
    counted = (rates > 0) | ~xp.any(rates > 0, axis=-1, keepdims=True)
    found["rate"] = xp.nanmedian(xp.where(counted, rates, np.nan), axis=-1)
    if each_rate:
        for index, (path, _) in enumerate(jax.tree.leaves_with_path(state.momentum[0].trace)):
            keys = (key for key in path if key != jax.tree_util.GetAttrKey("value"))
            name = jax.tree_util.keystr(("rate", *keys), simple=True, separator="/")
            found[name] = rates[..., index]
    return found


def _of_solver(state: SolverState) -> dict[str, Any]:
    # Not the whole state, which holds many copies of the parameters.
    now = state._progress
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
