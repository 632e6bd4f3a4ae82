"""Optimizer states that an earlier release saved, in today's layout."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sls_jax._core.types import PyTree
from sls_jax._training import progress
from sls_jax._training.averaging import Path, by_path
from sls_jax._training.soap import SoapState


class RateState(NamedTuple):
    """What pickles of release 0.1 hold in place of a `PaceState`. `upgraded` converts it."""

    rates: jax.Array
    sizes: jax.Array
    walked: jax.Array
    mean_loss: jax.Array
    recent_loss: jax.Array
    num_losses: jax.Array


def upgraded(saved: PyTree, fresh: PyTree) -> PyTree:
    """A state from an earlier release, ready to go on with. One of this release stays as it is.

    Args:
        saved: The state, from a pickle, or as orbax or flax restore it with no target.
        fresh: `opt.init(params)`, for the optimizer that wrote it. Both may be larger trees that
            hold the state, such as a `TrainState`.

    Examples:
        >>> import pickle, jax.numpy as jnp, sls_jax as sls
        >>> opt, params = sls.adam_linesearch(1000), jnp.ones(2)
        >>> checkpoint = pickle.dumps(opt.init(params))
        >>> opt_state = sls.upgraded(pickle.loads(checkpoint), opt.init(params))
    """
    old, new = by_path(saved), by_path(fresh)
    for root in [path[:-2] for path in old if path[-2:] == ("pace", "sizes")]:
        if (*root, "pace", "walked") in old:
            _from_release_0_1(old, new, root)
        _fill(old, new, (*root, "pace"))  # such as what the floor and the ceiling need
    for path, leaf in new.items():
        if path[-2:] in (("hyperparams", "b1"), ("hyperparams", "b2")):  # of `inject_hyperparams`
            old.setdefault(path, leaf)
    for path in sorted(old.keys() | new.keys()):
        if _is_rotation(path, old, new):
            continue
        shapes = [np.shape(tree[path]) if path in tree else "nothing" for tree in (old, new)]
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"At {'/'.join(path)} the saved state has {shapes[0]}, and the fresh one has "
                f"{shapes[1]}. Pass opt.init(params) of the optimizer and model that were saved."
            )
    leaves = (_placed_like(leaf, old[path]) for path, leaf in new.items())
    return jax.tree.unflatten(jax.tree.structure(fresh), leaves)


def _placed_like(fresh: Any, saved: Any) -> Any:
    if not isinstance(fresh, jax.Array):
        return saved
    return jax.device_put(saved, fresh.sharding if fresh.committed else None)


def _is_rotation(path: Path, old: dict[Path, Any], new: dict[Path, Any]) -> bool:
    """SOAP works with blocks of any size, so a run goes on with those that it began with."""
    return path in old and path in new and not set(path).isdisjoint(SoapState._fields[2:])


def _from_release_0_1(old: dict[Path, Any], new: dict[Path, Any], root: Path) -> None:
    """The measurement begins from the gain that the sizes gave there."""
    former = RateState(*(old.pop((*root, "pace", field)) for field in RateState._fields))
    if np.size(former.rates):
        alpha, noise = (old[*root, "linesearch", name] for name in ("alpha", "delta_squared"))
        horizon = new.get((*root, "average", "planned_steps"), 1000 + 5.0 * old[*root, "num_steps"])
        walk = abs(former.sizes) / jnp.expand_dims(horizon**0.5 * alpha, -1)
        gains = jnp.clip(10 * (0.4 * walk) ** 0.8, 1.5, 100)
        gains = jnp.where(former.sizes < 0, jnp.maximum(0.04 * walk, 6), gains)  # if trained
        resumed = progress.resumed(jnp.median(gains, axis=-1).astype(alpha.dtype), alpha, noise)
        old |= {(*root, "progress", name): leaf for name, leaf in resumed._asdict().items()}
        old[*root, "pace", "rates"], old[*root, "pace", "sizes"] = former.rates, abs(former.sizes)
    for field in "average", "progress":
        _fill(old, new, (*root, field))


def _fill(old: dict[Path, Any], new: dict[Path, Any], branch: Path) -> None:
    """What `old` lacks under `branch` starts afresh."""
    for path, leaf in new.items():
        if path[: len(branch)] == branch:
            old.setdefault(path, leaf)
