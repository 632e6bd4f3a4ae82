"""Memory at ten million examples and at ten million parameters. Linux only.

python -m benchmarks.scale
"""

import re
import tempfile
import threading
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sls_jax as sls
from benchmarks.processes import in_new_process

COLUMNS, BLOCK, PEER_STEPS = 32, 10**5, 5


def logistic(weights, example):
    score = example[0] @ weights
    return jax.nn.softplus(score) - example[1] * score


def hashed(weights, example):
    score = weights[example[0]].sum()
    return jax.nn.softplus(score) - example[1] * score + 1e-5 * weights @ weights


def tall(rows, folder=None):
    """Logistic regression, in memory or in a memory map."""
    shape, rng = (rows, COLUMNS), np.random.default_rng(0)
    x = np.memmap(f"{folder}/x", "f4", "w+", shape=shape) if folder else np.empty(shape, "f4")
    y, truth = np.empty(rows, "f4"), rng.normal(size=COLUMNS) / 3
    for start in range(0, rows, BLOCK):
        x[start : start + BLOCK] = block = rng.standard_normal((BLOCK, COLUMNS), "f4")
        y[start : start + BLOCK] = block @ truth > rng.logistic(size=BLOCK)
    return logistic, np.zeros(COLUMNS, "f4"), (x, y)


def wide(parameters):
    """Logistic regression on 20 hashed features an example."""
    rng = np.random.default_rng(0)
    features = (rng.zipf(1.3, (4096, 20)) % parameters).astype(np.int32)
    labels = np.sin(features).sum(1) > rng.logistic(size=len(features))
    return hashed, np.zeros(parameters, "f4"), (features, labels.astype("f4"))


def ours(loss, start, data):
    result = sls.minimize(loss, start, data, max_passes=12, progress=False)
    return f"{result.value:.5f} after {result.passes:.1f} passes, {result.status}"


def peer(loss, start, data):
    optimizer = optax.lbfgs()

    @jax.jit
    def step(params, state, data):
        def mean(params):
            return jax.vmap(loss, (None, 0))(params, data).mean()

        value, grad = optax.value_and_grad_from_state(mean)(params, state=state)
        updates, state = optimizer.update(
            grad, state, params, value=value, grad=grad, value_fn=mean
        )
        return params + updates, state

    params, data = jnp.asarray(start), jax.device_put(data)
    state = optimizer.init(params)
    for _ in range(PEER_STEPS):
        params, state = jax.block_until_ready(step(params, state, data))


def heap_bytes():
    """Leaves out the pages of a memory map, which the system may drop at any time."""
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def measure(solve, make, *sizes):
    """MB at the peak beyond the data and one copy of it, the seconds, and the solver's report."""
    loss, start, data = make(*sizes)
    copy = 0 if isinstance(data[0], np.memmap) else sum(leaf.nbytes for leaf in data)
    jnp.zeros(1).block_until_ready()
    readings, done = [heap_bytes()], threading.Event()

    def watch():
        while not done.wait(0.005):
            readings.append(heap_bytes())

    threading.Thread(target=watch, daemon=True).start()
    began = time.perf_counter()
    report = solve(loss, start, data)
    done.set()
    return (max(readings) - readings[0] - copy) / 1e6, time.perf_counter() - began, report


def main():
    print("| Problem | `minimize`, MB | `optax.lbfgs`, MB | Ratio | Seconds | Loss |")
    print("|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        for name, *problem in (
            ("1e6 examples", tall, 10**6),
            ("1e7 examples", tall, 10**7),
            ("1e7 examples in a memory map", tall, 10**7, folder),
            ("1e7 parameters", wide, 10**7),
        ):
            size, seconds, report = in_new_process(measure, ours, *problem)
            other = in_new_process(measure, peer, *problem[:2])[
                0
            ]  # the peer has its data in memory
            cells = f"{size:.0f} | {other:.0f} | {size / other:.2f} | {seconds:.0f} | {report}"
            print(f"| {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
