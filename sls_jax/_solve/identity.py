"""What must be the same for a stored run to be resumed."""

import dataclasses
import hashlib
import math
import numbers
from typing import Any

import jax
import numpy as np

from sls_jax._core.types import PyTree
from sls_jax._objective import placement
from sls_jax._objective.sources import Stream
from sls_jax._solve.plan import Inputs, Plan

_BLOCK_ENTRIES = 2**22  # digested at a time, so that a memory map is never read whole


def identify(plan: Plan, inputs: Inputs, data: Any) -> dict[str, str]:
    layout, finite = plan.layout, not callable(data)
    return {
        "method": described(plan.method),
        "parameter shapes": _shapes(layout.like),
        "key": str(inputs.source.seed),
        "data shapes": _shapes(data) if finite else "a stream",
        "digest of data": digest(data if finite else ()),
        "digest of args": digest(inputs.args[:-1]),
        "digest of bounds and l1": digest(inputs.constraints),
    }


def digest_of_loss(plan: Plan, inputs: Inputs) -> str:
    """With its stream. Another jax may give another digest, so a difference refuses nothing."""
    source = inputs.source
    stream = (
        f" {source.sample.digest} {digest(source.values)}" if isinstance(source, Stream) else ""
    )
    programs = " ".join(term.digest for term in (plan.terms.loss, plan.terms.penalty) if term)
    return f"{programs} {digest(inputs.args[-1])}{stream}"


def described(method: Any) -> str:
    """Its name, and the options that differ from the defaults. New options then change nothing."""
    options = [
        f"{field.name}={_plain(getattr(method, field.name))!r}"
        for field in dataclasses.fields(method)
        if getattr(method, field.name) != field.default
    ]
    return f"{type(method).__name__}({', '.join(sorted(options))})"


def digest(tree: PyTree) -> str:
    found = hashlib.sha256()
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
            leaf = jax.random.key_data(leaf)
        leaf = np.atleast_1d(placement.to_host(leaf))
        dtype = jax.dtypes.canonicalize_dtype(leaf.dtype.newbyteorder("="))
        rows = 1 + _BLOCK_ENTRIES // max(1, math.prod(leaf.shape[1:]))
        for start in range(0, len(leaf), rows):
            found.update(leaf[start : start + rows].astype(dtype).tobytes())
    return found.hexdigest()[:12]


def _plain(option: Any) -> Any:
    """2, 2.0 and NumPy's 2.0 are the same option."""
    return (
        float(option)
        if isinstance(option, numbers.Real) and not isinstance(option, bool)
        else option
    )


def _shapes(tree: PyTree) -> str:
    return " ".join(
        f"{jax.tree_util.keystr(path, simple=True, separator='/')}:"
        f"{jax.dtypes.canonicalize_dtype(leaf.dtype, True)}{list(leaf.shape)}"
        for path, leaf in jax.tree.leaves_with_path(tree)
    )
