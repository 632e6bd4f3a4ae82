"""`minimize`: the host loop around the solver, with progress, callback and resume."""

import contextlib
import dataclasses
import os
import signal
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from sls_jax._core.result import Result, Status
from sls_jax._core.types import PyTree
from sls_jax._objective import placement, user_data
from sls_jax._objective.flatten import Layout
from sls_jax._objective.mean_loss import Loss
from sls_jax._objective.sources import Source
from sls_jax._solve import solver
from sls_jax._solve.blocks import MAX_BLOCK, Run
from sls_jax._solve.checkpoint import Saver, identify
from sls_jax._solve.solver import Plan, SolverState
from sls_jax.methods._base import Method
from sls_jax.methods._names import resolve

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", "IProgress not found")  # a notebook then gets a text bar
    from tqdm.auto import tqdm

_BLOCK_SECONDS = 0.5


def minimize(
    loss: Loss,
    params: PyTree,
    data: Any,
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
) -> Result:
    """Minimise the mean of `loss` over `data`, choosing step sizes and sample sizes as it goes.

    Ctrl-C returns the run so far.

    Args:
        loss: `loss(params, example, *args)`, the scalar loss of one example. Reuse the same
            function, and a second call with the same shapes compiles nothing.
        params: The starting point: a pytree of floating-point arrays.
        data: A pytree of arrays with one row for each example, or a stream `sample(key, n)` that
            returns such a pytree. Memory maps stay on the host. So does an iterator of batches,
            which is first written to a temporary file.
        args: Further arguments of `loss`. They are traced, so new values do not recompile.
        method: A name, or a configured object from `sls_jax.methods`.
        max_passes: The budget, in evaluations of one example divided by N. With no budget, 10,000.
        max_samples: The budget in evaluations. With no budget, a stream gets 1e9.
        tol: Stop when the estimated f − f* is below `tol` times the smaller of |f| and the
            decrease so far. By default the dtype's epsilon for "auto" on a finite set, else 1e-4.
        key: A JAX key or an integer. The default is fixed, so runs repeat.
        progress: Show a progress bar. By default it appears once a run has taken two seconds.
        callback: Called with the solver's state after every trial. Return True to stop.
        checkpoint: A directory to save the run in as it goes, and to resume it from.

    Examples:
        >>> import numpy as np, sls_jax as sls
        >>> x = np.linspace(0, 1, 1000)
        >>> def loss(line, example):
        ...     return (line[0] * example[0] + line[1] - example[1]) ** 2
        >>> result = sls.minimize(loss, np.zeros(2), (x, 3 * x + 1))
        >>> print(result.status, np.round(result.params.tolist(), 3))
        converged [3. 1.]
    """
    solver.check_limits(max_passes, max_samples, tol)
    loss, data, args = user_data.prepared(loss, data, args, max_samples)
    plan = Plan(loss, resolve(method))
    given = params
    params, data, args = placement.to_auto_axes((params, data, args))
    layout = Layout.of(params, placement.vector_sharding(params))
    _require_finite(params)

    with placement.mesh_context((params, data, args)):
        source, _table = _open(plan, layout, data, args, np.asarray(solver.seed_of(key)))
        state = solver.start(plan, layout, params, source, args)
        limits = solver.limits_for(plan.method, state, max_passes, max_samples, tol)
        run = Run(state, limits, params, ())
        del state  # it may be large, and the run replaces it
        saver = None
        if checkpoint is not None:
            identity = identify(plan.method, layout, data, args, source)
            saver = Saver(Path(checkpoint), identity)
            run = saver.resume(run)

        status, trials = Status.INTERRUPTED, 1
        with _ctrl_c() as pressed, contextlib.ExitStack() as stack:
            run = run.extended(plan, source, args, 0)  # keeps compilation off the clock
            show = stack.enter_context(_progress_bar(progress, run, max_passes, max_samples))
            while run.status is Status.RUNNING and not pressed:
                began, blocks = time.perf_counter(), len(run.log)
                run = run.extended(plan, source, args, trials)
                trials = 1 if callback else _block_length(trials, time.perf_counter() - began)
                show(run)
                if saver is not None:
                    saver.save_if_due(run)
                if callback and len(run.log) > blocks and callback(run.state):
                    status = Status.STOPPED
                    break
        if saver is not None:
            saver.save(run)

    result = run.result(status if run.status is Status.RUNNING else run.status)
    if result.status is Status.NOT_FINITE and _same(result.params, params):
        raise ValueError(f"The start is not finite. {result.status.advice}")
    return dataclasses.replace(result, params=placement.place_like(result.params, given))


def _same(found: PyTree, start: PyTree) -> bool:
    pairs = zip(*map(jax.tree.leaves, placement.to_host((found, start))), strict=True)
    return all(np.array_equal(a, b.astype(a.dtype)) for a, b in pairs)


def _require_finite(params: PyTree) -> None:
    for path, leaf in jax.tree.leaves_with_path(params):
        if not np.isfinite(placement.to_host(leaf)).all():
            name = f"params{jax.tree_util.keystr(path)}"
            raise ValueError(f"The start is not finite: {name} has a NaN or an inf. Replace it.")


def _open(
    plan: Plan, layout: Layout, data: Any, args: tuple[Any, ...], seed: np.ndarray
) -> tuple[Source, object]:
    """A source, and what must stay alive while it is read."""
    if callable(data):
        return plan.stream(layout, data, args, seed), None
    chunking = plan.chunking(layout, data, args)
    if any(isinstance(leaf, np.memmap) for leaf in jax.tree.leaves(data)):
        return user_data.leave_on_host(data, seed, chunking)
    return user_data.load(data, seed, chunking), None


def _block_length(trials: int, seconds: float) -> int:
    if jax.process_count() > 1:
        return 4  # processes must agree, and their clocks do not
    return int(np.clip(trials * _BLOCK_SECONDS / seconds, 1, min(16 * trials, MAX_BLOCK)))


@contextlib.contextmanager
def _progress_bar(
    progress: bool | None, run: Run, max_passes: float | None, max_samples: float | None
) -> Iterator[Callable[[Run], None]]:
    size = run.state._size
    budgets = [max_passes, max_samples and max_samples / (size or 1)]
    total = min((budget for budget in budgets if budget and budget < np.inf), default=None)
    with tqdm(
        total=total,
        unit=" passes" if size else " samples",
        unit_scale=True,
        delay=0 if progress else 2,
        disable=progress is False or jax.process_index() > 0,
    ) as bar:

        def show(run: Run) -> None:
            if not bar.disable and run.log:
                bar.set_postfix_str(f"loss {float(np.asarray(run.state.value)):.6g}", refresh=False)
                bar.update(run.samples / (size or 1) - bar.n)

        yield show


@contextlib.contextmanager
def _ctrl_c() -> Iterator[list[int]]:
    """Note the first Ctrl-C, so that the block in hand can finish. A second one ends it at once."""
    pressed: list[int] = []

    def note(number: int, _: Any) -> None:
        pressed.append(number)
        if len(pressed) > 1:
            raise KeyboardInterrupt

    in_main = threading.current_thread() is threading.main_thread()
    ours = in_main and signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if ours:
        signal.signal(signal.SIGINT, note)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            yield pressed
    finally:
        if ours:
            signal.signal(signal.SIGINT, signal.default_int_handler)
