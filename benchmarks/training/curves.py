"""The README's plot: held-out loss against seconds, with compilation and without evaluation."""

import time

import jax
import numpy as np
from matplotlib.figure import Figure

import sls_jax as sls
from benchmarks.processes import in_new_process
from benchmarks.training.contenders import CONTENDERS, TUNED
from benchmarks.training.quality import configured, print_header, print_row

POINTS = 30
FIGURE = "docs/figures/training.png"


def _curve(load, name, setting, seed):
    """Seconds and held-out losses, on the batches that the sweep had."""
    workload = load()
    params, keys = workload.start(seed)
    data, held_out_loss = jax.device_put(workload.train), jax.jit(workload.loss)
    batches = jax.block_until_ready([workload.batch(data, key) for key in keys])
    points, start = [], time.perf_counter()
    optimizer = CONTENDERS[name].build(workload.steps, setting)
    step, state = sls.make_step(workload.loss, optimizer), optimizer.init(params)
    for stretch in np.array_split(range(workload.steps), POINTS):
        for index in stretch:
            params, state, _ = step(params, state, batches[index])
        jax.block_until_ready(params)
        seconds = time.perf_counter() - start
        points.append((seconds, float(held_out_loss(params, workload.test))))
        start = time.perf_counter() - seconds
    return points


def draw(results, columns, seeds: int) -> None:
    """Each run has a new process, and each point is the median over the seeds."""
    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    axes = figure.subplots()
    print_header("Optimizer", "Seconds", "Held-out loss")
    for column in columns:
        name, setting = configured(results, column, seeds)
        runs = [in_new_process(_curve, results.load, name, setting, seed) for seed in range(seeds)]
        seconds, losses = np.median(runs, 0).T
        label = f"{name}, " + (f"tuned (rate {setting:g})" if name in TUNED else "untuned")
        print_row(label, seconds[-1], losses[-1])
        style = "--o" if name in TUNED else "-o"
        axes.plot(seconds, losses, style, markevery=[-1], label=f"{label}: {losses[-1]:.3f}")
    axes.set(xlabel="seconds, with compilation", ylabel="held-out loss", xlim=(0, None))
    title = f"Loss after {results.workload.steps:,} steps"
    figure.legend(loc="outside upper center", ncols=2, frameon=False, title=title)
    figure.savefig(FIGURE, dpi=100)
