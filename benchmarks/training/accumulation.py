"""The last iterate of `accumulating_linesearch` on a9a, against Adam's."""

import statistics

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sls_jax as sls
from benchmarks.training.contenders import warmup_cosine
from benchmarks.training.loop import take_step
from benchmarks.training.quality import print_header, print_row

BATCH, PASSES, SEEDS = 32, 30, (0, 1, 2)
RATES = (3e-4, 1e-3, 3e-3, 1e-2, 3e-2, 0.1, 0.3, 1.0)
OPTIMUM = 0.3233491733


def _shuffled(rng, size):
    return np.concatenate([rng.permutation(size) for _ in range(PASSES)])


def _with_replacement(rng, size):
    return rng.integers(size, size=PASSES * size)


def last_iterate(problem) -> None:
    size = len(problem.data[0])
    steps = PASSES * size // BATCH
    data, initial_gap = jax.device_put(problem.data), problem.objective(problem.params) - OPTIMUM

    def best(build, rates):
        @jax.jit
        def run(data, rows, rate):
            optimizer = build(rate)

            def step(carry, rows):
                batch = jax.tree.map(lambda column: column[rows], data)
                losses = jax.vmap(problem.loss, (None, 0))
                return take_step(optimizer, lambda p: jnp.mean(losses(p, batch)), *carry), None

            return jax.lax.scan(step, (problem.params, optimizer.init(problem.params)), rows)[0][0]

        def gap(order, rate, seed):
            rows = order(np.random.default_rng(seed), size)[: steps * BATCH].reshape(steps, BATCH)
            return (problem.objective(run(data, rows, rate)) - OPTIMUM) / initial_gap

        return [
            min((statistics.mean(gap(order, rate, seed) for seed in SEEDS), rate) for rate in rates)
            for order in (_shuffled, _with_replacement)
        ]

    results = {
        "accumulating_linesearch": best(lambda _: sls.accumulating_linesearch(), [0.0]),
        "Adam, best constant rate": best(optax.adam, RATES),
        "Adam, tuned": best(lambda rate: optax.adam(warmup_cosine(steps, rate)), RATES),
    }
    print_header("Relative gap (rate)", "Shuffled each pass", "Drawn with replacement")
    for name, cells in results.items():
        print_row(name, *(f"{gap:.2e}" + (f" ({rate:g})" if rate else "") for gap, rate in cells))
