"""The kernel logistic regression of Vaswani et al. (2019) on mushrooms.

python -m benchmarks.mushrooms DATA
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import train_test_split

import sls_jax as sls
from benchmarks.datasets import libsvm

SIGMA, BATCH, EPOCHS = 0.5, 100, 35
OPTIMIZERS = {
    "stochastic_linesearch()": sls.stochastic_linesearch(),
    "with theta=0.01": sls.stochastic_linesearch(theta=0.01),
    **{f"adam({rate:g})": optax.adam(rate) for rate in (1e-3, 1e-2, 1e-1, 1.0, 10.0)},
}


def kernel_split(folder, seed):
    """Training and test pairs of (kernel against the training set, label as ±1)."""
    x, y = libsvm(folder, "mushrooms")
    x, y = x.astype(np.float32), np.where(y == y.min(), -1, 1).astype(np.float32)
    x, x_test, y, y_test = train_test_split(x, y, test_size=0.2, random_state=seed)

    def features(rows):
        return jnp.asarray(rbf_kernel(rows, x, gamma=1 / (2 * SIGMA**2)))

    return (features(x), jnp.asarray(y)), (features(x_test), jnp.asarray(y_test))


def loss(weights, kernel, labels):
    return jnp.mean(jax.nn.softplus(-labels * (kernel @ weights)))


def fit(opt, train, test, seed, epochs=EPOCHS):
    """The training loss and the test accuracy at the end. Each epoch drops its last short batch."""
    step, rng, size = sls.make_step(loss, opt), np.random.default_rng(seed), len(train[1])
    orders = [rng.permutation(size)[: size // BATCH * BATCH] for _ in range(epochs)]

    @jax.jit
    def run(kernel, labels, batches):
        def one(carry, rows):
            return step(*carry, kernel[rows], labels[rows])[:2], None

        weights = jnp.zeros(size)
        return jax.lax.scan(one, (weights, opt.init(weights)), batches)[0][0]

    weights = run(*train, np.reshape(orders, (-1, BATCH)))
    return float(loss(weights, *train)), float(jnp.mean(test[1] * (test[0] @ weights) > 0))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="the data folder: see docs/benchmark-data.md")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    scores = {name: [] for name in OPTIMIZERS}
    for seed in range(options.seeds):
        train, test = kernel_split(options.folder, seed)
        for name, opt in OPTIMIZERS.items():
            scores[name].append(fit(opt, train, test, seed))
    print(f"{'optimizer':<25}{'training loss: median [range]':<34}least test accuracy")
    for name, runs in scores.items():
        losses, accuracies = np.transpose(runs)
        spread = f"{np.median(losses):.1e} [{losses.min():.1e}, {losses.max():.1e}]"
        print(f"{name:<25}{spread:<34}{accuracies.min():.2%}")


if __name__ == "__main__":
    main()
