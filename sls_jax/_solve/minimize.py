"""`minimize`: the loop around a method's trials, with callback, checkpoint and warnings."""

import contextlib
import dataclasses
import functools
import inspect
import os
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec

import jax
import numpy as np

from sls_jax._core import trees
from sls_jax._core.result import Result, Status
from sls_jax._core.types import PyTree
from sls_jax._fit.moves import Findings
from sls_jax._objective import placement, user_data
from sls_jax._objective.flatten import Layout
from sls_jax._objective.loss_checks import Loss
from sls_jax._objective.user_data import prepared
from sls_jax._objective.weights import attached
from sls_jax._solve import terminal
from sls_jax._solve.checkpoint import Checkpoint
from sls_jax._solve.drivers import MAX_BLOCK, Driver, driver_for
from sls_jax._solve.plan import Inputs, Plan, check_limits, seed_of
from sls_jax._solve.record import Run
from sls_jax._solve.state import Progress, SolverState
from sls_jax.methods._base import Method
from sls_jax.methods._names import resolve

_BLOCK_SECONDS = 0.5  # between two looks at Ctrl-C and the progress bar
_SURPRISING = (
    Status.INTERRUPTED,
    Status.PRECISION,
    Status.NO_EFFECT,
    Status.SAMPLE_LIMIT,
    Status.DISCONTINUOUS,
)
_IMPRECISE = "The dtype limits {}."
_FLAT = "That happens when classes are separable. The loss has become flat in {}."
_SUNK = (
    "{} ran towards minus infinity. If that is the logarithm of a variance or a rate, its estimate "
    "is zero, and the other parameters hold. To reach zero, fit it on its own scale with a bound."
)
_UNUSED = (
    "The loss did not depend on {} at any point of the run. Look for a column of zeros, a start "
    "on a plateau, or a loss that was written for a batch and is constant on one example."
)
_Arguments = ParamSpec("_Arguments")


def _with_warnings(fit: Callable[_Arguments, Result]) -> Callable[_Arguments, Result]:
    @functools.wraps(fit)
    def warning(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> Result:
        result = fit(*args, **kwargs)
        if result.notes or result.status in _SURPRISING:
            warnings.warn(f'minimize ended as "{result.status}". {result.advice}', stacklevel=2)
        return result

    return warning


@_with_warnings
def minimize(
    loss: Loss,
    params: PyTree,
    data: Any = None,
    args: tuple[Any, ...] = (),
    method: str | Method = "auto",
    *,
    max_passes: float | None = None,
    max_samples: float | None = None,
    tol: float | None = None,
    key: jax.Array | int | None = None,
    progress: bool | None = None,
    callback: Callable[[SolverState], Any] | None = None,
    checkpoint: str | os.PathLike[str] | None = None,
    bounds: Any = None,
    l1: PyTree = None,
    penalty: Loss | None = None,
    weights: Any = None,
) -> Result:
    """Minimise the mean of `loss` over `data`, choosing step sizes and sample sizes as it goes.

    Ctrl-C returns the run so far, with a warning. If the loss or the callback raises an exception,
    that carries the run so far as `.result`.

    Args:
        loss: `loss(params, example, *args)`, the scalar loss of one example. It is read anew
            at each call. New numbers and arrays compile nothing, but for a number inside JAX's
            loops, branches, checkpoints or derivative rules.
        params: The starting point: a pytree of floating-point arrays.
        data: A pytree of arrays with one row for each example, or a stream `sample(key, n)` that
            returns such a pytree. Memory maps stay on the host. So does an iterator of batches,
            which is first written to a temporary file. With no data, the loss is
            `loss(params, *args)`.
        args: Further arguments of `loss`: numbers, arrays, or pytrees of them.
        method: A name, or a configured object from `sls_jax.methods`.
        max_passes: The budget, in evaluations of one example divided by N. With no budget, 10,000.
        max_samples: The budget in evaluations. With no budget, a stream gets 1e9.
        tol: Stop when the estimated f − f* is below `tol` times the smaller of |f| and the
            decrease so far. By default the dtype's epsilon for "auto" on a finite set, else 1e-4.
        key: A JAX key or an integer. The default is fixed, so runs repeat.
        progress: Show a progress bar. By default it appears in a terminal or a notebook, once a
            run has taken two seconds.
        callback: Called with the solver's state after every trial. Return True to stop.
        checkpoint: A directory to save the run in as it goes, and to resume it from.
        bounds: `(lower, upper)`. Each is None, a number, or a tree like `params` with None, a
            number or an array in place of any part. Or scipy's `Bounds`, or its list of
            `(low, high)` pairs. The loss is never evaluated outside.
        l1: A number or such a tree. Adds Σ l1·|w| to the mean loss, and to `result.value`.
        penalty: `penalty(params, *args)`, a smooth scalar that is added in the same way.
        weights: One for each row. A weight of 3 is the row three times, and 0 leaves it out.

    Examples:
        >>> import numpy as np, sls_jax as sls
        >>> x = np.linspace(0, 1, 1000)
        >>> def loss(line, example):
        ...     return (line[0] * example[0] + line[1] - example[1]) ** 2
        >>> result = sls.minimize(loss, np.zeros(2), (x, 3 * x + 1))
        >>> print(result.status, np.round(result.params.tolist(), 3))
        converged [3. 1.]
    """
    method, params = resolve(method), (given := user_data.as_numpy(params))
    check_limits(max_passes, max_samples, tol)
    loss, data, args = prepared(loss, data, args, max_samples)
    _require_concrete((params, data, args, key, bounds, l1, weights))
    params, data, args, weights = placement.to_auto_axes((params, data, args, weights))
    layout = Layout.of(params, placement.vector_sharding(params))
    start = _finite_start(layout, params)

    with placement.mesh_context((params, data, args)):
        data = attached(data, weights, layout.dtype)
        plan, args = Plan.of(loss, method, layout, data, args, penalty=penalty)
        constraints = plan.constraints(bounds, l1)
        if constraints is not None:
            constraints.require_inside(layout, start)
        source, _table = plan.open(data, np.asarray(seed_of(key)))
        _require_concrete((source, args))  # under jit, or if a function closes over a tracer
        plan.terms.checked_start(params, source if callable(data) else data, args)
        driver = driver_for(plan, Inputs(source, args, constraints))
        first = driver.start(params)
        run = Run(first, plan.limits(first, max_passes, max_samples, tol))
        saver = None if checkpoint is None else Checkpoint(Path(checkpoint), driver, data, run)
        run = run if saver is None else saver.resume(run)

        status, trials = Status.INTERRUPTED, 1
        bar = terminal.progress_bar(progress, run.progress.size, max_passes, max_samples)
        try:
            with terminal.ctrl_c() as pressed, contextlib.ExitStack() as stack:
                run = driver.extend(run, 0)  # keeps compilation off the clock
                show = stack.enter_context(bar)
                while run.status is Status.RUNNING and not pressed:
                    began, blocks = time.perf_counter(), len(run.log)
                    run = driver.extend(run, trials)
                    trials = 1 if callback else _block_length(trials, time.perf_counter() - began)
                    show(run)
                    if saver is not None:
                        saver.save_if_due(run)
                    if callback and len(run.log) > blocks and callback(_shown(run)):
                        status = Status.STOPPED
                        break
            if saver is not None:
                saver.save(run)
        except Exception as error:
            error.result = _result(driver, run, Status.ERROR, given)  # type: ignore[attr-defined]
            raise
        result = _result(driver, run, status if run.status is Status.RUNNING else run.status, given)

    if result.status is Status.NOT_FINITE and np.array_equal(
        placement.to_host(run.progress.iterate.x), start
    ):
        raise ValueError(f"The start is not finite. {result.advice}")
    return result


quietly = inspect.unwrap(minimize)  # for callers that report the outcome in their own way


def _require_concrete(tree: PyTree) -> None:
    if trees.is_traced(tree):
        raise TypeError(
            "minimize runs a Python loop, so it cannot be used under jit, vmap or grad. Use "
            "sls.argmin, which takes the same loss and data, and works under all three."
        )


def _finite_start(layout: Layout, params: PyTree) -> np.ndarray:
    with np.errstate(over="ignore"):
        start = np.asarray(layout.flatten(placement.to_host(params)))
    if not np.isfinite(start).all():
        names = layout.names(~np.isfinite(start))
        raise ValueError(
            f"The start is not finite: there is a NaN or an inf in {names}. Replace it."
        )
    return start


def _result(driver: Driver, run: Run, status: Status, given: PyTree) -> Result:
    method, memory = driver.plan.method, run.progress.iterate.memory
    notes = _notes(run.progress, method._findings(memory))
    result = run.result(placement.place_like(driver.params(run.progress), given), status, notes)
    if run.progress.size:
        return result
    rounding = np.finfo(run.progress.layout.dtype).eps * abs(result.value)
    error = np.maximum(placement.to_host(method._value_error(memory)), rounding)
    return dataclasses.replace(result, value_error=float(error))


def _notes(now: Progress, findings: Findings | None) -> tuple[str, ...]:
    if findings is None:
        return ()
    x, (imprecise, flat, unused) = placement.to_host((now.iterate.x, findings))
    notes = {_IMPRECISE: imprecise, _SUNK if (x[flat] < 0).all() else _FLAT: flat, _UNUSED: unused}
    names = {note: now.layout.names(mask) for note, mask in notes.items() if mask.any()}
    return tuple(note.format(named) for note, named in names.items() if named)


def _shown(run: Run) -> SolverState:
    """With JAX's scalars, wherever the method runs."""
    iterate = run.progress.iterate
    value, search = jax.device_put((iterate.value, iterate.search))
    return SolverState(run.progress.replace(iterate=iterate._replace(value=value, search=search)))


def _block_length(trials: int, seconds: float) -> int:
    if jax.process_count() > 1:
        return 4  # processes must agree, and their clocks do not
    return int(np.clip(trials * _BLOCK_SECONDS / seconds, 1, min(16 * trials, MAX_BLOCK)))
