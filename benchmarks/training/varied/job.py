"""A small training job, and the pieces that several of them share."""

from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax, random
from jax.tree_util import Partial

from benchmarks.training.loop import take_step


class Job(NamedTuple):
    """`loss` and `sample` hold their data as `Partial`s, so that like jobs share a compilation."""

    init: Callable[[jax.Array], Any]  # key -> params
    loss: Callable[[Any, Any], jax.Array]  # params, batch -> loss
    sample: Callable[[jax.Array], Any]  # key -> batch
    steps: int
    evaluate: Callable[[Any], jax.Array]  # params -> held-out loss
    first_rate: float = 1e-2  # where the sweep of a peer's rate begins
    frozen: tuple[str, ...] = ()  # keys of the parameters

    def trainer(self, contender):
        """A function from a seed and a setting to the held-out loss."""

        def train(seed, setting):
            start, key = self.init(random.key(seed)), random.key(1000 + seed)
            fixed = contender, self.steps, self.frozen
            return float(
                self.evaluate(_trained(*fixed, setting, start, self.loss, self.sample, key))
            )

        return train


@partial(jax.jit, static_argnums=(0, 1, 2))
def _trained(contender, steps, frozen, setting, params, loss, sample, key):
    opt = contender.build(steps, setting)
    if frozen:
        opt = optax.chain(optax.freeze({name: name in frozen for name in params}), opt)

    def step(t, carry):
        batch = sample(random.fold_in(key, t))
        return take_step(opt, lambda point: loss(point, batch), *carry)

    params, state = lax.fori_loop(0, steps, step, (params, opt.init(params)))
    return contender.eval_params(state, params)


def float32(tree):
    return jax.tree.map(lambda x: jnp.asarray(np.asarray(x, np.float32)), tree)


def seeded(draw):
    """An `init(key)` from a function of a NumPy generator, which needs no compilation."""
    return lambda key: float32(draw(np.random.default_rng(np.asarray(random.key_data(key)))))


@cache
def _row_picker(size):
    def pick(data, key):
        rows = random.randint(key, (size,), 0, len(jax.tree.leaves(data)[0]))
        return jax.tree.map(lambda column: column[rows], data)

    return pick


def batches_of(data, size):
    return Partial(_row_picker(size), jax.tree.map(jnp.asarray, data))


_call = jax.jit(lambda function, *arguments: function(*arguments))


def job_of(draw, loss, sample, steps, held_out, **options) -> Job:
    loss = loss if isinstance(loss, Partial) else Partial(loss)
    return Job(
        seeded(draw), loss, sample, steps, lambda params: _call(loss, params, held_out), **options
    )


def _orthogonal(rng, a, b):
    q = np.linalg.qr(rng.normal(size=(max(a, b), min(a, b))))[0]
    return q if a >= b else q.T


MATRICES = {
    "lecun": lambda rng, a, b: rng.normal(size=(a, b)) / a**0.5,
    "orthogonal": lambda rng, a, b: 2**0.5 * _orthogonal(rng, a, b),
    "normal_0.02": lambda rng, a, b: 0.02 * rng.normal(size=(a, b)),
    "normal_1": lambda rng, a, b: rng.normal(size=(a, b)),
    "identity": lambda rng, a, b: np.eye(a) if a == b else rng.normal(size=(a, b)) / a**0.5,
}


def drawn_layers(rng, sizes, kind="lecun"):
    return [
        {"w": MATRICES[kind](rng, a, b), "b": np.zeros(b)}
        for a, b in zip(sizes, sizes[1:], strict=False)
    ]


def features(layers, x, activation=jax.nn.relu):
    for layer in layers[:-1]:
        x = activation(x @ layer["w"] + layer["b"])
    return x


def mlp(layers, x, activation=jax.nn.relu):
    return features(layers, x, activation) @ layers[-1]["w"] + layers[-1]["b"]


def adapter(rng, shape, rank, std=None):
    """A is Kaiming-uniform as in PEFT, or normal with `std`. B is zero."""
    size = shape[0], rank
    a = rng.uniform(-1, 1, size) / shape[0] ** 0.5 if std is None else std * rng.normal(size=size)
    return {"A": a, "B": np.zeros((rank, shape[1]))}


def pretrain(job: Job, steps: int, rate: float):
    """The weights after Adam with warm-up and cosine decay."""
    opt = optax.adam(optax.warmup_cosine_decay_schedule(0, rate, steps // 20, steps))

    @jax.jit
    def run(params, loss, sample):
        def step(carry, key):
            updates, state = opt.update(jax.grad(loss)(carry[0], sample(key)), carry[1])
            return (optax.apply_updates(carry[0], updates), state), None

        return lax.scan(step, (params, opt.init(params)), random.split(random.key(98), steps))[0][0]

    return run(job.init(random.key(99)), job.loss, job.sample)
