"""Time and memory against Adam's: of a step, of the first call, and to reach tuned Adam's loss."""

import math
import statistics
import time

import jax
import numpy as np
import optax

import sls_jax as sls
from benchmarks.processes import in_new_process
from benchmarks.training.contenders import CONTENDERS, FIRST_ALPHA, TUNED
from benchmarks.training.quality import configured, median_loss, print_header, print_row

AGES = 64, 1024  # trials are closer at the start
SHARES = 1 / 8, 1 / 4, 1 / 2, 1, 2  # of tuned Adam's steps
TURNS = 8


def _optimizer(workload, name, steps):
    return CONTENDERS[name].build(steps, workload.first_rate if name in TUNED else FIRST_ALPHA)


class Run:
    """A loop in Python around a compiled step that donates its state."""

    def __init__(self, workload, optimizer, steps):
        params = jax.tree.map(jax.numpy.array, workload.init(jax.random.key(0)))
        data, keys = jax.device_put(workload.train), jax.random.split(jax.random.key(1), 64)
        self.batches = [workload.batch(data, key) for key in keys]
        self.carry = jax.tree.map(jax.numpy.array, (params, optimizer.init(params)))
        step = jax.jit(sls.make_step(workload.loss, optimizer), donate_argnums=(0, 1))
        self.step, self.steps = step.lower(*self.carry, self.batches[0]).compile(), steps

    def age_to(self, age):
        """Set the counters that decide whether a step has a trial, or turns SOAP's bases."""
        params, state = self.carry
        for counter in "num_steps", "num_updates":
            if optax.tree.get(state, counter) is not None:
                state = optax.tree.set(state, **{counter: jax.numpy.int32(age)})
        self.carry = params, state

    def seconds(self, indices):
        start = time.perf_counter()
        for index in indices:
            self.carry = self.step(*self.carry, self.batches[index % len(self.batches)])[:2]
        jax.block_until_ready(self.carry)
        return time.perf_counter() - start


def _seconds(runs: list[Run]) -> np.ndarray:
    """The runs take turns, so that a change in the machine's speed touches all alike."""
    parts = [np.array_split(range(run.steps), TURNS) for run in runs]
    turns = (map(Run.seconds, runs, turn) for turn in zip(*parts, strict=True))
    return np.sum([list(turn) for turn in turns], axis=0)


def step_cost(all_results, columns) -> None:
    ages = (f"From step {age + 1}" for age in AGES)
    print_header("Workload", "Optimizer", *ages, "Copies of the parameters", "MB of a step")
    for name, results in all_results:
        workload = results.workload
        names, window = ["Adam", *columns], min(workload.steps, 160)
        runs = [Run(workload, _optimizer(workload, n, 2 * AGES[-1]), window) for n in names]
        seconds = []
        for age in AGES:
            for run in runs:
                run.seconds(range(2))
                run.age_to(age)
            seconds.append(_seconds(runs))
        for index, run in enumerate(runs):
            times = (f"{s[index] / s[0]:.2f} ({1e3 * s[index] / window:.3g} ms)" for s in seconds)
            copies = optax.tree.size(run.carry[1]) / optax.tree.size(run.carry[0])
            memory = run.step.memory_analysis()
            size = memory.argument_size_in_bytes + memory.temp_size_in_bytes
            print_row(name, names[index], *times, f"{copies:.1f}", f"{size / 1e6:.1f}")


def _first_call(load, name):
    workload = load()
    params = workload.init(jax.random.key(0))
    batch = jax.block_until_ready(workload.batch(workload.train, jax.random.key(1)))
    start = time.perf_counter()
    optimizer = _optimizer(workload, name, workload.steps)
    step = sls.make_step(workload.loss, optimizer)
    jax.block_until_ready(step(params, optimizer.init(params), batch))
    return time.perf_counter() - start


def first_call(all_results, columns) -> None:
    """`init` and one step, in a new process. The median of three."""
    print_header("Workload", "Adam, s", *columns)
    for name, results in all_results:
        rounds = [
            [in_new_process(_first_call, results.load, one) for one in ["Adam", *columns]]
            for _ in range(3)
        ]
        adam, *others = map(statistics.median, zip(*rounds, strict=True))
        print_row(name, f"{adam:.2f}", *(f"{seconds / adam:.2f}" for seconds in others))


def _share_needed(results, column: str, seeds: int) -> float | None:
    """Of Adam's steps. Each share is a run of its own plan, and a peer is tuned for each."""
    target = median_loss(results, "Adam", seeds)

    def excess(at):
        return math.log(median_loss(results, column, seeds, fraction=SHARES[at]) / target)

    at = SHARES.index(1)
    if excess(at) > 0:
        at += 1
        if excess(at) > 0:
            return None
    while at and excess(at - 1) <= 0:
        at -= 1
    if not at:
        return SHARES[0]
    return SHARES[at] / 2 ** (excess(at) / (excess(at) - excess(at - 1)))


def time_to_target(all_results, columns, seeds: int) -> None:
    """Seconds over tuned Adam's, and in brackets steps. Compiling and tuning are not counted."""
    print_header("Workload", "Tuned Adam, s", *columns)
    for name, results in all_results:
        workload = results.workload
        shares = {"Adam": 1} | {column: _share_needed(results, column, seeds) for column in columns}
        runs = {}
        for column in filter(shares.get, shares):
            optimizer, setting = configured(results, column, seeds)
            steps = round(shares[column] * workload.steps)
            runs[column] = Run(workload, CONTENDERS[optimizer].build(steps, setting), steps)
        seconds = dict(zip(runs, _seconds(list(runs.values())), strict=True))
        cells = {c: f"{seconds[c] / seconds['Adam']:.2f} ({shares[c]:.2f})" for c in runs}
        print_row(name, f"{seconds['Adam']:.2f}", *(cells.get(c, "not reached") for c in columns))
