"""Several methods on one problem, with one budget."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from sls_jax._core import transition
from sls_jax._core.result import Result, Status
from sls_jax._core.types import PyTree
from sls_jax._fit.moves import Iterate, Move
from sls_jax._objective.flatten import Layout
from sls_jax._objective.loss_checks import Loss
from sls_jax._objective.mean_loss import Objective, Sample
from sls_jax._objective.user_data import prepared
from sls_jax._solve.minimize import minimize
from sls_jax.methods._base import Method
from sls_jax.methods._names import METHODS, name_of, resolve
from sls_jax.methods._rivals import shared

_DEFAULT_PASSES = 50
_DEFAULT_SAMPLES = 10**6
_SCORED_SAMPLES = 2**16  # of a stream

Methods = Iterable[str | Method] | Mapping[str, str | Method]


def compare(
    loss: Loss,
    params: PyTree,
    data: Any = None,
    args: tuple[Any, ...] = (),
    methods: Methods | None = None,
    *,
    max_passes: float | None = None,
    max_samples: float | None = None,
    tol: float | None = None,
    key: jax.Array | int | None = None,
    progress: bool | None = None,
    penalty: Loss | None = None,
    weights: Any = None,
) -> dict[str, Result]:
    """Run `minimize` with each method, from the same start and with the same budget.

    Methods end on batches of their own, so each result's `value` is measured again: on the whole
    data set, or on the same 65,536 examples of a stream. That is not counted in `passes`.
    `history.value` stays the method's own estimate.

    Args:
        methods: Names or configured objects, or a dict of them by label. By default, every method
            that can run on the data.
        max_passes: The budget of each method. With no budget, 50.
        max_samples: The budget in evaluations. With no budget, a stream gets 1e6. The other
            arguments are those of `minimize`.
    """
    finite = not callable(data)
    chosen = _labelled(methods, finite)
    loss, data, args = prepared(loss, data, args, max_samples)
    if max_passes is None and max_samples is None:
        max_passes, max_samples = (_DEFAULT_PASSES, None) if finite else (None, _DEFAULT_SAMPLES)

    limits: dict[str, Any] = {"max_passes": max_passes, "max_samples": max_samples, "tol": tol}
    run = functools.partial(minimize, loss, key=key, penalty=penalty, weights=weights)

    results = {}
    for label, method in chosen.items():
        result = run(params, data, args, method, progress=progress, **limits)
        if result.status is not Status.NOT_FINITE:
            score = run(result.params, data, args, _Score(), progress=False)
            result = dataclasses.replace(result, value=score.value, value_error=score.value_error)
        results[label] = result
        if result.status is Status.INTERRUPTED:
            break
    return results


def _labelled(methods: Methods | None, finite: bool) -> dict[str, Method]:
    if methods is None:
        named = METHODS.items()
        return {n: m for n, m in named if finite or not getattr(m, "_needs_exact_values", False)}
    if isinstance(methods, str | Method):
        methods = [methods]
    if not isinstance(methods, Mapping):
        listed = list(methods)
        methods = {m if isinstance(m, str) else name_of(m): m for m in listed}
        if len(methods) < len(listed):
            raise ValueError("Two of the methods have the same name. Pass a dict, to label them.")
    if not methods:
        raise ValueError("methods is empty. Name at least one, or leave it out to run them all.")
    resolved = {label: resolve(method) for label, method in methods.items()}
    for method in resolved.values():
        if isinstance(method, shared.Rival):
            method._require_suitable(finite)
    return resolved


@dataclasses.dataclass(frozen=True)
class _Score(Method):
    """Evaluates the start and stops, so that scoring reads every kind of data as a run does."""

    def _chunk_shape(self, size: int, layout: Layout) -> tuple[int, int]:
        return 256, 2

    def _start(self, objective: Objective, x: jax.Array) -> Iterate:
        return Iterate.start(x, transition.initial_state(transition.Rule(), x.dtype), ())

    def _move(
        self, objective: Objective, now: Iterate, key: jax.Array, room: jax.Array, tol: jax.Array
    ) -> tuple[Iterate, Move]:
        chunks = objective.chunks_for(jnp.inf if objective.finite else _SCORED_SAMPLES)
        value = shared.mean_loss(objective, now.x, Sample(0, chunks))
        move = Move.over_budget(now)._replace(status=jnp.int32(Status.STOPPED.code))
        return now._replace(value=value), move
