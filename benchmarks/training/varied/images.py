"""Jobs on Fashion-MNIST: classifiers at 14 x 14, their adapters, and an image as a function."""

from functools import cache

import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from benchmarks.datasets import fashion_mnist
from benchmarks.training.varied.job import (
    adapter,
    batches_of,
    drawn_layers,
    features,
    float32,
    job_of,
    mlp,
    pretrain,
)
from benchmarks.training.workloads import cross_entropy


@cache
def _fashion(folder, part, transposed=False):
    x, y = fashion_mnist(folder, part)
    x = np.round(255 * x).reshape(-1, 14, 2, 14, 2).sum((2, 4)) / 1020
    x = x.swapaxes(1, 2) if transposed else x
    return jnp.asarray(x.reshape(len(x), -1)), jnp.asarray(y)


def _classifier_loss(params, batch):
    return cross_entropy(mlp(params, batch[0]), batch[1])


def classifier(folder, kind="lecun", *, width=64, batch=64, steps=1500):
    """An MLP with two hidden layers."""

    def draw(rng):
        return drawn_layers(rng, [196, width, width, 10], kind)

    sample = batches_of(_fashion(folder, "train"), batch)
    return job_of(draw, _classifier_loss, sample, steps, _fashion(folder, "t10k"))


@cache
def _trained_classifier(folder, steps):
    return pretrain(classifier(folder), steps, 1e-2)


def continued(folder, first_steps):
    """A fresh optimizer on a checkpoint."""
    job = classifier(folder)
    return job._replace(init=lambda key: _trained_classifier(folder, first_steps))


def _probe_loss(params, batch):
    return cross_entropy(batch[0] @ params["w"] + params["b"], batch[1])


def linear_probe(folder, steps=1500):
    """From zeros, on the frozen features of a network that was trained on upright images."""
    body = _trained_classifier(folder, 6000)
    train, test = (
        (features(body, x), y) for x, y in (_fashion(folder, p, True) for p in ("train", "t10k"))
    )
    zeros = {"w": np.zeros((64, 10)), "b": np.zeros(10)}
    return job_of(
        lambda rng: zeros, _probe_loss, batches_of(train, 64), steps, test, first_rate=0.1
    )


def _lora_loss(base, adapters, batch):
    merged = [
        {"w": layer["w"] + 2 * a["A"] @ a["B"], "b": layer["b"]}
        for layer, a in zip(base, adapters, strict=False)
    ]
    return _classifier_loss(merged, batch)


def _lora_in_tree_loss(params, batch):
    return _lora_loss(params["base"], params["lora"], batch)


def lora(folder, std=None, *, in_tree=False, steps=1000):
    """Rank 8, for transposed images. `in_tree` keeps the frozen base among the parameters."""
    base = _trained_classifier(folder, 6000)
    rest = batches_of(_fashion(folder, "train", True), 64), steps, _fashion(folder, "t10k", True)

    def draw(rng):
        return [adapter(rng, layer["w"].shape, 8, std) for layer in base]

    if not in_tree:
        return job_of(draw, Partial(_lora_loss, base), *rest)
    return job_of(
        lambda rng: {"base": base, "lora": draw(rng)}, _lora_in_tree_loss, *rest, frozen=("base",)
    )


def _pixels(folder):
    """Four garments in a square of 56 x 56."""
    picture = fashion_mnist(folder, "t10k")[0][:4].reshape(2, 2, 28, 28).swapaxes(1, 2)
    places = np.indices((56, 56)).reshape(2, -1).T / 27.5 - 1
    order = np.random.default_rng(0).permutation(56 * 56)
    return [float32((places[rows], picture.ravel()[rows])) for rows in (order[400:], order[:400])]


def _siren_loss(layers, batch):
    return jnp.mean((mlp(layers, batch[0], lambda x: jnp.sin(30 * x))[:, 0] - batch[1]) ** 2)


def siren(folder, steps=1000):
    """Sitzmann et al.'s initialisation with ω = 30. The held-out loss is on unseen pixels."""
    sizes, (train, test) = [2, 48, 48, 48, 1], _pixels(folder)

    def draw(rng):
        bounds = [1 / 2] + [(6 / a) ** 0.5 / 30 for a in sizes[1:-1]]
        return [
            {"w": rng.uniform(-c, c, (a, b)), "b": rng.uniform(-1, 1, b) / a**0.5}
            for a, b, c in zip(sizes, sizes[1:], bounds, strict=False)
        ]

    return job_of(draw, _siren_loss, batches_of(train, 128), steps, test, first_rate=1e-3)
