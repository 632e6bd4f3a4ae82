"""Under `vmap` every fit waits for the slowest, and all of them share the cache. So on a CPU, many
fits are made a batch at a time.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import lax

_BATCH_ENTRIES = 2**19  # that the fits of one batch make in a step, so that they stay in the cache
_LEAST = 8  # fits in a batch, to fill the vector units


def in_batches(solve: Callable[..., Any], work: int) -> Callable[..., Any]:
    """`solve`, which must close over no traced value. A step of it makes `work` numbers."""
    if jax.default_backend() != "cpu" or jax.sharding.get_abstract_mesh().manual_axes:
        return solve
    batched = jax.custom_batching.custom_vmap(solve)

    @batched.def_vmap
    def rule(fits: int, mapped: list[Any], *arguments: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda is_mapped: 0 if is_mapped else None, tuple(mapped))
        together = jax.vmap(solve, axes)
        count = -(-fits // max(_LEAST, _BATCH_ENTRIES // work))

        def batch(chosen: jax.Array) -> Any:
            some = jax.tree.map(lambda x, m: x[chosen] if m else x, arguments, tuple(mapped))
            return together(*some)

        if count <= 1:
            found = together(*arguments)
        else:
            # The last fit is repeated, so that all batches have one shape.
            indices = np.minimum(np.arange(fits + -fits % count, dtype=np.int32), fits - 1)
            found = lax.map(batch, indices.reshape(count, -1))
            found = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:fits], found)
        return found, jax.tree.map(lambda _: True, found)

    return batched
