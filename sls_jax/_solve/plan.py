"""What `minimize` and `solver` share: how a problem is set up, and one move within the budget."""

import dataclasses
import weakref
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sls_jax._core.backend import namespace
from sls_jax._core.checks import require_between
from sls_jax._core.result import Status
from sls_jax._core.types import PyTree
from sls_jax._fit.stream.windows import BLOCK
from sls_jax._objective import placement, programs, sparse_rows, tracing, user_data
from sls_jax._objective.chunks import MAX_SAMPLE, Chunking, least_group
from sls_jax._objective.constraints import Constraints
from sls_jax._objective.flatten import Layout
from sls_jax._objective.loss_checks import Cost, Loss
from sls_jax._objective.mean_loss import Objective
from sls_jax._objective.sources import Source, Stream, as_key
from sls_jax._objective.terms import Terms
from sls_jax._solve.state import Progress
from sls_jax.methods._base import Method

_DEFAULT_PASSES = 10_000
_DEFAULT_STREAM_SAMPLES = 10**9
_MAX_INT = 2**31 - 1
_KEYED: "weakref.WeakSet[tracing.Program]" = weakref.WeakSet()  # streams that follow their key


class Limits(NamedTuple):
    tol: Any
    budget: Any  # evaluations, as in `Progress.spent`

    def room(self, now: Progress) -> jax.Array:
        """The evaluations that are left, or as many as int32 holds."""
        xp, unit = namespace(now.iterate.x), now.unit
        units, remainder = self.budget - now.spent
        return xp.where(units < _MAX_INT // unit, units * unit + remainder, _MAX_INT - unit)


class Inputs(NamedTuple):
    """The arrays of a problem. New values of them compile nothing."""

    source: Source
    args: tuple[Any, ...]
    constraints: Constraints | None = None


@dataclasses.dataclass(frozen=True)
class Plan:
    """What is fixed at compilation, besides shapes."""

    terms: Terms
    method: Method
    layout: Layout
    chunk_shape: tuple[int, int]  # the rows and the groups of gradients that a chunk should have
    cost: Cost
    axis_name: Hashable | None = None
    precision: str = dataclasses.field(default_factory=tracing.chosen_precision)

    @classmethod
    def of(
        cls,
        loss: Loss,
        method: Method,
        layout: Layout,
        data: Any,
        args: tuple[Any, ...],
        axis_name: Hashable | None = None,
        penalty: Loss | None = None,
    ) -> tuple["Plan", tuple[Any, ...]]:
        """For the loss as it is now. The `args` that come back end with what it closes over."""
        arrays = _drawn(data) if callable(data) else data
        terms, args, cost = Terms.of(loss, penalty, layout.like, arrays, args)
        size = method._stream_as_rows if callable(data) else user_data.length(data)
        rows, groups = method._chunk_shape(size, layout)
        work = cost.work + sparse_rows.work_per_row(loss)
        if (least := least_group(size, layout.size, work)) > 1:
            rows, groups = max(rows, least), max(2, min(groups, rows // least))
        most = max(2, cost.rows // BLOCK) if callable(data) else cost.rows
        chunk_shape, cost = (min(rows, most), groups), cost._replace(work=int(work))
        return cls(terms, method, layout, chunk_shape, cost, axis_name), args

    def chunking(self, data: PyTree, shards: int = 1) -> Chunking:
        rows, groups = (max(2, wanted // shards) for wanted in self.chunk_shape)
        return self.method._chunking(user_data.length(data) // shards, rows, groups)

    def open(self, data: Any, seed: np.ndarray) -> tuple[Source, object]:
        """A source for data outside any trace, and what must stay alive while it is read."""
        if callable(data):
            return self.stream(data, seed), None
        chunking = self.chunking(data, placement.count_shards(data))
        return user_data.open_source(data, seed, chunking)

    def stream(self, sample: Any, seed: Any) -> Stream:
        rows, groups = self.chunk_shape
        groups = min(groups, rows)
        group_size = rows // groups
        chunking = Chunking(MAX_SAMPLE, MAX_SAMPLE // (groups * group_size), groups, group_size)
        replica = 0 if self.axis_name is None else lax.axis_index(self.axis_name)
        program, values, _ = tracing.hoisted(
            lambda key: sample(key, chunking.rows), _key_shape(), has_gradient=False
        )
        if program not in _KEYED:
            _require_key(sample, chunking.rows)
            _KEYED.add(program)
        shard = namespace(replica).full(1, replica, np.int32)
        return Stream(shard, seed, chunking, program, jax.device_put(values))

    def constraints(self, bounds: Any, l1: PyTree) -> Constraints | None:
        found = Constraints.of(self.layout, bounds, l1)
        if found is not None and not self.method._takes_constraints:
            raise ValueError(
                f'{type(self.method).__name__} cannot take bounds or l1. Use method="auto".'
            )
        return found

    def run(self, function: Callable[..., Any], inputs: Inputs, *arrays: Any) -> Any:
        """`function(self, inputs, *arrays)`, compiled."""
        stream = getattr(inputs.source, "sample", None)
        return programs.compiled(function, self, stream)(inputs, *arrays)

    def objective(self, inputs: Inputs, on_host: bool = False) -> Objective:
        source, args, constraints = inputs
        return Objective(
            self.terms,
            self.layout,
            source,
            args,
            self.axis_name,
            self.precision,
            constraints,
            self.cost.shared + self.cost.work * source.chunking.rows,
            on_host,
        )

    def start(self, objective: Objective, params: PyTree) -> Progress:
        x = self.layout.flatten(params)
        x = x if objective.constraints is None else objective.constraints.project(x)
        xp = namespace(x)
        return Progress(
            iterate=self.method._start(objective, x),
            status=xp.int32(Status.RUNNING.code),
            spent=xp.zeros(2, np.int32),
            grad_norm=xp.zeros((), x.dtype),
            sizes=xp.zeros(2, np.int32),
            moves=xp.int32(0),
            seed=objective.source.seed,
            layout=self.layout,
            size=objective.size if objective.finite else None,
            memory_tag=self.method._memory_tag,
        )

    def rebuilt(self, objective: Objective, stored: Progress) -> Progress:
        """The same run with new working memory, for one that another release stored."""
        iterate = self.method._rebuilt(objective, stored.iterate, stored.sizes[0])
        return stored.replace(iterate=iterate, memory_tag=self.method._memory_tag)

    def split(self, now: Progress) -> Progress:
        """With its vectors sharded as the parameters are."""
        return placement.split_vectors(now, self.layout.size, self.layout.sharding)

    def move(
        self, objective: Objective, now: Progress, limits: Limits, make: Any = None
    ) -> tuple[Progress, jax.Array]:
        """Also says whether the move was a trial. `make` stands in for the method's `_move`."""
        xp, unit, key, room = namespace(now.iterate.x), now.unit, None, limits.room(now)
        if not objective.on_host:
            # A stream's fixed order uses the complement of the seed, so these keys stay apart.
            key = as_key(now.seed + jnp.stack([now.moves, 1]).astype(jnp.uint32))
        iterate, made = (make or self.method._move)(objective, now.iterate, key, room, limits.tol)

        remainder = now.spent[1] + made.cost
        after = now.replace(
            iterate=iterate,
            status=made.status,
            spent=xp.array([now.spent[0] + remainder // unit, remainder % unit], np.int32),
            grad_norm=made.grad_norm,
            sizes=xp.where(
                made.cost > 0,
                xp.array([made.gradient_size, made.function_size], np.int32),
                now.sizes,
            ),
            moves=now.moves + (made.status != Status.BUDGET.code),
        )
        return after, made.tried

    def limits(
        self, now: Progress, max_passes: float | None, max_samples: float | None, tol: float | None
    ) -> Limits:
        size, dtype = now.size, self.layout.dtype
        budgets = [] if max_samples is None else [max_samples]
        if max_passes is not None:
            if size is None:
                raise ValueError(
                    "A stream has no passes to count. Set max_samples, not max_passes."
                )
            # The product may round to either side of a whole number of evaluations.
            nearest = round(min(float(max_passes), _MAX_INT) * size)
            budgets.append(nearest - (nearest / size > max_passes))
        default = _DEFAULT_STREAM_SAMPLES if size is None else _DEFAULT_PASSES * size
        budget = int(min(min(budgets, default=default), (_MAX_INT - 8) * now.unit))
        tol = self.method._default_tol(size is not None, dtype) if tol is None else tol
        return Limits(np.asarray(tol, dtype), np.array(divmod(budget, now.unit), np.int32))


def _key_shape() -> jax.ShapeDtypeStruct:
    return jax.eval_shape(as_key, jax.ShapeDtypeStruct((2,), np.uint32))


def _drawn(sample: Any) -> PyTree:
    """The shapes of three examples of a stream."""
    drawn = jax.eval_shape(lambda key: sample(key, 3), _key_shape())
    chex.assert_tree_shape_prefix(
        drawn,
        (3,),
        custom_message="A stream sample(key, n) must return arrays with a first axis of n. "
        "Here n was 3.",
        exception_type=ValueError,
    )
    return drawn


def _require_key(sample: Any, rows: int) -> None:
    """Python runs a stream only once, so what it draws without JAX would be frozen."""
    first, second = (jax.make_jaxpr(lambda key: sample(key, rows))(_key_shape()) for _ in range(2))
    pairs = zip(first.consts, second.consts, strict=False)
    # jax 0.7.2 wraps NumPy's arrays in a class of its own, which is no `ndarray`.
    on_host = [(a, b) for a, b in pairs if not isinstance(a, jax.Array | jax.Ref)]
    frozen = any(not np.array_equal(a, b, equal_nan=True) for a, b in on_host)
    try:  # vmap can leave out the keys' axis only if the draws do not depend on them
        keys = jax.ShapeDtypeStruct((2,), _key_shape().dtype)
        jax.eval_shape(jax.vmap(lambda key: sample(key, rows), out_axes=None), keys)
    except (ValueError, NotImplementedError):
        if not frozen:
            return
    raise ValueError(
        "The stream does not take its draws from its key, so it would give the same draws for "
        "ever. Draw with jax.random, as in `lambda key, n: jax.random.gamma(key, 2.0, (n,))`. "
        "To use NumPy's or scipy's generators, draw a large array once, and pass that as the data."
    )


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
