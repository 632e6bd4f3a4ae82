"""The two ways in which `minimize` makes trials: on the host, or in compiled blocks."""

import dataclasses
import functools
import time
from typing import Any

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
                self.plan.method._compile(self.objective, now.iterate)
            while trials and not (tried or now.done):
                now, tried = self.plan.move(self.objective, now, run.limits)
        if not tried:
            return run._replace(progress=now)
        reals, integers = entry(now)
        return run.extended(now, reals[None], integers[None], time.perf_counter() - began)


@dataclasses.dataclass(frozen=True)
class CompiledDriver:
    """Runs the whole method on the devices."""

    plan: Plan
    inputs: Inputs

    def start(self, params: PyTree) -> Progress:
        return self.plan.run(solver.start, self.inputs, params)

    def rebuilt(self, stored: Progress) -> Progress:
        return self.plan.run(_rebuilt, self.inputs, stored)

    def params(self, now: Progress) -> PyTree:
        if now.layout.sharding is None and jax.process_count() == 1:
            return jax.device_put(now.layout.unflatten(np.asarray(now.iterate.x)))
        return now.layout.unflatten(now.iterate.x)

    def extend(self, run: Run, trials: int) -> Run:
        began = time.perf_counter()
        after, records = self.plan.run(_block, self.inputs, run.progress, run.limits, trials)
        count, reals, integers = placement.to_host(jax.block_until_ready(records))
        return run.extended(after, reals[:count], integers[:count], time.perf_counter() - began)


Driver = HostDriver | CompiledDriver


def driver_for(plan: Plan, inputs: Inputs) -> Driver:
    local = jax.process_count() == 1 and plan.layout.sharding is None
    cheap = jax.default_backend() == "cpu" or plan.layout.size <= _SMALL
    on_host = plan.method._runs_on_host and local and cheap
    return (HostDriver if on_host else CompiledDriver)(plan, inputs)


def _rebuilt(plan: Plan, inputs: Inputs, stored: Progress) -> Progress:
    return plan.rebuilt(plan.objective(inputs), stored)


def _block(
    plan: Plan, inputs: Inputs, now: Progress, limits: Limits, trials: jax.Array
) -> tuple[Progress, PyTree]:
    objective, layout = plan.objective(inputs), plan.layout

    def record(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        now, count, reals, integers = carry
        now, tried = plan.move(objective, now, limits)
        now = placement.split_vectors(now, layout.size, layout.sharding)
        numbers, counts = entry(now)
        return now, count + tried, reals.at[count].set(numbers), integers.at[count].set(counts)

    empty = jnp.zeros((MAX_BLOCK, 4), layout.dtype), jnp.zeros((MAX_BLOCK, 5), jnp.int32)
    now, *records = lax.while_loop(
        lambda carry: ~carry[0].done & (carry[1] < trials), record, (now, jnp.int32(0), *empty)
    )
    return now, records
