"""The pure solver: a method, its budget and its record, as `init` and `step`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sls_jax._core.checks import require_between
from sls_jax._core.result import Status
from sls_jax._core.transition import LinesearchState
from sls_jax._core.types import PyTree
from sls_jax._objective import loss_checks, placement, user_data
from sls_jax._objective.chunks import MAX_SAMPLE, Chunking
from sls_jax._objective.flatten import Layout
from sls_jax._objective.mean_loss import Loss, Objective
from sls_jax._objective.sources import Source, Stream, as_key, static
from sls_jax.methods._base import Iterate, Method
from sls_jax.methods._names import resolve

_DEFAULT_PASSES = 10_000
_DEFAULT_STREAM_SAMPLES = 10**9
_MAX_INT = 2**31 - 1


class Limits(NamedTuple):
    tol: Any
    budget: Any  # evaluations, as in `SolverState._spent`


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class SolverState:
    """The state of a run, as a pytree. Read it through its properties."""

    _iterate: Iterate
    _status: jax.Array
    _spent: jax.Array  # (whole units, remainder), because evaluations overflow int32
    _grad_norm: jax.Array
    _sizes: jax.Array
    _moves: jax.Array
    _seed: jax.Array
    _layout: Layout = static()
    _size: int | None = static()  # N, or None for a stream

    @property
    def params(self) -> PyTree:
        """The last accepted point."""
        return self._layout.unflatten(self._iterate.x)

    @property
    def value(self) -> jax.Array:
        """The latest estimate of the loss there."""
        return self._iterate.value

    @property
    def linesearch(self) -> LinesearchState:
        """α, δ and the latest outcome."""
        return self._iterate.search

    @property
    def done(self) -> jax.Array:
        """Whether the run has ended. Further steps then change nothing."""
        return self._status != Status.RUNNING.code

    @property
    def success(self) -> jax.Array:
        """Whether the tolerance was met."""
        return self._status == Status.CONVERGED.code

    @property
    def samples(self) -> jax.Array:
        """Evaluations of one example so far, as a float."""
        return self._spent[..., 0] * float(unit_of(self._size)) + self._spent[..., 1]

    @property
    def passes(self) -> jax.Array:
        """Those divided by N. NaN for a stream."""
        return self.samples / (self._size or math.nan)


class Solver(NamedTuple):
    init: Callable[..., SolverState]
    step: Callable[..., SolverState]


def solver(
    loss: Loss,
    method: str | Method = "auto",
    *,
    max_passes: float | None = None,
    max_samples: float | None = None,
    tol: float | None = None,
    axis_name: Hashable | None = None,
) -> Solver:
    """What `minimize` runs, as two pure functions for your own `jit`, `scan` and `vmap`.

    `init(params, data, args=(), key=None)` returns a state, and `step(state, data, args=())` makes
    one trial. Give both the same data and `args`: arrays, or a stream. The state has `params`,
    `value`, `linesearch`, `done`, `success`, `passes` and `samples`.

    Args:
        axis_name: The `pmap` or `shard_map` axis over which the data is split, in equal parts.
            Replicas need the same parameters and key. The other arguments are those of `minimize`.

    Examples:
        >>> import jax, jax.numpy as jnp, sls_jax as sls
        >>> init, step = sls.solver(lambda mean, y: (mean - y) ** 2)
        >>> data = jnp.arange(5.0)
        >>> state = jax.lax.while_loop(lambda s: ~s.done, lambda s: step(s, data), init(0.0, data))
        >>> print(f"{state.params:.3f}", state.success)
        2.000 True
    """
    plan = Plan(loss, resolve(method), axis_name)
    check_limits(max_passes, max_samples, tol)

    def source_of(layout: Layout, data: Any, args: tuple[Any, ...], seed: jax.Array) -> Source:
        if callable(data):
            return plan.stream(layout, data, args, seed)
        data = user_data.as_arrays(data)
        return user_data.by_shard(data, seed, plan.chunking(layout, data, args))

    @placement.with_auto_axes
    def init(params: PyTree, data: Any, args: tuple[Any, ...] = (), key: Any = None) -> SolverState:
        layout, seed = Layout.of(params), seed_of(key)
        return start(plan, layout, params, source_of(layout, data, args, seed), args)

    @placement.with_auto_axes
    def step(state: SolverState, data: Any, args: tuple[Any, ...] = ()) -> SolverState:
        source = source_of(state._layout, data, args, state._seed)
        limits = limits_for(plan.method, state, max_passes, max_samples, tol)
        return advance(plan, state, source, args, limits)[0]

    return Solver(init, step)


@dataclasses.dataclass(frozen=True)
class Plan:
    """What is fixed at compilation, besides shapes."""

    loss: Loss
    method: Method
    axis_name: Hashable | None = None

    def chunking(self, layout: Layout, data: PyTree, args: tuple[Any, ...]) -> Chunking:
        shards = placement.count_shards(data)
        size = user_data.length(data)
        rows, groups = self._chunk_shape(layout, user_data.example_of(data), args, size)
        return Chunking.fit(size // shards, max(2, rows // shards), max(2, groups // shards))

    def stream(self, layout: Layout, sample: Any, args: tuple[Any, ...], seed: Any) -> Stream:
        drawn = jax.eval_shape(lambda key: sample(key, 3), as_key(jnp.zeros(2, jnp.uint32)))
        if {leaf.shape[:1] for leaf in jax.tree.leaves(drawn)} != {(3,)}:
            raise ValueError(
                "A stream sample(key, n) must return arrays with a first axis of n, but for n = 3 "
                f"it returned {jax.tree.map(jnp.shape, drawn)}."
            )
        rows, groups = self._chunk_shape(layout, user_data.example_of(drawn), args, None)
        groups = min(groups, rows)
        group_size = rows // groups
        chunking = Chunking(MAX_SAMPLE, MAX_SAMPLE // (groups * group_size), groups, group_size)
        replica = 0 if self.axis_name is None else lax.axis_index(self.axis_name)
        return Stream(jnp.full(1, replica, jnp.int32), seed, chunking, sample)

    def objective(self, layout: Layout, source: Source, args: tuple[Any, ...]) -> Objective:
        return Objective(self.loss, layout, source, args, self.axis_name)

    def _chunk_shape(
        self, layout: Layout, example: PyTree, args: tuple[Any, ...], size: int | None
    ) -> tuple[int, int]:
        if not isinstance(args, tuple):
            raise TypeError("args must be a tuple. For one argument, write args=(value,).")
        rows, groups = self.method._chunk_shape(size or 2**14, layout)
        return min(rows, loss_checks.affordable_rows(self.loss, layout, example, args)), groups


@functools.partial(jax.jit, static_argnames=("plan", "layout"))
def start(
    plan: Plan, layout: Layout, params: PyTree, source: Source, args: tuple[Any, ...]
) -> SolverState:
    objective = plan.objective(layout, source, args)
    return SolverState(
        _iterate=plan.method._start(objective, layout.flatten(params)),
        _status=jnp.int32(Status.RUNNING.code),
        _spent=jnp.zeros(2, jnp.int32),
        _grad_norm=jnp.zeros((), layout.dtype),
        _sizes=jnp.zeros(2, jnp.int32),
        _moves=jnp.int32(0),
        _seed=source.seed,
        _layout=layout,
        _size=objective.size if objective.finite else None,
    )


@functools.partial(jax.jit, static_argnames="plan")
def advance(
    plan: Plan, state: SolverState, source: Source, args: tuple[Any, ...], limits: Limits
) -> tuple[SolverState, jax.Array]:
    """Move until a trial is made or the run ends, and say whether one was made."""
    return lax.while_loop(
        lambda carry: ~carry[0].done & ~carry[1],
        lambda carry: move(plan, carry[0], source, args, limits),
        (state, jnp.bool_(False)),
    )


def move(
    plan: Plan, state: SolverState, source: Source, args: tuple[Any, ...], limits: Limits
) -> tuple[SolverState, jax.Array]:
    unit = unit_of(state._size)
    units, remainder = limits.budget - state._spent
    room = jnp.where(units < _MAX_INT // unit, units * unit + remainder, _MAX_INT - unit)
    # A stream's fixed order uses the complement of the seed, so these keys stay apart from it.
    key = as_key(state._seed + jnp.stack([state._moves, 1]).astype(jnp.uint32))

    objective = plan.objective(state._layout, source, args)
    iterate, made = plan.method._move(objective, state._iterate, key, room, limits.tol)

    remainder = state._spent[1] + made.cost
    state = dataclasses.replace(
        state,
        _iterate=iterate,
        _status=made.status,
        _spent=jnp.stack([state._spent[0] + remainder // unit, remainder % unit]),
        _grad_norm=made.grad_norm,
        _sizes=jnp.stack([made.gradient_size, made.function_size]),
        _moves=state._moves + (made.status != Status.BUDGET.code),
    )
    return state, made.tried


def unit_of(size: int | None) -> int:
    return size or MAX_SAMPLE


def seed_of(key: Any) -> Any:
    """The two words of a JAX key, old or new, or of an integer seed."""
    if key is None or isinstance(key, int | np.integer):
        return np.array(divmod(int(key or 0) % 2**64, 2**32), np.uint32)
    return jax.random.key_data(key)[-2:]


def check_limits(max_passes: float | None, max_samples: float | None, tol: float | None) -> None:
    for name, budget in (("max_passes", max_passes), ("max_samples", max_samples)):
        if budget is not None:
            require_between(name, budget, 0, closed=True)
    if tol:
        require_between("tol", tol, 0)


def limits_for(
    method: Method,
    state: SolverState,
    max_passes: float | None,
    max_samples: float | None,
    tol: float | None,
) -> Limits:
    size, dtype = state._size, state._layout.dtype
    budgets = [] if max_samples is None else [max_samples]
    if max_passes is not None:
        if size is None:
            raise ValueError("A stream has no passes to count. Set max_samples, not max_passes.")
        # The product may round to either side of a whole number of evaluations.
        nearest = round(min(float(max_passes), _MAX_INT) * size)
        budgets.append(nearest - (nearest / size > max_passes))
    default = _DEFAULT_STREAM_SAMPLES if size is None else _DEFAULT_PASSES * size
    budget = int(min(min(budgets, default=default), (_MAX_INT - 8) * unit_of(size)))
    tol = method._default_tol(size is not None, dtype) if tol is None else tol
    return Limits(np.asarray(tol, dtype), np.array(divmod(budget, unit_of(size)), np.int32))
