"""Time and memory of a step against Adam's, and the time to reach tuned Adam's loss."""

import functools
import time

import jax
import optax

from benchmarks.training.contenders import CONTENDERS, FIRST_ALPHA, TUNED
from benchmarks.training.loop import take_step
from benchmarks.training.quality import print_header, print_row

FRACTIONS = 0.25, 0.5, 1.0


def measure(workload, names, untimed: int, block: int, blocks: int) -> dict[str, tuple]:
    """For each optimizer: seconds a step, and bytes of its state and of the whole step."""
    data, steps, carries, sizes = jax.device_put(workload.train), {}, {}, {}
    batch = jax.jit(lambda data, index: workload.batch(data, jax.random.key(index), 0.5))

    def step(optimizer, carry, batch):
        return take_step(optimizer, lambda params: workload.loss(params, batch), *carry)

    for name in names:
        setting = workload.first_rate if name in TUNED else FIRST_ALPHA
        optimizer = CONTENDERS[name].build(workload.steps, setting)
        params = jax.tree.map(jax.numpy.array, workload.init(jax.random.key(0)))
        carries[name] = params, optimizer.init(params)
        jitted = jax.jit(functools.partial(step, optimizer), donate_argnums=0)
        steps[name] = jitted.lower(carries[name], batch(data, 0)).compile()
        memory = steps[name].memory_analysis()
        copies = optax.tree.size(carries[name][1]) / optax.tree.size(params)
        sizes[name] = copies, memory.argument_size_in_bytes + memory.temp_size_in_bytes

    seconds = dict.fromkeys(names, 0.0)
    # The optimizers take turns, so that a change in the machine's speed touches all alike.
    for turn, length in enumerate([untimed] + [block] * blocks):
        batches = jax.block_until_ready([batch(data, 1000 * turn + i) for i in range(length)])
        for name in names:
            start = time.perf_counter()
            for one in batches:
                carries[name] = steps[name](carries[name], one)
            jax.block_until_ready(carries[name])
            seconds[name] += (time.perf_counter() - start) * (turn > 0)
    return {name: (seconds[name] / (block * blocks), *sizes[name]) for name in names}


def step_cost(all_results, columns, batch_size: int | None, early: bool) -> None:
    """Of steps 65 to 224. If `early`, of steps 2 to 9, each of which has an Armijo trial."""
    print_header("Workload", "Optimizer", "ms a step", "Against Adam", "Copies", "MB of a step")
    for name, results in all_results:
        workload = results.workload._replace(batch_size=batch_size or results.workload.batch_size)
        found = measure(workload, ["Adam", *columns], *((1, 4, 2) if early else (64, 20, 8)))
        for optimizer, (seconds, copies, size) in found.items():
            times = f"{1e3 * seconds:.3g}", f"{seconds / found['Adam'][0]:.2f}"
            print_row(name, optimizer, *times, f"{copies:.2f}", f"{size / 1e6:.1f}")


def time_to_target(all_results, optimizer: str, seeds: int) -> None:
    """The shortest of a few planned runs that reaches tuned Adam's loss, times its step's cost."""
    print_header("Workload", "Share of the steps", "Step against Adam's", "Seconds", "Adam's")
    for name, results in all_results:
        target = results.median("Adam", results.best_rate("Adam"), seeds)
        losses = ((f, results.median(optimizer, FIRST_ALPHA, seeds, fraction=f)) for f in FRACTIONS)
        share = next((fraction for fraction, loss in losses if loss <= target), None)
        found = measure(results.workload, ["Adam", optimizer], 64, 20, 8)
        adam, ours = (results.workload.steps * seconds for seconds, *_ in found.values())
        reached = (f"{share:g}", f"{share * ours:.1f}") if share else ("not reached", "")
        print_row(name, reached[0], f"{ours / adam:.2f}", reached[1], f"{adam:.1f}")
