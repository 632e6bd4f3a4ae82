"""Jobs on the characters of Tiny Shakespeare."""

from functools import cache

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import Partial

from benchmarks.training.varied.job import (
    MATRICES,
    adapter,
    batches_of,
    job_of,
    pretrain,
)
from benchmarks.training.workloads import cross_entropy, shakespeare_text

_LENGTH, _WIDTH, _VOCABULARY = 16, 32, 65


@cache
def _text(folder, reverse=False):
    raw = shakespeare_text(folder)
    codes = np.unique(np.frombuffer(raw, np.uint8), return_inverse=True)[1].astype(np.int32)
    rows = codes[: len(codes) // (_LENGTH + 1) * (_LENGTH + 1)].reshape(-1, _LENGTH + 1)
    rows = rows[:, ::-1] if reverse else rows
    return jnp.asarray(rows[:-2000]), jnp.asarray(rows[-2000:])


def _gpt_loss(p, rows):
    def norm(x, name):
        return jax.nn.standardize(x) * p[name]

    x = p["token"][rows[:, :-1]] + p["position"]
    q, k, v = jnp.split((norm(x, "norm1") @ p["qkv"]).reshape(*x.shape[:2], 6, -1), 3, axis=2)
    x += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(x.shape) @ p["out"]
    x += jax.nn.gelu(norm(x, "norm2") @ p["up"]) @ p["down"]
    return cross_entropy(norm(x, "norm3") @ p["head"], rows[:, 1:])


def gpt(folder, kind="normal_0.02", embedding=0.02, *, steps=800, reverse=False):
    """A transformer of one block. `embedding` is the standard deviation of both tables."""
    d = _WIDTH
    shapes = {"qkv": (d, 3 * d), "out": (d, d), "up": (d, 4 * d), "down": (4 * d, d)}

    def draw(rng):
        return {
            "token": embedding * rng.normal(size=(_VOCABULARY, d)),
            "position": embedding * rng.normal(size=(_LENGTH, d)),
            "head": MATRICES[kind](rng, d, _VOCABULARY),
            **{name: MATRICES[kind](rng, *shape) for name, shape in shapes.items()},
            **{f"norm{i}": np.ones(d) for i in (1, 2, 3)},
        }

    train, test = _text(folder, reverse)
    return job_of(draw, _gpt_loss, batches_of(train, 16), steps, test)


@cache
def _trained_gpt(folder, steps):
    return pretrain(gpt(folder), steps, 1e-2)


def gpt_continued(folder, first_steps, *, reverse=False):
    return gpt(folder, reverse=reverse)._replace(init=lambda key: _trained_gpt(folder, first_steps))


def _gpt_lora_loss(base, adapters, rows):
    return _gpt_loss(base | {n: base[n] + 2 * a["A"] @ a["B"] for n, a in adapters.items()}, rows)


def gpt_lora(folder, steps=500):
    """Rank 4 on the block's matrices, to model the text backwards."""
    base, (train, test) = _trained_gpt(folder, 2000), _text(folder, reverse=True)
    rest = batches_of(train, 16), steps, test

    def draw(rng):
        return {n: adapter(rng, base[n].shape, 4) for n in ("qkv", "out", "up", "down")}

    return job_of(draw, Partial(_gpt_lora_loss, base), *rest)


def _gru_loss(p, rows):
    def cell(h, x):
        (xr, xz, xn), (hr, hz, hn) = jnp.split(x, 3, -1), jnp.split(h @ p["hidden"], 3, -1)
        z = jax.nn.sigmoid(xz + hz)
        h = (1 - z) * jnp.tanh(xn + jax.nn.sigmoid(xr + hr) * hn) + z * h
        return h, h

    inputs = p["token"][rows[:, :-1].T] @ p["input"] + p["bias"]
    states = lax.scan(cell, jnp.zeros((len(rows), _WIDTH)), inputs)[1]
    return cross_entropy(states @ p["head"], rows[:, 1:].T)


def gru(folder, steps=800):
    """With PyTorch's default initialisation, N(0, 1) embeddings included."""
    d = _WIDTH
    shapes = {"input": (d, 3 * d), "hidden": (d, 3 * d), "bias": (3 * d,), "head": (d, _VOCABULARY)}

    def draw(rng):
        uniform = {name: rng.uniform(-1, 1, shape) / d**0.5 for name, shape in shapes.items()}
        return uniform | {"token": rng.normal(size=(_VOCABULARY, d))}

    return job_of(draw, _gru_loss, batches_of(_text(folder)[0], 16), steps, _text(folder)[1])
