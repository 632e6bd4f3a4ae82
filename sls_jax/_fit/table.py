"""The fit of a finite set: the approach and Newton's method, each when it is the cheaper.

If the Hessian is cheap, Newton's method has every move after the first pass. Otherwise it has a
turn when the approach is near or slow, and keeps it until a step shows that the end is still far.
"""

import functools
from typing import NamedTuple

import jax
import numpy as np

from sls_jax._core.backend import cond, namespace, norm, select
from sls_jax._fit import approach, finish, fresh_test, hessian, sketch
from sls_jax._fit.approach import PATIENCE, Approach, Options
from sls_jax._fit.finish import Finish
from sls_jax._fit.moves import Iterate, Move
from sls_jax._fit.problem import Point, Problem
from sls_jax._objective.mean_loss import Objective, Sample

_CHEAP_WORK = 2**25  # numbers in a Hessian that takes no longer than a few trials of the approach
_STEPS = 100  # of Newton's, which few fits outlast


class Memory(NamedTuple):
    approach: Approach
    finish: Finish
    finishing: jax.Array
    alone: jax.Array  # whether Newton's method has every move


def start(x: jax.Array, chunks: jax.Array, options: Options) -> Iterate:
    first, no = approach.start(x, chunks, options), namespace(x).bool_(False)
    nowhere = Point(x, first.memory.decrease, first.memory.direction, first.memory.decrease)
    return first._replace(memory=Memory(first.memory, Finish.start(nowhere), no, no))


def alone_passes(size: int) -> int:
    """The budget that Newton's method needs, to go alone."""
    return _STEPS * (size + 5)


def goes_alone(objective: Objective, budget: jax.Array) -> jax.Array:
    size, work = objective.layout.size, objective.work * objective.max_chunks
    cheap = size <= finish.FEW and size * work <= _CHEAP_WORK
    return cheap & (budget // objective.size >= alone_passes(size))


def problem_of(objective: Objective, options: Options) -> Problem:
    every = Sample(0, objective.max_chunks)

    def evaluate(x: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
        found = sketch.sweep(objective, x, every, options.shape.rows)
        return found.value, found.gradient, found.value_spread

    products = functools.partial(hessian.of_sample, objective, every)
    return Problem(evaluate, products, objective.constraints, sum(objective.layout.sizes))


def compile_programs(
    objective: Objective, now: Iterate, budget: jax.Array, options: Options
) -> None:
    """On the host, call the programs that the run is likely to need, on no examples."""
    x, none, size = now.x, Sample(0, 0), len(now.x)
    sketch.sweep(objective, x, none, options.shape.rows)
    if budget // objective.size > now.memory.finish.model_passes:
        rows = namespace(x).zeros((size if size <= finish.FEW else 1, size), x.dtype)
        hessian.of_sample(objective, none, x, rows)
    sampled = now.memory.approach.sampling.wanted < objective.max_chunks
    if sampled and not goes_alone(objective, budget):
        limits, numbers = np.zeros(3, np.int32), np.ones(4, x.dtype)
        objective.call(fresh_test.paired_change, np.stack([x, x]), limits, numbers)


def move(
    objective: Objective, now: Iterate, budget: jax.Array, tol: jax.Array, options: Options
) -> tuple[Iterate, Move]:
    xp, memory = namespace(now.x), now.memory

    def approached() -> tuple[Iterate, Move]:
        sampling = memory.approach.sampling
        first = (sampling.estimate.examples == 0) & goes_alone(objective, budget)
        sampling = sampling._replace(wanted=xp.where(first, objective.max_chunks, sampling.wanted))
        before = now._replace(memory=memory.approach._replace(sampling=sampling))
        after, made = approach.move(objective, before, budget, tol, options)
        joint = memory._replace(approach=after.memory, alone=memory.alone | first)
        return after._replace(memory=joint), made

    # Turns that do not pay take at most half of the passes.
    slow = memory.approach.exact_trials >= memory.finish.descent.model.products + 2 * PATIENCE
    due = ~memory.finishing & (memory.approach.near | slow | memory.alone)
    due &= budget // objective.size > memory.finish.model_passes

    def finished() -> tuple[Iterate, Move]:
        handed = cond(due, lambda: _handed_over(now), lambda: now)
        return _finished(objective, handed, budget, tol, options)

    return cond(memory.finishing | due, finished, approached)


def _handed_over(now: Iterate) -> Iterate:
    memory, xp = now.memory, namespace(now.x)
    _, _, origin, estimate = memory.approach.sampling
    point = Point(now.x, now.value, estimate.gradient, estimate.value_spread)
    fresh = memory.finish.continuing(
        point, origin.x, memory.approach.decrease, memory.approach.near
    )
    # If the approach has raised the loss, it is lost in round-off. More turns would never end, for
    # each of them starts Newton's count of idle steps again.
    had_turn = memory.finish.descent.model.products > 0
    alone = memory.alone | (had_turn & (now.value > memory.finish.best.value))
    return now._replace(memory=memory._replace(finish=fresh, finishing=xp.bool_(True), alone=alone))


def _finished(
    objective: Objective, now: Iterate, budget: jax.Array, tol: jax.Array, options: Options
) -> tuple[Iterate, Move]:
    """One of Newton's moves. Those that follow a probe are no trials, until they lead lower."""
    xp, memory, problem = namespace(now.x), now.memory, problem_of(objective, options)
    before, passes = memory.finish, budget // objective.size
    # A run that had ended has been given a new tolerance or budget.
    before = cond(before.running, lambda: before, before.reopened)
    search = now.search._replace(alpha=before.descent.search.alpha)
    before = before._replace(descent=before.descent._replace(search=search, passes=xp.int32(0)))
    curvature = memory.approach.curvature

    def moved() -> tuple[Iterate, Move]:
        precondition = functools.partial(curvature.preconditioning, options.shape)
        after = finish.move(problem, before, tol, passes, precondition)
        descent, best = after.descent, after.best
        tried = before.descent.descending & ~after.probing
        far = tried & descent.search.accepted & descent.descending & ~descent.near
        far &= ~memory.alone & (descent.follow_up == 0).all()
        resumed = approach.resumed(memory.approach, descent.decrease)
        joint = Memory(select(far, resumed, memory.approach), after, ~far, memory.alone)
        iterate = Iterate(best.x, best.value, select(tried, descent.search, now.search), joint)
        slope, size = norm(problem.active_set(before.best).gradient), xp.int32(objective.size)
        return iterate, Move(tried, descent.passes * size, after.status, slope, size, size)

    return cond(passes >= before.least_passes, moved, lambda: (now, Move.over_budget(now)))
