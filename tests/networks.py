"""A small network with noisy targets, shared by the tests of the optimizers for data loaders."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax

import sls_jax as sls

STEPS = 600

rng = np.random.default_rng(0)
X = rng.normal(size=(4096, 4)).astype(np.float32)
TRUTH = np.sin(X[:, 0]) + X[:, 1] * X[:, 2] / 2
Y = TRUTH + 0.1**0.5 * rng.normal(size=4096).astype(np.float32)
START = {
    "hidden": np.float32(rng.normal(size=(4, 32)) / 2),
    "bias": np.zeros(32, np.float32),
    "out": np.float32(rng.normal(size=32) / 32**0.5),
}
ROWS = rng.integers(4096, size=(STEPS, 32))


def loss(params, x, y):
    x, y = x.astype(params["out"].dtype), y.astype(params["out"].dtype)
    return jnp.mean((jax.nn.relu(x @ params["hidden"] + params["bias"]) @ params["out"] - y) ** 2)


def train(opt, params=START, scales=None, offsets=None, rows=ROWS):
    """The parameters and the state after every step."""

    def disturbed(params, x, y, scale, offset):
        return loss(params, x, y) if scale is None else scale * loss(params, x, y) + offset

    def body(carry, batch):
        carry = sls.make_step(disturbed, opt)(*carry, *batch)[:2]
        return carry, carry

    batches = jnp.asarray(X)[rows], jnp.asarray(Y)[rows], scales, offsets
    return jax.lax.scan(body, (params, opt.init(params)), batches)[1]


def error(params, state=()):
    """The mean squared distance from the truth, in which the targets' noise has no part."""
    params = {name: np.float32(leaf) for name, leaf in sls.eval_params(state, params).items()}
    return np.mean(
        (np.maximum(X @ params["hidden"] + params["bias"], 0) @ params["out"] - TRUTH) ** 2
    )


@functools.cache
def tuned_adam():
    shape = optax.warmup_cosine_decay_schedule(0.0, 1.0, STEPS // 20, STEPS)

    @jax.jit
    def last(rate):
        return jax.tree.map(lambda x: x[-1], train(optax.adam(lambda t: rate * shape(t)))[0])

    return min(error(last(rate)) for rate in np.logspace(-3, 0, 7))
