"""A job that runs its own loop, and the pieces that such jobs share."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax, random
from sklearn.datasets import load_digits

import sls_jax as sls

cross_entropies = optax.softmax_cross_entropy_with_integer_labels
_digits = load_digits()
_order = np.random.default_rng(0).permutation(len(_digits.data))
PIXELS, LABELS = jnp.float32(_digits.data[_order] / 16), jnp.asarray(_digits.target[_order])


class Job(NamedTuple):
    """`run(opt, seed, steps)` returns a held-out figure, for which lower is better."""

    run: Callable
    steps: int
    first_rate: float = 1e-2  # where the sweep of a peer's rate begins

    def trainer(self, contender):
        @jax.jit
        def figure(seed, setting):
            return self.run(contender.build(self.steps, setting), seed, self.steps)

        return lambda seed, setting: float(figure(seed, setting))


def init(key, sizes, last=1.0):
    """Layers for `mlp`. The last one's weights are multiplied by `last`."""
    shapes = list(zip(sizes, sizes[1:], strict=False))
    flat, layers, at = random.normal(key, (sum(a * b for a, b in shapes),)), [], 0
    for i, (a, b) in enumerate(shapes):
        gain = last if i == len(shapes) - 1 else 1
        layers.append({"w": gain * flat[at : at + a * b].reshape(a, b) / a**0.5, "b": jnp.zeros(b)})
        at += a * b
    return layers


def digit_rows(key, rows=1400):
    return random.randint(key, (64,), 0, rows)


def trained(opt, loss, params, sample, steps, key):
    return best_checkpoint(opt, loss, params, sample, steps, key, lambda _: 0, 1)[0]


def best_checkpoint(opt, loss, params, sample, steps, key, evaluate, checks=20):
    """The last parameters, and the least held-out loss, for every optimizer alike."""
    step = sls.make_step(loss, opt)

    def stretch(carry, keys):
        carry = lax.scan(lambda c, k: (step(*c, *sample(k))[:2], None), carry, keys)[0]
        return carry, evaluate(sls.eval_params(carry[1], carry[0]))

    keys = random.split(key, steps).reshape(checks, -1)
    (params, state), losses = lax.scan(stretch, (params, opt.init(params)), keys)
    return sls.eval_params(state, params), losses.min()
