"""The two ways in which `minimize` makes trials: on the host, or in compiled blocks."""

import dataclasses
import functools
import time
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from sls_jax._core.types import PyTree
from sls_jax._objective import placement
from sls_jax._objective.mean_loss import Objective
from sls_jax._solve import solver
from sls_jax._solve.plan import Inputs, Limits, Plan
from sls_jax._solve.record import Run, entry
from sls_jax._solve.state import Progress
from sls_jax.methods._claim import awaits_examination
from sls_jax.methods._staged import Staged

MAX_BLOCK = 256
_SMALL = 2**14  # parameters whose sketch crosses from an accelerator faster than XLA compiles


@dataclasses.dataclass(frozen=True)
class HostDriver:
    """Runs the method on NumPy. Only its sweeps over the data are compiled."""

    plan: Plan
    inputs: Inputs

    @functools.cached_property
    def objective(self) -> Objective:
        args = jax.device_put(self.inputs.args)  # once, not at every sweep
        return self.plan.objective(self.inputs._replace(args=args), on_host=True)

    def start(self, params: PyTree) -> Progress:
        return self.plan.start(self.objective, placement.to_host(params))

    def rebuilt(self, stored: Progress) -> Progress:
        return self.plan.rebuilt(self.objective, stored)

    def params(self, now: Progress) -> PyTree:
        return jax.device_put(now.layout.unflatten(now.iterate.x))

    def extend(self, run: Run, trials: int) -> Run:
        """One trial at most, since there is nothing to gain from a block."""
        began, now = time.perf_counter(), run.progress
        tried: Any = False
        with np.errstate(all="ignore"):
            if trials == 0:
                self.plan.method._compile(self.objective, now.iterate, run.limits.room(now))
            while trials and not (tried or now.done):
                now, tried = self.plan.move(self.objective, now, run.limits)
        if not tried:
            return run._replace(progress=now)
        reals, integers = entry(now)
        return run.extended(now, reals[None], integers[None], time.perf_counter() - began)


@dataclasses.dataclass(frozen=True)
class CompiledDriver:
    """Runs the method on the devices. A `host` examines its claims, which are slow to compile."""

    plan: Plan
    inputs: Inputs
    host: HostDriver | None = None

    def start(self, params: PyTree) -> Progress:
        return self.plan.run(solver.start, self.inputs, params)

    def rebuilt(self, stored: Progress) -> Progress:
        return self.plan.run(solver.rebuilt, self.inputs, stored)

    def params(self, now: Progress) -> PyTree:
        if now.layout.sharding is None and jax.process_count() == 1:
            return jax.device_put(now.layout.unflatten(np.asarray(now.iterate.x)))
        return now.layout.unflatten(now.iterate.x)

    def extend(self, run: Run, trials: int) -> Run:
        began, now = time.perf_counter(), run.progress
        block = _block if self.host is None else _block_up_to_claim
        while True:
            now, records = self.plan.run(block, self.inputs, now, run.limits, trials)
            claims, count, reals, integers = placement.to_host(jax.block_until_ready(records))
            if self.host is None or count or not claims:
                seconds = time.perf_counter() - began
                return run.extended(now, reals[:count], integers[:count], seconds)
            with np.errstate(all="ignore"):
                after, _ = self.plan.move(self.host.objective, placement.to_host(now), run.limits)
            after = jax.tree.map(lambda new, old: np.asarray(new, old.dtype), after, now)
            now = placement.place_like(after, now)


Driver = HostDriver | CompiledDriver


def driver_for(plan: Plan, inputs: Inputs) -> Driver:
    local = jax.process_count() == 1 and plan.layout.sharding is None
    cheap = jax.default_backend() == "cpu" or plan.layout.size <= _SMALL
    host = HostDriver(plan, inputs) if local and cheap else None
    if host and plan.method._runs_on_host:
        return host
    return CompiledDriver(plan, inputs, host if isinstance(plan.method, Staged) else None)


def _block(
    plan: Plan, inputs: Inputs, now: Progress, limits: Limits, trials: jax.Array, whole: bool = True
) -> tuple[Progress, PyTree]:
    """The records say first whether the block has ended early, for a claim."""
    objective, layout = plan.objective(inputs), plan.layout
    make = None if whole else cast(Staged, plan.method)._search

    def unfinished(carry: tuple[Any, ...]) -> jax.Array:
        return ~carry[0].done & (carry[1] < trials)

    def going(carry: tuple[Any, ...]) -> jax.Array:
        return unfinished(carry) & (whole or ~awaits_examination(carry[0].iterate))

    def record(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        now, count, reals, integers = carry
        now, tried = plan.move(objective, now, limits, make)
        now = plan.split(now)
        numbers, counts = entry(now)
        return now, count + tried, reals.at[count].set(numbers), integers.at[count].set(counts)

    empty = jnp.zeros((MAX_BLOCK, 4), layout.dtype), jnp.zeros((MAX_BLOCK, 5), jnp.int32)
    end = lax.while_loop(going, record, (now, jnp.int32(0), *empty))
    return end[0], (unfinished(end), *end[1:])


_block_up_to_claim = functools.partial(_block, whole=False)
